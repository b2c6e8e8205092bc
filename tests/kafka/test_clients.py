"""The client factory, the producers and the result reader."""

import json
import logging
import socket
import threading
import time
import traceback
import uuid
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import pytest
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
    Uuid,
)
from confluent_kafka.admin import ConfigResource

from mfi_worker.config import Settings
from mfi_worker.kafka import clients
from mfi_worker.kafka.clients import ClientFactory, ClientLogger
from mfi_worker.kafka.embedded import run_embedded_cluster
from mfi_worker.kafka.errors import FencedError
from mfi_worker.kafka.membership import Assignment
from mfi_worker.kafka.offsets import OffsetMetadata
from mfi_worker.kafka.producer import ProducerRecord, TransactionalProducer
from mfi_worker.kafka.result_reader import read_results
from mfi_worker.kafka.sender import produce_batches
from mfi_worker.kafka.topics import TopicMetadata, fetch_topic_id, require_same_topic
from mfi_worker.model.errors import FatalError, ServiceUnavailableError, UsageError


@pytest.fixture
def topic():
    return f"clients-{uuid.uuid4().hex}"


@pytest.fixture
def embedded_brokers():
    with run_embedded_cluster() as address:
        yield address


@pytest.fixture
def zero_connect_timeout(monkeypatch):
    monkeypatch.setattr(clients, "CONNECT_ERROR_TIMEOUT_SECONDS", 0)


def test_a_topic_is_created_only_by_ensure_topic(real_brokers, topic):
    client_factory = ClientFactory(Settings(brokers=real_brokers))
    assert client_factory.fetch_partitions(topic) is None
    client_factory.ensure_topic(topic, 3, {"cleanup.policy": "compact"})
    client_factory.ensure_topic(topic, 5, {})
    assert client_factory.fetch_partitions(topic) == [0, 1, 2]
    assert client_factory.is_admin_api_available is True
    assert get_cleanup_policy(client_factory, topic) == "compact"


def get_cleanup_policy(client_factory, topic):
    (future,) = (
        client_factory.get_admin_client()
        .describe_configs([ConfigResource("topic", topic)])
        .values()
    )
    return future.result()["cleanup.policy"].value


def test_a_topic_is_created_without_optional_config_that_the_cluster_rejects(real_brokers, topic):
    client_factory = ClientFactory(Settings(brokers=real_brokers))
    compact = {"cleanup.policy": "compact"}
    client_factory.ensure_topic(topic, 1, compact, optional_config={"segment.bytes": "1"})
    assert get_cleanup_policy(client_factory, topic) == "compact"
    with pytest.raises(FatalError, match=r"Create it with cleanup\.policy=compact, segment"):
        client_factory.ensure_topic(f"{topic}-2", 1, compact | {"segment.bytes": "1"})


def test_topic_creation_is_retried_after_a_timeout(real_brokers, topic, monkeypatch):
    client_factory = ClientFactory(Settings(brokers=real_brokers))
    timed_out_future = Future()
    timed_out_future.set_exception(KafkaException(KafkaError(KafkaError._TIMED_OUT)))
    responses = [{topic: timed_out_future}]
    create_topics = client_factory.get_admin_client().create_topics
    monkeypatch.setattr(
        client_factory.get_admin_client(),
        "create_topics",
        lambda *args, **kwargs: responses.pop() if responses else create_topics(*args, **kwargs),
    )
    client_factory.ensure_topic(topic, 1, {"cleanup.policy": "compact"})
    assert responses == []
    assert client_factory.is_admin_api_available is True
    assert get_cleanup_policy(client_factory, topic) == "compact"


def test_the_zero_topic_id_is_treated_as_unknown():
    zero_id = Uuid(0, 0)
    future = Future()
    future.set_result(SimpleNamespace(topic_id=zero_id))
    admin = SimpleNamespace(describe_topics=lambda *_, **__: {"t": future})
    assert (
        fetch_topic_id(
            SimpleNamespace(is_admin_api_available=True, get_admin_client=lambda: admin), "t"
        )
        is None
    )
    require_same_topic("t", stored_id=str(zero_id), current_id=str(Uuid(1, 2)))
    with pytest.raises(FatalError, match="created again"):
        require_same_topic("t", stored_id=str(Uuid(3, 4)), current_id=str(Uuid(1, 2)))


