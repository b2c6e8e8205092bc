"""The conditional pattern base of a node with more than 64 tail items, in place of its FP-tree.

It consists of weighted rows and, per item, a list of occurrences. Sparse rows are short, so a loop
over each row would mispredict its exit every few items. The rows of one item are therefore first
copied into one contiguous run, which the later passes read without row boundaries.
"""

from typing import NamedTuple

import numpy as np

from mfi_core.arrays import BoolArray, Int64Array, UInt32Array, lower_bound, shell_sort_descending
from mfi_core.jit.intrinsics import PADDING, copy_vector, prefetch
from mfi_core.jit.kernel import allocating_routine, kernel, routine
from mfi_core.projection import WORD_BITS, WeightedRows
from mfi_core.search.bit_table import BitTables

_MAX_PACKED_VALUE = (1 << 15) - 1


class ConditionalBase(NamedTuple):
    """Items have local ids, from 0."""

    rows: WeightedRows
    item_ids: UInt32Array
    """By local id: the item's id in the root."""
    supports: Int64Array
    occurrence_starts: Int64Array
    """With `occurrences`, one CSR row per item: the node links of the header table."""
    occurrences: Int64Array
    """Bits 0-31: the index after the item in `rows.items`. Bits 32-46: the length of the row's
    suffix. Bits 47-61: the row's weight. So only the items need a random access. If the length or
    the weight does not fit, both are 0."""
    is_pruned: BoolArray
    """The items that ESEquivPS has pruned. At the root, each thread has its own copy."""


class ConditionalRows(NamedTuple):
    """The suffixes of the rows that contain one item, and the item counts within them."""

    items: UInt32Array
    starts: Int64Array
    weights: Int64Array
    counts: Int64Array
    """By local id. All zero between uses."""
    tail: UInt32Array
    """The frequent items: the paper's fre_tail."""
    codes: Int64Array
    """By local id: the item's bit, or its id plus one, in the child. All zero between uses."""
    prefix_xors: Int64Array
    """Scratch space of `encode_paths`."""


@kernel
def index_rows(
    rows: WeightedRows, item_ids: UInt32Array, supports: Int64Array, needs_occurrences: bool
) -> ConditionalBase:
    """Returns the base of `rows`.

    With `needs_occurrences`, it lists the occurrences of the items from `WORD_BITS` up. The lower
    items are mined on a bit table, and need none.
    """
    starts = np.zeros(len(item_ids) + 2, np.int64)
    row_count = len(rows.weights) if needs_occurrences else 0
    for index in range(rows.starts[row_count]):
        starts[rows.items[index] + 2] += 1
    for item in range(len(item_ids)):
        starts[item + 2] = starts[item + 1] + (starts[item + 2] if item >= WORD_BITS else 0)
    occurrences = np.empty(starts[len(item_ids) + 1], np.int64)
    for row in range(row_count):
        index = rows.starts[row]
        end = rows.starts[row + 1]
        weight = rows.weights[row]
        is_packable = weight <= _MAX_PACKED_VALUE and end - index <= _MAX_PACKED_VALUE
        while index < end and rows.items[np.uint64(index)] >= WORD_BITS:
            item = rows.items[np.uint64(index)]
            index += 1
            occurrences[np.uint64(starts[item + 1])] = (
                index | (weight << 47 | end - index << 32) * is_packable
            )
            starts[item + 1] += 1
    return ConditionalBase(
        rows, item_ids, supports, starts, occurrences, np.zeros(len(item_ids), np.bool_)
    )


