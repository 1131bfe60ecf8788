"""Tell from a few files' contents what their names leave in doubt: which are label maps, and of what kind."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from densefield.images.labels import read_labels
from densefield.images.mask_files import merge_masks

_File = TypeVar("_File")

_FILES_TO_READ = 3
_CASES_TO_COMPARE = 5
_MASKS_TO_COMPARE = 4
_FEW_VALUES = 8
_FLAT_SHARE = 0.7
# Two masks that agree better than this Dice show one structure, as those of two raters do.
_SAME_STRUCTURE = 0.4


def are_label_maps(paths: Sequence[Path]) -> bool:
    """Whether some of these files, which are all of one kind, hold label maps and not scans."""
    for path in some(paths, _FILES_TO_READ):
        try:
            with warnings.catch_warnings(action="ignore"):  # they are given when the case is read
                labels = read_labels(path).data
        except (ValueError, OSError):
            return False
        if not is_flat(labels) and len(np.unique(labels)) > _FEW_VALUES:
            return False
    return True


def are_structures(cases: Sequence[Sequence[Path]]) -> bool:
    """Whether the files of each of these cases are masks of different structures."""
    with_several_masks = [paths for paths in cases if len(paths) > 1]
    for paths in some(with_several_masks or cases, _CASES_TO_COMPARE):
        try:
            with warnings.catch_warnings(action="ignore"):
                merged = merge_masks(some(paths, _MASKS_TO_COMPARE), axes=None)
        except (ValueError, OSError):
            return False
        if merged.likeness >= _SAME_STRUCTURE:
            return False
    return True


def is_flat(values: np.ndarray) -> bool:
    """Whether neighbours are nearly always equal where neither is 0, as they are not in a scan."""
    values = values.ravel()
    is_inside = (values[1:] != 0) & (values[:-1] != 0)
    is_equal = values[1:] == values[:-1]
    return bool(np.count_nonzero(is_inside & is_equal) >= _FLAT_SHARE * np.count_nonzero(is_inside))


def some(files: Sequence[_File], count: int) -> list[_File]:
    """Return up to `count` of the files, evenly spread."""
    count = min(count, len(files))
    return [files[index * len(files) // count] for index in range(count)]
