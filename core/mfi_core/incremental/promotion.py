"""Promotion of the candidates that have reached `tracking_min_count`. `border` defines the terms.

The row of a new node is counted on its *cover*, the baskets that contain its itemset. The nodes
below it are counted on bitmaps over that cover, as in Eclat. The initial build is the same
procedure: it promotes each frequent item in turn.
"""

from typing import NamedTuple

import numpy as np

from mfi_core.arrays import ABSENT, Array, Int64Array, UInt32Array, shell_sort_descending
from mfi_core.incremental.border import (
    DONE,
    PAUSED,
    SCRATCH_FULL,
    NegativeBorder,
    add_child,
    check_capacity,
    create_node,
    get_child,
    get_last_item_rank,
    has_row,
)
from mfi_core.incremental.inverted_index import IndexArrays, compute_signature, find_matching_slots
from mfi_core.jit.intrinsics import PADDING, copy_vector, count_less, popcount, prefetch
from mfi_core.jit.kernel import inline, kernel, routine

_PREFETCH_DISTANCE = 8
# The columns of `PromotionScratch.stack`: a node, the rank of its next child to count, and the
# offset of its children's bitmaps.
_FRAME_NODE, _FRAME_NEXT_RANK, _FRAME_BITMAPS = range(3)


class PromotionScratch(NamedTuple):
    item_codes: UInt32Array
    """A temporary code for each item id, and one for the terminator. All `ABSENT` between uses."""
    cover_slots: UInt32Array
    cover_items: UInt32Array
    """The items of the cover. Each basket ends in the terminator `len(item_codes) - 1`."""
    frequent_ranks: UInt32Array
    """The ranks of the candidates to promote, in the row that was counted last."""
    bitmaps: Int64Array
    stack: Array


@kernel
def promote_candidates(
    border: NegativeBorder,
    index: IndexArrays,
    new_items: Int64Array,
    supports: Int64Array,
    scratch: PromotionScratch,
) -> int:
    """Promotes `new_items`, then the candidates of all queued nodes. Returns a status code.

    After any status but `DONE`, a later call with the same arguments resumes the work.
    """
    state = border.state[0]
    candidate_counts = border.candidate_counts
    status = DONE
    for item in new_items:
        if status == DONE and border.rank_by_item[item] == ABSENT:
            rank = border.links[0].child_count
            border.item_by_rank[rank] = item
            status = _promote_candidate(border, index, 0, rank, supports[item], scratch)
            border.rank_by_item[item] = rank if status == DONE else ABSENT
            state.max_item_id = max(state.max_item_id, item)
    while status == DONE and state.queue_length:
        node = border.queue[state.queue_length - 1]
        row_offset = np.int64(border.nodes[node].row_offset)
        row_size = np.int64(border.nodes[node].rank) * has_row(border, node)
        max_count = np.int32(0)
        for rank in range(row_size):
            max_count = max(max_count, candidate_counts[np.uint64(row_offset + rank)])
        for rank in range(row_size if max_count >= state.tracking_min_count else 0):
            count = candidate_counts[np.uint64(row_offset + rank)]
            if count >= state.tracking_min_count and status == DONE:
                sibling = get_child(border, border.links[node].parent, rank)
                item_rank = get_last_item_rank(border, sibling)
                child = state.node_count
                status = _promote_candidate(border, index, node, item_rank, count, scratch)
                if status == DONE:
                    candidate_counts[row_offset + rank] = ~child
        if status == DONE:
            border.links[node].is_queued = 0
            state.queue_length -= 1
    return status


