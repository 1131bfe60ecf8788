"""Folders of 2D TIFF, PNG or JPEG files that are the slices of one volume."""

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
from densefield.images.formats.slice_numbers import Numbering, are_alike, number_slices
from densefield.images.formats.stamp import Stamp, stamp_of
from densefield.images.formats.tiff import is_tiff
from densefield.images.formats.tiff.reading import is_tiff_volume
from densefield.images.formats.tiff.spacing import read_stack_spacing
from densefield.images.guards import check_extent, check_size, decoding, first_few
from densefield.images.image import Colour, Image, placeholder, unoriented_grid, unoriented_header
from densefield.images.lazy import LazyImage, Window, lazy_of, whole
from densefield.images.windows import batch_of_blocks, sizes_of, split


def read_stack(folder: Path, read_slice: Callable[[Path], Image]) -> Image:
    """Read the slices in the order of their numbers. A folder of one slice gives a 2D image."""
    paths = slice_files(folder)
    # Before the names are judged: a folder of volumes is better told that it holds volumes.
    first = checked_slice(read_slice(paths[0]), paths[0])
    if len(paths) == 1:
        return first
    numbering = number_slices(paths, folder)
    shape = (len(first.data), len(paths), *first.data.shape[1:])
    check_size(shape, folder, itemsize=first.data.itemsize)

    data = np.empty(shape, first.data.dtype)
    palette = SharedPalette()
    for depth, path in enumerate(numbering.paths):
        image = first if path == paths[0] else read_slice(path)
        check_alike(image, path, first, paths[0].name)
        palette.add(image, path)
        data[:, depth] = image.data
    return replace(stack_grid(first, numbering, folder), data=data, palette=palette.colours)


_PIXELS_AT_ONCE = 2**24


class SliceReader(Hashable, Protocol):
    """Can be pickled."""

    def open(self, path: Path) -> LazyImage | None: ...

    def read(self, path: Path) -> Image: ...


def open_stack(folder: Path, reader: SliceReader) -> LazyImage | None:
    paths = slice_files(folder)
    if len(paths) == 1:
        if only := reader.open(paths[0]):
            checked_slice(only.grid, paths[0])
        return only
    first, block = _survey(paths[0], reader)
    numbering = number_slices(paths, folder)
    check_extent((len(paths), *first.data.shape), folder)
    header, has_one_palette = _photo_header(paths[0]), True
    for path in numbering.paths:
        # Only decoding tells all about a photo, so one whose header is the first's is checked when it is read.
        if path != paths[0] and (header is None or _photo_header(path) != header):
            grid, own_block = _survey(path, reader)
            check_alike(grid, path, first, paths[0].name)
            block = tuple(map(max, block, own_block))
            has_one_palette &= grid.palette == first.palette
    palette = first.palette if has_one_palette else _merged_palette(numbering.paths, reader)
    grid = replace(stack_grid(first, numbering, folder), palette=palette)
    names = zlib.compress(b"\0".join(os.fsencode(path.name) for path in numbering.paths))
    first = replace(first, data=np.zeros((1, 1, 1), first.data.dtype), palette={})
    return LazyImage(
        grid, _Slices(folder.absolute(), names, reader, grid.data.shape, (1, *block), first, paths[0].name)
    )


@dataclass(frozen=True, eq=False)
class _Slices:
    """`names` are compressed, since there are thousands in each pickle. `first` is cut to one voxel, likewise."""

    folder: Path
    names: bytes
    reader: SliceReader
    shape: tuple[int, ...]
    block: tuple[int, ...]
    first: Image
    first_name: str

    def read(self, window: Window) -> np.ndarray:
        shape, dtype = (self.shape[0], *sizes_of(window)), self.first.data.dtype
        check_size(shape, self.folder, itemsize=dtype.itemsize)
        first = replace(self.first, data=placeholder((self.shape[0], *self.shape[2:]), dtype))
        data = np.empty(shape, dtype)
        for depth, name in enumerate(zlib.decompress(self.names).split(b"\0")[window[0]]):
            path = self.folder / os.fsdecode(name)
            with decoding(path):
                file = stamp_of(path)
            image = _opened(self.reader, file) or lazy_of(self.reader.read(path))
            check_alike(image.grid, path, first, self.first_name)
            data[:, depth] = image.voxels.read(window[1:])
        return data


@lru_cache(maxsize=4096)
def _opened(reader: SliceReader, file: Stamp) -> LazyImage | None:
    """Neighbouring windows need the same slices. What is kept of each is small, and is no open file."""
    image = reader.open(file.path)
    return image and replace(image, grid=replace(image.grid, palette={}))


def _survey(path: Path, reader: SliceReader) -> tuple[Image, tuple[int, ...]]:
    """A slice's grid and block."""
    if image := reader.open(path):
        return checked_slice(image.grid, path), image.voxels.block
    grid = lazy_of(checked_slice(reader.read(path), path)).grid
    return grid, grid.data.shape[1:]


def _photo_header(path: Path) -> object:
    return photo_header(path) if path.is_file() and not is_tiff(path) else None


def _merged_palette(paths: list[Path], reader: SliceReader) -> dict[int, Colour]:
    """Palettes may differ in the entries that are not used, which only the pixels show."""
    palette = SharedPalette()
    for path in paths:
        image = reader.open(path) or lazy_of(reader.read(path))
        shape = image.voxels.shape[1:]
        windows = split(whole(shape), batch_of_blocks(shape, image.voxels.block, _PIXELS_AT_ONCE))
        used = np.concatenate([np.unique(image.voxels.read(window)) for window in windows])
        palette.add(replace(image.grid, data=used[None, None]), path)
    return palette.colours


