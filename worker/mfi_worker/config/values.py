"""Parsers for durations, sizes, times, addresses and lists. Invalid text raises ValueError."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from typing import Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import ByteSize

# The sum of two values must fit in the int64 arrays that store them.
MAX_INTEGER = 2**61

_DEFAULT_HTTP_PORT = 9464
_MAX_PORT = 65535
_MAX_DURATION_YEARS = 10_000
_UNIT_MS = {"w": 604_800_000, "d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_DECIMAL_PATTERN = r"(?:\d+\.?\d*|\.\d+)"
_DURATION_TERM_PATTERN = rf"({_DECIMAL_PATTERN})\s*(ms|[wdhms])\s*"
_COUNT_PATTERN = r"\d+(?:_\d+)*"


def parse_duration(text: str) -> int:
    """Returns the milliseconds in a duration such as `500ms`, `15m` or `1h30m`."""
    if text == "0":
        return 0
    if not re.fullmatch(f"(?:{_DURATION_TERM_PATTERN})+", text):
        raise ValueError(f"{text!r} is not a duration such as 500ms, 5s, 15m, 2h or 7d")
    terms = re.findall(_DURATION_TERM_PATTERN, text)
    duration_ms = sum(Fraction(amount) * _UNIT_MS[unit] for amount, unit in terms)
    if duration_ms != int(duration_ms):
        raise ValueError(f"{text!r} is not a whole number of milliseconds")
    if duration_ms > _MAX_DURATION_YEARS * 366 * _UNIT_MS["d"]:
        raise ValueError(f"{text!r} is too large: the maximum is {_MAX_DURATION_YEARS:,} years")
    return int(duration_ms)


def format_duration(duration_ms: int) -> str:
    """Returns `duration_ms` formatted in the largest unit, up to days, that divides it."""
    unit = next(unit for unit in ("d", "h", "m", "s", "ms") if duration_ms % _UNIT_MS[unit] == 0)
    return f"{duration_ms // _UNIT_MS[unit]}{unit}"


def parse_size(text: str) -> int:
    """Returns the bytes in a size such as `512MB` (powers of 1000) or `2GiB` (powers of 1024).

    Only the units come from `ByteSize`. Its parser rejects Kubernetes' `2Gi`, accepts a number
    without a unit, and ignores trailing text, so that `1,5GB` would be 1 byte.
    """
    match = re.fullmatch(rf"({_DECIMAL_PATTERN})\s*(?:([kmgt]i?)b?|b)", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512MB or 2GiB")
    amount, unit_prefix = match.groups(default="")
    return int(Fraction(amount) * ByteSize.byte_sizes[f"{unit_prefix}b"])


def parse_time_zone(text: str) -> str | None:
    """Returns the IANA zone name in its canonical letter case, or None for UTC."""
    canonical_names = {name.lower(): name for name in available_timezones()}
    name = canonical_names.get(text.lower())
    if name is None or name == "localtime":
        raise ValueError(f"{text!r} is not a time zone such as Europe/Berlin or America/New_York")
    return None if name in ("UTC", "Etc/UTC") else name


def parse_timestamp(text: str, time_zone: str | None = None) -> int:
    """Returns the epoch milliseconds of an ISO 8601 time.

    A time without a UTC offset is interpreted in `time_zone`, or in UTC if that is None.
    """
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a time such as 2027-01-02T10:00:00Z") from None
    if parsed.tzinfo is None:
        parsed = parsed.replace(tzinfo=ZoneInfo(time_zone) if time_zone else UTC)
    since_epoch = parsed - datetime.fromtimestamp(0, UTC)
    if since_epoch < timedelta(0):
        raise ValueError(f"{text!r} is before 1970")
    return since_epoch // timedelta(milliseconds=1)


def parse_address(text: str, default_port: int = _DEFAULT_HTTP_PORT) -> tuple[str, int]:
    """Returns the host and port of `host:port`, `[::1]:port`, `host` or `port`.

    The host defaults to the loopback address.
    """
    address = f":{text}" if text.isdigit() else text
    match = re.fullmatch(r"(?P<host>[\w.-]*|\[[\w:.%]+\])(?::(?P<port>\d+))?", address)
    if not text or not match or int(match["port"] or 0) > _MAX_PORT:
        raise ValueError(f"{text!r} is not an address such as 127.0.0.1:{default_port}")
    return match["host"].strip("[]") or "127.0.0.1", int(match["port"] or default_port)


def split_list(text: str) -> list[str]:
    """Splits `text` at commas, except inside the brackets of a path or a glob pattern."""
    elements = [""]
    bracket_depth = 0
    for character in text:
        if character in "([{":
            bracket_depth += 1
        elif character in ")]}":
            bracket_depth = max(0, bracket_depth - 1)
        if character == "," and bracket_depth == 0:
            elements.append("")
        else:
            elements[-1] += character
    return [element.strip() for element in elements if element.strip()]


@dataclass(frozen=True)
class WindowLength:
    """The length of a window or a slide: a basket count, milliseconds, or unbounded (landmark)."""

    unit: Literal["baskets", "ms", "landmark"]
    amount: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if text == "landmark":
            return cls("landmark", 0)
        if re.fullmatch(_COUNT_PATTERN, text):
            length = cls("baskets", int(text))
        elif re.match(_DURATION_TERM_PATTERN, text):
            length = cls("ms", parse_duration(text))
        else:
            raise ValueError(
                f"{text!r} is not a count of baskets (10000), a duration (15m) or landmark"
            )
        if length.amount == 0:
            raise ValueError("must be above 0")
        if length.amount > MAX_INTEGER:
            raise ValueError(f"{text!r} is too large")
        return length

    def __str__(self) -> str:
        if self.unit == "landmark":
            return "landmark"
        return format_duration(self.amount) if self.unit == "ms" else str(self.amount)


@dataclass(frozen=True)
class RangeBound:
    """The start or the end of a range of a topic.

    Attributes:
        time: A timestamp in epoch milliseconds.
        offsets: One offset for all partitions, or a mapping from partition to offset.
    """

    timestamp_ms: int | None = None
    offsets: dict[int, int] | int | None = None

    @classmethod
    def parse(cls, text: str, time_zone: str | None = None) -> Self:
        """Parses `1200`, `0:100,1:250` or an ISO 8601 time, by default in `time_zone`."""
        if re.fullmatch(r"\d{1,18}", text):
            return cls(offsets=int(text))
        matches = [re.fullmatch(r"(\d{1,9}):(\d{1,18})", pair) for pair in split_list(text)]
        if matches and all(matches):
            offsets = {int(match[1]): int(match[2]) for match in matches if match}
            if len(offsets) < len(matches):
                raise ValueError(f"{text!r} names a partition twice")
            return cls(offsets=offsets)
        try:
            return cls(timestamp_ms=parse_timestamp(text, time_zone))
        except ValueError as error:
            raise ValueError(f"{error}; offsets are written 1200 or 0:100,1:250") from None
