"""`RecordDeserializer`: Kafka keys and timestamps, chunks, and the task's dictionaries."""

import json

import numpy as np

from mfi_worker.config import Settings
from mfi_worker.model.records import Dictionaries, RawBatch
from mfi_worker.serde.deserializer import RecordDeserializer

FIRST_POSITION = 100
HOUR_MS = 3_600_000


def deserialize_records(
    deserializer, records, dictionaries, keys=None, timestamps=None, now_ms=None
):
    values = [None if record is None else json.dumps(record).encode() for record in records]
    batch = RawBatch(
        np.empty(len(values), object),
        FIRST_POSITION + np.arange(len(values)),
        np.array(timestamps or [0] * len(values), np.int64),
        np.array([len(value or b"") for value in values], np.int64),
    )
    return deserializer.deserialize(batch, values, lambda: keys, dictionaries, now_ms)


def get_reasons(result):
    return {invalid.position: invalid.reason for invalid in result.invalid_records}


def test_chunks_keep_indices_positions_and_timestamps(monkeypatch):
    monkeypatch.setattr("mfi_worker.serde.deserializer._MAX_CHUNK_BYTES", 12)
    records = [["a"], None, {}, ["b", "a", "a long item"], ["c"], 5]
    dictionaries = Dictionaries()
    result = deserialize_records(
        RecordDeserializer(Settings()), records, dictionaries, timestamps=[10, 11, 12, 13, -1, 15]
    )
    assert result.records.items.dictionary is dictionaries.items
    assert result.records.to_baskets().tolist() == [["a"], ["b", "a", "a long item"], ["c"]]
    assert result.indices.tolist() == [0, 3, 4]
    assert result.records.positions.tolist() == [100, 103, 104]
    assert result.records.timestamps.tolist() == [10, 13, 0]
    assert get_reasons(result) == {102: "no_items", 105: "no_items"}


def test_an_empty_batch_has_the_configured_columns():
    dictionaries = Dictionaries()
    deserializer = RecordDeserializer(Settings(window_by="@key", basket_by="id"))
    result = deserialize_records(deserializer, [], dictionaries, keys=[])
    assert len(result.records) == 0
    assert result.records.keys.dictionary is dictionaries.keys
    assert result.records.session_ids.dictionary is dictionaries.session_ids


def test_kafka_keys_are_window_keys_and_session_ids():
    dictionaries = Dictionaries()
    deserializer = RecordDeserializer(Settings(window_by="@key", basket_by="@key"))
    keys = [b" x", None, b"k" * 1025, b"\0\x09", b""]
    result = deserialize_records(deserializer, [["a"]] * 5, dictionaries, keys)
    assert result.records.keys.to_strings() == ["x", "0x0009"]
    assert result.records.session_ids.to_strings() == ["x", "0x0009"]
    assert get_reasons(result) == {101: "no_key", 102: "too_large", 104: "no_key"}
    assert dictionaries.keys.labels.tolist() == ["x", "0x0009"]


def test_a_time_window_rejects_missing_and_future_timestamps():
    deserializer = RecordDeserializer(Settings(window="1h"))
    timestamps = [-1, HOUR_MS, HOUR_MS + 1]
    result = deserialize_records(
        deserializer, [["a"]] * 3, Dictionaries(), timestamps=timestamps, now_ms=0
    )
    assert get_reasons(result) == {100: "bad_time", 102: "future"}
    result = deserialize_records(deserializer, [["a"]] * 3, Dictionaries(), timestamps=timestamps)
    assert get_reasons(result) == {100: "bad_time"}


def test_globs_apply_to_whichever_dictionaries_are_passed():
    deserializer = RecordDeserializer(Settings(exclude=["x*"]))
    first = Dictionaries()
    second = Dictionaries()
    for dictionaries, items in [
        (first, ["x1", "a"]),
        (second, ["a", "x1"]),
        (first, ["x2", "x3", "x4", "a", "x1"]),
    ]:
        result = deserialize_records(deserializer, [items], dictionaries)
        assert result.records.to_baskets().tolist() == [["a"]]


def test_an_oversized_item_is_rejected_again_when_the_dictionary_has_it():
    deserializer = RecordDeserializer(Settings())
    dictionaries = Dictionaries()
    deserialize_records(deserializer, [list(range(1000)), ["x" * 1025]], dictionaries)
    result = deserialize_records(deserializer, [["a"], ["x" * 1025]], dictionaries)
    assert get_reasons(result) == {101: "too_large"}


def test_a_large_invalid_message_adds_nothing_to_the_dictionaries():
    dictionaries = Dictionaries()
    records = [{"items": ["a"], "id": 1}, {"items": ["b", "x" * 100_000], "id": 2}]
    deserializer = RecordDeserializer(Settings(basket_by="id"))
    result = deserialize_records(deserializer, records, dictionaries)
    assert get_reasons(result) == {101: "too_large"}
    assert dictionaries.items.labels.tolist() == ["a"]
    assert dictionaries.session_ids.labels.tolist() == ["1"]
