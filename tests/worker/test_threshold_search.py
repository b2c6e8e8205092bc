"""The search for the lowest threshold within the limits, with a fake miner and a fake clock."""

from types import SimpleNamespace
from typing import NamedTuple

import pytest

from mfi_core import LimitError, Limits
from mfi_worker.mining.threshold_search import ThresholdSearch
from tests.support.durations import SECOND
from tests.support.oracle import get_itemset_counts, mine_itemsets
from tests.support.simulation import RESULT_TOPIC, Simulation
from tests.worker.test_results import BASKETS

TIME_LIMIT_SECONDS = 60
REQUESTED_MIN_COUNT = 2
BASKET_COUNT = 1000


class SearchResult(NamedTuple):
    min_count: int
    duration_seconds: float
    attempt_count: int


@pytest.fixture
def run_search(monkeypatch):
    """Returns a function that searches for the next result of one window."""
    clock = SimpleNamespace(seconds=0.0)
    threshold_search = ThresholdSearch()
    monkeypatch.setattr("mfi_worker.mining.threshold_search.monotonic", lambda: clock.seconds)

    def run(get_mining_seconds, lowest_allowed_count=0, idle_seconds=0):
        """A result below `lowest_allowed_count` exceeds a size limit."""
        clock.seconds += idle_seconds
        start_seconds = clock.seconds
        attempts = []

        def mine(min_count, limits):
            attempts.append(min_count)
            remaining_seconds = TIME_LIMIT_SECONDS
            if limits.get_remaining_seconds:
                remaining_seconds = limits.get_remaining_seconds()
            mining_seconds = get_mining_seconds(min_count) if min_count <= BASKET_COUNT else 0
            clock.seconds += min(remaining_seconds, mining_seconds)
            if mining_seconds > remaining_seconds:
                raise LimitError("", "max_mining_time")
            return (
                SimpleNamespace(min_count=min_count) if min_count >= lowest_allowed_count else None
            )

        limits = Limits(max_mining_time=TIME_LIMIT_SECONDS)
        itemsets = threshold_search.find_threshold(
            "window", mine, REQUESTED_MIN_COUNT, BASKET_COUNT, limits
        )
        return SearchResult(itemsets.min_count, clock.seconds - start_seconds, len(attempts))

    return run


@pytest.mark.parametrize("lowest_fast_count", [3, 100, 990, 1001])
def test_a_search_takes_under_twice_the_limit_and_the_next_far_less(run_search, lowest_fast_count):
    def get_mining_seconds(min_count):
        return 1e9 if min_count < lowest_fast_count else 0.1

    first = run_search(get_mining_seconds)
    assert lowest_fast_count <= first.min_count <= 1.5 * lowest_fast_count
    assert first.duration_seconds < 1.7 * TIME_LIMIT_SECONDS
    second = run_search(get_mining_seconds)
    assert second.min_count == first.min_count
    assert second.duration_seconds < TIME_LIMIT_SECONDS / 20
    assert second.attempt_count <= 3


def test_the_threshold_follows_the_data_down_and_up(run_search):
    for lowest_allowed_count in (300, 40, 700, 0):
        min_count = run_search(lambda _: 0.1, lowest_allowed_count).min_count
        assert lowest_allowed_count <= min_count <= max(2, 1.5 * lowest_allowed_count)


def test_a_threshold_that_timed_out_gets_the_full_limit_after_the_retry_period(run_search):
    def get_mining_seconds(min_count):
        return 50 if min_count == 2 else 0

    assert run_search(lambda min_count: 1e9 / min_count**6).min_count > 2
    assert run_search(get_mining_seconds).min_count == 3
    assert run_search(get_mining_seconds, idle_seconds=11 * TIME_LIMIT_SECONDS).min_count == 2


@pytest.mark.parametrize("settings", [{}, {"min_confidence": "50%"}, {"target": "all", "top": 20}])
def test_a_result_stays_within_max_result_size(settings):
    with Simulation(window=40, slide=40, max_result_size="1kB", **settings) as simulation:
        for basket in BASKETS + [["a"]] * 40:
            simulation.send(basket)
        large_result, small_result = simulation.run(SECOND).get_results()
        assert len(simulation.read_topic(RESULT_TOPIC)[0].value()) < 1000 + 700
    assert (large_result["status"], small_result["status"]) == ("threshold_raised", "exact")
    expected = mine_itemsets(BASKETS, large_result["min_count"], settings.get("target", "maximal"))
    assert get_itemset_counts(large_result) == expected[: settings.get("top")] != []
