"""Rules and `max_size`. test_compiled.py runs this file with bounds checking on."""

import json
import math
import random
import threading
from fractions import Fraction
from itertools import product

import pytest

from mfi_core import Baskets, Cancel, Cancelled, LimitError, Window, mine, recount
from tests.support import oracle
from tests.support.baskets import generate_short_baskets
from tests.support.oracle import get_itemset_counts

BREAKFAST_BASKETS = [["bread", "butter"]] * 96 + [["bread", "butter", "caviar"]] + [["tea"]] * 3


def generate_dense_baskets(rng, basket_count, item_count):
    supports = [rng.choice([0.2, 0.6, 0.9, 1]) for _ in range(item_count)]
    return [
        [f"i{item}" for item, support in enumerate(supports) if rng.random() < support]
        for _ in range(basket_count)
    ]


def generate_baskets(rng):
    if rng.random() < 0.3:
        return generate_dense_baskets(rng, rng.randint(1, 60), 7)
    return generate_short_baskets(rng, rng.randint(1, 250), rng.choice([4, 30, 64, 65, 200]))


@pytest.mark.parametrize("target", ["maximal", "closed", "all"])
@pytest.mark.parametrize("max_size", [1, 2, 3, 4, 50])
def test_max_size_matches_oracle(max_size, target):
    rng = random.Random(f"{max_size} {target}")
    for partitions, dense_switch in product((None, None, 3, 40), (True, False)):
        baskets = generate_baskets(rng)
        min_count = rng.randint(1, 5)
        options = {"target": target, "partitions": partitions, "dense_switch": dense_switch}
        result = mine(baskets, min_count=min_count, max_size=max_size, **options)
        assert get_itemset_counts(result) == oracle.mine_itemsets(
            baskets, min_count, target, max_size
        )
        assert recount(result, Baskets.of(baskets), target) is None


@pytest.mark.parametrize("item_count", [60, 300])
@pytest.mark.parametrize("options", [{}, {"partitions": 2}, {"partitions": 2, "memory": 1 << 20}])
def test_max_size_avoids_exponential_search(item_count, options):
    baskets = [list(range(item_count))] * 3
    result = mine(baskets, min_count=3, max_size=2, target="all", **options)
    assert len(result) == item_count + math.comb(item_count, 2)
    assert result.search_nodes <= item_count


def test_max_size_above_all_itemsets_has_no_effect():
    baskets = [list(range(40))] * 2
    assert mine(baskets, max_size=40, max_itemsets=1000) == mine(baskets)
    with pytest.raises(LimitError, match="more than 1,000 itemsets"):
        mine(baskets, max_size=39, max_itemsets=1000)


@pytest.mark.parametrize("seed", range(60))
def test_filtered_rules_match_oracle(seed):
    rng = random.Random(seed)
    baskets = generate_baskets(rng)
    min_count = rng.randint(2, 6)
    filters = {
        "max_size": rng.choice([None, None, 2, 3]),
        "min_confidence": rng.choice([None, Fraction(1, 3), Fraction(7, 10), 1]),
        "min_lift": rng.choice([None, None, 1, 2.5]),
        "consequent": rng.choice([None, None, ["i1*"], ["*[0-4]", "i7*"]]),
        "max_consequent": rng.choice([None, 1, 2]),
        "rank_by": rng.choice(["confidence", "lift", "count"]),
    }
    filters["min_confidence"] = filters["min_confidence"] or (0.01 if seed % 2 else None)
    filters["max_consequent"] = filters["max_consequent"] or (None if seed % 2 else 9)
    target = rng.choice(["maximal", "closed", "all"])
    partitions = rng.choice([None, 3])
    result = mine(baskets, min_count=min_count, target=target, partitions=partitions, **filters)
    assert get_itemset_counts(result) == oracle.mine_itemsets(
        baskets, min_count, target, filters["max_size"]
    )
    expected = oracle.mine_rules(baskets, min_count, **filters)
    assert list(result.rules) == expected
    json_rules = json.loads(b"[%b]" % result.rules.to_json()[0][:-1])
    assert oracle.get_rule_tuples({"rules": json_rules}) == expected
    min_size = rng.randint(1, 3)
    top = rng.choice([None, 0, 1, 7])
    selected_rules = result.select(min_size, top).rules
    assert (
        list(selected_rules)
        == [rule for rule in expected if len(rule[0] + rule[1]) >= min_size][:top]
    )
    assert selected_rules.total == len(expected)
    for cart in rng.choices(baskets, k=3):
        assert result.suggest(cart, top) == oracle.suggest_items(expected, cart)[:top]


