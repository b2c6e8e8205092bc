"""Seeded settings and streams for the property tests of the pipeline."""

from collections import Counter
from typing import NamedTuple

import pytest

from tests.worker.timeline import Record, format_baskets, get_window_info

PARTITION_COUNT = 3


class InputBatch(NamedTuple):
    clock_ms: int
    records: list[Record]
    idle_advance_ms: int


def parametrize_window_kinds(test):
    """Runs `test` for every combination of `unit`, `is_keyed` and `session_kind`."""
    test = pytest.mark.parametrize("session_kind", ["none", "gap", "bucket"])(test)
    test = pytest.mark.parametrize("is_keyed", [False, True], ids=["unkeyed", "keyed"])(test)
    return pytest.mark.parametrize("unit", ["count", "landmark", "time"])(test)


def generate_options(rng, unit, is_keyed, session_kind):
    """Returns arguments for `Settings`."""
    size = rng.randint(1, 20)
    slide = rng.randint(1 + size // 5, size)
    suffix = "ms" if unit == "time" else ""
    options = {
        "window": "landmark" if unit == "landmark" else f"{size}{suffix}",
        "slide": f"{slide}{suffix}",
        "grace": f"{rng.choice([0, 3, 25])}ms",
        "max_wait": rng.choice(["off", "1ms", "8ms"]),
        "remine_every": "off",
        "max_open_baskets": rng.choice([3, 100, 100]),
    }
    if is_keyed:
        options["window_by"] = "key"
        if unit != "time":
            options["key_expiry"] = rng.choice(["9ms", "7d"])
        # A closing session may restore its expired key past `--max-keys`, anywhere in a batch.
        if session_kind == "none" or options.get("key_expiry") == "7d":
            options["max_keys"] = rng.choice([2, 100])
    if session_kind == "gap":
        options |= {"basket_by": "id", "basket_gap": f"{rng.randint(1, 12)}ms"}
    elif session_kind == "bucket":
        options["basket_every"] = f"{rng.randint(1, 12)}ms"
        options |= rng.choice([{}, {"basket_by": "id"}])
    return options


def generate_batches(rng, options, batch_count=14):
    """Returns `InputBatch`es with out-of-order records, late records and gaps in event time."""
    clock_ms = 0
    event_time_ms = rng.choice([-40, 1000])
    offsets = Counter()
    batches = []
    for _ in range(batch_count):
        records = []
        for _ in range(rng.choice([0, 1, 3, 14])):
            event_time_ms += rng.choices([0, 1, 3, 70], [12, 12, 6, 1])[0]
            partition = rng.randrange(PARTITION_COUNT)
            offsets[partition] += rng.choice([1, 1, 4])
            record = Record(
                items="".join(rng.sample("abcde", rng.randrange(4))),
                timestamp_ms=event_time_ms - rng.choice([0, 0, 0, 2, 9, 30]),
                key=rng.choice("xxxyyzw") if "window_by" in options else None,
                session_id=rng.choice("1234") if "basket_by" in options else None,
                partition=partition,
                offset=offsets[partition],
            )
            records.append(record)
        clock_ms += rng.choice([0, 1, 5])
        batches.append(InputBatch(clock_ms, records, 0 if records else rng.randrange(20)))
    return batches


def describe_remines(pipeline):
    """Returns for each key: the key, its re-mine's baskets and `WindowInfo`, and whether they
    differ from its window's.
    """
    descriptions = []
    for state in pipeline.keyed_states:
        firing, window = state.get_remine_input()
        baskets = format_baskets(firing.contents.read_batches())
        descriptions.append((firing.key, baskets, get_window_info(firing), window is None))
    return descriptions
