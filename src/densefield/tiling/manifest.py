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
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from densefield.images.files import written_files
from densefield.outputs.checks import check_outputs
from densefield.outputs.ledger import UNFINISHED_SUFFIX, Ledger, stamp
from densefield.outputs.result_files import ResultFiles
from densefield.outputs.tables import write_json

TILES = "tile"
_LONGEST_NAME = 200  # bytes, of the 255 that a name may have
_FIRST_ENTRIES = {"recipe", "scratch", "tile", "written"}


class TileManifest:
    """The record of one case's job, which lets a stopped job go on, and keeps any other from using its tiles.

    Args:
        recipe: All that decides the result, apart from the inputs, under names that a message can use.
        tile: The side that the user gave, if any.
        ledger: That of the outputs' folder, or None if the user has named the file itself.
    """

    def __init__(
        self,
        files: ResultFiles,
        inputs: Iterable[Path],
        recipe: Mapping[str, Any],
        tile: int | None,
        overwrite: bool,
        ledger: Ledger | None,
    ) -> None:
        self.files = files
        self.ledger = ledger
        self.note: dict[str, Any] = {}  # what the ledger is to keep with the label map
        self._inputs = list(inputs)
        self._recipe = recipe
        self._tile = tile
        self._overwrite = overwrite
        name = files.labels.name
        if len(os.fsencode(name)) > _LONGEST_NAME:
            name = _digest(name)
        self.folder = files.labels.absolute().with_name(f".{name}{UNFINISHED_SUFFIX}")
        self._file = self.folder / "job.json"
        self._stored: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self._stored[name]

    @property
    def source(self) -> str | None:
        """What makes the result, if a folder should hold results of one source alone."""
        return self.note.get("source")

    @cached_property
    def recipe(self) -> dict[str, str]:
        """A digest of each thing that decides the result."""
        inputs = [(os.path.realpath(path), _stamp(path)) for path in self._inputs]
        parts = {**self._recipe, "input": inputs, "densefield version": version("densefield")}
        return {name: _digest(part) for name, part in parts.items()}

    @property
    def scratch(self) -> Path:
        """The folder of this job's tiles."""
        return self.folder / self["scratch"]

    @property
    def is_begun(self) -> bool:
        """Whether the folder held this very job when it was last read."""
        return bool(self._stored)

    @property
    def has_tiles(self) -> bool:
        """Whether a tile is finished: one of this job's or, if this job is not begun, one of any."""
        scratch = self._stored.get("scratch", "*")
        return any(self.folder.glob(f"{scratch}/{TILES}-*.json"))

    @property
    def finished_tiles(self) -> int:
        """How many tiles of this job's result are finished."""
        if not self.is_begun:
            return 0
        return len(list(self.scratch.glob(f"{TILES}-[0-9]*.json")))

    @property
    def has_progress(self) -> bool:
        """Whether any step has finished a part, be it only a copy of the input."""
        return any(self.scratch.glob("*.json"))

    @property
    def is_finished(self) -> bool:
        return "finished" in self._stored and all(self._wrote(name) for name in self["written"])

    @property
    def written(self) -> list[Path]:
        """The outputs that this job has written, and that are still as it left them."""
        files = []
        for name in self._stored.get("written", ()):
            if self._wrote(name):
                files += written_files(self.files.labels.parent / name)
        return files

    def read(self) -> None:
        """Take up what an earlier run of this job left. Another job's tiles are refused, or else will be dropped."""
        self._stored = self._read_stored()
        if self._stored:
            differences = self._differences()
            if not differences:
                return
            cause = f"differs in its {' and '.join(differences)}"
        else:
            cause = "has lost its record"
        if not self._overwrite and self.has_tiles:
            raise FileExistsError(
                f"{self.files.labels} was begun by a job that {cause}, so its tiles cannot be used. Run the first "
                f"command again to finish it, pass --overwrite to drop the tiles in {self.folder}, or choose another "
                "--out."
            )
        self._stored = {}

    def check_outputs(self) -> None:
        """Check the outputs again, as they may have been written or edited in the hours since the command began."""
        check_outputs(self.files.paths, inputs=(), overwrite=self._overwrite, own=self.written, ledger=self.ledger)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The context in which outputs are written: they are checked before it, and entered in the ledger after."""
        self.check_outputs()
        with ExitStack() as stack:
            if self.ledger is not None:
                stack.enter_context(self.ledger.recording(self.files.paths, self.note))
            yield

    @contextmanager
    def begun(self) -> Iterator[None]:
        """Begin or resume the job. After an error, only what a later run can use stays."""
        self.folder.mkdir(parents=True, exist_ok=True)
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
        """Return a value that is computed once in the job's life. It has been through JSON, on the first run too."""
        if name not in self._stored:
            self._store(**{name: json.loads(json.dumps(compute()))})
        return self[name]

    def write(self, path: Path, write: Callable[[], None]) -> None:
        """Call `write` to make the output `path`, unless this job has made it already."""
        name = path.relative_to(self.files.labels.parent).as_posix()
        if not self._wrote(name):
            with self.writing():
                write()
            self._store(written=self["written"] | {name: _stamp(path)})

    def discard_tiles(self) -> None:
        """Forget what this job has done, so that it can begin again with other tiles."""
        if self.is_begun and self.folder.exists():
            self._remove()
        self._stored = {}

    def tidy(self) -> None:
        """Remove the folder once the whole batch is done. Another job's tiles go only with `overwrite`."""
        if self.folder.exists():
            with suppress(FileExistsError):
                self.read()
                self._remove()

    def _differences(self) -> list[str]:
        """Return the names of what differs between this job and the stored one."""
        differences = [name for name, digest in self.recipe.items() if self["recipe"].get(name) != digest]
        if self._tile is not None and self._tile != self["tile"]:
            differences.append("tile size")
        return differences

    def _drop_tiles(self) -> None:
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)  # a cluster's workers may still be writing

    def _remove(self) -> None:
        self._drop_tiles()  # first, since without their record they would stop the next run
        shutil.rmtree(self.folder, ignore_errors=True)

    def _wrote(self, name: str) -> bool:
        """Tell whether this job wrote the output, and nothing has changed it since."""
        path = self.files.labels.parent / name
        return path.exists() and self["written"].get(name) == _stamp(path)

    def _read_stored(self) -> dict[str, Any]:
        """Return the content of job.json, or nothing if it is missing or damaged."""
        try:
            stored = json.loads(self._file.read_bytes())
        except (OSError, ValueError):
            return {}
        if not isinstance(stored, dict) or not stored.keys() >= _FIRST_ENTRIES:
            return {}
        if not str(stored["scratch"]).isalnum():  # that folder will be deleted, so it must be no path
            return {}
        return stored

    def _store(self, **entries: Any) -> None:
        self._stored |= entries
        write_json(self._file, self._stored)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _stamp(path: Path) -> str:
    return _digest(stamp(path))
