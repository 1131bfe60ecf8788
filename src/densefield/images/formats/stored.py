"""What HDF5, Zarr and .npy share: an array that is found and described first, and read afterwards."""

import warnings
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from densefield.images.axes import result_layout, spatial_axes, stored_box, to_image_order
from densefield.images.formats.voxel_types import is_colour
from densefield.images.guards import check_block, check_extent, check_size, decoding, first_few
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_grid, unoriented_header
from densefield.images.lazy import LazyImage, Window
from densefield.images.windows import sizes_of

_IMAGE_NAMES = ("raw", "image", "images", "img", "volume", "data", "exported_data", "stack", "main")
_LABEL_NAMES = ("label", "labels", "mask", "masks", "seg", "segmentation", "gt", "groundtruth", "ground_truth")
_UNCLEAR_SPACINGS = ("element_size_um", "resolution", "voxel_size", "pixel_size", "pixelResolution", "spacing")


class StoredArray(Protocol):
    """An array in its file's order of axes. It holds no open file, so threads may share it and it can be pickled."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def block(self) -> tuple[int, ...]:
        """The shape of what must be decoded to get one value."""

    def read(self, box: Window) -> np.ndarray:
        """`box` has a slice for each stored axis."""


@dataclass(frozen=True)
class StoredVoxels:
    """`layout` names the axes of `array`."""

    path: Path
    array: StoredArray
    layout: str

    def __post_init__(self) -> None:
        check_stored(self.array, self.path)

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = dict(zip(self.layout, self.array.shape, strict=True))
        return tuple(sizes.get(letter, 1) for letter in "C" + spatial_axes(self.layout))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if self.array.dtype == np.bool_ else self.array.dtype.newbyteorder("=")

    @property
    def block(self) -> tuple[int, ...]:
        sides = dict(zip(self.layout, map(min, self.array.block, self.array.shape), strict=True))
        return tuple(sides[letter] for letter in spatial_axes(self.layout))

    def read(self, window: Window) -> np.ndarray:
        stored = read_stored(self.array, stored_box(window, self.layout, self.shape[0]), self.path)
        return np.require(to_image_order(stored, self.layout), self.dtype, ["C", "W"])


def stored_image(
    path: Path,
    array: StoredArray,
    header: UnorientedHeader,
    spacing: tuple[float, ...] | None = None,
    unit: str | None = None,
    *,
    is_named_rgb: bool = False,
) -> LazyImage:
    voxels = StoredVoxels(path, array, header.layout)
    has_three_bytes = voxels.shape[0] == 3 and array.dtype == np.uint8
    names = RGB if has_three_bytes and (is_named_rgb or header.layout.rstrip("qzt").endswith("C")) else ()
    grid = unoriented_grid(voxels.shape, voxels.dtype, header, spacing=spacing, unit=unit, channel_names=names)
    return LazyImage(grid, voxels)


def check_stored(array: StoredArray, path: Path) -> None:
    check_extent(array.shape, path)
    check_block(array.block, path, itemsize=array.dtype.itemsize)


def read_stored(array: StoredArray, box: Window, path: Path) -> np.ndarray:
    check_size(sizes_of(box), path, itemsize=array.dtype.itemsize)
    with decoding(path):
        return array.read(box)


def check_numbers(shape: tuple[int, ...], dtype: np.dtype, path: Path) -> None:
    if dtype.kind not in "biuf" or 0 in shape:
        raise ValueError(f"{path} holds {dtype} values of shape {shape}; expected an array of real numbers.")


def choose_array(arrays: Mapping[str, Hashable], path: Path, *, as_labels: bool) -> str:
    """The name of the only array, or of the only one with a usual name. Links give one array several names."""
    labels = [name for name in arrays if set(name.lower().split("/")) & set(_LABEL_NAMES)]
    images = [name for name in arrays if name.lower().rpartition("/")[2] in _IMAGE_NAMES and name not in labels]
    for names in (labels if as_labels else images, list(arrays)):
        if len({arrays[name] for name in names}) == 1:
            return names[0]
    if not arrays:
        raise ValueError(f"{path} holds no array of real numbers with two or more axes, but an image was expected.")
    kind, usual = ("label map", _LABEL_NAMES) if as_labels else ("image", _IMAGE_NAMES)
    raise ValueError(
        f"{path} holds {len(arrays)} arrays ({first_few(sorted(arrays))}), and their names do not single out the "
        f"{kind}. Save it as a file of its own, or give it alone one of these names: {', '.join(usual)}."
    )


def warn_of_unclear_spacing(attributes: Container[str], path: Path, *, advice: str) -> None:
    if name := next((name for name in _UNCLEAR_SPACINGS if name in attributes), None):
        warnings.warn(
            f"{path} has an attribute {name!r}, whose unit or order is uncertain, "
            f"so it is read as having no voxel size. {advice}",
            stacklevel=2,
        )


def output_layout(image: Image) -> str:
    """The layout of the image's source, but with colours last, which is what marks them as colours."""
    layout = result_layout(unoriented_header(image).layout, image.data.shape)
    return layout.replace("C", "") + "C" if is_colour(image) else layout
