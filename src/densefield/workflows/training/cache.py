"""The folder in a run that holds its preprocessed cases, while it lasts."""

import errno
import hashlib
import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from densefield.datasets.fingerprint import Fingerprint
from densefield.images.atomic import remove_folder, write_folder
from densefield.workflows.training.checkpoint import TrainingState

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
