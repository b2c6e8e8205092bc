"""State format 2, which release 0.2.0 wrote, and its migration to the current format.

Users have stored these structs, so their fields and the stored names must never change.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from itertools import chain, pairwise

import msgspec
import numpy as np
from msgspec import field

from mfi_core import Baskets, starts_from_sizes
from mfi_worker.model.pipeline_config import (
    Count,
    ExtractionConfig,
    PipelineConfig,
    PositiveCount,
    StateStruct,
    Timestamp,
    WindowSize,
    WindowUnit,
)
from mfi_worker.model.published import PublishedState
from mfi_worker.model.records import (
    MAX_TIMESTAMP,
    MIN_TIMESTAMP,
    UNLIMITED,
    EncodedColumn,
    Int64Array,
    Key,
    RecordBatch,
)
from mfi_worker.state.columns import (
    PackedIntegers,
    PackedLandmark,
    PackedRecords,
    unpack_integers,
    unpack_landmark,
    unpack_records,
)
from mfi_worker.state.schema import AppliedBatch, ChangelogEntry
from mfi_worker.stream.basket_store import NO_BASKET_IDS, Segment
from mfi_worker.stream.micro_batch import BatchTotals, MicroBatch
from mfi_worker.stream.snapshot import (
    ClosedSessions,
    KeySnapshot,
    OpenSessions,
    SessionSnapshot,
    Snapshot,
    TimeWindowSnapshot,
    WindowMetadata,
)

ClosedSession = tuple[Key, str | None, Timestamp, Timestamp, Timestamp]
"""Its key, id and bucket, and the start and end of its interval."""
StoredChunks = Sequence[PackedRecords | None]
"""None stands for the next chunk of the snapshot's `pooled_chunks`."""


class StoredConfig(StateStruct):
    extraction: ExtractionConfig = field(name="meaning")
    unit: WindowUnit
    size: Count
    slide: PositiveCount
    grace_ms: Count = field(name="grace")
    session_gap_ms: PositiveCount | None = field(name="basket_gap")
    max_open_sessions: PositiveCount = field(name="max_open_baskets")
    max_keys: PositiveCount
    remine_size: WindowSize | None = field(name="horizon")
    reopens_sessions: bool = field(name="reopens_baskets")
    baseline_size: WindowSize | None = field(name="baseline", default=None)


class StoredOpenSession(StateStruct, array_like=True, gc=False):
    key: Key
    session_id: str | None
    bucket: Timestamp
    items: set[str]
    positions: list[Count]
    min_timestamp: Timestamp
    max_timestamp: Timestamp
    deadline: Timestamp
    serial: Count


class StoredSessions(StateStruct):
    stream_time_ms: Timestamp = field(name="time")
    record_count: Count = field(name="serial")
    open_sessions: list[StoredOpenSession] = field(name="open")
    current_generation: list[ClosedSession] = field(name="closed_lately")
    previous_generation: list[ClosedSession] = field(name="closed_before")
    generation_start_ms: Timestamp = field(name="lately_since")
    forgotten_until_ms: Timestamp = field(name="forgotten_until")


class StoredTimeWindows(StateStruct):
    stream_time_ms: Timestamp = field(name="stream_time")
    next_end_ms: Timestamp = field(name="next_end")
    idle_view_end_ms: Timestamp = field(name="view_end")
    unreported_baskets: list[tuple[Count, PackedRecords]] = field(name="fresh")
    reported_baskets: list[PackedRecords] = field(name="held")


class StoredKey(StateStruct, array_like=True):
    key: Key
    sequence: Count
    remine_sequence: Count
    basket_count: Count
    remined_basket_count: Count
    last_seen_ms: Count
    time_bounds: tuple[Timestamp, Timestamp] | None
    is_closed: bool
    view_end_ms: Timestamp
    window: StoredChunks | PackedLandmark
    remine_range: StoredChunks
    baseline: StoredChunks = field(default_factory=list)


class StoredSnapshot(StateStruct, tag="snapshot"):
    config: StoredConfig = field(name="spec")
    topic_id: str | None
    offsets: dict[Count, Count] = field(name="positions")
    initial_invalid_count: Count | None = field(name="unreadable")
    clock_ms: Count = field(name="clock")
    watermark_ms: Timestamp = field(name="believed")
    idle_duration_ms: Count = field(name="silence")
    reorder_buffer: list[PackedRecords] = field(name="waiting")
    sessions: StoredSessions = field(name="grouping")
    keys: list[StoredKey] = field(name="lanes")
    evicted_sequences: dict[str, tuple[Count, Count]] = field(name="retired")
    unreported_keys: list[tuple[Key, Count]] = field(name="unreported")
    time_windows: StoredTimeWindows
    pooled_chunks: list[tuple[PackedRecords, PackedIntegers]] = field(
        name="pooled", default_factory=list
    )
    """The keys' small chunks, many joined into one batch, with their sizes."""


