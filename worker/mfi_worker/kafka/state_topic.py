"""Reads what a group has stored: its tasks' changelogs and its committed offsets."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

from confluent_kafka import Message

from mfi_worker.config import Settings
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.consumer import PollResult, TopicReader
from mfi_worker.kafka.errors import CheckCancelled, WaitLogger
from mfi_worker.kafka.offsets import CommittedOffset
from mfi_worker.model.errors import StateRestoreRequired

_FETCH_PROPERTIES = {
    "fetch.message.max.bytes": 16 << 20,
    "fetch.max.bytes": 16 << 20,
    "fetch.wait.max.ms": 20,
}
_STALL_CAUSE = (
    "the broker is unavailable, or a transaction on the topic has not ended. "
    "If this persists, look for one with `kafka-transactions.sh find-hanging`."
)


@dataclass
class ChangelogRange:
    """Where one task's changelog is in the state topic and, once it is read, its records."""

    partition: int
    start_offset: int
    """If the partition has no such offset, it is replaced by the partition's first."""
    records: dict[bytes, bytes] = field(default_factory=dict)
    """The latest value of each key."""
    last_offset: int = -1
    """The offset of the last record that is not a tombstone."""


class StateReader:
    def __init__(
        self, client_factory: ClientFactory, settings: Settings, check_cancelled: CheckCancelled
    ) -> None:
        self._check_cancelled = check_cancelled
        self._topic = settings.state_topic
        self._input_topic = settings.input_topic
        self._reader = TopicReader(
            client_factory,
            settings.group,
            self._topic,
            check_cancelled,
            properties=_FETCH_PROPERTIES,
        )
        self._uncommitted_reader = TopicReader(
            client_factory, settings.group, self._topic, check_cancelled, read_committed=False
        )
        """Its end offsets lie past open transactions, and its queries do not wait for them."""

    def close(self) -> None:
        with closing(self._reader):
            self._uncommitted_reader.close()

    def fetch_committed_offsets(self, input_partitions: list[int]) -> dict[int, CommittedOffset]:
        return self._uncommitted_reader.fetch_committed_offsets(
            input_partitions, topic=self._input_topic
        )

    def fetch_start_offset(self, input_partition: int, start: str | int) -> int:
        """`start` is `earliest`, `latest` or a timestamp in milliseconds."""
        if isinstance(start, int):
            return self._reader.fetch_offset_for_time(
                input_partition, start, topic=self._input_topic
            )
        first, end = self._reader.fetch_offset_range(input_partition, topic=self._input_topic)
        return end if start == "latest" else first

    def read_changelogs(self, ranges: dict[int, ChangelogRange]) -> Iterator[int]:
        """Fills in the range of each task id, and yields that id as soon as it is complete.

        It waits until every transaction that is open now has ended, since one of a dead leader
        may still commit.
        """
        task_ids_by_partition: defaultdict[int, list[int]] = defaultdict(list)
        for task_id, changelog in ranges.items():
            task_ids_by_partition[changelog.partition].append(task_id)
        start_offsets = {}
        end_offsets = {}
        for partition, task_ids in task_ids_by_partition.items():
            first_offset, end_offset = self._uncommitted_reader.fetch_offset_range(partition)
            for changelog in map(ranges.__getitem__, task_ids):
                if not first_offset <= changelog.start_offset < end_offset:
                    changelog.start_offset = first_offset
            if first_offset < end_offset:
                start_offsets[partition] = min(ranges[task_id].start_offset for task_id in task_ids)
                end_offsets[partition] = end_offset
        self._reader.assign(start_offsets)
        for partition in task_ids_by_partition.keys() - end_offsets.keys():
            yield from task_ids_by_partition[partition]
        while end_offsets:
            polled = self._poll()
            reached_offsets = dict(polled.end_offsets)
            for message in polled.records:
                partition = message.partition() or 0
                offset = message.offset() or 0
                if offset < end_offsets.get(partition, 0):
                    _apply_record(message, ranges)
                else:
                    reached_offsets[partition] = offset
            for partition, offset in reached_offsets.items():
                if partition in end_offsets and offset >= end_offsets[partition]:
                    del end_offsets[partition]
                    yield from task_ids_by_partition[partition]
        self._reader.unassign()

    def _poll(self) -> PollResult:
        wait_logger = WaitLogger(f"read {self._topic}")
        while True:
            self._check_cancelled()
            polled = self._reader.poll(64, 0.02, linger=False)
            if polled.transient_errors:
                raise StateRestoreRequired(
                    f"cannot read {self._topic}: {polled.transient_errors[0]}"
                )
            if polled.records or polled.end_offsets:
                return polled
            wait_logger.warn_if_due(_STALL_CAUSE)


def _apply_record(message: Message, ranges: dict[int, ChangelogRange]) -> None:
    """Records of other tasks, and those that no task wrote, are ignored."""
    key = message.key() or b""
    offset = message.offset() or 0
    task_id, _, _ = key.partition(b"/")
    changelog = ranges.get(int(task_id)) if task_id.isdigit() and len(task_id) < 10 else None
    if (
        not changelog
        or changelog.partition != message.partition()
        or offset < changelog.start_offset
    ):
        return
    value = message.value()
    if value is None:
        changelog.records.pop(key, None)
    else:
        changelog.records[key] = value
        changelog.last_offset = offset
