"""Tails a Kafka topic, and backfills the records from before startup by scanning backwards."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Protocol

from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.record_reader import OffsetRanges, RecordReader
from mfi_worker.kafka.result_parts import ConsumerRecord
from mfi_worker.kafka.topics import fetch_topic_id
from mfi_worker.model.errors import FatalError, ServiceUnavailableError

log = logging.getLogger(__name__)

_METADATA_INTERVAL_SECONDS = 2.0
_RETRY_BACKOFF_SECONDS = 0.5
_TAIL_FETCH_WAIT_MS = 100
_RANGE_FETCH_WAIT_MS = 10
_LARGE_RECORD_BYTES = 256 << 10
_LARGE_RECORD_PAUSE_SECONDS = 0.004
_TAIL_OVERLAP_OFFSETS = 40
"""Tailing starts this far before the end offset, which may lie between the parts of a result."""
_MIN_BACKFILL_OFFSETS = 64
_MAX_BACKFILL_OFFSETS = 4000
"""The backfill reads ranges of offsets, whose length doubles from the minimum to the maximum."""


class RecordSink[Decoded](Protocol):
    """Receives a topic's records. Only `decode_record` is called outside the event loop."""

    def decode_record(self, record: ConsumerRecord, is_backfill: bool) -> Decoded | None:
        """Returns the decoded record, or None to skip it. Runs on a reader thread."""

    async def add_tailed(self, records: list[Decoded]) -> None:
        """Adds records from the end of the topic, oldest first."""

    def add_backfilled(self, records: list[Decoded]) -> None:
        """Adds records from the backward scan of one partition, newest first."""

    def on_restart(self, is_same_topic: bool) -> None:
        """Called before reading (re)starts. `is_same_topic` is False for a recreated topic."""

    @property
    def is_backfill_complete(self) -> bool:
        """Whether the sink needs no older records."""


