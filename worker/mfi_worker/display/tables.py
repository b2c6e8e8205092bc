"""Formats results, rules, trend events and sweeps as tables of text, for any renderer."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from mfi_worker.model.results import Json
from mfi_worker.model.text import escape_control_characters, pluralize

ItemLabels = Mapping[str, str]
"""Maps an item id to its display label. An item without a label is shown by its id."""

_NO_LABELS: ItemLabels = {}
_MAX_EXAMPLE_ITEMS = 5
_NOUN_BY_TARGET = {
    "maximal": "maximal itemset",
    "closed": "closed itemset",
    "all": "frequent itemset",
}

_ITEMSET_COLUMNS = ("count", "support", "items")
_RULE_COLUMNS = ("count", "support", "confidence", "lift", "rule")
_TREND_COLUMNS = ("event", "count", "support", "baseline", "support", "items")
_SWEEP_COLUMNS = ("support", "min count", "itemsets", "longest", "mean size", "seconds", "examples")


class TableData(NamedTuple):
    """A table with lines above and below it. All columns but the last are right-aligned."""

    heading: list[str]
    columns: tuple[str, ...] = ()
    rows: Sequence[tuple[str, ...]] = ()
    footer: Sequence[str] = ()


def build_result_tables(
    result: Json, max_rows: int | None = None, labels: ItemLabels = _NO_LABELS
) -> list[TableData]:
    """Returns the table of a result's itemsets, followed by that of its rules if it has any.

    The tables share `max_rows`; None means no limit.
    """
    rules = result.get("rules")
    if max_rows and rules:
        max_rows = max(1, max_rows // 2 - 2)
    tables = [_build_itemset_table(result, max_rows, labels)]
    if rules is not None:
        tables.append(_build_rule_table(result, max_rows, labels))
    return tables


def build_trend_table(result: Json, events: list[Json], labels: ItemLabels) -> TableData:
    """Returns the table of the trend events that were published with `result`."""
    rows = [
        (
            event["event"],
            f"{event['count']:,}",
            _format_percentage(event["support"]),
            f"{event['baseline_count']:,}",
            _format_percentage(event["baseline_support"]),
            format_items(event["items"], labels),
        )
        for event in events
    ]
    heading = _build_heading(result, pluralize(len(events), "trend event"))
    return TableData(heading, _TREND_COLUMNS, rows)


def build_sweep_table(
    sweep_rows: Iterable[Json], target: str, labels: ItemLabels = _NO_LABELS
) -> TableData:
    """Returns the table of a sweep, with one row per support threshold."""
    heading = [f"{_NOUN_BY_TARGET[target].capitalize()}s by support"]
    return TableData(
        heading, _SWEEP_COLUMNS, [_format_sweep_row(row, labels) for row in sweep_rows]
    )


def format_items(items: Iterable[str], labels: ItemLabels = _NO_LABELS) -> str:
    """Returns the labels of `items`, separated by commas."""
    return ", ".join([_format_item(labels.get(item, item)) for item in items])


def _build_itemset_table(result: Json, max_rows: int | None, labels: ItemLabels) -> TableData:
    itemsets = result["itemsets"]
    rows = [
        (
            f"{itemset['count']:,}",
            _format_percentage(itemset["support"]),
            format_items(itemset["items"], labels),
        )
        for itemset in itemsets[:max_rows]
    ]
    footer = _describe_omitted_entries(result, "itemsets", max_rows)
    if not itemsets and not footer and result["window"]["baskets"]:
        footer = ["Nothing to show at this threshold. A lower one finds more."]
    noun = _NOUN_BY_TARGET.get(result["target"], "itemset")
    summary = _format_entry_count(result, "itemsets", noun)
    if max_size := result.get("filters", {}).get("max_size"):
        summary += f" of up to {pluralize(max_size, 'item')}"
    return TableData(_build_heading(result, summary), _ITEMSET_COLUMNS, rows, footer)


def _build_rule_table(result: Json, max_rows: int | None, labels: ItemLabels) -> TableData:
    rules = result["rules"]
    rows = [_format_rule_row(rule, labels) for rule in rules[:max_rows]]
    footer = _describe_omitted_entries(result, "rules", max_rows)
    if not rules and not footer and "consequent" in result.get("filters", {}):
        footer = ["--consequent matches the items' ids, in their own letter case."]
    return TableData([_format_entry_count(result, "rules", "rule")], _RULE_COLUMNS, rows, footer)


def _build_heading(result: Json, summary: str) -> list[str]:
    """Returns the lines that identify `result`. `summary` says what the table lists."""
    window = result["window"]
    title = f"{'Re-mine' if result['kind'] == 'remine' else 'Result'} {result['sequence']}"
    if result["key"] is not None:
        title += f" for {result['key']}"
    if "partition" in result:
        title += f" in partition {result['partition']}"
    window_size = pluralize(window["baskets"], "basket")
    if window.get("full") is False:
        window_size += " so far"
    lines = [f"{title}: {summary} in {window_size}, min count {result['min_count']:,}"]
    if window.get("start") and window.get("end"):
        lines.append(f"{window['start']} to {window['end']}")
    if result.get("status") == "threshold_raised":
        requested_count = result.get("requested_min_count")
        lines.append(f"The threshold was raised from {requested_count} to stay within the limits.")
    return [escape_control_characters(line) for line in lines]


def _describe_omitted_entries(result: Json, field: str, max_rows: int | None) -> list[str]:
    """Returns at most one line, on the entries of `field` that `max_rows` or a filter omits."""
    entry_count = len(result[field])
    filters = result.get("filters", {})
    clauses = []
    if max_rows and entry_count > max_rows:
        clauses.append(f"and {entry_count - max_rows:,} more")
    if filtered_count := result.get(f"total_{field}", entry_count) - entry_count:
        flags = []
        if "min_size" in filters:
            flags.append(f"--min-size {filters['min_size']}")
        if filters.get("top") == entry_count:
            flags.append(f"--top {entry_count}")
        clauses.append(f"{filtered_count:,} left out by {' and '.join(flags) or 'filters'}")
    return [escape_control_characters("; ".join(clauses))] if clauses else []


def _format_entry_count(result: Json, field: str, noun: str) -> str:
    """Returns text such as `3 rules`, or `3 of 10 rules` if a filter removed some."""
    entry_count = len(result[field])
    total_count = result.get(f"total_{field}", entry_count)
    total_text = pluralize(total_count, noun)
    return total_text if entry_count == total_count else f"{entry_count:,} of {total_text}"


def _format_rule_row(rule: Json, labels: ItemLabels) -> tuple[str, ...]:
    return (
        f"{rule['count']:,}",
        _format_percentage(rule["support"]),
        _format_percentage(rule["confidence"]),
        f"{rule['lift']:.2f}",
        f"{format_items(rule['antecedent'], labels)} => {format_items(rule['consequent'], labels)}",
    )


def _format_sweep_row(row: Json, labels: ItemLabels) -> tuple[str, ...]:
    if row["itemsets"] is None:
        statistics = ("-", "-", "-")
        examples = "past --max-itemsets or --max-mining-time"
    else:
        statistics = (f"{row['itemsets']:,}", str(row["longest"]), f"{row['mean_size']:.1f}")
        examples = "; ".join(_format_example(items, labels) for items in row["examples"])
    return (
        f"{row['support'] * 100:g}%",
        f"{row['min_count']:,}",
        *statistics,
        f"{row['seconds']:.2f}",
        examples,
    )


def _format_example(items: Sequence[str], labels: ItemLabels) -> str:
    text = format_items(items[:_MAX_EXAMPLE_ITEMS], labels)
    if len(items) > _MAX_EXAMPLE_ITEMS:
        text += f" and {len(items) - _MAX_EXAMPLE_ITEMS} more"
    return text


@lru_cache(maxsize=65_536)
def _format_item(item: str) -> str:
    """Returns `item` escaped, and quoted if it could be misread as several items."""
    if "," in item or "=>" in item or item.startswith('"'):
        item = '"' + item.replace('"', '""') + '"'
    return escape_control_characters(item)


def _format_percentage(fraction: float) -> str:
    return f"{fraction:.2%}" if fraction >= 0.001 or not fraction else f"{fraction:.4%}"