@routine
def gather_rows(
    base: ConditionalBase, item: int, conditional: ConditionalRows, min_count: int
) -> tuple[int, int]:
    """Copies the conditional rows of `item`, and finds their frequent items (line 14).

    Returns the number of rows and the size of `conditional.tail`.
    """
    rows = base.rows
    counts = conditional.counts
    tail = conditional.tail
    row_count = 0
    end = 0
    tail_size = 0
    for occurrence in range(base.occurrence_starts[item], base.occurrence_starts[item + 1]):
        packed = base.occurrences[np.uint64(occurrence)]
        lookahead = base.occurrences[np.uint64(min(occurrence + 12, len(base.occurrences) - 1))]
        prefetch(rows.items, lookahead & 0xFFFFFFFF)
        index = packed & 0xFFFFFFFF
        length = packed >> 32 & _MAX_PACKED_VALUE
        weight = packed >> 47
        if weight == 0:
            row = lower_bound(rows.starts, index) - 1
            length = rows.starts[row + 1] - index
            weight = rows.weights[row]
        copy_vector(conditional.items, end, rows.items, index)
        for offset in range(PADDING, length, PADDING):
            copy_vector(conditional.items, end + offset, rows.items, index + offset)
        if weight > 1:
            # The final loop counts every row once, so only the excess weight is added here.
            for offset in range(length):
                extension = rows.items[np.uint64(index + offset)]
                tail[tail_size] = extension
                tail_size += counts[extension] < min_count <= counts[extension] + weight - 1
                counts[extension] += weight - 1
        end += length
        conditional.weights[np.uint64(row_count)] = weight
        conditional.starts[np.uint64(row_count + 1)] = end
        row_count += 1
    conditional.starts[0] = 0
    for index in range(end):
        extension = conditional.items[index]
        count = counts[extension] + 1
        counts[extension] = count
        if count == min_count:
            tail[tail_size] = extension
            tail_size += 1
    return row_count, tail_size


@routine
def clear_counts(conditional: ConditionalRows, row_count: int, item: int) -> None:
    """Zeroes the counts after `gather_rows` for `item`, by id or by row, whichever is cheaper."""
    if item < 4 * conditional.starts[row_count]:
        for extension in range(item):
            conditional.counts[extension] = 0
    else:
        for index in range(conditional.starts[row_count]):
            conditional.counts[conditional.items[index]] = 0


@routine
def encode_paths(
    starts: Int64Array,
    items: UInt32Array,
    weights: Int64Array,
    row_count: int,
    conditional: ConditionalRows,
    tables: BitTables,
) -> int:
    """Encodes rows as the input paths of `tables`, by `conditional.codes`. Returns their number."""
    prefix_xors = conditional.prefix_xors
    codes = conditional.codes
    path_count = 0
    row = 0
    while row < row_count:
        # A path is the XOR of two prefix XORs, which are computed for as many rows as fit.
        block_start = starts[row]
        running_xor = 0
        prefix_xors[0] = 0
        for offset in range(min(len(prefix_xors) - 1, starts[row_count] - block_start)):
            running_xor ^= codes[items[np.uint64(block_start + offset)]]
            prefix_xors[offset + 1] = running_xor
        while row < row_count and starts[row + 1] - block_start < len(prefix_xors):
            mask = (
                prefix_xors[np.uint64(starts[row + 1] - block_start)]
                ^ prefix_xors[np.uint64(starts[row] - block_start)]
            )
            weight = weights[row]
            tables.path_masks[np.uint64(path_count)] = mask
            tables.path_weights[np.uint64(path_count)] = weight
            path_count += mask != 0
            row += 1
    return path_count


@allocating_routine
def build_child_base(
    parent: ConditionalBase, conditional: ConditionalRows, row_count: int, tail_size: int
) -> tuple[ConditionalBase, int]:
    """Returns the child's base (line 27), and the support of its head with its whole tail.

    Unlike in line 26, the items keep the parent's order, because sorting the rows costs more here
    than a better order saves. The search on bit tables does order items by support.
    """
    item_ids = np.empty(tail_size, np.uint32)
    supports = np.empty(tail_size, np.int64)
    shell_sort_descending(conditional.tail, tail_size)
    for child_id in range(tail_size):
        item = conditional.tail[tail_size - 1 - child_id]
        item_ids[child_id] = parent.item_ids[item]
        supports[child_id] = conditional.counts[item]
        conditional.codes[item] = child_id + 1
    starts = np.empty(row_count + 1, np.int64)
    weights = np.empty(row_count, np.int64)
    items = np.empty(conditional.starts[row_count] + PADDING, np.uint32)
    child_row_count = 0
    end = 0
    whole_tail_support = 0
    starts[0] = 0
    for row in range(row_count):
        for index in range(conditional.starts[row], conditional.starts[row + 1]):
            code = conditional.codes[conditional.items[np.uint64(index)]]
            items[np.uint64(end)] = code - 1
            end += code != 0
        weights[child_row_count] = conditional.weights[row]
        whole_tail_support += weights[child_row_count] * (
            end - starts[child_row_count] == tail_size
        )
        child_row_count += end > starts[child_row_count]
        starts[child_row_count] = end
    rows = WeightedRows(starts[: child_row_count + 1], items, weights[:child_row_count])
    return index_rows(rows, item_ids, supports, tail_size > WORD_BITS), whole_tail_support
