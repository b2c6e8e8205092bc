"""Takes applied micro-batches from the polling thread to the committer, in order.

The mining executor mines a batch's windows. The output thread waits for their results, computes
the trend events and the changes, and serializes all of it together with the changelog entries.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from mfi_worker.config import Settings
from mfi_worker.config.result_settings import build_result_settings
from mfi_worker.kafka.producer import ProducerRecord
from mfi_worker.mining.changes import Change, ChangeTracker
from mfi_worker.mining.executor import MinedWindows, MiningExecutor
from mfi_worker.mining.indexes import FPTreeCache
from mfi_worker.mining.results import MiningResult
from mfi_worker.mining.trends import TrendTracker, serialize_trend
from mfi_worker.model.invalid_records import InvalidRecord
from mfi_worker.model.records import Key
from mfi_worker.monitoring.metrics import Metrics
from mfi_worker.runtime.committer import ChangelogWriter, Committer, PendingCommit
from mfi_worker.state.changelog import SnapshotPolicy
from mfi_worker.state.schema import ChangelogEntry, encode_entry
from mfi_worker.stream.micro_batch import WindowFiring
from mfi_worker.stream.pipeline import Pipeline
from mfi_worker.stream.snapshot import Snapshot

log = logging.getLogger(__name__)

_MAX_BATCHES_IN_FLIGHT = 3
"""A slow miner slows consumption down, and no window is skipped."""
_WARNING_INTERVAL_SECONDS = 60


@dataclass
class TaskState:
    """Everything that a task continues from. It can outlive a rebalance."""

    pipeline: Pipeline
    """It belongs to the polling thread, as do the two counters."""
    trees: FPTreeCache
    """It belongs to the index thread."""
    changes: ChangeTracker | None
    trends: TrendTracker | None
    snapshot_policy: SnapshotPolicy
    """The output thread updates this and the two trackers."""
    writer: ChangelogWriter
    """It belongs to the commit thread."""
    batches_since_snapshot: int = 0
    started_snapshot_count: int = 0

    @property
    def is_snapshot_in_flight(self) -> bool:
        return self.started_snapshot_count > self.writer.finished_snapshot_count


@dataclass
class Checkpoint:
    """The effects of one micro-batch, which are committed atomically. None is serialized yet."""

    state: TaskState
    partition: int | None
    """With `--window-by @key`, the task's input partition."""
    input_offsets: dict[int, int]
    applied_at_ms: int
    journal_entries: list[ChangelogEntry] = field(default_factory=list)
    snapshot: Snapshot | None = None
    firings: list[WindowFiring] = field(default_factory=list)
    remine_results: list[MiningResult] = field(default_factory=list)
    invalid_records: list[InvalidRecord] = field(default_factory=list)
    dead_letters: list[ProducerRecord] = field(default_factory=list)
    expired_keys: list[str] = field(default_factory=list)


