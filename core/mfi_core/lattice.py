"""The lattice of all frequent itemsets, and its closed itemsets, maximal itemsets and rules."""

import secrets
from typing import NamedTuple

import numpy as np

from mfi_core.arrays import Array, BoolArray, CsrArray, Int64Array, UInt32Array
from mfi_core.hashing import find_slot, hash_item
from mfi_core.jit.intrinsics import prefetch
from mfi_core.jit.kernel import inline, kernel
from mfi_core.search.limits import Limits

_PREFETCH_DISTANCE = 16
_MAX_ITEMSET_SIZE = 64
"""No lattice in memory could contain all subsets of a larger itemset."""


class Lattice(NamedTuple):
    """Itemsets in a table keyed by additive hash, so that any subset is found in one lookup."""

    starts: Int64Array
    items: UInt32Array
    counts: Int64Array
    item_hashes: Int64Array
    itemset_hashes: Int64Array
    """The hash of itemset `i` is at index `i + 1`."""
    slots: UInt32Array


class RuleFilter(NamedTuple):
    """Confidence and lift are compared as the same floats that the rule will report."""

    min_confidence: float
    min_lift: float
    consequent_mask: BoolArray
    """By item: whether a consequent may contain it."""
    max_consequent: int


def build_lattice(itemsets: CsrArray, counts: Int64Array, item_count: int) -> Lattice:
    """`itemsets` must be distinct, and include all of their non-empty subsets."""
    while True:
        lattice = Lattice(
            itemsets.starts,
            itemsets.values,
            counts,
            item_hashes=np.empty(item_count, np.int64),
            itemset_hashes=np.zeros(len(counts) + 1, np.int64),
            slots=np.zeros(1 << (2 * len(counts)).bit_length(), np.uint32),
        )
        if _index_itemsets(lattice, secrets.randbits(62)):
            return lattice


@inline
def _find_itemset(lattice: Lattice, key: int) -> int:
    """Returns the index of the itemset with the additive hash `key`."""
    return np.int64(lattice.slots[find_slot(lattice.slots, lattice.itemset_hashes, key)]) - 1  # type: ignore[return-value]


@kernel
def _index_itemsets(lattice: Lattice, seed: int) -> bool:
    """Fills the hashes and the slots. Returns False if two itemsets collide with this `seed`."""
    starts, items, counts, item_hashes, itemset_hashes, slots = lattice
    for item in range(len(item_hashes)):
        item_hashes[item] = hash_item(item, seed)
    for itemset in range(len(counts)):
        for index in range(starts[itemset], starts[itemset + 1]):
            itemset_hashes[itemset + 1] += item_hashes[items[np.uint64(index)]]
    is_collision_free = True
    for entry in range(1, len(itemset_hashes)):
        prefetch(
            slots, itemset_hashes[min(entry + _PREFETCH_DISTANCE, len(counts))] & len(slots) - 1
        )
        slot = find_slot(slots, itemset_hashes, itemset_hashes[entry])
        is_collision_free &= slots[slot] == 0
        slots[slot] = entry
    return is_collision_free


@kernel
def mark_closed_or_maximal(lattice: Lattice, closed: bool) -> BoolArray:
    """Returns the mask of the closed itemsets if `closed`, or else of the maximal ones."""
    starts, items, counts, item_hashes, itemset_hashes, _ = lattice
    mask = np.ones(len(counts), np.bool_)
    for itemset in range(len(counts)):
        start = starts[itemset]
        end = starts[itemset + 1]
        for index in range(start, end if end - start > 1 else start):
            subset = _find_itemset(
                lattice, itemset_hashes[itemset + 1] - item_hashes[items[np.uint64(index)]]
            )
            mask[subset] &= closed and counts[subset] > counts[itemset]
    return mask


def generate_rules(
    lattice: Lattice, basket_count: int, rule_filter: RuleFilter, limits: Limits, min_count: int
) -> Array:
    """Returns one row per rule: the indices of its itemset, its antecedent and its consequent."""

    def generate_until_stopped(stop_flag: Int64Array) -> Array | None:
        """Returns None if there are more than `max_itemsets` rules."""
        rules = np.empty((len(lattice.counts) + 1024, 3), np.uint32)
        rule_count = 0
        itemset = 0
        while True:
            itemset, rule_count = _fill_rules(
                lattice, basket_count, rule_filter, rules, rule_count, itemset, stop_flag
            )
            if itemset == len(lattice.counts) or stop_flag[0]:
                return rules[:rule_count] if rule_count <= limits.itemset_limit else None
            if len(rules) > limits.itemset_limit:
                return None
            rules = np.concatenate((rules, np.empty_like(rules)))

    if not _fill_rules.signatures:  # type: ignore[attr-defined]
        # Compiles the kernel before the timeout starts, by running it with the stop flag set.
        generate_until_stopped(np.ones(1, np.int64))
    [rules] = limits.run_jobs([generate_until_stopped], min_count)
    if rules is None:
        raise limits.build_count_error(min_count, "rules")
    return rules


@kernel
def _fill_rules(
    lattice: Lattice,
    basket_count: int,
    rule_filter: RuleFilter,
    rules: Array,
    rule_count: int,
    itemset: int,
    stop_flag: Int64Array,
) -> tuple[int, int]:
    """Appends the rules of the itemsets from `itemset` on, until those of one do not fit.

    Returns the new `itemset` and `rule_count`.
    """
    stack = np.empty(_MAX_ITEMSET_SIZE, np.int64)
    while itemset < len(lattice.counts) and not stop_flag[0]:
        new_rule_count = _append_itemset_rules(
            lattice, basket_count, rule_filter, itemset, stack, rules, rule_count
        )
        if new_rule_count > len(rules):
            break
        itemset = itemset + 1
        rule_count = new_rule_count
    return itemset, rule_count


@inline
def _append_itemset_rules(
    lattice: Lattice,
    basket_count: int,
    rule_filter: RuleFilter,
    itemset: int,
    stack: Int64Array,
    rules: Array,
    rule_count: int,
) -> int:
    """Enumerates consequents depth-first. Returns the new `rule_count`, even beyond `len(rules)`.

    `stack` holds the indices of the consequent's items. Moving an item to the consequent never
    raises the confidence, so only a rule that reaches `min_confidence` is extended.
    """
    starts, items, counts, item_hashes, itemset_hashes, _ = lattice
    index = starts[itemset]
    end = starts[itemset + 1]
    count = counts[itemset]
    depth = 0
    consequent_hash = 0
    max_depth = min(rule_filter.max_consequent, end - index - 1)
    while depth or (index < end and max_depth):
        if index == end or depth == max_depth:
            depth -= 1
            index = stack[depth]
            consequent_hash -= item_hashes[items[index]]
        elif rule_filter.consequent_mask[items[index]]:
            extended_hash = consequent_hash + item_hashes[items[index]]
            antecedent = _find_itemset(lattice, itemset_hashes[itemset + 1] - extended_hash)
            if count / counts[antecedent] >= rule_filter.min_confidence:
                consequent = _find_itemset(lattice, extended_hash)
                count_product = float(counts[antecedent]) * counts[consequent]
                if rule_count < len(rules):
                    rules[rule_count, 0] = itemset
                    rules[rule_count, 1] = antecedent
                    rules[rule_count, 2] = consequent
                rule_count += float(count) * basket_count / count_product >= rule_filter.min_lift
                stack[depth] = index
                depth = depth + 1
                consequent_hash = extended_hash
        index += 1
    return rule_count