def test_without_admin_calls_the_broker_creates_the_topic(embedded_brokers, caplog):
    client_factory = ClientFactory(
        Settings(brokers=embedded_brokers, x={"allow.auto.create.topics": "true"})
    )
    assert [client_factory.fetch_partitions("a"), client_factory.fetch_partitions("a")] == [
        None,
        None,
    ]
    client_factory.ensure_topic("a", 1, {"cleanup.policy": "compact"})
    assert client_factory.fetch_partitions("a") == [0, 1, 2, 3]
    assert client_factory.is_admin_api_available is False
    assert "should have cleanup.policy=compact" in caplog.text


def test_a_connection_error_is_raised_and_not_also_logged(zero_connect_timeout, caplog):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        with pytest.raises(FatalError, match=f"Kafka at {address}.*refused"):
            ClientFactory(Settings(brokers=address)).fetch_partitions("a")
    assert caplog.text == ""


def test_a_cluster_that_stops_after_connecting_is_unavailable(zero_connect_timeout):
    with run_embedded_cluster() as address:
        client_factory = ClientFactory(Settings(brokers=address))
        client_factory.fetch_partitions("a")
    with pytest.raises(ServiceUnavailableError):
        client_factory.fetch_partitions("a")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sasl.password": "hunter2"}, "Authentication failed: check the user name, the password"),
        ({"ssl.ca.location": "probe"}, "TLS failed"),
        ({"security.protocol": "plaintext"}, "security.protocol fits"),
        ({}, "Permission to describe the topic a is denied"),
    ],
)
def test_security_errors_state_their_cause_without_the_password(
    secured_broker, caplog, overrides, message
):
    caplog.set_level(logging.DEBUG)
    properties = (
        secured_broker.get_client_properties("worker") | {"debug": "conf,security"} | overrides
    )
    with pytest.raises(FatalError, match=message) as raised:
        ClientFactory(Settings(brokers=secured_broker.address, x=properties)).fetch_partitions("a")
    assert properties["sasl.password"] not in f"{raised.value} {caplog.text}"


def test_user_properties_override_defaults_but_not_fixed_properties(embedded_brokers):
    client_factory = ClientFactory(
        Settings(brokers=embedded_brokers, x={"request.required.acks": "1"})
    )
    assert (
        client_factory.build_config({"request.required.acks": "0"})["request.required.acks"] == "1"
    )
    client_factory.create_producer({}, {"acks": 1})
    with pytest.raises(UsageError, match=r"-X request\.required\.acks cannot be set"):
        client_factory.create_producer({}, {"acks": "all"})


@pytest.mark.parametrize("name", ["sasl.pasword", "security.protocol", "debug", "error_cb"])
def test_an_invalid_property_is_reported_without_its_value(embedded_brokers, name):
    client_factory = ClientFactory(Settings(brokers=embedded_brokers, x={name: "hunter2,hunter3"}))
    with pytest.raises(UsageError, match=name) as raised:
        client_factory.create_producer({}, {})
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


def test_one_set_of_properties_configures_producers_and_consumers_without_warnings(
    embedded_brokers, caplog
):
    client_factory = ClientFactory(
        Settings(brokers=embedded_brokers, x={"fetch.min.bytes": "2", "acks": "1"})
    )
    client_factory.create_producer({}, {}).poll(0.1)
    with closing(client_factory.create_consumer({"group.id": "a"}, {})) as consumer:
        consumer.poll(0.1)
    assert caplog.text == ""


def test_the_client_logger_drops_duplicates_and_redacts_secrets(caplog):
    logger = ClientLogger({"sasl.password": "hunter2"})
    for elapsed_ms in (1, 20):
        text = f"[thrd:main]: bad hunter2 (after {elapsed_ms}ms)"
        logger.log(logging.ERROR, "", "FAIL", "client", text)
    assert caplog.messages == ["bad *** (after 1ms)"]


def consume_messages(brokers, topic, count):
    with closing(Consumer({"bootstrap.servers": brokers, "group.id": topic})) as consumer:
        consumer.assign(
            [TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in range(4)]
        )
        return consumer.consume(count, 60)


