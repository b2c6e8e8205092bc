"""The layouts in which a table row stores its items, and the inference of a table's layout.

If the layout is ambiguous, a `UsageError` lists the flags that select each interpretation.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import compress, groupby, repeat
from operator import itemgetter
from typing import Literal, NamedTuple

from mfi_worker.files import schema_inference as inference
from mfi_worker.files.dialects import WHITESPACE, Row, are_list_literals, parse_list_literal
from mfi_worker.files.table import TableSchema
from mfi_worker.model.errors import UsageError
from mfi_worker.model.invalid_records import InvalidRecordError
from mfi_worker.serde.columns import ErrorsByIndex, format_value
lazy from mfi_worker.config import Settings

# The names of layouts in messages.
BASKET_PER_ROW = "one basket a row"
ITEM_PER_ROW = "one item a row"
_LIST_COLUMN = "a cell lists the basket"
_ATTRIBUTE_TABLE = "each column an attribute"

_LIST_DELIMITERS = ",;|"
_MAX_IGNORED_COLUMNS_IN_MESSAGE = 5


class ItemLayout(NamedTuple):
    """Where the items of a table row are, and how to extract them."""

    description: str
    kind: Literal["cells", "open_ended", "list", "one_hot"]
    columns: list[int]
    extract_items: Callable[[list[Row]], tuple[list[Row], ErrorsByIndex]]
    """Returns the items of every row, and the errors by row index."""
    parse_presence: Callable[[str], bool | None] = bool
    """For `one_hot`: whether a cell marks its item as present, or None if the cell is invalid."""


def build_cell_layout(description: str, columns: list[int]) -> ItemLayout:
    """Returns the layout in which every cell of `columns` is an item."""
    return ItemLayout(
        description, "cells", columns, lambda rows: (_project_rows(rows, columns), {})
    )


def build_list_layout(
    column: int, split_cell: Callable[[str], Row] = parse_list_literal
) -> ItemLayout:
    """Returns the layout in which the cell in `column` contains the whole basket."""

    def extract_items(rows: list[Row]) -> tuple[list[Row], ErrorsByIndex]:
        return list(map(split_cell, map(itemgetter(column), rows))), {}

    return ItemLayout(_LIST_COLUMN, "list", [column], extract_items)


def _build_open_ended_layout(columns: list[int]) -> ItemLayout:
    """Returns the layout whose items are the cells of `columns` and all cells after the last."""
    *fixed_columns, last_column = columns

    def extract_items(rows: list[Row]) -> tuple[list[Row], ErrorsByIndex]:
        suffixes = map(itemgetter(slice(last_column, None)), rows)
        return list(
            map(list.__add__, _project_rows(rows, fixed_columns), suffixes, strict=True)
        ), {}

    description = f"{BASKET_PER_ROW}, from column {columns[0] + 1} on"
    return ItemLayout(description, "open_ended", columns, extract_items)


def _build_one_hot_layout(
    column_names: Row, columns: list[int], *, allow_quantities: bool
) -> ItemLayout:
    """Returns the layout in which a column's name is an item where its cell is true or positive."""
    items = [column_names[column] for column in columns]

    @lru_cache(4096)
    def parse_presence(cell: str) -> bool | None:
        value = inference.normalize_boolean(cell)
        if allow_quantities and inference.QUANTITY.fullmatch(value):
            return float(value.replace(",", ".")) > 0
        if value in inference.TRUE_VALUES:
            return True
        return False if value in inference.FALSE_VALUES else None

    def extract_items(rows: list[Row]) -> tuple[list[Row], ErrorsByIndex]:
        rows = _project_rows(rows, columns)
        presence_by_cell = {cell: parse_presence(cell) for cell in set().union(*rows)}
        errors = {}
        if invalid_values := {cell for cell, flag in presence_by_cell.items() if flag is None}:
            for index, invalid_cells in enumerate(map(invalid_values.intersection, rows)):
                if invalid_cells:
                    errors[index] = _build_one_hot_cell_error(min(invalid_cells))
        masks = map(map, repeat(presence_by_cell.get), rows)
        return list(map(list, map(compress, repeat(items), masks))), errors

    item_columns = set(columns)
    ignored_names = [
        format_value(name)
        for column, name in enumerate(column_names)
        if name and column not in item_columns
    ]
    description = "a column for each item"
    if ignored_names:
        description += f", but not {', '.join(ignored_names[:_MAX_IGNORED_COLUMNS_IN_MESSAGE])}"
    if len(ignored_names) > _MAX_IGNORED_COLUMNS_IN_MESSAGE:
        description += ", ..."
    return ItemLayout(description, "one_hot", columns, extract_items, parse_presence)


