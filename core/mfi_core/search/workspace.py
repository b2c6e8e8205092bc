"""The pooled memory of a search. A kernel never grows it: it stops, and is rerun with more."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mfi_core.arrays import Array, Int64Array
from mfi_core.projection import WORD_BITS
from mfi_core.search.bit_table import NODE_DTYPE, BitTables, compute_arena_size
from mfi_core.search.buffer import STATE_DTYPE, STATUS_OK, ItemsetBuffer
from mfi_core.search.limits import ITEMS_PER_ITEMSET

DEFAULT_ITEMSET_CAPACITY = 1 << 19
_MAX_POOLED_BYTES = 1 << 28
"""A larger workspace is not returned to the pool. Most of its pages are never touched."""


class Workspace:
    """Named arrays that searches reuse, because page faults cost more than a small search."""

    def __init__(self, itemset_capacity: int = DEFAULT_ITEMSET_CAPACITY) -> None:
        self.itemset_capacity = itemset_capacity
        self._arrays: dict[str, Array] = {}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def reserve_array(self, name: str, size: int, dtype: Any) -> Array:
        """Returns the array `name`, with at least `size` uninitialized elements."""
        array = self._arrays.get(name)
        if array is None or len(array) < size:
            array = np.empty(size + size // 16, dtype)
            self._arrays[name] = array
        return array

    def reserve_bit_tables(self, path_count: int) -> BitTables:
        """Returns memory for up to `path_count` paths, each counted once per set weight bit."""
        slot_count = max(WORD_BITS, 1 << (2 * path_count).bit_length())
        return BitTables(
            path_masks=self.reserve_array("path_masks", path_count + 1, np.int64),
            path_weights=self.reserve_array("path_weights", path_count + 1, np.int64),
            slots=self.reserve_array("slots", slot_count, np.uint32),
            arena=self.reserve_array("arena", compute_arena_size(path_count), np.int64),
            nodes=self.reserve_array("nodes", WORD_BITS + 3, NODE_DTYPE),
            item_ids=self.reserve_array("item_ids", WORD_BITS, np.uint32),
            mfis=self.reserve_array("mfis", 4 * self.itemset_capacity, np.int64),
        )

    def reserve_buffer(
        self, item_count: int, min_count: int, max_itemsets: int, stop_flag: Int64Array
    ) -> ItemsetBuffer:
        """Returns an empty buffer for itemsets of up to `item_count` items."""
        counts = self.reserve_array("counts", self.itemset_capacity, np.int64)
        item_capacity = ITEMS_PER_ITEMSET * self.itemset_capacity + item_count
        output = ItemsetBuffer(
            starts=self.reserve_array("starts", len(counts) + 1, np.int64),
            items=self.reserve_array("items", item_capacity, np.uint32),
            counts=counts,
            head=self.reserve_array("head", item_count + 1, np.uint32),
            state=np.array([(min_count, max_itemsets, 0, 0, STATUS_OK, 0)], STATE_DTYPE),
            stop_flag=stop_flag,
        )
        output.starts[0] = 0
        return output


_pool: list[Workspace] = []


@contextmanager
def borrow_workspace(min_itemset_capacity: int = 0) -> Iterator[Workspace]:
    """Takes a workspace from the pool, or creates one, for the duration of the block."""
    try:
        workspace = _pool.pop()
    except IndexError:
        workspace = Workspace()
    workspace.itemset_capacity = max(workspace.itemset_capacity, min_itemset_capacity)
    yield workspace
    if workspace.nbytes <= _MAX_POOLED_BYTES:
        _pool.append(workspace)
