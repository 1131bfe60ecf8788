"""Tell which axis of a prediction holds its classes, from its shape, its image's grid and its values.

Probabilities sum to one over their classes, which shows up the axis. Logits sum to nothing in particular, so only
their shape and their look can show that an axis is misplaced.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from densefield.images.image import RGB
from densefield.images.lazy import InMemory, Voxels, Window, whole
from densefield.images.windows import batch_of_blocks, split

# What interpolation, half precision or rounding to 8 bits does to a probability or a sum.
ROUNDING = 0.05
MOST_CLASSES = 256
FEW_CLASSES = 4

_MANY_CLASSES = 8
_VALUES_AT_ONCE = 2**22
_SAMPLED_VOXELS = 4096
# Correlations between planes: what noise can give, and what smooth but unrelated maps can.
_CHANCE = 0.05
_ALIKE = 0.25


@dataclass(frozen=True)
class ArrayLayout:
    """How an array that names no axes holds an image of `shape`, which is (C, *S)."""

    shape: tuple[int, ...]
    channels_last: bool

    def arrange(self, array: np.ndarray) -> np.ndarray:
        channels, *space = self.shape
        if self.channels_last:
            return np.moveaxis(array.reshape(*space, channels), -1, 0)
        return array.reshape(self.shape)


def layout_on_grid(shape: tuple[int, ...], grid: tuple[int, ...], name: str) -> ArrayLayout:
    """The layout of an array that is (channels, *grid), (*grid) or (*grid, channels).

    An axis of length 1 may be there or not.
    """
    array_sides = [size for size in shape if size != 1]
    grid_sides = [size for size in grid if size != 1]
    has_channel_axis = len(shape) > len(grid)
    if shape[1:] == grid:
        return ArrayLayout(shape, channels_last=False)
    if array_sides == grid_sides:
        return ArrayLayout((1, *grid), channels_last=False)
    if has_channel_axis and array_sides[1:] == grid_sides:
        return ArrayLayout((array_sides[0], *grid), channels_last=False)
    if has_channel_axis and array_sides[:-1] == grid_sides:
        return ArrayLayout((array_sides[-1], *grid), channels_last=True)

    advice = (
        "Resample it onto that grid. A coarse prediction is upsampled for you only if it has one stride of 2 or more."
    )
    if grid_sides[::-1] in (array_sides, array_sides[1:], array_sides[:-1]):
        advice = (
            "Its axes seem reversed: they run (z, y, x), slowest first. Transpose it, or give --axes XYZ for a .npy."
        )
    raise ValueError(f"{name} has shape {shape}, but the grid is {grid}. {advice}")


def layout_without_grid(shape: tuple[int, ...], name: str, *, is_labels: bool, channels_last: bool) -> ArrayLayout:
    """The layout of a prediction that has no image, once it is known at which end its classes are."""
    if len(shape) == 2 or (is_labels and len(shape) == 3 and shape[0] > 1):
        shape = (1, *shape)
    if len(shape) not in (3, 4):
        raise ValueError(f"{name} has shape {shape}; expected (classes, y, x) or (classes, z, y, x).")
    if channels_last:
        shape = (shape[-1], *shape[:-1])
    if len(shape) == 4 and shape[1] == 1:  # nnU-Net gives a picture a z axis of length 1
        shape = (shape[0], *shape[2:])
    return ArrayLayout(shape, channels_last)


def channels_first(array: np.ndarray, grid: tuple[int, ...], name: str) -> np.ndarray:
    return layout_on_grid(array.shape, grid, name).arrange(array)


def view(voxels: Voxels, window: Window) -> np.ndarray:
    """A window's values, which the caller must not change. Those in memory are not copied."""
    if isinstance(voxels, InMemory):
        return voxels.data[:, *window]
    return voxels.read(window)


