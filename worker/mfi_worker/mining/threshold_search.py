"""Finds the lowest threshold whose result is within the limits, in under twice the time limit."""

import logging
import threading
from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

from mfi_core import Itemsets, LimitError, Limits

log = logging.getLogger(__name__)

MineAtThreshold = Callable[[int, Limits], Itemsets | None]
"""Mines at a minimum count. None, like a `LimitError`, means that the result exceeds a limit."""

# These four are multiples of `--max-mining-time`.
INCREMENTAL_TIME_FRACTION = 0.25
"""For the incremental counts, which are tried before the search."""
_SEARCH_TIME_FRACTION = 0.6
"""For all the higher thresholds together."""
_RETRY_TIME_FRACTION = 0.02
_RETRY_PERIOD_FACTOR = 10
"""After a timeout, thresholds below the raised one get `_RETRY_TIME_FRACTION` for this long."""

_MAX_REMEMBERED_WINDOWS = 100_000


class _RaisedThreshold(NamedTuple):
    min_count: int = 0
    retry_period_end: float = 0
    """In seconds of `monotonic`."""


class ThresholdSearch:
    """Remembers the threshold to which each window was raised, and starts there the next time."""

    def __init__(self) -> None:
        self._raised: dict[Hashable, _RaisedThreshold] = {}
        self._lock = threading.Lock()

    def is_raised(self, window_id: Hashable) -> bool:
        return window_id in self._raised

    def find_threshold(
        self,
        window_id: Hashable,
        mine: MineAtThreshold,
        min_count: int,
        basket_count: int,
        limits: Limits,
    ) -> Itemsets:
        """Returns the result at `min_count`, or at the lowest higher one found within `limits`."""
        attempts = _Attempts(mine, limits, self._raised.get(window_id, _RaisedThreshold()))
        result = attempts.try_threshold(min_count, attempts.time_limit_seconds)
        if result is None:
            if attempts.has_timed_out:
                log.warning("Past --max-mining-time at min_count %d: raising it", min_count)
            result = attempts.find_lowest(build_candidate_thresholds(min_count, basket_count))
        with self._lock:
            self._raised.pop(window_id, None)
            if result.min_count > min_count:
                self._raised[window_id] = _RaisedThreshold(
                    result.min_count, attempts.retry_period_end
                )
            if len(self._raised) > _MAX_REMEMBERED_WINDOWS:
                del self._raised[next(iter(self._raised))]
        return result


class _Attempts:
    """The search for one result."""

    def __init__(self, mine: MineAtThreshold, limits: Limits, previous: _RaisedThreshold) -> None:
        assert limits.max_mining_time is not None
        self._mine = mine
        self._limits = limits
        self._previous = previous
        self.time_limit_seconds = limits.max_mining_time
        self.retry_period_end = previous.retry_period_end
        self.has_timed_out = False

    def try_threshold(self, min_count: int, timeout_seconds: float) -> Itemsets | None:
        previous = self._previous
        is_retry = min_count < previous.min_count and monotonic() < previous.retry_period_end
        if is_retry:
            timeout_seconds = min(timeout_seconds, _RETRY_TIME_FRACTION * self.time_limit_seconds)
        deadline = monotonic() + timeout_seconds
        limits = replace(self._limits, get_remaining_seconds=lambda: deadline - monotonic())
        try:
            return self._mine(min_count, limits)
        except LimitError as error:
            if error.limit == "memory":
                raise
            if error.limit == "max_mining_time" and not is_retry:
                self.has_timed_out = True
                self.retry_period_end = monotonic() + _RETRY_PERIOD_FACTOR * self.time_limit_seconds
            return None

    def find_lowest(self, candidates: list[int]) -> Itemsets:
        """Tries the previous result's threshold, then the one beside it, and then bisects."""
        deadline = monotonic() + _SEARCH_TIME_FRACTION * self.time_limit_seconds
        best_result = None
        failing_index = -1
        passing_index = len(candidates) - 1
        index = bisect_left(candidates, self._previous.min_count)
        guess_count = 2 if self._previous.min_count else 0
        while passing_index - failing_index > 1 and monotonic() < deadline:
            if guess_count > 0:
                index = min(max(index, failing_index + 1), passing_index - 1)
            else:
                index = (failing_index + passing_index) // 2
            guess_count -= 1
            result = self.try_threshold(candidates[index], (deadline - monotonic()) / 2)
            if result is None:
                failing_index = index
            else:
                best_result = result
                passing_index = index
        if best_result is None:
            best_result = self._mine(candidates[-1], replace(self._limits, max_mining_time=None))
        assert best_result is not None, "nothing is frequent at the last candidate"
        return best_result


def build_candidate_thresholds(min_count: int, basket_count: int) -> list[int]:
    """Returns increasing thresholds above `min_count`, the last of which exceeds `basket_count`.

    Each is 1.5 times the one before or, on dense data, a quarter of the way to `basket_count`.
    """
    candidates: list[int] = []
    while min_count <= basket_count or not candidates:
        min_count += max(1, min(min_count // 2, (basket_count - min_count) // 4))
        candidates.append(min_count)
    return candidates
