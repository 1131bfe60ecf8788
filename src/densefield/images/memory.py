"""How much memory this process may use."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


@cache
def memory_limit() -> int:
    """Return the machine's memory in bytes or, if it is less, what a container or a cluster's job allows."""
    limits = [psutil.virtual_memory().total]
    for path in _limit_files():
        with suppress(OSError, ValueError):  # a group with no limit has no such file, or says "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files() -> list[Path]:
    """List the files that may limit the memory of this process's Linux control groups and of their parents."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return []
    files = []
    for line in membership.read_text().splitlines():
        _, controller, group_name = line.split(":", 2)
        if controller == "":  # version 2
            file_name = "memory.max"
        elif controller == "memory":  # version 1
            file_name = "memory.limit_in_bytes"
        else:
            continue
        group = Path(group_name.lstrip("/"))
        for folder in (group, *group.parents):
            files.append(Path("/sys/fs/cgroup", controller, folder, file_name))
    return files
