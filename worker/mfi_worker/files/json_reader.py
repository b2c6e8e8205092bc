"""Reads JSON Lines, a JSON array or concatenated JSON values, as one message per record."""

import json
import re
from collections.abc import Iterator
from copy import replace
from itertools import compress, islice
from typing import NamedTuple

import numpy as np

from mfi_worker.files.text_file import TextFile
from mfi_worker.model.errors import FatalError
from mfi_worker.model.invalid_records import MAX_MESSAGE_BYTES
from mfi_worker.model.records import DecodeResult
from mfi_worker.serde.decoder import MessageDecoder
from mfi_worker.serde.extractor import ExtractionPlan
lazy from mfi_worker.config import Settings

_BATCH_BYTES = 150_000
_LINES_PER_READ = 64
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(
    r'\s*(\{\s*(\}|"(?:[^"\\]|\\.)*"\s*:|$)|\[\s*([\[\]{"0-9-]|null|true|false))'
)
_RECORD_ARRAY_START = re.compile(r"\s*\[\s*[\[{\]]")
_NESTED_ARRAY_START = re.compile(r"\[\s*[\[{]")
_NON_WHITESPACE = re.compile(r"[^ \t\n\r]")
# Only the end offset of a value is needed here, so numbers are not converted.
_scan_value = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode


class _MessageBatch(NamedTuple):
    line_numbers: list[int]
    """The line on which each message starts."""
    messages: list[bytes]


class JsonReader:
    """A `FileReader` that deserializes records exactly as it would the messages of a topic."""

    def __init__(self, source: TextFile, settings: Settings) -> None:
        self._source = source
        self._settings = settings
        self.name = source.name
        self.format_details = ["JSON records"]
        self.plan: ExtractionPlan | None = None

    def build_error(self, line_number: int, cause: str) -> FatalError:
        return self._source.build_error(line_number, cause)

    def read_raw_messages(self) -> Iterator[list[bytes]]:
        return (batch.messages for batch in _read_message_batches(self._source))

    def read_batches(self) -> Iterator[DecodeResult]:
        decoder = MessageDecoder(self._settings.model_copy(update={"schema_registry": None}))
        for line_numbers, messages in _read_message_batches(self._source):
            # The decoder's positions are indices into `messages`.
            result = decoder.decode_messages(list(messages))
            positions = np.array(line_numbers, np.int64)[result.indices]
            invalid_records = [
                invalid_record._replace(position=line_numbers[invalid_record.position])
                for invalid_record in result.invalid_records
            ]
            records = replace(result.records, positions=positions)
            yield DecodeResult(records, positions, invalid_records)


def looks_like_json(source: TextFile) -> bool:
    return source.suffix in _JSON_SUFFIXES or bool(_JSON_START.match(source.head))


def _read_message_batches(source: TextFile) -> Iterator[_MessageBatch]:
    first_line, _, other_lines = source.head.lstrip().partition("\n")
    may_be_json_lines = (
        other_lines.strip()
        or (source.is_streaming and not _NESTED_ARRAY_START.match(first_line))
        or source.suffix in (".jsonl", ".ndjson")
    )
    if may_be_json_lines and _starts_with_json_value(first_line):
        return _read_json_lines(source)
    return _JsonScanner(source).read_batches()


def _starts_with_json_value(text: str) -> bool:
    try:
        _scan_value(text)
    except ValueError, RecursionError:
        return False
    return True


def _read_json_lines(source: TextFile) -> Iterator[_MessageBatch]:
    encoded_lines = map(str.encode, source.iter_lines())
    first_line_number = 1
    while True:
        lines: list[bytes] = []
        size_bytes = 0
        while size_bytes < _BATCH_BYTES and not (lines and source.should_flush()):
            new_lines = list(islice(encoded_lines, source.limit_line_count(_LINES_PER_READ)))
            if not new_lines:
                break
            lines += new_lines
            size_bytes += sum(map(len, new_lines))
        if not lines:
            return
        lines = list(map(bytes.strip, lines))
        line_numbers = range(first_line_number, first_line_number + len(lines))
        yield _MessageBatch(list(compress(line_numbers, lines)), list(filter(None, lines)))
        first_line_number += len(lines)


class _JsonScanner:
    """Splits JSON whose records are not one per line. It buffers about one chunk of the source."""

    def __init__(self, source: TextFile) -> None:
        self._source = source
        self._buffer = source.head
        self._offset = 0
        self._line_number = 1

    def read_batches(self) -> Iterator[_MessageBatch]:
        batch = _MessageBatch([], [])
        size_bytes = 0
        for line_number, message in self._read_records():
            batch.line_numbers.append(line_number)
            batch.messages.append(message)
            size_bytes += len(message)
            if size_bytes >= _BATCH_BYTES or self._should_flush():
                yield batch
                batch = _MessageBatch([], [])
                size_bytes = 0
        yield batch

    def _should_flush(self) -> bool:
        return (
            self._source.is_streaming
            and not _NON_WHITESPACE.search(self._buffer, self._offset)
            and self._source.should_flush()
        )

    def _read_records(self) -> Iterator[tuple[int, bytes]]:
        is_record_array = _RECORD_ARRAY_START.match(self._buffer)
        while self._peek_char():
            if is_record_array:
                yield from self._read_array_elements()
            else:
                yield self._read_value()

    def _read_array_elements(self) -> Iterator[tuple[int, bytes]]:
        self._consume_char("[")
        if self._peek_char() != "]":
            yield self._read_value()
            while self._peek_char() == ",":
                self._offset += 1
                yield self._read_value()
        self._consume_char("]")

    def _read_value(self) -> tuple[int, bytes]:
        """Returns the first line number and the text of the next value."""
        self._peek_char()
        while True:
            try:
                _, end = _scan_value(self._buffer, self._offset)
            except RecursionError:
                raise self._source.build_error(self._line_number, "JSON nested too deep") from None
            except json.JSONDecodeError as error:
                line_number = self._line_number + self._buffer.count("\n", self._offset, error.pos)
                if len(self._buffer) - self._offset > MAX_MESSAGE_BYTES:
                    cause = f"not JSON, or a record over {MAX_MESSAGE_BYTES:,} bytes: {error.msg}"
                    raise self._source.build_error(line_number, cause) from None
                # The value may be valid, and truncated by the end of the buffer.
                if not self._refill_buffer():
                    raise self._source.build_error(line_number, f"not JSON: {error.msg}") from None
            else:
                record = (self._line_number, self._buffer[self._offset : end].encode())
                self._advance_to(end)
                return record

    def _consume_char(self, expected: str) -> None:
        if (actual := self._peek_char()) != expected:
            problem = f"found {actual!r}" if actual else "the file ends"
            cause = f"not JSON: expected {expected!r}, but {problem}"
            raise self._source.build_error(self._line_number, cause)
        self._offset += 1

    def _peek_char(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the input."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._offset)):
            self._advance_to(len(self._buffer))
            if not self._refill_buffer():
                return ""
        self._advance_to(match.start())
        return match[0]

    def _advance_to(self, offset: int) -> None:
        self._line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def _refill_buffer(self) -> bool:
        """Drops the consumed text and appends a chunk. Returns False at the end of the input."""
        chunk = self._source.read_chunk()
        self._buffer = self._buffer[self._offset :] + chunk
        self._offset = 0
        return bool(chunk)
