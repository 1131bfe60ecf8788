"""Write a file so that it appears whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_NAME_KEPT = 60  # characters of up to four bytes, since a name may have 255
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_write(path: str | Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a hidden path to write to, and rename it to `path` if the block succeeds.

    The hidden name ends with the real one, so writers that choose a format by suffix still work. It lies beside
    `path`, or in `scratch`, which must be on the same file system.
    """
    path = Path(path)
    with _hidden_twin(path, scratch) as temporary, reported_as(path, temporary):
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
        temporaries = {path: stack.enter_context(_hidden_twin(path)) for path in writers}
        for path, temporary in temporaries.items():
            with reported_as(path, temporary):
                writers[path](temporary)
                _flush(temporary)
        if others:
            header.unlink(missing_ok=True)
        for path in (*others, header):
            with reported_as(path, temporaries[path]):
                temporaries[path].replace(path)


def check_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}. Create it first.")


def check_not_folder(path: Path) -> None:
    if path.is_dir():
        raise FileExistsError(f"cannot write {path}: it is a folder. Choose another name.")


def hidden_name(path: Path, scratch: Path | None = None) -> Path:
    """An unused path in `scratch`, or else beside `path`, whose folder must exist."""
    check_folder(path)
    # Not tempfile: its files are private to their owner, whatever the umask says.
    return (scratch or path.parent) / f".{secrets.token_hex(4)}-{path.name[-_NAME_KEPT:]}"


@contextmanager
def _hidden_twin(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    check_not_folder(path)
    temporary = hidden_name(path, scratch)
    try:
        yield temporary
    finally:
        with suppress(OSError):  # a read-only disk refuses this too, which would hide the first error
            temporary.unlink()


@contextmanager
def reported_as(path: Path, temporary: Path) -> Iterator[None]:
    """A failed write names the hidden file, which the user never asked for, or no file at all."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and temporary.name not in str(error.filename):
            raise
        reason = os.strerror(error.errno) if error.errno else str(error).replace(temporary.name, path.name)
        advice = " Free some space, or write to another disk." if error.errno in _NO_ROOM else ""
        named = type(error)(f"cannot write {path}: {reason.rstrip('.')}.{advice}")
        named.errno = error.errno
        raise named from error


def _flush(path: Path) -> None:
    with path.open("rb+") as written:
        os.fsync(written.fileno())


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
