"""Reads the `--labels` table, which maps item ids to display labels."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from mfi_core import normalize_item
from mfi_worker.files.dialects import WHITESPACE, Row, RowReader, detect_dialect
from mfi_worker.files.schema_inference import (
    HEADER_SEARCH_ROWS,
    build_sample,
    normalize_column_name,
)
from mfi_worker.files.text_file import open_text_file
from mfi_worker.model.errors import UsageError

_ENTITY_PREFIX = r"(item|product|article|stock|variant|page|alert)?"
_ID_COLUMN_NAME = re.compile(rf"{_ENTITY_PREFIX}(id|code|sku|no|nr|number|key)")
_LABEL_COLUMN_NAME = re.compile(rf"{_ENTITY_PREFIX}(name|label|title|description)")


class _LabelSchema(NamedTuple):
    first_data_row: int
    id_column: int
    label_column: int


def read_labels(path: str, encoding: str) -> dict[str, str]:
    """Returns the label of every item id in the file.

    An id with several labels gets the most frequent one. A label that several ids share is
    suffixed with the id.
    """
    with open_text_file(path, encoding) as source:
        dialect = detect_dialect(source, None)
        rows = [row for batch in RowReader(source, dialect) for row in batch.records]
    if dialect.delimiter == WHITESPACE:
        rows = [[item_id, " ".join(words)] for item_id, *words in rows]
    schema = _infer_schema(rows, source.name)
    label_counts_by_id: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows[schema.first_data_row :]:
        item_id = _normalize_cell(row, schema.id_column)
        label = _normalize_cell(row, schema.label_column)
        if item_id and label:
            label_counts_by_id[item_id][label] += 1
    if not label_counts_by_id:
        raise UsageError(f"--labels: {source.name} has no row with an id and a name.")
    labels = {
        item_id: counts.most_common(1)[0][0] for item_id, counts in label_counts_by_id.items()
    }
    id_count_by_label = Counter(labels.values())
    return {
        item_id: label if id_count_by_label[label] == 1 else f"{label} ({item_id})"
        for item_id, label in labels.items()
    }


def _normalize_cell(row: Row, column: int) -> str | None:
    return normalize_item(row[column]) if column < len(row) else None


def _infer_schema(rows: list[Row], file_name: str) -> _LabelSchema:
    for row_index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        id_columns = _find_matching_columns(row, _ID_COLUMN_NAME)
        label_columns = _find_matching_columns(row, _LABEL_COLUMN_NAME)
        matched_columns = id_columns + label_columns
        non_blank_columns = [column for column, cell in enumerate(row) if cell.strip()]
        if len(non_blank_columns) == 2 and len(matched_columns) == 1:
            # In a header of two columns, one recognized name determines both roles.
            unmatched_columns = [
                column for column in non_blank_columns if column not in matched_columns
            ]
            id_columns = id_columns or unmatched_columns
            label_columns = label_columns or unmatched_columns
        if len(id_columns) == len(label_columns) == 1:
            return _LabelSchema(row_index + 1, id_columns[0], label_columns[0])
    if any(len(row) > 2 for row in build_sample(rows)):
        raise UsageError(
            f"--labels: {file_name} has rows of more than two cells. Keep only the id and the "
            "name, or add a header that calls those columns `id` and `name`. Quote a name that "
            "contains a comma."
        )
    return _LabelSchema(first_data_row=0, id_column=0, label_column=1)


def _find_matching_columns(header: Row, pattern: re.Pattern[str]) -> list[int]:
    return [
        column
        for column, name in enumerate(header)
        if pattern.fullmatch(normalize_column_name(name))
    ]
