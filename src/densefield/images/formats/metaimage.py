"""MetaImage files: .mha, or .mhd beside its voxels. Their world is LPS, and their axes run x first.

As in ITK, the directions come from TransformMatrix alone, and AnatomicalOrientation is ignored.
"""

import re
import textwrap
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from densefield.images.embedded import KEY, text_to_embed, with_embedded
from densefield.images.formats import raw
from densefield.images.guards import damaged, lacks_header
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_image
from densefield.images.modality import modality_code
from densefield.images.stated_grid import (
    StatedGrid,
    has_geometry,
    placed_image,
    stated_grid,
    steps_and_origin,
    stored_sizes,
)
from densefield.images.units import length_unit

_TYPE_NAMES = {
    "i1": "MET_CHAR",
    "i2": "MET_SHORT",
    "i4": "MET_INT",
    "i8": "MET_LONG_LONG",
    "f4": "MET_FLOAT",
    "u1": "MET_UCHAR",
    "u2": "MET_USHORT",
    "u4": "MET_UINT",
    "u8": "MET_ULONG_LONG",
    "f8": "MET_DOUBLE",
}
_TYPES = {name: code for code, name in _TYPE_NAMES.items()} | {"MET_LONG": "i4", "MET_ULONG": "u4"}
# The other names of a field, in the order in which ITK prefers them.
_SYNONYMS = {
    "ElementSpacing": ("ElementSize",),
    "Origin": ("Offset", "Position"),
    "TransformMatrix": ("Rotation", "Orientation"),
    "BinaryDataByteOrderMSB": ("ElementByteOrderMSB",),
}
_LONGEST_VALUE = 400  # ITK cannot read a file with a field of 500 characters, so the embedded text takes several


