"""Opens a file or standard input as text, decompressing gzip if necessary."""

import codecs
import gzip
import io
import re
import select
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import length_hint
from pathlib import Path
from typing import Any

from mfi_worker.model.errors import FatalError, UsageError

_HEAD_CHARS = 64 * 1024
_READ_SIZE_BYTES = 256 * 1024
_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1\x15"
_BINARY_SUFFIXES = {".xlsx", ".xls", ".ods", ".avro", ".zip", ".bz2", ".xz", ".zst"}
_SEPARATOR = re.compile(r"[ \t,;|\[{]")

_HEAD_LINGER_SECONDS = 1.0
"""The total time for which a streaming source waits for more text to fill `head`."""
_BATCH_LINGER_SECONDS = 0.1
"""The total time for which a streaming source waits for more text to fill a batch."""


class TextFile:
    """A single-pass text source that retains its first characters, `head`, for format detection.

    `suffix` is the file extension in lower case, ignoring `.gz`. `is_streaming` marks a pipe whose
    records must be delivered as they arrive, without waiting for a full batch.
    """

    def __init__(
        self, name: str, suffix: str, stream: Any, encoding: str, is_streaming: bool
    ) -> None:
        self.name = name
        self.suffix = suffix
        self.is_streaming = is_streaming
        self._stream = stream
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        decoder = codecs.getincrementaldecoder("utf-8-sig" if is_utf8 else encoding)()
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._buffered_lines: Iterator[str] = iter(())
        self._remaining_linger_seconds = _HEAD_LINGER_SECONDS
        self.head = ""
        while len(self.head) < _HEAD_CHARS and (chunk := self.read_chunk()):
            self.head += chunk
            # The format cannot be detected until a complete line contains a separator.
            if _SEPARATOR.search(self.head.rpartition("\n")[0]) and self.should_flush():
                break
        self.is_streaming = is_streaming and bool(chunk)
        self._line_chunks = self._iter_line_chunks()

    def read_chunk(self) -> str:
        """Returns the next text after `head`, or "" at the end of the input."""
        read_bytes = self._stream.read1 if self.is_streaming else self._stream.read
        while True:
            data = read_bytes(_READ_SIZE_BYTES)
            if (text := self._decoder.decode(data, final=not data)) or not data:
                return text

    def iter_lines(self) -> Iterator[str]:
        """Returns the lines of the input, including those of `head`."""
        return chain.from_iterable(map(self._buffer_lines, self._line_chunks))

    def iter_remaining_chunks(self, chunk_chars: int) -> Iterator[str]:
        """Yields the lines that `iter_lines` has not, in chunks of about `chunk_chars`."""
        chunks = ["".join(self._buffered_lines)]
        for chunk in self._line_chunks:
            if sum(map(len, chunks)) >= chunk_chars:
                yield "".join(chunks)
                chunks = []
            chunks.append(chunk)
        yield "".join(chunks)

    def limit_line_count(self, max_lines: int) -> int:
        """Returns how many lines to request so that a streaming source blocks for at most one."""
        if not self.is_streaming:
            return max_lines
        return min(max_lines, length_hint(self._buffered_lines) or 1)

    def should_flush(self) -> bool:
        """Waits for input on a streaming source. Returns True if the linger time has expired."""
        if not self.is_streaming or length_hint(self._buffered_lines):
            return False
        start_time = time.monotonic()
        readable, _, _ = select.select([self._stream], [], [], self._remaining_linger_seconds)
        self._remaining_linger_seconds -= time.monotonic() - start_time
        if readable and self._remaining_linger_seconds > 0:
            return False
        self._remaining_linger_seconds = _BATCH_LINGER_SECONDS
        return True

    def build_error(self, line_number: int, cause: str) -> FatalError:
        return FatalError(f"{self.name}, line {line_number}: {cause}")

    def _buffer_lines(self, chunk: str) -> Iterator[str]:
        self._buffered_lines = iter(io.StringIO(chunk).readlines())
        return self._buffered_lines

    def _iter_line_chunks(self) -> Iterator[str]:
        """Yields the input in chunks that end at a line boundary."""
        partial_line: list[str] = []
        for chunk in chain([self.head], iter(self.read_chunk, "")):
            complete_lines, newline, remainder = chunk.rpartition("\n")
            if newline:
                yield "".join([*partial_line, complete_lines, newline])
                partial_line = []
            partial_line.append(remainder)
        yield "".join(partial_line)


def format_file_name(path: str) -> str:
    """Returns the name under which `path` appears in messages."""
    if path == "-":
        return "standard input"
    return path if path.isprintable() else repr(path)


@contextmanager
def open_text_file(path: str, encoding: str, streaming: bool = False) -> Iterator[TextFile]:
    """Opens `path`, or standard input for `-`. `streaming` applies only to an uncompressed pipe.

    I/O and decoding errors within the context are raised as a `FatalError` that names the file.
    """
    name = format_file_name(path)
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in _BINARY_SUFFIXES:
        raise UsageError(f"{name} is not a text file. Save or unpack it as CSV or JSON Lines.")
    hint = "Specify its encoding, as in --encoding cp1252 or --encoding utf-16."
    with ExitStack() as stack:
        try:
            stream: Any = (
                sys.stdin.buffer if path == "-" else stack.enter_context(_open_binary(path, name))
            )
            is_streaming = streaming and not stream.seekable()
            # A pipe may have delivered only the first byte so far.
            if stream.peek(2)[:2] in (_GZIP_MAGIC, _GZIP_MAGIC[:1]):
                stream = stack.enter_context(gzip.open(stream))
                is_streaming = False
            if stream.peek(5)[:5] == _PARQUET_MAGIC:
                raise UsageError(f"{name} is Parquet. Pass --format parquet.")
            source = TextFile(name, suffix, stream, encoding, is_streaming)
            if "\0" in source.head:
                raise FatalError(f"{name} contains NUL bytes, so it is not {encoding} text. {hint}")
            yield source
        except UnicodeError:
            raise FatalError(f"{name} is not {encoding} text. {hint}") from None
        except (OSError, EOFError, zlib.error) as error:
            raise FatalError(f"{name} cannot be read to its end: {error}") from None


def _open_binary(path: str, name: str) -> io.BufferedReader:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise UsageError(f"Cannot open {name}: {error.strerror}.") from None
