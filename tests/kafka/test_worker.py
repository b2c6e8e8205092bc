"""The worker end to end: from baskets on the input topic to exact results."""

import json
import random
import signal
import time
from contextlib import closing
from itertools import combinations

import pytest

from mfi_worker.config import Settings
from mfi_worker.kafka import source
from mfi_worker.kafka.embedded import run_embedded_cluster
from mfi_worker.kafka.result_reader import read_results
from mfi_worker.model.errors import UsageError
from tests.conftest import soak
from tests.support import oracle
from tests.support.data import get_data_path, read_dat_baskets
from tests.support.durations import MINUTE
from tests.support.environment import SHORT_SESSION_TIMEOUT, KafkaTestEnvironment
from tests.support.orders import (
    FIRST_TIMESTAMP_MS,
    Basket,
    OffsetIndex,
    OrderGenerator,
    assert_results_match_oracle,
)


@pytest.mark.parametrize("check_interval", [44, soak(1)])
def test_a_retail_backlog_yields_every_window_in_time_order(environment, check_interval):
    environment.send_file(get_data_path("retail.dat.gz"), "--partitions=4")
    environment.start_worker(window=10_000, slide=1000, min_count=20)
    environment.wait_for_commit()
    baskets = sorted(
        Basket(
            message.timestamp()[1],
            message.partition(),
            message.offset(),
            json.loads(message.value()),
        )
        for message in environment.read_topic(environment.input_topic)
    )
    assert [set(basket.items) for basket in baskets] == list(map(set, read_dat_baskets("retail")))
    results = environment.read_results()
    offset_index = OffsetIndex(baskets)
    assert len(results) == 88
    assert len(results[-1]["window"]["offsets"]) == 4
    for sequence, result in enumerate(results, 1):
        window = baskets[max(0, 1000 * sequence - 10_000) : 1000 * sequence]
        assert sorted(offset_index.get_window_baskets(result)) == window
        assert result["window"]["baskets"] == len(window)
        assert result["window"]["full"] == (sequence > 9)
        if sequence % check_interval == 0:
            assert oracle.get_itemset_counts(result) == oracle.mine_maximal(
                [basket.items for basket in window], 20
            )


def test_the_merge_keeps_its_order_when_a_partition_exceeds_its_buffer(environment, monkeypatch):
    monkeypatch.setattr(source, "_MAX_QUEUED_BYTES", 0)
    environment.create_topic(2)
    # Partition 1 is fetched early and needed late, so it is paused.
    environment.send_records(
        {
            "value": json.dumps({"items": [f"half {index // 600}"], "padding": "x" * 4000}),
            "partition": index // 600,
            "timestamp": FIRST_TIMESTAMP_MS + index,
        }
        for index in range(1200)
    )
    environment.start_worker(window=300, slide=300, min_count=1)
    environment.wait_for_commit()
    assert [oracle.get_itemset_counts(result) for result in environment.read_results()] == [
        [((f"half {half}",), 300)] for half in (0, 0, 1, 1)
    ]


def test_a_large_result_is_split_into_parts(environment):
    environment.create_topic()
    baskets = [[f"{'long name ' * 10}{index}"] for index in range(20_000)]
    environment.send_records(baskets)
    environment.start_worker(window=20_000, slide=20_000, min_count=1)
    [result] = environment.wait_for_results(1)
    assert result["parts"] == 4
    assert oracle.get_itemset_counts(result) == sorted((tuple(basket), 1) for basket in baskets)


