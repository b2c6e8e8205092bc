"""The commit thread, which writes output, changelog records and input offsets in transactions."""

import threading
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from mfi_worker.kafka.errors import FencedError
from mfi_worker.kafka.offsets import OffsetMetadata
from mfi_worker.kafka.producer import ProducerRecord, TransactionalProducer
from mfi_worker.model.clock import Clock
from mfi_worker.model.errors import StateRestoreRequired
from mfi_worker.model.invalid_records import InvalidRecord
from mfi_worker.model.records import MAX_TIMESTAMP, UNLIMITED
from mfi_worker.monitoring.invalid_record_log import InvalidRecordLog
from mfi_worker.monitoring.metrics import Metrics
from mfi_worker.state.changelog import MAX_SNAPSHOT_PART_BYTES, Changelog, ChangelogRecord

LINGER_MS = 1000
"""A micro-batch that publishes nothing waits this long for others to share its transaction."""
_MAX_QUEUED_BYTES = 16 << 20
_RECORD_OVERHEAD_BYTES = 250
"""The memory of a `ProducerRecord`, apart from its key and value."""

# A transaction takes up to a budget of bytes from the queue, and as much again of snapshots. The
# budget follows the upload rate, so that a transaction stays far below its timeout.
_MIN_BUDGET_BYTES = 128 << 10
_INITIAL_BUDGET_BYTES = 1 << 20
_MAX_BUDGET_BYTES = 4 << 20
_TARGET_UPLOAD_MS = 500
"""How long the upload of one budget should take, unless the latency is over half of that."""
_MAX_LATENCY_MS = 1000


@dataclass
class _DeliveredOffset:
    """The offset of a record in the state topic, once the broker has acknowledged it."""

    value: int

    def set_value(self, offset: int) -> None:
        self.value = offset


class ChangelogWriter:
    """A task's position in the state topic. Only the commit thread changes it."""

    def __init__(
        self, changelog: Changelog, partition: int, metadata: OffsetMetadata, last_offset: int
    ) -> None:
        self.changelog = changelog
        self.partition = partition
        self._metadata = metadata
        self._snapshot_offset = _DeliveredOffset(metadata.snapshot_offset)
        self._upload_offset = self._snapshot_offset
        self._head_offset = _DeliveredOffset(last_offset)
        self.input_offsets: dict[int, int] = {}
        """As of the last entry written."""
        self.finished_snapshot_count = 0
        """How many snapshots it has uploaded or abandoned."""

    @property
    def last_offset(self) -> int:
        """The offset of the last head record. Any other owner would have written a later one."""
        return self._head_offset.value

    def get_offsets(self) -> dict[int, tuple[int, OffsetMetadata]]:
        metadata = self._metadata._replace(snapshot_offset=self._snapshot_offset.value)
        return {partition: (offset, metadata) for partition, offset in self.input_offsets.items()}

    def write_commit(
        self, commit: PendingCommit, topic: str, max_record_bytes: int
    ) -> Iterator[ProducerRecord]:
        self.input_offsets = commit.input_offsets
        for record in self.changelog.write_entries(commit.journal_entries, max_record_bytes):
            yield self._build_record(topic, record)
        if not commit.snapshot_entries:
            return
        self.finished_snapshot_count += self.changelog.is_uploading
        self.changelog.begin_snapshot(commit.snapshot_entries, max_record_bytes)
        # A restore from this snapshot starts reading at its first part, so that part must precede
        # the entries that follow the snapshot.
        self._upload_offset = _DeliveredOffset(0)
        parts = self.write_snapshot_parts(topic, 0 if self.changelog.has_snapshot else UNLIMITED)
        yield next(parts)._replace(on_offset=self._upload_offset.set_value)
        yield from parts

    def write_snapshot_parts(self, topic: str, max_bytes: int) -> Iterator[ProducerRecord]:
        for record in self.changelog.write_snapshot_parts(max_bytes):
            yield self._build_record(topic, record)
        if not self.changelog.is_uploading:
            self._snapshot_offset = self._upload_offset
            self.finished_snapshot_count += 1

    def write_head(self, topic: str) -> ProducerRecord:
        record = self._build_record(topic, self.changelog.write_head())
        return record._replace(on_offset=self._head_offset.set_value)

    def _build_record(self, topic: str, record: ChangelogRecord) -> ProducerRecord:
        return ProducerRecord(topic, record.key, record.value, None, self.partition)


