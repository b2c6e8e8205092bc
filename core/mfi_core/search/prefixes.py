"""Merges the results of sibling subtrees that were searched independently.

The subtree of item x yields the itemsets that are maximal (or closed) among the items up to x. If
such an itemset has a frequent superset (or one of equal count), then the largest such superset,
restricted to the items up to x, equals it. The itemsets to remove are therefore prefixes of others
in ascending item order, and one hash lookup per prefix finds them.
"""

import numpy as np

from mfi_core.arrays import BoolArray, CsrArray, Int64Array, UInt32Array, sort_descending
from mfi_core.hashing import HASH_MULTIPLIER
from mfi_core.jit.intrinsics import PADDING, wrapping_multiply
from mfi_core.jit.kernel import allocating_routine, inline, kernel, routine


def remove_non_maximal(itemsets: CsrArray, counts: Int64Array) -> tuple[CsrArray, Int64Array]:
    """Returns the itemsets that are not a prefix of another one. Overwrites both arguments."""
    size = remove_prefixes(*itemsets, counts, 0, len(counts), 0, False)
    return itemsets.slice_rows(0, size), counts[:size]


@kernel
def remove_prefixes(
    starts: Int64Array,
    items: UInt32Array,
    counts: Int64Array,
    first: int,
    end: int,
    head_size: int,
    closed: bool,
) -> int:
    """Removes from itemsets `first:end` those that are a prefix of another. Returns the new `end`.

    With `closed`, the two must also have equal counts. The first `head_size` items of each itemset
    are the common head, and are ignored.
    """
    starts = starts[first : end + 1]
    counts = counts[first:end]
    _sort_items(starts, items, head_size)
    slot_mask = 63
    while slot_mask < 2 * len(counts):
        slot_mask = slot_mask * 2 + 1
    slots = np.zeros(slot_mask + 1, np.uint32)
    # Nearly all lookups miss. A one-bit Bloom filter detects that without a branch misprediction.
    bloom_filter = np.zeros(slot_mask // 2 + 1, np.int64)
    keys = np.empty(len(counts), np.int64)
    is_removed = np.zeros(len(counts), np.bool_)
    for itemset in range(len(counts)):
        key = counts[itemset] * closed
        for index in range(starts[itemset + 1] - 1, starts[itemset] + head_size - 1, -1):
            key = _extend_hash(key, items[np.uint64(index)])
        keys[itemset] = key
        slot = key >> 32 & slot_mask
        bloom_filter[slot >> 1] |= 1 << (key >> 26 & 63)
        while slots[slot]:
            slot = slot + 1 & slot_mask
        slots[slot] = itemset + 1
    for superset in range(len(counts)):
        key = counts[superset] * closed
        superset_end = starts[superset + 1]
        for size in range(1, superset_end - starts[superset] - head_size):
            key = _extend_hash(key, items[np.uint64(superset_end - size)])
            slot = key >> 32 & slot_mask
            if bloom_filter[np.uint64(slot >> 1)] >> (key >> 26 & 63) & 1:
                while slots[slot]:
                    candidate = np.int64(slots[slot]) - 1
                    is_prefix = (
                        keys[candidate] == key
                        and starts[candidate + 1] - starts[candidate] - head_size == size
                    )
                    for i in range(1, size + 1 if is_prefix else 0):
                        is_prefix &= items[starts[candidate + 1] - i] == items[superset_end - i]
                    is_removed[candidate] |= is_prefix and (
                        counts[candidate] == counts[superset] or not closed
                    )
                    slot = slot + 1 & slot_mask
    return first + _compact_itemsets(starts, items, counts, is_removed)


@inline
def _extend_hash(key: int, item: int) -> int:
    return wrapping_multiply(key ^ ~(item << 8 | 1), HASH_MULTIPLIER)


@allocating_routine
def _sort_items(starts: Int64Array, items: UInt32Array, head_size: int) -> None:
    """Sorts each itemset's items after the head in descending order, so a prefix is at its end."""
    scratch = np.empty(PADDING, np.uint32)
    for itemset in range(len(starts) - 1):
        start = starts[itemset] + head_size
        size = starts[itemset + 1] - starts[itemset] - head_size
        is_sorted = True
        for index in range(start + 1, start + size):
            is_sorted &= items[np.uint64(index - 1)] > items[np.uint64(index)]
        if not is_sorted:
            if size + PADDING > len(scratch):
                scratch = np.empty(2 * size + PADDING, np.uint32)
            for index in range(size):
                scratch[index] = items[np.uint64(start + index)]
            sort_descending(scratch, size, items, start)


@routine
def _compact_itemsets(
    starts: Int64Array, items: UInt32Array, counts: Int64Array, is_removed: BoolArray
) -> int:
    """Deletes the marked itemsets in place, and returns the number that remain."""
    kept_count = 0
    shift = 0
    run_start = starts[0]
    for itemset in range(len(counts)):
        start = starts[kept_count] + shift
        end = starts[itemset + 1]
        if not is_removed[itemset]:
            counts[kept_count] = counts[itemset]
            kept_count += 1
            starts[kept_count] = end - shift
        if is_removed[itemset] or itemset == len(counts) - 1:
            # Items are moved in long runs, from one removed itemset to the next.
            for index in range(
                run_start, (start if is_removed[itemset] else end) if shift else run_start
            ):
                items[np.uint64(index - shift)] = items[np.uint64(index)]
            run_start = end
            shift = shift + end - start
    return kept_count
