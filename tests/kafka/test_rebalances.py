"""How much state a rebalance restores."""

import re

import pytest

from tests.conftest import soak
from tests.support.orders import WINDOWS, OrderGenerator, assert_results_match_oracle

SHORT_HEARTBEAT = {"heartbeat.interval.ms": "100"}


def get_restored_basket_counts(worker):
    """Returns the number of baskets restored at each of the worker's assignments."""
    return list(map(int, re.findall(r"restored (\d+) baskets", worker.log)))


@pytest.mark.parametrize("window", ["sliding", "partitioned"])
def test_a_replica_does_not_restore_tasks_that_it_keeps(environment, window):
    environment.settings |= WINDOWS[window] | {"min_support": "3%", "x": SHORT_HEARTBEAT}
    generator = OrderGenerator(environment, partition_by_store=True)
    first_worker = environment.spawn_worker()
    with generator.send_in_background():
        environment.wait_for_results(6)
        second_worker = environment.spawn_worker()
        environment.wait_until(
            lambda: len(get_restored_basket_counts(first_worker)) == 2, "the rebalance"
        )
        if window == "partitioned":
            environment.wait_until(
                lambda: second_worker.get_metric("results_total"), "the second replica's results"
            )
        second_worker.stop()
        environment.wait_until(
            lambda: len(get_restored_basket_counts(first_worker)) == 3, "the rebalance"
        )
    assert_results_match_oracle(environment)
    if window == "partitioned":
        # Only the two stores of the partition that was revoked and assigned again.
        assert (
            0
            < get_restored_basket_counts(second_worker)[0]
            <= get_restored_basket_counts(first_worker)[2]
            <= 2 * 200
        )
    assert get_restored_basket_counts(first_worker)[: 2 if window == "partitioned" else 3] in (
        [0, 0],
        [0, 0, 0],
    )


@pytest.mark.parametrize("partition_count", [24, soak(256)])
def test_many_partitions_are_restored_together(environment, partition_count):
    environment.settings |= {"window_by": "@key", "window": 2, "slide": 2}
    environment.create_topic(partition_count)
    for _ in range(2):
        environment.send_records(
            {"value": '["a"]', "key": f"{partition}", "partition": partition}
            for partition in range(partition_count)
        )
        worker = environment.spawn_worker()
        environment.wait_for_commit()
        print(f"Restored in {worker.get_metric('restore_seconds'):.1f} s")
        worker.stop()
    assert get_restored_basket_counts(worker) == [partition_count]
    assert [result["itemsets"][0]["count"] for result in environment.read_results()] == [
        2
    ] * partition_count
