"""H-mine in partitions, algorithm 2 of the paper, for a database that exceeds the memory budget.

Scan 1 counts the items. Scan 2 mines the locally frequent patterns of each partition. Scan 3 counts
each pattern in the partitions in which it was not frequent. The work on one partition is a
picklable job, so that the partitions can be on other machines.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from mfi_core.arrays import (
    ABSENT,
    Array,
    CsrArray,
    Int64Array,
    UInt32Array,
    ensure_capacity,
    map_and_sort_rows,
    starts_from_sizes,
)
from mfi_core.baskets import Baskets
from mfi_core.dictionary import ItemDictionary
from mfi_core.errors import LimitError
from mfi_core.hmine.hstruct import HStruct, estimate_bytes
from mfi_core.hmine.search import mine_hstruct
from mfi_core.search.limits import Limits
from mfi_core.search.workspace import Workspace

_BUDGET_PER_PATTERN_BYTES = 1200
"""The budget per locally frequent pattern: about six times the peak memory of one."""
_MIN_PATTERN_LIMIT = 10_000

Progress = Callable[[str, int, int | None], None]
"""A callback that receives the stage's name, the completed amount, and the total if known."""


class BlockStore(Protocol):
    """Holds the database between scans: a list, or an equivalent on disk."""

    def append(self, block: bytes, /) -> None: ...
    def __getitem__(self, index: int, /) -> bytes: ...


class PartitionScan(Protocol):
    def __call__[Result](
        self, job: Callable[[int, HStruct], Result], /
    ) -> Iterator[tuple[int, Result]]:
        """Yields `(partition, job(partition, hstruct))` for every partition, in any order.

        A partition must contain the same baskets in every scan.
        """


