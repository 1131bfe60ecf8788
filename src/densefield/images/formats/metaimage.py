"""MetaImage files: .mha, or .mhd beside its voxels. Their world is LPS, and their axes run x first."""

import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from densefield.images.formats import raw
from densefield.images.formats.text_headers import (
    as_text,
    data_file,
    data_path,
    data_reference,
    header_line,
    write_with_header,
)
from densefield.images.guards import damaged, lacks_header
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_image
from densefield.images.stated_grid import StatedGrid, placed_image, stated_grid, states_nothing, steps_and_origin
from densefield.images.units import length_unit

_NAMES = {
    **{"i1": "MET_CHAR", "i2": "MET_SHORT", "i4": "MET_INT", "i8": "MET_LONG_LONG", "f4": "MET_FLOAT"},
    **{"u1": "MET_UCHAR", "u2": "MET_USHORT", "u4": "MET_UINT", "u8": "MET_ULONG_LONG", "f8": "MET_DOUBLE"},
}
_TYPES = {name: code for code, name in _NAMES.items()} | {"MET_LONG": "i4", "MET_ULONG": "u4"}
# Synonyms, with the one that ITK prefers first.
_SPACING = ("ElementSpacing", "ElementSize")
_ORIGIN = ("Origin", "Offset", "Position")
_DIRECTIONS = ("TransformMatrix", "Rotation", "Orientation")
_IS_BIG_ENDIAN = ("BinaryDataByteOrderMSB", "ElementByteOrderMSB")

_Fields = dict[str, str]


def read_metaimage(path: Path) -> Image:
    with path.open("rb") as stream:
        fields = _read_header(stream, path)
        header_end = stream.tell()
    (axes,) = _numbers(fields, ("NDims",), 1, int, path)
    (components,) = _numbers(fields, ("ElementNumberOfChannels",), 1, int, path, default=[1])
    sizes = [components, *_numbers(fields, ("DimSize",), axes, int, path)]
    spatial = list(range(1, min(axes, 3) + 1))
    raw.check_shape(sizes, spatial, path)
    data = raw.channels_first(_read_voxels(fields, tuple(sizes[::-1]), header_end, path), spatial)
    image = _with_geometry(data, fields, axes, path)
    # The format cannot mark colour, but three bytes a voxel are seldom anything else.
    return replace(image, channel_names=RGB) if components == 3 and data.dtype == np.uint8 else image


def write_metaimage(path: Path, image: Image) -> None:
    voxels, grid = raw.interleaved(image), stated_grid(image)
    steps, origin = steps_and_origin(image, grid)
    lengths = np.linalg.norm(steps, axis=1)
    lines = ["ObjectType = Image", f"NDims = {len(steps)}", "BinaryData = True", "BinaryDataByteOrderMSB = False"]
    if not states_nothing(image):
        lines += [f"TransformMatrix = {as_text(steps / lengths[:, None])}", f"Offset = {as_text(origin)}"]
        if image.spacing is not None or not np.allclose(lengths, 1):
            lines += [f"ElementSpacing = {as_text(lengths)}", *[f"DistanceUnits = {grid.unit}"] * bool(grid.unit)]
    lines += [
        f"DimSize = {as_text(np.array([*image.data.shape[:0:-1], 1][: len(steps)]))}",
        *[f"ElementNumberOfChannels = {len(image.data)}"] * (len(image.data) > 1),
        f"ElementType = {_NAMES[voxels.dtype.str[1:]]}",
    ]
    _, *beside = metaimage_files(path)
    if beside:
        lines.append(f"ElementDataFile = {data_reference(beside[0])}")
        write_with_header(path, lines, voxels.data, beside=beside[0])
    else:
        content = zlib.compress(voxels.data, 1)
        lines += ["CompressedData = True", f"CompressedDataSize = {len(content)}", "ElementDataFile = LOCAL"]
        write_with_header(path, lines, content)


def metaimage_files(path: Path) -> list[Path]:
    return [path, data_path(path, ".raw")] if path.suffix.lower() == ".mhd" else [path]


def metaimage_sources(path: Path) -> list[Path]:
    with path.open("rb") as stream:
        return [_detached(_read_header(stream, path), path) or path]


def _detached(fields: _Fields, path: Path) -> Path | None:
    name = fields["ElementDataFile"]
    return None if name.upper() == "LOCAL" else data_file(path, name)


def _read_header(stream: IO[bytes], path: Path) -> _Fields:
    fields: _Fields = {}
    while "ElementDataFile" not in fields:
        line = header_line(stream)
        if line is None or "\0" in line:
            raise lacks_header(path, "a MetaImage header that ends in ElementDataFile", export_as="MetaImage")
        if match := re.match(r"\s*(\w+)\s*[=:](.*)", line):
            fields[match[1]] = match[2].strip()
    return fields


def _numbers(
    fields: _Fields, keys: tuple[str, ...], count: int, kind: type, path: Path, default: list | None = None
) -> list:
    key = next((key for key in keys if key in fields), keys[0])
    if key not in fields and default is not None:
        return default
    try:
        numbers = [kind(word) for word in fields.get(key, "").split()[:count]]
    except ValueError:
        numbers = []
    if not numbers or len(numbers) != count:
        raise damaged(path, f"{key} is {fields.get(key, '')!r}, but should be {count} number(s)")
    return numbers


def _is_true(fields: _Fields, keys: tuple[str, ...], default: bool = False) -> bool:
    return next((fields[key].upper().startswith(("T", "1")) for key in keys if key in fields), default)


def _read_voxels(fields: _Fields, shape: tuple[int, ...], header_end: int, path: Path) -> np.ndarray:
    name = fields.get("ElementType", "")
    if not (code := _TYPES.get(name.removesuffix("_ARRAY"))):
        raise damaged(path, f"ElementType is {name!r}, but should be one of {', '.join(_TYPES)}")
    dtype = np.dtype((">" if _is_true(fields, _IS_BIG_ENDIAN) else "<") + code)
    encoding: raw.Encoding = "deflate" if _is_true(fields, ("CompressedData",)) else "raw"
    if not _is_true(fields, ("BinaryData",), default=True):
        encoding, dtype = "text", np.dtype(code)
    (header_size,) = _numbers(fields, ("HeaderSize",), 1, int, path, default=[0])
    detached = _detached(fields, path)
    source = detached or path
    with source.open("rb") as stream:
        stream.seek(header_size if header_size > 0 else 0 if detached else header_end)
        return raw.read_block(stream, shape, dtype, encoding, source, skip=-1 if header_size < 0 else 0)


def _with_geometry(data: np.ndarray, fields: _Fields, axes: int, path: Path) -> Image:
    identity = np.eye(axes).ravel().tolist()
    directions = _numbers(fields, _DIRECTIONS, axes**2, float, path, default=identity)
    origin = _numbers(fields, _ORIGIN, axes, float, path, default=[0.0] * axes)
    spacing = _numbers(fields, _SPACING, axes, float, path, default=[])
    if not spacing and directions == identity and not any(origin):
        return unoriented_image(data, UnorientedHeader())
    with np.errstate(invalid="ignore", over="ignore"):  # reported with the affine
        steps = np.reshape(directions, (axes, axes)) * np.reshape(spacing or 1.0, (-1, 1))
    grid = StatedGrid(length_unit(fields.get("DistanceUnits", ""), path) if spacing else None)
    image = placed_image(data, steps[:3, :3], np.array(origin[:3]), grid, path)
    return image if spacing else replace(image, spacing=None)
