"""Recognise image files by name and hand each to its format."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from densefield.images.atomic import atomic_write
from densefield.images.image import Image
from densefield.images.nifti import read_nifti, write_nifti
from densefield.images.photo import check_png, read_photo, write_png
from densefield.images.tiff import check_ome_tiff, is_tiff, read_tiff, write_ome_tiff, write_tiff

_NIFTI = (".nii", ".nii.gz")
_OME_TIFF = (".ome.tif", ".ome.tiff")
_TIFF = (".tif", ".tiff")
_PHOTOS = (".png", ".jpg", ".jpeg")
SUFFIXES = (*_NIFTI, *_OME_TIFF, *_TIFF, *_PHOTOS)  # the first match counts, so .ome.tif precedes .tif


class _Writer(NamedTuple):
    write: Callable[[Path, Image], None]
    # Apart from writing, so that a refusal names the real path and not the temporary one.
    check: Callable[[Path, Image], None] | None = None


_WRITERS = {
    **dict.fromkeys(_NIFTI, _Writer(write_nifti)),
    **dict.fromkeys(_OME_TIFF, _Writer(write_ome_tiff, check_ome_tiff)),
    **dict.fromkeys(_TIFF, _Writer(write_tiff)),
    ".png": _Writer(write_png, check_png),
}


def split_name(path: str | Path) -> tuple[str, str]:
    """Return the case name and the suffix as spelled: `a.1.NII.gz` gives `("a.1", ".NII.gz")`."""
    path = Path(path)
    for suffix in SUFFIXES:
        if path.name.lower().endswith(suffix):
            return path.name[: -len(suffix)], path.name[-len(suffix) :]
    return path.stem, path.suffix


def is_image(path: str | Path) -> bool:
    """Tell from the name alone whether this is an image; hidden files, such as macOS's `._*`, are not."""
    return not Path(path).name.startswith(".") and split_name(path)[1].lower() in SUFFIXES


def without_previews(paths: Sequence[Path]) -> list[Path]:
    """Among NIfTI scans, a PNG or JPEG is a picture of one and no case of its own."""
    suffixes = [split_name(path)[1].lower() for path in paths]
    has_scans = any(suffix in _NIFTI for suffix in suffixes)
    return [path for path, suffix in zip(paths, suffixes, strict=True) if not (has_scans and suffix in _PHOTOS)]


def output_suffix(source: Path, *, probabilities: bool = False) -> str:
    """Return the suffix for a result made from `source`: its own, unless that format could not hold the result."""
    suffix = split_name(source)[1]
    if suffix.lower() in _PHOTOS:
        return ".tif" if probabilities else ".png"
    return suffix


def read_image(path: str | Path) -> Image:
    """Read a 2D or 3D image: NIfTI or TIFF in the file's own orientation, or a photo upright."""
    return read_file(Path(path), as_labels=False)


def read_file(path: Path, *, as_labels: bool) -> Image:
    """With `as_labels`, palettes give their indices and lossy files are refused."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder, but an image file was expected. Name a file inside it.")
    if _known_suffix(path) in _NIFTI:
        return read_nifti(path)
    read = read_tiff if is_tiff(path) else read_photo
    return read(path, as_labels=as_labels)


def write_image(path: str | Path, image: Image) -> None:
    """Write `image` in the format that the suffix names. An existing file is replaced in one step."""
    path = Path(path)
    writer = _WRITERS.get(_known_suffix(path))
    if writer is None:
        raise ValueError(f"cannot write {path}: JPEG changes pixel values. Write a .png or .tif file instead.")
    if image.data.dtype.kind not in "biuf":
        raise ValueError(f"cannot write {path}: the voxels are {image.data.dtype}, not real numbers.")
    if writer.check:
        writer.check(path, image)
    with atomic_write(path) as temporary:
        writer.write(temporary, image)


def _known_suffix(path: Path) -> str:
    suffix = split_name(path)[1].lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is not in a supported format. Use one of: {', '.join(SUFFIXES)}.")
    return suffix
