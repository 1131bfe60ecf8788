"""Read label maps, which other programs store in any numeric type or in colour."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from uuid import UUID, uuid4

import numpy as np

from densefield.images.files import open_image, read_file
from densefield.images.image import RGB, Colour, Image, placeholder
from densefield.images.label_codes import Label, colour_codes, fraction_codes
from densefield.images.lazy import LazyImage, Voxels, Window, whole
from densefield.images.rounding import MOST_SCALED_LABELS, Survey, fractions_among
from densefield.images.windows import batch_of_blocks, grown, split

# Above the class counts of whole-body CT and scene data sets, below the grey levels of an 8-bit image.
MOST_LABELS = 200
# No wider unsigned types: torch supports few operations on them.
_DTYPES = (np.uint8, np.int16, np.int32, np.int64)
_VOXELS_AT_ONCE = 2**22
_SURVEYING = threading.Lock()


def read_labels(path: str | Path, *, axes: str | None = None, fractions: bool = True) -> Image:
    """Read a label map as one channel of `label_codes`, in the smallest of uint8, int16, int32 and int64."""
    image = read_file(Path(path), as_labels=True, axes=axes)
    values = _from_colours(image.data, path) if image.channel_names == RGB else image.data
    return replace(image, data=as_labels(values, path, fractions=fractions), channel_names=())


def open_labels(path: Path, *, axes: str | None = None, fractions: bool = True) -> LazyImage | None:
    """`read_labels`, window by window. Each window has its own smallest type, and the grid's type holds them all."""
    if not (image := open_image(path, as_labels=True, axes=axes)):
        return None
    is_colour, stored = image.grid.channel_names == RGB, image.grid.data.dtype
    if not is_colour:
        _check_one_channel(image.grid.data, path)
    voxels = _Labels(image.voxels, path, is_colour, fractions, uuid4())
    is_coded = is_colour and stored == np.uint8
    dtype = np.int32 if is_coded else next((one for one in _DTYPES if np.can_cast(stored, one)), np.int64)
    return LazyImage(replace(image.grid, data=placeholder(voxels.shape, dtype), channel_names=()), voxels)


@dataclass(frozen=True)
class _Labels:
    """Copies are equal by `identity`, so that a process surveys the file once however often it unpickles it."""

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
        return _as_codes(self.values(window), self.path, self.fractions, self._whole_survey)

    def values(self, window: Window) -> np.ndarray:
        values = self.stored.read(window)
        return _from_colours(values, self.path) if self.is_colour else values

    def _whole_survey(self) -> Survey:
        with _SURVEYING:
            return _survey_of(self)


@lru_cache(maxsize=16)
def _survey_of(labels: _Labels) -> Survey:
    return _survey_in_parts(labels.values, labels.shape[1:], labels.block)


def as_labels(values: np.ndarray, path: str | Path, *, channels: bool = True, fractions: bool = True) -> np.ndarray:
    """The values of the file `path` as labels. With `channels`, their first axis is one of channels."""
    if channels:
        _check_one_channel(values, path)
    return _as_codes(values, path, fractions)


def _check_one_channel(values: np.ndarray, path: str | Path) -> None:
    if len(values) != 1:
        raise ValueError(
            f"{path} has {len(values)} channels, but a label map has one. Merge them into one label value per voxel "
            "or, if they are slices, pass --axes ZYX."
        )


def _as_codes(
    values: np.ndarray, path: str | Path, fractions: bool, survey: Callable[[], Survey] | None = None
) -> np.ndarray:
    """`survey` describes the whole file, if `values` are only a part of it."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ValueError(
            f"{path} holds NaN or infinite values, but labels are whole numbers. "
            "Set those voxels to the background label."
        )
    if (lowest := int(values.min())) < -(2**63) or (highest := int(values.max())) >= 2**63:
        raise ValueError(
            f"{path} holds values from {lowest:g} to {values.max():g}, too large for labels. Renumber them."
        )
    if values.dtype.kind == "f":
        values = _from_floats(values, path, MOST_SCALED_LABELS if fractions else 0, survey)
        lowest, highest = int(values.min()), int(values.max())
    dtype = next(dtype for dtype in _DTYPES if np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max)
    return values.astype(dtype, copy=False)


def solid_values(labels: np.ndarray) -> set[int]:
    """The values that fill a region somewhere. Those made by blurring an edge only ever form a rim."""
    axes = [axis for axis, size in enumerate(labels.shape) if size > 2]
    inner = tuple(slice(1, -1) if axis in axes else slice(None) for axis in range(labels.ndim))
    is_solid = np.ones(labels[inner].shape, bool)
    for axis in axes:
        for side in (slice(None, -2), slice(2, None)):
            is_solid &= labels[inner] == labels[(*inner[:axis], side, *inner[axis + 1 :])]
    return set(np.unique(labels[inner][is_solid]).tolist())


def renumbered_colour(one: Mapping[int, Colour], other: Mapping[int, Colour]) -> tuple[int, int] | None:
    """Two indices that stand for one colour, as when a program has given each file a palette of its own."""
    for index, colour in one.items():
        twins = [twin for twin, shown in other.items() if shown == colour]
        if twins and index not in twins:
            return index, twins[0]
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


def _from_colours(colours: np.ndarray, path: str | Path) -> np.ndarray:
    if (colours[1:] == colours[0]).all():
        return colours[:1].copy()
    if colours.dtype != np.uint8:
        raise ValueError(f"{path} is a colour mask of {colours.dtype}, but 8 bits were expected. Save it as 8-bit RGB.")
    return colour_codes(colours)[None]


def _from_floats(
    values: np.ndarray, path: str | Path, most_with_fractions: int, survey: Callable[[], Survey] | None
) -> np.ndarray:
    rounded, distinct = np.rint(values), np.unique(values)
    fractions = fractions_among(distinct, survey or partial(_survey_at_once, values, distinct))
    if not fractions.size:
        return rounded
    if len(distinct) > most_with_fractions:
        raise fractions_error(path, fractions[len(fractions) // 2])
    return np.where(np.isin(values, fractions), fraction_codes(values), rounded.astype(np.int64))


def _survey_at_once(values: np.ndarray, distinct: np.ndarray) -> Survey:
    return Survey(float(np.abs(distinct).max()), solid_values(values) if len(distinct) <= MOST_SCALED_LABELS else set())


def _survey_in_parts(read: Callable[[Window], np.ndarray], shape: tuple[int, ...], block: tuple[int, ...]) -> Survey:
    largest, distinct, solid = 0.0, set[float](), set[int]()
    # A halo of two gives even the thinnest part an inside.
    for window in split(whole(shape), batch_of_blocks(shape, [max(side, 16) for side in block], _VOXELS_AT_ONCE)):
        values = read(grown(window, [2] * len(shape), shape))
        found = np.unique(values)
        largest = max(largest, float(np.abs(found).max()))
        if len(distinct) <= MOST_SCALED_LABELS:
            distinct.update(found[: MOST_SCALED_LABELS + 1].tolist())
            solid |= solid_values(values)
    return Survey(largest, solid if len(distinct) <= MOST_SCALED_LABELS else set())
