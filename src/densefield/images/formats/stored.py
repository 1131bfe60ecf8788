"""What HDF5, Zarr and .npy share: an array that is found and described first, and read afterwards."""

import warnings
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from densefield.images.axes import result_layout, to_image_order
from densefield.images.formats.voxel_types import is_colour
from densefield.images.guards import check_size, decoding, first_few
from densefield.images.image import RGB, Image
from densefield.images.unplaced import Unplaced, unplaced_image

_IMAGE_NAMES = ("raw", "image", "images", "img", "volume", "data", "exported_data", "stack", "main")
_LABEL_NAMES = ("label", "labels", "mask", "masks", "seg", "segmentation", "gt", "groundtruth", "ground_truth")
_UNCLEAR_SPACINGS = ("element_size_um", "resolution", "voxel_size", "pixel_size", "pixelResolution", "spacing")


@dataclass(frozen=True)
class StoredArray:
    """`array` has a shape and a dtype, and gives its voxels when indexed. `header.layout` names its axes."""

    path: Path
    array: Any
    header: Unplaced
    spacing: tuple[float, ...] | None = None
    unit: str | None = None
    is_named_rgb: bool = False

    @property
    def channel_names(self) -> tuple[str, ...]:
        layout = self.header.layout
        has_three_bytes = "C" in layout and self.array.shape[layout.index("C")] == 3 and self.array.dtype == np.uint8
        return RGB if has_three_bytes and (self.is_named_rgb or layout.rstrip("qzt").endswith("C")) else ()

    def read(self) -> Image:
        check_size(self.array.shape, self.path, itemsize=self.array.dtype.itemsize)
        with decoding(self.path):
            data = to_image_order(self.array[...], self.header.layout)
        data = data.astype(np.uint8) if data.dtype == np.bool_ else data
        return unplaced_image(data, self.header, spacing=self.spacing, unit=self.unit, channel_names=self.channel_names)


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
    layout = result_layout(image.header.layout if isinstance(image.header, Unplaced) else "", image.data.shape)
    return layout.replace("C", "") + "C" if is_colour(image) else layout
