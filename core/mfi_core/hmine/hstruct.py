"""The H-struct (section 2.2): frequent-item projections whose entries have hyper-links.

Each projection follows a `SEPARATOR` entry and lists its items by descending id. So the F-list
order of the paper is least frequent first here. The hyper-links of the separators chain all
projections together, as the queue of the empty pattern.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mfi_core.arrays import ABSENT, CsrArray, Int64Array, UInt32Array, sort_descending
from mfi_core.errors import LimitError
from mfi_core.jit.intrinsics import PADDING, VECTOR_WORDS
from mfi_core.jit.kernel import kernel
from mfi_core.search.support_counting import count_block

SEPARATOR = ABSENT
NULL_LINK = 0
ROOT_QUEUE = 1
"""The index of the separator before the first projection."""


class Entries(NamedTuple):
    """The two fields of each entry: its item id and its hyper-link, which is an entry's index."""

    items: UInt32Array
    links: UInt32Array


def estimate_bytes(occurrence_count: int, basket_count: int, item_count: int) -> int:
    """Returns the memory needed to mine an H-struct, excluding the patterns.

    `occurrence_count` is the total size of the projections, and `item_count` that of the F-list.
    An entry takes 8 bytes. A projection has a separator, and may become a path of a bit table.
    """
    return 8 * occurrence_count + (8 + 72) * basket_count + 160 * item_count


class HStruct:
    """A reusable H-struct with a fixed `capacity`, which counts item entries and separators.

    `id_map` maps the ids of loaded baskets to the `item_count` ids of the F-list, or to `ABSENT`.
    """

    def __init__(self, capacity: int, id_map: UInt32Array, item_count: int) -> None:
        if capacity >= SEPARATOR - PADDING:
            raise LimitError("an H-struct holds 4 billion entries: lower --memory", "memory")
        self.entries = Entries(*np.empty((2, capacity + PADDING), np.uint32))
        self.item_count = item_count
        self._id_map = id_map
        self._scratch = np.empty(item_count + PADDING, np.uint32)
        self.clear()

    @classmethod
    def from_chunks(cls, chunks: Sequence[CsrArray], item_count: int) -> HStruct:
        """Builds an H-struct from baskets whose ids are already those of the F-list."""
        capacity = sum(len(chunk.starts) + len(chunk.values) for chunk in chunks)
        hstruct = cls(capacity, np.arange(item_count, dtype=np.uint32), item_count)
        for chunk in chunks:
            hstruct.load_baskets(chunk)
        return hstruct

    @property
    def occurrence_count(self) -> int:
        """The number of entries that are not separators."""
        return self._last_separator - ROOT_QUEUE - self.projection_count

    def clear(self) -> None:
        self._last_separator = ROOT_QUEUE
        self.projection_count = 0
        self.basket_count = 0
        self.entries.items[ROOT_QUEUE : ROOT_QUEUE + 2] = SEPARATOR
        self.entries.links[ROOT_QUEUE] = NULL_LINK

    def load_baskets(self, baskets: CsrArray) -> None:
        """Appends the non-empty frequent-item projections of `baskets`."""
        self._last_separator, added_count = _append_projections(
            self.entries, self._last_separator, *baskets, self._id_map, self._scratch
        )
        self.projection_count += added_count
        self.basket_count += len(baskets.starts) - 1

    def count_supports(self, itemsets: CsrArray, memory_bytes: int) -> Int64Array:
        """Returns each itemset's support, using item bitmaps of about `memory_bytes` at most."""
        bitmap_count = self.item_count + 2
        vector_count = min(16, max(1, memory_bytes // (8 * VECTOR_WORDS * bitmap_count)))
        word_count = VECTOR_WORDS * vector_count
        arena = np.empty(bitmap_count * word_count, np.int64)
        return _count_supports(
            self.entries.items, self._last_separator, *itemsets, arena, word_count
        )


@kernel
def _append_projections(
    entries: Entries,
    last_separator: int,
    starts: Int64Array,
    items: UInt32Array,
    id_map: UInt32Array,
    scratch: UInt32Array,
) -> tuple[int, int]:
    """Returns the new `last_separator`, and the number of projections that were appended."""
    added_count = 0
    for basket in range(len(starts) - 1):
        size = 0
        for index in range(starts[basket], starts[basket + 1]):
            item = id_map[items[np.uint64(index)]]
            scratch[np.uint64(size)] = item
            size += item != ABSENT
        if size:
            sort_descending(scratch, size, entries.items, last_separator + 1)
            entries.links[last_separator] = last_separator + size + 1
            last_separator += size + 1
            entries.items[last_separator] = SEPARATOR
            entries.links[last_separator] = NULL_LINK
            added_count += 1
    entries.items[last_separator + 1] = SEPARATOR
    return last_separator, added_count


@kernel
def _count_supports(
    entry_items: UInt32Array,
    last_separator: int,
    itemset_starts: Int64Array,
    itemset_items: UInt32Array,
    arena: Int64Array,
    word_count: int,
) -> Int64Array:
    counts = np.zeros(len(itemset_starts) - 1, np.int64)
    entry = ROOT_QUEUE + 1
    while entry < last_separator:
        for index in range(len(arena)):
            arena[index] = 0
        row = 0
        while entry < last_separator and row < 64 * word_count:
            while entry_items[entry] != SEPARATOR:
                arena[entry_items[entry] * word_count + (row >> 6)] |= 1 << (row & 63)
                entry += 1
            row = row + 1
            entry = entry + 1
        count_block(itemset_starts, itemset_items, arena, word_count, counts)
    return counts
