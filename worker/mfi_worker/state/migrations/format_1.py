"""State format 1, which release 0.1.0 wrote, and its migration to format 2.

Users have stored these structs, so their fields and the stored names must never change.
"""

import re
from collections.abc import Iterable, Iterator
from copy import replace

import msgspec
from msgspec import field

from mfi_worker.model.keys import format_key
from mfi_worker.model.pipeline_config import (
    KAFKA_KEY,
    Count,
    ExtractionConfig,
    PositiveCount,
    StateStruct,
    Timestamp,
    WindowSize,
    WindowUnit,
)
from mfi_worker.model.published import PublishedChanges
from mfi_worker.model.records import MIN_TIMESTAMP, EncodedColumn, Key
from mfi_worker.state.columns import (
    PackedBaskets,
    PackedLandmark,
    PackedRecords,
    pack_column,
    unpack_column,
)
from mfi_worker.state.migrations import format_2
from mfi_worker.state.schema import ChangelogEntry

_STRING_SETTINGS = ("items", "filter", "time", "basket_by", "window_by")
_LIST_SETTINGS = ("fields", "include", "exclude")
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


class _StoredConfig(StateStruct):
    unit: WindowUnit
    size: Count
    slide: PositiveCount
    grace_ms: Count = field(name="grace")
    max_wait_ms: Count | None = field(name="max_wait")
    has_sessions: bool = field(name="grouped")
    session_gap_ms: PositiveCount | None = field(name="basket_gap")
    bucket_ms: PositiveCount | None = field(name="basket_every")
    max_open_sessions: PositiveCount = field(name="max_open_baskets")
    max_keys: PositiveCount
    key_ttl_ms: Count = field(name="key_expiry")
    remine_size: WindowSize | None = field(name="horizon")
    values_by_flag: dict[str, str] = field(name="meaning")


class _StoredOpenSession(StateStruct, array_like=True, gc=False):
    items: set[str]
    positions: list[Count]
    timestamp: Timestamp
    deadline: Timestamp
    serial: Count


class _StoredLandmark(StateStruct):
    distinct: PackedRecords
    """The `timestamps` column holds how often each basket has occurred."""
    min_timestamp: Timestamp = field(name="first_time")
    max_timestamp: Timestamp = field(name="last_time")
    position_bounds: list[Count] = field(name="origins")


class _StoredKey(StateStruct, array_like=True):
    key: Key
    sequence: Count
    remine_sequence: Count
    basket_count: Count
    remined_basket_count: Count
    last_seen_ms: Count
    time_bounds: tuple[Timestamp, Timestamp] | None
    is_closed: bool
    window: list[PackedRecords]
    remine_range: list[PackedRecords]
    landmark: _StoredLandmark | None


class _StoredSnapshot(StateStruct, tag="snapshot"):
    config: _StoredConfig = field(name="shape")
    topic_id: str | None
    offsets: dict[Count, Count] = field(name="positions")
    initial_invalid_count: Count | None = field(name="unreadable")
    clock_ms: Count = field(name="clock")
    keys: list[_StoredKey] = field(name="lanes")
    evicted_sequences: dict[str, tuple[Count, Count]] = field(name="retired")
    unreported_keys: list[tuple[Key, Count]] = field(name="unreported")
    stream_time_ms: Timestamp = field(name="stream_time")
    next_end_ms: Timestamp = field(name="next_end")
    unreported_baskets: list[tuple[Count, PackedRecords]] = field(name="fresh")
    reported_baskets: list[PackedRecords] = field(name="held")
    open_sessions: list[tuple[Key, str | None, Timestamp, _StoredOpenSession]] = field(
        name="open_baskets"
    )
    session_time_ms: Timestamp = field(name="event_time")
    session_record_count: Count = field(name="event_serial")


