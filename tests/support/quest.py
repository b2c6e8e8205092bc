"""Synthetic baskets after Agrawal and Srikant (1994).

Data sets are named as in that paper: T10I4D100K has a mean basket size of 10, a mean pattern size
of 4, and 100,000 baskets.
"""

import numpy as np

from mfi_core import Baskets, CsrArray, StringArray, starts_from_sizes


def generate_quest_batches(
    basket_size,
    pattern_size,
    basket_count,
    item_count=1000,
    pattern_count=2000,
    seed=0,
    batch_size=50_000,
):
    """Yields `Baskets` batches with `basket_count` baskets in total. The sizes are means."""
    rng = np.random.default_rng(seed)
    pattern_pool = _generate_patterns(rng, pattern_size, item_count, pattern_count)
    weights = rng.exponential(size=pattern_count)
    corruption_levels = rng.normal(0.5, 0.1**0.5, pattern_count).clip(0, 0.9)
    labels = StringArray.of([str(item) for item in range(item_count)])
    for start in range(0, basket_count, batch_size):
        target_ends = np.cumsum(
            rng.poisson(basket_size - 1, min(batch_size, basket_count - start)) + 1
        )
        sample_size = 3 * target_ends[-1] // pattern_size + 50
        pattern_ids = rng.choice(pattern_count, sample_size, p=weights / weights.sum())
        sampled = pattern_pool.take(pattern_ids)
        # The number of items that a pattern loses is geometric in its corruption level.
        drop_rates = (rng.geometric(1 - corruption_levels[pattern_ids]) - 1) / sampled.sizes
        keep_mask = rng.random(len(sampled.values)) >= np.repeat(drop_rates, sampled.sizes)
        pattern_starts = starts_from_sizes(keep_mask)[sampled.starts]
        # A pattern that does not fit goes into the basket half of the time, or else into the next.
        splits = np.searchsorted(pattern_starts, target_ends)
        splits -= rng.integers(2, size=len(target_ends))
        starts = pattern_starts[np.maximum.accumulate(np.concatenate(([0], splits)))]
        yield Baskets(labels, starts, sampled.values[keep_mask][: starts[-1]])


def generate_quest_lists(*arguments, **options):
    """Returns the same baskets as one list of lists of strings."""
    return [basket for batch in generate_quest_batches(*arguments, **options) for basket in batch]


def _generate_patterns(rng, mean_size, item_count, pattern_count):
    """Returns patterns of which each shares some items with the previous one."""
    patterns = [[]]
    popularity = rng.exponential(size=item_count)
    for size in (rng.poisson(mean_size - 1, pattern_count) + 1).tolist():
        shared_count = min(len(patterns[-1]), size, round(size * rng.exponential(0.5)))
        shared_items = set(rng.permutation(patterns[-1])[:shared_count].tolist())
        candidates = rng.choice(item_count, size, replace=False, p=popularity / popularity.sum())
        new_items = (item for item in candidates if item not in shared_items)
        patterns.append([*shared_items, *new_items][:size])
    sizes = np.array([len(pattern) for pattern in patterns[1:]])
    return CsrArray(starts_from_sizes(sizes), np.concatenate(patterns[1:]).astype(np.uint32))
