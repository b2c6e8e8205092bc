"""Converts the rows of a table, from a text file or Parquet, to records.

There are two paths with identical results. The row path passes lists of cells to the extractor. The
columnar path works on Arrow arrays, creates no Python object per cell, and passes only distinct
values to the extractor. A block with an invalid row, or with settings that the columnar path does
not support, falls back to the row path.
"""

import json
import shlex
from collections import deque
from collections.abc import Callable, Iterator
from copy import replace
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from mfi_core import Baskets, ItemDictionary, StringArray
from mfi_worker.files.dates import (
    DateOrder,
    infer_date_order,
    parse_time_cells,
    reject_partial_timestamps,
)
from mfi_worker.files.item_columns import ItemLayout
from mfi_worker.files.table import TableSchema
from mfi_worker.model.errors import FatalError
from mfi_worker.model.invalid_records import InvalidRecord
from mfi_worker.model.records import DecodeResult, EncodedColumn, Int64Array, RecordBatch
from mfi_worker.serde.columns import ParsedBatch, format_value
from mfi_worker.serde.expressions import NULL_TOKENS, Expression, FieldPath
from mfi_worker.serde.extractor import ExtractionPlan, FieldExtractor
from mfi_worker.serde.labels import EncodedBaskets, find_oversized_baskets
lazy from mfi_worker.config import Settings

type TableChunks = Iterator[ParsedBatch | ColumnBlock]

_ITEMS_PATH = FieldPath(())
"""Refers to the list of items that the row path appends to every row."""
_AMBIGUOUS_NULL_TOKENS = {"NA", "None"}
"""These may be real ids, unless the other ids contain digits."""


@dataclass(frozen=True)
class ColumnBlock:
    """Consecutive rows of a table as Arrow arrays."""

    row_numbers: Int64Array
    """Line numbers in a text file, and one-based row numbers in Parquet."""
    arrays: dict[int, Any]
    """Arrays of strings or of lists of strings, without nulls, by column index."""
    iter_row_batches: Callable[[], Iterator[ParsedBatch]]
    """Returns the same rows for the row path."""

    def factorize(self, columns: list[int]) -> tuple[list[dict[int, str]], Int64Array]:
        """Returns the distinct combinations of `columns`, and every row's index in them."""
        codes = np.zeros(len(self.row_numbers), np.int64)
        if not columns:
            return [{}], codes
        distinct_columns: list[list[str]] = []
        for column in columns:
            encoded = self.arrays[column].dictionary_encode()
            values = encoded.dictionary.to_pylist()
            new_codes = np.from_dlpack(encoded.indices)
            if distinct_columns:
                pairs, new_codes = np.unique(codes * len(values) + new_codes, return_inverse=True)
                prefix_codes, value_codes = (
                    part.tolist() for part in np.divmod(pairs, len(values))
                )
                distinct_columns = [
                    list(map(cells.__getitem__, prefix_codes)) for cells in distinct_columns
                ]
                values = list(map(values.__getitem__, value_codes))
            distinct_columns.append(values)
            codes = new_codes.astype(np.int64)
        combinations = zip(*distinct_columns, strict=True)
        return list(map(dict, map(zip, repeat(columns), combinations))), codes

    def take(self, indices: Int64Array) -> ColumnBlock:
        arrays = {column: array.take(indices) for column, array in self.arrays.items()}
        return replace(self, row_numbers=self.row_numbers[indices], arrays=arrays)


def read_table(
    schema: TableSchema,
    plan: ExtractionPlan,
    layout: ItemLayout,
    settings: Settings,
    read_chunks: Callable[[list[int]], TableChunks],
) -> Iterator[DecodeResult]:
    """Yields the table's records. `read_chunks` receives the indices of the required columns."""
    plan.items = Expression("--items", "", [_ITEMS_PATH])
    expression_columns = chain(*map(schema.get_expression_columns, plan.get_expressions()))
    chunks = read_chunks(sorted({*layout.columns, *expression_columns}))
    date_order = settings.date_order
    if plan.time:
        chunks, date_order = _inspect_time_columns(schema, plan.time, chunks, date_order)
    extractor = TableExtractor(schema, plan, layout, settings, date_order)
    for chunk in chunks:
        if isinstance(chunk, ParsedBatch):
            yield extractor.extract_rows(chunk)
        elif (result := extractor.extract_block(chunk)) is not None:
            yield result
        else:
            yield from map(extractor.extract_rows, chunk.iter_row_batches())


