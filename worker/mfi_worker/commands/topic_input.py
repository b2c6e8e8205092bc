"""Reads ranges of the input topic again, and deserializes them as the worker does."""

import time
from collections.abc import Iterator
from contextlib import closing

from mfi_core import Progress
from mfi_worker.config import Settings
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.consumer import TopicReader
from mfi_worker.kafka.dead_letters import parse_input_positions
from mfi_worker.kafka.source import deserialize_batch, read_ranges
from mfi_worker.kafka.topics import fetch_input_partitions
from mfi_worker.model.batch_range import OffsetRanges
from mfi_worker.model.errors import FatalError, StateRestoreRequired
from mfi_worker.model.invalid_records import InvalidRecord
from mfi_worker.model.records import Dictionaries, RawBatch, RecordBatch
from mfi_worker.serde.deserializer import RecordDeserializer

READ_TIMEOUT_SECONDS = 30


class TopicInput:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._deserializer = RecordDeserializer(settings)
        self._client_factory = ClientFactory(settings)
        self._last_progress_time = time.monotonic()
        partitions = fetch_input_partitions(self._client_factory, settings.input_topic)
        self.offset_ranges = self._fetch_offset_ranges(settings.input_topic, partitions)
        """The offsets that each partition holds."""
        self.invalid_count = 0
        self.first_invalid_record: InvalidRecord | None = None

    def fetch_offsets_for_time(self, timestamp_ms: int) -> dict[int, int]:
        """Returns each partition's first offset with a Kafka timestamp >= `timestamp_ms`."""
        with closing(self._create_reader(self._settings.input_topic)) as reader:
            return {
                partition: reader.fetch_offset_for_time(partition, timestamp_ms)
                for partition in self.offset_ranges
            }

    def read_messages(self, ranges: OffsetRanges, progress: Progress) -> Iterator[RawBatch]:
        read_count = 0
        total_count = sum(max(0, end - start) for start, end in ranges.values())
        for batch in self._read_ranges(self._settings.input_topic, ranges):
            read_count += len(batch)
            progress("reading records", read_count, total_count)
            yield batch

    def deserialize(self, batch: RawBatch) -> RecordBatch:
        """Returns the valid records, and counts the others. No timestamp is in the future."""
        # A range may exceed the memory, so no dictionary outlives its batch.
        decoded = deserialize_batch(batch, self._deserializer, Dictionaries(), None).decoded
        assert decoded is not None
        for invalid in decoded.invalid_records:
            self.count_invalid(invalid)
        return decoded.records

    def count_invalid(self, invalid: InvalidRecord) -> None:
        self.invalid_count += 1
        self.first_invalid_record = self.first_invalid_record or invalid

    def read_dead_letter_positions(self) -> list[int]:
        """Returns the input positions that the group's dead-letter topic still names."""
        topic = self._settings.dead_letter_topic
        ranges = self._fetch_offset_ranges(
            topic, self._client_factory.fetch_partitions(topic) or []
        )
        return [
            position
            for batch in self._read_ranges(topic, ranges)
            for position in parse_input_positions(batch, self._settings.input_topic)
        ]

    def _fetch_offset_ranges(self, topic: str, partitions: list[int]) -> OffsetRanges:
        self._last_progress_time = time.monotonic()
        with closing(self._create_reader(topic)) as reader:
            return {partition: reader.fetch_offset_range(partition) for partition in partitions}

    def _create_reader(self, topic: str) -> TopicReader:
        return TopicReader(self._client_factory, self._settings.group, topic, self._check_timeout)

    def _read_ranges(self, topic: str, ranges: OffsetRanges) -> Iterator[RawBatch]:
        self._last_progress_time = time.monotonic()
        group = self._settings.group
        try:
            for batch in read_ranges(
                self._client_factory, group, topic, ranges, self._check_timeout
            ):
                yield batch
                self._last_progress_time = time.monotonic()
        except StateRestoreRequired as error:
            raise FatalError(str(error)) from None

    def _check_timeout(self) -> None:
        if time.monotonic() - self._last_progress_time > READ_TIMEOUT_SECONDS:
            cause = self._client_factory.get_last_error_message()
            raise FatalError(f"Cannot read {self._settings.input_topic}: {cause}")
