"""A task's baskets, each stored once, and the row selections that refer to them by id.

A window, its baseline and its re-mine range are each a `RowSelection`. A basket lives as long as a
selection holds its id. So it is deleted by removing that id, and amended by also appending the new
version. The indexes (`mining/indexes.py`) follow any such change.

Only the polling thread changes the store and the selections. Other threads read immutable views.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mfi_core import Baskets, starts_from_sizes
from mfi_worker.model.batch_range import BatchRange
from mfi_worker.model.pipeline_config import Count, StateStruct
from mfi_worker.model.records import (
    MAX_TIMESTAMP,
    MIN_TIMESTAMP,
    BoolArray,
    Dictionaries,
    EncodedColumn,
    Int64Array,
    RecordBatch,
)

NO_BASKET_IDS: Int64Array = np.empty(0, np.int64)

_MAX_MERGED_SEGMENT_BYTES = 512 << 10
_MIN_GARBAGE_BYTES = 256 << 10
_MAX_GARBAGE_FRACTION = 1 / 8
"""The store is compacted once it has grown by this fraction, plus `_MIN_GARBAGE_BYTES`."""
_MAX_CHUNK_ROWS = 4096
"""A slide costs time in proportion to this, and to the number of chunks in the window."""
_SMALL_CHUNK_ROWS = 256
"""Up to this size chunks are always merged, since each costs as much memory as 15 rows."""
_MAX_READ_ROWS = 1 << 16
"""A large selection is read in batches of this size, so that it is never copied whole."""


class Segment(StateStruct):
    """Baskets with ascending ids, as in a segment of a compacted Kafka log."""

    records: RecordBatch
    first_id: Count
    sparse_ids: Int64Array | None = None
    """The baskets' ids, or None if they are consecutive."""

    @classmethod
    def from_ids(cls, records: RecordBatch, basket_ids: Int64Array) -> Segment:
        first_id = int(basket_ids[0])
        is_consecutive = basket_ids[-1] - first_id + 1 == len(basket_ids)
        return cls(records, first_id, None if is_consecutive else basket_ids)

    @property
    def basket_ids(self) -> Int64Array:
        if self.sparse_ids is None:
            return np.arange(self.first_id, self.first_id + len(self.records))
        return self.sparse_ids

    @property
    def nbytes(self) -> int:
        return self.records.nbytes + (0 if self.sparse_ids is None else self.sparse_ids.nbytes)

    def find_rows(self, basket_ids: Int64Array) -> Int64Array:
        if self.sparse_ids is None:
            return basket_ids - self.first_id
        return np.searchsorted(self.sparse_ids, basket_ids)


class StoreView:
    """The store's baskets at one moment. The ids given to its methods must be among them."""

    __slots__ = ("_first_ids", "segments")

    def __init__(self, segments: Sequence[Segment], first_ids: Int64Array | None = None) -> None:
        self.segments = tuple(segments)
        if first_ids is None:
            first_ids = np.array([segment.first_id for segment in segments], np.int64)
        self._first_ids = first_ids

    def replace_tail(self, kept_count: int, segment: Segment) -> StoreView:
        """Returns a view of the first `kept_count` segments, followed by `segment`."""
        first_ids = np.append(self._first_ids[:kept_count], segment.first_id)
        return StoreView((*self.segments[:kept_count], segment), first_ids)

    def take(self, basket_ids: Int64Array) -> RecordBatch:
        """Returns the baskets in the order of `basket_ids`, which may repeat."""
        sorted_ids, inverse = _sort_ids(basket_ids)
        batches = []
        for segment, rows in self._locate(sorted_ids):
            first_row = int(rows[0])
            if inverse is None and rows[-1] - first_row + 1 == len(rows):
                batches.append(segment.records.slice_rows(first_row, first_row + len(rows)))
            else:
                batches.append(segment.records.take(rows))
        records = RecordBatch.concat(batches)
        return records if inverse is None else records.take(inverse)

    def take_timestamps(self, basket_ids: Int64Array) -> Int64Array:
        sorted_ids, inverse = _sort_ids(basket_ids)
        parts = [segment.records.timestamps[rows] for segment, rows in self._locate(sorted_ids)]
        timestamps = np.concatenate([NO_BASKET_IDS, *parts])
        return timestamps if inverse is None else timestamps[inverse]

    def take_keys(self, basket_ids: Int64Array) -> EncodedColumn:
        """The baskets must have keys, and `basket_ids` must not be empty."""
        sorted_ids, inverse = _sort_ids(basket_ids)
        columns = []
        for segment, rows in self._locate(sorted_ids):
            assert segment.records.keys is not None
            columns.append(segment.records.keys.take(rows))
        keys = EncodedColumn.concat(columns)
        return keys if inverse is None else keys.take(inverse)

    def select_segments(self, live_ids: Int64Array, min_live_fraction: float) -> list[Segment]:
        """Returns the segments that hold `live_ids`.

        One of whose rows under `min_live_fraction` are live is rewritten without the others.
        """
        segments: list[Segment] = []
        # Timsort is nearly linear on the ascending runs that selections are.
        for segment, rows in self._locate(np.sort(live_ids, kind="stable")):
            rows = rows[np.diff(rows, prepend=-1) > 0]
            if len(rows) < min_live_fraction * len(segment.records):
                segment = Segment.from_ids(segment.records.take(rows), segment.basket_ids[rows])
            kept_count, segment = _merge_into_tail(segments, segment)
            segments[kept_count:] = [segment]
        return segments

    def _locate(self, sorted_ids: Int64Array) -> Iterator[tuple[Segment, Int64Array]]:
        """Yields each segment that holds any of `sorted_ids`, with their rows in that segment."""
        if not len(sorted_ids):
            return
        first, end = self._first_ids.searchsorted((sorted_ids[0], sorted_ids[-1]), "right").tolist()
        splits = [0, *sorted_ids.searchsorted(self._first_ids[first:end]).tolist(), len(sorted_ids)]
        segments = self.segments[first - 1 : end]
        for segment, (start, stop) in zip(segments, pairwise(splits), strict=True):
            if start < stop:
                yield segment, segment.find_rows(sorted_ids[start:stop])