@routine
def _promote_candidate(
    border: NegativeBorder,
    index: IndexArrays,
    parent: int,
    item_rank: int,
    count: int,
    scratch: PromotionScratch,
) -> int:
    """Adds a child to `parent`, with its subtree. Rolls back unless the status is `DONE`."""
    state = border.state[0]
    old_node_count = state.node_count
    old_candidate_count = state.candidate_count
    old_children_length = state.children_length
    status = check_capacity(border, 1, parent) if state.remaining_steps > 0 else PAUSED
    if status == DONE:
        node = create_node(border, parent, border.links[parent].child_count, item_rank, count)
        if border.nodes[node].rank and has_row(border, node):
            cover_length, frequent_count = _count_row(border, index, node, scratch)
            if cover_length >= 0:
                status = _build_subtree(border, node, cover_length, frequent_count, scratch)
            else:
                status = SCRATCH_FULL
        status = check_capacity(border, 0, parent) if status == DONE else status
        if status == DONE:
            add_child(border, parent, node, 1)
        else:
            border.candidate_counts[old_candidate_count : state.candidate_count] = 0
            state.node_count = old_node_count
            state.candidate_count = old_candidate_count
            state.children_length = old_children_length
    return status


@inline
def _get_child_item(border: NegativeBorder, node: int, rank: int) -> int:
    """Returns the id of the item that the child of this `rank` adds to `node`."""
    return border.item_by_rank[get_last_item_rank(border, get_child(border, node, rank))]  # type: ignore[no-any-return]


@routine
def _count_row(
    border: NegativeBorder, index: IndexArrays, node: int, scratch: PromotionScratch
) -> tuple[int, int]:
    """Counts the candidates of a new node on its cover.

    Returns the used lengths of `scratch.cover_items` (-1 if it is too small) and of
    `scratch.frequent_ranks`.
    """
    state = border.state[0]
    parent = border.links[node].parent
    candidate_counts = border.candidate_counts
    row_offset = np.int64(border.nodes[node].row_offset)
    row_size = border.nodes[node].rank
    sibling_ranks = scratch.item_codes if parent else border.rank_by_item
    max_item_id = 0 if parent else state.max_item_id
    for rank in range(row_size if parent else 0):
        item = _get_child_item(border, parent, rank)
        sibling_ranks[item] = rank
        max_item_id = max(max_item_id, np.int64(item))
    cover_length = _copy_cover(border, index, node, max_item_id, scratch)
    frequent_count = 0
    tracking_min_count = np.int32(state.tracking_min_count)
    for position in range(cover_length):
        # Items of no sibling are counted in the unused element after the row, to avoid a branch.
        rank = min(sibling_ranks[scratch.cover_items[np.uint64(position)]], row_size)
        candidate_counts[np.uint64(row_offset + rank)] += 1
        if candidate_counts[np.uint64(row_offset + rank)] == tracking_min_count and rank < row_size:
            scratch.frequent_ranks[frequent_count] = rank
            frequent_count += 1
    candidate_counts[row_offset + row_size] = 0
    for rank in range(row_size if parent else 0):
        sibling_ranks[_get_child_item(border, parent, rank)] = ABSENT
    state.remaining_steps -= cover_length + row_size
    return cover_length, frequent_count


@inline
def _copy_cover(
    border: NegativeBorder,
    index: IndexArrays,
    node: int,
    max_item_id: int,
    scratch: PromotionScratch,
) -> int:
    """Copies the items up to `max_item_id` of the cover of `node` to `scratch.cover_items`.

    Returns the length written, or -1 if the array is too small.
    """
    starts = index.starts
    slots = scratch.cover_slots
    cover_items = scratch.cover_items
    slot_count = _find_cover_candidates(border, index, node, slots)
    length = 0
    # The posting list of a single item has no false positives, so it needs no verification.
    first_member = border.itemset_starts[node] + (border.links[node].parent == 0)
    for row in range(slot_count):
        far_slot = slots[np.uint64(min(row + 2 * _PREFETCH_DISTANCE, slot_count - 1))]
        near_slot = slots[np.uint64(min(row + _PREFETCH_DISTANCE, slot_count - 1))]
        prefetch(starts, far_slot)
        prefetch(index.items, starts[near_slot])
        start = starts[slots[row]]
        end = starts[np.uint32(slots[row] + 1)]
        if length + end - start + PADDING >= len(cover_items):
            length = -1
            break
        contains_itemset = True
        for member in range(first_member, border.itemset_starts[node + 1]):
            item = border.item_by_rank[border.itemset_ranks[np.uint64(member)]]
            position = start + _count_items_below(index.items, start, end, np.int64(item))  # type: ignore[arg-type]
            contains_itemset &= (position < end) & (index.items[np.uint64(position)] == item)
        size = (
            _count_items_below(index.items, start, end, max_item_id + 1) if contains_itemset else 0
        )
        copy_vector(cover_items, length, index.items, start)
        for step in range(PADDING, size, PADDING):
            copy_vector(cover_items, length + step, index.items, start + step)
        cover_items[np.uint64(length + size)] = len(scratch.item_codes) - 1
        length += size + (size > 0)
    return length


