"""The limits that a container or a cluster's job sets on this process, through Linux control groups."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def allowed_cores() -> set[int]:
    """The numbers of the cores that the process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def core_count() -> int:
    """How many cores the process can keep busy."""
    count = len(allowed_cores())
    return min(count, cpu_quota() or count)


@cache
def cpu_quota() -> int | None:
    """How many cores' worth of time the process may take, if that is limited. It still sees all of the machine's."""
    quotas = []
    for words in _read_limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        time, period = words
        if time.isdecimal():  # no limit is "max" or -1
            quotas.append(math.ceil(int(time) / int(period)))
    return min(quotas, default=None)


def memory_quota() -> int | None:
    """How many bytes the process may take, if that is limited."""
    quotas = []
    for (size,) in _read_limits("memory", ["memory.max"], ["memory.limit_in_bytes"]):
        if size.isdecimal():
            quotas.append(int(size))
    return min(quotas, default=None)


def _read_limits(controller: str, version_2_files: list[str], version_1_files: list[str]) -> list[list[str]]:
    """The words in those files, for each of the process's groups and their parents, whose limits bind it too."""
    if not _MEMBERSHIP.exists():
        return []
    limits = []
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        if controllers == "":
            root = _MOUNT
            names = version_2_files
        elif controller in controllers.split(","):
            root = _MOUNT / controller
            names = version_1_files
        else:
            continue
        group = Path(group_name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError):  # a group with no limit may have no such file
                texts = [(root / folder / name).read_text() for name in names]
                limits.append(" ".join(texts).split())
    return limits
