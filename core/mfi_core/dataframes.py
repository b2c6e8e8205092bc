"""Reads baskets from pandas, polars, Arrow, numpy and scipy, without a Python object per cell.

The layout of a table (one-hot, padded, list column or long) is inferred, and an ambiguous table
raises `ItemError`. The libraries are not imported here: a caller that has one of their objects has
already imported them.
"""

import math
import re
import sys
from collections.abc import Sequence
from itertools import count, filterfalse
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from mfi_core.arrays import Array, CsrArray, Int64Array, group_indices, starts_from_sizes
from mfi_core.dictionary import StringArray
from mfi_core.errors import ItemError
from mfi_core.items import normalize_item

_NUMERIC_KINDS = "biuf"
_POSITIONAL_NAME_PATTERN = re.compile(r"(?i)(|v|f|x|col|column|item|product|unnamed)[ _:]*([0-9]+)")
_ONE_HOT_VALUES = frozenset({0, 1})


class EncodedColumn(NamedTuple):
    """Cell `i` is `strings[codes[i]]`, or `strings[i]` if `codes` is None.

    The strings are not normalized, and may be blank or repeated.
    """

    strings: StringArray
    codes: Array | None


class RawBaskets(NamedTuple):
    """Basket `i` consists of the cells `starts[i]:starts[i + 1]`."""

    starts: Int64Array
    cells: EncodedColumn


def read_table(source: Any) -> RawBaskets | None:
    """Reads a frame, a matrix or a typed column. Returns None for any other iterable."""
    if isinstance(source, np.ndarray) and source.ndim == 2 and source.dtype.kind in _NUMERIC_KINDS:
        return _read_matrix(np.asarray(source))
    if hasattr(source, "tocsr"):
        one_hot = source.tocsr() > 0
        labels = _build_labels(range(source.shape[1]))
        return RawBaskets(one_hot.indptr, EncodedColumn(labels, one_hot.indices))
    if lists := _flatten_list_column(source):
        starts, values = lists
        return RawBaskets(starts, _encode_column(values))
    if _is_arrow_array(source):
        return RawBaskets(np.arange(len(source) + 1), _encode_column(source))
    return _read_frame(source) if hasattr(type(source), "columns") else None


def read_long_table(table: Any, basket_by: Any, item_column: Any) -> RawBaskets:
    """Groups the rows by `basket_by`. Baskets are ordered by their last rows, as for a file."""
    id_columns = basket_by if isinstance(basket_by, list | tuple) else [basket_by]
    if not id_columns:
        raise ItemError("basket_by names no column")
    groups = _group_rows(table, id_columns)
    column = _get_column(table, item_column)
    if len(column) != len(groups.values):
        raise ItemError("the columns differ in length")
    if lists := _flatten_list_column(column):
        list_starts, column = lists
        starts, cell_indices = CsrArray(list_starts, np.arange(list_starts[-1])).take(groups.values)
        groups = CsrArray(starts[groups.starts], cell_indices)
    strings, codes = _encode_column(column)
    grouped_codes = groups.values if codes is None else codes[groups.values]
    return RawBaskets(groups.starts, EncodedColumn(strings, grouped_codes))


def reject_one_hot_rows(rows: Any) -> None:
    """Raises `ItemError` if `rows` is a one-hot table in the form of lists.

    It would otherwise be mined as baskets of the two items `true` and `false`, or 0 and 1.
    """
    first_row = next(iter(rows), None)
    if not isinstance(first_row, list | tuple | np.ndarray):
        return
    if len(first_row) < 2 or type(first_row[0]) is str:
        return
    # A few short baskets may really consist of the items 0 and 1.
    has_booleans = any(isinstance(cell, bool | np.bool_) for cell in first_row)
    if len(rows) < 2 or (not has_booleans and (len(first_row) < 3 or len(rows) < 4)):
        return
    values: set[object] = set()
    for row in rows:
        try:
            values.update(filterfalse(_is_missing, row) if len(row) == len(first_row) else [None])
        except TypeError:
            return
        if not values <= _ONE_HOT_VALUES:
            return
    if values == _ONE_HOT_VALUES:
        raise ItemError(
            "every cell is a boolean, 0 or 1. For a one-hot table, pass a DataFrame or "
            "np.array(rows, bool); if these values are the items, pass Baskets.from_lists(rows)"
        )


# Wide tables: one basket per row.


def _read_matrix(matrix: Array) -> RawBaskets:
    if (one_hot := _to_one_hot(matrix)) is not None:
        return _read_one_hot(one_hot, range(matrix.shape[1]))
    _reject_quantities(matrix, "array")
    return RawBaskets(np.arange(len(matrix) + 1) * matrix.shape[1], _encode_column(matrix.ravel()))


