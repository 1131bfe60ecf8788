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
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from densefield.images.files import source_files, written_files
from densefield.reports.tables import write_json
from densefield.workflows.outputs import check_outputs
from densefield.workflows.results import ResultFiles

TILES = "tile"
_SUFFIX = ".unfinished"
_LONGEST_NAME = 200  # bytes, of the 255 that a name may have


class Record:
    """`recipe` has all that decides the result, apart from the inputs, under names that a message can use."""

    def __init__(self, files: ResultFiles, inputs: Iterable[Path], recipe: Mapping[str, Any]) -> None:
        self.files, self._inputs, self._given = files, list(inputs), recipe
        name = files.labels.name
        name = name if len(os.fsencode(name)) <= _LONGEST_NAME else _digest(name)
        self.folder = files.labels.absolute().with_name(f".{name}{_SUFFIX}")
        self._file = self.folder / "job.json"
        self._stored = self._read()

    @cached_property
    def recipe(self) -> dict[str, str]:
        parts = {**self._given, "input": list(map(_stamp, self._inputs)), "densefield version": version("densefield")}
        return {name: _digest(part) for name, part in parts.items()}

    @property
    def scratch(self) -> Path:
        return self.folder / self._stored["scratch"]

    @property
    def is_begun(self) -> bool:
        """Whether an earlier run of this very job left something to go on from."""
        return bool(self._stored) and self._stored["recipe"] == self.recipe and (self.has_tiles or self.is_finished)

    @property
    def has_tiles(self) -> bool:
        return any(self.folder.glob(f"{self._stored.get('scratch', '*')}/{TILES}-*.json"))

    @property
    def is_finished(self) -> bool:
        return "finished" in self._stored and all(map(self._wrote, self._stored["written"]))

    @property
    def written(self) -> list[Path]:
        """The outputs that this job wrote before it was stopped."""
        names = filter(self._wrote, self._stored["written"]) if self.is_begun else ()
        return [file for name in names for file in written_files(self.files.labels.parent / name)]

    def check(self, tile: int | None, *, overwrite: bool) -> None:
        """Refuse to mix another job's tiles with this one's. With `overwrite` they will be dropped."""
        if not self.has_tiles:
            return
        stored = self._stored.get("recipe", {})
        differing = [name for name, digest in self.recipe.items() if stored.get(name) != digest]
        differing += ["tile size"] * (tile not in (None, self._stored.get("tile")))
        if differing and not overwrite:
            cause = f"differs in its {' and '.join(differing)}" if self._stored else "has lost its record"
            raise FileExistsError(
                f"{self.files.labels} was begun by a job that {cause}, so its tiles cannot be used. Run the first "
                f"command again to finish it, pass --overwrite to drop the tiles in {self.folder}, or choose another "
                "--out."
            )
        if differing:
            self._stored = {}

    def begin(self, tile: int | None) -> None:
        if not self.is_begun:
            self.remove()
            self._stored = {"scratch": secrets.token_hex(8)}
            self.scratch.mkdir(parents=True)
            self._store(recipe=self.recipe, tile=tile, written={})

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        """Computed once in the job's life. The value is what JSON makes of it, on the first run too."""
        if name not in self._stored:
            self._store(**{name: json.loads(json.dumps(compute()))})
        return self._stored[name]

    def __getitem__(self, name: str) -> Any:
        return self._stored[name]

    def write(self, path: Path, write: Callable[[], None]) -> None:
        name = path.relative_to(self.files.labels.parent).as_posix()
        if not self._wrote(name):
            write()
            self._store(written=self._stored["written"] | {name: _stamp(path)})

    def remove(self) -> None:
        if self.folder.exists():
            # Tiles first: without their record they would stop the next run.
            for folder in [*filter(Path.is_dir, self.folder.iterdir()), self.folder]:
                shutil.rmtree(folder, ignore_errors=True)  # a cluster's workers may still be writing

    def _wrote(self, name: str) -> bool:
        path = self.files.labels.parent / name
        return path.exists() and self._stored["written"].get(name) == _stamp(path)

    def _read(self) -> dict[str, Any]:
        try:
            stored = json.loads(self._file.read_bytes())
        except (OSError, ValueError):
            return {}
        return stored if isinstance(stored, dict) and stored.keys() >= {"recipe", "scratch", "tile", "written"} else {}

    def _store(self, **entries: Any) -> None:
        self._stored |= entries
        write_json(self._file, self._stored)


def check_records(records: Sequence[Record], tile: int | None, *, inputs: Iterable[Path], overwrite: bool) -> None:
    """As `check_outputs`, for jobs that may have been begun."""
    for record in records:
        record.check(tile, overwrite=overwrite)
    outputs = (path for record in records for path in record.files.paths)
    check_outputs(outputs, inputs=inputs, overwrite=overwrite, own={path for one in records for path in one.written})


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
