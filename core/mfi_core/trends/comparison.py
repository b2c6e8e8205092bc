"""Compares a window with its baseline, from one result to the next. These are the two *sides*."""

import operator
from functools import partial

import numpy as np

from mfi_core.arrays import Array, CsrArray, UInt32Array, invert_indices, starts_from_sizes
from mfi_core.baskets import Baskets, BasketSource
from mfi_core.dictionary import ItemDictionary, StringArray
from mfi_core.query import resolve_size_limit
from mfi_core.results import Itemsets
from mfi_core.search.limits import DEFAULT_MAX_ITEMSETS, DEFAULT_MAX_MINING_SECONDS, Cancel, Limits
from mfi_core.search.support_counting import ItemsetCounter
from mfi_core.thresholds import Share
from mfi_core.trends.candidates import Candidates, count_candidates, remove_untestable_items
from mfi_core.trends.events import ComparisonPosition, Pattern, Trend, TrendCriteria, TrendState
from mfi_core.trends.patterns import PatternRefiner, SignificantItemsets
from mfi_core.trends.significance import (
    compute_critical_value,
    compute_min_testable_count,
    compute_scores,
)
from mfi_core.trends.support_index import SupportIndex
from mfi_core.window import Window

_MAX_PATTERNS_PER_RESULT = 200
"""Patterns are examined strongest first. Any beyond this number wait for the next result."""
_MIN_CORRECTED_ITEMSETS = 100
"""The correction assumes at least this many itemsets, which gives a lowest critical value."""

TrendStates = dict[Pattern, TrendState]


class Trends:
    """Compares the last `size` baskets with the `baseline` baskets before them.

    >>> trends = Trends(size=100)
    >>> trends.extend([["tea"]] * 160 + [["tea", "wine", "cloves"], ["tea"]] * 20)
    >>> [(trend.event, trend.items, trend.count) for trend in trends.events(min_count=5)]
    [('new', ('cloves', 'wine'), 20)]
    """

    def __init__(self, size: int, baseline: int | None = None) -> None:
        self.size = size
        self.baseline = size if baseline is None else baseline
        if min(operator.index(self.size), operator.index(self.baseline)) < 1:
            raise ValueError(f"size and baseline must be at least 1, not {size} and {baseline}")
        self._window = Window(size)
        self._baseline_window = Window(self.baseline)
        self._comparison = TrendComparison()
        self._states: TrendStates = {}
        # The number of baskets added in total, and up to the last call of `compute_events`.
        self._position = 0
        self._compared_position = 0

    def extend(self, baskets: BasketSource) -> None:
        """Adds `baskets`. The window evicts into the baseline, which evicts its own oldest."""
        new_baskets = Baskets.of(baskets)
        window_index, baseline_index = self._comparison.sides
        self._position += len(new_baskets)
        self._window.extend(new_baskets)
        window_index.extend(new_baskets)
        evicted_baskets = window_index.pop_oldest(max(0, len(window_index) - self.size))
        self._baseline_window.extend(evicted_baskets)
        baseline_index.extend(evicted_baskets)
        baseline_index.evict(max(0, len(baseline_index) - self.baseline))

    def events(
        self,
        min_support: Share | None = None,
        min_count: int | None = None,
        *,
        max_size: int | None = None,
        max_itemsets: int | None = DEFAULT_MAX_ITEMSETS,
        max_mining_time: float | None = DEFAULT_MAX_MINING_SECONDS,
        cancel: Cancel | None = None,
    ) -> list[Trend]:
        """Returns the events that no earlier call has returned. See `Window.mine` for options."""
        window_result, baseline_result = (
            window.mine(
                min_support,
                min_count,
                max_size=max_size,
                max_itemsets=max_itemsets,
                max_mining_time=max_mining_time,
                cancel=cancel,
            )
            for window in (self._window, self._baseline_window)
        )
        slide = max(1, self._position - self._compared_position)
        self._compared_position = self._position
        return self._comparison.compute_events(
            (window_result, baseline_result),
            (window_result.min_count, baseline_result.min_count),
            ComparisonPosition(self._position, self.size, self.size / slide),
            self._states,
            Limits(cancel=cancel),
        )


