"""What a file's name says: its case and its format.

The suffixes are listed here, and not beside the readers in `files.py`, because the readers of folders need them too.
"""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

NIFTI = (".nii", ".nii.gz")
ANALYZE = (".hdr", ".img", ".hdr.gz", ".img.gz")
SLICER = (".seg.nrrd",)
NRRD = (".nrrd", ".nhdr")
METAIMAGE = (".mha", ".mhd")
DICOM = (".dcm", ".dicom", ".ima")
OME_TIFF = (".ome.tif", ".ome.tiff", ".ome.btf")
TIFF = (".tif", ".tiff", ".btf")
PNG = (".png",)
JPEG = (".jpg", ".jpeg")
GIF = (".gif",)
BMP = (".bmp",)
HDF5 = (".h5", ".hdf5")
MRC = (".mrc", ".map", ".rec", ".mrc.gz", ".map.gz")
NUMPY = (".npy",)
ZARR = (".ome.zarr", ".zarr")

# Every format, by its name in messages. The first suffix that matches counts, so .ome.tif precedes .tif.
_SUFFIXES_BY_FORMAT = {
    "NIfTI": NIFTI,
    "Analyze": ANALYZE,
    "NRRD": SLICER + NRRD,
    "MetaImage": METAIMAGE,
    "DICOM": DICOM,
    "TIFF": OME_TIFF + TIFF,
    "PNG": PNG,
    "JPEG": JPEG,
    "GIF": GIF,
    "BMP": BMP,
    "HDF5": HDF5,
    "MRC": MRC,
    ".npy": NUMPY,
    "OME-Zarr": ZARR,
}
SUFFIXES = tuple(chain.from_iterable(_SUFFIXES_BY_FORMAT.values()))
*_OTHER_NAMES, _LAST_NAME = _SUFFIXES_BY_FORMAT
FORMATS = f"{', '.join(_OTHER_NAMES)} or {_LAST_NAME}"

PHOTOS = PNG + JPEG + GIF + BMP
PICTURES = OME_TIFF + TIFF + PHOTOS  # each is often named as another
_SCANS = NIFTI + ANALYZE + SLICER + NRRD + METAIMAGE + DICOM + MRC
LEDGER_FILE = ".densefield-outputs"  # in each folder that densefield has written results to
# What operating systems, archivers and network drives leave behind, apart from names that start with a dot.
_SYSTEM_FILES = ("__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini")


def split_name(path: str | Path) -> tuple[str, str]:
    """Return the case name and the image suffix as spelled: `a.1.NII.gz` gives `("a.1", ".NII.gz")`.

    A folder of slices or a DICOM file may have dots and no such suffix. Its whole name is then the case's.
    """
    # macOS stores an accent apart from its letter, and other systems do not.
    name = unicodedata.normalize("NFC", Path(path).name)
    for suffix in (*SUFFIXES, ".npz"):
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], name[-len(suffix) :]
    return name, ""


def suffix_of(path: str | Path) -> str:
    """Return the image suffix in lower case, or "" if the name has none."""
    return split_name(path)[1].lower()


def is_hidden(path: str | Path) -> bool:
    name = Path(path).name
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def is_image(path: str | Path) -> bool:
    """Tell from the name alone whether this is an image; hidden files, such as macOS's `._*`, are not."""
    return not is_hidden(path) and suffix_of(path) in SUFFIXES


def natural_order(path: str | Path) -> list[str | int]:
    """Return a sort key that puts slice_2 before slice_10."""
    parts = re.split(r"([0-9]+)", Path(path).name.casefold())
    parts[1::2] = [int(digits) for digits in parts[1::2]]
    return parts


def without_previews(paths: Sequence[Path]) -> list[Path]:
    """Leave out the GIFs and BMPs among other images, where they are animations and screenshots."""
    return [path for path in paths if suffix_of(path) not in GIF + BMP] or list(paths)


def without_extras(paths: Sequence[Path]) -> list[Path]:
    """Leave out previews, the .img of each .hdr, and the PNGs and JPEGs among scans, which are pictures of them."""
    has_scans = any(suffix_of(path) in _SCANS for path in paths)
    header_stems = {(path.parent, split_name(path)[0]) for path in paths if suffix_of(path).startswith(".hdr")}
    images = []
    for path in without_previews(paths):
        suffix = suffix_of(path)
        if has_scans and suffix in PHOTOS:
            continue
        if suffix.startswith(".img") and (path.parent, split_name(path)[0]) in header_stems:
            continue
        images.append(path)
    return images
