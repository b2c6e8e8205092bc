"""Checks the invariants of restored state that its types do not express.

A checksum detects corruption, but not a record that another program wrote. The kernels do not
check their input, and a window that can never become empty would stall a restore for ever.
"""

from collections.abc import Iterable
from itertools import chain
from zoneinfo import available_timezones

import numpy as np

from mfi_worker.config.settings import MAX_SLIDES_PER_WINDOW
from mfi_worker.model.errors import CorruptStateError
from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import (
    MAX_TIMESTAMP,
    UNLIMITED,
    EncodedColumn,
    Int64Array,
    Key,
    RecordBatch,
)
from mfi_worker.stream.basket_store import NO_BASKET_IDS, StoreView
from mfi_worker.stream.micro_batch import MicroBatch
from mfi_worker.stream.snapshot import KeySnapshot, SessionSnapshot, Snapshot
from mfi_worker.stream.window_assigner import create_window_assigner

_MAX_TIME_MS = MAX_TIMESTAMP >> 2
"""Beyond any real time or duration, yet small enough to add without overflow."""


def validate_batch(batch: MicroBatch, config: PipelineConfig) -> None:
    keys = [*(key for key, _ in batch.remined_keys), *batch.rebuilt_keys]
    _require_valid_keys(keys, config, "a batch")
    _require(batch.clock_ms < MAX_TIMESTAMP, f"a batch has clock_ms={batch.clock_ms}")
    _require_times(batch.release_until_ms, batch.watermark_ms, batch.view_time_ms or 0)
    if batch.records is not None:
        _validate_input_records(batch.records, config)
    if batch.record_watermarks is not None:
        _require(
            len(batch.record_watermarks) == len(batch.records or ()),
            "a batch does not have one watermark for each record",
        )


def validate_snapshot(snapshot: Snapshot) -> None:
    config = snapshot.config
    _validate_config(config)
    keys = [key.key for key in snapshot.keys]
    _require(len(set(keys)) == len(keys), "the snapshot repeats a key")
    _require_valid_keys(keys, config, "the snapshot")
    windows = snapshot.time_windows
    times = (
        windows.stream_time_ms,
        windows.next_end_ms,
        windows.idle_view_end_ms,
        snapshot.watermark_ms,
    )
    _require_times(*times)
    _require(
        max(snapshot.clock_ms, *times) < MAX_TIMESTAMP,
        f"the snapshot has a clock or a stream time of {MAX_TIMESTAMP} or more",
    )
    _validate_counters(snapshot)
    _validate_sessions(snapshot.sessions, config)
    for records in snapshot.reorder_buffer:
        _validate_input_records(records, config)
    end_ms = windows.next_end_ms if config.unit == "ms" else _MAX_TIME_MS
    for key in snapshot.keys:
        _validate_key(key, config, end_ms)
    _validate_selections(snapshot, end_ms)


def _require(condition: object, violation: str) -> None:
    if not condition:
        raise CorruptStateError(violation)


def _require_times(*times: int) -> None:
    for time in times:
        is_valid = abs(time) <= _MAX_TIME_MS or abs(time) == MAX_TIMESTAMP
        _require(is_valid, f"it has the time {time}, expected one within ±2^58")


def _require_time_arrays(*arrays: Int64Array) -> None:
    for array in arrays:
        is_valid = ((array >= -_MAX_TIME_MS) & (array < _MAX_TIME_MS)).all()
        _require(is_valid, "it has a timestamp outside ±2^58")


def _require_valid_keys(keys: Iterable[Key], config: PipelineConfig, owner: str) -> None:
    for key in keys:
        is_valid = bool(key) if config.is_keyed else key is None
        _require(is_valid, f"{owner} has the key {key!r}, which does not fit its --window-by")


def _validate_config(config: PipelineConfig) -> None:
    extraction = config.extraction
    if config.unit == "landmark":
        _require(config.baseline_size is None, "its settings give a landmark a baseline")
    else:
        _require(config.slide <= config.size, "its settings have a slide longer than the window")
    if config.unit == "ms":
        max_size = min(_MAX_TIME_MS, MAX_SLIDES_PER_WINDOW * config.slide)
        _require(config.size <= max_size, f"its settings have a window of over {max_size} ms")
    longest_ms = max(config.grace_ms, config.session_gap_ms or 0, extraction.basket_every or 0)
    _require(longest_ms <= _MAX_TIME_MS, f"its settings have a duration of {longest_ms} ms")
    _require(
        extraction.time_zone is None or extraction.time_zone in available_timezones(),
        f"its settings have the unknown time zone {extraction.time_zone!r}",
    )


def _validate_counters(snapshot: Snapshot) -> None:
    """A counter at the limit of its stored type would make the next snapshot unreadable."""
    counters = [
        snapshot.sessions.record_count,
        snapshot.idle_duration_ms,
        snapshot.initial_invalid_count or 0,
        *chain.from_iterable(snapshot.evicted_sequences.values()),
    ]
    for key in snapshot.keys:
        counters += [key.metadata.sequence, key.metadata.remine_sequence, key.metadata.basket_count]
    _require(max(counters) < UNLIMITED, f"it has a counter of {max(counters)}, expected under 2^60")