@inline
def _count_items_below(items: UInt32Array, start: int, end: int, item: int) -> int:
    """Returns how many of the ascending `items[start:end]` are less than `item`."""
    position = start
    while end - position > PADDING and items[np.uint64(position + PADDING - 1)] < item:
        position += PADDING
    return position - start + count_less(items, position, end - position, item)


@inline
def _find_cover_candidates(
    border: NegativeBorder, index: IndexArrays, node: int, slots: UInt32Array
) -> int:
    """Writes a superset of the cover of `node` to `slots`, and returns its size.

    These are the slots of the node's rarest item whose signatures match the other items.
    """
    posting_lists = index.posting_lists
    signature = 0
    rarest_item = border.item_by_rank[get_last_item_rank(border, node)]
    for member in range(border.itemset_starts[node], border.itemset_starts[node + 1]):
        item = border.item_by_rank[border.itemset_ranks[member]]
        signature |= compute_signature(np.int64(item))  # type: ignore[arg-type]
        if posting_lists[item].size < posting_lists[rarest_item].size:
            rarest_item = item
    border.state[0].remaining_steps -= posting_lists[rarest_item].size
    return find_matching_slots(index, rarest_item, signature, slots)


@inline
def _create_children(border: NegativeBorder, node: int, ranks: UInt32Array, count: int) -> int:
    """Promotes the candidates `ranks[:count]` of a node that has no children. Returns a status."""
    row_offset = np.int64(border.nodes[node].row_offset)
    parent = border.links[node].parent
    status = check_capacity(border, count, node) if count else DONE
    for child_rank in range(count if status == DONE else 0):
        item_rank = get_last_item_rank(border, get_child(border, parent, ranks[child_rank]))
        position = row_offset + ranks[child_rank]
        child = create_node(border, node, child_rank, item_rank, border.candidate_counts[position])
        add_child(border, node, child, count)
        border.candidate_counts[position] = ~child
    return status


@inline
def _build_bitmaps(
    border: NegativeBorder, node: int, cover_length: int, scratch: PromotionScratch
) -> int:
    """Builds a bitmap for each child of `node`, over the baskets that contain any child.

    Returns the number of words in a bitmap, or -1 if `scratch.bitmaps` is too small.
    """
    codes = scratch.item_codes
    cover_items = scratch.cover_items
    bitmaps = scratch.bitmaps
    child_count = border.links[node].child_count
    terminator = child_count
    for rank in range(child_count):
        codes[_get_child_item(border, node, rank)] = rank
    codes[-1] = terminator
    end = 0
    for position in range(cover_length):
        code = codes[cover_items[np.uint64(position)]]
        cover_items[np.uint64(end)] = code
        end += code != ABSENT
    for rank in range(child_count):
        codes[_get_child_item(border, node, rank)] = ABSENT
    codes[-1] = ABSENT
    basket_count = 0
    for position in range(1, end):
        is_terminator = cover_items[np.uint64(position)] == terminator
        basket_count += is_terminator & (cover_items[np.uint64(position - 1)] != terminator)
    word_count = basket_count // 64 + 1
    bit = 0
    previous_code = terminator
    # The terminators are written to an extra bitmap after the last child's, to avoid a branch.
    if word_count * (child_count + 1) > len(bitmaps):
        return -1
    bitmaps[: word_count * child_count] = 0
    for position in range(end):
        code = cover_items[np.uint64(position)]
        bitmaps[np.uint64(code * word_count + (bit >> 6))] |= 1 << (bit & 63)
        bit = bit + ((code == terminator) & (previous_code != terminator))
        previous_code = code
    return word_count


