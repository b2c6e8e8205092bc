"""The root FP-tree and its tidlist (FpMFI-DS, section 3.1).

The tree stores every item of every basket in the window. A path ascends by item id and ends in a
leaf, which counts the baskets that are equal to that path. Inserting or removing a basket therefore
changes one count, and an inner node exists as long as it has a child.
"""

from typing import NamedTuple

import numpy as np

from mfi_core.arrays import (
    ABSENT,
    Array,
    BoolArray,
    CsrArray,
    Int64Array,
    UInt32Array,
    ensure_capacity,
    sort_descending,
)
from mfi_core.errors import LimitError
from mfi_core.hashing import mix_hash
from mfi_core.jit.intrinsics import PADDING, prefetch
from mfi_core.jit.kernel import inline, kernel
from mfi_core.projection import WeightedRows

# A leaf has no children, so it stores the low 32 bits of its count in `first_child` and the high
# 32 bits in `child_count`.
_NODE = np.dtype(
    [(name, np.uint32) for name in ("parent", "item", "first_child", "child_count")], align=True
)
# A leaf's `item` is this flag plus the length of its path. A loop with a known length lets the CPU
# follow several paths at once.
_LEAF_FLAG = 1 << 31
_MAX_NODE_CAPACITY = 3 << 30

# Indices into `_TreeArrays.counters`.
_ALLOCATION_CURSOR, _NODE_COUNT, _EDGE_COUNT, _LEAF_COUNT, _TOTAL_PATH_LENGTH = range(5)
# Status codes of `_insert_baskets`.
_DONE, _NODES_FULL, _EDGES_FULL = range(3)

_UNIT_WEIGHTS = np.empty(0, np.int64)
_IDENTITY_MAP = np.empty(0, np.uint32)


class _TreeArrays(NamedTuple):
    nodes: Array
    """Node 0 is the root. A node is free if it is not a leaf and has no child."""
    edges: UInt32Array
    """A hash table from (parent, item) to the child, with linear probing.

    It omits each node's `first_child`: most nodes have one child, and need no hashing.
    """
    supports: Int64Array
    """The number of baskets that contain each item."""
    counters: Int64Array


