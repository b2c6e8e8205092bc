"""`mfi verify`: recomputes a published result from the input topic, with H-mine."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict

from mfi_core import Baskets, Itemsets, Progress, Rules, recount
from mfi_worker.commands.bounded_mining import mine_baskets
from mfi_worker.commands.topic_input import TopicInput
from mfi_worker.commands.window_lookup import (
    PublishedWindow,
    read_candidate_baskets,
    select_by_checksum,
)
from mfi_worker.config import Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.config.result_settings import apply_result_settings
from mfi_worker.config.sections import DISABLED_RULE_SETTINGS
from mfi_worker.kafka.result_reader import read_results
from mfi_worker.mining.miner import WindowMiner
from mfi_worker.mining.results import JsonObjects
from mfi_worker.model.batch_range import BatchRange
from mfi_worker.model.errors import FatalError
from mfi_worker.model.results import Filters, Json, ResultRecord

_PublishedResult = ResultRecord[list[Json], list[Json]]

_MISSING_SETTINGS_HINT = (
    "It does not carry all its settings, so give the worker's own, filters included."
)


def verify_result(
    settings: Settings, sequence: int | None, key: str | None, kind: str, progress: Progress
) -> str:
    """Returns a message that the result is right.

    Raises `FatalError` if it is wrong, or cannot be checked.
    """
    result = msgspec.convert(
        _find_result(settings, sequence, key, kind), _PublishedResult, str_keys=True
    )
    name = f"{kind} result {result.sequence}" + (f" of {result.key}" if result.key else "")
    filters = settings.filters if result.filters is UNSET else result.filters
    if result.settings is not UNSET:
        settings = apply_result_settings(settings, result.settings)
    if result.key is not None and not settings.window_by:
        raise FatalError(f"The {name} belongs to a key: give the worker's --window-by.")
    baskets = _read_window_baskets(result, name, settings, progress)

    overrides: dict[str, Any] = {
        "min_support": None,
        "min_count": result.min_count,
        "algorithm": "hmine",
        "target": result.target,
        **asdict(filters),
    }
    if result.rules is UNSET:
        overrides |= DISABLED_RULE_SETTINGS
    settings = settings.model_copy(update=overrides)
    itemsets = mine_baskets([baskets], settings, progress)
    limits = WindowMiner(settings, raises_threshold=False).limits
    if wrong_itemset := recount(itemsets, baskets, result.target, limits):
        raise FatalError(
            f"The {name} cannot be checked: H-mine's {wrong_itemset} fails a plain recount."
        )

    for published, expected in _pair_entry_lists(result, itemsets, filters):
        if published != expected:
            difference = _describe_difference(published, expected)
            if result.settings is UNSET:
                raise FatalError(f"The {name} differs: {difference}. {_MISSING_SETTINGS_HINT}")
            raise FatalError(f"The {name} is wrong: {difference}.")
    for published_total, total in (
        (result.total_itemsets, len(itemsets)),
        (result.total_rules, len(itemsets.rules or ())),
    ):
        if published_total not in (UNSET, total):
            raise FatalError(
                f"The {name} is wrong: it states a total of {published_total:,}, not {total:,}."
            )
    return f"The {name} is right: {len(result.itemsets):,} itemsets of {len(baskets):,} baskets."


def _pair_entry_lists(
    result: _PublishedResult, itemsets: Itemsets, filters: Filters
) -> Iterator[tuple[list[Json], list[Json]]]:
    """Yields the published and the expected itemsets, and then any rules likewise."""
    yield result.itemsets, _convert_to_json(itemsets.select(filters.min_size, filters.top))
    if result.rules is UNSET or itemsets.rules is None:
        return
    if result.total_rules is not UNSET:
        yield result.rules, _convert_to_json(itemsets.rules.select(filters.min_size, filters.top))
        return
    # In the results of release 0.1.0, each rule splits an itemset of the target.
    target_itemsets = {frozenset(itemset.items) for itemset in itemsets}
    rules = [
        rule
        for rule in _convert_to_json(itemsets.rules.select(filters.min_size))
        if frozenset(rule["antecedent"] + rule["consequent"]) in target_itemsets
    ]
    yield result.rules, rules[: filters.top]


def _convert_to_json(entries: Itemsets | Rules) -> list[Json]:
    text = JsonObjects.from_entries(entries).format_array(0, len(entries))
    return msgspec.json.decode(text, type=list[Json])


def _find_result(settings: Settings, sequence: int | None, key: str | None, kind: str) -> Json:
    """Looks among the latest results first. Without `sequence`, it returns the latest."""
    for from_start in (False, True) if sequence else (False,):
        match = None
        for result in read_results(
            settings, from_start=from_start, follow=False, kind=kind, key=key
        ):
            if sequence in (None, result["sequence"]):
                match = result
        if match:
            return match
    name = f"{kind} result" + (f" {sequence}" if sequence else "") + (f" of {key}" if key else "")
    raise FatalError(f"The topic {settings.output_topic} holds no {name}.")


def _read_window_baskets(
    result: _PublishedResult, name: str, settings: Settings, progress: Progress
) -> Baskets:
    window = _parse_window(result, name, settings)
    if not window.basket_count and not window.offset_ranges:
        return Baskets.concat([])
    topic = TopicInput(settings)
    for partition, (start_offset, _) in window.offset_ranges.items():
        if partition not in topic.offset_ranges or start_offset < topic.offset_ranges[partition][0]:
            raise FatalError(
                f"The {name} cannot be checked: the topic no longer holds its records."
            )
    candidate_count = 0
    config = build_pipeline_config(settings)
    for candidates in filter(len, read_candidate_baskets(window, topic, config, progress)):
        if window.basket_count > 0 and (baskets := select_by_checksum(candidates, window)):
            return baskets.to_baskets()
        if BatchRange.from_records(candidates).checksum == window.checksum:
            raise FatalError(
                f"The {name} is wrong: it states {window.basket_count:,} baskets, "
                f"but its offsets hold {len(candidates):,}."
            )
        candidate_count = len(candidates)
    cause = "Records or dead letters may have been deleted since, or the settings changed."
    if result.settings is UNSET:
        cause = _MISSING_SETTINGS_HINT
    raise FatalError(
        f"The {name} cannot be checked: its {window.basket_count:,} baskets were not found among "
        f"the {candidate_count:,} within its offsets. {cause}"
    )


def _parse_window(result: _PublishedResult, name: str, settings: Settings) -> PublishedWindow:
    window = result.window
    try:
        min_timestamp = _parse_timestamp_ms(window.start)
        max_timestamp = _parse_timestamp_ms(window.end)
    except ValueError:
        raise FatalError(f"The {name} is wrong: its window's times cannot be read.") from None
    # A count window's `end` is its last basket's timestamp. A time window's `end` is exclusive.
    length = (settings.remine_size if result.kind == "remine" else None) or settings.window
    if length is not None and length.unit == "ms":
        max_timestamp -= 1
    checksum = None if result.checksum is UNSET else int(result.checksum, 16)
    return PublishedWindow(
        result.key, window.offsets or {}, min_timestamp, max_timestamp, window.baskets, checksum
    )


def _parse_timestamp_ms(text: str | None) -> int:
    return int(np.datetime64(text.removesuffix("Z"), "ms").astype(np.int64)) if text else 0


def _describe_difference(published: list[Json], expected: list[Json]) -> str:
    published_entries = set(map(msgspec.json.encode, published))
    expected_entries = set(map(msgspec.json.encode, expected))
    differences = [
        f"{len(entries):,} {description}, such as {min(entries).decode()[:300]}"
        for entries, description in (
            (published_entries - expected_entries, "should not be there"),
            (expected_entries - published_entries, "are missing"),
        )
        if entries
    ]
    return "; ".join(differences) or "its entries are out of order or repeated"
