"""Which threads run the kernels, and how many.

If the program has loaded torch, the kernels take torch's thread count and run on its OpenMP threads. Those spin for
a while after each torch operation, and would take the cores from any others. A plain thread pool does the work
without torch, in a forked process, and where torch's runtime cannot be reached, as on Windows.

Numba's own `parallel=True` is no use here: it changes torch's thread count and kills forked DataLoader workers.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from densefield.cgroups import core_count

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_NUMBERS_IN_BLOCK = 2**18
_FORKED_FLAG = 0x40  # Linux's PF_FORKNOEXEC


def thread_count() -> int:
    """How many threads a kernel may use."""
    torch = loaded_torch()
    if torch is not None:
        return torch.get_num_threads()
    if hasattr(_own, "count"):
        return _own.count
    if _forked:  # probably one worker of many, which share the cores
        return 1
    return _default_thread_count()


def set_thread_count(count: int) -> None:
    """Set how many threads the calling thread's kernels, and torch's operations, may use."""
    _own.count = count
    torch = loaded_torch()
    if torch is not None:
        torch.set_num_threads(count)


def openmp_launcher() -> int:
    """The address of `GOMP_parallel(function, data, threads, flags)` in torch's runtime, or 0 to use the pool."""
    torch = loaded_torch()
    if torch is None or _forked:
        return 0
    return _find_launcher(torch._C.__file__)


def in_parallel(function: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
    """Run the first job on this thread and the others on the pool, and return their results."""
    try:
        futures = [_pool.submit(function, job) for job in jobs[1:]]
    except RuntimeError:
        if threading.main_thread().is_alive():
            raise
        return [function(job) for job in jobs]  # the pool has closed, as Python is exiting
    try:
        first_result = function(jobs[0])
    finally:
        wait(futures)
    return [first_result, *(future.result() for future in futures)]


def for_blocks(function: Callable[[slice], _Result], length: int, numbers: int) -> list[_Result]:
    """Call a NumPy function on slices of an axis, for arrays of so many `numbers`, and return the results in order.

    The threads share the slices, and each is small enough to stay in the cache from one operation to the next.
    """
    count = min(numbers // _NUMBERS_IN_BLOCK, length)
    if count <= 1:
        return [function(slice(0, length))]
    blocks = [slice(length * block // count, length * (block + 1) // count) for block in range(count)]
    threads = min(thread_count(), count)
    shares = [blocks[count * thread // threads : count * (thread + 1) // threads] for thread in range(threads)]

    def run_share(share: list[slice]) -> list[_Result]:
        return [function(block) for block in share]

    results_by_thread = in_parallel(run_share, shares)
    return list(chain.from_iterable(results_by_thread))


def run_in_background(function: Callable[..., None], *arguments: object) -> None:
    """Start a call that nothing depends on. It is dropped if the pool has closed, as it does when Python exits."""
    with suppress(RuntimeError):
        _pool.submit(function, *arguments)


def avoid_lost_threads() -> None:
    """Keep torch to one thread in a forked process, as its DataLoader does, or its next operation would never return.

    This is for callers that use torch only through densefield, and so cannot be expected to know.
    """
    torch = loaded_torch()
    if _forked and torch is not None and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


def loaded_torch() -> ModuleType | None:
    """Torch, if the program has imported it. It is looked up on every call, as the import may come at any time."""
    torch = sys.modules.get("torch")
    if hasattr(torch, "get_num_threads"):  # which it lacks while another thread is starting to import it
        return torch
    return None


@cache
def _default_thread_count() -> int:
    """The cores that this process may use, or OMP_NUM_THREADS if that is fewer."""
    cores = core_count()
    # The variable may list a count for each level of nesting.
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), cores)
    return cores


@cache
def _find_launcher(library: str) -> int:
    launcher = getattr(ctypes.CDLL(library), "GOMP_parallel", 0)
    return ctypes.cast(launcher, ctypes.c_void_p).value or 0


def _was_forked() -> bool:
    """Whether a fork came before this module was loaded. Linux flags a process until it starts a new program."""
    status = Path("/proc/self/stat")
    if not status.exists():
        return False
    fields_after_name = status.read_bytes().rpartition(b")")[2].split()
    flags = int(fields_after_name[6])
    return bool(flags & _FORKED_FLAG)


def _start_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="densefield")


def _forget_threads() -> None:
    """A forked child has none of its parent's threads. A pool can start again, but OpenMP would wait for ever."""
    global _forked, _pool
    _forked = True
    _pool = _start_pool()


_own = threading.local()
_forked = _was_forked()
_pool = _start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
