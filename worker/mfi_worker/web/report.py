"""The report of `mfi mine --html`: the page as a static file, with each key's last result."""

from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path

import msgspec

from mfi_worker.config import Settings
from mfi_worker.model.results import Json, WindowEntry
from mfi_worker.web.indexed_result import IndexedResult
from mfi_worker.web.rendering import (
    MAX_TREND_EVENTS,
    encode_page_data,
    is_history_full,
    render_document,
)


class _ResultHeader(msgspec.Struct):
    key: str | None
    window: WindowEntry


class HtmlReport:
    """Collects the recent results and trend events of each key, and writes them as HTML."""

    def __init__(
        self, source_name: str, item_labels: Mapping[str, str], settings: Settings
    ) -> None:
        """`source_name` names the mined input, and `item_labels` maps items to display names."""
        self._metadata = {"source": source_name, "zone": settings.time_zone or "UTC"}
        self._item_labels = item_labels
        self._has_trends = settings.trends
        # Results are stored oldest first, and trend events newest first.
        self._results_by_key: defaultdict[str | None, list[bytes]] = defaultdict(list)
        self._events_by_key: defaultdict[str | None, deque[Json]] = defaultdict(
            lambda: deque(maxlen=MAX_TREND_EVENTS)
        )

    def add_result(self, encoded_result: bytes, encoded_events: list[bytes]) -> None:
        """Adds a single-part result and the trend events that it produced, all as JSON."""
        header = msgspec.json.decode(encoded_result, type=_ResultHeader)
        results = self._results_by_key[header.key]
        results.append(encoded_result)
        while is_history_full(list(map(len, results[1:]))):
            del results[0]
        self._events_by_key[header.key].extendleft(
            msgspec.json.decode(event) | {"end": header.window.end} for event in encoded_events
        )

    def write_html(self, path: Path) -> None:
        """Writes the HTML file to `path`."""
        windows = []
        for key in sorted(self._results_by_key, key=str):
            *earlier_results, result = map(_index_result, self._results_by_key[key])
            events = list(self._events_by_key[key]) if self._has_trends else None
            windows.append(encode_page_data(result, earlier_results, events, self._item_labels))
        report_json = msgspec.json.encode(self._metadata | {"windows": windows})
        path.write_bytes(render_document(report_json))


def _index_result(encoded_result: bytes) -> IndexedResult:
    result = IndexedResult([encoded_result])
    for _ in result.index_entries():
        pass
    result.finalize()
    return result
