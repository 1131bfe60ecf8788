"""The statistics of a comparison. A case counts once, however many splits have tested it."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from densefield.metrics.case import METRICS, CaseScores
from densefield.metrics.statistics import CONFIDENCE, PairedTest, holm, paired_test
from densefield.metrics.target import LOWER_IS_BETTER

Tested = tuple[int, str]
"""A split's number and a case's name."""

_Key = TypeVar("_Key")
# Of an arm that rightly finds nothing, in a case where the other arm finds something.
_PERFECT = {"dice": 1.0, "iou": 1.0, "h95": 0.0}


def sign_of(metric: str) -> int:
    """Times this, more is better."""
    return -1 if metric in LOWER_IS_BETTER else 1


@dataclass(frozen=True, eq=False)
class Contrast:
    """An arm against another. `before` and `after` have a value for each subject. `by_split` has changes."""

    arm: str
    against: str
    metric: str
    before: np.ndarray
    after: np.ndarray
    by_split: np.ndarray
    test: PairedTest
    corrected_p: float | None = None

    @property
    def gain(self) -> float:
        return sign_of(self.metric) * (self.test.change or 0.0)

    @property
    def is_significant(self) -> bool:
        return self.corrected_p is not None and self.corrected_p < 1 - CONFIDENCE

    @property
    def splits_ahead(self) -> int:
        return int(np.count_nonzero(sign_of(self.metric) * self.by_split > 0))


@dataclass(frozen=True)
class Analysis:
    """`scores` has the same keys for every arm. A label of None stands for the mean of `labels`."""

    scores: Mapping[str, Mapping[Tested, CaseScores]]
    labels: Sequence[int]
    subjects: Mapping[str, Hashable]  # of each case

    def by_case(self, arm: str, metric: str, label: int | None) -> dict[str, float]:
        """Of the cases that define the metric."""
        return _means(_row_means(self._values(arm, metric, label)), [case for _, case in self._tested])

    def mean_and_sd(self, arm: str, metric: str, label: int | None) -> tuple[float | None, float | None]:
        return mean_and_sd(list(self.by_case(arm, metric, label).values()))

    def missed(self, arm: str, label: int | None) -> int:
        """How often a structure that is there was not predicted at all."""
        counts = (case.overlaps.get(one) for case in self.scores[arm].values() for one in self._chosen(label))
        return sum(bool(count and count.reference and not count.predicted) for count in counts)

    def contrasts(self, pairs: Mapping[str, str], metric: str, label: int | None) -> dict[str, Contrast]:
        """Each arm against the one that `pairs` gives it, with Holm's correction over all of them."""
        plain = [self._contrast(arm, against, metric, label) for arm, against in pairs.items()]
        corrected = holm([contrast.test.p for contrast in plain])
        return {one.arm: replace(one, corrected_p=p) for one, p in zip(plain, corrected, strict=True)}

    def _contrast(self, arm: str, against: str, metric: str, label: int | None) -> Contrast:
        both = np.array([self._values(one, metric, label) for one in (against, arm)])
        if metric in _PERFECT:
            # Dice is undefined where a label is in neither mask. The other arm's false structure must still count.
            absent = np.isnan([self._values(one, "dice", label) for one in (against, arm)])
            both[absent & ~np.isnan(both[::-1])] = _PERFECT[metric]
        both[:, np.isnan(both).any(0)] = np.nan
        rows = [_row_means(values) for values in both]
        before, after = (self._by_subject(values) for values in rows)
        by_split = _means(rows[1] - rows[0], [split for split, _ in self._tested])
        return Contrast(
            arm, against, metric, before, after, np.array([*by_split.values()]), paired_test(after - before)
        )

    def _by_subject(self, values: np.ndarray) -> np.ndarray:
        cases = _means(values, [case for _, case in self._tested])
        subjects = _means(np.array([*cases.values()]), [self.subjects[case] for case in cases])
        return np.array([*subjects.values()])

    @cached_property
    def _tested(self) -> list[Tested]:
        return list(next(iter(self.scores.values())))

    @cached_property
    def _tables(self) -> dict[str, np.ndarray]:
        """For each arm, (tested, labels, metrics), with NaN where undefined."""
        return {
            arm: np.array(
                [[list(vars(own[key].of(label)).values()) for label in self.labels] for key in self._tested], float
            )
            for arm, own in self.scores.items()
        }

    def _chosen(self, label: int | None) -> Sequence[int]:
        return self.labels if label is None else [label]

    def _values(self, arm: str, metric: str, label: int | None) -> np.ndarray:
        values = self._tables[arm][..., METRICS.index(metric)]
        return values if label is None else values[:, [self.labels.index(label)]]


def mean_and_sd(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None, float(np.std(defined, ddof=1)) if len(defined) > 1 else None


def _row_means(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(values).mean(1).filled(np.nan)


def _means(values: np.ndarray, keys: Sequence[_Key]) -> dict[_Key, float]:
    """For each key that has a value besides NaN."""
    groups: dict[_Key, list[float]] = {}
    for key, value in zip(keys, values.tolist(), strict=True):
        if not math.isnan(value):
            groups.setdefault(key, []).append(value)
    return {key: math.fsum(group) / len(group) for key, group in groups.items()}
