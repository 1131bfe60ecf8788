"""Open another model's output, with its image and reference labels, on one grid.

Large files stay on disk where their format allows, and the others are read. The axes are decided by the same rule in
both cases, so a prediction means the same whole and in tiles.

A bare array has no geometry. It takes that of a file that has, whose voxels it must follow in their stored order.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densefield.datasets.loading import OpenFile, on_grid
from densefield.images.extents import may_be_cropped
from densefield.images.files import open_image, read_image
from densefield.images.formats.arrays import describes_itself, is_array, read_array
from densefield.images.formats.tiff.reading import read_unnamed, unnamed_shape
from densefield.images.image import RGB, Image, UnorientedHeader, placeholder, unoriented_grid
from densefield.images.labels import as_labels, open_labels, read_labels
from densefield.images.lazy import InMemory, LazyImage, Voxels, Window, lazy_of
from densefield.images.mask_files import MaskFiles, read_truth
from densefield.images.orientation import align, align_both
from densefield.refinement.axes import (
    FEW_CLASSES,
    ArrayLayout,
    StackAsClasses,
    batches_of,
    channels_first,
    holds_classes,
    layout_on_grid,
    layout_without_grid,
    sums_to_one,
    view,
)
from densefield.refinement.coarse import finer_space, is_coarser, upsampled_like
from densefield.refinement.options import Kind

IsLarge = Callable[[tuple[int, ...], int], bool]
"""Tells from a prediction's shape, (C, *S), and the number of image channels whether it must be refined in tiles."""

# The axes of a stack, (1, z, y, x), along which people save a picture's classes.
_PAGES = 1
_COLUMNS = 3


@dataclass(frozen=True)
class PredictedCase:
    """The files of one case. `sibling` is the label map beside nnU-Net's probabilities, which has their geometry."""

    name: str
    prediction: Path
    images: tuple[Path, ...] = ()
    label: Path | None = None
    sibling: Path | None = None
    axes: str | None = None
    subject: str | None = None
    structures: MaskFiles = ()

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.prediction, self.sibling, *self.images, self.label) if path]

    @property
    def grid_file(self) -> Path:
        """The first file that has a geometry, or else the prediction."""
        for path in self.files:
            if not is_array(path):
                return path
        return self.prediction

    def is_bare(self, path: Path) -> bool:
        """Whether this is an array whose axes must be told from the other files'."""
        has_named_axes = path.suffix.lower() == ".npy" and (self.axes or describes_itself(path))
        return is_array(path) and not has_named_axes


class OpenedPrediction(NamedTuple):
    """A prediction, (C, *S), and on its grid the image files and the reference labels, (*S).

    A coarser prediction has been upsampled to its image by `strides`.
    """

    prediction: LazyImage
    images: list[OpenFile]
    labels: np.ndarray | None
    strides: tuple[float, ...]


def open_prediction(case: PredictedCase, kind: Kind, is_large: IsLarge | None = None) -> OpenedPrediction:
    """Open a case's files and decide their axes. Without `is_large`, all the voxels are read."""
    opener = _Opener(is_large, len(case.images))
    images = {path: opener.image(path, case.axes) for path in case.images if not case.is_bare(path)}
    truth = None
    if case.label and (case.structures or not case.is_bare(case.label)):
        truth = lazy_of(read_truth(case.label, case.structures, case.axes))

    grid = None
    if case.sibling:
        grid = read_labels(case.sibling, axes=case.axes)
    elif images:
        grid = _as_image(next(iter(images.values())))
    elif truth:
        grid = _as_image(truth)

    prediction = _open_with_axes(case, kind, grid, opener)
    prediction, strides = _on_grid_if_coarse(prediction, case, kind, grid)
    is_unplaced_array = is_array(case.prediction) and not is_oriented(prediction.grid)
    if is_unplaced_array and case.axes and grid and is_oriented(grid):
        # Naming an array's axes does not place it.
        grid = replace(grid, label_values=prediction.grid.label_values)
        prediction = _from_bare_array(_BareArray.of(prediction.view().data, case, kind), kind, grid)
    if case.sibling and grid and kind == "probabilities":
        _check_order(prediction.view().data, grid.data, case)
    if not is_oriented(prediction.grid):
        prediction = _with_geometry_of(prediction, images.values())

    aligned_images = [(path, _aligned(path, images.get(path), prediction.grid, case)) for path in case.images]
    labels = None
    if case.label:
        aligned_truth = _aligned(case.label, truth, prediction.grid, case)
        labels = as_labels(aligned_truth.view().data, case.label)[0]
    return OpenedPrediction(prediction, aligned_images, labels, strides)


