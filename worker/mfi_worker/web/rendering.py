"""The page's HTML document and its data, shared by the server and the static report."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template

import msgspec
from msgspec import Raw

from mfi_worker.model.results import Json
from mfi_worker.web.indexed_result import IndexedResult

MAX_HISTORY_RESULTS = 24
"""The number of results retained per window, including the latest."""
MAX_TREND_EVENTS = 200
"""The number of trend events retained per window."""
_MAX_HISTORY_BYTES = 32 << 20
_MAX_HISTORY_VALUES = 500_000
"""The limit on itemsets times earlier results in the page's `history`."""
_SCRIPT_FILES = (
    "d3.min.js",
    "common.js",
    "table.js",
    "graph.js",
    "cart.js",
    "trends.js",
    "main.js",
)


def is_history_full(result_sizes: Sequence[int]) -> bool:
    """Returns whether results of `result_sizes`, in bytes, fill the history of one window."""
    if len(result_sizes) >= MAX_HISTORY_RESULTS:
        return True
    return len(result_sizes) > 1 and sum(result_sizes) >= _MAX_HISTORY_BYTES


def encode_page_data(
    result: IndexedResult,
    earlier_results: Sequence[IndexedResult],
    trend_events: Sequence[Json] | None,
    item_labels: Mapping[str, str],
) -> Raw:
    """Returns the JSON from which the page renders one window.

    Args:
        result: The window's latest result.
        earlier_results: The window's earlier results, oldest first.
        trend_events: The window's trend events, newest first, or None if trends are disabled.
        item_labels: Display names by item.
    """
    entry_lists = {
        entry_type: Raw(b"[%b]" % b",".join(table.encoded_entries))
        for entry_type, table in result.tables.items()
    }
    itemset_count = len(result.tables["itemsets"].encoded_entries)
    history_length = max(1, _MAX_HISTORY_VALUES // max(1, itemset_count))
    trend_items = (item for event in trend_events or () for item in event["items"])
    items = {*result.item_ids, *trend_items}
    page_fields = {
        "history": [result.get_supports_in(other) for other in earlier_results[-history_length:]],
        "trends": trend_events,
        # A list of pairs, because an item such as `__proto__` is not a safe JavaScript object key.
        "names": [(item, item_labels[item]) for item in items if item in item_labels],
    }
    return Raw(msgspec.json.encode(result.header | entry_lists | page_fields))


def render_document(report_json: bytes | None = None) -> bytes:
    """Returns the page as one HTML document, with its scripts and styles inlined.

    Its Content Security Policy allows no other script or style. If `report_json` is given, the
    page displays the windows in it and cannot connect to a server.
    """
    style = _read_asset("page.css")
    d3_license = _read_asset("d3.LICENSE")
    script = "\n".join([f"/* {d3_license} */", *map(_read_asset, _SCRIPT_FILES)])
    directives = [
        "default-src 'none'",
        f"script-src {_compute_csp_hash(script)}",
        f"style-src {_compute_csp_hash(style)}",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "connect-src 'none'" if report_json else "connect-src 'self'",
    ]
    # With `<` escaped, no item can close the script element that contains the data.
    data = (report_json or b"null").replace(b"<", b"\\u003c").decode()
    template = Template(_read_asset("index.html"))
    html = template.substitute(policy="; ".join(directives), style=style, script=script, data=data)
    return html.encode()


def _read_asset(file_name: str) -> str:
    return files(__package__).joinpath("page", file_name).read_text("utf-8")


def _compute_csp_hash(source: str) -> str:
    """Returns the Content Security Policy expression that allows the inline `source`."""
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
