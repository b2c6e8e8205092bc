"""FpMFI-DS (figure 5 of the paper) for nodes with more than 64 tail items.

A node visits its items from the least frequent. Its 64 most frequent items, and every child with at
most 64 tail items, are delegated to the search on bit tables.
"""

from typing import Any, NamedTuple

import numpy as np

from mfi_core.arrays import Int64Array
from mfi_core.fpmfi.bitmap_search import Prunings, search_maximal
from mfi_core.fpmfi.conditional_base import (
    ConditionalBase,
    ConditionalRows,
    build_child_base,
    clear_counts,
    encode_paths,
    gather_rows,
)
from mfi_core.fpmfi.mfi_index import (
    MfiIndex,
    check_superset,
    pop_links,
    push_mfi,
    select_all_mfis,
    select_mfis,
)
from mfi_core.jit.intrinsics import atomic_decrement
from mfi_core.jit.kernel import inline, kernel
from mfi_core.projection import WORD_BITS
from mfi_core.search.bit_table import BitTables
from mfi_core.search.buffer import ItemsetBuffer, emit_itemset, is_running, push_head

_NODE_DTYPE = np.dtype(
    [
        # The item that was visited last. Items are visited by descending id.
        ("current_item", np.int64),
        ("head_size", np.int64),
        # The top of the MFI index's stack when the node was entered.
        ("stack_base", np.int64),
        # The MFIs in the output buffer from this index on are not yet in the node's MFI-tree.
        ("next_mfi", np.int64),
    ],
    align=True,
)


class SearchMemory(NamedTuple):
    """The working memory of one thread."""

    conditional: ConditionalRows
    mfi_index: MfiIndex
    tables: BitTables


@inline
def _prune_tail(
    base: ConditionalBase,
    item: int,
    tail_size: int,
    conditional: ConditionalRows,
    output: ItemsetBuffer,
    prunings: Prunings,
) -> int:
    """Applies ESEquivPS (lines 4-6) and parent equivalence (15, 25). Returns the new tail size."""
    kept_count = 0
    for index in range(tail_size):
        extension = conditional.tail[index]
        count = conditional.counts[extension]
        if base.is_pruned[extension]:
            continue
        base.is_pruned[extension] = (
            prunings.extension_support_equivalence and count == base.supports[extension]
        )
        if prunings.parent_equivalence and count == base.supports[item]:
            push_head(output, base.item_ids[extension])
        else:
            conditional.tail[kept_count] = extension
            kept_count += 1
    return kept_count


@inline
def _encode_tail(
    base: ConditionalBase,
    tail_size: int,
    conditional: ConditionalRows,
    mfi_index: MfiIndex,
    tables: BitTables,
) -> int:
    """Sets the code of each tail item to its bit, or to 1 if there are over 64. Returns the sum."""
    tail_code = 0
    for index in range(tail_size):
        item = conditional.tail[index]
        code = 1 << index if tail_size <= WORD_BITS else 1
        conditional.codes[item] = code
        mfi_index.codes[base.item_ids[item]] = code
        tables.item_ids[index & WORD_BITS - 1] = base.item_ids[item]
        tail_code += code
    return tail_code


@inline
def _clear_codes(
    base: ConditionalBase, tail_size: int, conditional: ConditionalRows, mfi_index: MfiIndex
) -> None:
    for index in range(tail_size):
        conditional.codes[conditional.tail[index]] = 0
        mfi_index.codes[base.item_ids[conditional.tail[index]]] = 0


@inline
def _take_next_item(base: ConditionalBase, node: Any, work_counters: Int64Array) -> int:
    """Returns the next unpruned item from `WORD_BITS` up, or a lower value if none is left.

    At the root, threads take items from the shared `work_counters[1]`.
    """
    while True:
        node.current_item = (
            atomic_decrement(work_counters, 1) if len(work_counters) > 1 else node.current_item - 1
        )
        if node.current_item < WORD_BITS or not base.is_pruned[node.current_item]:
            return int(node.current_item)


@inline
def _mine_most_frequent_items(
    base: ConditionalBase,
    memory: SearchMemory,
    output: ItemsetBuffer,
    prunings: Prunings,
    mfi_count: int,
    work_counters: Int64Array,
) -> None:
    """Finishes the loop of line 1: mines the node's 64 most frequent items on one bit table."""
    conditional, mfi_index, tables = memory
    tail_size = min(WORD_BITS, len(base.item_ids))
    for item in range(tail_size):
        conditional.tail[item] = item
    tail = _encode_tail(base, tail_size, conditional, mfi_index, tables)
    has_superset = check_superset(mfi_index, output, mfi_count, tail, tables.mfis)
    is_exhausted = len(work_counters) > 0 and work_counters[0] <= 0
    if not (is_exhausted or (has_superset and (tail_size <= 1 or prunings.superset_frequency))):
        for item in range(tail_size):
            tail &= ~(base.is_pruned[item] << item)
        starts, items, weights = base.rows
        path_count = encode_paths(starts, items, weights, len(weights), conditional, tables)
        search_maximal(tables, output, path_count, tail, mfi_count, prunings, work_counters)
    _clear_codes(base, tail_size, conditional, mfi_index)