def _build_one_hot_cell_error(cell: str) -> InvalidRecordError:
    detail = f"{format_value(cell)} in a one-hot table, whose cells must be 1 or 0, true or false"
    if inference.QUANTITY.fullmatch(cell.strip()):
        detail += ". If the cells are quantities, pass --header"
    return InvalidRecordError("bad_item", detail)


def _project_rows(rows: list[Row], columns: list[int]) -> list[Row]:
    """Returns the cells of `columns` of every row."""
    if len(columns) > 1:
        return list(map(list, map(itemgetter(*columns), rows)))
    # With one index, `itemgetter` would return a cell instead of a sequence.
    cell_slice = slice(columns[0], columns[0] + 1) if columns else slice(0)
    return list(map(itemgetter(cell_slice), rows))


# Inference


def infer_item_layout(
    schema: TableSchema, sample: list[Row], unused_columns: list[int], settings: Settings
) -> ItemLayout:
    """Returns the layout of a table, or raises `UsageError` if it is ambiguous.

    `sample` excludes the header. `unused_columns` are those that no setting refers to.
    """
    if settings.items:
        return _infer_layout_of_items_argument(schema, sample, settings, settings.items)
    if settings.fields or not sample:
        return build_cell_layout(_ATTRIBUTE_TABLE, [])
    names = schema.column_names
    candidates = [
        column
        for column in inference.find_item_candidates(names, sample)
        if column in unused_columns
    ]
    if schema.has_header and (
        layout := _infer_one_hot_layout(schema, sample, candidates, settings)
    ):
        return layout
    numbered_columns = [
        column
        for column in inference.find_numbered_columns(names, sample)
        if column in unused_columns
    ]
    if numbered_columns and not inference.has_repeated_numbers(sample, numbered_columns):
        return build_cell_layout(BASKET_PER_ROW, numbered_columns)

    is_grouped = settings.basket_by or settings.basket_every
    if is_grouped and len(unused_columns) == 1:
        return build_cell_layout(ITEM_PER_ROW, unused_columns)
    if is_grouped and settings.header is not False:
        raise UsageError(
            f"Specify the item column of {schema.file_name} with --items. "
            f"Its columns are {schema.format_column_names()}."
        )

    has_index_column = not names[0] and inference.is_first_column_sequential(sample)
    header_may_be_basket = schema.has_header and not (settings.header or has_index_column)
    if header_may_be_basket or not _can_rows_be_baskets(schema, sample, unused_columns):
        raise _build_table_layout_error(schema, sample, unused_columns, None)
    if _is_last_column_open_ended(schema, sample):
        return _build_open_ended_layout([schema.width - 1])
    columns = [column for column in unused_columns if not inference.is_id_name(names[column])]
    if len(columns) == 1 and (layout := _infer_list_layout(sample, columns[0], min_fraction=0)):
        return layout
    if settings.header is None:
        raise _build_table_layout_error(schema, sample, unused_columns, None)
    return build_cell_layout(BASKET_PER_ROW, columns)


def _infer_layout_of_items_argument(
    schema: TableSchema, sample: list[Row], settings: Settings, items_argument: str
) -> ItemLayout:
    columns = schema.resolve_columns(items_argument, "--items")
    may_be_one_hot = schema.has_header and len(columns) > 1
    if may_be_one_hot and (layout := _infer_one_hot_layout(schema, sample, columns, settings)):
        return layout
    if items_argument.endswith("-") and items_argument not in schema.column_names:
        return _build_open_ended_layout(columns)
    if len(columns) > 1:
        return build_cell_layout(BASKET_PER_ROW, columns)
    column = columns[0]
    if settings.basket_by or settings.basket_every or settings.fields or not sample:
        if are_list_literals(_get_column_cells(sample, column)):
            return build_list_layout(column)
        return build_cell_layout(ITEM_PER_ROW, columns)
    id_columns, _ = inference.infer_long_format_columns(schema.column_names, sample)
    if layout := _infer_list_layout(sample, column, _get_min_list_fraction(id_columns)):
        return layout
    raise _build_table_layout_error(schema, sample, list(range(schema.width)), column)


