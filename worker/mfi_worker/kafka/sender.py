"""Produces records to the input topic so that the worker's merge restores their order.

The worker merges partitions by (timestamp, partition, offset). The sender writes chunks of records
to the partitions round-robin, with timestamps that keep the chunks in that order.
"""

import itertools
import time
from collections.abc import Iterable

from confluent_kafka import KafkaError, KafkaException, Message

from mfi_worker.config import Settings
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.model.errors import FatalError

KeyValue = tuple[bytes | None, bytes]
"""A key and a value."""

_MAX_CHUNK_RECORDS = 500
"""A cycle through the partitions takes at least 1 ms, so smaller chunks would cap the rate."""
_PARTITION_BY_KEY = -1

_DEFAULT_PROPERTIES = {
    "linger.ms": 20,
    "compression.type": "lz4",
    "message.timeout.ms": 60_000,
    "queue.buffering.max.kbytes": 65_536,
    # The Java client's partitioner, so that a key has the same partition as with other producers.
    "partitioner": "murmur2_random",
}
_FIXED_PROPERTIES = {"enable.idempotence": True, "acks": "all", "delivery.report.only.error": False}


def produce_batches(
    settings: Settings, batches: Iterable[list[KeyValue]], partition_count: int = -1
) -> int:
    """Produces the records, and returns their count once the broker has acknowledged them all.

    A missing input topic is created with `partition_count` partitions; -1 is the broker's default.
    """
    remaining_batches = iter(batches)
    # Read before connecting, so that an unreadable file creates no topic.
    first_batch = next(remaining_batches, [])
    producer = _OrderedProducer(settings, partition_count)
    try:
        for batch in itertools.chain([first_batch], remaining_batches):
            producer.produce_batch(batch)
    except FatalError as error:
        producer.flush()
        if not producer.delivered_count:
            raise
        raise FatalError(f"{error}\n{producer.delivered_count:,} records were delivered.") from None
    except KeyboardInterrupt:
        producer.purge()
        raise
    producer.flush()
    producer.raise_if_failed()
    return producer.delivered_count


class _OrderedProducer:
    def __init__(self, settings: Settings, partition_count: int) -> None:
        self._topic = settings.input_topic
        self._client_factory = ClientFactory(settings)
        self._client_factory.ensure_topic(self._topic, partition_count, {})
        self._partitions = self._client_factory.fetch_partitions(self._topic) or [0]
        self._producer = self._client_factory.create_producer(
            _DEFAULT_PROPERTIES, _FIXED_PROPERTIES
        )
        self._partition_cycle = itertools.cycle(self._partitions)
        self._last_sort_key = (_get_time_ms(), self._partitions[-1])
        self._first_error: KafkaError | None = None
        self.delivered_count = 0

    def produce_batch(self, batch: list[KeyValue]) -> None:
        """Writes chunks of `batch` round-robin. A record with a key is partitioned by its key."""
        chunk_size = min(_MAX_CHUNK_RECORDS, max(1, len(batch) // len(self._partitions)))
        for start in range(0, len(batch), chunk_size):
            partition = next(self._partition_cycle)
            timestamp_ms = self._wait_for_timestamp(partition)
            try:
                self._produce_chunk(batch[start : start + chunk_size], partition, timestamp_ms)
            except KafkaException as error:
                self._first_error = self._first_error or error.args[0]
            self._producer.poll(0)
            self.raise_if_failed()

    def flush(self) -> None:
        # In short calls, since signal handlers do not run during one.
        while self._producer.flush(0.1):
            pass

    def purge(self) -> None:
        """Discards the records that are not yet acknowledged."""
        self._producer.purge()
        self._producer.flush(0)

    def raise_if_failed(self) -> None:
        if self._first_error is None:
            return
        cause = self._first_error.str()
        if self._first_error.code() == KafkaError._MSG_TIMED_OUT:
            cause += f" ({self._client_factory.get_last_error_message()})"
        raise FatalError(f"Not every record could be written to {self._topic}: {cause}")

    def _wait_for_timestamp(self, partition: int) -> int:
        """Returns the time in epoch ms, once (time, partition) is at least the last chunk's."""
        while (now_ms := _get_time_ms(), partition) < self._last_sort_key:
            time.sleep(0.0002)
        self._last_sort_key = (now_ms, partition)
        return now_ms

    def _produce_chunk(self, chunk: list[KeyValue], partition: int, timestamp_ms: int) -> None:
        produce = self._producer.produce
        topic = self._topic
        on_delivery = self._on_delivery
        for key, value in chunk:
            target_partition = partition if key is None else _PARTITION_BY_KEY
            while True:
                try:
                    produce(
                        topic, value, key, target_partition, on_delivery, timestamp=timestamp_ms
                    )
                    break
                except BufferError:
                    self._producer.poll(0.05)
                    self.raise_if_failed()

    def _on_delivery(self, error: KafkaError | None, _message: Message) -> None:
        if error is None:
            self.delivered_count += 1
        else:
            self._first_error = self._first_error or error


def _get_time_ms() -> int:
    return time.time_ns() // 1_000_000
