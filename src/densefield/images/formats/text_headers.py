"""The lines of a NRRD or MetaImage header, and the file beside it that may hold its voxels."""

import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from densefield.images.atomic import atomic_write, write_together


def header_line(stream: IO[bytes]) -> str | None:
    """The next line without its ending, or None at the end of the file."""
    line = stream.readline()
    return line.rstrip(b"\r\n").decode("utf-8-sig", errors="replace") if line else None


def as_text(numbers: np.ndarray, separator: str = " ") -> str:
    return separator.join(repr(float(number)).removesuffix(".0") for number in numbers.flat)


def write_with_header(path: Path, lines: list[str], voxels: bytes | memoryview, *, beside: Path | None = None) -> None:
    """The voxels follow the lines, or go to the file `beside`."""
    header = "".join(f"{line}\n" for line in lines).encode(errors="surrogateescape")
    if beside:
        write_together({path: lambda to: to.write_bytes(header), beside: lambda to: to.write_bytes(voxels)})
        return
    with atomic_write(path) as temporary, temporary.open("wb") as stream:
        stream.writelines([header, voxels])


def find_file(folder: Path, *names: str) -> Path | None:
    """The first of `names` in `folder`, in any letter case: other systems ignore it, and store accents otherwise."""

    def folded(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    for name in names:
        with suppress(OSError):  # a damaged header can name what no file system allows
            if (folder / name).is_file():
                return folder / name
        matches = [path for path in folder.iterdir() if folded(path.name) == folded(name) and path.is_file()]
        if len(matches) == 1:
            return matches[0]
    return None


def data_file(header: Path, name: str) -> Path:
    """The file that a detached header names."""
    if found := find_file(header.parent, name, name.replace("\\", "/")):
        return found
    if name.split()[:1] == ["LIST"] or ("%" in name and name.split()[-1].lstrip("-").isdigit()):
        raise ValueError(
            f"{header} keeps its voxels in several files ({name}), but one was expected. "
            "Open it in 3D Slicer or ITK-SNAP and save it as one file."
        )
    raise ValueError(
        f"{header} keeps its voxels in {name!r}, which is missing from {header.parent}. "
        "Copy that file there or, if it was renamed, correct the name in the header."
    )


def data_path(header: Path, suffix: str) -> Path:
    """Where to write the voxels of a detached header. ITK would take a % for a pattern of numbered slices."""
    return header.with_name(header.stem.replace("%", "percent") + suffix)


def data_reference(path: Path) -> str:
    """How a header names `path`. ITK takes a leading LIST or LOCAL for a keyword, and drops a leading space."""
    is_plain = path.name[0].isalnum() and not path.name.upper().startswith(("LIST", "LOCAL"))
    return path.name if is_plain else f"./{path.name}"
