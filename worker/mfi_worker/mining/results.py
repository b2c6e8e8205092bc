"""A mined result, and its serialization as one or more records."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET, Raw

from mfi_core import Itemsets, Rules
from mfi_worker.model.records import UNLIMITED, Int64Array, Key
from mfi_worker.model.results import (
    Filters,
    ResultKind,
    ResultRecord,
    ResultSettings,
    Target,
    WindowEntry,
    WindowInfo,
)

_PART_HEADER_BYTES = 64
"""Reserved for the part numbers and the name of the `rules` field."""
_ITEMSET_BYTES = 50
"""The approximate memory of an itemset that is not serialized."""
_RESULT_OVERHEAD_BYTES = 1024
_EMPTY_RANGE = 0, 0


@dataclass(frozen=True)
class JsonObjects:
    """Serialized JSON objects, each followed by a comma."""

    text: bytes
    starts: Int64Array

    @classmethod
    def from_entries(cls, entries: Itemsets | Rules) -> JsonObjects:
        return cls(*entries.to_json()) if len(entries) else cls(b"", np.zeros(1, np.int64))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def format_array(self, start: int, end: int) -> bytes:
        objects = memoryview(self.text)[self.starts[start] : self.starts[end]]
        return b"".join((b"[", objects[:-1], b"]"))

    def split_ranges(self, max_bytes: int) -> list[tuple[int, int]]:
        """Returns ranges of objects that fit in `max_bytes`, with at least one object in each."""
        ranges = []
        start = 0
        while start < len(self):
            end = int(np.searchsorted(self.starts, self.starts[start] + max_bytes, "right")) - 1
            end = max(end, start + 1)
            ranges.append((start, end))
            start = end
        return ranges


class ResultHeader(NamedTuple):
    """Identifies a result and its window."""

    kind: ResultKind
    key: Key
    sequence: int
    window: WindowInfo
    is_current: bool = True


@dataclass(slots=True)
class MiningResult:
    header: ResultHeader
    algorithm: str
    target: Target
    min_count: int
    requested_min_count: int
    filters: Filters
    itemsets: JsonObjects
    rules: JsonObjects | None
    total_itemsets: int
    total_rules: int
    """The two totals are from before the output filters."""
    unfiltered_itemsets: Itemsets | None = None
    """Kept only for the changes topic and for trends."""
    maximal_itemsets: Itemsets | None = None
    """For trends, if the target is not `maximal`."""

    @property
    def status(self) -> str:
        return "exact" if self.min_count == self.requested_min_count else "threshold_raised"

    @property
    def json_bytes(self) -> int:
        return len(self.itemsets.text) + (len(self.rules.text) if self.rules else 0)

    @property
    def nbytes(self) -> int:
        """The approximate size in memory."""
        itemset_count = len(self.unfiltered_itemsets or ()) + len(self.maximal_itemsets or ())
        return self.json_bytes + _ITEMSET_BYTES * itemset_count + _RESULT_OVERHEAD_BYTES

    def serialize(
        self,
        settings: ResultSettings | None = None,
        partition: int | None = None,
        max_record_bytes: int = UNLIMITED,
    ) -> list[bytes]:
        """Returns the result's parts: the itemsets first, and then any rules.

        The worker passes its `settings`, with which the result can be verified against the topic,
        and with `--window-by @key` the input's `partition`.
        """
        record = self._build_empty_record(settings, partition)
        max_bytes = max_record_bytes - len(msgspec.json.encode(record)) - _PART_HEADER_BYTES
        itemsets = self.itemsets
        rules = self.rules
        if self.json_bytes <= max(0, max_bytes):
            ranges = [((0, len(itemsets)), (0, len(rules or ())))]
        else:
            ranges = [(objects, _EMPTY_RANGE) for objects in itemsets.split_ranges(max_bytes)]
            if rules:
                ranges += [(_EMPTY_RANGE, objects) for objects in rules.split_ranges(max_bytes)]
        record.parts = len(ranges)
        parts = []
        for part_number, (itemset_range, rule_range) in enumerate(ranges, 1):
            record.part = part_number
            record.itemsets = Raw(itemsets.format_array(*itemset_range))
            record.rules = UNSET if rules is None else Raw(rules.format_array(*rule_range))
            parts.append(msgspec.json.encode(record))
        return parts

    def _build_empty_record(
        self, settings: ResultSettings | None, partition: int | None
    ) -> ResultRecord[Raw, Raw]:
        header = self.header
        basket_count, is_full, start_ms, end_ms, offsets, checksum = header.window
        window = WindowEntry(
            basket_count, is_full, format_timestamp(start_ms), format_timestamp(end_ms), offsets
        )
        return ResultRecord(
            version=1,
            kind=header.kind,
            algorithm=self.algorithm,
            target=self.target,
            key=header.key,
            partition=UNSET if partition is None else partition,
            sequence=header.sequence,
            part=1,
            parts=1,
            status=self.status,
            min_count=self.min_count,
            requested_min_count=UNSET if self.status == "exact" else self.requested_min_count,
            current=UNSET if header.is_current else False,
            window=window,
            filters=self.filters,
            settings=settings or UNSET,
            checksum=UNSET if settings is None or checksum is None else f"{checksum:016x}",
            total_itemsets=self.total_itemsets,
            total_rules=UNSET if self.rules is None else self.total_rules,
            itemsets=Raw(b"[]"),
        )


def format_timestamp(timestamp_ms: int | None) -> str | None:
    """Returns it in ISO 8601, in UTC."""
    return None if timestamp_ms is None else f"{np.datetime64(timestamp_ms, 'ms')}Z"
