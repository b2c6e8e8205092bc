"""Compares each result's window with its baseline, and tracks the patterns reported so far."""

import logging
from collections.abc import Callable
from copy import replace
from weakref import WeakKeyDictionary

import msgspec
from msgspec import UNSET

from mfi_core import (
    MAX_TEST_COUNT,
    ComparisonPosition,
    Itemsets,
    LimitError,
    Query,
    Trend,
    TrendComparison,
    TrendState,
)
from mfi_worker.mining.indexes import FPTreeCache, IndexSynchronizer, is_small_window
from mfi_worker.mining.miner import WindowMiner
from mfi_worker.mining.results import MiningResult
from mfi_worker.model.pipeline_config import PipelineConfig
from mfi_worker.model.published import PublishedState, PublishedTrends
from mfi_worker.model.records import UNLIMITED, Key
from mfi_worker.model.results import TrendRecord
from mfi_worker.stream.basket_store import RowSelection, SelectionView
from mfi_worker.stream.micro_batch import BaselineView, WindowFiring

log = logging.getLogger(__name__)

# Past results are cached if they have at most this many itemsets for each basket, or in all.
_MAX_CACHED_ITEMSETS_PER_BASKET = 4
_MAX_CACHED_ITEMSETS = 1_000_000
_RESULT_OVERHEAD_ITEMSETS = 50
"""An empty result takes as much memory as this many itemsets."""

_PatternStates = dict[tuple[str, ...], TrendState]


class _TrendIndex:
    """What is cached for one key."""

    def __init__(self) -> None:
        self.comparison = TrendComparison()
        self.window = IndexSynchronizer(self.comparison.window)
        self.baseline = IndexSynchronizer(self.comparison.baseline)
        self.past_results: dict[int, Itemsets] = {}
        """By the end of their windows. A baseline often equals an earlier window."""


