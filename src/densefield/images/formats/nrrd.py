"""NRRD files: .nrrd, or .nhdr beside its voxels. Their axes run fastest first, and any one may hold channels."""

import re
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

from densefield.images.atomic import atomic_write, write_together
from densefield.images.formats import raw, slicer
from densefield.images.guards import damaged, decoding
from densefield.images.image import RGB, Image
from densefield.images.names import suffix_of
from densefield.images.stated_grid import (
    LPS,
    PIXELS,
    TO_RAS,
    StatedGrid,
    as_text,
    channels_first,
    check_shape,
    length_unit,
    millimetres,
    placed_image,
    stated_grid,
    states_nothing,
    steps_and_origin,
)
from densefield.images.unplaced import Unplaced, unplaced_image

_SPELLINGS = {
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
_TYPES = {name: code for code, names in _SPELLINGS.items() for name in names.split(", ")}
_ENCODINGS: dict[str, raw.Encoding] = {
    "raw": "raw",
    "gzip": "deflate",
    "gz": "deflate",
    "bzip2": "bzip2",
    "bz2": "bzip2",
    "ascii": "text",
    "text": "text",
    "txt": "text",
}
_INITIALS = {"".join(word[0] for word in space.split("-")): space for space in TO_RAS}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_COLOUR_KINDS = ("rgb-color", "rgba-color", "3-color")
# A vector, a quoted string or a word.
_ITEM = re.compile(r'\(([^)]*)\)|"([^"]*)"|(\S+)')

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class _Header:
    """`fields` are the format's own, named in lower case without spaces. `keys` are the writer's additions."""

    fields: dict[str, str]
    keys: dict[str, str]
    path: Path

    def items(self, name: str, count: int, default: str | None = None) -> list[str]:
        if name not in self.fields and default is not None:
            return [default] * count
        items = ["".join(groups) for groups in _ITEM.findall(self.fields.get(name, ""))]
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


def read_nrrd(path: Path, *, as_labels: bool) -> Image:
    with path.open("rb") as stream:
        header = _read_header(stream, path)
        header_end = stream.tell()
    (axes,) = header.numbers("dimension", 1, int)
    sizes = header.numbers("sizes", axes, int)
    kinds = [kind.lower() for kind in header.items("kinds", axes, "???")]
    if "complex" in kinds:
        raise ValueError(f"{path} holds complex voxels, but real numbers were expected. Save its magnitude instead.")
    spatial = _spatial_axes(header, sizes, kinds)
    check_shape(sizes, spatial, path)
    data = channels_first(_read_voxels(header, tuple(sizes[::-1]), header_end), spatial)
    is_segmentation = suffix_of(path) == ".seg.nrrd" or any(key.startswith("Segment0_") for key in header.keys)
    image = _with_geometry(data, header, sizes, spatial, is_segmentation)
    # SimpleITK calls every voxel of several values a vector.
    may_be_colour = "vector" in kinds and data.dtype == np.uint8 and not is_segmentation
    if (may_be_colour or any(kind in _COLOUR_KINDS for kind in kinds)) and len(data) == 3 + ("rgba-color" in kinds):
        return replace(image, data=data[:3], channel_names=RGB)
    return slicer.as_label_map(image, header.keys, path) if as_labels else image


def write_nrrd(path: Path, image: Image) -> None:
    voxels, grid = raw.interleaved(image), stated_grid(image)
    is_segmentation = suffix_of(path) == ".seg.nrrd" or grid.is_segmentation
    keys = slicer.segment_keys(image) if is_segmentation else {}
    lines = [
        "NRRD0004",
        f"type: {_SPELLINGS[voxels.dtype.str[1:]].split(',')[0]}",
        # Slicer needs three axes, even for one slice.
        *_grid_lines(image, replace(grid, space=grid.space or LPS) if keys else grid),
        "endian: little",
        "encoding: gzip",
        *(f"{key}:=" + value.replace("\\", "\\\\").replace("\n", "\\n") for key, value in keys.items()),
    ]
    content = zlib.compress(voxels.data, 1, wbits=zlib.MAX_WBITS | 16)
    _, *beside = nrrd_files(path)
    if beside:
        header = raw.header_bytes([*lines, f"data file: {raw.data_reference(beside[0])}"])
        write_together({path: lambda to: to.write_bytes(header), beside[0]: lambda to: to.write_bytes(content)})
        return
    with atomic_write(path) as temporary, temporary.open("wb") as stream:
        stream.writelines([raw.header_bytes([*lines, ""]), content])


def nrrd_files(path: Path) -> list[Path]:
    # Not .raw, which may belong to a .mhd of the same name.
    return [path, raw.data_path(path, ".raw.gz")] if path.suffix.lower() == ".nhdr" else [path]


def nrrd_sources(path: Path) -> list[Path]:
    with path.open("rb") as stream:
        return [_voxels_path(_read_header(stream, path))]


def _voxels_path(header: _Header) -> Path:
    return raw.data_file(header.path, header.fields["datafile"]) if "datafile" in header.fields else header.path


def _read_header(stream: IO[bytes], path: Path) -> _Header:
    if not stream.readline(16).startswith(b"NRRD"):
        raise ValueError(
            f"{path} does not start with a NRRD header: it is empty, truncated or in another format. "
            "Export it again as NRRD."
        )
    fields, keys = {}, {}
    while line := raw.header_line(stream):
        if line.startswith("#"):
            continue
        if match := re.fullmatch(r"([A-Za-z ]+):(?!=)(?: |(?!.*:=))(.*)", line):
            fields[match[1].replace(" ", "").lower()] = match[2].strip()
        elif ":=" in line:
            key, _, value = line.partition(":=")
            keys[key] = re.sub(r"\\([n\\])", lambda escape: escape[1].replace("n", "\n"), value)
        elif "datafile" not in fields:  # which a list of files may follow
            raise damaged(path, f"its header has the line {line[:40]!r}")
    return _Header(fields, keys, path)


def _spatial_axes(header: _Header, sizes: list[int], kinds: list[str]) -> list[int]:
    spatial = [axis for axis, kind in enumerate(kinds) if kind in _SPATIAL_KINDS]
    if "spacedirections" in header.fields:
        # ITK writes a series of volumes as four axes in space.
        directions = header.vectors("spacedirections", len(sizes))
        return [axis for axis in spatial if not np.isnan(directions[axis, :2]).all()][:3]
    if len(spatial) > 3:
        spacings = header.numbers("spacings", len(sizes), float, "nan")
        for chosen in ([a for a in spatial if not np.isnan(spacings[a])], [a for a in spatial if sizes[a] > 1]):
            if len(chosen) == 3:
                return chosen
        raise ValueError(
            f"{header.path} has shape {tuple(sizes)}, and does not say which axis holds channels. "
            "Add a line such as 'kinds: list domain domain domain' to its header."
        )
    return spatial


def _read_voxels(header: _Header, shape: tuple[int, ...], header_end: int) -> np.ndarray:
    dtype = np.dtype(header.choice("type", _TYPES))
    encoding = header.choice("encoding", _ENCODINGS)
    if dtype.itemsize > 1 and encoding != "text":
        dtype = np.dtype(header.choice("endian", {"little": "<", "big": ">"}) + dtype.str[1:])
    (lines,), (skip,) = (header.numbers(name, 1, int, "0") for name in ("lineskip", "byteskip"))
    source = _voxels_path(header)
    with source.open("rb") as stream:
        stream.seek(0 if "datafile" in header.fields else header_end)
        while lines > 0 and stream.readline():
            lines -= 1
        return raw.read_block(stream, shape, dtype, encoding, source, skip=skip)


def _with_geometry(
    data: np.ndarray, header: _Header, sizes: list[int], spatial: list[int], is_segmentation: bool
) -> Image:
    origin = np.nan_to_num(header.vectors("spaceorigin", 1)[0], posinf=np.inf, neginf=-np.inf)
    if "spacedirections" in header.fields:
        steps = header.vectors("spacedirections", len(sizes))[spatial]
        names = ["".join(groups) for groups in _ITEM.findall(header.fields.get("spaceunits", ""))]
    else:
        spacings, start = _along_axes(header, sizes, spatial)
        if np.isnan(spacings[: data.ndim - 1]).any():
            if not np.isnan(spacings).all():
                warnings.warn(f"{header.path} states a spacing for only some axes, so it has none.", stacklevel=2)
            return unplaced_image(data, Unplaced())
        steps, origin = np.diag(spacings)[: len(spatial)], origin + start
        names = [header.items("units", len(sizes), "")[axis] for axis in spatial]
    units = [length_unit(name, header.path) for name in (names + (names[-1:] or [""]) * 3)[:3]]
    unit = next(filter(None, units), None)
    scales = np.array([millimetres(own or unit) for own in units]) / millimetres(unit)
    grid = StatedGrid(unit, _space(header), is_segmentation=is_segmentation)
    image = placed_image(data, steps * scales, origin * scales, grid, header.path)
    return replace(image, spacing=None, unit=None) if any(name.lower() in PIXELS for name in names) else image


def _along_axes(header: _Header, sizes: list[int], spatial: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The spacing and the first voxel's centre, in x, y and z, of a file that states no directions."""
    spacings, lows, highs = (
        np.array(header.numbers(name, len(sizes), float, "nan")) for name in ("spacings", "axismins", "axismaxs")
    )
    centres = header.items("centers" if "centers" in header.fields else "centerings", len(sizes), "cell")
    is_node = np.array(centres) == "node"
    with np.errstate(invalid="ignore", over="ignore"):  # what is unknown stays NaN
        spacings = np.where(np.isnan(spacings), (highs - lows) / np.maximum(np.array(sizes) - is_node, 1), spacings)
        start = np.nan_to_num(lows + np.where(is_node, 0, spacings / 2))
    return np.append(spacings[spatial], np.nan)[:3], np.append(start[spatial], 0)[:3]


def _space(header: _Header) -> str | None:
    name = re.sub("[-_ ]+", "-", header.fields.get("space", "").lower()).removesuffix("-time")
    return name if name in TO_RAS else _INITIALS.get(name.removesuffix("t"))


def _grid_lines(image: Image, grid: StatedGrid) -> list[str]:
    steps, origin = steps_and_origin(image, grid)
    has_channels = len(image.data) > 1
    sizes = [len(image.data)] * has_channels + [*image.data.shape[:0:-1], 1][: len(steps)]
    kinds = ["RGB-color" if raw.is_colour(image) else "list"] * has_channels + ["domain"] * len(steps)
    lines = [f"dimension: {len(sizes)}", f"sizes: {as_text(np.array(sizes))}", f"kinds: {' '.join(kinds)}"]
    if states_nothing(image):
        return lines
    unit = "pixel" if image.spacing is None and isinstance(image.header, StatedGrid) else grid.unit
    directions = ["none"] * has_channels + [f"({as_text(step, ',')})" for step in steps]
    return [
        *lines,
        f"space: {grid.space or LPS}" if len(steps) == 3 else "space dimension: 2",
        f"space directions: {' '.join(directions)}",
        f"space origin: ({as_text(origin, ',')})",
        *["space units:" + f' "{unit}"' * len(steps)] * bool(unit),
    ]
