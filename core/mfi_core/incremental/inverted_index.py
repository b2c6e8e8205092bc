"""An inverted index of baskets: each basket has a slot, and each item a posting list of slots.

Slots are assigned in insertion order. Removing a basket only marks its slot as deleted. When an
array is full, a compaction drops the deleted slots and renumbers the others.

A posting list stores the gaps between its ascending slots, starting from slot -1. A gap below
`_WIDE_GAP` takes one 16-bit unit, and any other takes two. The sum of two gaps never takes more
units than the two did, so that a list can be compacted in place.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mfi_core.arrays import (
    ABSENT,
    Array,
    BoolArray,
    CsrArray,
    Int64Array,
    UInt32Array,
    count_items,
    ensure_capacity,
)
from mfi_core.errors import LimitError
from mfi_core.jit.intrinsics import PADDING, clear_lowest_bit, count_trailing_zeros
from mfi_core.jit.kernel import inline, kernel

UInt16Array = NDArray[np.uint16]

# `offset`, `size` and `capacity` are in units of `postings`. `end_slot` is the list's last slot
# plus one, or 0 if the list is empty.
_POSTING_LIST = np.dtype(
    [("offset", np.int64), ("size", np.uint32), ("capacity", np.uint32), ("end_slot", np.uint32)],
    align=True,
)
# All slots below `first_live_slot` are deleted, and none from `deleted_end_slot` on.
_COUNTER_NAMES = (
    "slot_count",
    "first_live_slot",
    "deleted_end_slot",
    "allocated_units",
    "max_list_capacity",
)
_COUNTERS = np.dtype([(name, np.int64) for name in _COUNTER_NAMES], align=True)

_LIVE_FLAG = -1 << 63
_WIDE_GAP = 1 << 15
_MAX_SLOT_COUNT = (1 << 31) - 1
_MIN_FREE_SLOTS = 64
_MIN_FREE_ITEMS = 1024
_MIN_RELOCATION_RATIO = 1 / 8
"""The free space after the posting lists, relative to their size. Full lists move there."""
_RELOCATION_UNITS_PER_LIST = 4


class IndexArrays(NamedTuple):
    starts: Int64Array
    items: UInt32Array
    """The basket in a slot is `items[starts[slot] : starts[slot + 1]]`."""
    signatures: Int64Array
    """A 64-bit Bloom filter of each basket, which excludes most non-matches. 0 if deleted."""
    posting_lists: Array
    """For each item, the location of its posting list in `postings`."""
    postings: UInt16Array
    counters: Array


class InvertedIndex:
    """Baskets in insertion order.

    `slack_ratio` is the least free capacity that a compaction reserves, relative to the contents. A
    lower value saves memory and causes more compactions.
    """

    def __init__(self, slack_ratio: float) -> None:
        self._slack_ratio = slack_ratio
        self.basket_count = 0
        self.arrays = IndexArrays(
            starts=np.zeros(_MIN_FREE_SLOTS + 1, np.int64),
            items=np.empty(_MIN_FREE_ITEMS, np.uint32),
            signatures=np.empty(_MIN_FREE_SLOTS, np.int64),
            posting_lists=np.zeros(0, _POSTING_LIST),
            postings=np.empty(_MIN_FREE_ITEMS, np.uint16),
            counters=np.zeros(1, _COUNTERS),
        )

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    @property
    def slot_count(self) -> int:
        """The number of slots in use, including deleted ones."""
        return int(self.arrays.counters[0]["slot_count"])

    @property
    def max_list_length(self) -> int:
        """An upper bound on the number of slots in any posting list."""
        return int(self.arrays.counters[0]["max_list_capacity"])

    def add_baskets(self, baskets: CsrArray, item_count: int) -> Int64Array:
        """Appends `baskets`, whose item ids are below `item_count`, and returns their slots."""
        if item_count > len(self.arrays.posting_lists):
            posting_lists = ensure_capacity(self.arrays.posting_lists, item_count)
            self.arrays = self.arrays._replace(posting_lists=posting_lists)
        row_count = len(baskets.starts) - 1
        appended_count = _append_baskets(self.arrays, *baskets)
        if appended_count < row_count:
            pending = baskets.slice_rows(appended_count, row_count) if appended_count else baskets
            self._compact(pending)
            appended_count += _append_baskets(self.arrays, *pending)
            assert appended_count == row_count
        self.basket_count += row_count
        end_slot = self.slot_count
        return np.arange(end_slot - row_count, end_slot)

    def retain_oldest(self, keep: BoolArray) -> Int64Array:
        """Filters the `len(keep)` oldest baskets by the mask `keep`. Returns the deleted slots.

        Their baskets remain readable until the next `add_baskets`.
        """
        slots = _delete_slots(self.arrays, keep)
        self.basket_count -= len(slots)
        return slots

    def list_live_slots(self) -> Int64Array:
        return np.flatnonzero(self.arrays.signatures[: self.slot_count])

    def read_baskets(self, slots: Int64Array) -> CsrArray:
        return CsrArray(self.arrays.starts, self.arrays.items).take(slots)

    def _compact(self, pending: CsrArray) -> None:
        """Drops the deleted slots, and reserves capacity for `pending` and for the slack."""
        starts, items, signatures, posting_lists, _, counters = self.arrays
        # The live slots are those of a prefix, which are interleaved with deleted slots, and all
        # those of a suffix, which moves as one block. After plain evictions the prefix is empty.
        prefix_start = int(counters[0]["first_live_slot"])
        suffix_start = int(counters[0]["deleted_end_slot"])
        suffix_end = self.slot_count
        prefix_slots = prefix_start + np.flatnonzero(signatures[prefix_start:suffix_start])
        prefix = self.read_baskets(prefix_slots)
        live_count = len(prefix_slots) + suffix_end - suffix_start
        required_slots = live_count + len(pending.starts) - 1
        suffix_items = items[starts[suffix_start] : starts[suffix_end]]
        required_items = len(prefix.values) + len(suffix_items) + len(pending.values) + PADDING
        # A compaction visits every posting list, and short lists are often relocated. Each list
        # therefore adds to the slack, which matters if items are many and baskets few.
        list_count = min(len(posting_lists), required_items)
        slack_ratio = self._slack_ratio + list_count / required_items
        free_slots = int(required_slots * slack_ratio) + _MIN_FREE_SLOTS
        if required_slots + 2 * free_slots > _MAX_SLOT_COUNT:
            raise LimitError(f"cannot index {required_slots:,} baskets", "memory")

        slot_map = np.full(suffix_start - prefix_start, ABSENT, np.uint32)
        slot_map[prefix_slots - prefix_start] = np.arange(len(prefix_slots))
        _remove_deleted_postings(self.arrays, slot_map, suffix_end - live_count)
        pending_counts = count_items(pending.values, len(posting_lists))
        unit_count = _reserve_postings(self.arrays, pending_counts, required_slots, slack_ratio)
        free_units = int(unit_count * max(self._slack_ratio, _MIN_RELOCATION_RATIO))
        free_units += _RELOCATION_UNITS_PER_LIST * list_count + _MIN_FREE_ITEMS
        postings = np.empty(unit_count + free_units, np.uint16)
        _move_postings(self.arrays, postings)

        item_shift = starts[suffix_start] - len(prefix.values)
        free_items = int(required_items * slack_ratio) + _MIN_FREE_ITEMS
        items = _pack_array(items, prefix.values, suffix_items, required_items, free_items)
        suffix_starts = starts[suffix_start : suffix_end + 1]
        starts = _pack_array(
            starts, prefix.starts[:-1], suffix_starts, required_slots + 1, free_slots
        )
        starts[len(prefix_slots) : live_count + 1] -= item_shift
        suffix_signatures = signatures[suffix_start:suffix_end]
        signatures = _pack_array(
            signatures, signatures[prefix_slots], suffix_signatures, required_slots, free_slots
        )
        counters["slot_count"] = live_count
        counters["first_live_slot"] = 0
        counters["deleted_end_slot"] = 0
        self.arrays = IndexArrays(starts, items, signatures, posting_lists, postings, counters)


def _pack_array(
    array: Array, prefix: Array, suffix: Array, required_size: int, free_size: int
) -> Array:
    """Returns an array of about `required_size + free_size` that starts with `prefix + suffix`.

    It is `array` itself if that has a suitable size. `suffix` may be a view of `array`.
    """
    if not free_size // 2 <= len(array) - required_size <= 2 * free_size:
        array = np.empty(required_size + free_size, array.dtype)
    array[len(prefix) : len(prefix) + len(suffix)] = suffix
    array[: len(prefix)] = prefix
    return array


@inline
def compute_signature(item: int) -> int:
    """Returns the signature of one item. That of an itemset is the union of its items' bits."""
    return 1 << (item & 63) | _LIVE_FLAG


