"""Session windows, which aggregate records into baskets.

A session is named by its window key, its `--basket-by` id and its `--basket-every` bucket. It
closes when stream time passes its deadline: `--basket-gap` after its last record, or the grace
period after its bucket's end. Deadlines are in stream time, so a backlog gives the same baskets as
the live stream. A basket's timestamp is that of its latest record, or the start of its bucket.

Closed sessions are remembered for two generations, so that a straggling record is late instead of
a second basket. A generation spans at least a session's lifetime and `MIN_GENERATION_SIZE`
sessions.
"""

import numpy as np

from mfi_core import CsrArray, ItemDictionary, starts_from_sizes
from mfi_worker.model.invalid_records import MAX_BASKET_ITEMS, InvalidReason, InvalidRecord
from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.records import (
    MAX_TIMESTAMP,
    MIN_TIMESTAMP,
    Dictionaries,
    EncodedColumn,
    Int64Array,
    RecordBatch,
    UInt32Array,
)
from mfi_worker.stream import session_table
from mfi_worker.stream.session_table import SessionInput, SessionRules, SessionTable, StructArray
from mfi_worker.stream.snapshot import ClosedSessions, OpenSessions, SessionSnapshot
from mfi_worker.stream.window_assigner import create_window_assigner

MIN_GENERATION_SIZE = 25_000

_NAME = np.dtype([("key", np.uint32), ("session_id", np.uint32), ("bucket", np.int64)])
_FIRST_GENERATION = 2
"""So that the generation before it is not 0, which marks a name with no closed session."""
_REJECTIONS: dict[int, tuple[InvalidReason, str]] = {
    session_table.BUCKET_CLOSED: ("late", "its --basket-every bucket has closed; see --grace"),
    session_table.SESSION_CLOSED: ("late", "its basket has closed; see --basket-gap and --grace"),
    session_table.SESSION_FORGOTTEN: (
        "late",
        "it is so far behind the stream that its basket may have closed",
    ),
    session_table.TOO_MANY_ITEMS: (
        "too_large",
        f"its basket would pass {MAX_BASKET_ITEMS:,} items",
    ),
    session_table.TOO_MANY_SESSIONS: (
        "too_many_keys",
        "{open_count:,} baskets are open; see --max-open-baskets",
    ),
}


