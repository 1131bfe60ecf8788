"""How much memory this process may use."""

from functools import cache

import psutil

from densefield.cgroups import memory_quota


@cache
def memory_limit() -> int:
    """Return the machine's memory in bytes or, if it is less, what a container or a cluster's job allows."""
    total = psutil.virtual_memory().total
    return min(total, memory_quota() or total)
