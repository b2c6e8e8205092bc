"""Merges a task's partitions in order of their watermarks, keeping each partition's own order.

With event time, messages are deserialized first and the watermarks come from their records.
Otherwise they come from the Kafka timestamps.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import MAX_TIMESTAMP, MIN_TIMESTAMP, Int64Array, RawBatch
from mfi_worker.stream.watermarks import (
    IDLE_TIMEOUT_MS,
    LOOKAHEAD,
    ProcessingTime,
    WatermarkGenerator,
    compute_idle_watermark,
)

Deserialize = Callable[[RawBatch], RawBatch]
"""Returns the batch with its `decoded` field set."""

_KAFKA_TIMESTAMP_OUT_OF_ORDERNESS_MS = 1000
_MAX_LOOKAHEAD_BYTES = 256 << 10
"""A message waits for at most this much to follow it. Otherwise a full queue could never drain."""
_MIN_HEAD_SIZE = 2048
_TIMESTAMP_BITS = 44


class MergedBatch(NamedTuple):
    messages: RawBatch
    watermarks: Int64Array
    """For each message, the watermark that all partitions had reached."""


class IdleStatus(NamedTuple):
    """No partition has a record left."""

    idle_duration_ms: int
    """The connected time since the last record arrived."""
    watermark_ms: int
    plausible_time_ms: int | None
    """The highest timestamp that is unconfirmed only for lack of later records. None if no record
    has arrived."""


class QueueHead(NamedTuple):
    """A queue's first messages. They are merged by sort key, and equal keys by tie breaker."""

    sort_keys: Int64Array
    """The partition's watermark after each message."""
    tie_breakers: Int64Array
    arrival_times_ms: Int64Array
    ready_count: int
    """This many leading messages have their final sort keys."""
    is_whole_queue: bool
    record_indices: Int64Array
    """The indices of the messages that have a timestamp."""
    timestamps: Int64Array
    initial_watermark_ms: int

    def get_lower_bound(self, consumed_count: int) -> tuple[int, int]:
        """Returns the lowest sort key and tie breaker that can follow `consumed_count` messages."""
        if not len(self.sort_keys):
            return self.initial_watermark_ms, -1
        index = min(consumed_count, len(self.sort_keys) - 1)
        return int(self.sort_keys[index]), int(self.tie_breakers[index])

    def count_until(self, sort_key: int, tie_breaker: int, inclusive: bool) -> int:
        start, end = np.searchsorted(self.sort_keys, [sort_key, sort_key + 1]).tolist()
        return int(start + np.searchsorted(self.tie_breakers[start:end], tie_breaker + inclusive))