@dataclass
class PendingCommit:
    """Everything that one micro-batch adds to a transaction, serialized."""

    writer: ChangelogWriter
    input_offsets: dict[int, int]
    output_records: list[ProducerRecord]
    journal_entries: list[bytes]
    snapshot_entries: list[bytes]
    """Empty unless a snapshot of the state after the micro-batch is to be uploaded."""

    # For the metrics and the log, once it is committed.
    applied_at_ms: int
    invalid_records: list[InvalidRecord]
    result_counts: Counter[tuple[str, str]]
    """By kind and status."""
    itemset_counts: dict[str, int]
    """Of the last result of each kind."""
    trend_events: list[str]

    upload_bytes: int = field(init=False)
    """How much it adds to its transaction."""
    queued_at_ms: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.upload_bytes = (
            sum(len(record.key or b"") + len(record.value or b"") for record in self.output_records)
            + sum(map(len, self.journal_entries))
            + min(sum(map(len, self.snapshot_entries)), MAX_SNAPSHOT_PART_BYTES)
        )

    @property
    def nbytes(self) -> int:
        """The size in memory, apart from most of a snapshot, of which a task has one at a time."""
        return self.upload_bytes + _RECORD_OVERHEAD_BYTES * len(self.output_records)


class Committer:
    """Commits micro-batches in order. A ready one shares its transaction with earlier ones."""

    def __init__(
        self,
        producer: TransactionalProducer,
        state_topic: str,
        max_state_record_bytes: int,
        invalid_record_log: InvalidRecordLog,
        metrics: Metrics,
        clock: Clock,
    ) -> None:
        self._producer = producer
        self._state_topic = state_topic
        self._max_state_record_bytes = max_state_record_bytes
        self._invalid_record_log = invalid_record_log
        self._metrics = metrics
        self._clock = clock
        self._budget_bytes = _INITIAL_BUDGET_BYTES
        self._latency_ms = _MAX_LATENCY_MS
        self.error: BaseException | None = None
        """What ended the thread."""

        self._condition = threading.Condition()
        """It guards the fields below."""
        self._queue: deque[PendingCommit] = deque()
        self.queued_bytes = 0
        self._uploading_writers: list[ChangelogWriter] = []
        self._is_committing = False
        self._is_flushing = False
        self._are_uploads_suspended = False
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="mfi-commit", daemon=True)
        self._thread.start()

    def add(self, commit: PendingCommit) -> None:
        with self._condition:
            commit.queued_at_ms = self._clock.get_monotonic_ms()
            self._queue.append(commit)
            self.queued_bytes += commit.nbytes
            # A slow stream adds many small commits while the thread lingers for the first.
            if len(self._queue) == 1 or commit.output_records or self._has_full_transaction():
                self._condition.notify_all()

    def wait_for_capacity(self) -> None:
        """Blocks while the queue is full, unless the thread has ended."""
        with self._condition:
            self._condition.wait_for(
                lambda: self.queued_bytes < _MAX_QUEUED_BYTES or self.error or self._is_closed
            )

    def flush(self, timeout_seconds: float, include_snapshots: bool = False) -> bool:
        """Commits the queue without lingering. Returns whether that finished within the timeout."""

        def is_flushed() -> bool:
            if include_snapshots and self._uploading_writers:
                return False
            return not self._queue and not (self._are_uploads_suspended and self._is_committing)

        with self._condition:
            self._is_flushing = True
            self._condition.notify_all()
            self._condition.wait_for(lambda: is_flushed() or self.error, timeout_seconds)
            self._is_flushing = False
            return is_flushed() and not self.error

    def resume_uploads(self, writers: list[ChangelogWriter]) -> None:
        """Continues the uploads that a rebalance suspended. Call it before the first `add`."""
        with self._condition:
            self._uploading_writers = [
                writer for writer in writers if writer.changelog.is_uploading
            ]
            self._condition.notify_all()

    def suspend_uploads(self) -> None:
        """Starts no more transactions for snapshots alone, so that `flush` leaves none open."""
        with self._condition:
            self._are_uploads_suspended = True

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        self._thread.join()
        self._invalid_record_log.log_warnings(MAX_TIMESTAMP)

    def _run(self) -> None:
        try:
            while (commits := self._wait_for_transaction()) is not None:
                uploading_writers = self._commit(commits)
                with self._condition:
                    for _ in commits:
                        self.queued_bytes -= self._queue.popleft().nbytes
                    self._uploading_writers = uploading_writers
                    self._is_committing = False
                    self._condition.notify_all()
                # Otherwise they would stay in memory while the thread waits.
                commits.clear()
        except BaseException as error:
            with self._condition:
                self.error = error
                self._condition.notify_all()

    def _wait_for_transaction(self) -> list[PendingCommit] | None:
        """Returns the next transaction's commits, which may be none; or None once it is closed."""
        with self._condition:
            while not self._is_closed:
                now_ms = self._clock.get_monotonic_ms()
                self._invalid_record_log.log_warnings(now_ms)
                linger_ms = (
                    self._queue[0].queued_at_ms + LINGER_MS - now_ms if self._queue else LINGER_MS
                )
                is_urgent = self._is_flushing or any(
                    commit.output_records for commit in self._queue
                )
                is_due = self._queue and (
                    linger_ms <= 0 or is_urgent or self._has_full_transaction()
                )
                if is_due or (self._uploading_writers and not self._are_uploads_suspended):
                    self._is_committing = True
                    return self._select_commits()
                self._condition.wait(linger_ms / 1000)
        return None

    def _has_full_transaction(self) -> bool:
        return self.queued_bytes >= self._budget_bytes

    def _select_commits(self) -> list[PendingCommit]:
        """A micro-batch is atomic, so the first is taken whatever its size."""
        commits: list[PendingCommit] = []
        byte_count = 0
        for commit in self._queue:
            byte_count += commit.upload_bytes
            if commits and byte_count > self._budget_bytes:
                break
            commits.append(commit)
        return commits

    def _check_closed(self) -> None:
        if self._is_closed:
            raise StateRestoreRequired("the transaction was abandoned")

    def _commit(self, commits: list[PendingCommit]) -> list[ChangelogWriter]:
        """Runs one transaction. Returns the writers that still have a snapshot to upload."""
        writers = dict.fromkeys(commit.writer for commit in commits)
        candidates = list(dict.fromkeys([*self._uploading_writers, *writers]))
        byte_count = sum(commit.upload_bytes for commit in commits)
        topic = self._state_topic

        def generate_records() -> Iterator[ProducerRecord]:
            nonlocal byte_count
            for commit in commits:
                yield from commit.output_records
                yield from commit.writer.write_commit(commit, topic, self._max_state_record_bytes)
            max_byte_count = byte_count + self._budget_bytes
            for writer in candidates:
                if writer.changelog.is_uploading and byte_count < max_byte_count:
                    writers[writer] = None
                    for record in writer.write_snapshot_parts(topic, max_byte_count - byte_count):
                        byte_count += len(record.value or b"")
                        yield record
            for writer in writers:
                yield writer.write_head(topic)

        def get_offsets() -> dict[int, tuple[int, OffsetMetadata]]:
            return dict(entry for writer in writers for entry in writer.get_offsets().items())

        start_ms = self._clock.get_monotonic_ms()
        try:
            self._producer.commit(generate_records(), get_offsets, self._check_closed)
        except Exception as error:
            outcome = "fenced" if isinstance(error, FencedError) else "aborted"
            self._metrics.transactions.labels(outcome).inc()
            raise
        self._adapt_budget(byte_count, self._clock.get_monotonic_ms() - start_ms)
        self._record_metrics(commits)
        return [writer for writer in candidates if writer.changelog.is_uploading]

    def _adapt_budget(self, byte_count: int, duration_ms: int) -> None:
        # The shortest transaction so far shows the latency, which no smaller budget would lower.
        self._latency_ms = min(self._latency_ms, duration_ms)
        # The duration of a small transaction says nothing about the rate.
        if 2 * byte_count >= self._budget_bytes:
            target_ms = max(_TARGET_UPLOAD_MS, 2 * self._latency_ms)
            target_bytes = byte_count * target_ms // max(1, duration_ms)
            max_bytes = min(2 * self._budget_bytes, _MAX_BUDGET_BYTES)
            self._budget_bytes = max(_MIN_BUDGET_BYTES, min(target_bytes, max_bytes))

    def _record_metrics(self, commits: list[PendingCommit]) -> None:
        metrics = self._metrics
        now_ms = self._clock.get_monotonic_ms()
        metrics.transactions.labels("committed").inc()
        for commit in commits:
            for event in commit.trend_events:
                metrics.trend_events.labels(event).inc()
            self._invalid_record_log.add_records(commit.invalid_records)
            for invalid in commit.invalid_records:
                metrics.dead_letters.labels(invalid.reason).inc()
            for (kind, status), count in commit.result_counts.items():
                metrics.results.labels(kind, status).inc(count)
                for _ in range(count if kind == "window" else 0):
                    metrics.result_delay.observe((now_ms - commit.applied_at_ms) / 1000)
            for kind, count in commit.itemset_counts.items():
                metrics.itemsets.labels(kind).set(count)
            if commit.result_counts:
                metrics.last_result_time.set_to_current_time()
