"""Event time in a whole `StreamProcessor`: outliers, idle partitions and late records."""

import logging

import pytest

from mfi_worker.model.errors import ServiceUnavailableError
from tests.support.durations import DAY, HOUR, MINUTE, SECOND
from tests.support.oracle import get_itemset_counts
from tests.support.simulation import START_TIME_MS, Simulation

PAST_MS = START_TIME_MS - 300 * DAY
ORDER_SETTINGS = {"items": "sku", "basket_by": "order", "basket_gap": "10s", "time": "at"}


def get_closed_window_sizes(simulation):
    return [result["window"]["baskets"] for result in simulation.get_closed_windows().values()]


@pytest.mark.parametrize("delay_ms", [0, 2 * SECOND])
def test_an_order_with_lines_in_two_partitions_is_one_basket(delay_ms):
    with Simulation(2, **ORDER_SETTINGS) as simulation:
        for partition, sku in enumerate(["tea", "pot"]):
            for order_id in range(3):
                line = {"order": order_id, "sku": sku, "at": PAST_MS + order_id * 5 * MINUTE}
                simulation.send(
                    line, partition, timestamp_ms=START_TIME_MS, arrival_ms=partition * delay_ms
                )
        result = simulation.run(30 * SECOND).get_current_result()
        assert result["window"]["baskets"] == 3
        assert get_itemset_counts(result) == [(("pot", "tea"), 3)]
        assert simulation.get_dead_letters() == []


@pytest.mark.parametrize("pause_ms", [0, 10 * SECOND])
@pytest.mark.parametrize("base_ms", [START_TIME_MS, PAST_MS], ids=["live", "backfill"])
def test_one_record_twenty_minutes_ahead_makes_no_other_late(base_ms, pause_ms):
    with Simulation(window="15m", slide="15m", time="at") as simulation:
        for index in range(700):
            timestamp_ms = base_ms + index * 100 + 20 * MINUTE * (index == 100)
            arrival_ms = index * 100 + pause_ms * (index > 100)
            simulation.send({"items": ["a"], "at": timestamp_ms}, arrival_ms=arrival_ms)
        result = simulation.run(100 * SECOND).get_current_result()
        assert (result["window"]["baskets"], result["window"]["full"]) == (699, False)
        assert simulation.get_dead_letters() == []
        assert simulation.get_closed_windows() == {}


def test_an_outlier_counts_in_its_own_window_once_the_watermark_reaches_it():
    with Simulation(window="10m", slide="10m", time="at") as simulation:
        for index in range(200):
            timestamp_ms = PAST_MS + index * 10 * SECOND + 20 * MINUTE * (index == 5)
            simulation.send({"items": ["a"], "at": timestamp_ms})
        assert get_closed_window_sizes(simulation.run(10 * SECOND)) == [59, 60, 61]


@pytest.mark.parametrize("skew_ms", [50 * MINUTE, DAY])
@pytest.mark.parametrize("time_path", [None, "at"])
def test_one_kafka_timestamp_far_ahead_blocks_no_partition(time_path, skew_ms):
    with Simulation(2, window="1m", slide="1m", time=time_path) as simulation:
        for index in range(2000):
            event_time_ms = START_TIME_MS - 40 * MINUTE + index * SECOND
            kafka_time_ms = event_time_ms + skew_ms * (index == 10)
            simulation.send(
                {"items": ["a"], "at": event_time_ms}, index % 2, timestamp_ms=kafka_time_ms
            )
        sizes = get_closed_window_sizes(simulation.run(10 * SECOND))
        assert sizes == [60 if time_path else 59, *[60] * 32]
        reasons = [reason for reason, _ in simulation.get_dead_letters()]
        assert reasons == (["future"] if skew_ms == DAY and not time_path else [])


def test_one_kafka_timestamp_far_ahead_does_not_skew_a_count_window():
    with Simulation(2, window=100, slide=100) as simulation:
        for index in range(2000):
            timestamp_ms = PAST_MS + index * SECOND + DAY * (index == 10)
            simulation.send([f"{index // 100}"], index % 2, timestamp_ms=timestamp_ms)
        actual = list(map(get_itemset_counts, simulation.run(SECOND).get_results()))
        assert actual == [[((f"{index}",), 100)] for index in range(20)]


def test_an_outlier_in_a_short_backfill_is_buffered():
    with Simulation(window="1m", slide="1m", time="at") as simulation:
        for index in range(13):
            if index == 3:
                simulation.send({"items": ["soap"], "at": PAST_MS + DAY + 3 * MINUTE})
            simulation.send({"items": ["rice", "oil"], "at": PAST_MS + index * MINUTE})
        results = simulation.run(10 * SECOND).get_results()
        assert list(map(get_itemset_counts, results)) == [[(("oil", "rice"), 1)]] * 13
        assert simulation.get_dead_letters() == []
        assert simulation.get_metric("waiting_events") == 1
        # After a minute of idleness it gets a result, which is not the current view.
        later_results = simulation.run(MINUTE).get_results()[13:]
        [outlier_result] = [result for result in later_results if result["itemsets"]]
        assert get_itemset_counts(outlier_result) == [(("soap",), 1)]
        assert outlier_result["current"] is False


