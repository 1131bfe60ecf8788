"""Stack a folder's slices along z."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from densefield.images.formats.stacks.finding import slice_files
from densefield.images.formats.stacks.grid import check_alike, checked_slice, stack_grid
from densefield.images.formats.stacks.numbering import number_slices
from densefield.images.formats.stacks.palettes import SharedPalette
from densefield.images.guards import check_size
from densefield.images.image import Image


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
