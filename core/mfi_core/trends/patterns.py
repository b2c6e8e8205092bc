"""Reduces the significant itemsets to the patterns that cause their change.

`PatternRefiner` turns one significant itemset into a pattern, and `SignificantItemsets` prunes the
others that the pattern explains. The *cover* of an itemset is the baskets that contain it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mfi_core.arrays import (
    Array,
    CsrArray,
    Int64Array,
    UInt32Array,
    lower_bound,
    starts_from_sizes,
)
from mfi_core.dictionary import ItemDictionary, StringArray
from mfi_core.jit.kernel import kernel_with_gil
from mfi_core.trends.significance import compute_scores
from mfi_core.trends.support_index import SupportIndex, filter_baskets

_MIN_RETAINED_EXCESS = 0.8
"""A superset is the same pattern if it retains this fraction of the excess count."""
_MIN_ASSOCIATION_SCORE = 5.4
"""The score at which an item occurs with an itemset more often than usual: p = 0.001."""
_PRIOR_BASKET_COUNT = 30
"""The weight of an item's overall support as a prior for its support within a cover, in baskets."""


class SignificantItemsets:
    """The itemsets whose support has changed significantly, and which of them are unexplained.

    An itemset is explained when its change is not significant outside the patterns that it
    overlaps, nor inside one of them. `counts` has a row for the window and one for the baseline,
    and `totals` has their numbers of baskets.
    """

    def __init__(
        self, itemsets: CsrArray, counts: Array, totals: tuple[int, int], critical_value: float
    ) -> None:
        self.itemsets = itemsets
        self._counts_outside = counts.copy()
        self._totals = totals
        self._critical_value = critical_value
        scores = compute_scores(counts[0], totals[0], counts[1], totals[1])
        self.directions = np.sign(scores).astype(np.int64)
        self._strengths = np.abs(scores)
        """The absolute score of each itemset, or 0 once it is explained or dismissed."""
        self._is_significant_outside = np.ones(len(scores), np.bool_)
        self._is_significant_inside = np.ones(len(scores), np.bool_)
        # All occurrences of an item in an itemset, sorted by item.
        order = np.argsort(itemsets.values)
        self._occurrence_items = itemsets.values[order]
        self._occurrence_rows = np.repeat(np.arange(len(scores)), itemsets.sizes)[order]
        self._overlaps: list[tuple[CsrArray, Int64Array, Int64Array]] = []
        """For each `prune_explained`: its patterns, and the pattern and itemset row of overlaps."""

    def find_strongest_rows(self) -> list[int]:
        """Returns the unexplained itemsets that tie for the highest absolute score, if any."""
        max_strength = self._strengths.max()
        return np.flatnonzero(self._strengths == max_strength).tolist() if max_strength else []

    def iterate_overlapping_patterns(self, row: int) -> Iterator[UInt32Array]:
        """Yields the patterns whose baskets `prune_explained` has subtracted from an itemset."""
        for (starts, items), pattern_rows, itemset_rows in self._overlaps:
            for pattern_row in pattern_rows[itemset_rows == row].tolist():
                yield items[starts[pattern_row] : starts[pattern_row + 1]]

    def dismiss_row(self, row: int) -> None:
        self._strengths[row] = 0

    def prune_explained(
        self,
        patterns: CsrArray,
        pattern_counts: Array,
        count_itemsets: Callable[[CsrArray], Array],
    ) -> None:
        """Retests the itemsets that overlap `patterns`, inside and outside their covers.

        `count_itemsets` returns counts on both sides, over at least the patterns' covers.
        """
        pattern_rows, rows, union_starts, union_items = _find_overlaps(
            *patterns,
            *self.itemsets,
            self._occurrence_items,
            self._occurrence_rows,
            self._strengths,
        )
        if not len(rows):
            return
        self._overlaps.append((patterns, pattern_rows, rows))
        directions = self.directions[rows]
        inside = count_itemsets(CsrArray(union_starts, union_items))
        scores = compute_scores(
            inside[0], pattern_counts[0, pattern_rows], inside[1], pattern_counts[1, pattern_rows]
        )
        self._is_significant_inside[rows[scores * directions < self._critical_value]] = False
        for side in range(2):
            np.subtract.at(self._counts_outside[side], rows, inside[side])
        outside = np.maximum(self._counts_outside[:, rows], 0)
        scores = compute_scores(outside[0], self._totals[0], outside[1], self._totals[1])
        self._is_significant_outside[rows[scores * directions < self._critical_value]] = False
        self._strengths *= self._is_significant_outside | self._is_significant_inside


