"""The worker's throughput and latency, with exactly-once output on a real Kafka."""

import itertools
import multiprocessing
import random
import tempfile
import time
from datetime import datetime
from functools import partial
from statistics import median

import msgspec
import numpy as np

from tests.benchmarks.baselines import run_consume_loop, run_pyfim_loop, send_values
from tests.benchmarks.harness import (
    GENERATED_BASKET_COUNT,
    create_input_topic,
    create_result_consumer,
    encode_values,
    generate_baskets,
    measure_best_rate,
    process_backlog,
    repeat_values,
    start_cluster,
    start_worker,
)
from tests.benchmarks.measure import Table, call_in_new_process, format_ratio
from tests.support.data import read_dat_baskets
from tests.support.releases import RELEASE_0_2_0, extract_release

# Mining is a small share of the work with these flags.
TUMBLING_FLAGS = "--window 100000 --slide 100000 --min-support 1%"
TIME_WINDOW_FLAGS = "--window 100s --slide 100s --time at --grace 20s"
NESTED_PATH_FLAGS = "--items order.lines[].sku"
GROUPING_FLAGS = f"{TUMBLING_FLAGS} --items sku --basket-by order --basket-gap 100ms"
KEYED_FLAGS = "--window 1000 --slide 1000 --window-by shop"
FIRST_TIMESTAMP_MS = 1_700_000_000_000


def nest_items(baskets):
    return ({"order": {"lines": [{"sku": item} for item in basket]}} for basket in baskets)


def add_timestamps(records):
    return (record | {"at": FIRST_TIMESTAMP_MS + index} for index, record in enumerate(records))


def add_keys(baskets, key_count):
    return ({"items": basket, "shop": index % key_count} for index, basket in enumerate(baskets))


def split_into_lines(baskets, line_count):
    """Returns the first `line_count` order lines of `baskets`, with one item each."""
    lines = (
        {"order": index, "sku": item} for index, basket in enumerate(baskets) for item in basket
    )
    return itertools.islice(lines, line_count)


