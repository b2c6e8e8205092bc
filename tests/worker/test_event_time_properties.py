"""Any delivery of the same valid records gives the windows that a file of them gives."""

import random
from collections import defaultdict
from typing import NamedTuple

import pytest

from tests.support.durations import DAY, HOUR, MINUTE, SECOND
from tests.support.oracle import get_itemset_counts, mine_maximal
from tests.support.simulation import START_TIME_MS, Simulation

WINDOW_MS = 20 * SECOND
SLIDE_MS = 10 * SECOND
GAP_MS = 8 * SECOND
BUCKET_MS = 2 * SECOND
PAUSE_MS = 4 * SECOND
MIN_COUNT = 2
STREAM_DURATION_MS = 90 * SECOND
"""Of the valid records. An outlier's skew is larger, so it is in none of their windows."""
CASES = {
    "plain": {},
    "keyed": {"window_by": "shop"},
    "gap": {"basket_by": "order", "basket_gap": f"{GAP_MS}ms"},
    "keyed gap": {"basket_by": "order", "basket_gap": f"{GAP_MS}ms", "window_by": "shop"},
    "every": {"basket_every": f"{BUCKET_MS}ms"},
}


class Record(NamedTuple):
    elapsed_ms: int
    """Its true time, from the start of the stream."""
    clock_skew_ms: int
    order_id: int
    """Negative for an outlier."""
    items: list

    @property
    def shop(self):
        return "xyz"[self.order_id % 3]


def generate_records(rng):
    """Returns orders of a few records each, by time. An outlier is an order of its own."""
    outlier_fraction = rng.choice([0, 0.02, 0.1])
    records = []
    skews_ms = [rng.choice([-1, 1]) * rng.randint(3 * MINUTE, rng.choice([HOUR, 9 * DAY]))]
    for order_id in range(rng.choice([60, 300])):
        elapsed_ms = rng.randrange(STREAM_DURATION_MS)
        for _ in range(rng.randint(1, 4)):
            elapsed_ms += rng.choice([0, 0, 300, 2000])
            items = rng.sample("abcde", rng.randint(1, 2))
            records.append(Record(elapsed_ms, 0, order_id, items))
            if rng.random() < outlier_fraction / (1 - outlier_fraction):
                skews_ms.append(rng.choice([-1, 1]) * rng.randint(3 * MINUTE, 9 * DAY))
                records.append(Record(elapsed_ms + 1, rng.choice(skews_ms), -len(records), items))
    return sorted(records)


def compute_expected_windows(records, base_ms, settings):
    """Returns the baskets of every window that holds a valid record, by key and end timestamp."""
    baskets = defaultdict(lambda: (0, set()))
    for index, record in enumerate(records):
        timestamp_ms = base_ms + record.elapsed_ms
        key = record.shop if "window_by" in settings else None
        basket_id = record.order_id if "basket_by" in settings else index
        if "basket_every" in settings:
            timestamp_ms = timestamp_ms // BUCKET_MS * BUCKET_MS
            basket_id = timestamp_ms
        if not record.clock_skew_ms:
            _, items = baskets[key, basket_id]
            baskets[key, basket_id] = timestamp_ms, items | set(record.items)
    windows = defaultdict(list)
    for (key, _), (timestamp_ms, items) in baskets.items():
        first_end_ms = timestamp_ms // SLIDE_MS * SLIDE_MS + SLIDE_MS
        for end_ms in range(first_end_ms, timestamp_ms + WINDOW_MS + 1, SLIDE_MS):
            windows[key, end_ms].append(items)
    return windows


def send_with_delays(rng, simulation, records, base_ms, replay_speed):
    """Gives each partition a delay, and all of them a few pauses. Returns the last arrival time."""
    delays_ms = [rng.randrange(2500) for _ in simulation.partitions]
    weights = [rng.choice([0, 1, 5, 20]) for _ in simulation.partitions[1:]]
    pause_starts_ms = [rng.randrange(STREAM_DURATION_MS) for _ in range(rng.randrange(4))]
    sent_ms = 0
    for record in records:
        sent_ms = int(record.elapsed_ms / replay_speed)
        if base_ms == START_TIME_MS:
            pause_ends_ms = [start + PAUSE_MS for start in pause_starts_ms if start <= sent_ms]
            sent_ms = max([sent_ms, *pause_ends_ms])
        else:
            sent_ms += PAUSE_MS * sum(start <= record.elapsed_ms for start in pause_starts_ms)
        [partition] = rng.choices(simulation.partitions, [5, *weights])
        event_time_ms = base_ms + record.elapsed_ms + record.clock_skew_ms
        value = {
            "items": record.items,
            "order": record.order_id,
            "shop": record.shop,
            "at": event_time_ms,
        }
        kafka_time_ms = START_TIME_MS + sent_ms if "time" in simulation.settings else event_time_ms
        simulation.send(
            value, partition, timestamp_ms=kafka_time_ms, arrival_ms=sent_ms + delays_ms[partition]
        )
    return sent_ms + max(delays_ms)


def run_with_faults(rng, simulation, last_arrival_ms):
    faults = [
        simulation.kill,
        simulation.stop,
        lambda: simulation.clock.sleep_ms(4 * SECOND),
        lambda: None,
    ]
    while simulation.clock.now_ms < last_arrival_ms:
        simulation.run(rng.randint(2 * SECOND, 15 * SECOND), commit=rng.random() < 0.5)
        rng.choice(faults)()
    simulation.run(30 * SECOND)


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 120), marks=pytest.mark.soak)], ids=["few", "many"]
)
@pytest.mark.parametrize("case", CASES)
def test_closed_windows_hold_exactly_the_valid_records(case, seeds):
    backfills = [(START_TIME_MS - 99 * DAY, replay_speed) for replay_speed in (5, 100, 10**6)]
    for seed in seeds:
        rng = random.Random(f"{case} {seed}")
        settings = {"window": f"{WINDOW_MS}ms", "slide": f"{SLIDE_MS}ms", "min_count": MIN_COUNT}
        settings |= CASES[case] | rng.choice([{"time": "at"}, {"time": "at"}, {}])
        base_ms, replay_speed = rng.choice([(START_TIME_MS, 1), *backfills])
        records = generate_records(rng)
        partition_count = 1 + (seed + 3 * list(CASES).index(case)) % 8
        with Simulation(partition_count, seed, **settings) as simulation:
            last_arrival_ms = send_with_delays(rng, simulation, records, base_ms, replay_speed)
            run_with_faults(rng, simulation, last_arrival_ms)
            rejected = [value for _, value in simulation.get_dead_letters() if value["order"] >= 0]
            assert rejected == [], seed
            expected = compute_expected_windows(records, base_ms, settings)
            closed_windows = {
                (key, end_ms): result
                for (key, end_ms), result in simulation.get_closed_windows().items()
                if 0 < end_ms - base_ms < STREAM_DURATION_MS + MINUTE
            }
        for window_id, result in closed_windows.items():
            assert result["window"]["baskets"] == len(expected[window_id]), (seed, window_id)
            assert get_itemset_counts(result) == mine_maximal(expected[window_id], MIN_COUNT), seed
        closed_before_ms = base_ms + STREAM_DURATION_MS - 30 * SECOND
        due_windows = {(key, end_ms) for key, end_ms in expected if end_ms < closed_before_ms}
        assert due_windows <= closed_windows.keys(), seed
