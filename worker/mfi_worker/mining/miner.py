"""Mines a window by the settings: the strategy, threshold, limits and output filters."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache, partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from mfi_core import (
    Baskets,
    Cancel,
    HMine,
    Itemsets,
    Limits,
    Projection,
    Query,
    Rules,
    Window,
    apply_query,
    compute_min_count,
    mine_maximal,
    project,
)
from mfi_worker.config import Settings
from mfi_worker.mining.indexes import FPTreeCache
from mfi_worker.mining.results import JsonObjects, MiningResult, ResultHeader
from mfi_worker.mining.threshold_search import INCREMENTAL_TIME_FRACTION, ThresholdSearch
from mfi_worker.model.records import UNLIMITED, Int64Array
from mfi_worker.stream.landmark import LandmarkView
from mfi_worker.stream.micro_batch import WindowContents

INCREMENTAL = "carried"
"""The strategy that reads the incremental counts, under the name that the metrics give it."""

MAX_ITEMSET_BYTES = 400_000
"""The limit on one itemset's JSON. It cannot be split, and a changes record holds it twice."""
_MIN_ITEM_BYTES = 4
_MIN_ITEMSET_BYTES = 40
_MAX_SIZE_OVERESTIMATE_BYTES = 90
"""`estimate_json_sizes` exceeds an entry's true size by at most this."""
_MAX_MEAN_ITEMSET_SIZE = 24
"""Much longer itemsets could exhaust the memory long before they pass `--max-itemsets`."""
_MIN_PARALLEL_ITEMS = 200_000
"""A smaller projection is mined in a few milliseconds, of which a second thread saves little."""


class PreparedSearch(NamedTuple):
    """A search that no longer needs the window's tree."""

    strategy: str
    """`INCREMENTAL`, `fpmfi-ds` or `hmine`. The result is the same by each."""
    run: Callable[[int], Itemsets]
    """Takes the number of threads. Any thread may call it."""


