"""A re-mine: H-mine's result, checked by a recount and against the window's other strategies."""

import logging
from typing import NamedTuple

from mfi_core import (
    Baskets,
    HMine,
    Itemsets,
    LimitError,
    Limits,
    Projection,
    Query,
    mine_maximal,
    project,
    recount,
)
from mfi_worker.mining.batch_mining import BatchMiner, build_header
from mfi_worker.mining.indexes import FPTreeCache
from mfi_worker.mining.miner import WindowMiner
from mfi_worker.mining.results import MiningResult
from mfi_worker.model.records import Key
from mfi_worker.stream.keyed_state import RemineInput
from mfi_worker.stream.micro_batch import WindowFiring

log = logging.getLogger(__name__)


class CheckedResult(NamedTuple):
    result: MiningResult
    """Its sequence number is assigned when it is published."""
    is_consistent: bool


class ConsistencyCheck:
    """Re-mines one window, or a group of small ones.

    It must be constructed on the index thread. Any thread may then call `run`. If a window holds
    exactly the re-mined baskets, its tree and its incremental counts are checked too.
    """

    def __init__(
        self, inputs: list[RemineInput], query: Query, trees: FPTreeCache, miner: WindowMiner
    ) -> None:
        self._firings = [remine_input.firing for remine_input in inputs]
        self._query = query
        self._maximal_query = Query(max_size=query.max_size)
        self._miner = miner
        self._inconsistent_keys: set[Key] = set()
        self._tree_projection: Projection | None = None
        self._incremental_itemsets: Itemsets | None = None
        is_group = len(inputs) > 1
        window = None if is_group else inputs[0].window
        # FpMFI-DS takes no bound on the size, and without that bound the search might never end.
        self._uses_fpmfi = self._maximal_query.is_supported_by_fpmfi and (
            is_group or window is not None
        )
        if window is None:
            return
        min_count = miner.compute_min_count(len(window))
        tree = trees.update_tree(window, min_count)
        if tree is None:
            return
        if (extra_bytes := trees.allocate_incremental_bytes(tree)) is not None:
            self._incremental_itemsets = miner.mine_incrementally(
                tree, min_count, self._maximal_query, extra_bytes
            )
        if self._uses_fpmfi:
            self._tree_projection = tree.snapshot(min_count)

    def run(self) -> list[CheckedResult]:
        batch_miner = BatchMiner(self._miner, "remine", self._query, "hmine", self._mine_group)
        return [
            CheckedResult(result, result.header.key not in self._inconsistent_keys)
            for result in batch_miner.mine(self._firings, self._mine_alone)
        ]

    def _mine_group(self, baskets: Baskets, min_count: int, limits: Limits) -> Itemsets | None:
        itemsets = HMine(self._query, limits=limits).mine(baskets, min_count)
        return itemsets if self._is_consistent([baskets], itemsets, limits) else None

    def _mine_alone(self, firing: WindowFiring) -> MiningResult:
        miner = self._miner
        batches = firing.contents.read_batches()
        min_count = miner.compute_min_count(len(firing.contents))
        itemsets = miner.mine_with_hmine(batches, self._query, min_count, ("remine", firing.key))
        try:
            if not self._is_consistent(batches, itemsets, miner.get_limits(self._maximal_query)):
                self._inconsistent_keys.add(firing.key)
        except LimitError as error:
            log.warning("A re-mine was not checked: %s", error)
        return miner.build_result(build_header("remine", firing), itemsets, "hmine", self._query)

    def _is_consistent(self, batches: list[Baskets], itemsets: Itemsets, limits: Limits) -> bool:
        baskets = Baskets.concat(batches)
        min_count = itemsets.min_count
        if recount(itemsets, baskets, self._query.target, limits) is not None:
            return False
        other_results = []
        incremental = self._incremental_itemsets
        if incremental is not None and incremental.min_count == min_count:
            other_results.append(incremental)
        if self._uses_fpmfi:
            projection = self._tree_projection or project(baskets, min_count)
            other_results.append(mine_maximal(projection.with_min_count(min_count), limits=limits))
        if other_results and self._query.target != "maximal":
            hmine = self._miner.create_hmine(self._maximal_query)
            itemsets = hmine.mine_batches(batches, [], min_count=min_count)
        return all(other.to_json()[0] == itemsets.to_json()[0] for other in other_results)