class BlockDatabase:
    """Scan 1: counts the items, and shuffles the baskets into blocks of about `block_size` entries.

    A partition consists of every k-th block. So each partition is a sample of the whole database,
    and a drift or a burst in the data does not inflate the locally frequent patterns of any.
    """

    def __init__(
        self, batches: Iterable[Baskets], store: BlockStore, block_size: int, progress: Progress
    ) -> None:
        self.dictionary = ItemDictionary()
        self.basket_count = 0
        self.max_block_occurrences = 0
        self.max_block_baskets = 0
        self._store = store
        self._block_count = 0
        supports = np.zeros(0, np.int64)
        rng = np.random.default_rng(0)
        for batch in batches:
            item_ids = self.dictionary.add(batch.labels.utf8)
            supports = ensure_capacity(supports, len(self.dictionary))
            supports[item_ids] += batch.count_items()
            block_count = min(len(batch), -(-(len(batch.items) + len(batch)) // block_size))
            if block_count:
                for rows in np.array_split(rng.permutation(len(batch)), block_count):
                    starts, items = batch.rows.take(rows)
                    self._write_block(np.diff(starts), item_ids.take(items))
            self.basket_count += len(batch)
            progress("reading baskets", self.basket_count, None)
        self.supports = supports[: len(self.dictionary)]

    def load_partitions(
        self, hstruct: HStruct, partition_count: int, total_bytes: int
    ) -> Iterator[int]:
        """Loads about `partition_count` equal partitions into `hstruct`, and yields each index.

        `total_bytes` is the `estimate_bytes` of all partitions together.
        """
        partition = 0
        completed_bytes = 0
        hstruct.clear()
        for first_block in range(partition_count):
            for block in range(first_block, self._block_count, partition_count):
                hstruct.load_baskets(self._read_block(block))
                loaded_bytes = estimate_bytes(hstruct.occurrence_count, hstruct.basket_count, 0)
                end_bytes = completed_bytes + loaded_bytes
                if end_bytes * partition_count >= (partition + 1) * total_bytes:
                    yield partition
                    partition += 1
                    completed_bytes = end_bytes
                    hstruct.clear()

    def _write_block(self, sizes: Int64Array, items: UInt32Array) -> None:
        """A block is a sequence of uint32: the number of baskets, their sizes, and their items."""
        header = np.concatenate(([len(sizes)], sizes)).astype(np.uint32)
        self._store.append(header.tobytes() + items.tobytes())
        self._block_count += 1
        self.max_block_occurrences = max(self.max_block_occurrences, len(items))
        self.max_block_baskets = max(self.max_block_baskets, len(sizes))

    def _read_block(self, index: int) -> CsrArray:
        values = np.frombuffer(bytearray(self._store[index]), np.uint32)
        header_size = 1 + values[0]
        return CsrArray(starts_from_sizes(values[1:header_size]), values[header_size:])


class PatternDictionary:
    """Assigns ids to patterns of item ids below `item_count`, in the order of first appearance."""

    def __init__(self, item_count: int) -> None:
        self._dictionary = ItemDictionary()
        self._identity_map = np.arange(item_count, dtype=np.uint32)

    def __len__(self) -> int:
        return len(self._dictionary)

    def add(self, patterns: CsrArray) -> UInt32Array:
        """Returns the id of each pattern, and inserts those that are new."""
        items = map_and_sort_rows(patterns, self._identity_map)
        return self._dictionary.add(CsrArray(4 * patterns.starts, items.view(np.uint8)))

    def find(self, matrix: Array) -> UInt32Array:
        """Returns the id, or `ABSENT`, of each row of `matrix`. A row's items must ascend."""
        starts, items = _matrix_to_csr(matrix)
        return self._dictionary.find(CsrArray(4 * starts, items.view(np.uint8)))

    def take(self, pattern_ids: Int64Array) -> CsrArray:
        starts, data = self._dictionary.take(pattern_ids)
        return CsrArray(starts // 4, data.view(np.uint32))

    def generate_candidates(self, matrix: Array) -> Array:
        """Apriori's join and prune steps: returns the (k+1)-patterns with all k-subsets present.

        The rows of `matrix` are the k-patterns of this dictionary.
        """
        size = matrix.shape[1]
        matrix = matrix[np.lexsort(matrix.T[::-1])]
        chunks = [np.empty((0, size + 1), np.uint32)]
        rows = np.arange(len(matrix))
        distance = 0
        while len(rows):
            # Two patterns join if they differ only in their last item, and those form sorted runs.
            distance += 1
            rows = rows[rows + distance < len(matrix)]
            rows = rows[(matrix[rows, :-1] == matrix[rows + distance, :-1]).all(axis=1)]
            candidates = np.column_stack((matrix[rows], matrix[rows + distance, -1]))
            for column in range(size - 1):
                candidates = candidates[self.find(np.delete(candidates, column, axis=1)) != ABSENT]
            chunks.append(candidates)
        return np.concatenate(chunks)


class _LocalResult(NamedTuple):
    """The threshold of one partition, and its locally frequent patterns."""

    min_count: int
    patterns: CsrArray
    counts: Int64Array


@dataclass
class PartitionedMiner:
    """Scans 2 and 3. `supports` are those of the F-list, from scan 1."""

    scan: PartitionScan
    partition_count: int
    supports: Int64Array
    basket_count: int
    min_count: int
    memory_bytes: int
    max_size: int
    dense_switch: bool
    limits: Limits
    progress: Progress
    third_scan_share: float = 0.0
    """Set by `mine_patterns`: the fraction of the locally frequent patterns that needed scan 3."""

    def mine_patterns(self) -> tuple[PatternDictionary, Int64Array]:
        """Returns a superset of the frequent patterns, with exact counts for the frequent ones."""
        budgeted_patterns = max(_MIN_PATTERN_LIMIT, self.memory_bytes // _BUDGET_PER_PATTERN_BYTES)
        max_patterns = min(2 * self.limits.itemset_limit, budgeted_patterns)
        try:
            return self._mine_in_three_scans(replace(self.limits, max_itemsets=max_patterns))
        except LimitError as error:
            if error.limit != "max_itemsets":
                raise
        self.third_scan_share = 1.0
        return self._mine_level_wise()

    def _run_scan[Result](
        self, stage: str, job: Callable[[int, HStruct], Result]
    ) -> Iterator[tuple[int, Result]]:
        self.progress(stage, 0, self.partition_count)
        for completed_count, partition_result in enumerate(self.scan(job), 1):
            self.limits.check_cancelled()
            yield partition_result
            self.progress(stage, completed_count, self.partition_count)

    def _mine_local_patterns(
        self, limits: Limits, dense_switch: bool, max_size: int
    ) -> Iterator[tuple[int, _LocalResult]]:
        job = partial(
            _mine_partition,
            self.min_count,
            self.basket_count,
            dense_switch,
            limits,
            Workspace(1 << 12),
            max_size,
        )
        return self._run_scan("mining partitions", job)

    def _mine_in_three_scans(self, limits: Limits) -> tuple[PatternDictionary, Int64Array]:
        patterns = PatternDictionary(len(self.supports))
        # By partition: the highest count that a pattern can have there without being frequent.
        infrequent_bounds = {}
        # By pattern, over the partitions in which it is frequent: the sum of its counts, the sum of
        # their `infrequent_bounds`, and a bitmap of those partitions.
        counts = np.zeros(0, np.int64)
        resolved_bounds = np.zeros(0, np.int64)
        partition_bitmaps = np.zeros((0, self.partition_count // 8 + 1), np.uint8)
        for partition, local in self._mine_local_patterns(limits, self.dense_switch, self.max_size):
            pattern_ids = patterns.add(local.patterns)
            if len(patterns) > limits.itemset_limit:
                raise limits.build_count_error(self.min_count)
            counts = ensure_capacity(counts, len(patterns))
            resolved_bounds = ensure_capacity(resolved_bounds, len(patterns))
            partition_bitmaps = ensure_capacity(partition_bitmaps, len(patterns))
            infrequent_bounds[partition] = local.min_count - 1
            counts[pattern_ids] += local.counts
            resolved_bounds[pattern_ids] += infrequent_bounds[partition]
            partition_bitmaps[pattern_ids, partition // 8] |= 1 << partition % 8
        counts = counts[: len(patterns)]
        resolved_bounds = resolved_bounds[: len(patterns)]
        partition_bitmaps = partition_bitmaps[: len(patterns)]

        is_incomplete = np.bitwise_count(partition_bitmaps).sum(axis=1) < len(infrequent_bounds)
        incomplete_count = int(np.count_nonzero(is_incomplete))
        self.third_scan_share = incomplete_count / max(1, len(patterns))
        if not incomplete_count:
            return patterns, counts
        # The upper bound on each pattern's count, minus `min_count`. If the jobs run sequentially
        # in this process, later ones see the updates and skip more patterns.
        slack = counts + sum(infrequent_bounds.values()) - resolved_bounds - self.min_count
        job = partial(_count_missing, patterns, partition_bitmaps, slack, self.memory_bytes // 16)
        for partition, (counted_ids, local_counts) in self._run_scan("counting patterns", job):
            counts[counted_ids] += local_counts
            slack[counted_ids] += local_counts - infrequent_bounds[partition]
        return patterns, counts

    def _mine_level_wise(self) -> tuple[PatternDictionary, Int64Array]:
        """Apriori, the fallback if the locally frequent patterns exceed the budget.

        A pattern of 20 items just below the threshold is frequent in some partition, and so are
        its million subsets. Here a pattern is counted only once all its subsets are known to be
        frequent, which takes one scan per pattern size.
        """
        patterns = PatternDictionary(len(self.supports))
        patterns.add(_matrix_to_csr(np.arange(len(self.supports), dtype=np.uint32)[:, None]))
        counts_by_size = [self.supports]
        candidates = self._find_local_pairs() if self.max_size > 1 else np.empty(0)
        while len(candidates):
            size = candidates.shape[1]
            counts = np.zeros(len(candidates), np.int64)
            job = partial(_count_candidates, _matrix_to_csr(candidates), self.memory_bytes // 16)
            for _, local_counts in self._run_scan(f"counting sets of {size}", job):
                counts += local_counts
            is_frequent = counts >= self.min_count
            frequent = candidates[is_frequent]
            patterns.add(_matrix_to_csr(frequent))
            counts_by_size.append(counts[is_frequent])
            if len(patterns) > self.limits.itemset_limit:
                raise self.limits.build_count_error(self.min_count)
            if size >= self.max_size:
                break
            candidates = patterns.generate_candidates(frequent)
        return patterns, np.concatenate(counts_by_size)

    def _find_local_pairs(self) -> Array:
        """Returns the pairs that are frequent in at least one partition, one per row."""
        pairs = PatternDictionary(len(self.supports))
        limits = replace(
            self.limits, max_itemsets=4 * self.limits.itemset_limit + _MIN_PATTERN_LIMIT
        )
        for _, local in self._mine_local_patterns(limits, dense_switch=False, max_size=2):
            pairs.add(local.patterns.take(np.flatnonzero(local.patterns.sizes == 2)))
        return pairs.take(np.arange(len(pairs))).values.reshape(-1, 2)


def _matrix_to_csr(matrix: Array) -> CsrArray:
    return CsrArray(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.ravel())


def _mine_partition(
    min_count: int,
    basket_count: int,
    dense_switch: bool,
    limits: Limits,
    workspace: Workspace,
    max_size: int,
    partition: int,
    hstruct: HStruct,
) -> _LocalResult:
    """The job of scan 2. `min_count` and `basket_count` are those of the whole database."""
    # The paper rounds down, which can yield 0. Rounding up is safe: a pattern that is below its
    # proportional share of `min_count` in every partition is below `min_count` in total.
    local_min_count = -(-min_count * hstruct.basket_count // basket_count)
    result = mine_hstruct(
        hstruct, local_min_count, "all", dense_switch, limits, workspace, max_size
    )
    return _LocalResult(local_min_count, result.itemsets, result.counts)


def _count_missing(
    patterns: PatternDictionary,
    partition_bitmaps: Array,
    slack: Int64Array,
    memory_bytes: int,
    partition: int,
    hstruct: HStruct,
) -> tuple[Int64Array, Int64Array]:
    """The job of scan 3: counts the locally infrequent patterns that may be globally frequent.

    Returns their ids and their counts in this partition.
    """
    is_missing = partition_bitmaps[:, partition // 8] & 1 << partition % 8 == 0
    pattern_ids = np.flatnonzero((slack >= 0) & is_missing)
    return pattern_ids, hstruct.count_supports(patterns.take(pattern_ids), memory_bytes)


def _count_candidates(
    candidates: CsrArray, memory_bytes: int, partition: int, hstruct: HStruct
) -> Int64Array:
    """The job of a level-wise scan."""
    return hstruct.count_supports(candidates, memory_bytes)
