"""Builds the records of the dead-letter topic, and reads their positions back."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from confluent_kafka import Message

from mfi_worker.config import Settings
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.errors import CheckCancelled
from mfi_worker.kafka.producer import ProducerRecord
from mfi_worker.kafka.source import InputLostError, read_ranges
from mfi_worker.model.batch_range import get_offset_ranges
from mfi_worker.model.invalid_records import InvalidRecord
from mfi_worker.model.records import OFFSET_BITS, BoolArray, Int64Array, RawBatch, unpack_position

_MAX_SCANNED_GAP = 100_000
"""Between messages that are more offsets apart than this, a new read is cheaper than a scan."""
_MAX_DETAIL_LENGTH = 500
_HEADER_RESERVE_BYTES = 1024
_MIN_PART_BYTES = 256


class DeadLetterBuilder:
    def __init__(
        self,
        client_factory: ClientFactory,
        settings: Settings,
        max_record_bytes: int,
        check_cancelled: CheckCancelled,
    ) -> None:
        self._client_factory = client_factory
        self._settings = settings
        self._max_record_bytes = max_record_bytes
        self._check_cancelled = check_cancelled

    def build_records(
        self, invalid_records: list[InvalidRecord], current_batch: RawBatch | None
    ) -> list[ProducerRecord]:
        """A record that waited in the reorder buffer is not in `current_batch`, and is read from
        the input topic again.
        """
        remaining = {invalid.position: invalid for invalid in invalid_records}
        records: list[ProducerRecord] = []
        for batch in self._find_messages(remaining, current_batch):
            rows = np.flatnonzero(np.isin(batch.positions, list(remaining)))
            for position, message in zip(batch.positions[rows], batch.messages[rows], strict=True):
                records += self._build_parts(remaining.pop(int(position)), message)
        for invalid in remaining.values():
            records += self._build_parts(invalid, None)
        return records

    def _find_messages(
        self, remaining: dict[int, InvalidRecord], current_batch: RawBatch | None
    ) -> Iterator[RawBatch]:
        """The caller removes from `remaining` the positions that each batch holds."""
        if remaining and current_batch is not None:
            yield current_batch
        positions = np.sort(np.array(list(remaining), np.int64))
        while len(positions):
            is_near = _find_first_clusters(positions)
            ranges = get_offset_ranges(positions[is_near])
            positions = positions[~is_near]
            with suppress(InputLostError):
                yield from read_ranges(
                    self._client_factory,
                    self._settings.group,
                    self._settings.input_topic,
                    ranges,
                    self._check_cancelled,
                )

    def _build_parts(
        self, invalid: InvalidRecord, message: Message | None
    ) -> Iterator[ProducerRecord]:
        """Yields the message with its reason and position, split if over the topic's limit."""
        topic = self._settings.dead_letter_topic
        partition, offset = unpack_position(invalid.position)
        headers: list[tuple[str, Any]] = [
            ("reason", invalid.reason),
            ("detail", invalid.detail[:_MAX_DETAIL_LENGTH].encode(errors="backslashreplace")),
            ("topic", self._settings.input_topic),
            ("partition", str(partition)),
            ("offset", str(offset)),
        ]
        if message is None:
            yield ProducerRecord(topic, None, b"", [*headers, ("omitted", "record")])
            return
        headers.append(("timestamp", str(message.timestamp()[1])))
        key = message.key()
        value = message.value() or b""
        try:
            message_headers: Any = message.headers() or ()
            copied_headers = [(f"original.{name}", content) for name, content in message_headers]
        except UnicodeDecodeError, SystemError:
            copied_headers = []
            headers.append(("omitted", "headers"))
        copied_bytes = len(key or b"")
        copied_bytes += sum(len(name) + len(content or b"") + 8 for name, content in copied_headers)
        if copied_bytes > self._max_record_bytes // 2:
            key = None
            copied_bytes = 0
            copied_headers = [("omitted", "key and headers")]
        part_bytes = max(
            _MIN_PART_BYTES, self._max_record_bytes - copied_bytes - _HEADER_RESERVE_BYTES
        )
        part_starts = range(0, max(1, len(value)), part_bytes)
        for part_number, start in enumerate(part_starts, 1):
            part_headers = []
            if len(part_starts) > 1:
                part_headers = [("part", str(part_number)), ("parts", str(len(part_starts)))]
            part = value[start : start + part_bytes]
            yield ProducerRecord(topic, key, part, headers + part_headers + copied_headers)


def parse_input_positions(dead_letters: RawBatch, input_topic: str) -> Iterator[int]:
    """Yields the positions in `input_topic` that these dead letters name."""
    for message in dead_letters.messages:
        with suppress(KeyError, TypeError, ValueError, SystemError):
            headers = dict(message.headers())
            if headers["topic"] == input_topic.encode():
                yield (int(headers["partition"]) << OFFSET_BITS | int(headers["offset"])) % 2**63


def _find_first_clusters(positions: Int64Array) -> BoolArray:
    """Returns which of the sorted `positions` precede their partition's first long gap."""
    clusters = np.cumsum(np.diff(positions, prepend=positions[0]) > _MAX_SCANNED_GAP)
    _, partition_starts = np.unique(positions >> OFFSET_BITS, return_index=True)
    return np.isin(clusters, clusters[partition_starts])
