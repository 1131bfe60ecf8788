"""The folder in a run that holds its preprocessed cases, when they are too many for memory or ranks share them.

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
from densefield.datasets.cases import Case
from densefield.images.atomic import atomic_write, remove_folder, write_folder
from densefield.images.memory import memory_limit
from densefield.outputs.progress import counted
from densefield.training.checkpoint import TrainingState
from densefield.training.distributed.group import Ranks
from densefield.training.options import CacheMode
from densefield.training.patches import Volume
from densefield.training.volumes import Preparation, Tally, Volumes

CACHE_FOLDER = "cache"

# Up to both of these, a data set stays in memory.
_MOST_BYTES_IN_MEMORY = 2 * 10**9
_MOST_SHARE_OF_MEMORY = 0.25
_ROOM_FOR_CHECKPOINTS = 2**29

_TAG_FILE = "CACHEDIR.TAG"
# The first line tells backup programs to skip the folder.
_TAG = (
    b"Signature: 8a477f597d28d172789f06886806bc55\n"
    b"# densefield train keeps preprocessed copies of the scans here. Delete the folder when no run is using it.\n"
)

# Raise it whenever a case would be prepared or stored differently.
_VERSION = 3
_CASE_FILE = re.compile(r"(\.[0-9a-f]{8}-)?[0-9a-f]{32}\.case")  # whole, or left half-written by a kill
_CHECKSUM_BYTES = 4
_READ_AT_ONCE = 2**20


class Cache:
    """The cache in a run's folder. It deletes only files that it would name, in a folder that it has tagged.

    Every rank calls `prepare`, and only the first calls the other methods.
    """

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / CACHE_FOLDER
        self._files_of_run: Collection[str] = ()
        self._files_before_run: Collection[str] | None = None  # None when there is nothing to undo

    def prepare(self, preparation: Preparation, mode: CacheMode, ranks: Ranks) -> Volumes:
        """Prepare the cases on disk, each by one rank, unless `mode` and their size let them stay in memory."""
        total_size = sum(preparation.sizes)
        if not ranks.from_first(lambda: _wants_disk(mode, total_size, ranks)):
            return preparation.in_memory()

        # The first rank names the files, so that ranks cannot differ by a version of a library.
        file_of = ranks.from_first(lambda: self._reserve(preparation))
        message = f"Keeping {_describe_size(total_size)} of preprocessed cases in {self.folder}"
        if mode != "keep":
            message += " until the run finishes"
        preparation.display.note(f"{message}.")
        if not self.folder.is_dir():
            raise FileNotFoundError(
                f"Rank {ranks.rank} cannot see {self.folder}. Choose an --out that all the machines share."
            )

        def prepare_case(case: Case) -> Tally:
            return _prepare_file(preparation, case, self.folder / file_of[case.name])

        cases = counted(preparation.cases, "Preparing cases", show=preparation.display.show)
        tallies = list(ranks.map(prepare_case, cases))
        return preparation.finish(
            lambda some: StoredVolumes(self.folder, [file_of[case.name] for case in some]), tallies
        )

    def commit(self) -> None:
        """Keep this run's files for resuming, now that it has a checkpoint, and delete those of a run it replaced."""
        self._files_before_run = None
        if self._files_of_run:
            self._keep_only(self._files_of_run)

    def withdraw(self) -> None:
        """Leave the folder as it was found, if the run failed before its first checkpoint."""
        if self._files_before_run is not None:
            with suppress(OSError):  # which would hide why the run failed
                self._keep_only(self._files_before_run)

    def remove(self) -> None:
        self._keep_only(())

    def _reserve(self, preparation: Preparation) -> dict[str, str]:
        """Make the folder if the disk has room, and return the name of each case's file."""
        if os.path.lexists(self.folder) and not self._is_tagged():
            raise FileExistsError(
                f"{self.folder} exists, but is not a cache of densefield's, which must go there. Move it, or choose "
                "another --out."
            )
        file_of = {case.name: _file_name(case, preparation.run) for case in preparation.fingerprints}
        sizes = dict(zip(file_of.values(), preparation.sizes, strict=True))
        existing = self._case_files()
        self._check_room(sizes, existing)
        self._files_of_run = set(sizes)
        self._files_before_run = existing
        if not self._is_tagged():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            write_folder(self.folder, [(_TAG_FILE, _TAG)])
        return file_of

    def _check_room(self, sizes: Mapping[str, int], existing: set[str]) -> None:
        new_bytes = sum(size for name, size in sizes.items() if name not in existing)
        needed = new_bytes + _ROOM_FOR_CHECKPOINTS
        nearest_folder = next(path for path in self.folder.absolute().parents if path.exists())
        free = shutil.disk_usage(nearest_folder).free
        if new_bytes == 0 or needed <= free:
            return
        message = (
            f"The preprocessed cases and the checkpoints need about {needed / 1e9:,.1f} GB in {self.folder.parent}, "
            f"but {free / 1e9:,.1f} GB is free. Free some space, choose an --out on another disk or a coarser "
            "--spacing, or pass --cache memory."
        )
        if existing - sizes.keys():
            message += f" An earlier run's cache in {self.folder} can be deleted."
        error = OSError(message)
        error.errno = errno.ENOSPC
        raise error

    def _is_tagged(self) -> bool:
        try:
            return (self.folder / _TAG_FILE).read_bytes() == _TAG
        except OSError:
            return False

    def _case_files(self) -> set[str]:
        if not self._is_tagged():
            return set()
        return {path.name for path in self.folder.iterdir() if _CASE_FILE.fullmatch(path.name)}

    def _keep_only(self, names: Collection[str]) -> None:
        """Delete the other cases' files, and then the folder if nothing but its tag is left."""
        for name in self._case_files().difference(names):
            (self.folder / name).unlink(missing_ok=True)
        if self._is_tagged() and all(path.name == _TAG_FILE for path in self.folder.iterdir()):
            remove_folder(self.folder)


