"""H-mine(Mem), algorithm 1 of the paper, with the switch to FP-trees for dense data (section 3.2).

Projected databases are never copied. Each level of the search has one header table, whose queues
link entries of the H-struct. The header tables of the open levels form one stack.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from mfi_core.arrays import Array, Int64Array, UInt32Array, sort_descending
from mfi_core.fpmfi.bitmap_search import Prunings, search_maximal
from mfi_core.hmine.bitmap_search import search_frequent
from mfi_core.hmine.hstruct import NULL_LINK, ROOT_QUEUE, SEPARATOR, Entries, HStruct
from mfi_core.jit.intrinsics import PADDING, prefetch
from mfi_core.jit.kernel import inline, kernel, routine
from mfi_core.projection import WORD_BITS
from mfi_core.query import UNBOUNDED, Target
from mfi_core.search.bit_table import BitTables
from mfi_core.search.buffer import (
    STATUS_CAPACITY_EXCEEDED,
    STATUS_LIMIT_EXCEEDED,
    ItemsetBuffer,
    SearchResult,
    emit_itemset,
    is_running,
    push_head,
)
from mfi_core.search.limits import Limits
from mfi_core.search.prefixes import remove_prefixes
from mfi_core.search.workspace import Workspace

_TARGET_ALL = 0
_TARGET_CLOSED = 1
_TARGET_MAXIMAL = 2
_TARGET_CODES = {"all": _TARGET_ALL, "closed": _TARGET_CLOSED, "maximal": _TARGET_MAXIMAL}

_HEADER_DTYPE = np.dtype(
    [
        # The paper's item-id, support count and hyper-link.
        ("item", np.uint32),
        ("count", np.uint32),
        ("queue", np.uint32),
        # The index of the item's header in the parent level's table.
        ("parent_header", np.uint32),
        # Every basket with the item also has an earlier item, so no closed pattern starts with it.
        ("is_subsumed", np.uint32),
    ],
    align=True,
)
_LEVEL_DTYPE = np.dtype(
    [
        # The level's header table is `headers[start:end]`, and `headers[cursor]` is visited next.
        ("start", np.int64),
        ("end", np.int64),
        ("cursor", np.int64),
        ("head_size", np.int64),
        # The itemsets in the output buffer from this index on were found below the level.
        ("first_itemset", np.int64),
        # The support of the level's pattern.
        ("count", np.int64),
    ],
    align=True,
)
_INVERSE_MIN_DENSITY = 50
"""A projected database is dense if the mean relative support of its items is at least 1/50."""


class HeaderTables(NamedTuple):
    headers: Array
    levels: Array
    header_indices: UInt32Array
    """By item: the index of its header in the deepest table that has one."""
    counts: UInt32Array
    """By item: its count in the current queue. All zero between uses."""
    counted_items: UInt32Array
    sorted_items: UInt32Array
    codes: Int64Array
    """By item: its bit in a bit table. All zero between uses."""


def mine_hstruct(
    hstruct: HStruct,
    min_count: int,
    target: Target,
    dense_switch: bool,
    limits: Limits,
    workspace: Workspace,
    max_size: int = UNBOUNDED,
) -> SearchResult:
    """Returns the itemsets of `target`, or raises `LimitError`. `max_size` requires "all"."""
    # A candidate is known to be closed or maximal only when its level ends, so more are buffered.
    max_buffered = limits.itemset_limit if target == "all" else 4 * limits.itemset_limit + 4096
    job = functools.partial(
        _search_with_retries,
        hstruct,
        min_count,
        _TARGET_CODES[target],
        bool(dense_switch),
        max_size,
        max_buffered,
        limits,
        workspace,
    )
    if not _search_hstruct.signatures:  # type: ignore[attr-defined]
        # Compiles the kernel before the timeout starts, by running it with the stop flag set.
        job(np.ones(1, np.int64))
    [result] = limits.run_jobs([job], min_count)
    if result.status == STATUS_LIMIT_EXCEEDED or len(result.counts) > limits.itemset_limit:
        raise limits.build_count_error(min_count)
    return result


def _search_with_retries(
    hstruct: HStruct,
    min_count: int,
    target: int,
    dense_switch: bool,
    max_size: int,
    max_buffered: int,
    limits: Limits,
    workspace: Workspace,
    stop_flag: Int64Array,
) -> SearchResult:
    """Repeats the search with a larger workspace until its capacity suffices."""
    item_count = hstruct.item_count
    while True:
        header_capacity = 4 * item_count + workspace.itemset_capacity // 8
        tables = HeaderTables(
            headers=workspace.reserve_array("headers", header_capacity, _HEADER_DTYPE),
            levels=np.empty(item_count + 3, _LEVEL_DTYPE),
            header_indices=np.zeros(item_count, np.uint32),
            counts=np.zeros(item_count, np.uint32),
            counted_items=np.empty(item_count + PADDING, np.uint32),
            sorted_items=np.empty(item_count, np.uint32),
            codes=np.zeros(item_count, np.int64),
        )
        output = workspace.reserve_buffer(item_count, min_count, max_buffered, stop_flag)
        bit_tables = workspace.reserve_bit_tables(hstruct.projection_count)
        _search_hstruct(
            hstruct.entries,
            hstruct.basket_count,
            tables,
            bit_tables,
            output,
            target,
            dense_switch,
            max_size,
        )
        result = output.copy_result()
        if result.status != STATUS_CAPACITY_EXCEEDED:
            return result
        workspace.itemset_capacity = limits.compute_next_capacity(
            workspace.itemset_capacity, min_count
        )


@routine
def _count_queue(
    entries: Entries, queue: int, counts: UInt32Array, counted_items: UInt32Array
) -> int:
    """Step 1: counts the items after each entry of `queue`.

    Lists the distinct items in `counted_items`, and returns their number.
    """
    item_count = 0
    entry = np.uint32(queue)
    while entry != NULL_LINK:
        index = entry + 1
        entry = entries.links[entry]
        prefetch(entries.items, entry)
        prefetch(entries.links, entry)
        while entries.items[index] != SEPARATOR:
            item = entries.items[index]
            counted_items[np.uint64(item_count)] = item
            item_count += counts[item] == 0
            counts[item] += 1
            index += 1
    return item_count


@routine
def _relink_queue(
    entries: Entries, queue: int, headers: Array, header_indices: UInt32Array, table_start: int
) -> None:
    """Steps 2 and 3b: links each projection of `queue` to the queue of its next frequent item.

    An item is locally frequent if its header index is at least `table_start`.
    """
    entry = np.uint32(queue)
    while entry != NULL_LINK:
        index = entry + 1
        entry = entries.links[entry]
        while (
            entries.items[index] != SEPARATOR and header_indices[entries.items[index]] < table_start
        ):
            index += 1
        if entries.items[index] != SEPARATOR:
            header = headers[header_indices[entries.items[index]]]
            entries.links[index] = header.queue
            header.queue = index


@routine
def _append_paths(
    entries: Entries, queue: int, codes: Int64Array, bit_tables: BitTables, path_count: int
) -> int:
    """Appends the projections of `queue` to the input paths. Returns the new `path_count`."""
    entry = np.uint32(queue)
    while entry != NULL_LINK:
        mask = 0 if entries.items[entry] == SEPARATOR else codes[entries.items[entry]]
        index = entry + 1
        entry = entries.links[entry]
        while entries.items[index] != SEPARATOR:
            mask |= codes[entries.items[index]]
            index += 1
        bit_tables.path_masks[np.uint64(path_count)] = mask
        bit_tables.path_weights[np.uint64(path_count)] = 1
        path_count += mask != 0
    return path_count


@inline
def _count_whole_tail(entries: Entries, queue: int, header_indices: UInt32Array, level: Any) -> int:
    """Returns the number of projections of `queue` that have every item of the level's table."""
    count = 0
    entry = np.uint32(queue)
    while entry != NULL_LINK:
        index = entry + 1
        entry = entries.links[entry]
        match_count = 0
        while entries.items[index] != SEPARATOR:
            match_count += header_indices[entries.items[index]] >= level.start
            index += 1
        count += match_count == level.end - level.start
    return count


