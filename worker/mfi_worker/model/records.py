"""Batches of records as columns: `RawBatch` before deserialization, `RecordBatch` after it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mfi_core import (
    Baskets,
    CsrArray,
    ItemDictionary,
    StringArray,
    group_indices,
    starts_from_sizes,
)
from mfi_worker.model.invalid_records import InvalidRecord

Int64Array = NDArray[np.int64]
UInt32Array = NDArray[np.uint32]
BoolArray = NDArray[np.bool_]

MAX_TIMESTAMP = 1 << 60
"""Later than any time of a stream, in milliseconds. A sum of a few of them fits in 64 bits."""
MIN_TIMESTAMP = -MAX_TIMESTAMP
UNLIMITED = 1 << 60
"""A count or a size that is never reached."""

Key = str | None
"""The value of `--window-by`, or None for the one window of a whole topic."""

OFFSET_BITS = 48
"""A record's position is `partition << OFFSET_BITS | offset`. In a file it is the line number."""


def unpack_position(position: int) -> tuple[int, int]:
    """Returns the partition and the offset."""
    return position >> OFFSET_BITS, position & (1 << OFFSET_BITS) - 1


class EncodedColumn:
    """Dictionary-encoded strings. The dictionary may hold strings that `ids` does not use.

    A task's columns share its growing `ItemDictionary`. A column that was read from a file or from
    the changelog brings its own `StringArray` of distinct strings.
    """

    __slots__ = ("dictionary", "ids")

    def __init__(self, dictionary: ItemDictionary | StringArray, ids: UInt32Array) -> None:
        self.dictionary = dictionary
        self.ids = ids

    @classmethod
    def from_strings(cls, strings: Sequence[str]) -> EncodedColumn:
        """Encodes `strings` as they are, with a dictionary of their own."""
        ids_by_string = dict(zip(dict.fromkeys(strings), count()))
        ids = np.fromiter(map(ids_by_string.__getitem__, strings), np.uint32, len(strings))
        return cls(StringArray.of(list(ids_by_string)), ids)

    @classmethod
    def concat(cls, columns: Sequence[EncodedColumn]) -> EncodedColumn:
        """Joins the columns. Strings are hashed only if their dictionaries differ."""
        dictionary = columns[0].dictionary
        if any(column.dictionary is not dictionary for column in columns):
            dictionary = ItemDictionary()
            columns = [column.encode_with(dictionary) for column in columns]
        return cls(dictionary, np.concatenate([column.ids for column in columns]))

    @property
    def labels(self) -> StringArray:
        """The dictionary's strings, indexed by id."""
        dictionary = self.dictionary
        return dictionary.labels if isinstance(dictionary, ItemDictionary) else dictionary

    def take(self, indices: Int64Array | slice) -> EncodedColumn:
        return EncodedColumn(self.dictionary, self.ids[indices])

    def compact(self) -> EncodedColumn:
        """Returns the same values with a dictionary of only the strings in use. Hashes nothing."""
        one_row = Baskets.from_arrays_unchecked(self.labels, np.array([0, len(self.ids)]), self.ids)
        compacted = one_row.take(np.zeros(1, np.int64))
        return EncodedColumn(compacted.labels, compacted.items)

    def encode_with(self, dictionary: ItemDictionary) -> EncodedColumn:
        """Returns the same values as ids of `dictionary`, which gains the strings that it lacks."""
        if self.dictionary is dictionary:
            return self
        compacted = self.compact()
        return EncodedColumn(dictionary, dictionary.add(compacted.labels.utf8).take(compacted.ids))

    def group_rows(self) -> tuple[list[str], CsrArray]:
        """Returns the distinct strings in order of first appearance, and each one's row indices."""
        compacted = self.compact()
        return compacted.labels.tolist(), group_indices(compacted.ids, len(compacted.labels))

    def to_strings(self) -> list[str]:
        compacted = self.compact()
        return list(map(compacted.labels.tolist().__getitem__, compacted.ids.tolist()))


@dataclass(frozen=True, slots=True)
class Dictionaries:
    """A task's dictionaries. Only the polling thread adds to them, and an id never changes."""

    items: ItemDictionary = field(default_factory=ItemDictionary)
    keys: ItemDictionary = field(default_factory=ItemDictionary)
    session_ids: ItemDictionary = field(default_factory=ItemDictionary)
    """Apart from the items because most ids occur in one basket and then never again."""

    @property
    def nbytes(self) -> int:
        return self.items.nbytes + self.keys.nbytes + self.session_ids.nbytes


