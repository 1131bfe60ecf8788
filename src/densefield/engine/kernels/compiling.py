"""The options that Numba compiles with."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache

# Reference counting is off, as it would put atomic operations into the inner loops.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a part of a kernel. It is never called from Python, so it may take and return vectors and pointers."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def compile_cached(function: Callable[..., None]) -> Any:
    """Compile a function on first use, to run without the GIL, and cache it on disk if possible."""
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache folder is writable
        compiled._cache = _OptionalCache(function)  # as cache=True would, but with this class
    return compiled


class _OptionalCache(FunctionCache):
    """Numba's cache, except that a full disk only costs another compilation."""

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:
            # The index is written first, and could now point to the code of an earlier version.
            with suppress(OSError):
                self.flush()
