"""Keeps an output folder for one command at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK_FILE = ".densefield-lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The folder is made if need be, and goes again if the block leaves it empty.

    The system frees the lock of a killed process, and the file that stays behind stops nobody.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise FileExistsError(
            f"Another command is writing to {folder}. Wait for it, stop it, or choose another --out."
        ) from error
    try:
        yield
    finally:
        # Once released, the file may be another command's lock. Windows refuses, but deletes it on release.
        with suppress(OSError):
            (folder / _LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):
            for path in created:
                path.rmdir()
