"""H-mine beside the worker: the periodic pass, `mfi verify` and `mfi remine`."""

import json
import random
import time

import pytest

from mfi_core import Baskets
from mfi_worker.cli import main
from mfi_worker.mining.indexes import FPTreeCache
from tests.conftest import soak
from tests.support import oracle
from tests.support.orders import (
    OffsetIndex,
    OrderGenerator,
    assert_itemsets_match,
    assert_results_match_oracle,
    group_baskets_by_key,
    is_invalid,
)
from tests.support.workers import build_flags

SLIDING = {"window": 200, "slide": 100, "min_count": 10}
TIME_WINDOW = {"window": "12h", "slide": "2h", "grace": "1h"}
GROUPED = {"basket_by": "order", "basket_gap": "1h"}


def wait_for_remine(environment, record_count):
    """Returns all re-mines, once the latest covers the first `record_count` input records."""

    def read_if_complete():
        remines = environment.wait_for_results(1, "remine")
        offsets = remines[-1]["window"]["offsets"]
        return sum(end_offset for _, end_offset in offsets.values()) == record_count and remines

    return environment.wait_until(read_if_complete, "a re-mine of the latest baskets")


def test_the_remine_has_its_own_sequence_and_a_range_that_survives_a_restart(environment):
    environment.settings |= SLIDING | {"remine_every": "100ms", "remine_size": 700}
    generator = OrderGenerator(environment)
    generator.send_records(600)
    worker = environment.start_worker()
    earlier = wait_for_remine(environment, 600)
    worker.stop()
    worker = environment.start_worker().wait_for_state("working")
    generator.send_records(300)
    remines = wait_for_remine(environment, 900)
    assert earlier[-1]["window"]["baskets"] == 594
    assert remines[-1]["window"]["baskets"] == 700
    # Without new baskets there is no pass.
    assert len({str(result["window"]) for result in remines}) == len(remines)
    offset_index = OffsetIndex(
        group_baskets_by_key(environment.read_topic(environment.input_topic), {})[None]
    )
    for result in remines:
        assert result["algorithm"] == "hmine"
        assert_itemsets_match(result, offset_index.get_window_baskets(result))
    assert_results_match_oracle(environment)
    assert environment.run_command("verify", "--kind=remine") == 0


@pytest.mark.parametrize("window", [200, soak("landmark")])
def test_the_remine_detects_and_rebuilds_a_corrupt_tree(environment, monkeypatch, caplog, window):
    update_tree = FPTreeCache.update_tree
    pending_corruptions = [[["phantom"]] * 50]

    def update_and_corrupt(trees, contents, min_count):
        if pending_corruptions and len(contents) >= 100:
            tree = update_tree(trees, contents, min_count)
            if window == "landmark":
                tree._insert_into_tree(Baskets.of(pending_corruptions.pop()), None)
            else:
                tree.evict(50)
                tree.extend(pending_corruptions.pop())
        return update_tree(trees, contents, min_count)

    monkeypatch.setattr(FPTreeCache, "update_tree", update_and_corrupt)
    environment.create_topic()
    environment.send_records([["a"]] * 100)
    worker = environment.start_worker(**SLIDING | {"window": window, "remine_every": "100ms"})
    assert (("phantom",), 50) in oracle.get_itemset_counts(environment.wait_for_results(1)[0])
    assert oracle.get_itemset_counts(environment.wait_for_results(1, "remine")[0]) == [
        (("a",), 100)
    ]
    assert "the tree is rebuilt from the baskets" in caplog.text
    environment.send_records([["a"]] * 100)
    assert oracle.get_itemset_counts(environment.wait_for_results(2)[1]) == [(("a",), 200)]
    wait_for_remine(environment, 200)
    assert worker.get_metric("disagreements_total") == 1


