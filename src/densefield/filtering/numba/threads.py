"""Shares a kernel's jobs between torch's own threads.

After each operation torch's OpenMP threads spin for a while, and would take the cores from any others. Where
its runtime cannot be reached, as on Windows, a plain thread pool does the work. Numba's own `parallel=True`
changes torch's thread count and kills forked DataLoader workers.

Each thread starts on its own share of the jobs, whose memory is mostly still in its cache from the last kernel,
and then helps with the others'. No two jobs write to one place, so timing never changes a result.
"""

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from densefield.filtering.numba.memory import aligned_zeros
from densefield.filtering.numba.vectors import Emitter, typed

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

# The fields of a team, the int64 array that one call's threads share. The last is one count for each share of jobs.
_LAUNCHER, _THREADS, _JOBS, _NEXT_THREAD, _TAKEN = range(5)
# Between two threads' scratch memory, as a core fetches lines beyond those that it uses.
_GAP_IN_BYTES = 4096
_FORKED_FLAG = 0x40  # PF_FORKNOEXEC


def scratch_for(jobs: int, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """A row of zeros for each thread that may take one of these jobs, with room for an array of `shape`."""
    itemsize = np.dtype(dtype).itemsize
    length = (math.prod(shape) * itemsize + _GAP_IN_BYTES) // 64 * 64 // itemsize
    return aligned_zeros((min(jobs, torch.get_num_threads()), length), dtype)


def run_jobs(compiled: Callable[..., None], jobs: int, arguments: tuple[Any, ...]) -> None:
    threads = torch.get_num_threads() if jobs > 1 else 1
    # OpenMP gets all its threads even for fewer jobs: a smaller team would end the others, only to start them again.
    team = np.array([_openmp if threads > 1 else 0, threads, jobs, 0, *[0] * threads], np.int64)
    if threads > 1 and not _openmp:
        in_parallel(lambda _: compiled(team, *arguments), range(min(threads, jobs)))
    else:
        compiled(team, *arguments)


def in_parallel(function: Callable[[_Job], _Result], jobs: Sequence[_Job]) -> list[_Result]:
    """Run the first job on this thread and the others on the pool."""
    others = [_pool.submit(function, job) for job in jobs[1:]]
    try:
        first = function(jobs[0])
    finally:
        wait(others)
    return [first, *(future.result() for future in others)]


@intrinsic
def claim_jobs(typing: Any, work: Any, team: Any, arguments: Any) -> Any:
    """Call `work(job, thread, *arguments)` until the team has no jobs left, on its launcher's threads if it has one."""
    signature = work.get_call_type(typing, (types.int64, types.int64, *arguments), {})
    compiled = work.dispatcher.overloads[signature.args]
    i32, i64, address = ir.IntType(32), ir.IntType(64), cgutils.voidptr_t

    def define_worker(code: Emitter, packed_type: Any) -> Any:
        module = code.builder.module
        worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [address]), module.get_unique_name("worker"))
        worker.linkage = "internal"
        builder = ir.IRBuilder(worker.append_basic_block())
        packed = builder.load(builder.bitcast(worker.args[0], packed_type.as_pointer()))
        fields, values = cgutils.unpack_tuple(builder, packed)
        jobs, threads = (builder.load(builder.gep(fields, [i64(field)])) for field in (_JOBS, _THREADS))
        shares = builder.select(builder.icmp_signed("<", jobs, threads), jobs, threads)

        def take(field: Any) -> Any:
            return builder.atomic_rmw("add", builder.gep(fields, [field]), i64(1), "monotonic")

        thread = take(i64(_NEXT_THREAD))
        with builder.if_then(builder.icmp_signed("<", thread, shares)), cgutils.for_range(builder, shares) as turn:
            share = builder.urem(builder.add(thread, turn.index), shares)
            start, stop = (builder.udiv(builder.mul(builder.add(share, i64(end)), jobs), shares) for end in (0, 1))
            claim, run, done = (worker.append_basic_block() for _ in range(3))
            builder.branch(claim)
            builder.position_at_end(claim)
            job = builder.add(start, take(builder.add(share, i64(_TAKEN))))
            builder.cbranch(builder.icmp_signed("<", job, stop), run, done)
            builder.position_at_end(run)
            operands = [job, thread, *cgutils.unpack_tuple(builder, values)]
            code.context.call_internal_no_propagate(builder, compiled.fndesc, signature, operands)
            builder.branch(claim)
            builder.position_at_end(done)
        builder.ret_void()
        worker.attributes.add("noinline")
        worker.attributes.add("optsize")
        return worker

    def emit(code: Emitter) -> None:
        builder = code.builder
        code.context.add_linking_libs([compiled.library])
        fields = code.context.make_array(team)(code.context, builder, code.values[1]).data
        packed = cgutils.make_anonymous_struct(builder, [fields, code.values[2]])
        worker = define_worker(code, packed.type)
        shared = builder.bitcast(cgutils.alloca_once_value(builder, packed), address)
        launcher, threads = (builder.load(builder.gep(fields, [i64(field)])) for field in (_LAUNCHER, _THREADS))
        with builder.if_else(cgutils.is_null(builder, launcher)) as (alone, together):
            with alone:
                builder.call(worker, [shared])
            with together:
                launcher_type = ir.FunctionType(ir.VoidType(), [worker.type, address, i32, i32])
                operands = [worker, shared, builder.trunc(threads, i32), i32(0)]
                builder.call(builder.inttoptr(launcher, launcher_type.as_pointer()), operands)

    return typed(types.void, (work, team, arguments), emit)


def avoid_lost_threads() -> None:
    """Keep torch to one thread in a forked process, as its DataLoader does, or its next operation would never return.

    For callers that use torch only through us, and so cannot be expected to know.
    """
    if _forked and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


def _find_openmp() -> int:
    """The address of `GOMP_parallel(function, data, threads, flags)` in the runtime that torch links to, or 0."""
    launcher = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return ctypes.cast(launcher, ctypes.c_void_p).value or 0


def _was_forked() -> bool:
    """For a fork that came before this module was loaded. Linux flags a process until it starts a new program."""
    status = Path("/proc/self/stat")
    return status.exists() and bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_FLAG)


def _start_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="densefield")


def _forget_threads() -> None:
    """A forked child has none of its parent's threads. A pool can start again, but OpenMP would wait for ever."""
    global _forked, _openmp, _pool
    _forked, _openmp, _pool = True, 0, _start_pool()


_forked = _was_forked()
_openmp, _pool = 0 if _forked else _find_openmp(), _start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
