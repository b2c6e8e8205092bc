"""A generated input stream, and assertions on a worker's output that share none of its code."""

import json
import random
import threading
from bisect import bisect_left
from collections import defaultdict
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from tests.support import oracle
from tests.support.durations import DAY, HOUR, MINUTE

FIRST_TIMESTAMP_MS = 11_000 * DAY
STORE_COUNT = 6
TIME_WINDOW = {"window": "12h", "slide": "2h", "grace": "6h"}
WINDOWS = {
    "sliding": {"window": 1000, "slide": 50},
    "landmark": {"window": "landmark", "slide": 100},
    "time": TIME_WINDOW,
    "keyed": {"window": 200, "slide": 25, "window_by": "store"},
    "grouped": TIME_WINDOW | {"basket_by": "order", "basket_gap": "6h", "window_by": "store"},
    "partitioned": {"window": 200, "slide": 25, "window_by": "@key"},
}


class OrderGenerator:
    """Creates the input topic, and produces orders to it.

    There is one record per minute of event time from the year 2000 on, so that no pause in a test
    counts as a session gap. An order is three records, ten apart, in one store. One record in 97
    is unreadable.

    With `partition_by_store`, a store's records all go to one partition. With `season_length`,
    each run of that many records has a special item of its own.
    """

    def __init__(
        self,
        environment,
        partition_count=3,
        partition_by_store=False,
        item_count=12,
        season_length=None,
    ):
        environment.create_topic(partition_count)
        self.record_count = 0
        self._environment = environment
        self._partition_count = partition_count
        self._partition_by_store = partition_by_store
        self._season_length = season_length
        self._rng = random.Random(1)
        self._items = [f"item {index}" for index in range(item_count)]

    def generate_records(self, count):
        """Returns the next `count` records, as keyword arguments of `produce`."""
        start = self.record_count
        self.record_count += count
        return [self._build_record(index) for index in range(start, start + count)]

    def send_records(self, count):
        self._environment.send_records(self.generate_records(count))

    @contextmanager
    def send_in_background(self, batch_size=50, interval_seconds=0.03):
        """Sends batches from a background thread until the block exits."""
        stop_event = threading.Event()
        errors = []

        def send_until_stopped():
            try:
                while not stop_event.wait(interval_seconds):
                    self.send_records(batch_size)
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=send_until_stopped)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
        assert not errors, errors

    def _build_record(self, index):
        order_id = index // 30 * 10 + index % 10
        store_id = order_id % STORE_COUNT
        items = self._rng.choices(self._items, range(len(self._items), 0, -1), k=3)
        if self._season_length and self._rng.random() < 0.4:
            items.append(f"special {index // self._season_length % 5}")
        value = json.dumps({"store": f"s{store_id}", "order": order_id, "items": items})
        partition_hash = store_id if self._partition_by_store else self._rng.getrandbits(16)
        return {
            "value": b"\xff bad %d" % index if index % 97 == 96 else value,
            "key": f"s{store_id}",
            "partition": partition_hash % self._partition_count,
            "timestamp": FIRST_TIMESTAMP_MS + index * MINUTE,
        }


class Basket(NamedTuple):
    timestamp_ms: int
    partition: int
    offset: int
    items: list


class OffsetIndex:
    """Baskets indexed by partition and offset. Partitions are strings, as in a result record."""

    def __init__(self, baskets):
        self._baskets_by_partition = defaultdict(list)
        for basket in sorted(baskets, key=lambda basket: basket.offset):
            self._baskets_by_partition[str(basket.partition)].append(basket)

    def count_before(self, partition, offset):
        baskets = self._baskets_by_partition[partition]
        return bisect_left(baskets, offset, key=lambda basket: basket.offset)

    def get_window_baskets(self, result):
        """Returns the baskets within the offset ranges of the result's window."""
        baskets = []
        for partition, (start_offset, end_offset) in result["window"]["offsets"].items():
            start = self.count_before(partition, start_offset)
            end = self.count_before(partition, end_offset)
            baskets += self._baskets_by_partition[partition][start:end]
        return baskets


def parse_timestamp_ms(text):
    """Returns an ISO 8601 timestamp as epoch milliseconds."""
    return round(datetime.fromisoformat(text).timestamp() * 1000)


def is_invalid(message):
    return message.value().startswith(b"\xff")


def group_baskets_by_key(messages, settings):
    """Returns each window key's baskets, by timestamp. An order has that of its last record."""
    baskets_by_key = defaultdict(dict)
    for message in sorted(messages, key=lambda message: message.timestamp()):
        if is_invalid(message):
            continue
        record = json.loads(message.value())
        position = (message.partition(), message.offset())
        baskets = baskets_by_key[record["store"] if "window_by" in settings else None]
        basket_id = record["order"] if "basket_by" in settings else position
        previous = baskets.pop(basket_id, None)
        items = record["items"] + (previous.items if previous else [])
        baskets[basket_id] = Basket(message.timestamp()[1], *position, items)
    return {key: list(baskets.values()) for key, baskets in baskets_by_key.items()}


