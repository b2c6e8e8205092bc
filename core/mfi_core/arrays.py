"""`CsrArray`, for rows of varying length, and the array utilities that the core shares."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mfi_core.jit.intrinsics import PADDING, count_greater
from mfi_core.jit.kernel import inline, kernel, routine

Array = NDArray[Any]
Int64Array = NDArray[np.int64]
UInt32Array = NDArray[np.uint32]
UInt8Array = NDArray[np.uint8]
BoolArray = NDArray[np.bool_]

ABSENT = 0xFFFFFFFF
"""The uint32 sentinel for a missing id or index."""


class CsrArray(NamedTuple):
    """Compressed sparse rows: row `i` is `values[starts[i]:starts[i + 1]]`."""

    starts: Int64Array
    values: Array

    @property
    def sizes(self) -> Int64Array:
        return self.starts[1:] - self.starts[:-1]

    def take(self, rows: Int64Array) -> CsrArray:
        """Returns a copy of the rows with these indices."""
        return CsrArray(*_take_rows(self.starts, self.values, rows))

    def slice_rows(self, start: int, end: int) -> CsrArray:
        """Returns rows `start:end`. Their values are a view."""
        starts = self.starts[start : end + 1]
        return CsrArray(starts - starts[0], self.values[starts[0] : starts[-1]])

    def argsort(self, primary_keys: Int64Array) -> Int64Array:
        """Returns the row indices sorted by non-negative `primary_keys`, then lexicographically."""
        value_bits = (int(self.values.max(initial=0)) + 1).bit_length()
        prefix_length = (62 - int(primary_keys.max(initial=0)).bit_length()) // value_bits
        return _merge_sort(self.starts, self.values, primary_keys.copy(), value_bits, prefix_length)

    @staticmethod
    def concat(parts: Sequence[CsrArray]) -> CsrArray:
        sizes = np.concatenate([part.sizes for part in parts])
        return CsrArray(starts_from_sizes(sizes), np.concatenate([part.values for part in parts]))


def starts_from_sizes(sizes: Array) -> Int64Array:
    """Returns the `len(sizes) + 1` offsets of consecutive rows with these sizes."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=starts[1:], dtype=np.int64)
    return starts


def split_rows[Values: Sequence[Any]](values: Values, starts: Int64Array) -> Iterator[Values]:
    """Slices a list, a tuple or bytes at `starts`, without running Python code per row."""
    offsets = starts.tolist()
    slices = map(slice, offsets, offsets[1:], strict=False)
    return map(getitem, repeat(values), slices, strict=False)  # type: ignore[arg-type]


def group_indices(group_ids: Array, group_count: int) -> CsrArray:
    """Returns rows in which row `g` lists the indices where `group_ids == g`, in linear time."""
    return CsrArray(*_group_indices(np.array(group_ids, np.uint32), group_count))


def invert_indices(indices: Int64Array, size: int) -> UInt32Array:
    """Returns an array that maps each of `range(size)` to its position in `indices`, or ABSENT."""
    positions = np.full(size, ABSENT, np.uint32)
    positions[indices] = np.arange(len(indices), dtype=np.uint32)
    return positions


