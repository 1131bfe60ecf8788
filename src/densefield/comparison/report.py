"""The results that users read: the CSV files, the summary, and the tables and pictures of the page."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from densefield.comparison.outcomes import Outcomes
from densefield.comparison.plan import Plan
from densefield.comparison.scores import find_outside_predictions
from densefield.comparison.splits import Split
from densefield.comparison.state import ComparisonFile
from densefield.comparison.tables import (
    Row,
    case_rows,
    changes_table,
    contrast_rows,
    costs_table,
    metric_title,
    network_table,
    pooled_rows,
    pooled_table,
    result_rows,
    scores_table,
    splits_table,
)
from densefield.comparison.verdict import ComparisonVerdict, reach_verdict, seed_margin
from densefield.evaluation.case_views import with_only_scored
from densefield.images.atomic import atomic_write
from densefield.images.labels import read_labels
from densefield.images.mask_files import read_truth
from densefield.images.orientation import align
from densefield.metrics.target import LOWER_IS_BETTER
from densefield.outputs.tables import write_csv, write_json
from densefield.reports.figures import as_png
from densefield.reports.overlays import CaseView
from densefield.reports.pages import Picture
from densefield.reports.plots import Paired, best_median_worst
from densefield.reports.report import write_report
from densefield.reports.scans import scan_if_readable, view_of_images
from densefield.reports.tables import TextTable, as_markdown
from densefield.training.checkpoint import read_checkpoint
from densefield.training.crf_history import CRF_HEADING, CRF_NOTE, CRFHistory, draw_crf_curves
from densefield.training.curves import CURVES_HEADING, History, draw_arm_curves
from densefield.training.snapshots import as_evolution


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns.

    Attributes:
        verdict: Whether a CRF helps, in a sentence.
        results: The rows of results.csv: for each arm and label, and for "all" labels, the means over the cases.
        tests: The rows of tests.csv: each change against the arm's CNN and against Posterior-CRF, with its 95%
            interval from `low` to `high`, `p`, and `p_holm`, which is corrected over the arms alone.
        summary: The content of summary.json: the verdict with its `answer`, `winner` and `remarks`, the change that
            `chance` could bring, the poorest kind of `references` that was scored, and the cases of the `splits`.
        tables: Those of results.md.
    """

    verdict: str
    results: list[Row]
    tests: list[Row]
    summary: dict[str, Any]
    tables: list[TextTable]


def write_results(outcomes: Outcomes) -> Comparison:
    """Reach the verdict, and write every file of results to the comparison's folder."""
    verdict = reach_verdict(outcomes)
    main_tables = [scores_table(outcomes, None)]
    main_tables += [changes_table(outcomes, metric) for metric in _main_metrics(outcomes.plan)]
    detail_tables = [scores_table(outcomes, label) for label in outcomes.separate_labels]
    detail_tables += [pooled_table(outcomes), costs_table(outcomes), splits_table(outcomes), network_table(outcomes)]
    comparison = Comparison(
        verdict=verdict.text,
        results=list(result_rows(outcomes)),
        tests=list(contrast_rows(outcomes)),
        summary=_summary(outcomes, verdict),
        tables=main_tables + detail_tables,
    )

    folder = outcomes.plan.folder
    write_csv(folder / ComparisonFile.RESULTS, comparison.results)
    write_csv(folder / ComparisonFile.TESTS, comparison.tests)
    write_csv(folder / ComparisonFile.POOLED, pooled_rows(outcomes))
    write_csv(folder / ComparisonFile.CASES, case_rows(outcomes))
    markdown = as_markdown([verdict.text, *verdict.remarks], comparison.tables)
    with atomic_write(folder / ComparisonFile.MARKDOWN) as temporary:
        temporary.write_text(markdown, encoding="utf-8", errors="backslashreplace")
    write_json(folder / ComparisonFile.SUMMARY, comparison.summary)
    _write_page(folder / ComparisonFile.PAGE, outcomes, verdict, main_tables, detail_tables)
    return comparison


def arm_pictures(
    histories: Mapping[str, Sequence[History]], crf_rows: Mapping[str, Iterable[Mapping[str, Any]]], score: str = "Dice"
) -> dict[str, list[Picture]]:
    """Draw the training curves and the CRFs' parameters, and return the pictures by their heading.

    Both arguments go by the arm's title. An arm has a history for each split, and its CRF's rows from the first.
    """
    curves = [Picture(as_png(figure)) for figure in draw_arm_curves(histories, score)]
    crf_curves = []
    for title, rows in crf_rows.items():
        figure = draw_crf_curves(rows)
        if figure.axes:
            crf_curves.append(Picture(as_png(figure), title, CRF_NOTE))
    return {CURVES_HEADING: curves, CRF_HEADING: crf_curves}


