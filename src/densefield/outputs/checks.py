"""Find out before any work whether the results can be written without destroying anything."""

import os
from collections.abc import Collection, Container, Iterable, Sequence
from pathlib import Path

from densefield.images.files import source_files
from densefield.images.names import ZARR, suffix_of
from densefield.outputs.ledger import Ledger


def unused_folder(name: str) -> Path:
    """`name`, or else `name-2`, `name-3` and so on."""
    folder = Path(name)
    number = 1
    while folder.exists():
        number += 1
        folder = Path(f"{name}-{number}")
    return folder


def check_outputs(
    outputs: Iterable[Path],
    *,
    inputs: Iterable[Path],
    overwrite: bool,
    own: Container[Path] = (),
    ledger: Ledger | None = None,
) -> None:
    """Refuse output files that would replace an input, each other or, without `overwrite`, anything at all.

    Their folders need not exist, but it must be possible to create them. Nothing is written.

    Args:
        own: Those that the job being resumed has written.
        ledger: That of their folder. With it, `overwrite` replaces only what densefield wrote there. It is left out
            where the user has named the file itself, or where something else shows the folder to be densefield's.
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
    if ledger is not None:
        foreign = [file for file in existing if file not in ledger]
        if foreign:
            raise FileExistsError(
                f"{_already_exist(foreign)}, and is not as densefield wrote it, so it may be your own work. "
                "--overwrite does not replace that: move or delete it, or choose another --out."
            )
    if existing and not overwrite:
        raise FileExistsError(f"{_already_exist(existing)}. Pass --overwrite to replace, or choose another --out.")


def _already_exist(files: Sequence[Path]) -> str:
    if len(files) == 1:
        return f"{files[0]} already exists"
    if len(files) == 2:
        return f"{files[0]} already exists (as does {files[1].name})"
    return f"{files[0]} already exists (as do {len(files) - 1} more of the outputs)"


def check_resumable(
    record: Path,
    outputs: Iterable[Path],
    what: str,
    *,
    inputs: Iterable[Path],
    resume: bool,
    overwrite: bool,
    is_own: bool = False,
) -> None:
    """As `check_outputs`, for a run or search that can go on from its `record`.

    The record shows that the outputs in its folder are densefield's. `is_own` says that something else does.
    """
    if resume and overwrite:
        raise ValueError(f"--resume goes on with a {what} and --overwrite replaces it: choose one.")
    if record.exists() and not (resume or overwrite):
        raise FileExistsError(
            f"{record.parent} already holds a {what}. Pass --resume to go on with it or --overwrite to replace it, "
            "or choose another --out."
        )
    ledger = None
    if not record.exists() and not is_own:
        ledger = Ledger(record.parent)
    check_outputs(outputs, inputs=inputs, overwrite=overwrite or record.exists(), ledger=ledger)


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
