"""HDF5 files: one data set as the image, with the axes and voxel size that ilastik, Fiji or ITK attach to it.

ITK has a layout of its own, which places the voxels in the world as MetaImage does. h5py is imported only when needed.
"""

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
from densefield.images.embedded import KEY, text_to_embed, with_embedded
from densefield.images.formats.hdf5_shield import shielded_file
from densefield.images.formats.pieces import Job, cubic_chunks, deflated_chunks, stored_pieces, stored_shape
from densefield.images.formats.raw import check_shape
from densefield.images.formats.stamp import Stamp, stamp_of
from densefield.images.formats.stored import (
    StoredArray,
    StoredVoxels,
    choose_array,
    names_both,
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

_DEFAULT_DATASET = "data"
_ELEMENT_SIZE = "element_size_um"  # Fiji's attribute for the voxel size
_SPACING_ADVICE = f"Give the data set an attribute {_ELEMENT_SIZE}: the sizes along z, y and x in micrometres."
_ILASTIK_TYPE_FLAGS = {"c": 1, "x": 2, "y": 2, "z": 2, "t": 8}
# At four bytes a voxel, chunks with these sides fill the megabyte of decoded chunks that other programs' HDF5 keeps.
_CHUNK_SIDES = {2: 512, 3: 64}

_ITK_DATASET = "ITKImage/0/VoxelData"
_ITK_TYPE_NAMES = {
    "i1": "CHAR",
    "i2": "SHORT",
    "i4": "INT",
    "i8": "LONGLONG",
    "u1": "UCHAR",
    "u2": "USHORT",
    "u4": "UINT",
    "u8": "ULONGLONG",
    "f4": "FLOAT",
    "f8": "DOUBLE",
}


@dataclass(frozen=True)
class Hdf5Header(UnorientedHeader):
    """Remembers the name of the data set, which outputs keep."""

    dataset: str = _DEFAULT_DATASET


@dataclass(frozen=True)
class ItkGrid(StatedGrid):
    """Marks an image whose outputs must have ITK's layout, which is the only one that ITK opens."""


def open_hdf5(path: Path, *, as_labels: bool, axes: str | None) -> LazyImage:
    """Find the image in the file, and what its attributes say of it, but read no voxels."""
    with _open_file(path) as file:
        with decoding(path):
            datasets = dict(_find_datasets(file, "", {file}))
        images = {name: dataset for name, dataset in datasets.items() if _may_be_image(dataset)}
        if _ITK_DATASET in datasets:
            name = _ITK_DATASET
        else:
            name = choose_array(images or datasets, path, as_labels=as_labels)
        dataset = datasets[name]
        if dataset is None:
            link = file.get(name, getlink=True)
            raise _missing_source_error(path, f"{link.path} in {getattr(link, 'filename', path.name)}")
        array = _stored_array(dataset, name, path)
        with decoding(path):
            text = dataset.attrs.get(KEY)
        if name == _ITK_DATASET:
            image = _open_itk_image(dataset, array, path)
            return replace(image, grid=with_embedded(image.grid, text, path))

        with decoding(path):
            owners = [dataset, *(file[str(group)] for group in PurePosixPath(name).parents)]
            axis_names = _read_axis_names(dataset)
            # In a pyramid, a voxel size on the group cannot hold for every level.
            is_pyramid = any(other is not None and other.shape[-2:] != dataset.shape[-2:] for other in images.values())
            size_owners = [dataset] if is_pyramid else owners
            steps = _read_steps(size_owners)
            attributes = {key for owner in owners for key in owner.attrs}
        layout = find_layout(dataset.shape, path, as_labels=as_labels, axes=axes, names=axis_names)
        if not steps:
            warn_of_unclear_spacing(attributes, path, advice=_SPACING_ADVICE)
        spacing, unit = spacing_from(steps, spatial_axes(layout), path, advice=_SPACING_ADVICE)
        return stored_image(path, array, Hdf5Header(layout=layout, dataset=name), spacing, unit, embedded=text)


def hdf5_holds_labels(path: Path) -> bool:
    with _open_file(path) as file, decoding(path):
        return names_both(name for name, dataset in _find_datasets(file, "", {file}) if _may_be_image(dataset))


def write_hdf5(path: Path, image: LazyImage, job: Job) -> None:
    """Write one compressed data set, with the name, axes and voxel size of its source."""
    grid = image.grid
    header = grid.header
    if isinstance(header, ItkGrid):
        name = _ITK_DATASET
        layout = _itk_layout(grid, header)
    else:
        name = header.dataset if isinstance(header, Hdf5Header) else _DEFAULT_DATASET
        layout = output_layout(grid)
    chunk = cubic_chunks(grid, layout, _CHUNK_SIDES[grid.data.ndim - 1])
    dtype = portable_type(grid.data.dtype)
    text = text_to_embed(grid, with_placement=not isinstance(header, ItkGrid))

    def create_dataset(file: Any) -> None:
        dataset = file.create_dataset(name, stored_shape(grid, layout), dtype, chunks=chunk, compression="gzip")
        if isinstance(header, ItkGrid):
            _write_itk_geometry(dataset, grid, header)
        else:
            _write_attributes(dataset, grid, layout)
        if text:
            dataset.attrs[KEY] = text

    with atomic_write(path, job.scratch) as temporary, shielded_file(temporary) as run:
        run(create_dataset)
        for box, values in stored_pieces(image, layout, chunk, job):
            run(partial(_write_chunks, name, deflated_chunks(box, values, chunk, dtype, padded=True)))


# Finding the voxels


@dataclass(frozen=True)
class _Hdf5Array:
    """A data set that opens its file anew for each read.

    `files` are the one that was named, then those that a link or a virtual data set takes the voxels from.
    """

    files: tuple[Stamp, ...]
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    block: tuple[int, ...]
    needs_plugins: bool

    def read(self, box: Window) -> np.ndarray:
        import h5py

        if self.needs_plugins:
            importlib.import_module("hdf5plugin")  # a worker process has not loaded it yet
        for stamp in self.files:
            stamp.check()
        with h5py.File(self.files[0].path, "r") as file:
            return file[self.name][box]


def _open_file(path: Path) -> Any:
    import h5py

    try:
        return h5py.File(path, "r")
    except PermissionError:
        raise
    except BlockingIOError as error:
        raise ValueError(f"{path} is locked by a program that is writing to it. Close it there first.") from error
    except OSError as error:
        raise damaged(path, str(error).partition("\n")[0]) from error


def _find_datasets(group: Any, prefix: str, visited: set[Any]) -> Iterator[tuple[str, Any]]:
    """Yield every data set of numbers with two or more axes, by name, and None for a link that leads nowhere.

    h5py's own walk skips links.
    """
    import h5py

    for name in group:
        is_hard_link = isinstance(group.get(name, getlink=True), h5py.HardLink)
        member = group[name] if is_hard_link else group.get(name)
        if member is None:
            yield prefix + name, None
        elif isinstance(member, h5py.Group) and member not in visited:
            visited.add(member)
            yield from _find_datasets(member, f"{prefix}{name}/", visited)
        elif isinstance(member, h5py.Dataset) and member.ndim > 1 and member.size and member.dtype.kind in "biuf":
            yield prefix + name, member


def _may_be_image(dataset: Any) -> bool:
    if dataset is None:  # a broken link
        return True
    # MATLAB and others store a single number or a list with two axes.
    long_axes = [size for size in dataset.shape if size > 1]
    return len(long_axes) > 1


def _stored_array(dataset: Any, name: str, path: Path) -> _Hdf5Array:
    sources: set[tuple[Path, str]] = set()
    block = _check_storage(dataset, path, sources)
    files = [path, Path(dataset.file.filename), *(source_file for source_file, _ in sources)]
    stamps = tuple(stamp_of(file) for file in dict.fromkeys(files))
    return _Hdf5Array(stamps, name, dataset.shape, dataset.dtype, block, needs_plugins="hdf5plugin" in sys.modules)


def _check_storage(dataset: Any, path: Path, sources: set[tuple[Path, str]]) -> tuple[int, ...]:
    """Check that all of `dataset` can be read, and return the shape of the largest chunks behind it.

    The file and name of each source of a virtual data set are added to `sources`. They must be checked, because HDF5
    gives fill values, and no error, for voxels that should come from a file that is not there.
    """
    _check_filters(dataset, path)
    if dataset.external:
        raise ValueError(
            f"{path} keeps its voxels in the raw file {dataset.external[0][0]}, which HDF5 looks for in the working "
            "folder and pads with zeros. Save the image with its voxels inside the HDF5 file."
        )
    block = dataset.chunks or (1,) * dataset.ndim
    if not dataset.is_virtual:
        return block

    virtual_file = Path(dataset.file.filename)
    for source in dataset.virtual_sources():
        stated_file = Path(source.file_name)
        if source.file_name == ".":
            stated_file = Path(virtual_file.name)
        missing_source = _missing_source_error(path, f"{source.dset_name} in {stated_file}")
        source_file = _locate_source(stated_file, virtual_file.parent)
        if source_file is None:
            raise missing_source
        if (source_file, source.dset_name) in sources:
            continue
        sources.add((source_file, source.dset_name))
        with _open_file(source_file) as file:
            source_dataset = file.get(source.dset_name)
            if not hasattr(source_dataset, "shape"):
                raise missing_source
            source_block = _check_storage(source_dataset, path, sources)
        # Sources with fewer axes are nearly always stacked along the first.
        source_block = ((1,) * dataset.ndim + source_block)[-dataset.ndim :]
        block = tuple(map(max, block, source_block))
    return block


def _locate_source(stated_file: Path, folder: Path) -> Path | None:
    """Look for the file of a virtual data set's source in the places where HDF5 does."""
    if stated_file.is_absolute():
        candidates = [stated_file, folder / stated_file.name]
    else:
        candidates = [folder / stated_file, stated_file]
    for candidate in candidates:
        if candidate.is_file():
            return candidate.resolve()
    return None


def _missing_source_error(path: Path, source: str) -> ValueError:
    return ValueError(
        f"{path} takes its voxels from {source}, which is missing. Put that beside it, or save the image as one file."
    )


def _check_filters(dataset: Any, path: Path) -> None:
    import h5py

    properties = dataset.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        code, _, _, name = properties.get_filter(index)
        if not h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")  # importing it registers its filters
        if not h5py.h5z.filter_avail(code):
            raise ValueError(
                f"{path} is compressed with the HDF5 filter {_as_text(name).partition(';')[0] or code}, which is not "
                "installed. Run `pip install hdf5plugin`, or save the file again with gzip."
            )


def _write_chunks(name: str, chunks: list[tuple[Window, bytes]], file: Any) -> None:
    dataset = file[name]
    for box, content in chunks:
        dataset.id.write_direct_chunk([side.start for side in box], content)


# The attributes of ilastik and Fiji


def _read_axis_names(dataset: Any) -> list[str]:
    attributes = dataset.attrs
    if "axistags" in attributes:
        with suppress(ValueError, KeyError, TypeError):
            tags = json.loads(_as_text(attributes["axistags"]))
            return [_as_text(axis["key"]) for axis in tags["axes"]]
    for key in ("DIMENSION_LABELS", "axes", "axistags"):
        names = [_as_text(name) for name in np.ravel(attributes.get(key, []))]
        if len(names) == 1:
            names = _split_axis_names(names[0])
        if any(names):
            return names
    return []


def _split_axis_names(text: str) -> list[str]:
    """Split "zyx", "z,y,x" or "z:y:x"."""
    words = re.findall(r"\w+", text)
    if len(words) == 1 and len(words[0]) <= len("tczyx"):
        return list(words[0])
    return words


def _read_steps(owners: list[Any]) -> Steps:
    """Read Fiji's sizes from the first data set or group that has them. They run z, y, x, whatever the array does."""
    for owner in owners:
        if _ELEMENT_SIZE not in owner.attrs:
            continue
        sizes = np.ravel(owner.attrs[_ELEMENT_SIZE])
        if len(sizes) > 3:  # one may stand for channels or time, and nothing says which
            return {}
        return {axis: (float(size), "um") for axis, size in zip("XYZ", sizes[::-1], strict=False)}
    return {}


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value)


