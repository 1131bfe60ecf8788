"""Takes the folder for one comparison at a time, and clears only what a comparison has put there."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from densefield.comparison.plan import WORK_FOLDER
from densefield.comparison.state import RECORD_FILE
from densefield.images.atomic import remove_folder
from densefield.outputs.checks import check_not_among_inputs, check_resumable, locked
from densefield.reports.pages import PAGE_FILE

RESULT_FILES = ("results.csv", "tests.csv", "pooled.csv", "cases.csv", "results.md", "summary.json", PAGE_FILE)


def check_folder(folder: Path, inputs: Iterable[Path], *, resume: bool, overwrite: bool) -> None:
    inputs, outputs = list(inputs), (folder / name for name in (RECORD_FILE, *RESULT_FILES))
    check_resumable(folder / RECORD_FILE, outputs, "comparison", inputs=inputs, resume=resume, overwrite=overwrite)
    check_not_among_inputs(folder, [path for path in inputs if not path.is_dir()])
    own = _own_folders(folder)
    if own and not (folder / RECORD_FILE).exists():
        raise FileExistsError(f"{own[0]} is in the way, and is no comparison's. Move it, or choose another --out.")
    real = {Path(os.path.realpath(path)) for path in own}
    for path in inputs if real else ():
        if not real.isdisjoint((where := Path(os.path.realpath(path)), *where.parents)):
            raise ValueError(f"The input {path} lies in a folder that the comparison rewrites. Copy it elsewhere.")


@contextmanager
def taken(folder: Path) -> Iterator[None]:
    """Locked, and with an empty work folder."""
    with locked(folder):
        shutil.rmtree(folder / WORK_FOLDER, ignore_errors=True)
        (folder / WORK_FOLDER).mkdir()
        try:
            yield
        finally:
            shutil.rmtree(folder / WORK_FOLDER, ignore_errors=True)


def clear(folder: Path, *, splits_too: bool) -> None:
    """Earlier tables would pass for those of the arms that are about to run."""
    for name in RESULT_FILES:
        (folder / name).unlink(missing_ok=True)
    for path in _own_folders(folder) if splits_too else ():
        remove_folder(path)


def _own_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("split-*") if re.fullmatch(r"split-[1-9]\d*", path.name))
