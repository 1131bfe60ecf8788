"""The options that Numba compiles with."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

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
        compiled.compile = partial(_compile_in_turn, compiled.compile, compiled._cache.cache_path)
    return compiled


def _compile_in_turn(load_or_compile: Callable[[Any], Any], folder: str, signature: Any) -> Any:
    """Let one process at a time use the cache folder, so that a pool's other workers find what the first compiled."""
    # Numba's own lock comes first, as a thread that holds it may be waiting for this one.
    with global_compiler_lock, ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # some network file systems have no locks
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # closing would leave it to a forked child
        return load_or_compile(signature)


class _OptionalCache(FunctionCache):
    """Numba's cache, except that it loads faster, and that a full disk only costs another compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all that it can compile, and SciPy too, which machine code does not need."""
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError:
            # The index is written first, and could now point to the code of an earlier version.
            with suppress(OSError):
                self.flush()
