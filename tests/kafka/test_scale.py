"""Failover, restore and memory at full size. Times are printed: run with -s to see them."""

import json
import random
import signal
import time

import pytest

from tests.support import oracle
from tests.support.orders import OrderGenerator, assert_results_match_oracle

pytestmark = pytest.mark.soak


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_failover_with_the_default_settings(environment, signal_number):
    environment.settings |= {"window": 1000, "slide": 50, "min_support": "3%"}
    generator = OrderGenerator(environment)
    leader = environment.spawn_worker().wait_for_state("working")
    with generator.send_in_background():
        standby = environment.spawn_worker().wait_for_state("standby")
        initial_count = leader.get_metric("results_total")
        environment.wait_until(
            lambda: leader.get_metric("results_total") > initial_count, "a result"
        )
        start_time = time.monotonic()
        leader.send_signal(signal_number)
        leader.is_expected_alive = False
        environment.wait_until(
            lambda: standby.get_metric("results_total"), "the standby's first result"
        )
        failover_seconds = time.monotonic() - start_time
        print(f"The standby published {failover_seconds:.1f} s after {signal_number.name}")
    assert_results_match_oracle(environment)


def test_a_window_of_a_million_baskets_is_restored(environment):
    environment.settings |= {"window": 1_000_000, "slide": 100_000, "min_support": "1%"}
    environment.create_topic()
    rng = random.Random(0)
    baskets = [[int(rng.paretovariate(0.4)) % 20_000 for _ in range(10)] for _ in range(100_000)]
    records = [{"value": json.dumps(basket)} for basket in baskets]
    worker = environment.spawn_worker()
    for _ in range(19):
        environment.send_records(records)
    environment.wait_for_commit()
    worker.stop()
    environment.send_records(records)
    worker = environment.spawn_worker().wait_for_state("working")
    start_time = time.monotonic()
    environment.wait_for_commit()
    print(
        f"Restored in {worker.get_metric('restore_seconds'):.1f} s; "
        f"the tree and the next result took {time.monotonic() - start_time:.1f} s more"
    )
    assert "restored 1000000 baskets" in worker.log
    expected = oracle.mine_maximal([list(map(str, basket)) for basket in baskets], 1000)
    assert oracle.get_itemset_counts(environment.read_results()[-1]) == [
        (items, 10 * count) for items, count in expected
    ]


def test_memory_stays_constant_over_twenty_million_baskets_of_changing_items(environment):
    environment.create_topic(2)
    worker = environment.spawn_worker(
        window=100_000, slide=10_000, min_support="1%", remine_every="5s"
    )
    producer = environment.create_producer(**{"compression.type": "lz4", "linger.ms": 20})
    memory_samples = []
    for start in range(0, 20_000_000, 50_000):
        for index in range(start, start + 50_000):
            basket = b'["once %d","brief %d","for long %d","%d"]' % (
                index,
                index // 7,
                index // 5000,
                index % 13,
            )
            producer.produce(environment.input_topic, basket, partition=index // 1000 % 2)
        assert producer.flush(60) == 0
        # A steady lag, since a growing one would fill the bounded buffers and look like a leak.
        environment.wait_until(
            lambda expected=start: worker.get_metric("baskets_total") >= expected,
            "the worker to keep up",
        )
        memory_samples.append(worker.get_metric("memory_bytes"))
    environment.wait_for_commit()
    assert worker.get_metric("baskets_total") == 20_000_000
    peaks = [max(memory_samples[start : start + 40]) for start in range(0, 400, 40)]
    print("Peak MB in each tenth:", *(round(peak / 1e6) for peak in peaks))
    assert max(peaks) < 1.1 * peaks[0]


def test_a_backlog_of_large_results_does_not_accumulate_in_memory(environment):
    environment.create_topic()
    # Every window has 100,000 itemsets, which are 25 MB of JSON.
    environment.send_records([f"{index} {'x' * 200}"] for index in range(100_000))
    environment.settings |= {
        "window": 100_000,
        "min_count": 1,
        "threads": 1,
        "max_result_size": "64MB",
    }
    worker = environment.spawn_worker(slide=100_000)
    environment.wait_for_commit()
    worker.stop()
    environment.send_records([f"{index} {'y' * 200}"] for index in range(400))
    worker = environment.spawn_worker(slide=10)
    memory_samples = [0]

    def sample_and_check_results():
        memory_samples.append(worker.get_metric("memory_bytes"))
        return worker.get_metric("results_total") == 40

    environment.wait_until(sample_and_check_results, "the results")
    print(f"Peak: {max(memory_samples) / 1e6:.0f} MB")
    assert max(memory_samples) < 700e6


def test_rebalances_leave_no_old_window_in_memory(environment):
    environment.settings |= {
        "window": 300_000,
        "slide": 100_000,
        "x": {"heartbeat.interval.ms": "100"},
    }
    environment.create_topic()
    environment.send_records(
        [f"{index} {column}" for column in range(10)] for index in range(300_000)
    )
    worker = environment.spawn_worker()
    memory_samples = []
    environment.wait_for_commit()
    for rebalance_count in range(1, 9):
        environment.spawn_worker().wait_for_state("standby")
        environment.wait_until(
            lambda count=rebalance_count: worker.log.count("Working on") > count, "a rebalance"
        )
        # A rebalance's temporary memory is released within 2 s.
        time.sleep(2.5)
        memory_samples.append(worker.get_metric("memory_bytes"))
    print("MB after each rebalance:", *(round(sample / 1e6) for sample in memory_samples))
    assert max(memory_samples[4:]) < 1.2 * max(memory_samples[:4])
