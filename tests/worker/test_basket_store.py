"""The basket store, row selections and index synchronization, against Python lists."""

import random
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from mfi_core import Baskets, Window, mine_maximal, starts_from_sizes
from mfi_worker.mining.indexes import IndexSynchronizer
from mfi_worker.model.batch_range import BatchRange
from mfi_worker.model.records import (
    MAX_TIMESTAMP,
    MIN_TIMESTAMP,
    OFFSET_BITS,
    UNLIMITED,
    Dictionaries,
    EncodedColumn,
    RecordBatch,
    unpack_position,
)
from mfi_worker.stream import basket_store
from mfi_worker.stream.basket_store import BasketStore, RowSelection, concat_basket_ids
from tests.support import oracle

ITEMS = ["a", "b", "日本", "\x7f", "ÿ", "a longer name", *map(str, range(4))]


class Row(NamedTuple):
    items: list[str]
    timestamp_ms: int
    positions: list[int]
    key: str


def generate_rows(rng, row_count, start_ms=0):
    return [
        Row(
            items=sorted(rng.sample(ITEMS, rng.randrange(5))),
            timestamp_ms=start_ms + rng.randrange(-5, 30),
            positions=[
                rng.randrange(3) << OFFSET_BITS | rng.randrange(10**6)
                for _ in range(rng.choice([1, 1, 3]))
            ],
            key=rng.choice("xyz"),
        )
        for _ in range(row_count)
    ]


def encode_rows(rows):
    baskets = Baskets.of([row.items for row in rows])
    position_counts = np.array([len(row.positions) for row in rows])
    return RecordBatch(
        baskets.starts,
        EncodedColumn(baskets.labels, baskets.items),
        np.array([row.timestamp_ms for row in rows]),
        np.array([position for row in rows for position in row.positions]),
        None if (position_counts == 1).all() else starts_from_sizes(position_counts),
        EncodedColumn.from_strings([row.key for row in rows]),
    )


def decode_rows(records):
    if not records:
        return []
    starts, positions = records.position_rows
    position_lists = [positions[start:end].tolist() for start, end in pairwise(starts)]
    item_lists = map(sorted, records.to_baskets())
    keys = records.keys.to_strings()
    return list(
        map(Row, item_lists, records.timestamps.tolist(), position_lists, keys, strict=True)
    )


def assert_range_describes(batch_range, rows):
    window = batch_range.to_window_info(len(rows), is_full=True)
    timestamps = [row.timestamp_ms for row in rows]
    assert window.start_ms == min(timestamps, default=None)
    assert window.end_ms == max(timestamps, default=None)
    expected_offsets = {}
    for position in sorted(position for row in rows for position in row.positions):
        partition, offset = unpack_position(position)
        first_offset, _ = expected_offsets.get(partition, (offset, None))
        expected_offsets[partition] = first_offset, offset + 1
    assert window.offsets == expected_offsets
    assert window.checksum == (BatchRange.from_records(encode_rows(rows)).checksum if rows else 0)


def assert_view_holds(view, rows):
    assert len(view) == len(rows)
    assert decode_rows(view.store.take(concat_basket_ids(view.chunks))) == rows
    baskets = [sorted(basket) for batch in view.read_batches() for basket in batch]
    assert baskets == [row.items for row in rows]
    assert view.min_timestamp == min((row.timestamp_ms for row in rows), default=MAX_TIMESTAMP)
    assert_range_describes(view.get_range(), rows)