class _StoredBatch(StateStruct, tag="step"):
    clock_ms: Count = field(name="clock")
    records: PackedRecords | None = field(name="events", default=None)
    offsets: dict[Count, Count] = field(name="positions", default_factory=dict)
    initial_invalid_count: Count | None = field(name="unreadable", default=None)
    idle_advance_ms: Count = field(name="quiet", default=0)
    remined_keys: list[tuple[Key, Count]] = field(name="remined", default_factory=list)


_StoredEntry = _StoredSnapshot | _StoredBatch | PublishedChanges

_DECODER: msgspec.msgpack.Decoder[_StoredEntry] = msgspec.msgpack.Decoder(_StoredEntry)


def decode_entries(payloads: Iterable[bytes]) -> Iterator[ChangelogEntry]:
    migration = None
    for entry in map(_DECODER.decode, payloads):
        if isinstance(entry, _StoredSnapshot):
            migration = _Migration(entry.config)
            yield format_2.migrate_entry(migration.migrate_snapshot(entry))
        elif migration is None:
            raise ValueError("the changelog does not start with a snapshot")
        elif isinstance(entry, _StoredBatch):
            yield format_2.migrate_entry(migration.migrate_batch(entry))
        else:
            yield entry


class _Migration:
    def __init__(self, config: _StoredConfig) -> None:
        self._config = config
        self._renames_keys = config.values_by_flag.get("--window-by") == KAFKA_KEY
        self._renames_session_ids = config.values_by_flag.get("--basket-by") == KAFKA_KEY

    def migrate_batch(self, stored: _StoredBatch) -> format_2.StoredBatch:
        """Format 1 had no watermark, and derived the timers from the stored settings."""
        config = self._config
        early_trigger_cutoff_ms = MIN_TIMESTAMP
        if (max_wait_ms := config.max_wait_ms) is not None:
            if "--window-by" in config.values_by_flag:
                max_wait_ms = min(max_wait_ms, config.key_ttl_ms)
            early_trigger_cutoff_ms = stored.clock_ms - max_wait_ms
        return format_2.StoredBatch(
            clock_ms=stored.clock_ms,
            totals=None,
            records=stored.records and self._migrate_records(stored.records),
            offsets=stored.offsets,
            initial_invalid_count=stored.initial_invalid_count,
            idle_advance_ms=stored.idle_advance_ms,
            early_trigger_cutoff_ms=early_trigger_cutoff_ms,
            key_ttl_cutoff_ms=stored.clock_ms - config.key_ttl_ms,
            remined_keys=[(self._migrate_key(key), count) for key, count in stored.remined_keys],
        )

    def migrate_snapshot(self, stored: _StoredSnapshot) -> format_2.StoredSnapshot:
        sessions = format_2.StoredSessions(
            stream_time_ms=stored.session_time_ms,
            record_count=stored.session_record_count,
            open_sessions=[self._migrate_session(*session) for session in stored.open_sessions],
            current_generation=[],
            previous_generation=[],
            generation_start_ms=MIN_TIMESTAMP,
            forgotten_until_ms=MIN_TIMESTAMP,
        )
        time_windows = format_2.StoredTimeWindows(
            stream_time_ms=stored.stream_time_ms,
            next_end_ms=stored.next_end_ms,
            idle_view_end_ms=MIN_TIMESTAMP,
            unreported_baskets=[
                (clock_ms, self._migrate_records(records))
                for clock_ms, records in stored.unreported_baskets
            ],
            reported_baskets=list(map(self._migrate_records, stored.reported_baskets)),
        )
        return format_2.StoredSnapshot(
            config=self._migrate_config(),
            topic_id=stored.topic_id,
            offsets=stored.offsets,
            initial_invalid_count=stored.initial_invalid_count,
            clock_ms=stored.clock_ms,
            watermark_ms=MIN_TIMESTAMP,
            idle_duration_ms=0,
            reorder_buffer=[],
            sessions=sessions,
            keys=list(map(self._migrate_key_state, stored.keys)),
            evicted_sequences={
                self._migrate_key(key) or "": sequences
                for key, sequences in stored.evicted_sequences.items()
            },
            unreported_keys=[
                (self._migrate_key(key), clock_ms) for key, clock_ms in stored.unreported_keys
            ],
            time_windows=time_windows,
        )

    def _migrate_config(self) -> format_2.StoredConfig:
        config = self._config
        values = {
            flag.removeprefix("--").replace("-", "_"): value
            for flag, value in config.values_by_flag.items()
        }
        # `unit` and `size` hold the same as this one.
        values.pop("window", None)
        lists = {
            name: values[name].split(", ") if name in values else [] for name in _LIST_SETTINGS
        }
        typed_values = {"basket_every": config.bucket_ms, "time_zone": None}
        extraction = dict.fromkeys(_STRING_SETTINGS) | values | lists | typed_values
        return format_2.StoredConfig(
            extraction=msgspec.convert(extraction, ExtractionConfig),
            unit=config.unit,
            size=config.size,
            slide=config.slide,
            grace_ms=config.grace_ms,
            session_gap_ms=config.session_gap_ms,
            max_open_sessions=config.max_open_sessions,
            max_keys=config.max_keys,
            remine_size=config.remine_size,
            reopens_sessions=True,
        )

    def _migrate_session(
        self, key: Key, session_id: str | None, bucket: int, stored: _StoredOpenSession
    ) -> format_2.StoredOpenSession:
        if session_id and self._renames_session_ids:
            session_id = _rename_kafka_key(session_id)
        return format_2.StoredOpenSession(
            key=self._migrate_key(key),
            session_id=session_id,
            bucket=bucket,
            items=stored.items,
            positions=stored.positions,
            min_timestamp=stored.timestamp,
            max_timestamp=stored.timestamp,
            deadline=stored.deadline,
            serial=stored.serial,
        )

    def _migrate_key_state(self, stored: _StoredKey) -> format_2.StoredKey:
        window: list[PackedRecords] | PackedLandmark = stored.window
        if landmark := stored.landmark:
            window = PackedLandmark(
                distinct=landmark.distinct.baskets,
                weights=landmark.distinct.timestamps,
                min_timestamp=landmark.min_timestamp,
                max_timestamp=landmark.max_timestamp,
                position_bounds=landmark.position_bounds,
                checksum=None,
            )
        return format_2.StoredKey(
            key=self._migrate_key(stored.key),
            sequence=stored.sequence,
            remine_sequence=stored.remine_sequence,
            basket_count=stored.basket_count,
            remined_basket_count=stored.remined_basket_count,
            last_seen_ms=stored.last_seen_ms,
            time_bounds=stored.time_bounds,
            is_closed=stored.is_closed,
            view_end_ms=stored.time_bounds[1] if stored.time_bounds else MIN_TIMESTAMP,
            window=window,
            remine_range=stored.remine_range,
        )

    def _migrate_key(self, key: Key) -> Key:
        return _rename_kafka_key(key) if key and self._renames_keys else key

    def _migrate_records(self, records: PackedRecords) -> PackedRecords:
        if self._renames_keys and records.keys:
            records = replace(records, keys=_rename_column(records.keys))
        if self._renames_session_ids and records.session_ids:
            records = replace(records, session_ids=_rename_column(records.session_ids))
        return records


def _rename_kafka_key(name: str) -> str:
    """Returns the current name of a Kafka key. Format 1 wrote non-UTF-8 bytes as `\\xNN`."""
    return format_key(
        _ESCAPED_BYTE.sub(lambda match: bytes.fromhex(match[1].decode()), name.encode())
    )


def _rename_column(packed: PackedBaskets) -> PackedBaskets:
    names = unpack_column(packed).to_strings()
    new_names = {name: _rename_kafka_key(name) for name in set(names)}
    return pack_column(EncodedColumn.from_strings(list(map(new_names.__getitem__, names))))