def _validate_sessions(sessions: SessionSnapshot, config: PipelineConfig) -> None:
    _require_times(sessions.stream_time_ms)
    if opened := sessions.open_sessions:
        records = opened.records
        _validate_records(records, config, has_session_ids=config.extraction.basket_by is not None)
        arrays = opened.min_timestamps, opened.deadlines, opened.serials
        _validate_session_names(records.keys, records.session_ids, opened.buckets, arrays, config)
        _require(len(records) == len(opened.buckets), "the open sessions' columns differ in length")
        _require_time_arrays(opened.min_timestamps)
    if closed := sessions.closed_sessions:
        arrays = closed.interval_starts, closed.interval_ends, closed.ages
        _validate_session_names(closed.keys, closed.session_ids, closed.buckets, arrays, config)
        _require(np.isin(closed.ages, (0, 1)).all(), "a closed session's age is not 0 or 1")


def _validate_session_names(
    keys: EncodedColumn | None,
    session_ids: EncodedColumn | None,
    buckets: Int64Array,
    other_columns: Iterable[Int64Array],
    config: PipelineConfig,
) -> None:
    _require(
        (keys is not None) == config.is_keyed
        and (session_ids is not None) == (config.extraction.basket_by is not None),
        "the sessions' columns do not fit its settings",
    )
    name_columns = [buckets]
    name_columns += [column.ids.astype(np.int64) for column in filter(None, (keys, session_ids))]
    lengths = set(map(len, [*name_columns, *other_columns]))
    _require(len(lengths) == 1, "the sessions' columns differ in length")
    _require_time_arrays(buckets)
    names = np.stack(name_columns)[:, np.lexsort(name_columns)]
    _require((names[:, 1:] != names[:, :-1]).any(axis=0).all(), "it repeats a session")


def _validate_key(snapshot: KeySnapshot, config: PipelineConfig, end_ms: int) -> None:
    metadata = snapshot.metadata
    _require_times(metadata.view_end_ms)
    bounds = metadata.time_bounds
    _require(
        bounds is None or -_MAX_TIME_MS <= bounds[0] < bounds[1] <= end_ms,
        f"the key {snapshot.key!r} has the window {bounds}, expected one that ends by {end_ms}",
    )
    landmark = snapshot.landmark
    _require(
        (landmark is not None) == (config.unit == "landmark"),
        f"the key {snapshot.key!r} has the wrong kind of window",
    )
    _require(
        landmark is None or (len(landmark) == metadata.basket_count and not len(snapshot.window)),
        f"the landmark of the key {snapshot.key!r} does not hold {metadata.basket_count} baskets",
    )


def _validate_selections(snapshot: Snapshot, end_ms: int) -> None:
    """`end_ms` is the end of the oldest open window. No key holds a basket from there on."""
    config = snapshot.config
    for segment in snapshot.segments:
        _validate_records(segment.records, config, has_session_ids=False)
        basket_ids = segment.basket_ids
        _require(
            len(basket_ids) == len(segment.records) and basket_ids[0] == segment.first_id,
            "a segment's ids do not match its baskets",
        )
    stored_ids = _concat_ids(segment.basket_ids for segment in snapshot.segments)
    _require(
        (stored_ids[1:] > stored_ids[:-1]).all() and stored_ids.max(initial=0) < 1 << 60,
        "its basket ids do not ascend, or are out of range",
    )
    remine_ranges = [key.remine_range for key in snapshot.keys]
    baselines = [key.baseline for key in snapshot.keys]
    windows = snapshot.time_windows
    unreported_ids = (basket_ids for _, basket_ids in windows.unreported_baskets)
    pending_ids = _concat_ids([windows.reported_baskets, *unreported_ids])
    # A pending basket moves to a window and a re-mine range, and from the window to a baseline.
    for id_arrays in (
        [*snapshot.get_window_id_arrays(), *baselines],
        [pending_ids, *remine_ranges],
    ):
        basket_ids = np.sort(_concat_ids(id_arrays), kind="stable")
        _require((np.diff(basket_ids) > 0).all(), "a basket is in a window twice")
        _require(np.isin(basket_ids, stored_ids).all(), "a window has a basket that is not stored")
    store = StoreView(snapshot.segments)
    key_ids = _concat_ids([*(key.window for key in snapshot.keys), *remine_ranges, *baselines])
    _require((store.take_timestamps(key_ids) < end_ms).all(), "a basket is later than its window")
    assigner = create_window_assigner(config.size, config.slide, config.extraction.time_zone)
    _require(
        (store.take_timestamps(pending_ids) >= assigner.get_start(windows.next_end_ms)).all(),
        "a pending basket is earlier than every open window",
    )


def _concat_ids(id_arrays: Iterable[Int64Array]) -> Int64Array:
    return np.concatenate([NO_BASKET_IDS, *id_arrays])


def _validate_input_records(records: RecordBatch, config: PipelineConfig) -> None:
    _validate_records(records, config, has_session_ids=config.extraction.basket_by is not None)
    _require(records.position_starts is None, "a record does not have exactly one offset")


def _validate_records(records: RecordBatch, config: PipelineConfig, has_session_ids: bool) -> None:
    _require(len(records), "it has a batch with no rows")
    _require(
        (records.keys is not None) == config.is_keyed
        and (records.session_ids is not None) == has_session_ids,
        "a batch's columns do not fit its settings",
    )
    _require_time_arrays(records.timestamps)
    _require(
        records.position_rows.sizes.min() > 0 and records.positions.min() >= 0,
        "a basket has no offset, or a negative one",
    )