def _write_attributes(dataset: Any, image: Image, layout: str) -> None:
    letters = layout.lower()
    for dimension, letter in zip(dataset.dims, letters, strict=True):
        dimension.label = letter
    if "q" not in layout:  # ilastik has no tag for an axis without a name
        tags = [
            {"key": letter, "typeFlags": _ILASTIK_TYPE_FLAGS[letter], "resolution": 0, "description": ""}
            for letter in letters
        ]
        dataset.attrs["axistags"] = json.dumps({"axes": tags})
    spacing = spacing_in_millimetres(image)
    if spacing:
        micrometres = [float(f"{step * 1000:.9g}") for step in spacing]
        if len(micrometres) == 2:  # Fiji expects three sizes for a 2D image too
            micrometres.insert(0, 1.0)
        dataset.attrs[_ELEMENT_SIZE] = micrometres


# ITK's layout


def _open_itk_image(dataset: Any, array: StoredArray, path: Path) -> LazyImage:
    with decoding(path):
        spacing = np.array(dataset.parent["Spacing"], np.float64)
        origin = np.array(dataset.parent["Origin"], np.float64)
        directions = np.array(dataset.parent["Directions"], np.float64)
        axis_count = len(spacing)
        steps = directions.reshape(axis_count, axis_count) * spacing[:, None]
    if dataset.ndim not in (axis_count, axis_count + 1) or origin.shape != spacing.shape:
        raise damaged(path, f"its voxels have shape {dataset.shape}, but its geometry has {axis_count} axes")

    # ITK counts axes from the fastest: a vector's components, if there are any, then x, y and z.
    sizes = list(dataset.shape[::-1])
    is_vector = dataset.ndim > axis_count
    x_axis = 1 if is_vector else 0
    spatial = list(range(x_axis, x_axis + min(axis_count, 3)))
    check_shape(sizes, spatial, path)
    spatial_letters = dict(zip(spatial, "XYZ", strict=False))
    layout = ""
    for axis, size in enumerate(sizes):
        letter = spatial_letters.get(axis, "C")
        if size <= 1 and letter not in "YX":
            letter = "q"
        layout = letter + layout

    voxels = StoredVoxels(path, array, layout)
    grid = placed_image(placeholder(voxels.shape, voxels.dtype), steps[:3, :3], origin[:3], ItkGrid(), path)
    if is_vector and voxels.shape[0] == 3 and array.dtype == np.uint8:
        grid = replace(grid, channel_names=RGB)
    return LazyImage(grid, voxels)


def _itk_layout(image: Image, header: ItkGrid) -> str:
    steps, _ = steps_and_origin(image, header)
    if image.data.ndim == 4:
        layout = "ZYX"
    elif len(steps) == 3:  # one slice, placed in 3D
        layout = "zYX"
    else:
        layout = "YX"
    if len(image.data) > 1:
        layout += "C"
    return layout


def _write_itk_geometry(dataset: Any, image: Image, header: ItkGrid) -> None:
    steps, origin = steps_and_origin(image, header)
    spacing = np.linalg.norm(steps, axis=1)
    spatial_shape = dataset.shape[: len(steps)]
    group = dataset.parent
    group["Dimension"] = np.array(spatial_shape[::-1], np.uint64)
    group["Spacing"] = spacing
    group["Origin"] = origin
    group["Directions"] = steps / spacing[:, None]
    group["VoxelType"] = [_ITK_TYPE_NAMES[dataset.dtype.str[1:]]]
    group.create_group("MetaData")
