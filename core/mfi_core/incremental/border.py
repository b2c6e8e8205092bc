"""The tracked itemsets and their negative border, with the count of each.

The itemsets form a set-enumeration tree:

- A *node* is an itemset whose count has reached `tracking_min_count`, which is at most the mining
  threshold. Node 0 is the empty set. A node is never removed.
- A node's *rank* is its index among its siblings, in order of creation. An item's rank is that of
  its node under the root, and itemsets are stored as item ranks.
- A *candidate* is the union of a node and a sibling of lower rank. Each node has a *row* with the
  counts of its candidates, unless its size is `max_size`.
- A candidate whose count reaches `tracking_min_count` is *promoted* to a child of the row's node.

Every itemset thus has exactly one position, no global order of items is needed, and a promotion
moves nothing.
"""

from typing import NamedTuple

import numpy as np

from mfi_core.arrays import ABSENT, Array, Int64Array, UInt32Array
from mfi_core.incremental.inverted_index import IndexArrays
from mfi_core.jit.intrinsics import PADDING, clear_lowest_bit, count_trailing_zeros
from mfi_core.jit.kernel import inline, kernel

MAX_TRACKED_SIZE = 24
"""A larger frequent itemset has too many subsets to track."""

# Status codes of a promotion.
DONE, PAUSED, TOO_DENSE, NODES_FULL, CANDIDATES_FULL, SCRATCH_FULL = range(6)

_NODE = np.dtype([(name, np.uint32) for name in ("row_offset", "rank")], align=True)
_NODE_LINKS = np.dtype(
    [(name, np.uint32) for name in ("parent", "children_offset", "child_count", "is_queued")],
    align=True,
)
_STATE_FIELDS = (
    "tracking_min_count",
    "node_count",
    # The used lengths of `candidate_counts`, `children` and `queue`.
    "candidate_count",
    "children_length",
    "queue_length",
    # Whether an item without a node may have reached `tracking_min_count`.
    "has_new_items",
    # The highest id of an item that has a node.
    "max_item_id",
    # The work that a promotion kernel may still do before it returns `PAUSED`.
    "remaining_steps",
    "max_size",
)
_STATE = np.dtype([(name, np.int64) for name in _STATE_FIELDS], align=True)


class NegativeBorder(NamedTuple):
    nodes: Array
    links: Array
    counts: Array
    itemset_starts: Int64Array
    itemset_ranks: UInt32Array
    """A node's itemset is `itemset_ranks[itemset_starts[node] : itemset_starts[node + 1]]`."""
    children: UInt32Array
    """A node's children are contiguous, in a block whose capacity is a power of two."""
    candidate_counts: Array
    """A candidate's count, or `~node` once it is promoted. Unused elements are 0."""
    queue: UInt32Array
    """The nodes whose rows may contain a count of at least `tracking_min_count`."""
    rank_by_item: UInt32Array
    """The rank of each item id, or `ABSENT` if the item has no node."""
    item_by_rank: UInt32Array
    state: Array


def create_border(tracking_min_count: int, max_size: int) -> NegativeBorder:
    """Returns a border that contains only the root."""
    state = np.zeros(1, _STATE)
    state["tracking_min_count"] = tracking_min_count
    state["node_count"] = 1
    state["has_new_items"] = 1
    state["max_size"] = max_size
    empty = np.zeros(0, np.uint32)
    return NegativeBorder(
        nodes=np.zeros(1, _NODE),
        links=np.zeros(1, _NODE_LINKS),
        counts=np.zeros(1, np.int32),
        itemset_starts=np.zeros(2, np.int64),
        itemset_ranks=empty,
        children=empty,
        candidate_counts=np.zeros(0, np.int32),
        queue=empty,
        rank_by_item=empty,
        item_by_rank=empty,
        state=state,
    )


@inline
def get_child(border: NegativeBorder, node: int, rank: int) -> int:
    return int(border.children[border.links[node].children_offset + rank])


