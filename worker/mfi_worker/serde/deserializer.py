"""Deserializes Kafka messages, and applies the checks that need no stream state."""

from collections.abc import Callable, Iterator
from copy import replace

import numpy as np

from mfi_core import starts_from_sizes
from mfi_worker.config import Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.model.invalid_records import MAX_LABEL_BYTES, InvalidReason, InvalidRecord
from mfi_worker.model.keys import format_key
from mfi_worker.model.pipeline_config import KAFKA_KEY
from mfi_worker.model.records import (
    BoolArray,
    DecodeResult,
    Dictionaries,
    EncodedColumn,
    Int64Array,
    RawBatch,
    RecordBatch,
)
from mfi_worker.serde.decoder import MessageDecoder
from mfi_worker.serde.timestamps import MAX_DATETIME_MS

_MAX_CHUNK_BYTES = 2 << 20
"""Bounds memory: as Python objects, JSON can take 25 times its size. Smaller chunks are slower."""
_LARGE_MESSAGE_BYTES = 16 << 10
"""From this size, a message's strings enter the task's dictionaries only if it is valid."""
_MAX_FUTURE_MS = 3_600_000


class RecordDeserializer:
    """Turns batches of messages into records. Raises `UsageError` for an invalid expression."""

    def __init__(self, settings: Settings) -> None:
        self.has_registry = settings.schema_registry is not None
        self._decoder = MessageDecoder(settings)
        self._has_time_path = settings.time is not None
        self._is_windowed_by_key = settings.window_by == KAFKA_KEY
        self._is_grouped_by_key = settings.basket_by == KAFKA_KEY
        config = build_pipeline_config(settings)
        has_timed_remine = config.remine_size is not None and config.remine_size.unit == "ms"
        self._uses_timestamps = config.uses_event_time or has_timed_remine

    def deserialize(
        self,
        batch: RawBatch,
        values: list[bytes | None],
        get_keys: Callable[[], list[bytes | None]],
        dictionaries: Dictionaries,
        now_ms: int | None,
    ) -> DecodeResult:
        """Returns the records of `batch`, with their strings as ids of `dictionaries`.

        `values` are the messages' values. `get_keys` returns their keys, and is called only if a
        setting is `@key`. If `now_ms` is None, no record is rejected as `future`. Raises
        `ServiceUnavailableError` while the Schema Registry is down, and `FatalError` if it denies
        access.
        """
        result = self._decode_values(batch, values, dictionaries)
        if self._is_windowed_by_key or self._is_grouped_by_key:
            result = self._attach_kafka_keys(result, get_keys(), dictionaries)
        if self._uses_timestamps and not self._has_time_path:
            is_missing = batch.timestamps[result.indices] < 0
            detail = "it has no Kafka timestamp; see --time"
            result = _reject_records(result, is_missing, "bad_time", detail)
        if self._uses_timestamps and now_ms is not None:
            is_future = result.records.timestamps > now_ms + _MAX_FUTURE_MS
            result = _reject_records(result, is_future, "future", "its time is over an hour ahead")
        return result

    def _decode_values(
        self, batch: RawBatch, values: list[bytes | None], dictionaries: Dictionaries
    ) -> DecodeResult:
        chunk_records = []
        chunk_indices = []
        invalid_records = []
        for start, end in _split_into_chunks(batch.sizes):
            has_large_message = batch.sizes[start:end].max(initial=0) >= _LARGE_MESSAGE_BYTES
            chunk = self._decoder.decode_messages(
                values[start:end], None if has_large_message else dictionaries
            )
            chunk_records.append(chunk.records.encode_with(dictionaries))
            chunk_indices.append(chunk.indices + start)
            invalid_records += [
                InvalidRecord(int(batch.positions[start + index]), reason, detail)
                for index, reason, detail in chunk.invalid_records
            ]
        records = RecordBatch.concat(chunk_records)
        indices = np.concatenate(chunk_indices)
        timestamps = records.timestamps
        if not self._has_time_path:
            timestamps = batch.timestamps[indices].clip(0, MAX_DATETIME_MS)
        records = replace(records, timestamps=timestamps, positions=batch.positions[indices])
        return DecodeResult(records, indices, invalid_records)

    def _attach_kafka_keys(
        self, result: DecodeResult, message_keys: list[bytes | None], dictionaries: Dictionaries
    ) -> DecodeResult:
        """Returns `result` with the Kafka keys as its window keys, its session ids, or both."""
        distinct_keys = set(message_keys)
        if not all(distinct_keys):
            is_missing = np.array([not key for key in message_keys], np.bool_)[result.indices]
            reason: InvalidReason = "no_key" if self._is_windowed_by_key else "no_basket_id"
            result = _reject_records(result, is_missing, reason, "it has no Kafka key")
        if max(map(len, filter(None, distinct_keys)), default=0) > MAX_LABEL_BYTES:
            sizes = np.array([len(key or b"") for key in message_keys])[result.indices]
            detail = f"its key is longer than {MAX_LABEL_BYTES:,} bytes"
            result = _reject_records(result, sizes > MAX_LABEL_BYTES, "too_large", detail)
        texts_by_key = {key: format_key(key) if key else "" for key in distinct_keys}
        record_keys = map(message_keys.__getitem__, result.indices.tolist())
        column = EncodedColumn.from_strings(list(map(texts_by_key.__getitem__, record_keys)))
        records = result.records
        if self._is_windowed_by_key:
            records = replace(records, keys=column)
        if self._is_grouped_by_key:
            records = replace(records, session_ids=column)
        return result._replace(records=records.encode_with(dictionaries))


def _split_into_chunks(sizes: Int64Array) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each range of messages to decode at once, and at least one."""
    byte_offsets = starts_from_sizes(sizes)
    start = 0
    while True:
        max_byte_offset = byte_offsets[start] + _MAX_CHUNK_BYTES
        end_by_size = int(byte_offsets.searchsorted(max_byte_offset, "right")) - 1
        end = max(end_by_size, start + 1)
        yield start, end
        if end >= len(sizes):
            return
        start = end


def _reject_records(
    result: DecodeResult, is_invalid: BoolArray, reason: InvalidReason, detail: str
) -> DecodeResult:
    """Returns `result` with the records for which `is_invalid` is true in `invalid_records`."""
    if not is_invalid.any():
        return result
    positions = result.records.positions[is_invalid].tolist()
    invalid_records = [InvalidRecord(position, reason, detail) for position in positions]
    return DecodeResult(
        result.records.filter_rows(~is_invalid),
        result.indices[~is_invalid],
        result.invalid_records + invalid_records,
    )
