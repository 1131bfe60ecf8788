"""How a function becomes a cached kernel, and how their jobs are shared between threads.

Each thread starts on its own share of the jobs, whose memory is mostly still in its cache from the last kernel,
and then helps with the others'. No two jobs write to one place, so timing never changes a result.
"""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from densefield.engine import keys, pair_sample, threads
from densefield.engine.kernels.compiling import compile_cached, inlined
from densefield.engine.kernels.helpers import mailbox_address, run_with_helpers
from densefield.engine.kernels.vectors import I32, I64, Emitter, typed

# Numba's cache notices a change only in a kernel's own file, and would miss one in what the kernel inlines.
_SOURCE_FILES = [*sorted(Path(__file__).parent.glob("*.py")), *map(Path, (keys.__file__, pair_sample.__file__))]
_SOURCE_DIGEST = hashlib.sha256(b"".join(file.read_bytes() for file in _SOURCE_FILES)).hexdigest()

# The fields of a team, the int64 array that one call's threads share. From `_TAKEN` on, it counts the jobs
# that have been taken from each share.
_LAUNCHER, _MAILBOX, _THREADS, _JOBS, _SHARES, _NEXT_THREAD, _TAKEN = range(7)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Turn `function(job, thread, *arguments)` into `kernel(jobs, *arguments, max_threads=None)`, which runs every job.

    It is compiled on first use and cached on disk. It runs without the GIL, and may neither allocate nor raise.
    A caller that gives each thread a row of scratch memory passes the number of rows as `max_threads`.
    """
    source_digest = _SOURCE_DIGEST

    def entry(team: Any, *arguments: Any) -> None:
        if source_digest:  # a closure's contents are part of the cache's key
            _claim_jobs(_work, team, arguments)  # type: ignore[name-defined]  # noqa: F821

    # The function comes in as a global, since its pickle would make a new key in each process.
    # The entry takes the function's name, file and line, which is what the cache files go by.
    original = function.__code__
    code = entry.__code__.replace(co_filename=original.co_filename, co_firstlineno=original.co_firstlineno)
    scope = {"__name__": function.__module__, "_claim_jobs": _claim_jobs, "_work": inlined(function)}
    renamed_entry = FunctionType(code, scope, function.__name__, closure=entry.__closure__)
    renamed_entry.__qualname__ = f"{function.__qualname__}_jobs"
    compiled = compile_cached(renamed_entry)

    def run(jobs: int, *arguments: Any, max_threads: int | None = None) -> None:
        run_jobs(compiled, jobs, arguments, max_threads)

    return run


def run_jobs(compiled: Callable[..., None], jobs: int, arguments: tuple[Any, ...], max_threads: int | None) -> None:
    thread_count = 1
    if jobs > 1:
        thread_count = threads.thread_count()
    shares = min(jobs, thread_count)
    # The count may have risen since the scratch memory was made, if another thread has imported torch.
    if max_threads is not None:
        shares = min(shares, max_threads)
    launcher = mailbox = 0
    if shares > 1:
        launcher = threads.openmp_launcher()
        if not launcher:
            mailbox = mailbox_address(helpers=shares - 1)

    # OpenMP gets all its threads even for fewer jobs: a smaller team would end the others, only to start them again.
    compiled(_new_team(launcher, mailbox, thread_count, jobs, shares).copy(), *arguments)


@lru_cache(maxsize=256)
def _new_team(launcher: int, mailbox: int, thread_count: int, jobs: int, shares: int) -> np.ndarray:
    """To copy this is faster than to make it, which counts on a small image."""
    return np.array([launcher, mailbox, thread_count, jobs, shares, 0] + [0] * shares, np.int64)


@intrinsic
def _claim_jobs(typing: Any, work: Any, team: Any, arguments: Any) -> Any:
    """Call `work(job, thread, *arguments)` until the team has no jobs left, on the team's threads."""
    signature = work.get_call_type(typing, (types.int64, types.int64, *arguments), {})
    compiled = work.dispatcher.overloads[signature.args]

    def emit(code: Emitter) -> None:
        builder = code.builder
        code.context.add_linking_libs([compiled.library])
        fields = code.context.make_array(team)(code.context, builder, code.values[1]).data
        packed = cgutils.make_anonymous_struct(builder, [fields, code.values[2]])
        worker = _define_worker(code, packed.type, compiled, signature)
        shared = builder.bitcast(cgutils.alloca_once_value(builder, packed), cgutils.voidptr_t)
        launcher = _read_field(builder, fields, _LAUNCHER)
        thread_count = _read_field(builder, fields, _THREADS)
        with builder.if_else(cgutils.is_null(builder, launcher)) as (without_launcher, with_launcher):
            with without_launcher:
                _call_without_openmp(code, fields, worker, shared)
            with with_launcher:
                launcher_type = ir.FunctionType(ir.VoidType(), [worker.type, cgutils.voidptr_t, I32, I32])
                operands = [worker, shared, builder.trunc(thread_count, I32), I32(0)]
                builder.call(builder.inttoptr(launcher, launcher_type.as_pointer()), operands)

    return typed(types.void, (work, team, arguments), emit)


