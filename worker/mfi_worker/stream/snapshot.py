"""A pipeline's state between two micro-batches.

The pipeline produces and accepts these very structs, and `state/schema.py` serializes them. So a
change to one is a change of the state format. A snapshot shares nothing that the pipeline mutates,
so another thread may serialize it.
"""

from msgspec import field

from mfi_worker.model.pipeline_config import Count, PipelineConfig, StateStruct, Timestamp
from mfi_worker.model.records import MIN_TIMESTAMP, EncodedColumn, Int64Array, Key, RecordBatch
from mfi_worker.stream.basket_store import NO_BASKET_IDS, Segment
from mfi_worker.stream.landmark import LandmarkView


class OpenSessions(StateStruct):
    """Each array has an element for each row of `records`."""

    records: RecordBatch
    """Each session's key, id, items and positions, at the timestamp of its latest record."""
    buckets: Int64Array
    """The start of its `--basket-every` bucket, or 0."""
    min_timestamps: Int64Array
    deadlines: Int64Array
    """The stream time at which it closes."""
    serials: Int64Array
    """The serial number of its last record, which orders sessions with equal deadlines."""


class ClosedSessions(StateStruct):
    """Recently closed sessions. A record strictly inside the interval of its session is late."""

    keys: EncodedColumn | None
    session_ids: EncodedColumn | None
    buckets: Int64Array
    interval_starts: Int64Array
    interval_ends: Int64Array
    ages: Int64Array
    """0 for a session of the current generation, and 1 for one of the generation before."""


class SessionSnapshot(StateStruct):
    stream_time_ms: Timestamp = MIN_TIMESTAMP
    record_count: Count = 0
    """How many records have been aggregated, which is the next one's serial number."""
    open_sessions: OpenSessions | None = None
    closed_sessions: ClosedSessions | None = None
    generation_start_ms: Timestamp = MIN_TIMESTAMP
    """The stream time at which the current generation of closed sessions began."""
    forgotten_until_ms: Timestamp = MIN_TIMESTAMP
    """An earlier record may belong to a closed session that is no longer remembered."""


class TimeWindowSnapshot(StateStruct):
    stream_time_ms: Timestamp = MIN_TIMESTAMP
    next_end_ms: Timestamp = MIN_TIMESTAMP
    """The end of the oldest open window."""
    idle_view_end_ms: Timestamp = MIN_TIMESTAMP
    """The end of the window to which an idle input has moved the current view of every key."""
    unreported_baskets: list[tuple[Count, Int64Array]] = field(default_factory=list)
    """The ids of baskets that are in no result yet, by the pipeline's clock at their arrival."""
    reported_baskets: Int64Array = field(default_factory=lambda: NO_BASKET_IDS)
    """The ids of baskets beyond the oldest open window that an early result has included."""


class WindowMetadata(StateStruct, array_like=True, gc=False):
    """A key's counters, and the bounds of its time window."""

    sequence: Count = 0
    """The sequence number of its last window result."""
    remine_sequence: Count = 0
    basket_count: Count = 0
    """How many baskets its window has ever been given."""
    remined_basket_count: Count = 0
    """The `basket_count` that its last re-mine covered."""
    last_seen_ms: Count = 0
    """The pipeline's clock at its last record."""
    time_bounds: tuple[Timestamp, Timestamp] | None = None
    is_closed: bool = False
    """Whether the time window within `time_bounds` has closed."""
    view_end_ms: Timestamp = MIN_TIMESTAMP
    """The end of the time window that is the key's current view."""


class KeySnapshot(StateStruct, array_like=True):
    """The arrays hold basket ids."""

    key: Key
    metadata: WindowMetadata
    window: Int64Array
    remine_range: Int64Array
    baseline: Int64Array
    landmark: LandmarkView | None = None


class Snapshot(StateStruct, tag="snapshot"):
    config: PipelineConfig
    topic_id: str | None = None
    offsets: dict[Count, Count] = field(default_factory=dict)
    """The next offset to read in each partition."""
    initial_invalid_count: Count | None = 0
    clock_ms: Count = 0
    watermark_ms: Timestamp = MIN_TIMESTAMP
    idle_duration_ms: Count = 0
    """This and the three fields above are those of the last `MicroBatch`."""
    reorder_buffer: list[RecordBatch] = field(default_factory=list)
    sessions: SessionSnapshot = field(default_factory=SessionSnapshot)
    segments: list[Segment] = field(default_factory=list)
    """The basket store."""
    keys: list[KeySnapshot] = field(default_factory=list)
    """The least recently seen key is first."""
    evicted_sequences: dict[str, tuple[Count, Count]] = field(default_factory=dict)
    """The `sequence` and `remine_sequence` of keys that no longer have a window."""
    unreported_keys: list[tuple[Key, Count]] = field(default_factory=list)
    """For count windows: the clock at each key's oldest basket that is in no result yet."""
    time_windows: TimeWindowSnapshot = field(default_factory=TimeWindowSnapshot)

    def get_window_id_arrays(self) -> list[Int64Array]:
        """Returns the ids in every window and those waiting for one. No id occurs twice."""
        return [
            self.time_windows.reported_baskets,
            *(basket_ids for _, basket_ids in self.time_windows.unreported_baskets),
            *(key.window for key in self.keys),
        ]

    def get_id_arrays(self) -> list[Int64Array]:
        """Returns all the basket ids that it refers to."""
        remine_ranges = (key.remine_range for key in self.keys)
        baselines = (key.baseline for key in self.keys)
        return [*self.get_window_id_arrays(), *remine_ranges, *baselines]
