"""Rate-limited warnings about the records that were sent to the dead-letter topic."""

import logging
from collections import Counter
from collections.abc import Iterable

from mfi_worker.model.invalid_records import InvalidReason, InvalidRecord
from mfi_worker.model.records import unpack_position
from mfi_worker.model.text import pluralize

log = logging.getLogger(__name__)

_LOG_INTERVAL_MS = 30_000


class InvalidRecordLog:
    """Logs the first invalid record of a reason immediately, then one summary per interval."""

    def __init__(self, topic: str) -> None:
        """`topic` is the name of the dead-letter topic."""
        self._topic = topic
        self._pending_counts: Counter[InvalidReason] = Counter()
        self._first_records: dict[InvalidReason, InvalidRecord] = {}
        self._next_log_times_ms: dict[InvalidReason, int] = {}

    def add_records(self, records: Iterable[InvalidRecord]) -> None:
        """Counts `records` towards the next warning for their reasons."""
        for record in records:
            self._pending_counts[record.reason] += 1
            self._first_records.setdefault(record.reason, record)

    def log_warnings(self, now_ms: int) -> None:
        """Logs a warning for each reason with pending records whose interval has elapsed."""
        for reason in list(self._pending_counts):
            if now_ms < self._next_log_times_ms.get(reason, 0):
                continue
            self._next_log_times_ms[reason] = now_ms + _LOG_INTERVAL_MS
            record_count = self._pending_counts.pop(reason)
            first_record = self._first_records.pop(reason)
            partition, offset = unpack_position(first_record.position)
            log.warning(
                "Sent %s to %s as %s, such as offset %d of partition %d: %s",
                pluralize(record_count, "record"),
                self._topic,
                reason,
                offset,
                partition,
                first_record.detail,
            )
