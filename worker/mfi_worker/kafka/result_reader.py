"""Reads results from the output topic, with the parts of each joined into one."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import msgspec
from confluent_kafka import OFFSET_BEGINNING

from mfi_worker.config import Settings
from mfi_worker.kafka.clients import ClientFactory
from mfi_worker.kafka.consumer import TopicReader
from mfi_worker.kafka.errors import OffsetOutOfRangeError
from mfi_worker.kafka.result_parts import ConsumerRecord, ResultAssembler, ResultPart
from mfi_worker.model.errors import FatalError, ServiceUnavailableError
from mfi_worker.model.results import DECODE_ERRORS, ItemsetEntry, Json, ResultRecord, RuleEntry

log = logging.getLogger(__name__)

_ValidatedRecord = ResultRecord[list[ItemsetEntry], list[RuleEntry]]

_READ_TIMEOUT_SECONDS = 30
"""A read to the topic's end fails after this long without a message."""
_POLL_TIMEOUT_SECONDS = 0.1
_MAX_POLL_RECORDS = 500
_LOOKBACK_FACTOR = 4
"""The search for the latest result reads the last 4, 16, 64, ... offsets of a partition."""


def read_results(
    settings: Settings,
    *,
    from_start: bool,
    follow: bool,
    stop: threading.Event | None = None,
    kind: str | None = None,
    key: str | None = None,
    every_key: bool = False,
) -> Iterator[Json]:
    """Yields committed results, each as one part.

    Args:
        from_start: Begin at the topic's first offset, instead of with the latest current result.
        follow: Wait for new results until `stop` is set, instead of ending at the topic's end.
        kind: Only results of this kind.
        key: Only results with this key.
        every_key: Begin with the latest current result of every key, which reads the whole topic.
    """
    stop = stop or threading.Event()
    client_factory = ClientFactory(settings)
    topic = settings.output_topic
    partitions = client_factory.fetch_partitions(topic)
    if partitions is None:
        if not follow:
            raise FatalError(f"The topic {topic} does not exist: check --output-topic.")
        log.warning("Waiting for the topic %s to be created", topic)
    while partitions is None:
        if stop.wait(0.25):
            return
        partitions = client_factory.fetch_partitions(topic)
    with closing(_ResultReader(client_factory, settings, kind, key, stop)) as reader:
        if from_start:
            reader.seek_to_beginning(partitions)
        elif (latest := reader.find_latest_result(partitions)) is not None:
            if every_key and latest["key"] is not None:
                yield from reader.read_latest_result_per_key(partitions)
            else:
                yield latest
        if from_start or follow:
            for _, result in reader.read_results(partitions, follow):
                yield result


class _TimestampedResult(NamedTuple):
    timestamp_ms: int
    """The Kafka timestamp of the result's last part."""
    result: Json