class AsyncTopicReader:
    """Runs the blocking calls of a `RecordReader` on a dedicated thread."""

    def __init__(self, create_reader: Callable[[], RecordReader]) -> None:
        self._executor = ThreadPoolExecutor(1, "mfi-read")
        self._reader_future = self._executor.submit(create_reader)

    async def run_in_thread[Value](self, function: Callable[[RecordReader], Value]) -> Value:
        """Returns `function(reader)`, evaluated on the reader's thread."""
        future = self._executor.submit(lambda: function(self._reader_future.result()))
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Closes the reader after its pending calls, without waiting for them."""
        self._executor.submit(lambda: self._reader_future.result().close())
        self._executor.shutdown(wait=False)


class TopicTailer[Decoded]:
    """Delivers a topic's records to a sink, and restarts after errors and topic changes.

    Attributes:
        last_error: Why the topic cannot be read at present, or None if it can.
        is_ready: Whether the end of the topic has been reached. Until then the sink may be stale.
        is_backfilling: Whether the backward scan may still deliver records.
    """

    def __init__(
        self, client_factory: ClientFactory, group: str, topic: str, sink: RecordSink[Decoded]
    ) -> None:
        self.topic = topic
        self.last_error: str | None = None
        self.is_ready = False
        self.is_backfilling = True
        self._client_factory = client_factory
        self._group = group
        self._sink = sink
        self._topic_id: str | None = None

    def open_reader(self, fetch_wait_ms: int = _RANGE_FETCH_WAIT_MS) -> AsyncTopicReader:
        """Returns a new reader of the topic, which the caller must close."""
        return AsyncTopicReader(
            lambda: RecordReader(self._client_factory, self._group, self.topic, fetch_wait_ms)
        )

    async def run_forever(self) -> None:
        """Reads the topic until it is cancelled. Logs only the first error of an outage."""
        while True:
            try:
                await self._read_until_topic_changes()
            except* (ServiceUnavailableError, FatalError) as errors:
                error = errors.exceptions[0]
                if self.last_error is None:
                    log.warning("%s", error)
                self.last_error = str(error)
            await asyncio.sleep(_RETRY_BACKOFF_SECONDS)

    async def _read_until_topic_changes(self) -> None:
        """Returns when the topic does not exist, or when its partitions or its id change."""
        partitions, current_id = await asyncio.to_thread(self._fetch_metadata)
        if partitions is None:
            self.last_error = None
            self.is_ready = True
            self.is_backfilling = False
            return
        # An unknown id is never treated as a change.
        is_same_topic = None in (current_id, self._topic_id) or current_id == self._topic_id
        unchanged_metadata = ((partitions, current_id), (partitions, None))
        self._sink.on_restart(is_same_topic)
        self._topic_id = current_id or self._topic_id
        self.is_backfilling = True
        with closing(self.open_reader(_TAIL_FETCH_WAIT_MS)) as tail_reader:
            offset_ranges = await tail_reader.run_in_thread(partial(_seek_to_tail, partitions))
            await self._catch_up(tail_reader)
            async with asyncio.TaskGroup() as task_group:
                tail_task = task_group.create_task(self._poll_forever(tail_reader))
                backfill_task = task_group.create_task(self._backfill_sink(offset_ranges))
                while await asyncio.to_thread(self._fetch_metadata) in unchanged_metadata:
                    await asyncio.sleep(_METADATA_INTERVAL_SECONDS)
                tail_task.cancel()
                backfill_task.cancel()

    def _fetch_metadata(self) -> tuple[list[int] | None, str | None]:
        """Returns the topic's partitions (None if it does not exist) and id (None if unknown)."""
        partitions = self._client_factory.fetch_partitions(self.topic)
        if not partitions:
            return partitions, None
        return partitions, fetch_topic_id(self._client_factory, self.topic)

    async def _catch_up(self, tail_reader: AsyncTopicReader) -> None:
        """Polls until every partition has been read to its end."""
        while not await self._poll_once(tail_reader):
            # Unlike a poll, a metadata request raises if the cluster is unreachable.
            await asyncio.to_thread(self._client_factory.fetch_partitions, self.topic)
        if self.last_error:
            log.info("%s can be read again", self.topic)
        self.last_error = None
        self.is_ready = True

    async def _poll_forever(self, tail_reader: AsyncTopicReader) -> None:
        while True:
            await self._poll_once(tail_reader)

    async def _poll_once(self, tail_reader: AsyncTopicReader) -> bool:
        """Delivers one batch, and returns whether every partition has reached its end."""

        def poll_records(reader: RecordReader) -> tuple[list[Decoded], bool]:
            return self._decode_records(
                reader.poll(), is_backfill=False
            ), not reader.lagging_partitions

        records, is_caught_up = await tail_reader.run_in_thread(poll_records)
        await self._sink.add_tailed(records)
        return is_caught_up

    async def _backfill_sink(self, offset_ranges: OffsetRanges) -> None:
        """Scans `offset_ranges` backwards, until they are exhausted or the sink is complete.

        Partitions are read round-robin, so the most recently updated keys are found first.
        """
        range_length = _MIN_BACKFILL_OFFSETS
        with closing(self.open_reader()) as backfill_reader:
            while offset_ranges and not self._sink.is_backfill_complete:
                remaining_ranges = {}
                for partition, (low_offset, end_offset) in offset_ranges.items():
                    start_offset = max(low_offset, end_offset - range_length)
                    records = await backfill_reader.run_in_thread(
                        partial(self._read_range, partition, start_offset, end_offset)
                    )
                    self._sink.add_backfilled(records[::-1])
                    if low_offset < start_offset:
                        remaining_ranges[partition] = (low_offset, start_offset)
                offset_ranges = remaining_ranges
                range_length = min(_MAX_BACKFILL_OFFSETS, 2 * range_length)
        self.is_backfilling = False

    def _read_range(
        self, partition: int, start_offset: int, end_offset: int, reader: RecordReader
    ) -> list[Decoded]:
        records = reader.read_range(partition, start_offset, end_offset)
        return self._decode_records(records, is_backfill=True)

    def _decode_records(
        self, records: Iterable[ConsumerRecord], is_backfill: bool
    ) -> list[Decoded]:
        decoded_records = []
        for record in records:
            decoded = self._sink.decode_record(record, is_backfill)
            if decoded is not None:
                decoded_records.append(decoded)
            if len(record.value) > _LARGE_RECORD_BYTES:
                # Decoding held the GIL, so let the requests that arrived in that time run first.
                time.sleep(_LARGE_RECORD_PAUSE_SECONDS)
        return decoded_records


def _seek_to_tail(partitions: list[int], reader: RecordReader) -> OffsetRanges:
    """Positions `reader` just before the end of `partitions`, and returns their offset ranges."""
    offset_ranges = reader.fetch_offset_ranges(partitions)
    start_offsets = {
        partition: max(low_offset, end_offset - _TAIL_OVERLAP_OFFSETS)
        for partition, (low_offset, end_offset) in offset_ranges.items()
    }
    reader.assign(start_offsets)
    return offset_ranges
