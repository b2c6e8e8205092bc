"""The worker's throughput, CPU time and memory on large windows with small slides."""

import time
from contextlib import closing

import msgspec
import numpy as np
import psutil
from confluent_kafka import Consumer, Producer

from tests.benchmarks.baselines import run_pyfim_loop
from tests.benchmarks.harness import (
    GENERATED_BASKET_COUNT,
    create_input_topic,
    create_result_consumer,
    encode_values,
    generate_baskets,
    measure_best_rate,
    repeat_values,
    start_cluster,
    start_worker,
    wait_for_commit,
)
from tests.benchmarks.measure import Table, call_in_new_process, format_ratio
from tests.support.broker import find_free_port
from tests.support.data import read_dat_baskets
from tests.support.topics import get_end_offset
from tests.support.workers import Worker

WINDOW_SIZE = 300_000
SLIDE = 1000
MIN_SUPPORT = 0.002
LOW_RATE_WINDOW_SIZE = 5_000_000
LOW_RATE_BASKETS_PER_SECOND = 20
WARMUP_SECONDS = 30
MEASURED_SECONDS = 60
DEFAULT_MAX_WAIT_SECONDS = 5
# An idle worker returns freed memory to the system within 2 s.
MEMORY_RELEASE_SECONDS = 3
INCREMENTAL_FLAGS = f"--slide {SLIDE} --min-support {MIN_SUPPORT} --top 100"
DENSE_FLAGS = "--window 20000 --slide 2000 --min-support 20%"


def get_cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def get_rss_bytes(process):
    return psutil.Process(process.pid).memory_info().rss


def benchmark_large_windows():
    table = Table("Large windows in the worker", "Measure", "Result")
    values = encode_values(generate_baskets())
    with start_cluster() as brokers:
        topic = create_input_topic(brokers, values)
        flags = f"--window {WINDOW_SIZE} {INCREMENTAL_FLAGS}"
        rate = measure_best_rate(brokers, topic, GENERATED_BASKET_COUNT, flags)
        arguments = brokers, topic, WINDOW_SIZE + 10 * SLIDE, WINDOW_SIZE, SLIDE, MIN_SUPPORT
        pyfim_rate = max(
            call_in_new_process(run_pyfim_loop, *arguments, algorithm, WINDOW_SIZE)
            for algorithm in ("fpgrowth", "eclat")
        )
        table.print_row(
            f"`{flags}`", f"{rate:,} messages/s, {format_ratio(rate / pyfim_rate)} the pyfim loop"
        )
        topic = create_input_topic(brokers, repeat_values(values, LOW_RATE_WINDOW_SIZE))
        cpu_share, delay_ms, rss_bytes = measure_low_rate(brokers, topic)
        table.print_row(
            f"`--window {LOW_RATE_WINDOW_SIZE}`, {LOW_RATE_BASKETS_PER_SECOND} baskets a second",
            f"{cpu_share:.1%} of a core, {rss_bytes / 1e6:,.0f} MB, "
            f"a result {delay_ms:.0f} ms after it is due",
        )
        table.print_row(f"connect, `{DENSE_FLAGS}`", describe_changes_cost(brokers))


def describe_changes_cost(brokers):
    """Measures `--changes-topic` on dense data, where most maximal itemsets change every slide."""
    values = encode_values(read_dat_baskets("connect")[:66_000])
    topic = create_input_topic(brokers, values)

    def measure_usage(flags):
        with start_worker(brokers, topic, flags) as (group, process):
            initial_cpu_seconds = get_cpu_seconds(process)
            wait_for_commit(brokers, topic, len(values), group, process)
            return get_cpu_seconds(process) - initial_cpu_seconds, get_rss_bytes(process) / 1e6

    plain_cpu_seconds, plain_mb = measure_usage(DENSE_FLAGS)
    changes_cpu_seconds, changes_mb = measure_usage(f"{DENSE_FLAGS} --changes-topic changes")
    with closing(Consumer({"bootstrap.servers": brokers, "group.id": "reader"})) as consumer:
        change_count = get_end_offset(consumer, "changes", 0)
    return (
        f"{plain_cpu_seconds:.1f} CPU seconds and {plain_mb:.0f} MB; with {change_count:,} "
        f"changes, {changes_cpu_seconds:.1f} and {changes_mb:.0f} MB"
    )


