"""The one number that a search optimises over a set of cases, and whether a gain in it could be chance.

Each case is reduced to a tally: an array of shape (2, K) with K numerators over their K denominators. The score of
any set of cases is the mean of the K ratios of their summed tallies. That one rule gives both the metrics that are
means over cases, such as Dice, and those that pool voxels, such as mIoU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from densefield.metrics.case import Protocol, as_scored, score_case
from densefield.metrics.overlap import Overlap, count_with_regions
from densefield.metrics.statistics import ROUNDING, t_interval

CustomMetric = Callable[[np.ndarray, np.ndarray], float]

LOWER_IS_BETTER = ("h95", "avd")
_NEED_ONLY_COUNTS = ("dice", "iou", "avd", "recall", "accuracy", "miou")


@dataclass(frozen=True)
class TargetMetric:
    """A metric of `evaluate`, averaged or pooled as it is there, or a function of two label maps to maximise."""

    metric: str | CustomMetric
    classes: tuple[int, ...]  # all of them, for accuracy and mIoU
    labels: tuple[int, ...]  # those that the other metrics score
    ignore_label: int | None = None
    protocol: Protocol = "standard"

    @property
    def name(self) -> str:
        if isinstance(self.metric, str):
            return self.metric
        return getattr(self.metric, "__name__", "score")

    @property
    def sign(self) -> int:
        """1 if higher scores are better, and -1 if lower ones are."""
        return sign_of(self.metric)

    def tally(self, predicted: np.ndarray, reference: np.ndarray, spacing: Sequence[float] | None) -> np.ndarray:
        """Return the tally of one case."""
        if callable(self.metric):
            return _tally_of_mean([float(self.metric(predicted, reference))])
        if self.metric in _NEED_ONLY_COUNTS:
            return self._tally_counts(self.metric, predicted, reference)
        scores = score_case(
            predicted,
            reference,
            spacing=spacing,
            labels=self.labels,
            ignore_label=self.ignore_label,
            protocol=self.protocol,
        )
        return _tally_of_mean([getattr(scores.of(label), self.metric) for label in self.labels])

    def _tally_counts(self, metric: str, predicted: np.ndarray, reference: np.ndarray) -> np.ndarray:
        predicted, reference = as_scored(predicted, reference, self.protocol, self.ignore_label)
        overlaps = count_with_regions(predicted, reference, self.labels)
        class_overlaps = [overlaps.get(label, Overlap()) for label in self.classes]
        if metric == "accuracy":
            total = sum(class_overlaps, Overlap())
            return np.array([[total.shared], [total.reference]], float)
        if metric == "miou":
            return np.array([(overlap.shared, overlap.union) for overlap in class_overlaps], float).T
        label_overlaps = [overlaps.get(label, Overlap()) for label in self.labels]
        return _tally_of_mean([getattr(overlap, metric) for overlap in label_overlaps])


def sign_of(metric: str | CustomMetric) -> int:
    """Return 1 if higher values of the metric are better, and -1 if lower ones are."""
    if metric in LOWER_IS_BETTER:
        return -1
    return 1


def pooled_score(tallies: Sequence[np.ndarray]) -> float:
    """Return the score of these cases together, which is NaN if none of them defines it."""
    return _score(np.sum(tallies, axis=0))


def gain_interval(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> tuple[float, float] | None:
    """Return the 95% interval of the change in the score, if two or more cases define it and they differ.

    It is the jackknife's over the cases, which suits pooled scores too, and for a plain mean is the paired t-test's.
    """
    total_before = np.sum(before, axis=0)
    total_after = np.sum(after, axis=0)
    leave_one_out = []
    for case_before, case_after in zip(before, after, strict=True):
        defines_score = case_before[1].any() or case_after[1].any()
        if defines_score:
            leave_one_out.append(_score(total_after - case_after) - _score(total_before - case_before))
    changes_vary = len(leave_one_out) > 1 and np.ptp(leave_one_out) > ROUNDING
    if not changes_vary:
        return None
    change = _score(total_after) - _score(total_before)
    degrees_of_freedom = len(leave_one_out) - 1
    standard_error = math.sqrt(degrees_of_freedom * np.var(leave_one_out))
    return t_interval(change, standard_error, degrees_of_freedom)


def _tally_of_mean(values: Sequence[float | None]) -> np.ndarray:
    defined = [value for value in values if value is not None and math.isfinite(value)]
    return np.array([[math.fsum(defined)], [len(defined)]], float)


def _score(tally: np.ndarray) -> float:
    numerators, denominators = tally
    is_defined = denominators > 0
    if not is_defined.any():
        return math.nan
    return float(np.mean(numerators[is_defined] / denominators[is_defined]))
