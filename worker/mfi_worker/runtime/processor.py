"""The poll loop of one assignment: fence the previous owners, restore, and then process."""

import logging
from contextlib import ExitStack, closing

from mfi_worker.kafka.dead_letters import DeadLetterBuilder
from mfi_worker.kafka.errors import CheckCancelled
from mfi_worker.kafka.membership import Assignment
from mfi_worker.kafka.producer import TransactionalProducer
from mfi_worker.kafka.source import InputLostError, Source
from mfi_worker.kafka.state_topic import StateReader
from mfi_worker.mining.executor import MiningExecutor
from mfi_worker.mining.miner import WindowMiner
from mfi_worker.model.errors import FatalError, ShutdownRequested, TaskMigratedError
from mfi_worker.monitoring import memory
from mfi_worker.monitoring.invalid_record_log import InvalidRecordLog
from mfi_worker.runtime.checkpoint import CheckpointProcessor, TaskState
from mfi_worker.runtime.committer import Committer
from mfi_worker.runtime.context import WorkerContext
from mfi_worker.runtime.gauges import StateGauges, build_memory_report
from mfi_worker.runtime.recovery import RecoveryManager
from mfi_worker.runtime.task import StreamTask
from mfi_worker.stream.watermarks import ProcessingTime

log = logging.getLogger(__name__)

_FETCH_TIMEOUT_SECONDS = 0.04
SHUTDOWN_TIMEOUT_MS = 3000
"""A stop or a rebalance waits this long for work in progress, and a stop again for snapshots."""
_MAX_CACHE_MEMORY_FRACTION = 0.65
"""Share of the memory limit above which incremental counts are freed, long before a shutdown."""


