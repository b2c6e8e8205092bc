"""The most recent trend events of each window, read from the trends topic."""

from collections import OrderedDict

import msgspec

from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.result_parts import ConsumerRecord, WindowId
from mfi_worker.model.results import DECODE_ERRORS, Json, TrendRecord
from mfi_worker.web.rendering import MAX_TREND_EVENTS
from mfi_worker.web.topic_tailer import TopicTailer

_MAX_TOTAL_BYTES = 32 << 20
_RECORD_OVERHEAD_BYTES = 300
_UNKEYED_WINDOW: WindowId = (None, None)
_TREND_DECODER = msgspec.json.Decoder(TrendRecord)


class TrendStore:
    """A `RecordSink` that retains up to `MAX_TREND_EVENTS` per window, within a total size."""

    def __init__(self, client_factory: ClientFactory, group: str, topic: str) -> None:
        self.tailer = TopicTailer[ConsumerRecord](client_factory, group, topic, self)
        # The least recently updated window is first. Each list is ordered oldest first.
        self._records_by_window: OrderedDict[WindowId, list[ConsumerRecord]] = OrderedDict()
        self._total_bytes = 0

    def get_events(self, window_id: WindowId) -> list[Json]:
        """Returns the window's events, newest first, with their Kafka `timestamp` in ms."""
        return [
            msgspec.json.decode(record.value) | {"timestamp": record.timestamp_ms}
            for record in reversed(self._records_by_window.get(window_id, []))
        ]

    @property
    def is_backfill_complete(self) -> bool:
        """Whether the store is full, or has only the unkeyed window and enough events for it."""
        if self._total_bytes >= _MAX_TOTAL_BYTES:
            return True
        unkeyed_records = self._records_by_window.get(_UNKEYED_WINDOW, [])
        return len(self._records_by_window) == 1 and len(unkeyed_records) >= MAX_TREND_EVENTS

    def on_restart(self, is_same_topic: bool) -> None:
        """Keeps all events: they are stored by value, so they do not depend on offsets."""

    def decode_record(self, record: ConsumerRecord, is_backfill: bool) -> ConsumerRecord:
        return record

    async def add_tailed(self, records: list[ConsumerRecord]) -> None:
        for record in records:
            window_id = _decode_window_id(record)
            if window_id is None:
                continue
            window_records = self._records_by_window.setdefault(window_id, [])
            if record in window_records:
                continue
            window_records.append(record)
            self._records_by_window.move_to_end(window_id)
            self._total_bytes += _estimate_bytes([record])
            self._total_bytes -= _estimate_bytes(window_records[:-MAX_TREND_EVENTS])
            del window_records[:-MAX_TREND_EVENTS]
            while self._total_bytes > _MAX_TOTAL_BYTES:
                _, evicted_records = self._records_by_window.popitem(last=False)
                self._total_bytes -= _estimate_bytes(evicted_records)

    def add_backfilled(self, records: list[ConsumerRecord]) -> None:
        for record in records:
            window_id = _decode_window_id(record)
            if window_id is None:
                continue
            window_records = self._records_by_window.setdefault(window_id, [])
            if record not in window_records and len(window_records) < MAX_TREND_EVENTS:
                window_records.insert(0, record)
                self._total_bytes += _estimate_bytes([record])


def _decode_window_id(record: ConsumerRecord) -> WindowId | None:
    """Returns the key and input partition of a trend event, or None if `record` is invalid."""
    try:
        event = _TREND_DECODER.decode(record.value)
    except DECODE_ERRORS:
        return None
    partition = event.partition if isinstance(event.partition, int) else None
    return event.key, partition


def _estimate_bytes(records: list[ConsumerRecord]) -> int:
    return sum(len(record.value) + _RECORD_OVERHEAD_BYTES for record in records)
