"""Write a folder so that it appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path


def write_folder(path: Path, files: Iterable[tuple[str, bytes]]) -> None:
    """Write `files`, named relative to `path`, in place of whatever is there: the caller checks that it may go."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}. Create it first.")
    hidden = path.with_name(f".{secrets.token_hex(4)}-{path.name}")
    new, old = hidden / "new", hidden / "old"
    try:
        for name, contents in files:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            with (new / name).open("wb") as stream:
                stream.write(contents)
                stream.flush()
                os.fsync(stream.fileno())
        # No system renames a folder onto one that has contents.
        if os.path.lexists(path):
            path.rename(old)
        new.rename(path)
    finally:
        if os.path.lexists(old) and not os.path.lexists(path):
            old.rename(path)
        shutil.rmtree(hidden, ignore_errors=True)