class RecordBatch:
    """Immutable columns. A row is a record or, after session aggregation, a basket of several.

    It and `EncodedColumn` are plain classes, because msgspec would serialize a dataclass or a
    tuple field by field, and bypass the packed form in `state/columns.py`.
    """

    __slots__ = (
        "item_starts",
        "items",
        "keys",
        "position_starts",
        "positions",
        "session_ids",
        "timestamps",
    )

    def __init__(
        self,
        item_starts: Int64Array,
        items: EncodedColumn,
        timestamps: Int64Array,
        positions: Int64Array,
        position_starts: Int64Array | None = None,
        keys: EncodedColumn | None = None,
        session_ids: EncodedColumn | None = None,
    ) -> None:
        self.item_starts = item_starts
        """Row `i` holds the distinct items `items.ids[item_starts[i]:item_starts[i + 1]]`."""
        self.items = items
        self.timestamps = timestamps
        """Epoch milliseconds: from `--time`, or else the Kafka timestamp."""
        self.positions = positions
        self.position_starts = position_starts
        """The rows' ranges in `positions`. None if each row has exactly one position."""
        self.keys = keys
        """The values of `--window-by`."""
        self.session_ids = session_ids
        """The values of `--basket-by`."""

    def __replace__(self, **changes: Any) -> RecordBatch:
        """Supports `copy.replace`."""
        return RecordBatch(**{name: getattr(self, name) for name in self.__slots__} | changes)

    @classmethod
    def from_baskets(
        cls,
        baskets: Baskets,
        timestamps: Int64Array,
        positions: Int64Array,
        keys: EncodedColumn | None = None,
        session_ids: EncodedColumn | None = None,
    ) -> RecordBatch:
        """Makes one record of each basket."""
        items = EncodedColumn(baskets.labels, baskets.items)
        return cls(baskets.starts, items, timestamps, positions, None, keys, session_ids)

    @classmethod
    def concat(cls, batches: Sequence[RecordBatch]) -> RecordBatch:
        """Joins batches that have the same columns. No batches give an empty one."""
        if len(batches) <= 1:
            return batches[0] if batches else _EMPTY_BATCH
        keys = [batch.keys for batch in batches if batch.keys is not None]
        session_ids = [batch.session_ids for batch in batches if batch.session_ids is not None]
        position_starts = None
        if any(batch.position_starts is not None for batch in batches):
            position_counts = [batch.position_rows.sizes for batch in batches]
            position_starts = starts_from_sizes(np.concatenate(position_counts))
        return cls(
            starts_from_sizes(np.concatenate([batch.item_counts for batch in batches])),
            EncodedColumn.concat([batch.items for batch in batches]),
            np.concatenate([batch.timestamps for batch in batches]),
            np.concatenate([batch.positions for batch in batches]),
            position_starts,
            EncodedColumn.concat(keys) if keys else None,
            EncodedColumn.concat(session_ids) if session_ids else None,
        )

    def __len__(self) -> int:
        return len(self.timestamps)

    @property
    def nbytes(self) -> int:
        """The size of the columns, without their dictionaries."""
        columns = filter(None, (self.items, self.keys, self.session_ids))
        arrays = [self.item_starts, self.timestamps, self.positions, self.position_starts]
        arrays_size = sum(array.nbytes for array in arrays if array is not None)
        return arrays_size + sum(column.ids.nbytes for column in columns)

    @property
    def item_rows(self) -> CsrArray:
        return CsrArray(self.item_starts, self.items.ids)

    @property
    def item_counts(self) -> Int64Array:
        return self.item_rows.sizes

    @property
    def position_rows(self) -> CsrArray:
        if self.position_starts is None:
            return CsrArray(np.arange(len(self) + 1), self.positions)
        return CsrArray(self.position_starts, self.positions)

    @property
    def min_timestamp(self) -> int:
        return int(self.timestamps.min(initial=MAX_TIMESTAMP))

    @property
    def max_timestamp(self) -> int:
        return int(self.timestamps.max(initial=MIN_TIMESTAMP))

    def to_baskets(self) -> Baskets:
        """Returns the items as the miners take them, with only the labels in use."""
        items = self.items.compact()
        return Baskets.from_arrays_unchecked(items.labels, self.item_starts, items.ids)

    def take(self, indices: Int64Array) -> RecordBatch:
        """Returns a copy of the rows at `indices`."""
        item_starts, item_ids = self.item_rows.take(indices)
        position_starts = None
        if self.position_starts is None:
            positions = self.positions[indices]
        else:
            position_starts, positions = self.position_rows.take(indices)
        return RecordBatch(
            item_starts,
            EncodedColumn(self.items.dictionary, item_ids),
            self.timestamps[indices],
            positions,
            position_starts,
            self.keys and self.keys.take(indices),
            self.session_ids and self.session_ids.take(indices),
        )

    def filter_rows(self, keep: BoolArray) -> RecordBatch:
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def slice_rows(self, start: int, end: int) -> RecordBatch:
        """Returns the rows from `start` up to `end`, which share this batch's memory."""
        end = min(end, len(self))
        if end - start == len(self):
            return self
        rows = slice(start, end)
        item_starts, item_ids = self.item_rows.slice_rows(start, end)
        position_starts = None
        if self.position_starts is None:
            positions = self.positions[rows]
        else:
            position_starts, positions = self.position_rows.slice_rows(start, end)
        return RecordBatch(
            item_starts,
            EncodedColumn(self.items.dictionary, item_ids),
            self.timestamps[rows],
            positions,
            position_starts,
            self.keys and self.keys.take(rows),
            self.session_ids and self.session_ids.take(rows),
        )

    def encode_with(self, dictionaries: Dictionaries) -> RecordBatch:
        """Returns the same rows as ids of `dictionaries`. It costs nothing if they already are."""
        return RecordBatch(
            self.item_starts,
            self.items.encode_with(dictionaries.items),
            self.timestamps,
            self.positions,
            self.position_starts,
            self.keys and self.keys.encode_with(dictionaries.keys),
            self.session_ids and self.session_ids.encode_with(dictionaries.session_ids),
        )