def _on_grid_if_coarse(
    prediction: LazyImage, case: PredictedCase, kind: Kind, grid: Image | None
) -> tuple[LazyImage, tuple[float, ...]]:
    """Upsample a prediction that is coarser than its image, and return it with its strides."""
    if grid is None and case.images:
        space = finer_space(read_array(case.images[0]).shape, prediction.voxels.shape[1:])
        if space is not None:
            grid = unoriented_grid((1, *space), np.dtype(np.uint8), UnorientedHeader())
    upsampled = None
    if grid is not None and not case.sibling:
        upsampled = upsampled_like(prediction, grid, is_labels=kind == "labels")
    if grid is None or upsampled is None:
        return prediction, ()
    own = prediction.grid
    if not is_oriented(own) and not is_array(case.prediction):  # it is matched with the image as any such file is
        grid = unoriented_grid(upsampled.shape, own.data.dtype, UnorientedHeader())
    fine = replace(own, data=placeholder(upsampled.shape, own.data.dtype)).on_grid_of(grid)
    return LazyImage(fine, upsampled), upsampled.strides


def is_oriented(image: Image) -> bool:
    """Whether the image's file states directions."""
    return not isinstance(image.header, UnorientedHeader)


def _as_image(image: LazyImage) -> Image:
    """The image with its voxels if they are in memory, and otherwise its grid alone, which never needs turning."""
    if isinstance(image.voxels, InMemory):
        return image.view()
    return image.grid


@dataclass(frozen=True)
class _Opener:
    """Leaves a large file on disk, and reads a small one with its format's own reader, which is the fastest."""

    is_large: IsLarge | None
    image_files: int

    def stays_on_disk(self, shape: tuple[int, ...]) -> bool:
        return self.is_large is not None and self.is_large(shape, self.image_files)

    def image(self, path: Path, axes: str | None) -> LazyImage:
        if self.is_large:
            image = open_image(path, axes=axes)
            if image and self.stays_on_disk(image.voxels.shape):
                return image
        return lazy_of(read_image(path, axes=axes))

    def labels(self, path: Path, axes: str | None) -> LazyImage:
        if self.is_large:
            labels = open_labels(path, axes=axes, fractions=False)
            if labels and self.stays_on_disk(labels.voxels.shape):
                return labels
        return lazy_of(read_labels(path, axes=axes, fractions=False))


def _open_with_axes(case: PredictedCase, kind: Kind, grid: Image | None, opener: _Opener) -> LazyImage:
    """The prediction as (C, *S): by the axes that the user or the file names, or else by `grid`, or by its values."""
    path = case.prediction
    if case.is_bare(path):
        return _from_bare_array(_BareArray.of(read_array(path), case, kind), kind, grid)
    if kind == "labels":
        labels = opener.labels(path, case.axes)
        if grid and may_be_cropped(labels.grid):
            padded, _ = align_both(labels.view(), grid)
            return lazy_of(padded)
        return labels
    if case.axes:
        image = opener.image(path, case.axes)
        return _prediction_on(image.grid, image.voxels)

    shape = unnamed_shape(path)
    if kind == "logits" and grid is None and len(shape) == 4 and shape[-1] <= min(FEW_CLASSES, *shape[1:-1]):
        raise ValueError(
            f"{path} has shape {shape} and does not name its axes, so its classes may come last. "
            "Give the image, or --axes ZYXC or CZYX."
        )
    if len(shape) == 4 or shape[2:] == (4,):  # a fourth class is no alpha channel
        return _from_bare_array(_UnnamedTiff(path, shape, opener), kind, grid)

    # Three unnamed axes are opened as a stack at first, which `_stack_or_picture` may correct.
    axes = "ZYX" if len(shape) == 3 else None
    image = _without_repeated_colours(opener.image(path, axes))
    is_stack = len(image.voxels.shape) == 4 and image.voxels.shape[0] == 1
    grid_is_volume = grid is not None and grid.data.ndim == 4
    if is_stack and not grid_is_volume:
        return _stack_or_picture(image, path, kind, grid, is_bare=bool(shape))
    return image


def _prediction_on(grid: Image, voxels: Voxels) -> LazyImage:
    """A prediction's voxels with the geometry and the data type of `grid`. Its channels are classes, not colours."""
    return LazyImage(replace(grid, data=placeholder(voxels.shape, grid.data.dtype), channel_names=()), voxels)


