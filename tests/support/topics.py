"""Kafka metadata, offset and admin requests that tolerate a new topic or a restarted broker.

A topic appears in the metadata before its partitions have a leader, and a leader is announced
before it accepts requests. A restarted broker also has to load its group coordinator. The client
reports these states as errors, and does not retry most of these requests itself.
"""

import time

from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import NewTopic, OffsetSpec

TIMEOUT_SECONDS = 90
_RETRY_BACKOFF_SECONDS = 0.03
_TRANSIENT_ERRORS = {
    KafkaError.BROKER_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_CONTROLLER,
    KafkaError.NOT_COORDINATOR,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.REPLICA_NOT_AVAILABLE,
    KafkaError.REQUEST_TIMED_OUT,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.UNKNOWN_TOPIC_ID,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.UNSTABLE_OFFSET_COMMIT,
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._TIMED_OUT,
    KafkaError._TRANSPORT,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._WAIT_COORD,
}


def retry_on_transient_error(request, timeout_seconds=TIMEOUT_SECONDS):
    """Returns `request()`. A transient Kafka error is raised only after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            return request()
        except KafkaException as error:
            if error.args[0].code() not in _TRANSIENT_ERRORS or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_BACKOFF_SECONDS)


def get_partitions(client, topic):
    """Returns the topic's sorted partition ids, or [] if it does not exist."""

    def request():
        metadata = client.list_topics(topic, TIMEOUT_SECONDS).topics[topic]
        if metadata.error and metadata.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise KafkaException(metadata.error)
        return sorted(metadata.partitions)

    return retry_on_transient_error(request)


def get_end_offset(consumer, topic, partition):
    """Returns the partition's end offset, at the consumer's isolation level."""

    def request():
        topic_partition = TopicPartition(topic, partition)
        return consumer.get_watermark_offsets(topic_partition, TIMEOUT_SECONDS)[1]

    return retry_on_transient_error(request)


def get_committed(consumer, topic, partitions):
    """Returns a `TopicPartition` with the group's offset and metadata for each of `partitions`."""

    def request():
        requested = [TopicPartition(topic, partition) for partition in partitions]
        commits = consumer.committed(requested, TIMEOUT_SECONDS)
        for commit in commits:
            if commit.error:
                raise KafkaException(commit.error)
        return commits

    return retry_on_transient_error(request)


def wait_for_leaders(admin, topic, partition_count):
    """Returns once `topic` has `partition_count` partitions whose leaders answer a request."""

    def request():
        partitions = get_partitions(admin, topic)
        if len(partitions) != partition_count:
            message = f"{topic} has {len(partitions)} partitions, expected {partition_count}"
            raise KafkaException(KafkaError(KafkaError._UNKNOWN_PARTITION, message))
        specs = {TopicPartition(topic, partition): OffsetSpec.latest() for partition in partitions}
        for future in admin.list_offsets(specs, request_timeout=TIMEOUT_SECONDS).values():
            future.result()

    retry_on_transient_error(request)


def create_topic(admin, topic, partition_count, config=None):
    """Creates `topic`, and returns once all its partitions can be used."""
    new_topic = NewTopic(topic, partition_count, config=config or {})
    attempt_count = 0

    def request():
        nonlocal attempt_count
        attempt_count += 1
        try:
            admin.create_topics([new_topic])[topic].result()
        except KafkaException as error:
            # An earlier attempt may have succeeded although its response was lost.
            if attempt_count == 1 or error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise

    retry_on_transient_error(request)
    wait_for_leaders(admin, topic, partition_count)
