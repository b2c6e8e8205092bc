"""The arrays that hold open and recently closed sessions, and the kernels that update them.

`stream/sessions.py` describes the rules, and is the only user of this module.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mfi_core import inline, kernel
from mfi_worker.model.records import OFFSET_BITS, Int64Array, UInt32Array

StructArray = NDArray[Any]


def _define_struct(*field_names: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in field_names], align=True)


SESSION = _define_struct(
    "is_open",
    "min_timestamp",
    "max_timestamp",
    "deadline",
    "serial",
    # Whether its last record was in order, and later than every closed session.
    "is_in_order",
    # The items are a region of the arena. They may repeat until the region is deduplicated.
    "item_start",
    "item_count",
    "item_capacity",
    # The region of each partition's lowest and highest position, in pairs.
    "position_start",
    "position_count",
    # The last closed session of the same name. Generation 0 means that there is none.
    "closed_generation",
    "closed_start",
    "closed_end",
)
TOTALS = _define_struct(
    "stream_time",
    "record_count",
    "open_count",
    "arena_size",
    "stamp",
    # The current generation of closed sessions, its size and the stream time at its start.
    "generation",
    "generation_size",
    "generation_start",
    "forgotten_until",
    # No record from this timestamp on can belong to a closed session.
    "closed_until",
    # The sizes of the two output arrays.
    "closed_count",
    "rejected_count",
)
DEADLINE = _define_struct("deadline", "serial", "name")
CLOSED = _define_struct(
    "name", "timestamp", "item_start", "item_count", "position_start", "position_count"
)
REJECTED = _define_struct("row", "cause", "open_count")

# The values of `cause`.
ACCEPTED = 0
BUCKET_CLOSED = 1
SESSION_CLOSED = 2
SESSION_FORGOTTEN = 3
TOO_MANY_ITEMS = 4
TOO_MANY_SESSIONS = 5

_MIN_ITEM_CAPACITY = 8


class SessionRules(NamedTuple):
    gap_ms: int
    has_buckets: bool
    lifetime_ms: int
    max_open_sessions: int
    max_items: int
    remembers_closed: bool
    min_generation_size: int


class SessionTable(NamedTuple):
    sessions: StructArray
    """One `SESSION` for each name id."""
    buckets: Int64Array
    """The start of each name's bucket."""
    deadlines: StructArray
    """A min-heap with a `DEADLINE` for each open session. An entry is stale if its session has
    had a later record, and is renewed when it reaches the top."""
    arena: Int64Array
    item_stamps: Int64Array
    """For deduplication: the last stamp with which each item id was seen."""
    totals: StructArray
    closed: StructArray
    """Output: the sessions that closed, in order."""
    rejected: StructArray
    """Output: the records that were rejected."""


class SessionInput(NamedTuple):
    names: UInt32Array
    timestamps: Int64Array
    stream_times: Int64Array
    """The stream time once each record has been read."""
    deadlines: Int64Array
    """The deadline that each record gives its session."""
    is_in_order: NDArray[np.bool_]
    positions: Int64Array
    item_starts: Int64Array
    item_ids: UInt32Array


@inline
def _is_earlier(heap: StructArray, index: int, deadline: int, serial: int) -> bool:
    entry = heap[index]
    return bool(entry.deadline < deadline or (entry.deadline == deadline and entry.serial < serial))


@inline
def _set_entry(heap: StructArray, index: int, deadline: int, serial: int, name: int) -> None:
    heap[index].deadline = deadline
    heap[index].serial = serial
    heap[index].name = name


