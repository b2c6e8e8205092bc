"""The incremental counts of one window. Allocates the kernels' arrays and runs them in slices."""

import secrets
from collections.abc import Callable

import numpy as np

from mfi_core.arrays import ABSENT, Array, BoolArray, CsrArray, Int64Array, ensure_capacity
from mfi_core.dictionary import ItemDictionary, StringArray
from mfi_core.incremental.border import (
    CANDIDATES_FULL,
    DONE,
    MAX_TRACKED_SIZE,
    NODES_FULL,
    SCRATCH_FULL,
    TOO_DENSE,
    create_border,
    update_counts,
)
from mfi_core.incremental.extraction import (
    ALL,
    CLOSED,
    MAXIMAL,
    create_subset_index,
    extract_itemsets,
    index_nodes,
)
from mfi_core.incremental.inverted_index import InvertedIndex
from mfi_core.incremental.promotion import PromotionScratch, promote_candidates
from mfi_core.jit.intrinsics import PADDING
from mfi_core.results import Itemsets

DeadlineCheck = Callable[[], bool]
"""Returns whether the deadline is still ahead. It may raise to cancel the work."""

_TARGET_CODES = {"maximal": MAXIMAL, "closed": CLOSED, "all": ALL}
_STEPS_PER_SLICE = 500_000
"""The work between two checks of the deadline: about a millisecond."""
_INDEX_SLACK_RATIO = 1 / 16
_CANDIDATE_BYTES = 4
_NO_ITEMS = np.empty(0, np.int64)


class CapacityExceededError(Exception):
    """The counts exceeded a limit on size or time, or had a hash collision, and must be dropped."""