def _without_repeated_colours(image: LazyImage) -> LazyImage:
    """One channel is often saved as a colour picture with three equal ones."""
    voxels = image.voxels
    if image.grid.channel_names != RGB:
        return _prediction_on(image.grid, voxels)
    for window in batches_of(voxels):
        colours = view(voxels, window)
        if not (colours == colours[:1]).all():
            return _prediction_on(image.grid, voxels)
    if isinstance(voxels, InMemory):
        return _prediction_on(image.grid, InMemory(voxels.data[:1]))
    return _prediction_on(image.grid, _FirstChannel(voxels))


@dataclass(frozen=True)
class _FirstChannel:
    voxels: Voxels

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.voxels.shape[1:])

    @property
    def block(self) -> tuple[int, ...]:
        return self.voxels.block

    def read(self, window: Window) -> np.ndarray:
        return self.voxels.read(window)[:1]


def _stack_or_picture(stack: LazyImage, path: Path, kind: Kind, grid: Image | None, *, is_bare: bool) -> LazyImage:
    """Read a stack as a picture if its pages or its columns are classes, as people often save them.

    `grid`, if there is one, is a picture's. `is_bare` says that the file was written from an array with no named axes.
    """
    _, pages, rows, _ = stack.voxels.shape

    def has_classes_along(axis: int) -> bool:
        if holds_classes(stack.voxels, axis):
            return True
        return kind == "logits" and holds_classes(stack.voxels, axis, are_logs=True)

    if is_oriented(stack.grid):
        are_columns = False
    elif grid:
        are_columns = (pages, rows) == grid.data.shape[1:]
    else:
        are_columns = has_classes_along(_COLUMNS)
    if are_columns:
        voxels = _as_classes(stack.voxels, _COLUMNS)
        return LazyImage(unoriented_grid(voxels.shape, stack.grid.data.dtype, UnorientedHeader()), voxels)
    if grid or has_classes_along(_PAGES):
        return _prediction_on(stack.grid.picture(0), _as_classes(stack.voxels, _PAGES))
    if kind == "logits" and is_bare:
        raise ValueError(
            f"{path} does not say whether its {pages} pages are slices or classes. Give the image, or save it "
            "with tifffile.imwrite and metadata={'axes': 'ZYX'} or 'CYX'."
        )
    return stack


def _as_classes(stack: Voxels, axis: int) -> Voxels:
    if isinstance(stack, InMemory):
        return InMemory(np.moveaxis(stack.data[0], axis - 1, 0))
    return StackAsClasses(stack, axis)


@dataclass(frozen=True)
class _BareArray:
    """A prediction in memory whose axes have no names."""

    path: Path
    array: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray, case: PredictedCase, kind: Kind) -> "_BareArray":
        if kind == "labels":
            array = as_labels(array, case.prediction, channels=False, fractions=False)
        return cls(case.prediction, array)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def open(self, layout: ArrayLayout) -> LazyImage:
        grid = unoriented_grid(layout.shape, self.array.dtype, UnorientedHeader())
        return LazyImage(grid, InMemory(layout.arrange(self.array)))


@dataclass(frozen=True)
class _UnnamedTiff:
    """A TIFF that tifffile wrote from an array of `shape`. It is read as that array, not as a picture."""

    path: Path
    shape: tuple[int, ...]
    opener: _Opener

    def open(self, layout: ArrayLayout) -> LazyImage:
        # A short last axis may be stored as the samples of a pixel, which the TIFF reader always takes for channels.
        reader_can_follow = layout.channels_last or self.shape[-1] > FEW_CLASSES
        if reader_can_follow and self.opener.stays_on_disk(layout.shape):
            space = "ZYX" if len(self.shape) == 4 else "YX"
            axes = f"{space}C" if layout.channels_last else f"C{space}"
            with suppress(ValueError):
                image = open_image(self.path, axes=axes)
                if image and image.voxels.shape == layout.shape:
                    grid = unoriented_grid(layout.shape, image.grid.data.dtype, UnorientedHeader())
                    return LazyImage(grid, image.voxels)
        return self._in_memory.open(layout)

    @cached_property
    def _in_memory(self) -> _BareArray:
        return _BareArray(self.path, read_unnamed(self.path))