def _call_without_openmp(code: Emitter, fields: Any, worker: Any, shared: Any) -> None:
    """Call `worker(shared)` on this thread, and on the helpers if the team has a mailbox."""
    builder = code.builder
    mailbox = builder.inttoptr(_read_field(builder, fields, _MAILBOX), I64.as_pointer())
    with builder.if_else(cgutils.is_null(builder, mailbox)) as (alone, with_helpers):
        with alone:
            builder.call(worker, [shared])
        with with_helpers:
            seats = builder.sub(_read_field(builder, fields, _SHARES), I64(1))
            operands = [mailbox, builder.ptrtoint(worker, I64), builder.ptrtoint(shared, I64), seats]
            signature = types.void(types.CPointer(types.int64), types.int64, types.int64, types.int64)
            code.context.compile_internal(builder, run_with_helpers, signature, operands)


def _define_worker(code: Emitter, packed_type: Any, compiled: Any, signature: Any) -> Any:
    """Define the function that each thread runs. It takes a pointer to the team and the kernel's arguments."""
    module = code.builder.module
    worker_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
    worker = ir.Function(module, worker_type, module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    packed = builder.load(builder.bitcast(worker.args[0], packed_type.as_pointer()))
    fields, arguments = cgutils.unpack_tuple(builder, packed)
    jobs = _read_field(builder, fields, _JOBS)
    shares = _read_field(builder, fields, _SHARES)

    def take_next(field: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(fields, [field]), I64(1), "monotonic")

    thread = take_next(I64(_NEXT_THREAD))
    with builder.if_then(builder.icmp_signed("<", thread, shares)), cgutils.for_range(builder, shares) as turn:
        share = builder.urem(builder.add(thread, turn.index), shares)
        start = builder.udiv(builder.mul(share, jobs), shares)
        stop = builder.udiv(builder.mul(builder.add(share, I64(1)), jobs), shares)
        claim = worker.append_basic_block()
        run = worker.append_basic_block()
        done = worker.append_basic_block()
        builder.branch(claim)

        builder.position_at_end(claim)
        job = builder.add(start, take_next(builder.add(share, I64(_TAKEN))))
        builder.cbranch(builder.icmp_signed("<", job, stop), run, done)

        builder.position_at_end(run)
        operands = [job, thread, *cgutils.unpack_tuple(builder, arguments)]
        code.context.call_internal_no_propagate(builder, compiled.fndesc, signature, operands)
        builder.branch(claim)

        builder.position_at_end(done)
    builder.ret_void()
    worker.attributes.add("noinline")
    worker.attributes.add("optsize")
    return worker


def _read_field(builder: Any, fields: Any, field: int) -> Any:
    return builder.load(builder.gep(fields, [I64(field)]))
