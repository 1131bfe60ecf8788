"""A comparison's tables, worded for people."""

import math
from collections.abc import Sequence

from densefield.comparison.analysis import Contrast, mean_and_sd
from densefield.comparison.arms import Arm
from densefield.comparison.outcomes import CONVERGED_WITHIN, Outcomes
from densefield.reports.tables import METRIC_NAMES, TextTable, as_cell

# Those of Chen et al.'s Table 3.
_TABLE_METRICS = ("dice", "h95", "avd", "recall", "lesion_recall", "lesion_f1")


def metric_title(outcomes: Outcomes, metric: str) -> str:
    return METRIC_NAMES[metric] + {"h95": f" ({outcomes.distance_unit})", "avd": " (%)"}.get(metric, "")


def scores_table(outcomes: Outcomes, label: int | None) -> TextTable:
    """`label` is None for the mean over the labels."""
    analysis, posterior, arms = outcomes.analysis, outcomes.posterior, outcomes.plan.arms
    metrics = list(dict.fromkeys((*_TABLE_METRICS, outcomes.plan.options.metric)))
    columns = []
    for metric in metrics:
        values = [analysis.mean_and_sd(arm.title, metric, label) for arm in arms]
        digits = _digits(metric, [mean for mean, _ in values])
        tests = ((outcomes.against_cnn[metric, label], "*†"), (outcomes.against_posterior[metric, label], "◆◇"))
        marks = ["".join(_mark(contrasts.get(arm.title), signs) for contrasts, signs in tests) for arm in arms]
        columns.append(
            [f"{_with_sd(*value, digits)} {mark}".strip() for value, mark in zip(values, marks, strict=True)]
        )
    rows = [
        [arm.title, *cells, str(analysis.missed(arm.title, label))] for arm, *cells in zip(arms, *columns, strict=True)
    ]
    cases = len(outcomes.plan.tested)
    note = (
        f"Mean (SD) over {cases} test cases, each counted once. * better and † worse than the arm's CNN"
        + (f"; ◆ better and ◇ worse than {posterior.title}" if posterior else "")
        + ". Two-sided paired t-tests at 5%, with Holm's correction within each column. "
        "They do not allow for another seed, so even the reseeded CNN can earn a mark. "
        "'Missed' counts the predictions that lack a label altogether."
    )
    whole = "Scores" + ", as means over the labels" * (len(outcomes.label_choices) > 1)
    return TextTable(
        whole if label is None else f"Scores for label {outcomes.label_name(label)}",
        ["arm", *(metric_title(outcomes, metric) for metric in metrics), "missed"],
        rows,
        note if label is None else "",
    )


def changes_table(outcomes: Outcomes, metric: str) -> TextTable:
    contrasts = outcomes.against_cnn[metric, None].values()
    digits = _digits(metric, [outcomes.analysis.mean_and_sd(outcomes.plan.arms[0].title, metric, None)[0]]) + 1
    rows = [
        [
            one.arm,
            one.against,
            as_cell(one.test.change, f"+.{digits}f"),
            " to ".join(f"{end:+.{digits}f}" for end in one.test.interval or ()) or "-",
            as_cell(one.test.p, ".2g"),
            as_cell(one.corrected_p, ".2g"),
            f"{one.splits_ahead} of {len(one.by_split)}",
        ]
        for one in contrasts
    ]
    columns = ["arm", "against", "change", "95% interval", "p", "p after Holm", "splits ahead"]
    return TextTable(f"Change in {metric_title(outcomes, metric)}", columns, rows)


def pooled_table(outcomes: Outcomes) -> TextTable:
    classes, rows = outcomes.plan.pooled_labels, []
    for arm in outcomes.plan.arms:
        splits = outcomes.pooled[arm.title]
        values = [[split[name] for split in splits] for name in ("accuracy", "miou")]
        values += [[split["pooled_iou"].get(str(label)) for split in splits] for label in classes]
        rows.append([arm.title, *(_with_sd(*mean_and_sd(each), 4) for each in values)])
    return TextTable(
        "Accuracy and IoU",
        ["arm", "accuracy", "mIoU", *(f"IoU of {outcomes.label_name(label)}" for label in classes)],
        rows,
        "Of all the test voxels of a split together, background included. Mean (SD) over the splits.",
    )


def costs_table(outcomes: Outcomes) -> TextTable:
    def row(arm: Arm) -> list[str]:
        steps, to_converge, seconds, a_case = outcomes.costs(arm).values()
        minutes = None if seconds is None else seconds / 60
        return [arm.title, *map(as_cell, (steps, to_converge, minutes, a_case), (",.0f", ",.0f", ",.1f", ",.2f"))]

    note = (
        "Means over the splits. An arm has converged once its validation Dice is within "
        f"{CONVERGED_WITHIN} of the model's that it kept. Training includes any warm-up and tuning."
    )
    if outcomes.plan.settings.warm_up:
        note += " The arms share a warm-up: to see whether a CRF speeds up convergence, compare with --warm-up 0."
    columns = ["arm", "steps", "steps to converge", "minutes of training", "seconds a case"]
    return TextTable("Time", columns, list(map(row, outcomes.plan.arms)), note)


def splits_table(outcomes: Outcomes) -> TextTable:
    plan, rows = outcomes.plan, []
    for split in plan.splits:
        timetable = plan.timetable(split)
        counts = (split.number, *map(len, (split.training, split.validation, split.test)), timetable.steps)
        rows.append([*map("{:,}".format, counts), "no improvement" if timetable.has_stalled else "the budget"])
    columns = ["split", "training cases", "validation cases", "test cases", "steps", "ended by"]
    tested = "The test cases are the data set's own. " * plan.options.use_test_set
    return TextTable("Splits", columns, rows, f"{tested}summary.json names the cases.")


def _mark(contrast: Contrast | None, signs: str) -> str:
    return signs[contrast.gain < 0] if contrast and contrast.is_significant else ""


def _digits(metric: str, means: Sequence[float | None]) -> int:
    """A distance may be in any unit, so it gets three figures."""
    if metric == "h95":
        smallest = min((mean for mean in means if mean), default=1.0)
        return max(2 - math.floor(math.log10(smallest)), 1)
    return 1 if metric == "avd" else 3


def _with_sd(mean: float | None, sd: float | None, digits: int) -> str:
    return as_cell(mean, f".{digits}f") + ("" if sd is None else f" ({sd:.{digits}f})")
