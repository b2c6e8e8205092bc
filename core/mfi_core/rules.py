"""Association rules, and the items that they suggest for a cart."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy import pandas

from mfi_core.arrays import (
    Array,
    CsrArray,
    Int64Array,
    UInt32Array,
    invert_indices,
    starts_from_sizes,
)
from mfi_core.baskets import Baskets
from mfi_core.dictionary import StringArray
from mfi_core.formatting import (
    LazySequence,
    decode_itemsets,
    find_top_candidates,
    measure_item_lists,
    serialize_rules,
    sort_labels,
)
from mfi_core.items import normalize_item
from mfi_core.jit.kernel import kernel_with_gil
from mfi_core.query import RANKINGS, Rank, validate_top

_JSON_OVERHEAD_BYTES = 160
"""An upper bound on the field names and metrics of a rule in JSON."""
_IN_CART = -1


class Rule(NamedTuple):
    antecedent: tuple[str, ...]
    consequent: tuple[str, ...]
    count: int  # type: ignore[assignment]
    support: float
    confidence: float
    lift: float


class Suggestion(NamedTuple):
    item: str
    because: tuple[str, ...]
    """The antecedent of the rule that suggests `item`. It is a subset of the cart."""
    count: int  # type: ignore[assignment]
    confidence: float
    lift: float


class RuleArrays(NamedTuple):
    """Rules in columns. `antecedents` and `consequents` are indices into `itemsets`."""

    labels: StringArray
    itemsets: CsrArray
    itemset_counts: Int64Array
    antecedents: Array
    consequents: Array
    counts: Int64Array

    def take(self, rows: Int64Array | slice) -> RuleArrays:
        return self._replace(
            antecedents=self.antecedents[rows],
            consequents=self.consequents[rows],
            counts=self.counts[rows],
        )

    def compute_metrics(self, basket_count: int) -> dict[str, Array]:
        """Returns the numeric fields of `Rule`, in its order."""
        antecedent_counts = self.itemset_counts[self.antecedents]
        consequent_counts = self.itemset_counts[self.consequents]
        counts = self.counts.astype(np.float64)
        count_products = antecedent_counts.astype(np.float64) * consequent_counts
        return {
            "count": self.counts,
            "support": counts / max(1, basket_count),
            "confidence": counts / antecedent_counts,
            "lift": counts * basket_count / count_products,
        }

    def sort_itemsets(self) -> RuleArrays:
        """Returns the same rules over only the itemsets that they use, sorted by their labels."""
        is_used = np.zeros(len(self.itemset_counts), np.bool_)
        is_used[self.antecedents] = True
        is_used[self.consequents] = True
        rows = np.flatnonzero(is_used)
        used = Baskets.from_arrays_unchecked(self.labels, *self.itemsets).take(rows)
        labels, itemsets = sort_labels(used.labels, used.rows)
        order = itemsets.argsort(np.zeros(len(rows), np.int64))
        new_indices = invert_indices(rows[order], len(is_used))
        return RuleArrays(
            labels,
            itemsets.take(order),
            self.itemset_counts[rows[order]],
            new_indices[self.antecedents],
            new_indices[self.consequents],
            self.counts,
        )


class Rules(LazySequence[Rule]):
    """Rules by descending `rank_by`, then by their items. They are sorted on first access."""

    def __init__(self, arrays: RuleArrays, basket_count: int, rank_by: Rank) -> None:
        self._arrays = arrays
        self.basket_count = basket_count
        self.rank_by = rank_by
        self.total = len(arrays.counts)
        """The number of rules before any `select`."""

    def __len__(self) -> int:
        return len(self._arrays.counts)

    def __repr__(self) -> str:
        return f"<{len(self):,} rules of {self.basket_count:,} baskets, by {self.rank_by}>"

    def select(self, min_size: int = 1, top: int | None = None) -> Rules:
        """Returns the first `top` rules with at least `min_size` items on both sides together."""
        arrays = self._arrays
        itemset_sizes = arrays.itemsets.sizes
        sizes = itemset_sizes[arrays.antecedents] + itemset_sizes[arrays.consequents]
        scores = arrays.compute_metrics(self.basket_count)[self.rank_by]
        rows = find_top_candidates(sizes, scores, min_size, top)
        candidates = Rules(arrays.take(rows), self.basket_count, self.rank_by)._sorted_arrays
        selection = Rules(candidates.take(slice(top)), self.basket_count, self.rank_by)
        selection._sorted_arrays = selection._arrays
        selection.total = self.total
        return selection

    def suggest(self, cart: Iterable[object], top: int | None = None) -> list[Suggestion]:
        """Returns up to `top` distinct items that are not in `cart`, by descending confidence."""
        rows = self._suggester.find_best_rules(cart, top)
        return [
            Suggestion(rule.consequent[0], rule.antecedent, rule.count, rule.confidence, rule.lift)
            for rule in self._build_elements(rows)
        ]

    def estimate_json_sizes(self) -> Int64Array:
        """Returns each rule's size in `to_json` plus 0 to 90 bytes, in unspecified order."""
        arrays = self._arrays
        list_sizes = measure_item_lists(arrays.labels, arrays.itemsets)
        sizes: Int64Array = list_sizes[arrays.antecedents] + list_sizes[arrays.consequents]
        return sizes + _JSON_OVERHEAD_BYTES

    def to_json(self) -> tuple[bytes, Int64Array]:
        """Returns each rule as a JSON object followed by a comma, and the objects' offsets."""
        arrays = self._sorted_arrays
        metrics = arrays.compute_metrics(self.basket_count)
        return serialize_rules(
            arrays.labels, arrays.itemsets, arrays.antecedents, arrays.consequents, metrics
        )

    def to_pandas(self) -> pandas.DataFrame:
        """Returns a frame with the columns of mlxtend's `association_rules`. Requires pandas."""
        arrays = self._sorted_arrays
        metrics = arrays.compute_metrics(self.basket_count)
        label_tuples = decode_itemsets(arrays.itemsets, self._labels)
        itemsets = np.fromiter(map(frozenset, label_tuples), object)
        antecedent_support = arrays.itemset_counts[arrays.antecedents] / max(1, self.basket_count)
        consequent_support = arrays.itemset_counts[arrays.consequents] / max(1, self.basket_count)
        support = metrics["support"]
        confidence = metrics["confidence"]
        leverage = support - antecedent_support * consequent_support
        zhang_denominator = np.maximum(
            support * (1 - antecedent_support), antecedent_support * (consequent_support - support)
        )
        return pandas.DataFrame(
            {
                "antecedents": itemsets[arrays.antecedents],
                "consequents": itemsets[arrays.consequents],
                "antecedent support": antecedent_support,
                "consequent support": consequent_support,
                "support": support,
                "confidence": confidence,
                "lift": metrics["lift"],
                "representativity": np.ones(len(self)),
                "leverage": leverage,
                "conviction": _divide_or_default(1 - consequent_support, 1 - confidence, np.inf),
                "zhangs_metric": _divide_or_default(leverage, zhang_denominator, 0),
                "jaccard": support / (antecedent_support + consequent_support - support),
                "certainty": _divide_or_default(
                    confidence - consequent_support, 1 - consequent_support, 0
                ),
                "kulczynski": (confidence + support / consequent_support) / 2,
            }
        )

    @cached_property
    def _sorted_arrays(self) -> RuleArrays:
        arrays = self._arrays.sort_itemsets()
        metrics = arrays.compute_metrics(self.basket_count)
        order = np.argsort(arrays.antecedents.astype(np.int64) << 32 | arrays.consequents)
        for name in reversed(RANKINGS[self.rank_by]):
            order = order[_argsort_descending(metrics[name][order])]
        self._arrays = arrays.take(order)
        return self._arrays

    @cached_property
    def _labels(self) -> list[str]:
        return self._sorted_arrays.labels.tolist()

    @cached_property
    def _suggester(self) -> Suggester:
        arrays = self._sorted_arrays
        item_ids = {label: item_id for item_id, label in enumerate(self._labels)}
        metrics = arrays.compute_metrics(self.basket_count)
        return Suggester(item_ids, arrays.itemsets, arrays.antecedents, arrays.consequents, metrics)

    def _build_elements(self, rows: Int64Array) -> list[Rule]:
        arrays = self._sorted_arrays.take(rows)
        sides = (
            decode_itemsets(arrays.itemsets.take(indices.astype(np.int64)), self._labels)
            for indices in (arrays.antecedents, arrays.consequents)
        )
        metrics = (values.tolist() for values in arrays.compute_metrics(self.basket_count).values())
        return list(map(Rule, *sides, *metrics, strict=True))


