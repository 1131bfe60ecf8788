"""Folders of 2D TIFF, PNG or JPEG files that are the slices of one volume.

The slices are put in the order of the numbers in their names, and must be alike in size, type and pixel size.
"""

import os
import warnings
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np

from densefield.images import names
from densefield.images.formats.photo import photo_header
from densefield.images.formats.slice_numbers import Numbering, differ_only_in_numbers, number_slices
from densefield.images.formats.stamp import Stamp, stamp_of
from densefield.images.formats.tiff import is_tiff, is_tiff_volume, read_stack_spacing
from densefield.images.guards import check_extent, check_size, decoding, first_few
from densefield.images.image import Colour, Image, placeholder, unoriented_grid, unoriented_header
from densefield.images.lazy import LazyImage, Window, lazy_of, whole
from densefield.images.windows import batch_of_blocks, sizes_of, split

# Bruker's micro-CT software saves this side view among the slices, often in their format.
_PREVIEW_ENDING = "_spr"
_PIXELS_AT_ONCE = 2**24


class SliceReader(Hashable, Protocol):
    """Opens or reads one slice. It must survive pickling, since an opened stack holds it."""

    def open(self, path: Path) -> LazyImage | None: ...

    def read(self, path: Path) -> Image: ...


def read_stack(folder: Path, read_slice: Callable[[Path], Image]) -> Image:
    """Read the slices in the order of their numbers. A folder of one slice gives a 2D image."""
    paths = _slice_files(folder)
    first = read_slice(paths[0])
    # This comes before the names are checked, so that a folder of volumes is told that it holds volumes.
    _check_2d(first, paths[0])
    if len(paths) == 1:
        return first
    numbering = number_slices(paths, folder)
    shape = (len(first.data), len(paths), *first.data.shape[1:])
    check_size(shape, folder, itemsize=first.data.itemsize)

    data = np.empty(shape, first.data.dtype)
    palette = _SharedPalette()
    for z, path in enumerate(numbering.paths):
        image = first
        if path != paths[0]:
            image = read_slice(path)
        _check_alike(image, path, first, paths[0].name)
        palette.add(image, path)
        data[:, z] = image.data
    return replace(_stack_grid(first, numbering, folder), data=data, palette=palette.colours)


def open_stack(folder: Path, reader: SliceReader) -> LazyImage | None:
    """Open the slices so that a window reads only the files that it touches.

    Return None for a folder of one slice that can only be read whole.
    """
    paths = _slice_files(folder)
    if len(paths) == 1:
        image = reader.open(paths[0])
        if image is not None:
            _check_2d(image.grid, paths[0])
        return image

    first, block = _grid_and_block(paths[0], reader)
    numbering = number_slices(paths, folder)
    check_extent((len(paths), *first.data.shape), folder)
    first_header = _header_if_photo(paths[0])
    palettes_differ = False
    for path in numbering.paths:
        if path == paths[0]:
            continue
        # Only decoding tells all about a photo, so one with the first's header is checked when it is read.
        if first_header is not None and _header_if_photo(path) == first_header:
            continue
        slice_grid, slice_block = _grid_and_block(path, reader)
        _check_alike(slice_grid, path, first, paths[0].name)
        block = tuple(map(max, block, slice_block))
        if slice_grid.palette != first.palette:
            palettes_differ = True

    palette = first.palette
    if palettes_differ:
        palette = _merge_palettes(numbering.paths, reader)
    grid = replace(_stack_grid(first, numbering, folder), palette=palette)
    file_names = b"\0".join(os.fsencode(path.name) for path in numbering.paths)
    voxels = _StackVoxels(
        folder=folder.absolute(),
        compressed_names=zlib.compress(file_names),
        reader=reader,
        shape=grid.data.shape,
        block=(1, *block),
        first=replace(first, data=np.zeros((1, 1, 1), first.data.dtype), palette={}),
        first_name=paths[0].name,
    )
    return LazyImage(grid, voxels)


def holds_slices(folder: Path) -> bool:
    """Tell from names and headers whether the folder's images are two or more numbered 2D files."""
    if not folder.is_dir():
        return False
    images = _image_files(folder)
    return (
        len(images) > 1
        and all(names.suffix_of(path) in names.PICTURES for path in images)
        and differ_only_in_numbers(images)
        and not any(is_tiff_volume(path) for path in images if names.suffix_of(path) not in names.PHOTOS)
    )