def test_a_jump_that_the_next_records_confirm_advances_the_watermark():
    with Simulation(window="1m", slide="1m", time="at") as simulation:
        for elapsed_ms in (0, 1, 2, DAY, DAY + 1, DAY + 2):
            simulation.send({"items": ["a"], "at": PAST_MS + elapsed_ms})
        assert get_closed_window_sizes(simulation.run(4 * SECOND)) == [3, 0]


def test_the_merge_waits_for_a_slow_partition_while_it_is_active():
    with Simulation(2, window="1m", slide="1m", time="at") as simulation:
        for index in range(600):
            partition = index % 2
            record = {"items": ["a"], "at": PAST_MS + index * SECOND}
            simulation.send(record, partition, arrival_ms=partition * index * 100)
        assert get_closed_window_sizes(simulation.run(70 * SECOND)) == [60] * 9
        assert simulation.get_dead_letters() == []


@pytest.mark.parametrize("has_filtered_records", [False, True], ids=["empty", "filtered"])
def test_an_idle_partition_delays_a_time_window_by_three_seconds(has_filtered_records):
    with Simulation(2, window="10s", slide="10s", grace="0", filter="!skip") as simulation:
        for index in range(200):
            simulation.send({"items": ["a"]}, arrival_ms=index * 100)
            if has_filtered_records:
                simulation.send({"items": ["x"], "skip": True}, 1, arrival_ms=index * 100)
        assert get_closed_window_sizes(simulation.run(12_700)) == []
        assert get_closed_window_sizes(simulation.run(SECOND)) == [100]


def test_an_idle_partition_does_not_delay_a_count_window():
    with Simulation(2, window=2, slide=2) as simulation:
        simulation.run(SECOND)
        simulation.send(["a"])
        simulation.send(["a"])
        assert len(simulation.run(1).get_results()) == 1


def test_a_recurring_itemset_appears_once_and_is_removed_when_the_input_is_idle():
    with Simulation(
        basket_every="1m", window="15m", slide="1m", min_count=3, changes_topic="changes"
    ) as simulation:
        for index in range(20):
            simulation.send(["ab"[index % 2]], arrival_ms=index * 15 * SECOND)
        assert simulation.run(6 * MINUTE).get_changes() == ["+ab"]
        assert simulation.run(10 * MINUTE).get_changes() == ["+ab"]
        assert simulation.run(7 * MINUTE).get_changes() == ["+ab", "-ab"]
        assert simulation.get_current_result()["window"]["baskets"] == 0
        results = simulation.get_results()
        window_ends = [result["window"]["end"] for result in results if result.get("current", True)]
        assert window_ends == sorted(window_ends)
        assert len(simulation.run(3 * MINUTE).get_results()) == len(results)


def test_idleness_closes_no_window_so_delayed_records_still_count():
    with Simulation(window="10s", slide="10s", time="at", changes_topic="changes") as simulation:
        for index in range(40):
            arrival_ms = index * SECOND if index < 5 else MINUTE
            simulation.send(
                {"items": ["a"], "at": START_TIME_MS + index * SECOND}, arrival_ms=arrival_ms
            )
        assert simulation.run(50 * SECOND).get_changes() == ["+a", "-a"]
        assert simulation.get_closed_windows() == {}
        assert get_closed_window_sizes(simulation.run(30 * SECOND)) == [10, 10, 10]
        assert simulation.get_dead_letters() == []


def test_the_idle_duration_continues_after_a_restart():
    with Simulation(window="20s", slide="2s", changes_topic="changes") as simulation:
        simulation.send(["a"])
        simulation.run(20 * SECOND).kill()
        assert simulation.run(10 * SECOND).get_changes() == ["+a", "-a"]


def test_a_stall_in_another_task_does_not_count_as_idleness():
    with Simulation(2, window_by="@key", basket_by="id", basket_gap="2s", grace="0") as simulation:
        simulation.send({"items": ["a"], "id": 1}, 1, key=b"x")
        simulation.run(500)
        deserialize = simulation.deserializer.deserialize

        def deserialize_after_outage(*arguments):
            if simulation.clock.now_ms < 500 + 4 * SECOND:
                raise ServiceUnavailableError("the registry is down")
            return deserialize(*arguments)

        simulation.deserializer.deserialize = deserialize_after_outage
        simulation.send({"items": ["c"], "id": 2}, 0, key=b"y")
        simulation.send({"items": ["b"], "id": 1}, 1, key=b"x", arrival_ms=SECOND)
        results = simulation.run(20 * SECOND).get_results()
        itemsets_by_key = {result["key"]: get_itemset_counts(result) for result in results}
        assert itemsets_by_key == {"x": [(("a", "b"), 1)], "y": [(("c",), 1)]}


