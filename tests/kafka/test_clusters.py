"""The worker on clusters other than a stock Kafka 4."""

import os
import sys
from contextlib import closing, contextmanager

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer

from mfi_worker.config import Settings
from mfi_worker.kafka.admin import require_coordinators
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.model.errors import FatalError, UsageError
from tests.conftest import create_broker_or_skip
from tests.support.broker import OLDER_KAFKA_VERSION, Broker, ManagedBroker
from tests.support.environment import SHORT_SESSION_TIMEOUT, KafkaTestEnvironment
from tests.support.orders import WINDOWS, OrderGenerator, assert_results_match_oracle

IAM_PROPERTIES = {"sasl.mechanism": "AWS_MSK_IAM", "security.protocol": "SASL_PLAINTEXT"}


@contextmanager
def start_private_cluster(broker_type, directory, **options):
    broker = create_broker_or_skip(broker_type, directory / "kafka", **options)
    with broker, closing(KafkaTestEnvironment(broker.address, directory)) as environment:
        yield broker, environment


def assert_recovers_from_kill(environment, spawn):
    environment.settings |= WINDOWS["sliding"] | {"min_support": "3%"}
    generator = OrderGenerator(environment)
    worker = spawn()
    with generator.send_in_background():
        environment.wait_for_results(3)
        worker.kill()
        worker = spawn()
    generator.send_records(1000)
    assert len(assert_results_match_oracle(environment)) > 20
    return worker


@pytest.fixture
def aws_variables(monkeypatch, tmp_path):
    """Sets fake credentials, and disables the signer's other credential sources."""
    variables = {
        "AWS_ACCESS_KEY_ID": "MADEUPKEY",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_REGION": "eu-west-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
    }
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


def test_the_worker_recovers_on_kafka_3_9(tmp_path):
    with start_private_cluster(Broker, tmp_path, version=OLDER_KAFKA_VERSION) as (_, environment):
        assert_recovers_from_kill(
            environment, lambda: environment.spawn_worker(x=SHORT_SESSION_TIMEOUT)
        )


def test_the_worker_recovers_with_a_topic_policy_and_iam_authentication(
    tmp_path, aws_variables, monkeypatch
):
    with start_private_cluster(ManagedBroker, tmp_path) as (broker, environment):
        settings = {"brokers": broker.iam_address, "x": SHORT_SESSION_TIMEOUT | IAM_PROPERTIES}
        assert_recovers_from_kill(
            environment, lambda: environment.spawn_isolated_worker(aws_variables, **settings)
        )
        assert "without tuning" in environment.workers[0].log
        assert "made-up-secret" not in environment.workers[0].log
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ANOTHERKEY")
        with pytest.raises(FatalError, match="Authentication failed"):
            ClientFactory(Settings(**settings)).fetch_partitions(environment.input_topic)


def test_missing_iam_prerequisites_are_reported(aws_variables, monkeypatch):
    monkeypatch.delenv("AWS_REGION")
    with pytest.raises(UsageError, match="set AWS_REGION"):
        ClientFactory(Settings(x=IAM_PROPERTIES))
    # No client is created, so this host name is never resolved.
    settings = Settings(x=IAM_PROPERTIES, brokers="b-1.shop.c2.kafka.eu-west-1.amazonaws.com:9098")
    assert ClientFactory(settings).build_config({})["sasl.mechanism"] == "OAUTHBEARER"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(FatalError, match="Give it AWS credentials"):
        ClientFactory(settings)
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[msk\]"'):
        ClientFactory(settings)


@pytest.mark.parametrize(
    "setting",
    [
        "transaction.state.log.replication.factor",
        pytest.param("offsets.topic.replication.factor", marks=pytest.mark.soak),
    ],
)
def test_a_replication_factor_above_the_broker_count_is_reported(tmp_path, setting):
    with start_private_cluster(Broker, tmp_path, properties={setting: 3}) as (_, environment):
        environment.create_topic()
        assert f"the broker has {setting}=3" in str(environment.start_worker().wait_for_error())


@pytest.mark.soak
def test_a_min_isr_above_the_broker_count_is_only_a_warning(tmp_path, caplog):
    """Kafka 4 caps this setting at the replica count. An older broker does not."""
    properties = {"transaction.state.log.min.isr": 3}
    with start_private_cluster(Broker, tmp_path, properties=properties) as (_, environment):
        assert_recovers_from_kill(environment, environment.spawn_worker)
        require_coordinators(ClientFactory(Settings(**environment.settings)))
    assert "the broker has transaction.state.log.min.isr=3" in caplog.text


@pytest.mark.parametrize(
    "code", [KafkaError.UNSUPPORTED_COMPRESSION_TYPE, KafkaError.UNSUPPORTED_FOR_MESSAGE_FORMAT]
)
def test_an_unsupported_compression_or_format_is_reported(environment, monkeypatch, code):
    class RejectedProducer(Producer):
        def commit_transaction(self, *_):
            raise KafkaException(KafkaError(code, txn_requires_abort=True))

    monkeypatch.setattr("mfi_worker.kafka.clients.Producer", RejectedProducer)
    environment.create_topic()
    environment.send_records([["a"]])
    assert "-X compression.type=gzip" in str(environment.start_worker().wait_for_error())


def test_an_unacknowledged_write_logs_a_warning(environment, monkeypatch, caplog):
    class UnacknowledgedProducer(Producer):
        def flush(self, *_):
            return 1

    monkeypatch.setattr("mfi_worker.kafka.clients.Producer", UnacknowledgedProducer)
    monkeypatch.setattr("mfi_worker.kafka.errors._FIRST_WARNING_DELAY_SECONDS", 0.1)
    environment.create_topic()
    environment.send_records([["a"]])
    environment.start_worker()
    assert environment.wait_until(lambda: "min.insync.replicas" in caplog.text, "a warning")


def test_a_restore_blocked_by_an_open_transaction_logs_a_warning(environment, monkeypatch, caplog):
    monkeypatch.setattr("mfi_worker.kafka.errors._FIRST_WARNING_DELAY_SECONDS", 0.1)
    environment.create_topic()
    environment.create_topic(1, environment.state_topic, {"cleanup.policy": "compact"})
    environment.send_records([["a"]] * 2)
    producer = environment.create_producer(**{"transactional.id": f"other-{environment.group}"})
    producer.init_transactions()
    producer.begin_transaction()
    environment.send_records(
        [{"key": "0/head", "value": "never committed"}], environment.state_topic, producer
    )
    worker = environment.start_worker(window=2, slide=2)
    environment.wait_until(lambda: "find-hanging" in caplog.text, "a warning")
    assert worker.get("/healthz")[1] == "alive: restoring\n"
    producer.abort_transaction()
    assert environment.wait_for_results(1)[0]["window"]["baskets"] == 2
