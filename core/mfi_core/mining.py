"""One-shot mining of a collection of baskets."""

from collections.abc import Iterable
from typing import Literal

from mfi_core.baskets import Baskets, BasketSource
from mfi_core.fpmfi.miner import Prunings, mine_maximal
from mfi_core.hmine.miner import HMine
from mfi_core.projection import project
from mfi_core.query import Query, Rank, Target
from mfi_core.results import Itemsets
from mfi_core.search.limits import DEFAULT_MAX_ITEMSETS, DEFAULT_MAX_MINING_SECONDS, Cancel, Limits
from mfi_core.thresholds import Share, compute_min_count


def mine(
    baskets: BasketSource,
    min_support: Share | None = None,
    min_count: int | None = None,
    *,
    algorithm: Literal["fpmfi-ds", "hmine"] = "fpmfi-ds",
    target: Target = "maximal",
    max_size: int | None = None,
    min_confidence: Share | None = None,
    min_lift: float | None = None,
    consequent: str | Iterable[str] | None = None,
    max_consequent: int | None = None,
    rank_by: Rank | None = None,
    threads: int = 1,
    max_itemsets: int | None = DEFAULT_MAX_ITEMSETS,
    max_mining_time: float | None = DEFAULT_MAX_MINING_SECONDS,
    cancel: Cancel | None = None,
    memory: int | None = None,
    partitions: int | None = None,
    dense_switch: bool = True,
    prunings: Prunings = Prunings(),  # noqa: B008
) -> Itemsets:
    """Returns the frequent itemsets of `baskets`. docs/library.md describes every parameter.

    Raises `LimitError` if `max_itemsets` or `max_mining_time` (seconds) is exceeded.

    A `target` other than "maximal", `max_size` and rules all imply H-mine. `memory` (bytes),
    `partitions` and `dense_switch` apply to H-mine; `threads` and `prunings` apply to FpMFI-DS.

    >>> [itemset.items for itemset in mine([["a", "b"], ["a"]], min_count=1, target="closed")]
    [('a',), ('a', 'b')]
    """
    if algorithm not in ("fpmfi-ds", "hmine"):
        raise ValueError(f"algorithm must be 'fpmfi-ds' or 'hmine', not {algorithm!r}")
    encoded_baskets = Baskets.of(baskets)
    limits = Limits(max_itemsets, max_mining_time, cancel)
    min_count = compute_min_count(len(encoded_baskets), min_support, min_count)
    query = Query(target, max_size, min_confidence, min_lift, consequent, max_consequent, rank_by)
    if algorithm == "fpmfi-ds" and query.is_supported_by_fpmfi:
        projection = project(encoded_baskets, min_count)
        return mine_maximal(projection, threads=threads, limits=limits, prunings=prunings)
    return HMine(query, memory, partitions, dense_switch, limits).mine(encoded_baskets, min_count)
