"""The worker continues from the state of a killed 0.2.0 worker, and publishes what 0.2.0 did.

record_release_samples.py describes the samples.
"""

import gzip
import json
import time
from collections import defaultdict
from pathlib import Path

import pytest
from confluent_kafka import TopicPartition

from tests.support.simulation import DEAD_LETTER_TOPIC, INPUT_TOPIC, RESULT_TOPIC, Simulation

SAMPLE_PATH = Path(__file__).with_name("samples") / "format_2_killed.jsonl.gz"
SAMPLES = [json.loads(line) for line in gzip.decompress(SAMPLE_PATH.read_bytes()).splitlines()]
OUTPUT_TOPICS = [RESULT_TOPIC, "changes", "trends", DEAD_LETTER_TOPIC]
REMINE_TIMEOUT_SECONDS = 60


def encode_text(text):
    return None if text is None else text.encode("latin-1")


def decode_record(record):
    """Returns a stored record's `(key, value, headers)` as bytes."""
    headers = [(name, encode_text(value)) for name, value in record["headers"]]
    return encode_text(record["key"]), encode_text(record["value"]), headers


def load_cluster(simulation, sample):
    """Gives the simulation the topics, committed offsets and clock at the time of the kill."""
    simulation.clock.now_ms = sample["clock_ms"]
    for log in sample["logs"]:
        for record in log["records"]:
            key, value, headers = decode_record(record)
            simulation.cluster.append(
                log["topic"],
                log["partition"],
                value,
                key,
                record["timestamp_ms"],
                record["arrival_ms"],
                headers or None,
            )
    for partition, offset, metadata in sample["offsets"]:
        committed = TopicPartition(INPUT_TOPIC, partition, offset, metadata)
        simulation.cluster.committed_offsets[partition] = committed


def run_phase(simulation, phase):
    for partition, key, value, timestamp_ms in phase["records"]:
        simulation.send(value.encode(), partition, key=key.encode(), timestamp_ms=timestamp_ms)
    simulation.run(phase["duration_ms"])
    if phase["clock_jump_ms"]:
        simulation.clock.now_ms += phase["clock_jump_ms"]
        simulation.run(1000)
    if simulation.settings["remine_every"] != "off":
        # A re-mine runs on another thread, in real time.
        deadline = time.monotonic() + REMINE_TIMEOUT_SECONDS
        while len(simulation.read_topic(RESULT_TOPIC)) < phase["result_count"]:
            assert time.monotonic() < deadline, f"expected {phase['result_count']} results"
            time.sleep(0.05)
            simulation.run(1)


def group_records(topic, records):
    """Groups `(key, value, headers)` records into the sequences whose order is guaranteed."""
    groups = defaultdict(list)
    for key, value, header_pairs in records:
        headers = dict(header_pairs or ())
        if topic == DEAD_LETTER_TOPIC:
            # The wording of `detail` may change between releases.
            assert headers.pop("detail")
            groups[headers["partition"], headers["offset"]].append((key, value, headers))
        else:
            groups[key, headers.get("kind")].append((value and json.loads(value), headers))
    return dict(groups)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["name"])
def test_output_after_restore_equals_that_of_the_release(sample, seed):
    """`seed` selects the fetch sizes, which differ from those of the recording."""
    with Simulation(sample["partition_count"], seed, **sample["settings"]) as simulation:
        load_cluster(simulation, sample)
        start_offsets = {topic: len(simulation.read_topic(topic)) for topic in OUTPUT_TOPICS}
        for phase in sample["phases"]:
            run_phase(simulation, phase)
        expected_records = {log["topic"]: log["records"] for log in sample["expected_logs"]}
        assert RESULT_TOPIC in expected_records.keys() <= set(OUTPUT_TOPICS)
        for topic in OUTPUT_TOPICS:
            messages = simulation.read_topic(topic)[start_offsets[topic] :]
            actual = [(message.key(), message.value(), message.headers()) for message in messages]
            expected = map(decode_record, expected_records.get(topic, []))
            assert group_records(topic, actual) == group_records(topic, expected), topic
