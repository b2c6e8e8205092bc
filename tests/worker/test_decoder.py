"""Formats, paths, limits and timestamps of `MessageDecoder`."""

import json

import pytest

from mfi_worker.config import Settings
from mfi_worker.model.errors import UsageError
from mfi_worker.model.records import Dictionaries
from mfi_worker.serde.decoder import MessageDecoder

NOON_MS = 1_798_891_200_000  # 2027-01-02T12:00:00Z


def serialize_record(record):
    return record if record is None or type(record) is bytes else json.dumps(record).encode()


@pytest.fixture(params=["own strings", "shared dictionaries"])
def decode_records(request):
    def decode_records(records, **settings):
        dictionaries = Dictionaries() if request.param == "shared dictionaries" else None
        values = list(map(serialize_record, records))
        return MessageDecoder(Settings(**settings)).decode_messages(values, dictionaries)

    return decode_records


def get_baskets(result):
    return [sorted(basket) for basket in result.records.to_baskets().tolist()]


def get_reasons(result):
    return {invalid.position: invalid.reason for invalid in result.invalid_records}


def test_a_batch_may_mix_arrays_and_objects(decode_records):
    records = [["a", "b"], {"items": ["c"], "x": 1}, [], {"items": "milk"}, None, ["d"]]
    result = decode_records(records)
    assert get_baskets(result) == [["a", "b"], ["c"], [], ["milk"], ["d"]]
    assert result.indices.tolist() == [0, 1, 2, 3, 5]
    assert result.invalid_records == []
    assert result.records.timestamps.tolist() == [0] * 5
    assert result.records.keys is None
    assert result.records.session_ids is None


@pytest.mark.parametrize("values", [[], [None], [b"{"], [{"f": 1, "a": 2, "b": 1}]])
def test_a_batch_may_have_no_valid_record(decode_records, values):
    result = decode_records(
        values, time="t", window_by="k", fields=["f"], filter="a > b", exclude=["x"]
    )
    assert get_baskets(result) == []
    assert result.records.timestamps.tolist() == []
    assert result.records.keys.to_strings() == []


def test_items_are_normalized(decode_records):
    big_integer = 123456789012345678901234567890
    items = [7, "7", True, 1, 1.5, None, " ", " tea ", "e\u0301", "\xe9", big_integer]
    expected = ["1", "1.5", str(big_integer), "7", "tea", "true", "\xe9"]
    assert get_baskets(decode_records([items])) == [expected]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["a", "b c"], ["a", "b c"]),
        (["a", "b "], ["a", "b"]),
        (["a", "b\nc"], ["a", "b\nc"]),
        (["\xe9", "\xa0b"], ["\xe9", "b"]),
        (["\xe9", "e\u0301"], ["\xe9", "\xe9"]),
        (["7", 7], ["7", "7"]),
        ([7, -(10**20)], ["7", "-100000000000000000000"]),
        ([7, True], ["7", "true"]),
        ([7, 1.0], ["7", "1.0"]),
    ],
)
def test_a_column_of_scalars_is_normalized(decode_records, values, expected):
    result = decode_records([{"v": value} for value in values], items="v", basket_by="v")
    assert get_baskets(result) == [[text] for text in expected]
    assert result.records.session_ids.to_strings() == expected


@pytest.mark.parametrize(
    ("message", "reason", "cause"),
    [
        (b"", "unreadable", "empty"),
        (b'["a"', "unreadable", "truncated"),
        (b'["\xff"]', "unreadable", "not JSON"),
        (b'["\\ud800"]', "unreadable", "not JSON"),
        (b"[NaN]", "unreadable", "not JSON"),
        (b"[1e999]", "unreadable", "out of range"),
        (b"\0\0\0\0\1[]", "unreadable", "--schema-registry"),
        (b"null", "no_items", "--items"),
        (b'"milk"', "no_items", "--items"),
        (b'{"items": null}', "no_items", "--items"),
        (b'[["a"]]', "bad_item", "an array"),
        (b'{"items": [{"sku": 1}]}', "bad_item", "items[].sku"),
    ],
)
def test_an_invalid_record_does_not_affect_others(decode_records, message, reason, cause):
    result = decode_records([["a"], message, ["b"]])
    assert get_baskets(result) == [["a"], ["b"]]
    assert get_reasons(result) == {1: reason}
    assert cause in result.invalid_records[0].detail


