"""Preprocessed cases as files, of which a patch reads only its own voxels.

A file is several .npy arrays, one after another, and then a checksum of all their bytes. Nothing is pickled.
"""

import math
import mmap
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from densefield.datasets.patches import Volume
from densefield.images.atomic import atomic_write

_CHECKSUM_BYTES = 4
_READ_AT_ONCE = 2**20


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
    with atomic_write(path) as temporary, temporary.open("w+b") as file:
        for array in map(np.ascontiguousarray, parts):
            # Not np.save, whose error does not say that the disk is full.
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
            file.write(array.reshape(-1).data)
            file.write(bytes(-file.tell() % npy.ARRAY_ALIGN))
        file.write(_checksum(file, file.tell()))


def read_volume(path: Path, *, verify: bool = False) -> tuple[Volume, np.ndarray]:
    """The volume and its notes. A file that is cut short or, with `verify`, damaged in any way is a ValueError."""
    arrays = []
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        end = len(mapped) - _CHECKSUM_BYTES
        # Before anything is parsed, since NumPy answers a damaged header with many kinds of exception.
        if verify and _checksum(file, end) != mapped[end:]:
            raise ValueError(f"{path} does not match its checksum.")
        file.seek(0)
        while file.tell() < end:
            npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file)
            arrays.append(np.frombuffer(mapped, dtype, math.prod(shape), file.tell()).reshape(shape))
            file.seek(arrays[-1].nbytes + -arrays[-1].nbytes % npy.ARRAY_ALIGN, 1)
    image, classes, landmarks, labelled, notes = arrays
    return Volume(image, classes, tuple(landmarks), labelled if labelled.size else None), notes.copy()


def _checksum(file: BinaryIO, end: int) -> bytes:
    """Of the bytes before `end`, where the file is left."""
    checksum = 0
    file.seek(0)
    for start in range(0, end, _READ_AT_ONCE):
        checksum = zlib.crc32(file.read(min(_READ_AT_ONCE, end - start)), checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES)
