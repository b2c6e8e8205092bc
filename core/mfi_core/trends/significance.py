"""The significance test: the likelihood-ratio test (G-test) of two proportions.

A *score* is the log-likelihood ratio, G / 2, with the sign of the difference. If the proportions
are equal, the one-sided p-value of a score is about `exp(-abs(score))`.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from mfi_core.arrays import Array
from mfi_core.jit.kernel import inline, kernel_with_gil

_FAMILYWISE_ERROR_RATE = 0.05
"""The probability of any event in a stationary stream, per window length."""
MAX_TEST_COUNT = 100
"""The most tests per window length to correct for. Nearly equal windows are nearly one test."""


def compute_scores(
    counts: ArrayLike, totals: ArrayLike, other_counts: ArrayLike, other_totals: ArrayLike
) -> Array:
    """Returns the scores of `counts / totals` against `other_counts / other_totals`.

    A score is negative if the first proportion is lower. Either total may be a scalar.
    """
    operands = (counts, totals, other_counts, other_totals)
    return _compute_scores(*(np.array(operand, np.float64, ndmin=1) for operand in operands))


def compute_critical_value(itemset_count: int, test_count: float) -> float:
    """Returns the lowest significant score, with a two-sided Bonferroni correction.

    `itemset_count` itemsets are each tested `test_count` times per window length.
    """
    hypothesis_count = 2 * max(1, itemset_count) * min(max(1, test_count), MAX_TEST_COUNT)
    return math.log(hypothesis_count / _FAMILYWISE_ERROR_RATE)


def compute_min_testable_count(total: int, other_total: int, critical_value: float) -> int:
    """Returns the lowest count in `total` that is significant against 0 in `other_total`."""
    max_count = min(total, math.ceil(critical_value / math.log1p(other_total / total)))
    counts = np.arange(max_count + 1)
    scores = compute_scores(counts, total, np.zeros(len(counts)), other_total)
    return int(np.count_nonzero(scores < critical_value))


@kernel_with_gil
def _compute_scores(
    counts: Array, totals: Array, other_counts: Array, other_totals: Array
) -> Array:
    scores = np.zeros(len(counts))
    for index in range(len(counts)):
        count = counts[index]
        total = totals[min(index, len(totals) - 1)]
        other_count = other_counts[index]
        other_total = other_totals[min(index, len(other_totals) - 1)]
        if count * other_total != other_count * total:
            pooled_proportion = (count + other_count) / (total + other_total)
            expected = total * pooled_proportion
            other_expected = other_total * pooled_proportion
            present_terms = _compute_term(count, expected)
            present_terms += _compute_term(other_count, other_expected)
            absent_terms = _compute_term(total - count, total - expected)
            absent_terms += _compute_term(other_total - other_count, other_total - other_expected)
            difference = count * other_total - other_count * total
            scores[index] = math.copysign(max(0.0, present_terms + absent_terms), difference)
    return scores


@inline
def _compute_term(observed: float, expected: float) -> float:
    """Returns the log-likelihood term of one cell of the contingency table."""
    return observed * math.log(observed / expected) if observed > 0 else 0.0
