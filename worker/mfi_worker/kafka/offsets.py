"""The offsets that a worker commits, and the format of their metadata."""

import re
from typing import NamedTuple, Self


class OffsetMetadata(NamedTuple):
    """The metadata that the worker commits with each input offset."""

    snapshot_offset: int
    """The state topic offset where the current snapshot begins. Earlier records are obsolete."""
    initial_partition_count: int
    """The input's partition count when the group began. Later partitions are read in full."""

    def __str__(self) -> str:
        return f"mfi:{self.snapshot_offset}:{self.initial_partition_count}"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Returns the inverse of `str`, or None if a worker did not write `text`."""
        match = re.fullmatch(r"mfi:(\d+):(\d+)", text)
        return cls(int(match[1]), int(match[2])) if match else None


class CommittedOffset(NamedTuple):
    offset: int
    metadata: OffsetMetadata
