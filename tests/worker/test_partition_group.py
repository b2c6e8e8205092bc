"""The merge of a task's partitions, and the watermark of each."""

import heapq
import random

import numpy as np
import pytest

from mfi_worker.config import Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.model.records import MIN_TIMESTAMP, OFFSET_BITS, RawBatch
from mfi_worker.stream.partition_group import PartitionGroup
from mfi_worker.stream.watermarks import (
    IDLE_TIMEOUT_MS,
    ProcessingTime,
    WatermarkGenerator,
    compute_idle_watermark,
)
from tests.support.durations import SECOND

AT_START = ProcessingTime(0, 0)
AFTER_IDLE_TIMEOUT = ProcessingTime(IDLE_TIMEOUT_MS, 10**12)


def add_messages(group, partition, first_offset, timestamps, may_have_more, message_bytes=10):
    """Each message is the text `<partition>/<offset>`."""
    offsets = first_offset + np.arange(len(timestamps))
    batch = RawBatch(
        np.array([f"{partition}/{offset}" for offset in offsets], object),
        (partition << OFFSET_BITS) + offsets,
        np.array(timestamps),
        np.full(len(timestamps), message_bytes),
    )
    group.queues[partition].add(batch, 0, may_have_more)


def merge_with_random_fetches(rng, logs, config):
    """Returns the merged messages. `logs` has the timestamps of each partition."""
    group = PartitionGroup(logs, config)
    next_offsets = dict.fromkeys(logs, 0)
    messages = []
    while not group.is_drained:
        partition = rng.choice(list(logs))
        offset = next_offsets[partition]
        log = logs[partition]
        if timestamps := log[offset : offset + rng.randint(1, 12)]:
            next_offsets[partition] += len(timestamps)
            add_messages(group, partition, offset, timestamps, next_offsets[partition] < len(log))
        else:
            group.queues[partition].set_end(offset)
        if rng.random() < 0.5:
            max_count = rng.randint(1, 20)
            if merged := group.poll(max_count, AFTER_IDLE_TIMEOUT):
                assert 0 < len(merged.messages) <= max_count
                messages += merged.messages.messages.tolist()
    assert group.get_drained_ends() == next_offsets
    assert not any(queue.nbytes for queue in group.queues.values())
    return messages


def generate_logs(rng, clock_skews_ms):
    return {
        partition: [
            offset // 2 + rng.choice(clock_skews_ms) for offset in range(rng.choice([0, 3, 60]))
        ]
        for partition in rng.sample(range(9), rng.randint(1, 4))
    }


def test_any_fetch_order_gives_the_order_of_a_heap_merge():
    for rng in map(random.Random, range(60)):
        logs = generate_logs(rng, [0, 0, 0, -9, 4])
        runs = [
            [(timestamp, partition, offset) for offset, timestamp in enumerate(log)]
            for partition, log in logs.items()
        ]
        expected = [f"{partition}/{offset}" for _, partition, offset in heapq.merge(*runs)]
        assert merge_with_random_fetches(rng, logs, None) == expected


@pytest.mark.parametrize("window", ["9", "9s"])
def test_the_fetch_order_does_not_matter_with_timestamp_outliers(window):
    config = build_pipeline_config(Settings(window=window))
    for rng in map(random.Random, range(40)):
        logs = generate_logs(rng, [*[0] * 18, -(10**6), 10**6])
        first_order = merge_with_random_fetches(rng, logs, config)
        assert merge_with_random_fetches(rng, logs, config) == first_order


def test_the_merge_waits_for_unfetched_messages_but_not_for_an_idle_partition():
    group = PartitionGroup([0, 1])
    add_messages(group, 0, 0, [5, 6], may_have_more=False)
    assert group.poll(9, AT_START) is None
    group.queues[1].set_end(0)
    assert group.poll(9, AT_START).messages.messages.tolist() == ["0/0", "0/1"]


def test_large_messages_do_not_wait_for_more_lookahead_than_a_queue_holds():
    group = PartitionGroup([0])
    add_messages(group, 0, 0, [5, 6], may_have_more=True, message_bytes=1 << 20)
    assert len(group.poll(9, AT_START).messages) == 2


def build_generator(event_seconds, arrival_seconds=None, connected_seconds=3, wall_seconds=10**6):
    """Returns a `WatermarkGenerator` that has consumed records with these event times."""
    generator = WatermarkGenerator(5 * SECOND, uses_event_time=True)
    timestamps = np.array(event_seconds) * SECOND
    arrival_times_ms = np.array(arrival_seconds or [0] * len(timestamps)) * SECOND
    now = ProcessingTime(connected_seconds * SECOND, wall_seconds * SECOND)
    watermarks = generator.compute_watermarks(timestamps, arrival_times_ms, now)
    generator.record_consumed(timestamps, arrival_times_ms, int(watermarks.values[-1]))
    return generator


@pytest.mark.parametrize(
    ("event_seconds", "options", "expected_seconds"),
    [
        ([10, 20], {}, None),
        ([10, 20, 30], {}, 10),
        ([10, 20, 30], {"connected_seconds": 2}, None),
        ([10, 900, 20, 30, 40], {}, 20),
        ([*range(0, 170, 10)], {"connected_seconds": 0}, 0),
        ([*range(0, 200, 10), -900, 200, 210], {}, 190),
        ([10], {"wall_seconds": 13}, 10),
        ([10, 900], {"wall_seconds": 13}, 10),
        ([10, 900, 901, 902], {"wall_seconds": 13}, 10),
        ([10, 900, 901, 902, 903, 904], {"wall_seconds": 13}, 904),
        ([0, 0, 0, 900], {"arrival_seconds": [0, 0, 0, 900], "connected_seconds": 900}, 900),
        ([0, 0, 0, 900], {"arrival_seconds": [0, 0, 0, 600], "connected_seconds": 2000}, 0),
    ],
)
def test_the_watermark_is_the_highest_confirmed_timestamp(event_seconds, options, expected_seconds):
    expected_ms = MIN_TIMESTAMP if expected_seconds is None else expected_seconds * SECOND
    assert build_generator(event_seconds, **options).watermark_ms == expected_ms


@pytest.mark.parametrize(
    ("partitions", "expected_seconds"),
    [
        ([[0, 60, 120, 180]], 180),
        ([[0, 60, 120, 900]], 120),
        ([[0, 1, 2, 900], [0, 1, 2, 900]], 2),
        ([[0, 1, 2, 900]] * 3, 900),
    ],
)
def test_the_last_records_of_idle_partitions_confirm_each_other(partitions, expected_seconds):
    assert compute_idle_watermark(map(build_generator, partitions)) == expected_seconds * SECOND
