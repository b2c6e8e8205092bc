"""Real streams of one item per message, and the changes topic."""

import csv
from bisect import bisect_left
from collections import defaultdict

import pytest

from tests.support import oracle
from tests.support.data import get_data_path, read_invoice_lines
from tests.support.durations import DAY
from tests.support.orders import (
    OrderGenerator,
    assert_changes_match,
    assert_results_match_oracle,
    parse_timestamp_ms,
)


def test_bakery_one_item_per_message(environment):
    environment.send_file(get_data_path("bakery.csv"), "--raw", "--partitions=3")
    environment.start_worker(
        basket_by="Transaction",
        basket_gap="2s",
        items="Item",
        exclude=["NONE"],
        window=9531,
        slide=9531,
        min_support="1%",
    )
    [result] = environment.wait_for_results(1)
    baskets = defaultdict(set)
    with get_data_path("bakery.csv").open() as file:
        for row in csv.DictReader(file):
            baskets[row["Transaction"]] |= {row["Item"].strip()} - {"NONE"}
    assert result["min_count"] == 96
    assert len(result["itemsets"]) == 39
    assert oracle.get_itemset_counts(result)[0] == (("Cake", "Coffee"), 518)
    assert oracle.get_itemset_counts(result) == oracle.mine_maximal(list(baskets.values()), 96)


def read_invoices_by_country():
    """Returns each country's invoices as `(timestamp_ms of the last line, items)`, in order."""
    invoices = defaultdict(lambda: (0, frozenset()))
    for row in read_invoice_lines():
        invoice_id = row["Country"], row["InvoiceNo"]
        timestamp_ms, items = invoices[invoice_id]
        timestamp_ms = max(timestamp_ms, parse_timestamp_ms(row["InvoiceDate"] + "Z"))
        invoices[invoice_id] = timestamp_ms, items | {row["StockCode"].strip()}
    countries = defaultdict(list)
    for (country, _), invoice in sorted(invoices.items(), key=lambda pair: pair[1][0]):
        countries[country].append(invoice)
    return countries


@pytest.mark.soak
@pytest.mark.parametrize(("min_count", "excluded_country"), [(70, "none"), (8, "United Kingdom")])
def test_online_retail_by_invoice_in_monthly_windows_for_each_country(
    environment, min_count, excluded_country
):
    """At a `min_count` that small countries reach, the largest is too slow for the oracle."""
    environment.send_file(get_data_path("online-retail.csv.gz"), "--raw", "--partitions=4")
    environment.start_worker(
        basket_by="InvoiceNo",
        basket_gap="6h",
        items="StockCode",
        time="InvoiceDate",
        window="30d",
        slide="1d",
        grace="6h",
        window_by="Country",
        min_count=min_count,
        filter=f"Country != '{excluded_country}'",
    )
    environment.wait_for_commit(600)
    results_by_window = {
        (result["key"], parse_timestamp_ms(result["window"]["end"])): result
        for result in environment.read_results()
    }
    # The stream ends with every invoice of the 9th still open, so its window never closes.
    window_ends = range(
        parse_timestamp_ms("2010-12-02T00:00Z"), parse_timestamp_ms("2011-12-08T00:00Z") + 1, DAY
    )
    countries = read_invoices_by_country()
    checked_count = 0
    countries.pop(excluded_country, None)
    for country, invoices in countries.items():
        timestamps = [timestamp_ms for timestamp_ms, _ in invoices]
        previous_baskets = []
        for end_ms in window_ends:
            window_invoices = invoices[
                bisect_left(timestamps, end_ms - 30 * DAY) : bisect_left(timestamps, end_ms)
            ]
            baskets = [items for _, items in window_invoices]
            if baskets or previous_baskets:
                result = results_by_window.pop((country, end_ms))
                assert (result["window"]["baskets"], result["status"]) == (len(baskets), "exact")
                assert oracle.get_itemset_counts(result) == oracle.mine_maximal(baskets, min_count)
                checked_count += 1
            previous_baskets = baskets
    assert not results_by_window
    assert environment.read_topic(environment.dead_letter_topic) == []
    print(f"{checked_count:,} windows")


def test_the_changes_topic_follows_the_results_through_a_restart(environment):
    topic = f"{environment.group}-changes"
    environment.settings |= {"window": 200, "slide": 50, "min_count": 8, "changes_topic": topic}
    generator = OrderGenerator(environment)
    for _ in range(2):
        generator.send_records(1000)
        worker = environment.start_worker()
        environment.wait_for_commit()
        worker.stop()
    assert assert_changes_match(environment, assert_results_match_oracle(environment))
