"""`StreamProcessor` and its tasks, against an in-memory cluster and a fake clock."""

import gc
import random
import threading
import time
from collections import defaultdict

import pytest

from mfi_core import Projection, Window
from mfi_core.incremental.cost_model import CostModel
from mfi_worker.kafka.dead_letters import DeadLetterBuilder
from mfi_worker.mining.changes import ChangeTracker
from mfi_worker.mining.miner import INCREMENTAL, WindowMiner
from mfi_worker.mining.results import JsonObjects, MiningResult
from mfi_worker.mining.trends import TrendTracker
from mfi_worker.model.errors import ShutdownRequested, StateRestoreRequired, UsageError
from mfi_worker.runtime import checkpoint
from mfi_worker.state.schema import AppliedBatch
from mfi_worker.stream.pipeline import _MAX_RESULTS_PER_KEY, Pipeline
from mfi_worker.stream.snapshot import Snapshot
from tests.support.baskets import generate_short_baskets
from tests.support.durations import MINUTE, SECOND
from tests.support.oracle import get_itemset_counts
from tests.support.simulation import RESULT_TOPIC, START_TIME_MS, Simulation


def test_an_early_result_is_published_after_max_wait():
    with Simulation(max_wait="5s") as simulation:
        simulation.send(["a"])
        assert simulation.run(4800).get_results() == []
        assert len(simulation.run(600).get_results()) == 1
        assert len(simulation.run(MINUTE).get_results()) == 1


def test_downtime_does_not_count_towards_key_expiry():
    with Simulation(
        window=2, slide=2, window_by="k", key_expiry="10s", max_wait="off"
    ) as simulation:
        simulation.send({"items": ["a"], "k": "x"})
        simulation.run(SECOND).stop()
        simulation.clock.sleep_ms(MINUTE)
        simulation.send({"items": ["a"], "k": "x"}, arrival_ms=simulation.clock.now_ms + SECOND)
        [result] = simulation.run(2 * SECOND).get_results()
        assert get_itemset_counts(result) == [(("a",), 2)]
        assert simulation.get_metric("keys") == 1
        assert simulation.run(11 * SECOND).get_metric("keys") == 0


def test_a_remine_runs_at_its_interval_and_only_after_new_baskets():
    with Simulation(remine_every="10s", max_wait="off") as simulation:
        simulation.send(["a"])
        assert simulation.run(9 * SECOND).get_results("remine") == []
        simulation.run_until_remined()
        assert len(simulation.run(MINUTE).get_results("remine")) == 1


def test_a_new_group_with_only_invalid_records_commits_nothing():
    with Simulation() as simulation:
        for index in range(100):
            simulation.send(b"not JSON", arrival_ms=index * 20)
        with pytest.raises(UsageError, match="first 100 records are all invalid"):
            simulation.run(5 * SECOND)
    assert simulation.cluster.transactions == []


def test_a_few_invalid_first_records_become_dead_letters_after_a_timeout():
    with Simulation() as simulation:
        simulation.send({"no": "items"})
        assert simulation.run(4 * SECOND).get_dead_letters() == []
        assert simulation.run(2 * SECOND).get_dead_letters() == [("no_items", {"no": "items"})]


def test_invalid_first_records_are_not_withheld_beyond_a_size_limit(monkeypatch):
    monkeypatch.setattr("mfi_worker.runtime.startup_validation._MAX_WITHHELD_BYTES", 5000)
    with Simulation() as simulation:
        simulation.send({"no": "x" * 6000})
        assert len(simulation.run(SECOND).get_dead_letters()) == 1


def test_a_buffered_record_that_is_rejected_later_is_fetched_again():
    with Simulation(basket_by="id", basket_gap="1m", max_open_baskets=1, time="at") as simulation:
        records = [{"items": ["a"], "id": index, "at": START_TIME_MS} for index in range(2)]
        for record in records:
            simulation.send(record)
        assert simulation.run(4 * SECOND).get_metric("waiting_events") == 2
        simulation.kill()
        assert simulation.run(10 * SECOND).get_dead_letters() == [("too_many_keys", records[1])]


def test_a_clean_stop_leaves_a_snapshot_and_a_kill_leaves_a_journal():
    with Simulation() as simulation:
        for index in range(3):
            simulation.send(["a"], arrival_ms=index * SECOND)
        simulation.run(3 * SECOND).kill()
        assert simulation.read_changelog().entry_types == [Snapshot, AppliedBatch, AppliedBatch]
        simulation.start().stop()
        assert simulation.read_changelog().entry_types == [Snapshot]