def test_a_remine_that_exceeds_its_memory_does_not_stop_window_results(environment, caplog):
    environment.create_topic()
    environment.send_records([f"{index} {column}" for column in range(50)] for index in range(100))
    environment.start_worker(**SLIDING | {"remine_every": "100ms", "memory": "100kB"})
    environment.wait_until(lambda: "A re-mine was left out" in caplog.text, "the log line")
    environment.send_records([["a"]] * 100)
    assert oracle.get_itemset_counts(environment.wait_for_results(2)[1]) == [(("a",), 100)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        TIME_WINDOW | {"window_by": "store"},
        soak({"window": 60, "slide": 30, "window_by": "@key"}),
        soak({"window": 100, "slide": 50} | GROUPED),
        soak(TIME_WINDOW | GROUPED),
    ],
    ids=["count", "time and keyed", "by Kafka key", "grouped", "time and grouped"],
)
def test_verify_accepts_valid_results_and_rejects_an_altered_one(environment, capsys, settings):
    environment.settings |= SLIDING | {"min_count": 4, "remine_every": "100ms"} | settings
    OrderGenerator(environment, partition_by_store=True).send_records(1500)
    worker = environment.start_worker()
    environment.wait_for_commit()
    key = environment.wait_for_results(1, "remine")[0]["key"]
    worker.stop()
    key_flags = [f"--key={key}"] if key else []
    for selection_flags in ([], ["--sequence=2"], ["--kind=remine"]):
        assert environment.run_command("verify", *key_flags, *selection_flags) == 0, (
            capsys.readouterr().err
        )
        assert " is right: " in capsys.readouterr().out
    result = [result for result in environment.read_results() if result["key"] == key][-1]
    result["sequence"] += 1
    result["itemsets"][0]["count"] += 1
    environment.send_records(
        [{"key": key or environment.group, "value": json.dumps(result)}], environment.output_topic
    )
    assert environment.run_command("verify", *key_flags) == 1
    assert "is wrong: 1 should not be there" in capsys.readouterr().err


def test_verify_checks_rules_including_those_of_the_first_release(environment, capsys):
    def publish_and_verify(result):
        environment.send_records(
            [{"key": environment.group, "value": json.dumps(result)}], environment.output_topic
        )
        return run_verify(environment, capsys, result)[0]

    environment.create_topic()
    environment.send_records([["a", "b", "c"]] * 2 + [["a", "b"]] * 2)
    worker = environment.start_worker(window=4, slide=4, min_confidence="90%", rank_by="count")
    [result] = environment.wait_for_results(1)
    worker.stop()
    assert len(result["rules"]) == 7
    assert publish_and_verify(result) == 0
    assert publish_and_verify(result | {"total_rules": 8}) == 1
    assert publish_and_verify(result | {"rules": result["rules"][2:]}) == 1
    # The rules of 0.1.0 split only the maximal itemset, and its results have no totals.
    old_format_result = {
        name: value for name, value in result.items() if not name.startswith("total_")
    }
    rules = [rule for rule in result["rules"] if len(rule["antecedent"] + rule["consequent"]) == 3]
    assert publish_and_verify(old_format_result | {"rules": rules}) == 0
    assert publish_and_verify(old_format_result) == 1


