"""Hand each image to its format."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from densefield.images import names
from densefield.images.axes import USUAL_CHANNELS, checked_axes
from densefield.images.formats.analyze import analyze_files, analyze_sources, read_analyze, write_analyze
from densefield.images.formats.arrays import open_npy, read_npy, write_npy
from densefield.images.formats.dicom import holds_dicom, is_dicom, read_dicom
from densefield.images.formats.hdf5 import open_hdf5, write_hdf5
from densefield.images.formats.metaimage import metaimage_files, metaimage_sources, read_metaimage, write_metaimage
from densefield.images.formats.mrc import read_mrc, write_mrc
from densefield.images.formats.nifti import read_nifti, write_nifti
from densefield.images.formats.nrrd import nrrd_files, nrrd_sources, read_nrrd, write_nrrd
from densefield.images.formats.ome_zarr import open_zarr, remove_zarr, write_ome_zarr
from densefield.images.formats.photo import read_photo, write_png
from densefield.images.formats.pieces import Job
from densefield.images.formats.stacks import open_stack, read_stack
from densefield.images.formats.tiff import is_tiff, open_tiff, read_tiff, write_ome_tiff, write_tiff
from densefield.images.guards import check_exists
from densefield.images.image import Image, UnorientedHeader
from densefield.images.lazy import LazyImage, lazy_of
from densefield.images.names import split_name, suffix_of

_READERS_WITHOUT_OPTIONS = {
    **dict.fromkeys(names.NIFTI, read_nifti),
    **dict.fromkeys(names.ANALYZE, read_analyze),
    **dict.fromkeys(names.METAIMAGE, read_metaimage),
    **dict.fromkeys(names.MRC, read_mrc),
}
_WHOLE_WRITERS: dict[str, Callable[[Path, Image], None]] = {
    **dict.fromkeys(names.NIFTI, write_nifti),
    **dict.fromkeys(names.ANALYZE, write_analyze),
    **dict.fromkeys(names.NRRD, write_nrrd),
    **dict.fromkeys(names.METAIMAGE, write_metaimage),
    ".png": write_png,
    **dict.fromkeys(names.MRC, write_mrc),
}
PIECEWISE_WRITERS: dict[str, Callable[[Path, LazyImage, Job], None]] = {
    **dict.fromkeys(names.OME_TIFF, write_ome_tiff),
    **dict.fromkeys(names.TIFF, write_tiff),
    **dict.fromkeys(names.HDF5, write_hdf5),
    **dict.fromkeys(names.NUMPY, write_npy),
    **dict.fromkeys(names.ZARR, write_ome_zarr),
}
WRITABLE = tuple(suffix for suffix in names.SUFFIXES if suffix in _WHOLE_WRITERS | PIECEWISE_WRITERS)


def read_image(path: str | Path, *, axes: str | None = None) -> Image:
    """Read a 2D or 3D image from a file, a DICOM series or a folder of slices.

    Args:
        axes: For an array that does not name its axes, their order as stored, such as "CZYX" or "YXC".
    """
    return read_file(Path(path), as_labels=False, axes=axes)


def read_file(path: Path, *, as_labels: bool, axes: str | None = None) -> Image:
    """With `as_labels`, palettes give their indices and lossy files are refused."""
    axes, suffix = checked_axes(axes), suffix_of(path)
    check_exists(path)
    if suffix in names.ZARR:
        return open_zarr(path, as_labels=as_labels, axes=axes).read()
    if path.is_dir():
        if holds_dicom(path):
            return read_dicom(path, as_labels=as_labels)
        return read_stack(path, _SliceReader(as_labels, axes or "YX").read)
    if suffix in _READERS_WITHOUT_OPTIONS:
        return _READERS_WITHOUT_OPTIONS[suffix](path)
    if suffix in names.NRRD:
        return read_nrrd(path, as_labels=as_labels, axes=axes)
    if suffix in names.HDF5:
        return open_hdf5(path, as_labels=as_labels, axes=axes).read()
    if suffix in names.NUMPY:
        return read_npy(path, as_labels=as_labels, axes=axes)
    if suffix in names.PICTURES and is_tiff(path):
        return read_tiff(path, as_labels=as_labels, axes=axes)
    if suffix in names.PICTURES:
        return read_photo(path, as_labels=as_labels)
    if suffix in names.DICOM or is_dicom(path):
        return read_dicom(path, as_labels=as_labels)
    raise ValueError(f"{path} is not in a supported format. Use {names.FORMATS}.")


def open_image(path: Path, *, as_labels: bool = False, axes: str | None = None) -> LazyImage | None:
    """What `read_file` gives, but with the voxels left in the file. None if that can only be read whole.

    The image is always `UnorientedHeader`. One that states directions may have to be turned, which windows are not.
    """
    axes, suffix = checked_axes(axes), suffix_of(path)
    check_exists(path)
    if suffix in names.ZARR:
        return open_zarr(path, as_labels=as_labels, axes=axes)
    if path.is_dir():
        return None if holds_dicom(path) else open_stack(path, _SliceReader(as_labels, axes or "YX"))
    if suffix in names.HDF5:
        image = open_hdf5(path, as_labels=as_labels, axes=axes)
        return image if isinstance(image.grid.header, UnorientedHeader) else None
    if suffix in names.NUMPY:
        return open_npy(path, as_labels=as_labels, axes=axes)
    if suffix in names.PICTURES and is_tiff(path):
        return open_tiff(path, as_labels=as_labels, axes=axes)
    return None


@dataclass(frozen=True)
class _SliceReader:
    """The folder's files are the Z of `axes`. What is left of it must not make channels of a whole volume's slices."""

    as_labels: bool
    axes: str

    def read(self, path: Path) -> Image:
        image = read_file(path, as_labels=self.as_labels, axes=self._own_axes)
        return read_file(path, as_labels=self.as_labels) if self._may_be_one_channel(image) else image

    def open(self, path: Path) -> LazyImage | None:
        image = open_image(path, as_labels=self.as_labels, axes=self._own_axes)
        return open_image(path, as_labels=self.as_labels) if image and self._may_be_one_channel(image.grid) else image

    @property
    def _own_axes(self) -> str | None:
        own = self.axes.replace("Z", "")
        return None if own == "YX" else own

    def _may_be_one_channel(self, image: Image) -> bool:
        return self.axes.startswith("CZ") and len(image.data) > max(USUAL_CHANNELS)


def write_image(path: str | Path, image: Image) -> None:
    """Write `image` in the format that the suffix names. An existing file is replaced in one step."""
    path, suffix = Path(path), suffix_of(path)
    check_writable(path, image)
    if suffix in PIECEWISE_WRITERS:
        PIECEWISE_WRITERS[suffix](path, lazy_of(image), Job())
    else:
        _WHOLE_WRITERS[suffix](path, image)


def check_writable(path: Path, image: Image) -> None:
    suffix = suffix_of(path)
    if suffix in names.PHOTOS and suffix not in WRITABLE:
        raise ValueError(f"cannot write {path}: JPEG changes pixel values. Write a .png or .tif file instead.")
    if suffix not in WRITABLE:
        raise ValueError(f"cannot write {path}: it is not in a supported format. Use one of: {', '.join(WRITABLE)}.")
    if image.data.dtype.kind not in "biuf":
        raise ValueError(f"cannot write {path}: the voxels are {image.data.dtype}, not real numbers.")


def source_files(path: Path) -> list[Path]:
    """`path`, and the files beside it that hold its voxels, header or placement. Reads no voxels, and never raises."""
    for suffixes, sources in (
        (names.ANALYZE, analyze_sources),
        (names.NRRD, nrrd_sources),
        (names.METAIMAGE, metaimage_sources),
    ):
        with suppress(OSError, ValueError):  # reading the image will say what is wrong with it
            if suffix_of(path) in suffixes and path.is_file():
                return list(dict.fromkeys([path, *sources(path)]))
    return [path]


def written_files(path: Path) -> list[Path]:
    """Every file that `write_image(path, ...)` writes: some formats keep the voxels apart from the header."""
    for suffixes, files in (
        (names.ANALYZE, analyze_files),
        (names.NRRD, nrrd_files),
        (names.METAIMAGE, metaimage_files),
    ):
        if suffix_of(path) in suffixes:
            return files(path)
    return [path]


def remove_image(path: Path) -> None:
    """Remove what `write_image` wrote, if it is there: the header first, so that no part passes for the whole."""
    if suffix_of(path) in names.ZARR:
        remove_zarr(path)
    for file in written_files(path):
        file.unlink(missing_ok=True)


def output_suffix(source: Path, *, probabilities: bool = False) -> str:
    """Return the suffix for a result made from `source`: its own, unless that format could not hold the result."""
    suffix = split_name(source)[1]
    if suffix.lower() in names.ZARR:
        return suffix
    if not suffix and os.path.isdir(source):  # noqa: PTH112 (Path's raises in a closed folder)
        return ".nii.gz" if holds_dicom(source) else ".tif"
    if suffix.lower() in names.PHOTOS:
        return ".tif" if probabilities else ".png"
    if probabilities and suffix.lower() in (*names.MRC, ".seg.nrrd"):
        return ".ome.tif" if suffix.lower() in names.MRC else ".nrrd"
    return ".nii.gz" if suffix.lower() in ("", *names.DICOM) else suffix