class StoredTotals(StateStruct):
    basket_count: Count = field(name="admitted")
    invalid_count: Count = field(name="refused")
    sequences: list[tuple[Key, Count]]
    remine_sequences: list[Count]


class StoredBatch(StateStruct, tag="step", omit_defaults=True):
    clock_ms: Count = field(name="clock")
    totals: StoredTotals | None
    records: PackedRecords | None = field(name="events", default=None)
    offsets: dict[Count, Count] = field(name="positions", default_factory=dict)
    initial_invalid_count: Count | None = field(name="unreadable", default=None)
    record_watermarks: PackedIntegers | None = field(name="reached", default=None)
    release_until_ms: Timestamp = field(name="release", default=MAX_TIMESTAMP)
    watermark_ms: Timestamp = field(name="believed", default=MAX_TIMESTAMP)
    idle_duration_ms: Count = field(name="silence", default=0)
    idle_advance_ms: Count = field(name="quiet", default=0)
    early_trigger_cutoff_ms: Timestamp = field(name="overdue", default=MIN_TIMESTAMP)
    view_time_ms: Timestamp | None = field(name="view", default=None)
    key_ttl_cutoff_ms: Timestamp = field(name="stale", default=MIN_TIMESTAMP)
    remined_keys: list[tuple[Key, Count]] = field(name="remined", default_factory=list)
    rebuilt_keys: list[Key] = field(name="rebuilt", default_factory=list)
    max_early_results: PositiveCount = field(name="most_early", default=UNLIMITED)


StoredEntry = StoredSnapshot | StoredBatch | PublishedState

_DECODER: msgspec.msgpack.Decoder[StoredEntry] = msgspec.msgpack.Decoder(StoredEntry)


def decode_entries(payloads: Iterable[bytes]) -> Iterator[ChangelogEntry]:
    return map(migrate_entry, map(_DECODER.decode, payloads))


def migrate_entry(entry: StoredEntry) -> ChangelogEntry:
    if isinstance(entry, StoredSnapshot):
        return _migrate_snapshot(entry)
    return _migrate_batch(entry) if isinstance(entry, StoredBatch) else entry


def _migrate_batch(stored: StoredBatch) -> AppliedBatch:
    fields = msgspec.structs.asdict(stored)
    del fields["totals"]
    if stored.records:
        fields["records"] = unpack_records(stored.records)
    if stored.record_watermarks:
        fields["record_watermarks"] = unpack_integers(stored.record_watermarks)
    totals = BatchTotals(**msgspec.structs.asdict(stored.totals)) if stored.totals else None
    return AppliedBatch(MicroBatch(**fields), totals)


def _migrate_snapshot(stored: StoredSnapshot) -> Snapshot:
    config = PipelineConfig(**msgspec.structs.asdict(stored.config))
    store = _StoreBuilder(stored.pooled_chunks)
    keys = [_migrate_key(key, store) for key in stored.keys]
    store.require_pool_consumed()
    windows = stored.time_windows
    time_windows = TimeWindowSnapshot(
        windows.stream_time_ms,
        windows.next_end_ms,
        windows.idle_view_end_ms,
        [(clock_ms, store.add_chunks([chunk])) for clock_ms, chunk in windows.unreported_baskets],
        store.add_chunks(windows.reported_baskets),
    )
    return Snapshot(
        config=config,
        topic_id=stored.topic_id,
        offsets=stored.offsets,
        initial_invalid_count=stored.initial_invalid_count,
        clock_ms=stored.clock_ms,
        watermark_ms=stored.watermark_ms,
        idle_duration_ms=stored.idle_duration_ms,
        reorder_buffer=list(map(unpack_records, stored.reorder_buffer)),
        sessions=_migrate_sessions(stored.sessions),
        segments=store.build_segments(),
        keys=keys,
        evicted_sequences=stored.evicted_sequences,
        unreported_keys=stored.unreported_keys,
        time_windows=time_windows,
    )


def _migrate_key(stored: StoredKey, store: _StoreBuilder) -> KeySnapshot:
    metadata = {name: getattr(stored, name) for name in WindowMetadata.__struct_fields__}
    landmark = None
    window = NO_BASKET_IDS
    if isinstance(stored.window, PackedLandmark):
        landmark = unpack_landmark(stored.window)
    else:
        window = store.add_chunks(stored.window, stored.key)
    remine_range = store.add_chunks(stored.remine_range, stored.key)
    baseline = store.add_chunks(stored.baseline, stored.key)
    return KeySnapshot(
        stored.key, WindowMetadata(**metadata), window, remine_range, baseline, landmark
    )


