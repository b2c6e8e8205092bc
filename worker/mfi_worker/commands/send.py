"""`mfi send`: serializes a file as Kafka records."""

from collections.abc import Iterator
from typing import Any

import msgspec

from mfi_worker.config import Settings
from mfi_worker.display.stdio import print_stderr
from mfi_worker.files import read_raw_messages
lazy from mfi_worker.commands.file_input import read_file_baskets
lazy from mfi_worker.mining.results import format_timestamp

type KeyValueBatch = list[tuple[bytes | None, bytes]]


def serialize_file(path: str, settings: Settings, raw: bool) -> Iterator[KeyValueBatch]:
    """Yields batches of record keys and values: the file's rows if `raw`, else its baskets."""
    if raw:
        return _serialize_rows(path, settings)
    return _serialize_baskets(path, settings)


def _serialize_rows(path: str, settings: Settings) -> Iterator[KeyValueBatch]:
    def print_format(description: str) -> None:
        print_stderr(f"{description}.")

    for batch in read_raw_messages(path, settings, streaming=True, report_format=print_format):
        yield [(None, value) for value in batch]


def _serialize_baskets(path: str, settings: Settings) -> Iterator[KeyValueBatch]:
    """Serializes each basket as an array or, with `--time`, as an object with `items` and `time`.

    The event time is not used as the Kafka timestamp, because retention would immediately delete
    the records of an old file.
    """
    for batch in read_file_baskets(path, settings, streaming=True):
        values: list[Any] = batch.to_baskets().tolist()
        if settings.basket_by or settings.basket_every:
            values = [sorted(items) for items in values]
        if settings.time:
            values = [
                {"items": items, "time": format_timestamp(timestamp_ms)}
                for items, timestamp_ms in zip(values, batch.timestamps.tolist(), strict=True)
            ]
        keys = (
            [None] * len(values) if batch.keys is None else map(str.encode, batch.keys.to_strings())
        )
        yield list(zip(keys, map(msgspec.json.encode, values), strict=True))
