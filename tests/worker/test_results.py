"""The result record, its parts, and the records of the changes topic."""

import json
import random
from fractions import Fraction
from itertools import chain, combinations
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from mfi_core import Baskets, LimitError, Window, mine
from mfi_worker.config import Settings
from mfi_worker.config.result_settings import apply_result_settings, build_result_settings
from mfi_worker.mining.changes import ChangeTracker
from mfi_worker.mining.miner import WindowMiner
from mfi_worker.mining.results import ResultHeader
from mfi_worker.model.results import Filters, WindowInfo
from mfi_worker.state.schema import decode_entries, encode_entry
from tests.support import oracle
from tests.support.oracle import get_itemset_counts

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
SCHEMA = json.loads((DOCS_DIRECTORY / "result.schema.json").read_text())
WINDOW_INFO = WindowInfo(40, True, 0, 1_798_884_000_000, {0: (5, 25), 3: (0, 20)})
HEADER = ResultHeader("window", None, 1, WINDOW_INFO)
SPECIAL_ITEMS = ["tea", 'say "hi"', "a\\b", "new\nline", "日本", "\x7f", '],"count":1', "😀"]
BASKETS = [random.Random(seed).sample(SPECIAL_ITEMS, 2 + seed % 4) for seed in range(40)]
DEFAULT_MINER = WindowMiner(Settings(min_count=1), raises_threshold=False)


def mine_result(baskets, algorithm, raises_threshold=True, max_entry_bytes=10_000, **settings):
    """Returns the `MiningResult` of `baskets`, with `HEADER`."""
    miner = WindowMiner(
        Settings(**settings), raises_threshold=raises_threshold, max_entry_bytes=max_entry_bytes
    )
    min_count = miner.compute_min_count(len(baskets))
    if algorithm == "hmine":
        itemsets = miner.mine_with_hmine([Baskets.of(baskets)], miner.query, min_count, "window")
    else:
        window = Window()
        window.extend(baskets)
        itemsets = miner._mine_with_fpmfi(window.snapshot(min_count), 1, "window")
    return miner.build_result(HEADER, itemsets, algorithm, miner.query)


def build_result(baskets, key, sequence):
    """Returns the `MiningResult` of the maximal itemsets at a minimum count of 1."""
    header = HEADER._replace(key=key, sequence=sequence)
    itemsets = mine(baskets, min_count=1)
    return DEFAULT_MINER.build_result(
        header, itemsets, "fpmfi-ds", DEFAULT_MINER.query, keep_unfiltered=True
    )


def serialize_and_validate(result, settings=None, partition=None):
    """Returns the result's only record, decoded. Asserts that it matches the schema."""
    [part] = result.serialize(settings, partition)
    record = json.loads(part)
    Draft202012Validator(SCHEMA).validate(record)
    return record


def test_the_documented_example_matches_the_schema():
    example = (DOCS_DIRECTORY / "results.md").read_text().split("```json")[1].split("```")[0]
    Draft202012Validator.check_schema(SCHEMA)
    validator = Draft202012Validator(SCHEMA)
    record = json.loads(example)
    validator.validate(record)
    assert not validator.is_valid(record | {"status": "threshold_raised"})


def test_the_record_has_the_documented_fields():
    result = mine_result([["b", "a"], ["a", "b"], ["c"], []], "fpmfi-ds", min_support="30%")
    assert serialize_and_validate(result) == {
        "version": 1,
        "kind": "window",
        "algorithm": "fpmfi-ds",
        "target": "maximal",
        "key": None,
        "sequence": 1,
        "part": 1,
        "parts": 1,
        "status": "exact",
        "min_count": 2,
        "window": {
            "baskets": 40,
            "full": True,
            "start": "1970-01-01T00:00:00.000Z",
            "end": "2027-01-02T10:00:00.000Z",
            "offsets": {"0": [5, 25], "3": [0, 20]},
        },
        "filters": {},
        "total_itemsets": 1,
        "itemsets": [{"items": ["a", "b"], "count": 2, "support": 0.5}],
    }


@pytest.mark.parametrize("algorithm", ["fpmfi-ds", "hmine"])
@pytest.mark.parametrize("baskets", [[], [[]], [["a"], ["b"]]])
def test_a_result_without_frequent_itemsets_has_an_empty_list(algorithm, baskets):
    result = mine_result(baskets, algorithm, min_count=2)
    assert serialize_and_validate(result)["itemsets"] == []
    assert result.status == "exact"
    assert len(result.serialize(max_record_bytes=1)) == 1


def test_parts_concatenate_to_the_unsplit_record_at_any_size_limit():
    result = mine_result(BASKETS, "hmine", min_count=4, target="all", min_confidence="60%")
    unsplit = serialize_and_validate(result)
    assert get_itemset_counts(unsplit) == oracle.mine_itemsets(BASKETS, 4, "all")
    assert oracle.get_rule_tuples(unsplit) == oracle.mine_rules(BASKETS, 4, Fraction(3, 5)) != []
    empty_lists = {"itemsets": [], "rules": []}
    for max_bytes in (1, *range(600, result.json_bytes + 700, 37)):
        encoded_parts = result.serialize(max_record_bytes=max_bytes)
        parts = list(map(json.loads, encoded_parts))
        assert max_bytes == 1 or max(map(len, encoded_parts)) <= max_bytes
        for name in empty_lists:
            assert list(chain.from_iterable(part[name] for part in parts)) == unsplit[name]
        for number, part in enumerate(parts, 1):
            part_fields = {"part": number, "parts": len(parts)}
            assert part | empty_lists == unsplit | empty_lists | part_fields
    assert len(parts) == 1


