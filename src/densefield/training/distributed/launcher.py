"""Starts ranks on this machine, and sees that all of them end.

The launchers of torch and multiprocessing run the caller's script again, and leave orphans when it is killed.
Here the caller only watches, so its threads, signals and environment stay as they are.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue

from densefield.training.distributed import worker
from densefield.training.distributed.placement import Placement

# What the command sets for itself, since page faults can halve the speed of a step.
_ALLOCATOR = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**30)}

_Event = tuple[int, Exception | int]
"""A rank, and its warning, its error or its exit status."""


def launch(work: Callable[[Placement], object], count: int, threads: int, *, option: str = "--devices") -> None:
    """Call `work` in `count` new processes, which share `threads`. Their warnings and errors are raised here.

    `option` is the one with which the user chose `count`.
    """
    environment = _ALLOCATOR | dict(os.environ)
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        environment[variable] = str(max(1, threads // count))
    environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
    events: SimpleQueue[_Event] = SimpleQueue()
    processes: list[subprocess.Popen[bytes]] = []
    with ExitStack() as stack:
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="densefield-")))
        (private / worker.WORK_FILE).write_bytes(pickle.dumps(work))
        stack.callback(_stop, processes)
        for rank in range(count):
            command = [sys.executable, "-P", "-m", worker.__name__, str(private), str(rank), str(count)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
            processes.append(process)
            threading.Thread(target=_listen, args=(rank, process, events), daemon=True).start()
        _watch(events, count, option)


def _listen(rank: int, process: subprocess.Popen[bytes], events: SimpleQueue[_Event]) -> None:
    assert process.stdout is not None
    with process.stdout, suppress(EOFError):
        # Whatever Python's own start-up prints comes before the greeting.
        for line in process.stdout:
            if line.endswith(worker.GREETING):
                break
        with suppress(pickle.UnpicklingError):  # killed in mid-sentence
            while True:
                events.put((rank, pickle.load(process.stdout)))
    events.put((rank, process.wait()))


def _watch(events: SimpleQueue[_Event], count: int, option: str) -> None:
    running = count
    while running:
        rank, event = events.get()
        if isinstance(event, Warning):
            warnings.warn(event, stacklevel=4)
        elif isinstance(event, Exception):
            raise event
        elif event != 0:
            ending = f"ended with status {event}"
            if event < 0:
                ending = f"was stopped ({signal.strsignal(-event)})"
            raise ChildProcessError(
                f"Rank {rank} of {count} {ending}, so the run has stopped. If memory ran out, use fewer {option}. "
                "Add --resume to go on from the last checkpoint."
            )
        else:
            running -= 1


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    try:
        for process in processes:
            assert process.stdin is not None
            process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(worker.SECONDS_TO_STOP)
    finally:
        for process in processes:
            process.kill()
            process.wait()