def _image_files(folder: Path) -> list[Path]:
    """Return the images directly in the folder, without previews unless there is nothing else."""
    images = [path for path in folder.iterdir() if names.is_image(path) and not path.is_dir()]
    images = names.without_previews(images)
    slices = [path for path in images if not names.split_name(path)[0].lower().endswith(_PREVIEW_ENDING)]
    return sorted(slices or images, key=names.natural_order)


def _slice_files(folder: Path) -> list[Path]:
    images = _image_files(folder)
    if not images:
        raise ValueError(
            f"{folder} is a folder with no image directly in it ({_describe_contents(folder)}). "
            "Give an image file, or the folder that holds one DICOM series or one volume's TIFF, PNG or JPEG slices."
        )
    other_formats = [path.name for path in images if names.suffix_of(path) not in names.PICTURES]
    if other_formats:
        raise ValueError(
            f"{folder} is a folder that holds {first_few(other_formats)}, but only the 2D TIFF, PNG or JPEG slices of "
            "one volume were expected. Give one of those files instead, or move them out of the folder."
        )
    return images


def _describe_contents(folder: Path) -> str:
    entries = []
    for path in sorted(folder.iterdir(), key=names.natural_order):
        if names.is_hidden(path):
            continue
        if path.is_dir():
            entries.append(path.name + "/")
        else:
            entries.append(path.name)
    if not entries:
        return "it is empty"
    return f"it holds {first_few(entries)}"


def _check_2d(image: Image, path: Path) -> None:
    if image.data.ndim > 3:
        raise ValueError(
            f"{path} is a volume of {image.data.shape[1]} slices, but a folder is read as one volume only if each file "
            "is a 2D slice. Give that file itself."
        )


def _check_alike(image: Image, path: Path, first: Image, first_name: str) -> None:
    _check_2d(image, path)
    if _describe_slice(image) != _describe_slice(first):
        raise ValueError(
            f"{path} has {_describe_slice(image)}, but {first_name} has {_describe_slice(first)}. "
            "The slices of a volume must be alike: export them again together, or move the stray file out."
        )


def _describe_slice(image: Image) -> str:
    """Put into words everything that the slices of a stack must share."""
    channels, rows, columns = image.data.shape
    pixel_size = "no stated size"
    if image.spacing:
        pixel_size = "×".join(f"{step:.5g}" for step in image.spacing[::-1])
    if image.unit:
        pixel_size += f" {image.unit}"
    description = f"{columns}×{rows} pixels of {pixel_size} in {channels} channel(s) of {image.data.dtype}"
    orientation = unoriented_header(image).tiff_orientation
    if orientation != 1:
        description += f", with TIFF orientation {orientation}"
    return description


def _stack_grid(first: Image, numbering: Numbering, folder: Path) -> Image:
    spacing = None
    if first.spacing is not None:
        spacing = _stack_spacing(numbering, folder)
    unit = first.unit if spacing else None
    shape = (len(first.data), len(numbering.paths), *first.data.shape[1:])
    grid = unoriented_grid(
        shape, first.data.dtype, unoriented_header(first), spacing=spacing, unit=unit, channel_names=first.channel_names
    )
    return replace(grid, label_names=first.label_names, label_values=first.label_values)


def _stack_spacing(numbering: Numbering, folder: Path) -> tuple[float, ...] | None:
    """Return the spacing that all the slices state, in the unit of the first. Warn if there is none."""
    # A folder of every hundredth slice still states the distance to a neighbour that is not in it.
    are_consecutive = set(numbering.steps) == {1}
    if are_consecutive:
        spacing = _stated_spacing(numbering.paths[0])
        if spacing and all(_stated_spacing(path) == spacing for path in numbering.paths[1:]):
            return spacing
    warnings.warn(
        f"the slices in {folder} state a pixel size but no reliable distance between them, so the volume is read as "
        "having no voxel size. Give --voxel-size, or import them in ImageJ, set all three sizes in "
        "Image > Properties, and save one TIFF.",
        stacklevel=2,
    )
    return None


def _stated_spacing(path: Path) -> tuple[float, ...] | None:
    if not is_tiff(path):
        return None
    return read_stack_spacing(path)


