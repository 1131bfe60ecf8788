"""Tiny data sets whose names, or whose labels, decide how they must be split."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from small_scans import save, scan

VISITS = [f"sub-{subject}_ses-{visit}" for subject in range(6) for visit in (1, 2, 3)]


def named(folder, names, *, with_second=None, empty=()):
    """images/ and masks/. Only the cases `with_second` hold label 2, if any are named, and the `empty` ones none."""
    for name in names:
        image, classes = scan(list(name.encode()))
        if with_second is not None and name not in with_second:
            classes = np.where(classes == 2, np.uint8(0), classes)
        save(folder / f"images/{name}.png", image)
        save(folder / f"masks/{name}.png", classes * np.uint8(name not in empty))
    return folder


def subjects_in(names):
    return {name.split("_")[0] for name in names}


@contextmanager
def ungrouped():
    """Names group nothing, as in the releases whose runs must still resume."""
    with patch("densefield.datasets.grouping.subjects_in_names", lambda names: {name: name for name in names}):
        yield