class ModelledStore:
    """A store with two overlapping selections, each of which a list of basket ids models."""

    def __init__(self, rng):
        self.rng = rng
        self.dictionaries = Dictionaries()
        self.store = BasketStore([], self.dictionaries)
        self.selections = [RowSelection(), RowSelection()]
        self.expected_ids = [[], []]
        self.rows_by_id = {}
        self.time_ms = 0

    def get_expected_rows(self, index):
        return [self.rows_by_id[basket_id] for basket_id in self.expected_ids[index]]

    def apply_random_operation(self):
        weights = {
            self.append_rows: 8,
            self.truncate_selection: 2,
            self.evict_old_rows: 2,
            self.remove_rows: 2,
            self.amend_row: 2,
            self.compact_store: 2,
            self.replace_dictionaries: 1,
        }
        [operation] = self.rng.choices(list(weights), list(weights.values()))
        operation(self.rng.randrange(2))

    def append_rows(self, index):
        self.time_ms += 5
        rows = generate_rows(self.rng, self.rng.choice([1, 1, 3, 8, 40]), self.time_ms)
        self._store_rows(rows, self.rng.choice([[index], [0, 1]]))

    def truncate_selection(self, index):
        basket_ids = self.expected_ids[index]
        max_size = self.rng.randrange(len(basket_ids) + 3)
        evicted = self.selections[index].truncate(max_size)
        self._expect_eviction(index, evicted, basket_ids[: max(0, len(basket_ids) - max_size)])

    def evict_old_rows(self, index):
        start_ms = self.time_ms + self.rng.randrange(-30, 15)
        expected_ids = [
            basket_id
            for basket_id in self.expected_ids[index]
            if self.rows_by_id[basket_id].timestamp_ms < start_ms
        ]
        self._expect_eviction(index, self.selections[index].evict_before(start_ms), expected_ids)

    def remove_rows(self, index):
        """Some of the ids are not in the selection."""
        candidates = list(self.rows_by_id)[-60:]
        self._remove_ids(index, self.rng.sample(candidates, min(5, len(candidates))))

    def amend_row(self, index):
        if self.expected_ids[index]:
            basket_id = self.rng.choice(self.expected_ids[index])
            holders = [other for other in range(2) if basket_id in self.expected_ids[other]]
            for holder in holders:
                self._remove_ids(holder, [basket_id])
            items = sorted(self.rng.sample(ITEMS, 3))
            self._store_rows([self.rows_by_id[basket_id]._replace(items=items)], holders)

    def compact_store(self, index):
        live_ids = np.concatenate([selection.get_basket_ids() for selection in self.selections])
        self.store.compact(live_ids)
        stored_count = sum(len(segment.records) for segment in self.store.view.segments)
        assert stored_count <= len(set(live_ids.tolist())) * 8 / 7

    def replace_dictionaries(self, index):
        self.dictionaries = Dictionaries()
        self.store.encode_with(self.dictionaries)

    def _store_rows(self, rows, selection_indices):
        chunk = self.store.append(encode_rows(rows).encode_with(self.dictionaries))
        basket_ids = chunk.basket_ids.tolist()
        assert self.rows_by_id.keys().isdisjoint(basket_ids)
        self.rows_by_id.update(zip(basket_ids, rows, strict=True))
        for index in selection_indices:
            self.selections[index].append(chunk)
            self.expected_ids[index] += basket_ids

    def _remove_ids(self, index, basket_ids):
        self.selections[index].remove(np.array(basket_ids, np.int64))
        self._discard_expected_ids(index, basket_ids)

    def _expect_eviction(self, index, evicted_chunks, expected_ids):
        assert concat_basket_ids(evicted_chunks).tolist() == expected_ids
        self._discard_expected_ids(index, expected_ids)

    def _discard_expected_ids(self, index, basket_ids):
        self.expected_ids[index] = [
            basket_id for basket_id in self.expected_ids[index] if basket_id not in basket_ids
        ]


@pytest.fixture(autouse=True)
def _use_small_sizes(monkeypatch):
    """So that a few dozen baskets span several segments, chunks and read batches."""
    monkeypatch.setattr(basket_store, "_MAX_MERGED_SEGMENT_BYTES", 1000)
    monkeypatch.setattr(basket_store, "_MAX_CHUNK_ROWS", 16)
    monkeypatch.setattr(basket_store, "_SMALL_CHUNK_ROWS", 4)
    monkeypatch.setattr(basket_store, "_MAX_READ_ROWS", 25)


