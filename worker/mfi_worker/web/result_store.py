"""A materialized view of the output topic: an index of result offsets, and an LRU result cache.

A window is identified by its key and, with `--window-by @key`, by its input partition.
"""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.record_reader import RecordReader
from mfi_worker.kafka.result_parts import ConsumerRecord, ResultAssembler, ResultPart, WindowId
from mfi_worker.model.results import DECODE_ERRORS, WindowEntry
from mfi_worker.web.indexed_result import IndexedResult
from mfi_worker.web.rendering import MAX_HISTORY_RESULTS, is_history_full
from mfi_worker.web.topic_tailer import TopicTailer

log = logging.getLogger(__name__)

_MAX_WINDOWS = 200_000
_MAX_LOCATIONS = 400_000
_MAX_CACHE_BYTES = 80 << 20
"""Counted in bytes of JSON. An indexed result occupies about three times the size of its JSON."""
_CACHE_ENTRY_OVERHEAD_BYTES = 3000
_MIN_CACHE_ENTRIES = 2
_PREFETCH_TTL_SECONDS = 60
"""For this long after a request for a window, its new results are indexed on arrival."""


class ResultLocation(NamedTuple):
    """The position of one result in the output topic. Both offsets are inclusive."""

    timestamp_ms: int
    partition: int
    first_offset: int
    last_offset: int
    sequence: int
    size_bytes: int

    @classmethod
    def from_parts(cls, parts: list[ResultPart]) -> ResultLocation:
        first_part = parts[0]
        last_part = parts[-1]
        return cls(
            timestamp_ms=last_part.record.timestamp_ms,
            partition=last_part.record.partition,
            first_offset=first_part.record.offset,
            last_offset=last_part.record.offset,
            sequence=first_part.sequence,
            size_bytes=sum(part.size_bytes for part in parts),
        )

    def is_before(self, other: ResultLocation) -> bool:
        """Returns whether this result was published before `other`.

        Replicas' clocks differ, so timestamps are compared only across partitions.
        """
        if self.partition == other.partition:
            return self.last_offset < other.last_offset
        return self.timestamp_ms < other.timestamp_ms


class WindowHistory:
    """The locations of one window's recent results.

    Attributes:
        window_id: The window's key and input partition.
        locations: The results' locations, oldest first. Never empty.
        window_info: The `window` field of the latest result.
        last_seen_sequence: The sequence of the last result read, whether or not it was current.
        last_request_seconds: The monotonic time of the last request for the window.
    """

    __slots__ = (
        "last_request_seconds",
        "last_seen_sequence",
        "locations",
        "window_id",
        "window_info",
    )

    def __init__(
        self, window_id: WindowId, location: ResultLocation, window_info: WindowEntry
    ) -> None:
        self.window_id = window_id
        self.locations = [location]
        self.window_info = window_info
        self.last_seen_sequence = location.sequence
        self.last_request_seconds = -math.inf

    @property
    def key(self) -> str | None:
        return self.window_id[0]

    @property
    def input_partition(self) -> int | None:
        return self.window_id[1]

    @property
    def latest_location(self) -> ResultLocation:
        return self.locations[-1]


