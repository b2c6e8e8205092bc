"""The itemsets to test: those of up to three items that are frequent in the window or baseline.

A candidate is packed into a 64-bit *key* with one field per item, the first item in the highest.
A field is the item's rank among the frequent items plus one, or 0 after the last item.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mfi_core.arrays import (
    ABSENT,
    Array,
    CsrArray,
    Int64Array,
    UInt32Array,
    invert_indices,
    map_and_sort_rows,
)
from mfi_core.baskets import Baskets
from mfi_core.dictionary import ItemDictionary
from mfi_core.errors import LimitError
from mfi_core.jit.kernel import kernel
from mfi_core.results import Itemsets
from mfi_core.search.support_counting import ItemsetCounter
from mfi_core.trends.support_index import SupportIndex

_MAX_CANDIDATE_SIZE = 3
_FIELD_BITS = 21
_MAX_FREQUENT_ITEMS = (1 << _FIELD_BITS) - 2
_MAX_SUBSETS = 4_000_000
"""Above this many subsets, including duplicates, only pairs are tested, and then only items."""


class Candidates(NamedTuple):
    itemsets: CsrArray
    """In lexicographic order of their item ids."""
    counts: Array
    """One row for the window, and one for the baseline."""


def remove_untestable_items(
    result: Itemsets, min_count: int, dictionary: ItemDictionary, side: SupportIndex
) -> CsrArray:
    """Returns the itemsets of `result` as item ids, without items below `min_count` in `side`."""
    labels, itemsets, _ = result.arrays
    item_ids = dictionary.add(labels.utf8)
    if min_count <= result.min_count:
        return CsrArray(itemsets.starts, item_ids[itemsets.values])
    singletons = CsrArray(np.arange(len(item_ids) + 1), item_ids)
    is_testable = side.count_itemsets(singletons) >= min_count
    filtered = Baskets.from_arrays_unchecked(labels, *itemsets).filter_items(is_testable)
    return CsrArray(filtered.starts, item_ids[is_testable][filtered.items])


def count_candidates(
    itemsets: CsrArray,
    max_size: int,
    dictionary: ItemDictionary,
    sides: Sequence[SupportIndex],
    previous: Candidates | None,
) -> Candidates:
    """Returns the subsets of `itemsets` of up to `max_size` items, with their counts in `sides`.

    Those in `previous` are counted only in the baskets that have changed since.
    """
    frequent_items = np.flatnonzero(np.bincount(itemsets.values))
    if len(frequent_items) > _MAX_FREQUENT_ITEMS:
        message = f"trends take up to {_MAX_FREQUENT_ITEMS:,} frequent items"
        raise LimitError(message, "max_itemsets")
    rank_by_item = invert_indices(frequent_items, len(dictionary))
    keys = _build_subset_keys(
        itemsets, rank_by_item, len(frequent_items), min(max_size, _MAX_CANDIDATE_SIZE)
    )
    subsets = CsrArray(*_unpack_keys(keys, frequent_items))
    counts = np.zeros((len(sides), len(keys)), np.int64)
    new_rows = np.arange(len(keys))
    changed_count = sum(side.changed_count for side in sides)
    if previous is not None and 2 * changed_count < sum(map(len, sides)):
        previous_rows = _find_previous_rows(keys, rank_by_item, *previous.itemsets)
        counter = ItemsetCounter(subsets, len(dictionary))
        for side_index, side in enumerate(sides):
            previous_counts = previous.counts[side_index].take(previous_rows)
            counts[side_index] = previous_counts + side.compute_count_deltas(counter)
        new_rows = np.flatnonzero(previous_rows < 0)
    new_subsets = subsets.take(new_rows)
    for side_index, side in enumerate(sides):
        counts[side_index, new_rows] = side.count_itemsets(new_subsets)
    return Candidates(subsets, counts)


def _build_subset_keys(
    itemsets: CsrArray, rank_by_item: UInt32Array, item_count: int, max_size: int
) -> Int64Array:
    """Returns the distinct keys of the subsets of `itemsets`, ascending."""
    size_histogram = [
        (size, count) for size, count in enumerate(np.bincount(itemsets.sizes).tolist()) if count
    ]
    for subset_size in range(max_size, 0, -1):
        subset_count = sum(
            count * _count_subsets(size, subset_size) for size, count in size_histogram
        )
        combination_count = _count_subsets(item_count, subset_size)
        if min(subset_count, combination_count) <= _MAX_SUBSETS:
            break
    if combination_count <= subset_count:
        # Dense itemsets overlap so much that all combinations of their items are fewer.
        ranked = CsrArray(np.array([0, item_count]), np.arange(item_count, dtype=np.uint32))
    else:
        ranked = CsrArray(itemsets.starts, map_and_sort_rows(itemsets, rank_by_item))
    keys = np.sort(_enumerate_subsets(*ranked, subset_size, min(subset_count, combination_count)))
    return keys[np.diff(keys, prepend=0) > 0]


def _count_subsets(item_count: int, max_size: int) -> int:
    """Returns the number of non-empty subsets of up to `max_size` of `item_count` items."""
    return sum(math.comb(item_count, size) for size in range(1, max_size + 1))


@kernel
def _enumerate_subsets(
    starts: Int64Array, ranks: UInt32Array, max_size: int, subset_count: int
) -> Int64Array:
    """Returns the keys of the `subset_count` subsets of all rows, including duplicates."""
    keys = np.empty(subset_count, np.int64)
    key_count = 0
    for row in range(len(starts) - 1):
        end = starts[row + 1]
        for first in range(starts[row], end):
            singleton_key = np.int64(ranks[first]) + 1 << 2 * _FIELD_BITS
            keys[key_count] = singleton_key
            key_count += 1
            for second in range(first + 1, end if max_size > 1 else 0):
                pair_key = singleton_key | np.int64(ranks[second]) + 1 << _FIELD_BITS
                keys[key_count] = pair_key
                key_count += 1
                for third in range(second + 1, end if max_size > 2 else 0):
                    keys[key_count] = pair_key | np.int64(ranks[third]) + 1
                    key_count += 1
    return keys


@kernel
def _unpack_keys(keys: Int64Array, item_by_rank: Int64Array) -> tuple[Int64Array, UInt32Array]:
    """Returns the starts and item ids of the itemsets that `keys` encode."""
    starts = np.zeros(len(keys) + 1, np.int64)
    items = np.empty(_MAX_CANDIDATE_SIZE * len(keys), np.uint32)
    end = 0
    for row in range(len(keys)):
        for shift in range((_MAX_CANDIDATE_SIZE - 1) * _FIELD_BITS, -1, -_FIELD_BITS):
            field = keys[row] >> shift & (1 << _FIELD_BITS) - 1
            items[np.uint64(end)] = item_by_rank[max(0, field - 1)]
            end += field > 0
        starts[row + 1] = end
    return starts, items[:end]


@kernel
def _find_previous_rows(
    keys: Int64Array, rank_by_item: UInt32Array, starts: Int64Array, items: UInt32Array
) -> Int64Array:
    """Returns each key's row among the previous itemsets, or -1. A merge join: both are sorted."""
    rows = np.full(len(keys), -1)
    key_index = 0
    for row in range(len(starts) - 1):
        key = 0
        shift = _MAX_CANDIDATE_SIZE * _FIELD_BITS
        for item in items[starts[row] : starts[row + 1]]:
            shift -= _FIELD_BITS
            rank = rank_by_item[item]
            key = -1 if rank == ABSENT else key | np.int64(rank) + 1 << shift  # type: ignore[assignment]
        while key_index < len(keys) and keys[key_index] < key:
            key_index += 1
        if key_index < len(keys) and keys[key_index] == key:
            rows[key_index] = row
    return rows