class PartitionQueue:
    """One partition's messages between the consumer and the merge."""

    def __init__(self, watermarks: WatermarkGenerator) -> None:
        self.watermarks = watermarks
        self.message_count = 0
        self.nbytes = 0
        self.end_offset: int | None = None
        """The partition's end, while the broker has reported that it has no more."""
        self.may_have_more = True
        """Whether the broker may have had more messages at its last response."""
        self.last_record_at_ms = 0
        """When its latest record arrived, in connected time."""
        self._batches: deque[tuple[RawBatch, Int64Array]] = deque()
        """Each batch with its messages' arrival times."""
        self._new_batch_count = 0
        """How many of the last batches have not been deserialized."""

    @property
    def has_records(self) -> bool:
        """False if all its messages are invalid, filtered or tombstones."""
        return any(
            batch.decoded is None or len(batch.decoded.indices) for batch, _ in self._batches
        )

    def add(self, batch: RawBatch, arrival_time_ms: int, may_have_more: bool) -> None:
        """`arrival_time_ms` is the connected time when the broker was known to hold them all."""
        self._batches.append((batch, np.full(len(batch), arrival_time_ms)))
        self._new_batch_count += 1
        self.message_count += len(batch)
        self.nbytes += int(batch.sizes.sum())
        self.end_offset = None
        self.may_have_more = may_have_more

    def set_end(self, offset: int) -> None:
        self.end_offset = offset
        self.may_have_more = False

    def clear_end(self) -> None:
        """For a paused partition, which may grow unobserved: the merge must wait for it."""
        self.end_offset = None
        self.may_have_more = True

    def deserialize_new_batches(self, deserialize: Deserialize) -> None:
        """Joins them first, since each call of `deserialize` has a fixed cost."""
        if not self._new_batch_count:
            return
        new_batches = [self._batches[index] for index in range(-self._new_batch_count, 0)]
        batch = deserialize(RawBatch.concat([batch for batch, _ in new_batches]))
        arrival_times_ms = np.concatenate([arrival_times for _, arrival_times in new_batches])
        for _ in new_batches:
            self._batches.pop()
        self._batches.append((batch, arrival_times_ms))
        self._new_batch_count = 0
        if batch.decoded is not None:
            record_arrival_times_ms = arrival_times_ms[batch.decoded.indices]
            self.last_record_at_ms = int(
                record_arrival_times_ms.max(initial=self.last_record_at_ms)
            )

    def peek(self, min_size: int, now: ProcessingTime, has_time_field: bool) -> QueueHead:
        """Returns more than `min_size` messages, if it has them.

        With `has_time_field`, the Kafka timestamps break ties between equal event times.
        """
        columns: list[tuple[Int64Array, ...]] = [(np.empty(0, np.int64),) * 5]
        count = 0
        for batch, arrival_times_ms in self._batches:
            if count >= max(min_size + LOOKAHEAD, _MIN_HEAD_SIZE):
                break
            if batch.decoded is None:
                indices = np.arange(len(batch))
                timestamps = batch.timestamps
            else:
                indices = batch.decoded.indices
                timestamps = batch.decoded.records.timestamps
            columns.append(
                (indices + count, timestamps, arrival_times_ms, batch.timestamps, batch.sizes)
            )
            count += len(batch)
        indices, timestamps, arrival_times_ms, kafka_timestamps, sizes = map(
            np.concatenate, zip(*columns, strict=True)
        )
        is_whole_queue = count == self.message_count
        is_at_end = is_whole_queue and not self.may_have_more
        watermarks, final_count = self.watermarks.compute_watermarks(
            timestamps, arrival_times_ms[indices], now if is_at_end else None
        )
        sort_keys = watermarks[1:]
        if len(indices) < count:
            sort_keys = np.repeat(watermarks, np.diff(indices, prepend=0, append=count))
        first_waiting = int(indices[final_count]) if final_count < len(indices) else count
        bytes_from_end = np.cumsum(sizes[first_waiting:][::-1])
        waiting_count = int(np.searchsorted(bytes_from_end, _MAX_LOOKAHEAD_BYTES, "right"))
        if has_time_field:
            tie_breakers = _compute_tie_breakers(sort_keys, kafka_timestamps)
        else:
            tie_breakers = np.zeros(count, np.int64)
        return QueueHead(
            sort_keys,
            tie_breakers,
            arrival_times_ms,
            count - waiting_count,
            is_whole_queue,
            indices,
            timestamps,
            int(watermarks[0]),
        )

    def pop(self, count: int, head: QueueHead) -> list[RawBatch]:
        """Removes the first `count` messages of `head`, which the last `peek` returned."""
        record_count = int(np.searchsorted(head.record_indices, count))
        self.watermarks.record_consumed(
            head.timestamps[:record_count],
            head.arrival_times_ms[head.record_indices[:record_count]],
            int(head.sort_keys[count - 1]) if count else head.initial_watermark_ms,
        )
        popped = []
        while count:
            batch, arrival_times_ms = self._batches.popleft()
            if count < len(batch):
                remainder = batch.slice_rows(count, len(batch))
                self._batches.appendleft((remainder, arrival_times_ms[count:]))
                batch = batch.slice_rows(0, count)
            popped.append(batch)
            count -= len(batch)
            self.message_count -= len(batch)
            self.nbytes -= int(batch.sizes.sum())
        return popped