class TrendComparison:
    """Computes trend events. The caller keeps the baskets in `window` and `baseline` up to date.

    Events depend only on those baskets and on the arguments. All other attributes are caches.
    """

    def __init__(self) -> None:
        self._dictionary = ItemDictionary()
        self._compacted_item_count = 0
        self._candidates: Candidates | None = None
        self.window = SupportIndex(self._dictionary)
        self.baseline = SupportIndex(self._dictionary)

    @property
    def sides(self) -> tuple[SupportIndex, SupportIndex]:
        return self.window, self.baseline

    def compute_events(
        self,
        results: tuple[Itemsets, Itemsets],
        min_counts: tuple[int, int],
        position: ComparisonPosition,
        states: TrendStates,
        limits: Limits,
    ) -> list[Trend]:
        """Returns the new events, and updates `states`, the state of each reported pattern.

        `results` are the unfiltered itemsets of the window and of the baseline, and `min_counts`
        their configured thresholds.
        """
        self._compact_dictionary()
        max_size = resolve_size_limit(results[0].max_size)
        critical_value, significant = self._test_candidates(
            results, min_counts, position.test_count, max_size
        )
        criteria = TrendCriteria(*min_counts, critical_value, len(self.window), position)
        events = self._update_reported_patterns(states, criteria, significant)
        for _ in range(_MAX_PATTERNS_PER_RESULT):
            limits.check_cancelled()
            if significant is None or not (tied_rows := significant.find_strongest_rows()):
                break
            row = self._break_tie(significant.itemsets, tied_rows)
            events += self._examine_itemset(significant, row, criteria, max_size, states)
        return events

    def _test_candidates(
        self,
        results: tuple[Itemsets, Itemsets],
        min_counts: tuple[int, int],
        test_count: float,
        max_size: int,
    ) -> tuple[float, SignificantItemsets | None]:
        """Returns the critical value, and the candidates that reach it, if there are any."""
        previous = self._candidates
        self._candidates = None
        window_size = len(self.window)
        baseline_size = len(self.baseline)
        if window_size and baseline_size:
            # Tarone's rule: an itemset too rare to be significant is not tested or corrected for.
            lowest_critical_value = compute_critical_value(_MIN_CORRECTED_ITEMSETS, test_count)
            min_testable_counts = [
                compute_min_testable_count(window_size, baseline_size, lowest_critical_value),
                compute_min_testable_count(baseline_size, window_size, lowest_critical_value),
            ]
            thresholds = np.maximum(min_counts, min_testable_counts)
            itemsets = CsrArray.concat(
                [
                    remove_untestable_items(result, threshold, self._dictionary, side)
                    for result, threshold, side in zip(
                        results, thresholds.tolist(), self.sides, strict=True
                    )
                ]
            )
            if len(itemsets.values):
                self._candidates = count_candidates(
                    itemsets, max_size, self._dictionary, self.sides, previous
                )
        for side in self.sides:
            side.clear_changes()
        if self._candidates is None:
            return np.inf, None
        itemsets, counts = self._candidates
        is_frequent = counts >= thresholds[:, None]
        tested_count = int(np.count_nonzero(is_frequent[0] | is_frequent[1]))
        critical_value = compute_critical_value(
            max(_MIN_CORRECTED_ITEMSETS, tested_count), test_count
        )
        scores = compute_scores(counts[0], window_size, counts[1], baseline_size)
        has_risen = is_frequent[0] & (scores >= critical_value)
        has_fallen = is_frequent[1] & (scores <= -critical_value)
        rows = np.flatnonzero(has_risen | has_fallen)
        if not len(rows):
            return critical_value, None
        return critical_value, SignificantItemsets(
            itemsets.take(rows), counts[:, rows], (window_size, baseline_size), critical_value
        )

    def _update_reported_patterns(
        self, states: TrendStates, criteria: TrendCriteria, significant: SignificantItemsets | None
    ) -> list[Trend]:
        """Returns the events of the patterns in `states`, and prunes what those explain."""
        if not (patterns := sorted(states)):
            return []
        labels = StringArray.of([label for pattern in patterns for label in pattern])
        starts = starts_from_sizes(np.array(list(map(len, patterns))))
        itemsets = CsrArray(starts, self._dictionary.add(labels.utf8))
        counts = self._count_itemsets(itemsets)
        events = self._evaluate_patterns(patterns, counts, criteria, states)
        if significant is not None:
            changing_rows = np.flatnonzero(
                [pattern in states and states[pattern].direction for pattern in patterns]
            )
            significant.prune_explained(
                itemsets.take(changing_rows), counts[:, changing_rows], self._count_itemsets
            )
        return events

    def _break_tie(self, itemsets: CsrArray, rows: list[int]) -> int:
        """Returns the row with the fewest items, and among those the first by labels."""
        if len(rows) == 1:
            return rows[0]
        items_by_row = {row: itemsets.slice_rows(row, row + 1).values for row in rows}
        min_size = min(map(len, items_by_row.values()))
        shortest_rows = (row for row in rows if len(items_by_row[row]) == min_size)
        return min(shortest_rows, key=lambda row: self._decode_pattern(items_by_row[row]))

    def _examine_itemset(
        self,
        significant: SignificantItemsets,
        row: int,
        criteria: TrendCriteria,
        max_size: int,
        states: TrendStates,
    ) -> list[Trend]:
        """Refines one significant itemset to a pattern, and returns the pattern's event, if any.

        A pattern that is not significant itself has no event, but still explains other itemsets.
        """
        # As the step of a slice, `direction` converts (window, baseline) to (high, low) and back.
        direction = int(significant.directions[row])
        high_side, low_side = self.sides[::direction]
        min_count = criteria.min_count if direction > 0 else criteria.baseline_min_count
        refiner = PatternRefiner(
            high_side, low_side, self._dictionary, min_count, criteria.critical_value, max_size
        )
        items, *covers = refiner.refine_itemset(
            significant.itemsets.slice_rows(row, row + 1).values,
            significant.iterate_overlapping_patterns(row),
        )
        covers = covers[::direction]
        counts = np.array([[len(cover.sizes)] for cover in covers])
        significant.dismiss_row(row)
        significant.prune_explained(
            CsrArray(np.array([0, len(items)]), items),
            counts,
            partial(_count_in_covers, covers, len(self._dictionary)),
        )
        return self._evaluate_patterns([self._decode_pattern(items)], counts, criteria, states)

    def _evaluate_patterns(
        self, patterns: list[Pattern], counts: Array, criteria: TrendCriteria, states: TrendStates
    ) -> list[Trend]:
        """Returns the events of `patterns`, and updates their `states`."""
        window_size = len(self.window)
        baseline_size = len(self.baseline)
        scores = compute_scores(counts[0], window_size, counts[1], baseline_size).tolist()
        events = []
        for pattern, count, baseline_count, score in zip(
            patterns, *counts.tolist(), scores, strict=True
        ):
            event, state = criteria.evaluate_pattern(
                states.pop(pattern, None), count, baseline_count, score
            )
            if state:
                states[pattern] = state
            if event:
                support = count / max(1, window_size)
                baseline_support = baseline_count / max(1, baseline_size)
                events.append(
                    Trend(event, pattern, count, support, baseline_count, baseline_support)
                )
        return events

    def _count_itemsets(self, itemsets: CsrArray) -> Array:
        """Returns a row of counts for each side."""
        return np.array([side.count_itemsets(itemsets) for side in self.sides])

    def _decode_pattern(self, items: UInt32Array) -> Pattern:
        return tuple(sorted(StringArray(self._dictionary.take(items.astype(np.int64))).tolist()))

    def _compact_dictionary(self) -> None:
        """Drops the items that are in neither side, once the dictionary has more than doubled."""
        old_dictionary = self._dictionary
        if len(old_dictionary) <= 2 * self._compacted_item_count + 16_384:
            return
        occurrences = np.concatenate([side.read_baskets().values for side in self.sides])
        used_items = np.flatnonzero(np.bincount(occurrences))
        del occurrences
        self._dictionary = ItemDictionary(len(used_items) + 64)
        self._dictionary.add(old_dictionary.take(used_items))
        item_map = invert_indices(used_items, len(old_dictionary))
        for side in self.sides:
            side.remap_items(self._dictionary, item_map)
        self._compacted_item_count = len(used_items)
        self._candidates = None


def _count_in_covers(covers: list[CsrArray], item_count: int, itemsets: CsrArray) -> Array:
    """Returns a row of counts of `itemsets` for each cover."""
    counter = ItemsetCounter(itemsets, item_count)
    return np.array([counter.count(cover) for cover in covers])
