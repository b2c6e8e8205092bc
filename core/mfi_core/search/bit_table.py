"""The bit table: a conditional FP-tree over at most 64 items, in a vertical bitmap layout.

Each path of the tree is a 64-bit mask of items, and equal paths are merged by adding their weights.
A weight is decomposed into powers of two, which assigns its path to one bit plane per set bit.
Transposing the paths yields one bitmap per item, and the support of an intersection of bitmaps is
`sum(popcount(left & right) << plane)`.

A table whose bitmaps have `word_count` words occupies this range of `BitTables.arena`:

    planes    word_count         the plane of each bitmap word
    bitmaps   64 * word_count    one bitmap per item
    paths     64 * word_count    one mask per bitmap bit

The covers of the search nodes that use the table follow it.
"""

from typing import Any, NamedTuple

import numpy as np

from mfi_core.arrays import Array, Int64Array, UInt32Array
from mfi_core.hashing import mix_hash
from mfi_core.jit.intrinsics import (
    VECTOR_WORDS,
    clear_lowest_bit,
    count_trailing_zeros,
    intersect_bitmaps,
    popcount,
    weighted_popcount_and,
)
from mfi_core.jit.kernel import inline, routine
from mfi_core.projection import WORD_BITS

NODE_DTYPE = np.dtype(
    [
        # The node's itemset and its possible extensions, as masks.
        ("head", np.int64),
        ("tail", np.int64),
        # The support of the head.
        ("count", np.int64),
        # The items whose subtrees were searched by earlier siblings of the node or its ancestors.
        ("excluded", np.int64),
        # The tail items that occur in every basket that contains the head.
        ("equivalent", np.int64),
        # The node's table: its offset in the arena, its bitmap length and its number of items.
        ("table", np.int64),
        ("word_count", np.int64),
        ("table_item_count", np.int64),
        # The offset of the bitmap of the paths that contain the head. The arena is free after it.
        ("cover", np.int64),
        # The node's MFI-tree is `mfis[mfi_start:mfi_end]`. Those from `new_mfi_start` on were
        # found in its subtree.
        ("mfi_start", np.int64),
        ("new_mfi_start", np.int64),
        ("mfi_end", np.int64),
        # The unvisited children are `children[next_child:child_count]`.
        ("next_child", np.int64),
        ("child_count", np.int64),
        ("children", np.int64, (WORD_BITS,)),
        # By tail item: the support of the head extended with that item.
        ("supports", np.int64, (WORD_BITS,)),
    ],
    align=True,
)
Node = Any
"""A record of `NODE_DTYPE`: a node of the set enumeration tree."""

_TABLE_SIZE_FACTOR = 1 + 2 * WORD_BITS
"""The size of a table, in multiples of its `word_count`."""
_PATHS_PER_VECTOR = VECTOR_WORDS * WORD_BITS


class BitTables(NamedTuple):
    """The memory of a depth-first search on bit tables."""

    path_masks: Int64Array
    """With `path_weights`, the input from which the next table is built."""
    path_weights: Int64Array
    slots: UInt32Array
    """The hash table that merges equal paths."""
    arena: Int64Array
    """A stack of tables and covers. Its last `2 * WORD_BITS` words are scratch space."""
    nodes: Array
    """The stack of search nodes, by depth."""
    item_ids: UInt32Array
    """The item id of each bit."""
    mfis: Int64Array
    """The stack of the nodes' MFI-trees, with each MFI as a mask."""


def compute_arena_size(path_count: int) -> int:
    """Returns the words needed for a table, a full stack of covers, and smaller nested tables.

    `path_count` counts a path once per set bit of its weight.
    """
    word_count = path_count // WORD_BITS + WORD_BITS + VECTOR_WORDS
    return word_count * (_TABLE_SIZE_FACTOR + WORD_BITS + 3) * 3 // 2 + 2 * WORD_BITS


@inline
def locate_bitmap(node: Node, item: int) -> int:
    """Returns the arena offset of the bitmap of `item` in the node's table."""
    return int(node.table + (1 + item) * node.word_count)