class PartitionGroup:
    """The merge waits for a partition that has more messages on the broker.

    With event time it also waits for one that has had a record within `IDLE_TIMEOUT_MS`, and a
    record overtakes an idle partition only after waiting that long itself.
    """

    def __init__(self, partitions: Iterable[int], config: PipelineConfig | None = None) -> None:
        self._uses_event_time = False
        self._has_time_field = False
        out_of_orderness_ms = _KAFKA_TIMESTAMP_OUT_OF_ORDERNESS_MS
        if config is not None and config.uses_event_time:
            self._uses_event_time = True
            self._has_time_field = bool(config.extraction.time)
            out_of_orderness_ms = config.max_out_of_orderness_ms
        self.queues = {
            partition: PartitionQueue(
                WatermarkGenerator(out_of_orderness_ms, self._uses_event_time)
            )
            for partition in sorted(partitions)
        }
        self.watermark_ms = MIN_TIMESTAMP
        """With event time: how far all partitions have advanced in the messages polled so far."""

    @property
    def message_count(self) -> int:
        return sum(queue.message_count for queue in self.queues.values())

    @property
    def is_drained(self) -> bool:
        """Whether every partition has been read to its end, and merged."""
        return len(self.get_drained_ends()) == len(self.queues)

    def can_poll(self, count: int) -> bool:
        """Whether it holds `count` messages, and waits for no empty partition."""
        is_starved = any(
            queue.end_offset is None and not queue.message_count for queue in self.queues.values()
        )
        return not is_starved and self.message_count >= count

    def get_drained_ends(self) -> dict[int, int]:
        """Returns the end offsets of the partitions that are read and merged in full."""
        return {
            partition: queue.end_offset
            for partition, queue in self.queues.items()
            if queue.end_offset is not None and not queue.message_count
        }

    def deserialize_new_batches(self, deserialize: Deserialize) -> None:
        """With event time, this must be called before `poll`."""
        for queue in self.queues.values():
            queue.deserialize_new_batches(deserialize)

    def poll(self, max_count: int, now: ProcessingTime) -> MergedBatch | None:
        """Removes and returns the next messages whose order is certain."""
        if not self._uses_event_time and not self.message_count:
            return None
        queues = self.queues
        idle_partitions = {
            partition for partition, queue in queues.items() if self._is_idle(queue, now)
        }
        # Messages that are peeked at and not polled are processed again, so each queue shows
        # little more than its share.
        nonempty_count = sum(queue.message_count > 0 for queue in queues.values())
        share = max_count // max(1, nonempty_count)
        heads = {
            partition: queue.peek(share, now, self._has_time_field)
            for partition, queue in queues.items()
            if queue.message_count or self._uses_event_time or partition not in idle_partitions
        }
        if self._uses_event_time and idle_partitions:
            for partition in heads.keys() - idle_partitions:
                heads[partition] = _limit_to_timed_out(heads[partition], now)
        ready_counts = {partition: head.ready_count for partition, head in heads.items()}
        sort_key, tie_breaker, first_partition = _get_lower_bound(
            heads, idle_partitions, ready_counts
        )
        counts = {
            partition: min(
                head.ready_count,
                head.count_until(sort_key, tie_breaker, partition <= first_partition),
            )
            for partition, head in heads.items()
        }
        order, watermarks = _sort_heads(heads, counts, max_count)
        batches = [
            batch
            for partition, count in counts.items()
            for batch in queues[partition].pop(count, heads[partition])
        ]
        highest_ms = max(queue.watermarks.watermark_ms for queue in queues.values())
        lowest_remaining_ms, _, _ = _get_lower_bound(heads, idle_partitions, counts)
        self.watermark_ms = max(self.watermark_ms, min(highest_ms, lowest_remaining_ms))
        if not batches:
            return None
        messages = RawBatch.concat(batches)
        return MergedBatch(messages if order is None else messages.take(order), watermarks)

    def get_idle_status(self, now: ProcessingTime) -> IdleStatus | None:
        """Returns None without event time, and while any partition may have a record left."""
        queues = self.queues.values()
        if not self._uses_event_time or any(
            queue.may_have_more or queue.has_records for queue in queues
        ):
            return None
        idle_duration_ms = now.connected_time_ms - max(queue.last_record_at_ms for queue in queues)
        if idle_duration_ms < IDLE_TIMEOUT_MS:
            return IdleStatus(idle_duration_ms, self.watermark_ms, MIN_TIMESTAMP)
        generators = [queue.watermarks for queue in queues]
        timestamps = np.concatenate(
            [generator.get_recent_timestamps(max_older_followers=1) for generator in generators]
        )
        plausible_time_ms = None
        if len(timestamps):
            past_timestamps = timestamps[timestamps <= now.wall_time_ms]
            plausible_time_ms = int(past_timestamps.max(initial=MIN_TIMESTAMP))
        return IdleStatus(idle_duration_ms, compute_idle_watermark(generators), plausible_time_ms)

    def _is_idle(self, queue: PartitionQueue, now: ProcessingTime) -> bool:
        if not self._uses_event_time:
            return queue.end_offset is not None
        idle_duration_ms = now.connected_time_ms - queue.last_record_at_ms
        return not queue.may_have_more and idle_duration_ms >= IDLE_TIMEOUT_MS


