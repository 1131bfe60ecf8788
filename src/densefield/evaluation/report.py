"""The page of an evaluation."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from densefield.datasets.cases import Dataset
from densefield.evaluation.case_views import scan_if_readable, view_of_images, with_only_scored
from densefield.evaluation.scoring import Scorer
from densefield.images.label_codes import as_label
from densefield.reports.overlays import CaseView
from densefield.reports.plots import best_median_worst, draw_ranked
from densefield.reports.report import write_report
from densefield.reports.tables import TextTable, as_cell

_Rows = Sequence[Mapping[str, Any]]

_MOST_LABELS_PLOTTED = 24


def write_evaluation_page(
    path: Path, rows: _Rows, summary: Mapping[str, Any], label_names: Mapping[int, str], cases: Iterable[CaseView]
) -> None:
    names = {str(as_label(code)): name for code, name in label_names.items()}
    by_label = defaultdict(list)
    for row in rows:
        label = str(row["label"])
        by_label[f"label {label}" + (f": {names[label]}" if names.get(label, label) != label else "")].append(row)
    plotted = list(by_label)[:_MOST_LABELS_PLOTTED]
    ranked = {
        title: draw_ranked(
            title,
            {label: [row[metric] for row in by_label[label]] for label in plotted},
            lower_is_better=metric == "h95",
        )
        for metric, title in (("dice", "Dice"), ("h95", f"H95 ({summary['distance_unit']})"))
    }
    remarks = [MEANS_EXPLAINED]
    if chunked := summary["scored_in_chunks"]:
        remarks.append(f"{len(chunked)} case(s) were scored in chunks: they have no H95, lesion metrics or overlays.")
    if len(plotted) < len(by_label):
        remarks.append(f"The first {len(plotted)} of {len(by_label)} labels are plotted. metrics.csv has them all.")
    tables = [means_table(summary)]
    write_report(
        path,
        title="Evaluation",
        verdict=_verdict(rows, summary),
        remarks=remarks,
        tables=tables,
        ranked=ranked,
        cases=cases,
    )


def dice_by_case(rows: _Rows) -> dict[str, float]:
    """The mean over each case's labels. A case in which it is undefined is left out."""
    defined = defaultdict(list)
    for row in rows:
        if row["dice"] is not None:
            defined[row["case"]].append(row["dice"])
    return {case: fmean(values) for case, values in defined.items()}


def telling_cases(rows: _Rows) -> dict[str, str]:
    """A caption for the best, the median and the worst case, by their names."""
    dice = dice_by_case(rows)
    return {
        name: f"{rank}: " * (len(dice) > 1) + f"{name}, Dice {dice[name]:.3f}"
        for rank, name in best_median_worst(dice).items()
    }


def read_views(
    captions: Mapping[str, str],
    pairs: Iterable[tuple[str, Path, Path]],
    dataset: Dataset,
    scorer: Scorer,
    labels: Sequence[int],
) -> Iterator[CaseView]:
    """Read the cases again, one at a time. `pairs` are from `pair_files`."""
    files = {name: paths for name, *paths in pairs}
    cases = {case.label: replace(case, axes=scorer.axes or case.axes) for case in dataset.every_case}
    for name, caption in captions.items():
        predicted, reference = files[name]
        with warnings.catch_warnings(action="ignore"):  # scoring has given them once
            guess, truth = scorer.read(name, predicted, reference)
        scan = scan_if_readable(cases[reference], like=truth) if reference in cases else None
        view = view_of_images(caption, scan, truth, {"Prediction": guess}, dataset.label_names)
        view = replace(view, background=scorer.background, ignore_label=scorer.ignore_label)
        yield with_only_scored(view, labels, scorer.protocol)


def _verdict(rows: _Rows, summary: Mapping[str, Any]) -> str:
    count, dice = summary["cases"], dice_by_case(rows).values()
    cases = f"{count} case{'s' * (count != 1)}"
    if not dice:
        return f"Dice is undefined in {cases}, as no map holds a label to score."
    spread = f", from {min(dice):.3f} in the worst to {max(dice):.3f} in the best" * (len(dice) > 1)
    return f"The mean Dice over {cases} is {summary['mean']['dice']:.3f}{spread}."


_DISTANCE = ".2f"
# For each metric that a table shows, its heading and its format.
_SHOWN = {
    "dice": ("Dice", ".3f"),
    "iou": ("IoU", ".3f"),
    "h95": ("H95", _DISTANCE),
    "avd": ("AVD %", ".1f"),
    "recall": ("recall", ".3f"),
    "lesion_f1": ("lesion\nF1", ".3f"),
}


MEANS_EXPLAINED = (
    "Dice and IoU measure overlap, and are 1 at best. H95 is the distance between the boundaries, less the worst 5%, "
    "and AVD the error in volume. 'missed' counts cases in which none of a label was predicted, and 'undefined' "
    "those in which it is in neither map."
)


def means_table(summary: Mapping[str, Any], case: str = "case") -> TextTable:
    """The means of an evaluation's summary, a row for each label and one for all of them."""
    cases, ignored, labels = summary["cases"], summary.get("ignore_label"), summary["labels"]
    return TextTable(
        f"Means over {cases} {case}{'s' * (cases != 1)}",
        ("label", *(heading for heading, _ in _SHOWN.values()), "missed", "undefined"),
        [_row(*label) for label in labels.items()] + [_row("all", summary)] * (len(labels) != 1),
        f"Accuracy {_number(summary['accuracy'], '.4f')}, pooled mIoU {_number(summary['miou'], '.3f')}. "
        f"H95 unit: {summary['distance_unit']}." + ("" if ignored is None else f" Label {ignored} is ignored."),
    )


def _row(name: str, statistics: Mapping[str, Any]) -> list[str]:
    means = [_number(statistics["mean"][metric], form) for metric, (_, form) in _SHOWN.items()]
    return [str(cell) for cell in (name, *means, statistics["missed"], statistics["undefined"]["dice"])]


def _number(value: float | None, form: str) -> str:
    # Micro-CT has distances of a few thousandths of a millimetre.
    return as_cell(value, "#.2g" if form == _DISTANCE and 0 < (value or 0) < 0.1 else form)