def test_a_broker_outage_does_not_count_as_idleness():
    with Simulation(basket_by="id", basket_gap="2s", window=9, slide=1) as simulation:
        simulation.send({"items": ["a"], "id": 1})
        simulation.run(SECOND).input_monitor.is_broker_up = False
        simulation.send(
            {"items": ["b"], "id": 1}, timestamp_ms=START_TIME_MS + SECOND, arrival_ms=MINUTE
        )
        simulation.run(MINUTE).input_monitor.is_broker_up = True
        [result] = simulation.run(10 * SECOND).get_results()
        assert get_itemset_counts(result) == [(("a", "b"), 1)]


def test_a_record_of_a_closed_session_is_late_and_logged(caplog):
    late_record = {"order": 1, "sku": "pot", "at": START_TIME_MS + SECOND}
    with Simulation(**ORDER_SETTINGS, window=9, slide=1) as simulation:
        simulation.send({"order": 1, "sku": "tea", "at": START_TIME_MS})
        simulation.run(20 * SECOND).kill()
        simulation.send(late_record)
        assert len(simulation.run(30 * SECOND).get_results()) == 1
        assert simulation.get_dead_letters() == [("late", late_record)]
    expected = "1 record to mfi.dead-letter as late, such as offset 1 of partition 0: its"
    assert expected in caplog.text


BINARY_KEYS = {
    **{number.to_bytes(8): f"0x{number:016x}" for number in (9, 10, 11, 12, 13, 32)},
    b"\xff": "0xff",
    b" ": "0x20",
    "té".encode(): "té",
}


@pytest.mark.parametrize(
    ("settings", "expected_keys"),
    [
        ({"basket_by": "@key", "basket_gap": "1s"}, [None]),
        ({"window_by": "@key"}, list(BINARY_KEYS.values())),
    ],
    ids=["basket_by", "window_by"],
)
def test_distinct_bytes_are_distinct_keys(settings, expected_keys):
    with Simulation(**settings) as simulation:
        for key in BINARY_KEYS:
            simulation.send(["a"], key=key)
        results = simulation.run(15 * SECOND).get_results()
        assert sum(result["window"]["baskets"] for result in results) == len(BINARY_KEYS)
        assert [result["key"] for result in results] == expected_keys


@pytest.mark.parametrize(
    ("settings", "is_rejected"),
    [
        ({"window": "1m"}, True),
        ({"basket_every": "1m"}, True),
        ({"remine_every": "5m", "remine_size": "1d"}, True),
        ({"window": "1m", "time": "at"}, False),
        ({}, False),
    ],
)
def test_a_missing_kafka_timestamp_is_rejected_only_where_it_is_used(settings, is_rejected):
    with Simulation(**settings) as simulation:
        simulation.send({"items": ["a"], "at": START_TIME_MS})
        simulation.send({"items": ["b"], "at": START_TIME_MS}, timestamp_ms=-1)
        reasons = [reason for reason, _ in simulation.run(5 * SECOND).get_dead_letters()]
        assert reasons == (["bad_time"] if is_rejected else [])


@pytest.mark.parametrize(
    ("settings", "is_rejected"),
    [
        ({"window": "1m"}, True),
        ({"basket_every": "1m"}, True),
        ({"remine_every": "5m", "remine_size": "1d"}, True),
        ({}, False),
    ],
)
def test_a_timestamp_over_an_hour_ahead_is_rejected_only_where_it_is_used(settings, is_rejected):
    with Simulation(**settings) as simulation:
        simulation.send(["a"], timestamp_ms=START_TIME_MS + HOUR)
        simulation.send(["b"], timestamp_ms=START_TIME_MS + HOUR + SECOND)
        expected = [("future", ["b"])] if is_rejected else []
        assert simulation.run(5 * SECOND).get_dead_letters() == expected


def test_a_key_in_two_partitions_gets_a_warning_and_a_window_in_each(caplog):
    with Simulation(2, window_by="@key", window=2, slide=2) as simulation:
        for index in range(4):
            simulation.send(["a"], index % 2, key=b"x")
        results = simulation.run(SECOND).get_results()
        actual = [(result["key"], result["partition"], result["sequence"]) for result in results]
        assert sorted(actual) == [("x", 0, 1), ("x", 1, 1)]
        assert simulation.get_metric("split_keys") == 1
    assert caplog.text.count("more than one partition: 1, such as 'x' in 0 and 1") == 1


def test_invalid_records_are_logged_at_once_and_then_as_periodic_counts(caplog):
    with caplog.at_level(logging.WARNING), Simulation() as simulation:
        simulation.send(["a"])
        for index in range(40):
            simulation.send({"no": "items"}, arrival_ms=index * SECOND)
        for _ in range(41):
            simulation.run(SECOND)
    counts = [int(record.getMessage().split()[1]) for record in caplog.records]
    assert (len(counts), sum(counts)) == (3, 40)
    assert "as no_items, such as offset 1 of partition 0" in caplog.records[0].getMessage()
