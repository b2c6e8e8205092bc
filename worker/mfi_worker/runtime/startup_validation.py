"""Stops a new group whose first records are all invalid, since its settings must be wrong.

Until that is decided, the group's messages are withheld, so that it commits nothing.
"""

import numpy as np

from mfi_worker.model.errors import UsageError
from mfi_worker.model.records import RawBatch, unpack_position
from mfi_worker.stream.partition_group import MergedBatch

_CHECKED_RECORD_COUNT = 100
WITHHOLD_TIMEOUT_MS = 5000
"""Once the input is idle this long, fewer invalid records become dead letters after all."""
_MAX_WITHHELD_BYTES = 32 << 20
"""So do those that are too large to keep in memory."""

_SETTINGS_BY_REASON = {
    "bad_time": "--time",
    "future": "--time, --time-zone and the producers' clocks",
    "no_key": "--window-by",
    "no_basket_id": "--basket-by",
}
_DEFAULT_SETTINGS = "the input settings (--format, --items and so on)"


class StartupValidator:
    """Where a method takes an `initial_invalid_count`, that is the pipeline's."""

    def __init__(self) -> None:
        self._withheld: MergedBatch | None = None
        self._withheld_at_ms = 0

    @property
    def is_withholding(self) -> bool:
        return self._withheld is not None

    def check_batch(
        self, merged: MergedBatch, initial_invalid_count: int | None, connected_time_ms: int
    ) -> MergedBatch | None:
        """Returns `merged` after any withheld messages, or None if all so far are invalid."""
        if self._withheld is not None:
            merged = MergedBatch(
                RawBatch.concat([self._withheld.messages, merged.messages]),
                np.concatenate([self._withheld.watermarks, merged.watermarks]),
            )
        if _count_initial_invalid(initial_invalid_count, merged.messages) is None:
            self._withheld = None
            return merged
        self._withheld = merged
        self._withheld_at_ms = connected_time_ms
        return None

    def release_if_due(
        self, initial_invalid_count: int | None, connected_time_ms: int, is_input_drained: bool
    ) -> tuple[MergedBatch, int | None] | None:
        """Returns the withheld messages and the new `initial_invalid_count`, once they are due."""
        withheld = self._withheld
        if withheld is None:
            return None
        has_timed_out = connected_time_ms - self._withheld_at_ms >= WITHHOLD_TIMEOUT_MS
        is_too_large = int(withheld.messages.sizes.sum()) > _MAX_WITHHELD_BYTES
        if not (has_timed_out and is_input_drained) and not is_too_large:
            return None
        self._withheld = None
        return withheld, _count_initial_invalid(initial_invalid_count, withheld.messages)


def _count_initial_invalid(previous_count: int | None, batch: RawBatch) -> int | None:
    """Returns how many records the group has read, all invalid, or None once one is valid."""
    if previous_count is None or batch.decoded is None:
        return None
    positions = batch.positions[: _CHECKED_RECORD_COUNT - previous_count].tolist()
    invalid_records = {invalid.position: invalid for invalid in batch.decoded.invalid_records}
    if not invalid_records.keys() >= set(positions):
        return None
    if previous_count + len(positions) < _CHECKED_RECORD_COUNT:
        return previous_count + len(positions)
    first = invalid_records[positions[0]]
    partition, offset = unpack_position(first.position)
    raise UsageError(
        f"The first {_CHECKED_RECORD_COUNT} records are all invalid. "
        f"Check {_SETTINGS_BY_REASON.get(first.reason, _DEFAULT_SETTINGS)}. "
        f"At offset {offset} of partition {partition}: {first.detail}"
    )