def _read_frame(frame: Any) -> RawBaskets:
    if _is_instance(frame, "pandas", "DataFrame"):
        if all(dtype == np.dtype(bool) for dtype in set(frame.dtypes)):
            return _read_one_hot(frame.to_numpy(np.bool_), frame.columns)
        names = list(frame.columns)
        columns = [column for _, column in frame.items()]
    elif _is_instance(frame, "polars", "DataFrame"):
        names = frame.columns
        columns = frame.get_columns()
    elif _is_instance(frame, "pyarrow", "Table", "RecordBatch"):
        names = frame.column_names
        columns = frame.columns
    else:
        raise _build_unsupported_error(frame)

    list_columns = list(filter(None, map(_flatten_list_column, columns)))
    if len(list_columns) == 1:
        [(starts, values)] = list_columns
        return RawBaskets(starts, _encode_column(values))
    if list_columns or any(_contains_lists(column) for column in columns):
        raise ItemError("pass the column that contains the baskets, as in frame['items']")

    true_rows = list(map(_find_true_rows, columns))
    other_names = [name for name, rows in zip(names, true_rows, strict=True) if rows is None]
    if not other_names:
        # The leading empty array lets a frame without columns be concatenated.
        row_lists = [np.empty(0, np.int64), *(rows for rows in true_rows if rows is not None)]
        column_indices = np.repeat(np.arange(-1, len(names)), list(map(len, row_lists)))
        return _read_coordinates(np.concatenate(row_lists), column_indices, len(frame), names)
    if _are_positional_names(names) and (baskets := _read_padded_columns(columns)):
        return baskets

    name_list = ", ".join(map(repr, other_names[:6])) + (", ..." if len(other_names) > 6 else "")
    raise ItemError(
        f"the table is not one-hot, as these columns have values other than 0 and 1: {name_list}. "
        "Specify the layout:\n"
        "  one item per row:     Baskets.from_table(frame, basket_by=ID, items=ITEM)\n"
        "  one column per item:  drop the other columns; for quantities, pass frame > 0\n"
        "  one item per cell:    Baskets.from_lists(frame.to_numpy())"
    )


def _build_unsupported_error(frame: Any) -> ItemError:
    return ItemError(
        f"a {type(frame).__name__} is not supported. Collect it into pandas, polars or Arrow"
    )


def _are_positional_names(names: list[Any]) -> bool:
    """Whether the column names are consecutive, such as 0, 1, 2 or V1, V2, unlike product ids."""
    matches = (_POSITIONAL_NAME_PATTERN.fullmatch(str(name)) for name in names)
    positions = [int(match[2]) for match in matches if match]
    return any(positions == list(range(first, first + len(names))) for first in (0, 1))


def _contains_lists(column: Any) -> bool:
    first_cell = next(iter(column[:1]), None)
    return isinstance(first_cell, list | tuple | set | frozenset | np.ndarray)


def _find_true_rows(column: Any) -> Int64Array | None:
    """Returns the rows in which a one-hot column is true, or None for any other column."""
    values = _to_numeric_array(column)
    one_hot = None if values is None else _to_one_hot(values)
    return None if one_hot is None else np.flatnonzero(one_hot)


def _to_one_hot(values: Array) -> Array | None:
    """Returns `values` as booleans if each is 0, 1 or NaN, or else None."""
    if values.dtype == np.bool_:
        return values
    is_one: Array = values == 1
    nan_count = np.count_nonzero(np.isnan(values)) if values.dtype.kind == "f" else 0
    return is_one if np.count_nonzero(values) == np.count_nonzero(is_one) + nan_count else None


def _read_one_hot(one_hot: Array, names: Any) -> RawBaskets:
    row_count, column_count = one_hot.shape
    if one_hot.flags.f_contiguous:
        columns, rows = np.divmod(np.flatnonzero(one_hot.T), max(1, row_count))
    else:
        rows, columns = np.divmod(np.flatnonzero(one_hot), max(1, column_count))
    return _read_coordinates(rows, columns, row_count, names)


def _read_coordinates(
    rows: Int64Array, columns: Int64Array, row_count: int, names: Any
) -> RawBaskets:
    """Returns the baskets in which basket `rows[i]` contains the item `names[columns[i]]`."""
    starts, order = group_indices(rows, row_count)
    return RawBaskets(starts, EncodedColumn(_build_labels(names), columns[order]))


def _build_labels(names: Any) -> StringArray:
    """Returns column names as labels. A pandas pivot's ("quantity", "tea") becomes "tea"."""
    names = list(names)
    if all(isinstance(name, tuple) for name in names) and len({name[:-1] for name in names}) == 1:
        names = [name[-1] for name in names]
    return StringArray.of([normalize_item(name) or "" for name in names])


