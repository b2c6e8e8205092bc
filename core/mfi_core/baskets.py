"""A dictionary-encoded batch of baskets, and the encoding of Python values into item ids."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np

from mfi_core.arrays import (
    ABSENT,
    Array,
    BoolArray,
    CsrArray,
    Int64Array,
    UInt32Array,
    count_items,
    invert_indices,
    split_rows,
    starts_from_sizes,
)
from mfi_core.dataframes import RawBaskets, read_long_table, read_table, reject_one_hot_rows
from mfi_core.dictionary import ItemDictionary, StringArray
from mfi_core.errors import ItemError
from mfi_core.hashing import mix_hash
from mfi_core.items import ItemReader, find_unnormalized, normalize_item
from mfi_core.jit.kernel import kernel

_BATCH_SIZE = 4096

BasketSource = Any
"""Baskets in any form that `Baskets.of` accepts."""


class Baskets:
    """Immutable. Basket `i` is the distinct ids `items[starts[i]:starts[i + 1]]` into `labels`.

    >>> Baskets.of([["tea", " tea", None], [7]]).tolist()
    [['tea'], ['7']]
    """

    __slots__ = ("items", "labels", "starts")

    def __init__(self, labels: StringArray, starts: Int64Array, items: UInt32Array) -> None:
        """Validates and copies the arrays, as kernels check no bounds. Drops duplicate items."""
        if len(set(labels.tolist())) < len(labels):
            raise ValueError("a label is repeated")
        self.labels = labels
        self.starts = _require_integer_array(starts, "starts").astype(np.int64)
        items = _require_integer_array(items, "items")
        bounds = self.starts[:1].tolist() + self.starts[-1:].tolist()
        if bounds != [0, len(items)] or (self.starts[1:] < self.starts[:-1]).any():
            raise ValueError("starts must rise from 0 to the number of items")
        if len(items) and not 0 <= items.min() <= items.max() < len(labels):
            raise ValueError(f"an item has no label: ids must be in range({len(labels)})")
        items = items.astype(np.uint32)
        identity_map = np.arange(len(labels), dtype=np.uint32)
        self.items = items[: _remap_items(self.starts, items, identity_map)]

    @classmethod
    def from_arrays_unchecked(
        cls, labels: StringArray, starts: Int64Array, items: UInt32Array
    ) -> Baskets:
        """Wraps arrays that are valid by construction, without validating or copying them."""
        baskets = cls.__new__(cls)
        baskets.labels = labels
        baskets.starts = starts
        baskets.items = items
        return baskets

    @classmethod
    def of(cls, source: BasketSource) -> Baskets:
        """Encodes an iterable or a dict of baskets, a one-hot or padded table, or a list column."""
        if isinstance(source, Baskets):
            return source
        if type(source) is not list and (raw_baskets := read_table(source)):
            return cls._from_raw_baskets(raw_baskets)
        baskets = source.values() if isinstance(source, Mapping) else source
        if isinstance(baskets, Sized):
            reject_one_hot_rows(baskets)
        return cls.from_lists(baskets)

    @classmethod
    def from_table(cls, table: Any, basket_by: Any, items: Any) -> Baskets:
        """Encodes a table with one item per row, in the column `items`.

        `basket_by` is the name of the column with the basket id, or a list of names.

        >>> Baskets.from_table({"id": [1, 2, 1], "sku": ["a", "b", "c"]}, "id", "sku").tolist()
        [['b'], ['a', 'c']]
        """
        return cls._from_raw_baskets(read_long_table(table, basket_by, items))

    @classmethod
    def from_lists(cls, baskets: Iterable[Iterable[object]]) -> Baskets:
        """Encodes every value as an item, with `normalize_item` and without layout inference."""
        if isinstance(baskets, str | bytes | Mapping) or hasattr(baskets, "columns"):
            raise ItemError(f"expected an iterable of baskets, not a {type(baskets).__name__}")
        reader = ItemReader()
        dictionary = ItemDictionary(256)
        iterator = iter(baskets)
        size_chunks = [np.empty(0, np.int64)]
        item_chunks = [np.empty(0, np.uint32)]
        while batch := list(islice(iterator, _BATCH_SIZE)):
            sizes = np.empty(len(batch), np.int64)
            item_chunks += map(dictionary.add_padded, reader.read_strings(batch, sizes))
            size_chunks.append(sizes)
        starts = starts_from_sizes(np.concatenate(size_chunks))
        return cls._from_unnormalized(dictionary, starts, np.concatenate(item_chunks))

    @classmethod
    def concat(cls, parts: Sequence[Baskets]) -> Baskets:
        if len(parts) <= 1:
            return parts[0] if parts else cls.of([])
        dictionary = ItemDictionary(max(len(part.labels) for part in parts) + 64)
        remapped_parts = [
            CsrArray(part.starts, dictionary.add(part.labels.utf8).take(part.items))
            for part in parts
        ]
        return cls.from_arrays_unchecked(
            StringArray(dictionary.copy_strings()), *CsrArray.concat(remapped_parts)
        )

    @classmethod
    def _from_raw_baskets(cls, raw_baskets: RawBaskets) -> Baskets:
        strings, codes = raw_baskets.cells
        dictionary = ItemDictionary(256)
        string_ids = dictionary.add(strings.utf8)
        items = string_ids if codes is None else string_ids[codes]
        return cls._from_unnormalized(dictionary, raw_baskets.starts.astype(np.int64), items)

    @classmethod
    def _from_unnormalized(
        cls, dictionary: ItemDictionary, starts: Int64Array, items: UInt32Array
    ) -> Baskets:
        labels, id_map = _normalize_labels(StringArray(dictionary.copy_strings()))
        return cls.from_arrays_unchecked(
            labels, starts, items[: _remap_items(starts, items, id_map)]
        )

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: slice) -> Baskets:
        start, end, step = rows.indices(len(self))
        if step != 1:
            return self.take(np.arange(start, end, step))
        if end - start == len(self):
            return self
        starts, items = self.rows.slice_rows(start, max(start, end))
        return self._build_subset(starts, items.copy())

    def __iter__(self) -> Iterator[list[str]]:
        return iter(self.tolist())

    @property
    def rows(self) -> CsrArray:
        return CsrArray(self.starts, self.items)

    @property
    def sizes(self) -> Int64Array:
        return self.rows.sizes

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.rows, *self.labels.utf8))

    def count_items(self) -> Int64Array:
        """Returns the number of baskets that contain each item."""
        return count_items(self.items, len(self.labels))

    def take(self, rows: Int64Array) -> Baskets:
        """Returns the baskets with these indices, with only the labels that they use."""
        return self._build_subset(*self.rows.take(rows))

    def filter_items(self, mask: BoolArray) -> Baskets:
        """Returns all baskets, with only the items for which `mask` is true."""
        kept_ids = np.flatnonzero(mask)
        starts = self.starts.copy()
        items = self.items.copy()
        size = _remap_items(starts, items, invert_indices(kept_ids, len(self.labels)))
        return Baskets.from_arrays_unchecked(self.labels.take(kept_ids), starts, items[:size])

    def tolist(self) -> list[list[str]]:
        labels = list(map(self.labels.tolist().__getitem__, self.items.tolist()))
        return list(split_rows(labels, self.starts))

    def _build_subset(self, starts: Int64Array, items: UInt32Array) -> Baskets:
        """Returns these rows with only the labels that they use. Overwrites `items`."""
        used_ids = _compact_ids(items, np.zeros(len(self.labels), np.uint32))
        return Baskets.from_arrays_unchecked(self.labels.take(used_ids), starts, items)


def encode_baskets(baskets: list[Any], dictionary: ItemDictionary) -> CsrArray:
    """Returns `baskets` as rows of distinct ids of `dictionary`, to which it adds the new items.

    `dictionary` must contain only normalized labels, so that a hit needs no normalization.
    """
    sizes = np.empty(len(baskets), np.int64)
    chunks = [np.empty(0, np.uint32)]
    for strings in ItemReader().read_strings(baskets.copy(), sizes):
        ids = dictionary.find_padded(strings)
        misses = (ids == ABSENT).nonzero()[0]
        if len(misses):
            ids[misses] = _normalize_and_add(strings.take(misses), dictionary)
        chunks.append(ids)
    items = chunks[1] if len(chunks) == 2 else np.concatenate(chunks)
    return CsrArray(*_deduplicate_items(sizes, items))


def _normalize_and_add(strings: CsrArray, dictionary: ItemDictionary) -> UInt32Array:
    """Adds the normalized `strings` to `dictionary`. Returns their ids, `ABSENT` for a blank."""
    if not len(find_unnormalized(*strings)):
        return dictionary.add(strings)
    distinct_strings = ItemDictionary()
    string_ids = distinct_strings.add(strings)
    labels, label_indices = _normalize_labels(StringArray(distinct_strings.copy_strings()))
    item_ids = np.append(dictionary.add(labels.utf8), np.uint32(ABSENT))
    return item_ids[np.minimum(label_indices, len(labels))][string_ids]


def _normalize_labels(strings: StringArray) -> tuple[StringArray, UInt32Array]:
    """Returns the distinct labels of distinct `strings`, and each string's label or `ABSENT`."""
    candidates = find_unnormalized(*strings.utf8)
    originals = strings.take(candidates).tolist() if len(candidates) else []
    normalized = [normalize_item(original) for original in originals]
    if normalized == originals:
        return strings, np.arange(len(strings), dtype=np.uint32)
    dictionary = ItemDictionary(len(strings))
    id_map = np.full(len(strings), ABSENT, np.uint32)
    unchanged = np.delete(np.arange(len(strings)), candidates)
    id_map[unchanged] = dictionary.add(strings.take(unchanged).utf8)
    non_blank = candidates[[label is not None for label in normalized]]
    id_map[non_blank] = dictionary.add(StringArray.of(list(filter(None, normalized))).utf8)
    return StringArray(dictionary.copy_strings()), id_map


