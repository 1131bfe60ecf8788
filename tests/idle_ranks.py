"""Work for the launcher that imports no torch, so that ranks start at once."""

import os
import time
import warnings

from densefield.training.distributed.errors import LostContactError


def wait(folder, placement):
    try:
        (folder / f"{placement.rank}.pid").write_text(f"{os.getpid()} {placement.meeting_file.parent}\n")
        time.sleep(600)
    finally:
        (folder / f"{placement.rank}.tidied").touch()


def tell_threads(placement):
    print("noise on standard output")
    warnings.warn(f"rank {placement.rank} has {os.environ['OMP_NUM_THREADS']} threads", stacklevel=1)


def fail_second(placement):
    if placement.rank == 0:
        raise LostContactError("only a symptom")
    time.sleep(0.2)
    raise PermissionError("the real cause")