class _ResultReader:
    """Reads the results that match `kind` and `key`. A read continues where the last one ended."""

    def __init__(
        self,
        client_factory: ClientFactory,
        settings: Settings,
        kind: str | None,
        key: str | None,
        stop: threading.Event,
    ) -> None:
        self._client_factory = client_factory
        self._kind = kind
        self._key = key
        self._stop = stop
        self._joiner = ResultAssembler()
        self._positions: dict[int, int] = {}
        self._reader = TopicReader(
            client_factory,
            # The group is never joined, so any -X group.id is acceptable.
            settings.get_kafka_properties().get("group.id", settings.group),
            settings.output_topic,
            skip_deleted_records=True,
            require_group_access=False,
            query_timeout_seconds=_READ_TIMEOUT_SECONDS,
        )

    def close(self) -> None:
        self._reader.close()

    def seek_to_beginning(self, partitions: list[int]) -> None:
        self._positions = dict.fromkeys(partitions, OFFSET_BEGINNING)

    def find_latest_result(self, partitions: list[int]) -> Json | None:
        """Returns the current result with the highest timestamp, and seeks to the topic's end."""
        candidates = filter(None, map(self._find_latest_in_partition, partitions))
        latest = max(candidates, key=lambda candidate: candidate.timestamp_ms, default=None)
        return latest.result if latest else None

    def read_latest_result_per_key(self, partitions: list[int]) -> Iterator[Json]:
        """Yields each key's last current result, sorted by key.

        An idle key's result may be at any offset, so this reads the whole topic. It decodes only
        the headers of superseded results.
        """
        self.seek_to_beginning(partitions)
        latest_parts: dict[tuple[str, int], list[ResultPart]] = {}
        for parts in self._read_parts(partitions, follow=False):
            if parts[0].is_current:
                key, input_partition = parts[0].window_id
                latest_parts[key or "", input_partition or 0] = parts
        for window_key in sorted(latest_parts):
            if result := _decode_result(latest_parts.pop(window_key)):
                yield result

    def read_results(self, partitions: list[int], follow: bool) -> Iterator[_TimestampedResult]:
        for parts in self._read_parts(partitions, follow):
            if result := _decode_result(parts):
                yield _TimestampedResult(parts[-1].record.timestamp_ms, result)

    def _find_latest_in_partition(self, partition: int) -> _TimestampedResult | None:
        try:
            low_offset, high_offset = self._reader.fetch_offset_range(partition)
        except ServiceUnavailableError as error:
            raise FatalError(str(error)) from None
        self._positions[partition] = high_offset
        start_offset = high_offset
        lookback = _LOOKBACK_FACTOR
        latest = None
        while latest is None and start_offset > low_offset and not self._stop.is_set():
            start_offset = max(low_offset, high_offset - lookback)
            lookback *= _LOOKBACK_FACTOR
            self._positions[partition] = start_offset
            for candidate in self.read_results([partition], follow=False):
                if candidate.result.get("current", True):
                    latest = candidate
        return latest

    def _read_parts(self, partitions: list[int], follow: bool) -> Iterator[list[ResultPart]]:
        """Yields the parts of each complete result that matches `kind` and `key`."""
        for record in self._read_records(partitions, follow):
            part = ResultPart.decode(record)
            if part is None:
                _log_skipped_record(record)
                continue
            is_selected = self._kind in (None, part.kind) and self._key in (None, part.window_id[0])
            if is_selected and (parts := self._joiner.add(part)):
                yield parts

    def _read_records(self, partitions: list[int], follow: bool) -> Iterator[ConsumerRecord]:
        self._reader.assign({partition: self._positions[partition] for partition in partitions})
        unfinished_partitions = set(partitions)
        deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
        while (follow or unfinished_partitions) and not self._stop.is_set():
            try:
                polled = self._reader.poll(_MAX_POLL_RECORDS, _POLL_TIMEOUT_SECONDS, linger=False)
            except OffsetOutOfRangeError as error:
                raise self._build_error(error.kafka_error.str()) from None
            for record in map(ConsumerRecord.from_message, polled.records):
                if self._stop.is_set():
                    return
                self._positions[record.partition] = record.offset + 1
                yield record
            if polled.transient_errors:
                raise self._build_error(polled.transient_errors[0])
            unfinished_partitions.difference_update(polled.end_offsets)
            if polled.records or polled.end_offsets:
                deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
            elif not follow and time.monotonic() > deadline:
                raise self._build_error(self._client_factory.get_last_error_message())

    def _build_error(self, cause: str) -> FatalError:
        return FatalError(f"Cannot read {self._reader.topic}: {cause}")


def _decode_result(parts: list[ResultPart]) -> Json | None:
    """Returns the parts as one result. If any is invalid, logs a warning and returns None."""
    try:
        decoded_parts = [msgspec.json.decode(part.record.value) for part in parts]
        msgspec.convert(decoded_parts, list[_ValidatedRecord], str_keys=True)
    except DECODE_ERRORS:
        _log_skipped_record(parts[0].record)
        return None
    result, *later_parts = decoded_parts
    for later_part in later_parts:
        result["itemsets"] += later_part["itemsets"]
        if later_part.get("rules"):
            result["rules"] = (result.get("rules") or []) + later_part["rules"]
    return {**result, "part": 1, "parts": 1}


def _log_skipped_record(record: ConsumerRecord) -> None:
    log.warning(
        "Skipped offset %s of partition %s: not a version 1 result", record.offset, record.partition
    )
