"""The changes topic: a record when an itemset enters the result, and a tombstone when it leaves."""

from itertools import repeat
from typing import Literal

import msgspec
import numpy as np

from mfi_core import Baskets, CsrArray, ItemDictionary, split_rows, starts_from_sizes
from mfi_worker.mining.results import JsonObjects, MiningResult
from mfi_worker.model.published import ItemsetStatus, PublishedChanges, PublishedState
from mfi_worker.model.records import BoolArray, Int64Array, Key

RemovalReason = Literal["grew", "ended", "filtered", "dropped"]
Change = tuple[bytes, bytes | None, RemovalReason | None]
"""A record's key and value and, for a tombstone, why its itemset left."""

_REASONS_BY_CODE: tuple[RemovalReason, ...] = ("ended", "grew", "filtered")
_ITEM_LISTS_DECODER = msgspec.json.Decoder(list[list[str]])


class _PublishedItemsets:
    """The status of one key's itemsets, with no Python object for each.

    An itemset's name is its JSON, `"items":[...]`. It has an id while it is published or pending.
    """

    def __init__(self) -> None:
        self._names = ItemDictionary(8)
        self.is_published: BoolArray = np.zeros(0, np.bool_)
        self.pending_counts: Int64Array = np.zeros(0, np.int64)
        """In how many consecutive results each itemset's presence differed from `is_published`."""

    def encode_names(self, names: CsrArray) -> Int64Array:
        """Returns the names' ids. Earlier ids become invalid, as unused ones may be reclaimed."""
        live_ids = self.get_live_ids()
        if len(self._names) > 2 * len(live_ids) + 64:
            live_names = self._names.take(live_ids)
            self._names = ItemDictionary(2 * len(live_ids) + 8)
            self._names.add(live_names)
            self.is_published = self.is_published[live_ids]
            self.pending_counts = self.pending_counts[live_ids]
        ids = self._names.add(names).astype(np.int64)
        if new_count := len(self._names) - len(self.pending_counts):
            self.is_published = np.concatenate([self.is_published, np.zeros(new_count, np.bool_)])
            self.pending_counts = np.concatenate(
                [self.pending_counts, np.zeros(new_count, np.int64)]
            )
        return ids

    def get_live_ids(self) -> Int64Array:
        return np.flatnonzero(self.is_published | (self.pending_counts > 0))

    def get_names(self, ids: Int64Array) -> list[bytes]:
        starts, text = self._names.take(ids)
        return list(split_rows(text.tobytes(), starts))

    def get_statuses(
        self, ids: Int64Array, names: list[bytes] | None = None
    ) -> dict[bytes, ItemsetStatus]:
        """`names` are those of `ids`, if the caller has them already."""
        statuses = zip(
            self.is_published[ids].tolist(), self.pending_counts[ids].tolist(), strict=True
        )
        return dict(zip(names or self.get_names(ids), statuses, strict=True))

    def update(self, statuses: dict[bytes, ItemsetStatus]) -> None:
        name_sizes = np.fromiter(map(len, statuses), np.int64, len(statuses))
        text = np.frombuffer(bytearray().join(statuses), np.uint8)
        ids = self.encode_names(CsrArray(starts_from_sizes(name_sizes), text))
        columns = np.array(list(statuses.values()), np.int64).reshape(-1, 2).T
        self.is_published[ids], self.pending_counts[ids] = columns


