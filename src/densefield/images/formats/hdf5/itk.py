"""ITK's layout of an HDF5 file, which places its voxels in the world as MetaImage does."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from densefield.images.formats.raw import check_shape
from densefield.images.formats.stored import StoredArray, StoredVoxels
from densefield.images.guards import damaged, decoding
from densefield.images.image import RGB, Image, placeholder
from densefield.images.lazy import LazyImage
from densefield.images.stated_grid import StatedGrid, placed_image, steps_and_origin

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