_EMPTY_BATCH = RecordBatch(
    np.zeros(1, np.int64),
    EncodedColumn.from_strings([]),
    np.empty(0, np.int64),
    np.empty(0, np.int64),
)


class DecodeResult(NamedTuple):
    """What some messages or lines hold. One that is in neither list was a tombstone or filtered."""

    records: RecordBatch
    indices: Int64Array
    """Each record's index among the messages, ascending. For a file it is the line number."""
    invalid_records: list[InvalidRecord]


@dataclass(frozen=True, slots=True)
class RawBatch:
    """Messages of the input topic and, once they are deserialized, their records."""

    messages: NDArray[Any]
    """The Kafka client's message objects."""
    positions: Int64Array
    timestamps: Int64Array
    """The Kafka timestamps, or -1 where a message has none."""
    sizes: Int64Array
    """Each message's approximate size in memory, in bytes."""
    decoded: DecodeResult | None = None

    @classmethod
    def concat(cls, batches: Sequence[RawBatch]) -> RawBatch:
        """Joins batches of which all are deserialized, or none is."""
        if len(batches) == 1:
            return batches[0]
        decoded = None
        if results := [batch.decoded for batch in batches if batch.decoded is not None]:
            starts = np.cumsum([0, *map(len, batches)])
            decoded = DecodeResult(
                RecordBatch.concat([result.records for result in results]),
                np.concatenate([result.indices + starts[i] for i, result in enumerate(results)]),
                [invalid for result in results for invalid in result.invalid_records],
            )
        return cls(
            np.concatenate([batch.messages for batch in batches]),
            np.concatenate([batch.positions for batch in batches]),
            np.concatenate([batch.timestamps for batch in batches]),
            np.concatenate([batch.sizes for batch in batches]),
            decoded,
        )

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, indices: Int64Array) -> RawBatch:
        """Returns a copy of the messages at `indices`."""
        if self.decoded is None:
            return self._select(indices, None, None)
        record_indices = np.full(len(self), -1)
        record_indices[self.decoded.indices] = np.arange(len(self.decoded.indices))
        record_indices = record_indices[indices]
        has_record = np.flatnonzero(record_indices >= 0)
        return self._select(
            indices, self.decoded.records.take(record_indices[has_record]), has_record
        )

    def slice_rows(self, start: int, end: int) -> RawBatch:
        """Returns the messages from `start` up to `end`, which share this batch's memory."""
        if self.decoded is None:
            return self._select(slice(start, end), None, None)
        record_start, record_end = self.decoded.indices.searchsorted((start, end)).tolist()
        return self._select(
            slice(start, end),
            self.decoded.records.slice_rows(record_start, record_end),
            self.decoded.indices[record_start:record_end] - start,
        )

    def _select(
        self, rows: Int64Array | slice, records: RecordBatch | None, indices: Int64Array | None
    ) -> RawBatch:
        """`records` and `indices` are those of the selected messages, if they are deserialized."""
        positions = self.positions[rows]
        decoded = None
        if self.decoded is not None and records is not None and indices is not None:
            invalid_records = self.decoded.invalid_records
            if invalid_records:
                selected = set(positions.tolist())
                invalid_records = [
                    invalid for invalid in invalid_records if invalid.position in selected
                ]
            decoded = DecodeResult(records, indices, invalid_records)
        return RawBatch(
            self.messages[rows], positions, self.timestamps[rows], self.sizes[rows], decoded
        )
