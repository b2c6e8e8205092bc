"""Dictionary encoding of labels (items, window keys and session ids), their limits, and globs.

A `dictionary` parameter is the `ItemDictionary` to encode into. With None, the result has a
`StringArray` of its own. No function takes time proportional to the size of that dictionary.
"""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import repeat
from operator import not_
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
from numpy.typing import NDArray

from mfi_core import (
    Baskets,
    CsrArray,
    ItemDictionary,
    ItemError,
    StringArray,
    compile_globs,
    encode_baskets,
    normalize_item,
    starts_from_sizes,
)
from mfi_worker.model.invalid_records import (
    MAX_BASKET_ITEMS,
    MAX_LABEL_BYTES,
    InvalidReason,
    InvalidRecordError,
)
from mfi_worker.model.records import BoolArray, EncodedColumn, Int64Array, UInt32Array
from mfi_worker.serde.columns import (
    ErrorsByIndex,
    find_true_indices,
    map_distinct_values,
    map_values,
)
from mfi_worker.serde.expressions import Expression

SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})

_GLOB_CACHE_SIZE = 65_536
_UNTESTED = 0
_KEPT = 1
_DROPPED = 2


class EncodedBaskets(NamedTuple):
    """Basket `i` holds the distinct items `items.ids[starts[i]:starts[i + 1]]`."""

    starts: Int64Array
    items: EncodedColumn

    @classmethod
    def from_baskets(cls, baskets: Baskets) -> EncodedBaskets:
        return cls(baskets.starts, EncodedColumn(baskets.labels, baskets.items))

    @property
    def sizes(self) -> Int64Array:
        return self.starts[1:] - self.starts[:-1]

    def filter_items(self, mask: BoolArray) -> EncodedBaskets:
        """Returns the baskets with only those entries of `items.ids` for which `mask` is true."""
        items = EncodedColumn(self.items.dictionary, self.items.ids[mask])
        return EncodedBaskets(starts_from_sizes(mask)[self.starts], items)


def encode_item_lists(
    item_lists: list[list[Any]], dictionary: ItemDictionary | None
) -> tuple[EncodedBaskets, ErrorsByIndex]:
    """Returns one basket per list, and the errors. A list with an invalid item becomes empty."""
    try:
        return _encode_valid_lists(item_lists, dictionary), {}
    except ItemError:
        is_all_scalars = map(SCALAR_TYPES.issuperset, map(map, repeat(type), item_lists))
        non_scalar_indices = find_true_indices(map(not_, is_all_scalars))
    try:
        return _validate_and_encode_lists(item_lists, non_scalar_indices, dictionary)
    except ItemError:
        # Only an expression can produce a scalar that is no item, such as to_number('inf').
        return _validate_and_encode_lists(item_lists, range(len(item_lists)), dictionary)


def _encode_valid_lists(
    item_lists: list[list[Any]], dictionary: ItemDictionary | None
) -> EncodedBaskets:
    if dictionary is None:
        return EncodedBaskets.from_baskets(Baskets.from_lists(item_lists))
    starts, item_ids = encode_baskets(item_lists, dictionary)
    return EncodedBaskets(starts, EncodedColumn(dictionary, item_ids))


def _validate_and_encode_lists(
    item_lists: list[list[Any]], indices: Sequence[int], dictionary: ItemDictionary | None
) -> tuple[EncodedBaskets, ErrorsByIndex]:
    """Validates only the lists at `indices`. Raises `ItemError` if another one is invalid."""
    _, errors = map_values(lambda index: list(map(format_item, item_lists[index])), indices)
    errors = {indices[index]: error for index, error in errors.items()}
    item_lists = item_lists.copy()
    for index in errors:
        item_lists[index] = []
    return _encode_valid_lists(item_lists, dictionary), errors