def test_a_stop_that_interrupts_a_batch_stores_none_of_it(monkeypatch):
    with Simulation(window=1, slide=1) as simulation:
        for _ in range(2):
            simulation.send(["a"])
            simulation.run(SECOND)

        def block_until_cancelled(*_):
            simulation.is_shutdown_requested = True
            while True:
                simulation.clock.sleep_ms(100)
                simulation.processor._check_cancelled_within_batch()

        with monkeypatch.context() as patch, pytest.raises(ShutdownRequested):
            patch.setattr(DeadLetterBuilder, "build_records", block_until_cancelled)
            simulation.send(["b"])
            simulation.run(SECOND)
        simulation.stop()
        assert get_itemset_counts(simulation.run(SECOND).get_results()[2]) == [(("b",), 1)]


@pytest.mark.parametrize("method", ["stop", "revoke_partitions", "kill"])
def test_mining_that_outlasts_the_shutdown_timeout_is_cancelled_and_redone(monkeypatch, method):
    def block_until_cancelled(miner, *_):
        while True:
            miner.limits.check_cancelled()
            time.sleep(0.01)

    with Simulation(window=1, slide=1) as simulation:
        simulation.send(["a"])
        simulation.run(SECOND)
        with monkeypatch.context() as patch:
            patch.setattr("mfi_worker.runtime.processor.SHUTDOWN_TIMEOUT_MS", 100)
            patch.setattr(WindowMiner, "build_result", block_until_cancelled)
            # With more windows than job slots, the index thread blocks too.
            for _ in range(10):
                simulation.send(["b"])
            getattr(simulation.run(SECOND, commit=False), method)()
        assert simulation.retained_states == {}
        assert len(simulation.get_results()) == 1
        results = simulation.run(SECOND).get_results()
        assert list(map(get_itemset_counts, results[1:])) == [[(("b",), 1)]] * 10


def test_a_failed_commit_stops_the_processor_and_the_next_one_redoes_the_batch():
    with Simulation(window=1, slide=1) as simulation:
        simulation.send(["a"])
        simulation.cluster.commit_error = StateRestoreRequired("aborted")
        with pytest.raises(StateRestoreRequired):
            while True:
                simulation.run(SECOND, commit=False)
        simulation.kill()
        simulation.cluster.commit_error = None
        assert len(simulation.run(SECOND).get_results()) == 1
        assert simulation.get_metric("transactions_total", outcome="aborted") == 1


@pytest.fixture
def force_incremental(monkeypatch):
    """Returns a function that turns incremental mining on or off, regardless of its cost."""

    def set_enabled(is_enabled):
        monkeypatch.setattr(CostModel, "should_build", lambda *_: is_enabled)
        monkeypatch.setattr(CostModel, "should_update", lambda *_: True)
        monkeypatch.setattr(CostModel, "estimate_full_mine_seconds", lambda *_: 3600)

    monkeypatch.setattr("mfi_worker.mining.indexes.MIN_INDEXED_BASKETS", 20)
    return set_enabled


def count_incremental_results(simulation):
    return simulation.get_metric("mining_seconds_count", algorithm=INCREMENTAL)


def get_incremental_tree(simulation):
    [tree] = simulation.processor.tasks[0].state.trees._incremental_trees
    return tree


INCREMENTAL_CASES = {
    "count": {"window": 200, "slide": 10},
    "early": {"window": 400, "slide": 400},
    "landmark": {"window": "landmark", "slide": 10, "top": 5},
    "time": {"window": "20s", "slide": "1s", "grace": "0", "changes_topic": "changes"},
    "time-with-grace": {"window": "20s", "slide": "2s"},
    "keyed": {"window": 100, "slide": 10, "window_by": "key"},
    "raised": {"window": 200, "slide": 10, "max_itemsets": 30},
    "rules": {
        "window": 200,
        "slide": 10,
        "target": "closed",
        "max_size": 2,
        "min_confidence": "30%",
    },
    "raised-pairs": {"window": 200, "slide": 10, "max_size": 2, "max_itemsets": 60},
    "raised-rules": {"window": 200, "slide": 10, "min_confidence": "10%", "max_itemsets": 200},
}


