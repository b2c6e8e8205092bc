"""The limits on one record, and the reasons for which a record is rejected."""

from typing import Literal, NamedTuple

MAX_MESSAGE_BYTES = 8 * 1024 * 1024
MAX_NESTING = 64
"""The maximum depth of JSON arrays and objects."""
MAX_CONTAINERS = 500_000
"""The maximum number of JSON arrays and objects in one message."""
MAX_BASKET_ITEMS = 10_000
MAX_LABEL_BYTES = 1024
"""The maximum UTF-8 size of a label: an item, a window key or a session id."""

InvalidReason = Literal[
    "unreadable",
    "no_items",
    "bad_item",
    "bad_time",
    "no_key",
    "no_basket_id",
    "too_large",
    "late",
    "future",
    "too_many_keys",
]


class InvalidRecord(NamedTuple):
    """A rejected record. From a topic, it becomes a dead letter."""

    position: int
    """The packed partition and offset or, in a file, the line number."""
    reason: InvalidReason
    detail: str


class InvalidRecordError(Exception):
    """Rejects one record. The caller that knows its position makes an `InvalidRecord` of it."""

    def __init__(self, reason: InvalidReason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
