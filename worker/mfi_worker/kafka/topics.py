"""Creates and validates the topics that the worker writes, and monitors all of its topics."""

import logging
import threading
from typing import NamedTuple

from confluent_kafka import KafkaException, TopicCollection

from mfi_worker.config import Settings
from mfi_worker.kafka.admin import fetch_topic_config
from mfi_worker.kafka.clients import ADMIN_TIMEOUT_SECONDS, ClientFactory
from mfi_worker.model.errors import FatalError, ServiceUnavailableError

log = logging.getLogger(__name__)

_MAX_RECORD_BYTES = 1_000_000
_BROKER_DEFAULT_PARTITION_COUNT = -1
_REFRESH_INTERVAL_SECONDS = 2
"""The interval between the refreshes of a `TopicMonitor`."""
_ZERO_TOPIC_ID = "AAAAAAAAAAAAAAAAAAAAAA"
"""Returned by a cluster without topic ids. The state of release 0.1.0 may contain it."""
# The log cleaner skips the active segment, so small segments keep the topic near its live size.
_STATE_TOPIC_TUNING = {
    "segment.bytes": str(64 << 20),
    "segment.ms": "600000",
    "min.cleanable.dirty.ratio": "0.3",
    "delete.retention.ms": "3600000",
}


class TopicMetadata(NamedTuple):
    max_record_bytes: dict[str, int]
    """For each topic that the worker writes, the maximum payload of a record."""
    state_partition_count: int


class _TopicSpec(NamedTuple):
    cleanup_policy: str
    partition_count: int = _BROKER_DEFAULT_PARTITION_COUNT
    optional_config: dict[str, str] | None = None


def fetch_input_partitions(client_factory: ClientFactory, topic: str) -> list[int]:
    """Returns the input topic's partition ids. Raises `FatalError` if it does not exist."""
    partitions = client_factory.fetch_partitions(topic)
    if partitions is None:
        raise FatalError(
            f"The input topic {topic} does not exist: create it, or check --input-topic."
        )
    return partitions


def prepare_topics(
    client_factory: ClientFactory, settings: Settings, task_count: int
) -> TopicMetadata:
    """Creates the missing topics that the worker writes, and returns their limits.

    Raises:
        FatalError: An existing topic has a `cleanup.policy` that would lose data.
    """
    specs = {
        settings.output_topic: _TopicSpec("delete"),
        settings.dead_letter_topic: _TopicSpec("delete", 1),
        settings.state_topic: _TopicSpec("compact", task_count, _STATE_TOPIC_TUNING),
    }
    if settings.changes_topic:
        specs[settings.changes_topic] = _TopicSpec("compact")
    if settings.trends_topic:
        specs[settings.trends_topic] = _TopicSpec("delete")
    client_limit = int(settings.get_kafka_properties().get("message.max.bytes", _MAX_RECORD_BYTES))
    max_record_bytes = {}
    for topic, spec in specs.items():
        required_config = {"cleanup.policy": spec.cleanup_policy}
        client_factory.ensure_topic(
            topic, spec.partition_count, required_config, spec.optional_config
        )
        config = fetch_topic_config(client_factory, topic)
        if topic != settings.changes_topic:
            _require_cleanup_policy(topic, config.get("cleanup.policy"), spec.cleanup_policy)
        topic_limit = int(config.get("max.message.bytes", client_limit))
        # A tenth is reserved for headers and the overhead of the record batch.
        max_record_bytes[topic] = min(_MAX_RECORD_BYTES, client_limit, topic_limit) * 9 // 10
    state_partitions = client_factory.fetch_partitions(settings.state_topic) or [0]
    return TopicMetadata(max_record_bytes, len(state_partitions))


def _require_cleanup_policy(topic: str, actual: str | None, expected: str) -> None:
    if actual in (None, expected):
        return
    consequence = (
        "retention would delete state" if expected == "compact" else "records would be lost"
    )
    raise FatalError(
        f"The topic {topic} has cleanup.policy={actual}, so {consequence}. Set it to {expected}."
    )


def fetch_topic_id(client_factory: ClientFactory, topic: str) -> str | None:
    """Returns the id that distinguishes a recreated topic, or None if it cannot be read."""
    if not client_factory.is_admin_api_available:
        return None
    try:
        futures = client_factory.get_admin_client().describe_topics(
            TopicCollection([topic]), request_timeout=ADMIN_TIMEOUT_SECONDS
        )
        current_id = str(futures[topic].result().topic_id)
    except KafkaException as error:
        log.debug("Cannot read the id of the topic %s: %s", topic, error.args[0].str())
        return None
    return None if current_id == _ZERO_TOPIC_ID else current_id


def require_same_topic(topic: str, stored_id: str | None, current_id: str | None) -> None:
    """Raises `FatalError` if both topic ids are known and they differ."""
    if stored_id not in (None, _ZERO_TOPIC_ID) and current_id and stored_id != current_id:
        raise FatalError(
            f"The input topic {topic} was deleted and created again, so the stored offsets are "
            "invalid. Run `mfi reset` to start again with an empty window."
        )


class TopicMonitor:
    """Refreshes metadata on its own thread.

    It detects a broker outage, a recreated input topic, added input partitions and a deleted
    output topic.
    """

    def __init__(self, client_factory: ClientFactory, input_topic: str) -> None:
        self._client_factory = client_factory
        self._input_topic = input_topic
        self.partitions = fetch_input_partitions(client_factory, input_topic)
        self.topic_id = fetch_topic_id(client_factory, input_topic)
        if self.topic_id is None:
            log.warning("Cannot read the id of %s: a recreated topic may go unnoticed", input_topic)
        self.output_topics: list[str] = []
        """The topics that must keep existing. The caller sets it once they are created."""
        self.is_broker_up = True
        """Whether the broker is reachable."""
        self.error: Exception | None = None
        """The exception of a refresh that failed twice in a row, other than by an outage."""
        self._closed = threading.Event()
        threading.Thread(target=self._run_refresh_loop, name="mfi-watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def refresh(self) -> None:
        """Updates `partitions` and `topic_id`.

        Raises:
            FatalError: A topic was deleted, or the input topic was recreated.
            ServiceUnavailableError: The broker does not respond.
        """
        self.partitions = fetch_input_partitions(self._client_factory, self._input_topic)
        current_id = fetch_topic_id(self._client_factory, self._input_topic)
        require_same_topic(self._input_topic, self.topic_id, current_id)
        self.topic_id = current_id or self.topic_id
        for topic in self.output_topics:
            # A producer would wait indefinitely for a deleted topic.
            if self._client_factory.fetch_partitions(topic) is None:
                raise FatalError(
                    f"The topic {topic} was deleted. Start the worker again to create it; "
                    "if it held the state, run `mfi reset` first."
                )

    def _run_refresh_loop(self) -> None:
        has_failed_before = False
        while not self._closed.wait(_REFRESH_INTERVAL_SECONDS):
            try:
                self.refresh()
            except ServiceUnavailableError as error:
                if self.is_broker_up:
                    log.warning("Waiting for the broker. %s", error)
                self.is_broker_up = False
            except Exception as error:
                # A broker that has just started may not know the topic yet, so retry once.
                self.error = error if has_failed_before else None
                has_failed_before = True
            else:
                if not self.is_broker_up:
                    log.info("The broker is back")
                self.is_broker_up = True
                has_failed_before = False
