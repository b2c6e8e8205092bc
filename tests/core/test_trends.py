"""Trend events. test_compiled.py also runs this file with bounds checking."""

import itertools
import math
import random

import numpy as np
import pytest

from mfi_core import Baskets, ComparisonPosition, Limits, TrendComparison, Trends, mine
from mfi_core.trends import candidates
from mfi_core.trends.significance import compute_scores
from tests.support import oracle
from tests.support.baskets import generate_shop_baskets, generate_short_baskets, inject_pattern
from tests.support.data import read_dat_baskets
from tests.support.quest import generate_quest_batches

LIFE_CYCLE = ("new", "falling", "ended")


def collect_events(baskets, size, slide, baseline=None, **options):
    """Returns (result number, event type, items) for each event, after checking its counts."""
    trends = Trends(size, baseline)
    events = []
    for end in range(slide, len(baskets) + 1, slide):
        trends.extend(baskets[end - slide : end])
        start = max(0, end - size)
        window_baskets = baskets[start:end]
        baseline_baskets = baskets[max(0, start - (baseline or size)) : start]
        for event in trends.events(**options):
            oracle.assert_trend_event_valid(
                event._asdict(), window_baskets, baseline_baskets, options["min_count"]
            )
            events.append((end // slide, event.event, event.items))
    return events


def generate_windows(*counts):
    """Returns 1,000 baskets for each count, of which that many, evenly spaced, contain x and y."""
    return [
        ["tea", "x", "y"] if index * count % 1000 < count else ["tea"]
        for count in counts
        for index in range(1000)
    ]


@pytest.mark.parametrize(
    "pattern",
    [("x", "y", "z"), ("0", "x", "y"), ("150", "250", "50"), ("x",), tuple("abcdefgh")],
    ids=["new items", "with the most frequent item", "known items", "one item", "long"],
)
@pytest.mark.parametrize("seed", range(3))
def test_an_injected_pattern_is_reported_once_and_ends(seed, pattern):
    baskets = inject_pattern(
        generate_shop_baskets(random.Random(seed), 16_000), pattern, range(5000, 9000, 10)
    )
    events = collect_events(baskets, 2000, 200, min_count=30)
    assert [event[1:] for event in events] == [(event_type, pattern) for event_type in LIFE_CYCLE]
    assert (events[0][0], events[-1][0]) == (27, 54)


@pytest.mark.parametrize("seed", range(4))
def test_a_stationary_stream_has_at_most_one_event(seed):
    baskets = generate_shop_baskets(random.Random(seed), 20_000)
    assert len(collect_events(baskets, 2000, 200, min_count=4)) <= 1


def test_two_patterns_that_share_an_item_are_reported_separately():
    baskets = inject_pattern(
        generate_shop_baskets(random.Random(0), 8000), ("x", "a", "b"), range(5000, 8000, 10)
    )
    baskets = inject_pattern(baskets, ("x", "c", "d"), range(6005, 8000, 10))
    events = collect_events(baskets, 2000, 200, min_count=30)
    assert [event[1:] for event in events] == [("new", ("a", "b", "x")), ("new", ("c", "d", "x"))]


def test_an_item_in_every_basket_is_part_of_no_pattern():
    baskets = [[*basket, "bag"] for basket in generate_shop_baskets(random.Random(0), 7000)]
    events = collect_events(
        inject_pattern(baskets, "xy", range(5000, 7000, 10)), 2000, 200, min_count=30
    )
    assert [event[1:] for event in events] == [("new", ("x", "y"))]


def test_one_pattern_rises_and_another_falls_between_tumbling_windows():
    baskets = inject_pattern(
        generate_shop_baskets(random.Random(0), 6000), "ab", range(0, 4000, 10)
    )
    baskets = inject_pattern(
        inject_pattern(baskets, "cd", range(1, 6000, 40)), "cd", range(4002, 6000, 10)
    )
    events = collect_events(baskets, 2000, 2000, min_count=30)
    assert events == [(3, "falling", ("a", "b")), (3, "rising", ("c", "d"))]


def test_a_pattern_at_the_threshold_does_not_flap():
    """Its count alternates between 49 and 50, against a long baseline without it."""
    indices = [index for index in range(9000, 12_000, 20) if index % 1000 or index % 2000 == 0]
    baskets = inject_pattern(generate_shop_baskets(random.Random(0), 12_000), "xy", indices)
    events = collect_events(baskets, 1000, 100, baseline=9000, min_count=50)
    assert [event[1] for event in events] == ["new", "ended"]


@pytest.mark.parametrize("slide", [100, 1000])
def test_a_pattern_that_rises_again_is_reported_again(slide):
    baskets = generate_windows(0, 0, 30, 30, 200, 200, 900, 900, 900)
    events = collect_events(baskets, 1000, slide, min_count=10)
    assert [event[1] for event in events] == ["new", "rising", "rising"]


def test_a_pattern_that_rises_in_every_window_is_reported_in_every_window():
    events = collect_events(generate_windows(0, 0, 30, 200, 900, 900), 1000, 1000, min_count=10)
    assert [event[:2] for event in events] == [(3, "new"), (4, "rising"), (5, "rising")]


def test_a_pattern_that_returns_just_above_the_threshold_is_new_again():
    events = collect_events(generate_windows(0, 101, 0, 101, 101, 0), 1000, 1000, min_count=100)
    assert [event[:2] for event in events] == [(2, "new"), (3, "ended"), (4, "new"), (6, "ended")]


def test_itemsets_too_rare_to_be_significant_are_not_candidates():
    trends = Trends(100)
    trends.extend([["a"]] * 197 + [["a", *range(250)]] * 3)
    assert trends.events() == []
    assert len(trends._comparison._candidates.itemsets.sizes) == 1


def test_max_size_applies_to_patterns():
    baskets = inject_pattern(
        generate_shop_baskets(random.Random(0), 6000), "xy", range(5000, 6000, 10)
    )
    events = collect_events(baskets, 2000, 200, min_count=30, max_size=1)
    assert [event[2] for event in events] == [("x",), ("y",)]


def apply_random_change(rng, side, baskets, source, has_huge_basket):
    """Changes the index `side` and its list of `baskets` alike. Each basket has a unique item."""
    samples = rng.choices(source, k=rng.choice([0, 40, 90]))
    new_baskets = [[*basket, f"{rng.random()}"] for basket in samples]
    new_baskets += [[f"{rng.random()}" for _ in range(9000)]] * has_huge_basket
    side.extend(Baskets.of(new_baskets))
    baskets += new_baskets
    if rng.random() < 0.5:
        evicted_count = max(0, len(baskets) - 400)
        side.evict(evicted_count)
        del baskets[:evicted_count]
    else:
        keep = [rng.random() < 0.8 for _ in range(rng.randint(0, len(baskets)))]
        side.retain(np.array(keep, np.bool_))
        baskets[: len(keep)] = list(itertools.compress(baskets, keep))


@pytest.mark.parametrize("seed", range(8))
def test_a_reused_comparison_has_the_same_events_as_a_new_one(seed, monkeypatch):
    monkeypatch.setattr(candidates, "_MAX_SUBSETS", [4_000_000, 600][seed % 2])
    rng = random.Random(seed)
    reused_comparison = TrendComparison()
    baskets_by_side = [[], []]
    states = {}
    event_count = 0
    sources = [generate_short_baskets(rng, 200, rng.choice([8, 60])) for _ in range(3)]
    for step in range(40):
        for side_index, side in enumerate(reused_comparison.sides):
            source = sources[(step // 10 + side_index) % 3]
            has_huge_basket = step % 9 == 0 and side_index == 0
            apply_random_change(rng, side, baskets_by_side[side_index], source, has_huge_basket)
        new_comparison = TrendComparison()
        for side, baskets in zip(new_comparison.sides, baskets_by_side, strict=True):
            side.extend(Baskets.of(baskets))
        results = tuple(mine(baskets, min_count=8) for baskets in baskets_by_side)
        position = ComparisonPosition(step, 10, 10)
        expected_states = dict(states)
        expected = new_comparison.compute_events(
            results, (8, 8), position, expected_states, Limits()
        )
        events = reused_comparison.compute_events(results, (8, 8), position, states, Limits())
        assert events == expected
        assert states == expected_states
        for event in events:
            oracle.assert_trend_event_valid(event._asdict(), *baskets_by_side, 8)
        event_count += len(events)
    assert event_count > 10


def test_evicted_items_are_removed_from_the_dictionary():
    trends = Trends(1000)
    for start in range(0, 100_000, 500):
        trends.extend([[item, "a"] for item in range(start, start + 500)])
        assert trends.events() == []
    assert len(trends._comparison._dictionary) < 25_000


def test_the_index_takes_under_110_bytes_for_a_ten_item_basket():
    size = 100_000
    side = TrendComparison().window
    for batch in generate_quest_batches(10, 4, 3 * size, batch_size=2000):
        side.evict(max(0, len(side) + len(batch) - size))
        side.extend(batch)
    assert side.nbytes < 110 * size


@pytest.mark.parametrize(
    ("window_size", "baseline_size", "total_count"),
    [(100, 100, 20), (50, 400, 30), (300, 200, 250)],
)
def test_a_score_approximates_the_exact_test_conservatively(
    window_size, baseline_size, total_count
):
    outcome_counts = [
        math.comb(window_size, count) * math.comb(baseline_size, total_count - count)
        for count in range(total_count + 1)
    ]
    for count in range(max(0, total_count - baseline_size), min(window_size, total_count) + 1):
        score = compute_scores(count, window_size, total_count - count, baseline_size)[0]
        tail = outcome_counts[count:] if score > 0 else outcome_counts[: count + 1]
        p_value = sum(tail) / math.comb(window_size + baseline_size, total_count)
        # Every critical value is in this range.
        if 3 < abs(score) < 30:
            assert 1 / 25 < p_value / math.exp(-abs(score)) < 1.1


@pytest.mark.parametrize("min_count", [20, 50])
def test_on_shuffled_retail_only_an_injected_triple_is_reported(min_count):
    rng = random.Random(min_count)
    triple = ("1000", "2000", "39")
    baskets = rng.sample(read_dat_baskets("retail"), 88_000)
    assert len(collect_events(baskets, 10_000, 1000, min_count=min_count)) <= 1
    baskets = inject_pattern(baskets, triple, range(30_000, 50_000, 50))
    events = collect_events(baskets, 10_000, 1000, min_count=min_count)
    assert [event[1:] for event in events] == [(event_type, triple) for event_type in LIFE_CYCLE]
    assert events[0][0] <= 33
