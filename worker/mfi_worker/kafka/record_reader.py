"""The web server's reads of a topic: tailing it, and reading a range of offsets."""

import time
from collections.abc import Iterator

from mfi_worker.kafka import consumer
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.errors import OffsetOutOfRangeError
from mfi_worker.kafka.result_parts import ConsumerRecord
from mfi_worker.model.errors import FatalError, ServiceUnavailableError

OffsetRanges = dict[int, tuple[int, int]]
"""Half-open ranges of offsets, by partition."""

_READ_TIMEOUT_SECONDS = 5
_POLL_TIMEOUT_SECONDS = 0.1
_MAX_POLL_RECORDS = 2000
_FETCH_PROPERTIES = {"fetch.max.bytes": 4 << 20, "queued.max.messages.kbytes": 16_384}


class RecordReader:
    """Reads committed records. Its calls block, and raise `ServiceUnavailableError` on failure."""

    def __init__(
        self, client_factory: ClientFactory, group: str, topic: str, fetch_wait_ms: int
    ) -> None:
        """`fetch_wait_ms` is how long a fetch at the topic's end blocks the next range's fetch."""
        self._client_factory = client_factory
        self._reader = consumer.TopicReader(
            client_factory,
            group,
            topic,
            properties=_FETCH_PROPERTIES | {"fetch.wait.max.ms": fetch_wait_ms},
            require_group_access=False,
            query_timeout_seconds=_READ_TIMEOUT_SECONDS,
        )
        self.lagging_partitions: set[int] = set()
        """The assigned partitions that have not reached their end since the assignment."""

    def close(self) -> None:
        self._reader.close()

    def fetch_offset_ranges(self, partitions: list[int]) -> OffsetRanges:
        """Returns each partition's first offset and last stable offset."""
        return {partition: self._reader.fetch_offset_range(partition) for partition in partitions}

    def assign(self, positions: dict[int, int]) -> None:
        """Replaces the assignment. `positions` maps each partition to its next offset."""
        self._reader.assign(positions)
        self.lagging_partitions = set(positions)

    def poll(self) -> list[ConsumerRecord]:
        """Returns the available records, waiting up to `_POLL_TIMEOUT_SECONDS` for the first."""
        try:
            polled = self._reader.poll(_MAX_POLL_RECORDS, _POLL_TIMEOUT_SECONDS, linger=False)
        except OffsetOutOfRangeError as error:
            raise self._build_error(error.kafka_error.str()) from None
        except FatalError as error:
            # The server keeps running, since an operator may yet grant the missing permission.
            raise ServiceUnavailableError(str(error)) from None
        if polled.transient_errors:
            raise self._build_error(polled.transient_errors[0])
        self.lagging_partitions.difference_update(polled.end_offsets)
        return list(map(ConsumerRecord.from_message, polled.records))

    def read_range(
        self, partition: int, start_offset: int, end_offset: int
    ) -> Iterator[ConsumerRecord]:
        """Yields the records in [start_offset, end_offset) that retention has not deleted."""
        low_offset, high_offset = self._reader.fetch_offset_range(partition)
        position = max(start_offset, low_offset)
        end_offset = min(end_offset, high_offset)
        if position >= end_offset:
            return
        self.assign({partition: position})
        deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
        try:
            while position < end_offset and self.lagging_partitions:
                if records := self.poll():
                    yield from (record for record in records if record.offset < end_offset)
                    position = records[-1].offset + 1
                    deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
                elif self.lagging_partitions and time.monotonic() > deadline:
                    raise self._build_error(self._client_factory.get_last_error_message())
        finally:
            self._reader.unassign()

    def _build_error(self, cause: str) -> ServiceUnavailableError:
        return ServiceUnavailableError(f"Cannot read {self._reader.topic}: {cause}")
