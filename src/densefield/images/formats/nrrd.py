"""NRRD files: .nrrd, or .nhdr beside its voxels. Their axes run fastest first, and any one may hold channels.

A file that is written here states its grid, and nothing else about its source.
"""

import re
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

from densefield.images.axes import USUAL_CHANNELS, find_layout
from densefield.images.embedded import KEY, text_to_embed, with_embedded
from densefield.images.formats import raw, slicer
from densefield.images.formats.voxel_types import is_colour
from densefield.images.guards import damaged, decoding, lacks_header
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_image
from densefield.images.modality import modality_code
from densefield.images.names import suffix_of
from densefield.images.stated_grid import (
    LPS,
    TO_RAS,
    StatedGrid,
    has_geometry,
    placed_image,
    stated_grid,
    steps_and_origin,
    stored_sizes,
)
from densefield.images.units import PIXELS, length_unit, millimetres_or_one

# The names of each NumPy type. The first is the one that is written.
_TYPE_NAMES = {
    "i1": ("int8", "int8_t", "signed char"),
    "u1": ("uint8", "uint8_t", "uchar", "unsigned char"),
    "i2": ("int16", "int16_t", "short", "short int", "signed short", "signed short int"),
    "u2": ("uint16", "uint16_t", "ushort", "unsigned short", "unsigned short int"),
    "i4": ("int32", "int32_t", "int", "signed int"),
    "u4": ("uint32", "uint32_t", "uint", "unsigned int"),
    "i8": ("int64", "int64_t", "longlong", "long long", "long long int", "signed long long", "signed long long int"),
    "u8": ("uint64", "uint64_t", "ulonglong", "unsigned long long", "unsigned long long int"),
    "f4": ("float",),
    "f8": ("double",),
}
_TYPES = {name: code for code, names in _TYPE_NAMES.items() for name in names}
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
_GZIP = zlib.MAX_WBITS | 16
_SPACES_BY_INITIALS = {"lps": LPS, "ras": "right-anterior-superior", "las": "left-anterior-superior"}
_UNKNOWN_KINDS = ("???", "none")
_SPATIAL_KINDS = ("domain", "space", *_UNKNOWN_KINDS)
_COLOUR_KINDS = ("rgb-color", "rgba-color", "3-color")
_MODALITY_KEYS = ("modality", "0008|0060", "dicom_0008_0060_modality")  # ITK and dcm2niix copy DICOM's tag
# "name: value", but not "key:=value". The space may be missing unless the value holds a ":=".
_FIELD = re.compile(r"([A-Za-z ]+):(?!=)(?: |(?!.*:=))(.*)")
# A vector, a quoted string or a word.
_ITEM = re.compile(r'\(([^)]*)\)|"([^"]*)"|(\S+)')

_Value = TypeVar("_Value")


