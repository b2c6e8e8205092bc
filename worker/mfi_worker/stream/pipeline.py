"""The deterministic part of a task: the same micro-batches always lead to the same state."""

from itertools import chain, pairwise

import numpy as np

from mfi_worker.model.invalid_records import InvalidReason, InvalidRecord
from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import (
    MAX_TIMESTAMP,
    BoolArray,
    Dictionaries,
    Int64Array,
    RecordBatch,
)
from mfi_worker.stream.basket_store import BasketStore, concat_basket_ids
from mfi_worker.stream.count_windows import CountWindows
from mfi_worker.stream.keyed_state import KeyedStateStore
from mfi_worker.stream.micro_batch import BatchResult, MicroBatch
from mfi_worker.stream.reorder_buffer import ReorderBuffer
from mfi_worker.stream.sessions import SessionAggregator
from mfi_worker.stream.snapshot import Snapshot
from mfi_worker.stream.time_windows import TimeWindows

_MAX_RESULTS_PER_KEY = 16
"""For one micro-batch."""
_MIN_DICTIONARY_GARBAGE_BYTES = 1 << 20


class Pipeline:
    """Records pass the reorder buffer and the session aggregator, and then enter their windows."""

    def __init__(self, config: PipelineConfig, snapshot: Snapshot | None = None) -> None:
        """`snapshot` may have been taken under another config that is compatible with `config`."""
        snapshot = snapshot or Snapshot(config)
        self.config = config
        # `Snapshot` describes these fields.
        self.topic_id = snapshot.topic_id
        self.offsets = dict(snapshot.offsets)
        self.initial_invalid_count = snapshot.initial_invalid_count
        self.clock_ms = snapshot.clock_ms
        self.idle_duration_ms = snapshot.idle_duration_ms
        self._watermark_ms = snapshot.watermark_ms

        self.dictionaries = Dictionaries()
        """Records that are encoded with these enter the pipeline without being hashed again."""
        self.reorder_buffer = ReorderBuffer(snapshot.reorder_buffer, self.dictionaries)
        self.sessions = SessionAggregator(config, snapshot.sessions, self.dictionaries)
        self.store = BasketStore(snapshot.segments, self.dictionaries)
        self.keyed_states = KeyedStateStore(config, self.store, snapshot)
        windows_class = TimeWindows if config.unit == "ms" else CountWindows
        self._windows = windows_class(config, self.store, self.keyed_states, snapshot)
        self._compacted_dictionary_bytes = self._dictionary_bytes

    @property
    def watermark_ms(self) -> int:
        """The event time that the stream is known to have reached."""
        watermark_ms = max(self._watermark_ms, self.sessions.stream_time_ms)
        if isinstance(self._windows, TimeWindows):
            return max(watermark_ms, self._windows.stream_time_ms)
        return watermark_ms

    def compute_batch_size(
        self, records: RecordBatch, watermarks: Int64Array, start: int, max_results: int
    ) -> int:
        """Returns how many of the records from `start` on fire about `max_results` windows at most.

        `watermarks` has the event time to which each record advances the stream.
        """
        if start == len(records):
            return 0
        if isinstance(self._windows, TimeWindows):
            return self._windows.compute_batch_size(
                watermarks[start:], max_results, _MAX_RESULTS_PER_KEY
            )
        return self._windows.compute_batch_size(records, start, max_results, _MAX_RESULTS_PER_KEY)

    def can_defer(self, record_count: int) -> bool:
        """Whether this many records would neither fire a window nor start a timer."""
        return (
            not self.config.has_sessions
            and isinstance(self._windows, CountWindows)
            and self._windows.can_defer(record_count)
        )

    def has_due_timer(self, batch: MicroBatch) -> bool:
        """Whether applying `batch`, which has no records, would have any effect."""
        buffer = self.reorder_buffer
        return (
            (len(buffer) > 0 and buffer.min_timestamp <= batch.release_until_ms)
            or batch.idle_advance_ms >= max(1, self.sessions.time_to_next_deadline_ms)
            or self._windows.has_due_timer(batch)
            or self.keyed_states.oldest_last_seen_ms <= batch.key_ttl_cutoff_ms
        )

    def apply(self, batch: MicroBatch) -> BatchResult:
        result = self._begin_batch(batch)
        for state in map(self.keyed_states.get, batch.rebuilt_keys):
            if state is not None:
                state.rebuild_landmark()
        for key, basket_count in batch.remined_keys:
            result.remine_sequences.append(self.keyed_states.record_remine(key, basket_count))
        records = batch.records.encode_with(self.dictionaries) if batch.records else None
        if released := self.reorder_buffer.add_and_release(records, batch):
            self._process_records(released, result)
        if batch.idle_advance_ms:
            baskets = self.sessions.close_idle_sessions(batch.idle_advance_ms, batch.watermark_ms)
            self._add_baskets(baskets, result)
        return self._end_batch(result)

    def finish_input(self) -> BatchResult:
        """Closes all sessions, and fires a result for every basket that is in none yet."""
        result = self._begin_batch(MicroBatch(self.clock_ms, early_trigger_cutoff_ms=MAX_TIMESTAMP))
        self._add_baskets(self.sessions.close_all_sessions(), result)
        if isinstance(self._windows, TimeWindows):
            self._windows.close_elapsed_windows(result)
        return self._end_batch(result)

    def take_snapshot(self) -> Snapshot:
        snapshot = Snapshot(
            config=self.config,
            topic_id=self.topic_id,
            offsets=dict(self.offsets),
            initial_invalid_count=self.initial_invalid_count,
            clock_ms=self.clock_ms,
            watermark_ms=self._watermark_ms,
            idle_duration_ms=self.idle_duration_ms,
            reorder_buffer=self.reorder_buffer.get_batches(),
            sessions=self.sessions.take_snapshot(),
        )
        self.keyed_states.save_to(snapshot)
        self._windows.save_to(snapshot)
        live_ids = np.concatenate(snapshot.get_id_arrays())
        snapshot.segments = self.store.view.select_segments(live_ids, min_live_fraction=1)
        return snapshot

    def _begin_batch(self, batch: MicroBatch) -> BatchResult:
        self.clock_ms = batch.clock_ms
        self.initial_invalid_count = batch.initial_invalid_count
        self.idle_duration_ms = batch.idle_duration_ms
        self.offsets.update(batch.offsets)
        if batch.watermark_ms < MAX_TIMESTAMP:
            self._watermark_ms = batch.watermark_ms
        return BatchResult(batch)

    def _end_batch(self, result: BatchResult) -> BatchResult:
        self._windows.fire_timers(result)
        result.expired_keys = [
            key for key in dict.fromkeys(result.expired_keys) if self.keyed_states.get(key) is None
        ]
        self._reclaim_memory()
        return result

    def _process_records(self, records: RecordBatch, result: BatchResult) -> None:
        """A record past `--max-keys` still advances time, as only closing windows frees a key."""
        windows = self._windows
        watermark_ms = result.batch.watermark_ms
        if not isinstance(windows, TimeWindows) or not self.config.is_keyed:
            self._validate_and_add(records, result)
        elif self.config.has_sessions:
            self._validate_and_add(records, result)
            newest_ms = min(records.max_timestamp, watermark_ms)
            if newest_ms > self.sessions.stream_time_ms:
                self._add_baskets(self.sessions.advance_time(newest_ms), result)
                windows.advance_time(self.sessions.output_watermark_ms, result)
        else:
            closing_rows = windows.find_closing_rows(records.timestamps, watermark_ms)
            for start, end in pairwise([0, *closing_rows, len(records)]):
                run = records.slice_rows(start, end)
                windows.advance_time(run.max_timestamp, result)
                self._validate_and_add(run, result)

    def _validate_and_add(self, records: RecordBatch, result: BatchResult) -> None:
        if isinstance(self._windows, TimeWindows):
            is_on_time = self._windows.find_on_time(
                records.timestamps, self.sessions.stream_time_ms, result.batch.watermark_ms
            )
            records = _reject(records, is_on_time, "late", "no open window covers its time", result)
        if records.keys is not None:
            is_admitted = self.keyed_states.admit_keys(records.keys, self.clock_ms)
            detail = f"{self.config.max_keys:,} keys have a window; see --max-keys"
            records = _reject(records, is_admitted, "too_many_keys", detail, result)
        if self.config.has_sessions:
            self._add_baskets(self.sessions.add_records(records, result.invalid_records), result)
        else:
            self._add_baskets(records, result)

    def _add_baskets(self, baskets: RecordBatch | None, result: BatchResult) -> None:
        if baskets:
            result.basket_count += len(baskets)
            self._windows.add_baskets(baskets, result)

    @property
    def _dictionary_bytes(self) -> int:
        """The size of what only `_compact_dictionaries` can shrink."""
        return self.dictionaries.nbytes + self.sessions.nbytes

    def _reclaim_memory(self) -> None:
        # A compaction of the dictionaries reads the whole store, so a larger store defers it.
        max_dictionary_bytes = (
            2 * self._compacted_dictionary_bytes
            + self.store.nbytes // 4
            + _MIN_DICTIONARY_GARBAGE_BYTES
        )
        compacts_dictionaries = self._dictionary_bytes > max_dictionary_bytes
        if self.store.needs_compaction or compacts_dictionaries:
            key_chunks = (state.get_live_chunks() for state in self.keyed_states)
            live_chunks = chain(self._windows.get_pending_chunks(), *key_chunks)
            self.store.compact(concat_basket_ids(live_chunks))
        if compacts_dictionaries:
            self._compact_dictionaries()

    def _compact_dictionaries(self) -> None:
        """Moves the live strings to new dictionaries. Batches in flight keep the old ones alive."""
        self.dictionaries = Dictionaries()
        self.store.encode_with(self.dictionaries)
        self.reorder_buffer = ReorderBuffer(self.reorder_buffer.get_batches(), self.dictionaries)
        self.sessions = SessionAggregator(
            self.config, self.sessions.take_snapshot(), self.dictionaries
        )
        self._compacted_dictionary_bytes = self._dictionary_bytes


def _reject(
    records: RecordBatch,
    is_valid: BoolArray,
    reason: InvalidReason,
    detail: str,
    result: BatchResult,
) -> RecordBatch:
    """Adds the invalid records to `result`, and returns the valid ones."""
    if is_valid.all():
        return records
    for position in records.positions[~is_valid].tolist():
        result.invalid_records.append(InvalidRecord(position, reason, detail))
    return records.filter_rows(is_valid)
