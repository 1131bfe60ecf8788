"""What each arm did, gathered from its folders in every split. The tables, the verdict and the page read this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from densefield.checking.splits import subjects_of
from densefield.comparison.analysis import Analysis, Contrast, SplitAndCase, mean_and_sd
from densefield.comparison.arms import Arm
from densefield.comparison.plan import Plan
from densefield.comparison.scores import ArmScores, read_scores
from densefield.comparison.splits import Split
from densefield.images.label_codes import as_label
from densefield.images.sparse_labels import Labelling, poorest
from densefield.metrics.case import COMPARED_METRICS, CaseScores
from densefield.metrics.statistics import summarize
from densefield.training.checkpoint import read_checkpoint
from densefield.training.schedule import Progress

# Contrasts by metric and label, and then by the arm's title. A label of None is the mean over the labels.
ContrastTable = dict[tuple[str, int | None], dict[str, Contrast]]

CONVERGED_WITHIN = 0.01  # of validation Dice


@dataclass(frozen=True)
class Outcome:
    """What one arm did in one split."""

    scores: ArmScores
    # An arm that only works on a CNN's outputs has that CNN's training. Predictions from elsewhere have None.
    training: Progress | None


class ArmCosts(NamedTuple):
    """Means over the splits, named as the columns of results.csv. They are None for predictions from elsewhere."""

    steps: float | None
    steps_to_converge: float | None
    training_seconds: float | None
    seconds_a_case: float | None


@dataclass(frozen=True)
class Outcomes:
    """What every arm did, with the statistics that several tables share."""

    plan: Plan
    by_arm: Mapping[str, Sequence[Outcome]]  # by the arm's title, with an outcome for each split

    @cached_property
    def analysis(self) -> Analysis:
        subjects = {}
        for names in subjects_of([self.plan.fingerprints[name] for name in self.plan.tested_cases]):
            for name in names:
                subjects[name] = names[0]
        scores = {title: self._case_scores(outcomes) for title, outcomes in self.by_arm.items()}
        return Analysis(scores, self.plan.scored_labels, subjects)

    @cached_property
    def against_cnn(self) -> ContrastTable:
        """The tests of every arm but the first against its own CNN."""
        return self._contrasts({arm.title: arm.baseline for arm in self.plan.arms if arm.baseline})

    @cached_property
    def against_posterior(self) -> ContrastTable:
        """The tests of every other arm against `posterior_arm`. There are none without one."""
        posterior = self.posterior_arm
        if posterior is None:
            return self._contrasts({})
        return self._contrasts({arm.title: posterior.title for arm in self.plan.arms if arm != posterior})

    @property
    def posterior_arm(self) -> Arm | None:
        """The first Posterior-CRF that is listed."""
        for arm in self.plan.arms:
            if arm.settings.crf == "posterior" and not arm.settings.kernels:
                return arm
        return None

    @cached_property
    def references(self) -> Labelling:
        """The poorest kind of labels that a test case is scored on."""
        first_arm = self.analysis.scores[self.plan.arms[0].title]
        return poorest(case.reference for case in first_arm.values())

    @property
    def separate_labels(self) -> Sequence[int]:
        """The labels that are also reported one by one. A single label is not, as it would repeat the mean."""
        if len(self.plan.scored_labels) > 1:
            return self.plan.scored_labels
        return ()

    @cached_property
    def distance_unit(self) -> str:
        units: set[str] = set()
        for outcomes in self.by_arm.values():
            for outcome in outcomes:
                units.update(outcome.scores.distance_units)
        if not units:
            return "unit unknown"
        return " or ".join(sorted(units))

    @cached_property
    def pooled(self) -> dict[str, list[dict[str, Any]]]:
        """By the arm's title, for each split: the "accuracy", "miou" and "pooled_iou" of its test cases together."""
        summaries: dict[str, list[dict[str, Any]]] = {}
        for title, outcomes in self.by_arm.items():
            summaries[title] = []
            for outcome in outcomes:
                cases = list(outcome.scores.cases.values())
                summaries[title].append(summarize(cases, (), classes=self.plan.pooled_labels))
        return summaries

    def label_name(self, label: int) -> str:
        return self.plan.data.names.get(label, str(as_label(label)))

    def costs(self, arm: Arm) -> ArmCosts:
        """Return the arm's steps and times. A shared warm-up is charged to every arm that needs it."""
        steps = []
        steps_to_converge = []
        training_seconds = []
        seconds_a_case = []
        cnn_outcomes = self.by_arm[self.plan.cnn_of(arm).title]
        for outcome, cnn_outcome in zip(self.by_arm[arm.title], cnn_outcomes, strict=True):
            if outcome.training is None:
                continue
            steps.append(outcome.training.step)
            steps_to_converge.append(_steps_to_converge(outcome.training))
            training_seconds.append(outcome.training.seconds + outcome.scores.seconds_to_tune)
            seconds = outcome.scores.seconds_a_case or 0.0
            if arm.kind == "largest-component":
                seconds += cnn_outcome.scores.seconds_a_case or 0.0  # it starts from the CNN's label maps
            seconds_a_case.append(seconds)
        return ArmCosts(
            steps=mean_and_sd(steps).mean,
            steps_to_converge=mean_and_sd(steps_to_converge).mean,
            training_seconds=mean_and_sd(training_seconds).mean,
            seconds_a_case=mean_and_sd(seconds_a_case).mean,
        )

    def _case_scores(self, outcomes: Sequence[Outcome]) -> dict[SplitAndCase, CaseScores]:
        scores = {}
        for split, outcome in zip(self.plan.splits, outcomes, strict=True):
            for name in split.test:
                scores[split.number, name] = outcome.scores.cases[name]
        return scores

    def _contrasts(self, baselines: Mapping[str, str]) -> ContrastTable:
        table: ContrastTable = {}
        for label in (None, *self.separate_labels):
            for metric in COMPARED_METRICS:
                table[metric, label] = self.analysis.contrasts(baselines, metric, label)
        return table


def gather_outcomes(plan: Plan, outside_scores: Mapping[str, ArmScores]) -> Outcomes:
    """Read what the arms have stored. `outside_scores` are those of predictions from elsewhere, by the arm's title."""
    by_arm: dict[str, list[Outcome]] = {arm.title: [] for arm in plan.arms}
    for split in plan.splits:
        trainings = {arm.title: _read_progress(plan, split, arm) for arm in plan.trained_arms}
        for arm in plan.arms:
            if arm.title in outside_scores:
                all_scores = outside_scores[arm.title]
                cases = {name: all_scores.cases[name] for name in split.test}
                outcome = Outcome(ArmScores(cases, all_scores.distance_units), training=None)
            else:
                scores = read_scores(plan, split, arm)
                assert scores is not None
                outcome = Outcome(scores, trainings[plan.model_arm_of(arm).title])
            by_arm[arm.title].append(outcome)
    return Outcomes(plan, by_arm)


def _read_progress(plan: Plan, split: Split, arm: Arm) -> Progress:
    run, _ = read_checkpoint(plan.folder_of(split, arm))
    return run.progress


def _steps_to_converge(training: Progress) -> int:
    """Return the first step whose validation Dice came close to that of the best model."""
    threshold = training.best_dice - CONVERGED_WITHIN
    return next(row["step"] for row in training.history if row["validation_dice"] >= threshold)
