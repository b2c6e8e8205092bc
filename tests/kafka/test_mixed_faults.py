"""Every kind of fault, on every kind of window, with every output topic enabled."""

import json
import random
import signal
import time
from bisect import bisect_left
from collections import Counter
from contextlib import closing

import pytest
from confluent_kafka import KafkaException

from mfi_worker.commands.mine import mine_file
from mfi_worker.config import Settings
from tests.support.environment import SHORT_SESSION_TIMEOUT, KafkaTestEnvironment
from tests.support.orders import (
    WINDOWS,
    OffsetIndex,
    OrderGenerator,
    assert_changes_match,
    assert_itemsets_match,
    assert_results_match_oracle,
    group_baskets_by_key,
    parse_timestamp_ms,
)

FAULT_COUNT = 1000
SESSION_TIMEOUT_SECONDS = int(SHORT_SESSION_TIMEOUT["session.timeout.ms"]) / 1000


class RecoveringGenerator(OrderGenerator):
    """Replaces its producer when a broker crash fails it. The oracle reads the actual input."""

    def send_records(self, count):
        try:
            super().send_records(count)
        except (AssertionError, KafkaException) as error:
            print(f"The input producer failed, and is replaced: {error}")
            self._environment.recreate_producer()


class FaultInjector:
    """Runs one to three replicas. Each fault takes a target worker and a `variant` in [0, 1)."""

    def __init__(self, environment, broker, rng):
        self._environment = environment
        self._broker = broker
        self._rng = rng
        self._workers = [environment.spawn_worker(), environment.spawn_worker()]

    def inject_random_fault(self):
        """Returns the name of the fault."""
        weights = {
            self.kill_worker: 39,
            self.suspend_worker: 25,
            self.add_or_stop_worker: 34,
            self.restart_broker: 2,
        }
        [fault] = self._rng.choices(list(weights), weights.values())
        # Usually a leader, and otherwise any replica, even one that is starting or restoring.
        targets_leader = self._rng.random() < 0.8
        delay_seconds = 0.4 * self._rng.random()
        target_fraction = self._rng.random()
        candidates = self._workers
        if targets_leader:
            candidates = self._environment.wait_until(self._find_leaders, "a leader")
        time.sleep(delay_seconds)
        fault(candidates[int(target_fraction * len(candidates))], self._rng.random())
        return fault.__name__

    def kill_worker(self, target, _):
        target.kill()
        self._workers[self._workers.index(target)] = self._environment.spawn_worker()

    def suspend_worker(self, target, variant):
        """Suspends `target` for up to twice the session timeout."""
        target.send_signal(signal.SIGSTOP)
        time.sleep(2 * variant * SESSION_TIMEOUT_SECONDS)
        target.send_signal(signal.SIGCONT)

    def add_or_stop_worker(self, target, variant):
        if len(self._workers) == 1 or (len(self._workers) == 2 and variant < 0.5):
            self._workers.append(self._environment.spawn_worker())
        else:
            self._environment.wait_until(
                lambda: target.get("/healthz")[0], "the replica to handle signals"
            )
            target.stop()
            self._workers.remove(target)

    def restart_broker(self, _, variant):
        if variant < 0.5:
            self._broker.stop()
        else:
            self._broker.kill()
        self._broker.start()
        # A replica exits if it has no broker at startup, and its supervisor starts another.
        time.sleep(2)
        for index, worker in enumerate(self._workers):
            if "Error: Cannot connect to Kafka" in worker.log:
                assert worker.wait_for_exit() == 1
                assert "Working on" not in worker.log
                assert "Standing by" not in worker.log
                self._workers[index] = self._environment.spawn_worker()

    def _find_leaders(self):
        return [worker for worker in self._workers if worker.get_metric("leader")]


def assert_remines_match(remines, baskets_by_key, is_time_window):
    offset_indexes = {key: OffsetIndex(baskets) for key, baskets in baskets_by_key.items()}
    for remine in remines:
        if is_time_window:
            baskets = baskets_by_key[remine["key"]]
            start = count_baskets_before(baskets, remine["window"]["start"])
            end = count_baskets_before(baskets, remine["window"]["end"])
            assert_itemsets_match(remine, baskets[start:end])
        else:
            assert_itemsets_match(remine, offset_indexes[remine["key"]].get_window_baskets(remine))


