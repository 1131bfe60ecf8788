"""Tell DICOM files by their content, since scanners often give them no suffix."""

import re
from collections.abc import Iterator
from pathlib import Path

from densefield.images import names
from densefield.images.guards import damaged

_PREAMBLE = 128
# Older archives leave out the preamble, and start with a tag of group 2 or 8. A standard UID soon follows.
_BARE_START = re.compile(rb"([\x02\x08]\0.\0|\0\x08\0.).*1\.2\.840\.10008\.", re.DOTALL)


def is_dicom(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        start = stream.read(1024)
    return start.startswith(b"DICM", _PREAMBLE) or bool(_BARE_START.match(start))


def holds_dicom(folder: Path) -> bool:
    return folder.is_dir() and any(
        names.suffix_of(path) in names.DICOM or is_dicom(path) for path in candidates(folder)
    )


def dicom_files(path: Path) -> list[Path]:
    """`path` itself, or the DICOM files directly in that folder."""
    files = sorted(candidates(path), key=names.natural_order) if path.is_dir() else [path]
    found = [file for file in files if is_dicom(file)]
    numbered = {_without_numbers(file) for file in found}
    for other in sorted(set(files) - set(found)):
        # An interrupted copy leaves an empty file. At either end of a series, no gap would give it away.
        if other == path or names.suffix_of(other) in names.DICOM or _without_numbers(other) in numbered:
            raise damaged(other, "it does not start with a DICOM header")
    return found


def candidates(folder: Path) -> Iterator[Path]:
    """The files whose names allow them to be DICOM images."""
    for path in folder.iterdir():
        is_index = path.stem.upper() == "DICOMDIR"
        if names.suffix_of(path) in ("", *names.DICOM) and not (is_index or names.is_hidden(path) or path.is_dir()):
            yield path


def _without_numbers(path: Path) -> str:
    return re.sub("[0-9]+", "0", path.name.casefold())
