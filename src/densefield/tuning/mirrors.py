"""Notices predictions that were saved the other way round than their labels, which would spoil every score."""

import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from densefield.preprocessing.resampling import most_likely
from densefield.tuning.cases import LabelledCase

# Anatomy is roughly symmetric, so a poor model's mirror image can be a little ahead by chance.
_LEAST_FACTOR, _LEAST_GAIN = 1.5, 0.1


def warn_if_mirrored(cases: Sequence[LabelledCase]) -> None:
    shared: Counter[tuple[int, ...]] = Counter()
    total = 1
    for case in cases:
        predicted, true = most_likely(case.refiner.unary.logits) > 0, np.isin(case.truth, case.label_values[1:])
        total += int(np.count_nonzero(predicted) + np.count_nonzero(true))
        for count in range(true.ndim + 1):
            for axes in combinations(range(true.ndim), count):
                shared[axes] += int(np.count_nonzero(np.flip(predicted, axes) & true))
    as_given, best = 2 * shared[()] / total, 2 * max(shared.values()) / total
    if best > max(_LEAST_FACTOR * as_given, as_given + _LEAST_GAIN):
        warnings.warn(
            f"The predictions' foreground has Dice {as_given:.2f}, but {best:.2f} when mirrored. If they were "
            "reoriented, undo that or save them with their geometry, as NIfTI: otherwise this search means nothing.",
            stacklevel=3,
        )