def ensure_capacity(array: Array, size: int) -> Array:
    """Returns `array` if it has at least `size` rows, or else a larger, zero-padded copy."""
    if size <= len(array):
        return array
    resized = np.zeros((max(size, len(array) * 5 // 4), *array.shape[1:]), array.dtype)
    # Copied as bytes, because numpy copies a structured array field by field.
    resized[: len(array)].view(np.uint8)[:] = array.view(np.uint8)
    return resized


def map_and_sort_rows(rows: CsrArray, id_map: UInt32Array) -> UInt32Array:
    """Returns `id_map[rows.values]`, sorted in ascending order within each row."""
    return _map_and_sort_rows(*rows, id_map, np.empty(len(id_map) + PADDING, np.uint32))


@kernel
def count_items(items: UInt32Array, item_count: int) -> Int64Array:
    """Returns the number of occurrences in `items` of each id below `item_count`."""
    counts = np.zeros(item_count, np.int64)
    for index in range(len(items)):
        counts[items[index]] += 1
    return counts


@kernel
def _take_rows(starts: Int64Array, values: Array, rows: Int64Array) -> tuple[Int64Array, Array]:
    new_starts = np.empty(len(rows) + 1, np.int64)
    new_starts[0] = 0
    for index in range(len(rows)):
        if not 0 <= rows[index] < len(starts) - 1:
            raise IndexError("row index out of range")
        new_starts[index + 1] = new_starts[index] + starts[rows[index] + 1] - starts[rows[index]]
    new_values = np.empty(new_starts[len(rows)], values.dtype)
    for index in range(len(rows)):
        source = starts[rows[index]]
        target = new_starts[index]
        for offset in range(new_starts[index + 1] - target):
            new_values[np.uint64(target + offset)] = values[np.uint64(source + offset)]
    return new_starts, new_values


@kernel
def _group_indices(group_ids: UInt32Array, group_count: int) -> tuple[Int64Array, Int64Array]:
    """A counting sort."""
    starts = np.zeros(group_count + 2, np.int64)
    indices = np.empty(len(group_ids), np.int64)
    for index in range(len(group_ids)):
        if group_ids[index] >= group_count:
            raise IndexError("group id out of range")
        starts[group_ids[index] + 2] += 1
    for group in range(group_count):
        starts[group + 2] += starts[group + 1]
    for index in range(len(group_ids)):
        indices[np.uint64(starts[group_ids[index] + 1])] = index
        starts[group_ids[index] + 1] += 1
    return starts[:-1], indices


@inline
def _is_ordered(starts: Int64Array, values: Array, keys: Int64Array, left: int, right: int) -> bool:
    """Whether row `left` sorts no later than row `right`."""
    if keys[left] != keys[right]:
        return bool(keys[left] < keys[right])
    i = starts[left]
    j = starts[right]
    while i < starts[left + 1] and j < starts[right + 1] and values[i] == values[j]:
        i += 1
        j += 1
    return bool(i == starts[left + 1] or (j < starts[right + 1] and values[i] < values[j]))


@kernel
def _merge_sort(
    starts: Int64Array, values: Array, keys: Int64Array, value_bits: int, prefix_length: int
) -> Int64Array:
    """Returns the stable order of the rows by `keys`, then by their values. Overwrites `keys`."""
    row_count = len(keys)
    order = np.empty(row_count, np.int64)
    merged = np.empty(row_count, np.int64)
    for row in range(row_count):
        order[row] = row
        # With the row's first `prefix_length` values in it, the key decides most comparisons.
        for index in range(starts[row], starts[row] + prefix_length):
            keys[row] = keys[row] << value_bits | (
                values[index] + 1 if index < starts[row + 1] else 0
            )
    width = 1
    while width < row_count:
        for start in range(0, row_count, 2 * width):
            middle = min(start + width, row_count)
            end = min(start + 2 * width, row_count)
            left = start
            right = middle
            for index in range(start, end):
                take_left = right == end or (
                    left < middle and _is_ordered(starts, values, keys, order[left], order[right])
                )
                merged[index] = order[left if take_left else right]
                left += take_left
                right += 1 - take_left
        order, merged = merged, order
        width *= 2
    return order


@inline
def lower_bound(values: Array, value: int) -> int:
    """Returns the number of ascending `values` that are less than `value`."""
    low = 0
    high = len(values)
    while low < high:
        middle = (low + high) // 2
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@routine
def shell_sort_descending(values: Array, size: int) -> None:
    """Sorts `values[:size]` in place."""
    gap = size
    while gap > 1:
        gap = max(1, gap * 5 // 11)
        for index in range(gap, size):
            value = values[index]
            position = index
            while position >= gap and values[position - gap] < value:
                values[position] = values[position - gap]
                position -= gap
            values[position] = value


@inline
def sort_descending(scratch: UInt32Array, size: int, target: UInt32Array, start: int) -> None:
    """Writes `scratch[:size]`, which must be distinct, to `target[start:]` in descending order.

    `scratch` is overwritten, and needs `PADDING` elements after `size`. This is a rank sort: the
    position of a value is the number of greater values, which needs no unpredictable branch.
    """
    if size > 16 * PADDING:
        shell_sort_descending(scratch, size)
        for index in range(size):
            target[start + index] = scratch[index]
        return
    for index in range(PADDING):
        scratch[np.uint64(size + index)] = 0
    for index in range(size):
        position = start + count_greater(scratch, 0, scratch[index])
        for block in range(PADDING, size, PADDING):
            position += count_greater(scratch, block, scratch[index])
        target[np.uint64(position)] = scratch[index]


@kernel
def _map_and_sort_rows(
    starts: Int64Array, values: UInt32Array, id_map: UInt32Array, scratch: UInt32Array
) -> UInt32Array:
    """Sorts `id_count - id` in descending order, which is the ascending order of the ids."""
    result = np.empty(len(values), np.uint32)
    id_count = len(id_map)
    for row in range(len(starts) - 1):
        start = starts[row]
        size = starts[row + 1] - starts[row]
        for index in range(size):
            scratch[index] = id_count - id_map[values[np.uint64(start + index)]]
        sort_descending(scratch, size, result, start)
    for index in range(len(result)):
        result[index] = id_count - result[index]
    return result
