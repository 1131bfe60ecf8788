"""The options that Numba compiles with."""

from collections.abc import Callable
from typing import Any

import numba

# Reference counting is off, as it would put atomic operations into the inner loops.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a part of a kernel. It is never called from Python, so it may take and return vectors and pointers."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def compile_cached(function: Callable[..., None]) -> Any:
    """Compile a function on first use, to run without the GIL, and cache it on disk if possible."""
    try:
        return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:  # no cache folder is writable
        return numba.njit(nogil=True, **_OPTIONS)(function)
