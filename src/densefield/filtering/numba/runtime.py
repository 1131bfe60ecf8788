"""How the CPU kernels are compiled, cached and called."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba

from densefield.filtering.numba.threads import claim_jobs, run_jobs

# Reference counting is off, as it would put atomic operations into the inner loops.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
# Numba's cache notices a change only in a kernel's own file, and would miss one in what the kernel inlines.
_SHARED_FILES = [*sorted(Path(__file__).parent.glob("*.py")), *Path(__file__).parents[1].glob("keys.py")]
_SOURCES = hashlib.sha256(b"".join(file.read_bytes() for file in _SHARED_FILES)).hexdigest()


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel. It is never called from Python, so it may take and return vectors and pointers."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Turn `function(job, thread, *arguments)` into `kernel(jobs, *arguments)`, which runs every job.

    It is compiled on first use and cached on disk. It runs without the GIL, and may neither allocate nor raise.
    """
    sources = _SOURCES

    def entry(team: Any, *arguments: Any) -> None:
        if sources:  # a closure's contents are part of the cache's key
            claim_jobs(_work, team, arguments)  # type: ignore[name-defined]  # noqa: F821

    # The function comes in as a global, since its pickle would make a new key in each process.
    # The entry takes its name and place, which is what the cache files go by.
    place = function.__code__
    code = entry.__code__.replace(co_filename=place.co_filename, co_firstlineno=place.co_firstlineno)
    scope = {"__name__": function.__module__, "claim_jobs": claim_jobs, "_work": inlined(function)}
    named = FunctionType(code, scope, function.__name__, closure=entry.__closure__)
    named.__qualname__ = f"{function.__qualname__}_jobs"
    try:
        compiled = numba.njit(cache=True, nogil=True, **_OPTIONS)(named)
    except RuntimeError:  # no cache folder is writable
        compiled = numba.njit(nogil=True, **_OPTIONS)(named)
    return lambda jobs, *arguments: run_jobs(compiled, jobs, arguments)
