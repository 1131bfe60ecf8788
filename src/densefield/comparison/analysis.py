"""The statistics of a comparison: each arm's means, and paired tests of one arm against another.

A case counts once, however many splits have tested it, and in a test so does a subject.
Throughout, a label of None stands for the mean over the scored labels.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from densefield.metrics.case import COMPARED_METRICS, CaseScores
from densefield.metrics.statistics import CONFIDENCE, PairedTest, holm, paired_test
from densefield.metrics.target import sign_of

SplitAndCase = tuple[int, str]  # a split's number, and the name of a case that it tests on
_Key = TypeVar("_Key")

# The scores of an arm that rightly finds nothing, in a case where the other arm finds something.
_PERFECT_SCORES = {"dice": 1.0, "iou": 1.0, "h95": 0.0}


class MeanAndSD(NamedTuple):
    mean: float | None
    sd: float | None


@dataclass(frozen=True, eq=False)
class Contrast:
    """The paired test of one arm against another, in one metric."""

    arm: str
    against: str
    metric: str
    before: np.ndarray  # the other arm's score for each subject
    after: np.ndarray  # this arm's score for each subject
    by_split: np.ndarray  # the mean change in each split
    test: PairedTest
    corrected_p: float | None = None

    @property
    def gain(self) -> float:
        """The mean change, with the sign that makes it positive if this arm is better."""
        return sign_of(self.metric) * (self.test.change or 0.0)

    @property
    def is_significant(self) -> bool:
        return self.corrected_p is not None and self.corrected_p < 1 - CONFIDENCE

    @property
    def splits_ahead(self) -> int:
        """The number of splits in which this arm is better."""
        gains = sign_of(self.metric) * self.by_split
        return int(np.count_nonzero(gains > 0))


@dataclass(frozen=True)
class Analysis:
    """Computes statistics from the scores of every arm on the same test cases."""

    scores: Mapping[str, Mapping[SplitAndCase, CaseScores]]  # by the arm's title
    labels: Sequence[int]
    subjects: Mapping[str, Hashable]  # the subject of each case

    def by_case(self, arm: str, metric: str, label: int | None) -> dict[str, float]:
        """Return the arm's score for each case that defines the metric, as a mean over the splits that tested it."""
        scores = _mean_over_labels(self._values(arm, metric, label))
        return self._mean_by_case(scores)

    def mean_and_sd(self, arm: str, metric: str, label: int | None) -> MeanAndSD:
        """Return the mean and the standard deviation over the cases."""
        return mean_and_sd(list(self.by_case(arm, metric, label).values()))

    def missed(self, arm: str, label: int | None) -> int:
        """Count how often a structure that is there was not predicted at all."""
        labels = self.labels if label is None else [label]
        count = 0
        for case in self.scores[arm].values():
            count += sum(case.overlap_of(value).is_missed for value in labels)
        return count

    def contrasts(self, baselines: Mapping[str, str], metric: str, label: int | None) -> dict[str, Contrast]:
        """Test each arm against the one that `baselines` gives it, with Holm's correction over all the tests."""
        uncorrected = [self._contrast(arm, baseline, metric, label) for arm, baseline in baselines.items()]
        p_values = holm([contrast.test.p for contrast in uncorrected])
        contrasts = {}
        for contrast, p in zip(uncorrected, p_values, strict=True):
            contrasts[contrast.arm] = replace(contrast, corrected_p=p)
        return contrasts

    def _contrast(self, arm: str, against: str, metric: str, label: int | None) -> Contrast:
        before = self._paired_values(against, arm, metric, label)
        after = self._paired_values(arm, against, metric, label)
        # A score counts only where both arms have one.
        is_unpaired = np.isnan(before) | np.isnan(after)
        before = _mean_over_labels(np.where(is_unpaired, np.nan, before))
        after = _mean_over_labels(np.where(is_unpaired, np.nan, after))

        change_by_split = _group_means(after - before, [split for split, _ in self._rows])
        subjects_before = self._mean_by_subject(before)
        subjects_after = self._mean_by_subject(after)
        return Contrast(
            arm=arm,
            against=against,
            metric=metric,
            before=subjects_before,
            after=subjects_after,
            by_split=np.array(list(change_by_split.values())),
            test=paired_test(subjects_after - subjects_before),
        )

    def _paired_values(self, arm: str, other_arm: str, metric: str, label: int | None) -> np.ndarray:
        """Return `_values` for a test against another arm.

        Dice is undefined where a label is in neither mask. If the other arm predicts it there, that false structure
        must still count, so this arm gets a perfect score.
        """
        values = self._values(arm, metric, label)
        if metric not in _PERFECT_SCORES:
            return values
        is_in_neither_mask = np.isnan(self._values(arm, "dice", label))
        other_has_score = ~np.isnan(self._values(other_arm, metric, label))
        return np.where(is_in_neither_mask & other_has_score, _PERFECT_SCORES[metric], values)

    def _mean_by_case(self, scores: np.ndarray) -> dict[str, float]:
        return _group_means(scores, [case for _, case in self._rows])

    def _mean_by_subject(self, scores: np.ndarray) -> np.ndarray:
        by_case = self._mean_by_case(scores)
        case_scores = np.array(list(by_case.values()))
        by_subject = _group_means(case_scores, [self.subjects[case] for case in by_case])
        return np.array(list(by_subject.values()))

    def _values(self, arm: str, metric: str, label: int | None) -> np.ndarray:
        """Return one metric as (rows, labels), with NaN where it is undefined."""
        values = self._tables[arm][..., COMPARED_METRICS.index(metric)]
        if label is None:
            return values
        return values[:, [self.labels.index(label)]]

    @cached_property
    def _rows(self) -> list[SplitAndCase]:
        """What each row of the tables is about. Every arm has the same rows."""
        first_arm = next(iter(self.scores))
        return list(self.scores[first_arm])

    @cached_property
    def _tables(self) -> dict[str, np.ndarray]:
        """Each arm's scores as (rows, labels, metrics), with NaN where they are undefined."""
        tables = {}
        for arm, cases in self.scores.items():
            values = []
            for row in self._rows:
                for label in self.labels:
                    scores = cases[row].of(label)
                    values.append([getattr(scores, metric) for metric in COMPARED_METRICS])
            tables[arm] = np.array(values, float).reshape(len(self._rows), len(self.labels), len(COMPARED_METRICS))
        return tables


def mean_and_sd(values: Sequence[float | None]) -> MeanAndSD:
    """Return the mean and the standard deviation of the values that are not None, as far as there are enough."""
    defined = [value for value in values if value is not None]
    if not defined:
        return MeanAndSD(None, None)
    mean = float(np.mean(defined))
    if len(defined) == 1:
        return MeanAndSD(mean, None)
    return MeanAndSD(mean, float(np.std(defined, ddof=1)))


def _mean_over_labels(values: np.ndarray) -> np.ndarray:
    """Return the mean of each row without its NaNs, or NaN if that leaves nothing."""
    return np.ma.masked_invalid(values).mean(1).filled(np.nan)


def _group_means(values: np.ndarray, keys: Sequence[_Key]) -> dict[_Key, float]:
    """Return the mean of the values that share each key. NaNs are left out, and so is a key that has only NaNs."""
    groups: dict[_Key, list[float]] = {}
    for key, value in zip(keys, values.tolist(), strict=True):
        if not math.isnan(value):
            groups.setdefault(key, []).append(value)
    return {key: math.fsum(group) / len(group) for key, group in groups.items()}
