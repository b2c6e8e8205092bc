"""Holds records that are ahead of the watermark, so that earlier ones can be processed first."""

import numpy as np

from mfi_worker.model.records import MAX_TIMESTAMP, Dictionaries, RecordBatch
from mfi_worker.stream.micro_batch import MicroBatch

_MAX_MERGED_ROWS = 4096


class ReorderBuffer:
    def __init__(self, batches: list[RecordBatch], dictionaries: Dictionaries) -> None:
        self._batches: list[tuple[int, RecordBatch]] = []
        """Each batch with its lowest timestamp, in order of arrival."""
        for records in batches:
            self._append(records.encode_with(dictionaries))

    def __len__(self) -> int:
        return sum(len(records) for _, records in self._batches)

    @property
    def min_timestamp(self) -> int:
        return min((timestamp for timestamp, _ in self._batches), default=MAX_TIMESTAMP)

    def get_batches(self) -> list[RecordBatch]:
        return [records for _, records in self._batches]

    def add_and_release(self, records: RecordBatch | None, batch: MicroBatch) -> RecordBatch | None:
        """Adds the batch's `records`, and returns all records up to its `release_until_ms`.

        They are sorted by timestamp. One that arrived late is sorted by its watermark instead.
        """
        release_until_ms = batch.release_until_ms
        if self.min_timestamp > release_until_ms:
            if not records:
                return None
            if batch.record_watermarks is None and records.max_timestamp <= release_until_ms:
                return records
        released = self._pop_until(release_until_ms)
        sort_keys = [part.timestamps for part in released]
        if records:
            watermarks = batch.record_watermarks
            if watermarks is None:
                watermarks = np.maximum.accumulate(records.timestamps)
            is_released = records.timestamps <= release_until_ms
            if not is_released.all():
                self._append(records.filter_rows(~is_released))
            if is_released.any():
                released.append(records.filter_rows(is_released))
                sort_keys.append(np.maximum(records.timestamps, watermarks)[is_released])
        if not released:
            return None
        records = RecordBatch.concat(released)
        keys = np.concatenate(sort_keys)
        if (keys[1:] >= keys[:-1]).all():
            return records
        return records.take(np.argsort(keys, kind="stable"))

    def _append(self, records: RecordBatch) -> None:
        """Merges small batches of similar size, so that a slow stream leaves few of them."""
        while self._batches:
            last = self._batches[-1][1]
            if len(last) > 2 * len(records) or len(last) + len(records) > _MAX_MERGED_ROWS:
                break
            records = RecordBatch.concat([last, records])
            self._batches.pop()
        self._batches.append((records.min_timestamp, records))

    def _pop_until(self, timestamp: int) -> list[RecordBatch]:
        popped = []
        kept = []
        for min_timestamp, records in self._batches:
            if min_timestamp > timestamp:
                kept.append((min_timestamp, records))
                continue
            is_released = records.timestamps <= timestamp
            popped.append(records.filter_rows(is_released))
            if popped[-1] is not records:
                remainder = records.filter_rows(~is_released)
                kept.append((remainder.min_timestamp, remainder))
        self._batches = kept
        return popped
