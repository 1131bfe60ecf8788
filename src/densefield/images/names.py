"""What a file's name says: its case and its format."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

NIFTI = (".nii", ".nii.gz")
ANALYZE = (".hdr", ".img", ".hdr.gz", ".img.gz")
NRRD = (".seg.nrrd", ".nrrd", ".nhdr")
METAIMAGE = (".mha", ".mhd")
DICOM = (".dcm", ".dicom", ".ima")
OME_TIFF = (".ome.tif", ".ome.tiff", ".ome.btf")
TIFF = (".tif", ".tiff", ".btf")
PHOTOS = (".png", ".jpg", ".jpeg")
PICTURES = (*OME_TIFF, *TIFF, *PHOTOS)  # each is often named as another
HDF5 = (".h5", ".hdf5")
MRC = (".mrc", ".map", ".rec", ".mrc.gz", ".map.gz")
NUMPY = (".npy",)
ZARR = (".ome.zarr", ".zarr")
# The first match counts, so .ome.tif precedes .tif.
SUFFIXES = (*NIFTI, *ANALYZE, *NRRD, *METAIMAGE, *DICOM, *OME_TIFF, *TIFF, *PHOTOS, *HDF5, *MRC, *NUMPY, *ZARR)
FORMATS = "NIfTI, Analyze, NRRD, MetaImage, DICOM, TIFF, PNG, JPEG, HDF5, MRC, .npy or OME-Zarr"

_SCANS = (*NIFTI, *ANALYZE, *NRRD, *METAIMAGE, *DICOM, *MRC)
# What operating systems, archivers and network drives leave behind, apart from names that start with a dot.
_LITTER = ("__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini")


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
    return split_name(path)[1].lower()


def is_hidden(path: str | Path) -> bool:
    name = Path(path).name
    return name.startswith(".") or name.lower() in _LITTER


def is_image(path: str | Path) -> bool:
    """Tell from the name alone whether this is an image; hidden files, such as macOS's `._*`, are not."""
    return not is_hidden(path) and suffix_of(path) in SUFFIXES


def natural_order(path: str | Path) -> list[str | int]:
    """A sort key that puts slice_2 before slice_10."""
    parts = re.split(r"([0-9]+)", Path(path).name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def without_extras(paths: Sequence[Path]) -> list[Path]:
    """Leave out the .img of each .hdr, and the PNGs and JPEGs among scans, which are pictures of them."""
    has_scans = any(suffix_of(path) in _SCANS for path in paths)
    headers = {(path.parent, split_name(path)[0]) for path in paths if suffix_of(path).startswith(".hdr")}
    return [
        path
        for path in paths
        if not (has_scans and suffix_of(path) in PHOTOS)
        and not (suffix_of(path).startswith(".img") and (path.parent, split_name(path)[0]) in headers)
    ]
