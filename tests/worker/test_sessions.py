"""The session aggregator at its limits, against a naive model.

Its kernels do not check array bounds, so after a change to them also run this file with
NUMBA_BOUNDSCHECK=1 and an empty NUMBA_CACHE_DIR.
"""

import random
from collections import Counter

import pytest

from mfi_worker.config import Settings
from mfi_worker.config.pipeline import build_pipeline_config
from mfi_worker.model.batch_range import get_position_bounds
from mfi_worker.model.invalid_records import MAX_BASKET_ITEMS
from mfi_worker.model.records import MIN_TIMESTAMP, Dictionaries
from mfi_worker.stream import sessions
from mfi_worker.stream.sessions import SessionAggregator
from mfi_worker.stream.snapshot import SessionSnapshot
from tests.worker.timeline import Record, Timeline, build_records

GAP_MS = 10


class NaiveSessions:
    """Sessions with a gap of `GAP_MS`. Its baskets are as `describe_baskets` returns them."""

    def __init__(self, max_open_sessions, max_items, min_generation_size):
        self.baskets = []
        self.rejections = []
        self.cause_counts = Counter()
        self._max_open_sessions = max_open_sessions
        self._max_items = max_items
        self._min_generation_size = min_generation_size
        self._stream_time_ms = MIN_TIMESTAMP
        self._open_sessions = {}
        """Each name's deadline and records, in order of last update."""
        self._current_generation = {}
        self._previous_generation = {}
        self._generation_start_ms = MIN_TIMESTAMP
        self._forgotten_until_ms = MIN_TIMESTAMP

    def add_record(self, record):
        self._stream_time_ms = max(self._stream_time_ms, record.timestamp_ms)
        self.close_sessions(self._stream_time_ms)
        name = record.key, record.session_id
        if rejection := self._check_record(name, record):
            reason, cause = rejection
            self.rejections.append((record.position, reason))
            self.cause_counts[cause] += 1
        else:
            _, records = self._open_sessions.pop(name, (None, []))
            self._open_sessions[name] = self._stream_time_ms + GAP_MS, [*records, record]

    def close_sessions(self, until_ms):
        names = [
            name for name, (deadline, _) in self._open_sessions.items() if deadline <= until_ms
        ]
        for name in names:
            _, records = self._open_sessions.pop(name)
            timestamps = [record.timestamp_ms for record in records]
            self._current_generation[name] = min(timestamps) - GAP_MS, max(timestamps) + GAP_MS
            position_bounds = []
            for partition in sorted({record.partition for record in records}):
                positions = [record.position for record in records if record.partition == partition]
                position_bounds += [min(positions), max(positions)]
            items = {item for record in records for item in record.items}
            self.baskets.append((name[0], sorted(items), max(timestamps), position_bounds))
        if (
            names
            and len(self._current_generation) >= self._min_generation_size
            and self._stream_time_ms - self._generation_start_ms >= GAP_MS
        ):
            self._previous_generation = self._current_generation
            self._current_generation = {}
            self._forgotten_until_ms = self._generation_start_ms
            self._generation_start_ms = self._stream_time_ms

    def _check_record(self, name, record):
        """Returns the reason and the cause for which `record` is rejected, or None."""
        interval = self._current_generation.get(name) or self._previous_generation.get(name)
        if interval and interval[0] < record.timestamp_ms < interval[1]:
            return "late", "closed"
        if name in self._open_sessions:
            _, records = self._open_sessions[name]
            items = {item for member in [*records, record] for item in member.items}
            return ("too_large", "items") if len(items) > self._max_items else None
        if record.timestamp_ms < self._forgotten_until_ms:
            return "late", "forgotten"
        if len(self._open_sessions) >= self._max_open_sessions:
            return "too_many_keys", "sessions"
        return None


def describe_baskets(baskets):
    """Returns each basket's key, items, timestamp and lowest and highest positions."""
    if not baskets:
        return []
    keys = baskets.keys.to_strings()
    descriptions = []
    for row, items in enumerate(baskets.to_baskets()):
        basket = baskets.slice_rows(row, row + 1)
        position_bounds = get_position_bounds(basket.positions).tolist()
        descriptions.append((keys[row], sorted(items), basket.max_timestamp, position_bounds))
    return descriptions


