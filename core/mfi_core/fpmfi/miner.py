"""Runs FpMFI-DS on a projection, on one or more threads."""

import functools
import threading

import numpy as np

from mfi_core.arrays import CsrArray, Int64Array
from mfi_core.fpmfi.bitmap_search import Prunings
from mfi_core.fpmfi.conditional_base import ConditionalBase, ConditionalRows, index_rows
from mfi_core.fpmfi.mfi_index import MfiIndex
from mfi_core.fpmfi.sparse_search import SearchMemory, search_sparse
from mfi_core.jit.intrinsics import PADDING
from mfi_core.projection import WORD_BITS, Projection
from mfi_core.results import Itemsets
from mfi_core.search.buffer import (
    STATUS_CAPACITY_EXCEEDED,
    STATUS_LIMIT_EXCEEDED,
    STATUS_OK,
    ItemsetBuffer,
    SearchResult,
)
from mfi_core.search.limits import Limits
from mfi_core.search.prefixes import remove_non_maximal
from mfi_core.search.workspace import DEFAULT_ITEMSET_CAPACITY, Workspace, borrow_workspace

__all__ = ["Prunings", "mine_maximal"]

_MAX_THREADS = 64


def mine_maximal(
    projection: Projection,
    *,
    threads: int = 1,
    limits: Limits = Limits(),  # noqa: B008
    prunings: Prunings = Prunings(),  # noqa: B008
) -> Itemsets:
    """Returns the maximal frequent itemsets of `projection`. They do not depend on `threads`."""
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    labels = projection.labels
    min_count = projection.min_count
    if not len(labels):
        no_itemsets = CsrArray(np.zeros(1, np.int64), np.empty(0, np.uint32))
        return Itemsets(
            labels, no_itemsets, np.empty(0, np.int64), projection.basket_count, min_count
        )
    _compile_search(projection)
    thread_count = min(threads, len(labels), _MAX_THREADS)
    capacity = 0
    while True:
        results = _search_in_parallel(projection, thread_count, limits, prunings, capacity)
        statuses = {result.status for result in results}
        if STATUS_CAPACITY_EXCEEDED in statuses:
            capacity = limits.compute_next_capacity(
                max(capacity, DEFAULT_ITEMSET_CAPACITY), min_count
            )
        elif STATUS_LIMIT_EXCEEDED not in statuses:
            break
        elif thread_count == 1:
            raise limits.build_count_error(min_count)
        else:
            # A thread also counts subsets of other threads' MFIs. A single thread counts exactly.
            thread_count = 1
    itemsets = results[0].itemsets
    counts = results[0].counts
    if thread_count > 1:
        itemsets, counts = remove_non_maximal(
            CsrArray.concat([result.itemsets for result in results]),
            np.concatenate([result.counts for result in results]),
        )
    if len(counts) > limits.itemset_limit:
        raise limits.build_count_error(min_count)
    node_count = sum(result.node_count for result in results)
    return Itemsets(labels, itemsets, counts, projection.basket_count, min_count, node_count)


def _search_in_parallel(
    projection: Projection, thread_count: int, limits: Limits, prunings: Prunings, capacity: int
) -> list[SearchResult]:
    """Returns the partial results of threads that share the first level of the search."""
    item_count = len(projection.labels)
    work_counters = np.array([min(item_count, WORD_BITS), item_count], np.int64)
    root_lock = threading.Lock()
    get_shared_root = functools.cache(lambda: _build_root(projection, item_count))
    run_search = functools.partial(_run_search, projection, prunings, limits, capacity)

    def search_all_items(stop_flag: Int64Array) -> list[SearchResult]:
        with root_lock:
            root = get_shared_root()
        return [run_search(root, work_counters, stop_flag)]

    def search_bit_table_first(stop_flag: Int64Array) -> list[SearchResult]:
        """The bit table needs no occurrence lists, so it is mined while those are being built."""
        result = run_search(_build_root(projection, WORD_BITS), work_counters[:1], stop_flag)
        return [result, *search_all_items(stop_flag)] if result.status == STATUS_OK else [result]

    jobs = [search_all_items] * thread_count
    if thread_count > 1 and item_count > WORD_BITS:
        jobs[-1] = search_bit_table_first
    return [result for results in limits.run_jobs(jobs, projection.min_count) for result in results]


def _build_root(projection: Projection, item_count: int) -> ConditionalBase:
    """Returns the base of the root node, for a search of its first `item_count` items."""
    item_ids = np.arange(len(projection.labels), dtype=np.uint32)
    return index_rows(projection.rows, item_ids, projection.supports, item_count > WORD_BITS)


def _run_search(
    projection: Projection,
    prunings: Prunings,
    limits: Limits,
    capacity: int,
    root: ConditionalBase,
    work_counters: Int64Array,
    stop_flag: Int64Array,
) -> SearchResult:
    """Runs one thread's part of the search, with a buffer for at least `capacity` itemsets."""
    item_count = len(root.item_ids)
    with borrow_workspace(capacity) as workspace:
        output = workspace.reserve_buffer(
            item_count, projection.min_count, limits.itemset_limit, stop_flag
        )
        if limits.max_items is not None:
            # Each item in the buffer may need a link in the MFI index, of three times its size.
            item_capacity = limits.max_items + item_count + WORD_BITS
            output = output._replace(items=output.items[:item_capacity])
        root = root._replace(is_pruned=root.is_pruned.copy())
        memory = _reserve_memory(root, workspace, output)
        search_sparse(root, memory, output, prunings, work_counters)
        return output.copy_result()


def _reserve_memory(
    root: ConditionalBase, workspace: Workspace, output: ItemsetBuffer
) -> SearchMemory:
    item_count = len(root.item_ids)
    row_count = len(root.rows.weights)
    block_size = item_count + 2048
    conditional = ConditionalRows(
        items=workspace.reserve_array("row_items", len(root.rows.items) + PADDING, np.uint32),
        starts=workspace.reserve_array("row_starts", row_count + 1, np.int64),
        weights=workspace.reserve_array("row_weights", row_count, np.int64),
        counts=np.zeros(item_count, np.int64),
        tail=np.empty(item_count + 1, np.uint32),
        codes=np.zeros(item_count, np.int64),
        prefix_xors=workspace.reserve_array("prefix_xors", block_size, np.int64)[:block_size],
    )
    link_capacity = len(output.items)
    mfi_index = MfiIndex(
        first_links=np.zeros(item_count, np.uint32),
        link_mfis=workspace.reserve_array("link_mfis", link_capacity, np.uint32),
        link_items=workspace.reserve_array("link_items", link_capacity, np.uint32),
        next_links=workspace.reserve_array("next_links", link_capacity, np.uint32),
        selected=workspace.reserve_array("selected", len(output.counts), np.uint32),
        codes=np.zeros(item_count, np.int64),
    )
    tables = workspace.reserve_bit_tables(int(np.bitwise_count(root.rows.weights).sum()))
    return SearchMemory(conditional, mfi_index, tables)


def _compile_search(projection: Projection) -> None:
    """Compiles the kernel before the timeout starts, by running it with the stop flag set."""
    if not search_sparse.signatures:  # type: ignore[attr-defined]
        root = _build_root(projection, 0)
        _run_search(
            projection, Prunings(), Limits(), 0, root, np.ones(1, np.int64), np.ones(1, np.int64)
        )
