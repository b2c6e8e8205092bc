"""Loads `Settings` from flags, environment variables, secret files and TOML, in that precedence.

Every source yields strings, so a value is parsed identically wherever it is set. No error message
includes the value of an unknown name or of a -X property, because it may be a password.

The sources of pydantic-settings and cyclopts do not fit: both round TOML floats, skip misspelled
variables, and cannot map `MFI_X_SASL_PASSWORD` to the property `sasl.password`.
"""

import difflib
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from mfi_worker.config.settings import Settings
from mfi_worker.model.errors import UsageError

_SETTING_NAMES = (*Settings.model_fields, "config", "secrets_dir")
_THRESHOLD_NAMES = {"min_support", "min_count"}
# The test suite's variables, and those that Kubernetes injects for a Service named mfi or mfi-*.
_IGNORED_VARIABLE_PATTERN = re.compile(
    r"MFI_(TEST_|PORT=|(\w+_)?(SERVICE_(HOST|PORT)|PORT_\d+_(TCP|UDP|SCTP)|PORT=\w+://))"
)


class _Source(NamedTuple):
    """The unparsed values of one source.

    Attributes:
        values: The values by setting name. "x" maps to a dict of Kafka properties.
        format_name: Returns a setting's name as written in this source, for error messages.
    """

    values: dict[str, Any]
    format_name: Callable[[str], str]


def format_flag(name: str) -> str:
    """Returns the command-line flag of the setting `name`."""
    return "-X" if name == "x" else f"--{name.replace('_', '-')}"


def _format_variable(name: str) -> str:
    return f"MFI_{name.upper()}"


def _format_toml_key(name: str) -> str:
    return format_flag(name).lstrip("-")