def _read_padded_columns(columns: Sequence[Any]) -> RawBaskets | None:
    """Reads one item per cell. Returns None if this could be a long table without a header."""
    encoded_columns = list(map(_encode_column, columns))
    numeric_columns = [array for array in map(_to_numeric_array, columns) if array is not None]
    if len(numeric_columns) == len(columns):
        _reject_quantities(np.column_stack(numeric_columns), "frame")
    cells = _interleave_columns(encoded_columns)
    has_blank_cells = not (cells.strings.sizes > 0)[cells.codes].all()
    first_values, *other_values = (set(_factorize(column[:1000])[0]) for column in columns)
    has_shared_values = not first_values.isdisjoint(set().union(*other_values))
    if sum([has_blank_cells, len(columns) > 2, has_shared_values]) < 2:
        return None
    return RawBaskets(starts_from_sizes(np.full(len(columns[0]), len(columns))), cells)


def _reject_quantities(matrix: Array, name: str) -> None:
    """Raises `ItemError` if `matrix` may hold quantities. `name` is its name in the message.

    Unlike quantities, item ids do not repeat 0 within a row, and have no NaN before a value.
    """
    zero_counts = np.count_nonzero(matrix <= 0, axis=1)
    is_nan = np.isnan(matrix)
    has_zeros = zero_counts.max(initial=0) > 1 and 5 * zero_counts.sum() > matrix.size
    has_gaps = 5 * np.count_nonzero((is_nan[:, :-1] > is_nan[:, 1:]).any(axis=1)) > len(matrix)
    if has_zeros or has_gaps or (matrix[:, -1:] == -1).any():
        raise ItemError(
            f"the {name} could hold quantities or item ids. If each column is an item, pass "
            f"{name} > 0. If each cell is an item, pass Baskets.from_lists(rows), with rows of "
            "integers and no padding"
        )


# Long tables: one item per row.


def _group_rows(table: Any, id_columns: Sequence[Any]) -> CsrArray:
    """Returns the row indices of each basket, with the baskets ordered by their last rows."""
    if len(id_columns) == 1:
        starts = _find_sorted_runs(_get_column(table, id_columns[0]))
        if starts is not None:
            return CsrArray(starts, np.arange(starts[-1]))
    group_ids, group_count = _factorize_id_column(table, id_columns[0])
    for name in id_columns[1:]:
        codes, value_count = _factorize_id_column(table, name)
        combined_codes = group_ids.astype(np.int64) * value_count + codes
        distinct_codes, group_ids = np.unique(combined_codes, return_inverse=True)
        group_count = len(distinct_codes)
    groups = group_indices(group_ids, group_count)
    return groups.take(np.argsort(groups.values[groups.starts[1:] - 1], kind="stable"))


def _find_sorted_runs(column: Any) -> Int64Array | None:
    """Returns the offsets of the runs of equal cells, if the column has ascending integers."""
    values = _to_numpy(column, "iu")
    if values is None or values.ndim > 1 or not len(values) or (values[1:] < values[:-1]).any():
        return None
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])


def _factorize_id_column(table: Any, name: Any) -> tuple[Array, int]:
    """Returns each row's code and the number of distinct ids. Rejects a missing id."""
    values, codes = _factorize(_get_column(table, name))
    if codes.min(initial=0) < 0 or any(map(_is_missing, values)):
        raise ItemError(f"some rows have no {name!r}. Drop them first, or assign them ids")
    return codes, len(values)