class BasketStore:
    """An append-only log of baskets, whose items and keys are ids of the task's dictionaries."""

    def __init__(self, segments: Sequence[Segment], dictionaries: Dictionaries) -> None:
        self.view = StoreView(segments)
        self._next_id = int(segments[-1].basket_ids[-1]) + 1 if segments else 0
        self.nbytes = sum(segment.nbytes for segment in segments)
        self._compacted_bytes = self.nbytes
        self._row_count = sum(len(segment.records) for segment in segments)
        self._evicted_count = 0
        self.encode_with(dictionaries)

    @property
    def needs_compaction(self) -> bool:
        garbage_limit = _MAX_GARBAGE_FRACTION * self._compacted_bytes + _MIN_GARBAGE_BYTES
        has_grown = self.nbytes - self._compacted_bytes > garbage_limit
        is_mostly_evicted = 2 * self._evicted_count > self._row_count
        return has_grown or (is_mostly_evicted and self.nbytes > _MIN_GARBAGE_BYTES)

    def record_evictions(self, basket_count: int) -> None:
        """Reports baskets that left a window by time or expiry, which needs no new basket."""
        self._evicted_count += basket_count

    def append(self, records: RecordBatch) -> RowChunk:
        """Stores one or more baskets under new ids, which the returned chunk lists."""
        segment = Segment(records, self._next_id)
        self._next_id += len(records)
        self._row_count += len(records)
        self.nbytes += segment.nbytes
        self.view = self.view.replace_tail(*_merge_into_tail(self.view.segments, segment))
        return RowChunk(np.stack((segment.basket_ids, records.timestamps)))

    def compact(self, live_ids: Int64Array) -> None:
        """Frees the memory of most baskets that are not in `live_ids`. No id changes."""
        self.view = StoreView(self.view.select_segments(live_ids, 1 - _MAX_GARBAGE_FRACTION))
        self.nbytes = sum(segment.nbytes for segment in self.view.segments)
        self._compacted_bytes = self.nbytes
        self._row_count = sum(len(segment.records) for segment in self.view.segments)
        self._evicted_count = 0

    def encode_with(self, dictionaries: Dictionaries) -> None:
        segments = [
            Segment(segment.records.encode_with(dictionaries), segment.first_id, segment.sparse_ids)
            for segment in self.view.segments
        ]
        self.view = StoreView(segments)

    def load_selections(self, id_arrays: Sequence[Int64Array]) -> Iterator[RowSelection]:
        """Yields a selection of each array of ids. One call for many is much cheaper."""
        basket_ids = np.concatenate([NO_BASKET_IDS, *id_arrays])
        rows = RowChunk(np.stack((basket_ids, self.view.take_timestamps(basket_ids))))
        starts = starts_from_sizes(np.fromiter(map(len, id_arrays), np.int64, len(id_arrays)))
        for start, end in pairwise(starts.tolist()):
            yield RowSelection([rows.slice_rows(start, end)] if start < end else [])


