"""Builds micro-batches. Every clock-dependent decision is made here, and none in the pipeline."""

import numpy as np

from mfi_worker.model.records import MIN_TIMESTAMP, Int64Array, RecordBatch
from mfi_worker.stream.micro_batch import MicroBatch
from mfi_worker.stream.partition_group import IdleStatus
from mfi_worker.stream.pipeline import Pipeline
from mfi_worker.stream.watermarks import IDLE_TIMEOUT_MS

_OUTLIER_RELEASE_TIMEOUT_MS = 60_000
"""Once the input is idle this long, even an outlier is processed, unless it lies in the future."""
_MAX_LIVE_LAG_MS = 60_000
"""A stream whose last record was at most this old is taken to advance with the wall clock."""


class TriggerPolicy:
    def __init__(self, pipeline: Pipeline, max_wait_ms: int | None, key_ttl_ms: int) -> None:
        """`max_wait_ms` is the longest that a basket waits for a result. None turns that off."""
        config = pipeline.config
        self._pipeline = pipeline
        self._config = config
        self._key_ttl_ms = key_ttl_ms
        self._max_wait_ms = max_wait_ms
        if max_wait_ms is not None and config.is_keyed:
            # A key gets its last result before it expires.
            self._max_wait_ms = min(max_wait_ms, key_ttl_ms)
        # A session closes as soon as its gap has passed, so its records are sorted first.
        self._reorder_delay_ms = config.max_out_of_orderness_ms if config.session_gap_ms else 0
        self._restored_idle_duration_ms = pipeline.idle_duration_ms

    def build_timer_batch(self, clock_ms: int, watermark_ms: int = MIN_TIMESTAMP) -> MicroBatch:
        """Returns a batch without records, which fires the timers that are due at `clock_ms`."""
        pipeline = self._pipeline
        batch = MicroBatch(
            clock_ms,
            initial_invalid_count=pipeline.initial_invalid_count,
            idle_duration_ms=pipeline.idle_duration_ms,
            key_ttl_cutoff_ms=clock_ms - self._key_ttl_ms,
        )
        if self._max_wait_ms is not None:
            batch.early_trigger_cutoff_ms = clock_ms - self._max_wait_ms
            batch.view_time_ms = MIN_TIMESTAMP
        if self._config.uses_event_time:
            batch.watermark_ms = max(watermark_ms, pipeline.watermark_ms)
            batch.release_until_ms = _shift_time(batch.watermark_ms, -self._reorder_delay_ms)
        return batch

    def build_record_batch(
        self, clock_ms: int, records: RecordBatch, record_watermarks: Int64Array, watermark_ms: int
    ) -> MicroBatch:
        """`watermark_ms` is the watermark after the last message, which may hold no record."""
        batch = self.build_timer_batch(clock_ms, watermark_ms)
        if not records:
            return batch
        batch.records = records
        batch.idle_duration_ms = 0
        self._restored_idle_duration_ms = 0
        if self._config.uses_event_time:
            timestamps = records.timestamps
            watermarks = np.maximum(record_watermarks - self._reorder_delay_ms, MIN_TIMESTAMP)
            if (timestamps[1:] < timestamps[:-1]).any() or (timestamps < watermarks).any():
                batch.record_watermarks = watermarks
        return batch

    def build_idle_batch(self, clock_ms: int, status: IdleStatus, wall_time_ms: int) -> MicroBatch:
        """An idle input closes sessions and moves the current view, as if stream time advanced."""
        batch = self.build_timer_batch(clock_ms, status.watermark_ms)
        batch.idle_duration_ms = self._restored_idle_duration_ms + status.idle_duration_ms
        lifetime_ms = self._config.session_lifetime_ms
        elapsed_ms = status.idle_duration_ms - self._reorder_delay_ms
        idle_since_ms = wall_time_ms - status.idle_duration_ms
        has_timed_out = status.idle_duration_ms >= IDLE_TIMEOUT_MS
        batch.release_until_ms = _shift_time(batch.watermark_ms, min(elapsed_ms, 0))
        if has_timed_out and elapsed_ms >= lifetime_ms:
            latest_ms = status.plausible_time_ms
            if latest_ms is None or status.idle_duration_ms >= _OUTLIER_RELEASE_TIMEOUT_MS:
                latest_ms = wall_time_ms
            batch.release_until_ms = max(_shift_time(batch.watermark_ms, elapsed_ms), latest_ms)
            batch.idle_advance_ms = elapsed_ms if lifetime_ms else 0
        elif lifetime_ms and elapsed_ms > 0 and self._is_live(batch.watermark_ms, idle_since_ms):
            batch.idle_advance_ms = elapsed_ms
        if has_timed_out and batch.view_time_ms is not None:
            view_advance_ms = batch.idle_duration_ms - self._reorder_delay_ms - lifetime_ms
            batch.view_time_ms = _shift_time(batch.watermark_ms, view_advance_ms)
        return batch

    def _is_live(self, watermark_ms: int, idle_since_ms: int) -> bool:
        """Whether a pause in the input may advance stream time.

        In a replay it says nothing about event time. Nor may a session close while a record that
        could belong to it is in the reorder buffer.
        """
        buffered_ms = self._pipeline.reorder_buffer.min_timestamp
        has_buffered_record = buffered_ms < watermark_ms + self._config.session_lifetime_ms
        return idle_since_ms - watermark_ms <= _MAX_LIVE_LAG_MS and not has_buffered_record


def _shift_time(timestamp: int, shift_ms: int) -> int:
    """`MIN_TIMESTAMP` stands for no time yet, and stays as it is."""
    return timestamp if timestamp == MIN_TIMESTAMP else timestamp + shift_ms