def benchmark_baselines():
    table = Table(
        "The worker",
        "Stream, window / slide / threshold",
        "Peer",
        "Peer, messages/s",
        "Worker, messages/s",
        "Ratio",
    )
    with start_cluster() as brokers:
        retail_values = repeat_values(encode_values(read_dat_baskets("retail")), 600_000)
        generated_topic = create_input_topic(brokers, encode_values(generate_baskets()))
        retail_topic = create_input_topic(brokers, retail_values)
        for stream_name, topic, message_count, size, slide, threshold in (
            ("retail, repeated", retail_topic, len(retail_values), 10_000, 1000, 20),
            ("T10I4", generated_topic, GENERATED_BASKET_COUNT, 100_000, 10_000, 0.001),
        ):
            threshold_flag = "--min-count" if threshold >= 1 else "--min-support"
            flags = f"--window {size} --slide {slide} {threshold_flag} {threshold}"
            rate = measure_best_rate(brokers, topic, message_count, flags)
            arguments = brokers, topic, message_count // 3, size, slide, threshold
            pyfim_rate = max(
                call_in_new_process(run_pyfim_loop, *arguments, algorithm)
                for algorithm in ("fpgrowth", "eclat")
            )
            label = f"{stream_name}, {size:,} / {slide:,} / {threshold}"
            table.print_row(
                label, "pyfim loop", int(pyfim_rate), rate, format_ratio(rate / pyfim_rate)
            )
        backlog = brokers, generated_topic, GENERATED_BASKET_COUNT
        rate = measure_best_rate(*backlog, TUMBLING_FLAGS)
        consume_rate = max(call_in_new_process(run_consume_loop, *backlog) for _ in range(2))
        table.print_row(
            "T10I4, 100,000 / 100,000 / 0.01",
            "bare `consume`",
            int(consume_rate),
            rate,
            format_ratio(rate / consume_rate),
        )
        benchmark_latency(brokers, measure_best_rate(*backlog, "--window 100000") // 2)


def benchmark_latency(brokers, messages_per_second):
    table = Table(
        "From a window's last record to its readable result",
        "Messages/s",
        "Results",
        "Median, ms",
        "p99, ms",
    )
    topic = create_input_topic(brokers)
    values = encode_values(generate_baskets())
    latencies = []
    with start_worker(brokers, topic, "--window 100000") as (group, _):
        consumer = create_result_consumer(brokers, group, {"fetch.wait.max.ms": 10})
        consumer.poll(1)
        multiprocessing.get_context("fork").Process(
            target=send_values, args=(brokers, topic, values, messages_per_second)
        ).start()
        while len(latencies) < len(values) // 10_000:
            message = consumer.poll(30)
            receive_time = time.time()
            window_end = msgspec.json.decode(message.value())["window"]["end"]
            latencies.append(receive_time - datetime.fromisoformat(window_end).timestamp())
    # The first ten windows are not full.
    median_ms, p99_ms = np.percentile(latencies[10:], [50, 99]) * 1000
    table.print_row(messages_per_second, len(latencies) - 10, int(median_ms), int(p99_ms))


def benchmark_last_release(message_count=1_000_000, run_count=3):
    """Runs release 0.2.0 and the current worker alternately on the same backlog."""
    baskets = generate_baskets(message_count)
    retail = [[f"SKU-{item}" for item in basket] for basket in read_dat_baskets("retail")]
    cases = (
        (
            "retail, repeated, with items like `SKU-1234`",
            "--window 20000 --slide 2000 --min-count 35",
            repeat_values(retail, message_count),
        ),
        (
            "Nested path, time windows",
            f"{TIME_WINDOW_FLAGS} {NESTED_PATH_FLAGS}",
            add_timestamps(nest_items(baskets)),
        ),
        ("Grouping, one item a record", GROUPING_FLAGS, split_into_lines(baskets, message_count)),
        ("100 keys", KEYED_FLAGS, add_keys(baskets, 100)),
    )
    with tempfile.TemporaryDirectory() as directory, start_cluster() as brokers:
        release_variables = extract_release(RELEASE_0_2_0, directory)
        table = Table(
            f"Beside release 0.2.0, medians of {run_count} runs",
            "Input and settings",
            "0.2.0, messages/s",
            "Current, messages/s",
            "Ratio",
        )
        for label, flags, records in cases:
            values = encode_values(records)
            topic = create_input_topic(brokers, values)
            run_worker = partial(process_backlog, brokers, topic, len(values), flags)
            release_rates = []
            current_rates = []
            for _ in range(run_count):
                release_rates.append(run_worker(release_variables)[0])
                current_rates.append(run_worker()[0])
            release_rate = median(release_rates)
            current_rate = median(current_rates)
            ratio = f"{current_rate / release_rate:.2f}×"  # noqa: RUF001
            table.print_row(f"{label}, `{flags}`", int(release_rate), int(current_rate), ratio)


def benchmark_input_shapes():
    table = Table("Other shapes of input", "Shape", "Records/s", "Share of plain", "Worker, MB")
    baskets = generate_baskets()
    cases = (
        ("Plain arrays", TUMBLING_FLAGS, baskets),
        ("Nested path", f"{TUMBLING_FLAGS} {NESTED_PATH_FLAGS}", nest_items(baskets)),
        ("Time windows", TIME_WINDOW_FLAGS, add_timestamps({"items": items} for items in baskets)),
        ("Grouping, one item a record", GROUPING_FLAGS, split_into_lines(baskets, len(baskets))),
        ("1,000 keys, tumbling 1,000", KEYED_FLAGS, add_keys(baskets, 1000)),
        (
            "10,000 keys of 100 baskets",
            "--window 100 --slide 100 --min-count 5 --window-by shop",
            add_keys(baskets[:1_000_000], 10_000),
        ),
    )
    with start_cluster() as brokers:
        plain_rate = None
        for label, flags, records in cases:
            values = encode_values(records)
            topic = create_input_topic(brokers, values)
            runs = [process_backlog(brokers, topic, len(values), flags) for _ in range(2)]
            rate, rss_bytes = max(runs)
            plain_rate = plain_rate or rate
            table.print_row(label, int(rate), f"{rate / plain_rate:.0%}", rss_bytes // 10**6)


def benchmark_many_keys(key_count=50_000):
    table = Table(f"{key_count:,} keys of 20 baskets, default settings", "Published", "Seconds")
    values = encode_values(add_keys(generate_baskets()[: 20 * key_count], key_count))
    first_result_seconds = {"window": {}, "remine": {}}
    with start_cluster() as brokers:
        topic = create_input_topic(brokers, values)
        with start_worker(brokers, topic, "--window-by shop --remine-every 30s") as (group, _):
            consumer = create_result_consumer(brokers, group)
            start_time = time.perf_counter()
            while len(first_result_seconds["remine"]) < key_count:
                for message in consumer.consume(5000, 0.05):
                    kind = message.headers()[0][1].decode()
                    elapsed_seconds = time.perf_counter() - start_time
                    first_result_seconds[kind].setdefault(message.key(), elapsed_seconds)
            consumer.close()
    for label, aggregate, kind in (
        ("The first result, due at 5 s", min, "window"),
        ("A result for every key", max, "window"),
        ("A re-mine for every key, due at 30 s", max, "remine"),
    ):
        table.print_row(label, f"{aggregate(first_result_seconds[kind].values()):.1f}")


def benchmark_trends():
    table = Table("Trends", "Stream and settings", "Without, messages/s", "With", "Cost")
    retail_values = encode_values(read_dat_baskets("retail"))
    streams = {
        "shuffled retail": random.Random(0).choices(retail_values, k=600_000),
        "retail, repeated": repeat_values(retail_values, 350_000),
        "T10I4": encode_values(generate_baskets()[:1_200_000]),
    }
    with start_cluster() as brokers:
        topics = {name: create_input_topic(brokers, values) for name, values in streams.items()}
        for name, flags in (
            ("shuffled retail", "--window 10000"),
            ("shuffled retail", "--window 10000 --min-count 20"),
            ("retail, repeated", "--window 10000"),
            ("retail, repeated", "--window 10000 --min-count 20"),
            ("T10I4", "--window 100000 --min-support 0.1%"),
            ("T10I4", "--window 300000 --slide 1000 --min-support 0.2% --top 100"),
        ):
            run_worker = partial(process_backlog, brokers, topics[name], len(streams[name]))
            plain_rate = 0
            trends_rate = 0
            for _ in range(2):
                plain_rate = max(plain_rate, run_worker(flags)[0])
                trends_rate = max(trends_rate, run_worker(f"{flags} --trends-topic trends")[0])
            cost = f"{1 - trends_rate / plain_rate:.0%}"
            table.print_row(f"{name}, `{flags}`", int(plain_rate), int(trends_rate), cost)
