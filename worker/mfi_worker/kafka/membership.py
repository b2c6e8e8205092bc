"""Consumer group membership, used only to learn which partitions are assigned to this replica.

The group's consumer fetches no records and is polled by its own thread, so that a long mine or
restore neither exceeds `max.poll.interval.ms` nor blocks a rebalance for long.
"""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from confluent_kafka import Consumer, TopicPartition

from mfi_worker.config import Settings
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.errors import raise_if_fatal
from mfi_worker.model.errors import FatalError

log = logging.getLogger(__name__)

_SESSION_TIMEOUT_MS = 10_000
_REVOKE_TIMEOUT_SECONDS = 3.5
_CLOSE_TIMEOUT_SECONDS = 5


@dataclass(frozen=True, eq=False)
class Assignment:
    """The result of one rebalance. Assignments are compared by identity."""

    partitions: list[int]
    group_metadata: Any
    """Holds the generation of that rebalance. The broker rejects a commit with a stale one."""


class GroupMember:
    def __init__(
        self, client_factory: ClientFactory, settings: Settings, is_alive: Callable[[], bool]
    ) -> None:
        """Joins the group. While `is_alive` returns false, the consumer is not polled."""
        self.assignment: Assignment | None = None
        """None until the first rebalance ends, and during each later one."""
        self.error: Exception | None = None
        """The exception that ended the polling thread."""
        self.rebalance_lock = threading.Lock()
        """Delays a revocation by up to `_REVOKE_TIMEOUT_SECONDS`, in which commits succeed."""
        self._is_alive = is_alive
        self._closed = threading.Event()

        session_timeout_ms = _SESSION_TIMEOUT_MS
        max_poll_interval = settings.get_kafka_properties().get("max.poll.interval.ms", "")
        if max_poll_interval.isdigit():
            session_timeout_ms = min(session_timeout_ms, int(max_poll_interval))
        defaults = {
            # The range assignor assigns partition 0 to the lowest member id: the oldest member's.
            "client.id": f"mfi-stream-{time.time_ns() // 1_000_000}",
            "session.timeout.ms": session_timeout_ms,
            "heartbeat.interval.ms": 1000,
            "topic.metadata.refresh.interval.ms": 10_000,
        }
        fixed = {
            "group.id": settings.group,
            "group.protocol": "classic",
            "partition.assignment.strategy": "range",
            "enable.auto.commit": False,
        }
        self._consumer = client_factory.create_consumer(defaults, fixed)
        self._consumer.subscribe(
            [settings.input_topic],
            on_assign=self._on_partitions_assigned,
            on_revoke=self._on_partitions_revoked,
            on_lost=self._on_partitions_lost,
        )
        self._thread = threading.Thread(target=self._run_poll_loop, name="mfi-group", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Leaves the group, so that a standby takes over without waiting for the session timeout.

        Returns after `_CLOSE_TIMEOUT_SECONDS` if the broker does not respond.
        """
        self._closed.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _on_partitions_assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign([])
        partition_ids = sorted(topic_partition.partition for topic_partition in partitions)
        self.assignment = Assignment(partition_ids, consumer.consumer_group_metadata())

    def _on_partitions_revoked(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self.assignment = None
        if self.rebalance_lock.acquire(timeout=_REVOKE_TIMEOUT_SECONDS):
            self.rebalance_lock.release()

    def _on_partitions_lost(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self.assignment = None

    def _run_poll_loop(self) -> None:
        try:
            while not self._closed.is_set():
                if self._is_alive():
                    self._poll()
                else:
                    # Without polls, the group reassigns the partitions of a hung worker.
                    self._closed.wait(1)
        except Exception as error:
            self.error = error
        finally:
            self._consumer.close()

    def _poll(self) -> None:
        message = self._consumer.poll(0.1)
        if message is None or (error := message.error()) is None:
            return
        raise_if_fatal(error, "join the consumer group")
        if error.fatal():
            raise FatalError(f"Cannot stay in the consumer group: {error.str()}")
        log.warning("In the consumer group: %s", error.str())
