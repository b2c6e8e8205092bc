"""The public interface of the library: results, validation, limits and windows."""

import copy
import doctest
import importlib
import pkgutil
import random
import threading
from decimal import Decimal

import numpy as np
import pytest

import mfi_core
from mfi_core import Baskets, Cancel, Cancelled, ItemError, LimitError, Prunings, Window, mine
from mfi_core.search import workspace
from tests.support import oracle
from tests.support.oracle import get_itemset_counts
from tests.support.quest import generate_quest_batches


def generate_random_baskets(basket_count=400, item_count=60, density=0.7):
    """With the defaults, there are too many maximal itemsets for a search to finish."""
    rng = random.Random(0)
    return [
        [item for item in range(item_count) if rng.random() < density] for _ in range(basket_count)
    ]


def test_doctests_pass():
    names = [module.name for module in pkgutil.walk_packages(mfi_core.__path__, "mfi_core.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) >= 6
    assert sum(result.failed for result in results) == 0


def test_result_is_a_sorted_sequence():
    result = mine([["b", "a"], ["b", "a"], ["é"], ["é"], ["Z"], ["Z"], ["Z"], []], min_count=2)
    assert list(result) == [(("Z",), 3, 0.375), (("a", "b"), 2, 0.25), (("é",), 2, 0.25)]
    assert (result[-1], result[1:2], len(result)) == (result[2], [result[1]], 3)
    assert get_itemset_counts(result.select(min_size=2)) == [(("a", "b"), 2)]
    assert get_itemset_counts(result.select(top=1)) == [(("Z",), 3)]
    assert result.to_pandas().to_dict("records")[1] == {"support": 0.25, "itemsets": {"a", "b"}}
    assert result == list(result)
    assert result != [1, 2, 3]
    assert result != "xyz"
    with pytest.raises(IndexError):
        result[3]


def test_invalid_argument_leaves_window_unchanged():
    window = Window(3)
    window.extend([["a"], ["a"]])
    for method, argument in ((window.evict, 1.0), (window.retain, [True]), (window.snapshot, 0)):
        with pytest.raises((TypeError, ValueError)):
            method(argument)
    window.extend([["a"]])
    assert get_itemset_counts(window.mine(min_count=1, max_mining_time=float("inf"))) == [
        (("a",), 3)
    ]


@pytest.mark.parametrize("support", ["0.07", "7%", 0.07, Decimal("0.07"), np.float64(0.07), "7e-2"])
def test_threshold_arithmetic_is_exact(support):
    assert mine([["a"]] * 100, support).min_count == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_support": 5}, "5% or min_count=5"),
        ({"min_support": 0}, "above 0"),
        ({"min_support": "nan"}, "a share such as"),
        ({"min_count": 0}, "at least 1"),
        ({"max_size": 0}, "max_size must be"),
        ({"min_confidence": 50}, "min_confidence must be"),
        ({"min_lift": -1}, "min_lift must be"),
        ({"rank_by": "best"}, "rank_by must be"),
        ({"target": "best"}, "target must be"),
        ({"algorithm": "apriori"}, "algorithm must be"),
        ({"max_itemsets": -1}, "max_itemsets must be"),
        ({"max_mining_time": 0}, "max_mining_time must be"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_error_names_invalid_option(options, message):
    with pytest.raises(ValueError, match=message):
        mine([["a"]], **options)


def test_basket_can_be_any_iterable():
    baskets = ["tea", ("tea",), {"tea"}, iter(["tea"]), np.array(["tea"]), [1, 1.0, True, "1"]]
    assert Baskets.of(iter(baskets)).tolist() == [["tea"]] * 5 + [["1", "1.0", "true"]]


@pytest.mark.parametrize(
    "invalid_basket", [[["x"]], [{"a": 1}], [b"x"], [float("inf")], ["\ud800"], None, 7]
)
def test_invalid_basket_leaves_window_unchanged(invalid_basket):
    window = Window(2)
    window.extend([["a"], ["a"]])
    with pytest.raises(ItemError):
        window.extend([["b"], invalid_basket])
    assert get_itemset_counts(window.mine(min_count=1)) == [(("a",), 2)]


@pytest.mark.parametrize("options", [{}, {"threads": 3}, {"algorithm": "hmine"}, {"target": "all"}])
def test_max_itemsets_is_exact(options):
    baskets = generate_random_baskets(60, 12)
    itemset_count = len(mine(baskets, min_count=10, **options))
    assert len(mine(baskets, min_count=10, max_itemsets=itemset_count, **options)) == itemset_count
    with pytest.raises(LimitError, match="max-itemsets"):
        mine(baskets, min_count=10, max_itemsets=itemset_count - 1, **options)


@pytest.mark.parametrize("algorithm", ["fpmfi-ds", "hmine"])
def test_timeout_and_cancellation_stop_search(algorithm):
    options = {"min_count": 4, "max_itemsets": None, "algorithm": algorithm}
    with pytest.raises(LimitError, match="max-mining-time"):
        mine(generate_random_baskets(), max_mining_time=0.05, **options)
    cancel = Cancel()
    threading.Timer(0.05, cancel.cancel).start()
    with pytest.raises(Cancelled):
        mine(generate_random_baskets(), cancel=cancel, **options)


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"algorithm": "hmine"}])
def test_search_is_retried_when_workspace_is_too_small(monkeypatch, options):
    monkeypatch.setattr(
        workspace, "_pool", [workspace.Workspace(itemset_capacity=2) for _ in range(2)]
    )
    baskets = [list(map(str, basket)) for basket in generate_random_baskets(300, 90, 0.08)]
    assert get_itemset_counts(mine(baskets, min_count=2, **options)) == oracle.mine_maximal(
        baskets, 2
    )


