"""The settings embedded in a result, with which `mfi verify` recomputes it from the input topic."""

from typing import Any

from pydantic import ValidationError

from mfi_worker.config.settings import Settings
from mfi_worker.config.values import format_duration
from mfi_worker.model.errors import FatalError
from mfi_worker.model.results import ResultSettings

_REQUIRED_FIELDS = ("group", "input_topic")
_VERBATIM_FIELDS = (
    "format",
    "delimiter",
    "encoding",
    "items",
    "fields",
    "filter",
    "include",
    "exclude",
    "time",
    "time_zone",
    "basket_by",
    "window_by",
)
_DURATION_FIELDS = ("basket_gap", "basket_every")
_LENGTH_FIELDS = ("window", "remine_size")
# No network address is embedded: a result must not be able to redirect its reader to another host.
_EMBEDDED_FIELDS = (*_REQUIRED_FIELDS, *_VERBATIM_FIELDS, *_DURATION_FIELDS, *_LENGTH_FIELDS)
_LOCAL_FIELDS = (
    "brokers",
    "x",
    "schema_registry",
    "output_topic",
    "max_itemsets",
    "max_mining_time",
    "memory",
    "threads",
)
_MAX_EMBEDDED_BYTES = 2000


def build_result_settings(settings: Settings, max_record_bytes: int) -> ResultSettings:
    """Returns the group, the input topic and the non-default input settings, in flag syntax.

    Returns an empty mapping if they exceed `_MAX_EMBEDDED_BYTES` or 1/8 of `max_record_bytes`.
    """
    embedded: ResultSettings = {name: getattr(settings, name) for name in _REQUIRED_FIELDS}
    for name in _VERBATIM_FIELDS:
        value = getattr(settings, name)
        if value != Settings.model_fields[name].default:
            embedded[name] = list(value) if isinstance(value, tuple) else value
    for name in _DURATION_FIELDS:
        if duration_ms := getattr(settings, name):
            embedded[name] = format_duration(duration_ms)
    for name in _LENGTH_FIELDS:
        if length := getattr(settings, name):
            embedded[name] = str(length)
    max_bytes = min(_MAX_EMBEDDED_BYTES, max_record_bytes // 8)
    return embedded if len(str(embedded).encode()) <= max_bytes else {}


def apply_result_settings(settings: Settings, embedded: ResultSettings) -> Settings:
    """Returns the `embedded` settings, with the connection and resource limits of `settings`."""
    values: dict[str, Any] = {name: embedded[name] for name in _EMBEDDED_FIELDS if name in embedded}
    values |= {name: getattr(settings, name) for name in _LOCAL_FIELDS}
    try:
        return Settings(**values)
    except ValidationError as error:
        cause = error.errors(include_input=False)[0]["msg"].removeprefix("Value error, ")
        raise FatalError(f"The settings in the result cannot be used: {cause}") from None
