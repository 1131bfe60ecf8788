"""An evaluation for people to read: its page, the table of its means, and the cases that the page draws."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from densefield.datasets.cases import Dataset
from densefield.evaluation.case_views import with_only_scored
from densefield.evaluation.scoring import Scorer
from densefield.evaluation.unseen import remarks_on_seen
from densefield.images.label_codes import as_label
from densefield.images.sparse_labels import NOT_MEASURED, SCORE_NAMES
from densefield.metrics.case import TOLERANCE_IN_VOXELS
from densefield.reports.overlays import CaseView
from densefield.reports.plots import Scatter, best_median_worst, draw_bland_altman, draw_ranked
from densefield.reports.report import write_report
from densefield.reports.scans import scan_if_readable, view_of_images
from densefield.reports.tables import TextTable, as_cell

_Rows = Sequence[Mapping[str, Any]]

_MEANS_EXPLAINED = (
    "Dice and IoU measure overlap, and are 1 at best. H95 is the distance between the boundaries, less the worst 5%, "
    "and AVD the error in volume. 'missed' counts cases in which none of a label was predicted, and 'undefined' "
    "those in which it is in neither map."
)
# The heading and the number format of each metric in the table of means.
_TABLE_COLUMNS = {
    "dice": ("Dice", ".3f"),
    "iou": ("IoU", ".3f"),
    "h95": ("H95", ".2f"),
    "avd": ("AVD %", ".1f"),
    "recall": ("recall", ".3f"),
    "lesion_f1": ("lesion\nF1", ".3f"),
}
_STROKE_COLUMNS = {"dice": ("agreement\nwith strokes", ".3f"), "recall": ("strokes\nfound", ".3f")}
_SURFACE_COLUMNS = {"surface_dice": ("surface Dice", ".3f"), "mean_surface_distance": ("mean distance", ".3g")}
_MAX_PLOTTED_LABELS = 24


def write_evaluation_page(
    path: Path, rows: _Rows, summary: Mapping[str, Any], label_names: Mapping[int, str], cases: Iterable[CaseView]
) -> None:
    rows_by_label = _group_by_label(rows, label_names)
    plotted = list(rows_by_label)[:_MAX_PLOTTED_LABELS]
    plot_titles = {"dice": score_name(summary)}
    if not summary["scored_on_strokes"]:
        plot_titles["h95"] = f"H95 ({summary['distance_unit']})"
    plots = {}
    for metric, title in plot_titles.items():
        scores = {}
        for label in plotted:
            scores[label] = [row[metric] for row in rows_by_label[label]]
        plots[title] = draw_ranked(title, scores, lower_is_better=metric == "h95")

    remarks = remarks_on_seen(summary["seen_by_model"], summary["left_out_as_seen"])
    remarks.append(explain_means(summary))
    chunked = summary["scored_in_chunks"]
    if chunked:
        remarks.append(f"{len(chunked)} case(s) were scored in chunks: they have no H95, lesion metrics or overlays.")
    if len(plotted) < len(rows_by_label):
        remarks.append(
            f"The first {len(plotted)} of {len(rows_by_label)} labels are plotted. metrics.csv has them all."
        )
    write_report(
        path,
        title="Evaluation",
        verdict=_headline(rows, summary),
        remarks=remarks,
        tables=evaluation_tables(summary),
        ranked=plots,
        agreements=_size_plots({label: rows_by_label[label] for label in plotted}),
        cases=cases,
    )


def score_name(summary: Mapping[str, Any]) -> str:
    """What to call the overlap, which on strokes is not a structure's Dice."""
    return SCORE_NAMES[summary.get("references", "dense")]


def explain_means(summary: Mapping[str, Any]) -> str:
    on_strokes = summary.get("scored_on_strokes")
    if on_strokes:
        return f"{len(on_strokes)} of the {summary['cases']} reference(s) hold only strokes. {NOT_MEASURED}"
    return _MEANS_EXPLAINED


def means_table(summary: Mapping[str, Any], case: str = "case") -> TextTable:
    """Tabulate an evaluation's means, with a row for each label and one for all. `case` is the title's noun."""
    columns = _STROKE_COLUMNS if summary.get("scored_on_strokes") else _TABLE_COLUMNS
    headings = [heading for heading, _ in columns.values()]
    rows = _means_rows(summary, columns)

    accuracy = as_cell(summary["accuracy"], ".4f")
    mean_iou = as_cell(summary["miou"], ".3f")
    note = f"Accuracy {accuracy}, pooled mIoU {mean_iou}. H95 unit: {summary['distance_unit']}."
    if summary.get("scored_on_strokes"):
        note = explain_means(summary)
    elif summary.get("references") == "slices":
        note += " Most voxels of some references are unlabelled, and count in no score."
    if summary.get("background"):
        note += f" Label {summary['background']} is the background."
    if summary.get("ignore_label") is not None:
        note += f" Label {summary['ignore_label']} is ignored."
    title = f"Means over {_count_of(summary['cases'], case)}"
    return TextTable(title, ("label", *headings, "missed", "undefined"), rows, note)


