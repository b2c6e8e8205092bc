"""Dictionary encoding of byte strings: item labels, and itemsets serialized as bytes."""

import secrets
from typing import NamedTuple

import numpy as np

from mfi_core.arrays import (
    CsrArray,
    Int64Array,
    UInt8Array,
    UInt32Array,
    ensure_capacity,
    split_rows,
    starts_from_sizes,
)
from mfi_core.hashing import HASH_MULTIPLIER, mix_hash
from mfi_core.jit.intrinsics import load_word, wrapping_multiply
from mfi_core.jit.kernel import inline, kernel

# A secret seed prevents hash flooding by crafted labels. No result depends on it.
_HASH_SEED = secrets.randbits(63)
_WORD_PADDING = np.zeros(8, np.uint8)


class StringArray:
    """An array of UTF-8 strings, without a Python object per string."""

    __slots__ = ("utf8",)

    def __init__(self, utf8: CsrArray) -> None:
        self.utf8 = utf8

    @classmethod
    def of(cls, strings: list[str]) -> StringArray:
        encoded = list(map(str.encode, strings))
        sizes = np.fromiter(map(len, encoded), np.int64, len(encoded))
        data = np.frombuffer(bytearray().join(encoded), np.uint8)
        return cls(CsrArray(starts_from_sizes(sizes), data))

    def __len__(self) -> int:
        return len(self.utf8.starts) - 1

    @property
    def sizes(self) -> Int64Array:
        """The length of each string in bytes."""
        return self.utf8.sizes

    def take(self, indices: Int64Array) -> StringArray:
        return StringArray(self.utf8.take(indices))

    def argsort(self) -> Int64Array:
        """Returns the indices that sort the strings as Python's `sorted` does."""
        return self.utf8.argsort(np.zeros(len(self), np.int64))

    def tolist(self) -> list[str]:
        return list(map(bytes.decode, split_rows(self.utf8.values.tobytes(), self.utf8.starts)))


class _HashTable(NamedTuple):
    slots: UInt32Array
    """Open addressing with linear probing: a string's id plus one, or 0 for an empty slot."""
    keys: Int64Array
    """By id: a string of up to 7 bytes packed with its length, or else a negative hash."""
    starts: Int64Array
    text: UInt8Array


