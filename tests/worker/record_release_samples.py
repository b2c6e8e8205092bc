"""Records samples/format_2_killed.jsonl.gz with release 0.2.0, for test_released_state.py.

Every import of `mfi_worker` and `tests` here refers to a checkout of commit 8039d2a:

    mkdir /tmp/release && git archive 8039d2a | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release/core:/tmp/release/worker:/tmp/release \
        python tests/worker/record_release_samples.py

The samples stand for the state topics of users. If a test of one fails, fix the worker or add a
migration. Do not record them again with a later release.

Each case runs in phases. All input of a phase arrives at once and is followed by an idle period,
and its timestamps are days old, so the output depends on neither batch sizes nor thread timing.
Bytes are stored as Latin-1 strings.
"""

import gzip
import json
import logging
import random
import time
from dataclasses import dataclass
from pathlib import Path

from mfi_worker.state import codec, journal
from tests.support.simulation import DAY, HOUR, MINUTE, SECOND, START, Simulation

OUTPUT_PATH = Path(__file__).with_name("samples") / "format_2_killed.jsonl.gz"
INPUT_TOPIC = "baskets"
STATE_TOPIC = "mfi.state"

# Timestamps are 20 s past a minute, so an idle period never crosses a window boundary.
FIRST_TIMESTAMP_MS = START - 30 * DAY + 20 * SECOND
# The clocks of Europe/Berlin go back on 2026-10-25, between the kill and the end of the input.
BEFORE_DST_CHANGE_MS = START - 77 * DAY + 20 * SECOND
PHASE_MS = 10 * SECOND
SHORT_PHASE_MS = 2 * SECOND
RECORDS_PER_PHASE = 67
PHASE_COUNT = 6
SNAPSHOT_PHASE = 1
KILL_PHASE = 3

COUNT = {"window": 60, "slide": 20}
TIME = {"window": "50m", "slide": "20m", "grace": "5m"}
KEYED_COUNT = {"window": 12, "slide": 6, "window_by": "shop", "key_expiry": "90m"}
SESSIONS = {"basket_by": "order", "basket_gap": "8m"}
CHANGES = {"changes_topic": "changes"}
REMINE = {"remine_every": "1h"}
TRENDS = {"trends_topic": "trends", "min_count": 8}
EARLY = {"max_wait": "5s"}


@dataclass
class Case:
    """The worker's settings, and the shape of its input.

    `interval_ms` is the event time between two records. `clock_jump_ms` is added to the worker's
    clock after each phase, which expires keys and makes re-mines due.
    """

    settings: dict
    partition_count: int = 1
    interval_ms: int = MINUTE
    first_timestamp_ms: int = FIRST_TIMESTAMP_MS
    clock_jump_ms: int = 0


CASES = {
    "count": Case(COUNT, partition_count=2),
    "count-early": Case(COUNT | EARLY),
    "tumbling": Case({"window": 30, "slide": 30}),
    "landmark": Case({"window": "landmark", "slide": 40}),
    "time": Case(TIME, partition_count=2),
    "time-early": Case(TIME | EARLY | CHANGES),
    "time-zone": Case(
        {"window": "2d", "slide": "1d", "grace": "1h", "time_zone": "Europe/Berlin"},
        interval_ms=37 * MINUTE,
        first_timestamp_ms=BEFORE_DST_CHANGE_MS,
    ),
    "keyed-count": Case(KEYED_COUNT | CHANGES, clock_jump_ms=HOUR),
    "keyed-count-early": Case(KEYED_COUNT | EARLY),
    "keyed-time": Case(TIME | {"slide": "25m", "window_by": "shop"}),
    "keyed-landmark": Case({"window": "landmark", "slide": 15, "window_by": "shop"}),
    "kafka-key": Case({"window": 20, "slide": 10, "window_by": "@key"}, partition_count=3),
    "basket-gap": Case({"window": 20, "slide": 10} | SESSIONS),
    "basket-gap-keyed-time": Case(TIME | SESSIONS | {"slide": "50m", "window_by": "shop"}),
    "basket-every": Case(TIME | {"basket_every": "4m"}),
    "basket-every-by-id": Case(COUNT | {"basket_every": "10m", "basket_by": "order"}),
    "remine-count": Case(COUNT | REMINE | {"remine_size": 150}, clock_jump_ms=HOUR),
    "remine-duration": Case(TIME | REMINE | {"remine_size": "3h"}, clock_jump_ms=HOUR),
    "trends-count": Case(COUNT | TRENDS | {"baseline": 120}),
    "trends-time": Case(TIME | TRENDS | {"baseline": "2h"}),
    "changes": Case(COUNT | CHANGES | {"changes_after": 2}),
}


def choose_shop(order_id, phase_index):
    """Returns the order's key. With `key_expiry`, three keys expire and then return.

    Key c expires before the snapshot, d between the snapshot and the kill, and e after the restart.
    """
    shops = "ab" + ["cde", "de", "e", "e", "", "cde"][phase_index]
    return shops[order_id % len(shops)]


