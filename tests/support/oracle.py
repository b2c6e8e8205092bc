"""Naive mining with Python sets. It shares nothing with the code under test.

An itemset is a sorted tuple. A result is a list of `(itemset, count)`, by descending count and
then by items.
"""

from fnmatch import fnmatchcase
from fractions import Fraction
from itertools import combinations


def _build_tidsets(baskets):
    """Returns, for each item, a bitmask of the indices of the baskets that contain it."""
    tidsets = {}
    for index, basket in enumerate(baskets):
        for item in basket:
            tidsets[item] = tidsets.get(item, 0) | 1 << index
    return tidsets


def count_frequent(baskets, min_count):
    """Returns a dictionary of every frequent itemset's count."""
    counts = {}

    def extend_prefix(prefix, candidates):
        frequent = [
            (item, tidset) for item, tidset in candidates if tidset.bit_count() >= min_count
        ]
        for index, (item, tidset) in enumerate(frequent):
            itemset = (*prefix, item)
            counts[itemset] = tidset.bit_count()
            extensions = (
                (other_item, tidset & other_tidset)
                for other_item, other_tidset in frequent[index + 1 :]
            )
            extend_prefix(itemset, extensions)

    extend_prefix((), sorted(_build_tidsets(baskets).items()))
    return counts


def mine_itemsets(baskets, min_count, target, max_size=None):
    """Returns the frequent itemsets of at most `max_size` items that `target` selects.

    "maximal" drops those with a frequent superset, "closed" those with a superset of the same
    count, and "all" none.
    """
    counts = {
        itemset: count
        for itemset, count in count_frequent(baskets, min_count).items()
        if len(itemset) <= (max_size or len(itemset))
    }
    selected = dict(counts)
    if target != "all":
        for itemset, count in counts.items():
            for subset in combinations(itemset, len(itemset) - 1):
                if subset and (target == "maximal" or counts[subset] == count):
                    selected.pop(subset, None)
    return _sort_by_count(selected)


def mine_by_intersection(baskets, min_count, target="maximal"):
    """Returns the closed or maximal itemsets. Fast for few baskets, however long they are.

    The closed itemsets are exactly the intersections of baskets.
    """
    baskets = [frozenset(basket) for basket in baskets]
    closed = set()
    for basket in baskets:
        closed |= {basket} | {basket & itemset for itemset in closed}
    counts = {items: sum(items <= basket for basket in baskets) for items in closed if items}
    counts = {items: count for items, count in counts.items() if count >= min_count}
    if target == "maximal":
        counts = {
            items: count
            for items, count in counts.items()
            if not any(items < other for other in counts)
        }
    return _sort_by_count({tuple(sorted(items)): count for items, count in counts.items()})


def mine_maximal(baskets, min_count):
    return mine_itemsets(baskets, min_count, "maximal")


def mine_rules(
    baskets,
    min_count,
    min_confidence=None,
    min_lift=None,
    consequent=None,
    max_consequent=None,
    max_size=None,
    rank_by="confidence",
):
    """Returns ranked `(antecedent, consequent, count, support, confidence, lift)` tuples.

    The parameter `consequent` is a list of globs, as in `mine`.
    """
    counts = count_frequent(baskets, min_count)
    globs = consequent or "*"
    selected = []
    for itemset, count in mine_itemsets(baskets, min_count, "all", max_size):
        for size in range(1, len(itemset)):
            for right_side in combinations(itemset, size):
                left_side = tuple(item for item in itemset if item not in right_side)
                confidence = Fraction(count, counts[left_side])
                lift = confidence * len(baskets) / counts[right_side]
                if (
                    confidence >= Fraction(str(min_confidence or 0))
                    and lift >= Fraction(str(min_lift or 0))
                    and size <= (max_consequent or size)
                    and all(any(fnmatchcase(item, glob) for glob in globs) for item in right_side)
                ):
                    support = count / len(baskets)
                    rule = left_side, right_side, count, support, float(confidence), float(lift)
                    selected.append(rule)
    rank_index, tie_index = {"count": (2, 4), "confidence": (4, 2), "lift": (5, 2)}[rank_by]
    return sorted(selected, key=lambda rule: (-rule[rank_index], -rule[tie_index], rule[:2]))


def get_rule_tuples(record):
    """Returns a result record's rules in the form that `rules` returns."""
    return [
        (tuple(antecedent), tuple(consequent), *measures)
        for antecedent, consequent, *measures in map(dict.values, record["rules"])
    ]


def suggest_items(all_rules, cart):
    """Returns `(item, antecedent, count, confidence, lift)` of each new item's best rule."""
    best_by_item = {}
    for antecedent, consequent, count, _, confidence, lift in sorted(
        all_rules, key=lambda rule: (-rule[4], -rule[2], -rule[5], len(rule[0]), rule[:2])
    ):
        item = consequent[0]
        if set(antecedent) <= set(cart) and len(consequent) == 1 and item not in cart:
            best_by_item.setdefault(item, (item, antecedent, count, confidence, lift))
    return list(best_by_item.values())


def assert_trend_event_valid(event, window, baseline, min_count):
    """Asserts that both counts are exact, and that they meet the definition of the event type."""
    items = set(event["items"])
    count = sum(items <= set(basket) for basket in window)
    baseline_count = sum(items <= set(basket) for basket in baseline)
    support = count / max(1, len(window))
    baseline_support = baseline_count / max(1, len(baseline))
    assert event["count"] == count
    assert event["support"] == support
    assert event["baseline_count"] == baseline_count
    assert event["baseline_support"] == baseline_support
    assert {
        "new": count >= min_count > baseline_count and support > baseline_support,
        "rising": min(count, baseline_count) >= min_count and support > baseline_support,
        "falling": baseline_count >= min_count and support < baseline_support,
        "ended": count < min_count,
    }[event["event"]]


def _sort_by_count(counts):
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))


def get_itemset_counts(result):
    """Returns the itemsets of a library result or a result record as `(itemset, count)` pairs."""
    if isinstance(result, dict):
        return [(tuple(itemset["items"]), itemset["count"]) for itemset in result["itemsets"]]
    return [(itemset.items, itemset.count) for itemset in result]
