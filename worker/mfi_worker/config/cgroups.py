"""Resource limits of this process's control groups (cgroup v1 and v2)."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def count_usable_cores(root: Path = Path("/")) -> int:
    """Returns the size of the CPU affinity mask, or the lowest CPU quota in cores if smaller."""
    if hasattr(os, "sched_getaffinity"):
        core_count = len(os.sched_getaffinity(0))
    else:
        core_count = os.cpu_count() or 1
    quotas = read_limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"], root)
    for quota_us, period_us in quotas:
        if quota_us > 0:  # In cgroup v1, -1 means unlimited.
            core_count = min(core_count, math.ceil(quota_us / period_us))
    return core_count


def read_limits(
    controller: str, v2_filenames: list[str], v1_filenames: list[str], root: Path
) -> Iterator[list[int]]:
    """Yields the integers in the limit files of the process's cgroup, then of each ancestor.

    Inside a container, the container's own cgroup is mounted as the root of the hierarchy.

    Args:
        controller: The cgroup v1 controller, such as "cpu" or "memory".
        v2_filenames: The files to read in a cgroup v2 hierarchy.
        v1_filenames: The files to read in a cgroup v1 hierarchy.
        root: The directory that contains `proc` and `sys`.
    """
    membership_file = root / "proc/self/cgroup"
    if not membership_file.exists():
        return
    for line in membership_file.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount_point = root / "sys/fs/cgroup"
            filenames = v2_filenames
        elif controller in controllers.split(","):
            mount_point = root / "sys/fs/cgroup" / controller
            filenames = v1_filenames
        else:
            continue
        process_cgroup = PurePosixPath(path.lstrip("/"))
        for cgroup in (process_cgroup, *process_cgroup.parents):
            # OSError: the cgroup is not mounted here. ValueError: its limit is "max".
            with suppress(OSError, ValueError):
                contents = [(mount_point / cgroup / name).read_text() for name in filenames]
                yield [int(token) for token in " ".join(contents).split()]
