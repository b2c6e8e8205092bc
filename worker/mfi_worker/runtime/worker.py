"""The worker's life cycle: connect, join the group, and process or stand by until it is stopped."""

import gc
import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import mfi_core
from mfi_worker.config import Settings
from mfi_worker.kafka.admin import require_coordinators
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.errors import CheckCancelled
from mfi_worker.kafka.membership import Assignment, GroupMember
from mfi_worker.kafka.topics import TopicMonitor, prepare_topics
from mfi_worker.model.clock import Clock
from mfi_worker.model.errors import (
    FatalError,
    ServiceUnavailableError,
    ShutdownRequested,
    StateRestoreRequired,
    TaskMigratedError,
)
from mfi_worker.model.pipeline_config import KAFKA_KEY
from mfi_worker.monitoring import memory
from mfi_worker.monitoring.health import Health
from mfi_worker.monitoring.http import serve_monitoring_endpoints
from mfi_worker.monitoring.metrics import Metrics
from mfi_worker.runtime.checkpoint import TaskState
from mfi_worker.runtime.context import WorkerContext
from mfi_worker.runtime.processor import StreamProcessor
from mfi_worker.runtime.tuning import tune_interpreter
from mfi_worker.runtime.warmup import compile_kernels
from mfi_worker.serde.deserializer import RecordDeserializer

log = logging.getLogger(__name__)

_MAX_MEMORY_FRACTION = 0.85
"""The rest is for the batches in flight, so that the worker stops before the kernel kills it."""
_MEMORY_CHECK_INTERVAL_SECONDS = 0.1
_TRIM_INTERVAL_SECONDS = 2
_TRIM_GROWTH_BYTES = 64 << 20
_RESTORE_BACKOFF_SECONDS = 0.5

_JOINING = "joining the group"
_RESTORING = "restoring"
_COORDINATOR_CHECK_DELAY_SECONDS = 4
_COORDINATOR_CHECK_INTERVAL_SECONDS = 40
"""Either of the two states lasts for ever on a cluster that lacks a coordinator."""


def run_worker(
    settings: Settings,
    stop: threading.Event,
    load_kernels: Callable[[], None] = compile_kernels,
) -> None:
    """Returns once `stop` is set, with the finished work committed and the group left."""
    metrics = Metrics()
    health = Health()
    with ExitStack() as exit_stack:
        exit_stack.enter_context(serve_monitoring_endpoints(settings.http, metrics, health))
        health.state = "connecting"
        deserializer = RecordDeserializer(settings)
        client_factory = ClientFactory(settings)
        input_monitor = TopicMonitor(client_factory, settings.input_topic)
        exit_stack.callback(input_monitor.close)
        task_count = len(input_monitor.partitions) if settings.window_by == KAFKA_KEY else 1
        topics = prepare_topics(client_factory, settings, task_count)
        input_monitor.output_topics = list(topics.max_record_bytes)
        metrics.broker_up.set_function(lambda: input_monitor.is_broker_up)

        health.state = "compiling"
        if not mfi_core.are_kernels_cached():
            log.info("Compiling the miners for this machine. This happens once.")
        load_kernels()
        tune_interpreter()
        memory.configure_allocator()
        health.record_heartbeat()

        member = GroupMember(client_factory, settings, lambda: health.check_liveness()[0])
        exit_stack.enter_context(closing(member))
        context = WorkerContext(
            settings, client_factory, topics, input_monitor, deserializer, metrics, Clock()
        )
        _Worker(context, member, health, stop).run_until_stopped()
    log.info("Stopped")