def test_dead_letters_keep_their_bytes(environment):
    environment.create_topic(config={"max.message.bytes": "12000000"})
    oversized_value = random.Random(0).randbytes(9_000_000)
    invalid_records = [
        (b"\xff\x00 not json", "unreadable"),
        (b"", "unreadable"),
        (b'{"other": 1}', "no_items"),
        (b'[["nested"]]', "bad_item"),
        (json.dumps(["x" * 1025]).encode(), "too_large"),
        (json.dumps(list(range(10_001))).encode(), "too_large"),
        (b"[" * 100 + b"]" * 100, "too_large"),
    ]
    key_and_headers = {"key": b"\xfe key", "headers": [("trace", b"\x00\x01"), ("none", None)]}
    environment.send_records(
        [
            ["a"],
            *({"value": value} | key_and_headers for value, _ in invalid_records),
            {"value": oversized_value},
        ]
    )
    environment.send_records([{"value": None}, []])
    worker = environment.start_worker(window=2, slide=2, min_count=1)
    [result] = environment.wait_for_results(1)
    assert oracle.get_itemset_counts(result) == [(("a",), 1)]
    assert result["window"]["baskets"] == 2
    dead_letters = environment.read_topic(environment.dead_letter_topic)
    for offset, (dead_letter, (value, reason)) in enumerate(
        zip(dead_letters, invalid_records, strict=False), 1
    ):
        headers = dict(dead_letter.headers())
        assert (dead_letter.key(), dead_letter.value()) == (b"\xfe key", value)
        assert (headers["reason"].decode(), int(headers["offset"])) == (reason, offset)
        assert (headers["original.trace"], headers["original.none"]) == (b"\x00\x01", None)
    parts = dead_letters[len(invalid_records) :]
    assert b"".join(part.value() for part in parts) == oversized_value
    assert [int(dict(part.headers())["part"]) for part in parts] == list(range(1, 12))
    environment.wait_until(
        lambda: worker.get_metric("dead_letters_total") == len(invalid_records) + 1,
        "the dead-letter count",
    )
    assert worker.get_metric("baskets_total") == 2
    assert worker.get_metric("records_total") == 11


def test_too_many_itemsets_raise_the_threshold(environment):
    environment.create_topic()
    baskets = [list(items) for items in combinations("abcdefghij", 4)]
    environment.send_records(baskets)
    environment.start_worker(window=210, slide=210, min_count=1, max_itemsets=50)
    [result] = environment.wait_for_results(1)
    assert (result["status"], result["requested_min_count"]) == ("threshold_raised", 1)
    assert len(result["itemsets"]) == 45
    assert oracle.get_itemset_counts(result) == oracle.mine_maximal(baskets, result["min_count"])


def test_max_wait_triggers_an_early_result_without_shifting_the_slides(environment):
    environment.create_topic(2)
    environment.send_records([["a"]] * 3)
    environment.start_worker(window=10, slide=5, min_count=1, max_wait="300ms")
    environment.wait_for_results(1)
    environment.send_records([["a"]] * 9)
    windows = [result["window"] for result in environment.wait_for_results(4)]
    assert [(window["baskets"], window["offsets"]["0"]) for window in windows] == [
        (3, [0, 3]),
        (5, [0, 5]),
        (10, [0, 10]),
        (10, [2, 12]),
    ]


def test_a_signal_stops_the_worker_cleanly_and_a_standby_takes_over(environment):
    # The session timeout exceeds the test's, so only leaving the group causes a failover.
    environment.settings |= {"window": 500, "slide": 50, "min_support": "3%"}
    environment.settings["x"] = {"session.timeout.ms": "200000", "heartbeat.interval.ms": "100"}
    generator = OrderGenerator(environment)
    with generator.send_in_background():
        leader = environment.spawn_worker().wait_for_state("working")
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            standby = environment.spawn_worker().wait_for_state("standby")
            assert standby.get("/readyz") == (200, "ready: standby\n")
            assert standby.get_metric("leader") == 0
            leader.stop(signal_number)
            assert leader.log.endswith("Stopped\n")
            leader = standby.wait_for_state("working")
    assert_results_match_oracle(environment)