def _infer_list_layout(
    sample: list[Row], column: int, min_fraction: float = 1 / 3
) -> ItemLayout | None:
    """Returns a layout if `column` has list literals, or a delimiter in over `min_fraction`."""
    cells = _get_column_cells(sample, column)
    if are_list_literals(cells, require_punctuation=False):
        return build_list_layout(column)
    cell_count, delimiter = max(
        (sum(delimiter in cell for cell in cells), delimiter) for delimiter in _LIST_DELIMITERS
    )
    if cell_count > min_fraction * len(cells):
        return build_list_layout(column, lambda cell: cell.split(delimiter))
    return None


def _get_min_list_fraction(id_columns: list[int]) -> float:
    """If ids repeat, the table may be in long format, and a few commas belong to product names."""
    return 1 / 3 if id_columns else 0


def _infer_one_hot_layout(
    schema: TableSchema, sample: list[Row], columns: list[int], settings: Settings
) -> ItemLayout | None:
    """Returns a layout if `columns` are one-hot or quantities. Raises if only some of them are.

    Quantities are accepted only if `--header` or `--items` confirms that the names are items.
    """
    names = schema.column_names
    is_header_confirmed = bool(settings.header or settings.items)
    one_hot_columns = inference.find_one_hot_columns(names, sample, columns)
    if one_hot_columns and one_hot_columns == columns:
        return _build_one_hot_layout(names, columns, allow_quantities=is_header_confirmed)

    alternatives = {}
    if inference.is_quantity_table(names, sample, columns):
        dense_columns = []
        if not settings.items:
            dense_columns = inference.find_dense_columns(names, sample, columns, one_hot_columns)
        if is_header_confirmed and not dense_columns:
            return _build_one_hot_layout(names, columns, allow_quantities=True)
        cause = f"{schema.file_name} is a table of numbers"
        sparse_columns = [column for column in columns if column not in dense_columns]
        if 2 <= len(sparse_columns) < len(columns):
            description = f"without {schema.format_column_names(dense_columns)}"
            alternatives[description] = f"--header --items {_format_ranges(sparse_columns)}"
        alternatives["each column an item, with its quantity"] = (
            f"--header --items {_format_ranges(columns)}" if dense_columns else "--header"
        )
    elif one_hot_columns:
        other_names = schema.format_column_names(
            [column for column in columns if column not in one_hot_columns]
        )
        cause = f"{schema.file_name} is one-hot, except for the columns {other_names}"
        alternatives["only the one-hot columns are items"] = (
            f"--header --items {_format_ranges(one_hot_columns)}"
        )
    else:
        return None
    alternatives[_ATTRIBUTE_TABLE] = "--fields '*'"
    raise _build_ambiguity_error(cause, alternatives)


def _is_last_column_open_ended(schema: TableSchema, sample: list[Row]) -> bool:
    """Whether the last name covers the rest of every row, and only metadata columns precede it."""
    return _has_rows_wider_than_header(schema, sample) and all(
        not name or inference.is_metadata_name(name) for name in schema.column_names[:-1]
    )


def _has_rows_wider_than_header(schema: TableSchema, sample: list[Row]) -> bool:
    return max(map(len, sample), default=0) > schema.width


def _can_rows_be_baskets(schema: TableSchema, sample: list[Row], columns: list[int]) -> bool:
    """Whether the ids in `columns` are unique, and the other cells could be a basket's items."""
    id_columns = [column for column in columns if inference.is_id_name(schema.column_names[column])]
    for column in id_columns:
        if len({tuple(row[column : column + 1]) for row in sample}) < len(sample):
            return False
    item_columns = [column for column in columns if column not in id_columns]
    return bool(item_columns) and not inference.has_repeated_numbers(sample, item_columns)


def _get_column_cells(sample: list[Row], column: int) -> list[str]:
    return [row[column] for row in sample if len(row) > column]


# Errors and the flags that they suggest


