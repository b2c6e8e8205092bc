"""The brokers that tests run on, and the `--soak` option."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from mfi_worker.kafka.embedded import run_embedded_cluster
from tests.support.broker import (
    SHORT_INTERVAL_PROPERTIES,
    SINGLE_NODE_PROPERTIES,
    Broker,
    KafkaUnavailableError,
    SecuredBroker,
)


class Cluster(NamedTuple):
    address: str
    fallback_reason: str | None = None
    """Why the embedded cluster is used, or None for a real Kafka."""


def soak(*values):
    """Returns a case for `parametrize` that runs only with `--soak`."""
    return pytest.param(*values, marks=pytest.mark.soak)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="also run the long tests marked soak")


def pytest_configure(config):
    config.addinivalue_line("markers", "soak: a long test, deselected unless --soak is given")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--soak"):
        soak_items = [item for item in items if item.get_closest_marker("soak")]
        config.hook.pytest_deselected(items=soak_items)
        items[:] = [item for item in items if not item.get_closest_marker("soak")]


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The first available of MFI_TEST_BROKERS, a container, Kafka's jars, the embedded cluster."""
    with ExitStack() as stack:
        if address := os.environ.get("MFI_TEST_BROKERS"):
            yield Cluster(address)
        elif is_docker_running():
            yield Cluster(stack.enter_context(create_kafka_container()).get_bootstrap_server())
        else:
            try:
                broker = Broker(tmp_path_factory.mktemp("kafka"))
            except KafkaUnavailableError as error:
                fail_if_kafka_is_required(error)
                yield Cluster(stack.enter_context(run_embedded_cluster()), str(error))
            else:
                yield Cluster(stack.enter_context(broker).address)


@pytest.fixture(scope="session")
def brokers(cluster):
    """The address of a cluster that all tests share, so each test needs unique topic names."""
    return cluster.address


@pytest.fixture(scope="session")
def real_brokers(cluster):
    """The same address, for tests of guarantees that the embedded cluster does not provide."""
    if cluster.fallback_reason:
        pytest.skip(f"only the embedded cluster is available: {cluster.fallback_reason}")
    return cluster.address


@pytest.fixture
def own_broker(tmp_path):
    """A running Broker that the test may stop, kill and restart."""
    with create_broker_or_skip(Broker, tmp_path / "kafka") as broker:
        yield broker


@pytest.fixture(scope="module")
def secured_broker(tmp_path_factory):
    """A running SecuredBroker, with the users `admin` and `worker`."""
    with create_broker_or_skip(SecuredBroker, tmp_path_factory.mktemp("secured-kafka")) as broker:
        yield broker


def create_broker_or_skip(broker_class, directory, **options):
    """Returns an unstarted broker of `broker_class`. Skips the test if Kafka cannot run here."""
    try:
        return broker_class(directory, **options)
    except KafkaUnavailableError as error:
        fail_if_kafka_is_required(error)
        pytest.skip(str(error))


def fail_if_kafka_is_required(error):
    if os.environ.get("MFI_TEST_REQUIRE_KAFKA") == "1":
        pytest.fail(f"MFI_TEST_REQUIRE_KAFKA is set, but {error}", pytrace=False)


def is_docker_running():
    if not (os.environ.get("DOCKER_HOST") or Path("/var/run/docker.sock").exists()):
        return False
    import docker

    try:
        return docker.from_env(timeout=5).ping()
    except docker.errors.DockerException, OSError:
        return False


def create_kafka_container():
    from testcontainers.community.kafka import KafkaContainer

    container = KafkaContainer().with_kraft()
    for name, value in (SINGLE_NODE_PROPERTIES | SHORT_INTERVAL_PROPERTIES).items():
        container.with_env("KAFKA_" + name.upper().replace(".", "_"), str(value))
    return container
