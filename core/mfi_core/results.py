"""The result of mining, and its derivation from all frequent itemsets for a query."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy import pandas

from mfi_core.arrays import CsrArray, Int64Array
from mfi_core.baskets import Baskets
from mfi_core.dictionary import ItemDictionary, StringArray
from mfi_core.formatting import (
    LazySequence,
    decode_itemsets,
    find_top_candidates,
    measure_item_lists,
    serialize_itemsets,
    sort_labels,
)
from mfi_core.items import compile_globs
from mfi_core.lattice import RuleFilter, build_lattice, generate_rules, mark_closed_or_maximal
from mfi_core.query import Query, resolve_size_limit
from mfi_core.rules import RuleArrays, Rules, Suggestion
from mfi_core.search.limits import Limits
from mfi_core.search.support_counting import ItemsetCounter
from mfi_core.thresholds import parse_share

_JSON_OVERHEAD_BYTES = 80
"""An upper bound on the field names, count and support of an itemset in JSON."""


class Itemset(NamedTuple):
    items: tuple[str, ...]
    count: int  # type: ignore[assignment]
    support: float


class ItemsetArrays(NamedTuple):
    """Itemsets in columns: one CSR row of ids into `labels` per itemset, and its count."""

    labels: StringArray
    itemsets: CsrArray
    counts: Int64Array


class Itemsets(LazySequence[Itemset]):
    """Itemsets by descending count, then by their sorted items. They are sorted on first access."""

    rules: Rules | None = None
    """The association rules, if the query requested them."""
    max_size: int | None = None
    partitions: int = 1
    third_scan_share: float = 0.0
    """For H-mine in partitions: the fraction of locally frequent patterns that needed scan 3."""

    def __init__(
        self,
        labels: StringArray,
        itemsets: CsrArray,
        counts: Int64Array,
        basket_count: int,
        min_count: int,
        search_nodes: int = 0,
    ) -> None:
        self.arrays = ItemsetArrays(labels, itemsets, counts)
        self.basket_count = basket_count
        self.min_count = min_count
        self.search_nodes = search_nodes
        self.total = len(counts)
        """The number of itemsets before any `select`."""

    def __len__(self) -> int:
        return len(self.arrays.counts)

    def __repr__(self) -> str:
        return (
            f"<{len(self):,} itemsets of {self.basket_count:,} baskets "
            f"at min_count {self.min_count}>"
        )

    @property
    def sizes(self) -> Int64Array:
        """The number of items in each itemset, in unspecified order."""
        return self.arrays.itemsets.sizes

    def select(self, min_size: int = 1, top: int | None = None) -> Itemsets:
        """Returns the first `top` itemsets, and rules, that have at least `min_size` items."""
        if min_size <= 1 and top is None:
            return self
        labels, itemsets, counts = self.arrays
        rows = find_top_candidates(itemsets.sizes, counts, min_size, top)
        candidates = Baskets.from_arrays_unchecked(labels, *itemsets).take(rows)
        labels, itemsets, counts = _sort_itemsets(candidates.labels, candidates.rows, counts[rows])
        rows = np.arange(len(rows))[:top]
        selection = Itemsets(
            labels,
            itemsets.take(rows),
            counts[rows],
            self.basket_count,
            self.min_count,
            self.search_nodes,
        )
        selection.sorted_arrays = selection.arrays
        selection.total = self.total
        selection.max_size = self.max_size
        selection.rules = None if self.rules is None else self.rules.select(min_size, top)
        return selection

    def suggest(self, cart: Iterable[object], top: int | None = None) -> list[Suggestion]:
        """Returns up to `top` distinct items that are not in `cart`, by descending confidence."""
        if self.rules is None:
            raise ValueError("suggestions come from rules: mine with min_confidence, such as '30%'")
        return self.rules.suggest(cart, top)

    def count_supersets(self, subsets: Baskets, size: int | None = None) -> Int64Array:
        """Returns, for each of `subsets`, the number of itemsets that contain it.

        With `size`, only the itemsets of exactly that many items are counted.
        """
        if not subsets.sizes.all():
            raise ValueError("subsets must not contain an empty itemset")
        labels, itemsets, _ = self.arrays
        id_map = ItemDictionary.of(labels).find(subsets.labels.utf8)
        counter = ItemsetCounter(CsrArray(subsets.starts, id_map[subsets.items]), len(labels))
        if size is not None:
            itemsets = itemsets.take(np.flatnonzero(itemsets.sizes == size))
        return counter.count(itemsets)

    def to_json(self) -> tuple[bytes, Int64Array]:
        """Returns each itemset as a JSON object followed by a comma, and the objects' offsets."""
        return serialize_itemsets(*self.sorted_arrays, self.basket_count)

    def estimate_json_sizes(self) -> Int64Array:
        """Returns each itemset's size in `to_json` plus 0 to 50 bytes, in unspecified order."""
        labels, itemsets, _ = self.arrays
        return measure_item_lists(labels, itemsets) + _JSON_OVERHEAD_BYTES

    def to_pandas(self) -> pandas.DataFrame:
        """Returns a frame with mlxtend's columns, `support` and `itemsets`. Requires pandas.

        mlxtend's `association_rules` needs all frequent itemsets, so mine with `target="all"` for
        it. `mine(..., min_confidence=...).rules.to_pandas()` returns its result directly.
        """
        itemsets = pandas.Series([frozenset(itemset.items) for itemset in self], dtype=object)
        support = self.sorted_arrays.counts / max(1, self.basket_count)
        return pandas.DataFrame({"support": support, "itemsets": itemsets})

    @cached_property
    def sorted_arrays(self) -> ItemsetArrays:
        """The arrays in result order. They replace the unsorted ones, which frees their memory."""
        self.arrays = _sort_itemsets(*self.arrays)
        return self.arrays

    @cached_property
    def _labels(self) -> list[str]:
        """The labels of the sorted arrays, as Python strings."""
        return self.sorted_arrays.labels.tolist()

    def _build_elements(self, rows: Int64Array) -> list[Itemset]:
        items = decode_itemsets(self.sorted_arrays.itemsets.take(rows), self._labels)
        counts = self.sorted_arrays.counts[rows]
        supports = counts / max(1, self.basket_count)
        return list(map(Itemset, items, counts.tolist(), supports.tolist(), strict=False))


