"""Statistics over the cases of a data set."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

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
