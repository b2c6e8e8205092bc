"""The declarations of all metrics. A test compares the table in docs/monitoring.md with them.

No label contains an item or a key, so the number of series does not depend on the data.
"""

import platform
from importlib.metadata import version
from itertools import product
from typing import Any, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    disable_created_metrics,
)

from mfi_worker.model.invalid_records import InvalidReason
from mfi_worker.model.results import TrendEvent
from mfi_worker.monitoring import memory

_LABEL_VALUES = {
    "reason": get_args(InvalidReason),
    "kind": ("window", "remine"),
    "status": ("exact", "threshold_raised"),
    "algorithm": ("fpmfi-ds", "carried", "hmine", "trends"),
    "event": get_args(TrendEvent),
    "outcome": ("committed", "aborted", "fenced"),
}
_BUCKETS_SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    300,
)


class Metrics:
    """The metrics of one worker, in their own `registry`."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._declare_input_metrics()
        self._declare_state_metrics()
        self._declare_result_metrics()
        self._declare_replica_metrics()

    def _declare_input_metrics(self) -> None:
        self.records = self._register_metric(
            Counter, "records", "Records read from the input topic."
        )
        self.baskets = self._register_metric(Counter, "baskets", "Baskets admitted to a window.")
        self.dead_letters = self._register_metric(
            Counter, "dead_letters", "Records sent to the dead-letter topic.", "reason"
        )
        self.lag = self._register_metric(
            Gauge, "lag_records", "Consumer lag: input records not yet read.", "partition"
        )

    def _declare_state_metrics(self) -> None:
        self.window_baskets = self._register_metric(
            Gauge, "window_baskets", "Baskets in all windows."
        )
        self.tree_nodes = self._register_metric(Gauge, "tree_nodes", "Nodes in all FP-trees.")
        self.keys = self._register_metric(Gauge, "keys", "Keys that have a window.")
        self.split_keys = self._register_metric(
            Gauge, "split_keys", "Kafka keys with a window in several of this replica's partitions."
        )
        self.waiting_events = self._register_metric(
            Gauge, "waiting_events", "Events buffered until the watermark reaches them."
        )
        self.open_baskets = self._register_metric(
            Gauge, "open_baskets", "Baskets whose session is still open."
        )
        self.memory = self._register_metric(
            Gauge, "memory_bytes", "Resident memory of the process."
        )
        self.memory.set_function(memory.get_resident_bytes)
        self.memory_limit = self._register_metric(
            Gauge, "memory_limit_bytes", "Memory limit of the worker."
        )
        self.memory_limit.set(memory.get_limit_bytes())

    def _declare_result_metrics(self) -> None:
        self.itemsets = self._register_metric(
            Gauge, "itemsets", "Itemsets in the last result.", "kind"
        )
        self.results = self._register_metric(
            Counter, "results", "Results published.", "kind", "status"
        )
        self.trend_events = self._register_metric(
            Counter, "trend_events", "Trend events published.", "event"
        )
        self.mining_seconds = self._register_metric(
            Histogram,
            "mining_seconds",
            "Time to mine one result, or one batch of small results, by algorithm.",
            "algorithm",
        )
        self.result_delay = self._register_metric(
            Histogram, "result_delay_seconds", "Time from a window's close to its commit."
        )
        self.last_result_time = self._register_metric(
            Gauge, "last_result_timestamp_seconds", "Unix time of the last result; 0 before any."
        )
        self.disagreements = self._register_metric(
            Counter, "disagreements", "Re-mines in which H-mine, FpMFI-DS and a recount differed."
        )

    def _declare_replica_metrics(self) -> None:
        self.transactions = self._register_metric(
            Counter, "transactions", "Kafka transactions.", "outcome"
        )
        self.restore_seconds = self._register_metric(
            Gauge, "restore_seconds", "Duration of the last state restore."
        )
        self.leader = self._register_metric(
            Gauge, "leader", "1 while this replica is active, 0 on standby."
        )
        self.broker_up = self._register_metric(
            Gauge, "broker_up", "1 while the cluster is reachable, else 0."
        )
        self.build = self._register_metric(Info, "build", "Always 1; the labels give the versions.")
        self.build.info({"version": version("mfi-stream"), "python": platform.python_version()})

    def _register_metric[Metric: (Counter, Gauge, Histogram, Info)](
        self, metric_type: type[Metric], name: str, description: str, *labels: str
    ) -> Metric:
        """Returns a new metric named `mfi_<name>`, with all known series initialized to 0."""
        options: dict[str, Any] = {"buckets": _BUCKETS_SECONDS} if metric_type is Histogram else {}
        metric = metric_type(f"mfi_{name}", description, labels, registry=self.registry, **options)
        # PromQL's increase() misses the first event of a series whose first sample is 1.
        if labels:
            for label_values in product(*(_LABEL_VALUES.get(label, ()) for label in labels)):
                metric.labels(*label_values)
        return metric
