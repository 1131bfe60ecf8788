"""The files that the cells of a table name."""

import os
import re
import unicodedata
from pathlib import Path, PureWindowsPath

from densefield.datasets.folders import is_other_format, is_volume
from densefield.images.formats.dicom import is_dicom
from densefield.images.names import is_image


def file_in(cell: str, folder: Path) -> Path:
    """Tables made on Windows have backslashes, and files copied from macOS have their accents apart."""
    typed = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111 (Path's raises on an unknown ~name)
    paths = [
        folder / spelling for spelling in (typed, *(unicodedata.normalize(form, typed) for form in ("NFC", "NFD")))
    ]
    return next((path for path in paths if os.path.lexists(path)), paths[0])


def files_in(cell: str, folder: Path) -> list[Path]:
    """One cell may list several channels."""
    parts = [cell] if os.path.lexists(file_in(cell, folder)) else re.split(r"\s*[;|]\s*", cell)
    return [file_in(part, folder) for part in parts if part]


def is_scan(path: Path) -> bool:
    """Whether a path with no image suffix is a DICOM file or a folder of slices."""
    return os.path.lexists(path) and (is_volume(path) if path.is_dir() else is_dicom(path))


def names_image(cell: str, folder: Path) -> bool:
    name = Path(PureWindowsPath(cell).name)
    return is_image(name) or is_other_format(name) or bool(re.search(r"[/\\]", cell) and is_scan(file_in(cell, folder)))
