"""Count and landmark windows, which fire at every multiple of the slide."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

import numpy as np

from mfi_core import starts_from_sizes
from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import Key, RecordBatch
from mfi_worker.stream.basket_store import BasketStore, RowChunk
from mfi_worker.stream.keyed_state import KeyedStateStore, KeyedWindowState
from mfi_worker.stream.micro_batch import BatchResult, MicroBatch, WindowFiring
from mfi_worker.stream.snapshot import Snapshot

_ESTIMATED_RECORDS_PER_SESSION = 8
"""It affects only the size of a micro-batch."""


class CountWindows:
    def __init__(
        self,
        config: PipelineConfig,
        store: BasketStore,
        keyed_states: KeyedStateStore,
        snapshot: Snapshot,
    ) -> None:
        self._config = config
        self._store = store
        self._keyed_states = keyed_states
        self._unreported_since_ms = OrderedDict(snapshot.unreported_keys)
        """The clock at each key's oldest basket that is in no result yet, earliest first."""

    def compute_batch_size(
        self, records: RecordBatch, start: int, max_results: int, max_results_per_key: int
    ) -> int:
        """Returns how many records from `start` on fire about that many windows at most."""
        slide = self._config.slide
        if self._config.has_sessions:
            slide *= _ESTIMATED_RECORDS_PER_SESSION
        if records.keys is None:
            return min(len(records) - start, min(max_results, max_results_per_key) * slide)
        keys = records.keys.take(slice(start, None)).compact()
        states = map(self._keyed_states.get, keys.labels.tolist())
        phases = np.array(
            [0 if state is None else state.metadata.basket_count % slide for state in states]
        )
        record_counts = np.bincount(keys.ids, minlength=len(phases))
        result_counts = (phases + record_counts) // slide
        row_count = len(keys.ids)
        if result_counts.sum() <= max_results and result_counts.max() <= max_results_per_key:
            return row_count
        # For each row: how many baskets its key has had since its last result, that row included.
        running_counts = np.empty(row_count, np.int64)
        key_bases = np.repeat(phases - starts_from_sizes(record_counts)[:-1], record_counts)
        running_counts[np.argsort(keys.ids, kind="stable")] = (
            np.arange(1, row_count + 1) + key_bases
        )
        is_limit_reached = np.cumsum(running_counts % slide == 0) >= max_results
        is_limit_reached |= running_counts >= max_results_per_key * slide
        return int(is_limit_reached.argmax()) + 1

    def can_defer(self, basket_count: int) -> bool:
        """Whether this many more baskets would neither fire the window nor start a timer."""
        state = self._keyed_states.get(None)
        slide = self._config.slide
        return (
            None in self._unreported_since_ms
            and state is not None
            and state.metadata.basket_count % slide + basket_count < slide
        )

    def has_due_timer(self, batch: MicroBatch) -> bool:
        for key in self._unreported_since_ms:
            return self._is_overdue(key, batch)
        return False

    def add_baskets(self, baskets: RecordBatch, result: BatchResult) -> None:
        slide = self._config.slide
        clock_ms = result.batch.clock_ms
        all_rows = self._store.append(baskets)
        rows_by_key: Iterable[tuple[Key, RowChunk]] = (
            [(None, all_rows)] if baskets.keys is None else all_rows.group_by_key(baskets.keys)
        )
        for key, rows in rows_by_key:
            state = self._keyed_states.get_or_create(key, clock_ms)
            row_count = len(rows)
            start = 0
            while start < row_count:
                end = start + slide - state.metadata.basket_count % slide
                state.add_baskets(rows.slice_rows(start, end))
                if end <= row_count:
                    result.firings.append(self._fire(state, is_early=False))
                else:
                    self._unreported_since_ms.setdefault(key, clock_ms)
                start = end

    def fire_timers(self, result: BatchResult) -> None:
        """Fires the early results that are due, and then expires keys."""
        batch = result.batch
        max_firing_count = len(result.firings) + batch.max_early_results
        while self.has_due_timer(batch) and len(result.firings) < max_firing_count:
            key, _ = self._unreported_since_ms.popitem(last=False)
            if state := self._keyed_states.get(key):
                result.firings.append(self._fire(state, is_early=True))
        self._keyed_states.expire_keys(result, lambda key: self._is_overdue(key, batch))
        for key in result.expired_keys:
            self._unreported_since_ms.pop(key, None)

    def get_pending_chunks(self) -> Iterator[RowChunk]:
        """Yields nothing, as a basket enters its count window at once."""
        yield from ()

    def save_to(self, snapshot: Snapshot) -> None:
        snapshot.unreported_keys = list(self._unreported_since_ms.items())

    def _is_overdue(self, key: Key, batch: MicroBatch) -> bool:
        since_ms = self._unreported_since_ms.get(key)
        return since_ms is not None and since_ms <= batch.early_trigger_cutoff_ms

    def _fire(self, state: KeyedWindowState, is_early: bool) -> WindowFiring:
        self._unreported_since_ms.pop(state.key, None)
        state.metadata.sequence += 1
        is_landmark = self._config.unit == "landmark"
        firing = WindowFiring(
            state.key,
            state.metadata.sequence,
            state.get_window_view(),
            is_full=not is_early if is_landmark else len(state) == self._config.size,
            time_bounds=None,
            is_early=is_early,
        )
        return state.attach_baseline(firing)
