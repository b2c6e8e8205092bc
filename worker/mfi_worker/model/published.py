"""The changelog entries that record what the changes topic and the trends topic have said."""

from typing import Annotated

from msgspec import Meta

from mfi_worker.model.pipeline_config import Count, StateStruct, Timestamp
from mfi_worker.model.records import Key

ItemsetStatus = tuple[bool, Count]
"""Whether an itemset is published, and in how many consecutive results its presence differed."""

StoredTrendState = tuple[
    Annotated[tuple[str, ...], Meta(min_length=1)],
    Annotated[int, Meta(ge=-1, le=1)],
    bool,
    Annotated[float, Meta(ge=0, le=1)],
    Timestamp,
]
"""A pattern's items, followed by the fields of its `TrendState`."""


class PublishedChanges(StateStruct, tag="changes"):
    """Updates the status of itemsets, which are named by their JSON: `"items":[...]`.

    One that is gone has the status (False, 0).
    """

    topic: str
    windows: list[tuple[Key, dict[bytes, ItemsetStatus]]]


class PublishedTrends(StateStruct, tag="trends"):
    """Replaces the reported patterns of each key that it lists."""

    topic: str
    windows: list[tuple[Key, list[StoredTrendState]]]


PublishedState = PublishedChanges | PublishedTrends
