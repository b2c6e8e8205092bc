"""Files exported by other programs are read correctly, or rejected with flags that read them."""

# ruff: noqa: E501 (the content of a test file is easier to read on one line)

import io
import json
import re
import shlex
import sys
from typing import NamedTuple

import pytest


class MiningSummary(NamedTuple):
    basket_count: int
    itemset_counts: dict[str, int]
    """Keyed by the items, joined with spaces."""


class MiningRun(NamedTuple):
    summary: MiningSummary | None
    """None if the command failed."""
    stderr: str


GROCERY_SUMMARY = MiningSummary(4, {"oil rice": 3, "soap": 2})
GROUPED_SUMMARY = MiningSummary(4, {"oil rice": 2, "soap": 2})
NUMERIC_SUMMARY = MiningSummary(4, {"1 2": 3, "3": 2})
EVENT_LOG_FLAGS = "--items EventId --time Time --basket-every 1m"

ROW_NUMBERS_CSV = ",goods\n1,rice,oil\n2,rice,oil,soap\n3,soap\n4,oil,rice\n"
PADDED_HEADER_CSV = "itemList,,\nrice,oil,\nrice,oil,soap\nsoap,,\noil,rice,\n"
POINT_OF_SALE_CSV = "".join(
    f"2026-03-{day},10:1{order}:01,{order},{item}\n"
    for day, order, items in [
        (19, 1, "rice oil"),
        (19, 2, "soap"),
        (20, 3, "soap"),
        (20, 4, "rice oil"),
    ]
    for item in items.split()
)
MEMBERS_CSV = (
    "Member,Day,Product\n7,21-03-2026,rice\n7,21-03-2026,oil\n8,21-03-2026,soap\n"
    "7,25-03-2026,soap\n8,26-03-2026,rice\n8,26-03-2026,oil\n"
)
SPLIT_TIMESTAMP_CSV = (
    "Date,Time,EventId\n260309,101501,rice\n260309,101530,oil\n260309,114002,soap\n"
    "260309,91502,soap\n260310,101510,rice\n260310,101511,oil\n"
)
ARFF_TEMPLATE = "% a shop\n@relation shop\n@attribute 'rice' {0}\n@ATTRIBUTE oil {0}\n@attribute soap {0}\n@data\n"
QUANTITY_TABLE_CSV = "Invoice,rice,oil,soap\nA1,2,6,0\nA2,1,12,3\nA3,0,0,4\nA4,5,3,0\n"
CELLS_AND_ONE_HOT_CSV = (
    "V1,V2,V3,rice,oil,soap\nrice,oil,,1,1,0\nsoap,,,0,0,1\noil,rice,soap,1,1,1\nrice,oil,,1,1,0\n"
)
ORDER_LINES_CSV = "Order,Sku,Quantity\n1,rice,12\n1,oil,6\n2,rice,10\n2,oil,24\n3,soap,2\n4,soap,\n"


