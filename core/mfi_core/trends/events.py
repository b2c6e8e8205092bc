"""Trend events, and the state that is kept for each pattern so that a change is reported once."""

import math
from typing import Literal, NamedTuple

from mfi_core.trends.significance import compute_scores

EventType = Literal["new", "rising", "falling", "ended"]
Pattern = tuple[str, ...]

_CONVERGED_SCORE = 2.0
"""Below this absolute score, the baseline has converged to the window, and a change is over."""


class Trend(NamedTuple):
    event: EventType
    items: Pattern
    count: int  # type: ignore[assignment]
    support: float
    baseline_count: int
    baseline_support: float


class ComparisonPosition(NamedTuple):
    """Locates a comparison. `position` and `window_size` are both in baskets or both in time."""

    position: int
    """The end of the window in the stream."""
    window_size: int
    test_count: float
    """The number of comparisons per `window_size`."""


class TrendState(NamedTuple):
    """What has been reported about one pattern. The worker stores the fields in this order."""

    direction: int
    """1 for a rise or -1 for a fall, while the reported change lasts, and then 0."""
    is_ongoing: bool
    """Whether the pattern was reported as new or rising, and has not ended."""
    extreme_support: float = 0.0
    """After a rise, the highest support up to `rise_end_position`. After a fall, the lowest."""
    rise_end_position: int = 0
    """The position at which the window contains only baskets from after the rise."""


class TrendCriteria(NamedTuple):
    """The thresholds that apply to the patterns of one comparison."""

    min_count: int
    baseline_min_count: int
    critical_value: float
    basket_count: int
    comparison: ComparisonPosition

    def evaluate_pattern(
        self, state: TrendState | None, count: int, baseline_count: int, score: float
    ) -> tuple[EventType | None, TrendState | None]:
        """Returns the pattern's event, if any, and its next state, or None if it needs none."""
        state = state or TrendState(0, False)
        is_frequent = count >= self.min_count
        was_frequent = baseline_count >= self.baseline_min_count
        support = count / max(1, self.basket_count)
        position = self.comparison.position
        if state.is_ongoing and not is_frequent:
            return "ended", TrendState(-1, False, support)
        if (
            score >= self.critical_value
            and is_frequent
            and self._is_unreported_rise(state, count, was_frequent)
        ):
            next_state = TrendState(1, True, support, position + self.comparison.window_size)
            return "rising" if was_frequent else "new", next_state
        if score <= -self.critical_value and was_frequent and state.direction >= 0:
            return "falling", TrendState(-1, state.is_ongoing, support)
        # An ended pattern keeps its state until its baskets have passed through the baseline,
        # where they would be reported as a fall.
        is_draining = not is_frequent and count + baseline_count >= self.baseline_min_count
        if not state.direction or (not is_draining and abs(score) < _CONVERGED_SCORE):
            return None, TrendState(0, True) if state.is_ongoing else None
        if state.direction < 0:
            is_new_extreme = support < state.extreme_support
        else:
            is_new_extreme = support > state.extreme_support and position < state.rise_end_position
        return None, state._replace(extreme_support=support) if is_new_extreme else state

    def _is_unreported_rise(self, state: TrendState, count: int, was_frequent: bool) -> bool:
        basket_count = self.basket_count
        extreme_count = state.extreme_support * basket_count
        if state.direction < 0:
            # Hysteresis, so that a pattern at the threshold does not end and return at each slide.
            return count >= extreme_count + 2 * math.sqrt(self.min_count)
        if not state.direction:
            return True
        if not was_frequent or self.comparison.position < state.rise_end_position:
            return False
        score = compute_scores(count, basket_count, extreme_count, basket_count)[0]
        return bool(score >= self.critical_value)
