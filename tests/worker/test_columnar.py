"""The columnar path, for Parquet and large CSV files, yields the same records as the row path."""

import csv
import io
import json
import random
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

import pytest

from mfi_worker.config import Settings
from mfi_worker.files import read_file, read_raw_messages
from mfi_worker.files.table_reader import TableExtractor
from mfi_worker.model.errors import FatalError, UsageError

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

START_TIME = datetime(2027, 1, 31, tzinfo=UTC)
COLUMNAR_SETTINGS = [
    {"basket_by": "order", "items": "sku"},
    {"basket_by": "order,shop", "items": "sku", "window_by": "shop", "exclude": ["t*"]},
    {"basket_by": "order", "items": "sku", "time": "day,clock", "filter": "qty > `1` && shop"},
    {"items": "sku,shop", "filter": "qty == `9`"},
    {"items": "sku,shop"},
    {"items": "ale,rye"},
]
FIELDS_SETTINGS = {"fields": ["shop", "qty"]}
"""The columnar path does not support `--fields`."""

SKUS = ["tea", " jam ", "cafe\u0301", "caf\xe9", "", "a,b", '7" tin']
MULTILINE_SKU = "two\nlines"
ROW_COUNT = 600
REGULAR_ROW_COUNT = 200
"""The leading rows of a generated CSV file in which nothing forces the row path."""


class Record(NamedTuple):
    position: int
    items: list[str]
    timestamp_ms: int
    key: str | None
    session_id: str | None


def read_all_records(path, **settings):
    records = []
    for result in read_file(str(path), Settings(**settings)):
        batch = result.records
        nulls = [None] * len(batch)
        columns = zip(
            batch.positions.tolist(),
            map(sorted, batch.to_baskets().tolist()),
            batch.timestamps.tolist(),
            batch.keys.to_strings() if batch.keys else nulls,
            batch.session_ids.to_strings() if batch.session_ids else nulls,
            strict=True,
        )
        records += map(Record._make, columns)
    return records


def read_baskets(path, **settings):
    return [record.items for record in read_all_records(path, **settings)]


def generate_order_lines(rng, skus, row_count=ROW_COUNT):
    return [
        {
            "order": rng.randrange(60),
            "sku": rng.choice(skus),
            "shop": rng.choice(["north", " south", "NA"]),
            "qty": rng.randrange(4),
            "day": f"{rng.randrange(1, 29)}/02/2027",
            "clock": f"{rng.randrange(24)}:15",
            "ale": rng.randrange(2),
            "rye": rng.randrange(2),
        }
        for _ in range(row_count)
    ]


def write_irregular_csv(path, seed):
    """Writes regular rows, then rows mixed with irregular lines and, for odd seeds, line breaks.

    A block that ends inside a multiline cell sends the rest of the file to the row path, so the
    regular rows have no such cells.
    """
    rng = random.Random(seed)
    regular_rows = generate_order_lines(rng, SKUS, REGULAR_ROW_COUNT)
    later_skus = [*SKUS, MULTILINE_SKU] if seed % 2 else SKUS
    later_rows = generate_order_lines(rng, later_skus, ROW_COUNT - REGULAR_ROW_COUNT)
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(regular_rows[0]), quoting=seed % 3, lineterminator="\r\n")
    writer.writeheader()
    header = buffer.getvalue()
    short_row = '1, "x,y",north,2,1/02/2027,1:15\n'
    unquoted_quote_row = '1,5" pot,north,2,1/02/2027,1:15\n'
    blank_rows = ["\n", ",,,,,,,\n", '"","","","","","","",""\n']
    irregular_lines = [*blank_rows, header, short_row, unquoted_quote_row]
    writer.writerows(regular_rows)
    for row in later_rows:
        writer.writerow(row)
        if rng.random() < 0.01:
            buffer.write(rng.choice(irregular_lines))
    path.write_bytes(buffer.getvalue().encode())


class PathCounts(NamedTuple):
    """The number of rows that each path processed."""

    columnar: int
    row: int
    fallback: int
    """The rows that were parsed into a block, and then passed on to the row path."""


@pytest.fixture
def take_path_counts(monkeypatch):
    """Returns a function that returns the `PathCounts` since its previous call."""
    counts = dict.fromkeys(PathCounts._fields, 0)
    extract_block = TableExtractor.extract_block
    extract_rows = TableExtractor.extract_rows

    def count_block(extractor, block):
        result = extract_block(extractor, block)
        counts["fallback" if result is None else "columnar"] += len(block.row_numbers)
        return result

    def count_rows(extractor, batch):
        counts["row"] += len(batch.records)
        return extract_rows(extractor, batch)

    def take_counts():
        snapshot = PathCounts(**counts)
        counts.update(dict.fromkeys(counts, 0))
        return snapshot

    monkeypatch.setattr(TableExtractor, "extract_block", count_block)
    monkeypatch.setattr(TableExtractor, "extract_rows", count_rows)
    return take_counts