class ResultIndex:
    """The history of every window, for up to `_MAX_WINDOWS` windows.

    Attributes:
        histories: The histories by window id, least recently published first.
    """

    def __init__(self) -> None:
        self.histories: OrderedDict[WindowId, WindowHistory] = OrderedDict()
        self._histories_by_key: dict[str | None, list[WindowHistory]] = {}

    @property
    def is_backfill_complete(self) -> bool:
        """Whether the index has only the unkeyed window, and that window's history is full."""
        history = self.find_history(None)
        return len(self.histories) == 1 and history is not None and self._is_full(history.locations)

    def find_history(self, key: str | None, partition: int | None = None) -> WindowHistory | None:
        """Returns the history of `key` in the input `partition`, or None if there is none.

        Without `partition`, returns the most recently published of the key's windows.
        """
        if partition is not None:
            return self.histories.get((key, partition))
        return max(
            self._histories_by_key.get(key, ()),
            key=lambda history: history.latest_location.timestamp_ms,
            default=None,
        )

    def add_tailed(self, parts: list[ResultPart]) -> None:
        """Adds a result from the end of the topic, unless it is older than the window's latest."""
        first_part = parts[0]
        location = ResultLocation.from_parts(parts)
        history = self.histories.get(first_part.window_id)
        if history is None:
            if first_part.is_current:
                self._create_history(first_part, location)
            return
        # `mfi reset` restarts sequences at 1. Any other lower sequence is a stale result, unless it
        # continues a restarted series.
        is_rewound = location.sequence <= history.latest_location.sequence
        is_consecutive = location.sequence in (1, history.last_seen_sequence + 1)
        history.last_seen_sequence = location.sequence
        if not first_part.is_current or not history.latest_location.is_before(location):
            return
        if is_rewound and not is_consecutive:
            return
        history.locations = [location] if is_rewound else [*history.locations, location]
        history.window_info = first_part.window
        while len(history.locations) > 1 and self._is_full(history.locations[1:]):
            del history.locations[0]
        self.histories.move_to_end(history.window_id)

    def add_backfilled(self, parts: list[ResultPart]) -> None:
        """Adds a result from the backward scan of the topic."""
        first_part = parts[0]
        if not first_part.is_current:
            return
        location = ResultLocation.from_parts(parts)
        history = self.histories.get(first_part.window_id)
        if history is None:
            if len(self.histories) < _MAX_WINDOWS:
                self._create_history(first_part, location)
                self.histories.move_to_end(first_part.window_id, last=False)
            return
        oldest = history.locations[0]
        latest = history.latest_location
        if latest.is_before(location) and location.partition != latest.partition:
            # The window has a newer result in another partition of the output topic.
            history.locations = [location]
            history.window_info = first_part.window
            history.last_seen_sequence = location.sequence
        elif (
            location.is_before(oldest)
            and location.sequence < oldest.sequence
            and not self._is_full(history.locations)
        ):
            history.locations.insert(0, location)

    def remove_history(self, history: WindowHistory) -> None:
        """Removes `history`, unless it has already been removed or replaced."""
        if self.histories.get(history.window_id) is not history:
            return
        del self.histories[history.window_id]
        key_histories = self._histories_by_key[history.key]
        key_histories.remove(history)
        if not key_histories:
            del self._histories_by_key[history.key]

    def _create_history(self, first_part: ResultPart, location: ResultLocation) -> None:
        history = WindowHistory(first_part.window_id, location, first_part.window)
        self.histories[history.window_id] = history
        self._histories_by_key.setdefault(history.key, []).append(history)
        if len(self.histories) > _MAX_WINDOWS:
            self.remove_history(next(iter(self.histories.values())))

    def _is_full(self, locations: list[ResultLocation]) -> bool:
        """Returns whether a window with `locations` needs, or is allowed, no older result."""
        if len(locations) >= min(MAX_HISTORY_RESULTS, _MAX_LOCATIONS // len(self.histories)):
            return True
        return is_history_full([location.size_bytes for location in locations])


class ResultStore:
    """A `RecordSink` that indexes the output topic, and loads results on demand.

    All methods except `decode_record` run on the event loop, so requests see updates atomically.
    """

    def __init__(self, client_factory: ClientFactory, group: str, topic: str) -> None:
        self.tailer = TopicTailer[ResultPart](client_factory, group, topic, self)
        self._range_reader = self.tailer.open_reader()
        self._pending_loads: dict[ResultLocation, asyncio.Task[IndexedResult | None]] = {}
        self.on_restart(is_same_topic=False)

    def close(self) -> None:
        self._range_reader.close()

    @property
    def is_backfill_complete(self) -> bool:
        return self.index.is_backfill_complete

    def on_restart(self, is_same_topic: bool) -> None:
        self._tail_joiner = ResultAssembler()
        self._backfill_joiner = ResultAssembler(backwards=True)
        if not is_same_topic:
            self.index = ResultIndex()
            # Least recently used first. A result is stored as encoded parts until it is indexed.
            self._cache: OrderedDict[ResultLocation, IndexedResult | list[bytes]] = OrderedDict()
            self._cache_bytes = 0

    def decode_record(self, record: ConsumerRecord, is_backfill: bool) -> ResultPart | None:
        part = ResultPart.decode(record)
        if part is None or part.kind != "window":
            return None
        return part.without_value() if is_backfill else part

    async def add_tailed(self, records: list[ResultPart]) -> None:
        results = [parts for part in records if (parts := self._tail_joiner.add(part))]
        newest_locations: dict[WindowId, ResultLocation] = {}
        for parts in results:
            location = ResultLocation.from_parts(parts)
            self._cache_result(location, [part.record.value for part in parts])
            if parts[0].is_current:
                newest_locations[parts[0].window_id] = location
        # A recently requested window serves its previous result until the new one is indexed.
        for window_id, location in newest_locations.items():
            history = self.index.histories.get(window_id)
            if history and time.monotonic() - history.last_request_seconds < _PREFETCH_TTL_SECONDS:
                await self.load_result(window_id, location)
        for parts in results:
            self.index.add_tailed(parts)

    def add_backfilled(self, records: list[ResultPart]) -> None:
        for part in records:
            if parts := self._backfill_joiner.add(part):
                self.index.add_backfilled(parts)

    async def load_latest_result(
        self, history: WindowHistory
    ) -> tuple[ResultLocation, IndexedResult] | None:
        """Returns the window's latest valid result, or None if the topic no longer has one.

        Raises:
            ServiceUnavailableError: If the result is not cached and the topic cannot be read.
        """
        history.last_request_seconds = time.monotonic()
        while True:
            location = history.latest_location
            result = await self.load_result(history.window_id, location)
            if location != history.latest_location:
                continue
            if result is not None:
                return location, result
            if len(history.locations) == 1:
                self.index.remove_history(history)
                return None
            history.locations.pop()

    def get_cached_result(self, location: ResultLocation) -> IndexedResult | None:
        """Returns the result at `location` if it is both cached and indexed."""
        result = self._cache.get(location)
        return result if isinstance(result, IndexedResult) else None

    async def load_result(
        self, window_id: WindowId, location: ResultLocation
    ) -> IndexedResult | None:
        """Returns the result at `location`, or None if it is invalid or has been deleted."""
        if result := self.get_cached_result(location):
            self._cache.move_to_end(location)
            return result
        if location not in self._pending_loads:
            task = asyncio.create_task(self._read_and_index(window_id, location))
            task.add_done_callback(lambda _: self._pending_loads.pop(location))
            self._pending_loads[location] = task
        # Other requests may await the same task, so cancelling this one must not cancel it.
        return await asyncio.shield(self._pending_loads[location])

    async def _read_and_index(
        self, window_id: WindowId, location: ResultLocation
    ) -> IndexedResult | None:
        encoded_parts = self._cache.get(location)
        if not isinstance(encoded_parts, list):
            encoded_parts = await self._range_reader.run_in_thread(
                partial(_read_encoded_parts, window_id, location)
            )
        if not encoded_parts:
            return None
        result = IndexedResult(encoded_parts)
        try:
            for _ in result.index_entries():
                await asyncio.sleep(0)
        except DECODE_ERRORS:
            log.warning(
                "Skipped offset %d of partition %d: not a valid result",
                location.first_offset,
                location.partition,
            )
            return None
        await asyncio.to_thread(result.finalize)
        self._cache_result(location, result)
        return result

    def _cache_result(self, location: ResultLocation, result: IndexedResult | list[bytes]) -> None:
        """Caches `result`, without replacing an indexed one, and evicts down to the size limit."""
        if location not in self._cache:
            self._cache_bytes += location.size_bytes + _CACHE_ENTRY_OVERHEAD_BYTES
        if not self.get_cached_result(location):
            self._cache[location] = result
        self._cache.move_to_end(location)
        while self._cache_bytes > _MAX_CACHE_BYTES and len(self._cache) > _MIN_CACHE_ENTRIES:
            evicted_location, _ = self._cache.popitem(last=False)
            self._cache_bytes -= evicted_location.size_bytes + _CACHE_ENTRY_OVERHEAD_BYTES


def _read_encoded_parts(
    window_id: WindowId, location: ResultLocation, reader: RecordReader
) -> list[bytes]:
    """Returns the record values of the result at `location`, or [] if any part is missing."""
    joiner = ResultAssembler()
    expected_identity = ("window", window_id, location.sequence)
    parts: list[ResultPart] = []
    for record in reader.read_range(
        location.partition, location.first_offset, location.last_offset + 1
    ):
        part = ResultPart.decode(record)
        if part and (part.kind, part.window_id, part.sequence) == expected_identity:
            parts = joiner.add(part) or []
    return [part.record.value for part in parts]
