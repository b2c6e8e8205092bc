"""Results that are known independently: fixed cases, the H-mine paper and published counts."""

import csv
import json
from pathlib import Path

import pytest

from mfi_core import Baskets, Window, mine
from tests.support.data import get_data_path, read_dat_baskets
from tests.support.oracle import get_itemset_counts

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").open()]


def mine_in_window(baskets, **threshold):
    window = Window(size=1000)
    window.extend(baskets)
    return window.mine(**threshold)


def mine_with_hmine(baskets, **threshold):
    return mine(baskets, algorithm="hmine", dense_switch=False, **threshold)


@pytest.mark.parametrize("miner", [mine, mine_in_window, mine_with_hmine])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_maximal_itemsets_match_case(case, miner):
    baskets = [basket["items"] for basket in case["baskets"] for _ in range(basket["times"])]
    threshold = {name: case[name] for name in ("min_support", "min_count") if name in case}
    assert get_itemset_counts(miner(baskets, **threshold)) == get_itemset_counts(
        {"itemsets": case["maximal"]}
    )


@pytest.mark.parametrize("dense_switch", [True, False])
def test_table_1_of_hmine_paper(dense_switch):
    baskets = [list(basket) for basket in ("cdefgi", "acdem", "abdegk", "acdh")]
    result = mine(baskets, min_count=2, target="all", dense_switch=dense_switch)
    assert {"".join(itemset.items): itemset.count for itemset in result} == {
        "a": 3,
        "c": 3,
        "d": 4,
        "e": 3,
        "g": 2,
        "ac": 2,
        "ad": 3,
        "ae": 2,
        "cd": 3,
        "ce": 2,
        "de": 3,
        "dg": 2,
        "eg": 2,
        "acd": 2,
        "ade": 2,
        "cde": 2,
        "deg": 2,
    }


@pytest.mark.parametrize(
    "name", ["T10I4D100K", "BMS-WebView-1", "chess", "connect", "mushroom", "retail"]
)
def test_maximal_itemset_counts_match_published(name):
    with get_data_path("published-counts.tsv").open() as lines:
        published_rows = [
            row for row in csv.DictReader(lines, delimiter="\t") if name in row["file"]
        ]
    baskets = Baskets.of(read_dat_baskets(name))
    window = Window()
    window.extend(baskets)
    assert len(published_rows) >= 7
    for row in published_rows:
        min_count = int(row["min_count"])
        result = window.mine(min_count=min_count)
        assert len(result) == int(row["maximal_itemsets"])
        expected_json = result.to_json()[0]
        assert mine(baskets, min_count=min_count, threads=3).to_json()[0] == expected_json
        assert mine(baskets, min_count=min_count, algorithm="hmine").to_json()[0] == expected_json
