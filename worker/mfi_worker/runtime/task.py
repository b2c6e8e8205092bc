"""A task: one pipeline over the whole topic or, with `--window-by @key`, over one partition."""

import logging
from collections.abc import Sequence

from mfi_worker.kafka.dead_letters import DeadLetterBuilder
from mfi_worker.kafka.errors import CheckCancelled
from mfi_worker.kafka.source import deserialize_batch
from mfi_worker.mining.executor import MiningExecutor
from mfi_worker.model.batch_range import get_offset_ranges
from mfi_worker.model.errors import ServiceUnavailableError
from mfi_worker.model.invalid_records import InvalidRecord
from mfi_worker.model.pipeline_config import KAFKA_KEY
from mfi_worker.model.records import RawBatch
from mfi_worker.runtime.checkpoint import Checkpoint, CheckpointProcessor, TaskState
from mfi_worker.runtime.context import WorkerContext
from mfi_worker.runtime.remining import FinishedRemine, RemineScheduler
from mfi_worker.runtime.startup_validation import StartupValidator
from mfi_worker.state.schema import AppliedBatch, TaskStart
from mfi_worker.stream.micro_batch import MicroBatch
from mfi_worker.stream.partition_group import MergedBatch, PartitionGroup
from mfi_worker.stream.triggers import TriggerPolicy
from mfi_worker.stream.watermarks import ProcessingTime

log = logging.getLogger(__name__)

_REGISTRY_RETRY_BACKOFF_MS = 250

# Each key costs a little in each batch, so many keys get larger batches.
_MIN_BATCH_SIZE = 20_000
_MAX_BATCH_SIZE = 60_000
_BATCH_SIZE_PER_KEY = 60

# A micro-batch has a fixed cost, so a few records may linger if no result waits for them.
_MAX_LINGERING_RECORDS = 50
_LINGER_MS = 250