def _require_integer_array(values: Array, name: str) -> Array:
    values = np.asarray(values)
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a flat array of integers")
    return values


@kernel
def _remap_items(starts: Int64Array, items: UInt32Array, id_map: UInt32Array) -> int:
    """Applies `id_map` in place, dropping duplicates and `ABSENT`. Returns the new total size."""
    last_row = np.zeros(len(id_map), np.int64)
    size = 0
    start = 0
    for row in range(1, len(starts)):
        for index in range(start, starts[row]):
            item = id_map[items[np.uint64(index)]]
            if item != ABSENT and last_row[item] != row:
                last_row[item] = row
                items[np.uint64(size)] = item
                size += 1
        start = starts[row]
        starts[row] = size
    return size


@kernel
def _deduplicate_items(sizes: Int64Array, items: UInt32Array) -> tuple[Int64Array, UInt32Array]:
    """Drops each row's duplicates and `ABSENT` in place, and returns the new starts and items.

    Unlike `_remap_items`, it allocates nothing per id, so its cost is independent of their range.
    """
    slot_mask = 255
    for size in sizes:
        while slot_mask < 4 * size:
            slot_mask = 2 * slot_mask + 1
    starts = np.zeros(len(sizes) + 1, np.int64)
    # A hash set of the current row's items. Entries of earlier rows count as empty slots.
    slots = np.zeros(slot_mask + 1, np.int64)
    start = 0
    size = 0
    for row in range(len(sizes)):
        for index in range(start, start + sizes[row]):
            item = items[np.uint64(index)]
            key = row + 1 << 32 | item
            slot = mix_hash(key) & slot_mask
            while slots[np.uint64(slot)] >> 32 > row and slots[np.uint64(slot)] != key:
                slot = slot + 1 & slot_mask
            items[np.uint64(size)] = item
            size += (item != ABSENT) & (slots[np.uint64(slot)] != key)
            slots[np.uint64(slot)] = key
        start = start + sizes[row]
        starts[row + 1] = size
    return starts, items[:size]


@kernel
def _compact_ids(items: UInt32Array, new_ids: UInt32Array) -> Int64Array:
    """Renumbers `items` in place by first appearance, and returns the old id of each new id.

    `new_ids` is zero-filled scratch space, which receives each old id's new id plus one.
    """
    old_ids = np.empty(min(len(items), len(new_ids)) + 1, np.int64)
    count = 0
    for index in range(len(items)):
        item = items[index]
        is_new = new_ids[item] == 0
        old_ids[np.uint64(count)] = item
        count += is_new
        new_ids[item] += count * is_new
        items[index] = new_ids[item] - 1
    return old_ids[:count]
