"""Recognise image files by name and hand each to its format."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from densefield.images.atomic import atomic_write
from densefield.images.image import Image
from densefield.images.nifti import read_nifti, write_nifti


class _Format(NamedTuple):
    read: Callable[[Path], Image]
    write: Callable[[Path, Image], None]


_NIFTI = _Format(read_nifti, write_nifti)
_FORMATS = {".nii": _NIFTI, ".nii.gz": _NIFTI}
SUFFIXES = tuple(_FORMATS)


def split_name(path: str | Path) -> tuple[str, str]:
    """Return the case name and the suffix as spelled: `a.1.NII.gz` gives `("a.1", ".NII.gz")`."""
    path = Path(path)
    for suffix in SUFFIXES:
        if path.name.lower().endswith(suffix):
            return path.name[: -len(suffix)], path.name[-len(suffix) :]
    return path.stem, path.suffix


def is_image(path: str | Path) -> bool:
    """Tell from the name alone whether this is an image; hidden files, such as macOS's `._*`, are not."""
    return not Path(path).name.startswith(".") and split_name(path)[1].lower() in _FORMATS


def read_image(path: str | Path) -> Image:
    """Read a 2D or 3D image in the file's own orientation, with its intensity scaling applied."""
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder, but an image file was expected. Name a file inside it.")
    return _format_of(path).read(path)


def write_image(path: str | Path, image: Image) -> None:
    """Write `image` in the format that the suffix names. An existing file is replaced in one step."""
    path = Path(path)
    write = _format_of(path).write
    if image.data.dtype.kind not in "biuf":
        raise ValueError(f"cannot write {path}: the voxels are {image.data.dtype}, not real numbers.")
    with atomic_write(path) as temporary:
        write(temporary, image)


def _format_of(path: Path) -> _Format:
    suffix = split_name(path)[1].lower()
    if suffix not in _FORMATS:
        raise ValueError(f"{path} is not in a supported format. Use one of: {', '.join(SUFFIXES)}.")
    return _FORMATS[suffix]