@inline
def _build_header_table(
    tables: HeaderTables,
    output: ItemsetBuffer,
    item_count: int,
    parent: Any,
    level: Any,
    target: int,
) -> None:
    """Step 2: builds the header table of the locally frequent ones of `item_count` counted items.

    For closed and maximal patterns, an item that occurs in every projection moves into the head.
    """
    headers = tables.headers
    counts = tables.counts
    counted_items = tables.counted_items
    frequent_count = 0
    for index in range(item_count):
        item = counted_items[index]
        if (
            counts[item] >= output.state[0].min_count
            and tables.header_indices[item] >= parent.start
        ):
            parent_header = headers[tables.header_indices[item]]
            parent_header.is_subsumed |= (
                target != _TARGET_ALL and counts[item] == parent_header.count
            )
            if target == _TARGET_ALL or counts[item] < level.count:
                counted_items[frequent_count] = item
                frequent_count += 1
                continue
            push_head(output, item)
        counts[item] = 0
    sort_descending(counted_items, frequent_count, tables.sorted_items, 0)
    level.start = parent.end
    level.cursor = parent.end
    level.end = parent.end + frequent_count
    for index in range(frequent_count):
        header = headers[level.start + index]
        item = tables.sorted_items[index]
        header.item = item
        header.count = counts[item]
        header.parent_header = tables.header_indices[item]
        header.queue = NULL_LINK
        header.is_subsumed = 0
        tables.header_indices[item] = level.start + index
        counts[item] = 0


