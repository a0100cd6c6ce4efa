"""The CPU and memory limits of this process, and allocator tuning for image processing."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

_PROCESS_CGROUP_FILE, _CGROUP_DIRECTORY = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, given its affinity and cgroup quotas."""
    cpu_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quotas = [
        *_read_cgroup_limits("", "cpu.max"),
        *_read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min([cpu_count, *(math.ceil(quota / period) for quota, period in quotas)])


def get_memory_limit_bytes() -> int:
    """Return the minimum of the physical memory and this process's cgroup memory limits."""
    limits = [
        *_read_cgroup_limits("", "memory.max"),
        *_read_cgroup_limits("memory", "memory.limit_in_bytes"),
    ]
    return min(
        [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit[0] for limit in limits)]
    )


def _read_cgroup_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the integers in `file_names` for this process's cgroup and each of its ancestors.

    Cgroups that set no limit are skipped. `controller` is empty for cgroup v2, which has a single
    hierarchy.
    """
    for line in (
        _PROCESS_CGROUP_FILE.read_text().splitlines() if _PROCESS_CGROUP_FILE.exists() else ()
    ):
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            for cgroup in (Path(path), *Path(path).parents):
                directory = _CGROUP_DIRECTORY / controller / cgroup.relative_to("/")
                with suppress(OSError, ValueError):  # the file is missing, or its value is `max`
                    values = [
                        int(token)
                        for name in file_names
                        for token in (directory / name).read_text().split()
                    ]
                    yield from [values] * (values[0] > 0)


def increase_mmap_threshold() -> None:
    """Make glibc reuse frame-sized allocations instead of returning each one to the kernel.

    Its mmap threshold rises to the size of the largest block freed so far, up to 32 MiB (see
    mallopt(3)), so this allocates and frees 31 MiB. Otherwise, page faults on newly mapped memory
    cost more than the extract stage itself.
    """
    np.empty(31 << 20, np.uint8)