def run_verify(environment, capsys, result):
    """Returns the exit code and output of `mfi verify`, which reads the settings in `result`."""
    source_flags = build_flags(
        {name: environment.settings[name] for name in ("brokers", "output_topic")}
    )
    exit_code = main(["verify", f"--sequence={result['sequence']}", *source_flags])
    return exit_code, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "window",
    [
        {"window": 20, "slide": 15},
        soak({"window": "1s", "slide": "1s"}),
    ],
    ids=["count", "time"],
)
def test_verify_reconstructs_the_grouped_baskets_of_a_live_topic(environment, capsys, window):
    environment.create_topic(3)
    rng = random.Random(0)
    session_settings = {"basket_by": "order", "basket_gap": "300ms", "items": "sku"}
    worker = environment.start_worker(
        **window, **session_settings, grace="200ms", max_wait="700ms", time="at", top=3
    )
    worker.wait_for_state("working")
    sent = []
    for batch_index in range(25):
        now_ms = time.time_ns() // 1_000_000
        lines = [
            {"order": 3 * batch_index + rng.randrange(6), "sku": rng.choice("abcd"), "at": now_ms}
            for _ in range(12)
        ]
        sent += lines
        if batch_index == 20:
            lines = [*lines, sent[150] | {"sku": "late item"}]
        environment.send_records(
            {"value": json.dumps(line), "partition": rng.randrange(3)} for line in lines
        )
        time.sleep(0.1)
    environment.wait_until(
        lambda: worker.get_metric("baskets_total") and not worker.get_metric("open_baskets"),
        "all sessions to close",
    )
    worker.stop()
    results = environment.read_results()
    assert len(results) > 3
    assert len(environment.read_topic(environment.dead_letter_topic)) == 1
    for result in results:
        exit_code, output = run_verify(environment, capsys, result)
        assert exit_code == 0, output
        assert " is right: " in output
    valid_result = max(results, key=lambda result: result["window"]["baskets"])
    for sequence, (alteration, expected_message) in enumerate(
        [
            ({"itemsets": valid_result["itemsets"][1:]}, "is wrong: 1 are missing"),
            ({"checksum": "0" * 16}, "cannot be checked"),
        ],
        len(results) + 1,
    ):
        forged = valid_result | alteration | {"sequence": sequence}
        environment.send_records(
            [{"key": environment.group, "value": json.dumps(forged)}], environment.output_topic
        )
        exit_code, output = run_verify(environment, capsys, forged)
        assert exit_code == 1, output
        assert expected_message in output


def test_remine_with_event_time_bounds_equals_mining_a_file(environment, capsys, tmp_path):
    environment.create_topic(2)
    rng = random.Random(0)
    path = tmp_path / "range.jsonl"
    lines = [
        {
            "order": index // 3,
            "sku": rng.choice("abcd"),
            "at": f"2020-01-01T{index // 60:02}:{index % 60:02}",
        }
        for index in rng.sample(range(600), 600)
    ]
    environment.send_records(
        {"value": json.dumps(line), "partition": rng.randrange(2)} for line in lines
    )
    path.write_text(
        "\n".join(json.dumps(line) for line in lines if "T02" <= line["at"][10:] < "T07")
    )
    settings = {"items": "sku", "basket_by": "order", "basket_gap": "2m", "time": "at"}
    settings |= {"time_zone": "Asia/Tokyo", "min_count": 3}
    bounds = "--from=2020-01-01T02:00", "--to=2019-12-31T22:00Z"
    assert environment.run_command("remine", "--json", *bounds, **settings) == 0
    result = json.loads(capsys.readouterr().out)
    assert main(["mine", str(path), "--json", *build_flags(settings)]) == 0
    expected = json.loads(capsys.readouterr().out)
    assert result["window"] | {"offsets": None} == expected["window"]
    assert result["window"]["baskets"] == 100
    assert result["itemsets"] == expected["itemsets"]


def test_remine_mines_a_range_of_offsets_or_of_times(environment, capsys):
    OrderGenerator(environment).send_records(900)
    messages = [
        message
        for message in environment.read_topic(environment.input_topic)
        if not is_invalid(message)
    ]
    first_timestamp_ms = min(message.timestamp()[1] for message in messages)
    for bounds, is_in_range in [
        ([], lambda message: True),
        (["--from=100", "--to=250"], lambda message: 100 <= message.offset() < 250),
        (["--to=0:10,1:0"], lambda message: message.offset() < (10, 0, 900)[message.partition()]),
        (
            ["--from=2000-02-13T02:00:00Z", "--to=2000-02-13T07:00:00Z"],
            lambda message: 120 <= (message.timestamp()[1] - first_timestamp_ms) / 60_000 < 420,
        ),
    ]:
        assert environment.run_command("remine", "--json", *bounds, min_count=10) == 0
        baskets = group_baskets_by_key(filter(is_in_range, messages), {})[None]
        assert_itemsets_match(json.loads(capsys.readouterr().out), baskets)
