"""Maps timestamps to the bounds of time windows and session buckets. All times are epoch ms."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from mfi_worker.model.records import Int64Array

_HOUR_MS = 3_600_000
_MILLISECOND = timedelta(milliseconds=1)
_MIN_CALENDAR_MS = -62_135_000_000_000
_MAX_CALENDAR_MS = 253_402_000_000_000
"""These two lie a few days inside the years 1 to 9999, which `datetime` supports."""


class WindowAssigner:
    """Half-open windows of `size_ms` that start at multiples of `slide_ms` since the epoch."""

    def __init__(self, size_ms: int, slide_ms: int) -> None:
        self._size_ms = size_ms
        self._slide_ms = slide_ms

    def get_end_after(self, timestamp: int) -> int:
        """Returns the earliest window end that is later than `timestamp`."""
        return ((timestamp - self._size_ms) // self._slide_ms + 1) * self._slide_ms + self._size_ms

    def get_ends_after(self, timestamps: Int64Array) -> Int64Array:
        return ((timestamps - self._size_ms) // self._slide_ms + 1) * self._slide_ms + self._size_ms

    def get_first_end_starting_after(self, timestamp: int) -> int:
        """Returns the end of the first window that starts later than `timestamp`."""
        return self.get_end_after(timestamp + self._size_ms)

    def get_start(self, end: int) -> int:
        return end - self._size_ms

    def get_starts(self, ends: Int64Array) -> Int64Array:
        return ends - self._size_ms


class _ZonedWindowAssigner(WindowAssigner):
    """The same windows in a time zone's local time, where a day may have 23 or 25 hours."""

    def __init__(self, size_ms: int, slide_ms: int, time_zone: str) -> None:
        super().__init__(size_ms, slide_ms)
        self._time_zone = time_zone

    def get_end_after(self, timestamp: int) -> int:
        # The search starts early enough for any change of the UTC offset.
        local_end = super().get_end_after(self._to_local(timestamp) - 25 * _HOUR_MS)
        while self._to_utc(local_end) <= timestamp:
            local_end += self._slide_ms
        return self._to_utc(local_end)

    def get_ends_after(self, timestamps: Int64Array) -> Int64Array:
        ends = set()
        for period_start in (np.unique(timestamps // self._slide_ms) * self._slide_ms).tolist():
            end = period_start - 1
            while end < period_start + self._slide_ms:
                end = self.get_end_after(end)
                ends.add(end)
        sorted_ends = np.array(sorted(ends), np.int64)
        return sorted_ends[np.searchsorted(sorted_ends, timestamps, "right")]

    def get_first_end_starting_after(self, timestamp: int) -> int:
        return self.get_end_after(self._to_utc(self._to_local(timestamp) + self._size_ms))

    def get_start(self, end: int) -> int:
        # An end in the hour that daylight saving time skips converts to a later local time.
        local_end = self._to_local(end)
        aligned_end = super().get_end_after(local_end) - self._slide_ms
        if self._to_utc(aligned_end) == end:
            local_end = aligned_end
        return self._to_utc(local_end - self._size_ms)

    def get_starts(self, ends: Int64Array) -> Int64Array:
        distinct_ends, indices = np.unique(ends, return_inverse=True)
        return np.array(list(map(self.get_start, distinct_ends.tolist())), np.int64)[indices]

    def _to_local(self, timestamp: int) -> int:
        return timestamp + _get_utc_offset_ms(self._time_zone, timestamp, is_local=False)

    def _to_utc(self, local_time: int) -> int:
        return local_time - _get_utc_offset_ms(self._time_zone, local_time, is_local=True)


def create_window_assigner(size_ms: int, slide_ms: int, time_zone: str | None) -> WindowAssigner:
    """A slide under two hours ignores the zone, whose offset changes would skip or repeat one."""
    if time_zone and slide_ms >= 2 * _HOUR_MS:
        return _ZonedWindowAssigner(size_ms, slide_ms, time_zone)
    return WindowAssigner(size_ms, slide_ms)


@lru_cache(4096)
def _get_utc_offset_ms(time_zone: str, timestamp: int, is_local: bool) -> int:
    """Returns the zone's offset at `timestamp`, which is in local time if `is_local`."""
    zone = ZoneInfo(time_zone)
    elapsed = min(max(timestamp, _MIN_CALENDAR_MS), _MAX_CALENDAR_MS) * _MILLISECOND
    instant = datetime(1970, 1, 1, tzinfo=zone if is_local else UTC) + elapsed
    return (instant.astimezone(zone).utcoffset() or timedelta()) // _MILLISECOND
