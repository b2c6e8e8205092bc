"""Applies `--min-size`, `--top` and `--rank-by` to a result that was read from a topic."""

from mfi_core import RANKINGS, Rank
from mfi_worker.model.results import ITEM_FIELDS, Json, count_entry_items


def apply_output_filters(
    result: Json, min_size: int, top: int | None, rank_by: Rank | None
) -> None:
    """Filters `result` in place, and merges the arguments into its `filters` field."""
    if min_size == 1 and top is None and rank_by is None:
        return
    filters = result.setdefault("filters", {})
    if rank_by and "rules" in result:
        filters["rank_by"] = rank_by
        primary_metric, secondary_metric = RANKINGS[rank_by]
        result["rules"].sort(
            key=lambda rule: (
                -rule[primary_metric],
                -rule[secondary_metric],
                rule["antecedent"],
                rule["consequent"],
            )
        )
    for field in ITEM_FIELDS:
        if (entries := result.get(field)) is not None:
            result.setdefault(f"total_{field}", len(entries))
            retained = [entry for entry in entries if count_entry_items(entry, field) >= min_size]
            result[field] = retained[:top]
    if min_size > filters.get("min_size", 1):
        filters["min_size"] = min_size
    if top is not None:
        filters["top"] = min(top, filters.get("top", top))
