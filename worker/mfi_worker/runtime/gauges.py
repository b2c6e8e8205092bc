"""Reports the size of the tasks' state: as gauges, and as the explanation of a stop for memory."""

import logging
from typing import NamedTuple

from mfi_worker.kafka.source import Source
from mfi_worker.model.clock import Clock
from mfi_worker.model.records import Key
from mfi_worker.model.text import pluralize
from mfi_worker.monitoring.metrics import Metrics
from mfi_worker.runtime.task import StreamTask
from mfi_worker.stream.landmark import Landmark
from mfi_worker.stream.pipeline import Pipeline

log = logging.getLogger(__name__)

_MIN_UPDATE_INTERVAL_MS = 500
_KEYS_PER_INTERVAL_MS = 20
"""An update reads every key, so very many keys lengthen the interval."""
_SPLIT_KEY_WARNING_INTERVAL_MS = 600_000
_KEY_OVERHEAD_BYTES = 1000
_ROW_BYTES = 16
"""A basket's id and timestamp in a row selection."""


class StateGauges:
    def __init__(self, metrics: Metrics, clock: Clock) -> None:
        self._metrics = metrics
        self._clock = clock
        self._next_update_ms = clock.get_monotonic_ms()
        self._next_warning_ms = clock.get_monotonic_ms()

    def update_if_due(self, tasks: list[StreamTask], source: Source) -> None:
        now_ms = self._clock.get_monotonic_ms()
        if now_ms < self._next_update_ms:
            return
        metrics = self._metrics
        pipelines = [task.pipeline for task in tasks]
        states = [state for pipeline in pipelines for state in pipeline.keyed_states]
        interval_ms = max(_MIN_UPDATE_INTERVAL_MS, len(states) // _KEYS_PER_INTERVAL_MS)
        self._next_update_ms = now_ms + interval_ms
        landmark_node_count = sum(
            state.window.tree.window.nodes for state in states if isinstance(state.window, Landmark)
        )
        metrics.keys.set(sum(state.key is not None for state in states))
        metrics.split_keys.set(self._count_split_keys(tasks, now_ms) if len(tasks) > 1 else 0)
        metrics.window_baskets.set(sum(map(len, states)))
        metrics.tree_nodes.set(
            landmark_node_count + sum(task.state.trees.node_count for task in tasks)
        )
        metrics.open_baskets.set(sum(len(pipeline.sessions) for pipeline in pipelines))
        metrics.waiting_events.set(sum(len(pipeline.reorder_buffer) for pipeline in pipelines))
        for partition, lag in source.compute_lag().items():
            metrics.lag.labels(partition).set(lag)

    def clear(self) -> None:
        metrics = self._metrics
        metrics.lag.clear()
        for gauge in (
            metrics.leader,
            metrics.keys,
            metrics.split_keys,
            metrics.window_baskets,
            metrics.tree_nodes,
            metrics.open_baskets,
            metrics.waiting_events,
        ):
            gauge.set(0)

    def _count_split_keys(self, tasks: list[StreamTask], now_ms: int) -> int:
        """Returns how many Kafka keys have a window in multiple partitions, and logs a warning."""
        first_partitions: dict[Key, int | None] = {}
        split_keys = {}
        for task in tasks:
            for state in task.pipeline.keyed_states:
                first_partition = first_partitions.setdefault(state.key, task.partition)
                if first_partition != task.partition:
                    split_keys[state.key] = first_partition, task.partition
        if split_keys and now_ms >= self._next_warning_ms:
            self._next_warning_ms = now_ms + _SPLIT_KEY_WARNING_INTERVAL_MS
            key, partitions = next(iter(split_keys.items()))
            log.warning(
                "Keys in more than one partition: %d, such as %r in %d and %d. Each partition has "
                "its own window for them; see `partition` in the results. Give all producers the "
                "same partitioner, or name the key by a path in --window-by.",
                len(split_keys),
                key,
                *partitions,
            )
        return len(split_keys)


class _MemoryUse(NamedTuple):
    size: int
    description: str
    remedy: str


def build_memory_report(
    tasks: list[StreamTask], uncommitted_bytes: int, resident_bytes: int
) -> str:
    """Lists what holds the memory, largest first, and then the remedy for the largest."""
    session_count = sum(len(task.pipeline.sessions) for task in tasks)
    session_bytes = sum(
        task.pipeline.sessions.nbytes
        + task.pipeline.dictionaries.session_ids.nbytes
        + _estimate_session_item_bytes(task.pipeline)
        for task in tasks
    )
    uses = [
        _measure_windows(tasks),
        _MemoryUse(
            session_bytes,
            f"{session_count:,} open baskets",
            "use a shorter --basket-gap or --basket-every, or a lower --max-open-baskets",
        ),
        _MemoryUse(
            sum(queue.nbytes for task in tasks for queue in task.partition_group.queues.values()),
            "records that wait to be merged",
            "give each replica fewer partitions",
        ),
        _MemoryUse(
            uncommitted_bytes, "results and state that wait for Kafka", "lower --max-result-size"
        ),
    ]
    remainder = _MemoryUse(
        resident_bytes - sum(use.size for use in uses),
        "the program itself, its searches and its Kafka clients",
        "lower --threads or --max-itemsets, or raise the threshold",
    )
    uses = sorted([*uses, remainder], reverse=True)
    listed = "; ".join(
        f"{use.size / 1e6:,.0f} MB by {use.description}" for use in uses if use.size >= 1e6
    )
    return (
        f"Held: {listed}. Give it more (the container's limit, --max-memory), or {uses[0].remedy}."
    )


def _estimate_session_item_bytes(pipeline: Pipeline) -> int:
    """Returns the open sessions' share of the item dictionary. The rest is the windows'."""
    session_count = len(pipeline.sessions)
    total_count = session_count + sum(map(len, pipeline.keyed_states))
    return pipeline.dictionaries.items.nbytes * session_count // max(1, total_count)


def _measure_windows(tasks: list[StreamTask]) -> _MemoryUse:
    states = [state for task in tasks for state in task.pipeline.keyed_states]
    landmarks = [state.window for state in states if isinstance(state.window, Landmark)]
    size = _KEY_OVERHEAD_BYTES * len(states)
    size += _ROW_BYTES * sum(len(chunk) for state in states for chunk in state.get_live_chunks())
    size += sum(landmark.tree.window.nbytes for landmark in landmarks)
    for task in tasks:
        pipeline = task.pipeline
        size += pipeline.store.nbytes + pipeline.dictionaries.items.nbytes + task.state.trees.nbytes
        size -= _estimate_session_item_bytes(pipeline)
        size += sum(records.nbytes for records in pipeline.reorder_buffer.get_batches())
    baskets = pluralize(sum(map(len, states)), "basket")
    remedy = "use a smaller --window, --remine-size, --baseline or --max-keys"
    if landmarks:
        remedy = "use a sliding --window, since a landmark never stops growing"
    return _MemoryUse(
        size, f"{baskets} in {pluralize(len(states), 'window')}, with any trees", remedy
    )