def _inspect_time_columns(
    schema: TableSchema,
    time_expression: Expression,
    chunks: TableChunks,
    date_order: DateOrder | None,
) -> tuple[TableChunks, DateOrder | None]:
    """Reads ahead to validate `--time`. Returns all the chunks, and the inferred date order."""
    buffered_chunks = deque[ParsedBatch | ColumnBlock]()
    columns = schema.get_expression_columns(time_expression)

    def iter_time_cells() -> Iterator[list[str]]:
        for chunk in chunks:
            buffered_chunks.append(chunk)
            rows = chunk.records if isinstance(chunk, ParsedBatch) else chunk.factorize(columns)[0]
            yield [
                cell for path in time_expression.paths for cell in schema.read_column(path, rows)
            ]

    cell_batches = iter_time_cells()
    first_cells = next(cell_batches, [])
    if len(columns) == 1:
        reject_partial_timestamps(first_cells, time_expression, schema.column_names)
    date_order = date_order or infer_date_order(chain([first_cells], cell_batches))
    # Popping releases every buffered chunk as soon as it has been processed.
    replayed_chunks = (buffered_chunks.popleft() for _ in range(len(buffered_chunks)))
    return chain(replayed_chunks, chunks), date_order


class _RowPathRequired(Exception):
    """The columnar path cannot process the block."""


class TableExtractor:
    """Applies an extraction plan and an item layout to row batches and column blocks."""

    def __init__(
        self,
        schema: TableSchema,
        plan: ExtractionPlan,
        layout: ItemLayout,
        settings: Settings,
        date_order: DateOrder | None,
    ) -> None:
        self._schema = schema
        self._plan = plan
        self._layout = layout
        parse_times = partial(parse_time_cells, date_order=date_order)
        self._extractor = FieldExtractor(settings, plan, self._read_path, parse_times)

    def extract_rows(self, batch: ParsedBatch) -> DecodeResult:
        """The row path. It modifies `batch`."""
        item_lists, errors = self._layout.extract_items(batch.records)
        deque(map(list.append, batch.records, item_lists, strict=False), maxlen=0)
        batch.reject_records(errors)
        return self._extractor.extract_records(batch)

    def extract_block(self, block: ColumnBlock) -> DecodeResult | None:
        """The columnar path. Returns None if `block` requires the row path."""
        plan = self._plan
        if plan.fields:
            return None
        try:
            if plan.filter:
                block = self._filter_block(block, plan.filter)
            baskets = _check_basket_limits(self._extract_baskets(block))
            timestamps = self._extract_timestamps(block)
            keys = self._extract_identifiers(block, plan.window_by)
            session_ids = self._extract_identifiers(block, plan.basket_by)
        except _RowPathRequired:
            return None
        if session_ids is not None and _contains_null_token(session_ids):
            return None
        item_starts, items = self._extractor.apply_globs(EncodedBaskets.from_baskets(baskets))
        records = RecordBatch(
            item_starts, items, timestamps, block.row_numbers, keys=keys, session_ids=session_ids
        )
        return DecodeResult(records, block.row_numbers, [])

    def _read_path(self, path: FieldPath, rows: list[Any]) -> list[Any]:
        if path == _ITEMS_PATH:
            return list(map(list.pop, rows))
        cells = self._schema.read_column(path, rows)
        if self._plan.basket_by and path in self._plan.basket_by.paths:
            _reject_null_ids(cells, path.names[0], self._schema.file_name, self._plan)
        return cells

    def _filter_block(self, block: ColumnBlock, predicate: Expression) -> ColumnBlock:
        distinct_rows, codes = block.factorize(self._schema.get_expression_columns(predicate))
        batch = ParsedBatch(distinct_rows, np.arange(len(distinct_rows)))
        self._extractor.apply_filter(batch)
        if batch.invalid_records:
            raise _RowPathRequired
        return block.take(np.flatnonzero(np.isin(codes, batch.indices)))

    def _extract_timestamps(self, block: ColumnBlock) -> Int64Array:
        if self._plan.time is None:
            return np.zeros(len(block.row_numbers), np.int64)
        distinct_rows, codes = block.factorize(self._schema.get_expression_columns(self._plan.time))
        timestamps, errors = self._extractor.extract_timestamps(distinct_rows)
        if errors:
            raise _RowPathRequired
        return timestamps[codes]

    def _extract_identifiers(
        self, block: ColumnBlock, expression: Expression | None
    ) -> EncodedColumn | None:
        """Returns the value of `--window-by` or `--basket-by` for every row."""
        if expression is None:
            return None
        columns = self._schema.get_expression_columns(expression)
        if len(columns) == 1:
            cells = _check_basket_limits(Baskets.of(block.arrays[columns[0]]))
            # A blank cell yields an empty basket.
            if len(cells.items) != len(cells):
                raise _RowPathRequired
            return EncodedColumn(cells.labels, cells.items)
        distinct_rows, codes = block.factorize(columns)
        identifiers, errors = self._extractor.extract_identifiers(
            distinct_rows, expression, "no_basket_id"
        )
        if errors:
            raise _RowPathRequired
        return None if identifiers is None else identifiers.take(codes)

    def _extract_baskets(self, block: ColumnBlock) -> Baskets:
        first_array = block.arrays[self._layout.columns[0]]
        is_list_array = hasattr(first_array, "flatten")
        if is_list_array:
            return Baskets.of(first_array)
        if self._layout.kind == "cells":
            return self._extract_cell_baskets(block)
        if self._layout.kind == "one_hot":
            return self._extract_one_hot_baskets(block)
        raise _RowPathRequired

    def _extract_cell_baskets(self, block: ColumnBlock) -> Baskets:
        columns = self._layout.columns
        # One basket per cell, in column-major order.
        cells = Baskets.concat([Baskets.of(block.arrays[column]) for column in columns])
        if len(columns) == 1:
            return cells
        cell_indices = np.arange(len(cells)).reshape(len(columns), len(block.row_numbers))
        starts, item_ids = cells.rows.take(cell_indices.T.ravel())
        return Baskets(cells.labels, starts[:: len(columns)], item_ids)

    def _extract_one_hot_baskets(self, block: ColumnBlock) -> Baskets:
        columns = self._layout.columns
        matrix = np.empty((len(block.row_numbers), len(columns)), np.bool_, order="F")
        for index, column in enumerate(columns):
            distinct_rows, codes = block.factorize([column])
            presence = [self._layout.parse_presence(row[column]) for row in distinct_rows]
            if None in presence:
                raise _RowPathRequired
            matrix[:, index] = np.array(presence, np.bool_)[codes]
        # The labels of these baskets are the matrix's column indices.
        indexed = Baskets.of(matrix)
        names = Baskets.from_lists(
            [self._schema.column_names[columns[int(index)]]] for index in indexed.labels.tolist()
        )
        if len(names.items) != len(names):
            raise _RowPathRequired
        baskets = Baskets(names.labels, indexed.starts, names.items[indexed.items])
        return baskets.filter_items(baskets.count_items() > 0)