@routine
def _build_subtree(
    border: NegativeBorder,
    root: int,
    cover_length: int,
    frequent_count: int,
    scratch: PromotionScratch,
) -> int:
    """Creates all the descendants of `root` depth first, after `_count_row`. Returns a status."""
    bitmaps = scratch.bitmaps
    stack = scratch.stack
    ranks = scratch.frequent_ranks
    tracking_min_count = border.state[0].tracking_min_count
    shell_sort_descending(ranks, frequent_count)
    for low in range(frequent_count // 2):
        high = frequent_count - 1 - low
        ranks[low], ranks[high] = ranks[high], ranks[low]
    status = _create_children(border, root, ranks, frequent_count)
    depth = -1
    word_count = 0
    if status == DONE and frequent_count > 1 and has_row(border, get_child(border, root, 0)):
        word_count = _build_bitmaps(border, root, cover_length, scratch)
        depth = 0
        status = DONE if word_count > 0 else SCRATCH_FULL
        stack[0, _FRAME_NODE] = root
        stack[0, _FRAME_NEXT_RANK] = 1
        stack[0, _FRAME_BITMAPS] = 0
    while depth >= 0 and status == DONE:
        parent = stack[depth, _FRAME_NODE]
        rank = stack[depth, _FRAME_NEXT_RANK]
        base_offset = stack[depth, _FRAME_BITMAPS]
        if rank == border.links[parent].child_count:
            depth -= 1
            continue
        stack[depth, _FRAME_NEXT_RANK] += 1
        node = get_child(border, parent, rank)
        node_offset = base_offset + rank * word_count
        frequent_count = 0
        row_offset = border.nodes[node].row_offset
        free_offset = base_offset + border.links[parent].child_count * word_count
        for sibling_rank in range(rank):
            sibling_offset = base_offset + sibling_rank * word_count
            count = _count_intersection(bitmaps, node_offset, sibling_offset, word_count)
            border.candidate_counts[np.uint64(row_offset + sibling_rank)] = count
            ranks[np.uint64(frequent_count)] = sibling_rank
            frequent_count += count >= tracking_min_count
        border.state[0].remaining_steps -= rank * (word_count + 4)
        if free_offset + frequent_count * word_count <= len(bitmaps):
            status = _create_children(border, node, ranks, frequent_count)
        else:
            status = SCRATCH_FULL
        if status == DONE and frequent_count > 1 and has_row(border, get_child(border, node, 0)):
            depth += 1
            stack[depth, _FRAME_NODE] = node
            stack[depth, _FRAME_NEXT_RANK] = 1
            stack[depth, _FRAME_BITMAPS] = free_offset
            for child_rank in range(frequent_count):
                child_offset = free_offset + child_rank * word_count
                sibling_offset = base_offset + ranks[child_rank] * word_count
                _intersect_bitmaps(bitmaps, child_offset, node_offset, sibling_offset, word_count)
    return status


@inline
def _count_intersection(bitmaps: Int64Array, left: int, right: int, word_count: int) -> int:
    """Returns the number of bits common to the bitmaps at the offsets `left` and `right`."""
    count = 0
    for word in range(word_count):
        count += popcount(bitmaps[np.uint64(left + word)] & bitmaps[np.uint64(right + word)])
    return count


@inline
def _intersect_bitmaps(
    bitmaps: Int64Array, target: int, left: int, right: int, word_count: int
) -> None:
    for word in range(word_count):
        common_bits = bitmaps[np.uint64(left + word)] & bitmaps[np.uint64(right + word)]
        bitmaps[np.uint64(target + word)] = common_bits