class RowChunk:
    """An immutable list of basket ids with their timestamps. It caches what is computed from it."""

    __slots__ = ("_min_timestamp", "_range", "columns")

    def __init__(self, columns: Int64Array) -> None:
        self.columns = columns
        """Two rows: the ids and the timestamps. One array costs less than two for a small key."""
        self._min_timestamp: int | None = None
        self._range: BatchRange | None = None

    @classmethod
    def concat(cls, chunks: Iterable[RowChunk]) -> RowChunk:
        """`chunks` must not be empty."""
        return cls(np.concatenate([chunk.columns for chunk in chunks], axis=1))

    def __len__(self) -> int:
        return self.columns.shape[1]  # type: ignore[no-any-return]

    @property
    def basket_ids(self) -> Int64Array:
        return self.columns[0]  # type: ignore[no-any-return]

    @property
    def timestamps(self) -> Int64Array:
        return self.columns[1]  # type: ignore[no-any-return]

    @property
    def min_timestamp(self) -> int:
        if self._min_timestamp is None:
            self._min_timestamp = int(self.timestamps.min(initial=MAX_TIMESTAMP))
        return self._min_timestamp

    def get_range(self, store: StoreView) -> BatchRange:
        if self._range is None:
            self._range = BatchRange.from_records(store.take(self.basket_ids))
        return self._range

    def take(self, indices: Int64Array) -> RowChunk:
        return RowChunk(self.columns.take(indices, axis=1))

    def filter_rows(self, keep: BoolArray) -> RowChunk:
        return self if keep.all() else RowChunk(self.columns.compress(keep, axis=1))

    def slice_rows(self, start: int, end: int) -> RowChunk:
        return RowChunk(self.columns[:, start:end])

    def group_by_key(self, keys: EncodedColumn) -> Iterator[tuple[str, RowChunk]]:
        """Yields the rows of each key, in order of first appearance. `keys` has one per row."""
        distinct_keys, rows_by_key = keys.group_rows()
        grouped = self.take(rows_by_key.values)
        bounds = pairwise(rows_by_key.starts.tolist())
        for key, (start, end) in zip(distinct_keys, bounds, strict=True):
            yield key, grouped.slice_rows(start, end)


class RowSelection:
    """Some of the store's baskets, in the order in which they were added."""

    __slots__ = ("__weakref__", "_size", "appended_count", "chunks")

    def __init__(self, chunks: Iterable[RowChunk] = ()) -> None:
        self.chunks: list[RowChunk] = []
        self._size = 0
        self.appended_count = 0
        """How many baskets it has ever been given."""
        for chunk in chunks:
            self.append(chunk)

    def __len__(self) -> int:
        return self._size

    @property
    def min_timestamp(self) -> int:
        return min((chunk.min_timestamp for chunk in self.chunks), default=MAX_TIMESTAMP)

    @property
    def max_timestamp(self) -> int:
        return max((int(chunk.timestamps.max()) for chunk in self.chunks), default=MIN_TIMESTAMP)

    def get_basket_ids(self) -> Int64Array:
        return concat_basket_ids(self.chunks)

    def get_view(self, store: BasketStore) -> SelectionView:
        return SelectionView(store.view, tuple(self.chunks), self._size, self, self.appended_count)

    def append(self, chunk: RowChunk) -> None:
        """Only chunks of similar size are merged, so a row is copied a few times at most."""
        row_count = len(chunk)
        if not row_count:
            return
        self._size += row_count
        self.appended_count += row_count
        merged = [chunk]
        while self.chunks:
            last_count = len(self.chunks[-1])
            max_rows = _MAX_CHUNK_ROWS if last_count <= 2 * row_count else _SMALL_CHUNK_ROWS
            if last_count + row_count > max_rows:
                break
            merged.insert(0, self.chunks.pop())
            row_count += last_count
        if len(merged) > 1:
            self.chunks.append(RowChunk.concat(merged))
            return
        # The rows are copied, since a slice would keep the rows of other keys in memory.
        for start in range(0, row_count, _MAX_CHUNK_ROWS):
            self.chunks.append(RowChunk(chunk.columns[:, start : start + _MAX_CHUNK_ROWS].copy()))

    def truncate(self, max_size: int) -> list[RowChunk]:
        """Removes and returns the oldest baskets, so that `max_size` remain at most."""
        evicted = []
        while (excess := self._size - max_size) > 0:
            oldest = self.chunks[0]
            if excess < len(oldest):
                self.chunks[0] = oldest.slice_rows(excess, len(oldest))
                oldest = oldest.slice_rows(0, excess)
            else:
                del self.chunks[0]
            evicted.append(oldest)
            self._size -= len(oldest)
        return evicted

    def evict_before(self, timestamp: int) -> list[RowChunk]:
        """Removes and returns the baskets that are earlier than `timestamp`, wherever they are."""
        evicted = []
        kept = []
        for chunk in self.chunks:
            if chunk.min_timestamp < timestamp:
                is_earlier = chunk.timestamps < timestamp
                evicted.append(chunk.filter_rows(is_earlier))
                if evicted[-1] is chunk:
                    continue
                chunk = chunk.filter_rows(~is_earlier)
            kept.append(chunk)
        self.chunks = kept
        self._size -= sum(map(len, evicted))
        return evicted

    def remove(self, basket_ids: Int64Array) -> None:
        """Removes the baskets with these ids, where it holds them."""
        chunks = (
            chunk.filter_rows(~np.isin(chunk.basket_ids, basket_ids)) for chunk in self.chunks
        )
        self.chunks = list(filter(len, chunks))
        self._size = sum(map(len, self.chunks))


