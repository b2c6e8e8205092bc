"""Reading text files: format detection, layouts, dates and errors."""

import gzip
import io
import json
import os
import sys
import threading

import pytest

from mfi_worker.config import Settings
from mfi_worker.files import read_file, read_raw_messages
from mfi_worker.model.errors import FatalError, UsageError
from tests.support.data import get_data_path

EXPECTED_BASKETS = [["bread", "milk"], ["tea"], ["jam", "milk", "tea"]]
ORDER_LINES = "Order,Item,Qty\n1,bread,2\n1,milk,0\n2,tea,10\n"
ORDER_SETTINGS = {"basket_by": "Order", "items": "Item"}


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write_content


def read_record_batches(path, **settings):
    return [result.records for result in read_file(path, Settings(**settings))]


def read_baskets(path, **settings):
    batches = read_record_batches(path, **settings)
    return [sorted(basket) for batch in batches for basket in batch.to_baskets().tolist()]


def read_session_ids(path, **settings):
    batches = read_record_batches(path, **settings)
    return [session_id for batch in batches for session_id in batch.session_ids.to_strings()]


def read_line_numbers(path, **settings):
    batches = read_record_batches(path, **settings)
    return [position for batch in batches for position in batch.positions.tolist()]


def parse_time_column(write_file, *cells, **settings):
    path = write_file("When;Item\n" + "".join(f"{cell};a\n" for cell in cells))
    batches = read_record_batches(path, time="When", fields=["Item"], **settings)
    return [timestamp for batch in batches for timestamp in batch.timestamps.tolist()]


def read_raw_json(path):
    return [
        json.loads(message) for batch in read_raw_messages(path, Settings()) for message in batch
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.dat", "bread milk \n\ntea\njam\tmilk  tea"),
        ("a.dat.gz", gzip.compress(b"bread milk\ntea\njam milk tea\n", mtime=0)),
        ("a.txt", "bread,milk\ntea\njam,milk,tea\n"),
        ("a.csv", "\ufeffbread,milk,\r\ntea,,\r\n,,\r\njam, milk ,tea\r\n"),
        ("a.csv", 'sep=;\nbread;"milk"\rtea\rjam;milk;tea'),
        ("a.tsv", "bread\tmilk\ntea\njam\tmilk\ttea\n"),
        ("a.csv", "Item 1,Item 2,Item 3\nbread,milk,\ntea,,\njam,milk,tea\n"),
        ("a.csv", ",0,1,2\n0,bread,milk,\n1,tea,,\n2,jam,milk,tea\n"),
        ("a.csv", "bread,jam,milk,tea\n1,0,1,0\n0,0,0,1\n0,1,1,1\n"),
        (
            "a.csv",
            "Sales\n\nID;bread;jam;milk;tea\n1;TRUE;;TRUE\n2;;;;TRUE\n3;FALSE;TRUE;TRUE;TRUE",
        ),
        ("a.jsonl", '["bread","milk"]\n\n{"items":["tea"]}\r\n["jam","milk","tea"]'),
        ("a.json", json.dumps(EXPECTED_BASKETS)),
        ("a", json.dumps([{"items": basket} for basket in EXPECTED_BASKETS], indent=2)),
        ("a.json", "\n".join(json.dumps(basket, indent=1) for basket in EXPECTED_BASKETS)),
    ],
)
def test_every_format_yields_the_same_baskets(write_file, name, content):
    assert read_baskets(write_file(content, name)) == EXPECTED_BASKETS


@pytest.mark.parametrize(
    "rows",
    [
        ["a,b", "c,d"],
        ["item1,item2", "item3,item4"],
        ["1,2,3", "1,2,4", "2,3,4", "5,6,7"],
        ["a,b", "x,y", "t,x"],
        ["bread,milk", "bread,jam", "eggs,milk", "tea,jam"] * 5,
        ["caviar,truffle", *["bread,milk", "milk,tea", "tea,bread"] * 10],
        ["whole milk", "rolls,soda"],
        ["a,b", "x", "x"],
    ],
)
def test_basket_rows_are_not_detected_as_a_table(write_file, rows):
    assert read_baskets(write_file("\n".join(rows))) == [sorted(row.split(",")) for row in rows]


