"""A table's columns, and the resolution of the settings that refer to them."""

import re
from difflib import get_close_matches
from operator import itemgetter
from typing import Any

from mfi_worker.config.values import split_list
from mfi_worker.files.dialects import Row
from mfi_worker.files.schema_inference import normalize_column_name
from mfi_worker.model.errors import UsageError
from mfi_worker.serde.columns import find_true_indices, format_value
from mfi_worker.serde.expressions import (
    BOOLEANS_BY_TOKEN,
    CompositeExpression,
    Expression,
    FieldPath,
)
from mfi_worker.serde.extractor import ExtractionPlan
lazy from mfi_worker.config import Settings

_ALL_COLUMNS = "*"
_MAX_COLUMNS_IN_MESSAGE = 12
_COLUMN_RANGE = re.compile(r"([1-9][0-9]{0,5})(?:-([1-9][0-9]{0,5})?)?")


def get_column_references(settings: Settings) -> list[str]:
    """Returns the column names, numbers and ranges in `settings`. Only `--filter` is JMESPath."""
    fields = [text for text in settings.fields if text != _ALL_COLUMNS]
    arguments = [settings.items, settings.time, settings.basket_by, settings.window_by, *fields]
    filter_paths = Expression.parse("--filter", settings.filter).paths if settings.filter else []
    references = [name for text in arguments if text for name in (text, *split_list(text))]
    return references + [path.names[0] for path in filter_paths if path.names]


def is_positional_reference(text: str) -> bool:
    """Whether `text` consists of column numbers and ranges, such as `2,4-6`."""
    return all(map(_COLUMN_RANGE.fullmatch, split_list(text)))


class TableSchema:
    """Resolves column names and one-based numbers to zero-based indices.

    Without a `header`, the table has `width` columns, which are named 1, 2, 3...
    """

    def __init__(self, file_name: str, header: Row | None, width: int = 0) -> None:
        self.file_name = file_name
        self.has_header = header is not None
        self.column_names = header or [str(index + 1) for index in range(width)]
        self.width = len(self.column_names)
        self.boolean_columns: set[int] = set()
        """The Parquet columns that `--filter` evaluates as booleans instead of strings."""

    def resolve_column(self, reference: str, flag: str = "") -> int:
        """Returns the index of a column name or number. `flag` is for error messages."""
        if matches := self._find_columns_by_name(reference):
            if len(matches) > 1:
                raise UsageError(
                    f"{self.file_name} has {len(matches)} columns named {format_value(reference)}. "
                    f"Select one by its number, as in {flag} {matches[0] + 1}."
                )
            return matches[0]
        if reference.isdecimal() and 0 < int(reference) <= self.width:
            return int(reference) - 1
        original_names = {normalize_column_name(name): name for name in self.column_names}
        suggestions = get_close_matches(normalize_column_name(reference), original_names, n=1)
        hint = (
            f" Did you mean {format_value(original_names[suggestions[0]])}?" if suggestions else ""
        )
        raise UsageError(
            f"{flag}: {self.file_name} has no column {format_value(reference)}.{hint} "
            f"Its columns are {self.format_column_names()}."
        )

    def resolve_columns(self, text: str, flag: str) -> list[int]:
        """Returns the indices for one column or a list, such as `Day,Hour`, `2,4-6` or `4-`."""
        is_single_name = text.casefold() in map(str.casefold, self.column_names)
        references = [text] if is_single_name else split_list(text) or [text]
        columns: list[int] = []
        for reference in references:
            may_be_range = "-" in reference and reference not in self.column_names
            if may_be_range and (match := _COLUMN_RANGE.fullmatch(reference)):
                first, last = sorted([int(match[1]), int(match[2] or self.width)])
                if last > self.width:
                    raise UsageError(f"{flag}: {self.file_name} has only {self.width} columns.")
                columns += range(first - 1, last)
            else:
                columns.append(self.resolve_column(reference, flag))
        return columns

    def format_column_names(self, columns: list[int] | None = None) -> str:
        """Returns the names of `columns`, by default all, truncated for an error message."""
        names = self.column_names
        if columns is not None:
            names = [names[column] for column in columns]
        ellipsis = ", ..." if len(names) > _MAX_COLUMNS_IN_MESSAGE else ""
        return ", ".join(map(format_value, names[:_MAX_COLUMNS_IN_MESSAGE])) + ellipsis

    def build_plan(self, settings: Settings) -> tuple[ExtractionPlan, list[int]]:
        """Returns the plan, with `--fields '*'` expanded, and the named columns that are unused.

        A column that only `--filter` reads counts as unused.
        """
        fields = tuple(text for text in settings.fields if text != _ALL_COLUMNS)
        plan = ExtractionPlan.from_settings(
            settings.model_copy(update={"fields": fields}), self._parse_setting
        )
        if plan.filter and any(len(path.names) != 1 for path in plan.filter.paths):
            raise UsageError(f"{plan.filter} must name columns of {self.file_name}.")
        used_columns = {
            column
            for expression in plan.get_expressions()
            if expression is not plan.filter
            for column in self.get_expression_columns(expression)
        }
        # This raises UsageError if the filter refers to an unknown column.
        self.get_expression_columns(plan.filter)
        unused_columns = [
            column
            for column, name in enumerate(self.column_names)
            if name and column not in used_columns
        ]
        if _ALL_COLUMNS not in settings.fields:
            return plan, unused_columns
        plan.fields += [self._build_expression("--fields", column) for column in unused_columns]
        return plan, []

    def get_expression_columns(self, expression: Expression | None) -> list[int]:
        """Returns the indices of the columns that `expression` reads."""
        if expression is None:
            return []
        return [
            self._resolve_path(path, expression.flag) for path in expression.paths if path.names
        ]

    def read_column(self, path: FieldPath, rows: list[Any]) -> list[Any]:
        """Returns the trimmed cell at `path` of every row."""
        column = self._resolve_path(path)
        cells = map(str.strip, map(itemgetter(column), rows))
        if column in self.boolean_columns and not path.names[1:]:
            return list(map(BOOLEANS_BY_TOKEN.get, cells))
        return list(cells)

    def _parse_setting(self, flag: str, text: str) -> Expression:
        if flag == "--filter":
            return Expression.parse(flag, text)
        if flag in ("--fields", "--window-by"):
            return self._build_expression(flag, self.resolve_column(text, flag))
        parts = [
            self._build_expression(flag, column) for column in self.resolve_columns(text, flag)
        ]
        return parts[0] if len(parts) == 1 else CompositeExpression(flag, text, parts)

    def _build_expression(self, flag: str, column: int) -> Expression:
        """Names the expression as the header spells it, since `--fields` puts that in its items."""
        name = self.column_names[column] or str(column + 1)
        return Expression(flag, name, [FieldPath((name, str(column)))])

    def _resolve_path(self, path: FieldPath, flag: str = "") -> int:
        """A path from `_build_expression` is `(name, index)`; one from `--filter` is `(name,)`."""
        return int(path.names[1]) if path.names[1:] else self.resolve_column(path.names[0], flag)

    def _find_columns_by_name(self, reference: str) -> list[int]:
        """Returns the exact matches or, if there are none, the matches after normalization."""
        for normalize in (str.strip, normalize_column_name):
            matches = find_true_indices(
                bool(name) and normalize(name) == normalize(reference) for name in self.column_names
            )
            if matches:
                return matches
        return []
