"""Parses event times, in ISO 8601 or as epoch numbers, to epoch milliseconds."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from functools import partial
from itertools import repeat
from operator import attrgetter, floordiv, is_, itemgetter, sub
from typing import Any

import numpy as np

from mfi_worker.model.invalid_records import InvalidRecordError
from mfi_worker.model.records import Int64Array
from mfi_worker.serde.columns import (
    ErrorsByIndex,
    collect_results,
    find_true_indices,
    format_value,
    map_values,
)

ParsedTimestamps = tuple[Int64Array, ErrorsByIndex]
"""Epoch milliseconds, with 0 for each invalid value, and the errors of those values."""

_AWARE_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAIVE_EPOCH = datetime(1970, 1, 1)
_EPOCHS_BY_IS_NAIVE = (_AWARE_EPOCH, _NAIVE_EPOCH)
_MILLISECOND = timedelta(milliseconds=1)
MIN_DATETIME_MS = (datetime.min - _NAIVE_EPOCH) // _MILLISECOND
MAX_DATETIME_MS = (datetime.max - _NAIVE_EPOCH) // _MILLISECOND

# An epoch's magnitude gives its unit: each limit is the year 5138 in its unit and 1973 in the next.
_EPOCH_LIMIT_SECONDS = 10**11
_EPOCH_LIMIT_MS = 10**14
_EPOCH_LIMIT_MICROSECONDS = 10**17
_EPOCH_TEXT = re.compile(r"-?[0-9]{1,21}(\.[0-9]+)?")
_COMPACT_DATETIME = re.compile(r"((?:19|20)[0-9]{2}[01][0-9][0-3][0-9])([0-9]{6})?")

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_RFC_3339_LAYOUT = re.compile(
    rb"(?P<local>0000-00-00[T ]00:00:00(?:\.0{1,3})?)(?:(?<=\.000)0{1,6})?"
    rb"(?P<offset>Z|[-+]00:00|)\n"
)
"""Matches a line in which each digit is replaced by 0. `local` ends at the milliseconds."""


def parse_timestamps(values: list[Any], zone: tzinfo | None = None) -> ParsedTimestamps:
    """Parses a column. A time without an offset is in `zone`, or else in UTC.

    The values of the same kind as the first are parsed in bulk, and the others one at a time.
    """
    first_value = next((value for value in values if value is not None), None)
    if type(first_value) is str:
        timestamps, unparsed_indices = _parse_iso_column(values, zone)
    else:
        timestamps, unparsed_indices = _parse_epoch_column(values)
    is_out_of_range = (timestamps < MIN_DATETIME_MS) | (timestamps > MAX_DATETIME_MS)
    indices = sorted({*unparsed_indices, *is_out_of_range.nonzero()[0].tolist()})
    if not indices:
        return timestamps, {}
    results, errors = map_values(
        partial(parse_timestamp, zone=zone), [values[index] for index in indices]
    )
    timestamps[indices] = [timestamp or 0 for timestamp in results]
    return timestamps, {indices[index]: error for index, error in errors.items()}


def parse_timestamp(value: Any, zone: tzinfo | None = None) -> int:
    """Returns epoch milliseconds, or raises `InvalidRecordError`."""
    if value is None or value == "":
        raise InvalidRecordError("bad_time", "--time finds no value")
    try:
        timestamp = _parse_text(value.strip(), zone) if type(value) is str else _parse_epoch(value)
    except ValueError, OverflowError:
        detail = f"--time finds {format_value(value)}, which is neither ISO 8601 nor an epoch"
        raise InvalidRecordError("bad_time", detail) from None
    if not MIN_DATETIME_MS <= timestamp <= MAX_DATETIME_MS:
        detail = f"--time finds {format_value(value)}, outside the years 1 to 9999"
        raise InvalidRecordError("bad_time", detail)
    return timestamp


def _parse_text(text: str, zone: tzinfo | None) -> int:
    if match := _COMPACT_DATETIME.fullmatch(text):
        text = f"{match[1]}T{match[2] or '00'}"
    elif match := _EPOCH_TEXT.fullmatch(text):
        return _parse_epoch(float(text) if match[1] else int(text))
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        parsed = datetime.fromisoformat(re.sub(r" ?(UTC|GMT|Z)$", "Z", text.upper()))
    parsed = parsed.replace(tzinfo=parsed.tzinfo or zone)
    return (parsed - _EPOCHS_BY_IS_NAIVE[parsed.tzinfo is None]) // _MILLISECOND


def _parse_epoch(number: Any) -> int:
    if type(number) not in (int, float):
        raise ValueError
    magnitude = abs(number)
    if magnitude < _EPOCH_LIMIT_SECONDS:
        # Rounding to microseconds first removes the binary error of a fraction such as .123.
        return int(round(number * 1_000_000) // 1000)
    if magnitude < _EPOCH_LIMIT_MS:
        return int(number // 1)
    return int(number // (1000 if magnitude < _EPOCH_LIMIT_MICROSECONDS else 1_000_000))


def _parse_epoch_column(values: list[Any]) -> tuple[Int64Array, list[int]]:
    """Returns the timestamps of the integers, and the indices of the values left unparsed."""
    unparsed_indices = []
    if set(map(type, values)) != {int}:
        unparsed_indices = [index for index, value in enumerate(values) if type(value) is not int]
        values = [value if type(value) is int else 0 for value in values]
    try:
        numbers = np.fromiter(values, np.int64, len(values))
    except OverflowError:
        return np.zeros(len(values), np.int64), list(range(len(values)))
    if values and numbers.min() >= _EPOCH_LIMIT_SECONDS and numbers.max() < _EPOCH_LIMIT_MS:
        return numbers, unparsed_indices
    timestamps = numbers // 1_000_000
    for limit, converted in (
        (_EPOCH_LIMIT_MICROSECONDS, numbers // 1000),
        (_EPOCH_LIMIT_MS, numbers),
        (_EPOCH_LIMIT_SECONDS, numbers * 1000),
    ):
        np.copyto(timestamps, converted, where=(-limit < numbers) & (numbers < limit))
    return timestamps, unparsed_indices


def _parse_iso_column(values: list[Any], zone: tzinfo | None) -> tuple[Int64Array, list[int]]:
    """Returns the timestamps of the ISO 8601 strings, and the indices of the unparsed values."""
    if (timestamps := _parse_fixed_width_column(values, zone)) is not None:
        return timestamps, []
    datetimes, errors = collect_results(
        map(datetime.fromisoformat, values), (TypeError, ValueError), _AWARE_EPOCH
    )
    unparsed_indices = list(errors)
    # Some epochs in digits are also valid ISO 8601 in its basic format, which has no hyphens.
    separators, _ = collect_results(map(itemgetter(4), values), (TypeError, LookupError))
    if separators.count("-") != len(separators):
        unparsed_indices += find_true_indices(separator != "-" for separator in separators)
    if zone:
        datetimes = [value if value.tzinfo else value.replace(tzinfo=zone) for value in datetimes]
    is_naive = map(is_, map(attrgetter("tzinfo"), datetimes), repeat(None))
    durations = map(sub, datetimes, map(_EPOCHS_BY_IS_NAIVE.__getitem__, is_naive), strict=True)
    milliseconds = map(floordiv, durations, repeat(_MILLISECOND))
    return np.fromiter(milliseconds, np.int64, len(datetimes)), unparsed_indices


def _parse_fixed_width_column(values: list[Any], zone: tzinfo | None) -> Int64Array | None:
    """Parses with numpy. Returns None unless all values are valid and have one RFC 3339 layout."""
    try:
        lines = ("\n".join(values) + "\n").encode()
    except TypeError, UnicodeEncodeError:
        return None
    layouts = lines.translate(_DIGITS_TO_ZERO)
    layout = _RFC_3339_LAYOUT.match(layouts)
    if layout is None or layouts != layout[0] * len(values) or (zone and not layout["offset"]):
        return None
    width = layout.end()
    local_times = np.ndarray(len(values), f"S{layout.end('local')}", lines, strides=(width,))
    try:
        timestamps: Int64Array = local_times.astype("datetime64[ms]").view(np.int64)
    except ValueError:
        return None
    if timestamps.min() < MIN_DATETIME_MS:
        return None
    if layout["offset"] in (b"", b"Z"):
        return timestamps
    characters = np.frombuffer(lines, np.uint8).reshape(len(values), width)
    digits = characters[:, layout.start("offset") + 1 : -1].astype(np.int64) - ord("0")
    hours = 10 * digits[:, 0] + digits[:, 1]
    minutes = 10 * digits[:, 3] + digits[:, 4]
    if hours.max() > 23 or minutes.max() > 59:
        return None
    sign = -1 if layout["offset"].startswith(b"-") else 1
    timestamps -= (60 * hours + minutes) * (sign * 60_000)
    return timestamps
