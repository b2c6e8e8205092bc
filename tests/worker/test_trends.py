"""Trends in `mfi mine` and in the worker."""

import json
import random

import pytest

from mfi_core import Trends
from tests.support.baskets import generate_shop_baskets, inject_pattern
from tests.support.durations import DAY, SECOND
from tests.support.oracle import assert_trend_event_valid
from tests.support.orders import parse_timestamp_ms
from tests.support.simulation import START_TIME_MS, Simulation
from tests.support.workers import build_flags

PAST_MS = START_TIME_MS - DAY


def generate_records():
    """Returns a basket for every 100 ms. The patterns `xyz` and `ab` each appear and end."""
    baskets = generate_shop_baskets(random.Random(0), 4000, 30)
    baskets = inject_pattern(baskets, "xyz", range(1200, 2200, 5))
    baskets = inject_pattern(baskets, "ab", range(2501, 3000, 3))
    return [
        {"items": items, "at": PAST_MS + 100 * index, "shop": index % 2}
        for index, items in enumerate(baskets)
    ]


RECORDS = generate_records()


@pytest.fixture
def input_path(tmp_path):
    path = tmp_path / "stream.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    return path


def mine_with_trends(mfi, input_path, **settings):
    """Returns the results and trend events that `mfi mine` prints, in order."""
    process = mfi("mine", input_path, "--json", "--trends", "--time", "at", *build_flags(settings))
    assert process.code == 0, process.err
    return list(map(json.loads, process.out.splitlines()))


def read_trend_events(simulation):
    return [json.loads(message.value()) for message in simulation.read_topic("trends")]


def sort_by_key(events):
    return sorted(events, key=lambda event: event["key"] or "")


def select_window_and_baseline(result, baseline_size):
    """Returns the baskets of the result's window, and those of its baseline."""
    records = [record for record in RECORDS if result["key"] in (None, str(record["shop"]))]
    start_ms = parse_timestamp_ms(result["window"]["start"])
    earlier = [record for record in records if record["at"] < start_ms]
    window = records[len(earlier) :][: result["window"]["baskets"]]
    if baseline_size.endswith("s"):
        baseline_start_ms = start_ms - int(baseline_size[:-1]) * SECOND
        baseline = [record for record in earlier if record["at"] >= baseline_start_ms]
    else:
        baseline = earlier[-int(baseline_size) :]
    return [record["items"] for record in window], [record["items"] for record in baseline]


CASES = {
    "count": {"window": "500", "slide": "100"},
    "uneven": {"window": "500", "slide": "70", "baseline": "900"},
    "tumbling": {"window": "500", "slide": "500"},
    "count against time": {"window": "500", "slide": "100", "baseline": "70s"},
    "time": {"window": "50s", "slide": "10s"},
    "time against count": {"window": "50s", "slide": "10s", "baseline": "700"},
    "keyed": {"window": "300", "slide": "50", "window_by": "shop"},
    "keyed time": {"window": "60s", "slide": "10s", "window_by": "shop", "baseline": "100s"},
    "closed pairs": {"window": "500", "slide": "100", "target": "closed", "max_size": 3, "top": 1},
}


@pytest.mark.parametrize("settings", CASES.values(), ids=CASES)
def test_the_worker_publishes_the_events_of_a_file_once_across_restarts(mfi, input_path, settings):
    baseline_size = settings.get("baseline", settings["window"])
    expected = []
    result = None
    for line in mine_with_trends(mfi, input_path, **settings, min_count=15):
        if "event" not in line:
            result = line
            continue
        assert (line["key"], line["sequence"]) == (result["key"], result["sequence"])
        assert_trend_event_valid(line, *select_window_and_baseline(result, baseline_size), 15)
        expected.append(line)
    reported = {(event["event"], "".join(event["items"])) for event in expected}
    assert reported >= {("new", "xyz"), ("ended", "xyz"), ("new", "ab"), ("ended", "ab")}

    rng = random.Random(0)
    worker_settings = {"trends_topic": "trends", "max_wait": "off", "time": "at", "min_count": 15}
    with Simulation(**settings, **worker_settings) as simulation:
        for index, record in enumerate(RECORDS):
            simulation.send(record, arrival_ms=5 * index)
        while simulation.clock.now_ms < 25 * SECOND:
            simulation.run(rng.randint(300, 1500), commit=rng.random() < 0.7)
            rng.choice([simulation.kill, simulation.kill, simulation.stop, lambda: None])()
        assert sort_by_key(read_trend_events(simulation.run(5 * SECOND))) == sort_by_key(expected)
        assert simulation.get_metric("trend_events_total", event="new") >= 2


