"""The page of a search."""

import math
from collections.abc import Mapping, Sequence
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
    """`changes` are of those `cases` that the verdict rests on."""
    headline, _, evidence = summary["verdict"].partition(". ")
    shown = "held-out cases" if summary["held_out"] else "searched cases, as none was held out"
    remarks = [evidence, f"The plot and the overlays are of the {shown}."]
    if summary["unexplained"]:
        remarks.append(f"There is no SHAP plot: {summary['unexplained']}.")
    by_name = {case.name: case for case in cases}
    ranks = best_median_worst(
        {name: after - before for name, (before, after) in changes.items()}, lower_is_better=goal.sign < 0
    )

    def caption(rank: str, name: str) -> str:
        before, after = changes[name]
        return f"{rank} change: " * (len(ranks) > 1) + f"{name}, {goal.name} from {before:.4f} to {after:.4f}"

    write_report(
        path,
        title="Tuning a CRF",
        verdict=f"{headline}.",
        remarks=remarks,
        tables=[candidates_table(summary)],
        pairs=[_paired(changes, goal, summary["held_out"])],
        cases=(_view(caption(rank, name), by_name[name], settings, goal, label_names) for rank, name in ranks.items()),
        pictures={} if summary["unexplained"] else {"Which settings mattered": [Picture(shap_picture.read_bytes())]},
        details=[TextTable("The chosen settings", ("", ""), [("settings.toml", describe(settings))])],
    )


def _paired(changes: CaseChanges, goal: TargetMetric, held_out: Mapping[str, Any] | None) -> Paired:
    before, after = ([scores[side] for scores in changes.values()] for side in (0, 1))
    # The verdict's interval is of the pooled score, which for some goals is not the mean over the cases.
    is_of_mean = held_out and math.isclose(held_out["change"] * len(changes), sum(after) - sum(before), rel_tol=1e-6)
    return Paired(
        arm="Best CRF",
        baseline="no CRF",
        metric=goal.name,
        before=before,
        after=after,
        lower_is_better=goal.sign < 0,
        interval=held_out["interval"] if held_out and is_of_mean else None,
    )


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


def candidates_table(summary: Mapping[str, Any]) -> TextTable:
    """Of a search's summary: the goal for each candidate and, on the held-out cases, the other metrics beside it."""
    sets = {name.replace("_", "-"): summary[name] for name in ("searched", "held_out") if summary[name]}
    others = summary["held_out"]["metrics"] if summary["held_out"] else {}
    extra = [metric for metric in ("dice", "h95", "lesion_recall") if others and metric != summary["metric"]]
    columns = ["", *(f"{name}\n{summary['metric']}" for name in sets), *(f"held-out\n{metric}" for metric in extra)]
    rows = []
    for arm, title in (("no_crf", "no CRF"), ("threshold", "best threshold"), ("crf", "best CRF")):
        values = [scores[arm] for scores in sets.values()] + [others.get(arm, {}).get(metric) for metric in extra]
        if values[0] is not None:
            rows.append([title, *(as_cell(value, ".4f") for value in values)])
    return TextTable("Scores", columns, rows, f"Scored labels: {', '.join(map(str, summary['labels']))}")
