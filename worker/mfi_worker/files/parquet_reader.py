"""Reads a Parquet file or directory as a table whose cells are strings or lists of strings."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import msgspec
import numpy as np
import pyarrow
from pyarrow import compute, parquet, types

from mfi_worker.files.dialects import BATCH_CELLS, Row
from mfi_worker.files.item_columns import (
    ITEM_PER_ROW,
    ItemLayout,
    build_cell_layout,
    build_list_layout,
    infer_item_layout,
)
from mfi_worker.files.schema_inference import SAMPLE_ROWS, build_sample
from mfi_worker.files.table import TableSchema
from mfi_worker.files.table_reader import ColumnBlock, read_table
from mfi_worker.files.text_file import format_file_name
from mfi_worker.model.errors import FatalError, UsageError
from mfi_worker.model.records import DecodeResult, Int64Array
from mfi_worker.serde.columns import ParsedBatch, format_value
from mfi_worker.serde.extractor import ExtractionPlan
lazy from mfi_worker.config import Settings

_BLOCK_CELLS = 1 << 20
_MIN_BLOCK_ROWS = 4096
_MIN_BATCH_ROWS = 64
_RAW_BATCH_ROWS = 2000
_ESTIMATED_LIST_LENGTH = 16
"""The number of cells that a list adds to the estimated size of a row."""
_READ_BUFFER_BYTES = 1 << 20
_HIVE_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_TRANSACTION_LOG_PATHS = ("_delta_log", ".hoodie", "metadata/version-hint.text")
"""A directory with one of these retains the files of updated and deleted rows."""


class _FlatField(NamedTuple):
    """A column after structs have been flattened."""

    top_level_name: str
    arrow_type: Any


class ParquetReader:
    """A `FileReader` for Parquet. The first file defines the schema."""

    def __init__(self, path: str, settings: Settings) -> None:
        self.name = format_file_name(path)
        self._settings = settings
        self._root = Path(path)
        self._files: list[Any]
        """Paths, or one Arrow buffer for standard input."""
        if path == "-":
            # Parquet's metadata is at the end, so a pipe must be buffered completely.
            self._files = [pyarrow.BufferReader(sys.stdin.buffer.read())]
        else:
            self._files = _list_data_files(self._root, self.name)
        file_count = len(self._files)
        self.format_details = [f"Parquet in {file_count:,} files" if file_count > 1 else "Parquet"]
        self.plan: ExtractionPlan | None = None
        with self._open_file(self._files[0]) as first_file:
            arrow_schema = first_file.schema_arrow
        self._fields = {
            name: _FlatField(field.name, array.type)
            for field in arrow_schema
            for name, array in _flatten_structs(field.name, pyarrow.nulls(0, field.type))
        }
        all_names = dict.fromkeys([*self._fields, *self._get_partition_values(self._files[0])])
        # pandas stores an unnamed index as a column.
        names = [name for name in all_names if not name.startswith("__index_level_")]
        self._schema = TableSchema(self.name, names)
        self._schema.boolean_columns = {
            column
            for column, name in enumerate(names)
            if name in self._fields and self._fields[name].arrow_type == pyarrow.bool_()
        }

    def build_error(self, row_number: int, cause: str) -> FatalError:
        return FatalError(f"{self.name}, row {row_number}: {cause}")

    def read_raw_messages(self) -> Iterator[list[bytes]]:
        """Yields the rows as JSON objects that preserve the column types."""
        self.format_details.insert(0, "an object a row")
        encode = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode
        for file in self._files:
            partition_values = self._get_partition_values(file)
            with self._open_file(file) as parquet_file:
                for batch in parquet_file.iter_batches(_RAW_BATCH_ROWS):
                    yield [encode(row | partition_values) for row in batch.to_pylist()]

    def read_batches(self) -> Iterator[DecodeResult]:
        schema = self._schema
        self.plan, unused_columns = schema.build_plan(self._settings)
        layout = self._infer_item_layout(self.plan, unused_columns)
        scalar_columns = [
            column
            for expression in self.plan.get_expressions()
            if expression is not self.plan.items
            for column in schema.get_expression_columns(expression)
        ]
        if layout.kind != "list":
            scalar_columns += layout.columns
        if list_columns := list(filter(self._is_list_column, scalar_columns)):
            names = schema.format_column_names(list_columns)
            raise UsageError(f"{names} holds lists, so only --items can refer to it.")
        self.format_details.insert(0, layout.description)
        return read_table(schema, self.plan, layout, self._settings, self._read_blocks)

    def _infer_item_layout(self, plan: ExtractionPlan, unused_columns: list[int]) -> ItemLayout:
        """Uses the column types where they are decisive, and otherwise a sample."""
        settings = self._settings
        item_columns = self._schema.get_expression_columns(plan.items)
        list_columns = list(filter(self._is_list_column, item_columns or unused_columns))
        has_item_settings = item_columns or settings.fields
        if len(list_columns) == 1 and (list_columns == item_columns or not has_item_settings):
            return build_list_layout(list_columns[0])
        if len(item_columns) == 1 and (settings.basket_by or settings.basket_every):
            return build_cell_layout(ITEM_PER_ROW, item_columns)
        return infer_item_layout(self._schema, self._read_sample(), unused_columns, settings)

    def _is_list_column(self, column: int) -> bool:
        name = self._schema.column_names[column]
        return name in self._fields and _is_list_type(self._fields[name].arrow_type)

    def _read_sample(self) -> list[Row]:
        first_block = next(self._read_blocks(list(range(self._schema.width)), SAMPLE_ROWS), None)
        if first_block is None:
            return []
        return build_sample(
            [row for batch in first_block.iter_row_batches() for row in batch.records]
        )

    def _read_blocks(
        self, columns: list[int], max_rows: int = _BLOCK_CELLS
    ) -> Iterator[ColumnBlock]:
        """Yields `columns` of all files, in blocks of at most `max_rows` rows."""
        names = {column: self._schema.column_names[column] for column in columns}
        fields = [self._fields[name] for name in names.values() if name in self._fields]
        top_level_names = list(dict.fromkeys(field.top_level_name for field in fields))
        list_column_count = sum(map(self._is_list_column, columns))
        cells_per_row = max(1, len(columns) + _ESTIMATED_LIST_LENGTH * list_column_count)
        block_rows = min(max_rows, max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // cells_per_row))
        next_row_number = 1
        for file in self._files:
            with self._open_file(file) as parquet_file:
                batches = parquet_file.iter_batches(block_rows, columns=top_level_names)
                for batch in filter(len, batches):
                    arrays = self._extract_arrays(file, batch, names)
                    row_numbers = np.arange(next_row_number, next_row_number + len(batch))
                    next_row_number += len(batch)
                    iter_rows = partial(_iter_row_batches, row_numbers, arrays, self._schema.width)
                    yield ColumnBlock(row_numbers, arrays, iter_rows)

    def _extract_arrays(self, file: Any, batch: Any, names: dict[int, str]) -> dict[int, Any]:
        """Returns the columns in `names` of an Arrow record batch as strings, by column index."""
        arrays_by_name = {
            name: array
            for top_level_name in batch.column_names
            for name, array in _flatten_structs(top_level_name, batch[top_level_name])
        }
        for name, value in self._get_partition_values(file).items():
            arrays_by_name.setdefault(name, pyarrow.repeat(value, len(batch)))
        for name in names.values():
            if name not in arrays_by_name:
                file_name = format_file_name(str(file))
                raise FatalError(
                    f"{file_name} has no column {format_value(name)}, unlike the first file."
                )
        return {column: _cast_to_strings(arrays_by_name[name]) for column, name in names.items()}

    def _get_partition_values(self, file: Any) -> dict[str, str]:
        """Returns the columns that Spark and Hive encode in directory names, as in `shop=north`."""
        directories = file.relative_to(self._root).parts[:-1] if isinstance(file, Path) else ()
        pairs = (map(unquote, name.split("=", 1)) for name in directories if "=" in name)
        return {name: "" if value == _HIVE_NULL_PARTITION else value for name, value in pairs}

    @contextmanager
    def _open_file(self, file: Any) -> Iterator[Any]:
        try:
            source = pyarrow.OSFile(str(file)) if isinstance(file, Path) else file
            yield parquet.ParquetFile(source, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
        except (pyarrow.ArrowException, OSError) as error:
            name = format_file_name(str(file)) if isinstance(file, Path) else self.name
            raise FatalError(f"{name} cannot be read as Parquet: {error}") from None


def _list_data_files(root: Path, name: str) -> list[Path]:
    """Returns the files under `root` in natural sort order, with part-9 before part-10."""
    if not root.is_dir():
        return [root]
    has_transaction_log = any((root / path).exists() for path in _TRANSACTION_LOG_PATHS)
    if has_transaction_log or any(root.glob("metadata/*.metadata.json")):
        raise UsageError(
            f"{name} is a Delta, Hudi or Iceberg table, whose files include deleted rows. "
            "Export it as plain Parquet."
        )
    files = [
        path
        for path in root.rglob("*")
        if path.is_file() and not any(part[0] in "._" for part in path.relative_to(root).parts)
    ]
    if not files:
        raise UsageError(f"{name} is a directory with no Parquet files.")
    return sorted(files, key=lambda path: re.sub(r"[0-9]+", lambda m: m[0].zfill(20), str(path)))


def _is_list_type(arrow_type: Any) -> bool:
    return "list" in str(arrow_type).partition("<")[0]


def _flatten_structs(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """Yields named leaf arrays: `shop.city` for a struct, `lines[].sku` for a list of structs."""
    if types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _flatten_structs(f"{name}.{field.name}", child)
    elif _is_list_type(array.type) and types.is_struct(array.type.value_type):
        for child_name, child in _flatten_structs(f"{name}[]", array.flatten()):
            yield child_name, _replace_list_values(array, child)
    else:
        yield name, array


def _replace_list_values(list_array: Any, values: Any) -> Any:
    """Returns lists of `values` with the lengths of `list_array`. A null list becomes empty."""
    lengths = np.from_dlpack(list_array.value_lengths().fill_null(0))
    return pyarrow.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), values)


def _cast_to_strings(array: Any) -> Any:
    """Returns strings, or lists of strings. Null and NaN become the empty string."""
    if _is_list_type(array.type) and not types.is_nested(array.type.value_type):
        return _replace_list_values(array, _cast_to_strings(array.flatten()))
    if types.is_floating(array.type):
        # A null turns a column of integers into floats, which Arrow would format with exponents.
        floats = compute.if_else(compute.is_nan(array), None, array)
        is_integer = compute.and_(
            compute.equal(compute.floor(floats), floats),
            compute.less(compute.abs(floats), 2.0**63),
        )
        integers = floats.cast(pyarrow.int64(), safe=False)
        array = compute.if_else(is_integer, integers.cast("string"), floats.cast("string"))
    try:
        array = array.cast(pyarrow.large_string())
    except pyarrow.ArrowInvalid, pyarrow.ArrowNotImplementedError:
        array = pyarrow.array(map(_format_value, array.to_pylist()), pyarrow.large_string())
    return array.fill_null("") if array.null_count else array


def _format_value(value: Any) -> str | None:
    """Formats a value that Arrow cannot cast. Valid UTF-8 gives the same string as the cast."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is None else str(value)


def _iter_row_batches(
    row_numbers: Int64Array, arrays: dict[int, Any], width: int
) -> Iterator[ParsedBatch]:
    """Yields rows of `width` cells. A list becomes JSON, and a column not in `arrays` is blank."""
    batch_rows = max(_MIN_BATCH_ROWS, BATCH_CELLS // width)
    for start in range(0, len(row_numbers), batch_rows):
        end = start + batch_rows
        batch_row_numbers = row_numbers[start:end]
        columns = [[""] * len(batch_row_numbers)] * width
        for column, array in arrays.items():
            cells = array[start:end].to_pylist()
            if _is_list_type(array.type):
                cells = [msgspec.json.encode(cell).decode() for cell in cells]
            columns[column] = cells
        yield ParsedBatch(list(map(list, zip(*columns, strict=True))), batch_row_numbers)
