"""Read another model's output, with its image and reference labels, onto one grid.

A bare array has no geometry. It takes that of a file that has, whose voxels it must follow in their stored order.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations, product
from pathlib import Path

import numpy as np

from densefield.datasets.loading import OpenFile, on_grid
from densefield.images.extents import may_be_cropped
from densefield.images.files import open_image, read_image
from densefield.images.formats.arrays import is_array, read_array
from densefield.images.formats.tiff.reading import read_unnamed, unnamed_shape
from densefield.images.image import RGB, Image, UnorientedHeader, unoriented_image
from densefield.images.labels import as_labels, open_labels, read_labels
from densefield.images.lazy import LazyImage, lazy_of
from densefield.images.orientation import align, align_both

# What interpolation, half precision or rounding to 8 bits does to a probability or a sum.
ROUNDING = 0.05
MOST_CLASSES = 256


@dataclass(frozen=True)
class PredictedCase:
    """`sibling` is the label map that nnU-Net writes beside its probabilities, which has their geometry."""

    name: str
    prediction: Path
    images: tuple[Path, ...] = ()
    label: Path | None = None
    sibling: Path | None = None
    axes: str | None = None
    subject: str | None = None

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.prediction, self.sibling, *self.images, self.label) if path]

    @property
    def grid_file(self) -> Path:
        """The first file that has a geometry, or else the prediction."""
        return next((path for path in self.files if not is_array(path)), self.prediction)

    def is_bare(self, path: Path) -> bool:
        """Whether this is an array whose axes must be told from the other files'."""
        return is_array(path) and not (self.axes and path.suffix.lower() == ".npy")


def load_prediction(case: PredictedCase, kind: str) -> tuple[Image, np.ndarray | None, np.ndarray | None]:
    """The prediction and, on its grid, the image (channels, *S) and the reference labels (*S)."""
    images = {path: read_image(path, axes=case.axes) for path in case.images if not case.is_bare(path)}
    truth = read_labels(case.label, axes=case.axes) if case.label and not case.is_bare(case.label) else None
    grid = read_labels(case.sibling, axes=case.axes) if case.sibling else next(iter(images.values()), truth)
    if case.is_bare(case.prediction):
        prediction = _from_array(read_array(case.prediction), grid, kind, case)
    elif kind == "labels":
        prediction = read_labels(case.prediction, axes=case.axes, fractions=False)
        prediction = align_both(prediction, grid)[0] if grid and may_be_cropped(prediction) else prediction
    elif case.axes:
        prediction = replace(read_image(case.prediction, axes=case.axes), channel_names=())
    elif len(shape := unnamed_shape(case.prediction)) == 4 or shape[2:] == (4,):  # whose fourth class is no alpha
        if kind == "logits" and grid is None and len(shape) == 4 and shape[-1] <= min(4, *shape[1:-1]):
            raise ValueError(
                f"{case.prediction} has shape {shape} and does not name its axes, so its classes may come last. "
                "Give the image, or --axes ZYXC or CZYX."
            )
        prediction = _from_array(read_unnamed(case.prediction), grid, kind, case)
    else:
        prediction = _from_file(case.prediction, grid, kind)
    if is_array(case.prediction) and case.axes and grid and not isinstance(grid.header, UnorientedHeader):
        prediction = _from_array(prediction.data, grid, kind, case)  # naming its axes does not place it
    if case.sibling and grid and kind == "probabilities":
        _check_order(prediction.data, grid.data, case)
    if isinstance(prediction.header, UnorientedHeader) and prediction.spacing is None:
        prediction = with_spacing_of(prediction, list(images.values()))

    channels = [_on_grid(path, images.get(path), prediction, case) for path in case.images]
    labels = None
    if case.label:
        labels = as_labels(_on_grid(case.label, truth, prediction, case), case.label)[0]
    return prediction, np.concatenate(channels) if channels else None, labels


