"""Extracts the maximal, the closed or all frequent itemsets from the border's counts.

Every subset of a frequent itemset is a node, so it can be found by the sum of its items' hashes.
"""

from typing import NamedTuple

import numpy as np

from mfi_core.arrays import Array, Int64Array, UInt32Array
from mfi_core.hashing import find_slot, hash_item
from mfi_core.incremental.border import NegativeBorder
from mfi_core.jit.intrinsics import PADDING, copy_vector, prefetch
from mfi_core.jit.kernel import allocating_routine, inline, kernel

MAXIMAL, CLOSED, ALL = range(3)
_INFREQUENT_FLAG = 1 << 30
_PREFETCH_DISTANCE = 16


class SubsetIndex(NamedTuple):
    hashes: Int64Array
    """The sum of the item hashes of each node."""
    table: UInt32Array
    """A hash table from that sum to the node."""
    superset_counts: Array
    """For each node, the number of frequent itemsets that extend it by one item, plus
    `_INFREQUENT_FLAG` if it was infrequent in the last extraction. It is 0 for a maximal itemset.
    """


def create_subset_index(node_capacity: int) -> SubsetIndex:
    return SubsetIndex(
        hashes=np.empty(node_capacity, np.int64),
        table=np.zeros(1 << (2 * node_capacity).bit_length(), np.uint32),
        superset_counts=np.full(node_capacity, _INFREQUENT_FLAG, np.int32),
    )


@kernel
def index_nodes(border: NegativeBorder, subsets: SubsetIndex, first_node: int, seed: int) -> bool:
    """Adds the nodes from `first_node` on to `subsets`. Returns False on a hash collision."""
    hashes = subsets.hashes
    node_count = border.state[0].node_count
    are_distinct = True
    hashes[0] = 0
    for node in range(first_node, node_count):
        item_rank = np.int64(border.itemset_ranks[border.itemset_starts[node + 1] - 1])
        hashes[node] = hashes[border.links[node].parent] + hash_item(item_rank, seed)  # type: ignore[arg-type]
    for node in range(first_node, node_count):
        later_hash = hashes[min(node + _PREFETCH_DISTANCE, node_count - 1)]
        prefetch(subsets.table, later_hash & len(subsets.table) - 1)
        slot = find_slot(subsets.table, subsets.hashes, hashes[node])
        are_distinct &= subsets.table[slot] == 0
        subsets.table[slot] = node
    return are_distinct


@kernel
def extract_itemsets(
    border: NegativeBorder, subsets: SubsetIndex, min_count: int, target: int, seed: int
) -> tuple[Int64Array, UInt32Array, Int64Array, int]:
    """Returns the starts, item ranks and counts of the `target` itemsets, and the number of nodes
    that are frequent at `min_count`.
    """
    counts = border.counts
    superset_counts = subsets.superset_counts
    starts = border.itemset_starts
    nodes = np.empty(border.state[0].node_count, np.uint32)
    # Only the nodes that crossed `min_count` since the last extraction update their subsets.
    changed_count = 0
    frequent_count = 0
    for node in range(1, len(nodes)):
        nodes[np.uint64(changed_count)] = node
        changed_count += (counts[node] >= min_count) != (superset_counts[node] < _INFREQUENT_FLAG)
        frequent_count += counts[node] >= min_count
    for node in nodes[:changed_count]:
        delta = 1 if counts[node] >= min_count else -1
        superset_counts[node] -= delta * _INFREQUENT_FLAG
        for member in range(starts[node], starts[node + 1]):
            superset_counts[_find_subset(border, subsets, node, member, seed)] += delta
    if target == MAXIMAL:
        is_excluded = superset_counts
    else:
        is_excluded = (counts[: len(nodes)] < min_count).astype(np.int32)
    for node in range(1, len(nodes) if target == CLOSED else 0):
        for member in range(starts[node], starts[node + 1] if counts[node] >= min_count else 0):
            subset = _find_subset(border, subsets, node, member, seed)
            is_excluded[subset] |= counts[subset] == counts[node]
    result_count = 0
    for node in range(1, len(nodes)):
        nodes[np.uint64(result_count)] = node
        result_count += is_excluded[node] == 0
    return (*_copy_itemsets(border, nodes[:result_count]), frequent_count)


@inline
def _find_subset(
    border: NegativeBorder, subsets: SubsetIndex, node: int, member: int, seed: int
) -> int:
    """Returns the node that is `node` without `itemset_ranks[member]`: 0 for a single item."""
    if member == border.itemset_starts[node + 1] - 1:
        return int(border.links[node].parent)
    key = subsets.hashes[node] - hash_item(np.int64(border.itemset_ranks[member]), seed)  # type: ignore[arg-type]
    return int(subsets.table[find_slot(subsets.table, subsets.hashes, key)])


@allocating_routine
def _copy_itemsets(
    border: NegativeBorder, nodes: UInt32Array
) -> tuple[Int64Array, UInt32Array, Int64Array]:
    source_starts = border.itemset_starts
    starts = np.zeros(len(nodes) + 1, np.int64)
    counts = np.empty(len(nodes), np.int64)
    for row in range(len(nodes)):
        node = nodes[row]
        starts[row + 1] = starts[row] + source_starts[node + 1] - source_starts[node]
        counts[row] = border.counts[node]
    ranks = np.empty(starts[-1] + PADDING, np.uint32)
    for row in range(len(nodes)):
        for step in range(0, starts[row + 1] - starts[row], PADDING):
            source = source_starts[nodes[row]] + step
            copy_vector(ranks, starts[row] + step, border.itemset_ranks, source)
    return starts, ranks[: starts[-1]], counts