@pytest.mark.parametrize("pruning", Prunings._fields)
def test_each_pruning_reduces_search_nodes(pruning):
    rng = random.Random(3)
    baskets = [[f"{prefix}{rng.choice('0001')}" for prefix in "abcdef"] for _ in range(200)]
    window = Window(order="lexicographic")
    window.extend([*basket, *(f"z{item}" for item in basket[:3])] for basket in baskets)
    # An infrequent item adds no node, but prevents superset frequency pruning of its tail.
    other_prunings = Prunings(False, pruning == "subset_infrequency", False, False)
    unpruned = window.mine(min_count=20, prunings=other_prunings._replace(**{pruning: False}))
    pruned = window.mine(min_count=20, prunings=other_prunings._replace(**{pruning: True}))
    assert pruned == unpruned
    assert pruned.search_nodes < unpruned.search_nodes


def test_unbounded_stream_of_new_items_uses_constant_memory():
    window = Window(500)
    memory_samples = []
    for first in range(0, 60_000, 200):
        window.extend([[f"item-{n}", f"item-{n + 1}", "bag"] for n in range(first, first + 200)])
        memory_samples.append(window.nbytes)
    assert max(memory_samples[150:]) <= 1.05 * max(memory_samples[:150]) < 500_000
    assert len(window.mine(min_count=2)) == 499


def test_landmark_counts_can_exceed_32_bits():
    window = Window()
    weight = 3 << 40
    items = [f"i{index:02}" for index in range(70)]
    window.extend_distinct(Baskets.of([items, items[:2], ["x"]]), np.array([weight, weight + 1, 5]))
    window.extend([items])
    assert get_itemset_counts(window.mine(min_count=5)) == [(tuple(items), weight + 1), (("x",), 5)]
    assert get_itemset_counts(window.mine("60%")) == [(("i00", "i01"), 2 * weight + 2)]


def test_basket_of_20000_items_is_mined():
    items = sorted(map(str, range(20_000)))
    for algorithm in ("fpmfi-ds", "hmine"):
        result = mine([items, items[::-1], items[1:]], min_count=2, algorithm=algorithm)
        assert get_itemset_counts(result) == [(tuple(items), 2)]


def test_window_matches_oracle_under_drift():
    window = Window(3000)
    window_baskets = []
    for seed in range(3):
        for batch in generate_quest_batches(
            6, 3, 4000, item_count=300, pattern_count=100, seed=seed, batch_size=1000
        ):
            window.extend(batch)
            window_baskets = (window_baskets + batch.tolist())[-3000:]
            assert get_itemset_counts(window.mine(min_count=40)) == oracle.mine_maximal(
                window_baskets, 40
            )


@pytest.mark.parametrize("baskets", [[], [[]], [["a"], ["b"]]])
@pytest.mark.parametrize("partitions", [None, 1, 3])
def test_hmine_without_frequent_items_returns_empty_result(baskets, partitions):
    result = mine(baskets, min_count=2, min_confidence=1, partitions=partitions)
    assert (list(result), result.rules, result.basket_count) == ([], [], len(baskets))


def test_memory_error_suggests_a_budget():
    with pytest.raises(LimitError, match=r"raise memory \(--memory\) to \dMB"):
        mine([[item] for item in range(5000)], min_count=1, target="all", memory=10_000)


def test_projection_rejects_lower_min_count():
    projection = mfi_core.project(Baskets.of([["a", "b"], ["a"], ["a"]]), 2)
    assert get_itemset_counts(mfi_core.mine_maximal(projection.with_min_count(3))) == [(("a",), 3)]
    with pytest.raises(ValueError, match="made at min_count 2"):
        projection.with_min_count(1)


@pytest.mark.parametrize(
    ("labels", "starts", "items", "message"),
    [
        ("ab", [0, 2], [0, 2], "no label"),
        ("ab", [0, 2], [0, -1], "no label"),
        ("ab", [0, 1], [1 << 32], "no label"),
        ("ab", [0, 3], [0, 1], "starts must rise"),
        ("ab", [0, 9, 2], [0, 1], "starts must rise"),
        ("ab", [], [], "starts must rise"),
        ("ab", [0, 1], [0.5], "array of integers"),
        ("aa", [0, 1], [0], "label is repeated"),
    ],
)
def test_baskets_reject_inconsistent_arrays(labels, starts, items, message):
    with pytest.raises(ValueError, match=message):
        Baskets(mfi_core.StringArray.of(list(labels)), np.array(starts), np.array(items))


def test_baskets_from_arrays_drop_duplicate_items():
    baskets = Baskets(mfi_core.StringArray.of(["a", "b"]), np.array([0, 3, 3]), np.array([1, 1, 0]))
    assert baskets.tolist() == [["b", "a"], []]


def test_window_copy_is_independent():
    window = Window(3)
    window.extend([["a"], ["a"]])
    copy.copy(window).extend([["b"]] * 2)
    assert get_itemset_counts(window.mine(min_count=1)) == [(("a",), 2)]


def test_small_slide_deduplicates_items_of_long_basket():
    window = Window(100)
    items = [f"{index}" for index in range(5000)]
    window.extend([["tea"]] * 50)
    window.extend([[*items, None, *items[::-1]], ["7", "7", "tea"]])
    assert sorted(map(sorted, window.get_baskets())) == [
        sorted(items),
        ["7", "tea"],
        *[["tea"]] * 50,
    ]
