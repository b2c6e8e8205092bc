"""The watermark of one partition: how far it has advanced in event time, ignoring outliers.

The watermark is the highest confirmed timestamp. A timestamp is confirmed once `LOOKAHEAD` later
records follow it, none older by more than `max_out_of_orderness_ms`. At the end of a partition,
where no records follow, the worker's own clocks can confirm it instead.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mfi_worker.model.records import MIN_TIMESTAMP, Int64Array

IDLE_TIMEOUT_MS = 3000
"""Records of the same event time are expected to reach their partitions within this time."""
LOOKAHEAD = 16

# This many following records confirm a timestamp that has waited for `IDLE_TIMEOUT_MS`.
_MIN_FOLLOWERS_IF_PAST = 2
_MIN_FOLLOWERS_IF_FUTURE = 4
_MAX_CLOCK_SKEW_MS = 1000
_RECENT_MS = 60_000
"""A timestamp that is at most this far behind the wall clock needs no following record."""


class ProcessingTime(NamedTuple):
    connected_time_ms: int
    """How long the worker has been polling a responsive broker, excluding stalls and outages."""
    wall_time_ms: int


class Watermarks(NamedTuple):
    values: Int64Array
    """The watermark before the first record, and after each."""
    final_count: int
    """The watermarks after this many leading records will not change."""


class WatermarkGenerator:
    """Without event time, the watermark only orders the partitions by their Kafka timestamps.

    It then confirms the last records provisionally, so that none has to wait, and retracts that
    if later records are older.
    """

    def __init__(self, max_out_of_orderness_ms: int, uses_event_time: bool) -> None:
        self._max_out_of_orderness_ms = max_out_of_orderness_ms
        self._uses_event_time = uses_event_time
        self.watermark_ms = MIN_TIMESTAMP
        # The last `2 * LOOKAHEAD` consumed records. The later half is unconfirmed, and needs the
        # earlier half to tell outliers.
        self._consumed_timestamps: Int64Array = np.empty(0, np.int64)
        self._consumed_arrival_times: Int64Array = np.empty(0, np.int64)

    def compute_watermarks(
        self, timestamps: Int64Array, arrival_times_ms: Int64Array, now: ProcessingTime | None
    ) -> Watermarks:
        """Computes the watermarks of the next records, without consuming them.

        `arrival_times_ms` are in connected time. `now` is None if more records are sure to follow.
        """
        consumed_count = len(self._consumed_timestamps)
        timestamps = np.concatenate([self._consumed_timestamps, timestamps])
        is_valid = _count_older_followers(timestamps, self._max_out_of_orderness_ms) == 0
        confirmed = np.where(is_valid, timestamps, MIN_TIMESTAMP)
        confirmed[: max(0, consumed_count - LOOKAHEAD)] = MIN_TIMESTAMP
        tail_start = max(0, len(timestamps) - LOOKAHEAD)
        if now is None:
            confirmed[tail_start:] = MIN_TIMESTAMP
            final_count = tail_start
        elif self._uses_event_time:
            confirmed[tail_start:] = MIN_TIMESTAMP
            arrival_times_ms = np.concatenate([self._consumed_arrival_times, arrival_times_ms])
            final_count = self._confirm_tail(
                timestamps, arrival_times_ms, is_valid[tail_start:].tolist(), confirmed, now
            )
        else:
            final_count = len(timestamps)
        watermarks = np.maximum.accumulate(np.concatenate([[self.watermark_ms], confirmed]))
        return Watermarks(watermarks[consumed_count:], max(0, final_count - consumed_count))

    def record_consumed(
        self, timestamps: Int64Array, arrival_times_ms: Int64Array, watermark_ms: int
    ) -> None:
        """`watermark_ms` is the watermark after the last of these records."""
        self.watermark_ms = watermark_ms if self._uses_event_time else MIN_TIMESTAMP
        self._consumed_timestamps = _keep_newest(self._consumed_timestamps, timestamps)
        self._consumed_arrival_times = _keep_newest(self._consumed_arrival_times, arrival_times_ms)

    def get_recent_timestamps(self, max_older_followers: int) -> Int64Array:
        """Returns the last consumed timestamps that at most this many older records followed."""
        counts = _count_older_followers(self._consumed_timestamps, self._max_out_of_orderness_ms)
        return self._consumed_timestamps[-LOOKAHEAD:][counts[-LOOKAHEAD:] <= max_older_followers]

    def _confirm_tail(
        self,
        timestamps: Int64Array,
        arrival_times_ms: Int64Array,
        is_tail_valid: list[bool],
        confirmed: Int64Array,
        now: ProcessingTime,
    ) -> int:
        """Fills in the last elements of `confirmed`. Returns how many records are final."""
        tail_start = len(timestamps) - len(is_tail_valid)
        final_count = tail_start
        watermark_ms = max(self.watermark_ms, int(confirmed.max(initial=MIN_TIMESTAMP)))
        # Event time minus arrival time, which stays about constant on a live stream.
        offset_ms = MIN_TIMESTAMP
        if watermark_ms in timestamps:
            offset_ms = watermark_ms - int(arrival_times_ms[timestamps == watermark_ms].max())
        tail = zip(
            timestamps[tail_start:].tolist(),
            arrival_times_ms[tail_start:].tolist(),
            is_tail_valid,
            strict=True,
        )
        for index, (timestamp, arrival_ms, is_valid) in enumerate(tail, tail_start):
            has_timed_out = now.connected_time_ms - arrival_ms >= IDLE_TIMEOUT_MS
            age_ms = now.wall_time_ms - timestamp
            min_followers = _MIN_FOLLOWERS_IF_PAST if age_ms >= 0 else _MIN_FOLLOWERS_IF_FUTURE
            has_followers = len(timestamps) - 1 - index >= min_followers
            is_recent = -_MAX_CLOCK_SKEW_MS <= age_ms <= _RECENT_MS
            has_usual_offset = timestamp - arrival_ms <= offset_ms + _MAX_CLOCK_SKEW_MS
            is_confirmed = has_usual_offset or (has_timed_out and (has_followers or is_recent))
            if is_valid and timestamp > watermark_ms and is_confirmed:
                confirmed[index] = timestamp
                watermark_ms = timestamp
                offset_ms = timestamp - arrival_ms
                final_count = index + 1
            elif index == final_count and (
                has_timed_out or timestamp <= watermark_ms or not is_valid
            ):
                final_count += 1
        return final_count


def compute_idle_watermark(generators: Iterable[WatermarkGenerator]) -> int:
    """Returns the watermark of partitions that are all idle, whose last records confirm each other.

    A timestamp is confirmed if every partition has reached it, or if it is at most twice the
    median interval between the last records past a confirmed one.
    """
    generators = list(generators)
    watermark_ms = max(generator.watermark_ms for generator in generators)
    recent = [generator.get_recent_timestamps(max_older_followers=0) for generator in generators]
    recent = list(filter(len, recent))
    if not recent:
        return watermark_ms
    timestamps = np.sort(np.concatenate(recent))
    common_ms = min(int(partition_timestamps.max()) for partition_timestamps in recent)
    if np.count_nonzero(timestamps >= common_ms) > _MIN_FOLLOWERS_IF_PAST and len(recent) > 1:
        watermark_ms = max(watermark_ms, common_ms)
    intervals = np.sort(np.diff(timestamps))
    max_interval_ms = 2 * int(intervals[(len(intervals) - 1) // 2]) if len(intervals) else 0
    for timestamp in timestamps[timestamps > watermark_ms].tolist():
        if timestamp - watermark_ms <= max_interval_ms:
            watermark_ms = timestamp
    return watermark_ms


def _keep_newest(old_values: Int64Array, new_values: Int64Array) -> Int64Array:
    return np.concatenate([old_values, new_values[-2 * LOOKAHEAD :]])[-2 * LOOKAHEAD :]


def _count_older_followers(timestamps: Int64Array, tolerance_ms: int) -> Int64Array:
    """Returns, for each record, how many of the next `LOOKAHEAD` are older by over `tolerance_ms`.

    A record that is older than three quarters of those before it is itself the outlier, and is
    not counted.
    """
    counts = np.zeros(len(timestamps), np.int64)
    if (np.maximum.accumulate(timestamps) - timestamps <= tolerance_ms).all():
        return counts
    tolerated = timestamps + tolerance_ms
    is_older_by_distance = {
        distance: tolerated[distance:] < timestamps[:-distance]
        for distance in range(1, LOOKAHEAD + 1)
    }
    newer_predecessor_counts = np.zeros(len(timestamps), np.int8)
    for distance, is_older in is_older_by_distance.items():
        newer_predecessor_counts[distance:] += is_older
    predecessor_counts = np.arange(len(timestamps)).clip(4, LOOKAHEAD)
    is_counted = 4 * newer_predecessor_counts < 3 * predecessor_counts
    for distance, is_older in is_older_by_distance.items():
        counts[:-distance] += is_older & is_counted[distance:]
    return counts