def _migrate_sessions(stored: StoredSessions) -> SessionSnapshot:
    return SessionSnapshot(
        stored.stream_time_ms,
        stored.record_count,
        _migrate_open_sessions(stored.open_sessions),
        _migrate_closed_sessions(stored),
        stored.generation_start_ms,
        stored.forgotten_until_ms,
    )


def _migrate_open_sessions(sessions: list[StoredOpenSession]) -> OpenSessions | None:
    if not sessions:
        return None

    def get_column(name: str) -> Int64Array:
        return np.array([getattr(session, name) for session in sessions], np.int64)

    baskets = Baskets.from_lists([session.items for session in sessions])
    position_lists = [session.positions for session in sessions]
    records = RecordBatch(
        baskets.starts,
        EncodedColumn(baskets.labels, baskets.items),
        get_column("max_timestamp"),
        np.fromiter(chain.from_iterable(position_lists), np.int64),
        starts_from_sizes(np.fromiter(map(len, position_lists), np.int64)),
        _encode_names([session.key for session in sessions]),
        _encode_names([session.session_id for session in sessions]),
    )
    return OpenSessions(
        records, *map(get_column, ("bucket", "min_timestamp", "deadline", "serial"))
    )


def _migrate_closed_sessions(stored: StoredSessions) -> ClosedSessions | None:
    # A name that is in both generations keeps only its later session.
    rows_by_name = {
        session[:3]: (*session, age)
        for age, generation in ((1, stored.previous_generation), (0, stored.current_generation))
        for session in generation
    }
    if not rows_by_name:
        return None
    keys, session_ids, *numbers = zip(*rows_by_name.values(), strict=True)
    return ClosedSessions(
        _encode_names(keys), _encode_names(session_ids), *np.array(numbers, np.int64)
    )


def _encode_names(names: Sequence[str | None]) -> EncodedColumn | None:
    """Returns None for a column that is not in use."""
    present_names = [name for name in names if name is not None]
    if 0 < len(present_names) < len(names):
        raise ValueError("only some sessions have a key or an id")
    return EncodedColumn.from_strings(present_names) if present_names else None


class _StoreBuilder:
    """Format 2 stored each selection's baskets inline, and those of a window without their key."""

    _MAX_SEGMENT_ROWS = 8192

    def __init__(self, pooled_chunks: list[tuple[PackedRecords, PackedIntegers]]) -> None:
        self._pooled_chunks = chain.from_iterable(_split_pool(*pool) for pool in pooled_chunks)
        self._segments: list[Segment] = []
        self._next_id = 0
        # The chunks of the next segment, and the key of each of their rows.
        self._chunks: list[RecordBatch] = []
        self._keys: list[str | None] = []

    def add_chunks(self, chunks: StoredChunks, key: Key = None) -> Int64Array:
        """Returns the ids of their baskets. `key` is for chunks that have no column of keys."""
        first_id = self._next_id
        for packed in chunks:
            records = unpack_records(packed) if packed else next(self._pooled_chunks, None)
            if records is None:
                raise ValueError("a window's pooled chunk is missing")
            if key is not None and records.keys is not None:
                raise ValueError("a window's chunk has keys")
            self._keys += records.keys.to_strings() if records.keys else [key] * len(records)
            self._chunks.append(replace(records, keys=None))
            self._next_id += len(records)
            if len(self._keys) >= self._MAX_SEGMENT_ROWS:
                self._flush_segment()
        return np.arange(first_id, self._next_id)

    def require_pool_consumed(self) -> None:
        if next(self._pooled_chunks, None) is not None:
            raise ValueError("a pooled chunk belongs to no window")

    def build_segments(self) -> list[Segment]:
        self._flush_segment()
        return self._segments

    def _flush_segment(self) -> None:
        if self._keys:
            records = replace(RecordBatch.concat(self._chunks), keys=_encode_names(self._keys))
            self._segments.append(Segment(records, self._next_id - len(records)))
        self._chunks = []
        self._keys = []


def _split_pool(packed: PackedRecords, packed_sizes: PackedIntegers) -> Iterator[RecordBatch]:
    records = unpack_records(packed)
    sizes = unpack_integers(packed_sizes)
    if ((sizes < 1) | (sizes > len(records))).any() or sizes.sum() != len(records):
        raise ValueError("the sizes of the pooled chunks do not add up")
    for start, end in pairwise(starts_from_sizes(sizes).tolist()):
        yield records.slice_rows(start, end)