@pytest.mark.parametrize(
    ("content", "expected_hint"),
    [
        (ORDER_LINES, "--basket-by 'Order' --items 'Item'"),
        ("Report\n\nBeleg;Ware\n1;Brot\n1;Milch\n", "--basket-by"),
        ("1,bread\n1,milk\n2,tea\n3,tea\n", "--basket-by 1 --items 2"),
        ("cap,odor\n" + "flat,none\nbell,foul\n" * 6, "--fields"),
        ("bread,milk\n2,0\n1,3\n", "is a table"),
        ('"bread,milk"\n"tea,jam"\n', "--items 1"),
        ("bread milk\ntea jam\n", "--delimiter space"),
        ("1,0,1\n0,1,1\n1,1,0\n", "one-hot"),
        ("a,b,c\n0,0,2\n3,0,0\n", "table of numbers"),
        ("Sales report\n\n" + "a,b\nb\n" * 3, "above line 2"),
        ("# made by export\na,b\nb\n", "title or comment"),
    ],
)
def test_table_without_layout_settings_is_rejected(write_file, content, expected_hint):
    with pytest.raises(UsageError, match=expected_hint):
        read_baskets(write_file(content))
    assert read_baskets(write_file(content), header=False)


def test_long_format_yields_one_record_per_row(write_file):
    path = write_file(
        "Sales\n\n" + ORDER_LINES.upper().replace(",", ";") + "ORDER;ITEM;QTY\n3;JAM\n"
    )
    assert read_baskets(path, **ORDER_SETTINGS) == [["BREAD"], ["MILK"], ["TEA"], ["JAM"]]
    assert read_session_ids(path, **ORDER_SETTINGS) == ["1", "1", "2", "3"]
    assert read_line_numbers(path, **ORDER_SETTINGS) == [4, 5, 6, 8]
    with pytest.raises(UsageError, match="--basket-by"):
        read_baskets(path, items="Item")


def test_columns_can_be_selected_by_number(write_file):
    for content in ("1,a\n1,b\n2,c\n", ORDER_LINES):
        assert read_session_ids(write_file(content), basket_by="1", items="2") == ["1", "1", "2"]


def test_filters_and_globs_apply_to_rows(write_file):
    path = write_file(ORDER_LINES)
    assert read_baskets(path, **ORDER_SETTINGS, filter="qty > `1`", exclude=["t*"]) == [
        ["bread"],
        [],
    ]
    assert read_baskets(path, **ORDER_SETTINGS, filter="Order == '2'") == [["tea"]]
    assert read_baskets(
        write_file("a b\nc\n", "a.dat"), filter="length(@) > `1`", include=["a"]
    ) == [["a"]]


def test_attribute_table_yields_name_value_items(write_file):
    path = write_file("Shop,Cap,Odor\ns,flat,none\nt,bell,\n")
    assert read_baskets(path, fields=["*"], window_by="shop") == [
        ["Cap=flat", "Odor=none"],
        ["Cap=bell"],
    ]
    assert read_baskets(path, fields=["odor"]) == [["Odor=none"], []]


@pytest.mark.parametrize("cell", ['"bread, milk"', "bread|milk", "\"['bread', 'milk']\""])
def test_list_column_is_split_into_items(write_file, cell):
    assert read_baskets(write_file(f"id,goods\n1,{cell}\n"), items="goods") == [["bread", "milk"]]


def test_unknown_column_error_suggests_closest_name(write_file):
    with pytest.raises(UsageError, match=r"no column 'Itme'\. Did you mean 'Item'"):
        read_baskets(write_file(ORDER_LINES), basket_by="Order", items="Itme")


