"""Exactly once through kill -9, for every kind of window."""

import random
import time

import pytest

from tests.conftest import soak
from tests.support.environment import SHORT_SESSION_TIMEOUT
from tests.support.orders import WINDOWS, OrderGenerator, assert_results_match_oracle


def create_order_generator(environment, window, **overrides):
    environment.settings |= (
        WINDOWS[window] | {"min_support": "3%", "x": SHORT_SESSION_TIMEOUT} | overrides
    )
    # Small records, so that results come in parts and a snapshot in many chunks.
    environment.create_topic(2, environment.output_topic, {"max.message.bytes": "1500"})
    environment.create_topic(
        3, environment.state_topic, {"max.message.bytes": "4000", "cleanup.policy": "compact"}
    )
    return OrderGenerator(
        environment, partition_by_store=environment.settings.get("window_by") == "@key"
    )


def kill_and_replace_worker(environment, workers, rng):
    """Usually kills a leader, and otherwise any replica, even one that is starting or restoring."""
    candidates = workers
    if rng.random() < 0.8:
        candidates = environment.wait_until(
            lambda: [worker for worker in workers if worker.get_metric("leader")], "a leader"
        )
    time.sleep(rng.uniform(0, 0.4))
    target = rng.choice(candidates)
    target.kill()
    workers[workers.index(target)] = environment.spawn_worker()


@pytest.mark.parametrize(
    ("window", "replica_count", "kill_count"),
    [
        ("sliding", 3, 2),
        ("grouped", 1, 1),
        ("partitioned", 2, 1),
        *(
            soak(window, replica_count, 100)
            for window in ("sliding", "landmark")
            for replica_count in (1, 3)
        ),
        *(soak(window, 2, 30) for window in ("time", "keyed", "grouped", "partitioned")),
    ],
)
def test_kills_do_not_change_results(environment, window, replica_count, kill_count):
    generator = create_order_generator(environment, window)
    rng = random.Random(f"{window} {replica_count}")
    workers = [environment.spawn_worker() for _ in range(replica_count)]
    # The oracle mines the entire landmark for every result, so that stream must stay short.
    with generator.send_in_background(batch_size=8 if window == "landmark" else 50):
        environment.wait_for_results(1)
        for _ in range(kill_count):
            kill_and_replace_worker(environment, workers, rng)
    generator.send_records(1000)
    results = assert_results_match_oracle(environment)
    assert max(result["parts"] for result in results) > 1
    print(f"{kill_count} kills, {generator.record_count:,} records, {len(results):,} results")


@pytest.mark.soak
@pytest.mark.parametrize("window", ["keyed", "time", "grouped"])
def test_keyed_state_follows_its_partition_from_one_replica_to_three_to_two(environment, window):
    generator = create_order_generator(environment, window, window_by="@key")
    rng = random.Random(window)
    workers = [environment.spawn_worker()]

    def kill_repeatedly():
        for _ in range(10):
            kill_and_replace_worker(environment, workers, rng)
        environment.wait_until(
            lambda: all(worker.get_metric("results_total") for worker in workers),
            "results from every replica",
        )

    with generator.send_in_background():
        kill_repeatedly()
        workers += [environment.spawn_worker(), environment.spawn_worker()]
        kill_repeatedly()
        environment.wait_until(
            lambda: [worker.get_metric("keys") for worker in workers] == [2, 2, 2],
            "an even assignment",
        )
        workers.pop(0).kill()
        kill_repeatedly()
        environment.wait_until(
            lambda: sorted(worker.get_metric("keys") for worker in workers) == [2, 4],
            "an assignment to two replicas",
        )
    assert_results_match_oracle(environment)