class ChangeTracker:
    def __init__(self, topic: str, debounce_count: int) -> None:
        """An itemset enters or leaves after `debounce_count` consecutive results that say so."""
        self.topic = topic
        self._debounce_count = debounce_count
        self._windows: dict[Key, _PublishedItemsets] = {}
        self._unsaved: list[tuple[Key, dict[bytes, ItemsetStatus]]] = []
        self._orphaned_keys: list[str] = []

    def compute_changes(self, result: MiningResult) -> list[Change]:
        """Returns the added itemsets in result order, then the removed ones ordered by name."""
        key = result.header.key
        itemsets = result.itemsets
        if not len(itemsets) and key not in self._windows:
            return []
        if key not in self._windows:
            self._windows[key] = _PublishedItemsets()
        window = self._windows[key]
        result_ids = window.encode_names(_extract_names(itemsets))
        is_present = np.zeros(len(window.is_published), np.bool_)
        is_present[result_ids] = True
        differs = is_present != window.is_published
        changed_ids = np.flatnonzero(differs | (window.pending_counts > 0))
        if not len(changed_ids):
            return []
        window.pending_counts = (window.pending_counts + 1) * differs
        is_toggled = window.pending_counts >= self._debounce_count
        window.is_published ^= is_toggled
        window.pending_counts[is_toggled] = 0
        # Most itemsets of a dense window change at every slide, so each name is built only once.
        changed_names = window.get_names(changed_ids)
        names = np.empty(len(is_present), object)
        names[changed_ids] = changed_names
        self._unsaved.append((key, window.get_statuses(changed_ids, changed_names)))

        entered_rows = np.flatnonzero(is_toggled[result_ids])
        entered_keys = _build_record_keys(key, names[result_ids[entered_rows]].tolist())
        prefix = b'{"version":1,"key":%b,"sequence":%d,' % (
            msgspec.json.encode(key),
            result.header.sequence,
        )
        # Each object without its opening brace and the comma that follows it.
        starts = (itemsets.starts[entered_rows] + 1).tolist()
        ends = (itemsets.starts[entered_rows + 1] - 1).tolist()
        fields = map(itemsets.text.__getitem__, map(slice, starts, ends, strict=True))
        removed_names = sorted(names[is_toggled & ~is_present].tolist())
        removal_reasons = _find_removal_reasons(removed_names, result)
        return [
            *zip(entered_keys, map(prefix.__add__, fields), repeat(None)),
            *zip(_build_record_keys(key, removed_names), repeat(None), removal_reasons),
        ]

    def remove_key(self, key: Key) -> list[Change]:
        """Returns tombstones for the itemsets of a key that has expired."""
        window = self._windows.pop(key, None)
        if window is None:
            return []
        statuses = window.get_statuses(window.get_live_ids())
        self._unsaved.append((key, dict.fromkeys(statuses, (False, 0))))
        names = [name for name, (is_published, _) in statuses.items() if is_published]
        return [(record_key, None, "dropped") for record_key in _build_record_keys(key, names)]

    def remove_orphaned_keys(self) -> list[Change]:
        """Returns tombstones for restored keys without a window, e.g. those an upgrade renamed."""
        orphaned_keys = self._orphaned_keys
        self._orphaned_keys = []
        return [change for key in orphaned_keys for change in self.remove_key(key)]

    def pop_updates(self) -> PublishedChanges | None:
        """Returns what has changed since the last call."""
        windows = [(key, statuses) for key, statuses in self._unsaved if statuses]
        self._unsaved = []
        return PublishedChanges(self.topic, windows) if windows else None

    def take_snapshot(self) -> PublishedChanges | None:
        windows = [
            (key, statuses)
            for key, window in self._windows.items()
            if (statuses := window.get_statuses(window.get_live_ids()))
        ]
        return PublishedChanges(self.topic, windows) if windows else None

    def restore(self, entries: list[PublishedState], live_keys: set[Key]) -> None:
        """`live_keys` are those that have a window."""
        for entry in entries:
            if isinstance(entry, PublishedChanges) and entry.topic == self.topic:
                for key, statuses in entry.windows:
                    self._windows.setdefault(key, _PublishedItemsets()).update(statuses)
        self._orphaned_keys = [
            key for key in self._windows if key is not None and key not in live_keys
        ]


def _find_removal_reasons(names: list[bytes], result: MiningResult) -> list[RemovalReason]:
    """An itemset is still frequent exactly if one of the unfiltered itemsets contains it."""
    if not names:
        return []
    unfiltered = result.unfiltered_itemsets
    assert unfiltered is not None
    item_lists = b",".join(map(bytes.removeprefix, names, repeat(b'"items":')))
    removed = Baskets.from_lists(_ITEM_LISTS_DECODER.decode(b"[%b]" % item_lists))
    codes = np.minimum(unfiltered.count_supersets(removed), 1)
    if len(result.itemsets) < len(unfiltered):
        # An itemset that is itself among the unfiltered ones was only filtered out.
        for size in np.unique(removed.sizes).tolist():
            rows = np.flatnonzero((removed.sizes == size) & (codes == 1))
            codes[rows] += unfiltered.count_supersets(removed.take(rows), size) > 0
    return list(map(_REASONS_BY_CODE.__getitem__, codes.tolist()))


def _extract_names(itemsets: JsonObjects) -> CsrArray:
    """Returns each object's `"items":[...]`, which ends at the object's last square bracket."""
    text = np.frombuffer(bytearray(itemsets.text), np.uint8)
    brackets = np.flatnonzero(text == ord("]"))
    bounds = np.repeat(itemsets.starts + 1, 2)[:-1]
    bounds[1::2] = brackets[np.searchsorted(brackets, itemsets.starts[1:]) - 1] + 1
    return CsrArray(bounds, text).take(np.arange(0, 2 * len(itemsets), 2))


def _build_record_keys(key: Key, names: list[bytes]) -> list[bytes]:
    prefix = b'{"key":%b,' % msgspec.json.encode(key)
    return [prefix + name + b"}" for name in names]
