"""The mining options other than the threshold: target, size limit, rule filters and ranking."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from mfi_core.thresholds import Share, parse_support

Target = Literal["maximal", "closed", "all"]
Rank = Literal["count", "confidence", "lift"]

RANKINGS: dict[Rank, tuple[str, str]] = {
    "count": ("count", "confidence"),
    "confidence": ("confidence", "count"),
    "lift": ("lift", "count"),
}
"""The primary and secondary metric by which rules are sorted, descending. Items break ties."""

UNBOUNDED = 1 << 62


def validate_top(top: int | None) -> int | None:
    """Returns `top`, or raises `ValueError` if it is negative."""
    if top is not None and top < 0:
        raise ValueError(f"top must be at least 0, not {top}")
    return top


def resolve_size_limit(max_size: int | None) -> int:
    """Returns an optional limit on itemset size as an int64 for a kernel. None is `UNBOUNDED`."""
    return min(int(max_size or UNBOUNDED), UNBOUNDED)


@dataclass(frozen=True)
class Query:
    """What to mine. Each field after `max_size` requests rules. See docs/library.md."""

    target: Target = "maximal"
    max_size: int | None = None
    min_confidence: Share | None = None
    min_lift: float | None = None
    consequent: str | Iterable[str] | None = None
    max_consequent: int | None = None
    rank_by: Rank | None = None

    def __post_init__(self) -> None:
        if self.target not in get_args(Target):
            raise ValueError(f"target must be 'maximal', 'closed' or 'all', not {self.target!r}")
        if self.rank_by not in (None, *RANKINGS):
            raise ValueError(
                f"rank_by must be 'count', 'confidence' or 'lift', not {self.rank_by!r}"
            )
        for name in ("max_size", "max_consequent"):
            if (value := getattr(self, name)) is not None and operator.index(value) < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        if self.min_lift is not None and not self.min_lift >= 0:
            raise ValueError(f"min_lift must be at least 0, not {self.min_lift}")
        if self.min_confidence is not None:
            parse_support(self.min_confidence, "min_confidence")
        if (globs := self.consequent) is not None:
            globs = (globs,) if isinstance(globs, str) else tuple(globs)
            object.__setattr__(self, "consequent", globs)

    @property
    def size_limit(self) -> int:
        """`max_size` as an integer: `UNBOUNDED` if it is None."""
        return resolve_size_limit(self.max_size)

    @property
    def has_rules(self) -> bool:
        rule_filters = self.min_confidence, self.min_lift, self.consequent, self.max_consequent
        has_filter = any(value is not None for value in rule_filters)
        return has_filter or self.rank_by in ("confidence", "lift")

    @property
    def needs_all_itemsets(self) -> bool:
        """Whether the result is derived from all frequent itemsets within `max_size`."""
        return self.has_rules or self.max_size is not None

    @property
    def is_supported_by_fpmfi(self) -> bool:
        """Whether FpMFI-DS, which finds only maximal itemsets, can answer this query."""
        return self.target == "maximal" and not self.needs_all_itemsets
