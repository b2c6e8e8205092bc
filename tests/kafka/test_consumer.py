"""`TopicReader` on a scripted client."""

from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError, Message

from mfi_worker.kafka.consumer import TopicReader
from mfi_worker.kafka.errors import OffsetOutOfRangeError
from mfi_worker.model.errors import FatalError


class FakeConsumer:
    def __init__(self, properties):
        self.properties = properties
        self.queue = []
        self.consume_calls = []
        self.positions = {}
        self.paused_partitions = set()

    def consume(self, count, timeout_seconds):
        self.consume_calls.append((count, timeout_seconds))
        messages = self.queue[:count]
        del self.queue[:count]
        return messages

    def assign(self, positions):
        self.positions = {position.partition: position.offset for position in positions}

    def pause(self, partitions):
        self.paused_partitions.update(paused.partition for paused in partitions)

    def close(self):
        pass


class FakeClientFactory:
    def __init__(self):
        self.consumers = []

    def has_user_property(self, name):
        return False

    def create_consumer(self, defaults, fixed):
        self.consumers.append(FakeConsumer(defaults | fixed))
        return self.consumers[-1]


def create_reader(messages, **options):
    """Returns a reader whose client has queued `messages`, and the list of its clients."""
    client_factory = FakeClientFactory()
    reader = TopicReader(client_factory, "group", "topic", **options)
    client_factory.consumers[0].queue += messages
    return reader, client_factory.consumers


def build_records(count, value=b"ab"):
    return [Message(partition=0, offset=offset, value=value) for offset in range(count)]


def build_event(code, partition=0, offset=0):
    return Message(partition=partition, offset=offset, value=b"event", error=KafkaError(code))


def test_a_poll_separates_records_from_events():
    records = build_records(2)
    end_event = build_event(KafkaError._PARTITION_EOF, partition=3, offset=7)
    reader, _ = create_reader(
        [records[0], end_event, build_event(KafkaError._TRANSPORT), records[1]]
    )
    polled = reader.poll(100, 0)
    assert [record.offset() for record in polled.records] == [0, 1]
    assert polled.value_sizes == [2, 2]
    assert polled.byte_count == 4
    assert polled.end_offsets == {3: 7}
    assert len(polled.transient_errors) == 1
    assert polled.is_drained


def test_a_backlog_is_read_in_few_calls_of_which_only_the_first_blocks():
    reader, [consumer] = create_reader(build_records(3000))
    polled = reader.poll(2500, 1)
    assert len(polled.records) == 2500
    assert not polled.is_drained
    assert len(consumer.consume_calls) <= 12
    assert {timeout for _, timeout in consumer.consume_calls[1:]} == {0}


def test_large_records_reduce_the_records_per_poll():
    reader, _ = create_reader(build_records(200, b"x" * 1_000_000))
    assert len(reader.poll(2500, 0).records) == 50
    assert len(reader.poll(2500, 0).records) == 5


def test_without_linger_a_poll_waits_for_one_message_only():
    reader, [consumer] = create_reader(build_records(3))
    assert len(reader.poll(100, 1, linger=False).records) == 3
    assert [count for count, timeout in consumer.consume_calls if timeout] == [1]


@pytest.mark.parametrize(
    ("code", "error_type"),
    [
        (KafkaError._AUTO_OFFSET_RESET, OffsetOutOfRangeError),
        (KafkaError._BAD_COMPRESSION, FatalError),
        (KafkaError.TOPIC_AUTHORIZATION_FAILED, FatalError),
        (KafkaError.GROUP_AUTHORIZATION_FAILED, FatalError),
    ],
)
def test_an_unrecoverable_event_is_raised(code, error_type):
    reader, _ = create_reader([build_event(code)])
    with pytest.raises(error_type):
        reader.poll(100, 0)


def test_group_access_can_be_optional():
    event = build_event(KafkaError.GROUP_AUTHORIZATION_FAILED)
    reader, _ = create_reader([event], require_group_access=False)
    polled = reader.poll(100, 0)
    assert polled.records == []
    assert polled.transient_errors == []


def test_a_rejected_response_switches_to_the_small_fetch_until_the_backoff_expires():
    clock = SimpleNamespace(get_monotonic_ms=lambda: 0)
    messages = [build_event(KafkaError._BAD_COMPRESSION), *build_records(5)]
    reader, consumers = create_reader(messages, adaptive_fetch=True, clock=clock)
    reader.pause(1)
    # Records after the rejected batch must not be returned: that would leave a gap.
    assert reader.poll(3, 0).records == []
    assert reader.poll(3, 0).records == []
    positions = {0: 10, 1: 20}
    reader.adapt_fetch_size(positions, is_behind=True)
    reader.adapt_fetch_size(positions, is_behind=True)
    large, small = consumers
    assert small.properties["fetch.max.bytes"] < large.properties["fetch.max.bytes"]
    assert small.positions == positions
    assert small.paused_partitions == {1}

    clock.get_monotonic_ms = lambda: 2001
    reader.adapt_fetch_size(positions, is_behind=False)
    assert len(consumers) == 2
    reader.adapt_fetch_size(positions, is_behind=True)
    assert consumers[2].properties["fetch.max.bytes"] == large.properties["fetch.max.bytes"]
