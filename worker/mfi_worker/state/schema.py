"""The entries of the changelog, and their MessagePack form. docs/state.md describes the format.

An entry is made of the structs that the pipeline itself uses. Only its arrays are converted.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_origin

import msgspec
import numpy as np

from mfi_worker.model.pipeline_config import Count, PipelineConfig, StateStruct
from mfi_worker.model.published import PublishedState
from mfi_worker.model.records import EncodedColumn, RecordBatch
from mfi_worker.state import columns
from mfi_worker.stream.landmark import LandmarkView
from mfi_worker.stream.micro_batch import BatchTotals, MicroBatch
from mfi_worker.stream.snapshot import Snapshot

FORMAT_VERSION = 3


class AppliedBatch(StateStruct, tag="batch"):
    batch: MicroBatch
    totals: BatchTotals | None
    """None for a batch that was stored in format 1."""


class TaskStart(StateStruct, tag="start"):
    """The fields of `Snapshot` that starting a task may change outside a micro-batch."""

    config: PipelineConfig
    topic_id: str | None
    offsets: dict[Count, Count]
    initial_invalid_count: Count | None


ChangelogEntry = Snapshot | AppliedBatch | TaskStart | PublishedState

_PACKED_FORMS: dict[type, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    np.ndarray: (columns.PackedIntegers, columns.pack_integers, columns.unpack_integers),
    EncodedColumn: (columns.PackedBaskets, columns.pack_column, columns.unpack_column),
    RecordBatch: (columns.PackedRecords, columns.pack_records, columns.unpack_records),
    LandmarkView: (columns.PackedLandmark, columns.pack_landmark, columns.unpack_landmark),
}
"""For each type that msgspec does not know: its stored struct, and the two conversions."""


def encode_entry(entry: ChangelogEntry) -> bytes:
    """A snapshot with landmarks must be encoded on the thread that reads their views."""
    return msgspec.msgpack.encode(entry, enc_hook=_pack_value)


def decode_entries(payloads: Iterable[bytes]) -> Iterator[ChangelogEntry]:
    return map(_DECODER.decode, payloads)


def _pack_value(value: object) -> object:
    _, pack, _ = _PACKED_FORMS[type(value)]
    return pack(value)


def _unpack_value(value_type: type, stored: object) -> object:
    packed_type, _, unpack = _PACKED_FORMS[get_origin(value_type) or value_type]
    return unpack(msgspec.convert(stored, packed_type, builtin_types=(bytes,)))


_DECODER: msgspec.msgpack.Decoder[ChangelogEntry] = msgspec.msgpack.Decoder(
    ChangelogEntry, dec_hook=_unpack_value
)
