"""The JSON files that BIDS and nnU-Net keep beside an image."""

import json
import re
from pathlib import Path
from typing import Any

from densefield.images.guards import damaged
from densefield.images.names import suffix_of

_CHANNEL_NUMBER = re.compile(r"_[0-9]{4}$")


def bids_sources(path: Path) -> list[Path]:
    """List the side file of a NIfTI file, if it has one."""
    return _existing(path, [_stem(path)])


def nnunet_sources(path: Path) -> list[Path]:
    """List the side file of a TIFF, if it has one: CASE.json serves both CASE.tif and CASE_0000.tif."""
    stem = _stem(path)
    return _existing(path, [stem, _CHANNEL_NUMBER.sub("", stem)])


def read_entry(side_files: list[Path], key: str) -> tuple[Any, Path] | None:
    """Return the value of `key` in the first file that has it, and that file."""
    for file in side_files:
        content = file.read_bytes()
        if f'"{key}"'.encode() not in content:  # any program may keep a file of this name, in any state
            continue
        try:
            entries = json.loads(content.decode("utf-8-sig", errors="replace"), strict=False)
        except ValueError as error:
            raise damaged(file, str(error)) from error
        if isinstance(entries, dict) and key in entries:
            return entries[key], file
    return None


def _stem(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def _existing(path: Path, stems: list[str]) -> list[Path]:
    files = [path.parent / f"{stem}.json" for stem in dict.fromkeys(stems)]
    return [file for file in files if file.is_file()]
