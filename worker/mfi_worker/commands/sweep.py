"""`mfi mine --sweep`: summarizes the results at a range of thresholds."""

import time
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from mfi_core import Baskets, LimitError, compute_min_count
from mfi_worker.commands.bounded_mining import mine_baskets
from mfi_worker.commands.file_input import read_file_baskets
from mfi_worker.config import Settings
from mfi_worker.config.sections import DISABLED_RULE_SETTINGS
from mfi_worker.model.errors import UsageError

_DEFAULT_SUPPORTS = [
    *(Fraction(tenths, 10) for tenths in range(9, 0, -1)),
    *(Fraction(step, 10**power) for power in (2, 3, 4) for step in (5, 2, 1)),
]
_EXAMPLE_COUNT = 2

# The default range ends past either of the first two, since the next result is many times larger.
_MAX_ITEMSETS = 100_000
_MAX_SECONDS = 2
_DEFAULT_MINING_TIMEOUT_MS = 10_000


class SweepRow(NamedTuple):
    """The field names are those of the JSON output."""

    support: float
    min_count: int
    itemsets: int | None
    """Their number. None past a limit, which also ends the sweep."""
    longest: int
    mean_size: float
    seconds: float
    examples: Sequence[tuple[str, ...]] = ()
    """The most frequent itemsets of two or more items, or else single items."""


def sweep_supports(
    path: str, settings: Settings, supports: Sequence[Fraction] | None
) -> Iterator[SweepRow]:
    """Yields rows from the highest support down. The default range starts at a frequent item."""
    if settings.window or settings.window_by:
        raise UsageError("--sweep mines the file whole: leave out --window and --window-by.")
    baskets = Baskets.concat([batch.to_baskets() for batch in read_file_baskets(path, settings)])
    settings = settings.model_copy(update=DISABLED_RULE_SETTINGS)
    is_default_range = supports is None
    if supports is None:
        supports = _get_default_supports(baskets)
        if "max_mining_time" not in settings.model_fields_set:
            settings = settings.model_copy(update={"max_mining_time": _DEFAULT_MINING_TIMEOUT_MS})
    for support in sorted(set(supports), reverse=True):
        row = _mine_at_support(baskets, settings, support)
        yield row
        if row.itemsets is None:
            return
        if is_default_range and (row.itemsets > _MAX_ITEMSETS or row.seconds > _MAX_SECONDS):
            return


def _get_default_supports(baskets: Baskets) -> list[Fraction]:
    """Of supports that give the same minimum count, only the highest is returned."""
    supports_by_count = {
        compute_min_count(len(baskets), support, None): support
        for support in _DEFAULT_SUPPORTS[::-1]
    }
    max_count = max(1, int(baskets.count_items().max(initial=0)))
    return [support for count, support in supports_by_count.items() if count <= max_count]


def _mine_at_support(baskets: Baskets, settings: Settings, support: Fraction) -> SweepRow:
    min_count = compute_min_count(len(baskets), support, None)
    settings = settings.model_copy(update={"min_support": support, "min_count": None})
    start_time = time.perf_counter()
    try:
        itemsets = mine_baskets([baskets], settings, lambda stage, done, total: None)
    except LimitError:
        return SweepRow(float(support), min_count, None, 0, 0.0, time.perf_counter() - start_time)
    seconds = time.perf_counter() - start_time
    sizes = itemsets.sizes[itemsets.sizes >= settings.min_size]
    max_size = int(sizes.max(initial=0))
    mean_size = float(sizes.sum() / max(1, len(sizes)))
    selected = itemsets.select(max(settings.min_size, min(2, max_size)), _EXAMPLE_COUNT)
    examples = [itemset.items for itemset in selected]
    return SweepRow(float(support), min_count, len(sizes), max_size, mean_size, seconds, examples)
