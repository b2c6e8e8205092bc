"""FpMFI-DS (figure 5 of the paper) on bit tables, for nodes with at most 64 tail items.

Heads, tails and MFIs are 64-bit masks. The MFI-tree of a node is the list of the MFIs found so far
that contain its head. These lists form a stack in `BitTables.mfis`.
"""

from typing import NamedTuple

import numpy as np

from mfi_core.arrays import Int64Array
from mfi_core.jit.intrinsics import (
    atomic_decrement,
    find_highest_bit,
    intersect_bitmaps,
    popcount,
    weighted_popcount_and,
)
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
from mfi_core.search.buffer import STATUS_CAPACITY_EXCEEDED, ItemsetBuffer, emit_itemset, is_running


class Prunings(NamedTuple):
    """The prunings of section 3.2. Disabling one changes only `Itemsets.search_nodes`."""

    subset_infrequency: bool = True
    """SIP: an infrequent extension is removed from the tail."""
    superset_frequency: bool = True
    """SFP: a subtree is skipped if its head and whole tail are frequent together."""
    parent_equivalence: bool = True
    """An extension with the same support as the head moves into the head (the paper's Pels)."""
    extension_support_equivalence: bool = True
    """ESEquivPS: an item with the same support in a node as in its parent is removed from the
    node's later siblings."""


@inline
def _build_mfi_tree(mfis: Int64Array, parent: Node, child: Node, item: int) -> bool:
    """Copies the parent's MFIs that contain `item` to `child` (line 33).

    Returns whether an MFI of the parent contains its whole tail (superset_checking, line 8).
    """
    end = parent.mfi_end
    has_superset = False
    tail = parent.tail
    for index in range(parent.mfi_start, parent.mfi_end):
        mfi = mfis[np.uint64(index)]
        mfis[np.uint64(end)] = mfi
        end += mfi >> item & 1
        has_superset |= mfi & tail == tail
    child.mfi_start = parent.mfi_end
    child.new_mfi_start = end
    child.mfi_end = end
    return has_superset


@inline
def _propagate_new_mfis(mfis: Int64Array, parent: Node, child: Node) -> None:
    """Appends the MFIs found in the subtree of `child` to the MFI-tree of `parent`."""
    for index in range(child.new_mfi_start, child.mfi_end):
        mfis[np.uint64(parent.mfi_end + index - child.new_mfi_start)] = mfis[np.uint64(index)]
    parent.mfi_end += child.mfi_end - child.new_mfi_start


@inline
def _prune_tail(
    tables: BitTables, parent: Node, node: Node, min_count: int, prunings: Prunings
) -> int:
    """Counts and prunes the tail (lines 5-6, 11-15 and 25), and returns its frequent items."""
    frequent, parent_equivalent, extension_equivalent = count_tail(tables, parent, node, min_count)
    if prunings.extension_support_equivalence:
        # These items occur only with the node's own item, so no MFI of a later sibling has them.
        parent.tail &= ~extension_equivalent
    if prunings.parent_equivalence:
        node.head |= parent_equivalent
        node.tail &= ~parent_equivalent
    if prunings.subset_infrequency:
        node.tail &= frequent
    return int(node.tail & frequent)


@inline
def _find_uncovered_items(mfis: Int64Array, node: Node) -> int:
    """Returns the tail minus the MFI of the node's MFI-tree that has the most tail items."""
    min_uncovered = node.tail
    min_size = 65
    for index in range(node.mfi_start, node.mfi_end):
        uncovered = node.tail & ~mfis[np.uint64(index)]
        if popcount(uncovered) < min_size:
            min_uncovered = uncovered
            min_size = popcount(uncovered)
    return int(min_uncovered)


