"""Reassembles results that span several records, without decoding their itemsets or rules."""

from typing import NamedTuple, Self

import msgspec
from confluent_kafka import Message
from msgspec import UNSET, Raw

from mfi_worker.model.results import DECODE_ERRORS, ResultRecord, WindowEntry

WindowId = tuple[str | None, int | None]
"""Identifies a window: its key and, with `--window-by @key`, its input partition."""

_HEADER_DECODER = msgspec.json.Decoder(ResultRecord[Raw, Raw])


class ConsumerRecord(NamedTuple):
    """A Kafka record without its key and headers. `timestamp_ms` is a Unix timestamp."""

    partition: int
    offset: int
    timestamp_ms: int
    value: bytes

    @classmethod
    def from_message(cls, message: Message) -> Self:
        return cls(
            partition=message.partition() or 0,
            offset=message.offset() or 0,
            timestamp_ms=message.timestamp()[1],
            value=message.value() or b"",
        )


class ResultPart(NamedTuple):
    """One record of a result, with its decoded header fields."""

    record: ConsumerRecord
    size_bytes: int
    """The size of the record's value in bytes, which `without_value` keeps."""
    kind: str
    window_id: WindowId
    sequence: int
    part_number: int
    """From 1 to `part_count`."""
    part_count: int
    is_current: bool
    window: WindowEntry

    @classmethod
    def decode(cls, record: ConsumerRecord) -> Self | None:
        """Returns None if the record is not a version 1 result."""
        try:
            header = _HEADER_DECODER.decode(record.value)
        except DECODE_ERRORS:
            return None
        input_partition = None if header.partition is UNSET else header.partition
        return cls(
            record=record,
            size_bytes=len(record.value),
            kind=header.kind,
            window_id=(header.key, input_partition),
            sequence=header.sequence,
            part_number=header.part,
            part_count=header.parts,
            is_current=header.current is not False,
            window=header.window,
        )

    def without_value(self) -> Self:
        return self._replace(record=self.record._replace(value=b""))


class ResultAssembler:
    """Collects parts into results, reading in offset order or, with `backwards`, in reverse.

    A window's parts are written in order, so each kind and window has at most one incomplete
    result. That result is discarded when a part arrives that does not continue it.
    """

    def __init__(self, backwards: bool = False) -> None:
        self._step = -1 if backwards else 1
        self._incomplete_results: dict[tuple[str, WindowId], list[ResultPart]] = {}

    def add(self, part: ResultPart) -> list[ResultPart] | None:
        """Returns the parts, by ascending number, of the result that `part` completes, if any."""
        result_key = (part.kind, part.window_id)
        parts = self._incomplete_results.pop(result_key, [])
        first_part_number = 1 if self._step > 0 else part.part_count
        if part.part_number == first_part_number:
            parts = []
        elif not parts or not self._is_successor(part, parts[-1]):
            return None
        parts.append(part)
        if len(parts) == part.part_count:
            return parts[:: self._step]
        self._incomplete_results[result_key] = parts
        return None

    def _is_successor(self, part: ResultPart, previous: ResultPart) -> bool:
        return (
            part.sequence == previous.sequence
            and part.part_count == previous.part_count
            and part.part_number == previous.part_number + self._step
        )