@inline
def _is_dense(headers: Array, level: Any) -> bool:
    """Whether the level's unvisited items fit a bit table, and are frequent enough for one."""
    if not 0 < level.end - level.cursor <= WORD_BITS:
        return False
    total_count = 0
    for index in range(level.cursor, level.end):
        total_count += headers[index].count
    return bool(total_count * _INVERSE_MIN_DENSITY >= (level.end - level.cursor) * level.count)


@inline
def _switch_to_bit_table(
    entries: Entries,
    tables: HeaderTables,
    bit_tables: BitTables,
    output: ItemsetBuffer,
    level: Any,
    queue: int,
    target: int,
    max_size: int,
) -> None:
    """Mines the level's unvisited items on a bit table.

    The projections come from `queue` or, if it is `NULL_LINK`, from the items' own queues.
    """
    tail = 0
    for bit in range(level.end - level.cursor):
        item = tables.headers[level.end - 1 - bit].item
        bit_tables.item_ids[bit] = item
        tables.codes[item] = 1 << bit
        tail |= 1 << bit
    path_count = 0
    for index in range(level.cursor, level.end):
        source_queue = queue if index == level.cursor and queue else tables.headers[index].queue
        path_count = _append_paths(entries, source_queue, tables.codes, bit_tables, path_count)
    for index in range(level.cursor, level.end):
        tables.codes[tables.headers[index].item] = 0
    if target == _TARGET_MAXIMAL:
        # No known MFIs and no work counters. A literal 0 would compile a second specialization.
        empty = tables.codes[:0]
        prunings = Prunings(True, True, True, True)
        search_maximal(bit_tables, output, path_count, tail, len(empty), prunings, empty)
    else:
        search_frequent(
            bit_tables,
            output,
            path_count,
            tail,
            target == _TARGET_CLOSED,
            max_size - level.head_size,
        )
    level.cursor = level.end


@inline
def _emit_leaves(tables: HeaderTables, output: ItemsetBuffer, level: Any) -> None:
    """Emits the level's extensions, which have `max_size` items and so need only their counts."""
    for index in range(level.cursor, level.end):
        tables.counted_items[0] = tables.headers[index].item
        emit_itemset(output, tables.counted_items, 1, tables.headers[index].count)
    level.cursor = level.end


