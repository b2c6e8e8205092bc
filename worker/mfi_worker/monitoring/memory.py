"""The process's memory usage and limit, and control of the allocator."""

import ctypes
import os
from functools import cache
from itertools import chain
from pathlib import Path

import psutil

from mfi_worker.config import cgroups

_LIBC = ctypes.CDLL(None)

# Option numbers from <malloc.h> and <linux/prctl.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_PR_SET_THP_DISABLE = 41

_MMAP_THRESHOLD_BYTES = 16 << 20
_TRIM_THRESHOLD_BYTES = 4 << 20

_get_process = cache(psutil.Process)


def get_resident_bytes() -> int:
    """Returns the resident set size of this process, in bytes."""
    return _get_process(os.getpid()).memory_info().rss


def get_limit_bytes(root: Path = Path("/")) -> int:
    """Returns the minimum of the process's cgroup limits and the physical memory, in bytes.

    `root` is the directory that contains `proc` and `sys`.
    """
    cgroup_limits = cgroups.read_limits("memory", ["memory.max"], ["memory.limit_in_bytes"], root)
    return min([psutil.virtual_memory().total, *chain.from_iterable(cgroup_limits)])


def configure_allocator() -> None:
    """Prevents the allocator from retaining the peak allocation of every thread."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        # By default, glibc raises both thresholds whenever a large block is freed.
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
    # numpy requests transparent huge pages for large arrays, and those heap regions keep the
    # flag after the arrays are freed.
    if prctl := getattr(_LIBC, "prctl", None):
        prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def trim_heap() -> None:
    """Releases freed heap pages to the kernel. Otherwise glibc retains them, and RSS grows."""
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
