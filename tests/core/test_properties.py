"""Random inputs against the oracle. test_compiled.py also runs this file with bounds checking."""

import itertools
import json
import random
import unicodedata
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mfi_core import Baskets, ItemError, Itemsets, Prunings, Window, mine, recount
from tests.support import oracle
from tests.support.baskets import generate_short_baskets
from tests.support.oracle import get_itemset_counts

ALL_PRUNINGS = [Prunings(*flags) for flags in itertools.product([True, False], repeat=4)]


def generate_long_baskets(rng, basket_count, item_count):
    density = rng.choice([0.3, 0.6, 0.9, 0.98])
    return [
        [f"i{item}" for item in range(item_count) if rng.random() < density]
        for _ in range(basket_count)
    ]


@pytest.mark.parametrize("order", ["frequency", "lexicographic"])
@pytest.mark.parametrize("item_count", [5, 30, 63, 64, 65, 66, 130, 400])
def test_a_sliding_window_matches_the_oracle(item_count, order):
    rng = random.Random(f"{item_count} {order}")
    size = rng.choice([40, 300, 900])
    window = Window(size, order)
    baskets = []
    for prunings in ALL_PRUNINGS:
        batch = generate_short_baskets(
            rng, rng.choice([1, size // 3, size // 2, size + 5]), item_count
        )
        window.extend(batch)
        baskets = (baskets + batch)[-size:]
        if rng.random() < 0.3:
            evicted_count = rng.randint(0, len(baskets))
            window.evict(evicted_count)
            baskets = baskets[evicted_count:]
        elif rng.random() < 0.3:
            keep = [rng.random() < 0.7 for _ in baskets]
            window.retain(keep)
            baskets = list(itertools.compress(baskets, keep))
        min_count = rng.choice([1, 2, 3, 8])
        result = window.mine(min_count=min_count, prunings=prunings, threads=rng.randint(1, 3))
        assert len(window) == len(baskets)
        assert get_itemset_counts(result) == oracle.mine_maximal(baskets, min_count)
    window.retain([False] * len(window))
    assert window.nodes == 0


@pytest.mark.parametrize("seed", range(40))
def test_long_itemsets_match_the_oracle(seed):
    rng = random.Random(seed)
    baskets = generate_long_baskets(rng, rng.randint(1, 9), rng.choice([63, 64, 65, 129, 300, 700]))
    baskets += rng.choices(baskets, k=3)
    min_count = rng.randint(1, 4)
    window = Window(order=rng.choice(["frequency", "lexicographic"]))
    window.extend(baskets)
    expected = oracle.mine_by_intersection(baskets, min_count)
    for threads in (1, 2, 5):
        assert get_itemset_counts(window.mine(min_count=min_count, threads=threads)) == expected
    # The two equivalence prunings stay enabled: without them the search is exponential here.
    for prunings in (Prunings(subset_infrequency=False), Prunings(superset_frequency=False)):
        assert get_itemset_counts(mine(baskets, min_count=min_count, prunings=prunings)) == expected
    for target, dense_switch in itertools.product(["maximal", "closed"], [True, False]):
        options = {"algorithm": "hmine", "target": target, "dense_switch": dense_switch}
        result = mine(baskets, min_count=min_count, **options)
        assert get_itemset_counts(result) == oracle.mine_by_intersection(baskets, min_count, target)


@pytest.mark.parametrize("seed", range(6))
def test_dense_baskets_that_cause_table_rebuilds_match_the_oracle(seed):
    rng = random.Random(seed)
    supports = [rng.uniform(0.3, 0.95) for _ in range(16)]
    baskets = [
        [f"i{item}" for item, support in enumerate(supports) if rng.random() < support]
        for _ in range(4000)
    ]
    for target in ("maximal", "closed", "all"):
        expected = oracle.mine_itemsets(baskets, 300, target)
        assert get_itemset_counts(mine(baskets, min_count=300, target=target)) == expected


@pytest.mark.parametrize("dense_switch", [True, False])
@pytest.mark.parametrize("target", ["maximal", "closed", "all"])
@pytest.mark.parametrize("item_count", [4, 30, 64, 65, 200])
def test_hmine_matches_the_oracle(item_count, target, dense_switch):
    rng = random.Random(f"{item_count} {target} {dense_switch}")
    for partitions in (None, 1, 2, 3, 9, 500):
        baskets = generate_short_baskets(rng, rng.randint(1, 300), item_count)
        min_count = rng.randint(1, 6)
        options = {"target": target, "dense_switch": dense_switch, "partitions": partitions}
        result = mine(baskets, min_count=min_count, algorithm="hmine", **options)
        assert get_itemset_counts(result) == oracle.mine_itemsets(baskets, min_count, target)
        confidence = Fraction(rng.randint(1, 10), 10)
        result = mine(baskets, min_count=min_count + 3, min_confidence=confidence, **options)
        assert get_itemset_counts(result) == oracle.mine_itemsets(baskets, min_count + 3, target)
        assert list(result.rules) == oracle.mine_rules(baskets, min_count + 3, confidence)


@pytest.mark.parametrize("target", ["maximal", "closed", "all"])
def test_a_long_pattern_that_is_only_locally_frequent_matches_the_oracle(target):
    rng = random.Random(2)
    pattern = [f"l{item:02}" for item in range(24)]
    baskets = (
        generate_short_baskets(rng, 1500, 30) + [[item] for item in pattern] * 20 + [pattern] * 19
    )
    rng.shuffle(baskets)
    result = mine(
        baskets, min_count=20, algorithm="hmine", target=target, partitions=4, memory=1 << 20
    )
    assert result.third_scan_share == 1
    assert get_itemset_counts(result) == oracle.mine_itemsets(baskets, 20, target)


def test_hmine_mines_a_burst_exactly_within_its_memory_budget():
    rng = random.Random(1)
    burst = [f"b{item}" for item in range(30)]
    baskets = [rng.sample(burst, 1) + rng.sample("pqrstuvw", 3) for _ in range(30_000)]
    # A contiguous partition around this index would have 2**30 locally frequent itemsets.
    baskets[9000:9000] = [burst] * 150
    result = mine(baskets, min_count=450, target="all", memory=1 << 20)
    assert result.partitions > 5
    assert get_itemset_counts(result) == oracle.mine_itemsets(baskets, 450, "all")


@pytest.mark.parametrize("target", ["maximal", "closed", "all"])
@pytest.mark.parametrize("item_count", [20, 900])
def test_recount_accepts_a_correct_result_and_finds_an_incorrect_itemset(item_count, target):
    rng = random.Random(f"{item_count} {target}")
    baskets = Baskets.of(generate_short_baskets(rng, 1500, item_count))
    result = mine(baskets, min_count=2, target=target)
    assert recount(result, baskets, target) is None

    labels, itemsets, counts = result.sorted_arrays
    index = rng.randrange(len(counts))
    counts = counts.copy()
    counts[index] += 1
    miscounted_result = Itemsets(labels, itemsets, counts, len(baskets), 2)
    assert recount(miscounted_result, baskets, target).items == result[index].items

    all_itemsets = mine(baskets, min_count=2, target="all")
    expected_itemsets = set(result)
    assert recount(all_itemsets, baskets, target) == next(
        (itemset for itemset in all_itemsets if itemset not in expected_itemsets), None
    )
    assert recount(mine([["unknown item"]] * 2, min_count=2), baskets, target).count == 2


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.text(max_size=12) | st.sampled_from('a"\\\0 \x7fé'), max_size=5)))
def test_any_text_is_normalized_mined_and_serialized(baskets):
    normalized_baskets = [
        {unicodedata.normalize("NFC", item.strip()) for item in basket} - {""} for basket in baskets
    ]
    assert [set(basket) for basket in Baskets.of(baskets)] == normalized_baskets
    result = mine(baskets, min_count=1)
    assert get_itemset_counts(result) == oracle.mine_maximal(normalized_baskets, 1)
    assert get_itemset_counts(
        {"itemsets": json.loads(b"[%b]" % result.to_json()[0][:-1])}
    ) == get_itemset_counts(result)


