"""The limits and the cancellation token of a search, and the thread pool that runs it."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from mfi_core.arrays import Int64Array
from mfi_core.errors import Cancelled, LimitError

DEFAULT_MAX_ITEMSETS = 1_000_000
DEFAULT_MAX_MINING_SECONDS = 60.0
ITEMS_PER_ITEMSET = 12
"""The average itemset size for which the output buffer of a search is allocated."""


class Cancel:
    """A cancellation token. `cancel()`, from any thread, stops every search that uses it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stop_flags: dict[int, Int64Array] = {}
        self.cancelled = False

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            for stop_flag in self._stop_flags.values():
                stop_flag[0] = 1

    def attach(self, stop_flag: Int64Array) -> None:
        """Makes `stop_flag[0]`, which a kernel polls, follow this token until `detach`."""
        with self._lock:
            self._stop_flags[id(stop_flag)] = stop_flag
            stop_flag[0] = self.cancelled

    def detach(self, stop_flag: Int64Array) -> None:
        with self._lock:
            del self._stop_flags[id(stop_flag)]


@dataclass(frozen=True)
class Limits:
    """The limits of a search. None disables a limit."""

    max_itemsets: int | None = DEFAULT_MAX_ITEMSETS
    max_mining_time: float | None = DEFAULT_MAX_MINING_SECONDS
    """In seconds, excluding compilation."""
    cancel: Cancel | None = None
    get_remaining_seconds: Callable[[], float] | None = None
    """Returns the time until a deadline that searches share. Overrides `max_mining_time`."""
    max_items: int | None = None
    """Bounds memory: a search may fail once its itemsets have this many items in total."""

    def __post_init__(self) -> None:
        if self.max_itemsets is not None and self.max_itemsets < 1:
            raise ValueError(f"max_itemsets must be at least 1, or None, not {self.max_itemsets}")
        if self.max_mining_time is not None and not self.max_mining_time > 0:
            raise ValueError(
                f"max_mining_time must be above 0, or None, not {self.max_mining_time}"
            )

    @property
    def itemset_limit(self) -> int:
        """`max_itemsets` as an integer of at most 2**56, so that small multiples fit an int64."""
        return 1 << 56 if self.max_itemsets is None else min(self.max_itemsets, 1 << 56)

    def check_cancelled(self) -> None:
        """Raises `Cancelled` if the token has been cancelled."""
        if self.cancel and self.cancel.cancelled:
            raise Cancelled

    def build_count_error(self, min_count: int, noun: str = "itemsets") -> LimitError:
        """Returns the error for exceeding `max_itemsets`. `noun` names what was counted."""
        return LimitError(
            f"more than {self.itemset_limit:,} {noun} at min_count {min_count:,}: "
            "raise the threshold, or raise max_itemsets (--max-itemsets)",
            "max_itemsets",
        )

    def compute_next_capacity(self, capacity: int, min_count: int) -> int:
        """Returns the itemset capacity with which to repeat a search that exceeded `capacity`.

        Raises `LimitError` if `capacity` already covers `max_items`.
        """
        if self.max_items is not None and ITEMS_PER_ITEMSET * capacity >= self.max_items:
            raise self.build_count_error(min_count, "itemsets, or their worth in items,")
        return 4 * capacity

    def run_jobs[Result](
        self, jobs: Sequence[Callable[[Int64Array], Result]], min_count: int
    ) -> list[Result]:
        """Runs `jobs` concurrently, and returns their results. `min_count` is for error messages.

        Each job receives a stop flag, and must return soon after `stop_flag[0]` is set. The calling
        thread only waits, so that it can enforce the timeout and handle Ctrl-C.
        """
        stop_flag = np.zeros(1, np.int64)
        cancel = self.cancel or Cancel()
        cancel.attach(stop_flag)
        futures = [_thread_pool.submit(job, stop_flag) for job in jobs]
        try:
            done, not_done = wait(futures, self._compute_timeout_seconds(), FIRST_EXCEPTION)
        finally:
            stop_flag[0] = 1
            cancel.detach(stop_flag)
            wait(futures)
        if cancel.cancelled:
            raise Cancelled
        for future in done:
            future.result()
        if not_done:
            raise LimitError(
                f"mining at min_count {min_count:,} took over {self.max_mining_time:g} s: "
                "raise the threshold, or raise max_mining_time (--max-mining-time)",
                "max_mining_time",
            )
        return [future.result() for future in futures]

    def _compute_timeout_seconds(self) -> float | None:
        seconds = (
            max(0, self.get_remaining_seconds())
            if self.get_remaining_seconds
            else self.max_mining_time
        )
        return None if seconds is None else min(seconds, threading.TIMEOUT_MAX / 2)


def _create_thread_pool() -> None:
    global _thread_pool
    _thread_pool = ThreadPoolExecutor(256, "mfi-search")


_thread_pool: ThreadPoolExecutor
_create_thread_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_create_thread_pool)
