"""Parse the text at the start of a NRRD file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

from densefield.images.formats.text_headers import data_file, header_line
from densefield.images.guards import damaged, decoding, lacks_header

SPELLINGS = {
    "i1": "int8, int8_t, signed char",
    "u1": "uint8, uint8_t, uchar, unsigned char",
    "i2": "int16, int16_t, short, short int, signed short, signed short int",
    "u2": "uint16, uint16_t, ushort, unsigned short, unsigned short int",
    "i4": "int32, int32_t, int, signed int",
    "u4": "uint32, uint32_t, uint, unsigned int",
    "i8": "int64, int64_t, longlong, long long, long long int, signed long long, signed long long int",
    "u8": "uint64, uint64_t, ulonglong, unsigned long long, unsigned long long int",
    "f4": "float",
    "f8": "double",
}
TYPES = {name: code for code, names in SPELLINGS.items() for name in names.split(", ")}
# A vector, a quoted string or a word.
_ITEM = re.compile(r'\(([^)]*)\)|"([^"]*)"|(\S+)')

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Header:
    """`fields` are the format's own, named in lower case without spaces. `keys` are the writer's additions."""

    fields: dict[str, str]
    keys: dict[str, str]
    path: Path

    def any_items(self, name: str) -> list[str]:
        return ["".join(groups) for groups in _ITEM.findall(self.fields.get(name, ""))]

    def items(self, name: str, count: int, default: str | None = None) -> list[str]:
        if name not in self.fields and default is not None:
            return [default] * count
        items = self.any_items(name)
        if not items or len(items) != count:
            raise damaged(self.path, f"{name} is {self.fields.get(name, '')!r}, but should have {count} value(s)")
        return items

    def numbers(self, name: str, count: int, kind: type, default: str | None = None) -> list:
        items = self.items(name, count, default)
        with decoding(self.path):
            return [kind(item) for item in items]

    def vectors(self, name: str, count: int) -> np.ndarray:
        """A row each, of NaN for `none`. A fourth coordinate is time."""
        items = self.items(name, count, "none")
        rows = np.full((count, 3), np.nan)
        with decoding(self.path):
            for row, item in zip(rows, items, strict=True):
                if item.lower() != "none":
                    row[:] = [*map(float, item.split(",")), 0.0][:3]
        return rows

    def choice(self, name: str, choices: Mapping[str, _Value]) -> _Value:
        if (found := self.fields.get(name, "").lower()) not in choices:
            raise ValueError(
                f"{self.path} has the {name} {found!r}, but one of {', '.join(choices)} was expected. "
                "Correct the header, or export the image again."
            )
        return choices[found]

    def voxels_path(self) -> Path:
        return data_file(self.path, self.fields["datafile"]) if "datafile" in self.fields else self.path


def read_header(stream: IO[bytes], path: Path) -> Header:
    if not stream.readline(16).startswith(b"NRRD"):
        raise lacks_header(path, "a NRRD header", export_as="NRRD")
    fields, keys = {}, {}
    while line := header_line(stream):
        if line.startswith("#"):
            continue
        if match := re.fullmatch(r"([A-Za-z ]+):(?!=)(?: |(?!.*:=))(.*)", line):
            fields[match[1].replace(" ", "").lower()] = match[2].strip()
        elif ":=" in line:
            key, _, value = line.partition(":=")
            keys[key] = re.sub(r"\\([n\\])", lambda escape: escape[1].replace("n", "\n"), value)
        elif "datafile" not in fields:  # which a list of files may follow
            raise damaged(path, f"its header has the line {line[:40]!r}")
    return Header(fields, keys, path)


def nrrd_sources(path: Path) -> list[Path]:
    with path.open("rb") as stream:
        return [read_header(stream, path).voxels_path()]