class TrendTracker:
    """Each key's results must be passed in order, on one thread."""

    def __init__(
        self,
        topic: str,
        config: PipelineConfig,
        miner: WindowMiner,
        get_free_bytes: Callable[[], int] = lambda: UNLIMITED,
    ) -> None:
        assert config.baseline_size is not None
        self.topic = topic
        self.miner = miner
        self._config = config
        self._slides_per_window = config.size / config.slide
        is_past_window = config.baseline_size == (config.unit, config.size)
        self._cached_result_count = 0
        if is_past_window and config.size % config.slide == 0:
            self._cached_result_count = config.size // config.slide
        baseline_config = replace(
            config, unit=config.baseline_size.unit, size=config.baseline_size.amount
        )
        self._baseline_trees = FPTreeCache(baseline_config, get_free_bytes)
        self._indexes: WeakKeyDictionary[RowSelection, _TrendIndex] = WeakKeyDictionary()
        self._states: dict[Key, _PatternStates] = {}
        self._unsaved_keys: set[Key] = set()

    def compute_events(self, firing: WindowFiring, result: MiningResult) -> list[Trend]:
        if firing.baseline is None:
            return []
        old_states = self._states.get(firing.key, {})
        states = dict(old_states)
        try:
            events = self._compare(firing, firing.baseline, result, states)
        except LimitError as error:
            if not self.miner.raises_threshold:
                raise
            log.error("Result %d has no trend events. %s", firing.sequence, error)
            return []
        if states != old_states:
            self._states[firing.key] = states
            self._unsaved_keys.add(firing.key)
        return [event for event in events if len(event.items) >= self.miner.filters.min_size]

    def remove_key(self, key: Key) -> None:
        if self._states.pop(key, None):
            self._unsaved_keys.add(key)

    def pop_updates(self) -> PublishedTrends | None:
        """Returns the patterns of the keys that have changed since the last call."""
        keys = self._unsaved_keys
        self._unsaved_keys = set()
        return self._build_entry(keys)

    def take_snapshot(self) -> PublishedTrends | None:
        return self._build_entry({key for key, states in self._states.items() if states})

    def restore(self, entries: list[PublishedState], live_keys: set[Key]) -> None:
        """`live_keys` are those that have a window."""
        for entry in entries:
            if isinstance(entry, PublishedTrends) and entry.topic == self.topic:
                for key, patterns in entry.windows:
                    if key in live_keys:
                        self._states[key] = {row[0]: TrendState(*row[1:]) for row in patterns}

    def _build_entry(self, keys: set[Key]) -> PublishedTrends | None:
        windows = [
            (key, [(items, *state) for items, state in self._states.get(key, {}).items()])
            for key in sorted(keys, key=str)
        ]
        return PublishedTrends(self.topic, windows) if windows else None

    def _compare(
        self,
        firing: WindowFiring,
        baseline_view: BaselineView,
        result: MiningResult,
        states: _PatternStates,
    ) -> list[Trend]:
        """Also updates `states`."""
        window = firing.contents
        assert isinstance(window, SelectionView)
        baseline, window_end = baseline_view
        index = self._indexes.pop(baseline.source, None) or _TrendIndex()
        if not is_small_window(self._config, window):
            self._indexes[baseline.source] = index
        index.window.apply_delta(window)
        index.baseline.apply_delta(baseline)
        miner = self.miner
        window_itemsets = self._get_window_itemsets(window, result)
        # Late baskets may have joined a time window's baseline since that window closed.
        baseline_itemsets = index.past_results.get(window_end - self._config.size)
        if baseline_itemsets is None or baseline_itemsets.basket_count != len(baseline):
            window_id = "baseline", firing.key
            baseline_itemsets = self._mine_maximal(baseline, self._baseline_trees, window_id)
        if not firing.is_early:
            self._cache_result(index, window_end, window_itemsets)
        test_count = MAX_TEST_COUNT if firing.is_early else self._slides_per_window
        return index.comparison.compute_events(
            (window_itemsets, baseline_itemsets),
            (miner.compute_min_count(len(window)), miner.compute_min_count(len(baseline))),
            ComparisonPosition(window_end, self._config.size, test_count),
            states,
            miner.limits,
        )

    def _get_window_itemsets(self, window: SelectionView, result: MiningResult) -> Itemsets:
        """Neither the target nor a threshold that was raised for the rules may change an event."""
        if result.maximal_itemsets is not None:
            return result.maximal_itemsets
        is_raised_for_rules = self.miner.query.has_rules and result.status != "exact"
        if result.target != "maximal" or is_raised_for_rules:
            return self._mine_maximal(window, None, ("trends", result.header.key))
        assert result.unfiltered_itemsets is not None
        return result.unfiltered_itemsets

    def _mine_maximal(
        self, contents: SelectionView, trees: FPTreeCache | None, window_id: tuple[str, Key]
    ) -> Itemsets:
        query = Query(max_size=self.miner.query.max_size)
        return self.miner.prepare_search(contents, trees, query, window_id).run(1)

    def _cache_result(self, index: _TrendIndex, window_end: int, itemsets: Itemsets) -> None:
        max_itemsets = max(
            _MAX_CACHED_ITEMSETS_PER_BASKET * itemsets.basket_count,
            _MAX_CACHED_ITEMSETS // max(1, len(self._indexes)),
        )
        expected_itemsets = self._slides_per_window * (len(itemsets) + _RESULT_OVERHEAD_ITEMSETS)
        max_result_count = self._cached_result_count if expected_itemsets <= max_itemsets else 0
        index.past_results[window_end] = itemsets
        while len(index.past_results) > max_result_count:
            del index.past_results[next(iter(index.past_results))]


def serialize_trend(trend: Trend, firing: WindowFiring, partition: int | None = None) -> bytes:
    record = TrendRecord(
        version=1,
        key=firing.key,
        partition=UNSET if partition is None else partition,
        sequence=firing.sequence,
        **trend._asdict(),
    )
    return msgspec.json.encode(record)
