"""Mines many small windows in one search, because the fixed cost of a search dominates for each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from mfi_core import (
    Baskets,
    BatchedDatabases,
    BatchedResults,
    Itemsets,
    LimitError,
    Limits,
    Query,
    starts_from_sizes,
)
from mfi_worker.mining.miner import WindowMiner
from mfi_worker.mining.results import JsonObjects, MiningResult, ResultHeader
from mfi_worker.model.batch_range import BatchRange
from mfi_worker.model.results import ResultKind
from mfi_worker.stream.basket_store import SelectionView, concat_basket_ids
from mfi_worker.stream.micro_batch import WindowFiring

BatchSearch = Callable[[Baskets, int, Limits], Itemsets | None]
"""Mines baskets at a minimum count. None means that the windows must be mined separately."""

# A group's weight is in baskets.
_MAX_GROUP_WEIGHT = 20_000
_WINDOW_WEIGHT = 10
_RESULT_BYTES_PER_BASKET = 150
_GROUP_TIME_FRACTION = 0.01
"""Of `--max-mining-time`. A group that takes longer is halved, until the slow window is alone."""


def group_firings(
    firings: Iterable[WindowFiring],
    is_small: Callable[[WindowFiring], bool],
    expected_result_bytes: int = 0,
) -> Iterator[list[WindowFiring]]:
    """Yields the firings in order: consecutive small ones in groups, and every other one alone."""
    group: list[WindowFiring] = []
    weight = 0
    for firing in firings:
        joins_group = is_small(firing)
        if group and (not joins_group or weight > _MAX_GROUP_WEIGHT):
            yield group
            group = []
            weight = 0
        if joins_group:
            group.append(firing)
            weight += len(firing.contents) + _WINDOW_WEIGHT
            weight += expected_result_bytes // _RESULT_BYTES_PER_BASKET
        else:
            yield [firing]
    if group:
        yield group


def build_header(
    kind: ResultKind, firing: WindowFiring, batch_range: BatchRange | None = None
) -> ResultHeader:
    """`batch_range` is that of the window's baskets, if the caller has computed it already."""
    batch_range = batch_range or firing.contents.get_range()
    window = batch_range.to_window_info(len(firing.contents), firing.is_full, firing.time_bounds)
    return ResultHeader(kind, firing.key, firing.sequence, window, firing.is_current)


class BatchMiner:
    """Gives exactly the result that each window would have alone. It generates no rules."""

    def __init__(
        self,
        miner: WindowMiner,
        kind: ResultKind,
        query: Query,
        algorithm: str,
        search: BatchSearch,
        keep_unfiltered: bool = False,
    ) -> None:
        self._miner = miner
        self._kind = kind
        self._query = query
        self._algorithm = algorithm
        self._search = search
        self._keep_unfiltered = keep_unfiltered
        timeout_seconds = _GROUP_TIME_FRACTION * (miner.limits.max_mining_time or np.inf)
        self._limits = replace(miner.get_limits(query), max_mining_time=timeout_seconds)

    def mine(
        self, firings: list[WindowFiring], mine_alone: Callable[[WindowFiring], MiningResult]
    ) -> list[MiningResult]:
        """`firings` are small windows of one micro-batch, in the order in which they fired."""
        if len(firings) == 1:
            return [mine_alone(firings[0])]
        if results := self._mine_group(firings):
            return results
        middle = len(firings) // 2
        return self.mine(firings[:middle], mine_alone) + self.mine(firings[middle:], mine_alone)

    def _mine_group(self, firings: list[WindowFiring]) -> list[MiningResult] | None:
        """Returns None past a limit."""
        views = [
            firing.contents for firing in firings if isinstance(firing.contents, SelectionView)
        ]
        # The store frees no basket within a micro-batch, so the last view has them all.
        records = views[-1].store.take(
            concat_basket_ids(chunk for view in views for chunk in view.chunks)
        )
        baskets = records.to_baskets()
        window_sizes = np.array(list(map(len, views)))
        window_starts = starts_from_sizes(window_sizes)
        ranges = BatchRange.from_groups(records, window_starts)
        headers = [build_header(self._kind, *pair) for pair in zip(firings, ranges, strict=True)]
        min_counts = np.array(list(map(self._miner.compute_min_count, window_sizes.tolist())))
        results: dict[int, MiningResult] = {}
        for min_count in np.unique(min_counts).tolist():
            indices = np.flatnonzero(min_counts == min_count)
            databases = BatchedDatabases(
                baskets, window_starts[indices], window_sizes[indices], min_count
            )
            try:
                itemsets = self._search(databases.baskets, min_count, self._limits)
            except LimitError:
                return None
            # A group's results are in memory together, so they share the limit of one result.
            if itemsets is None or not self._miner.are_sizes_allowed(
                itemsets.estimate_json_sizes()
            ):
                return None
            group_headers = [headers[index] for index in indices.tolist()]
            group_results = self._build_results(group_headers, databases.split_result(itemsets))
            results.update(zip(indices.tolist(), group_results, strict=True))
        return [results[index] for index in range(len(firings))]

    def _build_results(
        self, headers: list[ResultHeader], batched: BatchedResults
    ) -> Iterator[MiningResult]:
        filters = self._miner.filters
        selected = batched.select(filters.min_size, filters.top)
        text, entry_starts = selected.to_json()
        total_counts = np.diff(batched.itemset_starts).tolist()
        text_starts = entry_starts[selected.itemset_starts].tolist()
        for index, (start, end) in enumerate(pairwise(selected.itemset_starts.tolist())):
            itemsets = JsonObjects(
                text[text_starts[index] : text_starts[index + 1]],
                entry_starts[start : end + 1] - text_starts[index],
            )
            yield MiningResult(
                header=headers[index],
                algorithm=self._algorithm,
                target=self._query.target,
                min_count=batched.min_count,
                requested_min_count=batched.min_count,
                filters=filters,
                itemsets=itemsets,
                rules=None,
                total_itemsets=total_counts[index],
                total_rules=0,
                unfiltered_itemsets=batched.get_itemsets(index) if self._keep_unfiltered else None,
            )
