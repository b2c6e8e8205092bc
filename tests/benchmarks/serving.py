"""`/api/suggest` at a steady rate, while a worker on the same machine publishes new results."""

import asyncio
import os
import random
import subprocess
import time
from urllib.parse import urlencode

import msgspec
import numpy as np
import psutil

from tests.benchmarks.baselines import send_values
from tests.benchmarks.harness import create_input_topic, encode_values, start_cluster, start_worker
from tests.benchmarks.measure import MFI_COMMAND, Table, format_ms
from tests.support.api_client import Client
from tests.support.broker import find_free_port
from tests.support.data import read_dat_baskets
from tests.support.workers import wait_until

DURATION_SECONDS = 30
CONNECTION_COUNT = 32
SLIDE = 200
RESULT_INTERVAL_SECONDS = 2
WORKER_FLAGS = "--window 88000 --min-count 14 --min-confidence 50%  --max-result-size 64MB"
TIMER_FLAGS = "--remine-every off --max-wait 1s"


def benchmark_suggestions():
    columns = "Rules", "Results", "p50, ms", "p99, ms", "Longest, ms", "Server, MB", "Start, s"
    table = Table("Suggestions", "Requests/s", *columns)
    baskets = read_dat_baskets("retail")
    with start_cluster() as brokers:
        topic = create_input_topic(brokers, encode_values(baskets[:88_000]))
        with start_worker(brokers, topic, f"{WORKER_FLAGS} {TIMER_FLAGS}") as (group, process):
            # In a deployment the worker has cores of its own. Here it runs at idle priority.
            for thread in psutil.Process(process.pid).threads():
                os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))
            for rate in (1000, 2000):
                table.print_row(
                    rate, *measure_server(brokers, topic, f"{group}.out", baskets, rate)
                )


def measure_server(brokers, topic, output_topic, baskets, rate):
    server = Client(f"http://127.0.0.1:{find_free_port()}/")
    flags = f"--brokers {brokers} --output-topic {output_topic} --listen {server.port}"
    with subprocess.Popen([*MFI_COMMAND, "serve", "--log-level=error", *flags.split()]) as process:
        try:
            start_time = time.perf_counter()
            first_result = wait_until(lambda: _get_full_result(server), "a result", 600)
            startup_seconds = time.perf_counter() - start_time
            latencies, sequences = asyncio.run(
                generate_load(server.port, baskets, rate, brokers, topic)
            )
            rss_bytes = psutil.Process(process.pid).memory_info().rss
        finally:
            process.terminate()
    latency_cells = map(format_ms, np.percentile(latencies, [50, 99, 100]))
    return (
        first_result["total_rules"],
        len(sequences),
        *latency_cells,
        rss_bytes >> 20,
        f"{startup_seconds:.1f}",
    )


def _get_full_result(server):
    try:
        body = server.request_json("rules", top=1)[1]
    except ConnectionError:
        return None
    return body.get("window", {}).get("full") and body


async def generate_load(port, baskets, rate, brokers, topic):
    """Returns the latencies in seconds, and the result sequences that were served.

    A latency is measured from when the request was due, which avoids coordinated omission.
    """
    rng = random.Random(0)
    latencies = []
    sequences = set()
    carts = [
        urlencode({"item": basket, "top": 10}, doseq=True) for basket in rng.sample(baskets, 5000)
    ]
    start_time = time.perf_counter() + 0.5

    async def run_client(client_index):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request_index in range(client_index, rate * DURATION_SECONDS, CONNECTION_COUNT):
            due_time = start_time + request_index / rate
            await asyncio.sleep(due_time - time.perf_counter())
            cart = carts[request_index % len(carts)]
            writer.write(f"GET /api/suggest?{cart} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            headers = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(
                int(headers.partition(b"content-length:")[2].split()[0])
            )
            latencies.append(time.perf_counter() - due_time)
            sequences.add(msgspec.json.decode(body)["sequence"])
        writer.close()

    async def send_slides():
        for _ in range(DURATION_SECONDS // RESULT_INTERVAL_SECONDS):
            values = encode_values(rng.sample(baskets, SLIDE))
            await asyncio.to_thread(send_values, brokers, topic, values)
            await asyncio.sleep(RESULT_INTERVAL_SECONDS)

    await asyncio.gather(send_slides(), *map(run_client, range(CONNECTION_COUNT)))
    return latencies, sequences
