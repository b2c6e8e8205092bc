"""Formats a result for `--csv`, with one row per itemset or rule."""

import csv
import io

from mfi_worker.display.tables import ItemLabels, format_items
from mfi_worker.model.errors import FatalError
from mfi_worker.model.results import ITEM_FIELDS, EntryListName, Json, count_entry_items
from mfi_worker.model.text import escape_control_characters

_WINDOW_COLUMNS = ("kind", "key", "sequence", "start", "end", "baskets")
_METRIC_COLUMNS = {
    "itemsets": ("count", "support"),
    "rules": ("count", "support", "confidence", "lift"),
}
# Spreadsheets in East Asian locales also accept the full-width characters.
_FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def format_csv_header(field: EntryListName) -> bytes:
    """Returns the header line for the entries of `field`."""
    return (
        ",".join([*_WINDOW_COLUMNS, *ITEM_FIELDS[field], "size", *_METRIC_COLUMNS[field]]).encode()
        + b"\n"
    )


def format_csv_rows(result: Json, field: EntryListName, labels: ItemLabels) -> bytes:
    """Returns one line per entry of `result[field]`, in UTF-8."""
    if field not in result:
        raise FatalError("The results have no rules. Run the worker with --min-confidence.")
    values = result | result["window"]
    window_cells = [
        _escape_formula(escape_control_characters(value)) if isinstance(value, str) else value
        for value in map(values.get, _WINDOW_COLUMNS)
    ]
    buffer = io.StringIO()
    # Text is always quoted, so that a spreadsheet does not split a cell at a `;`.
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(
        [
            *window_cells,
            *(_escape_formula(format_items(entry[side], labels)) for side in ITEM_FIELDS[field]),
            count_entry_items(entry, field),
            *(entry[column] for column in _METRIC_COLUMNS[field]),
        ]
        for entry in result[field]
    )
    return buffer.getvalue().encode()


def _escape_formula(cell: str) -> str:
    """Prefixes an apostrophe if a spreadsheet would evaluate `cell` as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else cell
