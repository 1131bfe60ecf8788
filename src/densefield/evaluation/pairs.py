"""Score many pairs of label files together: which labels count, and the summary over the cases."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from densefield.evaluation.labels import ScoredLabels
from densefield.evaluation.scoring import Scorer
from densefield.images.label_codes import FRACTIONS, as_label, listed, members_of
from densefield.images.labels import fractions_error
from densefield.images.sizes import readable_unit, voxel_measure
from densefield.images.sparse_labels import poorest
from densefield.metrics.case import CaseScores
from densefield.metrics.statistics import summarize

COLUMNS = ("case", "label", "dice", "iou", "h95", "avd", "recall", "lesion_recall", "lesion_f1")
_LATER_COLUMNS = ("name", "surface_dice", "mean_surface_distance", "predicted_size", "reference_size", "size_unit")


class MixedUnitsError(ValueError):
    """The references measure distance in different units, so their H95 cannot be averaged."""


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns.

    `rows` are those of metrics.csv, one for each case and label, with `lesion_precision` added. `summary` is the
    content of summary.json, with the keys below. Whatever is undefined is None.

        mean, sd, median          each metric over the rows that define it; sd divides by n − 1
        undefined                 for each metric, the number of rows left out
        missed, spurious          the number of rows in which only the prediction, or only the reference, is empty
        labels                    those six for each label, as in summary["labels"]["1"]["mean"]["dice"]
        pooled_iou, miou          each class's IoU from counts summed over the cases, and the mean of those
        accuracy                  the share of all voxels that have the right label
        cases                     their number
        distance_unit             that of H95 and the mean surface distance
        background, label_names   the label that was taken for the background, and the data set's names
        protocol, ignore_label    the options, and tolerance_mm likewise
        seen_by_model             the scored cases that trained the model or chose it
        left_out_as_seen          such cases that were not scored
        scored_in_chunks          the cases that were too large for distances and lesion metrics
        references                the poorest kind of reference: "dense", "slices" or "strokes"
        scored_on_strokes         the cases of that last kind

    The pooled scores and the accuracy count the background and every other class, whichever labels were asked for.
    """

    rows: list[dict[str, Any]]
    summary: dict[str, Any]

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of metrics.csv."""
        if self.summary["scored_on_strokes"]:
            return (*COLUMNS, *_LATER_COLUMNS, "on_strokes")
        return (*COLUMNS, *_LATER_COLUMNS)


def score_pairs(
    scorer: Scorer,
    pairs: Iterable[tuple[str, Path, Path]],
    classes: Sequence[int] | None,
    predicted: str | Path,
    reference: str | Path,
    *,
    label_names: Mapping[int, str] | None = None,
) -> Evaluation:
    """Score each pair, which is a case's name, its prediction and its reference, and summarise them all.

    `classes` are all the label values, where those are fixed, and `label_names` are the data set's. `predicted` and
    `reference` name the two sides in messages.
    """
    cases, distance_unit, solid_values, edges, grids = _score_cases(scorer, pairs)
    present: set[int] = set()
    for case in cases.values():
        present.update(case.overlaps)

    interpolated = [label for label in present - solid_values if label in FRACTIONS]
    if interpolated:
        raise fractions_error(f"{predicted} or {reference}", as_label(min(interpolated)))
    scored_labels = ScoredLabels(cases, edges, scorer, label_names or {}, str(predicted), str(reference))
    background = scored_labels.background
    labels = _labels_to_report(present, background, scorer.labels, reference)
    scored_labels.check(classes)

    names = {label: (label_names or {}).get(label, "") for label in labels}
    sizes = _sizes(cases, grids, labels)
    rows = []
    for name, case in cases.items():
        for label in labels:
            row: dict[str, Any] = {"case": name, "label": as_label(label), "name": names[label]}
            rows.append(row | asdict(case.of(label)) | sizes[name, label])

    on_strokes = [name for name, case in cases.items() if case.reference == "strokes"]
    if on_strokes:
        for row in rows:
            row["on_strokes"] = cases[row["case"]].reference == "strokes"

    ignore_label = None
    if scorer.ignore_label is not None:
        ignore_label = as_label(scorer.ignore_label)
    summary = {
        "protocol": scorer.protocol,
        "background": as_label(background),
        "ignore_label": ignore_label,
        "distance_unit": distance_unit,
        "tolerance_mm": scorer.tolerance,
        "label_names": {str(as_label(label)): name for label, name in names.items() if name},
        "scored_in_chunks": [
            name for name, case in cases.items() if case.has_only_counts and case.reference != "strokes"
        ],
        "scored_on_strokes": on_strokes,
        "references": poorest(case.reference for case in cases.values()),
        **summarize(list(cases.values()), labels),
    }
    # Colours and fractions are scored under integer codes, and reported as the user knows them.
    for key in ("labels", "pooled_iou"):
        summary[key] = {str(as_label(int(code))): scores for code, scores in summary[key].items()}
    return Evaluation(rows, summary)


class _Grid(NamedTuple):
    axes: int
    voxel: float | None  # in mm³ or mm²


class _ScoredCases(NamedTuple):
    cases: dict[str, CaseScores]
    distance_unit: str
    solid_values: set[int]  # those that fill a region of some reference
    edges: dict[str, Counter[int]]  # the labels along each reference's edges
    grids: dict[str, _Grid]


def _score_cases(scorer: Scorer, pairs: Iterable[tuple[str, Path, Path]]) -> _ScoredCases:
    cases = {}
    edges = {}
    grids = {}
    first_file_by_unit: dict[str, Path] = {}
    solid_values: set[int] = set()
    for name, predicted, reference in pairs:
        scored = scorer(name, predicted, reference)
        cases[name] = scored.scores
        edges[name] = scored.edge
        grids[name] = _Grid(scored.grid.data.ndim - 1, voxel_measure(scored.grid))
        solid_values |= scored.solid_values
        if scored.distance_unit is not None:
            first_file_by_unit.setdefault(scored.distance_unit, reference)
        if len(first_file_by_unit) > 1 and not scorer.tile:  # chunks give no distances
            (unit, path), (other_unit, other_path) = first_file_by_unit.items()
            raise MixedUnitsError(
                f"The distance unit of {path} is {unit!r} but that of {other_path} is {other_unit!r}. "
                "A mean H95 needs one unit: correct the headers, or evaluate the two groups separately."
            )
    units = list(first_file_by_unit)
    distance_unit = units[0] if len(units) == 1 else "unknown"
    return _ScoredCases(cases, distance_unit, solid_values, edges, grids)


def _sizes(
    cases: Mapping[str, CaseScores], grids: Mapping[str, _Grid], labels: Sequence[int]
) -> dict[tuple[str, int], dict[str, Any]]:
    """The columns of each label's volume or area in each case. A reference that is not full gives none."""
    true_sizes = []
    for name, case in cases.items():
        voxel = grids[name].voxel
        if voxel is not None:
            true_sizes += [voxel * case.overlap_of(label).reference for label in labels]
    typical = float(np.median([size for size in true_sizes if size] or [0]))

    sizes: dict[tuple[str, int], dict[str, Any]] = {}
    for name, case in cases.items():
        axes, voxel = grids[name]
        if voxel is None:
            unit = readable_unit(None, axes)
        else:
            unit = readable_unit(typical, axes)
        scale = (voxel or 1) / unit.size
        for label in labels:
            overlap = case.overlap_of(label)
            columns: dict[str, Any] = {
                "predicted_size": scale * overlap.predicted,
                "reference_size": scale * overlap.reference,
                "size_unit": unit.name,
            }
            if case.reference != "dense" or label in case.undrawn:
                columns = dict.fromkeys(columns, None)
            sizes[name, label] = columns
    return sizes


def _labels_to_report(
    present: set[int], background: int, requested: Collection[int] | None, reference: str | Path
) -> list[int]:
    foreground = sorted(present - {background})
    if requested is None:
        return foreground
    # Masks that are all background are a fair result; masks with only other labels suggest a slip.
    if foreground and present.isdisjoint(member for label in requested for member in members_of(label)):
        raise ValueError(
            f"Neither {reference} nor its predictions hold any of the labels {listed(sorted(requested))}; "
            f"they hold {listed(foreground)}. Choose --labels from those, or leave it out."
        )
    return sorted(requested, key=members_of)