def channels_first(array: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """(channels, *shape) from that, `shape` alone, or (*shape, channels). An axis of length 1 may be there or not."""
    found, wanted = ([size for size in sizes if size > 1] for sizes in (array.shape, shape))
    if array.shape[1:] == shape or found == wanted or (found[1:] == wanted and array.ndim > len(shape)):
        return array.reshape(-1, *shape)
    if found[:-1] == wanted and array.ndim > len(shape):
        return np.moveaxis(array.reshape(*shape, -1), -1, 0)
    is_reversed = wanted[::-1] in (found, found[1:], found[:-1])
    raise ValueError(
        f"{name} has shape {array.shape}, but the grid is {shape}. "
        + (
            "Its axes seem reversed: they run (z, y, x), slowest first. Transpose it, or give --axes XYZ for a .npy."
            if is_reversed
            else "Resample it onto that grid."
        )
    )


def sums_to_one(values: np.ndarray, axis: int = 0) -> bool:
    """Whether these are the probabilities of the classes along `axis`, on any one scale. Voxels of zeros aside."""
    if values.shape[axis] < 2 or not values.min() >= -ROUNDING:
        return False
    with np.errstate(over="ignore"):
        totals = values.sum(axis, dtype=np.result_type(values, np.float32))
    highest = totals.max()
    return bool(0 < highest < np.inf and totals.min(where=totals > 0, initial=highest) >= (1 - 2 * ROUNDING) * highest)


def are_classes(values: np.ndarray, axis: int = 0) -> bool:
    """Stricter than `sums_to_one`, which a foreground volume can pass if its slices are much alike."""
    scales = [100, np.iinfo(values.dtype).max] if values.dtype.kind == "u" else [1]
    return sums_to_one(values, axis) and any(np.isclose(values.sum(axis, dtype=np.float32).max(), scales, ROUNDING))


def _from_array(array: np.ndarray, grid: Image | None, kind: str, case: PredictedCase) -> Image:
    is_labels = kind == "labels"
    if is_labels:
        array = as_labels(array, case.prediction, channels=False, fractions=False)
    if grid is not None:
        name = str(case.prediction)
        return replace(grid, data=channels_first(array, grid.data.shape[1:], name), channel_names=())
    if array.ndim == 2 or (is_labels and array.ndim == 3 and len(array) > 1):
        array = array[None]
    elif not is_labels and array.ndim > 2 and not sums_to_one(array) and are_classes(array, -1):
        array = np.moveaxis(array, -1, 0)
    if array.ndim not in (3, 4):
        raise ValueError(f"{case.prediction} has shape {array.shape}; expected (classes, y, x) or (classes, z, y, x).")
    # nnU-Net gives a picture a z axis of length 1.
    return unoriented_image(array[:, 0] if array.ndim == 4 and array.shape[1] == 1 else array, UnorientedHeader())


def _from_file(path: Path, grid: Image | None, kind: str) -> Image:
    image = read_image(path, axes="ZYX" if len(unnamed_shape(path)) == 3 else None)  # which is settled below
    data = image.data[:1] if image.channel_names == RGB and (image.data == image.data[:1]).all() else image.data
    image = replace(image, data=data, channel_names=())
    if len(data) > 1 or data.ndim == 3 or (grid and grid.data.ndim == 4):
        return image
    # A picture's classes are often saved as the pages of a stack, or as its columns.
    (stack,) = data
    is_unplaced = isinstance(image.header, UnorientedHeader)
    if is_unplaced and (stack.shape[:2] == grid.data.shape[1:] if grid else are_classes(stack, -1)):
        return unoriented_image(np.moveaxis(stack, -1, 0), UnorientedHeader())
    if grid or are_classes(np.exp(stack) if kind == "logits" and stack.max() <= 0 else stack):
        return replace(image, data=stack, spacing=image.spacing and image.spacing[1:], affine=image.affine[:, 1:])
    if kind == "logits" and unnamed_shape(path):
        raise ValueError(
            f"{path} does not say whether its {len(stack)} pages are slices or classes. Give the image, or save it "
            "with tifffile.imwrite and metadata={'axes': 'ZYX'} or 'CYX'."
        )
    return image


def _check_order(probabilities: np.ndarray, sibling: np.ndarray, case: PredictedCase) -> None:
    """nnU-Net's label map is its probabilities' likeliest class, which shows up axes that the shape cannot."""
    if len(probabilities) == 1 or len(sibling) > 1:
        return
    found, expected = probabilities[1:].max(0) > probabilities[0], sibling[0] != 0
    # No turn changes the count of voxels, which spares trying each one on an unrelated file.
    if found.sum() != expected.sum() or np.array_equal(found, expected):
        return
    for order, steps in product(permutations(range(found.ndim)), product((1, -1), repeat=found.ndim)):
        turned = found.transpose(order)[tuple(slice(None, None, step) for step in steps)]
        if np.array_equal(turned, expected):
            raise ValueError(
                f"{case.prediction} matches {case.sibling} only with its axes swapped or flipped. Save it as "
                "(classes, z, y, x), in the order in which the image file stores its voxels."
            )


def with_spacing_of(prediction: Image, images: Sequence[Image]) -> Image:
    """Tools often drop the calibration when they save probabilities."""
    for image in images:
        if image.spacing and image.data.shape[1:] == prediction.data.shape[1:]:
            with suppress(ValueError):  # a mismatch is reported, with both files' names, when the image is aligned
                return replace(align(prediction, like=image), channel_names=())
    return prediction


def _on_grid(path: Path, image: Image | None, prediction: Image, case: PredictedCase) -> np.ndarray:
    if image is None:
        return channels_first(read_array(path), prediction.data.shape[1:], str(path))
    return on_grid(image, path, prediction, case.prediction).data


IsLarge = Callable[[tuple[int, ...], int], bool]
"""Judges by a prediction's shape, (C, *S), and its image's channels."""


def open_prediction(case: PredictedCase, kind: str, is_large: IsLarge) -> tuple[LazyImage, list[OpenFile]] | None:
    """As `load_prediction`, with the voxels left on disk.

    None for a case that is not large, or if its format or a doubt about its axes forbids that.
    """
    path = case.prediction
    if any(map(case.is_bare, case.files)):
        return None
    unnamed = () if case.axes or kind == "labels" else unnamed_shape(path)
    axes = case.axes or {3: "ZYX", 4: "CZYX"}.get(len(unnamed))
    prediction = open_labels(path, axes=axes, fractions=False) if kind == "labels" else open_image(path, axes=axes)
    if prediction is None:
        return None
    opened = [(file, open_image(file, axes=case.axes)) for file in case.images]
    if not is_large(prediction.voxels.shape, sum(image.voxels.shape[0] if image else 1 for _, image in opened)):
        return None
    images = [(file, image or lazy_of(read_image(file, axes=case.axes))) for file, image in opened]
    if not (kind == "labels" or case.axes or _has_clear_axes(prediction, images, kind, unnamed)):
        return None
    if is_array(path) and images and not isinstance(images[0][1].grid.header, UnorientedHeader):
        return None
    grid = replace(prediction.grid, channel_names=())
    if grid.spacing is None:
        grid = with_spacing_of(grid, [image.grid for _, image in images])
    if not isinstance(grid.header, UnorientedHeader):  # it took the place of an image that must be turned
        return None
    for file, image in images:
        on_grid(image.grid, file, grid, path)
    return replace(prediction, grid=grid), images


def _has_clear_axes(prediction: LazyImage, images: Sequence[OpenFile], kind: str, unnamed: tuple[int, ...]) -> bool:
    """Whether `load_prediction` would take the axes as they were opened, by the headers and a few voxels."""
    channels, *shape = prediction.voxels.shape
    expected = list(images[0][1].voxels.shape[1:]) if images else None
    if len(unnamed) == 4:
        return expected == shape if expected else unnamed == (channels, *shape) and channels < shape[-1]
    if unnamed[2:] == (4,) and not expected:
        return False
    if channels == 1 and len(shape) == 3 and expected:  # a stack's pages or columns may be a picture's classes
        return expected not in (shape[1:], shape[:2])
    middle = slice(shape[-2] // 2, shape[-2] // 2 + 1)
    row = prediction.voxels.read(
        (*(slice(0, min(size, MOST_CLASSES)) for size in shape[:-2]), middle, slice(0, shape[-1]))
    )
    if prediction.grid.channel_names == RGB:  # one channel may have been saved as three
        return bool((row != row[:1]).any())
    if channels > 1 or len(shape) == 2:
        return True
    (stack,) = row
    if kind == "logits":
        stack = np.exp(stack) if stack.max() <= 0 else stack
    may_be_pages = shape[0] <= MOST_CLASSES and (are_classes(stack) or (kind == "logits" and bool(unnamed)))
    return not (may_be_pages or (shape[-1] <= MOST_CLASSES and are_classes(stack, -1)))
