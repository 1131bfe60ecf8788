"""Memory settings for the command's own process. Importing the library never changes them."""

import ctypes
import os
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """A training step frees and allocates the same large tensors, and page faults can halve its speed."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it once, so this must come first
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_ARENA_MAX, 1)  # or each thread would keep that much for itself
