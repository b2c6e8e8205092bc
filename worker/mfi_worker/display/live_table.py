"""The live view of the latest result of every key."""

from mfi_worker.display.tables import ItemLabels, TableData, build_result_tables
from mfi_worker.model.results import Json
from mfi_worker.model.text import pluralize

_TABLE_OVERHEAD_LINES = 6
_MIN_TABLE_ROWS = 3

type _KeyAndPartition = tuple[str, int]


class LiveTable:
    """Retains the latest result per key. If not all fit, the most recently updated are shown."""

    def __init__(self, labels: ItemLabels) -> None:
        self._labels = labels
        self._known_keys: set[_KeyAndPartition] = set()
        # Ordered from the least to the most recently updated.
        self._latest_results: dict[_KeyAndPartition, Json] = {}

    def update_tables(self, result: Json, max_rows: int) -> list[TableData]:
        """Records `result` and returns the tables of the visible keys, sorted by key.

        `max_rows` is the number of rows that a single table could have on the screen.
        """
        key = (result["key"] or "", result.get("partition", 0))
        self._known_keys.add(key)
        self._latest_results.pop(key, None)
        self._latest_results[key] = result

        available_lines = max_rows + _TABLE_OVERHEAD_LINES
        tables_per_key = 2 if result.get("rules") else 1
        min_lines_per_key = (_TABLE_OVERHEAD_LINES + _MIN_TABLE_ROWS) * tables_per_key
        max_visible_keys = max(1, available_lines // min_lines_per_key)
        while len(self._latest_results) > max_visible_keys:
            del self._latest_results[next(iter(self._latest_results))]

        rows_per_key = max(1, available_lines // len(self._latest_results) - _TABLE_OVERHEAD_LINES)
        tables = [
            table
            for _, latest_result in sorted(self._latest_results.items())
            for table in build_result_tables(latest_result, rows_per_key, self._labels)
        ]
        if hidden_key_count := len(self._known_keys) - len(self._latest_results):
            footer = f"and {pluralize(hidden_key_count, 'more key')}; see --key"
            tables.append(TableData([], footer=[footer]))
        return tables
