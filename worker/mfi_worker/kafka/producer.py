"""Writes records and commits input offsets in one transaction."""

import contextlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from mfi_worker.config import Settings
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.errors import (
    CheckCancelled,
    ClientError,
    call_with_timeout,
    retry_on_transient_error,
)
from mfi_worker.kafka.membership import Assignment
from mfi_worker.kafka.offsets import OffsetMetadata
from mfi_worker.kafka.topics import TopicMetadata
from mfi_worker.model.text import pluralize

_CALL_TIMEOUT_SECONDS = 1.0
"""The timeout of one attempt of a call, and so the interval between cancellation checks."""
_SEND_OFFSETS_TIMEOUT_SECONDS = 10.0
"""The timeout of `send_offsets_to_transaction`."""
_DEFAULT_TRANSACTION_TIMEOUT_MS = 60_000
"""librdkafka's default for `transaction.timeout.ms`."""
_MAX_INIT_THREADS = 32


class ProducerRecord(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, Any]] | None = None
    partition: int = -1
    """-1 leaves the choice to the partitioner."""
    on_offset: Callable[[int], None] | None = None
    """Called with the record's offset once the broker has acknowledged it."""


class TransactionalProducer:
    """The producer of all tasks under one assignment.

    Each task has a transactional id. The constructor initializes all of them, which ends the
    transactions that their previous owners left open and fences those owners. Transactions then
    use the first task's id.
    """

    def __init__(
        self,
        client_factory: ClientFactory,
        settings: Settings,
        topics: TopicMetadata,
        assignment: Assignment,
        task_ids: list[int],
        check_cancelled: CheckCancelled,
    ) -> None:
        self._client_factory = client_factory
        self._settings = settings
        self._assignment = assignment
        self._max_batch_bytes = min(topics.max_record_bytes.values())
        timeout = settings.get_kafka_properties().get("transaction.timeout.ms", "")
        self._transaction_timeout_ms = (
            int(timeout) if timeout.isdigit() else _DEFAULT_TRANSACTION_TIMEOUT_MS
        )

        def fence_previous_owner(task_id: int) -> None:
            self._create_producer(task_id, check_cancelled).close()

        with ThreadPoolExecutor(_MAX_INIT_THREADS) as executor:
            fencing_results = executor.map(fence_previous_owner, task_ids[1:])
            self._producer = self._create_producer(task_ids[0], check_cancelled)
            list(fencing_results)

    def commit(
        self,
        records: Iterable[ProducerRecord],
        get_offsets: Callable[[], dict[int, tuple[int, OffsetMetadata]]],
        check_cancelled: CheckCancelled,
    ) -> None:
        """Writes `records` and the input offsets in one transaction, and aborts it on any error.

        Args:
            get_offsets: Returns the offset and metadata of each input partition. It is called
                after every record's `on_offset`.

        Raises:
            ClientError: The transaction failed. It is a `FencedError` if the broker fenced this
                producer, which a transaction timeout also does.
            FatalError: No retry can succeed.
        """
        start_time = time.monotonic()
        record_count = 0
        byte_count = 0
        try:
            retry_on_transient_error(
                self._producer.begin_transaction, "begin a transaction", check_cancelled
            )
            for record in records:
                record_count += 1
                byte_count += len(record.key or b"") + len(record.value or b"")
                try:
                    self._produce(record)
                except BufferError, KafkaException:
                    produce = partial(self._produce_blocking, record, check_cancelled)
                    retry_on_transient_error(produce, f"write {record.topic}", check_cancelled)
            # Flushed first: if the offsets' generation is accepted, the next owner of the
            # partitions finds these records below the high watermark, and waits for the outcome.
            retry_on_transient_error(self._flush, "write a transaction", check_cancelled)
            self._send_offsets(get_offsets(), check_cancelled)
            retry_on_transient_error(
                partial(self._producer.commit_transaction, _CALL_TIMEOUT_SECONDS),
                "commit a transaction",
                check_cancelled,
            )
        except BaseException as error:
            duration_ms = 1000 * (time.monotonic() - start_time)
            # If the abort fails too, the id's next owner aborts the transaction.
            with contextlib.suppress(KafkaException):
                self._producer.abort_transaction(_CALL_TIMEOUT_SECONDS)
            if isinstance(error, ClientError) and duration_ms >= self._transaction_timeout_ms:
                # The broker aborts an expired transaction by bumping the producer's epoch, which
                # the client reports as fencing by a newer instance.
                message = (
                    f"the transaction timed out after {duration_ms / 1000:.1f} s, with "
                    f"{byte_count / 1e6:,.1f} MB in {pluralize(record_count, 'record')} "
                    f"(transaction.timeout.ms={self._transaction_timeout_ms}, "
                    f"error {error.kafka_error.name()}); check the brokers, the network and any "
                    "producer quota, or raise -X transaction.timeout.ms"
                )
                raise type(error)(message, error.kafka_error) from None
            raise

    def close(self) -> None:
        # `Producer.close` would block indefinitely, aborting a transaction on an offline broker.
        self._producer.purge(blocking=False)
        del self._producer

    def _create_producer(self, task_id: int, check_cancelled: CheckCancelled) -> Producer:
        """Returns a producer that has initialized the task's transactional id."""
        defaults = {
            "compression.type": "lz4",
            "batch.size": self._max_batch_bytes,
            "queue.buffering.max.kbytes": 16_384,
            "message.max.bytes": 16 << 20,
            "retry.backoff.ms": 20,
            # A deleted state topic must not be recreated with the broker's default retention.
            "allow.auto.create.topics": False,
        }
        fixed = {
            "transactional.id": f"{self._settings.group}-{task_id}",
            "enable.idempotence": True,
        }
        producer = self._client_factory.create_producer(defaults, fixed)
        topic = self._settings.state_topic
        # Without an open connection, the client delays its coordinator lookup by 500 ms.
        retry_on_transient_error(
            partial(producer.list_topics, topic, _CALL_TIMEOUT_SECONDS),
            f"reach {topic}",
            check_cancelled,
        )
        retry_on_transient_error(
            partial(producer.init_transactions, _CALL_TIMEOUT_SECONDS),
            "start transactions, which the cluster must offer",
            check_cancelled,
        )
        return producer

    def _produce(self, record: ProducerRecord) -> None:
        topic, key, value, headers, partition, on_offset = record
        on_delivery = on_offset and partial(_report_offset, on_offset)
        self._producer.produce(topic, value, key, partition, on_delivery, headers=headers)

    def _produce_blocking(self, record: ProducerRecord, check_cancelled: CheckCancelled) -> None:
        """Like `_produce`, but waits while the client's queue is full."""
        # After a fatal error `produce` raises only _FATAL, whereas `poll` raises the cause.
        self._producer.poll(0)
        while True:
            try:
                return self._produce(record)
            except BufferError:
                check_cancelled()
                self._producer.poll(0.05)

    def _flush(self) -> None:
        """Raises a retriable error if records are still unacknowledged after a short wait."""
        if self._producer.flush(0.1):
            cause = "records are not acknowledged; is min.insync.replicas too high for a topic?"
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT, cause))

    def _send_offsets(
        self, offsets: dict[int, tuple[int, OffsetMetadata]], check_cancelled: CheckCancelled
    ) -> None:
        positions = [
            TopicPartition(self._settings.input_topic, partition, offset, str(metadata))
            for partition, (offset, metadata) in offsets.items()
        ]
        send_offsets = partial(
            self._producer.send_offsets_to_transaction,
            positions,
            self._assignment.group_metadata,
            _SEND_OFFSETS_TIMEOUT_SECONDS,
        )
        # After a broker restart the call can hang, regardless of its timeout:
        # https://github.com/confluentinc/librdkafka/issues/5456
        action = "commit a transaction"
        retry_on_transient_error(
            lambda: call_with_timeout(
                send_offsets, _SEND_OFFSETS_TIMEOUT_SECONDS, action, check_cancelled
            ),
            action,
            check_cancelled,
        )


def _report_offset(
    on_offset: Callable[[int], None], error: KafkaError | None, message: Message
) -> None:
    if error is None:
        on_offset(message.offset() or 0)
