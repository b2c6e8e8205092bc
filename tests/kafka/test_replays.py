"""online-retail, replayed live to six partitions, has the results of `mfi mine` on the file."""

import json
import time
from itertools import islice, takewhile

import pytest

from mfi_worker.cli import main
from tests.support.data import get_data_path, read_invoice_lines
from tests.support.workers import build_flags

BY_ORDER = {"items": "StockCode", "basket_by": "InvoiceNo", "time": "InvoiceDate"}


def replay_lines(environment, lines, lines_per_second):
    """Sends one message per line, keyed by its line number like a Debezium primary key."""
    start_time = time.monotonic()
    for start in range(0, len(lines), 200):
        batch = enumerate(lines[start : start + 200], start)
        environment.send_records(
            {"key": str(line_number), "value": json.dumps(line)} for line_number, line in batch
        )
        time.sleep(max(0, start_time + start / lines_per_second - time.monotonic()))


def mine_file(capsys, path, settings):
    assert main(["mine", str(path), "--json", *build_flags(settings)]) == 0
    return list(map(json.loads, capsys.readouterr().out.splitlines()))


def get_comparable_fields(result):
    return result["key"], result["window"] | {"offsets": None}, result["itemsets"]


def test_the_lines_of_an_order_make_one_basket(environment, capsys, tmp_path):
    lines = list(islice(read_invoice_lines(), 30_000))
    path = tmp_path / "lines.jsonl"
    path.write_text("\n".join(map(json.dumps, lines)))
    settings = BY_ORDER | {"basket_gap": "2s", "min_support": "2%"}
    [expected] = mine_file(capsys, path, settings)
    order_count = expected["window"]["baskets"]
    environment.create_topic(6)
    environment.start_worker(**settings, window=order_count, slide=order_count).wait_for_state(
        "working"
    )
    replay_lines(environment, lines, 10_000)
    assert get_comparable_fields(environment.wait_for_results(1)[0]) == get_comparable_fields(
        expected
    )
    assert any(len(itemset["items"]) > 1 for itemset in expected["itemsets"])
    assert environment.read_topic(environment.dead_letter_topic) == []


@pytest.mark.soak
@pytest.mark.parametrize("min_count", [20, 5])
def test_a_year_by_order_and_country_in_weeks(environment, capsys, min_count):
    """At a `min_count` that small countries reach, the largest has too many itemsets."""
    settings = BY_ORDER | {"basket_gap": "1m", "window": "7d", "slide": "1d"}
    settings |= {"window_by": "Country", "min_count": min_count}
    if min_count == 5:
        settings["filter"] = "Country != 'United Kingdom'"
    expected = mine_file(capsys, get_data_path("online-retail.csv.gz"), settings)
    environment.create_topic(6)
    environment.start_worker(**settings).wait_for_state("working")
    replay_lines(environment, list(read_invoice_lines()), 10_000)
    environment.wait_for_commit()
    expected_closed = [
        get_comparable_fields(result)
        for result in takewhile(lambda result: result["window"]["full"], expected)
    ]
    actual = map(get_comparable_fields, environment.wait_for_results(len(expected_closed)))
    assert sorted(actual, key=str) == sorted(expected_closed, key=str)
    assert environment.read_topic(environment.dead_letter_topic) == []
    print(f"{len(expected_closed):,} windows")