def build_phase_records(case, phase_index, rng):
    """Returns the phase's input as `[partition, key, value, timestamp_ms]` lists."""
    first_index = phase_index * RECORDS_PER_PHASE
    records = []
    for record_index in range(first_index, first_index + RECORDS_PER_PHASE):
        items = rng.sample("abcde", rng.randint(1, 3))
        # A pattern that appears and ends, before and after the kill, for trends and changes.
        if phase_index in (2, 3, 5) and rng.random() < 0.7:
            items += ["x", "y"] if phase_index < 5 else ["z"]
        # Late for closed sessions, late for every window, and an outlier ahead of the watermark.
        time_shift = {1: -20, 3: -120, 25: 110}.get(record_index - first_index, 0)
        time_index = record_index + (time_shift if phase_index or time_shift > 0 else 0)
        order_id = time_index // 6 * 2 + time_index % 2
        shop = choose_shop(order_id, phase_index)
        value = json.dumps({"items": items, "shop": shop, "order": order_id})
        if record_index - first_index == 40:
            value = "not JSON"
        if case.settings.get("window_by") == "@key":
            partition = "abcde".index(shop) % case.partition_count
        else:
            partition = record_index % case.partition_count
        timestamp_ms = case.first_timestamp_ms + time_index * case.interval_ms
        # Count windows merge partitions by timestamp, so an outlier would make the order depend
        # on the fetch size.
        if case.partition_count > 1 and "grace" not in case.settings:
            timestamp_ms = case.first_timestamp_ms + record_index * case.interval_ms
        records.append([partition, shop, value, timestamp_ms])
    return records


def run_phase(simulation, records, duration_ms, clock_jump_ms):
    """Sends `records`, runs until all output is committed, and returns the phase's description."""
    for partition, key, value, timestamp_ms in records:
        simulation.send(value.encode(), partition, key=key.encode(), timestamp=timestamp_ms)
    simulation.run(duration_ms)
    if clock_jump_ms:
        simulation.clock.now += clock_jump_ms
        simulation.run(SECOND)
        while any(task._remining._running for task in simulation.session._tasks):
            time.sleep(0.05)
            simulation.run(1)
    return {
        "records": records,
        "duration_ms": duration_ms,
        "clock_jump_ms": clock_jump_ms,
        "result_count": len(simulation.read("itemsets")),
    }


def decode_bytes(value):
    return None if value is None else value.decode("latin-1")


def dump_logs(cluster, start_offsets):
    """Returns each partition's records from `start_offsets[topic, partition]`, by default 0."""
    logs = []
    for (topic, partition), messages in sorted(cluster.logs.items()):
        records = [
            {
                "key": decode_bytes(message.key()),
                "value": decode_bytes(message.value()),
                "headers": [[name, decode_bytes(value)] for name, value in message.headers() or ()],
                "timestamp_ms": message.timestamp()[1],
                "arrival_ms": cluster.arrivals[topic, partition][message.offset()],
            }
            for message in messages[start_offsets.get((topic, partition), 0) :]
        ]
        if records:
            logs.append({"topic": topic, "partition": partition, "records": records})
    return logs


def describe_state(simulation):
    """Asserts that task 0 has a snapshot with baskets and later steps. Returns a summary."""
    latest_values = {message.key(): message.value() for message in simulation.read(STATE_TOPIC)}
    live_values = {key: value for key, value in latest_values.items() if value is not None}
    version, encoded_entries = journal.Journal(0).read(live_values)
    snapshot, *entries = codec.decode(encoded_entries, version)
    steps = [entry.step for entry in entries if isinstance(entry, codec.DoneStep)]
    assert version == 2
    assert any(key_state.marks.admitted for key_state in snapshot.lanes)
    assert any(step.events for step in steps)
    return (
        f"{len(snapshot.lanes)} keys, {len(snapshot.retired)} expired keys, "
        f"{sum(map(len, snapshot.waiting))} waiting events, "
        f"{len(snapshot.grouping.open)} open and "
        f"{len(snapshot.grouping.closed_lately)} closed sessions, {len(steps)} steps"
    )


def record_case(name, case):
    """Returns one line of the sample file, as a dictionary."""
    rng = random.Random(name)
    settings = {"max_wait": "off", "min_count": 3} | case.settings
    has_early_results = settings["max_wait"] != "off"
    with Simulation(case.partition_count, **settings) as simulation:
        cluster = simulation.cluster
        for phase_index in range(KILL_PHASE + 1):
            # The kill comes before `max_wait`, so an early result is due after the restart.
            is_short = has_early_results and phase_index == KILL_PHASE
            records = build_phase_records(case, phase_index, rng)
            duration_ms = SHORT_PHASE_MS if is_short else PHASE_MS
            run_phase(simulation, records, duration_ms, case.clock_jump_ms)
            if phase_index == SNAPSHOT_PHASE:
                simulation.stop()  # A clean stop writes a snapshot.
        simulation.kill()
        state_summary = describe_state(simulation)
        sample = {
            "name": name,
            "settings": simulation.settings,
            "partition_count": case.partition_count,
            "clock_ms": simulation.clock.now,
            "logs": dump_logs(cluster, {}),
            "offsets": [
                [committed.partition, committed.offset, committed.metadata]
                for committed in cluster.offsets.values()
            ],
        }
        end_offsets = {name: len(messages) for name, messages in cluster.logs.items()}
        sample["phases"] = [run_phase(simulation, [], PHASE_MS, 0)]
        for phase_index in range(KILL_PHASE + 1, PHASE_COUNT):
            records = build_phase_records(case, phase_index, rng)
            sample["phases"].append(run_phase(simulation, records, PHASE_MS, case.clock_jump_ms))
        sample["expected_logs"] = [
            log
            for log in dump_logs(cluster, end_offsets)
            if log["topic"] not in (INPUT_TOPIC, STATE_TOPIC)
        ]
    output_counts = {log["topic"]: len(log["records"]) for log in sample["expected_logs"]}
    print(f"{name}: {state_summary}; then {output_counts}")
    return sample


def main():
    logging.disable(logging.WARNING)  # Every case has dead letters.
    lines = [json.dumps(record_case(name, case)) + "\n" for name, case in CASES.items()]
    OUTPUT_PATH.write_bytes(gzip.compress("".join(lines).encode(), mtime=0))


if __name__ == "__main__":
    main()