@pytest.mark.parametrize(
    "cell",
    [
        "2027-01-31 14:30",
        "2027/1/31 14:30:00",
        "31.01.2027 14:30",
        "1/31/27 2:30 PM",
        "31-Jan-2027 15:30 +01:00",
        "Sunday, January 31st, 2027 at 2:30pm",
        "1801405800",
        "Sun Jan 31 14:30:00 2027",
        "Sun Jan 31 14:30:00 UTC 2027",
        "Sun Jan 31 15:30:00 +0100 2027",
        "Sun, 31 Jan 2027 09:30:00 -0500",
        "Sun Jan 31 2027 15:30:00 GMT+0100 (Central European Standard Time)",
        "[31/Jan/2027:16:30:00 +0200]",
        "31-JAN-27 14:30",
        "2:30 PM 31 January 2027",
    ],
)
def test_date_formats_parse_to_the_same_timestamp(write_file, cell):
    assert parse_time_column(write_file, cell) == [1_801_405_800_000]


@pytest.mark.parametrize(
    "cell",
    ["Jan 31 14:30:00", "January 2027", "31 Jan 2027 14:30 CST", "31/31/2027", "14:30 15:30"],
)
def test_incomplete_or_invalid_timestamp_is_rejected(write_file, cell):
    with pytest.raises(FatalError, match="line 3: --time finds"):
        parse_time_column(write_file, "2027-01-31", cell)


def test_date_order_is_inferred_only_from_unambiguous_dates(write_file):
    february_first_ms = 1_801_440_000_000
    assert parse_time_column(write_file, "01/02/2027", date_order="dmy") == [february_first_ms]
    assert (
        parse_time_column(write_file, *["02/01/2027"] * 60_000, "02/13/2027")[0]
        == february_first_ms
    )
    with pytest.raises(FatalError, match=r"line 2: .*--date-order"):
        parse_time_column(write_file, "01/02/2027")
    with pytest.raises(FatalError, match=r"line 3: .*in the order dmy"):
        parse_time_column(write_file, "13/02/2027", "02/13/2027")


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected_error"),
    [
        ("a.jsonl", '["a"]\n\n["b"\n', {}, "a.jsonl, line 3: not JSON"),
        ("a.json", '[\n["a"],\n["b"]\n["c"]]', {}, "line 4: not JSON"),
        ("a.json", '[\n["a"],\n["b"]', {}, "the file ends"),
        ("a.json", '[\n["a"],\n{"x": 1}]', {}, "line 3: .*--items"),
        ("a.csv", 'a,b\n"c\nd",e\n"f,g\nh\n', {}, "line 4: a quoted cell"),
        ("a.csv", ORDER_LINES + "3,a,b,1\n", ORDER_SETTINGS, "line 5: 4 cells"),
        (
            "a.csv",
            ORDER_LINES + ",a,1\n",
            ORDER_SETTINGS,
            "line 5: --basket-by 'Order' finds no value",
        ),
        ("a.csv", "a,b\n" + "1,0\n" * 1000 + "2,0\n", {}, "line 1002: '2' in a one-hot"),
        ("a.csv", "caf\xe9".encode("cp1252"), {}, "--encoding"),
        ("a.csv", "a,b".encode("utf-16-le"), {}, "--encoding"),
        ("a.dat.gz", gzip.compress(b"a b\n", mtime=0)[:-6], {}, "cannot be read to its end"),
        ("a.xlsx", "", {}, "as CSV"),
    ],
)
def test_error_reports_file_line_and_cause(write_file, name, content, settings, expected_error):
    with pytest.raises(FatalError, match=expected_error):
        read_baskets(write_file(content, name), **settings)


def test_explicit_encoding_is_used(write_file):
    assert read_baskets(write_file("caf\xe9,a".encode("utf-16")), encoding="utf-16") == [
        ["a", "caf\xe9"]
    ]


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.dat"])
def test_empty_file_has_no_baskets(write_file, name):
    assert read_baskets(write_file("\n", name)) == []


def test_gzipped_stdin_is_read_and_left_open(monkeypatch):
    data = io.BufferedReader(io.BytesIO(gzip.compress(b"1 2\n3\n", mtime=0)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data))
    assert read_baskets("-") == [["1", "2"], ["3"]]
    assert not sys.stdin.closed