# Bruker's micro-CT software saves this side view among the slices, often in their format.
_PREVIEW = "_spr"


def holds_slices(folder: Path) -> bool:
    """Tell from names and headers whether the folder's images are two or more numbered 2D files."""
    images = _images(folder) if folder.is_dir() else []
    return (
        len(images) > 1
        and all(names.suffix_of(path) in names.PICTURES for path in images)
        and are_alike(images)
        and not any(is_tiff_volume(path) for path in images if names.suffix_of(path) not in names.PHOTOS)
    )


def slice_files(folder: Path) -> list[Path]:
    images = _images(folder)
    if not images:
        contents = sorted((path for path in folder.iterdir() if not names.is_hidden(path)), key=names.natural_order)
        found = first_few([path.name + "/" * path.is_dir() for path in contents])
        raise ValueError(
            f"{folder} is a folder with no image directly in it ({f'it holds {found}' if found else 'it is empty'}). "
            "Give an image file, or the folder that holds one DICOM series or one volume's TIFF, PNG or JPEG slices."
        )
    if others := [path.name for path in images if names.suffix_of(path) not in names.PICTURES]:
        raise ValueError(
            f"{folder} is a folder that holds {first_few(others)}, but only the 2D TIFF, PNG or JPEG slices of one "
            "volume were expected. Give one of those files instead, or move them out of the folder."
        )
    return images


def _images(folder: Path) -> list[Path]:
    images = [path for path in folder.iterdir() if names.is_image(path) and not path.is_dir()]
    slices = [path for path in images if not names.split_name(path)[0].lower().endswith(_PREVIEW)]
    return sorted(slices or images, key=names.natural_order)


def checked_slice(image: Image, path: Path) -> Image:
    if image.data.ndim > 3:
        raise ValueError(
            f"{path} is a volume of {image.data.shape[1]} slices, but a folder is read as one volume only if each file "
            "is a 2D slice. Give that file itself."
        )
    return image


def check_alike(image: Image, path: Path, first: Image, first_name: str) -> None:
    if _describe(checked_slice(image, path)) != _describe(first):
        raise ValueError(
            f"{path} has {_describe(image)}, but {first_name} has {_describe(first)}. "
            "The slices of a volume must be alike: export them again together, or move the stray file out."
        )


def stack_grid(first: Image, numbering: Numbering, folder: Path) -> Image:
    spacing = _spacing(first, numbering, folder)
    grid = unoriented_grid(
        (len(first.data), len(numbering.paths), *first.data.shape[1:]),
        first.data.dtype,
        unoriented_header(first),
        spacing=spacing,
        unit=first.unit if spacing else None,
        channel_names=first.channel_names,
    )
    return replace(grid, label_names=first.label_names)


def _describe(image: Image) -> str:
    """All that the slices of a stack must share."""
    channels, rows, columns = image.data.shape
    size = "×".join(f"{step:.5g}" for step in image.spacing[::-1]) if image.spacing else "no stated size"
    orientation = unoriented_header(image).tiff_orientation
    return (
        f"{columns}×{rows} pixels of {size}{f' {image.unit}' if image.unit else ''} "
        f"in {channels} channel(s) of {image.data.dtype}"
        + (f", with TIFF orientation {orientation}" if orientation != 1 else "")
    )


def _spacing(first: Image, numbering: Numbering, folder: Path) -> tuple[float, ...] | None:
    """In the unit of the first slice."""
    if first.spacing is None:
        return None
    # Every hundredth slice of a scan still states the distance to a neighbour that is not in the folder.
    spacing = _stated_spacing(numbering.paths[0]) if set(numbering.steps) == {1} else None
    if spacing and all(_stated_spacing(path) == spacing for path in numbering.paths[1:]):
        return spacing
    warnings.warn(
        f"the slices in {folder} state a pixel size but no reliable distance between them, so the volume is read as "
        "having no voxel size. Import them in ImageJ, set all three sizes in Image > Properties, and save one TIFF.",
        stacklevel=2,
    )
    return None


def _stated_spacing(path: Path) -> tuple[float, ...] | None:
    return read_stack_spacing(path) if is_tiff(path) else None


class SharedPalette:
    """Drawing programs may build each file's palette anew from the colours in it, which renumbers the labels."""

    def __init__(self) -> None:
        self.colours: dict[int, Colour] = {}
        self._first_use: dict[int, Path] = {}

    def add(self, image: Image, path: Path) -> None:
        if not image.palette:
            return
        used = [index for index in np.unique(image.data).tolist() if index in image.palette]
        for index in used:
            colour = image.palette[index]
            for known, source in self._first_use.items():
                is_recoloured = known == index and self.colours[known] != colour
                # One palette may well give two labels the same colour.
                is_renumbered = self.colours[known] == colour and image.palette.get(known) != colour
                if is_recoloured or is_renumbered:
                    raise ValueError(
                        f"{path} gives the colour {colour} the index {index}, but {source.name} gives "
                        f"{self.colours[known]} the index {known}, so their labels do not mean the same. "
                        "Save all slices with one palette, or as grey images of the label values."
                    )
        self.colours = {**image.palette, **self.colours} | {index: image.palette[index] for index in used}
        self._first_use = dict.fromkeys(used, path) | self._first_use