class PatternRefiner(NamedTuple):
    """Finds the pattern behind a significant itemset."""

    high_side: SupportIndex
    """The side, window or baseline, on which the itemset's support is higher."""
    low_side: SupportIndex
    dictionary: ItemDictionary
    min_count: int
    """The threshold of `high_side`."""
    critical_value: float
    max_size: int

    def refine_itemset(
        self, seed: UInt32Array, known_patterns: Iterable[UInt32Array]
    ) -> tuple[UInt32Array, CsrArray, CsrArray]:
        """Returns the pattern's items, and its covers on the high and the low side.

        The baskets of `known_patterns` do not contribute items, if the change holds without them.
        """
        items = self._remove_independent_items(self._sort_by_label(seed))
        covers = (self.high_side.read_cover(items), self.low_side.read_cover(items))
        residual_covers = covers
        for pattern in known_patterns:
            if 0 < len(set(pattern.tolist()).intersection(items.tolist())) < len(pattern):
                residual_covers = (
                    filter_baskets(residual_covers[0], pattern, contains=False),
                    filter_baskets(residual_covers[1], pattern, contains=False),
                )
        if residual_covers is not covers:
            residual_counts = [len(cover.sizes) for cover in residual_covers]
            if self._compute_scores(*residual_counts)[0] < self.critical_value / 2:
                residual_covers = covers
        extended_items = self._add_associated_items(items, *residual_covers)
        if len(extended_items) > len(items):
            covers = (
                filter_baskets(covers[0], extended_items),
                filter_baskets(covers[1], extended_items),
            )
        return extended_items, *covers

    def _compute_scores(self, high_counts: ArrayLike, low_counts: ArrayLike) -> Array:
        return compute_scores(high_counts, len(self.high_side), low_counts, len(self.low_side))

    def _remove_independent_items(self, items: UInt32Array) -> UInt32Array:
        """Removes each item that is not associated with the others, if those change without it."""
        while len(items) > 1:
            subsets = [np.delete(items, index) for index in range(len(items))]
            sizes = np.array([*map(len, subsets), len(items)])
            itemsets = CsrArray(starts_from_sizes(sizes), np.concatenate([*subsets, items]))
            high_counts = self.high_side.count_itemsets(itemsets)
            low_counts = self.low_side.count_itemsets(itemsets)
            scores = self._compute_scores(high_counts[:-1], low_counts[:-1])
            is_associated = self._test_association(
                items,
                high_joint_counts=np.full(len(items), high_counts[-1]),
                high_cover_sizes=high_counts[:-1],
                low_joint_counts=np.full(len(items), low_counts[-1]),
                low_cover_sizes=low_counts[:-1],
            )
            scores[is_associated] = 0
            if scores.max() < self.critical_value / 2:
                break
            items = subsets[int(scores.argmax())]
        return items

    def _add_associated_items(
        self, items: UInt32Array, high_cover: CsrArray, low_cover: CsrArray
    ) -> UInt32Array:
        """Adds the items that retain most of the excess of `high_cover` over `low_cover`."""
        scale = len(self.high_side) / len(self.low_side)
        min_excess = _MIN_RETAINED_EXCESS * (len(high_cover.sizes) - scale * len(low_cover.sizes))
        min_count = max(1, math.ceil(max(min_excess, self.min_count / 2)))
        while len(items) < self.max_size:
            extensions, high_counts, low_counts = _count_extensions(
                high_cover.values, low_cover.values, items, len(self.dictionary), min_count
            )
            high_size = len(high_cover.sizes)
            excesses = high_counts - scale * low_counts
            is_eligible = excesses >= min_excess
            if is_eligible.any():
                is_eligible &= self._test_association(
                    extensions, high_counts, high_size, low_counts, len(low_cover.sizes)
                )
            if not is_eligible.any():
                break
            is_in_every_basket = is_eligible & (high_counts == high_size)
            if is_in_every_basket.any():
                new_items = self._sort_by_label(extensions[is_in_every_basket])
                new_items = new_items[: self.max_size - len(items)]
            else:
                excesses = np.where(is_eligible, excesses, -1)
                new_items = self._sort_by_label(extensions[excesses == excesses.max()])[:1]
            items = np.concatenate((items, new_items))
            high_cover = filter_baskets(high_cover, new_items)
            low_cover = filter_baskets(low_cover, new_items)
        return items

    def _test_association(
        self,
        items: UInt32Array,
        high_joint_counts: ArrayLike,
        high_cover_sizes: ArrayLike,
        low_joint_counts: ArrayLike,
        low_cover_sizes: ArrayLike,
    ) -> Array:
        """Returns whether each item is more frequent than usual within a cover on the high side.

        A joint count is the number of the cover's baskets that contain the item. The usual
        frequency is that within the low side's cover, smoothed with the item's overall support.
        """
        singletons = CsrArray(np.arange(len(items) + 1), items)
        supports = np.maximum(
            self.high_side.count_itemsets(singletons) / len(self.high_side),
            self.low_side.count_itemsets(singletons) / len(self.low_side),
        )
        scores = compute_scores(
            high_joint_counts,
            high_cover_sizes,
            np.add(low_joint_counts, _PRIOR_BASKET_COUNT * supports),
            np.add(low_cover_sizes, _PRIOR_BASKET_COUNT),
        )
        return scores >= _MIN_ASSOCIATION_SCORE

    def _sort_by_label(self, items: UInt32Array) -> UInt32Array:
        """Ties are broken by label, since item ids depend on the history of the stream."""
        if len(items) == 1:
            return items
        return items[StringArray(self.dictionary.take(items.astype(np.int64))).argsort()]


