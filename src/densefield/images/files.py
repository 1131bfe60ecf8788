"""Read and write image files, by handing each to its format.

To add a format, write its module in `formats/`, list its suffixes in `names.py`, and give it a row in `FILE_FORMATS`.
One that is only read needs a row of its own too, whose `labels_suffix` says what its results are written as.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from densefield.images import names
from densefield.images.axes import USUAL_CHANNELS, checked_axes
from densefield.images.formats.analyze import analyze_files, analyze_sources, read_analyze, write_analyze
from densefield.images.formats.arrays import check_npy, open_npy, read_npy, write_npy
from densefield.images.formats.dicom import holds_dicom, is_dicom, is_segmentation, read_dicom
from densefield.images.formats.dicom.segments import read_segmentation
from densefield.images.formats.hdf5 import hdf5_holds_labels, open_hdf5, write_hdf5
from densefield.images.formats.metaimage import metaimage_files, metaimage_sources, read_metaimage, write_metaimage
from densefield.images.formats.mrc import check_mrc_channels, read_mrc, write_mrc
from densefield.images.formats.nifti import read_nifti, write_nifti
from densefield.images.formats.nrrd import nrrd_files, nrrd_sources, read_nrrd, write_nrrd
from densefield.images.formats.ome_zarr import check_zarr, open_zarr, remove_zarr, write_ome_zarr, zarr_holds_labels
from densefield.images.formats.photo import check_png_grid, read_photo, write_png
from densefield.images.formats.pieces import Job
from densefield.images.formats.side_files import bids_sources, nnunet_sources
from densefield.images.formats.stacks import open_stack, read_stack
from densefield.images.formats.tiff import is_tiff, open_tiff, read_tiff, write_ome_tiff, write_tiff
from densefield.images.guards import check_exists
from densefield.images.image import Image, UnorientedHeader
from densefield.images.lazy import LazyImage, lazy_of
from densefield.images.names import split_name, suffix_of


class ImageReader(Protocol):
    """Reads a whole image. The options are those of `read_file`, and a format ignores any that it has no use for."""

    def __call__(self, path: Path, *, as_labels: bool, axes: str | None) -> Image: ...


class ImageOpener(Protocol):
    """Opens an image to be read in windows, or returns None if this file can only be read whole."""

    def __call__(self, path: Path, *, as_labels: bool, axes: str | None) -> LazyImage | None: ...


@dataclass(frozen=True)
class FileFormat:
    """What can be done with a format. It needs its suffixes, and `read` or `open`.

    Attributes:
        suffixes: The endings of its files' names, from `names.py`.
        read: Reads an image whole. Without it, the image is opened and then read.
        open: Opens an image without reading its voxels.
        write: Writes an image that is in memory.
        write_pieces: Takes the place of `write` in a format that can be written without holding the whole image.
        check_output: Refuses a path or a grid that the writer would, before the voxels have been computed.
        sources: Lists the files beside a path that are read with it.
        written_files: Lists the files that the writer writes, the header first, if they can be several.
        holds_labels: Tells whether a file has a label map beside its image.
        remove_folder: Removes an image, if the format is a folder and not a file.
        labels_suffix: The suffix of a label map made from such a file, if this format could not hold it.
        probabilities_suffix: The same for probabilities, if it differs.
    """

    suffixes: tuple[str, ...]
    read: ImageReader | None = None
    open: ImageOpener | None = None
    write: Callable[[Path, Image], None] | None = None
    write_pieces: Callable[[Path, LazyImage, Job], None] | None = None
    check_output: Callable[[Path, Image], None] | None = None
    sources: Callable[[Path], list[Path]] | None = None
    written_files: Callable[[Path], list[Path]] | None = None
    holds_labels: Callable[[Path], bool] | None = None
    remove_folder: Callable[[Path], None] | None = None
    labels_suffix: str | None = None
    probabilities_suffix: str | None = None

    @property
    def is_folder(self) -> bool:
        return self.remove_folder is not None

    @property
    def is_writable(self) -> bool:
        return self.write is not None or self.write_pieces is not None


def _read_picture(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    """Read a TIFF, PNG or JPEG by what it holds, since each is often named as another."""
    if is_tiff(path):
        return read_tiff(path, as_labels=as_labels, axes=axes)
    return read_photo(path, as_labels=as_labels)


def _open_picture(path: Path, *, as_labels: bool, axes: str | None) -> LazyImage | None:
    if is_tiff(path):
        return open_tiff(path, as_labels=as_labels, axes=axes)
    return None


FILE_FORMATS = (
    FileFormat(names.NIFTI, read=read_nifti, write=write_nifti, sources=bids_sources),
    FileFormat(
        names.ANALYZE, read=read_analyze, write=write_analyze, sources=analyze_sources, written_files=analyze_files
    ),
    FileFormat(names.SLICER, read=read_nrrd, write=write_nrrd, sources=nrrd_sources, probabilities_suffix=".nrrd"),
    FileFormat(names.NRRD, read=read_nrrd, write=write_nrrd, sources=nrrd_sources, written_files=nrrd_files),
    FileFormat(
        names.METAIMAGE,
        read=read_metaimage,
        write=write_metaimage,
        sources=metaimage_sources,
        written_files=metaimage_files,
    ),
    FileFormat(
        names.DICOM, read=lambda path, as_labels, axes: read_dicom(path, as_labels=as_labels), labels_suffix=".nii.gz"
    ),
    FileFormat(
        names.OME_TIFF, read=_read_picture, open=_open_picture, write_pieces=write_ome_tiff, sources=nnunet_sources
    ),
    FileFormat(names.TIFF, read=_read_picture, open=_open_picture, write_pieces=write_tiff, sources=nnunet_sources),
    FileFormat(
        names.PNG,
        read=_read_picture,
        open=_open_picture,
        write=write_png,
        check_output=check_png_grid,
        labels_suffix=".png",
        probabilities_suffix=".tif",
    ),
    FileFormat(
        names.JPEG + names.GIF + names.BMP,
        read=_read_picture,
        open=_open_picture,
        labels_suffix=".png",
        probabilities_suffix=".tif",
    ),
    FileFormat(names.HDF5, open=open_hdf5, write_pieces=write_hdf5, holds_labels=hdf5_holds_labels),
    FileFormat(
        names.MRC, read=read_mrc, write=write_mrc, check_output=check_mrc_channels, probabilities_suffix=".ome.tif"
    ),
    FileFormat(names.NUMPY, read=read_npy, open=open_npy, write_pieces=write_npy, check_output=check_npy),
    FileFormat(
        names.ZARR,
        open=open_zarr,
        write_pieces=write_ome_zarr,
        check_output=lambda path, grid: check_zarr(path),
        holds_labels=zarr_holds_labels,
        remove_folder=remove_zarr,
    ),
)
_FORMATS_BY_SUFFIX = {suffix: file_format for file_format in FILE_FORMATS for suffix in file_format.suffixes}
_UNKNOWN_FORMAT = FileFormat(suffixes=())
WRITABLE = tuple(suffix for suffix, file_format in _FORMATS_BY_SUFFIX.items() if file_format.is_writable)


def format_of(path: Path) -> FileFormat:
    """Return the format that the suffix of `path` names. An unknown one can be neither read nor written."""
    return _FORMATS_BY_SUFFIX.get(suffix_of(path), _UNKNOWN_FORMAT)


# Reading


def read_image(path: str | Path, *, axes: str | None = None) -> Image:
    """Read a 2D or 3D image from a file, a folder with a DICOM series, or a folder of slices.

    The format is told by the suffix: NIfTI, Analyze, NRRD, MetaImage, DICOM, TIFF, PNG, JPEG, GIF, BMP, HDF5, MRC,
    .npy or OME-Zarr.

    Args:
        path: The file or folder.
        axes: The order of the stored axes, such as "CZYX" or "YXC", for a file that does not name them.

    Returns:
        The image, whose `data` has the shape `(C, z, y, x)` or `(C, y, x)`. A volume of one slice is 2D. Its
        `spacing` is in millimetres if the file states any unit, and None if the file has no calibration.

    Raises:
        FileNotFoundError: If there is nothing at `path`.
        ValueError: If the file is damaged, too large for the memory or in no known format, or if it needs `axes`.

    >>> import numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.save(f"{folder}/cells.npy", np.zeros((5, 8, 8, 2)))
    ...     image = read_image(f"{folder}/cells.npy", axes="ZYXC")
    >>> image.data.shape, image.spacing
    ((2, 5, 8, 8), None)
    """
    return read_file(Path(path), as_labels=False, axes=axes)


def read_file(path: Path, *, as_labels: bool, axes: str | None = None) -> Image:
    """Read as `read_image` does. With `as_labels`, palettes give their indices and JPEGs their few levels."""
    axes = checked_axes(axes)
    check_exists(path)
    file_format = format_of(path)
    if as_labels and is_segmentation(path):
        return read_segmentation(path)
    if path.is_dir() and not file_format.is_folder:
        if holds_dicom(path):
            return read_dicom(path, as_labels=as_labels)
        return read_stack(path, _FolderSliceReader(as_labels, axes or "YX").read)
    if file_format.read:
        return file_format.read(path, as_labels=as_labels, axes=axes)
    if file_format.open:
        image = file_format.open(path, as_labels=as_labels, axes=axes)
        if image is not None:
            return image.read()
    if is_dicom(path):  # which often has no suffix
        return read_dicom(path, as_labels=as_labels)
    raise ValueError(f"{path} is not in a supported format. Use {names.FORMATS}.")


def open_image(path: Path, *, as_labels: bool = False, axes: str | None = None) -> LazyImage | None:
    """Open the image that `read_file` would read, to be read in windows. Return None if it can only be read whole.

    That is so of every image that states its orientation: it may have to be turned, and windows are not.
    """
    axes = checked_axes(axes)
    check_exists(path)
    file_format = format_of(path)
    if path.is_dir() and not file_format.is_folder:
        if holds_dicom(path):
            return None
        return open_stack(path, _FolderSliceReader(as_labels, axes or "YX"))
    if file_format.open is None:
        return None
    image = file_format.open(path, as_labels=as_labels, axes=axes)
    if image is None or not isinstance(image.grid.header, UnorientedHeader):
        return None
    return image


def holds_own_labels(path: Path) -> bool:
    """Whether one file has both an image and its label map. No voxels are read."""
    holds_labels = format_of(path).holds_labels
    try:
        return holds_labels is not None and holds_labels(path)
    except (OSError, ValueError):
        return False  # reading the image will say what is wrong with it


def source_files(path: Path) -> list[Path]:
    """List `path` and the files beside it that hold its voxels or describe them. No voxels are read."""
    list_sources = format_of(path).sources
    try:
        if list_sources and path.is_file():
            return [path] + [source for source in list_sources(path) if source != path]
    except (OSError, ValueError):
        pass  # reading the image will say what is wrong with it
    return [path]


@dataclass(frozen=True)
class _FolderSliceReader:
    """Reads the files in a folder of slices. They are the Z of `axes`, so each is read with the other letters."""

    as_labels: bool
    axes: str

    def read(self, path: Path) -> Image:
        image = read_file(path, as_labels=self.as_labels, axes=self._slice_axes())
        if self._may_be_a_volume(image):
            return read_file(path, as_labels=self.as_labels)
        return image

    def open(self, path: Path) -> LazyImage | None:
        image = open_image(path, as_labels=self.as_labels, axes=self._slice_axes())
        if image is not None and self._may_be_a_volume(image.grid):
            return open_image(path, as_labels=self.as_labels)
        return image

    def _slice_axes(self) -> str | None:
        letters = self.axes.replace("Z", "")
        if letters == "YX":
            return None
        return letters

    def _may_be_a_volume(self, image: Image) -> bool:
        """Under CZYX, a file of many planes may be the volume of one channel, whose slices must not become channels."""
        return self.axes.startswith("CZ") and len(image.data) > max(USUAL_CHANNELS)


# Writing


def write_image(path: str | Path, image: Image, *, overwrite: bool = False) -> None:
    """Write an image in the format that the suffix of `path` names, with as much of its geometry as that can hold.

    Args:
        path: The file to write, in a folder that exists. Every format that `read_image` reads can be written, except
            DICOM, JPEG, GIF and BMP.
        image: An image from `read_image`, from a prediction, or from `Image.from_array`. Its `data` is `(C, z, y, x)`
            or `(C, y, x)`. PNG and .npy have no field for its `spacing`.
        overwrite: Replace an existing file. That happens only once the new one is complete.

    Raises:
        TypeError: If `image` is not an `Image`.
        ValueError: If the suffix is unknown, or its format cannot hold the image.
        FileNotFoundError: If the folder does not exist.
        FileExistsError: If the file exists and `overwrite` is not set, or is a folder other than a Zarr store.

    >>> import numpy as np, tempfile
    >>> image = Image.from_array(np.zeros((1, 4, 8, 8), np.uint8), spacing=(3, 1, 1))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_image(f"{folder}/mask.nii.gz", image)
    ...     saved = read_image(f"{folder}/mask.nii.gz")
    >>> saved.spacing, saved.unit
    ((3.0, 1.0, 1.0), 'mm')
    """
    if not isinstance(image, Image):
        raise TypeError(
            f"write_image takes a path and then an Image, but got {type(path).__name__} and {type(image).__name__}. "
            "To write an array of shape (channels, z, y, x) or (channels, y, x), pass "
            "Image.from_array(array, spacing). array[None] adds a channel axis."
        )
    path = Path(path)
    check_writable(path, image)
    for file in written_files(path):
        if file.exists() and not overwrite:
            raise FileExistsError(f"{file} already exists. Choose another name, or pass overwrite=True.")
    file_format = format_of(path)
    if file_format.write:
        file_format.write(path, image)
    elif file_format.write_pieces:
        file_format.write_pieces(path, lazy_of(image), Job())


def check_writable(path: Path, image: Image) -> None:
    """Refuse a suffix that cannot be written, or voxels that no format holds."""
    if suffix_of(path) in names.JPEG:
        raise ValueError(f"cannot write {path}: JPEG changes pixel values. Write a .png or .tif file instead.")
    if not format_of(path).is_writable:
        raise ValueError(f"cannot write {path}: it is not in a supported format. Use one of: {', '.join(WRITABLE)}.")
    if image.data.dtype.kind not in "biuf":
        raise ValueError(f"cannot write {path}: the voxels are {image.data.dtype}, not real numbers.")


def written_files(path: Path) -> list[Path]:
    """List every file that `write_image(path, ...)` writes: some formats keep the voxels apart from the header."""
    list_files = format_of(path).written_files
    if list_files:
        return list_files(path)
    return [path]


def remove_image(path: Path) -> None:
    """Remove what `write_image` wrote, if it is there: the header first, so that no part passes for the whole."""
    remove_folder = format_of(path).remove_folder
    if remove_folder:
        remove_folder(path)
    for file in written_files(path):
        file.unlink(missing_ok=True)


def output_suffix(source: Path, *, probabilities: bool = False) -> str:
    """Return the suffix for a result made from `source`: its own, unless that format could not hold the result."""
    _, suffix = split_name(source)
    if not suffix:
        # Not Path.is_dir, which raises in a folder that may not be read.
        is_folder_of_slices = os.path.isdir(source) and not holds_dicom(source)  # noqa: PTH112
        if is_folder_of_slices:
            return ".tif"
        return ".nii.gz"  # for DICOM
    file_format = format_of(source)
    if probabilities and file_format.probabilities_suffix:
        return file_format.probabilities_suffix
    return file_format.labels_suffix or suffix