class CheckpointProcessor:
    def __init__(
        self,
        settings: Settings,
        max_result_record_bytes: int,
        executor: MiningExecutor,
        committer: Committer,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._max_result_record_bytes = max_result_record_bytes
        self._result_settings = build_result_settings(settings, max_result_record_bytes)
        self._executor = executor
        self._committer = committer
        self._metrics = metrics
        self._output_thread = ThreadPoolExecutor(1, "mfi-output")
        self._condition = threading.Condition()
        self._in_flight_count = 0
        self._error: BaseException | None = None
        self._next_warning_time = 0.0

    @property
    def error(self) -> BaseException | None:
        """What stopped the output thread or the commit thread. Nothing after it is committed."""
        return self._committer.error or self._error

    def close(self) -> None:
        """Abandons whatever is not committed."""
        self._executor.close()
        self._committer.close()
        self._output_thread.shutdown(cancel_futures=True)

    def wait_for_capacity(self, timeout_seconds: float) -> bool:
        """Returns whether another checkpoint may be submitted."""
        with self._condition:
            return self._condition.wait_for(
                lambda: self._in_flight_count < _MAX_BATCHES_IN_FLIGHT, timeout_seconds
            )

    def submit(self, checkpoint: Checkpoint) -> None:
        jobs = None
        if checkpoint.firings:
            jobs = self._executor.submit_firings(checkpoint.firings, checkpoint.state.trees)
        snapshot = None
        if checkpoint.snapshot:
            # A snapshot reads the landmarks' trees, which belong to the index thread.
            snapshot = self._executor.submit_to_index_thread(
                partial(encode_entry, checkpoint.snapshot)
            )
            checkpoint.snapshot = None
        with self._condition:
            self._in_flight_count += 1
        self._output_thread.submit(self._process, checkpoint, jobs, snapshot)

    def flush(self, timeout_seconds: float, include_snapshots: bool = False) -> bool:
        """Commits all checkpoints. Returns whether that finished within the timeout."""
        deadline = time.monotonic() + timeout_seconds
        with self._condition:
            is_idle = self._condition.wait_for(lambda: not self._in_flight_count, timeout_seconds)
        # Even if some are not ready, those before them are committed.
        remaining_seconds = max(0, deadline - time.monotonic())
        is_flushed = self._committer.flush(remaining_seconds, include_snapshots)
        return is_idle and is_flushed and not self.error

    def _process(
        self,
        checkpoint: Checkpoint,
        jobs: Future[list[Future[MinedWindows]]] | None,
        snapshot: Future[bytes] | None,
    ) -> None:
        try:
            if not self.error:
                self._committer.wait_for_capacity()
                self._committer.add(self._serialize(checkpoint, jobs, snapshot))
        except BaseException as error:
            self._error = error
        with self._condition:
            self._in_flight_count -= 1
            self._condition.notify_all()

    def _serialize(
        self,
        checkpoint: Checkpoint,
        jobs: Future[list[Future[MinedWindows]]] | None,
        snapshot: Future[bytes] | None,
    ) -> PendingCommit:
        state = checkpoint.state
        journal_entries = list(map(encode_entry, checkpoint.journal_entries))
        window_results = list(self._wait_for_results(jobs.result())) if jobs else []
        results = [*window_results, *checkpoint.remine_results]
        trend_records = list(self._build_trend_records(checkpoint, window_results))
        output_records = [
            *checkpoint.dead_letters,
            *self._build_result_records(checkpoint, results),
            *(record for _, record in trend_records),
        ]

        trackers = [tracker for tracker in (state.changes, state.trends) if tracker]
        updates = [tracker.pop_updates() for tracker in trackers]
        # A new task's first checkpoint is only a snapshot, which includes the updates.
        if journal_entries:
            journal_entries += map(encode_entry, filter(None, updates))
            state.snapshot_policy.record_entry(sum(map(len, journal_entries)))
        snapshot_entries = []
        if snapshot:
            tracker_snapshots = filter(None, [tracker.take_snapshot() for tracker in trackers])
            snapshot_entries = [snapshot.result(), *map(encode_entry, tracker_snapshots)]
            state.snapshot_policy.record_snapshot(sum(map(len, snapshot_entries)))
        return PendingCommit(
            writer=state.writer,
            input_offsets=checkpoint.input_offsets,
            output_records=output_records,
            journal_entries=journal_entries,
            snapshot_entries=snapshot_entries,
            applied_at_ms=checkpoint.applied_at_ms,
            invalid_records=checkpoint.invalid_records,
            result_counts=Counter((result.header.kind, result.status) for result in results),
            itemset_counts={result.header.kind: len(result.itemsets) for result in results},
            trend_events=[event for event, _ in trend_records],
        )

    def _wait_for_results(self, jobs: list[Future[MinedWindows]]) -> Iterator[MiningResult]:
        for job in jobs:
            results, strategy, duration_seconds = job.result()
            self._metrics.mining_seconds.labels(strategy).observe(duration_seconds)
            for result in results:
                if result.status != "exact":
                    self._warn_of_raised_threshold(result)
                yield result

    def _build_result_records(
        self, checkpoint: Checkpoint, results: list[MiningResult]
    ) -> Iterator[ProducerRecord]:
        """Yields the records of the output topic and of the changes topic."""
        topic = self._settings.output_topic
        changes = checkpoint.state.changes
        if changes:
            yield from _build_change_records(changes.topic, changes.remove_orphaned_keys())
        for result in results:
            header = result.header
            record_key = self._encode_key(header.key)
            max_bytes = self._max_result_record_bytes - len(record_key)
            for part in result.serialize(self._result_settings, checkpoint.partition, max_bytes):
                yield ProducerRecord(topic, record_key, part, [("kind", header.kind)])
            if changes and header.kind == "window" and header.is_current:
                yield from _build_change_records(changes.topic, changes.compute_changes(result))
        if changes:
            for key in checkpoint.expired_keys:
                yield from _build_change_records(changes.topic, changes.remove_key(key))

    def _build_trend_records(
        self, checkpoint: Checkpoint, window_results: list[MiningResult]
    ) -> Iterator[tuple[str, ProducerRecord]]:
        """Yields each event's name and record."""
        trends = checkpoint.state.trends
        if trends is None:
            return
        for firing, result in zip(checkpoint.firings, window_results, strict=True):
            if firing.baseline is None:
                continue
            with self._metrics.mining_seconds.labels("trends").time():
                events = trends.compute_events(firing, result)
            for trend in events:
                value = serialize_trend(trend, firing, checkpoint.partition)
                key = self._encode_key(firing.key)
                yield (
                    trend.event,
                    ProducerRecord(trends.topic, key, value, [("event", trend.event)]),
                )
        for expired_key in checkpoint.expired_keys:
            trends.remove_key(expired_key)

    def _encode_key(self, key: Key) -> bytes:
        return (self._settings.group if key is None else key).encode()

    def _warn_of_raised_threshold(self, result: MiningResult) -> None:
        if time.monotonic() > self._next_warning_time:
            self._next_warning_time = time.monotonic() + _WARNING_INTERVAL_SECONDS
            log.warning(
                "Past --max-itemsets, --max-result-size or --max-mining-time at min_count %d: "
                "raised it to %d",
                result.requested_min_count,
                result.min_count,
            )


def _build_change_records(topic: str, changes: list[Change]) -> Iterator[ProducerRecord]:
    for key, value, reason in changes:
        yield ProducerRecord(topic, key, value, [("reason", reason)] if reason else None)