@inline
def count_tail(tables: BitTables, parent: Node, node: Node, min_count: int) -> tuple[int, int, int]:
    """Fills `node.supports` for the tail, and returns three masks of tail items.

    They are the frequent items, those whose support equals that of the head (parent equivalence),
    and those whose support is the same as in `parent` (extension support equivalence).
    """
    frequent = 0
    parent_equivalent = 0
    extension_equivalent = 0
    remaining = node.tail
    while remaining:
        item = count_trailing_zeros(remaining)
        bit = remaining ^ clear_lowest_bit(remaining)
        support = weighted_popcount_and(
            tables.arena, node.cover, locate_bitmap(node, item), node.table, node.word_count
        )
        node.supports[item] = support
        frequent |= bit if support >= min_count else 0
        parent_equivalent |= bit if support == node.count else 0
        extension_equivalent |= bit if support == parent.supports[item] else 0
        remaining ^= bit
    return frequent, parent_equivalent, extension_equivalent


@inline
def initialize_child(tables: BitTables, parent: Node, child: Node, item: int) -> None:
    """Makes `child` the extension of `parent` with `item`. Its tail is not yet counted."""
    child.head = parent.head | 1 << item
    child.tail = parent.tail
    child.count = parent.supports[item]
    child.excluded = parent.excluded
    child.table = parent.table
    child.word_count = parent.word_count
    child.table_item_count = parent.table_item_count
    child.cover = parent.cover + parent.word_count
    intersect_bitmaps(
        tables.arena, child.cover, parent.cover, locate_bitmap(parent, item), parent.word_count
    )


@inline
def order_children(node: Node, item_mask: int) -> None:
    """Sets the children to these items by ascending support, which keeps the subtrees small."""
    children = node.children
    supports = node.supports
    child_count = 0
    while item_mask:
        item = count_trailing_zeros(item_mask)
        position = child_count
        while position and supports[children[position - 1]] >= supports[item]:
            children[position] = children[position - 1]
            position -= 1
        children[position] = item
        item_mask = clear_lowest_bit(item_mask)
        child_count += 1
    node.next_child = 0
    node.child_count = child_count


@routine
def _merge_paths(
    masks: Int64Array, weights: Int64Array, slots: UInt32Array, path_count: int, item_mask: int
) -> int:
    """Merges in place the paths that are equal within `item_mask`, and returns the new count.

    Outside `item_mask`, a merged path keeps the bits that all of its sources have.
    """
    slot_mask = 63
    while slot_mask < 2 * min(path_count, 1 << min(popcount(item_mask), 40)):
        slot_mask = slot_mask * 2 + 1
    for slot in range(slot_mask + 1):
        slots[slot] = 0
    merged_count = 0
    for path in range(path_count):
        mask = masks[path]
        weight = weights[path]
        slot = mix_hash(mask & item_mask) & slot_mask & 0xFFFFFFFF
        while slots[slot] and (masks[np.uint32(slots[slot] - 1)] ^ mask) & item_mask:
            slot = slot + 1 & slot_mask & 0xFFFFFFFF
        if slots[slot]:
            masks[np.uint32(slots[slot] - 1)] &= mask
            weights[np.uint32(slots[slot] - 1)] += weight
        else:
            masks[np.uint64(merged_count)] = mask
            weights[np.uint64(merged_count)] = weight
            merged_count += 1
            slots[slot] = merged_count
    return merged_count


@inline
def _swap_blocks(matrix: Int64Array, width: int, column_mask: int) -> None:
    """One step of a 64 x 64 bit transpose: swaps the off-diagonal blocks of this `width`."""
    for start in range(0, WORD_BITS, 2 * width):
        for row in range(start, start + width):
            delta = (matrix[row] >> width ^ matrix[row + width]) & column_mask
            matrix[row] ^= delta << width
            matrix[row + width] ^= delta


@routine
def _transpose_paths(
    arena: Int64Array, table: int, word_count: int, used_words: int, item_mask: int
) -> None:
    """Fills the first `used_words` words of the bitmaps of `item_mask` from the table's paths."""
    paths = table + (1 + WORD_BITS) * word_count
    matrix = arena[len(arena) - WORD_BITS :]
    for word in range(used_words):
        for row in range(WORD_BITS):
            matrix[row] = arena[np.uint64(paths + word * WORD_BITS + row)]
        _swap_blocks(matrix, 32, 0x00000000FFFFFFFF)
        _swap_blocks(matrix, 16, 0x0000FFFF0000FFFF)
        _swap_blocks(matrix, 8, 0x00FF00FF00FF00FF)
        _swap_blocks(matrix, 4, 0x0F0F0F0F0F0F0F0F)
        _swap_blocks(matrix, 2, 0x3333333333333333)
        _swap_blocks(matrix, 1, 0x5555555555555555)
        remaining = item_mask
        while remaining:
            item = count_trailing_zeros(remaining)
            arena[np.uint64(table + (1 + item) * word_count + word)] = matrix[item]
            remaining = clear_lowest_bit(remaining)