@pytest.mark.parametrize("settings", INCREMENTAL_CASES.values(), ids=INCREMENTAL_CASES)
def test_incremental_and_full_mining_publish_identical_bytes(force_incremental, settings):
    outputs = []
    for is_incremental in (True, False):
        force_incremental(is_incremental)
        with Simulation(**settings, min_count=None, min_support="3%", max_wait="1s") as simulation:
            for index, items in enumerate(generate_short_baskets(random.Random(0), 500, 40)):
                simulation.send({"items": items, "key": index % 2}, arrival_ms=index * 100)
            simulation.run(MINUTE)
            messages = simulation.read_topic(RESULT_TOPIC) + simulation.read_topic("changes")
            outputs.append([message.value() for message in messages])
            assert (count_incremental_results(simulation) > 0) == is_incremental
    assert outputs[0] == outputs[1]


def test_early_results_beyond_the_oldest_open_window_are_incremental(force_incremental):
    force_incremental(True)
    with Simulation(window="60s", slide="2s", max_wait="1s") as simulation:
        for index in range(300):
            simulation.send(["a", f"b{index % 3}"], arrival_ms=index * 100)
        results = simulation.run(30 * SECOND).get_results()
        assert sum(not result["window"]["full"] for result in results) > 15
        assert count_incremental_results(simulation) >= len(results) - 8


def test_a_remine_detects_and_discards_corrupt_incremental_counts(force_incremental):
    force_incremental(True)
    with Simulation(window=100, slide=10, remine_every="10s") as simulation:
        for _ in range(100):
            simulation.send(["a"])
        tree = get_incremental_tree(simulation.run(SECOND))
        tree._incremental_miner._counts._border.counts[1] += 1
        simulation.run_until_remined()
        simulation.send(["a"])
        assert get_itemset_counts(simulation.run(6 * SECOND).get_results()[-1]) == [(("a",), 100)]
        assert simulation.get_metric("disagreements_total") == 1


def test_incremental_counts_are_freed_under_memory_pressure(force_incremental, monkeypatch):
    force_incremental(True)
    with Simulation(window=100, slide=10, max_memory="1GB") as simulation:
        observed = []
        for resident_bytes in (10**8, 7 * 10**8, 10**8):
            monkeypatch.setattr(
                "mfi_worker.monitoring.memory.get_resident_bytes", lambda size=resident_bytes: size
            )
            for _ in range(20):
                simulation.send(["a"])
            tree = get_incremental_tree(simulation.run(SECOND))
            observed.append((count_incremental_results(simulation), tree.incremental_bytes > 0))
        assert observed == [(2, True), (2, False), (4, True)]
        assert len(simulation.get_results()) == 6


def test_a_result_creates_no_reference_cycle():
    """The worker's garbage collector seldom runs, so a cycle would retain each result's arrays."""
    with Simulation(window=100, slide=10) as simulation:
        for index in range(200):
            simulation.send(["a"], arrival_ms=index * 10)
        gc.collect()
        gc.disable()
        try:
            assert len(simulation.run(3 * SECOND).get_results()) == 20
            assert sum(isinstance(instance, Projection) for instance in gc.get_objects()) < 5
        finally:
            gc.enable()


def test_idle_keys_do_not_enlarge_the_batches_of_a_busy_key(monkeypatch):
    """A batch's results are in memory together."""
    firing_counts = []
    apply = Pipeline.apply

    def apply_and_count_firings(pipeline, batch):
        result = apply(pipeline, batch)
        firing_counts.append(len(result.firings))
        return result

    monkeypatch.setattr(Pipeline, "apply", apply_and_count_firings)
    with Simulation(window=10, slide=5, window_by="k", max_wait="off") as simulation:
        for key in [*range(1, 200), *[0] * 3000]:
            simulation.send({"items": ["a"], "k": key})
        assert len(simulation.run(3 * SECOND).get_results()) == 600
    assert max(firing_counts) == _MAX_RESULTS_PER_KEY


def test_a_slow_stream_makes_few_batches_and_delays_no_result():
    with Simulation(window=100, slide=30, max_wait="off") as simulation:
        for index in range(30):
            simulation.send(["a"], arrival_ms=index * 10)
        while not simulation.get_metric("results_total", kind="window", status="exact"):
            basket_count = simulation.get_metric("baskets_total")
            if simulation.run(10).get_metric("baskets_total") == basket_count:
                queued_count = simulation.processor.tasks[0].partition_group.message_count
                assert queued_count + basket_count < 30
        assert simulation.read_changelog().entry_types.count(AppliedBatch) <= 4