@inline
def find_matching_slots(index: IndexArrays, item: int, signature: int, slots: UInt32Array) -> int:
    """Writes to `slots` the live slots that contain `item` and have all the bits of `signature`.

    Returns their number. `slots` must have a length of at least `max_list_length`.
    """
    position = index.posting_lists[item].offset
    end = position + index.posting_lists[item].size
    slot = -1
    match_count = 0
    while position < end:
        # Collecting a block's matches in a bit mask lets the signatures' cache misses overlap.
        block_start = match_count
        block_end = min(position + 62, end)
        block_size = 0
        matches = 0
        while position < block_end:
            position, slot = _read_posting(index.postings, position, slot)
            slots[np.uint64(block_start + block_size)] = slot
            is_match = index.signatures[np.uint64(slot)] & signature == signature
            matches |= np.int64(is_match) << block_size  # type: ignore[assignment]
            block_size += 1
        while matches:
            source = block_start + count_trailing_zeros(matches)
            slots[np.uint64(match_count)] = slots[np.uint64(source)]
            matches = clear_lowest_bit(matches)
            match_count += 1
    return match_count


@inline
def _read_posting(postings: UInt16Array, position: int, previous_slot: int) -> tuple[int, int]:
    """Returns the position after the gap at `position`, and the slot that the gap leads to."""
    gap: int = np.int64(postings[np.uint64(position)])  # type: ignore[assignment]
    if gap >= _WIDE_GAP:
        position += 1
        gap = gap - _WIDE_GAP << 16 | postings[np.uint64(position)]
    return position + 1, previous_slot + gap


