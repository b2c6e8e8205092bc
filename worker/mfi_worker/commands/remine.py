"""`mfi remine`: gives for a range of the topic the result that `mfi mine` gives for a file."""

import logging
from collections.abc import Iterator

import numpy as np

from mfi_core import Progress
from mfi_worker.commands.bounded_mining import mine_bounded_input
from mfi_worker.commands.topic_input import TopicInput
from mfi_worker.config import RangeBound, Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.model.batch_range import OffsetRanges
from mfi_worker.model.errors import UsageError
from mfi_worker.model.records import MAX_TIMESTAMP, MIN_TIMESTAMP, RecordBatch
from mfi_worker.model.text import pluralize
from mfi_worker.stream.bounded_input import aggregate_baskets

log = logging.getLogger(__name__)


def remine_range(
    settings: Settings, start: RangeBound | None, end: RangeBound | None, progress: Progress
) -> Iterator[bytes]:
    """Yields one result record or, with `--window-by`, one for each key."""
    topic = TopicInput(settings)
    records = _read_records(topic, settings, start or RangeBound(), end or RangeBound(), progress)
    baskets = aggregate_baskets(records, build_pipeline_config(settings), topic.count_invalid)
    for result in mine_bounded_input(baskets, "remine", settings, progress):
        if topic.first_invalid_record and not result.header.window.basket_count:
            raise UsageError(
                f"No record in the range can be used: {topic.first_invalid_record.detail}"
            )
        yield from result.serialize()
    if first := topic.first_invalid_record:
        invalid_count = pluralize(topic.invalid_count, "record")
        log.warning("Left out %s. The first is %s: %s", invalid_count, first.reason, first.detail)


def _read_records(
    topic: TopicInput, settings: Settings, start: RangeBound, end: RangeBound, progress: Progress
) -> Iterator[RecordBatch]:
    """Timestamps may be in any order, so a time bound filters the records and ends no read."""
    start_ms = MIN_TIMESTAMP if start.timestamp_ms is None else start.timestamp_ms
    end_ms = MAX_TIMESTAMP if end.timestamp_ms is None else end.timestamp_ms
    for batch in topic.read_messages(_resolve_ranges(topic, settings, start, end), progress):
        if settings.time:
            records = topic.deserialize(batch)
            yield records.filter_rows(
                (start_ms <= records.timestamps) & (records.timestamps < end_ms)
            )
        else:
            is_in_range = (start_ms <= batch.timestamps) & (batch.timestamps < end_ms)
            yield topic.deserialize(batch.take(np.flatnonzero(is_in_range)))


def _resolve_ranges(
    topic: TopicInput, settings: Settings, start: RangeBound, end: RangeBound
) -> OffsetRanges:
    """A partition that a list of offsets does not name is read from its start, or to its end."""

    def get_offsets(bound: RangeBound) -> dict[int, int]:
        if isinstance(bound.offsets, int):
            return dict.fromkeys(topic.offset_ranges, bound.offsets)
        offsets = bound.offsets or {}
        if unknown_partitions := offsets.keys() - topic.offset_ranges.keys():
            raise UsageError(
                f"The topic {settings.input_topic} has no partition {min(unknown_partitions)}."
            )
        return offsets

    start_offsets = get_offsets(start)
    end_offsets = get_offsets(end)
    if start.timestamp_ms is not None and not settings.time:
        start_offsets = topic.fetch_offsets_for_time(start.timestamp_ms)
    return {
        partition: (
            start_offsets.get(partition, first),
            min(last, end_offsets.get(partition, last)),
        )
        for partition, (first, last) in topic.offset_ranges.items()
    }
