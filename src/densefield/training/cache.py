"""The folder in a run that holds its preprocessed cases, while it lasts.

A case's file is several .npy arrays, one after another, and then a checksum of all their bytes. Nothing is pickled,
and a patch reads only its own voxels.
"""

import errno
import hashlib
import math
import mmap
import os
import re
import shutil
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from densefield.checking.fingerprint import Fingerprint
from densefield.images.atomic import atomic_write, remove_folder, write_folder
from densefield.training.checkpoint import TrainingState
from densefield.training.patches import Volume

CACHE_FOLDER = "cache"

# Raise it whenever a case would be prepared or stored differently.
_VERSION = 1
# The first line tells backup programs to skip the folder.
_TAG_FILE = "CACHEDIR.TAG"
_TAG = (
    b"Signature: 8a477f597d28d172789f06886806bc55\n"
    b"# densefield train keeps preprocessed copies of the scans here. Delete the folder when no run is using it.\n"
)
_CASE_FILE = re.compile(r"(\.[0-9a-f]{8}-)?[0-9a-f]{32}\.case")  # whole, or left half-written by a kill
_ROOM_FOR_CHECKPOINTS = 2**29


def cached_name(case: Fingerprint, run: TrainingState) -> str:
    """It follows from all that decides the file's content, so a stale file is never asked for."""
    source = (case.name, case.digest, case.checksum, case.shape, case.spacing, case.channel_names)
    recipe = (_VERSION, run.description.preprocessing, run.description.label_values, run.settings.ignored_code)
    return hashlib.sha256(repr((source, recipe)).encode()).hexdigest()[:32] + ".case"


class Cache:
    """For the rank that writes. It deletes only files that it would name, in a folder that it has tagged."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / CACHE_FOLDER
        self._wanted: Collection[str] = ()
        self._found: Collection[str] | None = None

    def reserve(self, sizes: Mapping[str, int]) -> None:
        """Make the folder, if the disk has room for files of these names and sizes."""
        if os.path.lexists(self.folder) and not self._is_ours:
            raise FileExistsError(
                f"{self.folder} exists, but is not a cache of densefield's, which must go there. Move it, or choose "
                "another --out."
            )
        found = self._names()
        needed = sum(size for name, size in sizes.items() if name not in found)
        free = shutil.disk_usage(next(path for path in self.folder.absolute().parents if path.exists())).free
        if needed and needed + _ROOM_FOR_CHECKPOINTS > free:
            earlier = f" An earlier run's cache in {self.folder} can be deleted." * bool(found - sizes.keys())
            error = OSError(
                f"The preprocessed cases and the checkpoints need about {(needed + _ROOM_FOR_CHECKPOINTS) / 1e9:,.1f} "
                f"GB in {self.folder.parent}, but {free / 1e9:,.1f} GB is free. Free some space, choose an --out on "
                f"another disk or a coarser --spacing, or pass --cache memory.{earlier}"
            )
            error.errno = errno.ENOSPC
            raise error
        self._wanted, self._found = set(sizes), found
        if not self._is_ours:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            write_folder(self.folder, [(_TAG_FILE, _TAG)])

    def commit(self) -> None:
        """The run has a checkpoint, so its files stay for resuming, and those of the run it replaced can go."""
        self._found = None
        if self._wanted:
            self._keep_only(self._wanted)

    def withdraw(self) -> None:
        """A run that could not start leaves the folder as it found it."""
        if self._found is not None:
            with suppress(OSError):  # which would hide why it could not
                self._keep_only(self._found)

    def remove(self) -> None:
        self._keep_only(())

    @property
    def _is_ours(self) -> bool:
        with suppress(OSError):
            return (self.folder / _TAG_FILE).read_bytes() == _TAG
        return False

    def _names(self) -> set[str]:
        names = (path.name for path in self.folder.iterdir()) if self._is_ours else ()
        return set(filter(_CASE_FILE.fullmatch, names))

    def _keep_only(self, names: Collection[str]) -> None:
        for name in self._names().difference(names):
            (self.folder / name).unlink(missing_ok=True)
        if self._is_ours and all(path.name == _TAG_FILE for path in self.folder.iterdir()):
            remove_folder(self.folder)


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
