"""Generates a command's flags from the settings model, and declares the shared options.

The parser only collects strings. `config.sources` validates them, because it knows each value's
source and never includes a secret in an error message.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from mfi_worker.config import Settings, sources
from mfi_worker.config.sections import SECTIONS, DisplaySection, PageSection, Section
from mfi_worker.config.values import split_list
from mfi_worker.display.stdio import print_stderr
from mfi_worker.model.errors import UsageError
from mfi_worker.monitoring import logs

type Command = Callable[..., None]

_LIST_SETTINGS = ("fields", "include", "exclude", "consequent", "hosts")
_BOOLEAN_SETTINGS = ("header", "trends", "open_to_all")
_GLOBAL_SETTINGS = {"config", "log_format", "log_level"}
_OPTIONS_GROUP = Group("Options", sort_key=-1)
_SOURCES_GROUP = Group("Sources", sort_key=len(SECTIONS))
_SOURCE_DESCRIPTIONS = {
    "config": "A TOML file of settings. Flags and MFI_* variables override it.",
    "secrets_dir": "A directory with one file per -X property, named after the property.",
}


def define_option(description: str, **overrides: Any) -> Parameter:
    """Returns the cyclopts parameter of a command's own option, which is not a setting."""
    defaults: dict[str, Any] = {"group": _OPTIONS_GROUP, "negative": False, "show_default": False}
    return Parameter(help=description, **(defaults | overrides))


def collect_names(*sections_or_names: type[Section] | str) -> set[str]:
    """Returns the given setting names and the names of all settings in the given sections."""
    names: set[str] = set()
    for entry in sections_or_names:
        names.update([entry] if isinstance(entry, str) else entry.model_fields)
    return names


ResultKind = Literal["window", "remine"]
FileArgument = Annotated[str, Parameter(help="The file, gzipped or not, or - for standard input.")]
JsonOption = Annotated[bool, define_option("Write one JSON result per line instead of tables.")]
KeyOption = Annotated[str | None, define_option("With --window-by: the window's key.")]

WORKER_SETTINGS = collect_names(Settings) - collect_names(
    "algorithm", "header", "trends", DisplaySection, PageSection
)


def inject_settings(
    visible: set[str], hidden: set[str] | None = None, **defaults: str
) -> Callable[[Command], Command]:
    """Returns a decorator that replaces a command's `settings` parameter with flags.

    The flag of a setting that is neither `visible` nor `hidden` is accepted and ignored with a
    notice, so that the same flags can be passed to every command.

    Args:
        visible: The settings that the command receives and that its help lists.
        hidden: The settings that the command receives but that its help omits.
        **defaults: The command's overrides of the model's defaults.
    """
    visible = visible | _GLOBAL_SETTINGS
    if "x" in visible:
        visible.add("secrets_dir")
    used_names = visible | (hidden or set())

    def decorate(command: Command) -> Command:
        setting_parameters = list(_build_setting_parameters(visible, defaults))

        def run_command(*arguments: Any, **options: Any) -> None:
            flags = _pop_setting_flags(options, setting_parameters)
            settings = sources.load_settings(flags, os.environ, used_names, defaults)
            if ignored := [sources.format_flag(name) for name in flags if name not in used_names]:
                print_stderr(
                    f"Ignored, as mfi {command.__name__} has no use for it: {', '.join(ignored)}"
                )
            logs.configure_logging(settings.log_format, settings.log_level)
            command(*arguments, settings=settings, **options)

        command_parameters = dict(inspect.signature(command).parameters)
        del command_parameters["settings"]
        parameters = [*command_parameters.values(), *setting_parameters]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    return decorate


def require_stream_settings(settings: Settings) -> None:
    """Raises UsageError if `settings.format` is valid only for a file, not for a topic."""
    if settings.format == "csv":
        raise UsageError("--format csv is for files. For a topic, use --format text --delimiter ,")
    if settings.format == "parquet":
        raise UsageError("--format parquet is for files. Produce one to a topic with `mfi send`.")


def _pop_setting_flags(
    options: dict[str, Any], setting_parameters: list[inspect.Parameter]
) -> dict[str, Any]:
    """Removes the settings from the parsed `options`, and returns those that the user set."""
    flags = {}
    for parameter in setting_parameters:
        value = options.pop(parameter.name, None)
        if value is None:
            continue
        if parameter.name in _LIST_SETTINGS:
            value = [element for text in value for element in split_list(text)]
        flags[parameter.name] = value
    return flags


def _build_setting_parameters(
    visible: set[str], defaults: Mapping[str, str]
) -> Iterator[inspect.Parameter]:
    for index, section in enumerate(SECTIONS):
        group = Group(section.__name__.removesuffix("Section"), sort_key=index)
        for name, field in section.model_fields.items():
            description = _format_help(field, defaults.get(name))
            yield _build_parameter(name, description, group, name in visible)
    for name, description in _SOURCE_DESCRIPTIONS.items():
        yield _build_parameter(name, description, _SOURCES_GROUP, name in visible)


def _build_parameter(
    name: str, description: str, group: Group, is_visible: bool
) -> inspect.Parameter:
    value_type: Any
    if name in _BOOLEAN_SETTINGS:
        value_type = bool
    elif name in _LIST_SETTINGS or name == "x":
        value_type = list[str]
    else:
        value_type = str
    metadata = Parameter(
        name=sources.format_flag(name),
        help=description,
        group=group,
        show=is_visible,
        show_default=False,
        negative="--no-header" if name == "header" else False,
        metavar="",
        json_list=False,
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[value_type | None, metadata],
    )


def _format_help(field: FieldInfo, command_default: str | None) -> str:
    """Returns the field's description, followed by its choices and its default."""
    text = field.description or ""
    union_members = get_args(field.annotation)
    for annotation in (field.annotation, *union_members):
        # In a union with int, the literals are not the only choices.
        if get_origin(annotation) is Literal and int not in union_members:
            text += f" [choices: {', '.join(get_args(annotation))}]"
    default = command_default or field.default
    if isinstance(default, str | int) and default is not False:
        text += f" [default: {default}]"
    return text