class StreamTask:
    def __init__(
        self,
        state: TaskState,
        context: WorkerContext,
        executor: MiningExecutor,
        checkpoints: CheckpointProcessor,
        dead_letters: DeadLetterBuilder,
        check_cancelled: CheckCancelled,
    ) -> None:
        settings = context.settings
        pipeline = state.pipeline
        self.state = state
        self.pipeline = pipeline
        self.partition_group = PartitionGroup(pipeline.offsets, pipeline.config)
        self.partition = min(pipeline.offsets) if settings.window_by == KAFKA_KEY else None
        self.is_applying_batch = False
        """If an error leaves this true, the pipeline is ahead of every checkpoint."""
        self._context = context
        self._executor = executor
        self._checkpoints = checkpoints
        self._dead_letters = dead_letters
        self._check_cancelled = check_cancelled
        self._triggers = TriggerPolicy(pipeline, settings.max_wait, settings.key_expiry)
        self._remine_scheduler = RemineScheduler(state, context, executor)
        self._startup_validator = StartupValidator()
        self._clock_origin_ms = context.clock.get_monotonic_ms() - pipeline.clock_ms
        self._has_snapshot = state.writer.changelog.has_snapshot
        self._unlogged_start: TaskStart | None = TaskStart(
            pipeline.config,
            pipeline.topic_id,
            dict(pipeline.offsets),
            pipeline.initial_invalid_count,
        )

    @property
    def batch_size(self) -> int:
        """How many messages it takes at once."""
        key_count = len(self.pipeline.keyed_states)
        return min(_MAX_BATCH_SIZE, max(_MIN_BATCH_SIZE, _BATCH_SIZE_PER_KEY * key_count))

    def process(self, now: ProcessingTime) -> bool:
        """Processes the messages whose order is certain, and fires the timers that are due.

        Returns whether there were any messages.
        """
        if self._is_lingering():
            return False
        pipeline = self.pipeline
        validator = self._startup_validator
        if pipeline.config.uses_event_time:
            self.partition_group.deserialize_new_batches(self._deserialize)
        merged = self.partition_group.poll(self.batch_size, now)
        if merged is not None:
            self._context.metrics.records.inc(len(merged.messages))
            merged = merged._replace(messages=self._deserialize(merged.messages))
            checked = validator.check_batch(
                merged, pipeline.initial_invalid_count, now.connected_time_ms
            )
            if checked is not None:
                self._process_messages(checked, None)
        if not validator.is_withholding:
            self._fire_timers(now)
        elif released := validator.release_if_due(
            pipeline.initial_invalid_count, now.connected_time_ms, self.partition_group.is_drained
        ):
            self._process_messages(*released)
        if remines := self._remine_scheduler.poll(self._read_clock_ms()):
            self._publish_remines(remines)
        return merged is not None

    def commit_start_offsets(self) -> None:
        """Submits a checkpoint before any record is read."""
        self._submit(self._create_checkpoint())

    def submit_final_snapshot(self) -> None:
        """At a clean stop, so that the next start, perhaps of another release, replays nothing."""
        if self.state.batches_since_snapshot and not self.is_applying_batch:
            self._submit(self._create_checkpoint(), force_snapshot=True)

    def _read_clock_ms(self) -> int:
        """Returns the pipeline's clock, which stands still while no worker runs the task."""
        return self._context.clock.get_monotonic_ms() - self._clock_origin_ms

    def _is_lingering(self) -> bool:
        message_count = self.partition_group.message_count
        clock_ms = self._read_clock_ms()
        return (
            0 < message_count < _MAX_LINGERING_RECORDS
            and clock_ms - self.pipeline.clock_ms < _LINGER_MS
            and self.pipeline.can_defer(message_count)
            and not self.pipeline.has_due_timer(self._triggers.build_timer_batch(clock_ms))
        )

    def _deserialize(self, batch: RawBatch) -> RawBatch:
        """Retries while the Schema Registry is down."""
        context = self._context
        log_level = logging.WARNING
        while batch.decoded is None:
            try:
                batch = deserialize_batch(
                    batch,
                    context.deserializer,
                    self.pipeline.dictionaries,
                    context.clock.get_wall_time_ms(),
                )
            except ServiceUnavailableError as error:
                log.log(log_level, "Waiting: %s", error)
                log_level = logging.DEBUG
                self._check_cancelled()
                context.clock.sleep_ms(_REGISTRY_RETRY_BACKOFF_MS)
        return batch

    def _process_messages(self, merged: MergedBatch, initial_invalid_count: int | None) -> None:
        """Splits the messages into micro-batches that each fire a bounded number of windows."""
        messages = merged.messages
        assert messages.decoded is not None
        records, message_indices, invalid_records = messages.decoded
        watermarks = merged.watermarks[message_indices]
        invalid_by_position = {invalid.position: invalid for invalid in invalid_records}
        record_start = 0
        message_start = 0
        while message_start < len(messages):
            self._wait_for_capacity()
            record_end = record_start + self.pipeline.compute_batch_size(
                records, watermarks, record_start, self._executor.max_results_per_batch
            )
            message_end = len(messages)
            if record_end < len(records):
                message_end = int(message_indices[record_end])
            batch = self._triggers.build_record_batch(
                self._read_clock_ms(),
                records.slice_rows(record_start, record_end),
                watermarks[record_start:record_end],
                int(merged.watermarks[message_end - 1]),
            )
            positions = messages.positions[message_start:message_end]
            offset_ranges = get_offset_ranges(positions)
            batch.offsets = {partition: end for partition, (_, end) in offset_ranges.items()}
            batch.initial_invalid_count = initial_invalid_count
            undecodable_records = []
            if invalid_by_position:
                undecodable_records = list(
                    filter(None, map(invalid_by_position.get, positions.tolist()))
                )
            self._apply(batch, messages, undecodable_records)
            record_start = record_end
            message_start = message_end

    def _fire_timers(self, now: ProcessingTime) -> None:
        partition_group = self.partition_group
        clock_ms = self._read_clock_ms()
        if idle_status := partition_group.get_idle_status(now):
            batch = self._triggers.build_idle_batch(clock_ms, idle_status, now.wall_time_ms)
        else:
            batch = self._triggers.build_timer_batch(clock_ms, partition_group.watermark_ms)
        # The offsets move past transaction markers, whose deletion would look like lost input.
        batch.offsets = {
            partition: end_offset
            for partition, end_offset in partition_group.get_drained_ends().items()
            if end_offset > self.pipeline.offsets[partition]
        }
        if batch.offsets or self.pipeline.has_due_timer(batch):
            self._wait_for_capacity()
            self._apply(batch)

    def _publish_remines(self, remines: list[FinishedRemine]) -> None:
        self._wait_for_capacity()
        batch = self._triggers.build_timer_batch(self._read_clock_ms())
        for remine in remines:
            key = remine.result.header.key
            batch.remined_keys.append((key, remine.covered_basket_count))
            if not remine.is_consistent:
                batch.rebuilt_keys.append(key)
        self._apply(batch, remines=remines)

    def _wait_for_capacity(self) -> None:
        self._check_cancelled()
        while not self._checkpoints.wait_for_capacity(timeout_seconds=0.1):
            self._check_cancelled()

    def _apply(
        self,
        batch: MicroBatch,
        messages: RawBatch | None = None,
        undecodable_records: Sequence[InvalidRecord] = (),
        remines: Sequence[FinishedRemine] = (),
    ) -> None:
        """Applies `batch` to the pipeline, and submits its checkpoint.

        `messages` include those of the batch's records and of `undecodable_records`.
        """
        self.is_applying_batch = True
        batch.max_early_results = self._executor.max_early_results_per_batch
        result = self.pipeline.apply(batch)
        checkpoint = self._create_checkpoint()
        checkpoint.journal_entries.append(AppliedBatch(batch, result.compute_totals()))
        checkpoint.firings = result.firings
        checkpoint.expired_keys = result.expired_keys
        for remine, sequence in zip(remines, result.remine_sequences, strict=True):
            remine.result.header = remine.result.header._replace(sequence=sequence)
            checkpoint.remine_results.append(remine.result)
        checkpoint.invalid_records = [*undecodable_records, *result.invalid_records]
        checkpoint.dead_letters = self._dead_letters.build_records(
            checkpoint.invalid_records, messages
        )
        self.state.batches_since_snapshot += 1
        self._submit(checkpoint)
        self.is_applying_batch = False
        self._context.metrics.baskets.inc(result.basket_count)

    def _create_checkpoint(self) -> Checkpoint:
        now_ms = self._context.clock.get_monotonic_ms()
        checkpoint = Checkpoint(self.state, self.partition, dict(self.pipeline.offsets), now_ms)
        if self._unlogged_start:
            checkpoint.journal_entries.append(self._unlogged_start)
            self._unlogged_start = None
        return checkpoint

    def _submit(self, checkpoint: Checkpoint, force_snapshot: bool = False) -> None:
        state = self.state
        if not self._has_snapshot:
            # A journal needs a snapshot before it, so this checkpoint is only the snapshot.
            checkpoint.journal_entries = []
            force_snapshot = True
        if force_snapshot or (not state.is_snapshot_in_flight and state.snapshot_policy.is_due):
            checkpoint.snapshot = self.pipeline.take_snapshot()
            state.started_snapshot_count += 1
            state.batches_since_snapshot = 0
            self._has_snapshot = True
        self._checkpoints.submit(checkpoint)
