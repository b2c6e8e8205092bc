"""Small keyed windows, which keep no index and are mined together in one search."""

import gc
import random
import tracemalloc

import pytest

from mfi_worker.config import Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.mining import executor
from mfi_worker.mining.executor import MiningExecutor
from mfi_worker.runtime import remining
from mfi_worker.stream.micro_batch import MicroBatch
from mfi_worker.stream.pipeline import Pipeline
from tests.support import oracle
from tests.support.durations import MINUTE, SECOND
from tests.support.simulation import Simulation
from tests.worker.timeline import Record, build_records

ITEMS = ["a", "b", "日本", "\x7f", "ÿ", "a longer name", *map(str, range(4))]
KEY_COUNT = 25


def run_keyed_stream(options):
    """Returns everything that the worker publishes, and how many mining jobs its windows took."""
    rng = random.Random(0)
    with Simulation(
        **options, min_support="10%", remine_every="50s", window_by="key", max_wait="2s"
    ) as simulation:
        for index in range(1500):
            key = int(rng.paretovariate(0.5)) % KEY_COUNT
            items = rng.sample(ITEMS, rng.randint(1, 4))
            simulation.send({"items": items, "key": key, "id": index // 3}, arrival_ms=index * 10)
        simulation.run(8 * SECOND).stop()
        simulation.run(35 * SECOND)
        published = [
            message.value()
            for topic in ("changes", "trends")
            for message in simulation.read_topic(topic)
        ]
        published += sorted(
            simulation.get_results(), key=lambda result: (result["key"], result["sequence"])
        )
        job_count = sum(
            simulation.get_metric("mining_seconds_count", algorithm=algorithm)
            for algorithm in ("fpmfi-ds", "hmine")
        )
        while options["window"] != "10s" and len(simulation.get_results("remine")) < KEY_COUNT:
            assert simulation.run(SECOND).clock.now_ms < 1000 * MINUTE
        published += sorted(simulation.get_results("remine"), key=lambda result: result["key"])
        assert simulation.get_metric("disagreements_total") == 0
    return published, job_count


@pytest.mark.parametrize(
    "options",
    [
        {"window": 30, "slide": 7, "changes_topic": "changes", "trends_topic": "trends"},
        {"window": 300, "slide": 40, "target": "closed", "top": 4, "min_size": 2},
        {"window": 30, "slide": 30, "max_size": 2, "remine_target": "all", "remine_size": 50},
        {"window": "10s", "slide": "2s", "changes_topic": "changes"},
        {"window": "10s", "slide": "5s", "basket_by": "id", "basket_gap": "1s"},
        {"window": 30, "slide": 10, "max_itemsets": 12},
    ],
    ids=["count", "filtered", "pairs", "time", "sessions", "raised"],
)
def test_windows_mined_together_give_the_same_output_as_separately(monkeypatch, options):
    # Otherwise the first micro-batches depend on how soon the first result is mined.
    monkeypatch.setattr(MiningExecutor, "max_results_per_batch", 100)
    monkeypatch.setattr(MiningExecutor, "max_early_results_per_batch", 100)
    batched_output, batched_job_count = run_keyed_stream(options)
    monkeypatch.setattr(executor, "is_small_window", lambda config, contents: False)
    monkeypatch.setattr(remining, "is_small_window", lambda config, contents: False)
    separate_output, separate_job_count = run_keyed_stream(options)
    assert batched_output == separate_output
    assert batched_job_count < separate_job_count


def test_one_key_past_a_limit_leaves_the_others_exact():
    with Simulation(
        window=2, slide=2, window_by="key", target="all", max_itemsets=500
    ) as simulation:
        for key in [*range(40)] * 2:
            simulation.send({"key": key, "items": list(range(20 if key == 17 else 2))})
        results = {result["key"]: result for result in simulation.run(SECOND).get_results()}
    assert results.pop("17")["min_count"] == 3
    assert len(results) == 39
    for result in results.values():
        assert oracle.get_itemset_counts(result) == [(("0",), 2), (("0", "1"), 2), (("1",), 2)]


def test_results_per_batch_are_limited_and_no_key_expires_before_its_last_result(monkeypatch):
    monkeypatch.setattr(executor, "_MAX_RESULTS_PER_BATCH", 10)
    firing_counts = []
    apply_batch = Pipeline.apply

    def apply_and_count_firings(pipeline, batch):
        result = apply_batch(pipeline, batch)
        firing_counts.append(len(result.firings))
        return result

    monkeypatch.setattr(Pipeline, "apply", apply_and_count_firings)
    with Simulation(
        window=2, slide=2, window_by="key", max_wait="1s", key_expiry="1s"
    ) as simulation:
        for key in [*range(50)] * 3:
            simulation.send({"items": ["a"], "key": key})
        simulation.run(1500).kill()
        assert len(simulation.run(9 * SECOND).get_results()) == 100
        assert simulation.get_metric("keys") == 0
    assert max(firing_counts) == 10


def build_keyed_pipeline(key_count, batch_count):
    """Returns a pipeline to which each batch has added two baskets for each key."""
    pipeline = Pipeline(build_pipeline_config(Settings(window=10, window_by="key")))
    rng = random.Random(0)
    for _ in range(batch_count):
        records = [
            Record(
                items=rng.sample(ITEMS, rng.randrange(5)),
                timestamp_ms=rng.randrange(-5, 100),
                key=f"key {index % key_count}",
                partition=rng.randrange(3),
                offset=rng.randrange(10**6),
            )
            for index in range(2 * key_count)
        ]
        pipeline.apply(MicroBatch(0, build_records(records)))
    return pipeline


def test_a_small_window_takes_little_memory():
    # The first calls load kernels and fill caches, which must not be measured.
    build_keyed_pipeline(200, 20)
    tracemalloc.start()
    pipeline = build_keyed_pipeline(200, 20)
    gc.collect()
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes / len(pipeline.keyed_states) < 2500