def assert_results_match_oracle(environment, messages=None):
    """Asserts that the results and dead letters are exactly those expected. Returns the results.

    `messages` is the input, by default the content of the input topic.
    """
    environment.wait_for_commit()
    settings = environment.settings
    messages = environment.read_topic(environment.input_topic) if messages is None else messages
    assert_dead_letters_match(environment, messages)
    results = environment.read_results()
    baskets_by_key = group_baskets_by_key(messages, settings)
    assert {result["key"] for result in results} == baskets_by_key.keys()
    is_time_window = str(settings["window"]).endswith("h")
    for key, baskets in baskets_by_key.items():
        key_results = [result for result in results if result["key"] == key]
        if is_time_window:
            assert_time_windows_match(key_results, baskets, settings)
        else:
            assert_count_windows_match(key_results, baskets, settings["window"], settings["slide"])
    return results


def assert_dead_letters_match(environment, messages):
    actual = []
    for dead_letter in environment.read_topic(environment.dead_letter_topic):
        headers = dict(dead_letter.headers())
        position = int(headers["partition"]), int(headers["offset"])
        actual.append((*position, dead_letter.key(), dead_letter.value()))
    expected = [
        (message.partition(), message.offset(), message.key(), message.value())
        for message in filter(is_invalid, messages)
    ]
    assert sorted(actual) == sorted(expected)


def assert_changes_match(environment, results):
    """Asserts that the changes topic follows `results`, and returns its number of records.

    An itemset is written with the first result that contains it, and gets a tombstone with the
    first that does not.
    """
    expected = defaultdict(list)
    published_by_key = defaultdict(set)
    for result in results:
        if not result.get("current", True):
            continue
        key = result["key"]
        itemsets = {tuple(itemset["items"]) for itemset in result["itemsets"]}
        for items in itemsets ^ published_by_key[key]:
            expected[key, items].append(result["sequence"] if items in itemsets else None)
        published_by_key[key] = itemsets
    actual = defaultdict(list)
    for message in environment.read_topic(environment.settings["changes_topic"]):
        message_key = json.loads(message.key())
        value = json.loads(message.value() or "{}")
        actual[message_key["key"], tuple(message_key["items"])].append(value.get("sequence"))
    assert actual == expected
    return sum(map(len, actual.values()))


def assert_itemsets_match(result, baskets):
    assert result["window"]["baskets"] == len(baskets), result["window"]
    expected = oracle.mine_maximal([basket.items for basket in baskets], result["min_count"])
    assert oracle.get_itemset_counts(result) == expected, result["window"]


def assert_count_windows_match(results, baskets, size, slide):
    """Each window must end one slide after the previous, so no basket is lost or counted twice."""
    offset_index = OffsetIndex(baskets)
    end_offsets = {}
    assert len(results) == len(baskets) // slide
    for sequence, result in enumerate(results, 1):
        for partition, (_, end_offset) in result["window"]["offsets"].items():
            end_offsets[partition] = end_offset
        consumed_count = sum(offset_index.count_before(*end) for end in end_offsets.items())
        assert consumed_count == sequence * slide
        expected_size = consumed_count if size == "landmark" else min(size, consumed_count)
        assert result["window"]["baskets"] == expected_size
        assert_itemsets_match(result, offset_index.get_window_baskets(result))


def assert_time_windows_match(results, baskets, settings):
    def get_duration_ms(name):
        return int(settings.get(name, "0h").removesuffix("h")) * HOUR

    size_ms = get_duration_ms("window")
    slide_ms = get_duration_ms("slide")
    close_delay_ms = get_duration_ms("grace") + get_duration_ms("basket_gap")
    timestamps = [basket.timestamp_ms for basket in baskets]
    window_ends = [parse_timestamp_ms(result["window"]["end"]) for result in results]
    assert window_ends[0] == (timestamps[0] // slide_ms + 1) * slide_ms
    assert {later - earlier for earlier, later in pairwise(window_ends)} == {slide_ms}
    assert window_ends[-1] > timestamps[-1] - slide_ms - close_delay_ms - HOUR
    for result, end_ms in zip(results, window_ends, strict=True):
        assert parse_timestamp_ms(result["window"]["start"]) == end_ms - size_ms
        start = bisect_left(timestamps, end_ms - size_ms)
        assert_itemsets_match(result, baskets[start : bisect_left(timestamps, end_ms)])
