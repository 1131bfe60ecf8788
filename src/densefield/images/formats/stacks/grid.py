"""The grid that the slices of a volume must share, and the volume's own."""

import warnings
from dataclasses import replace
from pathlib import Path

from densefield.images.formats.stacks.numbering import Numbering
from densefield.images.formats.tiff import is_tiff
from densefield.images.formats.tiff.spacing import read_stack_spacing
from densefield.images.image import Image, unoriented_grid, unoriented_header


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
