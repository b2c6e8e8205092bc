"""Pydantic field types of the settings. Each accepts the user's text or the parsed value."""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from mfi_core import parse_share
from mfi_worker.config import values
from mfi_worker.config.values import MAX_INTEGER, WindowLength

_MAX_TOPIC_LENGTH = 249  # Kafka's limit.
_MAX_GROUP_LENGTH = _MAX_TOPIC_LENGTH - len(".dead-letter")
_DEFAULT_WEB_PORT = 8080
_DELIMITER_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}


def _parse_with(parser: Callable[[str], object], *coerced_types: type) -> BeforeValidator:
    """Returns a validator that applies `parser` to strings and to `coerced_types` as strings."""

    def parse_value(value: object) -> object:
        if isinstance(value, (str, *coerced_types)):
            return parser(str(value).strip())
        return value

    return BeforeValidator(parse_value)


def _map_to_none(keyword: str) -> BeforeValidator:
    """Returns a validator that replaces `keyword` with None."""
    return BeforeValidator(lambda value: None if value == keyword else value)


def _validate_topic(name: str) -> str:
    if not re.fullmatch(rf"[A-Za-z0-9._-]{{1,{_MAX_TOPIC_LENGTH}}}", name) or name in (".", ".."):
        raise ValueError(
            f"{name!r} must be 1 to {_MAX_TOPIC_LENGTH} letters, digits, '.', '_' or '-'"
        )
    return name


def _validate_group(name: str) -> str:
    if len(name) > _MAX_GROUP_LENGTH:
        raise ValueError(
            f"must be at most {_MAX_GROUP_LENGTH} characters, since topics are named after it"
        )
    return _validate_topic(name)


def _validate_brokers(text: str) -> str:
    if "@" in text or not text.strip(", "):
        # The message omits `text`, which may contain a password.
        raise ValueError("must be a comma-separated list of host:port; credentials go in -X")
    return text


def _validate_url(text: str) -> str:
    if "@" in text or not re.match(r"https?://", text):
        raise ValueError("must be an http:// or https:// URL")
    return text


def _validate_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding such as utf-8 or cp1252") from None
    return name


def _parse_start_position(text: str) -> str | int:
    """Returns "earliest", "latest" or epoch milliseconds."""
    if text in ("earliest", "latest"):
        return text
    if re.fullmatch(r"\d{10}", text):
        return int(text) * 1000
    if re.fullmatch(r"\d{13}", text):
        return int(text)
    try:
        return values.parse_timestamp(text)
    except ValueError as error:
        raise ValueError(f"{error}, nor earliest or latest") from None


def _parse_support(text: str) -> Fraction:
    return parse_share(text, count_option="--min-count ")


def _parse_ratio(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"must be a number such as 1.5, not {text!r}") from None


def _resolve_delimiter(text: str) -> str:
    return _DELIMITER_ALIASES.get(text, text)


_parse_web_address = partial(values.parse_address, default_port=_DEFAULT_WEB_PORT)

NonEmptyString = Annotated[str, Field(min_length=1)]
StringList = Annotated[tuple[NonEmptyString, ...], _parse_with(values.split_list)]
Count = Annotated[int, Field(gt=0, le=MAX_INTEGER)]
CountOrAll = Annotated[Count | None, _map_to_none("all")]
DurationMs = Annotated[Count, _parse_with(values.parse_duration)]
DurationMsOrZero = Annotated[int, Field(ge=0, le=MAX_INTEGER), _parse_with(values.parse_duration)]
DurationMsOrOff = Annotated[DurationMs | None, _map_to_none("off")]
SizeBytes = Annotated[Count, _parse_with(values.parse_size)]
Proportion = Annotated[Fraction, Field(gt=0, le=1), _parse_with(parse_share, int, float)]
Support = Annotated[Fraction, Field(gt=0, le=1), _parse_with(_parse_support, int, float)]
Ratio = Annotated[float, Field(ge=0, allow_inf_nan=False), _parse_with(_parse_ratio)]
CountOrDuration = Annotated[InstanceOf[WindowLength], _parse_with(WindowLength.parse, int)]
TimeZone = Annotated[str | None, _parse_with(values.parse_time_zone)]
TopicName = Annotated[str, AfterValidator(_validate_topic)]
GroupId = Annotated[str, AfterValidator(_validate_group)]
BrokerList = Annotated[str, AfterValidator(_validate_brokers)]
Url = Annotated[str, AfterValidator(_validate_url)]
Encoding = Annotated[str, AfterValidator(_validate_encoding)]
Delimiter = Annotated[NonEmptyString, AfterValidator(_resolve_delimiter)]
StartPosition = Annotated[Literal["earliest", "latest"] | int, _parse_with(_parse_start_position)]
Address = Annotated[tuple[str, int], _parse_with(values.parse_address, int)]
AddressOrOff = Annotated[Address | None, _map_to_none("off")]
WebAddress = Annotated[tuple[str, int], _parse_with(_parse_web_address, int)]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], _parse_with(str.lower)]