@pytest.mark.parametrize(("batch_count", "batch_size"), [(1, 9), (3, 7001)])
def test_sent_records_use_all_partitions_and_merge_in_order(
    brokers, topic, batch_count, batch_size
):
    values = [b"%d" % index for index in range(batch_count * batch_size)]
    records = [(None, value) for value in values]
    batches = [records[start : start + batch_size] for start in range(0, len(records), batch_size)]
    assert produce_batches(
        Settings(brokers=brokers, input_topic=topic), batches, partition_count=4
    ) == len(values)
    end_time_ms = time.time() * 1000
    messages = consume_messages(brokers, topic, len(values))
    messages.sort(
        key=lambda message: (message.timestamp()[1], message.partition(), message.offset())
    )
    assert [message.value() for message in messages] == values
    assert {message.partition() for message in messages} == {0, 1, 2, 3}
    assert messages[-1].timestamp()[1] <= end_time_ms


def test_records_with_one_key_share_a_partition(brokers, topic):
    produce_batches(
        Settings(brokers=brokers, input_topic=topic), [[(b"k", b"[]")] * 20], partition_count=4
    )
    assert len({message.partition() for message in consume_messages(brokers, topic, 20)}) == 1


def test_an_undelivered_record_is_a_fatal_error(real_brokers, topic):
    settings = Settings(brokers=real_brokers, input_topic=topic)
    with pytest.raises(FatalError, match=r"(?s)too large.*1 record"):
        produce_batches(settings, [[(None, b"[]"), (None, b"x" * 2_000_000)]])
    # A compacted topic rejects a record without a key, which shows only in the delivery report.
    settings = Settings(brokers=real_brokers, input_topic=f"{topic}.compact")
    ClientFactory(settings).ensure_topic(settings.input_topic, 1, {"cleanup.policy": "compact"})
    with pytest.raises(FatalError, match="Not every record could be written"):
        produce_batches(settings, [[(None, b"[]")]])


def create_transactional_producer(brokers, topic, timeout_ms):
    settings = Settings(
        brokers=brokers,
        input_topic=topic,
        group=topic,
        x={"transaction.timeout.ms": str(timeout_ms)},
    )
    client_factory = ClientFactory(settings)
    client_factory.ensure_topic(topic, 1, {})
    topics = TopicMetadata({topic: 900_000}, 1)
    with closing(client_factory.create_consumer({"group.id": topic}, {})) as consumer:
        assignment = Assignment([0], consumer.consumer_group_metadata())
    return TransactionalProducer(client_factory, settings, topics, assignment, [0], lambda: None)


def commit_with_interruption(producer, topic, interrupt, later_record_count):
    """Commits a 0.5 MB record and `later_record_count` more, calling `interrupt` between them."""

    def generate_records():
        yield ProducerRecord(topic, None, b"x" * 500_000)
        interrupt()
        for _ in range(later_record_count):
            yield ProducerRecord(topic, None, b"x")
            time.sleep(0.05)

    with closing(producer):
        producer.commit(generate_records(), lambda: {0: (0, OffsetMetadata(0, 1))}, lambda: None)


# The number of later records decides which client call is the first to fail.
@pytest.mark.parametrize("later_record_count", [0, 1, 100])
def test_a_transaction_timeout_is_reported_with_its_duration_and_size(
    real_brokers, topic, caplog, later_record_count
):
    producer = create_transactional_producer(real_brokers, topic, timeout_ms=1000)
    expected = r"timed out after \d+\.\d s, with 0\.5 MB in \d+ records? .*timeout\.ms=1000"
    with pytest.raises(FencedError, match=expected) as raised:
        commit_with_interruption(producer, topic, lambda: time.sleep(4), later_record_count)
    assert "newer instance" not in f"{raised.value} {caplog.text}"


def test_fencing_by_another_producer_is_not_reported_as_a_timeout(real_brokers, topic):
    def start_other_producer():
        create_transactional_producer(real_brokers, topic, timeout_ms=60_000).close()

    producer = create_transactional_producer(real_brokers, topic, timeout_ms=60_000)
    with pytest.raises(FencedError, match="newer instance"):
        commit_with_interruption(producer, topic, start_other_producer, later_record_count=0)