class SessionAggregator:
    """It frees no memory itself. The pipeline periodically rebuilds it from its snapshot."""

    def __init__(
        self, config: PipelineConfig, snapshot: SessionSnapshot, dictionaries: Dictionaries
    ) -> None:
        self._config = config
        self._dictionaries = dictionaries
        bucket_ms = config.extraction.basket_every
        self._bucket_assigner = None
        if bucket_ms:
            time_zone = config.extraction.time_zone
            self._bucket_assigner = create_window_assigner(bucket_ms, bucket_ms, time_zone)
        self._rules = SessionRules(
            gap_ms=config.session_gap_ms or MAX_TIMESTAMP,
            has_buckets=bool(bucket_ms),
            lifetime_ms=config.session_lifetime_ms,
            max_open_sessions=config.max_open_sessions,
            max_items=MAX_BASKET_ITEMS,
            remembers_closed=not config.reopens_sessions,
            min_generation_size=MIN_GENERATION_SIZE,
        )
        self._names = ItemDictionary()
        """Numbers the `_NAME` structs, as bytes."""
        self._table = SessionTable(
            sessions=np.zeros(0, session_table.SESSION),
            buckets=np.zeros(0, np.int64),
            deadlines=np.zeros(0, session_table.DEADLINE),
            arena=np.zeros(0, np.int64),
            item_stamps=np.zeros(0, np.int64),
            totals=np.zeros(1, session_table.TOTALS),
            closed=np.zeros(0, session_table.CLOSED),
            rejected=np.zeros(0, session_table.REJECTED),
        )
        self._totals = self._table.totals[0]
        self._totals["stream_time"] = snapshot.stream_time_ms
        self._totals["record_count"] = snapshot.record_count
        self._totals["generation"] = _FIRST_GENERATION
        self._totals["generation_start"] = snapshot.generation_start_ms
        self._totals["forgotten_until"] = snapshot.forgotten_until_ms
        self._totals["closed_until"] = MIN_TIMESTAMP
        if snapshot.closed_sessions:
            self._restore_closed(snapshot.closed_sessions)
        if snapshot.open_sessions:
            self._restore_open(snapshot.open_sessions)

    def __len__(self) -> int:
        """Returns the number of open sessions."""
        return int(self._totals["open_count"])

    @property
    def nbytes(self) -> int:
        return self._names.nbytes + sum(array.nbytes for array in self._table)

    @property
    def stream_time_ms(self) -> int:
        return int(self._totals["stream_time"])

    @property
    def time_to_next_deadline_ms(self) -> int:
        """A lower bound on how far stream time must advance before a session closes."""
        if not len(self):
            return MAX_TIMESTAMP
        return int(self._table.deadlines[0]["deadline"]) - self.stream_time_ms

    @property
    def output_watermark_ms(self) -> int:
        """In an ordered stream, no open or future session gives a basket earlier than this."""
        assigner = self._bucket_assigner
        if assigner is None:
            return self.stream_time_ms - self._rules.gap_ms
        open_end_ms = assigner.get_end_after(self.stream_time_ms - self._config.grace_ms)
        return min(assigner.get_start(open_end_ms), self.stream_time_ms - self._rules.lifetime_ms)

    def add_records(
        self, records: RecordBatch, invalid_records: list[InvalidRecord]
    ) -> RecordBatch | None:
        """Returns the baskets that `records` close, in order. Appends to `invalid_records`."""
        if not records:
            return None
        session_input = self._build_input(records.encode_with(self._dictionaries))
        if self._may_reach_limit(session_input, records):
            session_input.is_in_order[:] = False
        self._reserve(len(records))
        row = 0
        while row < len(records):
            row = session_table.add_records(self._table, self._rules, session_input, row)
            if row < len(records):
                self._reserve_arena(2 * len(self._table.arena) + 1024)
        self._totals["record_count"] += len(records)
        for row, cause, open_count in self._table.rejected[
            : self._totals["rejected_count"]
        ].tolist():
            reason, detail = _REJECTIONS[cause]
            position = int(records.positions[row])
            invalid_records.append(
                InvalidRecord(position, reason, detail.format(open_count=open_count))
            )
        self._totals["rejected_count"] = 0
        if records.max_timestamp > self.stream_time_ms:
            return self.advance_time(records.max_timestamp)
        return self._pop_output()

    def advance_time(self, timestamp: int) -> RecordBatch | None:
        """Sets stream time, and returns the baskets that this closes."""
        self._totals["stream_time"] = timestamp
        return self._close_until(timestamp, timestamp)

    def close_idle_sessions(self, idle_advance_ms: int, watermark_ms: int) -> RecordBatch | None:
        """Returns the baskets that would close if stream time advanced by `idle_advance_ms`.

        If no session stays open, stream time returns to `watermark_ms`: the idle input may have
        released records that are past it.
        """
        stream_time_ms = min(self.stream_time_ms, watermark_ms)
        baskets = self._close_until(self.stream_time_ms + idle_advance_ms, stream_time_ms)
        if not len(self):
            self._totals["stream_time"] = stream_time_ms
        return baskets

    def close_all_sessions(self) -> RecordBatch | None:
        return self.close_idle_sessions(2 * MAX_TIMESTAMP, MAX_TIMESTAMP)

    def take_snapshot(self) -> SessionSnapshot:
        return SessionSnapshot(
            self.stream_time_ms,
            int(self._totals["record_count"]),
            self._snapshot_open(),
            self._snapshot_closed(),
            int(self._totals["generation_start"]),
            int(self._totals["forgotten_until"]),
        )

    def _build_input(self, records: RecordBatch) -> SessionInput:
        timestamps = records.timestamps
        stream_times = np.maximum.accumulate(np.maximum(timestamps, self.stream_time_ms))
        if self._bucket_assigner:
            bucket_ends = self._bucket_assigner.get_ends_after(timestamps)
            buckets = self._bucket_assigner.get_starts(bucket_ends)
            deadlines = bucket_ends + self._config.grace_ms
            is_in_order = deadlines > stream_times
        else:
            buckets = np.zeros(len(records), np.int64)
            deadlines = stream_times + self._rules.gap_ms
            is_in_order = timestamps == stream_times
        return SessionInput(
            self._encode_names(records.keys, records.session_ids, buckets),
            timestamps,
            stream_times,
            deadlines,
            is_in_order & (timestamps >= self._totals["closed_until"]),
            records.positions,
            records.item_starts,
            records.items.ids,
        )

    def _may_reach_limit(self, session_input: SessionInput, records: RecordBatch) -> bool:
        """Whether the batch may reach the limit on a session's items, or on open sessions.

        Deadlines are then checked at every record, and not only where one does not extend a
        session in order. That decides when a generation ends, so a replay depends on this rule.
        """
        names = session_input.names
        sessions = self._table.sessions
        max_item_count = int((sessions["item_count"][names] * sessions["is_open"][names]).max())
        if max_item_count + len(records.items.ids) > self._rules.max_items:
            added_count = int(np.bincount(names - names.min(), records.item_counts).max())
            if max_item_count + added_count > self._rules.max_items:
                distinct_count = len(records.items.compact().labels)
                if max_item_count + distinct_count > self._rules.max_items:
                    return True
        free_count = self._rules.max_open_sessions - len(self)
        if len(records) <= free_count:
            return False
        order = np.argsort(names, kind="stable")
        earlier_rows = order[:-1]
        later_rows = order[1:]
        extends_session = (
            (names[earlier_rows] == names[later_rows])
            & session_input.is_in_order[earlier_rows]
            & session_input.is_in_order[later_rows]
            & (session_input.deadlines[earlier_rows] > session_input.stream_times[later_rows])
        )
        return bool(len(records) - np.count_nonzero(extends_session) > free_count)

    def _encode_names(
        self, keys: EncodedColumn | None, session_ids: EncodedColumn | None, buckets: Int64Array
    ) -> UInt32Array:
        """Returns each row's name id, for which the table then has a row."""
        names = np.zeros(len(buckets), _NAME)
        names["bucket"] = buckets
        if keys is not None:
            names["key"] = keys.encode_with(self._dictionaries.keys).ids
        if session_ids is not None:
            names["session_id"] = session_ids.encode_with(self._dictionaries.session_ids).ids
        name_starts = np.arange(0, names.nbytes + 1, _NAME.itemsize)
        name_ids = self._names.add(CsrArray(name_starts, names.view(np.uint8)))
        self._table = self._table._replace(
            sessions=_ensure_capacity(self._table.sessions, len(self._names)),
            buckets=_ensure_capacity(self._table.buckets, len(self._names)),
        )
        self._table.buckets[name_ids] = buckets
        return name_ids

    def _decode_names(
        self, name_ids: Int64Array
    ) -> tuple[EncodedColumn | None, EncodedColumn | None]:
        """Returns the keys and the session ids."""
        names = self._names.labels.utf8.values.view(_NAME)[name_ids]
        keys = None
        if self._config.is_keyed:
            keys = EncodedColumn(self._dictionaries.keys, names["key"].copy())
        session_ids = None
        if self._config.extraction.basket_by is not None:
            session_ids = EncodedColumn(self._dictionaries.session_ids, names["session_id"].copy())
        return keys, session_ids

    def _reserve(self, record_count: int) -> None:
        """Sizes the arrays for `record_count` more records, and for every session to close."""
        table = self._table
        session_count = len(self) + record_count
        self._table = table._replace(
            deadlines=_ensure_capacity(table.deadlines, session_count),
            item_stamps=_ensure_capacity(table.item_stamps, len(self._dictionaries.items)),
            closed=_ensure_capacity(table.closed, session_count),
            rejected=_ensure_capacity(table.rejected, record_count),
        )

    def _reserve_arena(self, size: int) -> None:
        self._table = self._table._replace(arena=_ensure_capacity(self._table.arena, size))

    def _close_until(self, until_ms: int, stream_time_ms: int) -> RecordBatch | None:
        if len(self):
            session_table.close_sessions(self._table, self._rules, until_ms, stream_time_ms)
        return self._pop_output()

    def _pop_output(self, with_session_ids: bool = False) -> RecordBatch | None:
        """Returns the sessions that the kernels have listed, as baskets, and clears the list."""
        output = self._table.closed[: self._totals["closed_count"]]
        if not len(output):
            return None
        self._totals["closed_count"] = 0
        item_starts, item_ids = self._gather(output["item_start"], output["item_count"])
        position_starts, positions = self._gather(
            output["position_start"], output["position_count"]
        )
        keys, session_ids = self._decode_names(output["name"])
        return RecordBatch(
            item_starts,
            EncodedColumn(self._dictionaries.items, item_ids.astype(np.uint32)),
            output["timestamp"].copy(),
            positions,
            position_starts,
            keys,
            session_ids if with_session_ids else None,
        )

    def _gather(self, region_starts: Int64Array, region_sizes: Int64Array) -> CsrArray:
        row_starts = starts_from_sizes(region_sizes)
        values = session_table.gather_regions(self._table.arena, region_starts.copy(), row_starts)
        return CsrArray(row_starts, values)

    def _snapshot_open(self) -> OpenSessions | None:
        if not len(self):
            return None
        session_table.output_open_sessions(self._table)
        records = self._pop_output(with_session_ids=True)
        assert records is not None
        name_ids = self._table.deadlines["name"][: len(self)]
        sessions = self._table.sessions
        return OpenSessions(
            records,
            self._table.buckets[name_ids],
            sessions["min_timestamp"][name_ids],
            sessions["deadline"][name_ids],
            sessions["serial"][name_ids],
        )

    def _snapshot_closed(self) -> ClosedSessions | None:
        sessions = self._table.sessions[: len(self._names)]
        ages = self._totals["generation"] - sessions["closed_generation"]
        name_ids = np.flatnonzero(ages <= 1)
        if not len(name_ids):
            return None
        return ClosedSessions(
            *self._decode_names(name_ids),
            self._table.buckets[name_ids],
            sessions["closed_start"][name_ids],
            sessions["closed_end"][name_ids],
            ages[name_ids],
        )

    def _restore_open(self, stored: OpenSessions) -> None:
        records = stored.records.encode_with(self._dictionaries)
        # The gap or the grace period may have changed, and the heap lets no deadline move back.
        deadlines = stored.deadlines
        if self._bucket_assigner:
            deadlines = self._bucket_assigner.get_ends_after(stored.buckets) + self._config.grace_ms
        sessions = SessionInput(
            self._encode_names(records.keys, records.session_ids, stored.buckets),
            stored.min_timestamps,
            records.timestamps,
            np.minimum(deadlines, self.stream_time_ms + self._rules.gap_ms),
            np.zeros(len(records), np.bool_),
            records.positions,
            records.item_starts,
            records.items.ids,
        )
        self._reserve(len(records))
        self._reserve_arena(
            session_table.get_restored_arena_size(
                len(records), len(records.items.ids), len(records.positions)
            )
        )
        position_starts = records.position_rows.starts
        session_table.restore_sessions(self._table, sessions, position_starts, stored.serials)

    def _restore_closed(self, stored: ClosedSessions) -> None:
        name_ids = self._encode_names(stored.keys, stored.session_ids, stored.buckets)
        sessions = self._table.sessions
        sessions["closed_generation"][name_ids] = _FIRST_GENERATION - stored.ages
        sessions["closed_start"][name_ids] = stored.interval_starts
        sessions["closed_end"][name_ids] = stored.interval_ends
        self._totals["generation_size"] = np.count_nonzero(stored.ages == 0)
        self._totals["closed_until"] = stored.interval_ends.max(initial=MIN_TIMESTAMP)


def _ensure_capacity(array: StructArray, size: int) -> StructArray:
    """Returns `array` if it has `size` elements, or else a larger, zero-padded copy."""
    if size <= len(array):
        return array
    larger = np.zeros(max(size, len(array) * 3 // 2), array.dtype)
    # As bytes, because numpy copies a structured array field by field.
    larger[: len(array)].view(np.uint8)[:] = array.view(np.uint8)
    return larger