@inline
def _enter_level(
    entries: Entries,
    tables: HeaderTables,
    output: ItemsetBuffer,
    parent: Any,
    level: Any,
    queue: int,
    target: int,
) -> None:
    """Initializes the level of the pattern `output.head`, and emits it if it is a candidate."""
    state = output.state[0]
    item_count = _count_queue(entries, queue, tables.counts, tables.counted_items)
    _build_header_table(tables, output, item_count, parent, level, target)
    level.head_size = state.head_size
    count = level.count
    if target == _TARGET_MAXIMAL and level.end > level.start:
        fits_bit_table = level.end - level.start <= WORD_BITS
        count = (
            0 if fits_bit_table else _count_whole_tail(entries, queue, tables.header_indices, level)
        )
        if count >= state.min_count:
            # Superset frequency pruning: the head is frequent together with its whole tail.
            for index in range(level.start, level.end):
                push_head(output, tables.headers[index].item)
            level.cursor = level.end
    if state.head_size and count >= state.min_count:
        emit_itemset(output, tables.counted_items, 0, count)
    level.first_itemset = state.itemset_count


@kernel
def _search_hstruct(
    entries: Entries,
    basket_count: int,
    tables: HeaderTables,
    bit_tables: BitTables,
    output: ItemsetBuffer,
    target: int,
    dense_switch: bool,
    max_size: int,
) -> None:
    """The paper's procedure H-mine(P, H, F-list), with `tables.levels` as its explicit stack.

    `queue` is the P-queue of a level that is being entered, and `NULL_LINK` otherwise.
    """
    headers = tables.headers
    levels = tables.levels
    state = output.state[0]
    levels[0].start = 0
    levels[0].end = 1
    levels[1].count = basket_count
    depth = 1
    queue = np.int64(ROOT_QUEUE)
    while depth and is_running(output):
        parent = levels[depth - 1]
        level = levels[depth]
        if queue:
            if parent.end + len(tables.header_indices) > len(headers):
                state.status = STATUS_CAPACITY_EXCEEDED
                return
            _enter_level(entries, tables, output, parent, level, queue, target)  # type: ignore[arg-type]
        state.head_size = level.head_size
        if depth == max_size:
            _emit_leaves(tables, output, level)
        elif dense_switch and _is_dense(headers, level):
            _switch_to_bit_table(
                entries,
                tables,
                bit_tables,
                output,
                level,
                queue,  # type: ignore[arg-type]
                target,
                max_size,
            )
        elif queue and level.cursor < level.end:
            # Step 2: distribute the projections over the queues of the new header table.
            _relink_queue(entries, queue, headers, tables.header_indices, level.start)  # type: ignore[arg-type]
        queue = np.int64(NULL_LINK)
        if level.cursor == level.end:
            # Pop the level, and remove the candidates that a sibling's result subsumes.
            for index in range(level.start, level.end):
                tables.header_indices[headers[index].item] = headers[index].parent_header
            if (
                target != _TARGET_ALL
                and state.itemset_count - level.first_itemset > 1
                and level.start < level.end
            ):
                state.itemset_count = remove_prefixes(
                    output.starts,
                    output.items,
                    output.counts,
                    level.first_itemset,
                    state.itemset_count,
                    level.head_size,
                    target == _TARGET_CLOSED,
                )
            depth = depth - 1
            level = parent
        elif not headers[level.cursor].is_subsumed:
            # Step 3a: recurse into the next item.
            header = headers[level.cursor]
            push_head(output, header.item)
            levels[depth + 1].count = header.count
            queue = np.int64(header.queue)
            state.node_count += 1
            depth += 1
            continue
        if depth:
            # Step 3b: move the visited item's projections to the queues of later items.
            visited_queue = np.int64(headers[level.cursor].queue)
            _relink_queue(entries, visited_queue, headers, tables.header_indices, level.start)  # type: ignore[arg-type]
            level.cursor += 1
