"""One complete mining result, indexed for the API's queries."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, count
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET, Raw
from numpy.typing import NDArray

from mfi_core import CsrArray, Suggester, normalize_item, starts_from_sizes
from mfi_worker.model.records import Int64Array
from mfi_worker.model.results import (
    ITEM_FIELDS,
    EntryListName,
    ItemsetEntry,
    Json,
    ResultRecord,
    RuleEntry,
)

_INDEX_BATCH_SIZE = 200
"""The number of entries per indexing step. One step takes less than a millisecond."""
_PART_DECODER = msgspec.json.Decoder(ResultRecord[list[Raw], list[Raw]])
_ENTRY_DECODERS: dict[EntryListName, msgspec.json.Decoder[Any]] = {
    "itemsets": msgspec.json.Decoder(list[ItemsetEntry]),
    "rules": msgspec.json.Decoder(list[RuleEntry]),
}
_RULE_DECODER = msgspec.json.Decoder(RuleEntry)
_MEASURE_FIELDS = {"itemsets": ("support",), "rules": ("count", "confidence", "lift")}
_NON_HEADER_FIELDS = (
    "version",
    "kind",
    "part",
    "parts",
    "settings",
    "checksum",
    "itemsets",
    "rules",
)


class EntryTable:
    """The itemsets or the rules of a result, with one row per entry.

    Attributes:
        encoded_entries: The JSON of each row, as it was published.
        columns: Arrays by name, set by `finalize`. They are the measures of each row, `hashes`
            (the hash of each itemset), and `side_sizes` and `item_ids`, which make up `sides`.
        sides: The item ids of each side, set by `finalize`. An itemset has one side. A rule has
            two consecutive sides: its antecedent and its consequent.
    """

    def __init__(self, entry_type: EntryListName, item_ids: dict[str, int]) -> None:
        """`item_ids` is shared by a result's tables, and assigns an id to a new item on lookup."""
        self._entry_type = entry_type
        self._item_ids = item_ids
        self.encoded_entries: list[bytes] = []
        column_names = ("side_sizes", "item_ids", "hashes", *_MEASURE_FIELDS[entry_type])
        self._column_chunks: dict[str, list[NDArray[Any]]] = {
            name: [np.empty(0, np.int64)] for name in column_names
        }

    def append_entries(self, raw_entries: list[Raw]) -> None:
        """Appends one row per entry. Raises a msgspec error if an entry is invalid."""
        self.encoded_entries += map(bytes, raw_entries)
        entries = _ENTRY_DECODERS[self._entry_type].decode(b"[%b]" % b",".join(raw_entries))
        sides = [
            getattr(entry, field) for entry in entries for field in ITEM_FIELDS[self._entry_type]
        ]
        if not all(sides):
            raise msgspec.ValidationError(f"an entry of `{self._entry_type}` has no items")
        for field in _MEASURE_FIELDS[self._entry_type]:
            self._append_chunk(field, [getattr(entry, field) for entry in entries], np.float64)
        item_ids = list(map(self._item_ids.__getitem__, chain.from_iterable(sides)))
        self._append_chunk("item_ids", item_ids, np.int64)
        self._append_chunk("side_sizes", list(map(len, sides)), np.int64)
        if self._entry_type == "itemsets":
            self._append_chunk("hashes", list(map(hash, map(tuple, sides))), np.int64)

    def _append_chunk(self, column_name: str, values: list[Any], dtype: type[np.number]) -> None:
        self._column_chunks[column_name].append(np.array(values, dtype))

    def finalize(self) -> None:
        """Builds `columns` and `sides`. No entries can be appended afterwards."""
        # Popping frees the chunks of one column before the next is concatenated.
        self.columns = {
            name: np.concatenate(self._column_chunks.pop(name))
            for name in list(self._column_chunks)
        }
        side_offsets = starts_from_sizes(self.columns["side_sizes"])
        self.sides = CsrArray(side_offsets, self.columns["item_ids"])

    def select_rows(
        self, required_items: Sequence[str], min_size: int, limit: int | None
    ) -> Int64Array:
        """Returns the indices of the first `limit` matching rows, or of all if `limit` is None.

        A row matches if it has at least `min_size` items, including all `required_items`.
        """
        row_offsets = self.sides.starts[:: len(ITEM_FIELDS[self._entry_type])]
        mask = np.diff(row_offsets) >= min_size
        for item in set(map(normalize_item, required_items)) - {None}:
            item_id = self._item_ids.get(item or "", -1)
            value_indices = np.flatnonzero(self.sides.values == item_id)
            contains_item = np.zeros(len(mask), np.bool_)
            contains_item[np.searchsorted(row_offsets, value_indices, "right") - 1] = True
            mask &= contains_item
            if not mask.any():
                break
        return np.flatnonzero(mask)[:limit]


