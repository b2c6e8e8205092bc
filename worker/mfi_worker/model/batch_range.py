"""The time range, offset ranges and checksum of some baskets, which a result reports."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mfi_worker.model.records import (
    MAX_TIMESTAMP,
    MIN_TIMESTAMP,
    OFFSET_BITS,
    Int64Array,
    RecordBatch,
    unpack_position,
)
from mfi_worker.model.results import WindowInfo

OffsetRanges = dict[int, tuple[int, int]]
"""A half-open range of offsets for each partition."""

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HASH_SHIFT = np.uint64(32)


class BatchRange(NamedTuple):
    """The defaults describe no baskets."""

    min_timestamp: int = MAX_TIMESTAMP
    max_timestamp: int = MIN_TIMESTAMP
    position_bounds: Int64Array = np.empty(0, np.int64)
    """Each partition's lowest and highest position, in pairs."""
    checksum: int | None = 0
    """The sum of `compute_checksums`, modulo 2**64. None for a landmark from state format 1."""

    @classmethod
    def from_records(cls, records: RecordBatch) -> BatchRange:
        return cls(
            records.min_timestamp,
            records.max_timestamp,
            get_position_bounds(records.positions),
            int(compute_checksums(records).sum()),
        )

    @classmethod
    def from_groups(cls, records: RecordBatch, group_starts: Int64Array) -> list[BatchRange]:
        """Returns the range of each group of rows, `group_starts[i]` to `group_starts[i + 1]`."""
        ranges = [cls()] * (len(group_starts) - 1)
        nonempty_groups = np.flatnonzero(np.diff(group_starts))
        first_rows = group_starts[nonempty_groups]
        position_starts = records.position_rows.starts[group_starts]
        groups = np.repeat(np.arange(len(ranges)), np.diff(position_starts))
        positions = records.positions[np.lexsort((records.positions, groups))]
        bound_indices = _find_run_bounds(groups << 16 | positions >> OFFSET_BITS)
        bounds = positions[bound_indices]
        bound_starts = np.searchsorted(bound_indices, position_starts).tolist()
        for group, min_timestamp, max_timestamp, checksum in zip(
            nonempty_groups.tolist(),
            np.minimum.reduceat(records.timestamps, first_rows).tolist(),
            np.maximum.reduceat(records.timestamps, first_rows).tolist(),
            np.add.reduceat(compute_checksums(records), first_rows).tolist(),
            strict=True,
        ):
            group_bounds = bounds[bound_starts[group] : bound_starts[group + 1]]
            ranges[group] = cls(min_timestamp, max_timestamp, group_bounds, checksum)
        return ranges

    @classmethod
    def merge(cls, ranges: Sequence[BatchRange]) -> BatchRange:
        if len(ranges) <= 1:
            return ranges[0] if ranges else cls()
        min_timestamps, max_timestamps, bounds, checksums = zip(*ranges, strict=True)
        return cls(
            min(min_timestamps),
            max(max_timestamps),
            get_position_bounds(np.concatenate(bounds)),
            None if None in checksums else sum(checksums) % (1 << 64),
        )

    def to_window_info(
        self, basket_count: int, is_full: bool, time_bounds: tuple[int, int] | None = None
    ) -> WindowInfo:
        """`time_bounds` are a time window's. Other windows report their baskets' time range."""
        start: int | None = None
        end: int | None = None
        if time_bounds:
            start, end = time_bounds
        elif basket_count:
            start = self.min_timestamp
            end = self.max_timestamp
        offsets = _convert_bounds_to_offsets(self.position_bounds)
        return WindowInfo(basket_count, is_full, start, end, offsets, self.checksum)


def compute_checksums(records: RecordBatch) -> NDArray[np.uint64]:
    """Returns a hash of each basket's lowest position and item count.

    Published results hold sums of these, so the function must never change.
    """
    lowest_positions = records.positions
    if records.position_starts is not None and len(records):
        lowest_positions = np.minimum.reduceat(lowest_positions, records.position_starts[:-1])
    hashes: NDArray[np.uint64] = (lowest_positions ^ (records.item_counts + 1) << 34).view(
        np.uint64
    )
    for _ in range(2):
        hashes *= _HASH_MULTIPLIER
        hashes ^= hashes >> _HASH_SHIFT
    return hashes


def get_position_bounds(positions: Int64Array) -> Int64Array:
    """Returns each partition's lowest and highest position, in pairs."""
    positions = np.sort(positions)
    return positions[_find_run_bounds(positions >> OFFSET_BITS)]


def get_offset_ranges(positions: Int64Array) -> OffsetRanges:
    """Returns the smallest ranges that cover `positions`."""
    return _convert_bounds_to_offsets(get_position_bounds(positions))


def _convert_bounds_to_offsets(position_bounds: Int64Array) -> OffsetRanges:
    bounds = list(map(unpack_position, position_bounds.tolist()))
    pairs = zip(bounds[::2], bounds[1::2], strict=True)
    return {partition: (first, last + 1) for (partition, first), (_, last) in pairs}


def _find_run_bounds(values: Int64Array) -> Int64Array:
    """Returns the first and the last index of each run of equal values."""
    if not len(values):
        return values
    run_starts = np.flatnonzero(values[1:] != values[:-1]) + 1
    indices = np.empty(2 * len(run_starts) + 2, np.int64)
    indices[0] = 0
    indices[1:-1:2] = run_starts - 1
    indices[2:-1:2] = run_starts
    indices[-1] = len(values) - 1
    return indices