def test_rules_include_non_maximal_itemsets():
    result = mine(BREAKFAST_BASKETS, min_count=1, min_confidence="90%")
    assert (("bread",), ("butter",), 97, 0.97, 1.0, 100 / 97) in result.rules
    assert result.suggest([" bread", "unknown item"]) == [("butter", ("bread",), 97, 1.0, 100 / 97)]
    assert result.suggest("bread") == result.suggest(["bread"])
    assert result.suggest([]) == result.suggest(["bread", "butter"]) == []
    assert [rule.consequent for rule in mine(BREAKFAST_BASKETS, consequent="bu*").rules] == [
        ("butter",)
    ]
    with pytest.raises(ValueError, match="min_confidence"):
        mine(BREAKFAST_BASKETS).suggest(["bread"])


def test_rules_frame_has_mlxtend_metrics():
    baskets = [["a", "b"]] * 3 + [["a"]] + [["c"]] * 4
    exact_rule, approximate_rule = (
        mine(baskets, min_confidence=0.5).rules.to_pandas().to_dict("records")
    )
    assert (exact_rule["antecedents"], exact_rule["conviction"]) == ({"b"}, math.inf)
    assert approximate_rule == {
        "antecedents": {"a"},
        "consequents": {"b"},
        "antecedent support": 0.5,
        "consequent support": 0.375,
        "support": 0.375,
        "confidence": 0.75,
        "lift": 2.0,
        "representativity": 1.0,
        "leverage": 0.1875,
        "conviction": 2.5,
        "zhangs_metric": 1.0,
        "jaccard": 0.75,
        "certainty": 0.6,
        "kulczynski": 0.875,
    }


@pytest.mark.parametrize("baskets", [[], [[]], [["a"], ["a"]]])
def test_result_without_rules_has_empty_sequence(baskets):
    result = mine(baskets, min_confidence=0.5)
    assert (result.rules, result.suggest(["a"]), result.select(2, 1).rules) == ([], [], [])
    assert (result.rules.to_json()[0], result.rules.to_pandas().shape) == (b"", (0, 14))


def test_max_itemsets_is_exact_for_rules():
    baskets = [list(range(7))] * 2
    assert len(mine(baskets, min_confidence=1, max_itemsets=1932).rules) == 3**7 - 2**8 + 1
    with pytest.raises(LimitError, match="more than 1,931 rules"):
        mine(baskets, min_confidence=1, max_itemsets=1931)


def test_rule_generation_obeys_time_limit_and_cancellation():
    """Ten billion candidate rules are tested, and none reaches `min_lift`."""
    window = Window()
    cancel = Cancel()
    window.extend([list(range(21))])
    options = {"min_count": 1, "min_lift": 2, "max_itemsets": None}
    with pytest.raises(LimitError, match="max_mining_time"):
        window.mine(**options, max_mining_time=0.5)
    threading.Timer(0.7, cancel.cancel).start()
    with pytest.raises(Cancelled):
        window.mine(**options, cancel=cancel)


@pytest.mark.parametrize(
    ("basket_count", "options", "min_count"),
    [
        (3, {}, 2),
        (201, {}, 3),
        (3, {"min_support": "1%"}, 1),
        (3, {"min_count": 1}, 1),
        (100, {"min_support": "5%", "min_count": 3}, 5),
        (100, {"min_support": "5%", "min_count": 9}, 9),
    ],
)
def test_threshold_is_maximum_of_both_options_and_at_least_two_by_default(
    basket_count, options, min_count
):
    assert mine([["a"]] * basket_count, **options).min_count == min_count
