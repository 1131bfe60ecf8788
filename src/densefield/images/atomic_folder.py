"""Write or remove a folder so that it is seen whole or not at all."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from densefield.images.atomic import hidden_name, reported_as


def write_folder(path: Path, files: Iterable[tuple[str, bytes]], scratch: Path | None = None) -> None:
    """Write `files`, named relative to `path`, in place of whatever is there: the caller checks that it may go."""
    hidden = hidden_name(path, scratch)
    new, old = hidden / "new", hidden / "old"
    try:
        with reported_as(path, hidden):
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


def remove_folder(path: Path) -> None:
    """Of a link, only the link goes."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path.rename(hidden_name(path)))