def encode_part(sequence, part_number=1, part_count=1, kind="window", **overrides):
    measures = {"count": 1, "support": 1.0}
    item = str(part_number)
    record = {
        "version": 1,
        "kind": kind,
        "key": None,
        "sequence": sequence,
        "target": "maximal",
        "part": part_number,
        "parts": part_count,
        "min_count": 1,
        "window": {"baskets": 1},
        "itemsets": [{"items": [item], **measures}],
        "rules": [
            {"antecedent": ["a"], "consequent": [item], **measures, "confidence": 1.0, "lift": 1.0}
        ],
    }
    return json.dumps(record | overrides).encode()


@pytest.fixture
def output(brokers, topic):
    """Settings for a new output topic, and a function that writes records to it."""
    settings = Settings(brokers=brokers, output_topic=topic)
    ClientFactory(settings).ensure_topic(topic, 2, {})
    producer = Producer({"bootstrap.servers": brokers})

    def write_records(*values):
        for value in values:
            producer.produce(topic, value, partition=0)
        assert producer.flush(30) == 0

    return settings, write_records


def test_parts_are_joined_and_invalid_records_are_skipped(output, caplog):
    settings, write_records = output
    write_records(
        encode_part(1, 2, 2),
        b"\xff",
        None,
        b"[1]",
        encode_part(9, version=2),
        encode_part(9, itemsets=[1]),
    )
    write_records(
        encode_part(2, 1, 2),
        encode_part(1, kind="remine"),
        encode_part(2, 2, 2),
        encode_part(3, 1, 3),
        encode_part(3, 3, 3),
    )
    remined, joined = read_results(settings, from_start=True, follow=False)
    assert (remined["kind"], joined["sequence"], joined["parts"]) == ("remine", 2, 1)
    assert [itemset["items"] for itemset in joined["itemsets"]] == [["1"], ["2"]]
    assert [rule["consequent"] for rule in joined["rules"]] == [["1"], ["2"]]
    assert caplog.text.count("Skipped offset") == 5


def test_following_begins_with_the_latest_result(output):
    settings, write_records = output
    assert list(read_results(settings, from_start=False, follow=False)) == []
    write_records(
        encode_part(1),
        *(encode_part(2, part_number, 40) for part_number in range(1, 41)),
        encode_part(1, kind="remine"),
    )
    stop = threading.Event()
    results = read_results(settings, from_start=False, follow=True, stop=stop, kind="window")
    assert len(next(results)["itemsets"]) == 40
    write_records(encode_part(3))
    assert next(results)["sequence"] == 3
    stop.set()
    assert list(results) == []


def test_every_key_begins_with_the_latest_result_of_idle_keys_too(output):
    settings, write_records = output
    write_records(
        encode_part(1, key="idle"),
        encode_part(2, 1, 2, key="idle"),
        encode_part(2, 2, 2, key="idle"),
        b"[",
    )
    write_records(
        encode_part(3, key="idle", current=False),
        *(encode_part(sequence, key="busy") for sequence in range(1, 200)),
    )
    stop = threading.Event()
    results = read_results(settings, from_start=False, follow=True, stop=stop, every_key=True)
    latest = [
        (result["key"], result["sequence"], len(result["itemsets"]))
        for result in (next(results), next(results))
    ]
    assert latest == [("busy", 199, 1), ("idle", 2, 2)]
    write_records(encode_part(200, key="busy"))
    assert next(results)["sequence"] == 200
    stop.set()
    assert list(results) == []


def test_aborted_results_are_not_read(real_brokers, output, topic):
    producer = Producer({"bootstrap.servers": real_brokers, "transactional.id": topic})
    producer.init_transactions(30)
    for sequence in range(1, 6):
        producer.begin_transaction()
        producer.produce(topic, encode_part(sequence), partition=0)
        producer.flush(30)
        (producer.commit_transaction if sequence == 1 else producer.abort_transaction)(30)
    for from_start in (True, False):
        results = read_results(output[0], from_start=from_start, follow=False)
        assert [result["sequence"] for result in results] == [1]


def test_a_missing_output_topic_is_reported(embedded_brokers):
    with pytest.raises(FatalError, match="itemsets does not exist"):
        list(read_results(Settings(brokers=embedded_brokers), from_start=True, follow=False))
