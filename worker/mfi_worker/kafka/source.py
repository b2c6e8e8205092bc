"""Reads the input topic into the partition groups' bounded queues, and deserializes messages."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from operator import itemgetter

import numpy as np
from confluent_kafka import Message

from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.consumer import PollResult, TopicReader
from mfi_worker.kafka.errors import CheckCancelled, OffsetOutOfRangeError
from mfi_worker.model.batch_range import OffsetRanges
from mfi_worker.model.clock import Clock
from mfi_worker.model.errors import FatalError
from mfi_worker.model.records import (
    MIN_TIMESTAMP,
    OFFSET_BITS,
    UNLIMITED,
    Dictionaries,
    RawBatch,
)
from mfi_worker.serde.deserializer import RecordDeserializer
from mfi_worker.stream.partition_group import PartitionGroup, PartitionQueue
from mfi_worker.stream.watermarks import ProcessingTime

log = logging.getLogger(__name__)

_MAX_QUEUED_BYTES = 48 << 20
"""For all partitions together. One that exceeds its share is paused."""
_MIN_PARTITION_SHARE_BYTES = 1 << 20
_MAX_FETCH_BYTES = 20 << 20
_MAX_POLL_RECORDS = 2500
"""Few enough that the messages stay in the CPU's cache while their fields are read."""
_MESSAGE_OVERHEAD_BYTES = 250
_WAKE_UP_DELAY_MS = 100
_MAX_FETCH_INTERVAL_MS = 250
"""Time beyond this between two fetches was a stall, and does not count as connected time."""
_RANGE_BATCH_SIZE = 10_000


class InputLostError(FatalError):
    """An offset that is still needed is no longer in the topic."""


