"""Run the trials, and compare the best one with its two rivals: no CRF, and a plain threshold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from densefield.metrics.case import score_case
from densefield.metrics.statistics import summarize
from densefield.metrics.target import TargetMetric, gain_interval, pooled
from densefield.refinement.options import RefineSettings
from densefield.tuning.cases import LabelledCase
from densefield.tuning.options import SearchOptions
from densefield.tuning.samplers import Trial, optuna_batch, paper_batch
from densefield.tuning.space import Space
from densefield.tuning.verdict import Arms
from densefield.tuning.workers import Workers

# Even in logits, since a network's probabilities crowd at the ends. The nearest to a half comes first, to win a tie.
_THRESHOLD_LOGITS = sorted([*np.arange(-4, 4.1, 0.25).tolist(), *range(-15, -4), *range(5, 16)], key=abs)

CaseChanges = dict[str, tuple[float, float]]
"""The score without and with the CRF, for each case that has both."""


@dataclass(frozen=True)
class Search:
    goal: TargetMetric
    space: Space
    cases: Sequence[LabelledCase]
    workers: Workers

    def run(
        self, options: SearchOptions, done: Sequence[Trial], after_batch: Callable[[list[Trial]], None]
    ) -> list[Trial]:
        trials = list(done)
        while missing := max(options.trial_count - len(trials), 0):
            if options.search == "paper":
                batch = paper_batch(self.space, trials, options.seed)[:missing]
            else:
                batch = optuna_batch(self.space, trials, options.seed, self.goal.sign)[:missing]
            tallies = self.workers.refine(self.cases, [self.space.settings(parameters) for parameters in batch])
            trials += map(Trial, batch, map(self._score, tallies))
            after_batch(trials)
        return trials

    def best(self, trials: Sequence[Trial]) -> Trial:
        return max(trials, key=lambda trial: self.goal.sign * trial.score)

    def without_crf(self) -> float:
        now = self.space.base.threshold
        return self._score(self.workers.threshold(self.cases, [now], now)[0])

    def best_threshold(self) -> float:
        values = [round(float(expit(x)), 2 + int(abs(x) / math.log(10))) for x in _THRESHOLD_LOGITS]
        tallies = self.workers.threshold(self.cases, values, self.space.base.threshold)
        return values[int(np.argmax([self.goal.sign * self._score(one) for one in tallies]))]

    def compare(
        self, cases: Sequence[LabelledCase], best: RefineSettings, threshold: float | None
    ) -> tuple[Arms, tuple[float, float] | None, CaseChanges]:
        """The three scores on these cases, the interval of the CRF's gain, and what it does to each case."""
        (plain,) = self.workers.threshold(cases, [best.threshold], best.threshold)
        (refined,) = self.workers.refine(cases, [best])
        rival = threshold and self._score(self.workers.threshold(cases, [threshold], best.threshold)[0])
        arms = Arms(tuple(case.name for case in cases), self._score(plain), rival, self._score(refined))
        each = {
            case.name: (pooled([one]), pooled([other])) for case, one, other in zip(cases, plain, refined, strict=True)
        }
        return (
            arms,
            gain_interval(plain, refined),
            {name: both for name, both in each.items() if np.isfinite(both).all()},
        )

    def every_metric(
        self, cases: Sequence[LabelledCase], best: RefineSettings, threshold: float | None
    ) -> dict[str, Any]:
        """Each candidate's means, as a gain in the goal can be a loss elsewhere."""
        arms: dict[str, Callable[[LabelledCase], np.ndarray]] = {
            "no_crf": lambda case: case.refiner.unary.logits,
            "crf": lambda case: case.refiner.logits(best),
        }
        if threshold:
            arms["threshold"] = lambda case: case.thresholded(threshold, best.threshold)
        goal, means = self.goal, {}
        for arm, logits in arms.items():
            scores = [
                score_case(
                    case.labels(logits(case)),
                    case.truth,
                    spacing=self.workers.spacing(case),
                    labels=goal.labels,
                    ignore_label=goal.ignore_label,
                    protocol=goal.protocol,
                )
                for case in cases
            ]
            means[arm] = summarize(scores, goal.labels)["mean"]
        return means

    def _score(self, tallies: Sequence[np.ndarray]) -> float:
        if math.isnan(score := pooled(tallies)):
            raise ValueError(f"{self.goal.name} is undefined or not finite for every case. Choose another metric.")
        return score
