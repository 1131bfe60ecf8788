"""Write TIFFs that state their axes and spacing, and nothing else about their source."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from densefield.images.axes import to_stored_order
from densefield.images.formats.tiff.axes import SOFTWARE
from densefield.images.formats.tiff.calibration import imagej_calibration, ome_calibration
from densefield.images.formats.voxel_types import is_colour, portable
from densefield.images.image import Image
from densefield.images.unplaced import Unplaced

_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_ORIENTATION_TAG = 274
# Below the 4 GiB of a classic TIFF, with room for the tags and for data that compression enlarges.
_BIGTIFF_BYTES = 2**32 - 2**26


def write_tiff(path: Path, image: Image) -> None:
    """Write ImageJ's format or, for what it cannot hold, the same fields in tifffile's JSON description."""
    order = image.header.tiff_order if isinstance(image.header, Unplaced) else ""
    order = order if len(order) == image.data.ndim - 1 else ""
    voxels, axes = _stored(image, order)
    fields, options = imagej_calibration(image)
    types = ("uint8",) if "S" in axes else _IMAGEJ_TYPES
    # In ImageJ's format, tifffile mistakes a width of 1 for an axis of samples.
    imagej = voxels.dtype.name in types and voxels.nbytes < _BIGTIFF_BYTES and voxels.shape[-1] > 1 and not order
    _write(path, image, voxels, {"axes": axes, **fields}, imagej=imagej, ome=False, **options)


def check_ome_tiff(path: Path, image: Image) -> None:
    data = image.data
    if _is_too_wide_for_ome(data):
        limits = np.iinfo(f"{data.dtype.kind}4")
        if data.min() < limits.min or data.max() > limits.max:
            raise ValueError(
                f"cannot write {path}: its values run from {data.min()} to {data.max()}, "
                "but OME-TIFF holds integers of at most 32 bits. Write a plain .tif file instead."
            )


def write_ome_tiff(path: Path, image: Image) -> None:
    voxels, axes = _stored(image)
    if _is_too_wide_for_ome(voxels):
        voxels = voxels.astype(f"{voxels.dtype.kind}4")
    fields, options = ome_calibration(image)
    _write(path, image, voxels, {"axes": axes, **fields}, ome=True, **options)


def _is_too_wide_for_ome(data: np.ndarray) -> bool:
    return data.dtype.kind in "iu" and data.dtype.itemsize > 4


def _stored(image: Image, order: str = "") -> tuple[np.ndarray, str]:
    """Return the voxels in ImageJ's order of axes, or with the spatial ones in `order`, and the names of the axes."""
    data = portable(image.data)
    axes = order or "ZYX"[4 - data.ndim :]
    if is_colour(image, ("uint8", "uint16")):
        axes += "S"
    elif len(data) > 1:
        axes = axes[:-2] + "C" + axes[-2:]
    return to_stored_order(data, axes.replace("S", "C")), axes


def _colour_map(image: Image, voxels: np.ndarray) -> np.ndarray | None:
    if not image.palette or len(image.data) > 1 or voxels.dtype != np.uint8:
        return None
    colours = [image.palette.get(value, (0, 0, 0)) for value in range(256)]
    return np.array(colours, np.uint16).T * 257


def _write(path: Path, image: Image, voxels: np.ndarray, metadata: dict[str, Any], **options: Any) -> None:
    orientation = image.header.tiff_orientation if isinstance(image.header, Unplaced) else 1
    colours = _colour_map(image, voxels)
    tifffile.imwrite(
        path,
        voxels,
        photometric="rgb" if "S" in metadata["axes"] else "minisblack" if colours is None else "palette",
        colormap=colours,
        software=SOFTWARE,
        metadata=metadata,
        compression="zlib",
        bigtiff=voxels.nbytes >= _BIGTIFF_BYTES,
        extratags=[(_ORIENTATION_TAG, "H", 1, orientation, False)] if orientation != 1 else [],
        **options,
    )