def load_settings(
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    used_names: Collection[str] = _SETTING_NAMES,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """Returns the validated settings, or raises UsageError with the source of each invalid value.

    Args:
        flags: The unparsed flag values by setting name.
        environ: The environment variables.
        used_names: The settings to load. The others keep their defaults and are not validated,
            so that one file or environment serves every command.
        defaults: The command's overrides of the model's defaults.
    """
    values = dict(defaults or {})
    properties: dict[str, str] = {}
    source_names: dict[str, str] = {}
    for source in _read_sources(flags, environ):
        overrides = {name: value for name, value in source.values.items() if name in used_names}
        source_names |= {name: source.format_name(name) for name in overrides}
        properties |= overrides.pop("x", {})
        if _THRESHOLD_NAMES & overrides.keys():
            # Either threshold replaces both thresholds of the sources of lower precedence.
            values = {name: value for name, value in values.items() if name not in _THRESHOLD_NAMES}
        values |= overrides
    try:
        return Settings.model_validate(values | {"x": properties})
    except ValidationError as error:
        raise UsageError("\n".join(_format_errors(error, source_names))) from None


def _read_sources(flags: Mapping[str, Any], environ: Mapping[str, str]) -> list[_Source]:
    """Returns the sources in order of increasing precedence."""
    process_sources = [_read_environment(environ), _read_flags(flags)]
    file_sources = []
    if config_path := _pop_value("config", process_sources):
        file_sources.append(_read_toml(Path(config_path)))
    if secrets_directory := _pop_value("secrets_dir", file_sources + process_sources):
        file_sources.append(_read_secret_files(Path(str(secrets_directory))))
    return file_sources + process_sources


def _pop_value(name: str, sources: list[_Source]) -> Any:
    """Removes `name` from all `sources` and returns its last value, or None if it is unset."""
    value = None
    for source in sources:
        value = source.values.pop(name, value)
    return value


def _format_errors(error: ValidationError, source_names: dict[str, str]) -> Iterator[str]:
    """Yields one message per error, prefixed with the setting's name as the user wrote it."""
    for details in error.errors(include_input=False):
        message = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if details["loc"]:
            name = str(details["loc"][0])
            message = f"{source_names.get(name, format_flag(name))}: {message}"
        yield message


def _build_unknown_name_error(
    description: str, name: str, format_name: Callable[[str], str], property_location: str
) -> UsageError:
    """Returns an error that suggests the closest setting, or where a Kafka property belongs."""
    if name.startswith(("sasl", "ssl", "security")):
        return UsageError(f"Unknown {description}. Kafka properties go in {property_location}.")
    if matches := difflib.get_close_matches(name, _SETTING_NAMES, n=1):
        return UsageError(f"Unknown {description}. Did you mean {format_name(matches[0])}?")
    return UsageError(f"Unknown {description}.")


def _read_flags(flags: Mapping[str, Any]) -> _Source:
    if "token" in flags:
        raise UsageError("Other users can see a flag. Give the token in MFI_TOKEN or --token-file.")
    properties = {}
    for assignment in flags.get("x", ()):
        match = re.fullmatch(r"([\w.-]+)=(.*)", assignment, re.DOTALL)
        if not match:
            raise UsageError("-X takes key=value, as in -X security.protocol=SASL_SSL.")
        properties[match[1]] = match[2]
    return _Source({**flags, "x": properties}, format_flag)


def _read_environment(environ: Mapping[str, str]) -> _Source:
    values: dict[str, Any] = {"x": {}}
    for variable, value in environ.items():
        # Compose and Helm templates render an unset variable as an empty string.
        if not variable.startswith("MFI_") or not value:
            continue
        if _IGNORED_VARIABLE_PATTERN.match(f"{variable}={value}"):
            continue
        name = variable.removeprefix("MFI_").lower()
        if name.startswith("x_"):
            property_name = name.removeprefix("x_").replace("_", ".").replace("..", "_")
            values["x"][property_name] = value
        elif name == "x":
            raise UsageError("Set one variable per Kafka property, as in MFI_X_SASL_PASSWORD.")
        elif name in _SETTING_NAMES:
            values[name] = value
        else:
            raise _build_unknown_name_error(
                f"variable {variable}", name, _format_variable, _format_variable(f"x_{name}")
            )
    return _Source(values, _format_variable)


def _read_toml(path: Path) -> _Source:
    try:
        # Floats remain strings, so that a threshold is exactly the decimal in the file.
        document = tomllib.loads(_read_text(path), parse_float=str)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    values: dict[str, Any] = {}
    for key, value in document.items():
        name = key.lower().replace("-", "_")
        if name not in _SETTING_NAMES or name == "config":
            raise _build_unknown_name_error(f"key {key} in {path}", name, _format_toml_key, "[X]")
        if name in values:
            raise UsageError(f"{key} is set twice in {path}.")
        if name == "x":
            if not isinstance(value, dict):
                raise UsageError(f"{key} in {path} must be a table.")
            values[name] = dict(_flatten_table(value))
        elif isinstance(value, dict):
            raise UsageError(f"{key} in {path} must not be a table.")
        elif isinstance(value, list):
            values[name] = [_format_scalar(element) for element in value]
        else:
            values[name] = _format_scalar(value)
    return _Source(values, lambda name: f"{_format_toml_key(name)} in {path}")


def _flatten_table(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields dotted keys with their values. TOML parses a bare `sasl.password` as nested tables."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            yield prefix + key, ",".join(map(_format_scalar, value))
        else:
            yield prefix + key, _format_scalar(value)


def _format_scalar(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _read_secret_files(directory: Path) -> _Source:
    try:
        # A mounted Secret also contains Kubernetes' hidden entries, such as `..data`.
        paths = [
            path
            for path in sorted(directory.iterdir())
            if path.is_file() and not path.name.startswith(".")
        ]
    except OSError as error:
        raise UsageError(f"Cannot read --secrets-dir {directory}: {error.strerror}") from None
    properties = {path.name: _read_text(path).rstrip("\r\n") for path in paths}
    return _Source({"x": properties}, format_flag)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"Cannot read {path}: it is not UTF-8 text") from None