@inline
def _push_deadline(heap: StructArray, size: int, deadline: int, serial: int, name: int) -> None:
    index = size
    while index and not _is_earlier(heap, (index - 1) // 2, deadline, serial):
        parent = heap[(index - 1) // 2]
        _set_entry(heap, index, parent.deadline, parent.serial, parent.name)
        index = (index - 1) // 2
    _set_entry(heap, index, deadline, serial, name)


@inline
def _replace_top(heap: StructArray, size: int, deadline: int, serial: int, name: int) -> None:
    index = 0
    while 2 * index + 1 < size:
        child = 2 * index + 1
        if child + 1 < size and _is_earlier(
            heap, child + 1, heap[child].deadline, heap[child].serial
        ):
            child += 1
        if not _is_earlier(heap, child, deadline, serial):
            break
        _set_entry(heap, index, heap[child].deadline, heap[child].serial, heap[child].name)
        index = child
    _set_entry(heap, index, deadline, serial, name)


@inline
def _deduplicate_items(table: SessionTable, name: int) -> None:
    """Afterwards, exactly the session's items have the current stamp."""
    session = table.sessions[name]
    totals = table.totals[0]
    totals.stamp += 1
    end = session.item_start
    for index in range(session.item_start, session.item_start + session.item_count):
        item = table.arena[index]
        table.arena[end] = item
        end += table.item_stamps[item] != totals.stamp
        table.item_stamps[item] = totals.stamp
    session.item_count = end - session.item_start


@inline
def _reallocate(table: SessionTable, start: int, count: int, capacity: int) -> int:
    """Copies `count` values to a new region of the arena, and returns that region's start."""
    new_start: int = table.totals[0].arena_size
    table.totals[0].arena_size += capacity
    for index in range(count):
        table.arena[new_start + index] = table.arena[start + index]
    return new_start


@inline
def _add_items(table: SessionTable, name: int, item_ids: UInt32Array, start: int, end: int) -> None:
    session = table.sessions[name]
    if session.item_count + end - start > session.item_capacity:
        _deduplicate_items(table, name)
        needed_count = session.item_count + end - start
        # A quarter stays free, so that a repeating item does not deduplicate at every record.
        if 4 * needed_count > 3 * session.item_capacity:
            session.item_capacity = max(_MIN_ITEM_CAPACITY, 2 * needed_count)
            session.item_start = _reallocate(
                table, session.item_start, session.item_count, session.item_capacity
            )
    for index in range(start, end):
        table.arena[session.item_start + session.item_count] = item_ids[index]
        session.item_count += 1


@inline
def _add_position(table: SessionTable, name: int, position: int) -> None:
    session = table.sessions[name]
    arena = table.arena
    index = session.position_start
    end = session.position_start + session.position_count
    while index < end and arena[index] >> OFFSET_BITS != position >> OFFSET_BITS:
        index += 2
    if index < end:
        arena[index] = min(arena[index], position)
        arena[index + 1] = max(arena[index + 1], position)
    else:
        count = session.position_count
        # The region's capacity is the next power of two.
        if count & (count - 1) == 0:
            capacity = max(2, 2 * count)
            session.position_start = _reallocate(table, session.position_start, count, capacity)
        arena[session.position_start + count] = position
        arena[session.position_start + count + 1] = position
        session.position_count += 2


@inline
def _open_session(
    table: SessionTable, name: int, timestamp: int, deadline: int, serial: int
) -> None:
    session = table.sessions[name]
    session.is_open = 1
    session.min_timestamp = timestamp
    session.max_timestamp = timestamp
    session.item_count = 0
    session.item_capacity = 0
    session.position_count = 0
    _push_deadline(table.deadlines, table.totals[0].open_count, deadline, serial, name)
    table.totals[0].open_count += 1


@inline
def _output_session(table: SessionTable, name: int, timestamp: int) -> None:
    _deduplicate_items(table, name)
    session = table.sessions[name]
    output = table.closed[table.totals[0].closed_count]
    table.totals[0].closed_count += 1
    output.name = name
    output.timestamp = timestamp
    output.item_start = session.item_start
    output.item_count = session.item_count
    output.position_start = session.position_start
    output.position_count = session.position_count


@inline
def _remember_closed(table: SessionTable, name: int, start: int, end: int) -> None:
    session = table.sessions[name]
    totals = table.totals[0]
    totals.generation_size += session.closed_generation != totals.generation
    totals.closed_until = max(totals.closed_until, end)
    session.closed_generation = totals.generation
    session.closed_start = start
    session.closed_end = end


@kernel
def close_sessions(table: SessionTable, rules: SessionRules, until: int, stream_time: int) -> None:
    """Closes the sessions whose deadline is at most `until`."""
    heap = table.deadlines
    totals = table.totals[0]
    previous_closed_count = totals.closed_count
    while totals.open_count and heap[0].deadline <= until:
        name = heap[0].name
        deadline = heap[0].deadline
        session = table.sessions[name]
        if session.serial != heap[0].serial:
            _replace_top(heap, totals.open_count, session.deadline, session.serial, name)
            continue
        totals.open_count -= 1
        last = heap[totals.open_count]
        _replace_top(heap, totals.open_count, last.deadline, last.serial, last.name)
        session.is_open = 0
        bucket = table.buckets[name]
        _output_session(table, name, bucket if rules.has_buckets else session.max_timestamp)
        if rules.remembers_closed and not rules.has_buckets:
            start = session.min_timestamp - rules.gap_ms
            _remember_closed(table, name, start, session.max_timestamp + rules.gap_ms)
        elif rules.remembers_closed and deadline > stream_time:
            # Once stream time has passed a bucket, a timestamp alone shows a record to be late.
            _remember_closed(table, name, bucket - 1, deadline)
    if (
        totals.closed_count > previous_closed_count
        and totals.generation_size >= rules.min_generation_size
        and stream_time - totals.generation_start >= rules.lifetime_ms
    ):
        totals.forgotten_until = totals.generation_start
        totals.generation_start = stream_time
        totals.generation += 1
        totals.generation_size = 0


@inline
def _check_record(table: SessionTable, rules: SessionRules, records: SessionInput, row: int) -> int:
    """Returns the cause for which the record is rejected, or `ACCEPTED`."""
    name = records.names[row]
    session = table.sessions[name]
    totals = table.totals[0]
    timestamp = records.timestamps[row]
    start = records.item_starts[row]
    end = records.item_starts[row + 1]
    is_remembered = session.closed_generation >= totals.generation - 1
    cause = ACCEPTED
    if not session.is_open and records.deadlines[row] <= records.stream_times[row]:
        cause = BUCKET_CLOSED
    elif is_remembered and session.closed_start < timestamp < session.closed_end:
        cause = SESSION_CLOSED
    elif session.is_open:
        if session.item_count + end - start > rules.max_items:
            _deduplicate_items(table, name)
            item_count = session.item_count
            for index in range(start, end):
                item_count += table.item_stamps[records.item_ids[index]] != totals.stamp
            cause = TOO_MANY_ITEMS if item_count > rules.max_items else ACCEPTED
    elif timestamp < totals.forgotten_until:
        cause = SESSION_FORGOTTEN
    elif totals.open_count >= rules.max_open_sessions:
        cause = TOO_MANY_SESSIONS
    return cause


@kernel
def add_records(table: SessionTable, rules: SessionRules, records: SessionInput, row: int) -> int:
    """Adds the records from `row` on. Returns the row at which the arena was full, or their count.

    The caller advances `stream_time` and `record_count` once all are added.
    """
    totals = table.totals[0]
    while row < len(records.names):
        name = np.int64(records.names[row])
        session = table.sessions[name]
        start = records.item_starts[row]
        end = records.item_starts[row + 1]
        max_growth = 2 * (session.item_count + end - start + session.position_count + 8)
        if totals.arena_size + max_growth > len(table.arena):
            break
        stream_time = records.stream_times[row]
        # Closing other sessions cannot affect a record that extends one of this batch in order.
        extends_session = (
            session.is_open
            and session.serial >= totals.record_count
            and session.deadline > stream_time
            and session.is_in_order
            and records.is_in_order[row]
        )
        has_due_deadline = totals.open_count and table.deadlines[0].deadline <= stream_time
        if has_due_deadline and not extends_session and stream_time > totals.stream_time:
            close_sessions(table, rules, stream_time, stream_time)
        cause = _check_record(table, rules, records, row)
        if cause == ACCEPTED:
            timestamp = records.timestamps[row]
            session.deadline = records.deadlines[row]
            session.serial = totals.record_count + row
            session.is_in_order = records.is_in_order[row]
            if not session.is_open:
                _open_session(table, name, timestamp, session.deadline, session.serial)  # type: ignore[arg-type]
            session.min_timestamp = min(session.min_timestamp, timestamp)
            session.max_timestamp = max(session.max_timestamp, timestamp)
            _add_items(table, name, records.item_ids, start, end)  # type: ignore[arg-type]
            _add_position(table, name, records.positions[row])  # type: ignore[arg-type]
        else:
            rejected = table.rejected[totals.rejected_count]
            totals.rejected_count += 1
            rejected.row = row
            rejected.cause = cause
            rejected.open_count = totals.open_count
        row += 1
    return row


@kernel
def restore_sessions(
    table: SessionTable, sessions: SessionInput, position_starts: Int64Array, serials: Int64Array
) -> None:
    """Opens a session for each row, whose earliest and latest timestamps are `timestamps` and
    `stream_times`. The arena must hold `get_restored_arena_size` values.
    """
    for row in range(len(sessions.names)):
        name = np.int64(sessions.names[row])
        session = table.sessions[name]
        session.deadline = sessions.deadlines[row]
        session.serial = serials[row]
        _open_session(table, name, sessions.timestamps[row], session.deadline, session.serial)  # type: ignore[arg-type]
        session.max_timestamp = sessions.stream_times[row]
        start = sessions.item_starts[row]
        _add_items(table, name, sessions.item_ids, start, sessions.item_starts[row + 1])  # type: ignore[arg-type]
        for index in range(position_starts[row], position_starts[row + 1]):
            _add_position(table, name, sessions.positions[index])  # type: ignore[arg-type]


def get_restored_arena_size(session_count: int, item_count: int, position_count: int) -> int:
    return _MIN_ITEM_CAPACITY * session_count + 2 * item_count + 8 * position_count


@kernel
def output_open_sessions(table: SessionTable) -> None:
    """Lists the open sessions in `closed`, without closing them."""
    for index in range(table.totals[0].open_count):
        name = table.deadlines[index].name
        _output_session(table, name, table.sessions[name].max_timestamp)


@kernel
def gather_regions(arena: Int64Array, starts: Int64Array, row_starts: Int64Array) -> Int64Array:
    """Returns the regions at `starts` joined. Region `i` begins at output row `row_starts[i]`."""
    values = np.empty(row_starts[-1], np.int64)
    for row in range(len(starts)):
        for index in range(row_starts[row + 1] - row_starts[row]):
            values[row_starts[row] + index] = arena[starts[row] + index]
    return values
