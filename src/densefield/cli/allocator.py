"""Memory settings for the command's own process. Importing the library never changes them."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Keep the garbage collector from the objects that these imports make, which last as long as the process.

    It would go through them again and again while they load, and once more at the exit.
    """
    if "numpy" in sys.modules:  # the process is someone else's
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