@pytest.fixture
def mine_text(tmp_path, mfi):
    def run_mine(text, flags="", name="data.csv"):
        (tmp_path / name).write_text(text)
        path = name if name == "-" else str(tmp_path / name)
        run = mfi("mine", path, "--min-count", "2", "--json", *shlex.split(flags))
        if run.code:
            return MiningRun(None, run.err)
        result = json.loads(run.out)
        counts = {" ".join(itemset["items"]): itemset["count"] for itemset in result["itemsets"]}
        return MiningRun(MiningSummary(result["window"]["baskets"], counts), run.err)

    return run_mine


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        (ROW_NUMBERS_CSV, "", GROCERY_SUMMARY),
        (ROW_NUMBERS_CSV, "--header", GROCERY_SUMMARY),
        (PADDED_HEADER_CSV, "--header", GROCERY_SUMMARY),
        (
            "TID,Items\nT1,rice,oil\nT2,rice,oil,soap\nT3,soap\nT4,oil,rice\n",
            "--header",
            GROCERY_SUMMARY,
        ),
        (MEMBERS_CSV, "--basket-by Member,Day --items Product", GROUPED_SUMMARY),
        (MEMBERS_CSV, "--basket-by 1,2 --items 3", GROUPED_SUMMARY),
        (
            MEMBERS_CSV.replace("Member,Day", '"a,b",Day'),
            "--basket-by a,b --items 3",
            (2, {"oil rice soap": 2}),
        ),
        (ARFF_TEMPLATE.format("{ t}") + "t,t,?\nt,t,t\n?,?,t\nt,t,?\n", "", GROCERY_SUMMARY),
        (
            ARFF_TEMPLATE.format("{ t}") + "t,t,?\nt,t,t\n?,?,t\nt,t,?\n?,?,?",
            "",
            (5, GROCERY_SUMMARY.itemset_counts),
        ),
        (
            ARFF_TEMPLATE.format("{f,t}") + "{0 t, 1 t}\n{0 t,1 't',2 t}\n{2 t}\n{0 t,1 t}\n",
            "",
            GROCERY_SUMMARY,
        ),
        (
            ARFF_TEMPLATE.format("string") + "'a, b',?,c\n'a, b',?,d\n",
            "--fields '*'",
            (2, {"rice=a, b": 2}),
        ),
        (
            ARFF_TEMPLATE.format("string") + "?,?,?\na,?,c\n\n?,?,?\na,?,d\n",
            "--fields '*'",
            (4, {"rice=a": 2}),
        ),
        ("rice\toil\nd\td\n\tclass\na\tb\n?\t?\n\na\tc\n", "--fields '*'", (3, {"rice=a": 2})),
        ("rice\toil\nd\td\n\tclass\na\tb\n  \n\t\na\tc\n", "--fields '*'", (2, {"rice=a": 2})),
        (
            ARFF_TEMPLATE.format("string") + "a,?,c\n  \n,,\na,?,d\n",
            "--fields '*'",
            (2, {"rice=a": 2}),
        ),
        (
            "@CONVERTED_FROM_TEXT\n@ITEM=1=rice\n@ITEM=2=oil\n@ITEM=3=soap\n1 2\n1 2 3\n3\n1 2\n",
            "",
            GROCERY_SUMMARY,
        ),
        ("1 -1 2 -1 -2\n1 2 -1 3 -1 -2\n3 -1 -2\n2 -1 1 -1 -2\n", "", NUMERIC_SUMMARY),
        ("1 2:9:4 5\n1 2 3:12:4 5 3\n3:5:5\n2 1:9:5 4\n", "", NUMERIC_SUMMARY),
        (
            '"","items"\n"1","{rice,oil}"\n"2","{oil,rice,soap}"\n"3","{soap}"\n"4","{rice,oil}"\n',
            "--items items",
            GROCERY_SUMMARY,
        ),
        (
            "id,items\n1,['rice' 'oil']\n2,['oil' 'rice' 'soap']\n3,['soap']\n4,['rice' 'oil']\n",
            "--items items",
            GROCERY_SUMMARY,
        ),
        (
            'id;items\n1;["rice","oil"]\n1;[]\n2;["oil","rice"]\n',
            "--basket-by id --items items --delimiter ;",
            (2, {"oil rice": 2}),
        ),
        (
            "['rice', 'oil']\n['oil', 'rice', 'soap']\n['soap']\n['rice', 'oil']\n",
            "",
            GROCERY_SUMMARY,
        ),
        ("{rice,oil}\n{oil,rice,soap}\n{soap}\n{rice,oil}\n", "", GROCERY_SUMMARY),
        (
            '"","V1","V2","V3"\n"1","rice","oil",NA\n"2","rice","oil","soap"\n"3","soap",NA,NA\n"4","rice","oil",NA\n',
            "",
            GROCERY_SUMMARY,
        ),
        ('"id","sku"\n1,"NA"\n1,NA\n2,"NA"\n3,NA\n', "--basket-by id --items sku", (3, {"NA": 2})),
        ("rice,oil,NaN\nrice,oil,soap\nsoap,NaN,NaN\nrice,oil,NaN\n", "", GROCERY_SUMMARY),
        ("tea,NA\njam,EU\ntea,NA\n", "", (3, {"NA tea": 2})),
        (QUANTITY_TABLE_CSV, "--header", GROCERY_SUMMARY),
        ("rice,oil,soap\n2,6,\n3,12,3\n,,4\n5,3,\n", "--header", GROCERY_SUMMARY),
        ("rice,oil,soap\n2,0,4\n3,2,0\n5,1,0\n", "--header", (3, {"oil rice": 2})),
        ("cart,update,pay\n1,1,0\n1,1,1\n0,0,1\n", "", (3, {"cart update": 2, "pay": 2})),
        ("rice,oil,soap\n1,1,NULL\n1,1,1\nNULL,NULL,1\n1,1,NULL\n", "", GROCERY_SUMMARY),
        (
            "rice;oil;soap\n1,00;1,00;0,00\n1,00;1,00;1,00\n0,00;0,00;1,00\n1,00;1,00;0,00\n",
            "--delimiter ;",
            GROCERY_SUMMARY,
        ),
        (",0,1,2\n0,1,2.0,\n1,2,1.0,3.0\n2,3,,\n3,1,2.0,\n", "--header", NUMERIC_SUMMARY),
        ("0,1,2\n1,2.0,\n2,1.0,3.0\n3,,\n1,2.0,\n", "--header", NUMERIC_SUMMARY),
        ("id,items\n1,[1 2]\n2,[1 2 3]\n3,[3]\n4,[2 1]\n", "--items items", NUMERIC_SUMMARY),
        (
            'id,items\n1,"frozenset({1, 2})"\n2,"c(1, 2)"\n3,set()\n4,NULL\n',
            "--items items",
            (4, {"1 2": 2}),
        ),
        ('ID,Products\n1,"rice,oil"\n2,rice\n3,tea\n4,jam\n', "--items Products", (4, {"rice": 2})),
        (
            "date,items\n2027-01-01,rice,oil\n2027-01-01,oil,rice,tea\n",
            "--header",
            (2, {"oil rice": 2}),
        ),
        (
            "age\tlens\nyoung old\tnone soft\n\tclass\nold\t?\nold\t?\n",
            "--fields '*'",
            (2, {"age=old": 2}),
        ),
        (
            "id,sku,paid\n1,a,TRUE\n2,a,true\n3,a,false\n",
            "--basket-by id --items sku --filter 'paid == `true`'",
            (2, {"a": 2}),
        ),
        (
            "```csv\nid,rice,oil,soap\n1,1,1,0\n2,1,1,1\n3,0,0,1\n4,1,1,0\n```\n",
            "",
            GROCERY_SUMMARY,
        ),
        ("rice,oil,soap\n2,6,0\n1,12,3\n0,-1,4\n5,3,0\n", "--header", GROCERY_SUMMARY),
        ("Item1,Item2,Item3\n1,2,\n1,2,3\n3,,\n2,1,\n", "", NUMERIC_SUMMARY),
        ("rice\toil\tsoap\nd\td\td\n\t\t\n1\t1\t\n1\t1\t1\n\t\t1\n1\t1\t\n", "", GROCERY_SUMMARY),
        (CELLS_AND_ONE_HOT_CSV, "--items V1,V2,V3", GROCERY_SUMMARY),
        (CELLS_AND_ONE_HOT_CSV, "--items rice,oil,soap", GROCERY_SUMMARY),
        (
            "Time,EventId\nMon Mar 09 10:15:01 2026,a\nMon Mar 09 10:15:30 2026,b\nMon Mar 09 11:40:02 2026,a\nMon Mar 09 11:40:40 2026,b\n",
            EVENT_LOG_FLAGS,
            (2, {"a b": 2}),
        ),
        (
            ORDER_LINES_CSV,
            "--basket-by Order --items Sku --filter \"Quantity > '5'\"",
            (2, {"oil rice": 2}),
        ),
        (
            ORDER_LINES_CSV,
            "--basket-by Order --items Sku --filter 'Quantity > `5`'",
            (2, {"oil rice": 2}),
        ),
    ],
)
def test_layout_is_inferred(mine_text, text, flags, expected):
    run = mine_text(text, flags)
    assert run.summary == expected, run.stderr


