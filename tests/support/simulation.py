"""Runs a `StreamProcessor` against an in-memory cluster and a fake clock.

Everything above the Kafka client is the real code. Minutes of waiting take milliseconds.
"""

import json
import random
import threading
from bisect import bisect_right
from collections import defaultdict
from contextlib import ExitStack
from types import SimpleNamespace
from typing import NamedTuple

from confluent_kafka import KafkaError, Message

from mfi_worker.config import Settings
from mfi_worker.kafka.membership import Assignment
from mfi_worker.kafka.topics import TopicMetadata
from mfi_worker.model.errors import ShutdownRequested
from mfi_worker.monitoring.metrics import Metrics
from mfi_worker.runtime.context import WorkerContext
from mfi_worker.runtime.processor import StreamProcessor
from mfi_worker.serde.deserializer import RecordDeserializer
from mfi_worker.state.changelog import Changelog
from mfi_worker.state.schema import decode_entries
from tests.support.durations import MINUTE, SECOND
from tests.support.orders import parse_timestamp_ms

START_TIME_MS = 1_798_884_000_000
"""The wall clock when a simulation begins: 2027-01-02T10:00:00Z."""
INPUT_TOPIC = "baskets"
RESULT_TOPIC = "itemsets"
STATE_TOPIC = "mfi.state"
DEAD_LETTER_TOPIC = "mfi.dead-letter"

_POLL_DURATION_MS = 10
_EMPTY_POLL_DURATION_MS = 200
_FLUSH_TIMEOUT_SECONDS = 60
_REMINE_TIMEOUT_MS = 100 * MINUTE
_MAX_RECORD_BYTES = 1_000_000
_CREATE_TIME = 1
"""The type of a Kafka timestamp that the producer has set."""


class FakeClock:
    now_ms = 0
    """Milliseconds since the simulation began."""

    def get_monotonic_ms(self):
        return self.now_ms

    def get_wall_time_ms(self):
        return START_TIME_MS + self.now_ms

    def sleep_ms(self, duration_ms):
        self.now_ms += duration_ms


class ProducedRecord(NamedTuple):
    topic: str
    partition: int
    key: bytes | None
    value: bytes | None
    headers: list


class FakeCluster:
    """Replaces `ClientFactory`, and holds the topics and the committed offsets."""

    def __init__(self, clock, seed=0):
        self.clock = clock
        self.rng = random.Random(seed)
        self.logs = defaultdict(list)
        self.arrival_times_ms = defaultdict(list)
        self.committed_offsets = {}
        self.transactions = []
        """The `ProducedRecord`s of each committed transaction."""
        self.transaction_lock = threading.Lock()
        self.commit_error = None
        """If it is set, every commit raises it."""
        self.before_commit = None
        """If it is set, the commit thread calls it with each transaction's records."""

    def append(
        self, topic, partition, value, key=None, timestamp_ms=None, arrival_ms=None, headers=None
    ):
        """Appends a record that is readable from `arrival_ms` on, by default at once."""
        log = self.logs[topic, partition]
        arrival_times_ms = self.arrival_times_ms[topic, partition]
        if arrival_ms is None:
            arrival_ms = self.clock.now_ms
        arrival_ms = max([arrival_ms, *arrival_times_ms[-1:]])
        arrival_times_ms.append(arrival_ms)
        if timestamp_ms is None:
            timestamp_ms = START_TIME_MS + arrival_ms
        log.append(
            Message(
                topic=topic,
                partition=partition,
                offset=len(log),
                key=key,
                value=value,
                timestamp=(_CREATE_TIME, timestamp_ms),
                headers=headers,
            )
        )

    def get_end_offset(self, topic, partition):
        return bisect_right(self.arrival_times_ms[topic, partition], self.clock.now_ms)

    def has_user_property(self, name):
        return False

    def create_consumer(self, defaults, fixed):
        return _FakeConsumer(self)

    def create_producer(self, defaults, fixed):
        return _FakeProducer(self)