def _wants_disk(mode: CacheMode, size: int, ranks: Ranks) -> bool:
    if mode == "auto":
        return ranks.count > 1 or size > min(_MOST_BYTES_IN_MEMORY, _MOST_SHARE_OF_MEMORY * memory_limit())
    return mode != "memory"


def _describe_size(size: int) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{math.ceil(size / 1e6)} MB"


def _file_name(case: Fingerprint, run: TrainingState) -> str:
    """A name that follows from all that decides the file's content, so that a stale file is never asked for."""
    source = (case.name, case.digest, case.checksum, case.shape, case.spacing, case.channel_names)
    recipe = (_VERSION, run.description.preprocessing, run.description.label_values, run.settings.ignored_code)
    return hashlib.sha256(repr((source, recipe)).encode()).hexdigest()[:32] + ".case"


def _prepare_file(preparation: Preparation, case: Case, path: Path) -> Tally:
    """Prepare a case and write it to `path`, unless an undamaged file is there already."""
    with suppress(FileNotFoundError, ValueError):
        _, notes = read_volume(path, verify=True)
        return Tally(class_voxels=notes[:-1], loses_foreground=bool(notes[-1]))
    volume, tally = preparation.prepare(case)
    write_volume(path, volume, np.append(tally.class_voxels, tally.loses_foreground))
    return tally


class StoredVolumes(Sequence[Volume]):
    """Volumes in files. Each is open and mapped only while it is in use, so there may be any number."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._folder = folder
        self._names = names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        path = self._folder / self._names[index]
        try:
            volume, _ = read_volume(path)
        except (ValueError, FileNotFoundError) as error:
            raise OSError(
                f"{path} is missing or damaged. Leave the cache in place while the run lasts, on a file system that "
                "all its machines share. --resume prepares the file again."
            ) from error
        return volume


def write_volume(path: Path, volume: Volume, notes: np.ndarray) -> None:
    """Write a case's file. `notes` are any numbers that the caller wants back from `read_volume`."""
    landmarks = np.array(volume.landmarks, np.int64)
    labelled = volume.labelled
    if labelled is None:
        labelled = np.zeros(0, np.int64)
    with atomic_write(path) as temporary, temporary.open("w+b") as file:
        for part in (volume.image, volume.classes, landmarks, labelled, notes):
            array = np.ascontiguousarray(part)
            # Not np.save, whose error does not say that the disk is full.
            npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
            file.write(array.reshape(-1).data)
            file.write(bytes(_padding_after(file.tell())))
        file.write(_checksum(file, file.tell()))


def read_volume(path: Path, *, verify: bool = False) -> tuple[Volume, np.ndarray]:
    """Map a case's file, and return its volume and its notes.

    A file that is cut short or, with `verify`, damaged in any way is a ValueError.
    """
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
            array = np.frombuffer(mapped, dtype, count=math.prod(shape), offset=file.tell())
            arrays.append(array.reshape(shape))
            file.seek(array.nbytes + _padding_after(array.nbytes), os.SEEK_CUR)
    image, classes, landmarks, labelled, notes = arrays
    labelled_or_none = labelled if labelled.size else None
    return Volume(image, classes, tuple(landmarks), labelled_or_none), notes.copy()


def _padding_after(size: int) -> int:
    """The bytes that bring `size` up to the alignment at which the next array starts."""
    return -size % npy.ARRAY_ALIGN


def _checksum(file: BinaryIO, end: int) -> bytes:
    """The CRC-32 of the bytes before `end`. The file is left at that position."""
    checksum = 0
    file.seek(0)
    for start in range(0, end, _READ_AT_ONCE):
        chunk = file.read(min(_READ_AT_ONCE, end - start))
        checksum = zlib.crc32(chunk, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES)
