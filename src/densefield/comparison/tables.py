"""A comparison's tables: worded for people, and as rows at full precision for programs and spreadsheets.

Throughout, a label of None stands for the mean over the scored labels.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from densefield.comparison.analysis import Contrast, MeanAndSD, mean_and_sd
from densefield.comparison.outcomes import CONVERGED_WITHIN, Outcomes
from densefield.images.label_codes import Label, as_label
from densefield.images.sparse_labels import SCORE_NAMES
from densefield.metrics.case import COMPARED_METRICS
from densefield.reports.tables import METRIC_NAMES, TextTable, as_cell

Row = dict[str, Any]

# The columns of Chen et al.'s Table 3.
_PAPER_METRICS = ("dice", "h95", "avd", "recall", "lesion_recall", "lesion_f1")


def scores_table(outcomes: Outcomes, label: int | None) -> TextTable:
    """Tabulate each arm's mean scores, with marks for the significant differences."""
    metrics = list(_PAPER_METRICS)
    if outcomes.plan.options.metric not in metrics:
        metrics.append(outcomes.plan.options.metric)
    headings = ["arm", *(metric_title(outcomes, metric) for metric in metrics), "missed"]
    columns = [_score_cells(outcomes, metric, label) for metric in metrics]
    rows = []
    for arm in outcomes.plan.arms:
        cells = [column[arm.title] for column in columns]
        rows.append([arm.title, *cells, str(outcomes.analysis.missed(arm.title, label))])

    if label is not None:
        return TextTable(f"Scores for label {outcomes.label_name(label)}", headings, rows)
    title = "Scores"
    if outcomes.separate_labels:
        title += ", as means over the labels"
    return TextTable(title, headings, rows, _scores_note(outcomes))


def changes_table(outcomes: Outcomes, metric: str) -> TextTable:
    """Tabulate the test of each arm against its CNN."""
    cnn_score = outcomes.analysis.mean_and_sd(outcomes.plan.arms[0].title, metric, None).mean
    change_format = f"+.{_decimals(metric, [cnn_score]) + 1}f"
    rows = []
    for contrast in outcomes.against_cnn[metric, None].values():
        interval = "-"
        if contrast.test.interval:
            low, high = contrast.test.interval
            interval = f"{low:{change_format}} to {high:{change_format}}"
        row = [
            contrast.arm,
            contrast.against,
            as_cell(contrast.test.change, change_format),
            interval,
            as_cell(contrast.test.p, ".2g"),
            as_cell(contrast.corrected_p, ".2g"),
            f"{contrast.splits_ahead} of {len(contrast.by_split)}",
        ]
        rows.append(row)
    headings = ["arm", "against", "change", "95% interval", "p", "p after Holm", "splits ahead"]
    return TextTable(f"Change in {metric_title(outcomes, metric)}", headings, rows)


def pooled_table(outcomes: Outcomes) -> TextTable:
    labels = outcomes.plan.pooled_labels
    rows = []
    for title, splits in outcomes.pooled.items():
        columns = [[split["accuracy"] for split in splits], [split["miou"] for split in splits]]
        for label in labels:
            columns.append([split["pooled_iou"].get(str(label)) for split in splits])
        cells = [_format_mean_and_sd(mean_and_sd(values), decimals=4) for values in columns]
        rows.append([title, *cells])
    iou_headings = [f"IoU of {outcomes.label_name(label)}" for label in labels]
    note = "Of all the test voxels of a split together, background included. Mean (SD) over the splits."
    return TextTable("Accuracy and IoU", ["arm", "accuracy", "mIoU", *iou_headings], rows, note)


def costs_table(outcomes: Outcomes) -> TextTable:
    rows = []
    for arm in outcomes.plan.arms:
        costs = outcomes.costs(arm)
        minutes = None
        if costs.training_seconds is not None:
            minutes = costs.training_seconds / 60
        row = [
            arm.title,
            as_cell(costs.steps, ",.0f"),
            as_cell(costs.steps_to_converge, ",.0f"),
            as_cell(minutes, ",.1f"),
            as_cell(costs.seconds_a_case, ",.2f"),
        ]
        rows.append(row)
    note = (
        "Means over the splits. An arm has converged once its validation score is within "
        f"{CONVERGED_WITHIN} of the model's that it kept. Training includes any warm-up and tuning."
    )
    if outcomes.plan.settings.warm_up:
        note += " The arms share a warm-up: to see whether a CRF speeds up convergence, compare with --warm-up 0."
    headings = ["arm", "steps", "steps to converge", "minutes of training", "seconds a case"]
    return TextTable("Time", headings, rows, note)


def splits_table(outcomes: Outcomes) -> TextTable:
    plan = outcomes.plan
    rows = []
    for split in plan.splits:
        timetable = plan.timetable(split)
        numbers = (split.number, len(split.training), len(split.validation), len(split.test), timetable.steps)
        cells = [f"{number:,}" for number in numbers]
        ended_by = "no improvement" if timetable.has_stalled else "the budget"
        rows.append([*cells, ended_by])
    note = "summary.json names the cases."
    if plan.options.use_test_set:
        note = f"The test cases are the data set's own. {note}"
    headings = ["split", "training cases", "validation cases", "test cases", "steps", "ended by"]
    return TextTable("Splits", headings, rows, note)


def network_table(outcomes: Outcomes) -> TextTable:
    plan = outcomes.plan
    return TextTable(f"{plan.arms[0].title} in the first split", ("", ""), list(plan.network_lines().items()))