@pytest.fixture
def small_blocks(monkeypatch):
    """Shrinks batches and blocks, so that a file of a few hundred rows has many of them."""
    monkeypatch.setattr("mfi_worker.files.dialects.BATCH_CELLS", 500)
    monkeypatch.setattr("mfi_worker.files.text_file._HEAD_CHARS", 500)
    monkeypatch.setattr("mfi_worker.files.text_file._READ_SIZE_BYTES", 500)
    monkeypatch.setattr("mfi_worker.files.delimited_reader._BLOCK_CHARS", 1000)
    monkeypatch.setattr("mfi_worker.files.delimited_reader._MIN_ARROW_CHARS", 1)


@pytest.fixture
def compare_with_row_path(monkeypatch, small_blocks, take_path_counts):
    """Returns a function that reads a CSV file with and without Arrow, and asserts equal records.

    That function returns the `PathCounts` of the read with Arrow.
    """

    def compare_reads(path, settings):
        actual = read_all_records(path, **settings)
        counts = take_path_counts()
        monkeypatch.setattr("mfi_worker.files.delimited_reader._MIN_ARROW_CHARS", 1 << 40)
        expected = read_all_records(path, **settings)
        assert take_path_counts() == PathCounts(
            columnar=0, row=counts.columnar + counts.row, fallback=0
        )
        assert actual == expected
        return counts

    return compare_reads


@pytest.mark.parametrize("settings", COLUMNAR_SETTINGS)
@pytest.mark.parametrize("seed", range(12))
def test_csv_columnar_path_matches_row_path(tmp_path, compare_with_row_path, settings, seed):
    write_irregular_csv(tmp_path / "lines.csv", seed)
    counts = compare_with_row_path(tmp_path / "lines.csv", settings)
    assert counts.columnar >= REGULAR_ROW_COUNT // 2


@pytest.mark.parametrize("settings", COLUMNAR_SETTINGS)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_csv_columnar_path_reads_multiline_cells(
    tmp_path, monkeypatch, compare_with_row_path, settings, quoting
):
    # With a single block, no block boundary can fall inside a cell.
    monkeypatch.setattr("mfi_worker.files.delimited_reader._BLOCK_CHARS", 1 << 20)
    rows = generate_order_lines(random.Random(0), [*SKUS, MULTILINE_SKU])
    with (tmp_path / "lines.csv").open("w", newline="") as file:
        csv.writer(file, quoting=quoting).writerows([list(rows[0]), *map(dict.values, rows)])
    counts = compare_with_row_path(tmp_path / "lines.csv", settings)
    # The row path reads only the first batch, from which the header is inferred.
    assert counts.columnar > ROW_COUNT - 100


@pytest.mark.parametrize("seed", range(12))
def test_csv_blocks_fall_back_to_row_path_for_fields(tmp_path, compare_with_row_path, seed):
    write_irregular_csv(tmp_path / "lines.csv", seed)
    counts = compare_with_row_path(tmp_path / "lines.csv", FIELDS_SETTINGS)
    assert counts.columnar == 0
    assert counts.fallback >= REGULAR_ROW_COUNT // 2


def test_error_in_block_reports_line_number(tmp_path, small_blocks, take_path_counts):
    path = tmp_path / "a.csv"
    path.write_text("id,sku\n" + "1,a\n\n" * 2000 + ",b\n" + "1,a\n" * 9)
    with pytest.raises(FatalError, match="line 4002: --basket-by 'id' finds no value"):
        read_all_records(path, basket_by="id", items="sku")
    assert take_path_counts().columnar > 0


@pytest.mark.parametrize("settings", [*COLUMNAR_SETTINGS, FIELDS_SETTINGS])
def test_parquet_matches_csv(tmp_path, take_path_counts, settings):
    rows = generate_order_lines(random.Random(0), ["tea", " jam", "cafe\u0301", "caf\xe9", None])
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=100)
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([list(rows[0]), *map(dict.values, rows)])
    # The header is line 1 of the CSV file.
    expected = [
        record._replace(position=record.position - 1)
        for record in read_all_records(tmp_path / "a.csv", **settings)
    ]
    assert take_path_counts().columnar == 0
    assert read_all_records(tmp_path / "a.parquet", **settings) == expected
    assert take_path_counts().columnar == (ROW_COUNT if settings in COLUMNAR_SETTINGS else 0)


