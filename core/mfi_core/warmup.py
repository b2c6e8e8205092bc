"""Compiles all kernels ahead of their first use."""

import contextlib
import sys

import numpy as np
from numba.core.registry import cpu_target

from mfi_core.arrays import CsrArray
from mfi_core.baskets import Baskets
from mfi_core.batching import BatchedDatabases
from mfi_core.jit.kernel import CACHE_DIRECTORY
from mfi_core.mining import mine
from mfi_core.trends import Trends
from mfi_core.verification import recount
from mfi_core.window import Window

_MARKER_PATH = CACHE_DIRECTORY / "complete"
"""Lists the compilation targets for which all kernels are cached, one per line."""


def are_kernels_cached() -> bool:
    """Whether `compile_kernels` only has to load the kernels from the cache."""
    with contextlib.suppress(OSError):
        return _describe_target() in _MARKER_PATH.read_text(errors="replace").splitlines()
    return False


def compile_kernels() -> None:
    """Compiles all kernels or loads them from the cache, which otherwise happens on first use."""
    baskets = [[f"{item}" for item in range(first, first + 5)] for first in range(300)]
    _warm_up_window(baskets)
    _warm_up_mining(baskets)
    _warm_up_trends(baskets)
    BatchedDatabases(Baskets.of(baskets)[1:], np.arange(1), np.arange(1), 1)
    Baskets.of(np.eye(2))
    CsrArray(np.arange(2), np.arange(1)).take(np.arange(1))
    if not are_kernels_cached():
        with contextlib.suppress(OSError), _MARKER_PATH.open("a") as marker_file:
            print(_describe_target(), file=marker_file)


def _warm_up_window(baskets: list[list[str]]) -> None:
    window = Window(200)
    for batch in (baskets[:200], baskets[200:]):
        window.extend(batch)
    window.mine(min_count=2, threads=2).to_json()
    # Reports a slow full mine, so that the incremental counts are built and then updated.
    window.record_full_mine(window.mine(min_count=2), seconds=3600)
    for basket in baskets[:2]:
        window.extend([basket])
        window.mine(min_count=2, max_mining_time=None).select(top=1)


def _warm_up_mining(baskets: list[list[str]]) -> None:
    # The first batch is recounted on tidsets, and the second on bitmaps.
    for batch in (baskets, baskets[:9]):
        recount(mine(batch, min_count=2), Baskets.of(batch))
    result = mine(baskets, min_count=2, partitions=3, min_confidence=1)
    result.count_supersets(Baskets.of(baskets[:1]))
    result.suggest(baskets[0])


def _warm_up_trends(baskets: list[list[str]]) -> None:
    trends = Trends(100)
    for batch in (baskets[:1] * 200, baskets[9:69:20] * 33, baskets[:1]):
        trends.extend(batch)
        trends.events(min_count=2)


def _describe_target() -> str:
    """Returns the Python version and the CPU for which numba compiles."""
    return repr((sys.version_info[:2], cpu_target.target_context.codegen().magic_tuple()))