@kernel_with_gil
def _count_extensions(
    high_items: UInt32Array,
    low_items: UInt32Array,
    excluded_items: UInt32Array,
    item_count: int,
    min_count: int,
) -> tuple[UInt32Array, Int64Array, Int64Array]:
    """Returns the items that occur at least `min_count` times in `high_items` and are not
    excluded, with their counts in `high_items` and in `low_items`.
    """
    counts = np.zeros((2, item_count), np.int32)
    extensions = np.empty(len(high_items) + 1, np.uint32)
    extension_count = 0
    # An item is selected when its count becomes `min_count`, which these have already passed.
    for item in excluded_items:
        counts[0, item] = min_count
    for item in high_items:
        counts[0, item] += 1
        extensions[np.uint64(extension_count)] = item
        extension_count += counts[0, item] == min_count
    for item in low_items:
        counts[1, item] += 1
    high_counts = np.empty(extension_count, np.int64)
    low_counts = np.empty(extension_count, np.int64)
    for index in range(extension_count):
        high_counts[index] = counts[0, extensions[index]]
        low_counts[index] = counts[1, extensions[index]]
    return extensions[:extension_count], high_counts, low_counts


@kernel_with_gil
def _find_overlaps(
    pattern_starts: Int64Array,
    pattern_items: UInt32Array,
    itemset_starts: Int64Array,
    itemset_items: UInt32Array,
    occurrence_items: UInt32Array,
    occurrence_rows: Int64Array,
    strengths: Array,
) -> tuple[Int64Array, Int64Array, Int64Array, UInt32Array]:
    """Finds each pair of a pattern and an unexplained itemset that have an item in common.

    Returns the pairs' pattern rows and itemset rows, and the starts and items of their unions, in
    which common items are repeated.
    """
    # The slice gives numba an empty list with a known element type.
    pairs = [(0, 0)][:0]
    last_pattern_by_row = np.full(len(strengths), -1)
    total_size = 0
    for pattern in range(len(pattern_starts) - 1):
        for item in pattern_items[pattern_starts[pattern] : pattern_starts[pattern + 1]]:
            position = lower_bound(occurrence_items, item)
            while position < len(occurrence_items) and occurrence_items[position] == item:
                row = occurrence_rows[position]
                position = position + 1
                if strengths[row] and last_pattern_by_row[row] != pattern:
                    last_pattern_by_row[row] = pattern
                    pairs.append((pattern, row))
                    total_size += pattern_starts[pattern + 1] - pattern_starts[pattern]
                    total_size += itemset_starts[row + 1] - itemset_starts[row]
    pattern_rows = np.empty(len(pairs), np.int64)
    itemset_rows = np.empty(len(pairs), np.int64)
    union_starts = np.zeros(len(pairs) + 1, np.int64)
    union_items = np.empty(total_size, np.uint32)
    end = 0
    for pair_index, (pattern, row) in enumerate(pairs):
        for item in pattern_items[pattern_starts[pattern] : pattern_starts[pattern + 1]]:
            union_items[end] = item
            end = end + 1
        for item in itemset_items[itemset_starts[row] : itemset_starts[row + 1]]:
            union_items[end] = item
            end = end + 1
        pattern_rows[pair_index] = pattern
        itemset_rows[pair_index] = row
        union_starts[pair_index + 1] = end
    return pattern_rows, itemset_rows, union_starts, union_items