def _compute_tie_breakers(sort_keys: Int64Array, kafka_timestamps: Int64Array) -> Int64Array:
    """Returns the running maximum of the Kafka timestamps within each run of equal sort keys."""
    timestamp_mask = (1 << _TIMESTAMP_BITS) - 1
    timestamps = kafka_timestamps.clip(0, timestamp_mask)
    starts_run = sort_keys[1:] != sort_keys[:-1]
    if starts_run.all():
        return timestamps
    run_numbers = np.zeros(len(sort_keys), np.int64)
    np.cumsum(starts_run, out=run_numbers[1:])
    return np.maximum.accumulate(run_numbers << _TIMESTAMP_BITS | timestamps) & timestamp_mask


def _limit_to_timed_out(head: QueueHead, now: ProcessingTime) -> QueueHead:
    """Returns `head` with only the messages ready that have waited for `IDLE_TIMEOUT_MS`."""
    cutoff_ms = now.connected_time_ms - IDLE_TIMEOUT_MS
    timed_out_count = int(np.searchsorted(head.arrival_times_ms, cutoff_ms, "right"))
    return head._replace(ready_count=min(head.ready_count, timed_out_count))


def _get_lower_bound(
    heads: dict[int, QueueHead], idle_partitions: set[int], consumed_counts: dict[int, int]
) -> tuple[int, int, int]:
    """Returns the minimum (sort key, tie breaker, partition) of any message that is left, or yet
    to arrive, after `consumed_counts[partition]` messages are removed from each queue.
    """
    bounds = (
        (*head.get_lower_bound(consumed_counts[partition]), partition)
        for partition, head in heads.items()
        if partition not in idle_partitions
        or not head.is_whole_queue
        or consumed_counts[partition] < len(head.sort_keys)
    )
    return min(bounds, default=(MAX_TIMESTAMP, 0, 0))


def _sort_heads(
    heads: dict[int, QueueHead], counts: dict[int, int], max_count: int
) -> tuple[Int64Array | None, Int64Array]:
    """Merges the first `counts[partition]` messages of each head, and keeps the first `max_count`.

    Lowers `counts` to those. Returns their order, as indices into their concatenation (None if
    they are of one partition), and their sort keys.
    """
    partitions = [partition for partition, count in counts.items() if count]
    if not partitions:
        return None, np.empty(0, np.int64)
    sort_keys = np.concatenate([heads[p].sort_keys[: counts[p]] for p in partitions])
    tie_breakers = np.concatenate([heads[p].tie_breakers[: counts[p]] for p in partitions])
    order = np.argsort(sort_keys, kind="stable")
    sorted_keys = sort_keys[order]
    if tie_breakers.any() and (sorted_keys[1:] == sorted_keys[:-1]).any():
        order = np.lexsort((tie_breakers, sort_keys))
    order = order[:max_count]
    is_kept = np.zeros(len(sort_keys), np.bool_)
    is_kept[order] = True
    partition_starts = np.cumsum([0, *(counts[partition] for partition in partitions[:-1])])
    kept_counts = np.add.reduceat(is_kept, partition_starts, dtype=np.int64).tolist()
    counts.update(zip(partitions, kept_counts, strict=True))
    kept_order = (np.cumsum(is_kept) - 1)[order] if len(partitions) > 1 else None
    return kept_order, sorted_keys[:max_count]
