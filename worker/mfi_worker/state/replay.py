"""Rebuilds a task's pipeline from the records of its changelog."""

from collections.abc import Callable, Iterable, Iterator
from copy import replace
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec

from mfi_worker.config.pipeline import require_compatible_config
from mfi_worker.model.errors import CorruptStateError
from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.published import PublishedState
from mfi_worker.state import schema
from mfi_worker.state.changelog import Changelog, SnapshotPolicy, StoredEntry
from mfi_worker.state.migrations import format_1, format_2
from mfi_worker.state.schema import FORMAT_VERSION, AppliedBatch, ChangelogEntry, TaskStart
from mfi_worker.state.validation import validate_batch, validate_snapshot
from mfi_worker.stream.pipeline import Pipeline
from mfi_worker.stream.snapshot import Snapshot

DECODERS: dict[int, Callable[[Iterable[bytes]], Iterator[ChangelogEntry]]] = {
    1: format_1.decode_entries,
    2: format_2.decode_entries,
    FORMAT_VERSION: schema.decode_entries,
}
"""For each state format: how its entries are read as today's."""


class RestoredState(NamedTuple):
    pipeline: Pipeline
    changelog: Changelog
    snapshot_policy: SnapshotPolicy
    published: list[PublishedState]
    journal_batch_count: int
    """How many micro-batches were replayed after the snapshot."""


def restore_state(
    task_id: int,
    records: dict[bytes, bytes],
    config: PipelineConfig,
    check_cancelled: Callable[[], None],
) -> RestoredState:
    """Replays each micro-batch under the config that wrote it, and then switches to `config`.

    `records` has the latest value of each of the task's keys, and is consumed.
    """
    changelog = Changelog(task_id)
    policy = SnapshotPolicy()
    pipeline = None
    published = []
    batch_count = 0
    for entry in _decode_entries(changelog.read_entries(records), policy):
        check_cancelled()
        if isinstance(entry, Snapshot) and pipeline is None:
            validate_snapshot(entry)
            pipeline = Pipeline(entry.config, entry)
        elif isinstance(entry, Snapshot) or pipeline is None:
            raise CorruptStateError("it does not hold exactly one snapshot, at its start")
        elif isinstance(entry, AppliedBatch):
            _replay_batch(pipeline, entry)
            batch_count += 1
        elif isinstance(entry, TaskStart):
            pipeline = _replay_start(pipeline, entry)
        else:
            published.append(entry)
    if pipeline is None:
        pipeline = Pipeline(config)
    elif pipeline.config != config:
        # Until a group has read a valid record, only its topic is fixed.
        is_same_topic = pipeline.config.extraction.input_topic == config.extraction.input_topic
        if pipeline.initial_invalid_count is None or not is_same_topic:
            require_compatible_config(pipeline.config, config)
        pipeline = Pipeline(config, pipeline.take_snapshot())
        policy.force_snapshot()
    return RestoredState(pipeline, changelog, policy, published, batch_count)


def _decode_entries(
    stored_entries: Iterable[StoredEntry], policy: SnapshotPolicy
) -> Iterator[ChangelogEntry]:
    """Also tells `policy` the entries' sizes. After an upgrade, one journal has several formats."""

    def record_sizes() -> Iterator[StoredEntry]:
        for index, stored in enumerate(stored_entries):
            record_size = policy.record_entry if index else policy.record_snapshot
            record_size(len(stored.payload))
            if stored.format_version < FORMAT_VERSION:
                policy.force_snapshot()
            yield stored

    try:
        for version, group in groupby(record_sizes(), attrgetter("format_version")):
            yield from DECODERS[version](stored.payload for stored in group)
    except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError) as error:
        raise CorruptStateError(f"an entry cannot be read ({error})") from None


def _replay_batch(pipeline: Pipeline, entry: AppliedBatch) -> None:
    validate_batch(entry.batch, pipeline.config)
    totals = pipeline.apply(entry.batch).compute_totals()
    if entry.totals not in (None, totals):
        raise CorruptStateError(
            "replaying a batch does not give its stored totals and sequence numbers"
        )


def _replay_start(pipeline: Pipeline, start: TaskStart) -> Pipeline:
    if start.config != pipeline.config:
        snapshot = replace(pipeline.take_snapshot(), config=start.config)
        validate_snapshot(snapshot)
        pipeline = Pipeline(start.config, snapshot)
    pipeline.topic_id = start.topic_id
    pipeline.offsets = start.offsets
    pipeline.initial_invalid_count = start.initial_invalid_count
    return pipeline
