"""Frequent and closed itemsets on bit tables, for a projected database that has become dense."""

import numpy as np

from mfi_core.jit.intrinsics import clear_lowest_bit, count_trailing_zeros, popcount
from mfi_core.jit.kernel import inline, routine
from mfi_core.search.bit_table import (
    BitTables,
    Node,
    build_table,
    count_tail,
    initialize_child,
    locate_bitmap,
    order_children,
    shrink_table,
)
from mfi_core.search.buffer import ItemsetBuffer, emit_itemset, is_running


@inline
def _is_subsumed(tables: BitTables, node: Node) -> bool:
    """Whether an excluded item is in every basket of the head, so that no descendant is closed."""
    remaining = node.excluded
    word = 0
    while remaining and word < node.word_count:
        word = 0
        bitmap = locate_bitmap(node, count_trailing_zeros(remaining))
        while word < node.word_count and not (
            tables.arena[np.uint64(node.cover + word)] & ~tables.arena[np.uint64(bitmap + word)]
        ):
            word += 1
        remaining = clear_lowest_bit(remaining)
    return bool(word == node.word_count)


@inline
def _emit_node(tables: BitTables, output: ItemsetBuffer, node: Node, closed: bool) -> None:
    """Emits the head with its equivalent items and, unless `closed`, with each subset of them."""
    subset = node.equivalent
    emit_itemset(output, tables.item_ids, node.head | subset, node.count)
    while subset and not closed and is_running(output):
        # The next smaller subset: clear the lowest bit, and set all equivalent bits below it.
        lower_bits = ~(-1 << count_trailing_zeros(subset))
        subset = clear_lowest_bit(subset) | node.equivalent & lower_bits
        emit_itemset(output, tables.item_ids, node.head | subset, node.count)


@inline
def _emit_leaves(tables: BitTables, output: ItemsetBuffer, node: Node) -> None:
    """Emits the node's children, which have the maximum size, and empties its tail."""
    while node.tail:
        item = count_trailing_zeros(node.tail)
        emit_itemset(output, tables.item_ids, node.head | 1 << item, node.supports[item])
        node.tail = clear_lowest_bit(node.tail)


@routine
def search_frequent(
    tables: BitTables,
    output: ItemsetBuffer,
    path_count: int,
    tail: int,
    closed: bool,
    max_depth: int,
) -> None:
    """Emits the frequent or `closed` extensions of `output.head` by up to `max_depth` tail items.

    `tables` holds `path_count` input paths.
    """
    is_depth_limited = max_depth < popcount(tail)
    nodes = tables.nodes
    state = output.state[0]
    node = tables.nodes[0]
    depth = 0
    node.head = 0
    node.tail = tail
    node.excluded = 0
    node.equivalent = 0
    node.count = -1
    build_table(tables, node, path_count, np.int64(0))  # type: ignore[arg-type]
    while is_running(output):
        node.next_child = 0
        node.child_count = 0
        if not _is_subsumed(tables, node):
            frequent, equivalent, _ = count_tail(tables, node, node, state.min_count)
            equivalent = 0 if is_depth_limited else equivalent
            node.tail = frequent & ~equivalent
            node.equivalent |= equivalent
            if depth:
                _emit_node(tables, output, node, closed)
            if is_depth_limited and depth + 1 == max_depth:
                _emit_leaves(tables, output, node)
            order_children(node, node.tail)
            shrink_table(tables, node)
        while nodes[depth].next_child == nodes[depth].child_count:
            if depth == 0:
                return
            depth -= 1
        parent = nodes[depth]
        node = nodes[depth + 1]
        item = parent.children[parent.next_child]
        parent.next_child += 1
        parent.tail &= ~(1 << item)
        initialize_child(tables, parent, node, item)
        node.equivalent = parent.equivalent
        parent.excluded |= closed << item
        state.node_count += 1
        depth += 1
