"""Restores the state of tasks from the group's committed offsets and its state topic."""

from collections.abc import Callable

from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.kafka.errors import CheckCancelled
from mfi_worker.kafka.offsets import OffsetMetadata
from mfi_worker.kafka.state_topic import ChangelogRange, StateReader
from mfi_worker.kafka.topics import require_same_topic
from mfi_worker.mining.changes import ChangeTracker
from mfi_worker.mining.indexes import FPTreeCache
from mfi_worker.mining.miner import WindowMiner
from mfi_worker.mining.trends import TrendTracker
from mfi_worker.model.errors import CorruptStateError
from mfi_worker.runtime.checkpoint import TaskState
from mfi_worker.runtime.committer import ChangelogWriter
from mfi_worker.runtime.context import WorkerContext
from mfi_worker.state.replay import restore_state
from mfi_worker.stream.pipeline import Pipeline


class RecoveryManager:
    def __init__(
        self,
        reader: StateReader,
        context: WorkerContext,
        miner: WindowMiner,
        get_free_bytes: Callable[[], int],
        check_cancelled: CheckCancelled,
    ) -> None:
        self._reader = reader
        self._context = context
        self._settings = context.settings
        self._miner = miner
        self._get_free_bytes = get_free_bytes
        self._check_cancelled = check_cancelled
        input_partitions = context.input_monitor.partitions
        self._committed = reader.fetch_committed_offsets(input_partitions)
        stored_counts = (
            offset.metadata.initial_partition_count for offset in self._committed.values()
        )
        self._initial_partition_count = min([len(input_partitions), *stored_counts])
        self.restored_basket_count = 0
        self.unpinned_task_ids: list[int] = []
        """The new tasks whose start offsets depend on the time, so must be committed at once."""

    def recover_tasks(
        self, partitions_by_task: dict[int, list[int]], retained_states: dict[int, TaskState]
    ) -> dict[int, TaskState]:
        """Returns the state of each task id.

        `retained_states` are those that this replica last committed. They are reused unless
        another replica has written since, in which case they are removed.
        """
        self._drop_outdated(retained_states)
        ranges = {
            task_id: self._locate_changelog(task_id)
            for task_id in partitions_by_task
            if task_id not in retained_states
        }
        states = dict(retained_states)
        for task_id in self._reader.read_changelogs(ranges):
            states[task_id] = self._restore_task(task_id, ranges[task_id])
        for task_id, partitions in partitions_by_task.items():
            state = states[task_id]
            self._validate_against_input(state.pipeline)
            self._add_new_partitions(task_id, state.pipeline, partitions)
            if state.trends:
                state.trends.miner = self._miner
        return {task_id: states[task_id] for task_id in partitions_by_task}

    def _drop_outdated(self, retained_states: dict[int, TaskState]) -> None:
        tails = {
            task_id: ChangelogRange(state.writer.partition, state.writer.last_offset)
            for task_id, state in retained_states.items()
        }
        for task_id in self._reader.read_changelogs(tails):
            last_offset = retained_states[task_id].writer.last_offset
            if last_offset < 0 or tails[task_id].last_offset != last_offset:
                del retained_states[task_id]
            tails[task_id].records.clear()

    def _locate_changelog(self, task_id: int) -> ChangelogRange:
        # The tasks of input partitions that were added later share the state topic's first ones.
        partition_count = min(
            self._initial_partition_count, self._context.topics.state_partition_count
        )
        committed = self._committed.get(task_id)
        start_offset = committed.metadata.snapshot_offset if committed else 0
        return ChangelogRange(task_id % partition_count, start_offset)

    def _restore_task(self, task_id: int, stored: ChangelogRange) -> TaskState:
        settings = self._settings
        if task_id in self._committed and not stored.records:
            raise CorruptStateError(
                f"the group has committed, but {settings.state_topic} has no state"
            )
        config = build_pipeline_config(settings)
        restored = restore_state(task_id, stored.records, config, self._check_cancelled)
        keyed_states = restored.pipeline.keyed_states
        self.restored_basket_count += sum(map(len, keyed_states))
        live_keys = {state.key for state in keyed_states}
        changes = None
        if settings.changes_topic:
            changes = ChangeTracker(settings.changes_topic, settings.changes_after)
            changes.restore(restored.published, live_keys)
        trends = None
        if settings.trends_topic:
            trends = TrendTracker(settings.trends_topic, config, self._miner, self._get_free_bytes)
            trends.restore(restored.published, live_keys)
        metadata = OffsetMetadata(stored.start_offset, self._initial_partition_count)
        return TaskState(
            pipeline=restored.pipeline,
            trees=FPTreeCache(config, self._get_free_bytes),
            changes=changes,
            trends=trends,
            snapshot_policy=restored.snapshot_policy,
            writer=ChangelogWriter(
                restored.changelog, stored.partition, metadata, stored.last_offset
            ),
            batches_since_snapshot=restored.journal_batch_count,
        )

    def _validate_against_input(self, pipeline: Pipeline) -> None:
        topic_id = self._context.input_monitor.topic_id
        require_same_topic(self._settings.input_topic, pipeline.topic_id, topic_id)
        pipeline.topic_id = topic_id or pipeline.topic_id
        for partition, offset in pipeline.offsets.items():
            if partition in self._committed and offset < self._committed[partition].offset:
                # Continuing from there would publish the same sequence numbers again.
                raise CorruptStateError(
                    "it is older than the group's offsets, so its end has been lost"
                )

    def _add_new_partitions(self, task_id: int, pipeline: Pipeline, partitions: list[int]) -> None:
        """`--start` applies to a new group's partitions. One added later is read in full."""
        start: str | int = "earliest"
        if not pipeline.offsets:
            if task_id < self._initial_partition_count:
                start = self._settings.start
            if self._committed:
                pipeline.initial_invalid_count = None
        if start != "earliest":
            self.unpinned_task_ids.append(task_id)
        for partition in partitions:
            if partition not in pipeline.offsets:
                pipeline.offsets[partition] = self._reader.fetch_start_offset(partition, start)
