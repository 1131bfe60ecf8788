"""Stack a folder's slices along z."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from densefield.images.formats.stacks.finding import slice_files
from densefield.images.formats.stacks.numbering import number_slices
from densefield.images.formats.stacks.palettes import SharedPalette
from densefield.images.formats.stacks.spacing import stack_spacing
from densefield.images.guards import check_size
from densefield.images.image import Image
from densefield.images.unplaced import Unplaced, unplaced_image


def read_stack(folder: Path, read_slice: Callable[[Path], Image]) -> Image:
    """Read the slices in the order of their numbers. A folder of one slice gives a 2D image."""
    paths = slice_files(folder)
    # Before the names are judged: a folder of volumes is better told that it holds volumes.
    first = _flat(read_slice(paths[0]), paths[0])
    if len(paths) == 1:
        return first
    numbering = number_slices(paths, folder)
    shape = (len(first.data), len(paths), *first.data.shape[1:])
    check_size(shape, folder, itemsize=first.data.itemsize)

    data = np.empty(shape, first.data.dtype)
    palette = SharedPalette()
    for depth, path in enumerate(numbering.paths):
        image = first if path == paths[0] else _flat(read_slice(path), path)
        if _describe(image) != _describe(first):
            raise ValueError(
                f"{path} has {_describe(image)}, but {paths[0].name} has {_describe(first)}. "
                "The slices of a volume must be alike: export them again together, or move the stray file out."
            )
        palette.add(image, path)
        data[:, depth] = image.data
    spacing = stack_spacing(first, numbering, folder)
    stack = unplaced_image(
        data, _header(first), spacing=spacing, unit=first.unit if spacing else None, channel_names=first.channel_names
    )
    return replace(stack, palette=palette.colours, label_names=first.label_names)


def _flat(image: Image, path: Path) -> Image:
    if image.data.ndim > 3:
        raise ValueError(
            f"{path} is a volume of {image.data.shape[1]} slices, but a folder is read as one volume only if each file "
            "is a 2D slice. Give that file itself."
        )
    return image


def _header(image: Image) -> Unplaced:
    return image.header if isinstance(image.header, Unplaced) else Unplaced()


def _describe(image: Image) -> str:
    """All that the slices of a stack must share."""
    channels, rows, columns = image.data.shape
    size = "×".join(f"{step:.5g}" for step in image.spacing[::-1]) if image.spacing else "no stated size"
    orientation = _header(image).tiff_orientation
    return (
        f"{columns}×{rows} pixels of {size}{f' {image.unit}' if image.unit else ''} "
        f"in {channels} channel(s) of {image.data.dtype}"
        + (f", with TIFF orientation {orientation}" if orientation != 1 else "")
    )
