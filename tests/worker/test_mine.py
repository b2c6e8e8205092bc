"""End-to-end tests of `mfi mine`."""

import io
import json
import random
import sys
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import pytest

from mfi_worker.files import read_file
from tests.support import oracle
from tests.support.data import get_data_path

# Per file: the flags, the minimum count, the maximal and closed itemset counts, the top itemset.
PUBLIC_DATASETS = {
    "groceries.csv": ("", 99, 243, 333, (("rolls/buns", "soda"), 377)),
    "bakery.csv": (
        "--basket-by Transaction --items Item --exclude NONE",
        96,
        39,
        59,
        (("Cake", "Coffee"), 518),
    ),
    "online-retail.csv.gz": (
        "--basket-by InvoiceNo --items StockCode",
        259,
        824,
        1087,
        (("POST",), 1254),
    ),
}
BASKETS = [random.Random(seed).sample("abcdefg", 1 + seed % 4) for seed in range(50)]
for_each_algorithm = pytest.mark.parametrize("algorithm", ["fpmfi-ds", "hmine"])


@pytest.fixture
def run_mine(mfi):
    """Returns a function that runs `mfi mine --json` and returns the decoded output lines."""

    def run_command(path, flags=""):
        completed = mfi("mine", path, "--json", *flags.split())
        assert completed.code == 0, completed.err
        return list(map(json.loads, completed.out.splitlines()))

    return run_command


@pytest.fixture
def write_csv(tmp_path):
    def write_rows(rows, name="data.csv"):
        (tmp_path / name).write_text("".join(",".join(row) + "\n" for row in rows))
        return tmp_path / name

    return write_rows


@pytest.mark.parametrize("name", PUBLIC_DATASETS)
def test_public_datasets_produce_the_known_results(run_mine, monkeypatch, name):
    batches = []

    def read_cached(*arguments):
        batches[:] = batches or read_file(*arguments)
        return iter(batches)

    monkeypatch.setattr("mfi_worker.commands.file_input.read_file", read_cached)
    flags, min_count, maximal_count, closed_count, top_itemset = PUBLIC_DATASETS[name]
    [result] = run_mine(get_data_path(name), flags)
    assert result["min_count"] == min_count
    assert len(result["itemsets"]) == maximal_count
    assert oracle.get_itemset_counts(result)[0] == top_itemset
    memory = "3MB" if name.startswith("online") else "200kB"
    for algorithm_flags in ("--algorithm hmine", f"--algorithm hmine --memory {memory}"):
        hmine_results = run_mine(get_data_path(name), f"{flags} {algorithm_flags}")
        assert hmine_results == [result | {"algorithm": "hmine"}]
    for target in ("closed", "all"):
        [target_result] = run_mine(get_data_path(name), f"{flags} --target {target}")
        assert len(target_result["itemsets"]) == closed_count


def test_rules_match_the_oracle(run_mine, write_csv):
    [result] = run_mine(write_csv(BASKETS), "--min-count 4 --target closed --min-confidence 50%")
    assert oracle.get_itemset_counts(result) == oracle.mine_itemsets(BASKETS, 4, "closed")
    assert oracle.get_rule_tuples(result) == oracle.mine_rules(BASKETS, 4, 0.5) != []


@for_each_algorithm
@pytest.mark.parametrize(("window", "size"), [("20", 20), ("landmark", 99)])
def test_windowed_file_emits_a_final_partial_slide(run_mine, write_csv, algorithm, window, size):
    flags = f"--window {window} --slide 15 --min-count 3 --algorithm {algorithm}"
    results = run_mine(write_csv(BASKETS), flags)
    assert [result["sequence"] for result in results] == [1, 2, 3, 4]
    for result, end in zip(results, (15, 30, 45, 50), strict=True):
        assert oracle.get_itemset_counts(result) == oracle.mine_maximal(BASKETS[:end][-size:], 3)
        assert result["window"]["offsets"] is result["window"]["start"] is None


def format_day(day_offset):
    midnight = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(days=day_offset)
    return midnight.strftime("%Y-%m-%dT%H:%M:%S.000Z")


