"""Converts results from arrays to Python objects on access, or directly to JSON.

The JSON writers create no Python object per itemset or rule, which would cost more than mining.
"""

import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np

from mfi_core.arrays import (
    Array,
    CsrArray,
    Int64Array,
    UInt8Array,
    UInt32Array,
    invert_indices,
    map_and_sort_rows,
    split_rows,
    starts_from_sizes,
)
from mfi_core.dictionary import StringArray
from mfi_core.jit.kernel import inline, kernel
from mfi_core.query import validate_top

_ITERATION_BATCH_SIZE = 4096

_HEX_DIGITS = b"0123456789abcdef"
_QUOTE = ord('"')
_BACKSLASH = ord("\\")
_COMMA = ord(",")
_LETTER_U = ord("u")
_DIGIT_ZERO = ord("0")


class LazySequence[Element](Sequence[Element]):
    """A sequence that is stored in arrays, and creates its elements on access."""

    @overload
    def __getitem__(self, index: int) -> Element: ...
    @overload
    def __getitem__(self, index: slice) -> list[Element]: ...
    def __getitem__(self, index: int | slice) -> Element | list[Element]:
        if isinstance(index, slice):
            return self._build_elements(np.arange(*index.indices(len(self))))
        return self._build_elements(np.array([range(len(self))[index]]))[0]

    def __iter__(self) -> Iterator[Element]:
        for start in range(0, len(self), _ITERATION_BATCH_SIZE):
            yield from self[start : start + _ITERATION_BATCH_SIZE]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other, strict=False))

    @abstractmethod
    def _build_elements(self, rows: Int64Array) -> list[Element]: ...


def decode_itemsets(itemsets: CsrArray, labels: list[str]) -> list[tuple[str, ...]]:
    """Returns each itemset as a tuple of its labels."""
    all_labels = tuple(map(labels.__getitem__, itemsets.values.tolist()))
    return list(split_rows(all_labels, itemsets.starts))


def find_top_candidates(
    sizes: Int64Array, scores: Array, min_size: int, top: int | None
) -> Int64Array:
    """Returns the rows of at least `min_size` with the `top` highest `scores`, including ties.

    Only these rows then need to be sorted.
    """
    mask = sizes >= min_size
    top = validate_top(top)
    if top and len(eligible_scores := scores[mask]) > top:
        mask &= scores >= np.partition(eligible_scores, -top)[-top]
    return np.flatnonzero(mask)


def sort_labels(labels: StringArray, itemsets: CsrArray) -> tuple[StringArray, CsrArray]:
    """Returns the labels sorted, and `itemsets` with the new ids, ascending within each."""
    order = labels.argsort()
    items = map_and_sort_rows(itemsets, invert_indices(order, len(labels)))
    return labels.take(order), CsrArray(itemsets.starts, items)


def serialize_itemsets(
    labels: StringArray, itemsets: CsrArray, counts: Int64Array, basket_count: int | Int64Array
) -> tuple[bytes, Int64Array]:
    """Returns each itemset as a JSON object followed by a comma, and the offsets of the objects.

    `counts` descend, so equal counts are adjacent and share one formatted suffix.
    """
    supports = counts / basket_count
    is_new_suffix = np.ones(len(counts), np.bool_)
    is_new_suffix[1:] = (counts[1:] != counts[:-1]) | (supports[1:] != supports[:-1])
    metrics = zip(counts[is_new_suffix].tolist(), supports[is_new_suffix].tolist(), strict=True)
    suffixes = StringArray.of(
        [f'],"count":{count},"support":{support}}},' for count, support in metrics]
    )
    suffix_ids = np.cumsum(is_new_suffix) - 1
    text = _serialize_item_lists(labels, itemsets, b'{"items":[', suffix_ids, suffixes)
    return text.values.tobytes(), text.starts


def serialize_rules(
    labels: StringArray,
    itemsets: CsrArray,
    antecedents: Array,
    consequents: Array,
    metrics: dict[str, Array],
) -> tuple[bytes, Int64Array]:
    """Like `serialize_itemsets`, for rules whose two sides are indices into `itemsets`.

    A rule is a concatenation of one fragment per field. Each distinct fragment is formatted once.
    """
    suffix_ids = np.zeros(len(itemsets.starts) - 1, np.int64)
    suffixes = StringArray.of(["],"])
    field_fragments = [
        _serialize_item_lists(labels, itemsets, prefix, suffix_ids, suffixes)
        for prefix in (b'{"antecedent":[', b'"consequent":[')
    ]
    fragment_ids = [antecedents, consequents]
    for position, (name, values) in enumerate(metrics.items(), 1):
        distinct_values, value_ids = np.unique(values, return_inverse=True)
        terminator = "}," if position == len(metrics) else ","
        fragments = [f'"{name}":{value}{terminator}' for value in distinct_values.tolist()]
        field_fragments.append(StringArray.of(fragments).utf8)
        fragment_ids.append(value_ids)
    field_offsets = np.cumsum([0, *(len(field.starts) - 1 for field in field_fragments[:-1])])
    rows = (np.column_stack(fragment_ids) + field_offsets).ravel()
    text = CsrArray.concat(field_fragments).take(rows)
    return text.values.tobytes(), text.starts[:: len(field_fragments)].copy()


