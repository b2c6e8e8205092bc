"""Schemas of the published result and trend records. See also docs/result.schema.json."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import UNSET, Meta, MsgspecError, Struct, UnsetType

from mfi_core import Query, Rank

ResultKind = Literal["window", "remine"]
Target = Literal["maximal", "closed", "all"]
TrendEvent = Literal["new", "rising", "falling", "ended"]
EntryListName = Literal["itemsets", "rules"]
ResultSettings = dict[str, str | list[str]]
"""Setting values by name, in command-line syntax."""
Positive = Annotated[int, Meta(ge=1)]

Json = dict[str, Any]
"""A decoded record, including any unknown fields that a later version added."""

DECODE_ERRORS = MsgspecError, UnicodeDecodeError, RecursionError
"""The exceptions that decoding can raise for a record from another producer."""

ITEM_FIELDS: dict[EntryListName, tuple[str, ...]] = {
    "itemsets": ("items",),
    "rules": ("antecedent", "consequent"),
}
"""For each entry list, the names of the entry fields that contain items."""


def count_entry_items(entry: Json, list_name: EntryListName) -> int:
    """Returns the number of items in an itemset entry, or on both sides of a rule entry."""
    return sum(len(entry[field]) for field in ITEM_FIELDS[list_name])


class WindowInfo(NamedTuple):
    """The window metadata of a result. `start_ms` and `end_ms` are Unix timestamps."""

    basket_count: int
    is_full: bool
    start_ms: int | None
    end_ms: int | None
    offsets: dict[int, tuple[int, int]] | None
    checksum: int | None = None


class WindowEntry(Struct):
    """The `window` field of a result record: the serialized form of `WindowInfo`."""

    baskets: int
    full: bool = True
    start: str | None = None
    end: str | None = None
    offsets: dict[int, tuple[int, int]] | None = None


class ItemsetEntry(Struct, gc=False):
    items: list[str]
    count: int
    support: float


class RuleEntry(Struct, gc=False):
    antecedent: list[str]
    consequent: list[str]
    count: int
    support: float
    confidence: float
    lift: float


class Filters(Struct, omit_defaults=True, frozen=True):
    """`min_size` and `top` filter the mined result. The other fields constrain the search."""

    min_size: Positive = 1
    top: Positive | None = None
    min_confidence: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_size: Positive | None = None
    min_lift: Annotated[float, Meta(ge=0)] | None = None
    consequent: tuple[str, ...] = ()
    max_consequent: Positive | None = None
    rank_by: Rank | None = None

    def build_query(self, target: Target) -> Query:
        return Query(
            target,
            self.max_size,
            self.min_confidence,
            self.min_lift,
            self.consequent or None,
            self.max_consequent,
            self.rank_by,
        )


class ResultRecord[Itemsets, Rules](Struct, kw_only=True):
    """`itemsets` and `rules` are pre-encoded JSON when writing, and entry lists when reading."""

    version: Literal[1]
    kind: str
    algorithm: str = "fpmfi-ds"
    target: Target
    key: str | None
    partition: int | UnsetType = UNSET
    sequence: int
    part: Positive
    parts: Positive
    status: str = "exact"
    min_count: Positive
    requested_min_count: int | UnsetType = UNSET
    current: bool | UnsetType = UNSET
    window: WindowEntry
    filters: Filters | UnsetType = UNSET
    settings: ResultSettings | UnsetType = UNSET
    checksum: Annotated[str, Meta(pattern="^[0-9a-f]{16}$")] | UnsetType = UNSET
    total_itemsets: int | UnsetType = UNSET
    total_rules: int | UnsetType = UNSET
    itemsets: Itemsets
    rules: Rules | UnsetType = UNSET


class TrendRecord(Struct, kw_only=True):
    version: Literal[1]
    event: TrendEvent
    key: str | None
    partition: int | UnsetType = UNSET
    sequence: int
    items: tuple[str, ...]
    count: int
    support: float
    baseline_count: int
    baseline_support: float
