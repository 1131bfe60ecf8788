"""What each arm did, gathered from its folders in every split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from densefield.comparison.analysis import Analysis, Contrast, mean_and_sd
from densefield.comparison.arms import Arm
from densefield.comparison.plan import Plan
from densefield.comparison.scores import ArmScores, read_scores
from densefield.comparison.splits import Split
from densefield.images.label_codes import as_label
from densefield.metrics.case import METRICS
from densefield.metrics.statistics import summarize
from densefield.training.checkpoint import read_checkpoint
from densefield.training.schedule import Progress
from densefield.training.splits import subjects_of

CONVERGED_WITHIN = 0.01  # of validation Dice


@dataclass(frozen=True)
class Outcome:
    """Of one arm in one split. `training` is its CNN's if it only works on that one's outputs, and None if unknown."""

    scores: ArmScores
    training: Progress | None

    @property
    def steps_to_converge(self) -> int | None:
        if self.training is None:
            return None
        enough = self.training.best_dice - CONVERGED_WITHIN
        return next(row["step"] for row in self.training.history if row["validation_dice"] >= enough)


@dataclass(frozen=True)
class Outcomes:
    """`of` has, by each arm's title, an outcome for each split."""

    plan: Plan
    of: Mapping[str, Sequence[Outcome]]

    @cached_property
    def analysis(self) -> Analysis:
        groups = subjects_of([self.plan.fingerprints[name] for name in self.plan.tested])
        scores = {
            title: {
                (split.number, name): outcome.scores.cases[name]
                for split, outcome in zip(self.plan.splits, outcomes, strict=True)
                for name in split.test
            }
            for title, outcomes in self.of.items()
        }
        return Analysis(scores, self.plan.scored_labels, {name: group[0] for group in groups for name in group})

    @cached_property
    def against_cnn(self) -> dict[tuple[str, int | None], dict[str, Contrast]]:
        """By metric and label, and then by the arm's title."""
        return self._contrasts({arm.title: arm.baseline for arm in self.plan.arms if arm.baseline})

    @cached_property
    def against_posterior(self) -> dict[tuple[str, int | None], dict[str, Contrast]]:
        posterior = self.posterior
        others = [arm for arm in self.plan.arms if arm != posterior]
        return self._contrasts({arm.title: posterior.title for arm in others} if posterior else {})

    @property
    def posterior(self) -> Arm | None:
        """The first Posterior-CRF that is listed."""
        return next(
            (arm for arm in self.plan.arms if arm.settings.crf == "posterior" and not arm.settings.kernels), None
        )

    @property
    def label_choices(self) -> list[int | None]:
        """The mean over the labels, and each one if there are several."""
        labels = self.plan.scored_labels
        return [None, *labels] if len(labels) > 1 else [None]

    @cached_property
    def distance_unit(self) -> str:
        units = {unit for outcomes in self.of.values() for one in outcomes for unit in one.scores.distance_units}
        return " or ".join(sorted(units)) or "unit unknown"

    def label_name(self, label: int) -> str:
        return self.plan.data.label_names.get(label, str(as_label(label)))

    @cached_property
    def pooled(self) -> dict[str, list[dict[str, Any]]]:
        """By the arm's title, for each split: the "accuracy", "miou" and "pooled_iou" of its test cases together."""
        classes = self.plan.pooled_labels
        return {
            title: [summarize(list(one.scores.cases.values()), (), classes=classes) for one in outcomes]
            for title, outcomes in self.of.items()
        }

    def costs(self, arm: Arm) -> dict[str, float | None]:
        """Means over the splits. A shared warm-up is charged to every arm that needs it."""
        own = [one for one in self.of[arm.title] if one.training]
        a_case = [one.scores.seconds_a_case or 0.0 for one in own]
        if arm.kind == "largest-component":
            cnn = self.of[self.plan.cnn_of(arm).title]
            a_case = [seconds + (one.scores.seconds_a_case or 0.0) for seconds, one in zip(a_case, cnn, strict=True)]
        values: dict[str, list[Any]] = {
            "steps": [one.training.step for one in own if one.training],
            "steps_to_converge": [one.steps_to_converge for one in own],
            "training_seconds": [one.training.seconds + one.scores.seconds_to_tune for one in own if one.training],
            "seconds_a_case": a_case,
        }
        return {name: mean_and_sd(each)[0] for name, each in values.items()}

    def _contrasts(self, pairs: Mapping[str, str]) -> dict[tuple[str, int | None], dict[str, Contrast]]:
        columns = [(metric, label) for label in self.label_choices for metric in METRICS]
        return {column: self.analysis.contrasts(pairs, *column) for column in columns}


def gather(plan: Plan, outside: Mapping[str, ArmScores]) -> Outcomes:
    """`outside` has the scores of predictions made elsewhere, on every tested case."""
    trained = [(split, arm) for split in plan.splits for arm in plan.trained_arms]
    progress = {(split, arm): read_checkpoint(plan.folder_of(split, arm))[0].progress for split, arm in trained}

    def outcome(split: Split, arm: Arm) -> Outcome:
        if made_elsewhere := outside.get(arm.title):
            cases = {name: made_elsewhere.cases[name] for name in split.test}
            return Outcome(ArmScores(cases, made_elsewhere.distance_units), None)
        scores = read_scores(plan, split, arm)
        assert scores is not None
        return Outcome(scores, progress[split, plan.source_of(arm)])

    return Outcomes(plan, {arm.title: [outcome(split, arm) for split in plan.splits] for arm in plan.arms})