@inline
def _count_whole_tail(tables: BitTables, node: Node, min_count: int) -> int:
    """Returns the support of head and tail together, or any count below `min_count` (line 28)."""
    item = node.children[0]
    remaining = node.tail & ~(1 << node.children[0])
    support = node.supports[item]
    cover = node.cover
    scratch = node.cover + node.word_count
    while remaining and support >= min_count:
        intersect_bitmaps(tables.arena, scratch, cover, locate_bitmap(node, item), node.word_count)
        cover = scratch
        # The higher bits are the rarer items, which end the loop soonest.
        item = find_highest_bit(remaining)
        support = weighted_popcount_and(
            tables.arena, scratch, locate_bitmap(node, item), node.table, node.word_count
        )
        remaining ^= 1 << item
    return int(support)


@inline
def _expand_node(
    tables: BitTables, output: ItemsetBuffer, node: Node, frequent: int, prunings: Prunings
) -> None:
    """Orders the children of a counted node, or emits its MFI (lines 16-32)."""
    min_count = output.state[0].min_count
    mfi = node.head
    count = 0
    node.next_child = 0
    node.child_count = 0
    uncovered = _find_uncovered_items(tables.mfis, node)
    if not frequent:
        count = node.count if node.mfi_end == node.mfi_start else 0
    elif not prunings.superset_frequency:
        order_children(node, node.tail)
    elif uncovered:
        # Every new MFI has an uncovered item, so the covered items need no subtree of their own.
        order_children(node, uncovered)
        mfi = node.head | node.tail
        count = _count_whole_tail(tables, node, min_count)
    if count >= min_count:
        emit_itemset(output, tables.item_ids, mfi, count)
        tables.mfis[node.mfi_end] = mfi
        node.mfi_end += 1
        node.child_count = 0
    shrink_table(tables, node)


@routine
def search_maximal(
    tables: BitTables,
    output: ItemsetBuffer,
    path_count: int,
    tail: int,
    mfi_count: int,
    prunings: Prunings,
    work_counters: Int64Array,
) -> None:
    """Emits the new MFIs that extend `output.head` by items of `tail`, each frequent with it.

    `tables` holds `path_count` input paths and an MFI-tree of `mfi_count` MFIs. At the root of the
    whole search, threads take first-level items from the shared `work_counters[0]`. Elsewhere
    `work_counters` is empty.
    """
    nodes = tables.nodes
    state = output.state[0]
    root = tables.nodes[0]
    root.head = 0
    root.tail = tail
    root.excluded = 0
    root.count = -1
    root.mfi_start = 0
    root.new_mfi_start = mfi_count
    root.mfi_end = mfi_count
    build_table(tables, root, path_count, np.int64(0))  # type: ignore[arg-type]
    depth = 0
    # The root has no parent, so an unused record takes that role.
    parent = nodes[-1]
    node = root
    while is_running(output):
        frequent = _prune_tail(tables, parent, node, state.min_count, prunings)
        if depth or not len(work_counters):
            _expand_node(tables, output, node, frequent, prunings)
        item = -1
        while item < 0:
            parent = nodes[depth]
            node = nodes[depth + 1]
            item = _take_next_child(
                parent, work_counters if depth == 0 else work_counters[:0], state.min_count
            )
            if 2 * parent.mfi_end - parent.mfi_start + 2 > len(tables.mfis):
                state.status = STATUS_CAPACITY_EXCEEDED
                return
            if item >= 0 and _build_mfi_tree(tables.mfis, parent, node, item):
                # Line 8: a known MFI contains the head and the whole tail.
                item = -1 if prunings.superset_frequency else item
            if item < 0:
                if depth == 0:
                    return
                depth -= 1
                _propagate_new_mfis(tables.mfis, nodes[depth], parent)
        parent.tail &= ~(1 << item)
        initialize_child(tables, parent, node, item)
        state.node_count += 1
        depth += 1


@inline
def _take_next_child(node: Node, work_counters: Int64Array, min_count: int) -> int:
    """Returns the next item with which to extend the head, or -1 (lines 1-4)."""
    while len(work_counters) or node.next_child < node.child_count:
        if len(work_counters):
            item = atomic_decrement(work_counters, 0)
            if item < 0:
                break
            node.tail &= ~(-2 << item)
        else:
            item = node.children[node.next_child]
            node.next_child += 1
        if node.tail >> item & 1 and node.supports[item] >= min_count:
            return item
    return -1
