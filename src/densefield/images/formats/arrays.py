"""NumPy's .npy and .npz files, which hold bare arrays: no axes, no spacing. Nothing is ever unpickled.

NumPy lets a .npy file hold several arrays in a row, and loads the first. So where there is text to embed, it follows
the voxels as a second array, with their axes.
"""

import io
import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from densefield.images.atomic import atomic_write
from densefield.images.axes import find_layout
from densefield.images.embedded import PREFIX, text_to_embed
from densefield.images.formats.flat import FlatArray, runs_of
from densefield.images.formats.pieces import Job, stored_pieces, stored_shape, voxels_in_a_piece
from densefield.images.formats.stamp import stamp_of
from densefield.images.formats.stored import check_numbers, output_layout, stored_image
from densefield.images.formats.voxel_types import is_colour
from densefield.images.guards import check_size, damaged, decoding
from densefield.images.image import Image, UnorientedHeader, unoriented_header
from densefield.images.lazy import LazyImage

_NNUNET_KEY = "probabilities.npy"
_OLD_NNUNET_KEY = "softmax.npy"
_LONGEST_ROW = 2**14
_LONGEST_TAIL = 2**20


# A .npy file as an image


def read_npy(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    # Not through open_npy, so that a header that claims too many voxels is reported as that.
    return _as_image(_open_array(path), path, as_labels=as_labels, axes=axes).read()


def open_npy(path: Path, *, as_labels: bool, axes: str | None) -> LazyImage:
    array = _open_array(path)
    image = _as_image(array, path, as_labels=as_labels, axes=axes)
    if _end_of(array) > array.file.size:
        raise damaged(path, "it ends before its voxels do")
    return image


def check_npy(path: Path, image: Image) -> None:
    """Refuse to write a colour image, unless its source was an array that had the colours last too."""
    if is_colour(image) and not unoriented_header(image).layout.endswith("C"):
        raise ValueError(
            f"cannot write {path}: the image is in colour, but a .npy file cannot say so and would be read back as "
            "slices. Write a .png, .tif or .h5 file instead."
        )


def write_npy(path: Path, image: LazyImage, job: Job) -> None:
    check_npy(path, image.grid)
    layout = output_layout(image.grid)
    shape = stored_shape(image.grid, layout)
    dtype = image.grid.data.dtype
    # Pieces are made of long rows, which take few writes.
    last_spatial_axis = max(layout.find(letter) for letter in "ZYX")
    row_shape = [1] * len(shape)
    row_shape[last_spatial_axis] = min(_LONGEST_ROW, voxels_in_a_piece(image.grid))
    with atomic_write(path, job.scratch) as temporary, temporary.open("wb") as stream:
        npy.write_array_header_1_0(stream, {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape})
        start = stream.tell()
        for box, values in stored_pieces(image, layout, tuple(row_shape), job):
            for offset, run in runs_of(np.asarray(values, dtype), shape, box):
                stream.seek(start + offset)
                stream.write(run.data)
        text = text_to_embed(image.grid, with_placement=True)
        if text:
            stream.seek(0, io.SEEK_END)
            _write_whole(stream, np.array([text, layout], np.bytes_))


def describes_itself(path: Path) -> bool:
    """Tell whether this is a .npy file that was written here with its axes, and so is no bare array."""
    return path.suffix.lower() == ".npy" and any(_read_tail(_open_array(path), path))


def _open_array(path: Path) -> FlatArray:
    with path.open("rb") as stream:
        shape, is_fortran, dtype = _read_header(stream, path)
        return FlatArray(stamp_of(path), stream.tell(), shape, dtype, is_fortran)


def _as_image(array: FlatArray, path: Path, *, as_labels: bool, axes: str | None) -> LazyImage:
    text, names = _read_tail(array, path)
    layout = find_layout(array.shape, path, as_labels=as_labels, axes=axes, names=names)
    return stored_image(path, array, UnorientedHeader(layout=layout), embedded=text)


def _end_of(array: FlatArray) -> int:
    return array.offset + math.prod(array.shape) * array.dtype.itemsize


def _read_tail(array: FlatArray, path: Path) -> tuple[str, str]:
    """Return the embedded text and the layout that follow the voxels, or two empty strings."""
    with path.open("rb") as stream:
        stream.seek(min(_end_of(array), array.file.size))
        tail = stream.read(_LONGEST_TAIL)
    if PREFIX.encode() not in tail:
        return "", ""
    with decoding(path):
        text, layout = npy.read_array(io.BytesIO(tail), allow_pickle=False)
        return text.decode(), layout.decode()


def _read_header(stream: IO[bytes], path: Path) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether the order is Fortran's, and the type."""
    with decoding(path):
        if npy.read_magic(stream) == (1, 0):
            shape, is_fortran, dtype = npy.read_array_header_1_0(stream)
        else:
            shape, is_fortran, dtype = npy.read_array_header_2_0(stream)
    if any(size < 0 for size in shape):
        raise damaged(path, f"its shape is {shape}")
    check_numbers(shape, dtype, path)
    return shape, is_fortran, dtype


# A .npy or .npz file as an array, in its stored order


def is_array(path: Path) -> bool:
    return not path.name.startswith(".") and path.suffix.lower() in (".npy", ".npz")


def read_array(path: Path) -> np.ndarray:
    """Read a .npy file or, from a .npz file, the array that nnU-Net names `probabilities` or else the only one."""
    with path.open("rb") as stream:
        if path.suffix.lower() == ".npy":
            return _read_whole(stream, path)
        with decoding(path):
            archive = zipfile.ZipFile(stream)
        name = _choose_member(archive.namelist(), path)
        with decoding(path):
            member = archive.open(name)
        return _read_whole(member, path)


def write_array(path: Path, array: np.ndarray) -> None:
    with atomic_write(path) as temporary, temporary.open("wb") as stream:
        _write_whole(stream, np.ascontiguousarray(array))


def _write_whole(stream: IO[bytes], array: np.ndarray) -> None:
    # Not np.save: it writes through a buffer of its own, and misses a disk that fills as that is flushed.
    npy.write_array_header_1_0(stream, npy.header_data_from_array_1_0(array))
    stream.write(array.reshape(-1).view(np.uint8).data)


def _choose_member(names: list[str], path: Path) -> str:
    if _NNUNET_KEY in names:
        return _NNUNET_KEY
    if _OLD_NNUNET_KEY in names:
        raise ValueError(
            f"{path} holds 'softmax', as nnU-Net 1 saves it: cropped, by a box that only its pickled side file gives. "
            "Paste it into the whole image and save that as 'probabilities', or predict with nnU-Net 2."
        )
    if len(names) != 1:
        contents = ", ".join(name.removesuffix(".npy") for name in names) or "nothing"
        raise ValueError(f"{path} holds {contents}; expected one array, or one named 'probabilities'.")
    return names[0]


def _read_whole(stream: IO[bytes], path: Path) -> np.ndarray:
    shape, _, dtype = _read_header(stream, path)
    check_size(shape, path, itemsize=dtype.itemsize)
    with decoding(path):
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)