def _is_missing(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"


def _get_column(table: Any, name: Any) -> Any:
    if hasattr(type(table), "collect"):
        raise _build_unsupported_error(table)
    if dtype := getattr(table, "dtype", None):
        names = dtype.names
    else:
        names = getattr(table, "column_names", getattr(table, "columns", table))
    names = [] if names is None else list(names)
    if name not in names:
        name_list = ", ".join(map(repr, names[:12]))
        raise ItemError(f"the table has no column {name!r}. Its columns are {name_list}")
    if names.count(name) > 1:
        raise ItemError(f"the table has several columns named {name!r}")
    return table[name]


# Columns of any of the supported libraries.


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Like `isinstance`, without importing the module."""
    module = sys.modules.get(module_name)
    if module is None:
        return False
    return isinstance(value, tuple(getattr(module, name) for name in class_names))


def _is_arrow_array(column: object) -> bool:
    return _is_instance(column, "pyarrow", "Array", "ChunkedArray")


def _factorize(column: Any) -> tuple[list[Any], Array]:
    """Returns the distinct values, and each cell's index among them. A null has the index -1."""
    if _is_instance(column, "pandas", "Series"):
        try:
            codes, values = column.factorize()
        except TypeError:
            raise ItemError(f"the column {column.name!r} must hold one value per cell") from None
        return values.tolist(), codes
    if _is_instance(column, "polars", "Series"):
        column = column.to_physical() if column.dtype.is_temporal() else column
        values = column.drop_nulls().unique(maintain_order=True)
        codes = column.replace_strict(values, np.arange(len(values)), default=-1)
        return values.to_list(), codes.to_numpy().astype(np.int64, copy=False)
    if _is_arrow_array(column):
        encoded = _normalize_arrow_array(column).dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.fill_null(-1).to_numpy()
    if isinstance(column, np.ndarray) and column.dtype != object:
        values, codes = np.unique(column, return_inverse=True)
        return values.tolist(), codes
    code_by_value = dict(zip(dict.fromkeys(column), count()))
    return list(code_by_value), np.fromiter(map(code_by_value.__getitem__, column), np.int64)


def _encode_column(column: Any) -> EncodedColumn:
    if _is_arrow_array(column):
        column = _normalize_arrow_array(column)
        if "string" in str(column.type):
            return EncodedColumn(_read_arrow_strings(column), None)
    values, codes = _factorize(column)
    # A missing value turns a column of integers into floats, so 7.0 must be the item 7.
    items = (
        int(value) if isinstance(value, float) and value.is_integer() else value for value in values
    )
    # The code of a null, -1, selects the trailing blank.
    strings = [*(normalize_item(item) or "" for item in items), ""]
    return EncodedColumn(StringArray.of(strings), codes)


def _interleave_columns(columns: Sequence[EncodedColumn]) -> EncodedColumn:
    """Returns the cells of columns of equal length, in row-major order."""
    offsets = starts_from_sizes(np.array([len(column.strings) for column in columns]))
    shifted_codes = [
        offset + (np.arange(len(strings)) if codes is None else codes % len(strings))
        for offset, (strings, codes) in zip(offsets, columns, strict=False)
    ]
    all_strings = StringArray(CsrArray.concat([column.strings.utf8 for column in columns]))
    return EncodedColumn(all_strings, np.column_stack(shifted_codes).ravel())


def _flatten_list_column(column: Any) -> tuple[Int64Array, Any] | None:
    """Returns the offsets and elements of a column of a list type, or None. A null is empty."""
    if _is_instance(column, "pandas", "Series") and hasattr(column.dtype, "pyarrow_dtype"):
        column = column.array.__arrow_array__()
    if _is_instance(column, "polars", "Series") and column.dtype.is_nested():
        if str(column.dtype).startswith("Array"):
            column = column.arr.to_list()
        if not str(column.dtype).startswith("List"):
            return None
        sizes = column.list.len().fill_null(0)
        return starts_from_sizes(sizes.to_numpy()), column.filter(sizes > 0).explode()
    if _is_arrow_array(column) and "list" in str(column.type).partition("<")[0]:
        lists = _normalize_arrow_array(column)
        return starts_from_sizes(lists.value_lengths().fill_null(0).to_numpy()), lists.flatten()
    return None


def _to_numeric_array(column: Any) -> Array | None:
    """Returns a column of numbers or booleans as a numpy array, or else None. A null is NaN."""
    if (array := _to_numpy(column, _NUMERIC_KINDS)) is not None:
        return array
    values, codes = _factorize(column)
    if not all(isinstance(value, Number | np.bool_) for value in values):
        return None
    return np.array([*values, np.nan], np.float64)[codes]


def _to_numpy(column: Any, dtype_kinds: str) -> Array | None:
    """Returns the column as a numpy array if its `dtype.kind` is in `dtype_kinds`, or else None."""
    # The first cell is tested first, because numpy would create an object for every string.
    if np.asarray(column[:1]).dtype.kind not in dtype_kinds:
        return None
    array = np.asarray(column)
    return array if array.dtype.kind in dtype_kinds else None


def _normalize_arrow_array(column: Any) -> Any:
    """Returns a single chunk without dictionary encoding, and with 64-bit string offsets."""
    if hasattr(column.type, "index_type"):
        column = column.cast(column.type.value_type)
    if str(column.type) in ("string", "string_view"):
        column = column.cast("large_string")
    return column.combine_chunks() if hasattr(column, "chunks") else column


def _read_arrow_strings(column: Any) -> StringArray:
    if str(column.type) != "large_string":
        raise ItemError(f"an item is text, a number or a boolean, not {column.type}")
    if not len(column):
        return StringArray.of([])
    column = column.fill_null("") if column.null_count else column
    _, offset_buffer, data_buffer = column.buffers()
    starts = np.frombuffer(offset_buffer, np.int64, len(column) + 1, 8 * column.offset)
    text = np.frombuffer(data_buffer, np.uint8)[starts[0] : starts[-1]]
    return StringArray(CsrArray(starts - starts[0], text))