def measure_item_lists(labels: StringArray, itemsets: CsrArray) -> Int64Array:
    """Returns the number of bytes that the items of each itemset take in JSON."""
    quoted_starts, _ = _quote_labels(*labels.utf8)
    item_offsets = starts_from_sizes(np.diff(quoted_starts)[itemsets.values])
    return np.diff(item_offsets[itemsets.starts])


def _serialize_item_lists(
    labels: StringArray,
    itemsets: CsrArray,
    prefix: bytes,
    suffix_ids: Int64Array,
    suffixes: StringArray,
) -> CsrArray:
    """Returns, for itemset `i`: `prefix`, its quoted labels, and `suffixes[suffix_ids[i]]`."""
    prefix_bytes = np.frombuffer(bytearray(prefix), np.uint8)
    quoted_labels = _quote_labels(*labels.utf8)
    return CsrArray(
        *_write_item_lists(*itemsets, *quoted_labels, prefix_bytes, suffix_ids, *suffixes.utf8)
    )


@kernel
def _quote_labels(starts: Int64Array, text: UInt8Array) -> tuple[Int64Array, UInt8Array]:
    """Returns each label as a JSON string followed by a comma."""
    quoted_starts = np.zeros(len(starts), np.int64)
    quoted = np.empty(6 * len(text) + 3 * len(starts), np.uint8)
    end = 0
    for label in range(len(starts) - 1):
        quoted[end] = _QUOTE
        end += 1
        for index in range(starts[label], starts[label + 1]):
            byte = text[index]
            quoted[end] = byte
            if byte == _QUOTE or byte == _BACKSLASH:  # noqa: SIM109
                quoted[end] = _BACKSLASH
                quoted[end + 1] = byte
                end += 1
            elif byte < 32 or byte == 127:
                quoted[end] = _BACKSLASH
                quoted[end + 1] = _LETTER_U
                quoted[end + 2] = _DIGIT_ZERO
                quoted[end + 3] = _DIGIT_ZERO
                quoted[end + 4] = _HEX_DIGITS[byte >> 4]
                quoted[end + 5] = _HEX_DIGITS[byte & 15]
                end += 5
            end += 1
        quoted[end] = _QUOTE
        quoted[end + 1] = _COMMA
        end = end + 2
        quoted_starts[label + 1] = end
    return quoted_starts, quoted


@inline
def _append_string(
    target: UInt8Array, end: int, starts: Int64Array, text: UInt8Array, string_id: int
) -> int:
    """Copies one string of `starts` and `text` to `target[end:]`, and returns the new end."""
    start = starts[string_id]
    size = starts[string_id + 1] - starts[string_id]
    for offset in range(size):
        target[np.uint64(end + offset)] = text[np.uint64(start + offset)]
    return int(end + size)


@kernel
def _write_item_lists(
    starts: Int64Array,
    items: UInt32Array,
    label_starts: Int64Array,
    label_text: UInt8Array,
    prefix: UInt8Array,
    suffix_ids: Int64Array,
    suffix_starts: Int64Array,
    suffix_text: UInt8Array,
) -> tuple[Int64Array, UInt8Array]:
    size = len(suffix_ids) * (len(prefix) - 1)
    for index in range(len(items)):
        size += label_starts[items[index] + 1] - label_starts[items[index]]
    for index in range(len(suffix_ids)):
        size += suffix_starts[suffix_ids[index] + 1] - suffix_starts[suffix_ids[index]]
    text = np.empty(size, np.uint8)
    text_starts = np.zeros(len(starts), np.int64)
    for row in range(len(suffix_ids)):
        end = text_starts[row]
        for index in range(len(prefix)):
            text[np.uint64(end + index)] = prefix[index]
        end += len(prefix)
        for index in range(starts[row], starts[row + 1]):
            end = _append_string(text, end, label_starts, label_text, items[np.uint64(index)])
        # The suffix overwrites the last item's comma.
        text_starts[row + 1] = _append_string(
            text, end - 1, suffix_starts, suffix_text, suffix_ids[row]
        )
    return text_starts, text