def _check_basket_limits(baskets: Baskets) -> Baskets:
    if find_oversized_baskets(EncodedBaskets.from_baskets(baskets)):
        raise _RowPathRequired
    return baskets


# Rows without an id, key or time


def build_filter_hint(invalid_record: InvalidRecord, plan: ExtractionPlan | None) -> str:
    """Returns a sentence with the `--filter` that skips a blank cell, or "" for any other error."""
    if plan is None or not invalid_record.detail.endswith("finds no value"):
        return ""
    expressions = {"no_basket_id": plan.basket_by, "no_key": plan.window_by, "bad_time": plan.time}
    expression = expressions.get(invalid_record.reason)
    paths = expression.paths if expression else []
    return _format_filter_hint([_quote_identifier(path.names[0]) for path in paths], plan)


def _reject_null_ids(
    cells: list[str], column_name: str, file_name: str, plan: ExtractionPlan
) -> None:
    """Raises `FatalError` for an id such as NULL, whose rows would all merge into one basket."""
    tokens = NULL_TOKENS.intersection(cells)
    if tokens and (tokens - _AMBIGUOUS_NULL_TOKENS or any(map(str.isdigit, "".join(cells)))):
        conditions = [f"{_quote_identifier(column_name)} != '{token}'" for token in sorted(tokens)]
        token = format_value(min(tokens))
        cause = f"{token} in the column {format_value(column_name)} stands for a missing id"
        raise FatalError(f"{file_name}: {cause}{_format_filter_hint(conditions, plan)}")


def _contains_null_token(ids: EncodedColumn) -> bool:
    tokens = ItemDictionary.of(StringArray.of(list(NULL_TOKENS)))
    return bool((tokens.find(ids.labels.utf8) < len(tokens)).any())


def _format_filter_hint(conditions: list[str], plan: ExtractionPlan) -> str:
    if plan.filter:
        conditions = [*conditions, f"({plan.filter.text})"]
    return f". To skip such rows, give --filter {shlex.quote(' && '.join(conditions))}"


def _quote_identifier(name: str) -> str:
    """Returns `name` as a JMESPath identifier."""
    return name if name.isascii() and name.isidentifier() else json.dumps(name, ensure_ascii=False)