class _FakeConsumer:
    """Returns partitions in random order and amounts, and an EOF only in a poll without records."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._paused = set()
        self.assign([])

    def assign(self, partitions):
        self._positions = {(entry.topic, entry.partition): entry.offset for entry in partitions}
        self._reported_end_offsets = {}

    def unassign(self):
        self.assign([])

    def close(self):
        self.assign([])

    def pause(self, partitions):
        self._paused |= {(entry.topic, entry.partition) for entry in partitions}

    def resume(self, partitions):
        self._paused -= {(entry.topic, entry.partition) for entry in partitions}
        self._reported_end_offsets = {}

    def get_watermark_offsets(self, partition, timeout=None, cached=False):
        return 0, self._cluster.get_end_offset(partition.topic, partition.partition)

    def committed(self, partitions, timeout):
        return [self._cluster.committed_offsets.get(entry.partition, entry) for entry in partitions]

    def consume(self, max_count, timeout):
        cluster = self._cluster
        messages = []
        active_partitions = [entry for entry in self._positions if entry not in self._paused]
        for topic, partition in cluster.rng.sample(active_partitions, len(active_partitions)):
            position = self._positions[topic, partition]
            end_offset = cluster.get_end_offset(topic, partition)
            fetch_size = cluster.rng.choice([5, 60, 2500])
            count = min(end_offset - position, max_count - len(messages), fetch_size)
            messages += cluster.logs[topic, partition][position : position + count]
            self._positions[topic, partition] += count
            is_reported = end_offset == self._reported_end_offsets.get((topic, partition))
            if position == end_offset and not is_reported and len(messages) < max_count:
                self._reported_end_offsets[topic, partition] = end_offset
                error = KafkaError(KafkaError._PARTITION_EOF)
                messages.append(
                    Message(topic=topic, partition=partition, offset=end_offset, error=error)
                )
        if any(topic == INPUT_TOPIC for topic, _ in self._positions):
            cluster.clock.sleep_ms(_POLL_DURATION_MS if messages else _EMPTY_POLL_DURATION_MS)
        return messages


class _FakeProducer:
    def __init__(self, cluster):
        self._cluster = cluster

    def begin_transaction(self):
        self._records = []
        self._record_counts = defaultdict(int)

    def produce(self, topic, value, key, partition, on_delivery, headers):
        partition = max(0, partition)
        if on_delivery:
            end_offset = len(self._cluster.logs[topic, partition])
            on_delivery(None, Message(offset=end_offset + self._record_counts[topic, partition]))
        self._record_counts[topic, partition] += 1
        encoded_headers = [
            (name, header.encode() if isinstance(header, str) else header)
            for name, header in headers or ()
        ]
        self._records.append(ProducedRecord(topic, partition, key, value, encoded_headers))

    def send_offsets_to_transaction(self, offsets, group_metadata, timeout):
        self._offsets = offsets

    def commit_transaction(self, timeout):
        cluster = self._cluster
        if before_commit := cluster.before_commit:
            before_commit(self._records)
        if cluster.commit_error:
            raise cluster.commit_error
        with cluster.transaction_lock:
            for topic, partition, key, value, headers in self._records:
                cluster.append(topic, partition, value, key, arrival_ms=0, headers=headers)
            cluster.committed_offsets |= {entry.partition: entry for entry in self._offsets}
            cluster.transactions.append(self._records)

    def _ignore_call(self, *args, **kwargs):
        return 0

    list_topics = _ignore_call
    init_transactions = _ignore_call
    abort_transaction = _ignore_call
    flush = _ignore_call
    purge = _ignore_call
    close = _ignore_call


class StoredChangelog(NamedTuple):
    entry_types: list[type]
    """The types of the entries that a restore would replay."""
    unreferenced_keys: set[bytes]
    """The keys that have a value, but that the head record does not refer to."""


class Simulation:
    """`seed` selects the fetch sizes. A change to `settings` takes effect at the next start."""

    def __init__(self, partition_count=1, seed=0, **settings):
        self.clock = FakeClock()
        self.partitions = list(range(partition_count))
        self.cluster = FakeCluster(self.clock, seed)
        self.metrics = Metrics()
        self.settings = {"remine_every": "off", "min_count": 1, "threads": 1} | settings
        self.input_monitor = SimpleNamespace(
            partitions=self.partitions, topic_id=None, is_broker_up=True
        )
        self.processor = None
        self.is_shutdown_requested = False
        self.retained_states = {}
        self._exit_stack = ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def send(self, value, partition=0, **options):
        """Sends `value` as JSON, unless it is bytes or None. `options` are those of `append`."""
        if not isinstance(value, bytes | None):
            value = json.dumps(value).encode()
        self.cluster.append(INPUT_TOPIC, partition, value, **options)

    def start(self):
        settings = Settings(**self.settings)
        topic_names = [RESULT_TOPIC, settings.state_topic, settings.dead_letter_topic]
        topics = TopicMetadata(dict.fromkeys(topic_names, _MAX_RECORD_BYTES), len(self.partitions))
        self.deserializer = RecordDeserializer(settings)
        self.is_shutdown_requested = False
        context = WorkerContext(
            settings,
            self.cluster,
            topics,
            self.input_monitor,
            self.deserializer,
            self.metrics,
            self.clock,
        )
        partitions_by_task = {0: self.partitions}
        if settings.window_by == "@key":
            partitions_by_task = {partition: [partition] for partition in self.partitions}
        self.processor = StreamProcessor(
            context,
            Assignment(self.partitions, None),
            partitions_by_task,
            self.retained_states,
            self._check_cancelled,
            self._exit_stack,
        )
        self.retained_states = {}
        return self

    def run(self, duration_ms, commit=True):
        """Polls for `duration_ms`. With `commit`, it then waits until every batch is committed."""
        if self.processor is None:
            self.start()
        deadline_ms = self.clock.now_ms + duration_ms
        while self.clock.now_ms < deadline_ms:
            self.processor.run_once()
        if commit:
            self.flush()
        return self

    def run_until_remined(self):
        """Runs until a re-mine is published, which takes real time on another thread."""
        while not self.run(SECOND).get_results("remine"):
            assert self.clock.now_ms < _REMINE_TIMEOUT_MS
        return self

    def flush(self, include_snapshots=False):
        checkpoints = self.processor.checkpoints
        assert checkpoints.flush(_FLUSH_TIMEOUT_SECONDS, include_snapshots), checkpoints.error

    def kill(self):
        self._exit_stack.close()
        self.processor = None

    def stop(self):
        self.is_shutdown_requested = True
        self.processor.shut_down()
        self.kill()

    def revoke_partitions(self):
        """Ends the assignment as a rebalance does. The next start gets `retained_states`."""
        self.retained_states = self.processor.on_partitions_revoked()
        self.kill()
        return self

    def read_topic(self, topic, partition=0):
        """Returns the messages of the committed transactions."""
        with self.cluster.transaction_lock:
            return list(self.cluster.logs[topic, partition])

    def read_changelog(self):
        """Returns what task 0 has in the compacted state topic."""
        latest_values = {message.key(): message.value() for message in self.read_topic(STATE_TOPIC)}
        records = {key: value for key, value in latest_values.items() if value is not None}
        payloads = [entry.payload for entry in Changelog(0).read_entries(records)]
        return StoredChangelog(list(map(type, decode_entries(payloads))), set(records))

    def get_results(self, kind="window"):
        """Returns the results of `kind`. Asserts that no sequence has a gap or a repeat."""
        results = [json.loads(message.value()) for message in self.read_topic(RESULT_TOPIC)]
        counts = defaultdict(int)
        for result in results:
            series = result["kind"], result["key"], result.get("partition")
            counts[series] += 1
            assert result["sequence"] == counts[series]
        return [result for result in results if result["kind"] == kind]

    def get_closed_windows(self):
        """Returns the results of the closed time windows, by key and end timestamp."""
        results = [result for result in self.get_results() if result["window"]["full"]]
        windows = {
            (result["key"], parse_timestamp_ms(result["window"]["end"])): result
            for result in results
        }
        assert len(windows) == len(results)
        return windows

    def get_current_result(self):
        """Returns the last result that is the current view."""
        return [result for result in self.get_results() if result.get("current", True)][-1]

    def get_dead_letters(self):
        """Returns each dead letter's reason and decoded value."""
        return [
            (dict(message.headers())["reason"].decode(), json.loads(message.value()))
            for message in self.read_topic(DEAD_LETTER_TOPIC)
        ]

    def get_changes(self):
        """Returns `+ab` for a record of the itemset {a, b}, and `-ab` for its tombstone."""
        return [
            ("-" if message.value() is None else "+") + "".join(json.loads(message.key())["items"])
            for message in self.read_topic("changes")
        ]

    def get_metric(self, name, **labels):
        return self.metrics.registry.get_sample_value(f"mfi_{name}", labels)

    def _check_cancelled(self):
        if self.is_shutdown_requested:
            raise ShutdownRequested