def format_item(value: Any) -> str | None:
    """Returns the normalized item, or None for null and blank. Raises `InvalidRecordError`."""
    if type(value) not in SCALAR_TYPES:
        json_type = "an array" if type(value) is list else "an object"
        hint = "point --items at text or numbers, as in 'items[].sku'"
        raise InvalidRecordError("bad_item", f"an item is {json_type}; {hint}")
    try:
        return normalize_item(value)
    except ItemError as error:
        raise InvalidRecordError("bad_item", str(error)) from None


def encode_identifiers(
    values: list[Any],
    expression: Expression,
    reason: InvalidReason,
    dictionary: ItemDictionary | None,
) -> tuple[EncodedColumn, ErrorsByIndex]:
    """Encodes window keys or session ids. They are normalized like items, so 7 equals "7".

    A value that is missing or no scalar has an error with `reason`, and an arbitrary id.
    """
    if (column := encode_normalized_scalars(values, dictionary)) is not None:
        return column, {}
    texts, errors = map_distinct_values(partial(_format_identifier, expression, reason), values)
    if errors:
        placeholder = next(filter(None, texts), None)
        if placeholder is None:
            empty_dictionary = StringArray.of([]) if dictionary is None else dictionary
            return EncodedColumn(empty_dictionary, np.zeros(len(texts), np.uint32)), errors
        for index in errors:
            texts[index] = placeholder
    column = encode_normalized_scalars(texts, dictionary) or EncodedColumn.from_strings(texts)
    return (column if dictionary is None else column.encode_with(dictionary)), errors


def _format_identifier(expression: Expression, reason: InvalidReason, value: Any) -> str:
    try:
        text = normalize_item(value)
    except ItemError:
        raise InvalidRecordError(reason, f"{expression} finds neither text nor a number") from None
    if text is None:
        raise InvalidRecordError(reason, f"{expression} finds no value")
    if len(text.encode()) > MAX_LABEL_BYTES:
        detail = f"{expression} is longer than {MAX_LABEL_BYTES:,} bytes"
        raise InvalidRecordError("too_large", detail)
    return text


def encode_normalized_scalars(
    values: list[Any], dictionary: ItemDictionary | None
) -> EncodedColumn | None:
    """Encodes a column of only strings or only integers in bulk, with no Python call per value.

    Returns None, and leaves `dictionary` unchanged, unless every value is a valid label that
    `normalize_item` would not alter.
    """
    first_type = type(values[0]) if values else None
    if first_type is str:
        utf8 = _pack_strings(values)
    elif first_type is int:
        utf8 = _pack_integers(values)
    else:
        return None
    if utf8 is None or utf8.sizes.max() > MAX_LABEL_BYTES:
        return None
    if dictionary is not None:
        return EncodedColumn(dictionary, dictionary.add(utf8))
    own_dictionary = ItemDictionary(len(values))
    ids = own_dictionary.add(utf8)
    return EncodedColumn(StringArray(own_dictionary.copy_strings()), ids)


def _pack_strings(values: list[Any]) -> CsrArray | None:
    """Returns the UTF-8 of `values`, or None unless all are non-blank, trimmed strings in NFC."""
    try:
        text = "\n".join(values)
        utf8 = _split_bytes(text.encode(), b"\n")
    except TypeError, UnicodeEncodeError:
        return None
    starts, characters = utf8
    if len(starts) != len(values) + 1 or not utf8.sizes.all():
        return None
    if text.isascii():
        min_boundary_byte = min(characters[starts[:-1]].min(), characters[starts[1:] - 1].min())
        return utf8 if min_boundary_byte > ord(" ") else None
    is_normalized = unicodedata.is_normalized("NFC", text)
    return utf8 if is_normalized and values == list(map(str.strip, values)) else None


def _pack_integers(values: list[Any]) -> CsrArray | None:
    """Returns the decimal digits of `values`, or None unless all are integers."""
    try:
        text = msgspec.json.encode(values)[1:-1]
    except TypeError, ValueError:
        return None
    # The JSON of every other type has a character that is not in this set.
    if text.translate(None, b"0123456789-,"):
        return None
    return _split_bytes(text, b",")