def _argsort_descending(values: Array) -> Int64Array:
    """A stable sort by dense rank. Ranks usually fit 16 bits, which numpy sorts in linear time."""
    distinct_values, ranks = np.unique(-values, return_inverse=True)
    return np.argsort(ranks.astype(np.min_scalar_type(len(distinct_values))), kind="stable")


def _divide_or_default(numerators: Array, denominators: Array, default: float) -> Array:
    """Returns the quotients, with `default` where the denominator is 0."""
    quotients = np.full(len(numerators), float(default))
    np.divide(numerators, denominators, out=quotients, where=denominators != 0)
    return quotients


class _RuleIndex(NamedTuple):
    """An inverted index of the rules with a one-item consequent. A rule's id is its rank."""

    starts: Int64Array
    ranks: Int64Array
    """With `starts`, one CSR row per item: the rules in whose antecedent it is the rarest item,
    counted over all antecedents."""
    antecedent_items: UInt32Array
    """Row k holds each antecedent's k-th item, or else a padding id that is in every cart."""
    consequent_items: UInt32Array


class Suggester:
    """Finds the best rules for a cart, at a cost that depends on the cart, not on the rule count.

    Rule `i` is `itemsets[antecedents[i]]` -> `itemsets[consequents[i]]`. `item_ids` maps labels to
    ids, and `metrics` has the columns "confidence", "count" and "lift". Rules with equal metrics
    must be ordered by their items.
    """

    def __init__(
        self,
        item_ids: Mapping[str, int],
        itemsets: CsrArray,
        antecedents: Array,
        consequents: Array,
        metrics: Mapping[str, Array],
    ) -> None:
        self._item_ids = item_ids
        padding_id = len(item_ids)
        itemset_sizes = itemsets.sizes
        rules = np.flatnonzero(itemset_sizes[consequents] == 1)
        antecedent_sizes = itemset_sizes[antecedents[rules]]
        # Ties in confidence go to the higher count, the higher lift, then the shorter antecedent.
        metric_keys = [-metrics[name][rules] for name in ("lift", "count", "confidence")]
        order = np.lexsort([antecedent_sizes, *metric_keys])
        self._rules_by_rank = rules[order]
        antecedent_sizes = antecedent_sizes[order]

        consequent_starts = itemsets.starts[consequents[self._rules_by_rank]]
        consequent_items = itemsets.values[consequent_starts].astype(np.uint32)
        antecedent_starts = itemsets.starts[antecedents[self._rules_by_rank]]
        max_size = antecedent_sizes.max(initial=1)
        antecedent_items = np.full((max_size, len(order)), padding_id, np.uint32)
        for position, row in enumerate(antecedent_items):
            has_item = antecedent_sizes > position
            row[has_item] = itemsets.values[antecedent_starts[has_item] + position]
        if max(antecedent_items.max(initial=0), consequent_items.max(initial=0)) > padding_id:
            raise ValueError("itemsets contains an id that is not in item_ids")

        rule_counts = np.bincount(antecedent_items.ravel(), minlength=padding_id + 1)
        rule_counts[padding_id] = antecedent_items.size + 1
        rarest_positions = rule_counts[antecedent_items].argmin(0)
        rarest_items = antecedent_items[rarest_positions, np.arange(len(order))]
        self._index = _RuleIndex(
            starts_from_sizes(np.bincount(rarest_items, minlength=padding_id)),
            np.argsort(rarest_items, kind="stable"),
            antecedent_items,
            consequent_items,
        )
        # Loads the kernel now, so that the first request does not wait for it.
        self.find_best_rules([])

    def find_best_rules(self, cart: Iterable[object], top: int | None = None) -> Int64Array:
        """Returns the index of the best rule for each item that is not in `cart`, best first."""
        labels = filter(None, map(normalize_item, [cart] if isinstance(cart, str) else cart))
        cart_ids = list({self._item_ids[label] for label in labels if label in self._item_ids})
        ranks = _find_best_ranks(np.array(cart_ids, np.int64), self._index)
        ranks.sort()
        rules: Int64Array = self._rules_by_rank[ranks[: validate_top(top)]]
        return rules


@kernel_with_gil
def _find_best_ranks(cart: Int64Array, index: _RuleIndex) -> Int64Array:
    """Returns, per suggested item, the lowest rank of a rule whose antecedent is in `cart`."""
    starts, ranks, antecedent_items, consequent_items = index
    # By item: `_IN_CART`, or the 1-based position of its rule in `best_ranks`, or 0 if it has none.
    positions = np.zeros(len(starts), np.int32)
    best_ranks = np.empty(len(starts), np.int64)
    size = 0
    positions[-1] = _IN_CART
    for item in cart:
        if not 0 <= item < len(starts) - 1:
            raise IndexError("item id out of range")
        positions[item] = _IN_CART
    for item in cart:
        for rank in ranks[starts[item] : starts[item + 1]]:
            position = positions[consequent_items[rank]]
            is_applicable = position != _IN_CART
            for row in range(len(antecedent_items)):
                is_applicable = is_applicable and positions[antecedent_items[row, rank]] == _IN_CART
            if is_applicable and position:
                best_ranks[position - 1] = min(best_ranks[position - 1], rank)
            elif is_applicable:
                best_ranks[size] = rank
                size = size + 1
                positions[consequent_items[rank]] = size
    return best_ranks[:size]
