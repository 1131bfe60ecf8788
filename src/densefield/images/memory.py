"""How much memory this process may use."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_CONTROL_GROUPS = Path("/sys/fs/cgroup")


@cache
def memory_limit() -> int:
    """In bytes: the machine's memory or, if it is less, what a container or a cluster's job allows."""
    limits = [psutil.virtual_memory().total]
    for path in _limit_files():
        with suppress(OSError, ValueError):  # a group with no limit has no such file, or says "max"
            limits.append(int(path.read_text()))
    return min(limits)


def _limit_files() -> list[Path]:
    """Of the process's Linux control groups, version 2 or 1, and of the groups above them."""
    membership = Path("/proc/self/cgroup")
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = Path(group.lstrip("/"))
            files += [_CONTROL_GROUPS / controller / folder / name for folder in (own, *own.parents)]
    return files
