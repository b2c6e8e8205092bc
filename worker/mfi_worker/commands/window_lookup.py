"""Finds a published window's baskets in the input topic, for `mfi verify`.

A result's offsets and times bound its baskets, but may include others too: ones that were late or
still open, or that share a millisecond with the window's edge. The checksum tells them apart.
"""

from collections.abc import Iterator
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mfi_core import Progress
from mfi_worker.commands.topic_input import TopicInput
from mfi_worker.model.batch_range import OffsetRanges, compute_checksums
from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import OFFSET_BITS, BoolArray, Int64Array, Key, RecordBatch
from mfi_worker.stream.bounded_input import aggregate_baskets, sort_by_time

_MAX_SUBSET_SEARCH_STEPS = 1_000_000
_CHECKSUM_MODULUS = 2**64


class PublishedWindow(NamedTuple):
    key: Key
    offset_ranges: OffsetRanges
    min_timestamp: int
    max_timestamp: int
    basket_count: int
    checksum: int | None


def read_candidate_baskets(
    window: PublishedWindow, topic: TopicInput, config: PipelineConfig, progress: Progress
) -> Iterator[RecordBatch]:
    """Yields the baskets within the window's offsets and times, sorted by time.

    They come first from all records and then, if there are dead letters, from the other records.
    """
    ranges = window.offset_ranges
    if config.has_sessions:
        # Only the records that follow show whether a session had ended.
        ranges = {
            partition: (ranges[partition][0] if partition in ranges else start, end)
            for partition, (start, end) in topic.offset_ranges.items()
        }
    batches = []
    for records in map(topic.deserialize, topic.read_messages(ranges, progress)):
        keep = records.timestamps <= window.max_timestamp + config.session_lifetime_ms
        keep &= (records.timestamps >= window.min_timestamp) | _is_within(
            records, window.offset_ranges
        )
        if records.keys is not None:
            keep &= np.array(records.keys.to_strings(), object) == window.key
        batches.append(records.filter_rows(keep))
    yield _aggregate_within_window(batches, window, config)
    if invalid_positions := topic.read_dead_letter_positions():
        batches = [
            records.filter_rows(~np.isin(records.positions, invalid_positions))
            for records in batches
        ]
        yield _aggregate_within_window(batches, window, config)


def select_by_checksum(baskets: RecordBatch, window: PublishedWindow) -> RecordBatch | None:
    """Returns as many of `baskets` as the window held, with its checksum; or None."""
    basket_count = window.basket_count
    surplus_count = len(baskets) - basket_count
    if surplus_count < 0 or window.checksum is None:
        return baskets if surplus_count == 0 else None
    checksums = compute_checksums(baskets)
    prefix_sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(checksums)])
    run_sums = prefix_sums[basket_count:] - prefix_sums[: surplus_count + 1]
    for start in np.flatnonzero(run_sums == np.uint64(window.checksum)).tolist():
        return baskets.slice_rows(start, start + basket_count)
    # Baskets with equal timestamps may have entered the window in another order.
    timestamps = baskets.timestamps
    edge_rows = np.flatnonzero(
        (timestamps <= timestamps[0]) | (timestamps >= timestamps[basket_count - 1])
    )
    surplus_sum = (int(prefix_sums[-1]) - window.checksum) % _CHECKSUM_MODULUS
    surplus_rows = _find_subset_with_sum(checksums, edge_rows, surplus_count, surplus_sum)
    if surplus_rows is None:
        return None
    return baskets.take(np.delete(np.arange(len(baskets)), surplus_rows))


def _find_subset_with_sum(
    checksums: NDArray[np.uint64], rows: Int64Array, size: int, total: int
) -> list[int] | None:
    """Returns `size` of the `rows` whose checksums sum to `total`, if a bounded search succeeds."""
    if not size:
        return None
    rows_by_checksum = dict(zip(checksums[rows].tolist(), rows.tolist(), strict=True))
    for subset in islice(
        combinations(rows_by_checksum, size - 1), _MAX_SUBSET_SEARCH_STEPS // size
    ):
        remainder = (total - sum(subset)) % _CHECKSUM_MODULUS
        if remainder in rows_by_checksum and remainder not in subset:
            return [rows_by_checksum[checksum] for checksum in (*subset, remainder)]
    return None


def _aggregate_within_window(
    batches: list[RecordBatch], window: PublishedWindow, config: PipelineConfig
) -> RecordBatch:
    selected = []
    for baskets in sort_by_time(aggregate_baskets(batches, config, lambda invalid: None)):
        keep = _is_within(baskets, window.offset_ranges)
        keep &= (baskets.timestamps >= window.min_timestamp) & (
            baskets.timestamps <= window.max_timestamp
        )
        selected.append(baskets.filter_rows(keep))
    return RecordBatch.concat(selected)


def _is_within(records: RecordBatch, ranges: OffsetRanges) -> BoolArray:
    """Returns which rows have all their positions within `ranges`."""
    bounds = [
        (partition << OFFSET_BITS) + offset
        for partition in sorted(ranges)
        for offset in ranges[partition]
    ]
    is_within: BoolArray = (
        np.searchsorted(np.array(bounds, np.int64), records.positions, "right") % 2 == 1
    )
    if not records:
        return is_within
    return np.logical_and.reduceat(is_within, records.position_rows.starts[:-1])