def test_a_small_batch_is_normalized_like_encoded_baskets():
    raw_baskets = [
        ["tea", " tea", None, "", 7, "7"],
        ("cafe\u0301", "caf\xe9", 1.5),
        "tea",
        [],
        {True},
        [f"{item % 1500}" for item in range(20_000)],
    ]
    raw_window = Window(100)
    encoded_window = Window(100)
    for window in (raw_window, encoded_window):
        window.extend([["tea"]] * 50)
    raw_window.extend(raw_baskets)
    encoded_window.extend(Baskets.of(raw_baskets))
    with pytest.raises(ItemError):
        raw_window.extend([["new"], [object()]])
    assert len(raw_window) == len(encoded_window)
    assert raw_window.mine(min_count=1) == encoded_window.mine(min_count=1)
    assert type(raw_baskets[1]) is tuple


@pytest.mark.parametrize("seed", range(10))
def test_select_returns_a_prefix_of_the_filtered_result(seed):
    rng = random.Random(seed)
    baskets = generate_short_baskets(rng, 200, 30)
    min_size = rng.randint(1, 3)
    top = rng.choice([0, 1, 9, 999])
    expected = [pair for pair in oracle.mine_maximal(baskets, 3) if len(pair[0]) >= min_size][:top]
    assert get_itemset_counts(mine(baskets, min_count=3).select(min_size, top)) == expected