@routine
def build_table(tables: BitTables, node: Node, path_count: int, offset: int) -> bool:
    """Builds a table for `node` at `arena[offset:]`, from the first `path_count` input paths.

    Returns False, and leaves `node` unchanged, if the table and a stack of covers would not fit.
    """
    arena = tables.arena
    masks = tables.path_masks
    weights = tables.path_weights
    if path_count > _PATHS_PER_VECTOR:
        path_count = _merge_paths(masks, weights, tables.slots, path_count, node.tail)
    plane_mask = 0
    for path in range(path_count):
        plane_mask |= weights[path]
    plane_ends = arena[len(arena) - 2 * WORD_BITS :]
    used_words = 0
    remaining = plane_mask
    while remaining:
        plane = count_trailing_zeros(remaining)
        plane_size = 0
        for path in range(path_count):
            plane_size += weights[path] >> plane & 1
        used_words = used_words + (plane_size + WORD_BITS - 1) // WORD_BITS
        plane_ends[plane] = used_words
        remaining = clear_lowest_bit(remaining)
    word_count = max(1, (used_words + VECTOR_WORDS - 1) // VECTOR_WORDS) * VECTOR_WORDS
    if offset + word_count * (_TABLE_SIZE_FACTOR + WORD_BITS + 3) + 2 * WORD_BITS > len(arena):
        return False
    paths = offset + (1 + WORD_BITS) * word_count
    word = 0
    while plane_mask:
        plane = count_trailing_zeros(plane_mask)
        end = paths + word * WORD_BITS
        for path in range(path_count):
            arena[np.uint64(end)] = masks[path]
            end += weights[path] >> plane & 1
        for index in range(end, paths + plane_ends[plane] * WORD_BITS):
            arena[np.uint64(index)] = 0
        while word < plane_ends[plane]:
            arena[offset + word] = plane
            word += 1
        plane_mask = clear_lowest_bit(plane_mask)
    _transpose_paths(arena, offset, word_count, used_words, node.tail | node.excluded)
    node.table = offset
    node.word_count = word_count
    node.cover = offset + _TABLE_SIZE_FACTOR * word_count
    node.table_item_count = popcount(node.tail)
    for word in range(word_count):
        # The cover masks out the unused words, so the bitmaps may leave those uninitialized.
        arena[node.cover + word] = -1 if word < used_words else 0
        arena[offset + word] = arena[offset + word] if word < used_words else 0
    return True


@routine
def _project_table(tables: BitTables, node: Node) -> None:
    """Builds a table from the paths in the node's cover, unless that costs more than it saves."""
    arena = tables.arena
    word_count = node.word_count
    path_count = 0
    item_count = popcount(node.tail)
    for word in range(word_count):
        path_count += popcount(arena[np.uint64(node.cover + word)])
    estimated_intersections = node.child_count * item_count * item_count // 4
    is_smaller = (
        2 * path_count < word_count * WORD_BITS or 4 * item_count < 3 * node.table_item_count
    )
    # Copying one path costs about as much as intersecting 40 bitmap words.
    if (
        not is_smaller
        or estimated_intersections * word_count < 40 * path_count
        or path_count > len(tables.path_masks) - 1
    ):
        return
    paths = node.table + (1 + WORD_BITS) * word_count
    path_count = 0
    for word in range(word_count):
        cover_word = arena[node.cover + word]
        weight = 1 << arena[node.table + word]
        while cover_word:
            mask = arena[np.uint64(paths + word * WORD_BITS + count_trailing_zeros(cover_word))]
            tables.path_masks[np.uint64(path_count)] = mask
            tables.path_weights[np.uint64(path_count)] = weight
            path_count += mask & node.tail != 0
            cover_word = clear_lowest_bit(cover_word)
    build_table(tables, node, path_count, node.cover + word_count)


@inline
def shrink_table(tables: BitTables, node: Node) -> None:
    """Builds the node's own conditional FP-tree, if its subtree is likely to amortize the cost."""
    if node.word_count > 2 * VECTOR_WORDS and node.child_count > 2:
        _project_table(tables, node)
