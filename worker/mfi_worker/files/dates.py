"""Parses the date formats of spreadsheets, logs and email in a table's `--time` column."""

import re
from collections.abc import Iterable
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import Any, Literal

import numpy as np
lazy from dateutil import parser

from mfi_worker.model.errors import UsageError
from mfi_worker.model.invalid_records import InvalidRecordError
from mfi_worker.serde.columns import format_value, map_distinct_values
from mfi_worker.serde.expressions import Expression
from mfi_worker.serde.timestamps import ParsedTimestamps, parse_timestamp

type DateOrder = Literal["dmy", "mdy", "ymd"]

_MAX_DATE_CHARS = 100
_NUMERIC_DATE = re.compile(
    r"(?<![0-9:])([0-9]{1,4})[./ -] ?([0-9]{1,2})[./ -] ?([0-9]{1,4})(?![0-9:])"
)
# Removing the time of day leaves few distinct dates for dateutil, which takes 50 µs per call.
_TIME_OF_DAY = re.compile(
    r"(?:(?<=[0-9])T|\bat |:)?(?<![0-9])([0-9]{1,2}):([0-9]{2})(:[0-9]{2}(?:[.,][0-9]+)?)?"
    r"\s*(?:([ap])\.?m\b\.?)?\s*(?:(?:UTC|GMT)(?=[-+]))?(Z\b|UTC|GMT|[-+][0-9:]{2,5})?(?: \(.*\))?",
    re.IGNORECASE,
)
_HHMMSS = re.compile(r"(?<!\S)([01]?[0-9]|2[0-3])([0-5][0-9])([0-5][0-9])$")
_SIX_DIGIT_DATE = re.compile(r"^([0-9]{2})([0-9]{2})([0-9]{2})$")
_YYMMDD = re.compile(r"[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])")
# A spreadsheet's serial day numbers for the years 1982 to 2064.
_SERIAL_DAY = re.compile(r"[345][0-9]{4}([.,][0-9]+)?")


def infer_date_order(cell_batches: Iterable[list[str]]) -> DateOrder | None:
    """Returns the order of the first unambiguous date, or None if there is none.

    It consumes as few batches as possible: one without a day-or-month-first date ends the search.
    """
    for cells in cell_batches:
        dates = filter(None, map(_NUMERIC_DATE.search, dict.fromkeys(cells)))
        leading_fields = [(int(date[1]), int(date[2])) for date in dates if len(date[1]) <= 2]
        if cells and not leading_fields:
            break
        for first, second in leading_fields:
            if max(first, second) > 12:
                return "dmy" if first > 12 else "mdy"
    return None


def reject_partial_timestamps(
    cells: list[str], time_expression: Expression, column_names: list[str]
) -> None:
    """Raises `UsageError` for a column of HHMMSS or YYMMDD, which would parse as epoch seconds."""
    cells = list(filter(None, cells))
    if all(len(cell) <= 5 for cell in cells):
        return
    if all(_HHMMSS.match(cell) or _TIME_OF_DAY.fullmatch(cell) for cell in cells):
        description = "a time of day (HHMMSS) with no date"
    elif all(map(_YYMMDD.fullmatch, cells)):
        description = "a date (YYMMDD) with no time"
    else:
        return
    names = [name for role in ("date", "time") for name in column_names if name.lower() == role]
    argument = format_value(",".join(names)) if len(names) == 2 else "DATE_COLUMN,TIME_COLUMN"
    raise UsageError(
        f"{time_expression} finds {format_value(cells[0])}, {description}. "
        f"Specify both columns: --time {argument}."
    )


def parse_time_cells(
    cells: list[Any], zone: tzinfo | None, date_order: DateOrder | None
) -> ParsedTimestamps:
    """Returns epoch milliseconds, with 0 for an invalid cell, and the errors by index."""
    timestamps, errors = map_distinct_values(
        lambda cell: _parse_time_cell((cell or "").strip(), zone, date_order), cells
    )
    for index in errors:
        timestamps[index] = 0
    return np.array(timestamps, np.int64), errors


def _parse_time_cell(text: str, zone: tzinfo | None, date_order: DateOrder | None) -> int:
    if _SERIAL_DAY.fullmatch(text):
        hint = "which looks like a spreadsheet's serial day number; save the column as dates"
        raise InvalidRecordError("bad_time", f"--time finds {format_value(text)}, {hint}")
    try:
        return parse_timestamp(text, zone)
    except InvalidRecordError:
        if not text:
            raise
    try:
        return parse_timestamp(_convert_to_iso(text, date_order), zone)
    except ValueError, OverflowError:
        expected = "a date such as 2027-01-31 14:30"
        if date_order:
            expected += f" or in the order {date_order}"
        raise InvalidRecordError(
            "bad_time", f"--time finds {format_value(text)}, not {expected}"
        ) from None


def _convert_to_iso(text: str, date_order: DateOrder | None) -> str:
    text = _HHMMSS.sub(r"\1:\2:\3", text.strip("[]"))
    time_match = _TIME_OF_DAY.search(text)
    if not time_match:
        date = _parse_date(text, date_order)
        return f"{date.date()}T{date.time()}"
    date = _parse_date(f"{text[: time_match.start()]} {text[time_match.end() :]}", date_order)
    if date.time() != datetime.min.time():
        raise ValueError(f"{text!r} has two times of day")
    return f"{date.date()}T{_format_iso_time(time_match)}"


@lru_cache(4096)
def _parse_date(text: str, date_order: DateOrder | None) -> datetime:
    """Raises `ValueError` where dateutil would default a missing field or swap day and month."""
    text, is_six_digit_date = _SIX_DIGIT_DATE.subn(r"\1-\2-\3", text.strip(", "))
    if len(text) > _MAX_DATE_CHARS or ":" in text:
        raise ValueError(f"{text!r} is not a date")
    fields = _NUMERIC_DATE.search(text)
    if fields and (len(fields[1]) == 4 or (is_six_digit_date and not date_order)):
        date_order = "ymd"
    elif fields and date_order is None and int(fields[1]) != int(fields[2]):
        hint = "in which the order of day and month is ambiguous; pass --date-order dmy or mdy"
        raise InvalidRecordError("bad_time", f"--time finds {format_value(text)}, {hint}")
    parser_info = parser.parserinfo(
        dayfirst=bool(fields) and date_order == "dmy", yearfirst=date_order == "ymd"
    )
    # The two results differ if and only if dateutil took a field from its default.
    date, control_date = (
        parser.parse(text, parser_info, default=default, tzinfos=_reject_time_zone)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
    )
    if date != control_date:
        raise ValueError(f"{text!r} lacks a year, month or day")
    if fields and date.month != int(fields[(date_order or "dmy").index("m") + 1]):
        raise ValueError(f"{text!r} is not in the order {date_order}")
    return date


def _reject_time_zone(name: str | None, offset: int | None) -> None:
    """A `tzinfos` callback. An abbreviation such as CST denotes several time zones."""
    if name or offset is not None:
        raise ValueError(f"ambiguous time zone {name!r}")


def _format_iso_time(time_match: re.Match[str]) -> str:
    hour_text, minute, second, meridiem, utc_offset = time_match.groups("")
    hour = int(hour_text)
    if meridiem:
        if hour > 12:
            raise ValueError(f"{time_match[0]!r} is not a 12-hour time")
        hour = hour % 12 + (12 if meridiem.lower() == "p" else 0)
    return f"{hour:02}:{minute}{second}{utc_offset}"