def test_probes_respond_and_group_membership_is_kept_during_a_long_mine(environment):
    environment.create_topic()
    rng = random.Random(0)
    *earlier, last = (rng.sample(range(300), 150) for _ in range(4000))
    environment.send_records(earlier)
    session_timeout_ms = SHORT_SESSION_TIMEOUT["session.timeout.ms"]
    worker = environment.spawn_worker(
        window=4000,
        slide=4000,
        min_count=30,
        threads=1,
        max_itemsets=10**9,
        max_result_size="1000GB",
        max_mining_time="1h",
        x=SHORT_SESSION_TIMEOUT | {"max.poll.interval.ms": session_timeout_ms},
    )
    # The micro-batch with the long mine must contain only the last basket.
    environment.wait_for_commit()
    environment.send_records([last])
    environment.wait_until(lambda: worker.get_metric("baskets_total") == 4000, "the baskets")
    deadline = time.monotonic() + 2 * int(session_timeout_ms) / 1000
    while time.monotonic() < deadline:
        assert worker.get("/healthz") == (200, "alive: working\n")
        assert worker.get("/readyz") == (200, "ready: working\n")
        assert worker.get_metric("leader") == 1
        assert worker.get_metric("mining_seconds_count") == 0
        time.sleep(0.1)
    worker.stop()
    assert worker.log.count("Working on") == 1
    assert environment.read_results() == []
    assert environment.get_committed_offsets() == {0: 3999}


def test_a_hundred_unreadable_records_stop_a_new_group_with_nothing_committed(environment):
    environment.create_topic()
    environment.send_records({"value": '{"products": ["a"]}'} for _ in range(100))
    environment.settings |= {"window": 100, "slide": 100}
    error = environment.start_worker().wait_for_error()
    assert isinstance(error, UsageError)
    assert "The first 100 records are all invalid" in str(error)
    assert environment.get_committed_offsets() == {0: 0}
    assert environment.read_topic(environment.dead_letter_topic) == []
    assert environment.read_topic(environment.state_topic) == []
    environment.start_worker(items="products")
    assert oracle.get_itemset_counts(environment.wait_for_results(1)[0]) == [(("a",), 100)]


def test_start_latest_is_fixed_at_the_first_start(environment):
    environment.create_topic()
    environment.send_records([["old"]] * 5)
    environment.settings |= {"window": 2, "slide": 2, "start": "latest", "x": SHORT_SESSION_TIMEOUT}
    environment.spawn_worker().wait_for_state("working").kill()
    environment.send_records([["new"]] * 2)
    environment.start_worker()
    assert [result["window"]["offsets"] for result in environment.wait_for_results(1)] == [
        {"0": [5, 7]}
    ]


def test_start_at_a_time(environment):
    environment.create_topic(2)
    environment.send_records(
        {"value": "[1]", "partition": index // 3, "timestamp": FIRST_TIMESTAMP_MS + index * MINUTE}
        for index in range(6)
    )
    environment.start_worker(window=2, slide=2, start="2000-02-13T00:04:00Z")
    assert [result["window"]["offsets"] for result in environment.wait_for_results(1)] == [
        {"1": [1, 3]}
    ]


def test_the_worker_runs_on_the_embedded_cluster(tmp_path):
    baskets = [["a", "b"], ["a", "b", "c"], ["c"], ["a", "c"]]
    with (
        run_embedded_cluster() as address,
        closing(KafkaTestEnvironment(address, tmp_path)) as environment,
    ):
        environment.send_records(baskets)
        worker = environment.start_worker(window=4, slide=4, min_count=2)
        environment.wait_until(lambda: worker.get_metric("results_total"), "a result")
        [result] = read_results(Settings(**environment.settings), from_start=True, follow=False)
        worker.stop()
    assert oracle.get_itemset_counts(result) == oracle.mine_maximal(baskets, 2)


@pytest.mark.parametrize("max_message_bytes", [10 << 20, 100 << 20])
def test_a_large_message_limit_needs_no_other_property(environment, max_message_bytes):
    environment.create_topic()
    environment.send_records([["a"]] * 2)
    environment.start_worker(window=2, slide=2, x={"message.max.bytes": str(max_message_bytes)})
    assert oracle.get_itemset_counts(environment.wait_for_results(1)[0]) == [(("a",), 2)]


def test_a_signal_cancels_rule_generation(environment):
    """Three billion splits are tried, and none reaches `min_lift`."""
    environment.create_topic()
    environment.send_records([list(range(20))])
    worker = environment.spawn_worker(window=1, min_count=1, min_lift=2, max_itemsets=2_000_000)
    environment.wait_until(lambda: worker.get_metric("baskets_total"), "the basket")
    worker.stop()
    assert environment.read_results() == []
