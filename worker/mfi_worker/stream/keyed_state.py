"""The state of each key: its window, re-mine range, baseline and counters."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import MAX_TIMESTAMP, MIN_TIMESTAMP, BoolArray, EncodedColumn, Key
from mfi_worker.stream.basket_store import NO_BASKET_IDS, BasketStore, RowChunk, RowSelection
from mfi_worker.stream.landmark import Landmark, LandmarkTree
from mfi_worker.stream.micro_batch import BaselineView, BatchResult, WindowContents, WindowFiring
from mfi_worker.stream.snapshot import KeySnapshot, Snapshot, WindowMetadata

MAX_EVICTED_KEYS = 1_000_000
"""This many keys whose windows were dropped keep their sequence numbers."""


class RemineInput(NamedTuple):
    firing: WindowFiring
    """It has no sequence number yet. Its baskets come from the store, so they can check a tree."""
    window: WindowContents | None
    """The key's window, if that holds the same baskets."""


class KeyedWindowState:
    __slots__ = (
        "_baseline",
        "_baseline_start_ms",
        "_config",
        "_remine_range",
        "_store",
        "key",
        "metadata",
        "window",
    )

    def __init__(self, config: PipelineConfig, store: BasketStore, key: Key) -> None:
        self._config = config
        self._store = store
        self.key = key
        self.metadata = WindowMetadata()
        self.window: RowSelection | Landmark = (
            Landmark.from_tree(LandmarkTree()) if config.unit == "landmark" else RowSelection()
        )
        self._remine_range = RowSelection() if config.remine_size else None
        """None if a re-mine covers exactly the window."""
        self._baseline = RowSelection() if config.baseline_size else None
        """The baskets that left the window last. None without trends."""
        self._baseline_start_ms = MIN_TIMESTAMP

    def __len__(self) -> int:
        return len(self.window)

    def restore(
        self,
        snapshot: KeySnapshot,
        window: RowSelection,
        remine_range: RowSelection,
        baseline: RowSelection,
    ) -> None:
        """The selections are those of `snapshot`, which another config may have written."""
        self.metadata = copy.copy(snapshot.metadata)
        if snapshot.landmark is None:
            self.window = window
        else:
            self.window = Landmark.from_tree(snapshot.landmark.update_tree())
        if self._remine_range is not None:
            self._remine_range = remine_range or RowSelection(window.chunks)
            self._trim_remine_range(MIN_TIMESTAMP)
        self._add_to_baseline(baseline.chunks)
        self._trim_count_window()

    def take_snapshot(self) -> KeySnapshot:
        window = self.window
        return KeySnapshot(
            self.key,
            copy.copy(self.metadata),
            NO_BASKET_IDS if isinstance(window, Landmark) else window.get_basket_ids(),
            self._remine_range.get_basket_ids() if self._remine_range else NO_BASKET_IDS,
            self._baseline.get_basket_ids() if self._baseline else NO_BASKET_IDS,
            window.get_view(self._store) if isinstance(window, Landmark) else None,
        )

    def get_live_chunks(self) -> Iterator[RowChunk]:
        """Yields the rows that the basket store must keep for this key."""
        window = self.window
        if isinstance(window, Landmark):
            window.release_indexed_rows()
            window = window.pending_rows
        for selection in (window, self._remine_range, self._baseline):
            if selection is not None:
                yield from selection.chunks

    def get_window_view(self) -> WindowContents:
        return self.window.get_view(self._store)

    def add_baskets(self, chunk: RowChunk) -> None:
        self.metadata.basket_count += len(chunk)
        self.window.append(chunk)
        self._trim_count_window()
        if self._remine_range is not None:
            self._remine_range.append(chunk)
            self._trim_remine_range(self._get_remine_start(chunk))

    def advance_window(self, start_ms: int, end_ms: int, is_closed: bool) -> None:
        """Sets the bounds of a time window, and evicts the baskets before `start_ms`."""
        assert isinstance(self.window, RowSelection)
        self.metadata.time_bounds = start_ms, end_ms
        self.metadata.is_closed = is_closed
        evicted = self.window.evict_before(start_ms)
        self._store.record_evictions(sum(map(len, evicted)))
        baseline_size = self._config.baseline_size
        if evicted and baseline_size and baseline_size.unit == "baskets":
            # Such a baseline keeps the latest baskets, which need not be the last to arrive.
            rows = RowChunk.concat(evicted)
            evicted = [rows.take(np.argsort(rows.timestamps, kind="stable"))]
        self._add_to_baseline(evicted)

    def attach_baseline(self, firing: WindowFiring) -> WindowFiring:
        """`firing` must be of this key's own window. Without trends it is returned as it is."""
        baseline_size = self._config.baseline_size
        if self._baseline is None or baseline_size is None:
            return firing
        if baseline_size.unit == "ms":
            assert isinstance(self.window, RowSelection)
            start_ms = firing.time_bounds[0] if firing.time_bounds else self.window.min_timestamp
            self._baseline_start_ms = max(self._baseline_start_ms, start_ms - baseline_size.amount)
            self._baseline.evict_before(self._baseline_start_ms)
        window_end = firing.time_bounds[1] if firing.time_bounds else self.metadata.basket_count
        baseline = BaselineView(self._baseline.get_view(self._store), window_end)
        return firing._replace(baseline=baseline)

    def get_remine_input(self) -> RemineInput:
        window = self.get_window_view()
        metadata = self.metadata
        remine_size = self._config.remine_size
        if self._remine_range is None or remine_size is None:
            is_count_window = self._config.unit == "baskets"
            is_full = len(window) == self._config.size if is_count_window else metadata.is_closed
            firing = WindowFiring(self.key, 0, window, is_full, metadata.time_bounds)
            return RemineInput(firing, window)
        contents = self._remine_range.get_view(self._store)
        if remine_size.unit == "baskets":
            time_bounds = None
            is_full = len(contents) == remine_size.amount
        else:
            end_ms = self._remine_range.max_timestamp + 1
            time_bounds = end_ms - remine_size.amount, end_ms
            contents = contents.select_since(time_bounds[0])
            is_full = len(contents) < metadata.basket_count
        has_same_baskets = len(contents) == len(window) == metadata.basket_count
        firing = WindowFiring(self.key, 0, contents, is_full, time_bounds)
        return RemineInput(firing, window if has_same_baskets else None)

    @property
    def can_rebuild_landmark(self) -> bool:
        """Whether it is a landmark whose re-mine range still holds all its baskets."""
        return isinstance(self.window, Landmark) and len(self._remine_range or ()) == len(self)

    def rebuild_landmark(self) -> None:
        if self._remine_range and self.can_rebuild_landmark:
            self.window = Landmark(LandmarkTree(), RowSelection(self._remine_range.chunks), 0)

    def _trim_count_window(self) -> None:
        if self._config.unit == "baskets":
            assert isinstance(self.window, RowSelection)
            self._add_to_baseline(self.window.truncate(self._config.size))

    def _get_remine_start(self, newest_rows: RowChunk) -> int:
        """Returns a timestamp before which no basket can be in a re-mine range of a duration."""
        remine_size = self._config.remine_size
        if remine_size is None or remine_size.unit == "baskets":
            return MIN_TIMESTAMP
        return int(newest_rows.timestamps.max()) - remine_size.amount

    def _trim_remine_range(self, start_ms: int) -> None:
        remine_size = self._config.remine_size
        assert self._remine_range is not None and remine_size is not None
        if remine_size.unit == "baskets":
            self._remine_range.truncate(remine_size.amount)
        else:
            self._remine_range.evict_before(start_ms)

    def _add_to_baseline(self, chunks: Iterable[RowChunk]) -> None:
        baseline_size = self._config.baseline_size
        if self._baseline is None or baseline_size is None:
            return
        for chunk in chunks:
            if baseline_size.unit == "ms":
                chunk = chunk.filter_rows(chunk.timestamps >= self._baseline_start_ms)
            self._baseline.append(chunk)
        if baseline_size.unit == "baskets":
            self._baseline.truncate(baseline_size.amount)


