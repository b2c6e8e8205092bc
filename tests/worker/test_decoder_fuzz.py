"""Seeded random records: compiled paths match jmespath, and corrupt messages are only rejected."""

import json
import random
from typing import get_args

import jmespath
import pytest

from mfi_core import normalize_item
from mfi_worker.config import Settings
from mfi_worker.model.invalid_records import InvalidReason
from mfi_worker.model.records import Dictionaries
from mfi_worker.serde.decoder import MessageDecoder

SCALARS = ["x", "y", "", " x", 0, 1, 1.0, True, False, None, 10**20, "2027-01-02T10:00:00Z"]
FIELD_NAMES = ["a", "b", "items", 'q"']
PATHS = [
    *["a", "a.b", "a.b.a", "@", "a[]", "a[*]", "[]", "[].a", "a[].b", "a[*].b", "a.b[].a"],
    *["a[].b.a", "a[].b[].a", "a[0]", "a[?b == 'x'].a", "a || b", "[a, b]", "a.*", "a | b"],
    *['"q\\""', 'a."q\\"".b', 'a[]."q\\""'],
]
FILTERS = [None, "a", "!b", "a != 'x'", "a.b == `1`", "a == b || a[].b", "a.a != null && b"]


def generate_value(rng, depth=3):
    sample = rng.random()
    if depth == 0 or sample < 0.25:
        return rng.choice(SCALARS)
    if sample < 0.55:
        return [generate_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {name: generate_value(rng, depth - 1) for name in FIELD_NAMES if rng.random() < 0.7}


def decode_outcomes(decoder, messages, dictionaries=None):
    """Returns each message's (items, timestamp, key, id), its reason, or None if it is skipped."""
    result = decoder.decode_messages(messages, dictionaries)
    records = result.records
    columns = [map(set, records.to_baskets().tolist()), records.timestamps.tolist()]
    columns += [column.to_strings() for column in (records.keys, records.session_ids) if column]
    outcomes = [None] * len(messages)
    for index, outcome in zip(result.indices, zip(*columns, strict=True), strict=True):
        outcomes[index] = outcome
    for invalid in result.invalid_records:
        assert outcomes[invalid.position] is None
        assert invalid.reason in get_args(InvalidReason)
        assert invalid.detail.isprintable()
        assert 0 < len(invalid.detail) < 200
        outcomes[invalid.position] = invalid.reason
    return outcomes


def compute_allowed_outcomes(record, path, predicate):
    """Returns the outcomes that agree with jmespath."""
    if predicate and jmespath.search(f"({predicate}) && `true`", record) is not True:
        return [None]
    value = jmespath.search(path, record)
    if value is None:
        return ["no_items"]
    items = value if type(value) is list else [value]
    if any(type(item) in (list, dict) for item in items):
        return ["bad_item"]
    outcome = (set(map(normalize_item, items)) - {None}, 0)
    # jmespath also returns [] if no element has the field, which the decoder rejects.
    return [outcome, "no_items"] if value == [] and "]." in path else [outcome]


@pytest.mark.parametrize("path", PATHS)
def test_compiled_paths_match_jmespath(path):
    rng = random.Random(path)
    records = [generate_value(rng, rng.randint(2, 4)) for _ in range(300)]
    messages = [json.dumps(record).encode() for record in records]
    for predicate in FILTERS:
        decoder = MessageDecoder(Settings(items=path, filter=predicate))
        outcomes = decode_outcomes(decoder, messages)
        for record, outcome in zip(records, outcomes, strict=True):
            assert outcome in compute_allowed_outcomes(record, path, predicate), (predicate, record)
        # A batch of one record has a uniform shape, so it takes the fast paths.
        for message, outcome in zip(messages[:40], outcomes[:40], strict=True):
            assert decode_outcomes(decoder, [message], Dictionaries()) == [outcome]


def generate_corrupt_message(rng):
    message = bytearray(json.dumps(generate_value(rng)).encode())
    for _ in range(rng.choice([0, 0, 1, 3])):
        offset = rng.randrange(len(message) + 1)
        patches = [b"", rng.randbytes(2), b"\\ud800", b"[" * 70, b"1e999", b'"', b"9" * 5000, b"\n"]
        message[offset : offset + rng.randrange(3)] = rng.choice(patches)
    return None if rng.random() < 0.03 else bytes(message)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"items": "a[].b", "exclude": ["y"]},
        {"fields": ["a", "b.*"], "time": "b.a"},
        {"items": "a", "time": "b", "window_by": "items", "basket_by": "a"},
        {"items": "[to_number('inf'), sum(a)][?@ != `1`]", "filter": "length(b) > `0`"},
        {"items": "a", "filter": "a < b"},
        {"format": "text"},
        {"format": "text", "delimiter": "space", "items": "[1:]", "window_by": "[0]"},
    ],
)
def test_an_outcome_does_not_depend_on_the_batch_or_the_dictionaries(settings):
    rng = random.Random(1)
    messages = [generate_corrupt_message(rng) for _ in range(1000)]
    decoder = MessageDecoder(Settings(**settings))
    dictionaries = Dictionaries()
    expected = [decode_outcomes(decoder, [message], dictionaries)[0] for message in messages]
    assert decode_outcomes(decoder, messages) == expected
    assert decode_outcomes(decoder, messages, dictionaries) == expected