@inline
def _write_gap(postings: UInt16Array, position: int, gap: int) -> int:
    """Returns the position after the gap."""
    if gap >= _WIDE_GAP:
        postings[np.uint64(position)] = _WIDE_GAP | gap >> 16
        position += 1
    postings[np.uint64(position)] = gap & 0xFFFF
    return position + 1


@inline
def _copy_units(
    target: UInt16Array, target_offset: int, source: UInt16Array, source_offset: int, size: int
) -> None:
    for step in range(size):
        target[np.uint64(target_offset + step)] = source[np.uint64(source_offset + step)]


@kernel
def _append_baskets(index: IndexArrays, starts: Int64Array, items: UInt32Array) -> int:
    """Appends baskets until an array is full, and returns their number.

    The first basket that is not appended may already be in some posting lists, so it must be the
    first basket of the next call.
    """
    counters = index.counters[0]
    postings = index.postings
    slot = counters.slot_count
    item_offset = index.starts[slot]
    row_count = len(starts) - 1
    if slot + row_count > min(len(index.signatures), len(index.starts) - 1) or item_offset + len(
        items
    ) + PADDING > len(index.items):
        return 0
    for row in range(row_count):
        signature = _LIVE_FLAG
        for position in range(starts[row], starts[row + 1]):
            item = items[np.uint64(position)]
            index.items[np.uint64(item_offset + position)] = item
            signature |= compute_signature(np.int64(item))  # type: ignore[arg-type]
            posting_list = index.posting_lists[item]
            gap = slot + 1 - posting_list.end_slot
            if gap == 0:
                # The previous call added this posting before it stopped.
                continue
            size = np.int64(posting_list.size)
            new_size = size + 1 + (gap >= _WIDE_GAP)
            if new_size > posting_list.capacity:
                capacity = new_size * 3 // 2 + 2
                offset = counters.allocated_units
                if offset + capacity > len(postings):
                    counters.slot_count = slot
                    return row
                _copy_units(postings, offset, postings, posting_list.offset, size)  # type: ignore[arg-type]
                posting_list.offset = offset
                posting_list.capacity = capacity
                counters.allocated_units += capacity
                counters.max_list_capacity = max(counters.max_list_capacity, capacity)
            _write_gap(postings, posting_list.offset + size, gap)
            posting_list.size = new_size
            posting_list.end_slot = slot + 1
        index.signatures[slot] = signature
        index.starts[slot + 1] = item_offset + starts[row + 1]
        slot += 1
    counters.slot_count = slot
    return row_count


