"""`--time-zone`: window bounds in local time, and timestamps without a UTC offset."""

import json
import random
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from mfi_worker.config import Settings
from mfi_worker.stream.window_assigner import create_window_assigner
from tests.support.durations import DAY, SECOND
from tests.support.orders import parse_timestamp_ms
from tests.support.simulation import Simulation

LOS_ANGELES_FLAG = "--time-zone=America/Los_Angeles"
DAILY_WINDOW_FLAGS = "--time=at", "--window=1d", "--slide=1d", "--json"


def parse_windows(output):
    """Returns each result's start and end, to the minute, and its basket count."""
    windows = [json.loads(line)["window"] for line in output.splitlines()]
    return [(window["start"][:16], window["end"][:16], window["baskets"]) for window in windows]


def test_a_local_day_is_one_window(mfi, tmp_path):
    path = tmp_path / "day.jsonl"
    timestamps = [f"2026-03-09T{hour:02}:00:00-08:00" for hour in (9, 15, 17, 20)]
    records = [{"at": timestamp, "items": ["rice"]} for timestamp in timestamps]
    path.write_text("\n".join(map(json.dumps, records)))
    utc_windows = parse_windows(mfi("mine", path, *DAILY_WINDOW_FLAGS).out)
    assert [basket_count for *_, basket_count in utc_windows] == [2, 2]
    local_windows = parse_windows(mfi("mine", path, *DAILY_WINDOW_FLAGS, LOS_ANGELES_FLAG).out)
    assert local_windows == [("2026-03-09T07:00", "2026-03-10T07:00", 4)]


@pytest.mark.parametrize("template", ["2026-03-{:02}T{:02}:30", "{}.3.2026 {}:30"])
def test_times_without_an_offset_are_local_and_a_day_may_have_23_hours(mfi, tmp_path, template):
    path = tmp_path / "days.csv"
    rows = [f"{template.format(day, hour)},rice;oil" for day in (7, 8, 9) for hour in (0, 23)]
    path.write_text("\n".join(["at,items", *rows]))
    flags = "--items=items", "--date-order=dmy", LOS_ANGELES_FLAG.lower()
    assert parse_windows(mfi("mine", path, *DAILY_WINDOW_FLAGS, *flags).out) == [
        ("2026-03-07T08:00", "2026-03-08T08:00", 2),
        ("2026-03-08T08:00", "2026-03-09T07:00", 2),
        ("2026-03-09T07:00", "2026-03-10T07:00", 2),
    ]


def test_the_worker_has_local_buckets_and_a_day_of_25_hours():
    settings = {"window": "1d", "slide": "1d", "basket_every": "1d", "time": "at"}
    with Simulation(**settings, time_zone="Europe/Berlin") as simulation:
        for day in range(24, 29):
            for hour in (0, 12, 23):
                simulation.send({"items": [f"{hour}"], "at": f"2026-10-{day} {hour:02}:30"})
        closed_windows = simulation.run(10 * SECOND).get_closed_windows()
    result = closed_windows[None, parse_timestamp_ms("2026-10-25T23:00Z")]
    assert result["window"]["start"] == "2026-10-24T22:00:00.000Z"
    assert result["itemsets"] == [{"items": ["0", "12", "23"], "count": 1, "support": 1}]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe"])
def test_weekly_windows_end_at_local_midnight(zone):
    """Santiago skips a midnight, and Lord Howe's clocks change by half an hour."""
    assigner = create_window_assigner(7 * DAY, DAY, zone)
    rng = random.Random(zone)
    year_start_ms = parse_timestamp_ms("2026-01-01T00:00Z")
    timestamps = [year_start_ms + rng.randrange(365 * DAY) for _ in range(2000)]
    ends = assigner.get_ends_after(np.array(timestamps))
    starts = assigner.get_starts(ends)
    for timestamp_ms, start_ms, end_ms in zip(timestamps, starts, ends, strict=True):
        local_time = datetime.fromtimestamp(timestamp_ms / SECOND, ZoneInfo(zone))
        midnight = datetime(
            local_time.year, local_time.month, local_time.day, tzinfo=ZoneInfo(zone)
        )
        assert start_ms == (midnight - timedelta(days=6)).timestamp() * SECOND
        assert end_ms == (midnight + timedelta(days=1)).timestamp() * SECOND


def test_the_zone_is_validated_and_applies_to_start(mfi):
    process = mfi("run", "--time-zone=Pacific Time")
    assert process.code == 2
    assert "is not a time zone such as Europe/Berlin" in process.err
    start_ms = Settings(start="2027-01-02T09:00", time_zone="Asia/Tokyo").start
    assert start_ms == parse_timestamp_ms("2027-01-02T00:00Z")
    assert Settings(time_zone="utc").time_zone is None
