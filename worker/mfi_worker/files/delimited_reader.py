"""Reads a text file of rows, either as a table or as one basket per row.

After the first batch, a large CSV table is parsed by Arrow wherever that matches `csv.reader`.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import chain, pairwise, repeat
from operator import ne
from typing import Any, NamedTuple

import msgspec
import numpy as np
lazy import pyarrow
lazy from pyarrow import compute, csv

from mfi_worker.files import schema_inference as inference
from mfi_worker.files.dialects import WHITESPACE, Dialect, Row, RowReader, detect_dialect
from mfi_worker.files.item_columns import BASKET_PER_ROW, infer_item_layout, validate_basket_rows
from mfi_worker.files.table import TableSchema, get_column_references, is_positional_reference
from mfi_worker.files.table_reader import ColumnBlock, TableChunks, read_table
from mfi_worker.files.text_file import TextFile
from mfi_worker.model.errors import FatalError, UsageError
from mfi_worker.model.records import DecodeResult, Int64Array
from mfi_worker.serde.columns import ParsedBatch, find_true_indices
from mfi_worker.serde.extractor import ExtractionPlan, FieldExtractor
lazy from mfi_worker.config import Settings

_BLOCK_CHARS = 4 << 20
_MIN_ARROW_CHARS = 1 << 20
"""For less text, importing pyarrow takes longer than parsing with `csv.reader`."""
_QUOTE = ord('"')
_NEWLINE = ord("\n")


class DelimitedReader:
    """A `FileReader` for all dialects. The constructor reads one batch, to infer the header."""

    def __init__(self, source: TextFile, settings: Settings) -> None:
        self._source = source
        self._settings = settings
        self._dialect = detect_dialect(source, settings.delimiter, settings.format)
        self._row_reader = RowReader(source, self._dialect)
        self._buffered_batches: list[ParsedBatch] = []
        self._sample: list[Row] = []
        self._sample_line_numbers: list[int] = []
        self._schema: TableSchema | None = None
        self._raw_header: Row | None = None
        self.name = source.name
        self.format_details = [self._dialect.description]
        self.plan: ExtractionPlan | None = None
        if (first_batch := next(self._row_reader, None)) is not None:
            self._buffered_batches.append(first_batch)
            self._sample = inference.build_sample(first_batch.records)
            self._sample_line_numbers = first_batch.indices[: inference.SAMPLE_ROWS].tolist()
            self._infer_schema(first_batch)

    def build_error(self, line_number: int, cause: str) -> FatalError:
        return self._source.build_error(line_number, cause)

    def read_raw_messages(self) -> Iterator[list[bytes]]:
        """Yields a table's rows as JSON objects, and other rows as arrays of non-blank cells."""
        schema = self._schema
        self.format_details.insert(0, "an object a row" if schema else "an array a row")
        for batch in self._iter_row_batches():
            if schema:
                self._normalize_rows(batch, schema, is_open_ended=False)
            rows: Any = map(map, repeat(str.strip), batch.records)
            if schema:
                names = [name or str(number) for number, name in enumerate(schema.column_names, 1)]
                rows = map(dict, map(zip, repeat(names), rows))
            else:
                rows = map(list, map(filter, repeat(None), rows))
            yield list(map(msgspec.json.encode, rows))

    def read_batches(self) -> Iterator[DecodeResult]:
        if not self._buffered_batches:
            self.format_details = ["empty"]
            return iter(())
        return self._read_table(self._schema) if self._schema else self._read_basket_rows()

    def _read_table(self, schema: TableSchema) -> Iterator[DecodeResult]:
        settings = self._settings
        self.plan, unused_columns = schema.build_plan(settings)
        layout = infer_item_layout(schema, self._sample, unused_columns, settings)
        self.format_details.insert(0, layout.description)
        if layout.kind in ("cells", "open_ended") and len(layout.columns) > 1:
            settings = self._exclude_padding_tokens()
        read_chunks = partial(self._read_table_chunks, schema, layout.kind == "open_ended")
        return read_table(schema, self.plan, layout, settings, read_chunks)

    def _read_basket_rows(self) -> Iterator[DecodeResult]:
        settings = self._settings
        if settings.header is None and self._dialect.has_header is None:
            is_explicit = settings.delimiter not in (None, WHITESPACE)
            delimiter = None if is_explicit else self._dialect.delimiter
            validate_basket_rows(self.name, self._sample, self._sample_line_numbers, delimiter)
        self.format_details.insert(0, BASKET_PER_ROW)
        plan = ExtractionPlan.from_settings(settings)
        extractor = FieldExtractor(self._exclude_padding_tokens(), plan, lambda _, rows: rows)
        return map(extractor.extract_records, self._iter_row_batches())

    def _iter_row_batches(self) -> Iterator[ParsedBatch]:
        # Popping releases the buffered batch as soon as it has been processed.
        replayed_batches = (
            self._buffered_batches.pop() for _ in range(len(self._buffered_batches))
        )
        return chain(replayed_batches, self._row_reader)

    def _exclude_padding_tokens(self) -> Settings:
        """Returns the settings with the null tokens that pad rows added to `exclude`."""
        tokens = inference.find_padding_tokens(self._sample, self._raw_header is not None)
        self.format_details += [f"{token} as blank" for token in tokens]
        return self._settings.model_copy(update={"exclude": (*self._settings.exclude, *tokens)})

    def _infer_schema(self, first_batch: ParsedBatch) -> None:
        """Sets the schema if the file is a table. Drops titles and header from `first_batch`."""
        header_index = self._find_header_index()
        header = None
        if header_index is None:
            self.format_details.append("no header")
            if not (self._settings.fields or get_column_references(self._settings)):
                return
        else:
            self.format_details.append(f"header on line {self._sample_line_numbers[header_index]}")
            header = self._sample[header_index]
            self._raw_header = first_batch.records[header_index]
            first_batch.keep_records(
                [index > header_index for index in range(len(first_batch.records))]
            )
            self._sample = [row for row in self._sample[header_index + 1 :] if row != header]
        self._schema = TableSchema(self.name, header, max(map(len, first_batch.records), default=0))

    def _find_header_index(self) -> int | None:
        """Returns the index of the header in the sample, or None if there is no header."""
        settings = self._settings
        sample = self._sample
        references = get_column_references(settings)
        if self._dialect.has_header is not None or settings.header is False:
            return 0 if self._dialect.has_header else None
        if names := [name for name in references if not is_positional_reference(name)]:
            return inference.find_header_by_names(sample, names)
        is_header_required = settings.header or (settings.fields and not references)
        if self._dialect.delimiter == WHITESPACE and not is_header_required:
            return 0 if inference.has_space_delimited_header(sample) else None
        header_index = inference.infer_header_index(sample)
        if header_index is not None or not is_header_required:
            return header_index

        header_index = inference.find_header_by_names(sample, [])
        header, *body = sample[header_index:]
        looks_like_data = len(inference.find_recurring_cells(header, body)) * 2 > len(set(header))
        if looks_like_data and not settings.header:
            raise UsageError(
                f"The first row of {self.name} looks like data, not like column names. "
                "Pass --no-header to number the columns, or --header to use it as the header."
            )
        # The first row is not a title merely because the baskets after it are wider.
        if looks_like_data and not inference.is_one_hot_matrix(sample[header_index:]):
            return 0
        return header_index

    def _read_table_chunks(
        self, schema: TableSchema, is_open_ended: bool, columns: list[int]
    ) -> TableChunks:
        def normalize_batches(batches: Iterable[ParsedBatch]) -> Iterator[ParsedBatch]:
            return (self._normalize_rows(batch, schema, is_open_ended) for batch in batches)

        def parse_rows(lines: Iterable[str], line_number: int) -> Iterator[ParsedBatch]:
            return normalize_batches(RowReader(self._source, self._dialect, lines, line_number))

        if is_open_ended or self._source.is_streaming or self._dialect.non_csv_substrings is None:
            return normalize_batches(self._iter_row_batches())
        remaining_chunks = _read_csv_blocks(
            self._source.iter_remaining_chunks(_BLOCK_CHARS),
            self._row_reader.next_line_number,
            partial(_parse_csv_block, dialect=self._dialect, schema=schema, columns=columns),
            parse_rows,
        )
        return chain(normalize_batches(self._buffered_batches), remaining_chunks)

    def _normalize_rows(
        self, batch: ParsedBatch, schema: TableSchema, is_open_ended: bool
    ) -> ParsedBatch:
        """Pads rows to the table's width, and drops comments and repeated headers, in place."""
        width = schema.width
        if self._raw_header in batch.records:
            batch.keep_records(list(map(ne, batch.records, repeat(self._raw_header))))
        if width > 1 and not is_open_ended and 1 in map(len, batch.records):
            batch.keep_records(
                [len(row) > 1 or not inference.COMMENT.match(row[0]) for row in batch.records]
            )
        for index in find_true_indices(map(ne, map(len, batch.records), repeat(width))):
            row = batch.records[index]
            if not is_open_ended and "".join(row[width:]).strip():
                raise self.build_error(
                    int(batch.indices[index]),
                    f"{len(row)} cells, but the table has {width} columns. "
                    "Quote any cell that contains the delimiter.",
                )
            row += repeat("", width - len(row))
        return batch


