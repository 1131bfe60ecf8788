"""The record of what densefield has written in a folder, by which `--overwrite` tells that from a user's own files.

It is a hidden file with a line of JSON for each event, and the last line about a file counts. Lines are only added, so
a batch of any size records each result at once, and commands that share the folder lose none of each other's.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from densefield.images.files import source_files
from densefield.images.names import LEDGER_FILE, is_image, split_name
from densefield.outputs.result_files import PROBABILITIES_FOLDER

UNFINISHED_SUFFIX = ".unfinished"
# In place of a digest while a file is being written, so that the file is known even if the command is killed.
_WRITING = "writing"


class Ledger:
    """The ledger of `folder`, as it was when it was opened and with what has been recorded through it since."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: dict[str, dict[str, Any]] = {}
        for line in self._read_lines():
            with suppress(ValueError, KeyError, TypeError):  # a line that a full disk has cut short
                entry = json.loads(line)
                self._entries[entry["file"]] = entry

    def __contains__(self, path: Path) -> bool:
        """Whether densefield wrote this file, and nobody has changed it since."""
        recorded = self._entries.get(self._name(path), {}).get("digest")
        if recorded is None:
            return False
        return recorded in (_WRITING, _content_digest(path))

    def notes(self, key: str) -> dict[Path, Any]:
        """What was noted under `key` of each file that is there, even if it has been edited, or is still expected."""
        notes = {}
        for name, entry in self._entries.items():
            path = self.folder / name
            is_expected = "digest" not in entry
            if key in entry.get("note", ()) and (is_expected or path.exists()):
                notes[path] = entry["note"][key]
        return notes

    def expect(self, notes: Mapping[Path, Mapping[str, Any]]) -> None:
        """Note files that are yet to be written, so that a reader can tell if one never was."""
        self._add([{"file": self._name(path), "note": note} for path, note in notes.items() if not path.exists()])

    @contextmanager
    def recording(self, paths: Iterable[Path], note: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Record those of `paths` that the block writes, which the caller has checked that it may.

        `note` is kept with the first of them.
        """
        paths = list(paths)
        earlier = {path: self._entries.get(self._name(path), {}) for path in paths}
        stamps = {path: stamp(path) for path in paths}
        self._add([earlier[path] | {"file": self._name(path), "digest": _WRITING} for path in paths])
        try:
            yield
        finally:
            entries = []
            for path in paths:
                entry = earlier[path]
                if path.exists() and stamp(path) != stamps[path]:
                    entry = {"digest": _content_digest(path)}
                    if note and path == paths[0]:
                        entry["note"] = note
                entries.append(entry | {"file": self._name(path)})
            self._add(entries)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _read_lines(self) -> list[bytes]:
        try:
            return (self.folder / LEDGER_FILE).read_bytes().splitlines()
        except OSError:
            return []

    def _add(self, entries: list[dict[str, Any]]) -> None:
        if not entries:
            return
        # Each starts its line, so that it does not join one that was cut short.
        text = "".join(f"\n{json.dumps(entry)}" for entry in entries)
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / LEDGER_FILE).open("a", encoding="ascii") as stream:
            stream.write(text)
        for entry in entries:
            self._entries[entry["file"]] = entry


def noted_splits(path: Path) -> dict[str, Any]:
    """What each scan was to the model that predicted it, by name, where that is known.

    `path` is a folder of results, its folder of probabilities, or a file in either.
    """
    splits = {}
    for file, split in _ledger_of(path).notes("split").items():
        name, _ = split_name(file)
        splits[name] = split
    return splits


def noted_label_names(path: Path) -> dict[int, str]:
    """The names that the model which predicted these results has for its labels, if that is known."""
    for names in _ledger_of(path).notes("label_names").values():
        return {int(code): name for code, name in names.items()}
    return {}


def _ledger_of(path: Path) -> Ledger:
    folder = path.absolute()
    if is_image(folder):
        folder = folder.parent
    if folder.name == PROBABILITIES_FOLDER:
        folder = folder.parent
    return Ledger(folder)


def stamp(path: Path) -> list[tuple[str, int, int]]:
    """The names, sizes and times of change of an image's files, whose contents could take hours to read."""
    stamps = []
    for file in [*source_files(path), *_files_in(path)]:
        if file.is_file():
            status = file.stat()
            stamps.append((file.name, status.st_size, status.st_mtime_ns))
    return stamps


def _content_digest(path: Path) -> str:
    """Of a file or a Zarr store. Unlike a stamp, it survives copying."""
    digest = hashlib.sha256()
    for file in [path, *_files_in(path)]:
        if file.is_file():
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]


def _files_in(path: Path) -> list[Path]:
    """The files in and below a folder, in a fixed order. A file has none."""
    files = []
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.endswith(UNFINISHED_SUFFIX))
        for name in sorted(names):
            # File managers leave hidden files of their own, which change. Those of Zarr start with ".z".
            if name.startswith(".z") or not name.startswith("."):
                files.append(Path(folder, name))
    return files
