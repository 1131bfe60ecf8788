"""The page of a search, and the table of scores that the command prints too."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from densefield.evaluation.case_views import with_only_scored
from densefield.metrics.target import TargetMetric
from densefield.refinement.options import RefineSettings
from densefield.refinement.settings import describe
from densefield.reports.overlays import CaseView
from densefield.reports.pages import Picture
from densefield.reports.plots import Paired, best_median_worst
from densefield.reports.report import write_report
from densefield.reports.tables import TextTable, as_cell
from densefield.tuning.cases import LabelledCase
from densefield.tuning.search import CaseChanges

_CANDIDATE_TITLES = {"no_crf": "no CRF", "threshold": "best threshold", "crf": "best CRF"}
_OTHER_METRICS = ("dice", "h95", "lesion_recall")


def write_tuning_page(
    path: Path,
    summary: Mapping[str, Any],
    settings: RefineSettings,
    goal: TargetMetric,
    cases: Sequence[LabelledCase],
    changes: CaseChanges,
    *,
    label_names: Mapping[int, str],
    shap_picture: Path,
) -> None:
    """Write the page. `changes` are of those `cases` that the verdict rests on."""
    headline, _, evidence = summary["verdict"].partition(". ")
    shown = "held-out cases" if summary["held_out"] else "searched cases, as none was held out"
    remarks = [evidence, f"The plot and the overlays are of the {shown}."]
    pictures = {}
    if summary["unexplained"]:
        remarks.append(f"There is no SHAP plot: {summary['unexplained']}.")
    else:
        pictures["Which settings mattered"] = [Picture(shap_picture.read_bytes())]
    write_report(
        path,
        title="Tuning a CRF",
        verdict=f"{headline}.",
        remarks=remarks,
        tables=[candidates_table(summary)],
        pairs=[_paired(changes, goal, summary["held_out"])],
        cases=_best_median_worst_views(cases, changes, settings, goal, label_names),
        pictures=pictures,
        details=[TextTable("The chosen settings", ("", ""), [("settings.toml", describe(settings))])],
    )


def candidates_table(summary: Mapping[str, Any]) -> TextTable:
    """Tabulate each candidate's score in a search's summary and, on the held-out cases, its other metrics."""
    goal = summary["metric"]
    held_out = summary["held_out"]
    other_metrics = [metric for metric in _OTHER_METRICS if metric != goal]
    columns = ["", f"searched\n{goal}"]
    if held_out:
        columns += [f"held-out\n{metric}" for metric in (goal, *other_metrics)]

    rows = []
    for candidate, title in _CANDIDATE_TITLES.items():
        searched_score = summary["searched"][candidate]
        if searched_score is None:  # label maps have no threshold
            continue
        values = [searched_score]
        if held_out:
            values.append(held_out[candidate])
            values += [held_out["metrics"][candidate].get(metric) for metric in other_metrics]
        rows.append([title, *(as_cell(value, ".4f") for value in values)])
    labels = ", ".join(str(label) for label in summary["labels"])
    return TextTable("Scores", columns, rows, f"Scored labels: {labels}")


def _paired(changes: CaseChanges, goal: TargetMetric, held_out: Mapping[str, Any] | None) -> Paired:
    before = [score for score, _ in changes.values()]
    after = [score for _, score in changes.values()]
    # The verdict's interval is of the pooled score, which for some goals is not the mean over the cases.
    interval = None
    if held_out and math.isclose(held_out["change"] * len(changes), sum(after) - sum(before), rel_tol=1e-6):
        interval = held_out["interval"]
    return Paired(
        arm="Best CRF",
        baseline="no CRF",
        metric=goal.name,
        before=before,
        after=after,
        lower_is_better=goal.sign < 0,
        interval=interval,
    )


def _best_median_worst_views(
    cases: Sequence[LabelledCase],
    changes: CaseChanges,
    settings: RefineSettings,
    goal: TargetMetric,
    label_names: Mapping[int, str],
) -> Iterator[CaseView]:
    """Refine the cases with the best, the median and the worst change, one at a time."""
    cases_by_name = {case.name: case for case in cases}
    gains = {name: after - before for name, (before, after) in changes.items()}
    names_by_rank = best_median_worst(gains, lower_is_better=goal.sign < 0)
    for rank, name in names_by_rank.items():
        before, after = changes[name]
        caption = f"{name}, {goal.name} from {before:.4f} to {after:.4f}"
        if len(names_by_rank) > 1:
            caption = f"{rank} change: {caption}"
        yield _view(caption, cases_by_name[name], settings, goal, label_names)


def _view(
    caption: str, case: LabelledCase, settings: RefineSettings, goal: TargetMetric, label_names: Mapping[int, str]
) -> CaseView:
    refiner = case.refiner
    view = CaseView(
        caption=caption,
        image=refiner.image,
        truth=case.truth,
        predictions={"No CRF": case.labels(refiner.unary.logits), "Best CRF": case.labels(refiner.logits(settings))},
        label_names=label_names,
        ignore_label=goal.ignore_label,
        spacing=refiner.spacing.tolist(),
        is_placed=case.is_placed,
    )
    return with_only_scored(view, goal.labels, goal.protocol)
