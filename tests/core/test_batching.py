"""Small databases that are mined in one search, and the bounds on the size of a result."""

import random

import numpy as np
import pytest

from mfi_core import (
    Baskets,
    BatchedDatabases,
    HMine,
    LimitError,
    Limits,
    Query,
    mine,
    mine_maximal,
    project,
)
from tests.support import oracle

ITEMS = ["a", "b", "ab", 'say "hi"', "日本", "\x01", *map(str, range(6))]


@pytest.mark.parametrize("seed", range(12))
def test_batched_results_match_separate_results(seed):
    rng = random.Random(seed)
    baskets = [rng.sample(ITEMS, rng.randrange(6)) for _ in range(300)]
    first_rows = np.array(rng.choices(range(280), k=200))
    sizes = np.array(rng.choices(range(20), k=200))
    target = ["maximal", "closed", "all"][seed % 3]
    min_count = rng.randint(1, 3)
    databases = BatchedDatabases(Baskets.of(baskets), first_rows, sizes, min_count)
    results = databases.split_result(mine(databases.baskets, min_count=min_count, target=target))
    min_size = rng.randint(1, 2)
    top = rng.choice([None, 3])
    selection = results.select(min_size, top)
    text, starts = selection.to_json()
    for index, (first_row, size) in enumerate(zip(first_rows, sizes, strict=True)):
        database = baskets[first_row : first_row + size]
        assert oracle.get_itemset_counts(results.get_itemsets(index)) == oracle.mine_itemsets(
            database, min_count, target
        )
        expected = mine(database, min_count=min_count, target=target).select(min_size, top)
        start, end = starts[selection.itemset_starts[index : index + 2]]
        assert text[start:end] == expected.to_json()[0]


@pytest.mark.parametrize(("first_row", "size"), [(-1, 1), (0, -1), (1, 2)])
def test_out_of_range_database_is_rejected(first_row, size):
    with pytest.raises(ValueError, match="database"):
        BatchedDatabases(Baskets.of([["a"], ["b"]]), np.array([first_row]), np.array([size]), 1)


def test_json_sizes_are_tight_upper_bounds():
    rng = random.Random(0)
    result = mine([rng.sample(ITEMS, 5) for _ in range(70)], min_count=3, min_confidence="10%")
    for entries, max_excess_bytes in ((result, 50), (result.rules, 90)):
        actual_sizes = np.sort(np.diff(entries.to_json()[1]))
        assert set(np.sort(entries.estimate_json_sizes()) - actual_sizes) <= set(
            range(max_excess_bytes + 1)
        )


def test_search_stops_at_max_items_or_shared_deadline():
    rng = random.Random(0)
    baskets = Baskets.of([rng.sample(range(300), 150) for _ in range(400)])
    with pytest.raises(LimitError, match="worth in items"):
        mine_maximal(project(baskets, 20), limits=Limits(None, max_items=5000))
    with pytest.raises(LimitError, match="worth in items"):
        HMine(Query("all"), limits=Limits(None, max_items=5000)).mine(baskets, 20)
    with pytest.raises(LimitError, match="max_mining_time"):
        mine_maximal(project(baskets, 20), limits=Limits(None, get_remaining_seconds=lambda: -1))
