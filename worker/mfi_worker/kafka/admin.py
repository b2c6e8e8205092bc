"""Reads the configuration of topics and brokers through the admin API, where that is allowed."""

import logging
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import ConfigResource, ResourceType, TopicMetadata

from mfi_worker.kafka.clients import ADMIN_TIMEOUT_SECONDS, ClientFactory
from mfi_worker.model.errors import FatalError
from mfi_worker.model.text import pluralize

log = logging.getLogger(__name__)


class _InternalTopic(NamedTuple):
    """A topic that a coordinator needs, and the broker properties that constrain its replicas."""

    name: str
    feature: str
    replication_factor_property: str
    min_isr_property: str | None = None


_INTERNAL_TOPICS = (
    _InternalTopic("__consumer_offsets", "Consumer groups", "offsets.topic.replication.factor"),
    _InternalTopic(
        "__transaction_state",
        "Transactions",
        "transaction.state.log.replication.factor",
        "transaction.state.log.min.isr",
    ),
)


def fetch_topic_config(client_factory: ClientFactory, topic: str) -> dict[str, str]:
    """Returns the topic's configuration. If it cannot be read, logs a warning and returns {}."""
    cause = "admin calls do not work here"
    if client_factory.is_admin_api_available:
        try:
            return _describe_config(client_factory, ConfigResource(ResourceType.TOPIC, topic))
        except KafkaException as error:
            cause = error.args[0].str()
    log.warning("Cannot check the settings of the topic %s: %s", topic, cause)
    return {}


def require_coordinators(client_factory: ClientFactory) -> None:
    """Raises `FatalError` if a coordinator's topic needs more replicas than there are brokers.

    Call it only after a long wait for a coordinator: a starting cluster briefly has few brokers.
    """
    if not client_factory.is_admin_api_available:
        return
    admin_client = client_factory.get_admin_client()
    try:
        responses = [
            admin_client.list_topics(topic.name, ADMIN_TIMEOUT_SECONDS)
            for topic in _INTERNAL_TOPICS
        ]
        brokers = responses[0].brokers
        resource = ConfigResource(ResourceType.BROKER, str(min(brokers, default=0)))
        config = _describe_config(client_factory, resource)
    except KafkaException:
        return
    broker_config = {name: int(value) for name, value in config.items() if str(value).isdigit()}
    for topic, response in zip(_INTERNAL_TOPICS, responses, strict=True):
        _check_replica_count(topic, response.topics[topic.name], broker_config, len(brokers))


def _check_replica_count(
    topic: _InternalTopic,
    metadata: TopicMetadata,
    broker_config: dict[str, int],
    broker_count: int,
) -> None:
    # After any other error, such as a denied authorization, the topic may exist.
    is_missing = (
        metadata.error is not None and metadata.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART
    )
    existing_replica_count = max(
        (len(partition.replicas) for partition in metadata.partitions.values()), default=0
    )
    properties = []
    if is_missing:
        properties.append(topic.replication_factor_property)
    if topic.min_isr_property and (is_missing or existing_replica_count):
        properties.append(topic.min_isr_property)
    replica_count = existing_replica_count or broker_count
    excessive = [name for name in properties if broker_config.get(name, 0) > replica_count]
    if not excessive:
        return
    current_values = " and ".join(f"{name}={broker_config[name]}" for name in excessive)
    docker_variables = " ".join(
        f"KAFKA_{name.upper().replace('.', '_')}={replica_count}" for name in excessive
    )
    cause = (
        f"the broker has {current_values}, but {topic.name} can have "
        f"{pluralize(replica_count, 'replica')} here. "
        f"Lower that on the broker; in Docker: {docker_variables}"
    )
    if topic.replication_factor_property in excessive:
        raise FatalError(f"{topic.feature} cannot start: {cause}")
    # Newer brokers cap min.isr at the replica count, so the wait may have another cause.
    log.warning("If transactions do not start, it is because %s", cause)


def _describe_config(client_factory: ClientFactory, resource: ConfigResource) -> dict[str, str]:
    futures = client_factory.get_admin_client().describe_configs(
        [resource], request_timeout=ADMIN_TIMEOUT_SECONDS
    )
    return {name: entry.value for name, entry in futures[resource].result().items()}