def build_nested_message(depth):
    return b'{"items":["a"],"x":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def build_padded_message(size):
    return b'["a"]'.ljust(size)


@pytest.mark.parametrize(
    ("build_record", "limit"),
    [
        (lambda item_count: list(range(item_count)), 10_000),
        (lambda size: ["\xe9" * 500 + "x" * (size - 1000)], 1024),
        (build_nested_message, 64),
        (build_padded_message, 8 * 1024 * 1024),
    ],
)
def test_limits_are_exact(decode_records, build_record, limit):
    result = decode_records([build_record(limit), build_record(limit + 1), ["z"]])
    assert result.indices.tolist() == [0, 2]
    assert get_reasons(result) == {1: "too_large"}
    assert max(result.records.to_baskets().labels.sizes) <= 1024


def test_brackets_in_strings_and_sibling_containers_are_not_nesting(decode_records):
    result = decode_records([{"items": ['\\"' + "[" * 100], "x": [{}] * 100}, b"[" * 100_000])
    assert get_reasons(result) == {1: "too_large"}


def test_a_message_with_too_many_containers_is_rejected(decode_records):
    arrays = b"[]," * 500_000
    result = decode_records([b"[%b[]]" % arrays, b'{"items": ["a"], "text": "%b"}' % arrays])
    assert result.indices.tolist() == [1]
    assert get_reasons(result) == {0: "too_large"}


def test_a_projection_distinguishes_a_missing_field_from_null(decode_records):
    orders = [[{"sku": "a"}, {"sku": None}, {}], [], [{"sku": None}], [{"name": "a"}], None, ""]
    result = decode_records([{"lines": lines} for lines in orders], items="lines[].sku")
    assert get_baskets(result) == [["a"], [], []]
    assert get_reasons(result) == {3: "no_items", 4: "no_items", 5: "no_items"}


def test_fields_are_added_to_the_items(decode_records):
    records = [{"items": ["a"], "u": {"c": "DE"}, "tags": [1, True]}, {"tags": "x"}, {}]
    result = decode_records(records, fields=["u.c", "tags"])
    assert get_baskets(result) == [["a", "tags=1", "tags=true", "u.c=DE"], ["tags=x"]]
    assert get_reasons(result) == {2: "no_items"}


def test_a_wildcard_selects_every_field_of_an_object(decode_records):
    record = {"n": 1, "labels": {"job": "db", "zone": None}}
    assert get_baskets(decode_records([record], fields=["labels.*"])) == [["labels.job=db"]]
    assert get_baskets(decode_records([record], fields=["*"])) == [["n=1"]]
    assert get_reasons(decode_records([record], fields=["labels"])) == {0: "bad_item"}


def test_a_filtered_record_is_neither_returned_nor_rejected(decode_records):
    records = [{"op": "d", "after": None}, {"op": "c", "after": {"sku": 5, "order": 9}}]
    result = decode_records(records, items="after.sku", basket_by="after.order", filter="op != 'd'")
    assert get_baskets(result) == [["5"]]
    assert result.records.session_ids.to_strings() == ["9"]
    assert result.invalid_records == []


def test_a_filter_that_cannot_be_evaluated_rejects_the_record(decode_records):
    records = [{"items": [], "n": value} for value in (5, "five", 0)]
    result = decode_records(records, filter="n > `1`")
    assert result.indices.tolist() == [0]
    assert get_reasons(result) == {1: "unreadable"}


