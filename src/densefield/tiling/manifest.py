"""The hidden folder beside an output in which its tiles gather, and what says whose tiles they are.

    .NAME.unfinished/job.json   what is being made, what was measured for it, and which outputs are written
    .NAME.unfinished/RANDOM/    the tiles. Workers that outlive a replaced job cannot write among the new one's.

The output itself appears only when it is whole.
"""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from densefield.images.files import source_files, written_files
from densefield.outputs.checks import check_outputs
from densefield.outputs.result_files import ResultFiles
from densefield.outputs.tables import write_json

TILES = "tile"
_SUFFIX = ".unfinished"
_LONGEST_NAME = 200  # bytes, of the 255 that a name may have
_FIRST_ENTRIES = {"recipe", "scratch", "tile", "written"}


class TileManifest:
    """`recipe` has all that decides the result, apart from the inputs, under names that a message can use."""

    def __init__(
        self, files: ResultFiles, inputs: Iterable[Path], recipe: Mapping[str, Any], tile: int | None, overwrite: bool
    ) -> None:
        self.files, self._overwrite = files, overwrite
        self._inputs, self._given, self._tile = list(inputs), recipe, tile
        name = files.labels.name
        name = name if len(os.fsencode(name)) <= _LONGEST_NAME else _digest(name)
        self.folder = files.labels.absolute().with_name(f".{name}{_SUFFIX}")
        self._file = self.folder / "job.json"
        self._stored: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self._stored[name]

    @cached_property
    def recipe(self) -> dict[str, str]:
        inputs = [(os.path.realpath(path), _stamp(path)) for path in self._inputs]
        parts = {**self._given, "input": inputs, "densefield version": version("densefield")}
        return {name: _digest(part) for name, part in parts.items()}

    @property
    def scratch(self) -> Path:
        return self.folder / self["scratch"]

    @property
    def is_begun(self) -> bool:
        """Whether the folder held this very job when it was last read."""
        return bool(self._stored)

    @property
    def has_tiles(self) -> bool:
        return any(self.folder.glob(f"{self._stored.get('scratch', '*')}/{TILES}-*.json"))

    @property
    def has_progress(self) -> bool:
        return any(self.scratch.glob("*.json"))

    @property
    def is_finished(self) -> bool:
        return "finished" in self._stored and all(map(self._wrote, self["written"]))

    @property
    def written(self) -> list[Path]:
        """The outputs that this job has written, and that are still as it left them."""
        names = filter(self._wrote, self._stored.get("written", ()))
        return [file for name in names for file in written_files(self.files.labels.parent / name)]

    def read(self) -> None:
        """Take up what an earlier run of this job left. Another job's tiles are refused, or else will be dropped."""
        self._stored = self._on_disk()
        differing = []
        if self._stored:
            differing = [name for name, digest in self.recipe.items() if self["recipe"].get(name) != digest]
            differing += ["tile size"] * (self._tile not in (None, self["tile"]))
        if (differing or not self._stored) and not self._overwrite and self.has_tiles:
            cause = f"differs in its {' and '.join(differing)}" if differing else "has lost its record"
            raise FileExistsError(
                f"{self.files.labels} was begun by a job that {cause}, so its tiles cannot be used. Run the first "
                f"command again to finish it, pass --overwrite to drop the tiles in {self.folder}, or choose another "
                "--out."
            )
        if differing:
            self._stored = {}

    def check_outputs(self) -> None:
        """Again, as another command may have written them in the hours since this one began."""
        check_outputs(self.files.paths, inputs=(), overwrite=self._overwrite, own=self.written)

    @contextmanager
    def begun(self) -> Iterator[None]:
        """This command alone may use the folder inside the block. After an error, only what is of use stays."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._locked():
            self.read()
            if not self.is_begun:
                self._drop_tiles()
                self._store(recipe=self.recipe, scratch=secrets.token_hex(8), tile=self._tile, written={})
            self.scratch.mkdir(exist_ok=True)
            try:
                self.check_outputs()
                yield
            except BaseException as error:
                # A ValueError means that the input or the settings must change.
                if self.has_tiles or (self.has_progress and not isinstance(error, ValueError)):
                    error.add_note(f"What is finished is kept in {self.folder}. The same command goes on from it.")
                else:
                    self._remove()
                raise

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        """Computed once in the job's life. The value is what JSON makes of it, on the first run too."""
        if name not in self._stored:
            self._store(**{name: json.loads(json.dumps(compute()))})
        return self[name]

    def write(self, path: Path, write: Callable[[], None]) -> None:
        name = path.relative_to(self.files.labels.parent).as_posix()
        if not self._wrote(name):
            self.check_outputs()
            write()
            self._store(written=self["written"] | {name: _stamp(path)})

    def tidy(self) -> None:
        """Once the whole batch is done, no record is needed. Another job's tiles go only with `overwrite`."""
        if self.folder.exists():
            with suppress(FileExistsError), self._locked():
                self.read()
                self._remove()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout  # which imports asyncio

        try:
            held = FileLock(self.folder / "lock", blocking=False).acquire()
        except Timeout as error:
            raise FileExistsError(
                f"Another command is making {self.files.labels}. Wait for it, stop it, or choose another --out."
            ) from error
        with held:
            yield

    def _drop_tiles(self) -> None:
        for folder in filter(Path.is_dir, self.folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)  # a cluster's workers may still be writing

    def _remove(self) -> None:
        self._drop_tiles()  # first, since without their record they would stop the next run
        shutil.rmtree(self.folder, ignore_errors=True)

    def _wrote(self, name: str) -> bool:
        path = self.files.labels.parent / name
        return path.exists() and self["written"].get(name) == _stamp(path)

    def _on_disk(self) -> dict[str, Any]:
        try:
            stored = json.loads(self._file.read_bytes())
        except (OSError, ValueError):
            return {}
        is_whole = isinstance(stored, dict) and stored.keys() >= _FIRST_ENTRIES
        return stored if is_whole and str(stored["scratch"]).isalnum() else {}  # that folder will be deleted

    def _store(self, **entries: Any) -> None:
        self._stored |= entries
        write_json(self._file, self._stored)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _stamp(path: Path) -> str:
    """Sizes and times of change, which stand in for contents that would take hours to read."""
    files = source_files(path)
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.endswith(_SUFFIX))
        # File managers leave hidden files of their own, which change. Those of Zarr start with ".z".
        files += [Path(folder, name) for name in sorted(names) if name[0] != "." or name[1] == "z"]
    statuses = ((file.name, file.stat()) for file in files if file.is_file())
    return _digest([(name, status.st_size, status.st_mtime_ns) for name, status in statuses])
