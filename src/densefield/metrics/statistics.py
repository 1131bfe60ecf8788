"""Statistics over the cases of a data set."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtr, stdtrit

from densefield.metrics.case import METRICS, CaseScores
from densefield.metrics.overlap import Overlap


def summarize(
    cases: Sequence[CaseScores], labels: Sequence[int], *, classes: Collection[int] | None = None
) -> dict[str, Any]:
    """Statistics for each of `labels` and over all of them, and pooled scores over every class.

    The classes are every value that occurs, unless `classes` names them.
    The result is what JSON can hold: keys are text and whatever is undefined is None.
    """
    return {
        "cases": len(cases),
        **_describe(cases, labels),
        "labels": {str(label): _describe(cases, [label]) for label in labels},
        **_pool(cases, classes),
    }


def _describe(cases: Sequence[CaseScores], labels: Sequence[int]) -> dict[str, Any]:
    scores = [case.of(label) for case in cases for label in labels]
    overlaps = [case.overlaps.get(label, Overlap()) for case in cases for label in labels]
    defined = {metric: [value for row in scores if (value := getattr(row, metric)) is not None] for metric in METRICS}
    return {
        "mean": {metric: statistics.fmean(values) if values else None for metric, values in defined.items()},
        "sd": {metric: statistics.stdev(values) if len(values) > 1 else None for metric, values in defined.items()},
        "median": {metric: statistics.median(values) if values else None for metric, values in defined.items()},
        "undefined": {metric: len(scores) - len(values) for metric, values in defined.items()},
        "missed": sum(overlap.reference > 0 and overlap.predicted == 0 for overlap in overlaps),
        "spurious": sum(overlap.predicted > 0 and overlap.reference == 0 for overlap in overlaps),
    }


def _pool(cases: Sequence[CaseScores], classes: Collection[int] | None) -> dict[str, Any]:
    pooled: defaultdict[int, Overlap] = defaultdict(Overlap)
    for case in cases:
        for label, overlap in case.overlaps.items():
            pooled[label] += overlap
    classes = pooled.keys() if classes is None else classes
    ious = {str(label): iou for label in sorted(classes) if (iou := pooled[label].iou) is not None}
    return {
        # Each voxel has one reference label, so recall over all classes is the fraction labelled correctly.
        "accuracy": sum(pooled.values(), Overlap()).recall,
        "pooled_iou": ious,
        "miou": statistics.fmean(ious.values()) if ious else None,
    }


CONFIDENCE, ROUNDING = 0.95, 1e-12


@dataclass(frozen=True)
class PairedTest:
    """With fewer than two changes, or equal ones that are not zero, nothing says how much they vary."""

    count: int
    change: float | None = None
    interval: tuple[float, float] | None = None
    p: float | None = None


def paired_test(changes: Sequence[float] | np.ndarray) -> PairedTest:
    """The two-sided t-test of the mean change, and its 95% interval."""
    count = len(changes)
    if count == 0:
        return PairedTest(0)
    change = float(np.mean(changes))
    if not np.ptp(changes) > ROUNDING:
        is_none = count > 1 and abs(change) <= ROUNDING
        return PairedTest(count, 0.0, (0.0, 0.0), 1.0) if is_none else PairedTest(count, change)
    error = float(np.std(changes, ddof=1)) / math.sqrt(count)
    p = float(2 * stdtr(count - 1, -abs(change) / error))
    return PairedTest(count, change, t_interval(change, error, count - 1), p)


def t_interval(estimate: float, error: float, freedom: int) -> tuple[float, float]:
    margin = float(stdtrit(freedom, (1 + CONFIDENCE) / 2) * error)
    return estimate - margin, estimate + margin


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Corrected so that the chance of any false finding among them stays below the level. None is no test."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(ranked):
        corrected[index] = highest = min(max(highest, (len(ranked) - rank) * p), 1.0)
    return corrected
