"""Find the image in an HDF5 file, and what its attributes say of it."""

import importlib
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from densefield.images.atomic import atomic_write
from densefield.images.axes import find_layout, spatial_axes
from densefield.images.formats.hdf5_shield import shielded_file
from densefield.images.formats.pieces import Job, cubic_chunks, deflated_chunks, stored_pieces, stored_shape
from densefield.images.formats.raw import check_shape
from densefield.images.formats.stamp import Stamp, stamp_of
from densefield.images.formats.stored import (
    StoredArray,
    StoredVoxels,
    choose_array,
    output_layout,
    stored_image,
    warn_of_unclear_spacing,
)
from densefield.images.formats.voxel_types import portable_type
from densefield.images.guards import damaged, decoding
from densefield.images.image import RGB, Image, UnorientedHeader, placeholder, spacing_in_millimetres
from densefield.images.lazy import LazyImage, Window
from densefield.images.stated_grid import StatedGrid, placed_image, steps_and_origin
from densefield.images.units import Steps, spacing_from

ELEMENT_SIZE = "element_size_um"
_SPACING_ADVICE = f"Give the data set an attribute {ELEMENT_SIZE}: the sizes along z, y and x in micrometres."


@dataclass(frozen=True)
class Hdf5Header(UnorientedHeader):
    dataset: str = "data"


@dataclass(frozen=True)
class _Dataset:
    """`files` are the one that was named, and those that a link or a virtual data set takes the voxels from."""

    files: tuple[Stamp, ...]
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    block: tuple[int, ...]
    needs_plugins: bool

    def read(self, box: Window) -> np.ndarray:
        import h5py

        if self.needs_plugins:
            importlib.import_module("hdf5plugin")  # which a new process has yet to load
        for file in self.files:
            file.check()
        with h5py.File(self.files[0].path, "r") as opened:
            return opened[self.name][box]


def open_hdf5(path: Path, *, as_labels: bool, axes: str | None) -> LazyImage:
    with _open(path) as file:
        with decoding(path):
            found = dict(_arrays(file, "", {file}))
        # MATLAB and others store a single number or a list with two axes.
        planes = {name: one for name, one in found.items() if one is None or sum(size > 1 for size in one.shape) > 1}
        name = VOXELS if VOXELS in found else choose_array(planes or found, path, as_labels=as_labels)
        if (dataset := found[name]) is None:
            link = file.get(name, getlink=True)
            raise _missing_source(path, f"{link.path} in {getattr(link, 'filename', path.name)}")
        sources: set[tuple[Path, str]] = set()
        block = _check_storage(dataset, path, sources)
        files = dict.fromkeys([path, Path(dataset.file.filename), *(place for place, _ in sources)])
        array = _Dataset(
            tuple(map(stamp_of, files)), name, dataset.shape, dataset.dtype, block, "hdf5plugin" in sys.modules
        )
        if name == VOXELS:
            return open_itk_image(dataset, array, path)
        with decoding(path):
            owners = [dataset, *(file[str(group)] for group in PurePosixPath(name).parents)]
            # A group's size cannot hold for every level of a pyramid.
            are_alike = all(one is None or one.shape[-2:] == dataset.shape[-2:] for one in planes.values())
            names, steps = _axis_names(dataset), _steps(owners if are_alike else [dataset])
            attributes = {key for owner in owners for key in owner.attrs}
        layout = find_layout(dataset.shape, path, as_labels=as_labels, axes=axes, names=names)
        if not steps:
            warn_of_unclear_spacing(attributes, path, advice=_SPACING_ADVICE)
        spacing, unit = spacing_from(steps, spatial_axes(layout), path, advice=_SPACING_ADVICE)
        return stored_image(path, array, Hdf5Header(layout=layout, dataset=name), spacing, unit)


def _open(path: Path) -> Any:
    import h5py

    try:
        return h5py.File(path, "r")
    except PermissionError:
        raise
    except BlockingIOError as error:
        raise ValueError(f"{path} is locked by a program that is writing to it. Close it there first.") from error
    except OSError as error:
        raise damaged(path, str(error).partition("\n")[0]) from error