class _Worker:
    def __init__(
        self, context: WorkerContext, member: GroupMember, health: Health, stop: threading.Event
    ) -> None:
        self._context = context
        self._member = member
        self._health = health
        self._stop = stop
        self._memory_limit_bytes = context.settings.max_memory or memory.get_limit_bytes()
        context.metrics.memory_limit.set(self._memory_limit_bytes)
        self._next_memory_check_time = 0.0
        self._next_trim_time = 0.0
        self._trimmed_resident_bytes = 0
        self._retained_states: dict[int, TaskState] = {}
        self._processor: StreamProcessor | None = None
        self._set_state("connecting")

    def run_until_stopped(self) -> None:
        while not self._stop.is_set():
            assignment = self._member.assignment
            try:
                self._serve_assignment(assignment)
            except (StateRestoreRequired, ServiceUnavailableError) as error:
                if self._member.assignment is assignment:
                    log.warning("Restoring the committed state: %s", error)
                    self._stop.wait(_RESTORE_BACKOFF_SECONDS)
            except ShutdownRequested:
                return
            # A processor is a reference cycle that holds its windows, and the GC seldom runs.
            gc.collect()
            memory.trim_heap()

    def _serve_assignment(self, assignment: Assignment | None) -> None:
        """Ends only with an exception, which says why."""
        input_monitor = self._context.input_monitor
        input_partitions = input_monitor.partitions

        def check_cancelled() -> None:
            self._check_health()
            if self._member.assignment is not assignment:
                raise TaskMigratedError("the group has changed")
            if input_monitor.partitions != input_partitions:
                partition_count = len(input_monitor.partitions)
                raise TaskMigratedError(f"the input now has {partition_count} partitions")

        if assignment is None:
            self._set_state(_JOINING)
        else:
            partitions_by_task = self._assign_tasks(assignment.partitions, input_partitions)
            self._retained_states = {
                task_id: state
                for task_id, state in self._retained_states.items()
                if task_id in partitions_by_task
            }
            if partitions_by_task:
                self._run_tasks(assignment, partitions_by_task, check_cancelled)
            log.info("Standing by")
            self._health.is_ready = True
            self._set_state("standby")
        while True:
            check_cancelled()
            self._stop.wait(0.02)

    def _assign_tasks(
        self, assigned_partitions: list[int], input_partitions: list[int]
    ) -> dict[int, list[int]]:
        """Returns each task id's partitions. Partition 0's owner leads an unpartitioned job."""
        if self._context.settings.window_by == KAFKA_KEY:
            return {partition: [partition] for partition in assigned_partitions}
        return {0: input_partitions} if 0 in assigned_partitions else {}

    def _run_tasks(
        self,
        assignment: Assignment,
        partitions_by_task: dict[int, list[int]],
        check_cancelled: CheckCancelled,
    ) -> None:
        with ExitStack() as exit_stack:
            self._set_state(_RESTORING)
            processor = StreamProcessor(
                self._context,
                assignment,
                partitions_by_task,
                self._retained_states,
                check_cancelled,
                exit_stack,
            )
            self._retained_states = {}
            self._processor = processor
            exit_stack.callback(setattr, self, "_processor", None)
            self._health.is_ready = True
            self._set_state("working")
            self._context.metrics.leader.set(1)
            exit_stack.enter_context(self._member.rebalance_lock)
            try:
                while True:
                    processor.run_once()
            except ShutdownRequested:
                processor.shut_down()
                raise
            except TaskMigratedError:
                self._retained_states = processor.on_partitions_revoked()
                raise

    def _set_state(self, state: str) -> None:
        self._state = state
        self._next_coordinator_check_time = time.monotonic() + _COORDINATOR_CHECK_DELAY_SECONDS

    def _check_health(self) -> None:
        """Sends a heartbeat to `/healthz`, and raises if the worker must not continue."""
        input_monitor = self._context.input_monitor
        self._health.record_heartbeat()
        self._health.state = self._state if input_monitor.is_broker_up else "waiting for the broker"
        if self._stop.is_set():
            raise ShutdownRequested
        if error := self._member.error or input_monitor.error:
            raise error
        now = time.monotonic()
        needs_coordinator = self._state in (_JOINING, _RESTORING) and input_monitor.is_broker_up
        if needs_coordinator and now > self._next_coordinator_check_time:
            self._next_coordinator_check_time = now + _COORDINATOR_CHECK_INTERVAL_SECONDS
            require_coordinators(self._context.client_factory)
        if now > self._next_memory_check_time:
            self._next_memory_check_time = now + _MEMORY_CHECK_INTERVAL_SECONDS
            self._check_memory(now)

    def _check_memory(self, now: float) -> None:
        resident_bytes = memory.get_resident_bytes()
        max_bytes = _MAX_MEMORY_FRACTION * self._memory_limit_bytes
        trim_above_bytes = min(max_bytes, self._trimmed_resident_bytes + _TRIM_GROWTH_BYTES)
        if now > self._next_trim_time or resident_bytes > trim_above_bytes:
            memory.trim_heap()
            resident_bytes = memory.get_resident_bytes()
            self._next_trim_time = now + _TRIM_INTERVAL_SECONDS
            self._trimmed_resident_bytes = resident_bytes
        if resident_bytes <= max_bytes:
            return
        if self._processor:
            report = self._processor.build_memory_report(resident_bytes)
        else:
            report = (
                "Held: the program itself and any state that it is restoring. "
                "Give it more (the container's limit, --max-memory)."
            )
        raise FatalError(
            f"The worker holds {resident_bytes / 1e6:,.0f} MB of the "
            f"{self._memory_limit_bytes / 1e6:,.0f} MB that it may use, and stops before it is "
            f"killed. Nothing is lost. {report}"
        )
