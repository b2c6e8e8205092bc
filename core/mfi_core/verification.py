"""Verifies a result by counting it in its baskets, with no code in common with either miner.

On dense data H-mine uses the bitmap search of FpMFI-DS, so the two miners could share a bug there.
A recount detects a wrong count and an itemset that can be extended, but not a missing itemset.
"""

import functools

import numpy as np

from mfi_core.arrays import ABSENT, Array, CsrArray, Int64Array, UInt32Array, starts_from_sizes
from mfi_core.baskets import Baskets
from mfi_core.dictionary import ItemDictionary
from mfi_core.jit.intrinsics import popcount
from mfi_core.jit.kernel import kernel
from mfi_core.query import Target, resolve_size_limit
from mfi_core.results import Itemset, Itemsets
from mfi_core.search.limits import Limits

_MAX_BITMAP_ITEMS = 256
"""Up to this many frequent items are counted on bitmaps. More are sparse, and use tidsets."""


def recount(
    result: Itemsets,
    baskets: Baskets,
    target: Target = "maximal",
    limits: Limits = Limits(),  # noqa: B008
) -> Itemset | None:
    """Returns the first itemset that has a wrong count, is infrequent or violates `target`."""
    baskets = baskets.filter_items(baskets.count_items() >= result.min_count)
    labels, (starts, items), reported_counts = result.sorted_arrays
    items = ItemDictionary.of(baskets.labels).find(labels.utf8)[items]
    infrequent_indices = np.flatnonzero(items == ABSENT)
    if len(infrequent_indices):
        return result[int(np.searchsorted(starts, infrequent_indices[0], "right")) - 1]
    itemsets = CsrArray(starts, items)
    item_count = len(baskets.labels)
    if item_count <= _MAX_BITMAP_ITEMS:
        bitmaps = _build_bitmaps(*baskets.rows, item_count)
        job = functools.partial(_count_on_bitmaps, *itemsets, bitmaps)
    else:
        tidset_starts = starts_from_sizes(baskets.count_items())
        tidsets = _build_tidsets(*baskets.rows, tidset_starts.copy())
        job = functools.partial(_count_on_tidsets, *itemsets, *baskets.rows, tidset_starts, tidsets)
    counts = np.zeros(len(reported_counts), np.int64)
    superset_counts = np.zeros(len(reported_counts), np.int64)
    # Compiles the kernel before the timeout starts.
    job(counts[:0], superset_counts[:0], np.zeros(1, np.int64))
    limits.run_jobs([functools.partial(job, counts, superset_counts)], result.min_count)
    is_wrong = (counts != reported_counts) | (counts < result.min_count)
    if target != "all":
        is_extensible = superset_counts >= (counts if target == "closed" else result.min_count)
        is_wrong |= is_extensible & (itemsets.sizes < resolve_size_limit(result.max_size))
    return result[int(is_wrong.argmax())] if is_wrong.any() else None


@kernel
def _build_bitmaps(starts: Int64Array, items: UInt32Array, item_count: int) -> Array:
    bitmaps = np.zeros((item_count, len(starts) // 64 + 1), np.int64)
    for basket in range(len(starts) - 1):
        for index in range(starts[basket], starts[basket + 1]):
            bitmaps[items[index], basket >> 6] |= 1 << (basket & 63)
    return bitmaps


@kernel
def _count_on_bitmaps(
    starts: Int64Array,
    items: UInt32Array,
    bitmaps: Array,
    counts: Int64Array,
    superset_counts: Int64Array,
    stop_flag: Int64Array,
) -> None:
    """Fills in each itemset's count, and the highest count of a superset with one more item."""
    item_count, word_count = bitmaps.shape
    cover = np.empty(word_count, np.int64)
    # By item: the index plus one of the last itemset that contained it.
    member_stamps = np.zeros(item_count, np.int64)
    for itemset in range(len(counts)):
        if stop_flag[0]:
            break
        for word in range(word_count):
            cover[word] = -1
        for index in range(starts[itemset], starts[itemset + 1]):
            member_stamps[items[index]] = itemset + 1
            for word in range(word_count):
                cover[word] &= bitmaps[items[index], word]
        for item in range(item_count):
            joint_count = 0
            for word in range(word_count):
                joint_count += popcount(cover[word] & bitmaps[item, word])
            if member_stamps[item] == itemset + 1:
                counts[itemset] = joint_count
            else:
                superset_counts[itemset] = max(superset_counts[itemset], joint_count)


@kernel
def _build_tidsets(starts: Int64Array, items: UInt32Array, cursors: Int64Array) -> UInt32Array:
    """Returns the baskets that contain each item, written from `cursors[item]`, which advances."""
    tidsets = np.empty(len(items), np.uint32)
    for basket in range(len(starts) - 1):
        for index in range(starts[basket], starts[basket + 1]):
            tidsets[cursors[items[index]]] = basket
            cursors[items[index]] += 1
    return tidsets


@kernel
def _count_on_tidsets(
    starts: Int64Array,
    items: UInt32Array,
    basket_starts: Int64Array,
    basket_items: UInt32Array,
    tidset_starts: Int64Array,
    tidsets: UInt32Array,
    counts: Int64Array,
    superset_counts: Int64Array,
    stop_flag: Int64Array,
) -> None:
    """Like `_count_on_bitmaps`, by scanning the baskets that contain an itemset's rarest item."""
    # An item's entry in `joint_counts` is valid only if its count stamp is the current `stamp`.
    member_stamps, count_stamps, joint_counts = np.zeros((3, len(tidset_starts)), np.int64)
    for itemset in range(len(counts)):
        if stop_flag[0]:
            break
        stamp = itemset + 1
        rarest = items[starts[itemset]]
        for index in range(starts[itemset], starts[itemset + 1]):
            item = items[index]
            member_stamps[item] = stamp
            if (
                tidset_starts[item + 1] - tidset_starts[item]
                < tidset_starts[rarest + 1] - tidset_starts[rarest]
            ):
                rarest = item
        for basket in tidsets[tidset_starts[rarest] : tidset_starts[rarest + 1]]:
            match_count = 0
            for index in range(basket_starts[basket], basket_starts[basket + 1]):
                match_count += member_stamps[basket_items[index]] == stamp
            if match_count < starts[itemset + 1] - starts[itemset]:
                continue
            counts[itemset] += 1
            for index in range(basket_starts[basket], basket_starts[basket + 1]):
                item = basket_items[index]
                if member_stamps[item] != stamp:
                    joint_counts[item] = (
                        joint_counts[item] + 1 if count_stamps[item] == stamp else 1
                    )
                    count_stamps[item] = stamp
                    superset_counts[itemset] = max(superset_counts[itemset], joint_counts[item])