def _split_bytes(text: bytes, separator: bytes) -> CsrArray:
    """Returns `text.split(separator)` as one array, for a separator of one byte."""
    separator_offsets = (np.frombuffer(text, np.uint8) == ord(separator)).nonzero()[0]
    starts = np.empty(len(separator_offsets) + 2, np.int64)
    starts[0] = 0
    starts[1:-1] = separator_offsets - np.arange(len(separator_offsets))
    starts[-1] = len(text) - len(separator_offsets)
    return CsrArray(starts, np.frombuffer(text.translate(None, separator), np.uint8))


def find_oversized_baskets(baskets: EncodedBaskets) -> ErrorsByIndex:
    """Returns the errors of the baskets that exceed `MAX_BASKET_ITEMS` or `MAX_LABEL_BYTES`."""
    errors: ErrorsByIndex = {}
    labels = baskets.items.labels
    item_ids = baskets.items.ids
    # Scanning a label costs a fraction of looking one up, so scan them all if there are few.
    if len(labels) > 4 * len(item_ids) or labels.sizes.max(initial=0) > MAX_LABEL_BYTES:
        label_starts = labels.utf8.starts
        indices = item_ids.astype(np.int64)
        is_too_long = label_starts[1:][indices] - label_starts[indices] > MAX_LABEL_BYTES
        if is_too_long.any():
            detail = f"an item is longer than {MAX_LABEL_BYTES:,} bytes"
            invalid_indices = np.flatnonzero(baskets.filter_items(is_too_long).sizes).tolist()
            errors = dict.fromkeys(invalid_indices, InvalidRecordError("too_large", detail))
    sizes = baskets.sizes
    for index in (sizes > MAX_BASKET_ITEMS).nonzero()[0].tolist():
        detail = f"a basket of {sizes[index]:,} items; the limit is {MAX_BASKET_ITEMS:,}"
        errors[index] = InvalidRecordError("too_large", detail)
    return errors


class GlobFilter:
    """Applies `--include` and `--exclude`. An item is kept if it is included and not excluded."""

    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        include_pattern = compile_globs(include or ["*"])
        exclude_pattern = compile_globs(exclude)

        @lru_cache(_GLOB_CACHE_SIZE)
        def is_kept(label: str) -> bool:
            return bool(include_pattern.match(label)) and not exclude_pattern.match(label)

        self._is_kept = is_kept
        self._states: WeakKeyDictionary[ItemDictionary, NDArray[np.uint8]] = WeakKeyDictionary()
        """For each live dictionary, `_UNTESTED`, `_KEPT` or `_DROPPED` by item id."""

    def filter_baskets(self, baskets: EncodedBaskets) -> EncodedBaskets:
        dictionary = baskets.items.dictionary
        item_ids = baskets.items.ids
        if isinstance(dictionary, StringArray):
            mask = self._match_labels(dictionary)[item_ids]
        else:
            mask = self._match_ids(dictionary, item_ids)
        return baskets if mask.all() else baskets.filter_items(mask)

    def _match_labels(self, labels: StringArray) -> BoolArray:
        return np.fromiter(map(self._is_kept, labels.tolist()), np.bool_, len(labels))

    def _match_ids(self, dictionary: ItemDictionary, item_ids: UInt32Array) -> BoolArray:
        """Returns whether each item is kept. An id is matched against the globs only once."""
        states = self._states.get(dictionary, np.empty(0, np.uint8))
        if len(states) < len(dictionary):
            states = np.append(states, np.full(len(dictionary), _UNTESTED, np.uint8))
            self._states[dictionary] = states
        untested_ids = np.unique(item_ids[states[item_ids] == _UNTESTED]).astype(np.int64)
        is_kept = self._match_labels(dictionary.labels.take(untested_ids))
        states[untested_ids] = np.where(is_kept, _KEPT, _DROPPED)
        mask: BoolArray = states[item_ids] == _KEPT
        return mask