def batches_of(voxels: Voxels) -> list[Window]:
    """Windows that cover the voxels, each small enough to be read at once."""
    channels, *shape = voxels.shape
    return split(whole(tuple(shape)), batch_of_blocks(shape, voxels.block, _VALUES_AT_ONCE // channels))


@dataclass(frozen=True)
class ClassSums:
    """The range of each voxel's sum over its classes. The default is that of no voxels."""

    lowest: float = math.inf
    lowest_positive: float = math.inf
    highest: float = -math.inf

    @classmethod
    def of(cls, sums: np.ndarray) -> Self:
        return cls(sums.min(), sums.min(where=sums > 0, initial=np.inf), sums.max())

    def merge(self, other: "ClassSums") -> "ClassSums":
        return ClassSums(
            min(self.lowest, other.lowest),
            min(self.lowest_positive, other.lowest_positive),
            max(self.highest, other.highest),
        )

    @property
    def are_equal(self) -> bool:
        """Whether every voxel has the same sum, to within rounding. Voxels of zeros do not count."""
        return bool(0 < self.highest < math.inf and self.lowest_positive >= (1 - 2 * ROUNDING) * self.highest)


def sum_along(values: np.ndarray, axis: int) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.sum(axis, dtype=np.result_type(values, np.float32))


def sums_to_one(voxels: Voxels, axis: int) -> bool:
    """Whether `axis` of (C, *S) holds the probabilities of classes, on any one scale."""
    return _common_sum(voxels, axis, are_logs=False) is not None


def holds_classes(voxels: Voxels, axis: int, *, are_logs: bool = False) -> bool:
    """Whether `axis` of (C, *S) holds probabilities on a usual scale or, with `are_logs`, their logarithms.

    It is stricter than `sums_to_one`, which a foreground volume can pass if its slices are much alike.
    """
    total = _common_sum(voxels, axis, are_logs=are_logs)
    if total is None:
        return False
    dtype = view(voxels, whole((1,) * (len(voxels.shape) - 1))).dtype
    scales = [1]
    if dtype.kind == "u":
        scales = [100, np.iinfo(dtype).max]
    return bool(np.isclose(total, scales, rtol=ROUNDING).any())


def _common_sum(voxels: Voxels, axis: int, *, are_logs: bool) -> float | None:
    """The sum along `axis` that all voxels share, apart from voxels of zeros, or None if there is none.

    Every voxel has a say, so empty regions cannot mislead. Reading stops at the first part that disagrees.
    """
    length = voxels.shape[axis]
    if length < 2 or 0 in voxels.shape:
        return None
    sums_so_far = ClassSums()
    for column in _columns(voxels, axis):
        sums = np.zeros((), np.float32)
        for window in column:
            probabilities = _as_probabilities(view(voxels, window), are_logs)
            if probabilities is None:
                return None
            sums = sums + sum_along(probabilities, axis)
        if are_logs:
            sums[sums == length] = 0  # a voxel of zeros, each of which has become 1
        sums_so_far = sums_so_far.merge(ClassSums.of(sums))
        if sums_so_far.highest > 0 and not sums_so_far.are_equal:
            return None
    if sums_so_far.are_equal:
        return sums_so_far.highest
    return None


def _as_probabilities(values: np.ndarray, are_logs: bool) -> np.ndarray | None:
    """None if some value cannot be a probability, or its logarithm. NaN fails both comparisons."""
    if are_logs and values.max() <= 0:
        return np.exp(values)
    if not are_logs and values.min() >= -ROUNDING:
        return values
    return None


def _columns(voxels: Voxels, axis: int) -> Iterator[list[Window]]:
    """Cut the voxels into columns that span `axis` of (C, *S), and each column into windows that fit in memory."""
    if axis == 0:
        for window in batches_of(voxels):
            yield [window]
        return
    channels, *shape = voxels.shape
    most_voxels = _VALUES_AT_ONCE // channels
    thinnest_column = list(voxels.block)
    thinnest_column[axis - 1] = shape[axis - 1]
    column_shape = batch_of_blocks(shape, thinnest_column, most_voxels)
    window_shape = list(column_shape)
    if math.prod(column_shape) > most_voxels:
        window_shape[axis - 1] = voxels.block[axis - 1]
    for column in split(whole(tuple(shape)), column_shape):
        yield split(column, window_shape)


@dataclass(frozen=True)
class StackAsClasses:
    """A one-channel stack, read as a picture whose classes lie along `axis` of the stack's (1, z, y, x)."""

    stack: Voxels
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.stack.shape[self.axis], *self._without_class_axis(self.stack.shape[1:]))

    @property
    def block(self) -> tuple[int, ...]:
        return self._without_class_axis(self.stack.block)

    def read(self, window: Window) -> np.ndarray:
        box = list(window)
        box.insert(self.axis - 1, slice(0, self.stack.shape[self.axis]))
        values = self.stack.read(tuple(box))
        return np.ascontiguousarray(np.moveaxis(values[0], self.axis - 1, 0))

    def _without_class_axis(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return (*sizes[: self.axis - 1], *sizes[self.axis :])


def check_logits_layout(logits: np.ndarray, *, axes_are_named: bool) -> None:
    """Refuse (C, *S) logits that look misplaced, where no image's grid confirms them.

    If `axes_are_named`, only the shape is looked at.
    """
    first, *middle, last = logits.shape
    if last < min(middle) and FEW_CLASSES * last <= first:
        doubt = "have their classes last. They must come first: use numpy.moveaxis(logits, -1, 0)"
    elif axes_are_named:
        return
    elif logits.ndim == 4 and _looks_like_batch(logits):
        doubt = "have a batch axis. Pass batch=True, or refine one item at a time, as (classes, y, x)"
    elif logits.ndim == 3 and first >= _MANY_CLASSES and _looks_like_slices(logits):
        doubt = "be one foreground volume. Give that as (1, z, y, x)"
    else:
        return
    raise ValueError(
        f"The logits have shape {logits.shape} and seem to {doubt}. "
        "If not, give the image or a spacing for each axis, to settle it."
    )


def check_logits_and_image(logits: np.ndarray, image: np.ndarray, *, axes_are_named: bool) -> None:
    """Refuse logits whose image confirms nothing, as it has their very shape."""
    may_be_pictures = logits.ndim == 4 and logits.shape == image.shape and logits.shape[1] in (1, len(RGB))
    if may_be_pictures and not axes_are_named and _looks_like_batch(logits):
        raise ValueError(
            f"The logits and the image both have shape {logits.shape}, and seem to be a batch of pictures. Pass "
            "batch=True, or refine one item at a time. If they are a volume, give a spacing for each axis."
        )
    if logits.ndim == 3 and logits.shape == image.shape and len(logits) > FEW_CLASSES:
        raise ValueError(
            f"The logits and the image both have shape {logits.shape}. Give a foreground volume as (1, z, y, x). "
            f"If these are {len(logits)} classes, give the image with its channels last."
        )


def _looks_like_batch(logits: np.ndarray) -> bool:
    """Whether (C, z, y, x) logits may rather be a batch of pictures, whose classes come second or last."""
    if logits.shape[-1] < min(logits.shape[1:-1]):
        logits = np.moveaxis(logits, -1, 1)
    items, depth, *plane = logits.shape
    if depth > MOST_CLASSES or min(plane) <= FEW_CLASSES or plane == [depth, depth]:
        return False
    if depth == 1:
        return items > 1
    if items == 1 and depth <= FEW_CLASSES:
        return True
    if items == 1 and depth >= _MANY_CLASSES:
        return not _looks_like_slices(logits[0])
    # Neighbouring slices show nearly the same, as far as noise lets them. Classes show opposite or unrelated things.
    between_slices = _neighbour_correlations(logits)
    between_rows = _neighbour_correlations(logits.swapaxes(1, 2))
    least_likeness = max(_CHANCE, _ALIKE * np.median(between_rows))
    return bool(between_slices.min() < -_ALIKE or np.median(between_slices) < least_likeness)


def _neighbour_correlations(logits: np.ndarray) -> np.ndarray:
    """The correlation of each plane across the second axis with the next. It is 1 where either is constant."""
    _, _, height, width = logits.shape
    stride = math.isqrt(height * width // _SAMPLED_VOXELS) + 1
    sample = logits[:, :, ::stride, ::stride].astype(float)
    with np.errstate(all="ignore"):
        sample -= sample.mean((2, 3), keepdims=True)
        lengths = np.sqrt(np.square(sample).sum((0, 2, 3)))
        products = (sample[:, 1:] * sample[:, :-1]).sum((0, 2, 3))
        return np.nan_to_num(products / (lengths[1:] * lengths[:-1]), nan=1)


def _looks_like_slices(logits: np.ndarray) -> bool:
    """Neighbouring slices are more alike than distant ones, and neighbouring classes are not."""
    flat = logits.reshape(len(logits), -1)
    stride = flat.shape[1] // _SAMPLED_VOXELS + 1
    sample = flat[:, ::stride].astype(float)

    def difference(distance: int) -> float:
        return np.median(np.square(sample[distance:] - sample[:-distance]).mean(1))

    with np.errstate(all="ignore"):
        return bool(difference(1) < difference(len(logits) // 3) / 2)
