"""Ordering and aggregation for a bounded input: a file, or a range of the topic.

The input is sorted by time first, so no record is late.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import replace

import numpy as np

from mfi_core import Baskets, group_indices
from mfi_worker.model.invalid_records import MAX_BASKET_ITEMS, InvalidRecord
from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import UNLIMITED, Dictionaries, EncodedColumn, Int64Array, RecordBatch
from mfi_worker.stream.sessions import SessionAggregator
from mfi_worker.stream.snapshot import SessionSnapshot

OnInvalid = Callable[[InvalidRecord], None]

_BATCH_SIZE = 50_000


def aggregate_baskets(
    batches: Iterable[RecordBatch], config: PipelineConfig, on_invalid: OnInvalid
) -> Iterator[RecordBatch]:
    """Records with one id make one basket wherever they are, unless a gap or a bucket splits it."""
    if config.session_lifetime_ms:
        return _aggregate_sessions(sort_by_time(batches), config, on_invalid)
    return _aggregate_by_id(batches, on_invalid) if config.has_sessions else iter(batches)


def sort_by_time(batches: Iterable[RecordBatch]) -> Iterator[RecordBatch]:
    records = RecordBatch.concat(list(batches))
    yield from _sort_into_batches(records, records.timestamps)


def _sort_into_batches(records: RecordBatch, sort_keys: Int64Array) -> Iterator[RecordBatch]:
    order = np.argsort(sort_keys, kind="stable")
    for start in range(0, len(order), _BATCH_SIZE):
        yield records.take(order[start : start + _BATCH_SIZE])


def _aggregate_sessions(
    batches: Iterable[RecordBatch], config: PipelineConfig, on_invalid: OnInvalid
) -> Iterator[RecordBatch]:
    # Sorted records have no stragglers, so closed sessions need not be remembered.
    config = replace(config, max_open_sessions=UNLIMITED, reopens_sessions=True)
    aggregator = SessionAggregator(config, SessionSnapshot(), Dictionaries())
    for records in batches:
        invalid_records: list[InvalidRecord] = []
        baskets = aggregator.add_records(records, invalid_records)
        for invalid in invalid_records:
            on_invalid(invalid)
        if baskets:
            yield baskets
    if baskets := aggregator.close_all_sessions():
        yield baskets


def _aggregate_by_id(
    batches: Iterable[RecordBatch], on_invalid: OnInvalid
) -> Iterator[RecordBatch]:
    """Without a gap or a bucket no session closes before the end, so this is a sort by id.

    The baskets are yielded in the order of their last records.
    """
    records = RecordBatch.concat([_merge_adjacent(batch) for batch in batches if batch])
    if not records:
        return
    names = _compute_names(records)
    name_count = int(names.max()) + 1
    if name_count <= max(len(names), 1 << 16):
        order = group_indices(names, name_count).values
    else:
        order = np.argsort(names, kind="stable")
    if (np.diff(order) != 1).any():
        records = records.take(order)
    run_starts = _find_run_starts(names[order])
    baskets = replace(_merge_runs(records, run_starts), session_ids=None)
    is_valid = baskets.item_counts <= MAX_BASKET_ITEMS
    last_positions = baskets.positions[baskets.position_rows.starts[1:][~is_valid] - 1]
    for position in last_positions.tolist():
        detail = f"its basket has over {MAX_BASKET_ITEMS:,} items"
        on_invalid(InvalidRecord(position, "too_large", detail))
    last_rows = order[run_starts[1:] - 1]
    yield from _sort_into_batches(baskets.filter_rows(is_valid), last_rows[is_valid])


def _merge_adjacent(records: RecordBatch) -> RecordBatch:
    """Merges the adjacent records of a basket, as in an export, if that halves the batch."""
    run_starts = _find_run_starts(_compute_names(records))
    return _merge_runs(records, run_starts) if 2 * len(run_starts) <= len(records) else records


def _compute_names(records: RecordBatch) -> Int64Array:
    """Returns an integer for each row that identifies its key and session id."""
    names = np.zeros(len(records), np.int64)
    for column in filter(None, (records.keys, records.session_ids)):
        names = names * len(column.dictionary) + column.ids
    return names


def _find_run_starts(values: Int64Array) -> Int64Array:
    """Returns the start of each run of equal values, and then their total count."""
    return np.concatenate([[0], np.flatnonzero(np.diff(values)) + 1, [len(values)]])


def _merge_runs(records: RecordBatch, run_starts: Int64Array) -> RecordBatch:
    """Returns one basket for each run of rows, at the run's latest timestamp."""
    items = records.items
    # This constructor removes the repeats within each basket.
    baskets = Baskets(items.labels, records.item_starts[run_starts], items.ids)
    first_rows = run_starts[:-1]
    return RecordBatch(
        baskets.starts,
        EncodedColumn(items.dictionary, baskets.items),
        np.maximum.reduceat(records.timestamps, first_rows),
        records.positions,
        records.position_rows.starts[run_starts],
        records.keys and records.keys.take(first_rows),
        records.session_ids and records.session_ids.take(first_rows),
    )