@pytest.mark.parametrize(
    ("text", "flags", "suggested_flags", "expected"),
    [
        (POINT_OF_SALE_CSV, "", "--basket-by 3 --items 4", GROUPED_SUMMARY),
        (PADDED_HEADER_CSV, "", "--header", GROCERY_SUMMARY),
        (
            "2027-01-02 10:15 rice oil\n2027-01-02 10:16 oil rice tea\n",
            "--delimiter space",
            "--items 3-",
            (2, {"oil rice": 2}),
        ),
        ("cart,order\nhome,search\nhome,search\n", "", "--no-header", (3, {"home search": 2})),
        (
            "rice,oil,soap\n" + "2,6,0\n3,0,2\n" * 5,
            "--header",
            "--header --items 1-3",
            (10, {"oil rice": 5, "rice soap": 5}),
        ),
        ("2027-01-02,rice,oil\n2027-01-02,oil,rice\n" * 2, "", "--items 2-", (4, {"oil rice": 4})),
        (ROW_NUMBERS_CSV.partition("\n")[2], "", "--items 2-", GROCERY_SUMMARY),
        (MEMBERS_CSV, "", "--basket-by 'Member,Day' --items 'Product'", GROUPED_SUMMARY),
        (SPLIT_TIMESTAMP_CSV, EVENT_LOG_FLAGS, "--time 'Date,Time'", GROUPED_SUMMARY),
        (QUANTITY_TABLE_CSV, "", "--header", GROCERY_SUMMARY),
        (CELLS_AND_ONE_HOT_CSV, "", "--header --items 4-6", GROCERY_SUMMARY),
        (
            "rice,oil,soap,Age\n1,1,0,31\n1,1,1,47\n0,0,1,22\n1,1,0,31\n",
            "--header",
            "--header --items 1-3",
            GROCERY_SUMMARY,
        ),
        (
            "id,goods\n1,rice|oil\n2,oil|rice|soap\n3,soap\n4,oil|rice\n",
            "--delimiter ,",
            "--items 'goods'",
            GROCERY_SUMMARY,
        ),
        (
            "Customer,Sku\n7.0,rice\n7.0,oil\n,soap\n8.0,rice\n8.0,oil\n",
            "--basket-by Customer --items Sku",
            "--filter Customer",
            (2, {"oil rice": 2}),
        ),
        (
            "Customer ID,Sku\n7,rice\n,soap\n8,rice\n",
            "--basket-by customerid --items Sku",
            "--filter '\"Customer ID\"'",
            (2, {"rice": 2}),
        ),
    ],
)
def test_error_suggests_flags_that_read_the_file(mine_text, text, flags, suggested_flags, expected):
    failed_run = mine_text(text, flags)
    assert failed_run.summary is None
    assert suggested_flags in failed_run.stderr
    retained_flags = re.sub(r"--(time \w+|header)", "", flags)
    run = mine_text(text, f"{retained_flags} {suggested_flags}")
    assert run.summary == expected, run.stderr