def validate_basket_rows(
    file_name: str, sample: list[Row], line_numbers: list[int], delimiter: str | None
) -> None:
    """Raises `UsageError` if the rows of a headerless file do not look like baskets.

    `delimiter` is None if `--delimiter` specifies one other than whitespace.
    """

    def build_error(cause: str) -> UsageError:
        return UsageError(f"{file_name} {cause}. If every row is a basket, pass --no-header.")

    if title_count := inference.count_title_rows(sample, line_numbers):
        hint = f"Remove everything above line {line_numbers[title_count - 1] + 1}"
        raise build_error(f"seems to start with a title or comment. {hint}")
    if inference.is_one_hot_matrix(sample):
        hint = "Put the item names in its first row, and pass --header"
        raise build_error(f"looks like a one-hot table. {hint}")
    if inference.has_row_numbers(sample):
        raise build_error("has a column of row numbers. To skip it, pass --items 2-")
    time_column_count = inference.count_leading_time_columns(sample)
    if delimiter != WHITESPACE and inference.is_long_format(sample):
        schema = TableSchema(file_name, None, len(sample[0]))
        id_columns, _ = inference.infer_long_format_columns(schema.column_names, sample)
        if not time_column_count or id_columns:
            flags = _suggest_long_format_flags(schema, sample, None)
            raise build_error(f"looks like {ITEM_PER_ROW}. Select columns by number, as in {flags}")
    if time_column_count:
        hint = f"To skip it, pass --items {time_column_count + 1}-"
        raise build_error(f"starts each row with a date. {hint}")
    if delimiter not in (None, WHITESPACE) and len(sample) > 1 and set(map(len, sample)) == {1}:
        if _infer_list_layout(sample, 0):
            raise UsageError(f"Each row of {file_name} is one quoted list. Pass --items 1.")
        if sum(" " in row[0] for row in sample) * 2 > len(sample):
            hint = "If spaces separate the items, pass --delimiter space"
            raise build_error(f"has one item in every row. {hint}")


def _build_table_layout_error(
    schema: TableSchema, sample: list[Row], columns: list[int], item_column: int | None
) -> UsageError:
    """Lists the plausible layouts of `columns`. `item_column` is that of `--items`, if given."""
    names = schema.column_names
    id_columns, _ = inference.infer_long_format_columns(names, sample)
    list_columns = [
        column
        for column in columns
        if item_column in (None, column)
        and _infer_list_layout(sample, column, _get_min_list_fraction(id_columns))
    ]
    is_ragged = _has_rows_wider_than_header(schema, sample)
    open_ended_flags = f"--header --items {schema.width}-"

    alternatives = {}
    if id_columns or not (list_columns or is_ragged):
        alternatives[ITEM_PER_ROW] = _suggest_long_format_flags(schema, sample, item_column)
    if list_columns and not is_ragged:
        alternatives[_LIST_COLUMN] = f"--items {_format_column_argument(schema, list_columns[-1:])}"
    if not id_columns and not is_ragged:
        alternatives[_ATTRIBUTE_TABLE] = "--fields '*'"
    if is_ragged and not _is_last_column_open_ended(schema, sample):
        alternatives[BASKET_PER_ROW] = open_ended_flags
    elif (
        item_column is None
        and not id_columns
        and not list_columns
        and _can_rows_be_baskets(schema, sample, columns)
    ):
        alternatives[BASKET_PER_ROW] = "--header"
    if item_column is None and all(names) and not inference.has_numeric_column(names, sample):
        alternatives["the first row is a basket too"] = "--no-header"
    cause = f"{schema.file_name} is a table with the columns {schema.format_column_names()}"
    return _build_ambiguity_error(cause, alternatives or {BASKET_PER_ROW: open_ended_flags})


def _build_ambiguity_error(cause: str, alternatives: dict[str, str]) -> UsageError:
    """`alternatives` maps the description of a layout to the flags that select it."""
    width = max(map(len, alternatives)) + 3
    lines = [f"  {description + ':':{width}}{flags}" for description, flags in alternatives.items()]
    return UsageError("\n".join([f"{cause}. Specify its layout:", *lines]))


def _suggest_long_format_flags(
    schema: TableSchema, sample: list[Row], item_column: int | None
) -> str:
    id_columns, inferred_column = inference.infer_long_format_columns(schema.column_names, sample)
    if item_column is None:
        item_column = inferred_column
    basket_by = _format_column_argument(schema, id_columns) if id_columns else "ID_COLUMN"
    items = "ITEM_COLUMN" if item_column is None else _format_column_argument(schema, [item_column])
    return f"--basket-by {basket_by} --items {items}"


def _format_column_argument(schema: TableSchema, columns: list[int]) -> str:
    """Returns the quoted names of `columns` if that is safe in a shell, and else their numbers."""
    names = [schema.column_names[column] for column in columns]
    text = ",".join(names)
    are_plain_names = all(name and not set(name) & set(",'") for name in names)
    if schema.has_header and are_plain_names and format_value(text) == f"'{text}'":
        return f"'{text}'"
    return _format_ranges(columns)


def _format_ranges(columns: list[int]) -> str:
    """Returns zero-based `columns` as one-based ranges, such as `1-3,5`."""
    ranges = []
    for _, run in groupby(enumerate(columns), lambda pair: pair[1] - pair[0]):
        numbers = [column + 1 for _, column in run]
        ranges.append(f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else str(numbers[0]))
    return ",".join(ranges)