class ItemDictionary:
    """Assigns the ids 0, 1, 2... to byte strings, in the order of their first appearance."""

    def __init__(self, capacity: int = 64) -> None:
        self._size = 0
        # The seed is stored with the table, so that a pickled one works in another process.
        self._seed = _HASH_SEED
        self._table = _HashTable(
            np.zeros(_compute_slot_count(capacity), np.uint32),
            np.zeros(capacity, np.int64),
            np.zeros(capacity + 1, np.int64),
            np.zeros(8 * capacity + 8, np.uint8),
        )

    @classmethod
    def of(cls, labels: StringArray) -> ItemDictionary:
        """Returns a dictionary of `labels`. If they are distinct, a label's id is its index."""
        dictionary = cls(len(labels) + 1)
        dictionary.add(labels.utf8)
        return dictionary

    def __len__(self) -> int:
        return self._size

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._table)

    @property
    def labels(self) -> StringArray:
        """A view of the current strings. Another thread may read it while more are added."""
        size = self._size
        table = self._table
        starts = table.starts[: size + 1]
        return StringArray(CsrArray(starts, table.text[: starts[-1]]))

    def copy_strings(self) -> CsrArray:
        """Returns a copy of all strings, by id."""
        starts = self._table.starts[: self._size + 1].copy()
        return CsrArray(starts, self._table.text[: starts[-1]].copy())

    def take(self, ids: Int64Array) -> CsrArray:
        """Returns a copy of the strings with these ids."""
        return CsrArray(self._table.starts, self._table.text).take(ids)

    def find(self, strings: CsrArray) -> UInt32Array:
        """Returns the id of each string, or `ABSENT`."""
        return self.find_padded(_add_padding(strings))

    def add(self, strings: CsrArray) -> UInt32Array:
        """Returns the id of each string, and inserts those that are new."""
        return self.add_padded(_add_padding(strings))

    def find_padded(self, strings: CsrArray) -> UInt32Array:
        """Like `find`, for `strings.values` with at least 8 bytes after the last string."""
        return self._look_up_ids(strings.values, strings.starts, False)

    def add_padded(self, strings: CsrArray) -> UInt32Array:
        """Like `add`, for `strings.values` with at least 8 bytes after the last string."""
        return self._look_up_ids(strings.values, strings.starts, True)

    def _look_up_ids(self, text: UInt8Array, starts: Int64Array, insert: bool) -> UInt32Array:
        ids = np.empty(len(starts) - 1, np.uint32)
        row = 0
        while True:
            row, self._size = _look_up_ids(
                self._table, self._size, self._seed, text, starts, insert, ids, row
            )
            if row == len(ids):
                return ids
            self._grow_table(int(starts[row + 1] - starts[row]))

    def _grow_table(self, length: int) -> None:
        """Ensures capacity for one more string of `length` bytes."""
        table = self._table
        size = self._size
        if table.starts[size] + length + 8 > len(table.text):
            text = ensure_capacity(table.text, int(table.starts[size]) * 3 // 2 + length + 8)
            table = table._replace(text=text)
            self._table = table
        if size == len(table.keys):
            capacity = size * 4 if size < 1 << 14 else size * 3 // 2
            self._table = _HashTable(
                np.zeros(_compute_slot_count(capacity), np.uint32),
                ensure_capacity(table.keys, capacity),
                ensure_capacity(table.starts, capacity + 1),
                table.text,
            )
            _rehash(self._table, size, self._seed)


def _add_padding(strings: CsrArray) -> CsrArray:
    return CsrArray(strings.starts, np.concatenate((strings.values, _WORD_PADDING)))


def _compute_slot_count(capacity: int) -> int:
    return 1 << (3 * capacity).bit_length()


@inline
def _load_masked_word(text: UInt8Array, start: int, length: int) -> int:
    """Returns the `min(length, 8)` bytes at `start` as a word."""
    return load_word(text, start) & (-1 if length >= 8 else (1 << 8 * length) - 1)


@inline
def _compute_key(text: UInt8Array, start: int, length: int, seed: int) -> int:
    """Returns the string's entry for `_HashTable.keys`."""
    if length < 8:
        return _load_masked_word(text, start, length) | length << 56
    key = seed ^ length
    for offset in range(0, length, 8):
        key = wrapping_multiply(
            key ^ _load_masked_word(text, start + offset, length - offset), HASH_MULTIPLIER
        )
        key ^= key >> 29 & 0x7FFFFFFFF
    return key | -1 << 63


@inline
def _equals_stored(
    table: _HashTable, string_id: int, text: UInt8Array, start: int, length: int
) -> bool:
    """Whether `text[start : start + length]` equals the stored string `string_id`."""
    stored_start = table.starts[string_id]
    is_equal = table.starts[string_id + 1] - stored_start == length
    for offset in range(0, length if is_equal else 0, 8):
        remaining = length - offset
        is_equal &= _load_masked_word(text, start + offset, remaining) == _load_masked_word(
            table.text, stored_start + offset, remaining
        )
    return bool(is_equal)


@kernel
def _look_up_ids(
    table: _HashTable,
    size: int,
    seed: int,
    text: UInt8Array,
    starts: Int64Array,
    insert: bool,
    ids: UInt32Array,
    row: int,
) -> tuple[int, int]:
    """Fills `ids[row:]`, and stops early if the table is full. Returns the new `row` and `size`."""
    slots = table.slots
    keys = table.keys
    slot_mask = len(table.slots) - 1
    while row < len(ids):
        start = starts[np.uint64(row)]
        length = starts[np.uint64(row + 1)] - start
        key = _compute_key(text, start, length, seed)
        slot = mix_hash(key ^ seed) & slot_mask
        while slots[slot]:
            string_id = np.uint32(slots[slot] - 1)
            if keys[string_id] == key and (
                key >= 0 or _equals_stored(table, int(string_id), text, start, length)
            ):
                break
            slot = slot + 1 & slot_mask
        if insert and not slots[slot]:
            end = table.starts[size]
            if size == len(keys) or end + length + 8 > len(table.text):
                break
            for offset in range(length):
                table.text[end + offset] = text[start + offset]
            keys[size] = key
            size += 1
            table.starts[size] = end + length
            slots[slot] = size
        # For an empty slot, this wraps around to `ABSENT`.
        ids[np.uint64(row)] = slots[slot] - 1
        row += 1
    return row, size


@kernel
def _rehash(table: _HashTable, size: int, seed: int) -> None:
    slot_mask = len(table.slots) - 1
    for string_id in range(size):
        slot = mix_hash(table.keys[string_id] ^ seed) & slot_mask
        while table.slots[slot]:
            slot = slot + 1 & slot_mask
        table.slots[slot] = string_id + 1
