"""Columns as packed little-endian integers. All state formats store them in this way.

Unpacking raises ValueError for any inconsistency, because the kernels do not check their input.
"""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, field
from numpy.typing import NDArray

from mfi_core import Baskets, CsrArray, StringArray, Window, starts_from_sizes
from mfi_worker.model.batch_range import BatchRange
from mfi_worker.model.pipeline_config import Count, StateStruct, Timestamp
from mfi_worker.model.records import EncodedColumn, Int64Array, RecordBatch
from mfi_worker.stream.landmark import LandmarkTree, LandmarkView

_MIN_NARROWED_LENGTH = 64
"""Finding a narrower width for a shorter array costs more than the bytes that it saves."""


class PackedIntegers(StateStruct, array_like=True):
    base: Timestamp
    width: Literal[1, 2, 4, 8]
    data: bytes
    """Each value minus `base`, in `width` bytes."""


class PackedBaskets(StateStruct, array_like=True):
    """A column of keys or ids is stored as baskets of one item."""

    label_sizes: PackedIntegers
    text: bytes
    basket_sizes: PackedIntegers
    items: PackedIntegers


class PackedRecords(StateStruct, array_like=True):
    baskets: PackedBaskets
    timestamps: PackedIntegers
    position_counts: PackedIntegers
    positions: PackedIntegers
    keys: PackedBaskets | None
    session_ids: PackedBaskets | None


class PackedLandmark(StateStruct):
    distinct: PackedBaskets
    weights: PackedIntegers
    """How often each distinct basket has occurred."""
    min_timestamp: Timestamp = field(name="first_time")
    max_timestamp: Timestamp = field(name="last_time")
    position_bounds: list[Count] = field(name="origins")
    """Each partition's lowest and highest position, in pairs."""
    checksum: Annotated[bytes, Meta(min_length=8, max_length=8)] | None


def pack_integers(values: NDArray[Any]) -> PackedIntegers:
    if len(values) < _MIN_NARROWED_LENGTH:
        return PackedIntegers(0, 8, values.astype("<i8", copy=False).tobytes())
    base = int(values.min())
    width: Any = np.min_scalar_type(int(values.max()) - base).itemsize
    differences = values - base if base else values
    return PackedIntegers(base, width, differences.astype(f"<u{width}").tobytes())


def unpack_integers(packed: PackedIntegers) -> Int64Array:
    return np.frombuffer(packed.data, f"<u{packed.width}").astype(np.int64) + packed.base


def pack_baskets(baskets: Baskets) -> PackedBaskets:
    return PackedBaskets(
        pack_integers(baskets.labels.sizes),
        baskets.labels.utf8.values.tobytes(),
        pack_integers(baskets.sizes),
        pack_integers(baskets.items),
    )


def unpack_baskets(packed: PackedBaskets) -> Baskets:
    text = np.frombuffer(bytearray(packed.text), np.uint8)
    labels = StringArray(_unpack_rows(packed.label_sizes, text))
    rows = _unpack_rows(packed.basket_sizes, unpack_integers(packed.items))
    baskets = Baskets(labels, *rows)
    if len(baskets.items) < len(rows.values):
        raise ValueError("an item is repeated within a basket")
    return baskets


def pack_column(column: EncodedColumn) -> PackedBaskets:
    column = column.compact()
    return pack_baskets(
        Baskets.from_arrays_unchecked(column.labels, np.arange(len(column.ids) + 1), column.ids)
    )


def unpack_column(packed: PackedBaskets) -> EncodedColumn:
    baskets = unpack_baskets(packed)
    if (baskets.sizes != 1).any():
        raise ValueError("a row does not have exactly one key or id")
    return EncodedColumn(baskets.labels, baskets.items)


def pack_records(records: RecordBatch) -> PackedRecords:
    return PackedRecords(
        pack_baskets(records.to_baskets()),
        pack_integers(records.timestamps),
        pack_integers(records.position_rows.sizes),
        pack_integers(records.positions),
        None if records.keys is None else pack_column(records.keys),
        None if records.session_ids is None else pack_column(records.session_ids),
    )


def unpack_records(packed: PackedRecords) -> RecordBatch:
    baskets = unpack_baskets(packed.baskets)
    timestamps = unpack_integers(packed.timestamps)
    positions = _unpack_rows(packed.position_counts, unpack_integers(packed.positions))
    keys = unpack_column(packed.keys) if packed.keys else None
    session_ids = unpack_column(packed.session_ids) if packed.session_ids else None
    lengths = [len(column.ids) for column in (keys, session_ids) if column is not None]
    if len({len(baskets), len(timestamps), len(positions.sizes), *lengths}) > 1:
        raise ValueError("the columns of a batch differ in length")
    return RecordBatch(
        baskets.starts,
        EncodedColumn(baskets.labels, baskets.items),
        timestamps,
        positions.values,
        None if (positions.sizes == 1).all() else positions.starts,
        keys,
        session_ids,
    )


def pack_landmark(view: LandmarkView) -> PackedLandmark:
    tree = view.update_tree()
    baskets, weights = tree.window.get_distinct_baskets()
    min_timestamp, max_timestamp, position_bounds, checksum = tree.batch_range
    return PackedLandmark(
        pack_baskets(baskets),
        pack_integers(weights),
        min_timestamp,
        max_timestamp,
        position_bounds.tolist(),
        None if checksum is None else checksum.to_bytes(8, "little"),
    )


def unpack_landmark(packed: PackedLandmark) -> LandmarkView:
    weights = unpack_integers(packed.weights)
    if sum(weights.tolist()) > 1 << 62 or len(packed.position_bounds) % 2:
        raise ValueError("a landmark's weights or offsets are out of range")
    window = Window()
    window.extend_distinct(unpack_baskets(packed.distinct), weights)
    batch_range = BatchRange(
        packed.min_timestamp,
        packed.max_timestamp,
        np.array(packed.position_bounds, np.int64),
        None if packed.checksum is None else int.from_bytes(packed.checksum, "little"),
    )
    return LandmarkView(LandmarkTree(window, batch_range), len(window), None)


def _unpack_rows(packed_sizes: PackedIntegers, values: NDArray[Any]) -> CsrArray:
    sizes = unpack_integers(packed_sizes)
    if ((sizes < 0) | (sizes > len(values))).any() or sizes.sum() != len(values):
        raise ValueError(f"the row sizes do not add up to the {len(values)} values")
    return CsrArray(starts_from_sizes(sizes), values)
