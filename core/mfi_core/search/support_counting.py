"""Counts the supports of given itemsets, on item bitmaps over one block of baskets at a time.

The arena holds one bitmap of `word_count` words per item, then a bitmap of zeros (the planes of
unweighted baskets), then a scratch bitmap.
"""

import numpy as np

from mfi_core.arrays import CsrArray, Int64Array, UInt32Array
from mfi_core.jit.intrinsics import VECTOR_WORDS, intersect_bitmaps, weighted_popcount_and
from mfi_core.jit.kernel import inline, kernel, kernel_with_gil

_ARENA_WORDS = 1 << 16
"""An arena of this size fits in the L2 cache."""


class ItemsetCounter:
    """Counts non-empty `itemsets` in rows whose item ids are below `item_count`."""

    def __init__(self, itemsets: CsrArray, item_count: int) -> None:
        self._codes, encoded_items, self._code_count = _assign_codes(itemsets.values, item_count)
        self._itemsets = CsrArray(itemsets.starts, encoded_items)

    def count(self, rows: CsrArray) -> Int64Array:
        """Returns the number of `rows` that contain each itemset."""
        bitmap_count = self._code_count + 3
        vectors_for_all_rows = -(-len(rows.starts) // (64 * VECTOR_WORDS))
        max_vectors = max(4, _ARENA_WORDS // VECTOR_WORDS // bitmap_count)
        word_count = min(vectors_for_all_rows, max_vectors) * VECTOR_WORDS
        arena = np.empty(bitmap_count * word_count, np.int64)
        return _count_supports(*rows, self._codes, *self._itemsets, arena, word_count)


@kernel_with_gil
def _assign_codes(items: UInt32Array, item_count: int) -> tuple[UInt32Array, UInt32Array, int]:
    """Assigns codes from 1 to the distinct `items`, and 0 to all other ids.

    Returns the code of each id, `items` as codes, and the highest code.
    """
    codes = np.zeros(item_count + 1, np.uint32)
    encoded_items = np.empty_like(items)
    code_count = 0
    for index in range(len(items)):
        item = min(items[index], item_count)
        if not codes[item]:
            code_count = code_count + 1
            codes[item] = code_count
        encoded_items[index] = codes[item]
    return codes, encoded_items, code_count


@inline
def count_block(
    starts: Int64Array, items: UInt32Array, arena: Int64Array, word_count: int, counts: Int64Array
) -> None:
    """Adds to `counts` the support of each itemset in the block whose bitmaps are in `arena`."""
    scratch = len(arena) - word_count
    zeros = len(arena) - 2 * word_count
    for itemset in range(len(counts)):
        last = starts[itemset + 1] - 1
        cover = items[starts[itemset]] * word_count
        for index in range(starts[itemset] + 1, last):
            intersect_bitmaps(arena, scratch, cover, items[index] * word_count, word_count)
            cover = scratch
        counts[itemset] += weighted_popcount_and(
            arena, cover, items[last] * word_count, zeros, word_count
        )


@kernel
def _count_supports(
    starts: Int64Array,
    items: UInt32Array,
    codes: UInt32Array,
    itemset_starts: Int64Array,
    itemset_items: UInt32Array,
    arena: Int64Array,
    word_count: int,
) -> Int64Array:
    counts = np.zeros(len(itemset_starts) - 1, np.int64)
    for first_row in range(0, len(starts) - 1 if len(counts) else 0, 64 * word_count):
        arena[:] = 0
        for row in range(min(64 * word_count, len(starts) - 1 - first_row)):
            word = row >> 6
            bit = 1 << (row & 63)
            for index in range(starts[first_row + row], starts[first_row + row + 1]):
                code = codes[items[np.uint64(index)]]
                # Items with code 0 rotate over several words, to avoid a store dependency chain.
                offset = code * word_count + (word if code else index & VECTOR_WORDS - 1)
                arena[np.uint64(offset)] |= bit
        count_block(itemset_starts, itemset_items, arena, word_count, counts)
    return counts
