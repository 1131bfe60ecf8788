"""A label map that is stored as a mask file for each structure, as TotalSegmentator and Slicer export them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densefield.images.image import Image
from densefield.images.labels import read_labels
from densefield.images.orientation import align_both


class MaskFile(NamedTuple):
    """A structure of the data set. A case with no `path` for it does not say where it is, or that it is absent."""

    name: str
    path: Path | None


MaskFiles = tuple[MaskFile, ...]
"""Their labels count from 1."""


def undrawn_labels(masks: MaskFiles) -> list[int]:
    return [label for label, mask in enumerate(masks, start=1) if mask.path is None]


def read_truth(path: Path, masks: MaskFiles, axes: str | None) -> Image:
    """Read a case's `masks` as one label map or, if it has none, the label map at `path`."""
    if not masks:
        return read_labels(path, axes=axes)
    return merge_masks([mask.path for mask in masks], axes).labels


class Merged(NamedTuple):
    labels: Image
    likeness: float  # the highest Dice between two of the masks


def merge_masks(paths: Sequence[Path | None], axes: str | None) -> Merged:
    """Number the masks from 1. Where they overlap, the smaller one keeps the voxels, as a tumour does in an organ."""
    merged = None
    first_path = None
    sizes = np.full(len(paths) + 1, np.inf)  # by label, so that any mask is smaller than the background
    likeness = 0.0
    for label, path in enumerate(paths, start=1):
        if path is None:
            continue
        mask = read_labels(path, axes=axes, fractions=False)
        if merged is None:
            merged = replace(mask, data=np.zeros(mask.data.shape, np.min_scalar_type(len(paths))))
            first_path = path
        try:
            mask, merged = align_both(mask, merged)
        except ValueError as error:
            raise ValueError(f"{path} does not match {first_path}: {error}") from error
        inside = mask.data != 0
        values = mask.data[inside]
        if (values != values[:1]).any():
            raise ValueError(f"{path} holds several labels, but the mask of one structure was expected.")
        sizes[label] = len(values)
        earlier = merged.data[inside]
        shared = np.bincount(earlier, minlength=len(sizes))
        dice_with_earlier = 2 * shared / np.maximum(sizes + len(values), 1)
        likeness = max(likeness, float(dice_with_earlier.max()))
        merged.data[inside] = np.where(sizes[earlier] > len(values), label, earlier)
    assert merged is not None  # a case with no file at all is not labelled
    return Merged(replace(merged, label_names={}, palette={}), likeness)
