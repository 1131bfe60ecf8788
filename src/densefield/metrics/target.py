"""One number for a set of cases, cheap enough to search by, and whether a gain in it could be chance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from densefield.metrics.case import Protocol, as_scored, score_case
from densefield.metrics.overlap import Overlap, count_overlap
from densefield.metrics.statistics import ROUNDING, t_interval

OwnMetric = Callable[[np.ndarray, np.ndarray], float]

LOWER_IS_BETTER = ("h95", "avd")
_FROM_COUNTS = ("dice", "iou", "avd", "recall")


@dataclass(frozen=True)
class TargetMetric:
    """A metric of `evaluate`, averaged or pooled as it is there, or a function of two label maps to maximise.

    A case's tally is (2, K): numerators and denominators. A score is the mean of the K ratios of their sums.
    """

    metric: str | OwnMetric
    classes: tuple[int, ...]  # all of them, for accuracy and mIoU
    labels: tuple[int, ...]  # those that the other metrics score
    ignore_label: int | None = None
    protocol: Protocol = "standard"

    @property
    def name(self) -> str:
        return self.metric if isinstance(self.metric, str) else getattr(self.metric, "__name__", "score")

    @property
    def sign(self) -> int:
        """Times this, more is better."""
        return -1 if self.metric in LOWER_IS_BETTER else 1

    def tally(self, predicted: np.ndarray, reference: np.ndarray, spacing: Sequence[float] | None) -> np.ndarray:
        if callable(self.metric):
            return _tally_of_mean([float(self.metric(predicted, reference))])
        if self.metric not in (*_FROM_COUNTS, "accuracy", "miou"):
            scores = score_case(
                predicted,
                reference,
                spacing=spacing,
                labels=self.labels,
                ignore_label=self.ignore_label,
                protocol=self.protocol,
            )
            return _tally_of_mean([getattr(scores.of(label), self.metric) for label in self.labels])
        found = count_overlap(*as_scored(predicted, reference, self.protocol, self.ignore_label))
        counts = [found.get(label, Overlap()) for label in self.classes]
        if self.metric == "accuracy":
            total = sum(counts, Overlap())
            return np.array([[total.shared], [total.reference]], float)
        if self.metric == "miou":
            return np.array([(one.shared, one.union) for one in counts], float).T
        return _tally_of_mean([getattr(found.get(label, Overlap()), self.metric) for label in self.labels])


def pooled(tallies: Sequence[np.ndarray]) -> float:
    """The score of these cases together, which is NaN if none of them defines it."""
    return _ratio(np.sum(tallies, axis=0))


def gain_interval(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> tuple[float, float] | None:
    """The 95% interval of the change in the score, if two or more cases define it and they differ.

    It is the jackknife's over the cases, which suits pooled scores too, and for a plain mean is the paired t-test's.
    """
    counted = [index for index, pair in enumerate(zip(before, after, strict=True)) if any(t[1].any() for t in pair)]
    total_before, total_after = np.sum(before, axis=0), np.sum(after, axis=0)
    without = [_ratio(total_after - after[index]) - _ratio(total_before - before[index]) for index in counted]
    if len(without) < 2 or not np.ptp(without) > ROUNDING:
        return None
    change, freedom = _ratio(total_after) - _ratio(total_before), len(without) - 1
    return t_interval(change, math.sqrt(freedom * np.var(without)), freedom)


def _tally_of_mean(values: Sequence[float | None]) -> np.ndarray:
    defined = [value for value in values if value is not None and math.isfinite(value)]
    return np.array([[math.fsum(defined)], [len(defined)]], float)


def _ratio(tally: np.ndarray) -> float:
    numerators, denominators = tally[:, tally[1] > 0]
    return float(np.mean(numerators / denominators)) if len(numerators) else math.nan
