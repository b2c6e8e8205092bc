"""The settings that a pipeline's state depends on. They are stored with that state."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

KAFKA_KEY = "@key"
"""As the value of `--window-by` or `--basket-by`, it selects the Kafka record's key."""

_MAX_REORDER_DELAY_MS = 5000
"""With a session gap, records are buffered to be sorted, which delays every result as long."""

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
PositiveCount = Annotated[int, Meta(ge=1, le=1 << 62)]
Timestamp = Annotated[int, Meta(ge=-(1 << 62), le=1 << 62)]
WindowUnit = Literal["baskets", "ms", "landmark"]


class StateStruct(Struct, forbid_unknown_fields=True):
    """A type that is written to the changelog. A change to one needs a new state format.

    An unknown field is an error, because it could change the meaning of the known ones.
    """


class WindowSize(NamedTuple):
    """The length of a re-mine range or of a baseline, in baskets or in milliseconds."""

    unit: Literal["baskets", "ms"]
    amount: PositiveCount


class ExtractionConfig(StateStruct):
    """The settings that turn records into baskets. They cannot change while the state is kept."""

    input_topic: str
    items: str | None
    fields: tuple[str, ...]
    filter: str | None
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    time: str | None
    time_zone: str | None
    basket_by: str | None
    basket_every: PositiveCount | None
    window_by: str | None


class PipelineConfig(StateStruct):
    extraction: ExtractionConfig
    unit: WindowUnit
    """The unit of `size` and `slide`. A landmark's slide is in baskets."""
    size: Count
    slide: PositiveCount
    grace_ms: Count
    session_gap_ms: PositiveCount | None
    max_open_sessions: PositiveCount
    max_keys: PositiveCount
    remine_size: WindowSize | None
    """None if a re-mine covers exactly the window."""
    baseline_size: WindowSize | None = None
    """None without trends."""
    reopens_sessions: bool = False
    """Whether a record of a closed session opens a new one, as in state format 1, or is late."""

    @property
    def is_keyed(self) -> bool:
        return self.extraction.window_by is not None

    @property
    def has_sessions(self) -> bool:
        """Whether a basket is aggregated from several records."""
        return bool(self.extraction.basket_by or self.extraction.basket_every)

    @property
    def uses_event_time(self) -> bool:
        """Whether event time determines a record's window or session."""
        return self.has_sessions or self.unit == "ms"

    @property
    def max_out_of_orderness_ms(self) -> int:
        """How far out of order the records of a partition may be without any being late."""
        if self.session_gap_ms:
            return min(self.grace_ms, self.session_gap_ms, _MAX_REORDER_DELAY_MS)
        return self.grace_ms

    @property
    def session_lifetime_ms(self) -> int:
        """The longest that a session stays open after its last record. 0 without sessions."""
        bucket_ms = self.extraction.basket_every
        return self.session_gap_ms or (bucket_ms + self.grace_ms if bucket_ms else 0)
