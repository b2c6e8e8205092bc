"""The entry points for reading a file, which select the reader for its format."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from mfi_worker.files.delimited_reader import DelimitedReader
from mfi_worker.files.json_reader import JsonReader, looks_like_json
from mfi_worker.files.table_reader import build_filter_hint
from mfi_worker.files.text_file import open_text_file
from mfi_worker.model.errors import FatalError, UsageError
from mfi_worker.model.extras import require_extra
from mfi_worker.model.records import DecodeResult
from mfi_worker.serde.extractor import ExtractionPlan
lazy from mfi_worker.config import Settings

type FormatCallback = Callable[[str], object]
"""Receives a description of the file's format and layout, after the file has been read."""

_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


class FileReader(Protocol):
    """A single-pass reader for one format."""

    name: str
    format_details: list[str]
    """Phrases that describe the inferred format and layout to the user."""
    plan: ExtractionPlan | None
    """The settings resolved to columns. It is set by `read_batches`, and only for a table."""

    def read_batches(self) -> Iterator[DecodeResult]:
        """Yields the records that the input settings extract."""

    def read_raw_messages(self) -> Iterator[list[bytes]]:
        """Yields every record as a JSON message, without extracting its items."""

    def build_error(self, position: int, cause: str, /) -> FatalError:
        """Returns an error that names the file and the line or row number `position`."""


def read_file(
    path: str, settings: Settings, streaming: bool = False, report_format: FormatCallback = str
) -> Iterator[DecodeResult]:
    """Yields the records of `path`, or of standard input for `-`, in non-empty batches.

    Positions and indices are line numbers. An invalid record raises `FatalError`. With `streaming`,
    a partial batch is yielded when a pipe has no more input ready.
    """
    with _open_reader(path, settings, streaming, report_format) as reader:
        for batch in reader.read_batches():
            if batch.invalid_records:
                invalid_record = batch.invalid_records[0]
                cause = invalid_record.detail + build_filter_hint(invalid_record, reader.plan)
                raise reader.build_error(invalid_record.position, cause)
            if len(batch.records):
                yield batch


def read_raw_messages(
    path: str, settings: Settings, streaming: bool = False, report_format: FormatCallback = str
) -> Iterator[list[bytes]]:
    """Like `read_file`, but yields JSON messages. A table row maps column names to cells."""
    with _open_reader(path, settings, streaming, report_format) as reader:
        yield from filter(None, reader.read_raw_messages())


@contextmanager
def _open_reader(
    path: str, settings: Settings, streaming: bool, report_format: FormatCallback
) -> Iterator[FileReader]:
    if settings.format in ("avro", "protobuf"):
        raise UsageError(
            f"--format {settings.format} is for topics. A file can be json, csv, text or parquet."
        )
    reader: FileReader
    looks_like_parquet = path.lower().endswith(_PARQUET_SUFFIXES) or Path(path).is_dir()
    if settings.format == "parquet" or (looks_like_parquet and not settings.format):
        with require_extra("parquet", "Reading Parquet"):
            from mfi_worker.files.parquet_reader import ParquetReader
        reader = ParquetReader(path, settings)
        yield reader
    else:
        with open_text_file(path, settings.encoding, streaming) as source:
            is_json = settings.format == "json" if settings.format else looks_like_json(source)
            reader = JsonReader(source, settings) if is_json else DelimitedReader(source, settings)
            yield reader
    report_format(f"Read {reader.name} ({'; '.join(reader.format_details)})")