@pytest.mark.parametrize("predicate", ["n > `5`", "n > '5'", "`5` < n", "n == `12`"])
def test_a_filter_coerces_numeric_strings(decode_records, predicate):
    records = [{"items": [], "n": value} for value in ("12", 12, "3", "", "NA", None)]
    result = decode_records(records, filter=predicate)
    assert result.indices.tolist() == [0, 1]
    assert get_reasons(result) == {}


def test_globs_can_empty_a_basket(decode_records):
    records = [["sku-1", "sku-x", "bag"], ["SKU-2"]]
    result = decode_records(records, include=["sku-*"], exclude=["*-x"])
    assert get_baskets(result) == [["sku-1"], []]


def test_window_keys_and_session_ids(decode_records):
    keys = [7, " 7", True, None, "", ["a"], "k" * 1025]
    records = [{"items": [], "k": key} for key in keys]
    assert decode_records(records, window_by="k").records.keys.to_strings() == ["7", "7", "true"]
    expected = {3: "no_basket_id", 4: "no_basket_id", 5: "no_basket_id", 6: "too_large"}
    assert get_reasons(decode_records(records, basket_by="k")) == expected
    result = decode_records(records, window_by="@key", basket_by="@key")
    assert result.records.keys is None
    assert result.records.session_ids is None
    assert result.invalid_records == []


@pytest.mark.parametrize(
    ("value", "expected_ms"),
    [
        ("2027-01-02T12:00:00Z", NOON_MS),
        ("2027-01-02T13:00:00.1239999+01:00", NOON_MS + 123),
        ("2027-01-02 06:30:00.5-05:30", NOON_MS + 500),
        ("2027-01-02 12:00", NOON_MS),
        ("2027-01-02 12:00:00 UTC", NOON_MS),
        ("20270102120000", NOON_MS),
        (NOON_MS // 1000, NOON_MS),
        (NOON_MS / 1000 + 0.123, NOON_MS + 123),
        (NOON_MS, NOON_MS),
        (NOON_MS * 1000, NOON_MS),
        (NOON_MS * 10**6, NOON_MS),
        ("1701011012345", 1701011012345),
        (-1, -1000),
    ],
)
@pytest.mark.parametrize("epochs_before", [[], [0], ["1970-01-01"]])
def test_valid_timestamps(decode_records, value, expected_ms, epochs_before):
    records = [{"items": [], "t": time} for time in [*epochs_before, value]]
    timestamps = decode_records(records, time="t").records.timestamps
    assert timestamps.tolist() == [0] * len(epochs_before) + [expected_ms]


def test_a_time_without_an_offset_is_in_the_time_zone(decode_records):
    records = [{"items": [], "t": "2027-01-02T13:00:00"}]
    result = decode_records(records, time="t", time_zone="Europe/Paris")
    assert result.records.timestamps.tolist() == [NOON_MS]


@pytest.mark.parametrize(
    "value",
    [
        *[None, True, "soon", "02/01/2027", 10**30, -(10**11) + 1, "0001-01-01T00:00+01:00", []],
        *["2027-02-30T00:00:00Z", "0000-12-31T23:30:00-01:00", "2027-01-02T00:00:00+24:00"],
    ],
)
def test_invalid_timestamps(decode_records, value):
    assert get_reasons(decode_records([{"items": [], "t": value}], time="t")) == {0: "bad_time"}


def test_delimited_text(decode_records):
    result = decode_records([b"a, b,,a\n", b'"c,d",e', b"", b"\xff", b'"f'], format="text")
    assert get_baskets(result) == [["a", "b"], ["c,d", "e"], []]
    assert get_reasons(result) == {3: "unreadable", 4: "unreadable"}
    result = decode_records([b"1  2\t3"], format="text", delimiter="space")
    assert get_baskets(result) == [["1", "2", "3"]]


@pytest.mark.parametrize("path", ["a[", "line-items", "lenght(a)", "length(a, b)", "&a"])
def test_an_invalid_path_is_a_usage_error(path):
    with pytest.raises(UsageError, match=r"--items .* is not valid JMESPath"):
        MessageDecoder(Settings(items=path))
