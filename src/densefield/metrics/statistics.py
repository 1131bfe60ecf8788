"""Statistics over the cases of a data set: summaries of their scores, and tests of a change in them."""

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

CONFIDENCE = 0.95
ROUNDING = 1e-12  # scores that differ by no more than this count as equal


@dataclass(frozen=True)
class PairedTest:
    """The mean of `count` changes, with its 95% interval and its p-value.

    Those two are None where nothing says how much the changes vary: with fewer than two, or with equal ones
    that are not zero.
    """

    count: int
    change: float | None = None
    interval: tuple[float, float] | None = None
    p: float | None = None


def summarize(
    cases: Sequence[CaseScores], labels: Sequence[int], *, classes: Collection[int] | None = None
) -> dict[str, Any]:
    """Return statistics for each of `labels` and over all of them, and pooled scores over every class.

    The classes are every value that occurs, unless `classes` names them.
    The result is what JSON can hold: keys are text and whatever is undefined is None.
    """
    return {
        "cases": len(cases),
        **_label_statistics(cases, labels),
        "labels": {str(label): _label_statistics(cases, [label]) for label in labels},
        **_pooled_scores(cases, classes),
    }


def paired_test(changes: Sequence[float] | np.ndarray) -> PairedTest:
    """Run the two-sided t-test of whether the mean change is zero."""
    count = len(changes)
    if count == 0:
        return PairedTest(0)
    change = float(np.mean(changes))
    changes_vary = np.ptp(changes) > ROUNDING
    if not changes_vary:
        if count > 1 and abs(change) <= ROUNDING:
            return PairedTest(count, change=0.0, interval=(0.0, 0.0), p=1.0)
        return PairedTest(count, change)
    standard_error = float(np.std(changes, ddof=1)) / math.sqrt(count)
    p = float(2 * stdtr(count - 1, -abs(change) / standard_error))
    return PairedTest(count, change, t_interval(change, standard_error, count - 1), p)


def t_interval(estimate: float, standard_error: float, degrees_of_freedom: int) -> tuple[float, float]:
    """Return the 95% confidence interval by Student's t distribution."""
    margin = float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2) * standard_error)
    return estimate - margin, estimate + margin


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Apply Holm's correction, which keeps the chance of any false finding among the tests below their level.

    None stands for a test that could not be run, and does not count.
    """
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(ranked):
        highest = max(highest, (len(ranked) - rank) * p)
        corrected[index] = min(highest, 1.0)
    return corrected


def _label_statistics(cases: Sequence[CaseScores], labels: Sequence[int]) -> dict[str, Any]:
    """Return each metric's statistics over every pair of a case and one of `labels`."""
    scores = []
    overlaps = []
    for case in cases:
        for label in labels:
            scores.append(case.of(label))
            overlaps.append(case.overlap_of(label))

    means: dict[str, float | None] = dict.fromkeys(METRICS)
    sds: dict[str, float | None] = dict.fromkeys(METRICS)
    medians: dict[str, float | None] = dict.fromkeys(METRICS)
    undefined = {}
    for metric in METRICS:
        values = [getattr(score, metric) for score in scores]
        defined = [value for value in values if value is not None]
        undefined[metric] = len(values) - len(defined)
        if defined:
            means[metric] = statistics.fmean(defined)
            medians[metric] = statistics.median(defined)
        if len(defined) > 1:
            sds[metric] = statistics.stdev(defined)
    return {
        "mean": means,
        "sd": sds,
        "median": medians,
        "undefined": undefined,
        "missed": sum(1 for overlap in overlaps if overlap.is_missed),
        "spurious": sum(1 for overlap in overlaps if overlap.is_spurious),
    }


def _pooled_scores(cases: Sequence[CaseScores], classes: Collection[int] | None) -> dict[str, Any]:
    """Return the accuracy and the IoUs of all the cases' voxels together."""
    totals: defaultdict[int, Overlap] = defaultdict(Overlap)
    for case in cases:
        for label, overlap in case.overlaps.items():
            totals[label] += overlap
    if classes is None:
        classes = totals.keys()

    ious = {}
    for label in sorted(classes):
        iou = totals[label].iou
        if iou is not None:
            ious[str(label)] = iou
    mean_iou = None
    if ious:
        mean_iou = statistics.fmean(ious.values())
    # Each voxel has one reference label, so recall over all classes is the fraction labelled correctly.
    accuracy = sum(totals.values(), Overlap()).recall
    return {"accuracy": accuracy, "pooled_iou": ious, "miou": mean_iou}