class Source:
    def __init__(
        self,
        client_factory: ClientFactory,
        group: str,
        topic: str,
        clock: Clock,
        check_cancelled: CheckCancelled,
    ) -> None:
        self._topic = topic
        self._clock = clock
        self._reader = TopicReader(
            client_factory, group, topic, check_cancelled, adaptive_fetch=True, clock=clock
        )
        self._queues: dict[int, PartitionQueue] = {}
        self._next_offsets: dict[int, int] = {}
        self._stop_offsets: dict[int, int] = {}
        self._observed_ends: defaultdict[int, deque[tuple[int, int]]] = defaultdict(deque)
        """Each partition's end offsets that are not yet read, with the connected time of each."""
        self._is_client_drained = True
        self._woken_at_ms = MIN_TIMESTAMP
        self._fetched_at_ms = clock.get_monotonic_ms()
        self.connected_time_ms = 0
        """The time spent fetching from a broker that responds. Only that can show idleness."""

    def close(self) -> None:
        self._reader.close()

    def assign(
        self,
        groups: Iterable[PartitionGroup],
        start_offsets: dict[int, int],
        stop_offsets: dict[int, int] | None = None,
    ) -> None:
        self._queues = {
            partition: queue for group in groups for partition, queue in group.queues.items()
        }
        self._next_offsets = dict(start_offsets)
        self._stop_offsets = stop_offsets or {}
        self._reader.assign(start_offsets)

    @property
    def is_behind(self) -> bool:
        """Whether the broker may have more messages for any partition."""
        return any(queue.may_have_more for queue in self._queues.values())

    @property
    def is_ready_to_merge(self) -> bool:
        """False just after an idle partition has woken, while the records that the same response
        held for other idle partitions may still be in the client's queue.
        """
        return (
            self._is_client_drained
            or self._clock.get_monotonic_ms() - self._woken_at_ms > _WAKE_UP_DELAY_MS
        )

    def fetch(self, max_records: int, timeout_seconds: float, is_broker_up: bool = True) -> None:
        """Adds up to `max_records` messages to their partitions' queues."""
        self._reader.adapt_fetch_size(self._next_offsets, self.is_behind)
        self._apply_backpressure()
        start_ms = self._clock.get_monotonic_ms()
        if is_broker_up:
            self.connected_time_ms += min(start_ms - self._fetched_at_ms, _MAX_FETCH_INTERVAL_MS)
        self._fetched_at_ms = start_ms
        byte_count = 0
        while max_records > 0 and byte_count < _MAX_FETCH_BYTES:
            elapsed_seconds = (self._clock.get_monotonic_ms() - start_ms) / 1000
            polled = self._poll(
                min(_MAX_POLL_RECORDS, max_records), timeout_seconds - elapsed_seconds
            )
            max_records -= len(polled.records)
            byte_count += polled.byte_count
            if polled.is_drained or self._reader.needs_small_fetch:
                return
        # Records that are still in the client's queue show that their partition is not idle.
        for partition, queue in self._queues.items():
            if not queue.may_have_more and self._count_unread(partition) > 1:
                queue.last_record_at_ms = self.connected_time_ms

    def compute_lag(self) -> dict[int, int]:
        """Returns the number of messages that each partition has left to process."""
        return {
            partition: queue.message_count
            + (max(0, self._count_unread(partition)) if queue.end_offset is None else 0)
            for partition, queue in self._queues.items()
        }

    def _count_unread(self, partition: int) -> int:
        """By the broker's latest response. One offset may be only a transaction marker."""
        return self._reader.get_cached_end_offset(partition) - self._next_offsets[partition]

    def _poll(self, max_records: int, timeout_seconds: float) -> PollResult:
        try:
            polled = self._reader.poll(max_records, timeout_seconds)
        except OffsetOutOfRangeError as error:
            self._raise_if_input_lost(error)
            raise
        self._is_client_drained = polled.is_drained
        if polled.records:
            self._enqueue(polled.records, polled.value_sizes)
        for partition, offset in polled.end_offsets.items():
            self._handle_partition_end(partition, offset)
        for error_message in polled.transient_errors:
            log.warning("While reading %s: %s", self._topic, error_message)
        return polled

    def _enqueue(self, messages: list[Message], value_sizes: list[int]) -> None:
        count = len(messages)
        partitions = np.fromiter(map(Message.partition, messages), np.int64, count)
        offsets = np.fromiter(map(Message.offset, messages), np.int64, count)
        batch = RawBatch(
            np.fromiter(messages, object, count),
            partitions << OFFSET_BITS | offsets,
            np.fromiter(map(itemgetter(1), map(Message.timestamp, messages)), np.int64, count),
            np.fromiter(value_sizes, np.int64, count) + _MESSAGE_OVERHEAD_BYTES,
        )
        run_starts = np.flatnonzero(np.diff(partitions, prepend=-1, append=-1))
        for start, end in pairwise(run_starts.tolist()):
            self._enqueue_partition(int(partitions[start]), batch.slice_rows(start, end))

    def _enqueue_partition(self, partition: int, batch: RawBatch) -> None:
        queue = self._queues[partition]
        if queue.end_offset is not None and self.is_ready_to_merge:
            self._woken_at_ms = self._clock.get_monotonic_ms()
        base_position = partition << OFFSET_BITS
        next_offset = int(batch.positions[-1]) - base_position + 1
        self._next_offsets[partition] = next_offset
        unread_count = max(0, self._count_unread(partition))
        # The batch counts as having arrived when the broker was first known to hold all of it.
        observed_ends = self._observed_ends[partition]
        if not observed_ends or next_offset + unread_count > observed_ends[-1][0]:
            observed_ends.append((next_offset + unread_count, self.connected_time_ms))
        while observed_ends[0][0] < next_offset:
            observed_ends.popleft()
        _, arrival_time_ms = observed_ends[0]
        stop_offset = self._stop_offsets.get(partition)
        if stop_offset is not None:
            batch = batch.slice_rows(
                0, int(batch.positions.searchsorted(base_position + stop_offset))
            )
        if len(batch):
            queue.add(batch, arrival_time_ms, may_have_more=unread_count > 1)
        if stop_offset is not None and next_offset >= stop_offset:
            queue.set_end(stop_offset)

    def _handle_partition_end(self, partition: int, offset: int) -> None:
        # The event is stale if later records came in the same poll.
        if offset >= self._next_offsets[partition]:
            self._next_offsets[partition] = offset
            self._queues[partition].set_end(offset)
            # Any later offsets are in an open transaction, and have not arrived yet.
            self._observed_ends[partition].clear()

    def _raise_if_input_lost(self, error: OffsetOutOfRangeError) -> None:
        partition = error.partition
        next_offset = self._next_offsets[partition]
        first_offset, end_offset = self._reader.fetch_offset_range(partition)
        if error.is_log_truncated or not first_offset <= next_offset <= end_offset:
            raise InputLostError(
                f"Offset {next_offset:,} of {self._topic}, partition {partition}, is needed, but "
                f"the topic holds {first_offset:,} to {end_offset:,}: records were deleted by "
                "retention, or the log was cut or created again."
            ) from None

    def _apply_backpressure(self) -> None:
        max_bytes = max(_MIN_PARTITION_SHARE_BYTES, _MAX_QUEUED_BYTES // max(1, len(self._queues)))
        for partition, queue in self._queues.items():
            is_finished = self._next_offsets[partition] >= self._stop_offsets.get(
                partition, UNLIMITED
            )
            if queue.nbytes > max_bytes or is_finished:
                self._reader.pause(partition)
            elif queue.nbytes < max_bytes // 2:
                self._reader.resume(partition)
            if self._reader.is_paused(partition) and not is_finished:
                queue.clear_end()


def read_ranges(
    client_factory: ClientFactory,
    group: str,
    topic: str,
    ranges: OffsetRanges,
    check_cancelled: CheckCancelled,
) -> Iterator[RawBatch]:
    """Yields the messages in `ranges`, merged by Kafka timestamp.

    Raises `InputLostError` if the topic no longer holds the start of a range.
    """
    start_offsets = {partition: start for partition, (start, end) in ranges.items() if start < end}
    if not start_offsets:
        return
    stop_offsets = {partition: ranges[partition][1] for partition in start_offsets}
    partition_group = PartitionGroup(start_offsets)
    with closing(Source(client_factory, group, topic, Clock(), check_cancelled)) as source:
        source.assign([partition_group], start_offsets, stop_offsets)
        while not partition_group.is_drained:
            check_cancelled()
            merged = partition_group.poll(_RANGE_BATCH_SIZE, ProcessingTime(0, 0))
            if merged:
                yield merged.messages
            can_poll = merged and partition_group.can_poll(_RANGE_BATCH_SIZE)
            if not partition_group.is_drained and not can_poll:
                source.fetch(_RANGE_BATCH_SIZE, 0.05)


def deserialize_batch(
    batch: RawBatch,
    deserializer: RecordDeserializer,
    dictionaries: Dictionaries,
    now_ms: int | None,
) -> RawBatch:
    """Returns `batch` with its `decoded` field set. Without `now_ms`, no time is in the future."""
    messages = batch.messages.tolist()
    get_value = _get_framed_value if deserializer.has_registry else Message.value
    decoded = deserializer.deserialize(
        batch,
        list(map(get_value, messages)),
        lambda: list(map(Message.key, messages)),
        dictionaries,
        now_ms,
    )
    return replace(batch, decoded=decoded)


def _get_framed_value(message: Message) -> bytes | None:
    """Returns the value with the Schema Registry's prefix, which a producer may put in a header."""
    try:
        prefix = dict(message.headers() or ()).get("__value_schema_id")
    except UnicodeDecodeError, SystemError:
        prefix = None
    value = message.value()
    return prefix + value if isinstance(prefix, bytes) and value is not None else value