@dataclass(slots=True)
class SelectionView:
    """A selection's baskets at one moment. It copies none, and any thread may read it."""

    store: StoreView
    chunks: tuple[RowChunk, ...]
    size: int
    source: RowSelection
    """The selection that later views of the same window come from. It identifies the indexes."""
    appended_count: int
    """The `appended_count` of `source` at that moment."""

    def __len__(self) -> int:
        return self.size

    @property
    def min_timestamp(self) -> int:
        return min((chunk.min_timestamp for chunk in self.chunks), default=MAX_TIMESTAMP)

    def select_since(self, timestamp: int, extra_rows: RowChunk | None = None) -> SelectionView:
        """Returns a view of its baskets from `timestamp` on, followed by `extra_rows`."""
        chunks = [
            chunk.filter_rows(chunk.timestamps >= timestamp)
            if chunk.min_timestamp < timestamp
            else chunk
            for chunk in self.chunks
        ]
        nonempty_chunks = tuple(filter(None, [*chunks, extra_rows]))
        return replace(self, chunks=nonempty_chunks, size=sum(map(len, nonempty_chunks)))

    def get_range(self) -> BatchRange:
        return BatchRange.merge([chunk.get_range(self.store) for chunk in self.chunks])

    def read_batches(self) -> list[Baskets]:
        basket_ids = concat_basket_ids(self.chunks)
        return [records.to_baskets() for records in read_in_batches(self.store, basket_ids)]


def read_in_batches(store: StoreView, basket_ids: Int64Array) -> Iterator[RecordBatch]:
    for start in range(0, len(basket_ids), _MAX_READ_ROWS):
        yield store.take(basket_ids[start : start + _MAX_READ_ROWS])


def concat_basket_ids(chunks: Iterable[RowChunk]) -> Int64Array:
    id_arrays = [chunk.basket_ids for chunk in chunks]
    if len(id_arrays) <= 1:
        return id_arrays[0] if id_arrays else NO_BASKET_IDS
    return np.concatenate(id_arrays)


def _sort_ids(basket_ids: Int64Array) -> tuple[Int64Array, Int64Array | None]:
    """Returns the ids sorted and, unless they ascend strictly, the index of each in that order."""
    if (basket_ids[1:] > basket_ids[:-1]).all():
        return basket_ids, None
    order = np.argsort(basket_ids, kind="stable")
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    return basket_ids[order], inverse


def _merge_into_tail(segments: Sequence[Segment], segment: Segment) -> tuple[int, Segment]:
    """Merges `segment` with the last of `segments` while those are small and of similar size.

    Returns how many of `segments` are left unmerged, and the segment that follows them.
    """
    kept_count = len(segments)
    size = segment.nbytes
    while kept_count:
        last_size = segments[kept_count - 1].nbytes
        if last_size > 2 * size or last_size + size > _MAX_MERGED_SEGMENT_BYTES:
            break
        kept_count -= 1
        size += last_size
    if kept_count == len(segments):
        return kept_count, segment
    merged = [*segments[kept_count:], segment]
    records = RecordBatch.concat([part.records for part in merged])
    return kept_count, Segment.from_ids(
        records, np.concatenate([part.basket_ids for part in merged])
    )