@kernel
def _delete_slots(index: IndexArrays, keep: BoolArray) -> Int64Array:
    counters = index.counters[0]
    signatures = index.signatures
    deleted_slots = np.empty(len(keep), np.int64)
    deleted_count = 0
    slot = counters.first_live_slot
    for row in range(len(keep)):
        while not signatures[slot]:
            slot += 1
        if not keep[row]:
            signatures[slot] = 0
            deleted_slots[deleted_count] = slot
            deleted_count += 1
        slot += 1
    if deleted_count:
        end_slot = deleted_slots[deleted_count - 1] + 1
        counters.deleted_end_slot = max(counters.deleted_end_slot, end_slot)
    while counters.first_live_slot < counters.slot_count:
        if signatures[counters.first_live_slot]:
            break
        counters.first_live_slot += 1
    return deleted_slots[:deleted_count]


@kernel
def _remove_deleted_postings(index: IndexArrays, slot_map: UInt32Array, deleted_count: int) -> None:
    """Removes the deleted slots from every posting list, and renumbers the others.

    `slot_map` has the new slot, or `ABSENT`, of each slot from `first_live_slot` up to
    `deleted_end_slot`. Later slots all decrease by `deleted_count`, so their gaps are unchanged.
    """
    postings = index.postings
    first_live_slot = index.counters[0].first_live_slot
    deleted_end_slot = index.counters[0].deleted_end_slot
    for item in range(len(index.posting_lists) if deleted_count else 0):
        posting_list = index.posting_lists[item]
        start = posting_list.offset
        end = start + posting_list.size
        read_position = start
        write_position = start
        slot = -1
        last_new_slot = -1
        while read_position < end and slot < deleted_end_slot:
            read_position, slot = _read_posting(postings, read_position, slot)
            if slot >= first_live_slot:
                new_slot = slot - deleted_count
                if slot < deleted_end_slot:
                    new_slot = np.int64(slot_map[slot - first_live_slot])  # type: ignore[assignment]
                if new_slot != ABSENT:
                    write_position = _write_gap(postings, write_position, new_slot - last_new_slot)
                    last_new_slot = new_slot
        # The rewritten gaps move up to adjoin the unchanged ones, which are usually far more.
        freed_units = read_position - write_position
        for position in range(write_position - 1, start - 1, -1):
            postings[np.uint64(position + freed_units)] = postings[np.uint64(position)]
        posting_list.offset += freed_units
        posting_list.size -= freed_units
        if read_position < end:
            posting_list.end_slot -= deleted_count
        else:
            posting_list.end_slot = last_new_slot + 1


@kernel
def _reserve_postings(
    index: IndexArrays, pending_counts: Int64Array, slot_count: int, slack_ratio: float
) -> int:
    """Sets each list's capacity for its `pending_counts` postings plus slack. Returns the sum."""
    max_wide_gap_count = slot_count // _WIDE_GAP
    total_capacity = 0
    max_capacity = 0
    for item in range(len(index.posting_lists)):
        pending_count = pending_counts[item]
        size = index.posting_lists[item].size + pending_count
        size += min(pending_count, max_wide_gap_count)
        # Two standard deviations above the expected growth, so that few lists must be relocated.
        growth = size * slack_ratio
        capacity = size + int(growth + 2 * math.sqrt(growth))
        index.posting_lists[item].capacity = capacity
        total_capacity += capacity
        max_capacity = max(max_capacity, capacity)
    index.counters[0].max_list_capacity = max_capacity
    return total_capacity


@kernel
def _move_postings(index: IndexArrays, new_postings: UInt16Array) -> None:
    """Copies the posting lists to `new_postings`, each at the start of its capacity."""
    offset = 0
    for item in range(len(index.posting_lists)):
        posting_list = index.posting_lists[item]
        size = np.int64(posting_list.size)
        _copy_units(new_postings, offset, index.postings, posting_list.offset, size)  # type: ignore[arg-type]
        posting_list.offset = offset
        offset += posting_list.capacity
    index.counters[0].allocated_units = offset