def test_a_task_is_retained_through_a_rebalance_unless_another_replica_has_written():
    with Simulation(2, window=4, slide=2, window_by="@key", trends_topic="trends") as simulation:

        def send_and_get_pipelines(item):
            for partition in (0, 0, 1, 1):
                simulation.send([item], partition, key=b"%d" % partition)
            tasks = simulation.run(SECOND, commit=False).processor.tasks
            return [task.pipeline for task in tasks.values()]

        first_pipelines = send_and_get_pipelines("a")
        retained_states = dict(simulation.revoke_partitions().retained_states)
        assert send_and_get_pipelines("b") == first_pipelines

        # Another replica restores both tasks, and gets a record for partition 1 only.
        simulation.revoke_partitions().retained_states = {}
        simulation.send(["c"], 1, key=b"1")
        simulation.run(SECOND).kill()

        simulation.retained_states = retained_states
        last_pipelines = send_and_get_pipelines("d")
        assert last_pipelines[0] is first_pipelines[0]
        assert last_pipelines[1] is not first_pipelines[1]
        third_results = {
            result["partition"]: get_itemset_counts(result)
            for result in simulation.run(SECOND).get_results()
            if result["sequence"] == 3
        }
        assert third_results == {
            0: [(("b",), 2), (("d",), 2)],
            1: [(("b",), 2), (("c",), 1), (("d",), 1)],
        }


def test_a_task_whose_commit_failed_is_not_retained():
    with Simulation(window=2, slide=2) as simulation:
        simulation.send(["a"])
        simulation.run(200, commit=False).cluster.commit_error = StateRestoreRequired("fenced")
        assert simulation.revoke_partitions().retained_states == {}


@pytest.mark.parametrize(
    ("settings", "largest_use", "remedy"),
    [
        ({}, "MB by 300 baskets in 1 window,", "smaller --window"),
        ({"window": "landmark", "slide": 300}, "MB by 300 baskets", "landmark never stops"),
        ({"basket_by": "id", "basket_gap": "1h", "grace": "0"}, "open baskets", "--basket-gap"),
    ],
)
def test_the_memory_report_lists_the_largest_use_first(settings, largest_use, remedy):
    with Simulation(**settings, min_count=2) as simulation:
        for basket_id in range(3000 if "basket_by" in settings else 300):
            items = [f"{basket_id} {index} {'x' * 500}" for index in range(10)]
            simulation.send({"id": basket_id, "items": items})
        report = simulation.run(4 * SECOND).processor.build_memory_report(resident_bytes=0)
    assert largest_use in report.partition(";")[0]
    assert remedy in report


@pytest.mark.parametrize(
    "settings",
    [
        {"window": 100, "slide": 10, "trends_topic": "trends"},
        {"window": "10s", "slide": "1s", "grace": "0", "trends_topic": "trends"},
        {"window": "landmark", "slide": 10},
    ],
    ids=["count", "time", "landmark"],
)
def test_heavy_work_runs_on_neither_the_polling_thread_nor_the_commit_thread(monkeypatch, settings):
    functions = [
        (Window, "extend"),
        (Window, "snapshot"),
        (JsonObjects, "from_entries"),
        (MiningResult, "serialize"),
        (ChangeTracker, "compute_changes"),
        (checkpoint, "encode_entry"),
    ]
    if "trends_topic" in settings:
        functions += [(Window, "evict"), (TrendTracker, "compute_events")]
    threads_by_function = defaultdict(set)

    def record_threads(name, function):
        def call_and_record(*args, **kwargs):
            threads_by_function[name].add(threading.current_thread())
            return function(*args, **kwargs)

        return call_and_record

    for owner, name in functions:
        monkeypatch.setattr(owner, name, record_threads(name, getattr(owner, name)))
    excluded_threads = {threading.current_thread()}
    with Simulation(**settings, changes_topic="changes", remine_every="10s") as simulation:
        simulation.cluster.before_commit = lambda _: excluded_threads.add(
            threading.current_thread()
        )
        for index, items in enumerate(generate_short_baskets(random.Random(0), 300, 12)):
            simulation.send(items, arrival_ms=index * 100)
        simulation.run(35 * SECOND).run_until_remined().stop()
    assert len(excluded_threads) == 2
    for _, name in functions:
        assert threads_by_function[name], name
        assert not threads_by_function[name] & excluded_threads, name
