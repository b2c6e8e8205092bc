"""Helpers for the tests of deploy/: its queries, external tools, and a real worker."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
import yaml
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from tests.support.topics import create_topic, get_partitions

ROOT = Path(__file__).parents[2]
DEPLOY_DIRECTORY = ROOT / "deploy"
METRIC_SELECTOR = re.compile(r"(mfi_\w+)(\{[^}]*\})?")
WORKER_COMMAND = [sys.executable, "-m", "mfi_worker", "run"]

# Long enough for the first compilation of the kernels.
WAIT_TIMEOUT_SECONDS = 300

BASKETS = [["bread", "butter"], ["bread", "butter", "jam"], ["tea"], ["tea", "milk"]]
MINING_FLAGS = ["--window", "4", "--slide", "4", "--min-count", "2", "--max-wait", "off"]
EXPECTED_ITEMSETS = [
    {"items": ["bread", "butter"], "count": 2, "support": 0.5},
    {"items": ["tea"], "count": 2, "support": 0.5},
]


def find_tool(name):
    """Returns a program's path. If it is missing, skips the test, or fails it in CI."""
    path = shutil.which(name) or shutil.which(name, path=ROOT / ".tools/deploy/bin")
    if not path:
        if os.environ.get("CI") == "true":
            pytest.fail(f"{name} is not installed")
        pytest.skip(f"{name} is not installed")
    return path


def run_command(*command, **options):
    completed = subprocess.run(command, capture_output=True, text=True, **options)
    assert completed.returncode == 0, completed.stdout[-3000:] + completed.stderr[-3000:]
    return completed.stdout.strip()


def load_alert_rules():
    (group,) = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus/rules.yml").read_text())["groups"]
    return group["rules"]


def load_dashboard():
    return json.loads((DEPLOY_DIRECTORY / "grafana/dashboards/mfi-stream.json").read_text())


def get_panel_queries():
    """Returns the dashboard's queries, with Grafana's variables substituted."""
    return [
        target["expr"].replace("$job", "mfi-stream").replace("$__rate_interval", "1m")
        for panel in load_dashboard()["panels"]
        for target in panel["targets"]
    ]


def get_all_queries():
    return get_panel_queries() + [rule["expr"] for rule in load_alert_rules()]


def get_clean_environment():
    """Returns the environment variables, without the worker's settings."""
    return {name: value for name, value in os.environ.items() if not name.startswith("MFI_")}


@contextmanager
def start_process(*command):
    with subprocess.Popen(
        command, env=get_clean_environment(), stdin=subprocess.DEVNULL
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process):
    """Returns the first truthy `condition()`. Fails at once if `process` exits."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(ConnectionError, KafkaException):
            if value := condition():
                return value
        assert process.poll() is None, f"{process.args} exited with {process.returncode}"
        time.sleep(0.2)
    pytest.fail(f"timed out after {WAIT_TIMEOUT_SECONDS} s")


def http_get(port, path):
    """Returns the response body if the status is 200, or else None."""
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.read().decode() if response.status == 200 else None


class SampleJob:
    """An input topic that holds BASKETS and one invalid record, and the flags that mine it."""

    def __init__(self, address, properties=None, name=None):
        self.client_config = {"bootstrap.servers": address, **(properties or {})}
        name = name or f"deploy-{uuid.uuid4().hex[:8]}"
        self.input_topic = f"{name}-baskets"
        self.output_topic = f"{name}-itemsets"
        self.flags = ["--brokers", address, "--group", name, *MINING_FLAGS]
        self.flags += ["--input-topic", self.input_topic, "--output-topic", self.output_topic]
        with AdminClient(self.client_config) as admin:
            create_topic(admin, self.input_topic, 1)
        producer = Producer(self.client_config)
        for value in [*map(json.dumps, BASKETS[:2]), "{", *map(json.dumps, BASKETS[2:])]:
            producer.produce(self.input_topic, value)
        assert producer.flush(60) == 0

    def poll_first_result(self):
        """Returns the first result, or False if there is none yet."""
        with Consumer({**self.client_config, "group.id": "reader"}) as consumer:
            partitions = get_partitions(consumer, self.output_topic)
            consumer.assign(
                [TopicPartition(self.output_topic, partition, 0) for partition in partitions]
            )
            message = consumer.poll(1)
            return message is not None and not message.error() and json.loads(message.value())