@pytest.mark.parametrize("seed", range(10))
def test_selections_equal_their_models_and_earlier_views_stay_valid(seed):
    model = ModelledStore(random.Random(seed))
    earlier_views = []
    for _ in range(60):
        model.apply_random_operation()
        for index, selection in enumerate(model.selections):
            rows = model.get_expected_rows(index)
            timestamps = [row.timestamp_ms for row in rows]
            assert selection.get_basket_ids().tolist() == model.expected_ids[index]
            assert len(selection) == len(rows)
            assert selection.min_timestamp == min(timestamps, default=MAX_TIMESTAMP)
            assert selection.max_timestamp == max(timestamps, default=MIN_TIMESTAMP)
            earlier_views.append((selection.get_view(model.store), rows))
        assert_view_holds(*model.rng.choice(earlier_views[-2:]))
    for view, rows in earlier_views:
        assert_view_holds(view, rows)


@pytest.mark.parametrize("seed", range(10))
def test_baskets_are_read_in_any_order_and_in_any_groups(seed):
    rng = random.Random(seed)
    model = ModelledStore(rng)
    for _ in range(30):
        model.apply_random_operation()
    model.compact_store(0)
    model.append_rows(0)
    live_ids = sorted({*model.expected_ids[0], *model.expected_ids[1]})
    basket_ids = np.array(rng.choices(live_ids, k=50))
    rows = [model.rows_by_id[basket_id] for basket_id in basket_ids.tolist()]
    store_view = model.store.view
    records = store_view.take(basket_ids)
    assert decode_rows(records) == rows
    assert store_view.take_timestamps(basket_ids).tolist() == [row.timestamp_ms for row in rows]
    assert store_view.take_keys(basket_ids).to_strings() == [row.key for row in rows]

    group_starts = [0, *sorted(rng.choices(range(51), k=6)), 50]
    groups = [slice(start, end) for start, end in pairwise(group_starts)]
    ranges = BatchRange.from_groups(records, np.array(group_starts))
    selections = model.store.load_selections([basket_ids[group] for group in groups])
    for group, batch_range, selection in zip(groups, ranges, selections, strict=True):
        assert_range_describes(batch_range, rows[group])
        assert decode_rows(records.slice_rows(group.start, group.stop)) == rows[group]
        view = selection.get_view(model.store)
        assert_view_holds(view, rows[group])
        later_rows = [row for row in rows[group] if row.timestamp_ms >= model.time_ms]
        assert_view_holds(view.select_since(model.time_ms), later_rows)
    parts = [records.slice_rows(group.start, group.stop) for group in groups]
    assert decode_rows(RecordBatch.concat(parts)) == rows


def test_rows_are_grouped_by_key_in_order_of_first_appearance():
    rows = generate_rows(random.Random(0), 40)
    records = encode_rows(rows)
    store = BasketStore([], Dictionaries())
    groups = dict(store.append(records).group_by_key(records.keys))
    assert list(groups) == list(dict.fromkeys(row.key for row in rows))
    for key, chunk in groups.items():
        expected_rows = [row for row in rows if row.key == key]
        assert decode_rows(store.view.take(chunk.basket_ids)) == expected_rows


@pytest.mark.parametrize("seed", range(10))
def test_an_index_follows_any_sequence_of_views(seed):
    """The views also go back in time, switch between selections, and omit their oldest rows."""
    rng = random.Random(seed)
    model = ModelledStore(rng)
    synchronizer = IndexSynchronizer(Window(UNLIMITED))
    views = []
    for _ in range(80):
        model.apply_random_operation()
        index = rng.choice([0, 0, 0, 0, 1])
        views.append(
            (model.selections[index].get_view(model.store), model.get_expected_rows(index))
        )
        view, rows = views[-1] if rng.random() < 0.85 else rng.choice(views)
        if rng.random() < 0.2:
            start_ms = model.time_ms - 10
            view = view.select_since(start_ms)
            rows = [row for row in rows if row.timestamp_ms >= start_ms]
        synchronizer.apply_delta(view)
        tree = synchronizer.index
        expected_baskets = sorted(row.items for row in rows)
        assert sorted(map(sorted, tree.get_baskets())) == expected_baskets
        itemsets = oracle.get_itemset_counts(mine_maximal(tree.snapshot(2)))
        assert itemsets == oracle.mine_maximal(expected_baskets, 2)