@pytest.fixture
def order_lines(write_csv):
    """Returns a file of shuffled order lines, and the (day, basket) pairs of each shop.

    Order ids repeat across shops.
    """
    rng = random.Random(1)
    orders = defaultdict(list)
    rows = []
    for index, basket in enumerate(BASKETS):
        shop = ("north", "south")[index % 2]
        day = rng.choice([0, 1, 2, 3, 12, 13])
        orders[shop].append((day, basket))
        rows += [(str(index // 2), item, shop, format_day(day)) for item in [*basket, basket[0]]]
    rng.shuffle(rows)
    return write_csv([("Order", "Item", "Shop", "Date"), *rows]), orders


BY_SHOP_FLAGS = "--basket-by Order --items Item --window-by Shop --min-count 2"


def test_window_by_emits_one_result_per_key(run_mine, order_lines):
    path, orders = order_lines
    assert {
        result["key"]: oracle.get_itemset_counts(result) for result in run_mine(path, BY_SHOP_FLAGS)
    } == {shop: oracle.mine_maximal([basket for _, basket in orders[shop]], 2) for shop in orders}


@for_each_algorithm
@pytest.mark.parametrize("gap", ["", "--basket-gap 1h"])
def test_keyed_time_windows_of_an_unsorted_file(run_mine, order_lines, algorithm, gap):
    path, orders = order_lines
    window_flags = "--time Date --window 3d --slide 1d --grace 0"
    flags = f"{BY_SHOP_FLAGS} {window_flags} --algorithm {algorithm} {gap}"
    results = run_mine(path, flags)
    for shop, shop_orders in orders.items():
        shop_results = [result for result in results if result["key"] == shop]
        for result, end in zip(shop_results, (1, 2, 3, 4, 5, 6, 7, 13, 14), strict=True):
            window_baskets = [basket for day, basket in shop_orders if end - 3 <= day < end]
            assert result["window"] == {
                "baskets": len(window_baskets),
                "full": end < 14,
                "start": format_day(end - 3),
                "end": format_day(end),
                "offsets": None,
            }
            assert oracle.get_itemset_counts(result) == oracle.mine_maximal(window_baskets, 2)


def test_standard_input(run_mine, monkeypatch):
    lines = "".join(json.dumps(basket) + "\n" for basket in BASKETS).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(lines))))
    assert oracle.get_itemset_counts(run_mine("-", "--min-support 10%")[0]) == oracle.mine_maximal(
        BASKETS, 5
    )


@pytest.mark.parametrize("name", ["empty.csv", "empty.dat", "empty.jsonl"])
def test_empty_file(run_mine, write_csv, name):
    path = write_csv([], name)
    for flags in ("", "--target all", "--min-confidence 50%", "--basket-by a --items b"):
        [result] = run_mine(path, flags)
        assert result["window"]["baskets"] == 0
        assert result["itemsets"] == []
    assert run_mine(path, "--window 5") == []
    assert [row["itemsets"] for row in run_mine(path, "--sweep")] == [0]


@pytest.mark.parametrize("flags", ["", "--algorithm hmine", "--target all", "--window 30"])
def test_exceeding_max_itemsets_exits_with_an_error(mfi, write_csv, flags):
    completed = mfi(
        "mine", write_csv(BASKETS), "--min-count", 1, "--max-itemsets", 1, *flags.split()
    )
    assert completed.code == 1
    assert completed.out == ""
    assert "raise the threshold, or raise max_itemsets (--max-itemsets)" in completed.err


def test_exceeding_time_or_memory_limit_exits_with_an_error(mfi):
    path = get_data_path("chess.dat.gz")
    for flag, value in (("--max-mining-time", "1ms"), ("--memory", "1kB")):
        completed = mfi("mine", path, "--min-support", "10%", "--algorithm", "hmine", flag, value)
        assert completed.code == 1
        assert completed.out == ""
        assert flag in completed.err


def test_oversized_basket_is_rejected_with_its_line_number(mfi, write_csv):
    path = write_csv([("Order", "Item"), *(("1", f"i{index}") for index in range(10_001))])
    completed = mfi("mine", path, "--basket-by", "Order", "--items", "Item")
    assert completed.code == 1
    assert "line 10002: its basket has over 10,000 items" in completed.err


def test_sweep_counts_the_itemsets_at_each_support(run_mine, write_csv):
    rows = run_mine(write_csv(BASKETS), "--sweep")
    assert [row["min_count"] for row in rows] == [20, 15, 10, 5, 3, 1]
    for row in rows:
        sizes = [len(items) for items, _ in oracle.mine_maximal(BASKETS, row["min_count"])]
        assert row["itemsets"] == len(sizes)
        assert row["longest"] == max(sizes)
    rows = run_mine(write_csv(BASKETS), "--sweep --supports 2%,40%,4% --max-itemsets 8")
    assert [(row["support"], row["itemsets"] is None) for row in rows] == [
        (0.4, False),
        (0.04, True),
    ]


def test_default_sweep_stops_above_the_itemset_limit(run_mine, write_csv, monkeypatch):
    monkeypatch.setattr("mfi_worker.commands.sweep._MAX_ITEMSETS", 8)
    *earlier_counts, last_count = (
        row["itemsets"] for row in run_mine(write_csv(BASKETS), "--sweep")
    )
    assert max(earlier_counts) <= 8 < last_count
