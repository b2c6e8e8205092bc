"""Decides whether incremental mining is cheaper than a full mine. No result depends on it.

It uses measured durations where it has them, and otherwise estimates from the last full mine.
`changed_count` is always the number of baskets inserted or evicted since the previous result.
"""

from typing import NamedTuple

import numpy as np

from mfi_core.results import Itemsets

_MAX_CHANGE_RATIO = 0.25
"""The highest `changed_count / basket_count` at which the counts are built."""
_AMORTIZATION_RESULTS = 6
"""A build must cost less than the savings missed so far plus those of this many results."""
_UPDATE_COST_FACTOR = 5
"""The cost of inserting or evicting a basket, relative to that basket's part of a full mine."""
_BUILD_SECONDS_PER_SUBSET = 30e-9
_BUILD_SECONDS_PER_PAIR = 4e-9
_UPDATE_OVERHEAD_SECONDS = 1e-4
_SMOOTHING_FACTOR = 0.25
_MIN_BACKOFF_FACTOR = 4
_MAX_BACKOFF_FACTOR = 256


class FullMineCost(NamedTuple):
    seconds: float
    basket_count: int
    min_count: int
    build_seconds: float
    """The estimated duration of building the counts for the same window."""

    @classmethod
    def from_result(cls, result: Itemsets, seconds: float, target: str) -> FullMineCost:
        subset_counts = np.exp2(np.minimum(result.sizes, 60))
        if target == "maximal":
            # An upper bound: a subset shared by several maximal itemsets is counted for each.
            node_count = subset_counts.sum()
        else:
            node_count = 4 * max(len(result), subset_counts.max(initial=0))
        pair_count = len(result.arrays.labels) ** 2 / 2
        build_seconds = (
            seconds + node_count * _BUILD_SECONDS_PER_SUBSET + pair_count * _BUILD_SECONDS_PER_PAIR
        )
        return cls(seconds, max(1, result.basket_count), result.min_count, float(build_seconds))


class CostModel:
    def __init__(self) -> None:
        self.last_full_mine: FullMineCost | None = None
        self._seconds_per_change: float | None = None
        """A moving average of the measured cost of inserting or evicting one basket."""
        self._saved_seconds = 0.0
        """What the current counts have saved against full mines, net of their build."""
        self._missed_seconds = 0.0
        """What counts would have saved so far. A stream that has run long will likely continue."""
        self._backoff_results = 0
        """The number of results to skip before the next build."""
        self._backoff_factor = _MIN_BACKOFF_FACTOR

    def estimate_full_mine_seconds(self, basket_count: int) -> float:
        if (full_mine := self.last_full_mine) is None:
            return 0
        return full_mine.seconds * max(1, basket_count / full_mine.basket_count)

    def should_build(self, changed_count: int, basket_count: int, min_count: int) -> bool:
        """Returns whether to build the counts. Call it once for each result without counts."""
        self._backoff_results -= 1
        full_mine = self.last_full_mine
        if full_mine is None or self._backoff_results >= 0:
            return False
        if not 0 < changed_count <= _MAX_CHANGE_RATIO * basket_count:
            return False
        update_seconds = (
            _UPDATE_OVERHEAD_SECONDS
            + changed_count * _UPDATE_COST_FACTOR * full_mine.seconds / full_mine.basket_count
        )
        if 2 * update_seconds < full_mine.seconds:
            self._missed_seconds += full_mine.seconds - update_seconds
        return min_count >= 0.9 * full_mine.min_count and self.is_build_amortized(update_seconds)

    def is_build_amortized(self, update_seconds: float = 0) -> bool:
        """Returns whether a build pays off if each later result takes `update_seconds`."""
        if (full_mine := self.last_full_mine) is None:
            return False
        expected_savings = _AMORTIZATION_RESULTS * (full_mine.seconds - update_seconds)
        return full_mine.build_seconds < self._missed_seconds + expected_savings

    def should_update(self, changed_count: int, basket_count: int) -> bool:
        """Returns whether updating the existing counts is cheaper than a full mine."""
        if changed_count > 2 * _MAX_CHANGE_RATIO * basket_count:
            return False
        update_seconds = changed_count * (self._seconds_per_change or 0)
        return update_seconds < self.estimate_full_mine_seconds(basket_count)

    def record_build(self, seconds: float, is_complete: bool, basket_count: int) -> None:
        """Records time spent on a build. A complete one has also replaced a full mine."""
        self._saved_seconds += is_complete * self.estimate_full_mine_seconds(basket_count) - seconds

    def record_update(self, seconds: float, changed_count: int, basket_count: int) -> None:
        full_mine_seconds = self.estimate_full_mine_seconds(basket_count)
        self._saved_seconds += full_mine_seconds - seconds
        # A very small update is mostly overhead, and does not predict the cost of larger ones.
        if changed_count * 100 >= basket_count or seconds > full_mine_seconds:
            # One slow update may be due to load on the machine, so it is clamped and smoothed.
            divisor = max(1, changed_count)
            sample = min(seconds, 2 * full_mine_seconds) / divisor
            average = self._seconds_per_change or min(sample, full_mine_seconds / 2 / divisor)
            self._seconds_per_change = average + _SMOOTHING_FACTOR * (sample - average)

    def record_drop(self) -> None:
        """Backs off exponentially if the dropped counts cost more than they saved."""
        full_mine = self.last_full_mine
        lost_full_mines = -self._saved_seconds / full_mine.seconds if full_mine else 0
        if lost_full_mines > 0:
            self._backoff_results = int(self._backoff_factor * max(4, 4 * lost_full_mines))
            self._backoff_factor = min(2 * self._backoff_factor, _MAX_BACKOFF_FACTOR)
        else:
            self._backoff_results = 0
            self._backoff_factor = _MIN_BACKOFF_FACTOR
        self._saved_seconds = 0.0
        self._missed_seconds = 0.0
        self._seconds_per_change = None