class WindowMiner:
    """A method's `window_id` parameter identifies the window from one result to the next."""

    def __init__(
        self,
        settings: Settings,
        *,
        raises_threshold: bool,
        max_entry_bytes: int = MAX_ITEMSET_BYTES,
    ) -> None:
        """With `raises_threshold`, a result past a limit is mined again at a higher threshold.

        Otherwise it raises `LimitError`, and its size is not limited.
        """
        self._settings = settings
        self.raises_threshold = raises_threshold
        self.threshold_search = ThresholdSearch()
        self._max_entry_bytes = min(max_entry_bytes, MAX_ITEMSET_BYTES)
        self._max_result_bytes = settings.max_result_bytes
        if not raises_threshold:
            self._max_entry_bytes = UNLIMITED
            self._max_result_bytes = UNLIMITED
        self.cancel = Cancel()
        self.filters = settings.filters
        self.query = self.filters.build_query(settings.target)
        self.limits = Limits(settings.max_itemsets, settings.max_mining_time / 1000, self.cancel)
        self.compute_min_count: Callable[[int], int] = lru_cache(4096)(
            partial(
                compute_min_count, min_support=settings.min_support, min_count=settings.min_count
            )
        )
        """Returns the requested threshold for a number of baskets."""

    def get_algorithm(self, query: Query) -> str:
        """Returns the algorithm that mines `query` from scratch, and that its results name."""
        return self._settings.algorithm if query.is_supported_by_fpmfi else "hmine"

    def get_limits(self, query: Query) -> Limits:
        """Returns limits that end a search as soon as its result is sure to be too large."""
        if not self.raises_threshold:
            return self.limits
        max_itemsets = self.limits.itemset_limit
        max_items = self._max_result_bytes // _MIN_ITEM_BYTES
        if query.needs_all_itemsets or self.filters.top or self.filters.min_size > 1:
            max_items = max(max_items, _MAX_MEAN_ITEMSET_SIZE * max_itemsets)
            return replace(self.limits, max_items=max_items)
        max_itemsets = min(max_itemsets, max(1, self._max_result_bytes // _MIN_ITEMSET_BYTES))
        return replace(self.limits, max_itemsets=max_itemsets, max_items=max_items)

    def prepare_search(
        self,
        contents: WindowContents,
        trees: FPTreeCache | None,
        query: Query,
        window_id: Hashable,
        use_incremental: bool = True,
    ) -> PreparedSearch:
        """Chooses the cheapest strategy, and does the part of it that needs the window's tree."""
        algorithm = self.get_algorithm(query)
        min_count = self.compute_min_count(len(contents))
        # With `--algorithm hmine`, the user asks for H-mine's own maximal itemsets.
        if trees is None or (algorithm == "hmine" and query.is_supported_by_fpmfi):
            return self._prepare_full_search(contents, None, query, window_id)
        tree = trees.update_tree(contents, min_count)
        # The counts are kept at the requested threshold, which gave too much if it was raised.
        extra_bytes = None
        if tree is not None and use_incremental and not self.threshold_search.is_raised(window_id):
            extra_bytes = trees.allocate_incremental_bytes(tree)
        if tree is None or extra_bytes is None:
            return self._prepare_full_search(contents, tree, query, window_id)
        itemsets = self.mine_incrementally(tree, min_count, query, extra_bytes)
        if itemsets is not None:
            return PreparedSearch(
                INCREMENTAL, lambda _: self._add_rules(itemsets, query, window_id)
            )

        start_time = perf_counter()
        search = self._prepare_full_search(contents, tree, query, window_id)
        prepare_seconds = perf_counter() - start_time

        def run_and_record_cost(thread_count: int) -> Itemsets:
            run_start_time = perf_counter()
            result = search.run(thread_count)
            seconds = prepare_seconds + perf_counter() - run_start_time
            tree.record_full_mine(result, seconds, query.target)
            return result

        return search._replace(run=run_and_record_cost)

    def mine_incrementally(
        self, tree: Window, min_count: int, query: Query, extra_bytes: int
    ) -> Itemsets | None:
        """Returns None if a full search is cheaper, or if a limit is exceeded.

        Only a full search raises the threshold.
        """
        timeout_seconds = INCREMENTAL_TIME_FRACTION * self._settings.max_mining_time / 1000
        limits = replace(self.limits, max_mining_time=timeout_seconds)
        itemsets = tree.mine_incrementally(min_count, query, limits, extra_bytes)
        if itemsets is None or query.has_rules or self._is_publishable(itemsets):
            return itemsets
        return None

    def mine_with_hmine(
        self, batches: list[Baskets], query: Query, min_count: int, window_id: Hashable
    ) -> Itemsets:
        def mine(min_count: int, limits: Limits) -> Itemsets:
            hmine = HMine(query, self._settings.memory, limits=limits)
            return hmine.mine_batches(batches, [], min_count=min_count)

        return self._mine_within_limits(window_id, mine, query, min_count, sum(map(len, batches)))

    def create_hmine(self, query: Query) -> HMine:
        return HMine(query, self._settings.memory, limits=self.get_limits(query))

    def build_result(
        self,
        header: ResultHeader,
        itemsets: Itemsets,
        algorithm: str,
        query: Query,
        keep_unfiltered: bool = False,
    ) -> MiningResult:
        """Applies the output filters, and serializes the entries."""
        selected = itemsets.select(self.filters.min_size, self.filters.top)
        result = MiningResult(
            header,
            algorithm,
            query.target,
            itemsets.min_count,
            self.compute_min_count(itemsets.basket_count),
            self.filters,
            JsonObjects.from_entries(selected),
            None if selected.rules is None else JsonObjects.from_entries(selected.rules),
            len(itemsets),
            len(itemsets.rules or ()),
        )
        if keep_unfiltered:
            unfiltered_itemsets = copy.copy(itemsets)
            unfiltered_itemsets.rules = None
            result.unfiltered_itemsets = unfiltered_itemsets
        return result

    def are_sizes_allowed(self, entry_sizes: Int64Array) -> bool:
        """Whether entries of these sizes, in bytes of JSON, may be published as one result."""
        return bool(
            entry_sizes.sum() <= self._max_result_bytes
            and entry_sizes.max(initial=0) <= self._max_entry_bytes
        )

    def _prepare_full_search(
        self, contents: WindowContents, tree: Window | None, query: Query, window_id: Hashable
    ) -> PreparedSearch:
        """A tree changes with the next result, so it is copied now. A selection's view does not."""
        algorithm = self.get_algorithm(query)
        min_count = self.compute_min_count(len(contents))
        projection = None
        batches = None
        if algorithm != "hmine" and tree is not None:
            projection = tree.snapshot(min_count)
        elif isinstance(contents, LandmarkView):
            batches = contents.read_batches()

        def run(thread_count: int) -> Itemsets:
            if projection is not None:
                return self._mine_with_fpmfi(projection, thread_count, window_id)
            baskets = contents.read_batches() if batches is None else batches
            if algorithm == "hmine":
                return self.mine_with_hmine(baskets, query, min_count, window_id)
            new_projection = project(Baskets.concat(baskets), min_count)
            return self._mine_with_fpmfi(new_projection, thread_count, window_id)

        return PreparedSearch(algorithm, run)

    def _mine_with_fpmfi(
        self, projection: Projection, thread_count: int, window_id: Hashable
    ) -> Itemsets:
        if len(projection.rows.items) < _MIN_PARALLEL_ITEMS:
            thread_count = 1

        def mine(min_count: int, limits: Limits) -> Itemsets:
            return mine_maximal(
                projection.with_min_count(min_count), threads=thread_count, limits=limits
            )

        return self._mine_within_limits(
            window_id, mine, Query(), projection.min_count, projection.basket_count
        )

    def _add_rules(self, itemsets: Itemsets, query: Query, window_id: Hashable) -> Itemsets:
        """For a query with rules, the incremental counts gave all frequent itemsets."""
        if not query.has_rules:
            return itemsets

        def mine(min_count: int, limits: Limits) -> Itemsets:
            return apply_query(itemsets, query, limits, min_count)

        return self._mine_within_limits(
            window_id, mine, query, itemsets.min_count, itemsets.basket_count
        )

    def _mine_within_limits(
        self,
        window_id: Hashable,
        mine: Callable[[int, Limits], Itemsets],
        query: Query,
        min_count: int,
        basket_count: int,
    ) -> Itemsets:
        if not self.raises_threshold:
            return mine(min_count, self.limits)

        def mine_if_publishable(min_count: int, limits: Limits) -> Itemsets | None:
            itemsets = mine(min_count, limits)
            return itemsets if self._is_publishable(itemsets) else None

        return self.threshold_search.find_threshold(
            window_id, mine_if_publishable, min_count, basket_count, self.get_limits(query)
        )

    def _is_publishable(self, itemsets: Itemsets) -> bool:
        """Tests the size by three ever closer bounds. Each costs more, and is needed less often."""
        top = self.filters.top or UNLIMITED
        # JSON escapes a byte as six at most, and adds two quotes and a comma.
        max_item_bytes = 6 * int(itemsets.arrays.labels.sizes.max(initial=0)) + 3
        max_entry_bytes = (
            max_item_bytes * int(itemsets.sizes.max(initial=0)) + 4 * _MIN_ITEMSET_BYTES
        )
        entry_count = min(len(itemsets), top) + min(len(itemsets.rules or ()), top)
        if (
            max_entry_bytes <= self._max_entry_bytes
            and max_entry_bytes * entry_count <= self._max_result_bytes
        ):
            return True
        selected = itemsets.select(self.filters.min_size, self.filters.top)
        entry_lists: list[Itemsets | Rules] = [selected]
        if selected.rules:
            entry_lists.append(selected.rules)
        estimated_sizes = np.concatenate([entries.estimate_json_sizes() for entries in entry_lists])
        if self.are_sizes_allowed(estimated_sizes):
            return True
        if not self.are_sizes_allowed(estimated_sizes - _MAX_SIZE_OVERESTIMATE_BYTES):
            return False
        exact_sizes = [np.diff(entries.to_json()[1]) for entries in entry_lists]
        return self.are_sizes_allowed(np.concatenate(exact_sizes))
