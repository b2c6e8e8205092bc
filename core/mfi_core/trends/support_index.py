"""The baskets of a window or a baseline, indexed so that any itemset can be counted."""

import numpy as np

from mfi_core.arrays import BoolArray, CsrArray, Int64Array, UInt32Array, lower_bound
from mfi_core.baskets import Baskets
from mfi_core.dictionary import ItemDictionary, StringArray
from mfi_core.incremental.inverted_index import (
    IndexArrays,
    InvertedIndex,
    compute_signature,
    find_matching_slots,
)
from mfi_core.jit.kernel import inline, kernel, kernel_with_gil
from mfi_core.search.support_counting import ItemsetCounter

_NO_ROWS = CsrArray(np.zeros(1, np.int64), np.empty(0, np.uint32))
_INDEX_SLACK_RATIO = 1 / 4


class SupportIndex:
    """Baskets, oldest first, with the `extend`, `evict` and `retain` of a `Window`.

    It also records the baskets inserted and evicted since the last `clear_changes`.
    """

    def __init__(self, dictionary: ItemDictionary) -> None:
        self._dictionary = dictionary
        self._index = InvertedIndex(_INDEX_SLACK_RATIO)
        self._inserted: list[CsrArray] = []
        self._evicted: list[CsrArray] = []

    def __len__(self) -> int:
        return self._index.basket_count

    @property
    def nbytes(self) -> int:
        """The size of the inverted index, without the shared dictionary and recorded changes."""
        return self._index.nbytes

    @property
    def changed_count(self) -> int:
        """The number of recorded insertions and evictions."""
        return sum(len(batch.starts) - 1 for batch in (*self._inserted, *self._evicted))

    def extend(self, baskets: Baskets) -> None:
        items = self._dictionary.add(baskets.labels.utf8).take(baskets.items)
        batch = CsrArray(baskets.starts, items)
        self._inserted.append(batch)
        self._index.add_baskets(batch, len(self._dictionary))

    def evict(self, count: int) -> None:
        """Removes the `count` oldest baskets."""
        self.retain(np.zeros(count, np.bool_))

    def retain(self, keep: BoolArray, *, oldest: bool = True) -> None:
        """Filters the `len(keep)` oldest baskets by the mask `keep`, whatever `oldest` is."""
        self._evicted.append(self._index.read_baskets(self._index.retain_oldest(keep)))

    def pop_oldest(self, count: int) -> Baskets:
        """Removes and returns the `count` oldest baskets."""
        self.evict(count)
        batch = self._evicted[-1]
        used_items, items = np.unique(batch.values, return_inverse=True)
        labels = StringArray(self._dictionary.take(used_items.astype(np.int64)))
        return Baskets.from_arrays_unchecked(labels, batch.starts, items.astype(np.uint32))

    def read_baskets(self) -> CsrArray:
        return self._index.read_baskets(self._index.list_live_slots())

    def read_cover(self, itemset: UInt32Array) -> CsrArray:
        """Returns the baskets that contain all the items of `itemset`."""
        starts = np.array([0, len(itemset)])
        _, slots = _count_itemsets(self._index.arrays, starts, itemset, len(self._dictionary))
        return self._index.read_baskets(slots.astype(np.int64))

    def count_itemsets(self, itemsets: CsrArray) -> Int64Array:
        """Returns the number of baskets that contain each itemset.

        It scans the posting list of each itemset's rarest item, or uses bitmaps if that is cheaper.
        """
        arrays = self._index.arrays
        itemset_count = len(itemsets.starts) - 1
        if itemset_count > 64:
            posting_cost = 8 * _estimate_scan_length(arrays, *itemsets)
            occurrence_count = arrays.starts[self._index.slot_count]
            bitmap_cost = 3 * occurrence_count + itemset_count * len(self) // 100
            if posting_cost > bitmap_cost:
                return ItemsetCounter(itemsets, len(self._dictionary)).count(self.read_baskets())
        counts, _ = _count_itemsets(arrays, *itemsets, len(self._dictionary))
        return counts

    def compute_count_deltas(self, counter: ItemsetCounter) -> Int64Array:
        """Returns the change in the count of each itemset of `counter` since `clear_changes`."""
        inserted_counts = counter.count(_concatenate_batches(self._inserted))
        return inserted_counts - counter.count(_concatenate_batches(self._evicted))

    def clear_changes(self) -> None:
        self._inserted = []
        self._evicted = []

    def remap_items(self, dictionary: ItemDictionary, item_map: UInt32Array) -> None:
        """Switches to `dictionary`. `item_map` has the new id of each old item id."""
        starts, items = self.read_baskets()
        self._dictionary = dictionary
        self._index = InvertedIndex(_INDEX_SLACK_RATIO)
        self._index.add_baskets(CsrArray(starts, item_map[items]), len(dictionary))
        self.clear_changes()


