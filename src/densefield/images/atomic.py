"""Write files and folders so that they appear whole or not at all.

Each is written under a hidden name and then renamed. A killed process can leave the hidden one behind.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# A temporary name ends with this many characters of the real one. Each takes up to 4 bytes, and a name may have 255.
_NAME_CHARACTERS = 60
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_write(path: str | Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a hidden path to write to, and rename it to `path` if the block succeeds.

    The hidden name ends with the real one, so writers that choose a format by suffix still work. It lies beside
    `path`, or in `scratch`, which must be on the same file system.
    """
    path = Path(path)
    with _temporary_file(path, scratch) as temporary, _errors_naming(path, temporary):
        yield temporary
        _flush(temporary)
        temporary.replace(path)


def write_together(writers: Mapping[Path, Callable[[Path], object]]) -> None:
    """Write a header, which comes first, and the files that it describes. Each writer is given a hidden path.

    Several files cannot be renamed in one step. So the header is absent while the others change, and is never
    seen beside voxels that are not its own.
    """
    header, *others = writers
    with ExitStack() as stack:
        temporaries = {path: stack.enter_context(_temporary_file(path)) for path in writers}
        for path, temporary in temporaries.items():
            with _errors_naming(path, temporary):
                writers[path](temporary)
                _flush(temporary)
        if others:
            header.unlink(missing_ok=True)
        for path in (*others, header):
            with _errors_naming(path, temporaries[path]):
                temporaries[path].replace(path)


def write_folder(path: Path, files: Iterable[tuple[str, bytes]], scratch: Path | None = None) -> None:
    """Write a folder of `files`, which are named relative to `path`.

    Whatever is at `path` is replaced, so the caller must check that it may go.
    """
    temporary = _temporary_path(path, scratch)
    new = temporary / "new"
    old = temporary / "old"
    try:
        with _errors_naming(path, temporary):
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
        shutil.rmtree(temporary, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Remove a folder, so that no half of it is ever seen. If `path` is a link, only the link is removed."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path.rename(_temporary_path(path)))


def check_folder(path: Path) -> None:
    """Refuse to write `path` if the folder that should hold it does not exist."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}. Create it first.")


def check_not_folder(path: Path) -> None:
    if path.is_dir():
        raise FileExistsError(f"cannot write {path}: it is a folder. Choose another name.")


def _temporary_path(path: Path, scratch: Path | None = None) -> Path:
    """Return an unused, hidden path in `scratch`, or else beside `path`."""
    check_folder(path)
    # Not tempfile: its files are private to their owner, whatever the umask says.
    return (scratch or path.parent) / f".{secrets.token_hex(4)}-{path.name[-_NAME_CHARACTERS:]}"


@contextmanager
def _temporary_file(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    check_not_folder(path)
    temporary = _temporary_path(path, scratch)
    try:
        yield temporary
    finally:
        with suppress(OSError):  # a read-only disk refuses this too, which would hide the first error
            temporary.unlink()


@contextmanager
def _errors_naming(path: Path, temporary: Path) -> Iterator[None]:
    """Make a failed write name `path`. It would name the hidden file, which the user never asked for, or no file."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and temporary.name not in str(error.filename):
            raise
        reason = str(error).replace(temporary.name, path.name)
        if error.errno:
            reason = os.strerror(error.errno)
        message = f"cannot write {path}: {reason.rstrip('.')}."
        if error.errno in _DISK_FULL:
            message += " Free some space, or write to another disk."
        reworded = type(error)(message)
        reworded.errno = error.errno
        raise reworded from error


def _flush(path: Path) -> None:
    with path.open("rb+") as stream:
        os.fsync(stream.fileno())
