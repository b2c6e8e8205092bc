"""Event-time windows: which are open, when each closes, and their early results.

Stream time is the highest timestamp processed, over all keys, but at most the watermark. A window
closes when stream time reaches its end plus the grace period. A key's state holds only its oldest
open window, so a basket is pending here until a result needs it there.
"""

from collections.abc import Iterator
from copy import replace

import numpy as np

from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import (
    MAX_TIMESTAMP,
    MIN_TIMESTAMP,
    BoolArray,
    Int64Array,
    Key,
    RecordBatch,
)
from mfi_worker.stream.basket_store import (
    BasketStore,
    RowChunk,
    RowSelection,
    SelectionView,
    concat_basket_ids,
)
from mfi_worker.stream.keyed_state import KeyedStateStore, KeyedWindowState
from mfi_worker.stream.micro_batch import BatchResult, MicroBatch, WindowContents, WindowFiring
from mfi_worker.stream.snapshot import Snapshot, TimeWindowSnapshot
from mfi_worker.stream.window_assigner import WindowAssigner, create_window_assigner


class TimeWindows:
    def __init__(
        self,
        config: PipelineConfig,
        store: BasketStore,
        keyed_states: KeyedStateStore,
        snapshot: Snapshot,
    ) -> None:
        stored = snapshot.time_windows
        self._config = config
        self._store = store
        self._keyed_states = keyed_states
        self._assigner = create_window_assigner(
            config.size, config.slide, config.extraction.time_zone
        )
        self._emitter = _ResultEmitter(self._assigner, stored.idle_view_end_ms)
        # `TimeWindowSnapshot` describes the remaining fields.
        self.stream_time_ms = stored.stream_time_ms
        self._next_end_ms = stored.next_end_ms
        [self._reported] = store.load_selections([stored.reported_baskets])
        arrival_times = [clock_ms for clock_ms, _ in stored.unreported_baskets]
        selections = store.load_selections([ids for _, ids in stored.unreported_baskets])
        self._unreported = list(zip(arrival_times, selections, strict=True))

    def find_on_time(
        self, timestamps: Int64Array, min_time_ms: int, watermark_ms: int
    ) -> BoolArray:
        """Returns which timestamps a window covers that is still open when they arrive.

        Stream time is taken to be at least `min_time_ms`.
        """
        open_ends = self._compute_open_ends(np.maximum(timestamps, min_time_ms), watermark_ms)
        return timestamps >= self._assigner.get_starts(open_ends)

    def compute_batch_size(
        self, watermarks: Int64Array, max_results: int, max_results_per_key: int
    ) -> int:
        """Returns how many records, with these watermarks, fire about that many windows at most."""
        open_ends = self._compute_open_ends(watermarks, MAX_TIMESTAMP)
        key_count = max(1, len(self._keyed_states))
        slide_count = min(max_results_per_key, max(1, max_results // key_count))
        return int(np.searchsorted(open_ends, open_ends[0] + slide_count * self._config.slide)) + 1

    def find_closing_rows(self, timestamps: Int64Array, watermark_ms: int) -> list[int]:
        """Returns the indices, after the first, of the timestamps that close a window."""
        open_ends = self._compute_open_ends(timestamps, watermark_ms)
        return (np.flatnonzero(np.diff(open_ends)) + 1).tolist()

    def has_due_timer(self, batch: MicroBatch) -> bool:
        return self._is_overdue(batch) or self._compute_idle_view_end(batch) is not None

    def advance_time(self, timestamp: int, result: BatchResult) -> None:
        """Advances stream time without a basket."""
        self.stream_time_ms = max(self.stream_time_ms, min(timestamp, result.batch.watermark_ms))
        self._close_windows_before(self._compute_open_end(self.stream_time_ms), result)

    def add_baskets(self, baskets: RecordBatch, result: BatchResult) -> None:
        watermark_ms = result.batch.watermark_ms
        open_ends = self._compute_open_ends(baskets.timestamps, watermark_ms)
        open_starts = self._assigner.get_starts(open_ends)
        if (baskets.timestamps < open_starts).any():
            # A session that was open for long may be older than any window. It joins the oldest.
            baskets = replace(baskets, timestamps=np.maximum(baskets.timestamps, open_starts))
        rows = self._store.append(baskets)
        start = 0
        while start < len(rows):
            closing_row = int(np.searchsorted(open_ends, self._next_end_ms, "right"))
            end = min(len(rows), closing_row + 1)
            self._add_unreported(rows.slice_rows(start, end), result.batch)
            self._close_windows_before(int(open_ends[end - 1]), result)
            start = end
        self.stream_time_ms = max(self.stream_time_ms, min(baskets.max_timestamp, watermark_ms))

    def close_elapsed_windows(self, result: BatchResult) -> None:
        """At the end of the input, closes windows that stream time has passed, without grace."""
        self._close_windows_before(self._assigner.get_end_after(self.stream_time_ms), result)

    def fire_timers(self, result: BatchResult) -> None:
        """Fires the early results that are due, and then expires keys."""
        idle_view_end_ms = self._compute_idle_view_end(result.batch)
        if idle_view_end_ms is not None or self._is_overdue(result.batch):
            self._fire_early(idle_view_end_ms, result)
        self._keyed_states.expire_keys(result)

    def get_pending_chunks(self) -> Iterator[RowChunk]:
        """Yields the rows that are in no key's window yet."""
        for selection in self._get_pending_selections():
            yield from selection.chunks

    def save_to(self, snapshot: Snapshot) -> None:
        snapshot.time_windows = TimeWindowSnapshot(
            self.stream_time_ms,
            self._next_end_ms,
            self._emitter.idle_view_end_ms,
            [(clock_ms, rows.get_basket_ids()) for clock_ms, rows in self._unreported],
            self._reported.get_basket_ids(),
        )

    def _compute_open_end(self, timestamp: int) -> int:
        return int(self._compute_open_ends(np.array([timestamp]), MAX_TIMESTAMP)[0])

    def _compute_open_ends(self, timestamps: Int64Array, watermark_ms: int) -> Int64Array:
        """Returns the end of the oldest window that is still open after each timestamp."""
        stream_times = np.maximum(np.minimum(timestamps, watermark_ms), self.stream_time_ms)
        closed_until = np.maximum.accumulate(stream_times) - self._config.grace_ms
        # After a change of `--slide`, the open window keeps the end that the old slide gave it.
        return np.where(
            closed_until < self._next_end_ms,
            self._next_end_ms,
            self._assigner.get_ends_after(closed_until),
        )

    def _is_overdue(self, batch: MicroBatch) -> bool:
        return bool(self._unreported) and self._unreported[0][0] <= batch.early_trigger_cutoff_ms

    def _compute_idle_view_end(self, batch: MicroBatch) -> int | None:
        """Returns the end of the window to which an idle input moves the view, if that is new."""
        view_time_ms = batch.view_time_ms
        if view_time_ms is None or view_time_ms - self._config.grace_ms < self._next_end_ms:
            return None
        end_ms = self._compute_open_end(view_time_ms)
        if end_ms <= self._emitter.idle_view_end_ms:
            return None
        pending_times = (selection.max_timestamp for selection in self._get_pending_selections())
        newest_ms = max(self.stream_time_ms, *pending_times)
        if newest_ms == MIN_TIMESTAMP:
            return None
        # The view stops at the first empty window, so that it soon follows a stream that resumes.
        end_ms = min(end_ms, self._assigner.get_first_end_starting_after(newest_ms))
        return end_ms if end_ms > max(self._emitter.idle_view_end_ms, self._next_end_ms) else None

    def _fire_early(self, idle_view_end_ms: int | None, result: BatchResult) -> None:
        """Reports each unreported basket in an open window, and moves the view if asked to."""
        unreported = [chunk for _, rows in self._unreported for chunk in rows.chunks]
        self._unreported = []
        for chunk in unreported:
            self._reported.append(chunk)
        open_end_ms = self._next_end_ms
        self._move_to_windows(open_end_ms, result)
        for state in filter(len, self._keyed_states):
            state.advance_window(
                self._assigner.get_start(open_end_ms), open_end_ms, is_closed=False
            )
        later_rows = self._group_by_key(self._reported.chunks)
        if idle_view_end_ms is not None:
            self._emitter.idle_view_end_ms = idle_view_end_ms
        for key, rows in self._group_by_key(unreported).items():
            state = self._keyed_states.get_or_create(key, result.batch.clock_ms)
            self._emitter.emit_early_results(
                state, rows.timestamps, later_rows.get(key), open_end_ms, result
            )
        if idle_view_end_ms is not None:
            for state in self._keyed_states:
                self._emitter.emit_idle_result(state, later_rows.get(state.key), result)

    def _add_unreported(self, rows: RowChunk, batch: MicroBatch) -> None:
        # Without early results, the time of arrival does not matter.
        has_early_results = batch.early_trigger_cutoff_ms > MIN_TIMESTAMP
        if not self._unreported or (
            has_early_results and self._unreported[-1][0] != batch.clock_ms
        ):
            self._unreported.append((batch.clock_ms, RowSelection()))
        self._unreported[-1][1].append(rows)

    def _get_pending_selections(self) -> list[RowSelection]:
        return [self._reported, *(rows for _, rows in self._unreported)]

    def _move_to_windows(self, end_ms: int, result: BatchResult) -> None:
        """Moves the pending baskets that are earlier than `end_ms` to their keys' windows."""
        chunks = [
            chunk for rows in self._get_pending_selections() for chunk in rows.evict_before(end_ms)
        ]
        self._unreported = [(clock_ms, rows) for clock_ms, rows in self._unreported if rows]
        for key, rows in self._group_by_key(chunks).items():
            self._keyed_states.get_or_create(key, result.batch.clock_ms).add_baskets(rows)

    def _close_windows_before(self, open_end_ms: int, result: BatchResult) -> None:
        while self._next_end_ms < open_end_ms:
            end_ms = self._next_end_ms
            has_baskets = self._close_window(end_ms, result)
            self._next_end_ms = self._assigner.get_end_after(end_ms)
            if not has_baskets:
                # The windows before the next basket are empty too, and are skipped.
                oldest_ms = min(rows.min_timestamp for rows in self._get_pending_selections())
                first_end_ms = min(open_end_ms, self._assigner.get_end_after(oldest_ms))
                self._next_end_ms = max(self._next_end_ms, first_end_ms)

    def _close_window(self, end_ms: int, result: BatchResult) -> bool:
        """Fires every key's window that ends at `end_ms`. Returns whether any held a basket."""
        time_bounds = self._assigner.get_start(end_ms), end_ms
        has_baskets = False
        emptied_states = []
        self._move_to_windows(end_ms, result)
        for state in self._keyed_states:
            # A key gets one empty result, after which it has no bounds.
            if state.metadata.time_bounds is None and not len(state):
                continue
            state.advance_window(*time_bounds, is_closed=True)
            self._emitter.emit_result(state, state.get_window_view(), time_bounds, True, result)
            if len(state):
                has_baskets = True
            else:
                state.metadata.time_bounds = None
                emptied_states.append(state)
        config = self._config
        if emptied_states and config.is_keyed and not (config.remine_size or config.baseline_size):
            self._evict_keys(emptied_states, result)
        return has_baskets

    def _evict_keys(self, states: list[KeyedWindowState], result: BatchResult) -> None:
        """A key that has pending baskets is kept, so that it still counts towards `--max-keys`."""
        pending_ids = concat_basket_ids(self.get_pending_chunks())
        pending_keys = set()
        if len(pending_ids):
            pending_keys = set(self._store.view.take_keys(pending_ids).compact().labels.tolist())
        for state in states:
            if state.key not in pending_keys:
                self._keyed_states.evict_key(state, result)

    def _group_by_key(self, chunks: list[RowChunk]) -> dict[Key, RowChunk]:
        if not chunks:
            return {}
        rows = RowChunk.concat(chunks)
        if not self._config.is_keyed:
            return {None: rows}
        return dict(rows.group_by_key(self._store.view.take_keys(rows.basket_ids)))


class _ResultEmitter:
    """Fires time windows, and tracks which result is each key's current view.

    An early result reports a window that is still open, and older windows close after it. The
    current view follows only the results that do not move it backwards.
    """

    def __init__(self, assigner: WindowAssigner, idle_view_end_ms: int) -> None:
        self._assigner = assigner
        self.idle_view_end_ms = idle_view_end_ms

    def emit_result(
        self,
        state: KeyedWindowState,
        contents: WindowContents,
        time_bounds: tuple[int, int],
        is_closed: bool,
        result: BatchResult,
    ) -> None:
        metadata = state.metadata
        watermark_ms = result.batch.watermark_ms
        end_ms = time_bounds[1]
        view_end_ms = max(metadata.view_end_ms, self.idle_view_end_ms)
        is_current = end_ms >= view_end_ms
        if end_ms > view_end_ms and end_ms > self._assigner.get_end_after(watermark_ms):
            # A window past the watermark may hold only a timestamp outlier, so the view stays.
            # Before the first watermark there is no other result to show.
            is_current = watermark_ms == MIN_TIMESTAMP
        elif is_current:
            metadata.view_end_ms = end_ms
        metadata.sequence += 1
        firing = WindowFiring(
            state.key,
            metadata.sequence,
            contents,
            is_closed,
            time_bounds,
            is_current,
            not is_closed,
        )
        if time_bounds == metadata.time_bounds:
            firing = state.attach_baseline(firing)
        result.firings.append(firing)

    def emit_early_results(
        self,
        state: KeyedWindowState,
        timestamps: Int64Array,
        later_rows: RowChunk | None,
        open_end_ms: int,
        result: BatchResult,
    ) -> None:
        """Fires the fewest open windows that together cover `timestamps`.

        `state` holds the window that ends at `open_end_ms`, and `later_rows` its later baskets.
        """
        batch = result.batch
        is_past_watermark = timestamps >= self._assigner.get_end_after(batch.watermark_ms)
        ends = {
            *self._find_covering_ends(timestamps[~is_past_watermark], open_end_ms),
            *self._find_covering_ends(timestamps[is_past_watermark], open_end_ms),
        }
        view_end_ms = max(state.metadata.view_end_ms, self.idle_view_end_ms)
        view_start_ms = self._assigner.get_start(view_end_ms)
        changes_view = ((timestamps >= view_start_ms) & (timestamps < view_end_ms)).any()
        if batch.view_time_ms is not None and changes_view and view_end_ms >= open_end_ms:
            ends.add(view_end_ms)
        for end_ms in sorted(ends):
            contents = state.get_window_view()
            if end_ms > open_end_ms:
                contents = self._select_later_window(state, later_rows, end_ms)
            time_bounds = self._assigner.get_start(end_ms), end_ms
            self.emit_result(state, contents, time_bounds, False, result)

    def emit_idle_result(
        self, state: KeyedWindowState, later_rows: RowChunk | None, result: BatchResult
    ) -> None:
        """Moves a key's view to `idle_view_end_ms`, unless the view is empty and would stay so."""
        old_end_ms = state.metadata.view_end_ms
        end_ms = self.idle_view_end_ms
        if old_end_ms >= end_ms:
            return
        contents = self._select_later_window(state, later_rows, end_ms)
        if len(contents) or len(self._select_later_window(state, later_rows, old_end_ms)):
            time_bounds = self._assigner.get_start(end_ms), end_ms
            self.emit_result(state, contents, time_bounds, False, result)

    def _find_covering_ends(self, timestamps: Int64Array, open_end_ms: int) -> list[int]:
        ends = []
        while len(timestamps):
            newest_ms = int(timestamps.max())
            is_in_oldest = newest_ms < open_end_ms
            ends.append(open_end_ms if is_in_oldest else self._assigner.get_end_after(newest_ms))
            timestamps = timestamps[timestamps < self._assigner.get_start(ends[-1])]
        return ends

    def _select_later_window(
        self, state: KeyedWindowState, later_rows: RowChunk | None, end_ms: int
    ) -> SelectionView:
        """Returns the window that ends at `end_ms`, without advancing `state` to it."""
        view = state.get_window_view()
        assert isinstance(view, SelectionView)
        start_ms = self._assigner.get_start(end_ms)
        if later_rows is not None:
            timestamps = later_rows.timestamps
            later_rows = later_rows.filter_rows((start_ms <= timestamps) & (timestamps < end_ms))
        return view.select_since(start_ms, later_rows)
