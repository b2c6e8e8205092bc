"""Incremental mining against the oracle. test_compiled.py also runs this with bounds checking."""

import copy
import itertools
import random
from fractions import Fraction

import numpy as np
import psutil
import pytest

from mfi_core import (
    Baskets,
    Cancel,
    Cancelled,
    CsrArray,
    LimitError,
    Limits,
    Prunings,
    Query,
    Window,
)
from mfi_core.incremental import counts, extraction, miner
from mfi_core.incremental.cost_model import CostModel, FullMineCost
from mfi_core.incremental.inverted_index import InvertedIndex
from tests.support import oracle
from tests.support.baskets import generate_short_baskets
from tests.support.oracle import get_itemset_counts
from tests.support.quest import generate_quest_batches


@pytest.fixture
def force_incremental(monkeypatch):
    """Makes the cost model build and update the counts whatever they cost."""
    monkeypatch.setattr(CostModel, "should_build", lambda *_: True)
    monkeypatch.setattr(CostModel, "should_update", lambda *_: True)
    monkeypatch.setattr(CostModel, "is_build_amortized", lambda *_: True)
    monkeypatch.setattr(CostModel, "estimate_full_mine_seconds", lambda *_: 3600)


def apply_random_change(rng, window, baskets, stream):
    """Extends, evicts from or filters `window`, which contains `baskets`. Returns its new ones."""
    draw = rng.random()
    if draw < 0.7 or window.size is None:
        new_baskets = list(itertools.islice(stream, rng.choice([0, 1, 5, 30])))
        window.extend(rng.choice([list, Baskets.of, iter])(new_baskets))
        return (baskets + new_baskets)[-(window.size or 10**9) :]
    count = rng.randint(0, len(baskets) // 8)
    if draw < 0.8:
        window.evict(count)
        return baskets[count:]
    keep = [rng.random() < 0.9 for _ in (baskets if draw < 0.9 else range(count))]
    window.retain(keep, oldest=len(keep) < len(baskets))
    return [*itertools.compress(baskets, keep), *baskets[len(keep) :]]


def generate_drifting_stream(rng, item_count):
    """Yields baskets whose items and patterns change every 400 baskets."""
    while True:
        yield from generate_short_baskets(rng, 400, item_count)


@pytest.mark.parametrize("size", [60, 400, None])
@pytest.mark.parametrize("item_count", [6, 40, 150])
@pytest.mark.parametrize(
    ("strategy", "max_size"),
    [("full", None), *(("incremental", max_size) for max_size in (None, 1, 2, 3))],
)
def test_any_sequence_of_changes_matches_the_oracle(
    force_incremental, monkeypatch, strategy, max_size, item_count, size
):
    is_incremental = strategy == "incremental"
    monkeypatch.setattr(CostModel, "should_build", lambda *_: is_incremental)
    monkeypatch.setattr(counts, "_STEPS_PER_SLICE", 50)
    rng = random.Random(f"{item_count} {size}")
    window = Window(size)
    stream = generate_drifting_stream(rng, item_count)
    min_count = 6
    baskets = list(itertools.islice(stream, size or 60))
    window.extend(baskets)
    for _ in range(40):
        for _ in range(rng.choice([0, 1, 1, 3])):
            baskets = apply_random_change(rng, window, baskets, stream)
        window = copy.copy(window) if rng.random() < 0.1 else window
        min_count = max(1, min_count + rng.choice([0, 0, 0, -1, 1]))
        target = rng.choice(["maximal", "maximal", "closed", "all"])
        confidence = rng.choice([None, None, None, Fraction(4, 5)])
        result = window.mine(
            min_count=min_count, target=target, max_size=max_size, min_confidence=confidence
        )
        assert get_itemset_counts(result) == oracle.mine_itemsets(
            baskets, min_count, target, max_size
        )
        assert result.basket_count == len(baskets)
        assert (window.incremental_bytes > 0) == is_incremental
        if confidence:
            expected_rules = oracle.mine_rules(baskets, min_count, confidence, max_size=max_size)
            assert list(result.rules) == expected_rules


def test_counts_are_rebuilt_when_max_size_changes(force_incremental):
    window = Window(300)
    baskets = generate_short_baskets(random.Random(0), 300, 20)
    window.extend(baskets)
    for max_size in (2, None, 1, 3):
        result = window.mine(min_count=4, max_size=max_size)
        assert get_itemset_counts(result) == oracle.mine_itemsets(baskets, 4, "maximal", max_size)


def test_long_baskets_at_a_relative_threshold_serialize_like_a_full_mine(force_incremental):
    rng = random.Random(0)
    window = Window(3000)
    for step in range(25):
        sizes = [rng.choice([3, 3, 3, 20, 45]) for _ in range(150 if step else 1500)]
        window.extend([rng.sample(range(step, 120 + step), size) for size in sizes])
        window.evict(rng.choice([0, 0, 200]))
        incremental_result = window.mine("1.5%")
        full_result = window.mine("1.5%", prunings=Prunings())
        assert incremental_result.search_nodes == 0
        assert incremental_result.to_json()[0] == full_result.to_json()[0]


def test_a_build_that_misses_its_deadline_resumes_with_the_next_result(
    force_incremental, monkeypatch
):
    clock = itertools.count()
    monkeypatch.setattr(miner, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(CostModel, "estimate_full_mine_seconds", lambda *_: 2)
    monkeypatch.setattr(counts, "_STEPS_PER_SLICE", 1000)
    stream = generate_drifting_stream(random.Random(1), 40)
    window = Window(300)
    baskets = list(itertools.islice(stream, 300))
    window.extend(baskets)
    was_incremental = []
    for basket in itertools.islice(stream, 15):
        window.extend([basket])
        baskets = [*baskets[1:], basket]
        result = window.mine(min_count=4, max_mining_time=None)
        assert get_itemset_counts(result) == oracle.mine_maximal(baskets, 4)
        was_incremental.append(result.search_nodes == 0)
    assert was_incremental[:2] == [False, False]
    assert was_incremental[-1]
    assert was_incremental == sorted(was_incremental)


def test_counts_that_exceed_their_memory_limit_are_dropped(force_incremental):
    window = Window(100)
    long_basket = [f"{item}" for item in range(40)]
    window.extend([["a"]] * 100)
    assert window.mine_incrementally(2, Query(), Limits()) is not None
    window.extend([long_basket, long_basket])
    assert window.mine_incrementally(2, Query(), Limits(), extra_bytes=100_000) is None
    assert window.incremental_bytes == 0
    result = window.mine(min_count=2, prunings=Prunings())
    assert get_itemset_counts(result)[1] == (tuple(sorted(long_basket)), 2)


def test_a_hash_collision_falls_back_to_a_full_mine(force_incremental, monkeypatch):
    window = Window(9)
    window.extend([["a", "b"]])
    window.mine(min_count=1)
    state = window._incremental_miner._counts
    # Indexing the same nodes twice is indistinguishable from a collision.
    assert not extraction.index_nodes(state._border, state._subsets, 1, state._hash_seed)
    monkeypatch.setattr(counts, "index_nodes", lambda *_: False)
    window.extend([["a", "b", "c"]])
    result = window.mine(min_count=1)
    assert result.search_nodes
    assert get_itemset_counts(result) == [(("a", "b", "c"), 1)]


def test_limits_and_cancellation_apply_to_incremental_mining(force_incremental):
    window = Window(9)
    cancel = Cancel()
    window.extend([["a"], ["b"]])
    with pytest.raises(LimitError, match="more than 1 itemsets"):
        window.mine(min_count=1, max_itemsets=1)
    cancel.cancel()
    with pytest.raises(Cancelled):
        window.mine(min_count=1, cancel=cancel)
    assert len(window.mine(min_count=1)) == 2


@pytest.mark.parametrize("item_count", [40, 10**9], ids=["few items", "unbounded items"])
def test_memory_is_bounded_as_itemsets_change(force_incremental, item_count):
    rng = random.Random(0)
    window = Window(400)
    byte_counts = []
    for step in range(1500):
        pattern = [(step + offset) % item_count for offset in rng.sample(range(30), 5)]
        window.extend([pattern] * 20)
        window.mine(min_count=10)
        byte_counts.append(window.nbytes)
    assert max(byte_counts[750:]) < 1.3 * max(byte_counts[:750])


def test_a_ten_item_basket_takes_under_250_bytes(force_incremental):
    size = 400_000
    window = Window(size)
    byte_counts = []
    for batch in generate_quest_batches(10, 4, 2 * size + 40_000, batch_size=8000):
        window.extend(batch)
        if len(window) == size:
            assert window.mine("0.5%").search_nodes == 0
            byte_counts.append(window.nbytes)
    assert max(byte_counts) < 250 * size


def decode_posting_list(index, item):
    posting_list = index.arrays.posting_lists[item]
    offset = posting_list["offset"]
    units = iter(index.arrays.postings[offset : offset + posting_list["size"]].tolist())
    gaps = [unit if unit < 0x8000 else (unit - 0x8000) << 16 | next(units) for unit in units]
    return np.cumsum(gaps, dtype=np.int64) - 1


@pytest.mark.parametrize("slack_ratio", [1 / 16, 1 / 4])
@pytest.mark.parametrize("seed", range(3))
def test_posting_lists_match_the_baskets_across_compactions(seed, slack_ratio):
    """Rare items have gaps of more than 16 bits, and the most frequent item keeps changing."""
    rng = np.random.default_rng(seed)
    item_count = 30
    index = InvertedIndex(slack_ratio)
    expected_items = np.empty(0, np.uint32)
    for step in range(40):
        batch_size = rng.choice([0, 1, 3000, 12_000, 70_000])
        is_frequent = rng.random(batch_size) < 0.7
        items = np.where(is_frequent, step // 4 % 3, rng.geometric(0.5, batch_size) + 2)
        items = np.minimum(items, item_count - 1).astype(np.uint32)
        slots = index.add_baskets(CsrArray(np.arange(batch_size + 1), items), item_count)
        assert np.array_equal(index.read_baskets(slots).values, items)
        expected_items = np.concatenate((expected_items, items))
        mask_size = max(0, len(expected_items) - rng.choice([0, 150_000, 250_000, 250_000]))
        keep = rng.random(mask_size) < rng.choice([0, 0, 0.5, 0.99])
        deleted_items = index.read_baskets(index.retain_oldest(keep)).values
        assert np.array_equal(deleted_items, expected_items[:mask_size][~keep])
        expected_items = np.delete(expected_items, np.flatnonzero(~keep))

        live_slots = index.list_live_slots()
        assert index.basket_count == len(expected_items)
        assert np.array_equal(index.read_baskets(live_slots).values, expected_items)
        for item in range(item_count):
            listed_slots = decode_posting_list(index, item)
            assert len(listed_slots) <= index.max_list_length
            listed_slots = listed_slots[index.arrays.signatures[listed_slots] != 0]
            assert np.array_equal(listed_slots, live_slots[expected_items == item])


def test_promotion_finds_a_cover_whose_baskets_are_far_apart(force_incremental):
    window = Window(200_000)
    filler = Baskets.of([["x"]] * 70_000)
    for _ in range(2):
        window.extend([["a", "b", "c"]])
        window.extend(filler)
    assert get_itemset_counts(window.mine(min_count=3)) == [(("x",), 140_000)]
    window.extend([["a", "b", "c"]])
    result = window.mine(min_count=3)
    assert result.search_nodes == 0
    assert get_itemset_counts(result) == [(("x",), 140_000), (("a", "b", "c"), 3)]


def create_cost_model(build_seconds=2.0):
    """Returns a cost model after a full mine of 1,000 baskets at a count of 10 in one second."""
    cost_model = CostModel()
    cost_model.last_full_mine = FullMineCost(1.0, 1000, 10, build_seconds)
    return cost_model


def test_counts_are_built_only_for_small_slides_of_sparse_windows():
    assert create_cost_model().should_build(20, 1000, 10)
    assert not CostModel().should_build(20, 1000, 10)
    assert not create_cost_model().should_build(0, 1000, 10)
    assert not create_cost_model().should_build(200, 1000, 10)
    assert not create_cost_model().should_build(20, 1000, 5)
    assert not create_cost_model(build_seconds=50).should_build(20, 1000, 10)


@pytest.mark.parametrize(
    ("size", "slide", "expects_build"), [(1000, 100, False), (1000, 10, True), (None, 100, True)]
)
def test_a_filling_window_builds_only_counts_that_it_will_use_when_full(size, slide, expects_build):
    window = Window(size)
    baskets = generate_short_baskets(random.Random(0), 1000, 40)
    window.extend(baskets[:-slide])
    window.record_full_mine(window.mine(min_count=5), seconds=3600)
    window.extend(baskets[-slide:])
    assert (window.mine_incrementally(5, Query(), Limits()) is not None) == expects_build


def test_an_expensive_build_starts_once_the_missed_savings_equal_its_cost():
    small_slide_model = create_cost_model(build_seconds=50)
    large_slide_model = create_cost_model(build_seconds=50)
    assert [small_slide_model.should_build(2, 1000, 10) for _ in range(60)].index(True) == 44
    assert not any(large_slide_model.should_build(150, 1000, 10) for _ in range(1000))


def test_failed_builds_back_off_to_under_a_tenth_of_the_time():
    cost_model = create_cost_model()
    wasted_seconds = 0
    for _ in range(2000):
        if cost_model.should_build(20, 1000, 10):
            cost_model.record_build(2, False, 1000)
            cost_model.record_drop()
            wasted_seconds += 2
    assert 2 < wasted_seconds < 2000 / 10


def test_counts_survive_one_slow_update_but_not_several():
    cost_model = create_cost_model()
    decisions = []
    for seconds in (0.1, 50, 0.1, 2, 2, 2, 2):
        cost_model.record_update(seconds, 20, 1000)
        decisions.append(cost_model.should_update(20, 1000))
    assert all(decisions[:3])
    assert not decisions[-1]


@pytest.mark.soak
def test_memory_is_bounded_over_twenty_million_baskets_of_changing_items():
    window = Window(200_000)
    resident_bytes = []
    incremental_count = 0
    process = psutil.Process()
    for start in range(0, 20_000_000, 1000):
        basket_ids = range(start, start + 1000)
        window.extend([[n, -(n // 7), 10**9 + n // 5000, f"k{n % 13}"] for n in basket_ids])
        incremental_count += window.mine("0.1%").search_nodes == 0
        resident_bytes.append(process.memory_info().rss)
    peaks = list(map(max, itertools.batched(resident_bytes, 2000, strict=True)))
    print(f"{incremental_count:,} incremental results.")
    print("Peak MB in each tenth:", *(round(peak / 1e6) for peak in peaks))
    assert max(peaks) < 1.1 * max(peaks[:2])