class StreamProcessor:
    def __init__(
        self,
        context: WorkerContext,
        assignment: Assignment,
        partitions_by_task: dict[int, list[int]],
        retained_states: dict[int, TaskState],
        check_cancelled: CheckCancelled,
        exit_stack: ExitStack,
    ) -> None:
        """Restores the tasks.

        `retained_states` is what the last processor's `on_partitions_revoked` returned.
        `exit_stack` closes the clients and threads that this one opens.
        """
        settings = context.settings
        start_ms = context.clock.get_monotonic_ms()
        self._context = context
        self._check_worker_cancelled = check_cancelled
        self.tasks: dict[int, StreamTask] = {}
        self._shutdown_deadline_ms: int | None = None
        self._has_processed_messages = False
        self._gauges = StateGauges(context.metrics, context.clock)
        exit_stack.callback(self._gauges.clear)
        self._source = Source(
            context.client_factory,
            settings.group,
            settings.input_topic,
            context.clock,
            check_cancelled,
        )
        exit_stack.callback(self._source.close)

        with closing(StateReader(context.client_factory, settings, check_cancelled)) as reader:
            # This replica held the ids of the retained tasks, so they have no open transaction.
            first_task_id = min(partitions_by_task)
            task_ids = [
                task_id
                for task_id in partitions_by_task
                if task_id not in retained_states or task_id == first_task_id
            ]
            producer = TransactionalProducer(
                context.client_factory,
                settings,
                context.topics,
                assignment,
                task_ids,
                check_cancelled,
            )
            exit_stack.callback(producer.close)
            self._start_threads(producer)
            exit_stack.callback(self.checkpoints.close)
            max_cache_bytes = int(
                _MAX_CACHE_MEMORY_FRACTION * (settings.max_memory or memory.get_limit_bytes())
            )
            recovery = RecoveryManager(
                reader,
                context,
                self._executor.miner,
                lambda: max_cache_bytes - memory.get_resident_bytes(),
                check_cancelled,
            )
            self._create_tasks(recovery.recover_tasks(partitions_by_task, retained_states))
        self._committer.resume_uploads([task.state.writer for task in self.tasks.values()])

        # `--start latest` must not mean a later offset after a crash or a rebalance.
        for task_id in recovery.unpinned_task_ids:
            self.tasks[task_id].commit_start_offsets()
        while not self.checkpoints.flush(timeout_seconds=0.1):
            self._check_cancelled()
        tasks = self.tasks.values()
        offsets = dict(entry for task in tasks for entry in task.pipeline.offsets.items())
        self._source.assign([task.partition_group for task in tasks], offsets)
        restore_seconds = (context.clock.get_monotonic_ms() - start_ms) / 1000
        context.metrics.restore_seconds.set(restore_seconds)
        log.info(
            "Working on partitions %s; restored %d baskets in %.1f s",
            sorted(offsets),
            recovery.restored_basket_count,
            restore_seconds,
        )

    def run_once(self) -> None:
        """Fetches messages, unless enough are queued, and lets each task process its own."""
        self._check_cancelled()
        tasks = self.tasks.values()
        has_backlog = self._has_processed_messages and any(
            task.partition_group.can_poll(task.batch_size) for task in tasks
        )
        if not has_backlog:
            self._fetch()
        self._executor.has_input_backlog = self._source.is_behind
        self._has_processed_messages = False
        if self._source.is_ready_to_merge:
            now = ProcessingTime(
                self._source.connected_time_ms, self._context.clock.get_wall_time_ms()
            )
            for task in tasks:
                self._has_processed_messages |= task.process(now)

    def shut_down(self) -> None:
        """Commits the work in progress, then snapshots. The next start redoes what times out."""
        if self._flush_before_deadline():
            for task in self.tasks.values():
                task.submit_final_snapshot()
            self.checkpoints.flush(SHUTDOWN_TIMEOUT_MS / 1000, include_snapshots=True)

    def on_partitions_revoked(self) -> dict[int, TaskState]:
        """Commits the work in progress. Returns the states that then equal what is committed."""
        self._committer.suspend_uploads()
        if not self._flush_before_deadline():
            return {}
        return {
            task_id: task.state
            for task_id, task in self.tasks.items()
            if not task.is_applying_batch
        }

    def build_memory_report(self, resident_bytes: int) -> str:
        tasks = list(self.tasks.values())
        return build_memory_report(tasks, self._committer.queued_bytes, resident_bytes)

    def _start_threads(self, producer: TransactionalProducer) -> None:
        context = self._context
        settings = context.settings
        max_record_bytes = context.topics.max_record_bytes
        miner = WindowMiner(
            settings, raises_threshold=True, max_entry_bytes=min(max_record_bytes.values()) // 2
        )
        keep_unfiltered = bool(settings.changes_topic or settings.trends_topic)
        self._executor = MiningExecutor(miner, settings.threads, keep_unfiltered)
        self._committer = Committer(
            producer,
            settings.state_topic,
            max_record_bytes[settings.state_topic],
            InvalidRecordLog(settings.dead_letter_topic),
            context.metrics,
            context.clock,
        )
        self.checkpoints = CheckpointProcessor(
            settings,
            max_record_bytes[settings.output_topic],
            self._executor,
            self._committer,
            context.metrics,
        )

    def _create_tasks(self, states: dict[int, TaskState]) -> None:
        context = self._context
        dead_letters = DeadLetterBuilder(
            context.client_factory,
            context.settings,
            context.topics.max_record_bytes[context.settings.dead_letter_topic],
            self._check_cancelled_within_batch,
        )
        self.tasks = {
            task_id: StreamTask(
                state,
                context,
                self._executor,
                self.checkpoints,
                dead_letters,
                self._check_cancelled,
            )
            for task_id, state in states.items()
        }

    def _flush_before_deadline(self) -> bool:
        now_ms = self._context.clock.get_monotonic_ms()
        deadline_ms = self._shutdown_deadline_ms or now_ms + SHUTDOWN_TIMEOUT_MS
        return self.checkpoints.flush(max(0, deadline_ms - now_ms) / 1000)

    def _check_cancelled(self) -> None:
        self._check_worker_cancelled()
        if error := self.checkpoints.error:
            raise error
        self._gauges.update_if_due(list(self.tasks.values()), self._source)

    def _check_cancelled_within_batch(self) -> None:
        """A stop or a rebalance lets a micro-batch finish, as a half-applied state is of no use."""
        try:
            self._check_cancelled()
        except ShutdownRequested, TaskMigratedError:
            now_ms = self._context.clock.get_monotonic_ms()
            self._shutdown_deadline_ms = self._shutdown_deadline_ms or now_ms + SHUTDOWN_TIMEOUT_MS
            if now_ms > self._shutdown_deadline_ms:
                raise

    def _fetch(self) -> None:
        input_monitor = self._context.input_monitor
        max_records = sum(task.batch_size for task in self.tasks.values())
        try:
            self._source.fetch(max_records, _FETCH_TIMEOUT_SECONDS, input_monitor.is_broker_up)
        except InputLostError as error:
            # A topic that was created again has a clearer error of its own.
            input_monitor.refresh()
            raise FatalError(
                f"{error} No exact window can follow. Run `mfi reset` to start again with an "
                "empty window, and keep the topic's retention longer than any outage."
            ) from None
