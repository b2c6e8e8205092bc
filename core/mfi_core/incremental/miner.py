"""The life cycle of a window's incremental counts: when they are built, updated and dropped."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from mfi_core.arrays import BoolArray, UInt32Array
from mfi_core.dictionary import ItemDictionary
from mfi_core.fp_tree import FPTree
from mfi_core.incremental.cost_model import CostModel, FullMineCost
from mfi_core.incremental.counts import CapacityExceededError, DeadlineCheck, IncrementalCounts
from mfi_core.results import Itemsets

INCREMENTAL_EXTRA_BYTES = 128 << 20
"""The memory that the negative border may use in addition to `_BORDER_BYTES_PER_BASKET`."""
_BORDER_BYTES_PER_BASKET = 100
_MAX_BASKET_COUNT = 1 << 30
"""Counts are signed 32-bit integers, and the index's slots, including free ones, have 31 bits."""
_TIME_BUDGET_FULL_MINES = 2
"""The time that one result may spend on the counts, in full mines. The next resumes a build."""
_MAX_BUILD_ATTEMPTS = 16
_NO_LEAVES = np.empty(0, np.uint32)


class WindowContents(NamedTuple):
    tree: FPTree
    dictionary: ItemDictionary
    leaves: UInt32Array | None
    """The tidlist of a sliding window, or None for a landmark."""
    basket_count: int


class IncrementalMiner:
    """Mines one window, which must report every change through `on_insert` and `on_evict`."""

    def __init__(self) -> None:
        self._cost_model = CostModel()
        self._counts: IncrementalCounts | None = None
        self._pending_leaves: list[UInt32Array] = []
        """The leaves of the baskets that are in the window but not yet in the counts."""
        # The changes since the last result.
        self._inserted_count = 0
        self._evicted_count = 0
        self._failed_attempts = 0
        """The number of consecutive results for which the counts missed their deadline."""

    @property
    def nbytes(self) -> int:
        return 0 if self._counts is None else self._counts.nbytes

    @property
    def frequent_count(self) -> int:
        """The number of frequent itemsets in the last result, whatever its target."""
        return 0 if self._counts is None else self._counts.frequent_count

    def on_insert(self, leaves: UInt32Array, basket_count: int) -> None:
        """Records new baskets. `basket_count` is the size of the window including them."""
        self._inserted_count += len(leaves)
        if self._inserted_count + self._evicted_count > basket_count:
            self.drop_counts()
        elif self._counts is not None:
            self._pending_leaves.append(leaves)

    def on_evict(self, keep: BoolArray, evicted_count: int) -> None:
        """Records evictions. `keep` masks the oldest baskets, with `evicted_count` false values."""
        self._evicted_count += evicted_count
        if (counts := self._counts) is not None:
            if (overlap := len(keep) - len(counts)) > 0:
                leaves = np.concatenate(self._pending_leaves)
                self._pending_leaves = [leaves[:overlap][keep[-overlap:]], leaves[overlap:]]
            counts.retain_oldest(keep[: len(counts)])

    def drop_counts(self) -> None:
        if self._counts is not None:
            self._reset()

    def record_full_mine(self, result: Itemsets, seconds: float, target: str) -> None:
        self._cost_model.last_full_mine = FullMineCost.from_result(result, seconds, target)

    def mine_itemsets(
        self,
        window: WindowContents,
        *,
        min_count: int,
        target: str,
        max_size: int,
        extra_bytes: int,
        timeout_seconds: float,
        check_cancelled: Callable[[], None],
    ) -> Itemsets | None:
        """Returns the itemsets, or None if a full mine is cheaper or the counts are not ready."""
        cost_model = self._cost_model
        basket_count = window.basket_count
        changed_count = self._inserted_count + self._evicted_count
        expected_changed_count = changed_count
        if window.leaves is not None:
            # A sliding window that is still filling will soon evict as many baskets as it inserts.
            expected_changed_count = max(changed_count, 2 * self._inserted_count)
        self._inserted_count = 0
        self._evicted_count = 0
        if not self._should_keep_counts(changed_count, basket_count, min_count, max_size):
            self.drop_counts()
        if self._counts is None and not cost_model.should_build(
            expected_changed_count, basket_count, min_count
        ):
            return None
        start_time = perf_counter()
        is_building = self._counts is None or self._failed_attempts > 0
        full_mine_seconds = cost_model.estimate_full_mine_seconds(basket_count)
        deadline = start_time + min(timeout_seconds, _TIME_BUDGET_FULL_MINES * full_mine_seconds)

        def is_before_deadline() -> bool:
            check_cancelled()
            return perf_counter() < deadline

        result = None
        try:
            counts = self._refresh_counts(
                window, min_count, max_size, extra_bytes, is_before_deadline
            )
            if counts is not None:
                result = counts.extract_itemsets(min_count, target, window.dictionary)
        except BaseException as error:
            cost_model.record_build(perf_counter() - start_time, False, basket_count)
            self._reset()
            if isinstance(error, CapacityExceededError):
                return None
            raise
        self._failed_attempts = self._failed_attempts + 1 if result is None else 0
        if is_building or result is None:
            cost_model.record_build(perf_counter() - start_time, result is not None, basket_count)
        else:
            cost_model.record_update(perf_counter() - start_time, changed_count, basket_count)
        return result

    def _reset(self) -> None:
        self._counts = None
        self._pending_leaves = []
        self._failed_attempts = 0
        self._cost_model.record_drop()

    def _should_keep_counts(
        self, changed_count: int, basket_count: int, min_count: int, max_size: int
    ) -> bool:
        counts = self._counts
        if counts is None or counts.max_size != max_size:
            return False
        if self._failed_attempts:
            is_useful = (
                self._failed_attempts < _MAX_BUILD_ATTEMPTS
                and self._cost_model.is_build_amortized()
            )
        else:
            # Nodes are never removed, so only a new build reclaims the infrequent ones.
            is_useful = counts.node_count <= 3 * counts.frequent_count + 2000
        return (
            is_useful
            and min_count >= 0.8 * counts.tracking_min_count
            and self._cost_model.should_update(changed_count, basket_count)
        )

    def _refresh_counts(
        self,
        window: WindowContents,
        min_count: int,
        max_size: int,
        extra_bytes: int,
        is_before_deadline: DeadlineCheck,
    ) -> IncrementalCounts | None:
        """Builds or updates the counts. Returns them, or None if the deadline passed first."""
        tree, dictionary, leaves, basket_count = window
        supports = tree.get_supports(len(dictionary))
        if basket_count >= _MAX_BASKET_COUNT:
            raise CapacityExceededError
        if leaves is None:
            # The index stores every basket, whereas a landmark's tree stores only distinct ones.
            max_index_bytes = 12 * supports.sum() + 20 * basket_count
            if max_index_bytes > extra_bytes + 4 * tree.nbytes:
                raise CapacityExceededError
        if self._counts is None:
            baskets = tree.read_baskets(tree.list_leaves() if leaves is None else leaves)
            self._counts = IncrementalCounts(baskets, len(supports), min_count, max_size)
            del baskets
        else:
            batches = self._pending_leaves
            self._pending_leaves = []
            new_leaves = batches[0] if len(batches) == 1 else np.concatenate([_NO_LEAVES, *batches])
            self._counts.apply_slide(tree.read_baskets(new_leaves), supports, is_before_deadline)
        max_bytes = extra_bytes + _BORDER_BYTES_PER_BASKET * basket_count
        if self._counts.promote_candidates(min_count, supports, max_bytes, is_before_deadline):
            return self._counts
        return None
