"""The pipeline's input and output.

A `MicroBatch` holds records, and every decision that depends on a clock or a policy. The pipeline
only executes those decisions, so replaying the changelog gives the same state under any policy.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from mfi_worker.model.invalid_records import InvalidRecord
from mfi_worker.model.pipeline_config import Count, PositiveCount, StateStruct, Timestamp
from mfi_worker.model.records import (
    MAX_TIMESTAMP,
    MIN_TIMESTAMP,
    UNLIMITED,
    Int64Array,
    Key,
    RecordBatch,
)
from mfi_worker.stream.basket_store import SelectionView
from mfi_worker.stream.landmark import LandmarkView

WindowContents = SelectionView | LandmarkView


class MicroBatch(StateStruct, omit_defaults=True):
    """With the defaults, all records are processed at once and no timer fires."""

    clock_ms: Count
    """The pipeline's clock: how long workers have run it. Downtime counts towards no timeout."""
    records: RecordBatch | None = None
    offsets: dict[Count, Count] = msgspec.field(default_factory=dict)
    """The next offset to read, for the partitions that this batch advances."""
    initial_invalid_count: Count | None = None
    """How many records a new group has read, all invalid. None once one was valid."""

    record_watermarks: Int64Array | None = None
    """The time before which each record cannot be processed. None keeps the records' order."""
    release_until_ms: Timestamp = MAX_TIMESTAMP
    """Records up to this timestamp are processed. Later ones wait in the reorder buffer."""
    watermark_ms: Timestamp = MAX_TIMESTAMP
    """Stream time advances no further than this, whichever records are processed."""
    idle_duration_ms: Count = 0
    """How long the input has had no record. A restarted worker continues from this value."""
    idle_advance_ms: Count = 0
    """Closes the sessions whose deadline is at most stream time plus this."""

    early_trigger_cutoff_ms: Timestamp = MIN_TIMESTAMP
    """Baskets that arrived by this `clock_ms`, and are in no result, get an early result."""
    max_early_results: PositiveCount = UNLIMITED
    """At most this many count windows get an early result. The others get one later."""
    view_time_ms: Timestamp | None = None
    """The current view advances to the time window that is open at this time. None keeps none."""
    key_ttl_cutoff_ms: Timestamp = MIN_TIMESTAMP
    """Keys that were last seen by this `clock_ms` expire."""

    remined_keys: list[tuple[Key, Count]] = msgspec.field(default_factory=list)
    """The keys whose re-mine is published with this batch, each with the basket count covered."""
    rebuilt_keys: list[Key] = msgspec.field(default_factory=list)
    """The keys whose landmark tree is rebuilt from the re-mine range."""


class BatchTotals(StateStruct):
    """A summary of a `BatchResult`. A replay that gives other totals is rejected as corrupt."""

    basket_count: Count
    invalid_count: Count
    sequences: list[tuple[Key, Count]]
    """The last sequence number of each key that had a result."""
    remine_sequences: list[Count]


class BaselineView(NamedTuple):
    """What trends compare a window with."""

    contents: SelectionView
    window_end: int
    """The window's end: as a count of its key's baskets, or as a timestamp."""


class WindowFiring(NamedTuple):
    """A window whose result is due."""

    key: Key
    sequence: int
    contents: WindowContents
    is_full: bool
    time_bounds: tuple[int, int] | None
    """None unless it is a time window."""
    is_current: bool = True
    """False for a time window that is older than the key's current view, or past the watermark."""
    is_early: bool = False
    baseline: BaselineView | None = None
    """None without trends, and for a time window later than the oldest open one."""


@dataclass
class BatchResult:
    """Everything that applying a micro-batch did."""

    batch: MicroBatch
    firings: list[WindowFiring] = field(default_factory=list)
    invalid_records: list[InvalidRecord] = field(default_factory=list)
    basket_count: int = 0
    """How many baskets entered a window."""
    expired_keys: list[str] = field(default_factory=list)
    """The keys whose windows were dropped, and that did not return within the batch."""
    remine_sequences: list[int] = field(default_factory=list)
    """One for each of `batch.remined_keys`."""

    def compute_totals(self) -> BatchTotals:
        sequences = {firing.key: firing.sequence for firing in self.firings}
        return BatchTotals(
            self.basket_count,
            len(self.invalid_records),
            sorted(sequences.items(), key=lambda entry: entry[0] or ""),
            self.remine_sequences,
        )
