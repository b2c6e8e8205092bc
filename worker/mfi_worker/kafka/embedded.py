"""librdkafka's mock cluster: Kafka's wire protocol on loopback, without its guarantees."""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import Producer


@contextmanager
def run_embedded_cluster() -> Iterator[str]:
    """Runs a one-broker cluster in this process, and yields its address as host:port."""
    # The cluster lives as long as the client that created it.
    with Producer({"test.mock.num.brokers": 1, "log_level": 3}) as client:
        (broker,) = client.list_topics(timeout=10).brokers.values()
        yield f"{broker.host}:{broker.port}"
