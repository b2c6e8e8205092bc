"""Loads and records the stored samples of each state format.

The samples stand for the state topics of users. If a test of one fails, fix the worker or add a
migration. Run this module only to record the sample of a new format.
"""

import base64
import json
import random
from pathlib import Path

from mfi_core import mine
from mfi_worker.mining.changes import ChangeTracker
from mfi_worker.mining.indexes import FPTreeCache
from mfi_worker.mining.results import JsonObjects, MiningResult, ResultHeader
from mfi_worker.model.batch_range import BatchRange
from mfi_worker.model.results import Filters
from mfi_worker.state.schema import FORMAT_VERSION
from tests.worker.naive_pipeline import NaivePipeline
from tests.worker.timeline import MIN_COUNT, Record, Timeline, build_micro_batch, mine_firings

SAMPLE_DIRECTORY = Path(__file__).with_name("samples")

_TIME_WINDOW = {"window": "12ms", "slide": "5ms", "grace": "4ms"}
_OPTIONS_BY_CASE = {
    "count": {"window": "6", "slide": "4", "remine_size": "9"},
    "landmark": {"window": "landmark", "slide": "4"},
    "time": _TIME_WINDOW,
    "keyed": {"window": "4", "slide": "2", "window_by": "key", "key_expiry": "3ms"},
    "keyed-time": _TIME_WINDOW | {"window_by": "key"},
    "gap": {"window": "4", "slide": "2", "basket_by": "id", "basket_gap": "5ms"},
    "baseline": _TIME_WINDOW | {"trends_topic": "trends", "baseline": "5"},
    "every": _TIME_WINDOW | {"basket_every": "3ms", "window_by": "key"},
}
_BATCH_COUNT = 13
_STORED_BATCH_COUNT = 9
_SNAPSHOT_CLOCK_MS = 7
_RESTART_CLOCK_MS = 8


def load_cases(sample_name):
    """Returns the cases of a sample by their test ids, with the state records as bytes."""
    lines = (SAMPLE_DIRECTORY / f"{sample_name}.jsonl").read_text().splitlines()
    cases = {f"{sample_name} {case['name']}": case for case in map(json.loads, lines)}
    for case in cases.values():
        case["records"] = {
            key.encode(): base64.b64decode(value) for key, value in case["records"].items()
        }
    return cases


def build_mining_result(itemsets, key=None, sequence=1):
    """Returns the unfiltered `MiningResult` of maximal `itemsets`."""
    window = BatchRange().to_window_info(0, is_full=True)
    return MiningResult(
        header=ResultHeader("window", key, sequence, window),
        algorithm="fpmfi-ds",
        target="maximal",
        min_count=itemsets.min_count,
        requested_min_count=itemsets.min_count,
        filters=Filters(),
        itemsets=JsonObjects.from_entries(itemsets),
        rules=None,
        total_itemsets=len(itemsets),
        total_rules=0,
        unfiltered_itemsets=itemsets,
    )


def compute_change_records(tracker, results):
    """Returns `[key, value]`, as text, for each record that `results` add to the changes topic."""
    changes = []
    for result in results:
        itemsets = mine(map(list, result.baskets), min_count=MIN_COUNT)
        mining_result = build_mining_result(itemsets, result.key, result.sequence)
        changes += tracker.compute_changes(mining_result)
    return [[key.decode(), value and value.decode()] for key, value, _ in changes]


def apply_batches(pipeline, settings, batches):
    """Returns the results of `batches`, which are `(clock_ms, records)` pairs from a sample."""
    results = []
    trees = FPTreeCache(pipeline.config)
    for clock_ms, rows in batches:
        batch = build_micro_batch(pipeline, settings, clock_ms, [Record(*row) for row in rows])
        results += mine_firings(pipeline.apply(batch).firings, trees)
    return results


def convert_to_json(results):
    """Returns `results` as a sample holds them: sorted by key, and made of JSON types."""
    return json.loads(json.dumps(sorted(results, key=lambda result: result.key or "")))


def _generate_batches(rng, options):
    for clock_ms in range(1, _BATCH_COUNT + 1):
        records = [
            Record(
                items="".join(rng.sample("abcd", rng.randint(1, 3))),
                timestamp_ms=1000 + 3 * clock_ms - rng.randrange(4),
                key=rng.choice("xxxyyz") if "window_by" in options else None,
                session_id=rng.choice("123456") if "basket_by" in options else None,
                partition=index % 2,
                offset=3 * clock_ms + index,
            )
            for index in range(3)
        ]
        yield clock_ms, records


def _record_case(name, options):
    """The state has a snapshot, a journal with a restart, and one part of an unfinished snapshot.

    The expected results come from the naive model, which processes the whole stream.
    """
    options = options | {"max_wait": "2ms", "changes_topic": "changes", "changes_after": 2}
    timeline = Timeline(**options)
    state_topic = timeline.state_topic
    batches = list(_generate_batches(random.Random(name), options))
    model = NaivePipeline(timeline.settings)
    tracker = ChangeTracker("changes", 2)
    for clock_ms, records in batches[:_STORED_BATCH_COUNT]:
        model.apply_batch(clock_ms, records)
        compute_change_records(tracker, timeline.apply_batch(clock_ms, records))
        if updates := tracker.pop_updates():
            state_topic.append_entries(updates)
        if clock_ms == _SNAPSHOT_CLOCK_MS:
            entries = [timeline.pipeline.take_snapshot(), tracker.take_snapshot()]
            state_topic.write_snapshot(*filter(None, entries))
        elif clock_ms == _RESTART_CLOCK_MS:
            timeline.restart_task()
    state_topic.begin_snapshot(timeline.pipeline.take_snapshot())
    state_topic.upload_parts(max_bytes=0)
    model.results = []
    for clock_ms, records in batches[_STORED_BATCH_COUNT:]:
        model.apply_batch(clock_ms, records)
    return {
        "name": name,
        "settings": options,
        "records": {
            key.decode(): base64.b64encode(value).decode()
            for key, value in state_topic.records.items()
        },
        "steps": batches[_STORED_BATCH_COUNT:],
        "results": convert_to_json(model.results),
        "changes": sorted(compute_change_records(tracker, model.results), key=str),
    }


def _record_sample():
    lines = [json.dumps(_record_case(*case)) + "\n" for case in _OPTIONS_BY_CASE.items()]
    with (SAMPLE_DIRECTORY / f"format_{FORMAT_VERSION}.jsonl").open("x") as file:
        file.writelines(lines)


if __name__ == "__main__":
    _record_sample()
