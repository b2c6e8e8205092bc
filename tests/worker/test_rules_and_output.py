"""Rules, output filters, labels and CSV output, through the commands and the worker."""

import csv
import io
import json
import random
import subprocess
from fractions import Fraction
from pathlib import Path

import pytest

from mfi_worker.display.live_table import LiveTable
from mfi_worker.files.labels import read_labels
from mfi_worker.model.errors import UsageError
from tests.support import oracle
from tests.support.baskets import generate_short_baskets
from tests.support.data import get_data_path, read_csv_baskets
from tests.support.durations import SECOND
from tests.support.oracle import get_itemset_counts
from tests.support.simulation import Simulation
from tests.support.workers import build_flags

BASKETS = generate_short_baskets(random.Random(0), 300, 12)
FILTERS = {"max_size": 3, "min_lift": 1.1, "max_consequent": 1, "rank_by": "lift"}


@pytest.fixture
def write_file(tmp_path):
    """Returns a function that writes text, or a list as JSON Lines, and returns the path."""

    def write(content, name="baskets.jsonl"):
        path = tmp_path / name
        path.write_text(
            content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        )
        return path

    return write


def assert_result_matches_oracle(result, baskets, target):
    rules = oracle.mine_rules(baskets, 4, Fraction(2, 5), consequent=["i[1-6]*"], **FILTERS)
    itemsets = oracle.mine_itemsets(baskets, 4, target, 3)
    assert oracle.get_rule_tuples(result) == rules[:9]
    assert get_itemset_counts(result) == itemsets[:9]
    assert (result["total_rules"], result["total_itemsets"]) == (len(rules), len(itemsets))
    assert result["filters"] == FILTERS | {
        "top": 9,
        "min_confidence": 0.4,
        "consequent": ["i[1-6]*"],
    }
    assert (result["target"], result["algorithm"]) == (target, "hmine")


@pytest.mark.parametrize("target", ["maximal", "closed", "all"])
def test_rules_of_a_file_and_of_every_slide_match_the_oracle(mfi, write_file, target):
    settings = FILTERS | {"min_confidence": "40%", "consequent": "i[1-6]*", "target": target}
    settings |= {"min_count": 4, "top": 9}
    command = "mine", write_file(BASKETS), "--json", *build_flags(settings)
    assert_result_matches_oracle(json.loads(mfi(*command).out), BASKETS, target)
    file_results = map(json.loads, mfi(*command, "--window=200").out.splitlines())
    with Simulation(window=200, remine_every="10s", remine_target=target, **settings) as simulation:
        for basket in BASKETS:
            simulation.send(basket)
        worker_results = simulation.run_until_remined().get_results()
        for sequence, results in enumerate(zip(worker_results, file_results, strict=True), 1):
            for result in results:
                assert_result_matches_oracle(result, BASKETS[: 20 * sequence][-200:], target)
        assert_result_matches_oracle(simulation.get_results("remine")[0], BASKETS[-200:], target)
        assert simulation.get_metric("disagreements_total") == 0


def test_a_single_basket_is_not_frequent_by_default():
    with Simulation(window_by="customer", min_count=None) as simulation:
        for customer, items in (("x", "ab"), ("y", "ab"), ("y", "abc")):
            simulation.send({"customer": customer, "items": list(items)})
        results = simulation.run(6 * SECOND).get_results()
    itemsets_by_key = {result["key"]: get_itemset_counts(result) for result in results}
    assert itemsets_by_key == {"x": [], "y": [(("a", "b"), 2)]}


def test_a_tombstone_has_the_reason_for_the_removal():
    windows = [
        ["ab", "ab", "", ""],
        ["abc", "abc", "", ""],
        ["abc", "abcd", "d", "d"],
        ["e", "e", "", ""],
    ]
    with Simulation(window=4, slide=4, min_count=2, top=1, changes_topic="changes") as simulation:
        for window in windows:
            for items in window:
                simulation.send(list(items))
        messages = simulation.run(SECOND).read_topic("changes")
    tombstones = [
        ("".join(json.loads(message.key())["items"]), *message.headers())
        for message in messages
        if message.value() is None
    ]
    assert tombstones == [
        ("ab", ("reason", b"grew")),
        ("abc", ("reason", b"filtered")),
        ("d", ("reason", b"ended")),
    ]


def test_a_table_reports_what_the_filters_omit(mfi, write_file):
    path = write_file([list("abc")] * 3 + [["d"], ["e"]] * 2)
    lines = mfi("mine", path, "--top=1", "--min-confidence=1").out.splitlines()
    assert [line for line in lines if " of " in line or "left out" in line] == [
        "Result 1: 1 of 3 maximal itemsets in 7 baskets, min count 2",
        "2 left out by --top 1",
        "1 of 12 rules",
        "11 left out by --top 1",
    ]
    assert mfi("mine", path, "--min-size=4", "--max-size=4", "--consequent=A").out.splitlines() == [
        "Result 1: 0 of 3 maximal itemsets of up to 4 items in 7 baskets, min count 2",
        "3 left out by --min-size 4",
        "",
        "0 rules",
        "--consequent matches the items' ids, in their own letter case.",
    ]
    assert "is above --max-size 2" in mfi("mine", path, "--min-size=3", "--max-size=2").err