def read_nrrd(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    with path.open("rb") as stream:
        header = _read_header(stream, path)
        header_end = stream.tell()
    (dimension,) = header.numbers("dimension", 1, int)
    sizes = header.numbers("sizes", dimension, int)
    kinds = [kind.lower() for kind in header.items("kinds", dimension, default="???")]
    if "complex" in kinds:
        raise ValueError(f"{path} holds complex voxels, but real numbers were expected. Save its magnitude instead.")

    layout = ""
    spatial = _stated_spatial_axes(header, sizes, kinds)
    if spatial is None:
        layout = _find_layout(sizes, path, as_labels=as_labels, axes=axes)
        spatial = [axis for axis, letter in enumerate(layout) if letter in "ZYX"]
    raw.check_shape(sizes, spatial, path)
    data = raw.channels_first(_read_voxels(header, tuple(sizes[::-1]), header_end), spatial)

    is_segmentation = suffix_of(path) == ".seg.nrrd" or any(key.startswith("Segment0_") for key in header.keys)
    image = _with_geometry(data, header, sizes, spatial, is_segmentation)
    image = with_embedded(replace(image, modality=header.modality()), header.keys.get(KEY), path)
    if _holds_colours(data, kinds, layout, is_segmentation):
        return replace(image, data=data[:3], channel_names=RGB)
    if as_labels:
        return slicer.as_label_map(image, header.keys, path)
    return image


def write_nrrd(path: Path, image: Image) -> None:
    voxels = raw.interleaved(image)
    grid = stated_grid(image)
    keys = {}
    if suffix_of(path) == ".seg.nrrd" or grid.is_segmentation:
        keys = slicer.segment_keys(image)
    if keys and not grid.space:
        grid = replace(grid, space=LPS)  # Slicer needs three axes, even for one slice
    text = text_to_embed(image, with_placement=False)
    if text:
        keys[KEY] = text

    type_name = _TYPE_NAMES[voxels.dtype.str[1:]][0]
    lines = ["NRRD0004", f"type: {type_name}", *_grid_lines(image, grid), "endian: little", "encoding: gzip"]
    for key, value in keys.items():
        lines.append(f"{key}:={_escape(value)}")
    data_file = _new_data_file(path)
    if data_file:
        lines.append(f"data file: {raw.name_in_header(data_file)}")
    else:
        lines.append("")
    raw.write_with_header(path, lines, zlib.compress(voxels.data, 1, wbits=_GZIP), beside=data_file)


def nrrd_sources(path: Path) -> list[Path]:
    """List the file that holds the voxels of `path`."""
    with path.open("rb") as stream:
        return [_read_header(stream, path).voxels_path()]


def nrrd_files(path: Path) -> list[Path]:
    """List the files that `write_nrrd` writes."""
    data_file = _new_data_file(path)
    if data_file:
        return [path, data_file]
    return [path]


# Parsing the header


@dataclass(frozen=True)
class _NrrdHeader:
    """The text of a header, with methods that parse one field each.

    Attributes:
        fields: The format's own entries, named in lower case without spaces.
        keys: The entries that the file's writer added.
    """

    fields: dict[str, str]
    keys: dict[str, str]
    path: Path

    def all_items(self, name: str) -> list[str]:
        """Split a field into its vectors, quoted strings or words."""
        return ["".join(groups) for groups in _ITEM.findall(self.fields.get(name, ""))]

    def items(self, name: str, count: int, default: str | None = None) -> list[str]:
        """Return exactly `count` items. Each is `default`, if that is given and the field is missing."""
        if name not in self.fields and default is not None:
            return [default] * count
        items = self.all_items(name)
        if not items or len(items) != count:
            raise damaged(self.path, f"{name} is {self.fields.get(name, '')!r}, but should have {count} value(s)")
        return items

    def numbers(self, name: str, count: int, kind: type, default: str | None = None) -> list:
        items = self.items(name, count, default)
        with decoding(self.path):
            return [kind(item) for item in items]

    def vectors(self, name: str, count: int) -> np.ndarray:
        """Return a row of x, y and z for each vector, and a row of NaN for `none`."""
        items = self.items(name, count, default="none")
        rows = np.full((count, 3), np.nan)
        with decoding(self.path):
            for row, item in zip(rows, items, strict=True):
                if item.lower() != "none":
                    coordinates = [float(text) for text in item.split(",")]
                    row[:] = [*coordinates, 0.0][:3]  # a plane has no z, and a fourth coordinate is time
        return rows

    def choice(self, name: str, choices: Mapping[str, _Value]) -> _Value:
        text = self.fields.get(name, "").lower()
        if text not in choices:
            raise ValueError(
                f"{self.path} has the {name} {text!r}, but one of {', '.join(choices)} was expected. "
                "Correct the header, or export the image again."
            )
        return choices[text]

    def space(self) -> str | None:
        """Return the anatomical space, if it is one of `TO_RAS`, with or without time."""
        name = re.sub("[-_ ]+", "-", self.fields.get("space", "").lower()).removesuffix("-time")
        if name in TO_RAS:
            return name
        return _SPACES_BY_INITIALS.get(name.removesuffix("t"))

    def modality(self) -> str | None:
        for key, value in self.keys.items():
            if key.lower() in _MODALITY_KEYS:
                return modality_code(value)
        return None

    def voxels_path(self) -> Path:
        if "datafile" in self.fields:
            return raw.find_data_file(self.path, self.fields["datafile"])
        return self.path


def _read_header(stream: IO[bytes], path: Path) -> _NrrdHeader:
    if not stream.readline(16).startswith(b"NRRD"):
        raise lacks_header(path, "a NRRD header", export_as="NRRD")
    fields: dict[str, str] = {}
    keys: dict[str, str] = {}
    while True:
        line = raw.read_header_line(stream)
        if not line:  # an empty line ends the header, as does the end of the file
            return _NrrdHeader(fields, keys, path)
        if line.startswith("#"):
            continue
        field = _FIELD.fullmatch(line)
        if field:
            name, value = field.groups()
            fields[name.replace(" ", "").lower()] = value.strip()
        elif ":=" in line:
            key, _, value = line.partition(":=")
            keys[key] = _unescape(value)
        elif "datafile" not in fields:  # which a list of files may follow
            raise damaged(path, f"its header has the line {line[:40]!r}")


def _escape(value: str) -> str:
    return value.replace("\\", "\\\\").replace("\n", "\\n")


def _unescape(value: str) -> str:
    return re.sub(r"\\([n\\])", lambda escape: escape[1].replace("n", "\n"), value)


# Reading


def _stated_spatial_axes(header: _NrrdHeader, sizes: list[int], kinds: list[str]) -> list[int] | None:
    """List the axes that lie in space. Return None if the header does not say which axis, if any, holds channels."""
    spatial = [axis for axis, kind in enumerate(kinds) if kind in _SPATIAL_KINDS]
    if "spacedirections" in header.fields:
        directions = header.vectors("spacedirections", len(sizes))
        with_direction = [axis for axis in spatial if not np.isnan(directions[axis, :2]).all()]
        return with_direction[:3]  # ITK writes a series of volumes as four axes in space
    states_kinds = any(kind not in _UNKNOWN_KINDS for kind in kinds)
    if len(spatial) < 3 or (len(spatial) == 3 and states_kinds):
        return spatial
    spacings, _ = _spacings_and_starts(header, sizes)
    with_spacing = [axis for axis in spatial if not np.isnan(spacings[axis])]
    if len(with_spacing) == 3:
        return with_spacing
    longer_than_one = [axis for axis in spatial if sizes[axis] > 1]
    if states_kinds and len(longer_than_one) == 3:
        return longer_than_one
    return None


def _find_layout(sizes: list[int], path: Path, *, as_labels: bool, axes: str | None) -> str:
    """Return the letters of unnamed axes, fastest first. Only C counts: the format fixes the order of x, y and z."""
    shape = tuple(sizes[::-1])
    layout = find_layout(shape, path, as_labels=as_labels, axes=axes)
    lengths = dict(zip(layout, shape, strict=True))
    if min(lengths["Y"], lengths["X"]) in USUAL_CHANNELS and lengths.get("C", 1) > max(USUAL_CHANNELS):
        raise ValueError(
            f"{path} has shape {shape}, to which --axes {axes} gives {lengths['C']} channels. Name its axes in that "
            "order, which is the reverse of its header's sizes and of the array that nrrd.write was given by default."
        )
    return layout[::-1]


def _read_voxels(header: _NrrdHeader, shape: tuple[int, ...], header_end: int) -> np.ndarray:
    type_code = header.choice("type", _TYPES)
    encoding = header.choice("encoding", _ENCODINGS)
    dtype = np.dtype(type_code)
    if dtype.itemsize > 1 and encoding != "text":
        dtype = np.dtype(header.choice("endian", {"little": "<", "big": ">"}) + type_code)
    (line_skip,) = header.numbers("lineskip", 1, int, default="0")
    (byte_skip,) = header.numbers("byteskip", 1, int, default="0")
    source = header.voxels_path()
    with source.open("rb") as stream:
        if "datafile" not in header.fields:
            stream.seek(header_end)
        for _ in range(line_skip):
            if not stream.readline():
                break
        return raw.read_block(stream, shape, dtype, encoding, source, skip=byte_skip)


def _holds_colours(data: np.ndarray, kinds: list[str], layout: str, is_segmentation: bool) -> bool:
    channels = 4 if "rgba-color" in kinds else 3
    if len(data) != channels:
        return False
    if any(kind in _COLOUR_KINDS for kind in kinds):
        return True
    # SimpleITK calls every voxel of several values a vector.
    is_vector = "vector" in kinds or layout.startswith("C")
    return is_vector and data.dtype == np.uint8 and not is_segmentation


def _with_geometry(
    data: np.ndarray, header: _NrrdHeader, sizes: list[int], spatial: list[int], is_segmentation: bool
) -> Image:
    origin = header.vectors("spaceorigin", 1)[0]
    origin[np.isnan(origin)] = 0
    if "spacedirections" in header.fields:
        steps = header.vectors("spacedirections", len(sizes))[spatial]
        unit_names = header.all_items("spaceunits")
    else:
        spacings, starts = _spacings_and_starts(header, sizes)
        # Along x, y and z, of which a 2D file lacks the last.
        spacings = np.append(spacings[spatial], np.nan)[:3]
        starts = np.append(starts[spatial], 0)[:3]
        if np.isnan(spacings[: data.ndim - 1]).any():
            if not np.isnan(spacings).all():
                warnings.warn(f"{header.path} states a spacing for only some axes, so it has none.", stacklevel=2)
            return unoriented_image(data, UnorientedHeader())
        steps = np.diag(spacings)[: len(spatial)]
        origin = origin + starts
        stored_units = header.items("units", len(sizes), default="")
        unit_names = [stored_units[axis] for axis in spatial]

    unit, scales = _common_unit(unit_names, header.path)
    grid = StatedGrid(unit, header.space(), is_segmentation=is_segmentation)
    image = placed_image(data, steps * scales, origin * scales, grid, header.path)
    if any(name.lower() in PIXELS for name in unit_names):
        return replace(image, spacing=None, unit=None)
    return image


def _spacings_and_starts(header: _NrrdHeader, sizes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the spacing, or NaN, and the first voxel's centre along every axis of a file with no directions."""
    stated = np.array(header.numbers("spacings", len(sizes), float, default="nan"))
    lows = np.array(header.numbers("axismins", len(sizes), float, default="nan"))
    highs = np.array(header.numbers("axismaxs", len(sizes), float, default="nan"))
    field = "centers" if "centers" in header.fields else "centerings"
    # The ends of an axis are the centres of its outer voxels if they are nodes, and their edges if they are cells.
    is_node = np.array(header.items(field, len(sizes), default="cell")) == "node"
    intervals = np.where(is_node, np.array(sizes) - 1, np.array(sizes))
    with np.errstate(invalid="ignore", over="ignore"):  # what is unknown stays NaN
        spacings = np.where(np.isnan(stated), (highs - lows) / np.maximum(intervals, 1), stated)
        starts = np.nan_to_num(lows + np.where(is_node, 0, spacings / 2))
    return spacings, starts


def _common_unit(names: list[str], path: Path) -> tuple[str | None, np.ndarray]:
    """Return the first unit that the file states, and the factors that turn x, y and z into it."""
    units = [length_unit(name, path) for name in names[:3]]
    stated_units = [unit for unit in units if unit]
    if not stated_units:
        return None, np.ones(3)
    while len(units) < 3:
        units.append(units[-1])
    common = stated_units[0]
    lengths = np.array([millimetres_or_one(unit or common) for unit in units])
    return common, lengths / millimetres_or_one(common)


# Writing


def _new_data_file(path: Path) -> Path | None:
    """Return the file for the voxels, or None if they follow the header."""
    if path.suffix.lower() != ".nhdr":
        return None
    return raw.new_data_file(path, ".raw.gz")  # not .raw, which may belong to a .mhd of the same name


def _grid_lines(image: Image, grid: StatedGrid) -> list[str]:
    steps, origin = steps_and_origin(image, grid)
    sizes = list(stored_sizes(image, len(steps)))
    kinds = ["domain"] * len(steps)
    directions = [f"({raw.format_numbers(step, ',')})" for step in steps]
    if len(image.data) > 1:
        channel_kind = "RGB-color" if is_colour(image) else "list"
        sizes.insert(0, len(image.data))
        kinds.insert(0, channel_kind)
        directions.insert(0, "none")
    lines = [f"dimension: {len(sizes)}", f"sizes: {raw.format_numbers(sizes)}", f"kinds: {' '.join(kinds)}"]
    if not has_geometry(image):
        return lines

    if len(steps) == 3:
        lines.append(f"space: {grid.space or LPS}")
    else:
        lines.append("space dimension: 2")
    lines.append(f"space directions: {' '.join(directions)}")
    lines.append(f"space origin: ({raw.format_numbers(origin, ',')})")
    unit = grid.unit
    if image.spacing is None and isinstance(image.header, StatedGrid):
        unit = "pixel"
    if unit:
        lines.append("space units: " + " ".join([f'"{unit}"'] * len(steps)))
    return lines
