"""Preprocessed cases as files, of which a patch reads only its own voxels.

A file is several .npy arrays, one after another, and then their checksum. Nothing is pickled.
"""

import math
import mmap
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from densefield.datasets.patches import Volume
from densefield.images import atomic_write


class StoredVolumes(Sequence[Volume]):
    """A file is open and mapped only while its volume is in use, however many there are."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._folder, self._names = folder, names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        path = self._folder / self._names[index]
        try:
            return read_volume(path)[0]
        except (ValueError, FileNotFoundError) as error:
            raise OSError(
                f"{path} is missing or damaged. Leave the cache in place while the run lasts, on a file system that "
                "all its machines share. --resume prepares the file again."
            ) from error


def write_volume(path: Path, volume: Volume, notes: np.ndarray) -> None:
    """`notes` are any numbers that the caller wants back."""
    labelled = np.zeros(0, np.int64) if volume.labelled is None else volume.labelled
    parts = (volume.image, volume.classes, np.array(volume.landmarks, np.int64), labelled, notes)
    arrays = [np.ascontiguousarray(part) for part in parts]
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        for array in (*arrays, _checksum(arrays)):
            # Not np.save, whose error does not say that the disk is full.
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
            file.write(array.reshape(-1).data)
            file.write(bytes(-file.tell() % npy.ARRAY_ALIGN))


def read_volume(path: Path, *, verify: bool = False) -> tuple[Volume, np.ndarray]:
    """The volume and its notes. A file that is cut short or, with `verify`, damaged in any way is a ValueError."""
    arrays = []
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        while file.tell() < len(mapped):
            npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file)
            arrays.append(np.frombuffer(mapped, dtype, math.prod(shape), file.tell()).reshape(shape))
            file.seek(arrays[-1].nbytes + -arrays[-1].nbytes % npy.ARRAY_ALIGN, 1)
    image, classes, landmarks, labelled, notes, checksum = arrays
    if verify and not np.array_equal(checksum, _checksum(arrays[:-1])):
        raise ValueError(f"{path} does not match its checksum.")
    return Volume(image, classes, tuple(landmarks), labelled if labelled.size else None), notes.copy()


def _checksum(arrays: Sequence[np.ndarray]) -> np.ndarray:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.reshape(-1).data, zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), checksum))
    return np.array([checksum], np.int64)