def metric_title(outcomes: Outcomes, metric: str) -> str:
    """Return a metric's name, with its unit if it has one."""
    if metric == "dice":
        return SCORE_NAMES[outcomes.references]
    name = METRIC_NAMES[metric]
    if metric == "h95":
        return f"{name} ({outcomes.distance_unit})"
    if metric == "avd":
        return f"{name} (%)"
    return name


def result_rows(outcomes: Outcomes) -> Iterator[Row]:
    """Yield the rows of results.csv: for each arm, the mean over the labels and then any separate labels."""
    for arm in outcomes.plan.arms:
        row = _result_row(outcomes, arm.title, None)
        for name in ("accuracy", "miou"):
            row[name] = mean_and_sd([split[name] for split in outcomes.pooled[arm.title]]).mean
        row.update(outcomes.costs(arm)._asdict())
        yield row
        for label in outcomes.separate_labels:
            yield _result_row(outcomes, arm.title, label)


def contrast_rows(outcomes: Outcomes) -> Iterator[Row]:
    """Yield the rows of tests.csv."""
    for table in (outcomes.against_cnn, outcomes.against_posterior):
        for (_, label), contrasts in table.items():
            for contrast in contrasts.values():
                yield _contrast_row(contrast, label)


def pooled_rows(outcomes: Outcomes) -> Iterator[Row]:
    """Yield the rows of pooled.csv, one for each arm and split."""
    for title, summaries in outcomes.pooled.items():
        for split, summary in zip(outcomes.plan.splits, summaries, strict=True):
            row = {"method": title, "split": split.number, "accuracy": summary["accuracy"], "miou": summary["miou"]}
            for code, iou in summary["pooled_iou"].items():
                row[f"iou_{as_label(int(code))}"] = iou
            yield row


def case_rows(outcomes: Outcomes) -> Iterator[Row]:
    """Yield the rows of cases.csv, one for each arm, split, test case and label."""
    for title, cases in outcomes.analysis.scores.items():
        for (split, name), case in cases.items():
            for label in outcomes.plan.scored_labels:
                scores = asdict(case.of(label))
                yield {"method": title, "split": split, "case": name, "label": as_label(label), **scores}


def _score_cells(outcomes: Outcomes, metric: str, label: int | None) -> dict[str, str]:
    """Return one column of the table of scores, by the arm's title."""
    scores = {arm.title: outcomes.analysis.mean_and_sd(arm.title, metric, label) for arm in outcomes.plan.arms}
    decimals = _decimals(metric, [score.mean for score in scores.values()])
    against_cnn = outcomes.against_cnn[metric, label]
    against_posterior = outcomes.against_posterior[metric, label]
    cells = {}
    for title, score in scores.items():
        marks = _significance_mark(against_cnn.get(title), better="*", worse="†")
        marks += _significance_mark(against_posterior.get(title), better="◆", worse="◇")
        cells[title] = f"{_format_mean_and_sd(score, decimals)} {marks}".strip()
    return cells


def _scores_note(outcomes: Outcomes) -> str:
    marks = "* better and † worse than the arm's CNN"
    if outcomes.posterior_arm:
        marks += f"; ◆ better and ◇ worse than {outcomes.posterior_arm.title}"
    return (
        f"Mean (SD) over {len(outcomes.plan.tested_cases)} test cases, each counted once. {marks}. "
        "Two-sided paired t-tests at 5%, with Holm's correction within each column. "
        "They do not allow for another seed, so even the reseeded CNN can earn a mark. "
        "'Missed' counts the predictions that lack a label altogether."
    )


def _significance_mark(contrast: Contrast | None, *, better: str, worse: str) -> str:
    if contrast is None or not contrast.is_significant:
        return ""
    if contrast.gain < 0:
        return worse
    return better


def _decimals(metric: str, means: Sequence[float | None]) -> int:
    if metric == "h95":
        # A distance may be in any unit, so the smallest gets three significant figures.
        smallest = min((mean for mean in means if mean), default=1.0)
        return max(2 - math.floor(math.log10(smallest)), 1)
    if metric == "avd":
        return 1
    return 3


def _format_mean_and_sd(score: MeanAndSD, decimals: int) -> str:
    text = as_cell(score.mean, f".{decimals}f")
    if score.sd is not None:
        text += f" ({score.sd:.{decimals}f})"
    return text


def _result_row(outcomes: Outcomes, title: str, label: int | None) -> Row:
    analysis = outcomes.analysis
    row: Row = {"method": title, "label": _label_cell(label), "cases": len(analysis.by_case(title, "dice", label))}
    for metric in COMPARED_METRICS:
        score = analysis.mean_and_sd(title, metric, label)
        row[metric] = score.mean
        row[f"{metric}_sd"] = score.sd
    row["missed"] = analysis.missed(title, label)
    return row


def _contrast_row(contrast: Contrast, label: int | None) -> Row:
    low, high = contrast.test.interval or (None, None)
    return {
        "method": contrast.arm,
        "against": contrast.against,
        "label": _label_cell(label),
        "metric": contrast.metric,
        "subjects": contrast.test.count,
        "change": contrast.test.change,
        "low": low,
        "high": high,
        "p": contrast.test.p,
        "p_holm": contrast.corrected_p,
        "splits_ahead": contrast.splits_ahead,
    }


def _label_cell(label: int | None) -> Label:
    if label is None:
        return "all"
    return as_label(label)
