"""A rank that the launcher started. It reports on standard output, and stops when standard input closes.

The system closes that pipe however the launcher dies. Nothing slow is imported here, so the watch begins at once.
"""

import _thread
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from densefield.training.distributed.errors import LostContactError, ReportedElsewhereError, portable
from densefield.training.distributed.placement import Placement

WORK_FILE = "work"
GREETING = b"densefield rank\n"
SECONDS_TO_STOP = 3


def _main(private: Path, rank: int, count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher too, which answers for all
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    reports = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    abandoned = threading.Event()
    status = 128 + signal.SIGTERM
    try:
        threading.Thread(target=_stop_with_launcher, args=(private, abandoned), daemon=True).start()
        reports.write(GREETING)
        _work(private, rank, count, reports)
        status = 0
    finally:
        if abandoned.is_set():
            shutil.rmtree(private, ignore_errors=True)
        # An orderly exit can wait for ever on a rank that has gone.
        os._exit(status)


def _work(private: Path, rank: int, count: int, reports: BinaryIO) -> None:
    def report(event: Exception) -> None:
        with suppress(BrokenPipeError):
            reports.write(pickle.dumps(event))

    def report_warning(message: Warning | str, *_: object, **__: object) -> None:
        if rank == 0:
            report(UserWarning(str(message)))

    warnings.showwarning = report_warning
    placement = Placement(
        launcher="densefield",
        rank=rank,
        count=count,
        local_rank=rank,
        on_one_machine=True,
        meeting_file=private / "meeting",
    )
    try:
        work = pickle.loads((private / WORK_FILE).read_bytes())
        work(placement)
    except Exception as error:
        if isinstance(error, LostContactError | ReportedElsewhereError):
            time.sleep(2 * SECONDS_TO_STOP)  # the launcher is about to learn the real cause
        report(portable(error, rank))


def _stop_with_launcher(private: Path, abandoned: threading.Event) -> None:
    """Stop this rank when the launcher goes. An exception is tried first, as it removes half-written files."""
    os.read(0, 1)
    abandoned.set()
    if sys.platform == "win32":
        _thread.interrupt_main(signal.SIGTERM)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)  # this also ends a sleep
    time.sleep(SECONDS_TO_STOP)
    shutil.rmtree(private, ignore_errors=True)
    os._exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), rank=int(sys.argv[2]), count=int(sys.argv[3]))
