"""Keep two commands from writing the same results at once.

The system frees the locks of a killed process, and the files that stay behind stop nobody.
"""

import json
import secrets
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

_FOLDER_LOCK = ".densefield-lock"
_CLAIMS_LOCK = ".densefield-claims"
_TURN_LOCK = ".densefield-turn"
_CLAIM = ".densefield-claim-"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a folder for one command at a time."""
    with _made(folder), ExitStack() as stack:
        try:
            stack.enter_context(_holding(folder / _FOLDER_LOCK))
        except Timeout as error:
            raise FileExistsError(
                f"Another command is writing to {folder}. Wait for it, stop it, or choose another --out."
            ) from error
        yield


@contextmanager
def claimed(folder: Path, names: Collection[str], source: str | None = None) -> Iterator[None]:
    """Keep the results of these names for this command. Others may write other results to the folder meanwhile,
    unless those come from another `source`.

    A claim is a list of the names, and a lock that shows that its command is still running.
    """
    lock_file = folder / f"{_CLAIM}{secrets.token_hex(4)}"
    list_file = lock_file.with_suffix(".json")
    with _made(folder), ExitStack() as stack:
        with _holding(folder / _CLAIMS_LOCK, waits=True):
            for claim in _live_claims(folder):
                taken = set(claim["names"])
                if source is None or claim["source"] in (None, source):
                    taken &= set(names)
                if taken:
                    raise FileExistsError(
                        f"Another command is making {folder / min(taken)}. Wait for it, stop it, or choose another "
                        "--out."
                    )
            stack.enter_context(_holding(lock_file))
            stack.callback(list_file.unlink, missing_ok=True)
            list_file.write_text(json.dumps({"names": list(names), "source": source}), encoding="ascii")
        yield


@contextmanager
def in_turn(folder: Path) -> Iterator[None]:
    """Wait until no other command is in such a block, for the files that all commands of a folder write."""
    with _holding(folder / _TURN_LOCK, waits=True):
        yield


def _live_claims(folder: Path) -> list[dict[str, Any]]:
    """The claims of running commands. Those of killed ones are removed."""
    claims = []
    for list_file in folder.glob(f"{_CLAIM}*.json"):
        try:
            with _holding(list_file.with_suffix("")):
                list_file.unlink(missing_ok=True)
        except Timeout:
            with suppress(FileNotFoundError):  # its command is just ending
                claims.append(json.loads(list_file.read_bytes()))
    return claims


@contextmanager
def _holding(path: Path, *, waits: bool = False) -> Iterator[None]:
    """Hold a lock, whose file exists only meanwhile. Unless it `waits`, one that is taken raises Timeout."""
    lock = FileLock(path, blocking=waits)
    lock.acquire()
    try:
        yield
    finally:
        # Once released, the file may be another command's lock. Windows refuses, but deletes it on release.
        with suppress(OSError):
            path.unlink()
        lock.release()


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """Make a folder if need be, which goes again if the block leaves it empty."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in created:
                path.rmdir()