class FPTree:
    """A multiset of baskets. A basket is identified by the index of its leaf node."""

    def __init__(self) -> None:
        self._arrays = _TreeArrays(
            nodes=np.zeros(1, _NODE),
            edges=np.zeros(16, np.uint32),
            supports=np.zeros(0, np.int64),
            counters=np.zeros(5, np.int64),
        )

    @property
    def node_count(self) -> int:
        return int(self._arrays.counters[_NODE_COUNT])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def get_supports(self, item_count: int) -> Int64Array:
        """Returns a view, which changes with the tree, of the first `item_count` items' counts.

        `item_count` may include items that were never inserted.
        """
        if item_count > len(self._arrays.supports):
            supports = ensure_capacity(self._arrays.supports, item_count)
            self._arrays = self._arrays._replace(supports=supports)
        return self._arrays.supports[:item_count]

    def insert_baskets(
        self,
        baskets: CsrArray,
        item_count: int,
        item_map: UInt32Array = _IDENTITY_MAP,
        weights: Int64Array | None = None,
    ) -> UInt32Array:
        """Inserts `baskets` and returns the leaf of each.

        `item_map` maps their values to item ids, which must be below `item_count`. Without it, the
        values are the item ids. `weights` is the multiplicity of each basket, by default 1.
        """
        self.get_supports(item_count)
        leaves = np.empty(len(baskets.starts) - 1, np.uint32)
        scratch = np.empty((2, min(item_count, len(baskets.values)) + PADDING), np.uint32)
        weights = _UNIT_WEIGHTS if weights is None else weights
        row = 0
        while True:
            row, status = _insert_baskets(
                self._arrays, *baskets, item_map, weights, scratch, leaves, row
            )
            if status == _DONE:
                return leaves
            pending_count = len(leaves) - row
            if status == _NODES_FULL:
                basket_size = int(baskets.starts[row + 1] - baskets.starts[row])
                self._grow_nodes(2 * (basket_size + 2 + pending_count))
            else:
                self._grow_edges(pending_count)

    def remove_baskets(self, leaves: UInt32Array) -> None:
        """Removes one basket for each element of `leaves`."""
        _remove_baskets(self._arrays, leaves)

    def read_baskets(self, leaves: UInt32Array) -> CsrArray:
        """Returns the basket that ends in each of `leaves`, with its items ascending."""
        return CsrArray(*_read_baskets(self._arrays.nodes, leaves))

    def list_leaves(self) -> UInt32Array:
        """Returns every leaf, repeated once for each of its baskets."""
        nodes = self._arrays.nodes
        leaves = np.flatnonzero(nodes["item"] >= _LEAF_FLAG).astype(np.uint32)
        return np.repeat(leaves, nodes["first_child"][leaves])

    def read_paths(
        self, item_map: UInt32Array, max_total_length: int
    ) -> tuple[WeightedRows, UInt32Array]:
        """Returns the weighted paths, each from its leaf to the root, and the leaves.

        Items are mapped through `item_map`, and omitted if they map to `ABSENT`. If none is
        omitted, row `i` belongs to leaf `i`. `max_total_length` is an upper bound on the number of
        items in all the rows.
        """
        counters = self._arrays.counters
        leaf_count = counters[_LEAF_COUNT]
        total_length = min(max_total_length, counters[_TOTAL_PATH_LENGTH])
        paths = WeightedRows(
            np.empty(leaf_count + 1, np.int64),
            np.empty(total_length + PADDING, np.uint32),
            np.empty(leaf_count, np.int64),
        )
        leaves = np.empty(leaf_count + 1, np.uint32)
        # If baskets share most of their nodes, many paths differ only in omitted items.
        is_dense = counters[_TOTAL_PATH_LENGTH] > 2 * self.node_count
        row_by_node = np.zeros(len(self._arrays.nodes) if is_dense else 0, np.uint32)
        row_count = _read_paths(self._arrays, item_map, paths, leaves, row_by_node)
        paths = WeightedRows(paths.starts[: row_count + 1], paths.items, paths.weights[:row_count])
        return paths, leaves[:leaf_count]

    def _grow_nodes(self, min_increase: int) -> None:
        """Extends `nodes` by a small step, within a buffer that grows by large steps.

        The allocation cursor eventually writes to all of `nodes`, whereas the rest of the buffer
        is never written and so is not resident.
        """
        nodes = self._arrays.nodes
        if len(nodes) > _MAX_NODE_CAPACITY:
            raise LimitError("the window's tree has passed 3 billion nodes", "memory")
        capacity = len(nodes) + max(min_increase, len(nodes) // 32)
        buffer = nodes if nodes.base is None else nodes.base
        self._arrays = self._arrays._replace(nodes=ensure_capacity(buffer, capacity)[:capacity])

    def _grow_edges(self, pending_count: int) -> None:
        old_edges = self._arrays.edges
        capacity = max(2 * len(old_edges), 1 << min(pending_count, 1 << 16).bit_length())
        self._arrays = self._arrays._replace(edges=np.zeros(capacity, np.uint32))
        _rehash_edges(self._arrays, old_edges)


class Tidlist:
    """A queue with the leaf of each basket in a sliding window, oldest first."""

    def __init__(self, leaves: UInt32Array | None = None) -> None:
        self._buffer = np.empty(0, np.uint32) if leaves is None else leaves
        self._start = 0
        self._end = len(self._buffer)

    @property
    def leaves(self) -> UInt32Array:
        return self._buffer[self._start : self._end]

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes

    def append(self, leaves: UInt32Array) -> None:
        if self._end + len(leaves) > len(self._buffer):
            old_leaves = self.leaves
            self._buffer = np.empty((len(old_leaves) + len(leaves)) * 9 // 8 + 64, np.uint32)
            self._buffer[: len(old_leaves)] = old_leaves
            self._start = 0
            self._end = len(old_leaves)
        self._buffer[self._end : self._end + len(leaves)] = leaves
        self._end += len(leaves)

    def pop_oldest(self, count: int) -> UInt32Array:
        """Removes and returns the `count` oldest leaves."""
        self._start += count
        return self._buffer[self._start - count : self._start]

    def retain_oldest(self, keep: BoolArray) -> UInt32Array:
        """Filters the `len(keep)` oldest leaves by the mask `keep`. Returns the removed leaves."""
        oldest = self.pop_oldest(len(keep))
        removed = oldest[~keep]
        retained = oldest[keep]
        self._start -= len(retained)
        self.leaves[: len(retained)] = retained
        return removed


@inline
def _hash_edge(tree: _TreeArrays, parent: int, item: int) -> int:
    """Returns the slot at which probing for this edge starts."""
    return mix_hash(np.int64(parent) << 32 | np.int64(item)) & len(tree.edges) - 1  # type: ignore[arg-type]


@inline
def _find_edge_slot(tree: _TreeArrays, parent: int, item: int) -> int:
    """Returns the slot that contains this edge, or else the empty slot where it belongs."""
    nodes = tree.nodes
    edges = tree.edges
    slot = _hash_edge(tree, parent, item)
    while edges[slot] and (nodes[edges[slot]].parent != parent or nodes[edges[slot]].item != item):
        slot = slot + 1 & len(edges) - 1
    return slot


@inline
def _get_or_create_child(tree: _TreeArrays, parent: int, item: int) -> int:
    nodes = tree.nodes
    counters = tree.counters
    first_child = nodes[parent].first_child
    slot = 0
    if first_child and nodes[first_child].item == item:
        return int(first_child)
    if nodes[parent].child_count:
        slot = _find_edge_slot(tree, parent, item)
        if tree.edges[slot]:
            return int(tree.edges[slot])
    nodes[parent].child_count += 1
    # Next-fit allocation: baskets are evicted in insertion order, so the nodes of a path stay
    # adjacent. A free list would fragment them further with every slide.
    node = counters[_ALLOCATION_CURSOR] + 1
    while node == len(nodes) or nodes[node].child_count or nodes[node].item >= _LEAF_FLAG:
        node = 1 if node == len(nodes) else node + 1
    counters[_ALLOCATION_CURSOR] = node
    nodes[node].parent = parent
    nodes[node].item = item
    nodes[node].first_child = 0
    counters[_NODE_COUNT] += 1
    if first_child:
        tree.edges[slot] = node
        counters[_EDGE_COUNT] += 1
    else:
        nodes[parent].first_child = node
    return int(node)


@inline
def _get_leaf_weight(tree: _TreeArrays, leaf: int) -> int:
    return np.int64(tree.nodes[leaf].child_count) << 32 | np.int64(tree.nodes[leaf].first_child)  # type: ignore[return-value]


@inline
def _set_leaf_weight(tree: _TreeArrays, leaf: int, weight: int) -> None:
    tree.nodes[leaf].child_count = weight >> 32
    tree.nodes[leaf].first_child = weight & 0xFFFFFFFF


@inline
def _prefetch_path(
    tree: _TreeArrays, items: UInt32Array, start: int, end: int, item_map: UInt32Array
) -> None:
    """Prefetches the second edge of a short basket's path, the first that is rarely cached."""
    first_item = np.uint32(ABSENT)
    second_item = np.uint32(ABSENT)
    for index in range(start, end if end - start <= PADDING else start):
        item = item_map[items[np.uint64(index)]] if len(item_map) else items[np.uint64(index)]
        second_item = min(second_item, max(first_item, item))
        first_item = min(first_item, item)
    first_node = tree.edges[_find_edge_slot(tree, 0, first_item)]  # type: ignore[arg-type]
    prefetch(tree.edges, _hash_edge(tree, first_node, second_item))  # type: ignore[arg-type]
    prefetch(tree.nodes, tree.nodes[first_node].first_child)


@kernel
def _insert_baskets(
    tree: _TreeArrays,
    starts: Int64Array,
    items: UInt32Array,
    item_map: UInt32Array,
    weights: Int64Array,
    scratch: UInt32Array,
    leaves: UInt32Array,
    row: int,
) -> tuple[int, int]:
    """Inserts the baskets from `row` on. Returns the first row not inserted, and a status code."""
    basket = scratch[0]
    path = scratch[1]
    counters = tree.counters
    while row < len(leaves):
        start = starts[row]
        size = starts[row + 1] - starts[row]
        if counters[_NODE_COUNT] + size + 2 > len(tree.nodes) * 7 // 8:
            return row, _NODES_FULL
        if 2 * counters[_EDGE_COUNT] >= len(tree.edges):
            return row, _EDGES_FULL
        prefetch_row = min(row + 4, len(leaves) - 1)
        _prefetch_path(tree, items, starts[prefetch_row], starts[prefetch_row + 1], item_map)
        weight = weights[row] if len(weights) else 1
        for index in range(size):
            item = items[np.uint64(start + index)]
            item = item_map[item] if len(item_map) else item
            basket[index] = item
            tree.supports[item] += weight
        sort_descending(basket, size, path, 0)
        node = np.uint32(0)
        for index in range(size, -1, -1):
            item = path[np.uint64(index - 1)] if index else np.uint32(_LEAF_FLAG + size)
            node = np.uint32(_get_or_create_child(tree, node, item))  # type: ignore[arg-type]
        leaves[row] = node
        old_weight = _get_leaf_weight(tree, leaves[row])
        _set_leaf_weight(tree, leaves[row], old_weight + weight)
        counters[_LEAF_COUNT] += old_weight == 0
        counters[_TOTAL_PATH_LENGTH] += size * (old_weight == 0)
        row += 1
    return row, _DONE


@inline
def _free_node(tree: _TreeArrays, node: int) -> None:
    nodes = tree.nodes
    edges = tree.edges
    slot_mask = len(tree.edges) - 1
    parent = nodes[node].parent
    nodes[parent].child_count -= 1
    if nodes[parent].first_child == node:
        nodes[parent].first_child = 0
    else:
        # Backward-shift deletion, so that no tombstones accumulate.
        empty_slot = _find_edge_slot(tree, parent, nodes[node].item)
        slot = empty_slot + 1 & slot_mask
        while edges[slot]:
            hash_slot = _hash_edge(tree, nodes[edges[slot]].parent, nodes[edges[slot]].item)
            if slot - hash_slot & slot_mask >= slot - empty_slot & slot_mask:
                edges[empty_slot] = edges[slot]
                empty_slot = slot
            slot = slot + 1 & slot_mask
        edges[empty_slot] = 0
        tree.counters[_EDGE_COUNT] -= 1
    nodes[node].item = 0
    tree.counters[_NODE_COUNT] -= 1


@kernel
def _remove_baskets(tree: _TreeArrays, leaves: UInt32Array) -> None:
    nodes = tree.nodes
    for index in range(len(leaves)):
        node = leaves[index]
        prefetch(nodes, leaves[min(index + 8, len(leaves) - 1)])
        weight = _get_leaf_weight(tree, node) - 1
        _set_leaf_weight(tree, node, weight)
        tree.counters[_LEAF_COUNT] -= weight == 0
        size = nodes[node].item - _LEAF_FLAG
        tree.counters[_TOTAL_PATH_LENGTH] -= size * (weight == 0)
        is_unused = weight == 0
        for parent_depth in range(size, -1, -1):
            parent = nodes[node].parent
            if is_unused:
                _free_node(tree, node)
                is_unused = nodes[parent].child_count == 0
            if parent_depth:
                tree.supports[nodes[parent].item] -= 1
            node = parent


@kernel
def _rehash_edges(tree: _TreeArrays, old_edges: UInt32Array) -> None:
    for slot in range(len(old_edges)):
        node = old_edges[slot]
        if node:
            tree.edges[_find_edge_slot(tree, tree.nodes[node].parent, tree.nodes[node].item)] = node


@kernel
def _read_paths(
    tree: _TreeArrays,
    item_map: UInt32Array,
    paths: WeightedRows,
    leaves: UInt32Array,
    row_by_node: UInt32Array,
) -> int:
    """Fills `paths` and `leaves`, and returns the number of rows.

    If `row_by_node` is not empty, it must contain a zero for each node. Paths that diverge only
    below their last mapped item are then merged into one row.
    """
    nodes = tree.nodes
    leaf_count = 0
    row_count = 0
    end = 0
    for index in range(len(nodes)):
        leaves[np.uint64(leaf_count)] = index
        leaf_count += nodes[index].item >= _LEAF_FLAG
    paths.starts[0] = 0
    for index in range(leaf_count):
        prefetch(nodes, leaves[min(index + 8, leaf_count - 1)])
        node = nodes[leaves[index]].parent
        size = nodes[leaves[index]].item - _LEAF_FLAG
        if len(row_by_node):
            while size and item_map[nodes[node].item] == ABSENT:
                node = nodes[node].parent
                size = size - 1
            if row_by_node[node]:
                paths.weights[row_by_node[node] - 1] += _get_leaf_weight(tree, leaves[index])
                continue
            row_by_node[node] = row_count + 1
        for _ in range(size):
            item = item_map[nodes[node].item]
            paths.items[np.uint64(end)] = item
            end += item != ABSENT
            node = nodes[node].parent
        paths.weights[row_count] = _get_leaf_weight(tree, leaves[index])
        paths.starts[row_count + 1] = end
        row_count += 1
    return row_count


@kernel
def _read_baskets(nodes: Array, leaves: UInt32Array) -> tuple[Int64Array, UInt32Array]:
    starts = np.zeros(len(leaves) + 1, np.int64)
    for row in range(len(leaves)):
        starts[row + 1] = starts[row] + nodes[leaves[row]].item - _LEAF_FLAG
    items = np.empty(starts[-1], np.uint32)
    for row in range(len(leaves)):
        prefetch(nodes, leaves[min(row + 8, len(leaves) - 1)])
        node = nodes[leaves[row]].parent
        for index in range(starts[row + 1] - 1, starts[row] - 1, -1):
            item = nodes[node].item
            node = nodes[node].parent
            items[np.uint64(index)] = item
    return starts, items