@pytest.mark.parametrize("name", ["a.dat", "a.jsonl", "a.json"])
def test_large_file_is_read_in_batches(write_file, name):
    rows = [list(map(str, range(start, start + 10))) for start in range(10_000, 35_000)]
    lines = list(map(" ".join if name == "a.dat" else json.dumps, rows))
    text = "[" + ",\n".join(lines) + "]" if name == "a.json" else "\n".join(lines)
    batches = list(read_file(write_file(text, name), Settings()))
    assert max(len(batch.indices) for batch in batches) < 11_000
    assert [index for batch in batches for index in batch.indices] == list(range(1, 25_001))
    assert [
        sorted(basket) for batch in batches for basket in batch.records.to_baskets().tolist()
    ] == rows


def test_raw_messages_preserve_rows(write_file):
    assert read_raw_json(write_file(ORDER_LINES))[0] == {"Order": "1", "Item": "bread", "Qty": "2"}
    assert read_raw_json(write_file("a,b,\nb,,\n")) == [["a", "b"], ["b"]]
    assert read_raw_json(write_file('[{"x": 1}, [2]]', "a.json")) == [{"x": 1}, [2]]


def test_groceries_dataset_has_one_basket_per_row():
    baskets = read_baskets(str(get_data_path("groceries.csv")))
    assert len(baskets) == 9835
    assert len(set().union(*baskets)) == 169


@pytest.mark.parametrize(
    ("name", "basket_by", "items", "row_count", "basket_count"),
    [
        ("bakery.csv", "Transaction", "Item", 21_293, 9531),
        ("online-retail.csv.gz", "InvoiceNo", "StockCode", 541_909, 25_900),
    ],
)
def test_public_datasets_in_long_format(name, basket_by, items, row_count, basket_count):
    path = str(get_data_path(name))
    session_ids = read_session_ids(path, basket_by=basket_by, items=items)
    assert len(session_ids) == row_count
    assert len(set(session_ids)) == basket_count
    with pytest.raises(UsageError, match=f"--basket-by '{basket_by}' --items '{items}'"):
        read_baskets(path)


def test_headerless_attribute_table_keeps_its_first_row(write_file):
    path = write_file("flat,none\nbell,none\nflat,foul\n")
    with pytest.raises(UsageError, match="--no-header"):
        read_baskets(path, fields=["*"])
    assert read_baskets(path, fields=["*"], header=False)[0] == ["1=flat", "2=none"]


def test_header_setting_does_not_turn_one_hot_cells_into_items(write_file):
    with pytest.raises(UsageError, match="one-hot"):
        read_baskets(write_file("a,b,c,note\n1,0,1,ok\n0,1,1,ok\n"), header=True)


@pytest.mark.parametrize(
    "records",
    [
        ['["a","b"]\n', '["c"]\n', '["d"]\n'],
        ["a b\n", "c\n", "d\n"],
        ["a,b\r\n", '"c\n"\r\n', "d\r\n"],
        ['{\n "items": ["a", "b"]\n}\n', '{\n "items": ["c"]\n}\n', '{\n "items": ["d"]\n}\n'],
    ],
)
def test_streaming_reader_yields_records_as_they_arrive(monkeypatch, records):
    monkeypatch.setattr("mfi_worker.files.text_file._HEAD_LINGER_SECONDS", 0.01)
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd) as stdin, os.fdopen(write_fd, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        # If the reader blocks for more input, closing the pipe makes the next write fail.
        watchdog = threading.Timer(20, pipe.close)
        watchdog.start()
        batches = read_file("-", Settings(), streaming=True)
        received_baskets = []
        for record in records:
            pipe.write(record.encode())
            received_baskets.append(next(batches).records.to_baskets().tolist())
        watchdog.cancel()
        pipe.close()
        assert received_baskets == [[["a", "b"]], [["c"]], [["d"]]]
        assert list(batches) == []
