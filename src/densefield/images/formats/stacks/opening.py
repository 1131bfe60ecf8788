"""Open a folder of slices, of which a window reads only the files that it touches."""

import os
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np

from densefield.images.formats.photo import photo_header
from densefield.images.formats.stacks.finding import slice_files
from densefield.images.formats.stacks.grid import check_alike, checked_slice, stack_grid
from densefield.images.formats.stacks.numbering import number_slices
from densefield.images.formats.stacks.palettes import SharedPalette
from densefield.images.formats.stamp import Stamp, stamp_of
from densefield.images.formats.tiff import is_tiff
from densefield.images.guards import check_extent, check_size, decoding
from densefield.images.image import Colour, Image, placeholder
from densefield.images.lazy import LazyImage, Window, lazy_of, whole
from densefield.images.windows import batch_of_blocks, sizes_of, split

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