@inline
def _mine_short_tail(
    memory: SearchMemory,
    output: ItemsetBuffer,
    prunings: Prunings,
    row_count: int,
    tail_size: int,
    tail: int,
    mfi_count: int,
    head_support: int,
) -> None:
    """Mines a child with at most 64 tail items."""
    conditional, _, tables = memory
    if tail_size <= 1:
        # Lines 20-21: the head is frequent together with a tail of at most one frequent item.
        emit_itemset(
            output,
            tables.item_ids,
            tail,
            conditional.counts[conditional.tail[0]] if tail_size else head_support,
        )
    else:
        # Lines 26-35, on a bit table. The empty slice stands for no work counters.
        path_count = encode_paths(
            conditional.starts,
            conditional.items,
            conditional.weights,
            row_count,
            conditional,
            tables,
        )
        search_maximal(
            tables, output, path_count, tail, mfi_count, prunings, conditional.starts[:0]
        )


@inline
def _emit_whole_tail(
    child: ConditionalBase, output: ItemsetBuffer, tables: BitTables, support: int
) -> None:
    """Lines 28-29: the head is frequent with its whole tail, so the subtree has no other MFI."""
    for item in range(len(child.item_ids)):
        push_head(output, child.item_ids[item])
    emit_itemset(output, tables.item_ids, 0, support)


@inline
def _enter_node(
    node: Any,
    tail_size: int,
    mfi_index: MfiIndex,
    output: ItemsetBuffer,
    mfi_count: int,
    stack_top: int,
) -> int:
    """Line 33: builds a child's MFI-tree from the selected MFIs. Returns the new `stack_top`."""
    state = output.state[0]
    node.current_item = tail_size
    node.head_size = state.head_size
    node.stack_base = stack_top
    node.next_mfi = state.itemset_count
    for position in range(mfi_count):
        stack_top = push_mfi(mfi_index, output, mfi_index.selected[position], stack_top)
    return stack_top


@inline
def _resume_node(node: Any, mfi_index: MfiIndex, output: ItemsetBuffer, stack_top: int) -> int:
    """Lines 24 and 32: adds the subtree's new MFIs to the MFI-tree. Returns the new `stack_top`."""
    state = output.state[0]
    for mfi in range(node.next_mfi, state.itemset_count):
        stack_top = push_mfi(mfi_index, output, mfi, stack_top)
    node.next_mfi = state.itemset_count
    state.head_size = node.head_size
    return stack_top


@kernel
def search_sparse(
    root: ConditionalBase,
    memory: SearchMemory,
    output: ItemsetBuffer,
    prunings: Prunings,
    work_counters: Int64Array,
) -> None:
    """Emits the MFIs of the first-level items that this thread takes from `work_counters`.

    `work_counters[0]` counts down the items below `WORD_BITS`. `work_counters[1]`, if present,
    counts down the others. `bases` and `nodes` are the explicit stack of the recursion.
    """
    conditional, mfi_index, tables = memory
    state = output.state[0]
    nodes = np.zeros(len(root.item_ids) + 1, _NODE_DTYPE)
    bases = [root]
    stack_top = 0
    while len(bases) and is_running(output):
        base = bases[-1]
        node = nodes[len(bases) - 1]
        is_root = len(bases) == 1
        stack_top = _resume_node(node, mfi_index, output, stack_top)

        # Lines 1-4: extend the head with the next item.
        item = _take_next_item(base, node, work_counters[: 2 * is_root])
        if item < WORD_BITS:
            mfi_count = select_all_mfis(mfi_index, stack_top, node.stack_base)
            _mine_most_frequent_items(
                base, memory, output, prunings, mfi_count, work_counters[: int(is_root)]
            )
            pop_links(mfi_index, stack_top, node.stack_base)
            stack_top = node.stack_base
            bases.pop()
            continue
        state.node_count += 1
        push_head(output, base.item_ids[item])

        # Lines 5-6, 14-15 and 25: compute fre_tail, and prune it.
        row_count, tail_size = gather_rows(base, item, conditional, state.min_count)
        tail_size = _prune_tail(base, item, tail_size, conditional, output, prunings)

        # Lines 16-19: superset frequency pruning against the MFI-tree.
        mfi_count = select_mfis(mfi_index, base.item_ids[item], node.stack_base)
        tail = _encode_tail(base, tail_size, conditional, mfi_index, tables)
        has_superset = check_superset(mfi_index, output, mfi_count, tail, tables.mfis)
        is_pruned = has_superset and (tail_size <= 1 or prunings.superset_frequency)

        if not is_pruned and tail_size <= WORD_BITS:
            _mine_short_tail(
                memory, output, prunings, row_count, tail_size, tail, mfi_count, base.supports[item]
            )
        elif not is_pruned:
            # Lines 26-27: construct the child's FP-tree.
            child, whole_tail_support = build_child_base(base, conditional, row_count, tail_size)
            if whole_tail_support >= state.min_count and prunings.superset_frequency:
                # Lines 28-32: superset frequency pruning against that FP-tree.
                _emit_whole_tail(child, output, tables, whole_tail_support)
            else:
                # Lines 33-35: construct the child's MFI-tree, and recurse.
                stack_top = _enter_node(
                    nodes[len(bases)], tail_size, mfi_index, output, mfi_count, stack_top
                )
                bases.append(child)
        _clear_codes(base, tail_size, conditional, mfi_index)
        clear_counts(conditional, row_count, item)