@inline
def get_last_item_rank(border: NegativeBorder, node: int) -> int:
    """Returns the rank of the item that `node` adds to its parent."""
    return int(border.itemset_ranks[border.itemset_starts[node + 1] - 1])


@inline
def get_itemset_size(border: NegativeBorder, node: int) -> int:
    return int(border.itemset_starts[node + 1] - border.itemset_starts[node])


@inline
def has_row(border: NegativeBorder, node: int) -> bool:
    return bool(get_itemset_size(border, node) < border.state[0].max_size)


@inline
def check_capacity(border: NegativeBorder, count: int, parent: int) -> int:
    """Returns `DONE` if `parent` can have `count` more children, or else the reason why not."""
    state = border.state[0]
    first_rank = np.int64(border.links[parent].child_count)
    size = get_itemset_size(border, parent) + 1
    candidate_count = (count * first_rank + count * (count - 1) // 2) * (size < state.max_size)
    ranks_length = border.itemset_starts[state.node_count] + count * size
    status = DONE
    if size > MAX_TRACKED_SIZE:
        status = TOO_DENSE
    elif state.candidate_count + candidate_count >= len(border.candidate_counts):
        status = CANDIDATES_FULL
    elif (
        state.node_count + count > len(border.nodes)
        or state.children_length + 2 * (first_rank + count) > len(border.children)
        or ranks_length + PADDING > len(border.itemset_ranks)
    ):
        status = NODES_FULL
    return status


@inline
def create_node(border: NegativeBorder, parent: int, rank: int, item_rank: int, count: int) -> int:
    """Returns a new node for `parent` plus one item, without counting its row or linking it."""
    state = border.state[0]
    starts = border.itemset_starts
    node = state.node_count
    size = get_itemset_size(border, parent)
    border.nodes[node].row_offset = state.candidate_count
    border.nodes[node].rank = rank
    links = border.links[node]
    links.parent = parent
    links.child_count = 0
    links.is_queued = 0
    border.counts[node] = count
    for step in range(size):
        border.itemset_ranks[starts[node] + step] = border.itemset_ranks[starts[parent] + step]
    border.itemset_ranks[starts[node] + size] = item_rank
    starts[node + 1] = starts[node] + size + 1
    state.node_count += 1
    state.candidate_count += rank * has_row(border, node)
    return int(node)


@inline
def add_child(border: NegativeBorder, parent: int, node: int, expected_count: int) -> None:
    """Links `node` to `parent`. A first child reserves a block for `expected_count` children."""
    state = border.state[0]
    links = border.links[parent]
    count: int = np.int64(links.child_count)  # type: ignore[assignment]
    if not count or (count & count - 1 == 0 and count >= expected_count):
        capacity = 1
        while capacity < max(count + 1, expected_count):
            capacity *= 2
        for rank in range(count):
            child = border.children[links.children_offset + rank]
            border.children[state.children_length + rank] = child
        links.children_offset = state.children_length
        state.children_length += capacity
    border.children[links.children_offset + count] = node
    links.child_count += 1


@kernel
def update_counts(
    border: NegativeBorder,
    index: IndexArrays,
    supports: Int64Array,
    slots: Int64Array,
    delta: int,
    scratch: UInt32Array,
    remaining_steps: int,
) -> int:
    """Adds `delta` to every node and candidate that the basket in each of `slots` contains.

    Each of those takes one step. Stops after `remaining_steps`, and returns the number of baskets
    processed.
    """
    # A breadth-first queue of the nodes that the basket contains, in groups of siblings.
    matches = scratch[0]
    ranks = scratch[1]
    group_ends = scratch[2]
    state = border.state[0]
    processed_count = 0
    while processed_count < len(slots) and remaining_steps > 0:
        slot = slots[processed_count]
        match_count = 0
        for position in range(index.starts[slot], index.starts[slot + 1]):
            item = index.items[np.uint64(position)]
            if border.rank_by_item[item] != ABSENT:
                matches[match_count] = get_child(border, 0, border.rank_by_item[item])
                match_count += 1
            elif supports[item] >= state.tracking_min_count:
                state.has_new_items = 1
        _update_siblings(border, matches, ranks, 0, match_count, delta, state.max_size > 1)
        group_start = 0
        group = 0
        group_count = int(match_count > 1 and state.max_size > 1)
        group_ends[0] = match_count
        while group < group_count:
            group_end: int = np.int64(group_ends[group])  # type: ignore[assignment]
            children_have_rows = get_itemset_size(border, matches[group_start]) + 1 < state.max_size
            for member in range(group_start + 1, group_end):
                end = _update_row(border, matches, ranks, group_start, member, match_count, delta)
                _update_siblings(
                    border, matches, ranks, match_count, end, delta, children_have_rows
                )
                end = end if children_have_rows else match_count
                group_ends[group_count] = end
                group_count += end - match_count > 1
                match_count = end if end - match_count > 1 else match_count
            remaining_steps -= (group_end - group_start) * (group_end - group_start) // 2 + 1
            group_start = group_end
            group = group + 1
        processed_count += 1
    return processed_count


@inline
def _update_row(
    border: NegativeBorder,
    matches: UInt32Array,
    ranks: UInt32Array,
    group_start: int,
    member: int,
    match_count: int,
    delta: int,
) -> int:
    """Updates the candidates of `matches[member]` with the earlier members of its group.

    Appends the promoted ones to `matches`, and returns the new `match_count`.
    """
    candidate_counts = border.candidate_counts
    row_offset = border.nodes[matches[member]].row_offset
    tracking_min_count = border.state[0].tracking_min_count
    needs_promotion = False
    for block_start in range(group_start, member, 62):
        # Collecting the promoted candidates in a bit mask lets the row's cache misses overlap.
        promoted_mask = 0
        for sibling in range(block_start, min(block_start + 62, member)):
            position = np.uint64(row_offset + ranks[np.uint64(sibling)])
            count = candidate_counts[position]
            promoted_mask |= np.int64(count < 0) << sibling - block_start  # type: ignore[assignment]
            candidate_counts[position] = count + delta * (count >= 0)
            needs_promotion |= count == tracking_min_count - 1
        while promoted_mask:
            rank = ranks[np.uint64(block_start + count_trailing_zeros(promoted_mask))]
            matches[np.uint64(match_count)] = ~candidate_counts[np.uint64(row_offset + rank)]
            promoted_mask = clear_lowest_bit(promoted_mask)
            match_count = match_count + 1
    if needs_promotion and delta > 0:
        _enqueue_node(border, matches[member])
    return match_count


@inline
def _update_siblings(
    border: NegativeBorder,
    matches: UInt32Array,
    ranks: UInt32Array,
    start: int,
    end: int,
    delta: int,
    sort_by_rank: bool,
) -> None:
    """Adds `delta` to the nodes `matches[start:end]`, and writes their `ranks`.

    Updating their rows requires `sort_by_rank`. Insertion sort suits them, being nearly sorted.
    """
    for position in range(start, end):
        node = matches[np.uint64(position)]
        target = position
        rank = border.nodes[node].rank
        border.counts[node] += delta
        while sort_by_rank and target > start and ranks[np.uint64(target - 1)] > rank:
            matches[target] = matches[target - 1]
            ranks[target] = ranks[target - 1]
            target -= 1
        matches[np.uint64(target)] = node
        ranks[np.uint64(target)] = rank


@inline
def _enqueue_node(border: NegativeBorder, node: int) -> None:
    if not border.links[node].is_queued:
        border.links[node].is_queued = 1
        border.queue[border.state[0].queue_length] = node
        border.state[0].queue_length += 1