def _sort_itemsets(labels: StringArray, itemsets: CsrArray, counts: Int64Array) -> ItemsetArrays:
    labels, itemsets = sort_labels(labels, itemsets)
    order = itemsets.argsort(counts.max(initial=0) - counts)
    return ItemsetArrays(labels, itemsets.take(order), counts[order])


def apply_query(frequent: Itemsets, query: Query, limits: Limits, min_count: int = 0) -> Itemsets:
    """Returns the target and the rules of `query`.

    `frequent` must contain all frequent itemsets within `query.max_size`. A `min_count` above its
    own raises the threshold.
    """
    labels, itemsets, counts = frequent.arrays
    basket_count = frequent.basket_count
    result = frequent
    if min_count > frequent.min_count:
        rows = np.flatnonzero(counts >= min_count)
        itemsets = itemsets.take(rows)
        counts = counts[rows]
        result = Itemsets(labels, itemsets, counts, basket_count, min_count)
    min_count = result.min_count
    if query.target != "all" or query.has_rules:
        lattice = build_lattice(itemsets, counts, len(labels))
    if query.target != "all":
        rows = np.flatnonzero(mark_closed_or_maximal(lattice, query.target == "closed"))
        result = Itemsets(
            labels,
            itemsets.take(rows),
            counts[rows],
            basket_count,
            min_count,
            frequent.search_nodes,
        )
    if len(result) > limits.itemset_limit:
        raise limits.build_count_error(min_count)
    if query.has_rules:
        rule_filter = _build_rule_filter(query, labels)
        rules = generate_rules(lattice, basket_count, rule_filter, limits, min_count)
        unions, antecedents, consequents = rules.T
        arrays = RuleArrays(labels, itemsets, counts, antecedents, consequents, counts[unions])
        result.rules = Rules(arrays, basket_count, query.rank_by or "confidence")
    result.max_size = query.max_size
    return result


def _build_rule_filter(query: Query, labels: StringArray) -> RuleFilter:
    consequent_mask = np.ones(len(labels), np.bool_)
    if query.consequent is not None:
        pattern = compile_globs(query.consequent)
        consequent_mask[:] = list(map(bool, map(pattern.match, labels.tolist())))
    return RuleFilter(
        0.0 if query.min_confidence is None else float(parse_share(query.min_confidence)),
        float(query.min_lift or 0),
        consequent_mask,
        resolve_size_limit(query.max_consequent),
    )