def filter_baskets(baskets: CsrArray, itemset: UInt32Array, *, contains: bool = True) -> CsrArray:
    """Returns the baskets that contain all of `itemset`, or with `contains=False` the others."""
    return baskets.take(_find_rows(*baskets, np.sort(itemset), contains))


def _concatenate_batches(batches: list[CsrArray]) -> CsrArray:
    return batches[0] if len(batches) == 1 else CsrArray.concat([_NO_ROWS, *batches])


@inline
def _find_rarest_item(
    index: IndexArrays, items: UInt32Array, start: int, end: int
) -> tuple[int, int]:
    """Returns the item of `items[start:end]` with the shortest posting list, and the list's size.

    The size is 0 if an item is too new to have a list.
    """
    rarest_item = 0
    min_size = 1 << 62
    for position in range(start, end):
        item = items[position]
        if item >= len(index.posting_lists):
            min_size = 0
        elif index.posting_lists[item].size < min_size:
            rarest_item = np.int64(item)  # type: ignore[assignment]
            min_size = np.int64(index.posting_lists[item].size)  # type: ignore[assignment]
    return rarest_item, min_size


@kernel_with_gil
def _estimate_scan_length(index: IndexArrays, starts: Int64Array, items: UInt32Array) -> int:
    """Returns about how many postings `_count_itemsets` would read."""
    total_size = 0
    for row in range(len(starts) - 1):
        _, size = _find_rarest_item(index, items, starts[row], starts[row + 1])
        total_size += size
    return total_size


@kernel
def _count_itemsets(
    index: IndexArrays, starts: Int64Array, items: UInt32Array, item_count: int
) -> tuple[Int64Array, UInt32Array]:
    """Returns the count of each itemset, and the slots that contain the last itemset.

    An itemset may repeat an item, and must not be empty.
    """
    counts = np.zeros(len(starts) - 1, np.int64)
    is_member = np.zeros(item_count, np.bool_)
    slots = np.empty(index.counters[0].max_list_capacity, np.uint32)
    match_count = 0
    for row in range(len(counts)):
        signature = 0
        member_count = 0
        for item in items[starts[row] : starts[row + 1]]:
            signature |= compute_signature(np.int64(item))  # type: ignore[arg-type]
            member_count += not is_member[item]
            is_member[item] = True
        rarest_item, list_size = _find_rarest_item(index, items, starts[row], starts[row + 1])
        match_count = find_matching_slots(index, rarest_item, signature, slots) if list_size else 0
        if member_count > 1:
            # A signature can match by coincidence, so each basket is verified.
            unverified_count = match_count
            match_count = 0
            for slot in slots[:unverified_count]:
                common_count = 0
                for position in range(index.starts[slot], index.starts[np.uint32(slot + 1)]):
                    common_count += is_member[index.items[np.uint64(position)]]
                slots[np.uint64(match_count)] = slot
                match_count += common_count == member_count
        counts[row] = match_count
        for item in items[starts[row] : starts[row + 1]]:
            is_member[item] = False
    return counts, slots[:match_count]


@kernel_with_gil
def _find_rows(
    starts: Int64Array, items: UInt32Array, itemset: UInt32Array, contains: bool
) -> Int64Array:
    """Returns the rows for which containing the ascending `itemset` equals `contains`."""
    rows = np.empty(len(starts), np.int64)
    row_count = 0
    for row in range(len(starts) - 1):
        common_count = 0
        for item in items[starts[row] : starts[row + 1]]:
            common_count += itemset[min(lower_bound(itemset, item), len(itemset) - 1)] == item
        rows[np.uint64(row_count)] = row
        row_count += (common_count == len(itemset)) == contains
    return rows[:row_count]
