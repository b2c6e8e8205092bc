"""Writes results to stdout as JSON, CSV or tables."""

from collections.abc import Iterable

import msgspec

from mfi_worker.config import Settings
from mfi_worker.display.csv_output import format_csv_header, format_csv_rows
from mfi_worker.display.live_table import LiveTable
from mfi_worker.display.screen import Screen
from mfi_worker.display.stdio import write_line, write_stdout
from mfi_worker.display.tables import ItemLabels, build_result_tables, build_trend_table
from mfi_worker.model.errors import UsageError
from mfi_worker.model.results import Json
lazy from mfi_worker.files.labels import read_labels


def load_labels(settings: Settings) -> ItemLabels:
    """Returns the display names by item id from `--labels`, or an empty mapping if it is unset."""
    if settings.labels is None:
        return {}
    return read_labels(settings.labels, settings.encoding)


class ResultWriter:
    """Writes results in the format that `as_json` and `settings.csv` select, by default tables.

    With `live`, each table replaces the previous one on a terminal.
    """

    def __init__(self, settings: Settings, as_json: bool, live: bool = False) -> None:
        if as_json and settings.csv:
            raise UsageError("Give --json or --csv, not both.")
        self._as_json = as_json
        self._csv_entries = settings.csv
        self._pending_csv_header = format_csv_header(settings.csv) if settings.csv else b""
        self.labels = load_labels(settings)
        self.writes_tables = not (as_json or settings.csv)
        self.screen = Screen(live and self.writes_tables)
        self._live_table = LiveTable(self.labels)

    def write_serialized_result(self, serialized_result: bytes) -> None:
        if self._as_json:
            write_line(serialized_result)
        else:
            self.write_result(msgspec.json.decode(serialized_result))

    def write_result(self, result: Json) -> None:
        if self._as_json:
            write_line(msgspec.json.encode(result))
        elif self._csv_entries:
            write_stdout(
                self._pending_csv_header + format_csv_rows(result, self._csv_entries, self.labels)
            )
            self._pending_csv_header = b""
        elif max_rows := self.screen.max_rows:
            self.screen.show_tables(self._live_table.update_tables(result, max_rows))
        else:
            self.screen.show_tables(build_result_tables(result, None, self.labels))

    def write_trends(self, serialized_result: bytes, serialized_events: Iterable[bytes]) -> None:
        """Writes a result's trend events. A table omits its itemsets, which would obscure them."""
        if self._as_json:
            write_line(b"\n".join([serialized_result, *serialized_events]))
        elif events := [msgspec.json.decode(event) for event in serialized_events]:
            result = msgspec.json.decode(serialized_result)
            self.screen.show_tables([build_trend_table(result, events, self.labels)])
