"""Arrays that are found and described when their file is opened, and read afterwards, as in HDF5, Zarr and .npy."""

import re
import warnings
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from densefield.images.axes import result_layout, spatial_axes, stored_box, to_image_order
from densefield.images.embedded import with_embedded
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
        """Return the values in `box`, which has a slice for each stored axis."""


@dataclass(frozen=True)
class StoredVoxels:
    """The `Voxels` of a stored array, whose axes `layout` names."""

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
        if self.array.dtype == np.bool_:
            return np.dtype(np.uint8)
        return self.array.dtype.newbyteorder("=")

    @property
    def block(self) -> tuple[int, ...]:
        axes = [self.layout.index(letter) for letter in spatial_axes(self.layout)]
        return tuple(min(self.array.block[axis], self.array.shape[axis]) for axis in axes)

    def read(self, window: Window) -> np.ndarray:
        box = stored_box(window, self.layout, channels=self.shape[0])
        stored = read_stored(self.array, box, self.path)
        return np.require(to_image_order(stored, self.layout), self.dtype, ["C", "W"])


def stored_image(
    path: Path,
    array: StoredArray,
    header: UnorientedHeader,
    spacing: tuple[float, ...] | None = None,
    unit: str | None = None,
    *,
    embedded: object,
    is_named_rgb: bool = False,
) -> LazyImage:
    """Make a lazy image of `array`. Three channels of bytes are colours if they come last or the file names them so."""
    voxels = StoredVoxels(path, array, header.layout)
    has_three_bytes = voxels.shape[0] == 3 and array.dtype == np.uint8
    has_channels_last = header.layout.rstrip("qzt").endswith("C")
    is_rgb = has_three_bytes and (is_named_rgb or has_channels_last)
    names = RGB if is_rgb else ()
    grid = unoriented_grid(voxels.shape, voxels.dtype, header, spacing=spacing, unit=unit, channel_names=names)
    return LazyImage(with_embedded(grid, embedded, path), voxels)


def read_stored(array: StoredArray, box: Window, path: Path) -> np.ndarray:
    """Read `box` if it fits in memory, and report a failure as damage to `path`."""
    check_size(sizes_of(box), path, itemsize=array.dtype.itemsize)
    with decoding(path):
        return array.read(box)


def check_stored(array: StoredArray, path: Path) -> None:
    """Refuse an array that is too large even to be read in windows."""
    check_extent(array.shape, path)
    check_block(array.block, path, itemsize=array.dtype.itemsize)


def check_numbers(shape: tuple[int, ...], dtype: np.dtype, path: Path) -> None:
    if dtype.kind not in "biuf" or 0 in shape:
        raise ValueError(f"{path} holds {dtype} values of shape {shape}; expected an array of real numbers.")


def choose_array(arrays: Mapping[str, Hashable], path: Path, *, as_labels: bool) -> str:
    """Return the name of the only array with a usual name, or else of the only array.

    Args:
        arrays: The identity of each array in the file, by its name. Links give one array several names.
    """
    if not arrays:
        raise ValueError(f"{path} holds no array of real numbers with two or more axes, but an image was expected.")
    if as_labels:
        kind = "label map"
        usual_names: tuple[str, ...] = _LABEL_NAMES
        likely = [name for name in arrays if _has_label_name(name)]
    else:
        kind = "image"
        usual_names = _IMAGE_NAMES
        likely = [name for name in arrays if _has_image_name(name)]
    by_words = [name for name in arrays if _has_label_word(name) == as_labels]
    for candidates in (likely, by_words, list(arrays)):
        if len({arrays[name] for name in candidates}) == 1:
            return candidates[0]
    raise ValueError(
        f"{path} holds {len(arrays)} arrays ({first_few(sorted(arrays))}), and their names do not single out the "
        f"{kind}. Save it as a file of its own, or give it alone one of these names: {', '.join(usual_names)}."
    )


def names_both(names: Iterable[str]) -> bool:
    """Whether the arrays of a file are, by their names, both an image and a label map."""
    return {_has_label_word(name) for name in names} == {True, False}


def _has_label_word(name: str) -> bool:
    return any(word in _LABEL_NAMES for word in re.findall("[a-z]+", name.lower()))


def _has_label_name(name: str) -> bool:
    return any(part in _LABEL_NAMES for part in name.lower().split("/"))


def _has_image_name(name: str) -> bool:
    return name.lower().split("/")[-1] in _IMAGE_NAMES and not _has_label_name(name)


def warn_of_unclear_spacing(attributes: Container[str], path: Path, *, advice: str) -> None:
    """Warn if one of the file's attributes looks like a voxel size that cannot be relied on."""
    names = [name for name in _UNCLEAR_SPACINGS if name in attributes]
    if names:
        warnings.warn(
            f"{path} has an attribute {names[0]!r}, whose unit or order is uncertain, "
            f"so it is read as having no voxel size. {advice} Or give --voxel-size.",
            stacklevel=2,
        )


def output_layout(image: Image) -> str:
    """Return the layout to write: that of the image's source, but with colours last, which marks them as colours."""
    layout = result_layout(unoriented_header(image).layout, image.data.shape)
    if is_colour(image):
        return layout.replace("C", "") + "C"
    return layout
