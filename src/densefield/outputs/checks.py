"""Find out before any work whether the results can be written without destroying anything, and lock their folder."""

import os
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from densefield.images.files import source_files
from densefield.images.names import ZARR, suffix_of

_LOCK_FILE = ".densefield-lock"


def unused_folder(name: str) -> Path:
    """`name`, or else `name-2`, `name-3` and so on."""
    folder = Path(name)
    number = 1
    while folder.exists():
        number += 1
        folder = Path(f"{name}-{number}")
    return folder


def check_outputs(
    outputs: Iterable[Path], *, inputs: Iterable[Path], overwrite: bool, own: Container[Path] = ()
) -> None:
    """Refuse output files that would replace an input, each other or, without `overwrite`, anything at all.

    Their folders need not exist, but it must be possible to create them. Nothing is written.
    `own` are those that the job being resumed has written.
    """
    files = list(outputs)
    for folder in dict.fromkeys(file.parent for file in files):
        _check_folder(folder)
    _check_distinct(files)
    existing = [file for file in files if os.path.lexists(file) or os.path.lexists(os.path.realpath(file))]
    _check_not_inputs(existing, inputs)
    for file in existing:
        if file.is_dir() and suffix_of(file) not in ZARR:
            raise FileExistsError(
                f"{file} is a folder, but a file must be written there. Move it, or choose another --out."
            )
    existing = [file for file in existing if file not in own]
    if existing and not overwrite:
        others = ""
        if len(existing) == 2:
            others = f" (as does {existing[1].name})"
        elif len(existing) > 2:
            others = f" (as do {len(existing) - 1} more of the outputs)"
        raise FileExistsError(
            f"{existing[0]} already exists{others}. Pass --overwrite to replace, or choose another --out."
        )


def check_resumable(
    record: Path, outputs: Iterable[Path], what: str, *, inputs: Iterable[Path], resume: bool, overwrite: bool
) -> None:
    """As `check_outputs`, for a run or search that can go on from its `record`."""
    if resume and overwrite:
        raise ValueError(f"--resume goes on with a {what} and --overwrite replaces it: choose one.")
    if record.exists() and not (resume or overwrite):
        raise FileExistsError(
            f"{record.parent} already holds a {what}. Pass --resume to go on with it or --overwrite to replace it, "
            "or choose another --out."
        )
    check_outputs(outputs, inputs=inputs, overwrite=overwrite or record.exists())


def check_not_among_inputs(out: Path, inputs: Iterable[Path], given: Iterable[Path] = ()) -> None:
    """Refuse an output folder that holds inputs. `given` are further folders that a later command would read whole."""
    paths = set(given)
    for path in inputs:
        paths.update((path, path.parent))
    folders = filter(os.path.isdir, paths)  # Path's own test raises in a closed folder
    if out.exists() and any(out.samefile(folder) for folder in folders):
        raise ValueError(f"{out} holds inputs, and label maps there would pass for more. Choose another --out.")


def _check_folder(folder: Path) -> None:
    nearest = folder.absolute()
    while not os.path.lexists(nearest) and nearest != nearest.parent:
        nearest = nearest.parent
    if not nearest.is_dir():
        raise FileExistsError(
            f"{nearest} is a file, but the outputs need a folder there. Move it, or choose another --out."
        )
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ValueError(f"{nearest} is not writable. Change its permissions, or choose another --out.")


def _check_distinct(files: Iterable[Path]) -> None:
    seen: set[str] = set()
    for file in files:
        target = os.path.realpath(file)
        if target in seen:
            raise ValueError(
                f"Two results would both be written to {file}. Give their inputs different names, "
                "or process them into separate folders."
            )
        seen.add(target)


def _check_not_inputs(files: Collection[Path], inputs: Iterable[Path]) -> None:
    if not files:
        return
    sources = {}
    for path in inputs:
        for input_file in source_files(path):
            sources[_identity(input_file)] = input_file
    if any(file.is_dir() for file in files):  # a Zarr store goes with all that it holds
        for input_file in list(sources.values()):
            for folder in input_file.resolve().parents:
                sources[_identity(folder)] = input_file
    for file in files:
        source = sources.get(_identity(file))
        if source is not None:
            raise ValueError(
                f"Writing {file} would destroy the input {source}. Inputs are never replaced, "
                "even with --overwrite: choose another --out."
            )


def _identity(path: Path) -> tuple[int, int] | str:
    """What two names of one file share, through links and on file systems that ignore case."""
    # `new/../scan.nii` does not exist until `new` is created, but its real path does.
    real = os.path.realpath(path)
    try:
        status = Path(real).stat()
    except OSError:
        return real
    if status.st_ino == 0:  # as some network file systems number every file
        return real
    return status.st_dev, status.st_ino


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a folder for one command at a time. It is made if need be, and goes again if the block leaves it empty.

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