def _from_bare_array(array: _BareArray | _UnnamedTiff, kind: Kind, grid: Image | None) -> LazyImage:
    name = str(array.path)
    if grid is not None:
        try:
            image = array.open(layout_on_grid(array.shape, grid.data.shape[1:], name))
        except ValueError:
            coarse_space = _coarse_space(array.shape, grid.data.shape[1:])
            if coarse_space is None:
                raise
            return array.open(layout_on_grid(array.shape, coarse_space, name))
        return _prediction_on(replace(grid, data=image.grid.data), image.voxels)
    if kind == "logits" and len(array.shape) == 4 and array.shape[0] > 1 and array.shape[1] == 1:
        raise ValueError(
            f"{name} has shape {array.shape}, and may be a batch of pictures. Save each by itself or, if the first "
            "axis holds classes, give the image."
        )
    is_labels = kind == "labels"
    channels_last = not is_labels and _has_classes_last(array)
    return array.open(layout_without_grid(array.shape, name, is_labels=is_labels, channels_last=channels_last))


def _coarse_space(shape: tuple[int, ...], fine: tuple[int, ...]) -> tuple[int, ...] | None:
    """The spatial part of an array's shape, if that is a coarser version of `fine` with classes before or after it."""
    axes = len(fine)
    spaces = [shape[-axes:], shape[-axes - 1 : -1]]
    if len(shape) > axes and shape[-1] < shape[-axes - 1]:
        spaces.reverse()
    for space in spaces:
        is_one_item = math.prod(shape[: -axes - 1]) == 1 or shape[-axes - 1] == 1
        if is_one_item and is_coarser(space, fine):
            return space
    return None


def _has_classes_last(array: _BareArray | _UnnamedTiff) -> bool:
    """Whether the array sums to one along its last axis, and not along its first."""
    if len(array.shape) not in (3, 4) or array.shape[-1] == 1:
        return False
    # Every window holds all the channels, so the array is opened with its shorter end as those.
    first, *_, last = array.shape
    last_is_shorter = last <= max(first, FEW_CLASSES)
    layout = layout_without_grid(array.shape, str(array.path), is_labels=False, channels_last=last_is_shorter)
    voxels = array.open(layout).voxels
    if last_is_shorter:
        first_axis = 1
        last_axis = 0
    else:
        first_axis = 0
        last_axis = len(voxels.shape) - 1
    if first > 1 and sums_to_one(voxels, first_axis):
        return False
    return holds_classes(voxels, last_axis)


def _check_order(probabilities: np.ndarray, sibling: np.ndarray, case: PredictedCase) -> None:
    """nnU-Net's label map is its probabilities' likeliest class, which shows up axes that the shape cannot."""
    if len(probabilities) == 1 or len(sibling) > 1:
        return
    foreground = probabilities[1:].max(0) > probabilities[0]
    expected = sibling[0] != 0
    # No turn changes the count of voxels, which spares trying each one on an unrelated file.
    if foreground.sum() != expected.sum() or np.array_equal(foreground, expected):
        return
    for order in permutations(range(foreground.ndim)):
        for steps in product((1, -1), repeat=foreground.ndim):
            flips = tuple(slice(None, None, step) for step in steps)
            if np.array_equal(foreground.transpose(order)[flips], expected):
                raise ValueError(
                    f"{case.prediction} matches {case.sibling} only with its axes swapped or flipped. Save it as "
                    "(classes, z, y, x), in the order in which the image file stores its voxels."
                )


def _with_geometry_of(prediction: LazyImage, images: Iterable[LazyImage]) -> LazyImage:
    """Tools often drop the calibration and the directions when they save probabilities."""
    for image in images:
        adds_spacing = image.grid.spacing and prediction.grid.spacing is None
        if (adds_spacing or is_oriented(image.grid)) and image.voxels.shape[1:] == prediction.voxels.shape[1:]:
            with suppress(ValueError):  # a mismatch is reported, with both files' names, when the image is aligned
                return _prediction_on(align(prediction.grid, like=image.grid), prediction.voxels)
    return prediction


def _aligned(path: Path, image: LazyImage | None, prediction: Image, case: PredictedCase) -> LazyImage:
    """Another file of the case, on the prediction's grid. `image` is None for a bare array, which is read here."""
    if image is None:
        data = channels_first(read_array(path), prediction.data.shape[1:], str(path))
        return lazy_of(replace(prediction, data=data))
    aligned = on_grid(_as_image(image), path, prediction, case.prediction)
    if isinstance(image.voxels, InMemory):
        return lazy_of(aligned)
    return LazyImage(aligned, image.voxels)
