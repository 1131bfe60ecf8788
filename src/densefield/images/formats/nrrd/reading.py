"""Read a NRRD file's voxels, and place them as its header says."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from densefield.images.axes import USUAL_CHANNELS, find_layout
from densefield.images.formats import raw, slicer
from densefield.images.formats.nrrd.header import TYPES, Header, read_header
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_image
from densefield.images.names import suffix_of
from densefield.images.stated_grid import TO_RAS, StatedGrid, placed_image
from densefield.images.units import PIXELS, length_unit, millimetres_or_one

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
_NO_KINDS = ("???", "none")
_SPATIAL_KINDS = ("domain", "space", *_NO_KINDS)
_COLOUR_KINDS = ("rgb-color", "rgba-color", "3-color")


def read_nrrd(path: Path, *, as_labels: bool, axes: str | None) -> Image:
    with path.open("rb") as stream:
        header = read_header(stream, path)
        header_end = stream.tell()
    (dimension,) = header.numbers("dimension", 1, int)
    sizes = header.numbers("sizes", dimension, int)
    kinds = [kind.lower() for kind in header.items("kinds", dimension, "???")]
    if "complex" in kinds:
        raise ValueError(f"{path} holds complex voxels, but real numbers were expected. Save its magnitude instead.")
    layout = ""
    if (spatial := _spatial_axes(header, sizes, kinds)) is None:
        layout = _layout(sizes, path, as_labels=as_labels, axes=axes)
        spatial = [axis for axis, letter in enumerate(layout) if letter in "ZYX"]
    raw.check_shape(sizes, spatial, path)
    data = raw.channels_first(_read_voxels(header, tuple(sizes[::-1]), header_end), spatial)
    is_segmentation = suffix_of(path) == ".seg.nrrd" or any(key.startswith("Segment0_") for key in header.keys)
    image = _with_geometry(data, header, sizes, spatial, is_segmentation)
    # SimpleITK calls every voxel of several values a vector.
    is_vector = "vector" in kinds or layout.startswith("C")
    may_be_colour = is_vector and data.dtype == np.uint8 and not is_segmentation
    if (may_be_colour or any(kind in _COLOUR_KINDS for kind in kinds)) and len(data) == 3 + ("rgba-color" in kinds):
        return replace(image, data=data[:3], channel_names=RGB)
    return slicer.as_label_map(image, header.keys, path) if as_labels else image


def _spatial_axes(header: Header, sizes: list[int], kinds: list[str]) -> list[int] | None:
    """None if the header does not say which axis, if any, holds channels."""
    spatial = [axis for axis, kind in enumerate(kinds) if kind in _SPATIAL_KINDS]
    if "spacedirections" in header.fields:
        # ITK writes a series of volumes as four axes in space.
        directions = header.vectors("spacedirections", len(sizes))
        return [axis for axis in spatial if not np.isnan(directions[axis, :2]).all()][:3]
    if len(spatial) < 3 or (len(spatial) == 3 and set(kinds) - set(_NO_KINDS)):
        return spatial
    spacings = _extents(header, sizes)[0]
    if len(measured := [axis for axis in spatial if not np.isnan(spacings[axis])]) == 3:
        return measured
    if set(kinds) - set(_NO_KINDS) and len(long := [axis for axis in spatial if sizes[axis] > 1]) == 3:
        return long
    return None


def _layout(sizes: list[int], path: Path, *, as_labels: bool, axes: str | None) -> str:
    """The letters of an unnamed array, fastest first. Only its C counts: the format fixes the order of x, y and z."""
    shape = tuple(sizes[::-1])
    layout = find_layout(shape, path, as_labels=as_labels, axes=axes)
    lengths = dict(zip(layout, shape, strict=True))
    if min(lengths["Y"], lengths["X"]) in USUAL_CHANNELS and lengths.get("C", 1) > max(USUAL_CHANNELS):
        raise ValueError(
            f"{path} has shape {shape}, to which --axes {axes} gives {lengths['C']} channels. Name its axes in that "
            "order, which is the reverse of its header's sizes and of the array that nrrd.write was given by default."
        )
    return layout[::-1]


def _read_voxels(header: Header, shape: tuple[int, ...], header_end: int) -> np.ndarray:
    dtype = np.dtype(header.choice("type", TYPES))
    encoding = header.choice("encoding", _ENCODINGS)
    if dtype.itemsize > 1 and encoding != "text":
        dtype = np.dtype(header.choice("endian", {"little": "<", "big": ">"}) + dtype.str[1:])
    (lines,), (skip,) = (header.numbers(name, 1, int, "0") for name in ("lineskip", "byteskip"))
    source = header.voxels_path()
    with source.open("rb") as stream:
        stream.seek(0 if "datafile" in header.fields else header_end)
        while lines > 0 and stream.readline():
            lines -= 1
        return raw.read_block(stream, shape, dtype, encoding, source, skip=skip)


def _with_geometry(
    data: np.ndarray, header: Header, sizes: list[int], spatial: list[int], is_segmentation: bool
) -> Image:
    origin = np.nan_to_num(header.vectors("spaceorigin", 1)[0], posinf=np.inf, neginf=-np.inf)
    if "spacedirections" in header.fields:
        steps = header.vectors("spacedirections", len(sizes))[spatial]
        names = header.any_items("spaceunits")
    else:
        spacings, start = _along_axes(header, sizes, spatial)
        if np.isnan(spacings[: data.ndim - 1]).any():
            if not np.isnan(spacings).all():
                warnings.warn(f"{header.path} states a spacing for only some axes, so it has none.", stacklevel=2)
            return unoriented_image(data, UnorientedHeader())
        steps, origin = np.diag(spacings)[: len(spatial)], origin + start
        names = [header.items("units", len(sizes), "")[axis] for axis in spatial]
    units = [length_unit(name, header.path) for name in (names + (names[-1:] or [""]) * 3)[:3]]
    unit = next(filter(None, units), None)
    scales = np.array([millimetres_or_one(own or unit) for own in units]) / millimetres_or_one(unit)
    grid = StatedGrid(unit, _space(header), is_segmentation=is_segmentation)
    image = placed_image(data, steps * scales, origin * scales, grid, header.path)
    return replace(image, spacing=None, unit=None) if any(name.lower() in PIXELS for name in names) else image


def _along_axes(header: Header, sizes: list[int], spatial: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The spacing and the first voxel's centre, in x, y and z, of a file that states no directions."""
    spacings, start = _extents(header, sizes)
    return np.append(spacings[spatial], np.nan)[:3], np.append(start[spatial], 0)[:3]


def _extents(header: Header, sizes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The spacing and the first voxel's centre along every stored axis."""
    spacings, lows, highs = (
        np.array(header.numbers(name, len(sizes), float, "nan")) for name in ("spacings", "axismins", "axismaxs")
    )
    centres = header.items("centers" if "centers" in header.fields else "centerings", len(sizes), "cell")
    is_node = np.array(centres) == "node"
    with np.errstate(invalid="ignore", over="ignore"):  # what is unknown stays NaN
        spacings = np.where(np.isnan(spacings), (highs - lows) / np.maximum(np.array(sizes) - is_node, 1), spacings)
        return spacings, np.nan_to_num(lows + np.where(is_node, 0, spacings / 2))


def _space(header: Header) -> str | None:
    name = re.sub("[-_ ]+", "-", header.fields.get("space", "").lower()).removesuffix("-time")
    return name if name in TO_RAS else _INITIALS.get(name.removesuffix("t"))