def generate_records(rng, record_count, session_count, partition_count):
    event_time_ms = 0
    for offset in range(record_count):
        event_time_ms += rng.choices([0, 1, 15], [150, 50, 1])[0]
        yield Record(
            items="".join(rng.sample("abcdefghijklmnopqrstuvwx", rng.randrange(6))),
            timestamp_ms=event_time_ms - rng.choices([0, 3, 15, 80], [16, 2, 2, 1])[0],
            key=rng.choice("xy"),
            session_id=str(rng.randrange(session_count) + offset // 100),
            partition=rng.randrange(partition_count),
            offset=offset,
        )


def split_randomly(rng, records):
    batches = [[]]
    for record in records:
        if batches[-1] and rng.random() < 0.03:
            batches.append([])
        batches[-1].append(record)
    return batches


def split_at_repeated_sessions(records):
    batches = [{}]
    for record in records:
        name = record.key, record.session_id
        if name in batches[-1]:
            batches.append({})
        batches[-1][name] = record
    return [list(batch.values()) for batch in batches]


def compare_with_model(rng, batches, max_open_sessions):
    """Asserts equal output, with random restores. Returns the model's count of rejection causes."""
    settings = Settings(
        window_by="key",
        basket_by="id",
        basket_gap=f"{GAP_MS}ms",
        max_open_baskets=max_open_sessions,
    )
    config = build_pipeline_config(settings)
    aggregator = SessionAggregator(config, SessionSnapshot(), Dictionaries())
    model = NaiveSessions(
        max_open_sessions, sessions.MAX_BASKET_ITEMS, sessions.MIN_GENERATION_SIZE
    )
    baskets = []
    invalid_records = []
    for records in batches:
        baskets += describe_baskets(aggregator.add_records(build_records(records), invalid_records))
        for record in records:
            model.add_record(record)
        assert baskets == model.baskets
        assert [invalid[:2] for invalid in invalid_records] == model.rejections
        if rng.random() < 0.2:
            snapshot = aggregator.take_snapshot()
            # Taking a snapshot must also leave the aggregator intact.
            if rng.random() < 0.5:
                aggregator = SessionAggregator(config, snapshot, Dictionaries())
    baskets += describe_baskets(aggregator.close_all_sessions())
    model.close_sessions(-MIN_TIMESTAMP)
    assert baskets == model.baskets
    assert len(aggregator) == 0
    return model.cause_counts


@pytest.mark.parametrize("seed", range(5))
def test_the_limits_on_items_and_open_sessions_reject_the_same_records(monkeypatch, seed):
    monkeypatch.setattr(sessions, "MAX_BASKET_ITEMS", 12)
    rng = random.Random(seed)
    batches = split_randomly(rng, generate_records(rng, 1000, 6, 3))
    assert compare_with_model(rng, batches, 10).keys() == {"closed", "items", "sessions"}


@pytest.mark.parametrize("min_generation_size", [1, 5, 20])
@pytest.mark.parametrize("seed", range(2))
def test_closed_sessions_are_remembered_for_two_generations(monkeypatch, seed, min_generation_size):
    """A batch defers closing while a record extends one of its own sessions, which can delay a
    change of generation. So here no batch repeats a session.
    """
    monkeypatch.setattr(sessions, "MIN_GENERATION_SIZE", min_generation_size)
    rng = random.Random(seed)
    batches = split_at_repeated_sessions(generate_records(rng, 1000, 20, 3))
    assert compare_with_model(rng, batches, 1000).keys() == {"closed", "forgotten"}


@pytest.mark.parametrize("partition_count", [2, 17, 1000])
def test_a_session_keeps_the_offset_range_of_each_partition(partition_count):
    rng = random.Random(partition_count)
    batches = split_randomly(rng, generate_records(rng, 1500, 2, partition_count))
    compare_with_model(rng, batches, 1000)


@pytest.mark.parametrize("items_per_record", [7, 2500, MAX_BASKET_ITEMS])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_session_holds_exactly_the_maximum_number_of_items(items_per_record, restarts):
    *items, extra_item = (chr(0x4E00 + index) for index in range(MAX_BASKET_ITEMS + 1))
    item_strings = [
        "".join(items[start : start + items_per_record])
        for start in range(0, MAX_BASKET_ITEMS, items_per_record)
    ]
    timeline = Timeline(window=1, slide=1, basket_by="id", basket_gap="1s")
    timeline.send_records(" ".join(f"{item_string}#1" for item_string in item_strings))
    if restarts:
        timeline.write_snapshot()
        timeline.restart_task()
    rejected_items = items[0] + extra_item
    timeline.send_records(f"{item_strings[0]}#1 {rejected_items}#1 {items[-1]}#1 -#1")
    assert timeline.format_rejections() == [f"{rejected_items} too_large"]
    assert timeline.finish_input() == ["".join(items)]


def test_a_session_that_repeats_its_items_does_not_grow():
    config = build_pipeline_config(Settings(basket_by="id", basket_gap="1s"))
    aggregator = SessionAggregator(config, SessionSnapshot(), Dictionaries())
    records = build_records([Record("abc", session_id="1", offset=index) for index in range(500)])
    sizes = set()
    for _ in range(20):
        assert aggregator.add_records(records, []) is None
        sizes.add(aggregator.nbytes)
    assert max(sizes) < 1.5 * min(sizes)


def test_the_rejection_past_max_open_baskets_names_the_limit():
    timeline = Timeline(window=9, slide=1, basket_by="id", basket_gap="10s", max_open_baskets=2)
    assert timeline.send_records("a@0#1 b@1#2 c@2#3 d@3#2 e@10#3") == ["~a"]
    [invalid] = timeline.last_batch_result.invalid_records
    assert invalid == (2, "too_many_keys", "2 baskets are open; see --max-open-baskets")
    assert timeline.finish_input() == ["~a bd", "~a bd e"]
