"""A worker's peak memory, under a limit that the kernel enforces."""

import json
import random
import sys
from collections import Counter

import pytest

from tests.conftest import soak
from tests.support import oracle
from tests.support.data import read_dat_baskets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA and VmHWM need Linux")

MAX_PEAK_RSS_BYTES = 600e6
DATA_LIMIT_BYTES = 1500 << 20
"""RLIMIT_DATA also counts pages that are never touched, such as most of each thread's stack."""


def run_within_memory_bound(environment, **settings):
    """Processes the input with two threads, since each thread may hold its own search state."""
    worker = environment.spawn_isolated_worker(max_memory="1GB", threads=2, **settings)
    worker.limit_memory(DATA_LIMIT_BYTES)
    environment.wait_for_commit(300)
    print(f"Peak: {worker.get_peak_rss_bytes() / 1e6:.0f} MB")
    assert worker.get_peak_rss_bytes() < MAX_PEAK_RSS_BYTES
    return worker


def build_padded_value(padding_bytes):
    return b'{"items":["a","b"],"padding":"%b"}' % (b"x" * padding_bytes)


@pytest.mark.parametrize(
    ("codec", "padding_bytes", "count"),
    [
        ("zstd", 990_000, 1000),
        ("lz4", 19_000, 40_000),
        soak("zstd", 19_000, 100_000),
        soak("zstd", 120_000, 10_000),
        soak("lz4", 990_000, 2000),
        soak("gzip", 990_000, 1000),
        soak("snappy", 990_000, 400),
    ],
)
def test_records_that_compress_well(environment, codec, padding_bytes, count):
    environment.create_topic(4)
    # Ordinary records come first, so the worker cannot predict the large ones.
    environment.send_records(
        {"value": b'["a","b"]', "partition": index % 4} for index in range(20_000)
    )
    batching = {"batch.num.messages": 1} if padding_bytes == 120_000 else {}
    producer = environment.create_producer(**{"compression.type": codec}, **batching)
    value = build_padded_value(padding_bytes)
    chunk_size = 10**8 // padding_bytes
    for start in range(0, count, chunk_size):
        indices = range(start, min(count, start + chunk_size))
        environment.send_records(
            ({"value": value, "partition": index % 4} for index in indices), producer=producer
        )
    worker = run_within_memory_bound(environment, window=20_000 + count, slide=20_000 + count)
    assert oracle.get_itemset_counts(environment.read_results()[0]) == [
        (("a", "b"), 20_000 + count)
    ]
    assert "WARNING" not in worker.log


def test_records_that_expand_when_parsed(environment):
    environment.create_topic(4)
    environment.send_records([["a"]] * 200)
    value = b"[%b[]]" % (b"[]," * 300_000)
    producer = environment.create_producer(**{"compression.type": "zstd"})
    environment.send_records(
        ({"value": value, "partition": index % 4} for index in range(150)), producer=producer
    )
    assert run_within_memory_bound(environment).get_metric("dead_letters_total") == 150


@pytest.mark.parametrize("basket_count", [20_000, soak(150_000)])
def test_a_busy_key_among_idle_ones(environment, basket_count):
    environment.create_topic()
    environment.send_records({"value": '["a"]', "key": f"idle {index}"} for index in range(1001))
    mushroom = (read_dat_baskets("mushroom") * 20)[:basket_count]
    environment.send_records({"value": json.dumps(basket), "key": "busy"} for basket in mushroom)
    worker = run_within_memory_bound(environment, window_by="@key", window=1000)
    assert worker.get_metric("results_total") == basket_count // 100


@pytest.mark.parametrize("basket_count", [20_000, soak(67_000)])
def test_dense_data_gives_results_of_a_bounded_size(environment, basket_count):
    environment.create_topic()
    environment.send_records(read_dat_baskets("connect")[:basket_count])
    run_within_memory_bound(environment)
    for result in environment.read_results():
        assert result["status"] == "threshold_raised"
        assert 2e6 < len(json.dumps(result["itemsets"], separators=(",", ":"))) <= 8e6


def test_huge_baskets_get_an_exact_result_at_a_stated_threshold(environment):
    environment.create_topic()
    rng = random.Random(0)
    baskets = [set(map(str, rng.sample(range(10_000), 5000))) for _ in range(150)]
    environment.send_records(map(sorted, baskets))
    worker = run_within_memory_bound(environment, window=150, slide=150, max_mining_time="2s")
    [result] = environment.read_results()
    assert "Past --max-mining-time" in worker.log
    result_items = {item for itemset in result["itemsets"] for item in itemset["items"]}
    counts = Counter(item for basket in baskets for item in basket)
    expected = {item for item, count in counts.items() if count >= result["min_count"]}
    assert result_items == expected != set()
    for items, count in oracle.get_itemset_counts(result)[:200]:
        assert count == sum(basket.issuperset(items) for basket in baskets) >= result["min_count"]