def test_a_sweep_shows_example_itemsets(mfi, write_file):
    path = write_file([list("abcdefg")] * 2 + [["z"]] * 8)
    rows = mfi("mine", path, "--sweep", "--supports=50%,20%").out.splitlines()[2:]
    assert [row.split("  ")[-1] for row in rows] == ["z", "a, b, c, d, e and 2 more"]


def test_csv_output_has_flat_rows_with_labels(mfi, write_file):
    path = write_file([["1", "2"]] * 3 + [["1"]])
    labels_path = write_file('1,Tea\n2,"Jam, red"\n', "labels.csv")
    assert mfi("mine", path, "--csv=rules", "--min-confidence=.8", "--labels", labels_path).out == (
        "kind,key,sequence,start,end,baskets,antecedent,consequent,size,count,support,confidence,"
        'lift\n"window","",1,"","",4,"""Jam, red""","Tea",2,3,0.75,1.0,1.0\n'
    )
    output = mfi("mine", path, "--csv=itemsets", "--window=2", "--slide=2").out
    rows = [(row["sequence"], row["items"]) for row in csv.DictReader(io.StringIO(output))]
    assert rows == [("1", "1, 2"), ("2", "1")]
    result = json.loads(mfi("mine", path, "--json", "--labels", labels_path).out)
    assert get_itemset_counts(result) == [(("1", "2"), 3)]
    for flags, message in (("--csv=rules", "--min-confidence"), ("--csv=itemsets --json", "both")):
        process = mfi("mine", path, *flags.split())
        assert process.code == 2
        assert message in process.err


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\uff1d1", "\t=1", "=a\r\n=b"])
def test_csv_output_escapes_formulas(mfi, write_file, text):
    path = write_file([{"items": [text], "k": text}, {"items": ["named"], "k": text}] * 2)
    labels_path = write_file(f'named,"{text}"\n', "labels.csv")
    output = mfi("mine", path, "--csv=itemsets", "--window-by=k", "--labels", labels_path).out
    rows = list(csv.DictReader(io.StringIO(output)))
    assert [(row["key"][0], row["items"][0]) for row in rows] == [("'", "'")] * 2
    assert len(output.splitlines()) == 3


@pytest.mark.parametrize(
    "text",
    [
        "7,Green tea\n8,Jam\n",
        "\ufeffID;Name\r\n7;Green tea\r\n\r\n 8 ; Jam \r\n",
        "Our products\n\nname\tsku\nGreen tea\t7\nJam\t8\n",
        "Price,Description,StockCode\n1,lost,7\n1,Green tea,7\n2,Green tea,7\n3,,8\n3,Jam,8\n",
        "product,title\n7,Green tea\n8,Jam\n9\n",
        "7 Green tea\n8 Jam\n",
    ],
)
def test_labels_are_read_from_common_table_layouts(write_file, text):
    labels = read_labels(str(write_file(text, "labels.txt")), "utf-8")
    assert labels == {"7": "Green tea", "8": "Jam"}


def test_duplicate_labels_get_their_ids_as_a_suffix(write_file):
    labels = read_labels(str(write_file("7,Tea\n8,Tea\n", "labels.csv")), "utf-8")
    assert labels == {"7": "Tea (7)", "8": "Tea (8)"}


@pytest.mark.parametrize(
    ("text", "message"),
    [("7,Tea,green\n", "more than two cells"), ("7\n", "no row with"), ("", "no row")],
)
def test_an_ambiguous_label_table_is_rejected(write_file, text, message):
    with pytest.raises(UsageError, match=message):
        read_labels(str(write_file(text, "labels.csv")), "utf-8")


def test_a_live_table_shows_the_keys_that_fit():
    live_table = LiveTable({})
    for sequence, key in enumerate("cbab", 1):
        result = {"kind": "window", "key": key, "sequence": sequence, "target": "maximal"}
        result |= {"min_count": 2, "window": {"baskets": 0}, "itemsets": []}
        tables = live_table.update_tables(result, 16)
    titles = [table.heading[0].split(":")[0] for table in tables[:-1]]
    assert titles == ["Result 3 for a", "Result 4 for b"]
    assert tables[-1].footer == ["and 1 more key; see --key"]


@pytest.mark.parametrize("name", ["groceries.csv", "bakery.csv"])
def test_rules_of_real_data_match_the_oracle_with_default_settings(mfi, name):
    baskets = read_csv_baskets(name)
    flags = ["--basket-by=Transaction", "--items=Item"] if name == "bakery.csv" else []
    process = mfi("mine", get_data_path(name), "--json", "--min-confidence=20%", *flags)
    result = json.loads(process.out)
    expected = oracle.mine_rules(baskets, result["min_count"], Fraction(1, 5))
    assert oracle.get_rule_tuples(result) == expected
    assert result["total_rules"] > 20


@pytest.mark.parametrize("title", ["What is bought together?", "What is new?"])
def test_readme_examples_print_the_documented_output(mfi, tmp_path, monkeypatch, title):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    code_block = readme.split(f"## {title}")[1].split("```")[1]
    setup_command, command, *expected_lines = code_block.splitlines()[1:]
    monkeypatch.chdir(tmp_path)
    subprocess.run(setup_command.removeprefix("$ "), shell=True, check=True)
    process = mfi(*command.split()[2:])
    assert (process.err + process.out).splitlines() == expected_lines
