"""The indexes of windows: FP-trees with their incremental counts, and the trends' counters.

An index is a cache. It is brought up to date when a result needs it, at the cost of the baskets
that were inserted and evicted since its last use. Each index is used by one thread.
"""

from collections.abc import Callable
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from mfi_core import INCREMENTAL_EXTRA_BYTES, Baskets, Window
from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import UNLIMITED, BoolArray, Int64Array
from mfi_worker.stream.basket_store import (
    NO_BASKET_IDS,
    RowChunk,
    RowSelection,
    SelectionView,
    concat_basket_ids,
    read_in_batches,
)
from mfi_worker.stream.landmark import LandmarkView
from mfi_worker.stream.micro_batch import WindowContents

MIN_INDEXED_BASKETS = 2000
"""A smaller keyed window keeps no index, so that an idle key costs little memory."""
_BUILD_MEMORY_FACTOR = 3
"""Building the incremental counts briefly takes this many times the tree's memory."""


class WindowIndex(Protocol):
    """A structure that holds baskets in the order of their insertion."""

    def extend(self, baskets: Baskets, /) -> None: ...
    def evict(self, count: int, /) -> None: ...
    def retain(self, keep: BoolArray, /, *, oldest: bool) -> None: ...


class IndexSynchronizer[Index: WindowIndex]:
    """Keeps an index equal to a view of a selection. The views may differ in any way."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self._chunks: tuple[RowChunk, ...] = ()
        # `_buffer[_start:_end]` has the ids of the index's baskets, in the index's order.
        self._buffer = NO_BASKET_IDS
        self._start = 0
        self._end = 0

    def apply_delta(self, view: SelectionView) -> None:
        # Chunks are immutable, so only those that one side lacks need to be compared.
        unchanged_chunks = set(self._chunks).intersection(view.chunks)
        old_ids = concat_basket_ids(c for c in self._chunks if c not in unchanged_chunks)
        new_ids = concat_basket_ids(c for c in view.chunks if c not in unchanged_chunks)
        self._chunks = view.chunks
        self._evict(old_ids[~_contains(new_ids, old_ids)])
        inserted_ids = new_ids[~_contains(old_ids, new_ids)]
        self._append_ids(inserted_ids)
        for records in read_in_batches(view.store, inserted_ids):
            self.index.extend(records.to_baskets())

    def _evict(self, evicted_ids: Int64Array) -> None:
        evicted_count = len(evicted_ids)
        if not evicted_count:
            return
        indexed_ids = self._buffer[self._start : self._end]
        if np.array_equal(indexed_ids[:evicted_count], evicted_ids):
            self.index.evict(evicted_count)
        else:
            # Evicted baskets are nearly always among the oldest, so the search widens from there.
            length = evicted_count
            is_evicted = np.zeros(0, np.bool_)
            while np.count_nonzero(is_evicted) < evicted_count and len(is_evicted) < len(
                indexed_ids
            ):
                length *= 4
                is_evicted = _contains(evicted_ids, indexed_ids[:length])
            self.index.retain(~is_evicted, oldest=True)
            indexed_ids[evicted_count : len(is_evicted)] = indexed_ids[:length][~is_evicted]
        self._start += evicted_count

    def _append_ids(self, basket_ids: Int64Array) -> None:
        if self._end + len(basket_ids) > len(self._buffer):
            indexed_ids = self._buffer[self._start : self._end]
            self._buffer = np.empty((len(indexed_ids) + len(basket_ids)) * 9 // 8, np.int64)
            self._buffer[: len(indexed_ids)] = indexed_ids
            self._start = 0
            self._end = len(indexed_ids)
        self._buffer[self._end : self._end + len(basket_ids)] = basket_ids
        self._end += len(basket_ids)


def _contains(values: Int64Array, candidates: Int64Array) -> BoolArray:
    """Returns which `candidates` are in `values`. Unlike `np.isin`, it is fast on sorted runs."""
    if not len(values):
        return np.zeros(len(candidates), np.bool_)
    values = np.sort(values, kind="stable")
    return values.take(values.searchsorted(candidates), mode="clip") == candidates  # type: ignore[no-any-return]


class FPTreeCache:
    """The FP-trees of a task's windows. A tree is freed with the selection that it indexes."""

    def __init__(
        self, config: PipelineConfig, get_free_bytes: Callable[[], int] = lambda: UNLIMITED
    ) -> None:
        """`get_free_bytes` returns how much more the incremental counts may take, or must free."""
        self.config = config
        self._get_free_bytes = get_free_bytes
        self._trees: WeakKeyDictionary[RowSelection, IndexSynchronizer[Window]] = (
            WeakKeyDictionary()
        )
        self._incremental_trees: WeakSet[Window] = WeakSet()
        self._appended_counts: WeakKeyDictionary[RowSelection, tuple[int, int]] = (
            WeakKeyDictionary()
        )
        """For tumbling windows: the `appended_count` at the last result, and at the one before."""

    @property
    def node_count(self) -> int:
        return sum(tree.index.nodes for tree in self._trees.values())

    @property
    def nbytes(self) -> int:
        return sum(tree.index.nbytes for tree in self._trees.values())

    def update_tree(self, contents: WindowContents, min_count: int) -> Window | None:
        """Returns a tree with exactly these baskets, or None if one would not pay off."""
        if len(contents) < min_count:
            return None
        if isinstance(contents, LandmarkView):
            return contents.update_tree().window
        if is_small_window(self.config, contents) or not self._overlaps_next_result(contents):
            self.discard_tree(contents)
            return None
        synchronizer = self._trees.get(contents.source)
        if synchronizer is None:
            synchronizer = IndexSynchronizer(Window(UNLIMITED))
            self._trees[contents.source] = synchronizer
        synchronizer.apply_delta(contents)
        return synchronizer.index

    def discard_tree(self, contents: WindowContents) -> None:
        if isinstance(contents, SelectionView):
            self._trees.pop(contents.source, None)

    def allocate_incremental_bytes(self, tree: Window) -> int | None:
        """Returns the extra bytes that the tree's incremental counts may take, or None for none."""
        if self.config.is_keyed and len(tree) < MIN_INDEXED_BASKETS:
            return None
        free_bytes = self._get_free_bytes()
        if free_bytes < (0 if tree.incremental_bytes else _BUILD_MEMORY_FACTOR * tree.nbytes):
            tree.drop_incremental_counts()
            return None
        self._incremental_trees.add(tree)
        return min(free_bytes, INCREMENTAL_EXTRA_BYTES // len(self._incremental_trees))

    def _overlaps_next_result(self, view: SelectionView) -> bool:
        """Whether most of these baskets are likely to be in the next result too.

        A tumbling window's are only if it fires early, so that under a quarter of them are new.
        """
        if self.config.slide != self.config.size:
            return True
        last_count, previous_count = self._appended_counts.get(view.source, (0, 0))
        if last_count != view.appended_count:
            previous_count = last_count
            self._appended_counts[view.source] = view.appended_count, previous_count
        return 4 * (view.appended_count - previous_count) < len(view)


def is_small_window(config: PipelineConfig, contents: WindowContents) -> bool:
    """Whether it is a keyed window that keeps no index, and is mined together with others."""
    return (
        config.is_keyed
        and isinstance(contents, SelectionView)
        and len(contents) < MIN_INDEXED_BASKETS
    )
