"""What the parts of a running worker share."""

from dataclasses import dataclass

from mfi_worker.config import Settings
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.topics import TopicMetadata, TopicMonitor
from mfi_worker.model.clock import Clock
from mfi_worker.monitoring.metrics import Metrics
from mfi_worker.serde.deserializer import RecordDeserializer


@dataclass(frozen=True)
class WorkerContext:
    """It outlives every assignment."""

    settings: Settings
    client_factory: ClientFactory
    topics: TopicMetadata
    input_monitor: TopicMonitor
    deserializer: RecordDeserializer
    metrics: Metrics
    clock: Clock
