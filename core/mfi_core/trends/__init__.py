"""Detects new, rising, falling and ended patterns in a window against its baseline.

docs/trends.md describes the method.
"""

from mfi_core.trends.comparison import TrendComparison, Trends
from mfi_core.trends.events import ComparisonPosition, Trend, TrendState
from mfi_core.trends.significance import MAX_TEST_COUNT

__all__ = [
    "MAX_TEST_COUNT",
    "ComparisonPosition",
    "Trend",
    "TrendComparison",
    "TrendState",
    "Trends",
]
