"""Compaction of the basket store and of the dictionaries changes no result, and bounds memory."""

import random

import pytest

from mfi_worker.config import Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.mining import indexes
from mfi_worker.mining.batch_mining import build_header
from mfi_worker.mining.indexes import FPTreeCache
from mfi_worker.model.records import UNLIMITED
from mfi_worker.stream import basket_store, pipeline, sessions
from mfi_worker.stream.pipeline import Pipeline
from tests.worker.random_streams import (
    describe_remines,
    generate_batches,
    generate_options,
    parametrize_window_kinds,
)
from tests.worker.timeline import Record, build_micro_batch, format_baskets, mine_firings

# Each gives the patched `_MIN_GARBAGE_BYTES` of the store and `_MIN_DICTIONARY_GARBAGE_BYTES`.
NO_COMPACTION = UNLIMITED, UNLIMITED
STORE_COMPACTION = -UNLIMITED, UNLIMITED
FULL_COMPACTION = -UNLIMITED, -UNLIMITED


def set_garbage_limits(monkeypatch, store_bytes, dictionary_bytes):
    monkeypatch.setattr(basket_store, "_MIN_GARBAGE_BYTES", store_bytes)
    monkeypatch.setattr(pipeline, "_MIN_DICTIONARY_GARBAGE_BYTES", dictionary_bytes)


def run_stream(settings, batches, garbage_limits, monkeypatch):
    """Returns all that the pipeline outputs. The windows are read only after the last batch."""
    task_pipeline = Pipeline(build_pipeline_config(settings))
    firings = []
    outputs = []
    for (clock_ms, records, idle_advance_ms), limits in zip(batches, garbage_limits, strict=True):
        set_garbage_limits(monkeypatch, *limits)
        batch = build_micro_batch(
            task_pipeline, settings, clock_ms, records, idle_advance_ms=idle_advance_ms
        )
        if records and task_pipeline.config.uses_event_time:
            # So that the reorder buffer holds records.
            batch.release_until_ms = batch.records.max_timestamp - 2
        old_dictionaries = task_pipeline.dictionaries
        result = task_pipeline.apply(batch)
        assert (task_pipeline.dictionaries is not old_dictionaries) == (limits == FULL_COMPACTION)
        firings += result.firings
        outputs += [result.invalid_records, result.expired_keys, describe_remines(task_pipeline)]
    firings += task_pipeline.finish_input().firings
    trees = FPTreeCache(task_pipeline.config)
    for firing in firings:
        outputs += [build_header("window", firing), mine_firings([firing], trees)]
        if firing.baseline:
            outputs.append(format_baskets(firing.baseline.contents.read_batches()))
    return outputs


@parametrize_window_kinds
def test_compaction_changes_no_result(monkeypatch, unit, is_keyed, session_kind):
    monkeypatch.setattr(indexes, "MIN_INDEXED_BASKETS", 5)
    monkeypatch.setattr(basket_store, "_MAX_MERGED_SEGMENT_BYTES", 500)
    monkeypatch.setattr(sessions, "MIN_GENERATION_SIZE", 3)
    for seed in range(3):
        rng = random.Random(f"compaction {seed} {unit} {is_keyed} {session_kind}")
        options = generate_options(rng, unit, is_keyed, session_kind)
        # Without a re-mine range, `describe_remines` would read a landmark ahead of its firings.
        if seed > 0 or unit == "landmark":
            options |= {"remine_every": "1m", "remine_size": rng.choice(["25", "30ms"])}
        if seed > 1 and unit != "landmark":
            options |= {"trends_topic": "trends", "baseline": rng.choice(["12", "20ms"])}
        settings = Settings(**options)
        batches = generate_batches(rng, options, 20)
        garbage_limits = rng.choices([NO_COMPACTION, STORE_COMPACTION, FULL_COMPACTION], k=20)
        actual = run_stream(settings, batches, garbage_limits, monkeypatch)
        assert actual == run_stream(settings, batches, [NO_COMPACTION] * 20, monkeypatch), options


def generate_changing_records(batch_index, options, record_count=100):
    """Returns records whose items, keys and session ids occur in no other batch."""
    return [
        Record(
            items=chr(0x20000 + offset) + chr(0x40000 + offset // 2),
            timestamp_ms=offset,
            key=f"key {offset // 25}" if "window_by" in options else None,
            session_id=f"session {offset // 2}" if "basket_by" in options else None,
            offset=offset,
        )
        for offset in range(batch_index * record_count, (batch_index + 1) * record_count)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"window": 200, "slide": 100, "remine_size": 300, "trends_topic": "trends"},
        {"window": "200ms", "slide": "100ms", "remine_size": "300ms", "trends_topic": "trends"},
        {"window": "landmark", "slide": 100, "remine_size": 200},
        {"window": 20, "slide": 20, "window_by": "key", "key_expiry": "2ms"},
        {"window": "200ms", "slide": "100ms", "window_by": "key"},
        {"window": 200, "slide": 100, "basket_by": "id", "basket_gap": "20ms"},
        {"window": "200ms", "slide": "100ms", "basket_every": "5ms", "window_by": "key"},
    ],
    ids=["count", "time", "landmark", "keyed count", "keyed time", "gap", "keyed buckets"],
)
def test_memory_stays_level_when_all_strings_keep_changing(monkeypatch, options):
    set_garbage_limits(monkeypatch, 4096, 4096)
    monkeypatch.setattr(sessions, "MIN_GENERATION_SIZE", 50)
    settings = Settings(**options, grace="0s")
    task_pipeline = Pipeline(build_pipeline_config(settings))
    store_sizes = []
    dictionary_sizes = []
    for clock_ms in range(240):
        records = generate_changing_records(clock_ms, options)
        result = task_pipeline.apply(build_micro_batch(task_pipeline, settings, clock_ms, records))
        assert not result.invalid_records
        for firing in result.firings:
            # A landmark releases its rows only once they have been read.
            firing.contents.get_range()
        store_sizes.append(task_pipeline.store.nbytes)
        dictionary_sizes.append(task_pipeline.dictionaries.nbytes + task_pipeline.sessions.nbytes)
    assert max(store_sizes[60:]) <= 1.25 * max(store_sizes[:60])
    assert max(dictionary_sizes[60:]) <= 1.25 * max(dictionary_sizes[:60])


@pytest.mark.parametrize(
    "options",
    [
        {"window": "1s", "slide": "1s", "grace": "0s", "remine_every": "off"},
        {"window": 1000, "window_by": "key", "key_expiry": "1s"},
    ],
    ids=["time window", "key expiry"],
)
def test_a_burst_is_freed_although_the_store_no_longer_grows(monkeypatch, options):
    set_garbage_limits(monkeypatch, 4096, UNLIMITED)
    settings = Settings(**options)
    task_pipeline = Pipeline(build_pipeline_config(settings))
    burst = generate_changing_records(0, options, record_count=1000)
    task_pipeline.apply(build_micro_batch(task_pipeline, settings, 0, burst))
    burst_bytes = task_pipeline.store.nbytes
    for index in (60_000, 120_000):
        records = generate_changing_records(index, options, record_count=1)
        task_pipeline.apply(build_micro_batch(task_pipeline, settings, index, records))
    assert task_pipeline.store.nbytes < burst_bytes // 100