class KeyedStateStore:
    """The state of all keys, with the limit `--max-keys` and the TTL `--key-expiry`."""

    def __init__(self, config: PipelineConfig, store: BasketStore, snapshot: Snapshot) -> None:
        self._config = config
        self._store = store
        self._states: OrderedDict[Key, KeyedWindowState] = OrderedDict()
        """The least recently seen key is first."""
        self._evicted_sequences = OrderedDict(snapshot.evicted_sequences)
        for key_snapshot, *selections in zip(
            snapshot.keys,
            store.load_selections([key.window for key in snapshot.keys]),
            store.load_selections([key.remine_range for key in snapshot.keys]),
            store.load_selections([key.baseline for key in snapshot.keys]),
            strict=True,
        ):
            state = KeyedWindowState(config, store, key_snapshot.key)
            state.restore(key_snapshot, *selections)
            self._states[state.key] = state

    def __len__(self) -> int:
        return len(self._states)

    def __iter__(self) -> Iterator[KeyedWindowState]:
        """The store may be changed during the iteration."""
        return iter(list(self._states.values()))

    @property
    def oldest_last_seen_ms(self) -> int:
        """When the least recently seen key was seen. The window of a whole topic never expires."""
        state = next(iter(self._states.values()), None)
        return MAX_TIMESTAMP if state is None or state.key is None else state.metadata.last_seen_ms

    def get(self, key: Key) -> KeyedWindowState | None:
        return self._states.get(key)

    def get_or_create(self, key: Key, clock_ms: int) -> KeyedWindowState:
        """Also restarts the key's TTL at `clock_ms`."""
        state = self._states.get(key)
        if state is None:
            state = KeyedWindowState(self._config, self._store, key)
            sequences = self._evicted_sequences.pop(key or "", (0, 0))
            state.metadata.sequence, state.metadata.remine_sequence = sequences
            self._states[key] = state
        state.metadata.last_seen_ms = clock_ms
        self._states.move_to_end(key)
        return state

    def admit_keys(self, keys: EncodedColumn, clock_ms: int) -> BoolArray:
        """Creates state for new keys up to `--max-keys`. Returns which rows' keys have state."""
        keys = keys.compact()
        is_admitted = np.zeros(len(keys.labels), np.bool_)
        for key_id, key in enumerate(keys.labels.tolist()):
            if key in self._states or len(self._states) < self._config.max_keys:
                self.get_or_create(key, clock_ms)
                is_admitted[key_id] = True
        return is_admitted[keys.ids]

    def expire_keys(
        self, result: BatchResult, has_overdue_result: Callable[[Key], bool] = lambda key: False
    ) -> None:
        """Evicts the keys past their TTL, but none before its overdue result has fired.

        The baskets of a time window leave only by event time, so its key stays until it is empty.
        """
        for _ in range(len(self._states)):
            if self.oldest_last_seen_ms > result.batch.key_ttl_cutoff_ms:
                return
            state = next(iter(self._states.values()))
            if has_overdue_result(state.key):
                return
            if self._config.unit == "ms" and (len(state) or state.metadata.time_bounds):
                self.get_or_create(state.key, result.batch.clock_ms)
            else:
                self.evict_key(state, result)

    def evict_key(self, state: KeyedWindowState, result: BatchResult) -> None:
        if state.key is not None:
            del self._states[state.key]
            self._store.record_evictions(sum(map(len, state.get_live_chunks())))
            result.expired_keys.append(state.key)
            metadata = state.metadata
            self._remember_sequences(state.key, metadata.sequence, metadata.remine_sequence)

    def record_remine(self, key: Key, basket_count: int) -> int:
        """Returns the sequence number of a re-mine of `key`, which may have been evicted since."""
        state = self.get(key)
        if state is None:
            sequence, remine_sequence = self._evicted_sequences.get(key or "", (0, 0))
            self._remember_sequences(key or "", sequence, remine_sequence + 1)
            return remine_sequence + 1
        metadata = state.metadata
        metadata.remine_sequence += 1
        if basket_count <= metadata.basket_count:
            metadata.remined_basket_count = basket_count
        return metadata.remine_sequence

    def save_to(self, snapshot: Snapshot) -> None:
        snapshot.keys = [state.take_snapshot() for state in self._states.values()]
        snapshot.evicted_sequences = dict(self._evicted_sequences)

    def _remember_sequences(self, key: str, sequence: int, remine_sequence: int) -> None:
        self._evicted_sequences[key] = sequence, remine_sequence
        if len(self._evicted_sequences) > MAX_EVICTED_KEYS:
            self._evicted_sequences.popitem(last=False)
