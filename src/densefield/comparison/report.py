"""What a comparison's page shows besides its tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from densefield.comparison.outcomes import Outcomes
from densefield.comparison.outside import outside_files
from densefield.comparison.tables import metric_title
from densefield.comparison.verdict import ComparisonVerdict
from densefield.evaluation.case_views import scan_if_readable, view_of_images, with_only_scored
from densefield.images.labels import read_labels
from densefield.images.orientation import align
from densefield.metrics.target import LOWER_IS_BETTER
from densefield.reports.figures import as_png
from densefield.reports.overlays import CaseView
from densefield.reports.pages import Picture
from densefield.reports.plots import Paired, best_median_worst
from densefield.reports.report import write_report
from densefield.reports.tables import METRIC_NAMES, TextTable
from densefield.training.checkpoint import read_checkpoint
from densefield.training.crf_history import CRF_HEADING, CRF_NOTE, CRFHistory, draw_crf_curves
from densefield.training.curves import CURVES_HEADING, History, draw_arm_curves
from densefield.training.snapshots import as_evolution


def write_page(
    path: Path,
    outcomes: Outcomes,
    verdict: ComparisonVerdict,
    metrics: Sequence[str],
    tables: Sequence[TextTable],
    details: Sequence[TextTable],
) -> None:
    plan, trained, crf_rows, evolutions = outcomes.plan, outcomes.plan.trained_arms, {}, {}
    for arm in filter(lambda arm: arm.kind == "trained", trained):
        run, tensors = read_checkpoint(plan.folder_of(plan.splits[0], arm))
        if evolution := as_evolution(tensors.get("snapshots", {}), run):
            evolutions[arm.title] = evolution
        if arm.has_crf:
            crf_rows[arm.title] = CRFHistory(tensors["crf history"]).rows(run.description)
    histories = {arm.title: [one.training.history for one in outcomes.of[arm.title] if one.training] for arm in trained}
    write_report(
        path,
        title="Does the CRF help?",
        verdict=verdict.text,
        remarks=verdict.remarks,
        tables=tables,
        pairs=[pair for metric in metrics for pair in _pairs(outcomes, metric)],
        cases=_views(outcomes),
        pictures=arm_pictures(histories, crf_rows),
        evolutions=evolutions,
        details=details,
    )


def _pairs(outcomes: Outcomes, metric: str) -> Iterator[Paired]:
    for contrast in outcomes.against_cnn[metric, None].values():
        yield Paired(
            arm=contrast.arm,
            baseline=contrast.against,
            metric=metric_title(outcomes, metric),
            before=contrast.before.tolist(),
            after=contrast.after.tolist(),
            lower_is_better=metric in LOWER_IS_BETTER,
            interval=contrast.test.interval,
        )


def _views(outcomes: Outcomes) -> Iterator[CaseView]:
    """The cases are ranked by the CNN's score, so that the choice favours no CRF."""
    plan, metric = outcomes.plan, outcomes.plan.options.metric
    scores = outcomes.analysis.by_case(plan.arms[0].title, metric, None)
    elsewhere = {arm.title: outside_files(plan, arm) for arm in plan.arms if arm.predictions}
    names = {label: outcomes.label_name(label) for label in plan.label_values}
    for rank, name in best_median_worst(scores, lower_is_better=metric in LOWER_IS_BETTER).items():
        case, split = plan.cases[name], next(split for split in plan.splits if name in split.test)
        truth = read_labels(case.label or Path(), axes=case.axes)
        files = {
            arm.title: elsewhere[arm.title][name] if arm.predictions else plan.prediction_file(split, arm, case)
            for arm in plan.arms
        }
        predictions = {title: align(read_labels(file, axes=case.axes), like=truth) for title, file in files.items()}
        score = f"{METRIC_NAMES[metric]} {scores[name]:.3g}"
        caption = f"{rank} for {plan.arms[0].title}: {name}, {score}, as in split {split.number}"
        view = view_of_images(caption, scan_if_readable(case, truth), truth, predictions, names)
        view = replace(view, background=plan.label_values[0], ignore_label=plan.settings.ignored_code)
        yield with_only_scored(view, plan.scored_labels, plan.options.protocol)


def arm_pictures(
    histories: Mapping[str, Sequence[History]], crf_rows: Mapping[str, Iterable[Mapping[str, Any]]]
) -> dict[str, list[Picture]]:
    """By their heading. Each arm has a history for each split, and the CRF's rows of the first."""
    parameters = ((arm, draw_crf_curves(rows)) for arm, rows in crf_rows.items())
    return {
        CURVES_HEADING: [Picture(as_png(figure)) for figure in draw_arm_curves(histories)],
        CRF_HEADING: [Picture(as_png(figure), arm, CRF_NOTE) for arm, figure in parameters if figure.axes],
    }