# Parsing with Arrow


class _ParsedBlock(NamedTuple):
    line_count: int
    row_offsets: Int64Array
    """The zero-based line, within the block, on which each row starts."""
    arrays: dict[int, Any]
    """Empty if the block requires the row path, such as for a blank row or a repeated header."""


def _read_csv_blocks(
    texts: Iterator[str],
    line_number: int,
    parse_block: Callable[[str], _ParsedBlock | None],
    parse_rows: Callable[[Iterable[str], int], Iterator[ParsedBatch]],
) -> TableChunks:
    """Parses `texts`, which are whole lines from `line_number` on. `parse_rows` is the fallback."""

    def parse_text_as_rows(text: str, first_line_number: int) -> Iterator[ParsedBatch]:
        return parse_rows(io.StringIO(text), first_line_number)

    with ThreadPoolExecutor(1) as executor:
        # `pairwise` reads one ahead, so Arrow parses the next text while this one is extracted.
        tasks = ((text, executor.submit(parse_block, text)) for text in texts)
        for (text, future), (next_text, _) in pairwise(chain(tasks, [("", Future())])):
            if (block := future.result()) is None:
                # The text may end inside a quoted cell, so one parser must read all the rest.
                remaining_texts = chain([text, next_text], texts)
                lines = chain.from_iterable(map(io.StringIO, remaining_texts))
                yield from parse_rows(lines, line_number)
                return
            iter_row_batches = partial(parse_text_as_rows, text, line_number)
            if block.arrays:
                yield ColumnBlock(line_number + block.row_offsets, block.arrays, iter_row_batches)
            else:
                yield from iter_row_batches()
            line_number += block.line_count