class IncrementalCounts:
    """The negative border and the inverted index of a window's baskets.

    The items of each basket must ascend, and be below `item_count`. Itemsets of more than
    `max_size` items are not tracked.
    """

    def __init__(self, baskets: CsrArray, item_count: int, min_count: int, max_size: int) -> None:
        self.tracking_min_count = min_count
        self.max_size = max_size
        self.node_count = 1
        self.frequent_count = 0
        """The number of frequent itemsets in the last extraction."""
        self._index = InvertedIndex(_INDEX_SLACK_RATIO)
        self._index.add_baskets(baskets, item_count)
        self._border = create_border(min_count, max_size)
        self._state = self._border.state
        self._is_built = False
        self._evicted_slots: list[Int64Array] = []
        """Slots that are deleted from the index, but not yet subtracted from the counts."""
        self._subsets = create_subset_index(1)
        self._indexed_node_count = 1
        self._hash_seed = secrets.randbits(62)
        self._labels_by_rank = StringArray.of([])
        self._item_codes = np.empty(0, np.uint32)
        self._cover_slots = np.empty(0, np.uint32)
        self._update_scratch = np.empty((3, 0), np.uint32)
        self._allocate_cover_scratch(0)
        self._ensure_item_capacity(item_count)

    def __len__(self) -> int:
        """Returns the number of indexed baskets, which are the oldest of the window."""
        return self._index.basket_count

    @property
    def nbytes(self) -> int:
        return self._index.nbytes + self._border_bytes

    @property
    def _border_bytes(self) -> int:
        """The size of everything but the inverted index."""
        arrays = (
            *self._border,
            *self._subsets,
            self._item_codes,
            self._cover_slots,
            self._cover_items,
            self._bitmaps,
            self._update_scratch,
        )
        # Unused candidate counts are never written, so they are not resident.
        unused_counts = self._border.candidate_counts[self._state[0]["candidate_count"] :]
        return sum(array.nbytes for array in arrays) - unused_counts.nbytes

    def retain_oldest(self, keep: BoolArray) -> None:
        """Filters the oldest baskets by the mask `keep`. `apply_slide` then updates the counts."""
        self._evicted_slots.append(self._index.retain_oldest(keep))

    def apply_slide(
        self, new_baskets: CsrArray, supports: Int64Array, is_before_deadline: DeadlineCheck
    ) -> None:
        """Subtracts the evicted baskets from the counts, and adds `new_baskets`.

        `supports` is the count of each item in the window after the slide.
        """
        self._ensure_item_capacity(len(supports))
        if self._update_scratch.shape[1] <= self.node_count:
            self._update_scratch = np.empty((3, len(self._border.nodes) + 1), np.uint32)
        while self._evicted_slots:
            self._update_counts(self._evicted_slots.pop(), -1, supports, is_before_deadline)
        new_slots = self._index.add_baskets(new_baskets, len(supports))
        self._update_counts(new_slots, 1, supports, is_before_deadline)

    def promote_candidates(
        self,
        min_count: int,
        supports: Int64Array,
        max_bytes: int,
        is_before_deadline: DeadlineCheck,
    ) -> bool:
        """Creates a node for every itemset that has reached the tracking threshold.

        Returns False if the deadline passed first, in which case a later call resumes the work.
        `max_bytes` limits everything but the inverted index.
        """
        self._adjust_tracking_min_count(min_count)
        state = self._state[0]
        new_items = _NO_ITEMS
        if state["has_new_items"]:
            is_untracked = self._border.rank_by_item[: len(supports)] == ABSENT
            new_items = np.flatnonzero(is_untracked & (supports >= self.tracking_min_count))
            self._reserve_pairs(len(new_items), max_bytes)
        elif not state["queue_length"]:
            return True
        while True:
            state["remaining_steps"] = _STEPS_PER_SLICE
            status = promote_candidates(
                self._border, self._index.arrays, new_items, supports, self._prepare_scratch()
            )
            self.node_count = int(state["node_count"])
            if status == DONE:
                break
            self._grow_for_status(status, max_bytes)
            if not is_before_deadline():
                return False
        state["has_new_items"] = 0
        if not self._is_built:
            # The initial build reads the covers of the most frequent items. Later ones are smaller.
            self._is_built = True
            self._allocate_cover_scratch(0)
        return True

    def extract_itemsets(self, min_count: int, target: str, dictionary: ItemDictionary) -> Itemsets:
        """Returns the `target` itemsets. `promote_candidates` must have returned True."""
        border = self._border
        if self.node_count > len(self._subsets.superset_counts):
            superset_counts = self._subsets.superset_counts
            self._subsets = create_subset_index(self.node_count * 3 // 2)
            self._subsets.superset_counts[: len(superset_counts)] = superset_counts
            self._indexed_node_count = 1
        if self._indexed_node_count < self.node_count:
            if not index_nodes(border, self._subsets, self._indexed_node_count, self._hash_seed):
                raise CapacityExceededError
            self._indexed_node_count = self.node_count
            tracked_items = border.item_by_rank[: border.links[0]["child_count"]]
            if len(self._labels_by_rank) < len(tracked_items):
                self._labels_by_rank = StringArray(dictionary.take(tracked_items.astype(np.int64)))
        starts, ranks, counts, self.frequent_count = extract_itemsets(
            border, self._subsets, min_count, _TARGET_CODES[target], self._hash_seed
        )
        return Itemsets(self._labels_by_rank, CsrArray(starts, ranks), counts, len(self), min_count)

    def _update_counts(
        self, slots: Int64Array, delta: int, supports: Int64Array, is_before_deadline: DeadlineCheck
    ) -> None:
        while True:
            processed_count = update_counts(
                self._border,
                self._index.arrays,
                supports,
                slots,
                delta,
                self._update_scratch,
                _STEPS_PER_SLICE,
            )
            if processed_count == len(slots):
                return
            slots = slots[processed_count:]
            if not is_before_deadline():
                raise CapacityExceededError

    def _adjust_tracking_min_count(self, min_count: int) -> None:
        """Keeps it slightly below a changing `min_count`, since lowering it scans every row."""
        must_decrease = min_count < self.tracking_min_count
        if must_decrease or min_count - min_count // 16 > self.tracking_min_count:
            self.tracking_min_count = min_count - min_count // 32
            self._state["tracking_min_count"] = self.tracking_min_count
        if must_decrease:
            self._state["has_new_items"] = 1
            if self.node_count > 1:
                self._border.queue[: self.node_count] = np.arange(self.node_count)
                self._border.links["is_queued"][: self.node_count] = 1
                self._state["queue_length"] = self.node_count

    def _prepare_scratch(self) -> PromotionScratch:
        if len(self._cover_slots) < (max_list_length := self._index.max_list_length):
            self._cover_slots = np.empty(max_list_length, np.uint32)
        return PromotionScratch(
            item_codes=self._item_codes,
            cover_slots=self._cover_slots,
            cover_items=self._cover_items,
            frequent_ranks=np.empty_like(self._border.item_by_rank),
            bitmaps=self._bitmaps,
            stack=np.empty((MAX_TRACKED_SIZE + 2, 3), np.int64),
        )

    def _allocate_cover_scratch(self, cover_capacity: int) -> None:
        self._cover_items = np.empty(cover_capacity, np.uint32)
        self._bitmaps = np.empty(cover_capacity // 2, np.int64)

    def _ensure_item_capacity(self, item_count: int) -> None:
        if item_count >= len(self._item_codes):
            self._item_codes = np.full(item_count * 5 // 4 + 1, ABSENT, np.uint32)
            rank_by_item = self._item_codes.copy()
            rank_by_item[: len(self._border.rank_by_item)] = self._border.rank_by_item
            self._border = self._border._replace(rank_by_item=rank_by_item)

    def _reserve_pairs(self, new_item_count: int, max_bytes: int) -> None:
        """Allocates the candidate counts of all pairs with a new item in one step."""
        tracked_count = int(self._border.links[0]["child_count"])
        candidate_count = int(self._state[0]["candidate_count"])
        if self.max_size > 1:
            candidate_count += new_item_count * tracked_count + new_item_count**2 // 2
        if _CANDIDATE_BYTES * candidate_count > max_bytes:
            raise CapacityExceededError
        capacity = candidate_count
        if candidate_count >= len(self._border.candidate_counts):
            capacity = min(4 * candidate_count, max_bytes // _CANDIDATE_BYTES)
        self._grow_border(
            item_by_rank=tracked_count + new_item_count + 1, candidate_counts=capacity
        )

    def _grow_for_status(self, status: int, max_bytes: int) -> None:
        """Grows the arrays that `status` reports as full, or raises `CapacityExceededError`."""
        border = self._border
        if status == NODES_FULL:
            capacity = len(border.nodes) * 2 + 4096
            ranks_length = int(border.itemset_starts[self.node_count])
            self._grow_border(
                nodes=capacity,
                links=capacity,
                counts=capacity,
                itemset_starts=capacity + 1,
                itemset_ranks=4 * capacity + ranks_length // 2 + MAX_TRACKED_SIZE + PADDING,
                children=2 * capacity,
                queue=capacity,
            )
        elif status == CANDIDATES_FULL:
            max_capacity = max_bytes // _CANDIDATE_BYTES
            if len(border.candidate_counts) >= max_capacity:
                raise CapacityExceededError
            capacity = min(4 * len(border.candidate_counts) + 65_536, max_capacity)
            self._grow_border(candidate_counts=capacity)
        elif status == SCRATCH_FULL:
            increment = len(self) // 8 if self._is_built else len(self)
            self._allocate_cover_scratch(2 * len(self._cover_items) + increment + 4096)
        if (
            status == TOO_DENSE
            or self._border_bytes > max_bytes
            or len(self._border.candidate_counts) >= 1 << 31
        ):
            raise CapacityExceededError

    def _grow_border(self, **capacities: int) -> None:
        """Ensures the capacity of each named array of the border."""
        arrays: dict[str, Array] = {
            name: ensure_capacity(getattr(self._border, name), capacity)
            for name, capacity in capacities.items()
        }
        self._border = self._border._replace(**arrays)