def count_baskets_before(baskets, timestamp):
    return bisect_left(
        baskets, parse_timestamp_ms(timestamp), key=lambda basket: basket.timestamp_ms
    )


def order_as_processed(baskets, results):
    """Returns the baskets of count window `results`, in the order in which they first appear."""
    offset_index = OffsetIndex(baskets)
    return {
        (basket.partition, basket.offset): basket
        for result in results
        for basket in offset_index.get_window_baskets(result)
    }.values()


def assert_trends_match(environment, results, baskets_by_key, is_time_window, path):
    """Asserts that the events are those of the same baskets in a file. Returns their number."""
    window_settings = {
        name: environment.settings[name] for name in ("window", "slide", "min_support")
    }
    settings = Settings(**window_settings, trends=True, time="at" if is_time_window else None)
    expected = []
    for key, baskets in baskets_by_key.items():
        key_results = [result for result in results if result["key"] == key]
        if not is_time_window:
            baskets = order_as_processed(baskets, key_results)
        records = ({"items": basket.items, "at": basket.timestamp_ms} for basket in baskets)
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        for _, events in list(mine_file(str(path), settings, lambda *_: None))[: len(key_results)]:
            expected += [json.loads(event) | {"key": key} for event in events]
    messages = environment.read_topic(environment.settings["trends_topic"])
    actual = [json.loads(message.value()) for message in messages]
    for event in actual:
        event.pop("partition", None)
    actual.sort(key=lambda event: str(event["key"]))
    expected.sort(key=lambda event: str(event["key"]))
    assert actual == expected
    return len(actual)


def run_with_faults(environment, window_name, broker, rng, fault_count, directory):
    """Injects `fault_count` faults, checks all output, and returns the names of the faults."""
    window = WINDOWS[window_name]
    is_landmark = window_name == "landmark"
    is_time_window = "grace" in window
    environment.settings |= window | {
        "min_support": "3%",
        "x": SHORT_SESSION_TIMEOUT,
        "remine_every": "300ms",
        "changes_topic": f"{environment.group}-changes",
    }
    if not is_landmark:
        environment.settings["trends_topic"] = f"{environment.group}-trends"
    generator = RecoveringGenerator(
        environment, partition_by_store=window_name == "partitioned", season_length=3000
    )
    injector = FaultInjector(environment, broker, rng)
    # The oracle mines the entire landmark for every result, so that stream must stay short.
    with generator.send_in_background(batch_size=3 if is_landmark else 20):
        fault_names = [injector.inject_random_fault() for _ in range(fault_count)]
    generator.send_records(1000)
    environment.wait_for_commit(300)
    assert not any("disagree" in worker.log for worker in environment.workers)
    for worker in environment.workers:
        worker.close()

    results = assert_results_match_oracle(environment)
    remines = environment.read_results("remine")
    baskets_by_key = group_baskets_by_key(environment.read_topic(environment.input_topic), window)
    assert_remines_match(remines, baskets_by_key, is_time_window)
    counts = [len(results), len(remines), assert_changes_match(environment, results)]
    if not is_landmark:
        path = directory / "baskets.jsonl"
        counts.append(
            assert_trends_match(environment, results, baskets_by_key, is_time_window, path)
        )
    print(f"{window_name}: {generator.record_count:,} records")
    print(f"results, re-mines, changes, trends: {counts}")
    assert all(counts)
    return fault_names


@pytest.mark.soak
def test_a_thousand_mixed_faults_lose_repeat_and_change_nothing(own_broker, tmp_path):
    rng = random.Random(0)
    fault_counts = Counter()
    for index, window_name in enumerate(WINDOWS):
        directory = tmp_path / window_name
        directory.mkdir()
        fault_count = len(range(index, FAULT_COUNT, len(WINDOWS)))
        with closing(KafkaTestEnvironment(own_broker.address, directory)) as environment:
            fault_counts.update(
                run_with_faults(environment, window_name, own_broker, rng, fault_count, directory)
            )
    print(dict(fault_counts))
    assert fault_counts.total() == FAULT_COUNT
    assert len(fault_counts) == 4