def _arrays(group: Any, prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """Every data set that could be an image, and None for a link that leads nowhere. h5py's own walk skips links."""
    import h5py

    for name in group:
        is_link = not isinstance(group.get(name, getlink=True), h5py.HardLink)
        member = group.get(name) if is_link else group[name]
        if isinstance(member, h5py.Group) and member not in seen:
            seen.add(member)
            yield from _arrays(member, f"{prefix}{name}/", seen)
        elif member is None or (
            isinstance(member, h5py.Dataset) and member.ndim > 1 and member.size and member.dtype.kind in "biuf"
        ):
            yield prefix + name, member


def _check_storage(dataset: Any, path: Path, seen: set[tuple[Path, str]]) -> tuple[int, ...]:
    """Return the shape of the largest chunks behind `dataset`, and add the sources of a virtual one to `seen`.

    HDF5 gives fill values, and no error, for voxels that should come from a file that is not there.
    """
    _check_filters(dataset, path)
    if dataset.external:
        raise ValueError(
            f"{path} keeps its voxels in the raw file {dataset.external[0][0]}, which HDF5 looks for in the working "
            "folder and pads with zeros. Save the image with its voxels inside the HDF5 file."
        )
    holder = Path(dataset.file.filename)
    block = dataset.chunks or (1,) * dataset.ndim
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        named = Path(holder.name if source.file_name == "." else source.file_name)
        places = [holder.parent / named, holder.parent / named.name if named.is_absolute() else named]
        place = next((place.resolve() for place in places if place.is_file()), None)
        missing = _missing_source(path, f"{source.dset_name} in {named}")
        if place is None:
            raise missing
        if (place, source.dset_name) not in seen:
            seen.add((place, source.dset_name))
            with _open(place) as file:
                if not hasattr(inner := file.get(source.dset_name), "shape"):
                    raise missing
                # Sources with fewer axes are nearly always stacked along the first.
                inner_block = ((1,) * dataset.ndim + _check_storage(inner, path, seen))[-dataset.ndim :]
                block = tuple(map(max, block, inner_block))
    return block


def _missing_source(path: Path, source: str) -> ValueError:
    return ValueError(
        f"{path} takes its voxels from {source}, which is missing. Put that beside it, or save the image as one file."
    )


def _check_filters(dataset: Any, path: Path) -> None:
    import h5py

    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")  # which registers its filters
        if not h5py.h5z.filter_avail(code):
            raise ValueError(
                f"{path} is compressed with the HDF5 filter {_text(name).partition(';')[0] or code}, which is not "
                "installed. Run `pip install hdf5plugin`, or save the file again with gzip."
            )


def _axis_names(dataset: Any) -> list[str]:
    attributes = dataset.attrs
    if "axistags" in attributes:
        with suppress(ValueError, KeyError, TypeError):
            return [_text(axis["key"]) for axis in json.loads(_text(attributes["axistags"]))["axes"]]
    for key in ("DIMENSION_LABELS", "axes", "axistags"):
        names = [_text(name) for name in np.ravel(attributes.get(key, []))]
        if len(names) == 1:  # "zyx", "z,y,x" or "z:y:x"
            words = re.findall(r"\w+", names[0])
            names = list(words[0]) if len(words) == 1 and len(words[0]) <= len("tczyx") else words
        if any(names):
            return names
    return []


def _steps(owners: list[Any]) -> Steps:
    """From the first that has Fiji's sizes, which run z, y, x, however the array is stored."""
    sizes = np.ravel(next((owner.attrs[ELEMENT_SIZE] for owner in owners if ELEMENT_SIZE in owner.attrs), []))
    if len(sizes) > 3:  # one may stand for channels or time, and nothing says which
        return {}
    return {axis: (float(size), "um") for axis, size in zip("XYZ", sizes[::-1], strict=False)}


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


_AXIS_TYPES = {"c": 1, "x": 2, "y": 2, "z": 2, "t": 8}  # ilastik's typeFlags
# At four bytes a voxel, these fill the megabyte that other programs' HDF5 keeps of decoded chunks.
_CHUNK_SIDES = {2: 512, 3: 64}


def write_hdf5(path: Path, image: LazyImage, job: Job) -> None:
    grid, header = image.grid, image.grid.header
    if isinstance(header, ItkGrid):
        name, layout = VOXELS, itk_layout(grid, header)
    else:
        name, layout = (header if isinstance(header, Hdf5Header) else Hdf5Header()).dataset, output_layout(grid)
    chunk, dtype = cubic_chunks(grid, layout, _CHUNK_SIDES[grid.data.ndim - 1]), portable_type(grid.data.dtype)

    def create(file: Any) -> None:
        dataset = file.create_dataset(name, stored_shape(grid, layout), dtype, chunks=chunk, compression="gzip")
        if isinstance(header, ItkGrid):
            describe_for_itk(dataset, grid, header)
        else:
            _describe(dataset, grid, layout)

    with atomic_write(path, job.scratch) as temporary, shielded_file(temporary) as run:
        run(create)
        for box, values in stored_pieces(image, layout, chunk, job):
            run(partial(_add_chunks, name, deflated_chunks(box, values, chunk, dtype, padded=True)))


def _add_chunks(name: str, chunks: list[tuple[Window, bytes]], file: Any) -> None:
    dataset = file[name]
    for box, content in chunks:
        dataset.id.write_direct_chunk([side.start for side in box], content)


def _describe(dataset: Any, image: Image, layout: str) -> None:
    for dimension, letter in zip(dataset.dims, layout.lower(), strict=True):
        dimension.label = letter
    if "q" not in layout:
        tags = [
            {"key": key, "typeFlags": _AXIS_TYPES[key], "resolution": 0, "description": ""} for key in layout.lower()
        ]
        dataset.attrs["axistags"] = json.dumps({"axes": tags})
    if spacing := spacing_in_millimetres(image):
        # Fiji expects three sizes for a 2D image too.
        dataset.attrs[ELEMENT_SIZE] = [1.0, *(float(f"{step * 1000:.9g}") for step in spacing)][-3:]


VOXELS = "ITKImage/0/VoxelData"
_TYPE_NAMES = {
    **{"i1": "CHAR", "i2": "SHORT", "i4": "INT", "i8": "LONGLONG", "f4": "FLOAT"},
    **{"u1": "UCHAR", "u2": "USHORT", "u4": "UINT", "u8": "ULONGLONG", "f8": "DOUBLE"},
}


@dataclass(frozen=True)
class ItkGrid(StatedGrid):
    """Marks an image whose outputs must have this layout, which is the only one that ITK opens."""


def open_itk_image(dataset: Any, array: StoredArray, path: Path) -> LazyImage:
    with decoding(path):
        spacing, origin, directions = (
            np.array(dataset.parent[name], np.float64) for name in ("Spacing", "Origin", "Directions")
        )
        steps = directions.reshape(len(spacing), len(spacing)) * spacing[:, None]
    if dataset.ndim - len(spacing) not in (0, 1) or origin.shape != spacing.shape:
        raise damaged(path, f"its voxels have shape {dataset.shape}, but its geometry has {len(spacing)} axes")
    is_vector = dataset.ndim > len(spacing)
    spatial = [axis + is_vector for axis in range(min(len(spacing), 3))]
    check_shape(list(dataset.shape[::-1]), spatial, path)
    letters = dict(zip(spatial, "XYZ", strict=False))
    named = [(letters.get(axis, "C"), size) for axis, size in enumerate(dataset.shape[::-1])]
    layout = "".join(letter if size > 1 or letter in "YX" else "q" for letter, size in reversed(named))
    voxels = StoredVoxels(path, array, layout)
    grid = placed_image(placeholder(voxels.shape, voxels.dtype), steps[:3, :3], origin[:3], ItkGrid(), path)
    is_colour = is_vector and voxels.shape[0] == 3 and array.dtype == np.uint8
    return LazyImage(replace(grid, channel_names=RGB) if is_colour else grid, voxels)


def itk_layout(image: Image, grid: ItkGrid) -> str:
    axes = len(steps_and_origin(image, grid)[0])
    return ("ZYX" if image.data.ndim == 4 else "zYX"[-axes:]) + "C" * (len(image.data) > 1)


def describe_for_itk(dataset: Any, image: Image, grid: ItkGrid) -> None:
    steps, origin = steps_and_origin(image, grid)
    spacing, shape, group = np.linalg.norm(steps, axis=1), dataset.shape[: len(steps)], dataset.parent
    group["Dimension"] = np.array(shape[::-1], np.uint64)
    group["Spacing"], group["Origin"], group["Directions"] = spacing, origin, steps / spacing[:, None]
    group["VoxelType"] = [_TYPE_NAMES[dataset.dtype.str[1:]]]
    group.create_group("MetaData")
