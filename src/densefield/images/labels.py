"""Read label maps, which other programs store in any numeric type or in colour.

Every label becomes an integer: a whole number stays itself, and a colour or a fraction gets a code from `label_codes`.
Floating-point values that are whole numbers but for rounding count as whole numbers.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple
from uuid import UUID, uuid4

import numpy as np

from densefield.images.files import open_image, read_file
from densefield.images.image import RGB, Colour, Image, placeholder
from densefield.images.label_codes import Label, colour_codes, fraction_codes
from densefield.images.lazy import LazyImage, Voxels, Window, whole
from densefield.images.scaled_labels import BYTE_LEVELS, were_scaled_bytes
from densefield.images.windows import batch_of_blocks, grown, split

# Above the class counts of whole-body CT and scene data sets, below the grey levels of an 8-bit image.
MOST_LABELS = 200
# A map, or a window of one, with fractions and more values than this holds probabilities or blurred edges.
_MOST_LABELS_WITH_FRACTIONS = 32
# No wider unsigned types: torch supports few operations on them.
_LABEL_DTYPES = (np.uint8, np.int16, np.int32, np.int64)

# Labels that were saved with a scale factor, or resampled, come back as 0.996 or 1.004.
_MAX_ROUNDING = 0.01
# Below a 255th, so that labels which were divided by 255 do not all become 0.
_SMALL_ROUNDING = 1e-3
_FLOAT_NOISE = 1e-6

_VOXELS_AT_ONCE = 2**22
_STATISTICS_LOCK = threading.Lock()


class _ValueStatistics(NamedTuple):
    """What a whole map of floating-point labels holds, which tells its rounding errors from its fractions.

    Attributes:
        largest: The largest absolute value.
        solid: The `solid_values`, or none if the map has too many values to have fractions as labels.
        were_scaled_bytes: Whether all its values are whole numbers but for that.
    """

    largest: float
    solid: set[int]
    were_scaled_bytes: bool


def read_labels(path: str | Path, *, axes: str | None = None, fractions: bool = True) -> Image:
    """Read a label map as one channel of codes, in the smallest of uint8, int16, int32 and int64.

    Args:
        axes: The order of the stored axes, as for `read_image`.
        fractions: Whether a few fractions, such as 0.5, may be labels. If not, they are an error.
    """
    return as_label_map(read_file(Path(path), as_labels=True, axes=axes), path, fractions=fractions)


def as_label_map(image: Image, path: str | Path, *, fractions: bool = True) -> Image:
    """Turn an image that was read from `path`, perhaps in colour or one-hot, into one channel of codes."""
    values = image.data
    if image.channel_names == RGB:
        values = _codes_of_colours(values, path)
    elif len(values) > 1:
        values = _from_one_hot(values, path)
    return replace(image, data=as_labels(values, path, fractions=fractions), channel_names=(), label_values=())


def open_labels(path: Path, *, axes: str | None = None, fractions: bool = True) -> LazyImage | None:
    """Open a label map to be read window by window, or return None if its format can only be read whole.

    Each window has its own smallest type, and the grid's type holds them all.
    """
    image = open_image(path, as_labels=True, axes=axes)
    if image is None:
        return None
    is_colour = image.grid.channel_names == RGB
    if not is_colour and len(image.grid.data) > 1:
        return None  # only all of a one-hot map shows whether it has a channel for the background
    voxels = _LabelVoxels(image.voxels, path, is_colour, fractions, uuid4())
    no_voxels = placeholder(voxels.shape, _dtype_for_any_codes(image.grid.data.dtype, is_colour))
    return LazyImage(replace(image.grid, data=no_voxels, channel_names=(), label_values=()), voxels)


def as_labels(values: np.ndarray, path: str | Path, *, channels: bool = True, fractions: bool = True) -> np.ndarray:
    """Turn values that were read from `path` into codes. With `channels`, their first axis is a channel axis."""
    if channels and len(values) > 1:
        values = _from_one_hot(values, path)
    return _as_codes(values, path, fractions)


def solid_values(labels: np.ndarray) -> set[int]:
    """Return the values that fill a region somewhere. Those made by blurring an edge only ever form a rim."""
    axes = [axis for axis, size in enumerate(labels.shape) if size > 2]
    interior = [slice(None)] * labels.ndim
    for axis in axes:
        interior[axis] = slice(1, -1)
    centres = labels[*interior]
    is_solid = np.ones(centres.shape, bool)
    for axis in axes:
        for shifted in (slice(None, -2), slice(2, None)):
            neighbours = labels[*interior[:axis], shifted, *interior[axis + 1 :]]
            is_solid &= centres == neighbours
    return set(np.unique(centres[is_solid]).tolist())


def renumbered_colour(palette: Mapping[int, Colour], other: Mapping[int, Colour]) -> tuple[int, int] | None:
    """Find a colour with different indices in two palettes, as when a program has given each file its own.

    Returns:
        The index in `palette` and the index in `other`, or None if the palettes agree.
    """
    for index, colour in palette.items():
        other_indices = [other_index for other_index in other if other[other_index] == colour]
        if other_indices and index not in other_indices:
            return index, other_indices[0]
    return None


def too_many_values(path: str | Path, count: str) -> str:
    return (
        f"{path} holds {count} different values; a label map may have {MOST_LABELS}. It may be an image, a map of "
        "instances, or a mask that was saved as JPEG, anti-aliased or resized smoothly. "
        "Export it from its source with one value or colour for each class."
    )


def fractions_error(holder: str | Path, example: Label) -> ValueError:
    return ValueError(
        f"{holder} holds fractions such as {example:.6g}, which look like probabilities or blurred edges and "
        "not labels. Threshold probabilities first, and resample labels with nearest-neighbour interpolation."
    )


@dataclass(frozen=True)
class _LabelVoxels:
    """The `Voxels` of a label map, as codes.

    Pickled copies are equal by their `identity`, so that a process measures the file only once.
    """

    stored: Voxels = field(compare=False)
    path: Path
    is_colour: bool
    fractions: bool
    identity: UUID

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.stored.shape[1:])

    @property
    def block(self) -> tuple[int, ...]:
        return self.stored.block

    def read(self, window: Window) -> np.ndarray:
        return _as_codes(self.read_values(window), self.path, self.fractions, self._measure_file)

    def read_values(self, window: Window) -> np.ndarray:
        values = self.stored.read(window)
        if self.is_colour:
            return _codes_of_colours(values, self.path)
        return values

    def _measure_file(self) -> _ValueStatistics:
        with _STATISTICS_LOCK:
            return _measure_in_windows(self)


def _from_one_hot(masks: np.ndarray, path: str | Path) -> np.ndarray:
    """Number the channels from 0 if they cover every voxel, so that one is the background, and else from 1."""
    inside = masks.max()
    labels = np.zeros(masks.shape[1:], np.int16)
    for number, mask in enumerate(masks, start=1):
        is_inside = mask != 0
        if len(masks) > MOST_LABELS or (mask[is_inside] != inside).any() or labels[is_inside].any():
            raise ValueError(
                f"{path} has {len(masks)} channels, but a label map has one, or is one-hot: a mask for each class, "
                "with no overlap. Merge them into one label value per voxel or, if they are slices, pass --axes ZYX."
            )
        labels[is_inside] = number
    if labels.all():
        labels -= 1
    return labels[None]


def _dtype_for_any_codes(stored: np.dtype, is_colour: bool) -> type:
    if is_colour and stored == np.uint8:
        return np.int32
    for dtype in _LABEL_DTYPES:
        if np.can_cast(stored, dtype):
            return dtype
    return np.int64


def _smallest_dtype(lowest: int, highest: int) -> type:
    for dtype in _LABEL_DTYPES:
        if np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max:
            return dtype
    return np.int64


def _as_codes(
    values: np.ndarray, path: str | Path, fractions: bool, measure_file: Callable[[], _ValueStatistics] | None = None
) -> np.ndarray:
    """Turn values into codes. Give `measure_file` if they are only a window of their file."""
    is_float = values.dtype.kind == "f"
    if is_float and not np.isfinite(values).all():
        raise ValueError(
            f"{path} holds NaN or infinite values, but labels are whole numbers. "
            "Set those voxels to the background label."
        )
    lowest = int(values.min())
    highest = int(values.max())
    if lowest < -(2**63) or highest >= 2**63:
        raise ValueError(
            f"{path} holds values from {lowest:g} to {values.max():g}, too large for labels. Renumber them."
        )
    if is_float:
        values = _codes_of_floats(values, path, fractions, measure_file)
        lowest = int(values.min())
        highest = int(values.max())
    return values.astype(_smallest_dtype(lowest, highest), copy=False)


def _codes_of_colours(colours: np.ndarray, path: str | Path) -> np.ndarray:
    is_grey = (colours[1:] == colours[0]).all()
    if is_grey:
        return colours[:1].copy()
    if colours.dtype != np.uint8:
        raise ValueError(f"{path} is a colour mask of {colours.dtype}, but 8 bits were expected. Save it as 8-bit RGB.")
    return colour_codes(colours)[None]


def _codes_of_floats(
    values: np.ndarray, path: str | Path, allow_fractions: bool, measure_file: Callable[[], _ValueStatistics] | None
) -> np.ndarray:
    rounded = np.rint(values)
    distinct = np.unique(values)
    if measure_file is None:
        measure_file = partial(_measure_array, values, distinct)
    fractions = _find_fractions(distinct, measure_file)
    if fractions.size == 0:
        return rounded
    if not allow_fractions or len(distinct) > _MOST_LABELS_WITH_FRACTIONS:
        raise fractions_error(path, fractions[len(fractions) // 2])
    return np.where(np.isin(values, fractions), fraction_codes(values), rounded.astype(np.int64))


def _find_fractions(distinct: np.ndarray, measure_file: Callable[[], _ValueStatistics]) -> np.ndarray:
    """Return those of the `distinct` values that are true fractions, and not whole numbers with a rounding error.

    The file is measured only if some value could be either.
    """
    nearest = np.rint(distinct)
    offsets = np.abs(distinct - nearest)
    is_fraction = offsets > _MAX_ROUNDING
    is_whole = offsets <= np.where(nearest == 0, _FLOAT_NOISE, _SMALL_ROUNDING)
    if is_whole.all() or (len(distinct) > BYTE_LEVELS and is_fraction.any()):
        return distinct[is_fraction]

    statistics = measure_file()
    if statistics.were_scaled_bytes:
        return distinct[:0]
    tolerance_at_zero = np.clip(_SMALL_ROUNDING * statistics.largest, _FLOAT_NOISE, _MAX_ROUNDING)
    is_fraction |= (nearest == 0) & (offsets > tolerance_at_zero)
    # Rounding must not merge two regions, such as 254/255 and 1.
    solid = np.array(list(statistics.solid), distinct.dtype)
    whole_numbers, counts = np.unique(np.rint(solid), return_counts=True)
    would_merge = np.isin(distinct, solid) & np.isin(nearest, whole_numbers[counts > 1])
    is_fraction |= would_merge & (offsets > _SMALL_ROUNDING)
    return distinct[is_fraction]


def _measure_array(values: np.ndarray, distinct: np.ndarray) -> _ValueStatistics:
    largest = float(np.abs(distinct).max())
    solid = set()
    if len(distinct) <= _MOST_LABELS_WITH_FRACTIONS:
        solid = solid_values(values)
    return _ValueStatistics(largest, solid, were_scaled_bytes(distinct))


@lru_cache(maxsize=16)
def _measure_in_windows(labels: _LabelVoxels) -> _ValueStatistics:
    shape = labels.shape[1:]
    block = [max(side, 16) for side in labels.block]
    halo = [2] * len(shape)  # which gives even the thinnest window an interior
    largest = 0.0
    distinct: set[float] = set()
    solid: set[int] = set()
    for window in split(whole(shape), batch_of_blocks(shape, block, _VOXELS_AT_ONCE)):
        values = labels.read_values(grown(window, halo, shape))
        distinct_in_window = np.unique(values)
        largest = max(largest, float(np.abs(distinct_in_window).max()))
        if len(distinct) <= BYTE_LEVELS:
            distinct.update(distinct_in_window[: BYTE_LEVELS + 1].tolist())
        if len(distinct) <= _MOST_LABELS_WITH_FRACTIONS:
            solid |= solid_values(values)
    if len(distinct) > _MOST_LABELS_WITH_FRACTIONS:
        solid = set()
    return _ValueStatistics(largest, solid, were_scaled_bytes(np.array(sorted(distinct))))