def measure_low_rate(brokers, topic):
    """Returns the worker's share of a core, median result delay in ms, and resident bytes."""
    flags = f"--window {LOW_RATE_WINDOW_SIZE} --slide 1000000 --remine-every off"
    baskets = generate_baskets()
    with start_worker(brokers, topic, flags) as (group, process):
        producer = Producer({"bootstrap.servers": brokers})
        consumer = create_result_consumer(brokers, group, {"fetch.wait.max.ms": 10})
        while get_consumed_count(consumer.poll(120)) < LOW_RATE_WINDOW_SIZE:
            pass
        send_times = []
        published_count = 0
        start_time = time.time()
        # Only the second period is measured, because the first builds the incremental counts.
        for end_seconds in (WARMUP_SECONDS, WARMUP_SECONDS + MEASURED_SECONDS):
            initial_cpu_seconds = get_cpu_seconds(process)
            delays = []
            while time.time() < start_time + end_seconds:
                if time.time() >= start_time + len(send_times) / LOW_RATE_BASKETS_PER_SECOND:
                    producer.produce(topic, msgspec.json.encode(baskets[len(send_times)]))
                    producer.poll(0)
                    send_times.append(time.time())
                if message := consumer.poll(0.005):
                    # A result is due `--max-wait` after the first basket that no earlier one held.
                    due_time = send_times[published_count] + DEFAULT_MAX_WAIT_SECONDS
                    delays.append(time.time() - due_time)
                    published_count = get_consumed_count(message) - LOW_RATE_WINDOW_SIZE
        producer.flush()
        cpu_share = (get_cpu_seconds(process) - initial_cpu_seconds) / MEASURED_SECONDS
        return cpu_share, 1000 * np.median(delays), get_rss_bytes(process)


def get_consumed_count(message):
    """Returns the number of input records up to the end of a result's window."""
    offsets = msgspec.json.decode(message.value())["window"]["offsets"]
    return sum(end_offset for _, end_offset in offsets.values())


def benchmark_memory_per_basket(small_size=500_000, large_size=1_500_000):
    """Prints the slope of the worker's resident memory between two window sizes.

    With trends, each basket of the window also stands for one of the baseline.
    """
    table = Table(
        f"The worker's memory on T10I4, `{INCREMENTAL_FLAGS}`",
        "Trends",
        f"Window of {small_size:,}, MB",
        f"Window of {large_size:,}, MB",
        "Bytes per basket of the window",
        "Incremental results",
    )
    values = encode_values(generate_baskets(large_size))
    with start_cluster() as brokers:
        backlogs = []
        for size in (small_size, large_size):
            # Enough to turn the window over, and to fill the baseline and evict from it.
            message_count = 2 * size + size // 10
            topic = create_input_topic(brokers, repeat_values(values, message_count))
            flags = f"--window {size} {INCREMENTAL_FLAGS} --remine-every off"
            backlogs.append((topic, message_count, flags))
        for label, trends_flags in (("Off", ""), ("`--trends-topic`", "--trends-topic trends")):
            (small_bytes, small_share), (large_bytes, large_share) = (
                measure_idle_memory(brokers, topic, message_count, f"{flags} {trends_flags}")
                for topic, message_count, flags in backlogs
            )
            table.print_row(
                label,
                small_bytes // 10**6,
                large_bytes // 10**6,
                (large_bytes - small_bytes) // (large_size - small_size),
                f"{small_share:.0%} and {large_share:.0%}",
            )


def measure_idle_memory(brokers, topic, message_count, flags):
    """Returns the resident bytes after a backlog, and the share of results mined incrementally."""
    http_address = f"127.0.0.1:{find_free_port()}"
    with start_worker(brokers, topic, flags, http_address=http_address) as (group, process):
        wait_for_commit(brokers, topic, message_count, group, process)
        time.sleep(MEMORY_RELEASE_SECONDS)
        rss_bytes = get_rss_bytes(process)
        worker = Worker({"http": http_address})
        incremental_count = worker.get_metric("mining_seconds_count", algorithm="carried")
        assert incremental_count, f'no result has algorithm="carried" with {flags}'
        return rss_bytes, incremental_count / worker.get_metric("results_total", kind="window")
