"""Read label maps, which other programs store in any numeric type or in colour."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from densefield.images.files import read_file
from densefield.images.image import RGB, Colour, Image
from densefield.images.label_codes import Label, colour_codes, fraction_codes

# Above the class counts of whole-body CT and scene data sets, below the grey levels of an 8-bit image.
MOST_LABELS = 200
# Labels saved as bytes with a scale factor come back as 0.996 or 1.004.
_ROUNDING = 0.01
# Below a 255th, so that labels which were divided by 255 do not all become 0.
_ROUNDING_AT_ZERO, _NOISE = 1e-3, 1e-6
_MOST_SCALED_LABELS = 32
# No wider unsigned types: torch supports few operations on them.
_DTYPES = (np.uint8, np.int16, np.int32, np.int64)


def read_labels(path: str | Path, *, axes: str | None = None, fractions: bool = True) -> Image:
    """Read a label map as one channel of `label_codes`, in the smallest of uint8, int16, int32 and int64."""
    image = read_file(Path(path), as_labels=True, axes=axes)
    values = _from_colours(image.data, path) if image.channel_names == RGB else image.data
    return replace(image, data=as_labels(values, path, fractions=fractions), channel_names=())


def as_labels(values: np.ndarray, path: str | Path, *, channels: bool = True, fractions: bool = True) -> np.ndarray:
    """The values of the file `path` as labels. With `channels`, their first axis is one of channels."""
    if channels and len(values) != 1:
        raise ValueError(
            f"{path} has {len(values)} channels, but a label map has one. Merge them into one label value per voxel "
            "or, if they are slices, pass --axes ZYX."
        )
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
        values = _from_floats(values, path, _MOST_SCALED_LABELS if fractions else 0)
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


def _from_floats(values: np.ndarray, path: str | Path, most_with_fractions: int) -> np.ndarray:
    rounded, distinct = np.rint(values), np.unique(values)
    at_zero = float(np.clip(_ROUNDING_AT_ZERO * float(np.abs(distinct).max()), _NOISE, _ROUNDING))
    offsets = np.abs(distinct - np.rint(distinct))
    is_fraction = offsets > np.where(np.rint(distinct), _ROUNDING, at_zero)
    if len(distinct) <= _MOST_SCALED_LABELS and (offsets > _ROUNDING_AT_ZERO).any():
        # Rounding must not merge two regions, such as 254/255 and 1.
        solid = np.array(list(solid_values(values)), values.dtype)
        wholes, counts = np.unique(np.rint(solid), return_counts=True)
        is_fraction |= (
            np.isin(distinct, solid) & np.isin(np.rint(distinct), wholes[counts > 1]) & (offsets > _ROUNDING_AT_ZERO)
        )
    fractions = distinct[is_fraction]
    if not fractions.size:
        return rounded
    if len(distinct) > most_with_fractions:
        raise fractions_error(path, fractions[len(fractions) // 2])
    return np.where(np.isin(values, fractions), fraction_codes(values), rounded.astype(np.int64))
