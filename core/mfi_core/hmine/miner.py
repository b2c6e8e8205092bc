"""Runs H-mine on baskets: in memory if the budget allows, or else in partitions."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mfi_core.arrays import Int64Array, invert_indices
from mfi_core.baskets import Baskets
from mfi_core.dictionary import StringArray
from mfi_core.errors import LimitError
from mfi_core.hmine.hstruct import HStruct, estimate_bytes
from mfi_core.hmine.partitions import (
    BlockDatabase,
    BlockStore,
    PartitionedMiner,
    PartitionScan,
    Progress,
)
from mfi_core.hmine.search import mine_hstruct
from mfi_core.projection import build_f_list
from mfi_core.query import UNBOUNDED, Query, Target
from mfi_core.results import Itemsets, apply_query
from mfi_core.search.limits import Limits
from mfi_core.search.workspace import borrow_workspace
from mfi_core.thresholds import Share, compute_min_count

_UNLIMITED_BYTES = 1 << 60
_BASKET_BUDGET_FRACTION = 0.4
"""The part of the memory budget for baskets. The remainder is for patterns and for reading."""
_MIN_SIZE_FOR_UNBOUNDED_RETRY = 5
"""From this `max_size` on, subsets far outnumber the closed or maximal itemsets."""


@dataclass(frozen=True)
class HMine:
    """The options of an H-mine run. `memory` is a budget in bytes; `partitions` overrides it."""

    query: Query = field(default_factory=Query)
    memory: int | None = None
    partitions: int | None = None
    dense_switch: bool = True
    limits: Limits = field(default_factory=Limits)
    progress: Progress = lambda stage, completed, total: None

    def __post_init__(self) -> None:
        for name in ("memory", "partitions"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")

    def estimate_partition_count(
        self, occurrence_count: int, basket_count: int, item_count: int = 0
    ) -> int:
        """Returns the number of partitions that `memory` requires.

        `occurrence_count` is the total size of the baskets, and `item_count` that of the F-list.
        """
        basket_bytes = estimate_bytes(occurrence_count, basket_count, item_count)
        return math.ceil(basket_bytes / _BASKET_BUDGET_FRACTION / self.memory) if self.memory else 1

    def mine(self, baskets: Baskets, min_count: int) -> Itemsets:
        min_count = compute_min_count(len(baskets), None, min_count)
        counts = baskets.count_items()
        f_list = build_f_list(counts, min_count)
        occurrence_count = int(counts[f_list].sum())
        if (
            self.partitions
            or self.estimate_partition_count(occurrence_count, len(baskets), len(f_list)) > 1
        ):
            return self.mine_batches([baskets], [], min_count=min_count)
        id_map = invert_indices(f_list, len(counts))
        hstruct = HStruct(occurrence_count + len(baskets), id_map, len(f_list))
        hstruct.load_baskets(baskets.rows)
        return self._mine_in_memory(hstruct, baskets.labels.take(f_list), min_count)

    def mine_batches(
        self,
        batches: Iterable[Baskets],
        store: BlockStore,
        min_support: Share | None = None,
        min_count: int | None = None,
    ) -> Itemsets:
        """Mines `batches`, which are read once into `store` and need not fit in memory."""
        memory_bytes = self.memory or _UNLIMITED_BYTES
        block_size = 1 if self.partitions else min(1 << 17, max(64, memory_bytes // 2048))
        database = BlockDatabase(batches, store, block_size, self.progress)
        min_count = compute_min_count(database.basket_count, min_support, min_count)
        f_list = build_f_list(database.supports, min_count)
        labels = StringArray(database.dictionary.take(f_list))
        supports = database.supports[f_list]
        occurrence_count = int(supports.sum())
        total_bytes = estimate_bytes(occurrence_count, database.basket_count, 0)
        partition_count = self.partitions or _compute_partition_count(
            database, total_bytes, len(f_list), memory_bytes
        )
        max_block_entries = database.max_block_occurrences + database.max_block_baskets
        capacity = min(
            occurrence_count + database.basket_count,
            total_bytes // partition_count // 8 + max_block_entries,
        )
        hstruct = HStruct(capacity, invert_indices(f_list, len(database.supports)), len(f_list))
        load_partitions = functools.partial(
            database.load_partitions, hstruct, partition_count, total_bytes
        )
        if partition_count == 1 or not len(f_list):
            next(load_partitions(), None)
            hstruct.basket_count = database.basket_count
            return self._mine_in_memory(hstruct, labels, min_count)
        return self.mine_partitions(
            lambda job: ((partition, job(partition, hstruct)) for partition in load_partitions()),
            partition_count,
            labels,
            supports,
            database.basket_count,
            min_count,
        )

    def mine_partitions(
        self,
        scan: PartitionScan,
        partition_count: int,
        labels: StringArray,
        supports: Int64Array,
        basket_count: int,
        min_count: int,
    ) -> Itemsets:
        """Runs scans 2 and 3. `labels` and `supports` are the F-list, most frequent first."""
        miner = PartitionedMiner(
            scan,
            partition_count,
            supports,
            basket_count,
            min_count,
            self.memory or _UNLIMITED_BYTES,
            self.query.size_limit,
            self.dense_switch,
            self.limits,
            self.progress,
        )
        try:
            patterns, counts = miner.mine_patterns()
        except LimitError as error:
            if error.limit != "max_itemsets" or self.partitions or self.query.target == "all":
                raise
            total_bytes = estimate_bytes(int(supports.sum()), basket_count, 0)
            raise LimitError(
                "mining in partitions lists every frequent set, and they exceed --max-itemsets: "
                f"{_format_memory_hint(3 * total_bytes)}, or raise the threshold",
                error.limit,
            ) from None
        rows = np.flatnonzero(counts >= min_count)
        frequent = Itemsets(labels, patterns.take(rows), counts[rows], basket_count, min_count)
        result = apply_query(frequent, self.query, self.limits)
        result.partitions = partition_count
        result.third_scan_share = miner.third_scan_share
        return result

    def _mine_in_memory(self, hstruct: HStruct, labels: StringArray, min_count: int) -> Itemsets:
        def run_search(target: Target, max_size: int) -> Itemsets:
            with borrow_workspace() as workspace:
                itemsets, counts, _, node_count = mine_hstruct(
                    hstruct, min_count, target, self.dense_switch, self.limits, workspace, max_size
                )
            return Itemsets(labels, itemsets, counts, hstruct.basket_count, min_count, node_count)

        self.progress("mining", 0, None)
        query = self.query
        if not query.needs_all_itemsets:
            return run_search(query.target, UNBOUNDED)
        try:
            return apply_query(run_search("all", query.size_limit), query, self.limits)
        except LimitError as error:
            if error.limit != "max_itemsets" or query.has_rules:
                raise
            if query.size_limit < _MIN_SIZE_FOR_UNBOUNDED_RETRY:
                raise
            # If no itemset exceeds `max_size`, the unbounded result is the same, and it does not
            # need all subsets to be listed.
            result = run_search(query.target, UNBOUNDED)
            if result.sizes.max(initial=0) > query.size_limit:
                raise
        result.max_size = query.max_size
        return result


def _compute_partition_count(
    database: BlockDatabase, total_bytes: int, item_count: int, memory_bytes: int
) -> int:
    """Returns the number of partitions, or raises `LimitError` if the overhead is over budget."""
    overhead_bytes = (
        database.dictionary.nbytes
        + 12 * len(database.supports)
        + estimate_bytes(database.max_block_occurrences, database.max_block_baskets, item_count)
    )
    available_bytes = int(memory_bytes * _BASKET_BUDGET_FRACTION) - overhead_bytes
    if available_bytes < min(total_bytes, overhead_bytes // 4):
        raise LimitError(
            f"the tables of {len(database.supports):,} distinct items do not fit: "
            f"{_format_memory_hint(4 * overhead_bytes)}",
            "memory",
        )
    return max(1, -(-total_bytes // max(1, available_bytes)))


def _format_memory_hint(required_bytes: int) -> str:
    return f"raise memory (--memory) to {-(-required_bytes // 10**6)}MB"
