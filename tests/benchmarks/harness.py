"""A real Kafka on this machine, its input topics, and workers that process them."""

import itertools
import os
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from functools import cache

import msgspec
import psutil
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient

from tests.benchmarks.baselines import BASELINE_OUTPUT_TOPIC, PARTITION_COUNT, send_values
from tests.benchmarks.measure import MFI_COMMAND
from tests.support.broker import Broker
from tests.support.quest import generate_quest_lists
from tests.support.topics import create_topic, get_committed

GENERATED_BASKET_COUNT = 2_000_000

_name_counter = itertools.count()


@cache
def generate_baskets(basket_count=GENERATED_BASKET_COUNT):
    """Returns T10I4 baskets, which have ten items on average."""
    return generate_quest_lists(10, 4, basket_count)


def encode_values(records):
    return list(map(msgspec.json.encode, records))


def repeat_values(values, count):
    return list(itertools.islice(itertools.cycle(values), count))


@contextmanager
def start_cluster():
    """Yields the address of a new broker."""
    with tempfile.TemporaryDirectory() as directory, Broker(directory) as broker:
        with AdminClient({"bootstrap.servers": broker.address}) as admin:
            create_topic(admin, BASELINE_OUTPUT_TOPIC, PARTITION_COUNT)
        yield broker.address


def create_input_topic(brokers, values=()):
    """Creates a topic that holds `values`, and returns its name."""
    topic = f"input-{next(_name_counter)}"
    with AdminClient({"bootstrap.servers": brokers}) as admin:
        create_topic(admin, topic, PARTITION_COUNT)
    send_values(brokers, topic, values)
    return topic


def create_result_consumer(brokers, group, config=None):
    """Returns a consumer at the start of the output topic of `start_worker`'s group."""
    consumer = Consumer({"bootstrap.servers": brokers, "group.id": "reader"} | (config or {}))
    consumer.assign([TopicPartition(f"{group}.out", 0, 0)])
    return consumer


@contextmanager
def start_worker(brokers, topic, flags, variables=None, http_address="off"):
    """Yields the group and process of a worker that has joined a new group and is about to read.

    `variables` are added to its environment, and can select another release.
    """
    group = f"group-{next(_name_counter)}"
    command = [*MFI_COMMAND, "run", "--http", http_address, "--brokers", brokers, "--group", group]
    command += ["--input-topic", topic, "--output-topic", f"{group}.out", *flags.split()]
    environment = os.environ | (variables or {})
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Working on" in line for line in process.stderr), "the worker has exited"
            yield group, process
        finally:
            process.terminate()


def wait_for_commit(brokers, topic, message_count, group, process):
    """Waits until the group has committed `message_count` messages. Returns messages per second."""
    start_time = time.perf_counter()
    committed_count = 0
    rates = []
    config = {
        "bootstrap.servers": brokers,
        "group.id": group,
        "isolation.level": "read_uncommitted",
    }
    with closing(Consumer(config)) as consumer:
        while committed_count < message_count:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
            commits = get_committed(consumer, topic, range(PARTITION_COUNT))
            offset_sum = sum(max(0, commit.offset) for commit in commits)
            if offset_sum > committed_count:
                committed_count = offset_sum
                rates.append(committed_count / (time.perf_counter() - start_time))
    # The last commit may linger for a second, if it has no result to publish.
    return max(rates[-2:])


def process_backlog(brokers, topic, message_count, flags, variables=None):
    """Returns a new worker's committed messages per second, and its final resident bytes."""
    with start_worker(brokers, topic, flags, variables) as (group, process):
        rate = wait_for_commit(brokers, topic, message_count, group, process)
        return rate, psutil.Process(process.pid).memory_info().rss


def measure_best_rate(brokers, topic, message_count, flags):
    """Returns the messages per second of the faster of two runs."""
    return int(max(process_backlog(brokers, topic, message_count, flags)[0] for _ in range(2)))