def test_the_library_returns_the_same_events(mfi, input_path):
    lines = mine_with_trends(mfi, input_path, window=500, slide=100, min_count=15)
    trends = Trends(500)
    baskets = [record["items"] for record in RECORDS]
    events = []
    for sequence in range(1, 41):
        trends.extend(baskets[100 * (sequence - 1) : 100 * sequence])
        header = {"version": 1, "key": None, "sequence": sequence}
        for trend in trends.events(min_count=15):
            events.append(header | trend._asdict() | {"items": list(trend.items)})
    assert events == [line for line in lines if "event" in line]


def test_an_early_result_reports_a_burst_at_once():
    with Simulation(window="10m", slide="10m", min_count=5, trends_topic="trends") as simulation:
        for index in range(700):
            simulation.send(["a"], arrival_ms=index * SECOND)
        for index in range(30):
            simulation.send(["a", "x", "y"], arrival_ms=700 * SECOND + index)
        [event] = read_trend_events(simulation.run(710 * SECOND))
        assert (event["event"], event["items"], event["baseline_count"]) == ("new", ["x", "y"], 0)
        assert not simulation.get_results()[event["sequence"] - 1]["window"]["full"]
        [message] = simulation.read_topic("trends")
        assert (message.key(), message.headers()) == (b"mfi", [("event", b"new")])


def test_trends_can_be_enabled_and_disabled_for_an_existing_group():
    with Simulation(window=500, slide=100, min_count=15, max_wait="off") as simulation:
        for index, record in enumerate(RECORDS):
            simulation.send(record, arrival_ms=5 * index)
        for topic, end_seconds in ((None, 3), ("trends", 9), (None, 21)):
            simulation.settings["trends_topic"] = topic
            simulation.run(end_seconds * SECOND - simulation.clock.now_ms).stop()
        [event] = read_trend_events(simulation)
        assert (event["event"], event["items"]) == ("new", list("xyz"))
        assert len(simulation.get_results()) == 40


@pytest.mark.parametrize("query", [{"target": "all"}, {"min_confidence": "90%"}])
def test_a_threshold_raised_for_the_target_or_the_rules_changes_no_event(query):
    baskets = inject_pattern([["t"]] * 3000, "abcdefgh", range(0, 3000, 10))
    baskets = inject_pattern(baskets, "xy", range(1, 2000, 20))
    settings = {"window": 1000, "slide": 1000, "min_count": 20, "max_itemsets": 200}
    with Simulation(**settings, **query, trends_topic="trends") as simulation:
        for basket in baskets:
            simulation.send(basket)
        [event] = read_trend_events(simulation.run(3 * SECOND))
        assert (event["event"], event["items"]) == ("falling", ["x", "y"])
        assert simulation.get_current_result()["status"] == "threshold_raised"


@pytest.mark.parametrize("flags", [[], ["--window=500"]])
def test_the_trend_settings_of_a_worker_do_not_affect_a_file(mfi, input_path, monkeypatch, flags):
    expected_output = mfi("mine", input_path, "--json", *flags).out
    monkeypatch.setenv("MFI_TRENDS_TOPIC", "trends")
    monkeypatch.setenv("MFI_BASELINE", "1h")
    process = mfi("mine", input_path, "--json", *flags)
    assert (process.code, process.out) == (0, expected_output)


def test_min_size_omits_small_patterns(mfi, input_path):
    lines = mine_with_trends(mfi, input_path, window=500, slide=100, min_count=15, min_size=3)
    assert {tuple(line["items"]) for line in lines if "event" in line} == {tuple("xyz")}


def test_a_table_shows_only_the_events(mfi, input_path, tmp_path):
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text("x,Cloves\ny,Wine\n")
    command = "mine", input_path, "--window=500", "--trends"
    process = mfi(*command, "--min-count=15", "--labels", labels_path)
    assert process.out.split("\n\n")[0].splitlines() == [
        "Result 26: 1 trend event in 500 baskets, min count 15",
        "event  count  support  baseline  support  items",
        "  new     20    4.00%         0    0.00%  Cloves, Wine, z",
    ]
    process = mfi(*command, "--min-count=400")
    assert process.out == ""
    assert "No trend in 80 results" in process.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trends", "--trends needs --window"),
        ("--trends --window landmark", "a landmark has no baseline"),
        ("--window 9 --baseline 9", "--baseline needs --trends-topic, or --trends"),
        ("--trends --window 9 --baseline landmark", "--baseline must be"),
        ("--trends --window 9 --baseline 1h", "name each row's time with --time"),
        ("--trends --window 9 --csv itemsets", "--csv is for itemsets and rules"),
    ],
)
def test_invalid_flags_are_a_usage_error(mfi, input_path, flags, message):
    process = mfi("mine", input_path, *flags.split())
    assert process.code == 2
    assert message in process.err
