"""Lets the pool's threads help with kernels, where there are no OpenMP threads to do so.

An inference launches about a hundred kernels, and waking a thread for each would take as long as many of them run.
So a helper stays in compiled code for a while after each kernel, as OpenMP's threads do, and watches a mailbox. The
caller posts a function there with some seats, and calls it too. It then withdraws the seats that are still free, and
waits only for the helpers that took one.
"""

import ctypes
import os
import sys
import threading
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from densefield.engine import threads
from densefield.engine.kernels.compiling import compile_cached
from densefield.engine.kernels.moves import Pointer, at
from densefield.engine.kernels.vectors import Emitter, typed

# The fields of a mailbox. `_PATIENCE` is how often a helper looks in vain before it goes away. The last two count the
# helpers that have finished the function, and those that have gone away.
_FUNCTION, _DATA, _FREE_SEATS, _PATIENCE, _FINISHED, _DEPARTED = range(6)
# On an idle core, this many looks take about a millisecond.
_LOOKS_BETWEEN_KERNELS = 2500
# A caller that has asked for helpers may be held up before it posts. The limit is for one that never does.
_LOOKS_FOR_A_PROMISED_KERNEL = 100 * _LOOKS_BETWEEN_KERNELS


def mailbox_address(helpers: int) -> int:
    """The address of the calling thread's mailbox, which at least this many helpers are watching or about to."""
    mailbox = _mailboxes.fields
    if not _watch.signatures:  # here, since an error on a helper's thread would be lost
        _watch.compile((types.int64[::1],))
    mailbox[_PATIENCE] = _LOOKS_FOR_A_PROMISED_KERNEL
    watching = _mailboxes.started - int(mailbox[_DEPARTED])
    for _ in range(helpers - watching):
        threads.run_in_background(_watch, mailbox)
        _mailboxes.started += 1
    return mailbox.ctypes.data


def run_with_helpers(mailbox: Pointer, function: int, data: int, seats: int) -> None:
    """Call the machine code `function(data)` here, and on up to `seats` helpers. Kernels compile this in."""
    mailbox[_FUNCTION] = function
    mailbox[_DATA] = data
    mailbox[_FINISHED] = 0
    _atomic_exchange(mailbox, _FREE_SEATS, seats)
    _call(function, data)
    # Helpers that came too late may have taken the count below zero.
    free_seats = max(_atomic_exchange(mailbox, _FREE_SEATS, 0), 0)
    while _atomic_load(mailbox, _FINISHED) < seats - free_seats:
        _yield_core()
    _atomic_exchange(mailbox, _PATIENCE, _LOOKS_BETWEEN_KERNELS)


@compile_cached
def _watch(fields: np.ndarray) -> None:
    """What a helper runs: take a seat whenever one is free, until none has been for a while."""
    mailbox = at(fields, 0)
    idle_looks = 0
    while idle_looks < _atomic_load(mailbox, _PATIENCE):
        if _atomic_load(mailbox, _FREE_SEATS) > 0 and _atomic_add(mailbox, _FREE_SEATS, -1) > 0:
            _call(mailbox[_FUNCTION], mailbox[_DATA])
            _atomic_add(mailbox, _FINISHED, 1)
            idle_looks = 0
        else:
            _yield_core()
            idle_looks += 1
    _atomic_add(mailbox, _DEPARTED, 1)


@intrinsic
def _atomic_load(_: Any, memory: Any, offset: Any) -> Any:
    def emit(code: Emitter) -> Any:
        return code.builder.load_atomic(code.address(), "seq_cst", align=8, typ=code.result_type)

    return typed(types.int64, (memory, offset), emit)


@intrinsic
def _atomic_add(_: Any, memory: Any, offset: Any, amount: Any) -> Any:
    """Returns the earlier value, as `_atomic_exchange` does."""

    def emit(code: Emitter) -> Any:
        return code.builder.atomic_rmw("add", code.address(), code.integer(2), "seq_cst")

    return typed(types.int64, (memory, offset, amount), emit)


@intrinsic
def _atomic_exchange(_: Any, memory: Any, offset: Any, value: Any) -> Any:
    def emit(code: Emitter) -> Any:
        return code.builder.atomic_rmw("xchg", code.address(), code.integer(2), "seq_cst")

    return typed(types.int64, (memory, offset, value), emit)


@intrinsic
def _call(_: Any, function: Any, data: Any) -> Any:
    """Call `void function(void *data)`, given both addresses as integers."""

    def emit(code: Emitter) -> None:
        builder = code.builder
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        callee = builder.inttoptr(code.integer(0), function_type.as_pointer())
        builder.call(callee, [builder.inttoptr(code.integer(1), cgutils.voidptr_t)])

    return typed(types.void, (function, data), emit)


def _declare_yield() -> Any:
    """The system call that lets another thread have this core, so that waiting costs other programs little."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    # By name, since a cached kernel cannot hold an address.
    binding.add_symbol("densefield_yield", ctypes.cast(function, ctypes.c_void_p).value)
    return types.ExternalFunction("densefield_yield", types.int32())


class _Mailboxes(threading.local):
    """Each calling thread has a mailbox of its own, and counts the helpers that it has started."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.fields = np.zeros(_DEPARTED + 1, np.int64)
        self.started = 0


_yield_core = _declare_yield()
_mailboxes = _Mailboxes()
if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's helpers
    os.register_at_fork(after_in_child=_mailboxes.reset)