@pytest.fixture
def write_parquet(tmp_path):
    def write_columns(columns, name="a.parquet"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path)
        return path

    return write_columns


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"id": [1, 2, 3], "goods": [["7", "8", None], None, ["8"]]}, {}),
        ({"goods": [[7, 8], [], [8]], "tags": [["a"], [], []]}, {"items": "goods"}),
        ({"goods": [[7, 8], [], [8]], "n": [1, 1, 1]}, {"filter": "n > `0`"}),
        ({"lines": [[{"sku": 7}, {"sku": 8}], None, [{"sku": 8}]]}, {"items": "lines[].sku"}),
        ({"order": [{"skus": [7, 8]}, None, {"skus": [8]}]}, {"items": "order.skus"}),
        ({"7": [True, False, None], "8": [True, False, True], "__index_level_0__": [4, 9, 5]}, {}),
        ({"item1": [7.0, float("nan"), 8.0], "item2": [8, None, None]}, {}),
        ({"goods": ["7, 8", None, "8"]}, {"items": "goods"}),
        ({"id": [b"\xff", b"a", b"b"], "a": [[7, 8], [], [8]]}, {"basket_by": "id", "items": "a"}),
    ],
)
def test_parquet_layout_is_inferred(write_parquet, columns, settings):
    assert read_baskets(write_parquet(columns), **settings) == [["7", "8"], [], ["8"]]


@pytest.mark.parametrize(
    "cells",
    [
        pa.array([START_TIME]),
        pa.array([START_TIME], pa.timestamp("ns", "Europe/Paris")),
        pa.array([START_TIME.replace(tzinfo=None)]),
        pa.array([START_TIME.date()]),
        pa.array([int(START_TIME.timestamp())]),
    ],
)
def test_parquet_time_types_parse_to_the_same_timestamp(write_parquet, cells):
    [record] = read_all_records(write_parquet({"at": cells, "items": [["a"]]}), time="at")
    assert (
        datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=record.timestamp_ms) == START_TIME
    )


def test_parquet_preserves_booleans_and_large_integers(write_parquet):
    path = write_parquet(
        {"id": [1, 2, 3], "ean": [12345678901.0, 1.5, None], "paid": [True, False, None]}
    )
    settings = {"basket_by": "id", "items": "ean"}
    assert read_baskets(path, **settings) == [["12345678901"], ["1.5"], []]
    assert read_baskets(path, **settings, filter="paid") == [["12345678901"]]
    assert read_baskets(path, **settings, filter="paid == `false`") == [["1.5"]]


def test_directory_is_read_in_natural_order_with_partition_columns(write_parquet, tmp_path):
    for shop, part, sku in [("a%2Fb", 10, "y"), ("a%2Fb", 9, "x"), ("c", 0, 7)]:
        write_parquet({"sku": [[sku]]}, f"sales/shop={shop}/part-{part}.parquet")
    (tmp_path / "sales/_SUCCESS").touch()
    records = read_all_records(tmp_path / "sales", window_by="shop")
    assert [(record.items, record.key) for record in records] == [
        (["x"], "a/b"),
        (["y"], "a/b"),
        (["7"], "c"),
    ]
    write_parquet({"other": [1]}, "sales/shop=d/part-0.parquet")
    with pytest.raises(FatalError, match=r"part-0\.parquet has no column 'sku'"):
        read_all_records(tmp_path / "sales")
    (tmp_path / "sales/_delta_log").mkdir()
    with pytest.raises(UsageError, match="deleted rows"):
        read_all_records(tmp_path / "sales")


def test_only_required_columns_are_read(write_parquet):
    path = write_parquet({"id": [1], "note": ["n" * 999], "sku": ["a"]})
    # Corrupt the first page of the column `note`.
    page_offset = pq.read_metadata(path).row_group(0).column(1).dictionary_page_offset
    data = bytearray(path.read_bytes())
    data[page_offset : page_offset + 20] = b"\xff" * 20
    path.write_bytes(data)
    assert read_baskets(path, basket_by="id", items="sku") == [["a"]]
    with pytest.raises(FatalError, match="cannot be read as Parquet"):
        read_all_records(path, basket_by="id", items="note")


def test_parquet_errors_explain_the_fix(write_parquet, tmp_path, monkeypatch):
    path = write_parquet({"order": [1, 1, None], "sku": ["a", "b", "c"]})
    with pytest.raises(UsageError, match="--basket-by 'order' --items 'sku'"):
        read_all_records(path)
    with pytest.raises(FatalError, match=r"row 3: .*--filter order"):
        read_all_records(path, basket_by="order", items="sku")
    with pytest.raises(UsageError, match="'tags' holds lists"):
        read_all_records(
            write_parquet({"tags": [["a"]], "sku": [["b"]]}, "b.parquet"),
            items="sku",
            filter="tags",
        )
    with pytest.raises(UsageError, match="--format parquet"):
        read_all_records(path.rename(tmp_path / "unnamed"))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "mfi_worker.files.parquet_reader")
    with pytest.raises(UsageError, match=r"pip install .*\[parquet\]"):
        read_all_records(tmp_path / "unnamed", format="parquet")


def test_parquet_raw_messages_preserve_types(write_parquet):
    path = write_parquet({"at": [START_TIME], "price": [Decimal("1.50")], "skus": [[7]]})
    [[message]] = read_raw_messages(str(path), Settings())
    assert json.loads(message) == {"at": "2027-01-31T00:00:00Z", "price": 1.5, "skus": [7]}
