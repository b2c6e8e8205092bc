"""`CheckpointProcessor` and `Committer`, with a fake mining executor and a fake producer."""

import json
import threading
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from mfi_worker.config import Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.kafka.offsets import OffsetMetadata
from mfi_worker.mining.executor import MinedWindows
from mfi_worker.monitoring.invalid_record_log import InvalidRecordLog
from mfi_worker.monitoring.metrics import Metrics
from mfi_worker.runtime.checkpoint import Checkpoint, CheckpointProcessor, TaskState
from mfi_worker.runtime.committer import LINGER_MS, ChangelogWriter, Committer
from mfi_worker.state.changelog import Changelog, SnapshotPolicy
from mfi_worker.state.schema import AppliedBatch
from mfi_worker.stream.micro_batch import MicroBatch
from mfi_worker.stream.snapshot import Snapshot
from tests.support.simulation import DEAD_LETTER_TOPIC, RESULT_TOPIC, STATE_TOPIC, FakeClock
from tests.worker.test_results import build_result

MAX_RECORD_BYTES = 10_000
TIMEOUT_SECONDS = 60


class Transaction(NamedTuple):
    records: list
    input_offset: int


def create_finished_future(result):
    future = Future()
    future.set_result(result)
    return future


def build_mined_windows(sequence):
    return MinedWindows([build_result([["a"]], None, sequence)], "fpmfi-ds", 0)


class CheckpointHarness:
    """Its executor takes the futures of mining jobs in place of firings, and returns them."""

    def __init__(self):
        self.clock = FakeClock()
        self.transactions = []
        self.has_committed = threading.Event()
        metrics = Metrics()
        executor = SimpleNamespace(
            submit_firings=lambda jobs, trees: create_finished_future(jobs),
            submit_to_index_thread=lambda function: create_finished_future(function()),
            close=lambda: None,
        )
        committer = Committer(
            SimpleNamespace(commit=self._commit),
            STATE_TOPIC,
            MAX_RECORD_BYTES,
            InvalidRecordLog(DEAD_LETTER_TOPIC),
            metrics,
            self.clock,
        )
        self.checkpoints = CheckpointProcessor(
            Settings(), MAX_RECORD_BYTES, executor, committer, metrics
        )
        writer = ChangelogWriter(Changelog(0), 0, OffsetMetadata(0, 1), -1)
        self._state = TaskState(None, None, None, None, SnapshotPolicy(), writer)

    def submit(self, input_offset, *jobs, snapshot=None):
        checkpoint = Checkpoint(self._state, None, {0: input_offset}, self.clock.now_ms)
        checkpoint.journal_entries = [AppliedBatch(MicroBatch(0), None)]
        checkpoint.firings = list(jobs)
        checkpoint.snapshot = snapshot
        self.checkpoints.submit(checkpoint)

    def _commit(self, records, get_offsets, check_cancelled):
        records = list(records)
        input_offset, _ = get_offsets()[0]
        self.transactions.append(Transaction(records, input_offset))
        self.has_committed.set()


@pytest.fixture
def harness():
    harness = CheckpointHarness()
    with closing(harness.checkpoints):
        yield harness


def test_batches_without_results_linger_and_share_a_transaction(harness):
    harness.submit(1)
    harness.submit(2)
    assert not harness.has_committed.wait(0.05)
    harness.clock.sleep_ms(LINGER_MS)
    assert harness.has_committed.wait(TIMEOUT_SECONDS)
    [transaction] = harness.transactions
    assert [record.topic for record in transaction.records] == [STATE_TOPIC] * 3
    assert transaction.input_offset == 2


def test_batches_are_committed_in_order_whichever_is_mined_first(harness):
    first_job = Future()
    snapshot = Snapshot(build_pipeline_config(Settings()))
    harness.submit(1, first_job)
    harness.submit(2, create_finished_future(build_mined_windows(2)), snapshot=snapshot)
    is_flushed = harness.checkpoints.flush(0.05)
    has_committed = harness.has_committed.is_set()
    first_job.set_result(build_mined_windows(1))
    assert not is_flushed
    assert not has_committed
    assert harness.checkpoints.flush(TIMEOUT_SECONDS)

    sequences = []
    state_values = {}
    for records, input_offset in harness.transactions:
        for record in records:
            if record.topic == RESULT_TOPIC:
                sequences.append(json.loads(record.value)["sequence"])
            else:
                state_values[record.key] = record.value
        assert input_offset == sequences[-1]
    assert sequences == [1, 2]
    # The snapshot replaces both journal entries.
    assert {key for key, value in state_values.items() if value} == {b"0/s0", b"0/head"}


def test_a_mining_error_opens_no_transaction_for_its_batch_or_a_later_one(harness):
    failed_job = Future()
    failed_job.set_exception(MemoryError())
    harness.submit(1, failed_job)
    harness.submit(2, create_finished_future(build_mined_windows(2)))
    assert not harness.checkpoints.flush(TIMEOUT_SECONDS)
    assert isinstance(harness.checkpoints.error, MemoryError)
    assert harness.transactions == []