class IndexedResult:
    """A result that can be queried once `index_entries` is exhausted and `finalize` has run.

    Attributes:
        header: The result's public fields, other than its itemsets and rules.
        item_ids: The id of every item in the result.
        tables: The table `itemsets` and, if the worker publishes rules, the table `rules`.
    """

    def __init__(self, encoded_parts: list[bytes]) -> None:
        """`encoded_parts` are the Kafka record values of the result's parts, in order."""
        self._encoded_parts = encoded_parts
        self.header = Json()
        self.item_ids: dict[str, int] = defaultdict(count().__next__)
        self.tables = {
            entry_type: EntryTable(entry_type, self.item_ids) for entry_type in ITEM_FIELDS
        }

    def index_entries(self) -> Iterator[None]:
        """Decodes the parts, and yields before each batch so that the event loop can run.

        Raises a msgspec error if an entry is invalid.
        """
        has_rules = False
        for encoded_part in self._encoded_parts:
            record = _PART_DECODER.decode(encoded_part)
            has_rules |= record.rules is not UNSET
            for entry_type, table in self.tables.items():
                raw_entries = getattr(record, entry_type) or []
                for start in range(0, len(raw_entries), _INDEX_BATCH_SIZE):
                    yield
                    table.append_entries(raw_entries[start : start + _INDEX_BATCH_SIZE])
        self.header = {
            name: value
            for name, value in msgspec.structs.asdict(record).items()
            if name not in _NON_HEADER_FIELDS and value is not UNSET
        }
        self._encoded_parts = []
        if not has_rules:
            del self.tables["rules"]

    def finalize(self) -> None:
        """Builds the columns and the rule index. It runs mostly in numpy, without the GIL."""
        for table in self.tables.values():
            table.finalize()
        if rules := self.tables.get("rules"):
            side_indices = np.arange(2 * len(rules.encoded_entries))
            self._suggester = Suggester(
                self.item_ids, rules.sides, side_indices[::2], side_indices[1::2], rules.columns
            )

    def suggest_items(self, cart: Sequence[str], limit: int | None) -> list[Json]:
        """Returns the best `limit` suggestions for `cart`, or all if `limit` is None."""
        encoded_rules = self.tables["rules"].encoded_entries
        rows = self._suggester.find_best_rules(cart, limit).tolist()
        rules = (_RULE_DECODER.decode(encoded_rules[row]) for row in rows)
        return [
            {
                "item": rule.consequent[0],
                "because": rule.antecedent,
                "count": rule.count,
                "confidence": rule.confidence,
                "lift": rule.lift,
            }
            for rule in rules
        ]

    def get_supports_in(self, other: IndexedResult) -> list[float]:
        """Returns the support in `other` of each itemset of this result, or 0 if it is absent."""
        other_hashes, other_supports = other._supports_by_hash
        hashes = self.tables["itemsets"].columns["hashes"]
        indices = np.searchsorted(other_hashes[:-1], hashes)
        is_present = other_hashes[indices] == hashes
        supports: list[float] = (other_supports[indices] * is_present).tolist()
        return supports

    @cached_property
    def _supports_by_hash(self) -> tuple[Int64Array, NDArray[np.float64]]:
        """The sorted itemset hashes and their supports.

        Both arrays end in a sentinel, for lookups past the end. `hash` never returns -1.
        """
        columns = self.tables["itemsets"].columns
        order = np.argsort(columns["hashes"])
        hashes = columns["hashes"][order]
        supports = columns["support"][order].round(6)
        return np.append(hashes, -1), np.append(supports, 0)
