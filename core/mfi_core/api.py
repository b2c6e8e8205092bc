"""The public names. `mfi_core` re-exports all of them."""

from mfi_core.arrays import CsrArray, group_indices, split_rows, starts_from_sizes
from mfi_core.baskets import Baskets, encode_baskets
from mfi_core.batching import BatchedDatabases, BatchedResults
from mfi_core.dictionary import ItemDictionary, StringArray
from mfi_core.errors import Cancelled, ItemError, LimitError
from mfi_core.fpmfi.miner import Prunings, mine_maximal
from mfi_core.hmine.hstruct import HStruct
from mfi_core.hmine.miner import HMine
from mfi_core.hmine.partitions import Progress
from mfi_core.incremental.miner import INCREMENTAL_EXTRA_BYTES
from mfi_core.items import compile_globs, normalize_item
from mfi_core.jit.kernel import inline, kernel
from mfi_core.mining import mine
from mfi_core.projection import Projection, project
from mfi_core.query import RANKINGS, Query, Rank
from mfi_core.results import Itemset, Itemsets, apply_query
from mfi_core.rules import Rule, Rules, Suggester, Suggestion
from mfi_core.search.limits import Cancel, Limits
from mfi_core.thresholds import compute_min_count, parse_share, parse_support
from mfi_core.trends import (
    MAX_TEST_COUNT,
    ComparisonPosition,
    Trend,
    TrendComparison,
    Trends,
    TrendState,
)
from mfi_core.verification import recount
from mfi_core.warmup import are_kernels_cached, compile_kernels
from mfi_core.window import Window

__all__ = [
    "INCREMENTAL_EXTRA_BYTES",
    "MAX_TEST_COUNT",
    "RANKINGS",
    "Baskets",
    "BatchedDatabases",
    "BatchedResults",
    "Cancel",
    "Cancelled",
    "ComparisonPosition",
    "CsrArray",
    "HMine",
    "HStruct",
    "ItemDictionary",
    "ItemError",
    "Itemset",
    "Itemsets",
    "LimitError",
    "Limits",
    "Progress",
    "Projection",
    "Prunings",
    "Query",
    "Rank",
    "Rule",
    "Rules",
    "StringArray",
    "Suggester",
    "Suggestion",
    "Trend",
    "TrendComparison",
    "TrendState",
    "Trends",
    "Window",
    "apply_query",
    "are_kernels_cached",
    "compile_globs",
    "compile_kernels",
    "compute_min_count",
    "encode_baskets",
    "group_indices",
    "inline",
    "kernel",
    "mine",
    "mine_maximal",
    "normalize_item",
    "parse_share",
    "parse_support",
    "project",
    "recount",
    "split_rows",
    "starts_from_sizes",
]