def read_metaimage(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    with path.open("rb") as stream:
        header = _read_header(stream, path)
        header_end = stream.tell()
    (dimensions,) = header.numbers("NDims", 1, int)
    (channels,) = header.numbers("ElementNumberOfChannels", 1, int, default=[1])
    sizes = [channels, *header.numbers("DimSize", dimensions, int)]
    spatial = [1, 2, 3][:dimensions]
    raw.check_shape(sizes, spatial, path)
    data = raw.channels_first(_read_voxels(header, tuple(sizes[::-1]), header_end), spatial)
    image = _with_geometry(data, header, dimensions)
    image = replace(image, modality=modality_code(header.fields.get("Modality")))
    image = with_embedded(image, header.embedded_text(), path)
    # The format cannot mark colour, but three bytes a voxel are seldom anything else.
    if channels == 3 and data.dtype == np.uint8:
        return replace(image, channel_names=RGB)
    return image


def write_metaimage(path: Path, image: Image) -> None:
    voxels = raw.interleaved(image)
    lines = _grid_lines(image)
    for index, part in enumerate(textwrap.wrap(text_to_embed(image, with_placement=False), _LONGEST_VALUE)):
        lines.append(f"{KEY}{index} = {part}")
    if len(image.data) > 1:
        lines.append(f"ElementNumberOfChannels = {len(image.data)}")
    lines.append(f"ElementType = {_TYPE_NAMES[voxels.dtype.str[1:]]}")
    data_file = _new_data_file(path)
    if data_file:
        lines.append(f"ElementDataFile = {raw.name_in_header(data_file)}")
        raw.write_with_header(path, lines, voxels.data, beside=data_file)
    else:
        content = zlib.compress(voxels.data, 1)
        lines += ["CompressedData = True", f"CompressedDataSize = {len(content)}", "ElementDataFile = LOCAL"]
        raw.write_with_header(path, lines, content)


def metaimage_sources(path: Path) -> list[Path]:
    """List the file that holds the voxels of `path`."""
    with path.open("rb") as stream:
        return [_read_header(stream, path).data_file() or path]


def metaimage_files(path: Path) -> list[Path]:
    """List the files that `write_metaimage` writes."""
    data_file = _new_data_file(path)
    if data_file:
        return [path, data_file]
    return [path]


@dataclass(frozen=True)
class _MetaImageHeader:
    """The text of a header, with methods that parse one field each."""

    fields: dict[str, str]
    path: Path

    def numbers(self, name: str, count: int, kind: type, default: list | None = None) -> list:
        name = self._stored_name(name)
        if name not in self.fields and default is not None:
            return default
        text = self.fields.get(name, "")
        try:
            numbers = [kind(word) for word in text.split()[:count]]
        except ValueError:
            numbers = []
        if not numbers or len(numbers) != count:
            raise damaged(self.path, f"{name} is {text!r}, but should be {count} number(s)")
        return numbers

    def flag(self, name: str, default: bool = False) -> bool:
        name = self._stored_name(name)
        if name not in self.fields:
            return default
        return self.fields[name].upper().startswith(("T", "1"))

    def embedded_text(self) -> str:
        return "".join(self.fields.get(f"{KEY}{index}", "") for index in range(len(self.fields)))

    def data_file(self) -> Path | None:
        """Return the file of the voxels, or None if they follow the header."""
        name = self.fields["ElementDataFile"]
        if name.upper() == "LOCAL":
            return None
        return raw.find_data_file(self.path, name)

    def _stored_name(self, name: str) -> str:
        for synonym in (name, *_SYNONYMS.get(name, ())):
            if synonym in self.fields:
                return synonym
        return name


def _read_header(stream: IO[bytes], path: Path) -> _MetaImageHeader:
    fields: dict[str, str] = {}
    while "ElementDataFile" not in fields:
        line = raw.read_header_line(stream)
        if line is None or "\0" in line:
            raise lacks_header(path, "a MetaImage header that ends in ElementDataFile", export_as="MetaImage")
        field = re.match(r"\s*(\w+)\s*[=:](.*)", line)
        if field:
            name, value = field.groups()
            fields[name] = value.strip()
    return _MetaImageHeader(fields, path)


def _read_voxels(header: _MetaImageHeader, shape: tuple[int, ...], header_end: int) -> np.ndarray:
    type_name = header.fields.get("ElementType", "")
    type_code = _TYPES.get(type_name.removesuffix("_ARRAY"))
    if type_code is None:
        raise damaged(header.path, f"ElementType is {type_name!r}, but should be one of {', '.join(_TYPES)}")
    byte_order = ">" if header.flag("BinaryDataByteOrderMSB") else "<"
    encoding: raw.Encoding = "raw"
    if not header.flag("BinaryData", default=True):
        encoding = "text"
        byte_order = "="
    elif header.flag("CompressedData"):
        encoding = "deflate"

    # HeaderSize is the offset of the voxels in their file, or -1 if they are its last bytes.
    (header_size,) = header.numbers("HeaderSize", 1, int, default=[0])
    skip = -1 if header_size < 0 else 0
    data_file = header.data_file()
    source = data_file or header.path
    with source.open("rb") as stream:
        if header_size > 0:
            stream.seek(header_size)
        elif data_file is None:
            stream.seek(header_end)
        return raw.read_block(stream, shape, np.dtype(byte_order + type_code), encoding, source, skip=skip)


def _with_geometry(data: np.ndarray, header: _MetaImageHeader, dimensions: int) -> Image:
    identity = np.eye(dimensions).ravel().tolist()
    directions = header.numbers("TransformMatrix", dimensions**2, float, default=identity)
    origin = header.numbers("Origin", dimensions, float, default=[0.0] * dimensions)
    spacing = header.numbers("ElementSpacing", dimensions, float, default=[])
    if not spacing and directions == identity and not any(origin):
        return unoriented_image(data, UnorientedHeader())

    steps = np.reshape(directions, (dimensions, dimensions))
    unit = None
    if spacing:
        with np.errstate(invalid="ignore", over="ignore"):  # reported with the affine
            steps = steps * np.array(spacing)[:, None]
        unit = length_unit(header.fields.get("DistanceUnits", ""), header.path)
    image = placed_image(data, steps[:3, :3], np.array(origin[:3]), StatedGrid(unit), header.path)
    if not spacing:
        return replace(image, spacing=None)
    return image


def _new_data_file(path: Path) -> Path | None:
    """Return the file for the voxels, or None if they follow the header."""
    if path.suffix.lower() != ".mhd":
        return None
    return raw.new_data_file(path, ".raw")


def _grid_lines(image: Image) -> list[str]:
    grid = stated_grid(image)
    steps, origin = steps_and_origin(image, grid)
    lengths = np.linalg.norm(steps, axis=1)
    lines = ["ObjectType = Image", f"NDims = {len(steps)}", "BinaryData = True", "BinaryDataByteOrderMSB = False"]
    if has_geometry(image):
        lines.append(f"TransformMatrix = {raw.format_numbers(steps / lengths[:, None])}")
        lines.append(f"Offset = {raw.format_numbers(origin)}")
        if image.spacing is not None or not np.allclose(lengths, 1):
            lines.append(f"ElementSpacing = {raw.format_numbers(lengths)}")
            if grid.unit:
                lines.append(f"DistanceUnits = {grid.unit}")
    lines.append(f"DimSize = {raw.format_numbers(stored_sizes(image, len(steps)))}")
    return lines
