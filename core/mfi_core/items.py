"""Item normalization, and the fast path from Python lists to UTF-8 strings."""

import math
import numbers
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from fnmatch import translate
from typing import Any

import numpy as np

from mfi_core.arrays import CsrArray, Int64Array, UInt8Array
from mfi_core.errors import ItemError
from mfi_core.jit.cpython import (
    clear_error,
    copy_word,
    get_integer,
    get_list_item,
    get_list_size,
    get_type,
    get_utf8,
)
from mfi_core.jit.kernel import inline, kernel, kernel_with_gil

_OBJECT_ADDRESSES = id(list), id(str), id(int), id(None)
_RESERVED_BYTES = 32
"""Kept free in the text buffer, for an integer's digits or a word copied past a string's end."""
_CONVERSION_BATCH_SIZE = 256


def normalize_item(value: object) -> str | None:
    """Returns the label of an item, or None for a missing value. Raises `ItemError`.

    A string is trimmed and converted to NFC. A number or a boolean is formatted as in JSON.

    >>> normalize_item(" tea "), normalize_item(7), normalize_item(True), normalize_item(" ")
    ('tea', '7', 'true', None)
    """
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ItemError(f"{value[:40]!a} is not valid Unicode") from None
        return unicodedata.normalize("NFC", str.strip(value)) or None
    if value is None or type(value).__name__ == "NAType":
        return None
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, float | np.floating | Decimal):
        if not math.isinf(value):
            return None if math.isnan(value) else str(value)
        raise ItemError(f"{value} cannot be an item; use None for a missing value")
    raise ItemError(f"an item is text, a number or a boolean, not {type(value).__name__}")


def compile_globs(globs: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of `globs`, each normalized like an item."""
    return re.compile("|".join(translate(normalize_item(glob) or "") for glob in globs) or "(?!)")


class ItemReader:
    """Copies the items of Python lists into a UTF-8 buffer, without normalizing them.

    The caller applies `normalize_item` afterwards, once per distinct string.
    """

    def __init__(self) -> None:
        self._text = np.empty(1 << 16, np.uint8)
        self._starts = np.empty(1 << 13, np.int64)

    def read_strings(self, baskets: list[Any], sizes: Int64Array) -> Iterator[CsrArray]:
        """Yields the items as chunks of padded strings, and stores each basket's size in `sizes`.

        A chunk is valid until the next one is requested. An element of `baskets` that is not a
        list of strings, integers and None is replaced in place by an equivalent one that is.
        """
        row = 0
        while row < len(baskets):
            first_row = row
            row, string_count, is_full = _copy_strings(
                id(baskets), row, _OBJECT_ADDRESSES, self._text, self._starts, sizes
            )
            if string_count:
                yield CsrArray(self._starts[: string_count + 1], self._text)
            if is_full and row == first_row:
                self._text = np.empty(4 * len(self._text), np.uint8)
                self._starts = np.empty(4 * len(self._starts), np.int64)
            elif not is_full and row < len(baskets):
                _convert_baskets(baskets, row)


def _convert_baskets(baskets: list[Any], start: int) -> None:
    """Converts `baskets[start]` for the fast path, with the next ones, which are likely similar."""
    end = start + _CONVERSION_BATCH_SIZE
    batch = baskets[start:end]
    basket_types = set(map(type, batch))
    needs_only_list = type(batch[0]) is not list and basket_types <= {list, tuple, set, frozenset}
    baskets[start:end] = map(list if needs_only_list else _normalize_basket, batch)


def _normalize_basket(basket: object) -> list[str]:
    """Returns the labels, with "" for a missing value. A string is one item, not its characters."""
    if isinstance(basket, str):
        basket = [basket]
    elif isinstance(basket, np.ndarray):
        basket = basket.tolist()
    if isinstance(basket, bytes | bytearray | Mapping) or not isinstance(basket, Iterable):
        raise ItemError(f"a basket is an iterable of items, not {type(basket).__name__}")
    return [normalize_item(value) or "" for value in basket]


@inline
def _write_integer(text: UInt8Array, end: int, value: int) -> int:
    """Writes `value` in decimal at `text[end:]`, and returns the new end."""
    text[end] = ord("-")
    end = end + (value < 0)
    start = end
    remaining = np.uint64(abs(value))
    while remaining or end == start:
        text[end] = ord("0") + remaining % np.uint64(10)
        remaining //= np.uint64(10)
        end += 1
    for i in range((end - start) // 2):
        text[start + i], text[end - 1 - i] = text[end - 1 - i], text[start + i]
    return end


@kernel_with_gil
def _copy_strings(
    baskets_address: int,
    first_row: int,
    object_addresses: tuple[int, int, int, int],
    text: UInt8Array,
    starts: Int64Array,
    sizes: Int64Array,
) -> tuple[int, int, bool]:
    """Copies whole baskets from `first_row` on, until one is unsupported or a buffer is full.

    Returns the first row that was not copied, the number of strings, and whether a buffer is full.
    """
    list_type, str_type, int_type, none_address = object_addresses
    string_count = 0
    out_parameter = np.empty(1, np.int64)
    starts[0] = 0
    for row in range(first_row, len(sizes)):
        basket = get_list_item(baskets_address, row)
        if get_type(basket) != list_type:
            return row, string_count, False
        size = get_list_size(basket)
        sizes[row] = size
        end = starts[string_count]
        for index in range(size):
            value = get_list_item(basket, index)
            if string_count + size >= len(starts) or end + _RESERVED_BYTES > len(text):
                return row, string_count, True
            if get_type(value) == str_type:
                source = get_utf8(value, out_parameter)
                if not source:
                    clear_error()
                    return row, string_count, False
                length = out_parameter[0]
                if end + length + _RESERVED_BYTES > len(text):
                    return row, string_count, True
                copy_word(text, end, source)
                for offset in range(8, length, 8):
                    copy_word(text, end + offset, source + offset)
                end += length
            elif get_type(value) == int_type:
                integer = get_integer(value, out_parameter)
                if out_parameter[0] or integer < -(1 << 62):
                    return row, string_count, False
                end = _write_integer(text, end, integer)
            elif value != none_address:
                return row, string_count, False
            starts[np.uint64(string_count + index + 1)] = end
        string_count += size
    return len(sizes), string_count, False


@kernel
def find_unnormalized(starts: Int64Array, text: UInt8Array) -> Int64Array:
    """Returns the indices of the strings that `normalize_item` may change.

    The others are non-empty ASCII, with no white space at either end.
    """
    indices = np.empty(len(starts) - 1, np.int64)
    count = 0
    for row in range(len(starts) - 1):
        start = starts[row]
        end = starts[row + 1]
        may_change = start == end or text[start] <= 32 or text[end - 1] <= 32
        for index in range(start, end):
            may_change |= text[index] >= 128
        indices[count] = row
        count += may_change
    return indices[:count]