@dataclass(frozen=True, eq=False)
class _StackVoxels:
    """The voxels of an opened stack.

    It is pickled often, so it is kept small: the thousands of file names are compressed, and `first`, the slice that
    the others must be like, is cut to one voxel.
    """

    folder: Path
    compressed_names: bytes
    reader: SliceReader
    shape: tuple[int, ...]
    block: tuple[int, ...]
    first: Image
    first_name: str

    def read(self, window: Window) -> np.ndarray:
        channels, _, rows, columns = self.shape
        shape = (channels, *sizes_of(window))
        dtype = self.first.data.dtype
        check_size(shape, self.folder, itemsize=dtype.itemsize)
        first = replace(self.first, data=placeholder((channels, rows, columns), dtype))
        file_names = zlib.decompress(self.compressed_names).split(b"\0")

        data = np.empty(shape, dtype)
        for z, name in enumerate(file_names[window[0]]):
            path = self.folder / os.fsdecode(name)
            with decoding(path):
                stamp = stamp_of(path)
            image = _open_cached(self.reader, stamp) or lazy_of(self.reader.read(path))
            _check_alike(image.grid, path, first, self.first_name)
            data[:, z] = image.voxels.read(window[1:])
        return data


@lru_cache(maxsize=4096)
def _open_cached(reader: SliceReader, stamp: Stamp) -> LazyImage | None:
    """Open a slice once for all the windows that need it. The result is small, and holds no open file."""
    image = reader.open(stamp.path)
    if image is None:
        return None
    return replace(image, grid=replace(image.grid, palette={}))


def _grid_and_block(path: Path, reader: SliceReader) -> tuple[Image, tuple[int, ...]]:
    """Return a slice's grid, and the shape of what must be decoded to get one of its pixels."""
    image = reader.open(path)
    if image is not None:
        _check_2d(image.grid, path)
        return image.grid, image.voxels.block
    grid = lazy_of(reader.read(path)).grid
    _check_2d(grid, path)
    return grid, grid.data.shape[1:]


def _header_if_photo(path: Path) -> object:
    if not path.is_file() or is_tiff(path):
        return None
    return photo_header(path)


def _merge_palettes(paths: list[Path], reader: SliceReader) -> dict[int, Colour]:
    """Read every slice: palettes may differ in entries that are not used, and only the pixels show which those are."""
    palette = _SharedPalette()
    for path in paths:
        image = reader.open(path) or lazy_of(reader.read(path))
        shape = image.voxels.shape[1:]
        windows = split(whole(shape), batch_of_blocks(shape, image.voxels.block, _PIXELS_AT_ONCE))
        used_indices = np.concatenate([np.unique(image.voxels.read(window)) for window in windows])
        palette.add(replace(image.grid, data=used_indices[None, None]), path)
    return palette.colours


class _SharedPalette:
    """Collects the colours of label slices, and checks that the slices agree on what their indices mean.

    Drawing programs may build each file's palette anew from the colours in it, which renumbers the labels.
    """

    def __init__(self) -> None:
        self.colours: dict[int, Colour] = {}
        self._first_use: dict[int, Path] = {}

    def add(self, image: Image, path: Path) -> None:
        if not image.palette:
            return
        used_indices = [index for index in np.unique(image.data).tolist() if index in image.palette]
        for index in used_indices:
            self._check_index(index, image, path)
        # Of the entries that no slice uses, the earliest colour is kept.
        self.colours = {**image.palette, **self.colours}
        for index in used_indices:
            self.colours[index] = image.palette[index]
        self._first_use = dict.fromkeys(used_indices, path) | self._first_use

    def _check_index(self, index: int, image: Image, path: Path) -> None:
        colour = image.palette[index]
        for known_index, source in self._first_use.items():
            known_colour = self.colours[known_index]
            is_recoloured = known_index == index and known_colour != colour
            # Two labels may share a colour, as long as this slice's palette also gives it to both.
            is_renumbered = known_colour == colour and image.palette.get(known_index) != colour
            if is_recoloured or is_renumbered:
                raise ValueError(
                    f"{path} gives the colour {colour} the index {index}, but {source.name} gives "
                    f"{known_colour} the index {known_index}, so their labels do not mean the same. "
                    "Save all slices with one palette, or as grey images of the label values."
                )