def _parse_csv_block(
    text: str, dialect: Dialect, schema: TableSchema, columns: list[int]
) -> _ParsedBlock | None:
    """Returns None if `text` is short, its quotes violate RFC 4180, or pyarrow is not installed."""
    if len(text) < _MIN_ARROW_CHARS or not columns or not find_spec("pyarrow"):
        return None
    data = (text if text.endswith("\n") else text + "\n").encode()
    delimiter = ord(dialect.delimiter)
    byte_array = np.frombuffer(data, np.uint8)
    line_ends = np.flatnonzero(byte_array == _NEWLINE)
    line_starts = np.append(0, line_ends[:-1] + 1)
    is_row_start = line_starts < line_ends
    if b'"' in data:
        quotes = np.flatnonzero(byte_array == _QUOTE)
        outer_bytes = byte_array[np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])]
        if len(quotes) % 2 or not np.isin(outer_bytes, [_QUOTE, _NEWLINE, delimiter]).all():
            return None
        is_row_start &= np.searchsorted(quotes, line_starts) % 2 == 0
    row_offsets = np.flatnonzero(is_row_start)
    fallback = _ParsedBlock(len(line_ends), row_offsets, {})

    if any(substring in text for substring in dialect.non_csv_substrings or ()):
        return fallback
    arrays = _read_arrow_columns(data, dialect.delimiter, schema.width, columns)
    if not arrays or len(arrays[columns[0]]) != len(row_offsets):
        return fallback
    first_bytes = byte_array[line_starts[row_offsets]]
    may_have_blank_row = np.isin(first_bytes, [delimiter, _QUOTE, *b" \t"]).any()
    if may_have_blank_row and _may_contain_row(arrays, [""] * schema.width):
        return fallback
    may_have_header = schema.has_header and max(schema.column_names, key=len) in text
    if may_have_header and _may_contain_row(arrays, schema.column_names):
        return fallback
    return _ParsedBlock(len(line_ends), row_offsets, arrays)


def _read_arrow_columns(
    data: bytes, delimiter: str, width: int, columns: list[int]
) -> dict[int, Any]:
    """Returns string arrays by column index, or {} unless every row has `width` cells."""
    all_names = list(map(str, range(width)))
    selected_names = list(map(str, columns))
    try:
        table = csv.read_csv(
            pyarrow.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=all_names),
            csv.ParseOptions(delimiter=delimiter, newlines_in_values=b'"' in data),
            csv.ConvertOptions(
                column_types=dict.fromkeys(selected_names, pyarrow.large_string()),
                include_columns=selected_names,
                check_utf8=False,
            ),
        )
    except pyarrow.ArrowInvalid:
        return {}
    return {column: table[str(column)].chunk(0) for column in columns} if len(table) else {}


def _may_contain_row(arrays: dict[int, Any], row: Row) -> bool:
    """Whether every array contains its cell of `row`. False positives are possible."""

    def contains_cell(array: Any, cell: str) -> bool:
        trimmed = compute.utf8_trim_whitespace(array)
        # An equality test needs an Arrow scalar, whose import of pandas costs more than all checks.
        if cell:
            matches = compute.starts_with(trimmed, cell)
        else:
            matches = compute.invert(compute.binary_length(trimmed).cast("bool"))
        return bool(compute.any(matches).as_py())

    return all(contains_cell(array, row[column]) for column, array in arrays.items())