@pytest.mark.parametrize(("algorithm", "target"), [("fpmfi-ds", "maximal"), ("hmine", "all")])
@pytest.mark.parametrize("max_itemsets", [1, 9, 15])
def test_a_result_is_complete_at_its_raised_threshold(algorithm, target, max_itemsets):
    settings = {"min_count": 2, "max_itemsets": max_itemsets, "target": target}
    record = serialize_and_validate(mine_result(BASKETS, algorithm, **settings))
    assert (record["status"], record["requested_min_count"]) == ("threshold_raised", 2)
    assert len(record["itemsets"]) <= max_itemsets
    assert get_itemset_counts(record) == oracle.mine_itemsets(BASKETS, record["min_count"], target)
    with pytest.raises(LimitError, match="--max-itemsets"):
        mine_result(BASKETS, algorithm, raises_threshold=False, **settings)


def test_an_itemset_too_large_for_a_message_raises_the_threshold():
    baskets = [[f"item {index}" for index in range(50)], ["item 1"]]
    assert mine_result(baskets, "fpmfi-ds", max_entry_bytes=600, min_count=1).status == "exact"
    result = mine_result(baskets, "fpmfi-ds", max_entry_bytes=400, min_count=1)
    record = serialize_and_validate(result)
    assert record["min_count"] == 2
    assert get_itemset_counts(record) == [(("item 1",), 2)]


def test_the_fields_that_only_a_worker_sets_match_the_schema():
    result = mine_result([], "hmine", min_lift=1, consequent="a", max_size=2)
    window_info = WINDOW_INFO._replace(checksum=255)
    result.header = ResultHeader("window", "x", 1, window_info, is_current=False)
    settings = Settings(window="1h", fields="a,b", basket_every="60s")
    record = serialize_and_validate(result, build_result_settings(settings, 1 << 20), partition=3)
    assert set(record) <= set(SCHEMA["properties"])
    assert set(Filters.__struct_fields__) == set(SCHEMA["properties"]["filters"]["properties"])
    assert (record["partition"], record["current"], record["checksum"]) == (3, False, f"{255:016x}")
    assert record["settings"] == {
        "group": "mfi",
        "input_topic": "baskets",
        "fields": ["a", "b"],
        "basket_every": "1m",
        "window": "1h",
    }


def test_result_settings_cannot_override_the_addresses_of_their_reader():
    result_settings = {"brokers": "other:1", "schema_registry": "http://other", "items": "sku"}
    settings = apply_result_settings(Settings(brokers="own:9092", filter="stale"), result_settings)
    assert (settings.brokers, settings.schema_registry) == ("own:9092", None)
    assert (settings.items, settings.filter) == ("sku", None)


def test_output_filters_apply_after_mining():
    record = serialize_and_validate(
        mine_result(BASKETS, "fpmfi-ds", min_count=4, min_size=3, top=2)
    )
    expected = [
        (items, count) for items, count in oracle.mine_maximal(BASKETS, 4) if len(items) >= 3
    ]
    assert get_itemset_counts(record) == expected[:2]
    assert record["filters"] == {"min_size": 3, "top": 2}


def test_an_itemset_gets_a_keyed_record_and_then_a_tombstone():
    tracker = ChangeTracker("changes", 1)
    [(key, value, _)] = tracker.compute_changes(build_result([["b", "a"]], "x", 7))
    assert key == b'{"key":"x","items":["a","b"]}'
    assert json.loads(value) == {
        "version": 1,
        "key": "x",
        "sequence": 7,
        "items": ["a", "b"],
        "count": 1,
        "support": 1.0,
    }
    assert tracker.compute_changes(build_result([["a", "b"]] * 2, "x", 8)) == []
    assert tracker.remove_key("x") == [(key, None, "dropped")]
    assert tracker.take_snapshot() is None


@pytest.mark.parametrize("debounce_count", [1, 2, 3])
def test_the_changes_topic_follows_debounced_results_across_restores(debounce_count):
    rng = random.Random(debounce_count)
    pairs = list(combinations(sorted(SPECIAL_ITEMS[4:]), 2))
    tracker = ChangeTracker("changes", debounce_count)
    changelog = []
    published = set()
    history = {None: [], "x": []}
    expected = set()
    for sequence in range(120):
        key = rng.choice([None, "x"])
        frequent_pairs = {pair for pair in pairs if rng.random() < 0.5}
        result = build_result(frequent_pairs, key, sequence)
        for record_key, value, _ in tracker.compute_changes(result):
            key_fields = json.loads(record_key)
            entry = key_fields["key"], tuple(key_fields["items"])
            assert (entry in published) == (value is None)
            published ^= {entry}
        history[key].append(frequent_pairs)
        recent = ([set()] * debounce_count + history[key])[-debounce_count:]
        expected |= {(key, pair) for pair in set.intersection(*recent)}
        expected -= {(key, pair) for pair in set(pairs).difference(*recent)}
        assert published == expected

        changelog_entry = tracker.pop_updates()
        if rng.random() < 0.2:
            changelog = []
            changelog_entry = tracker.take_snapshot()
        if changelog_entry:
            changelog.append(encode_entry(changelog_entry))
        if rng.random() < 0.3:
            tracker = ChangeTracker("changes", debounce_count)
            tracker.restore(list(decode_entries(changelog)), {None, "x"})