def _main_metrics(plan: Plan) -> list[str]:
    """Return the metrics whose changes are tabulated and plotted: the verdict's own, Dice and H95."""
    others = [metric for metric in ("dice", "h95") if metric != plan.options.metric]
    return [plan.options.metric, *others]


def _summary(outcomes: Outcomes, verdict: ComparisonVerdict) -> dict[str, Any]:
    plan = outcomes.plan
    contrasts = outcomes.against_cnn[plan.options.metric, None]
    reseeded = plan.arms[1]
    return {
        "verdict": verdict.text,
        "answer": verdict.answer,
        "winner": verdict.winner,
        "remarks": verdict.remarks,
        "metric": plan.options.metric,
        "references": outcomes.references,
        "chance": seed_margin(contrasts[reseeded.title]),
        "distance_unit": outcomes.distance_unit,
        "splits": [asdict(split) for split in plan.splits],
    }


def _write_page(
    path: Path,
    outcomes: Outcomes,
    verdict: ComparisonVerdict,
    main_tables: Sequence[TextTable],
    detail_tables: Sequence[TextTable],
) -> None:
    plan = outcomes.plan
    histories = {}
    crf_rows = {}
    evolutions = {}
    validation_score = ""
    for arm in plan.trained_arms:
        histories[arm.title] = [outcome.training.history for outcome in outcomes.by_arm[arm.title] if outcome.training]
        if arm.kind == "reseeded":
            continue
        run, tensors = read_checkpoint(plan.folder_of(plan.splits[0], arm))
        if arm == plan.arms[0]:
            validation_score = run.score_name
        evolution = as_evolution(tensors.get("snapshots", {}), run)
        if evolution:
            evolutions[arm.title] = evolution
        if arm.has_crf_layer:
            crf_rows[arm.title] = CRFHistory(tensors["crf history"]).rows(run.description)
    write_report(
        path,
        title="Does the CRF help?",
        verdict=verdict.text,
        remarks=verdict.remarks,
        tables=main_tables,
        pairs=_paired_scores(outcomes),
        cases=_case_views(outcomes),
        pictures=arm_pictures(histories, crf_rows, validation_score),
        evolutions=evolutions,
        details=detail_tables,
    )


def _paired_scores(outcomes: Outcomes) -> list[Paired]:
    """Return the data for a plot of each arm against its CNN, in each of the main metrics."""
    plots = []
    for metric in _main_metrics(outcomes.plan):
        for contrast in outcomes.against_cnn[metric, None].values():
            plot = Paired(
                arm=contrast.arm,
                baseline=contrast.against,
                metric=metric_title(outcomes, metric),
                before=contrast.before.tolist(),
                after=contrast.after.tolist(),
                lower_is_better=metric in LOWER_IS_BETTER,
                interval=contrast.test.interval,
            )
            plots.append(plot)
    return plots


def _case_views(outcomes: Outcomes) -> Iterator[CaseView]:
    """Yield the best, the median and the worst case. The CNN's score ranks them, so that the choice favours no CRF."""
    plan = outcomes.plan
    metric = plan.options.metric
    cnn = plan.arms[0]
    scores = outcomes.analysis.by_case(cnn.title, metric, None)
    outside_files = {arm.title: find_outside_predictions(plan, arm) for arm in plan.arms if arm.predictions}
    for rank, name in best_median_worst(scores, lower_is_better=metric in LOWER_IS_BETTER).items():
        split = next(split for split in plan.splits if name in split.test)
        score = f"{metric_title(outcomes, metric)} {scores[name]:.3g}"
        caption = f"{rank} for {cnn.title}: {name}, {score}, as in split {split.number}"
        yield _read_view(outcomes, split, name, caption, outside_files)


def _read_view(
    outcomes: Outcomes, split: Split, name: str, caption: str, outside_files: Mapping[str, Mapping[str, Path]]
) -> CaseView:
    """Read one case with every arm's prediction of it."""
    plan = outcomes.plan
    case = plan.cases[name]
    truth = read_truth(plan.reference_of(name), plan.with_dense_masks.cases[name].structures, case.axes)
    predictions = {}
    for arm in plan.arms:
        if arm.predictions:
            file = outside_files[arm.title][name]
        else:
            file = plan.prediction_file(split, arm, case)
        predictions[arm.title] = align(read_labels(file, axes=case.axes), like=truth)
    label_names = {label: outcomes.label_name(label) for label in plan.label_values}
    view = view_of_images(caption, scan_if_readable(case, truth), truth, predictions, label_names)
    view = replace(view, background=plan.label_values[0], ignore_label=plan.settings.ignored_code)
    return with_only_scored(view, plan.scored_labels, plan.options.protocol)
