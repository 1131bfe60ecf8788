"""Run the trials, and compare the best one with its two rivals: no CRF, and a plain threshold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from densefield.metrics.case import score_case
from densefield.metrics.statistics import summarize
from densefield.metrics.target import TargetMetric, gain_interval, pooled_score
from densefield.refinement.options import RefineSettings
from densefield.tuning.cases import LabelledCase
from densefield.tuning.options import SearchOptions
from densefield.tuning.space import Space, Trial, optuna_batch, paper_batch
from densefield.tuning.verdict import CandidateScores
from densefield.tuning.workers import Workers

# Even in logits, since a network's probabilities crowd at the ends. The nearest to a half comes first, to win a tie.
_THRESHOLD_LOGITS = sorted([*np.arange(-4, 4.1, 0.25).tolist(), *range(-15, -4), *range(5, 16)], key=abs)

CaseChanges = dict[str, tuple[float, float]]
"""The score without and with the CRF, for each case that has both."""


class CandidateResults(NamedTuple):
    """How the three candidates do on one set of cases."""

    scores: CandidateScores
    interval: tuple[float, float] | None  # of the CRF's gain
    changes: CaseChanges


@dataclass(frozen=True)
class Search:
    goal: TargetMetric
    space: Space
    cases: Sequence[LabelledCase]
    workers: Workers

    def run(
        self, options: SearchOptions, done: Sequence[Trial], after_batch: Callable[[list[Trial]], None]
    ) -> list[Trial]:
        """Add trials to those `done` until there are enough. `after_batch` is given all the trials so far."""
        trials = list(done)
        while len(trials) < options.trial_count:
            if options.search == "paper":
                batch = paper_batch(self.space, trials, options.seed)
            else:
                batch = optuna_batch(self.space, trials, options.seed, self.goal.sign)
            batch = batch[: options.trial_count - len(trials)]
            settings = [self.space.settings(parameters) for parameters in batch]
            tallies_by_trial = self.workers.refine(self.cases, settings)
            for parameters, tallies in zip(batch, tallies_by_trial, strict=True):
                trials.append(Trial(parameters, self._score(tallies)))
            after_batch(trials)
        return trials

    def best(self, trials: Sequence[Trial]) -> Trial:
        return max(trials, key=lambda trial: self.goal.sign * trial.score)

    def without_crf(self) -> float:
        return self._score(self._at_threshold(self.cases, self.space.base.threshold))

    def best_threshold(self) -> float:
        thresholds = [_short_probability(logit) for logit in _THRESHOLD_LOGITS]
        tallies_by_threshold = self.workers.threshold(self.cases, thresholds, self.space.base.threshold)
        merits = [self.goal.sign * self._score(tallies) for tallies in tallies_by_threshold]
        return thresholds[int(np.argmax(merits))]

    def compare(self, cases: Sequence[LabelledCase], best: RefineSettings, threshold: float | None) -> CandidateResults:
        """Score no CRF, the `best` CRF and the `threshold` on these cases."""
        plain = self._at_threshold(cases, best.threshold)
        (refined,) = self.workers.refine(cases, [best])
        threshold_score = None
        if threshold is not None:
            threshold_score = self._score(self._at_threshold(cases, threshold))
        names = tuple(case.name for case in cases)
        scores = CandidateScores(names, self._score(plain), threshold_score, self._score(refined))

        changes = {}
        for name, plain_tally, refined_tally in zip(names, plain, refined, strict=True):
            before = pooled_score([plain_tally])
            after = pooled_score([refined_tally])
            if math.isfinite(before) and math.isfinite(after):
                changes[name] = (before, after)
        return CandidateResults(scores, gain_interval(plain, refined), changes)

    def every_metric(
        self, cases: Sequence[LabelledCase], best: RefineSettings, threshold: float | None
    ) -> dict[str, Any]:
        """Each candidate's mean of every metric, as a gain in the goal can be a loss elsewhere."""
        means = {
            "no_crf": self._means(cases, lambda case: case.refiner.unary.logits),
            "crf": self._means(cases, lambda case: case.refiner.logits(best)),
        }
        if threshold is not None:
            means["threshold"] = self._means(cases, lambda case: case.thresholded(threshold, best.threshold))
        return means

    def _means(self, cases: Sequence[LabelledCase], logits_of: Callable[[LabelledCase], np.ndarray]) -> dict[str, Any]:
        scores = [
            score_case(
                case.labels(logits_of(case)),
                case.truth,
                spacing=self.workers.spacing(case),
                labels=self.goal.labels,
                ignore_label=self.goal.ignore_label,
                protocol=self.goal.protocol,
            )
            for case in cases
        ]
        return summarize(scores, self.goal.labels)["mean"]

    def _at_threshold(self, cases: Sequence[LabelledCase], threshold: float) -> list[np.ndarray]:
        (tallies,) = self.workers.threshold(cases, [threshold], self.space.base.threshold)
        return tallies

    def _score(self, tallies: Sequence[np.ndarray]) -> float:
        score = pooled_score(tallies)
        if math.isnan(score):
            raise ValueError(f"{self.goal.name} is undefined or not finite for every case. Choose another metric.")
        return score


def _short_probability(logit: float) -> float:
    """A logit's probability, with only the digits that tell it from 0 or 1."""
    digits = 2 + int(abs(logit) / math.log(10))
    return round(float(expit(logit)), digits)