def evaluation_tables(summary: Mapping[str, Any]) -> list[TextTable]:
    """The means and, if any were measured, those of the boundaries. Together they are too wide for a terminal."""
    if summary["mean"]["surface_dice"] is None:
        return [means_table(summary)]
    tolerance = f"{TOLERANCE_IN_VOXELS} voxels"
    if summary["tolerance_mm"] is not None:
        unit = "voxels" if summary["distance_unit"] == "voxel" else "mm"
        tolerance = f"{summary['tolerance_mm']:g} {unit}"
    note = f"Tolerance: {tolerance}. Distance unit: {summary['distance_unit']}."
    headings = [heading for heading, _ in _SURFACE_COLUMNS.values()]
    rows = [row[: 1 + len(headings)] for row in _means_rows(summary, _SURFACE_COLUMNS)]
    return [means_table(summary), TextTable("Boundaries", ("label", *headings), rows, note)]


def dice_by_case(rows: _Rows) -> dict[str, float]:
    """Return each case's mean Dice over its labels. A case in which it is undefined is left out."""
    scores = defaultdict(list)
    for row in rows:
        if row["dice"] is not None:
            scores[row["case"]].append(row["dice"])
    return {case: fmean(values) for case, values in scores.items()}


def caption_example_cases(rows: _Rows) -> dict[str, str]:
    """Return the names of the best, the median and the worst case, each with a caption."""
    dice = dice_by_case(rows)
    on_strokes = {row["case"] for row in rows if row.get("on_strokes")}
    captions = {}
    for rank, name in best_median_worst(dice).items():
        score = SCORE_NAMES["strokes" if name in on_strokes else "dense"]
        caption = f"{name}, {score} {dice[name]:.3f}"
        if len(dice) > 1:
            caption = f"{rank}: {caption}"
        captions[name] = caption
    return captions


def read_views(
    captions: Mapping[str, str],
    pairs: Iterable[tuple[str, Path, Path]],
    dataset: Dataset,
    scorer: Scorer,
    labels: Sequence[int],
) -> Iterator[CaseView]:
    """Read again, one at a time, the cases that have a caption. `pairs` are from `pair_files`."""
    files = {name: (predicted, reference) for name, predicted, reference in pairs}
    cases_by_reference = {case.label: case for case in dataset.every_case}
    for name, caption in captions.items():
        predicted, reference = files[name]
        with warnings.catch_warnings(action="ignore"):  # scoring has given these warnings once
            prediction, truth = scorer.read(name, predicted, reference)
        scan = None
        if reference in cases_by_reference:
            case = cases_by_reference[reference]
            scan = scan_if_readable(replace(case, axes=scorer.axes or case.axes), like=truth)
        view = view_of_images(caption, scan, truth, {"Prediction": prediction}, dataset.label_names)
        view = replace(view, background=scorer.background, ignore_label=scorer.ignore_label)
        yield with_only_scored(view, labels, scorer.protocol)


def _group_by_label(rows: _Rows, label_names: Mapping[int, str]) -> Mapping[str, _Rows]:
    """Group the rows under titles such as "label 1: liver"."""
    names = {str(as_label(code)): name for code, name in label_names.items()}
    groups = defaultdict(list)
    for row in rows:
        label = str(row["label"])
        name = names.get(label, label)
        title = f"label {label}"
        if name != label:
            title += f": {name}"
        groups[title].append(row)
    return groups


def _headline(rows: _Rows, summary: Mapping[str, Any]) -> str:
    cases = _count_of(summary["cases"], "case")
    dice = dice_by_case(rows).values()
    if not dice:
        return f"Dice is undefined in {cases}, as no map holds a label to score."
    text = f"The mean {score_name(summary)} over {cases} is {summary['mean']['dice']:.3f}"
    if len(dice) > 1:
        text += f", from {min(dice):.3f} in the worst to {max(dice):.3f} in the best"
    return f"{text}."


def _size_plots(rows_by_label: Mapping[str, _Rows]) -> list[Scatter]:
    """A panel for each label and unit. Cases that lack the label on both sides would flatter the agreement."""
    sizes = defaultdict(list)
    for title, rows in rows_by_label.items():
        for row in rows:
            if row["predicted_size"] or row["reference_size"]:
                sizes[title, row["size_unit"]].append((row["predicted_size"], row["reference_size"]))
    return [draw_bland_altman(title, unit, pairs) for (title, unit), pairs in sizes.items()]


def _means_rows(summary: Mapping[str, Any], columns: Mapping[str, tuple[str, str]]) -> list[list[str]]:
    rows = []
    for label, statistics in summary["labels"].items():
        name = summary.get("label_names", {}).get(label, label)
        title = label if name == label else f"{label} {name}"
        rows.append(_means_row(title, statistics, columns))
    if len(rows) != 1:
        rows.append(_means_row("all", summary, columns))
    return rows


def _means_row(label: str, statistics: Mapping[str, Any], columns: Mapping[str, tuple[str, str]]) -> list[str]:
    cells = [str(label)]
    for metric, (_, number_format) in columns.items():
        mean = statistics["mean"][metric]
        if metric == "h95" and mean is not None and 0 < mean < 0.1:
            # Micro-CT has distances of a few thousandths of a millimetre.
            number_format = "#.2g"
        cells.append(as_cell(mean, number_format))
    cells.append(str(statistics["missed"]))
    cells.append(str(statistics["undefined"]["dice"]))
    return cells


def _count_of(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"