def test_numeric_filter_rejects_non_numeric_cell(mine_text):
    text = ORDER_LINES_CSV + '5,tea,"7,5"\n'
    flags = "--basket-by Order --items Sku --filter"
    failed_run = mine_text(text, f"{flags} 'Quantity > `5`'")
    assert failed_run.summary is None
    assert re.search(r"line 8: .*'7,5' is no number.*to_number", failed_run.stderr)
    assert mine_text(text, f"{flags} \"Quantity > '5'\"").summary is None
    assert mine_text(text, f"{flags} 'to_number(Quantity) > `5`'").summary == (2, {"oil rice": 2})


def test_inferred_format_is_reported_on_stderr(mine_text):
    run = mine_text(
        "Sales\n\n" + ORDER_LINES_CSV.replace(",", ";"), "--basket-by Order --items Sku"
    )
    expected = "(one item a row; split at semicolons; header on line 3): 4 baskets, 3 items.\n"
    assert re.fullmatch(rf"Read \S+data.csv {re.escape(expected)}", run.stderr)
    run = mine_text('["a"]\n', name="data.jsonl")
    assert run.stderr.endswith("(JSON records): 1 basket, 1 item.\n")


def test_stdin_is_read_like_a_file(mine_text, monkeypatch):
    def mine_stdin(text):
        stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(text.encode())))
        monkeypatch.setattr(sys, "stdin", stdin)
        return mine_text("", name="-")

    for item in ("milk", "whole milk"):
        text = f"{item}\nbread\n" * 150 + f"{item},bread\n" * 3
        assert mine_stdin(text).summary == mine_text(text).summary == (303, {f"bread {item}": 3})
    failed_run = mine_stdin("a b\n" * 20 + "c d,e f\n")
    assert failed_run.summary is None
    assert "--delimiter space or --delimiter ','" in failed_run.stderr


def test_empty_result_does_not_mention_unused_flags(tmp_path, mfi):
    (tmp_path / "a.csv").write_text("a,b\nc\n")
    output = mfi("mine", tmp_path / "a.csv", "--min-count", "2").out
    assert "A lower one finds more" in output
    assert "--min-support" not in output


@pytest.mark.parametrize("null_token", ["NULL", "NaN", "NA", "\\N"])
@pytest.mark.parametrize("basket_by", ["'Order No'", "'Order No,Shop'"])
@pytest.mark.parametrize("order_count", [2, 100_000], ids=["row path", "columnar path"])
def test_null_token_is_rejected_as_basket_id(tmp_path, mfi, null_token, basket_by, order_count):
    rows = "".join(f"{order},rice,north\n{order},oil,north\n" for order in range(order_count))
    path = tmp_path / "lines.csv"
    path.write_text(f"Order No,Sku,Shop\n{rows}{null_token},soap,north\n{null_token},tea,north\n")
    command = ["mine", str(path), "--json", *shlex.split(f"--items Sku --basket-by {basket_by}")]
    failed_run = mfi(*command)
    assert failed_run.code == 1
    assert "stands for a missing id" in failed_run.err
    suggested_flags = shlex.split(failed_run.err.partition(", give ")[2])
    result = json.loads(mfi(*command, *suggested_flags).out)
    assert result["window"]["baskets"] == order_count


def test_na_is_a_valid_id_among_alphabetic_ids(mine_text):
    text = "Region,Sku\nNA,rice\nEU,rice\nNA,oil\nEU,oil\n"
    assert mine_text(text, "--basket-by Region --items Sku").summary == (2, {"oil rice": 2})
