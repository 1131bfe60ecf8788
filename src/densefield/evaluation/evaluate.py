"""Score predicted label maps against their references."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from densefield.datasets.cases import Dataset, background_of
from densefield.datasets.references import pair_files
from densefield.datasets.splits import Part
from densefield.evaluation.report import caption_example_cases, read_views, write_evaluation_page
from densefield.evaluation.scoring import Scorer
from densefield.images.label_codes import FRACTIONS, Label, as_code, as_label, listed
from densefield.images.labels import fractions_error
from densefield.metrics.case import BACKGROUND, CaseScores, Protocol, check_ignore_label, check_protocol
from densefield.metrics.statistics import summarize
from densefield.outputs.checks import check_outputs
from densefield.outputs.tables import write_csv, write_json
from densefield.reports.pages import PAGE_FILE
from densefield.tiling.limits import checked_tile

COLUMNS = ("case", "label", "dice", "iou", "h95", "avd", "recall", "lesion_recall", "lesion_f1")
_TABLE_FILE = "metrics.csv"
_SUMMARY_FILE = "summary.json"


class MixedUnitsError(ValueError):
    """The references measure distance in different units, so their H95 cannot be averaged."""


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns.

    `rows` are those of metrics.csv, with `lesion_precision` added, and `summary` is the content of summary.json.
    """

    rows: list[dict[str, Any]]
    summary: dict[str, Any]


def evaluate(
    predicted: str | Path,
    reference: str | Path,
    *,
    out: str | Path | None = None,
    labels: Iterable[Label] | None = None,
    ignore_label: Label | None = None,
    protocol: Protocol = "standard",
    split: Part | None = None,
    only_predicted: bool = False,
    label_file: str | None = None,
    axes: str | None = None,
    tile: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Score a folder of predictions against a folder of references or a data set, or one file against another.

    Args:
        predicted: The predicted label maps. Every reference needs one.
        reference: The true label maps, whose spacing gives H95 its unit, or a data set.
        out: A folder for metrics.csv, summary.json and report.html. Without one nothing is written.
        labels: The labels to score. By default, every value but the background in any of the maps.
        ignore_label: Voxels with this value in the reference count in no metric.
        protocol: "wmh" follows the WMH Segmentation Challenge.
        split: Which cases of a data set. By default each split that has a prediction.
        only_predicted: Leave out the references that have no prediction, which are otherwise an error.
        label_file: The name of the label map in each subject's folder, or its column in a CSV.
        axes: For arrays that do not name theirs.
        tile: Score in chunks of this many voxels a side, which gives no H95 and no lesion metrics. By default
            only maps that would not fit in memory are.
        overwrite: Whether to replace earlier results in `out`.
    """
    label_codes = _checked_labels(labels)
    check_protocol(protocol, label_codes)
    pairs, dataset = pair_files(
        Path(predicted), Path(reference), label_file=label_file, split=split, only_predicted=only_predicted
    )
    ignored_code = dataset.ignored(ignore_label)
    check_ignore_label(ignored_code, label_codes)
    background = background_of(dataset.label_names) or BACKGROUND
    if protocol == "wmh" and background != BACKGROUND:
        raise ValueError(
            f"The background of {reference} is {as_label(background)}, but the wmh protocol needs it to be "
            f"{BACKGROUND}. Use the standard protocol."
        )
    if out is not None:
        _check_folder(Path(out), Path(reference), pairs, overwrite=overwrite)

    scorer = Scorer(
        labels=label_codes,
        background=background,
        ignore_label=ignored_code,
        protocol=protocol,
        axes=axes,
        tile=checked_tile(tile),
        progress=progress,
    )
    evaluation = score_pairs(scorer, pairs, dataset.classes, predicted, reference)
    if split is None:
        _warn_of_mixed_splits({name for name, _, _ in pairs}, dataset, reference)
    if out is not None:
        _write_results(Path(out), evaluation, pairs, dataset, scorer)
    return evaluation


def score_pairs(
    scorer: Scorer,
    pairs: Iterable[tuple[str, Path, Path]],
    classes: Sequence[int] | None,
    predicted: str | Path,
    reference: str | Path,
) -> Evaluation:
    """Score each pair, which is a case's name, its prediction and its reference, and summarise them all.

    `classes` are the data set's, if it declares any. `predicted` and `reference` name the two sides in messages.
    """
    cases, distance_unit, solid_values = _score_cases(scorer, pairs)
    present: set[int] = set()
    for case in cases.values():
        present.update(case.overlaps)

    interpolated = [label for label in present - solid_values if label in FRACTIONS]
    if interpolated:
        raise fractions_error(f"{predicted} or {reference}", as_label(min(interpolated)))
    has_background = scorer.background in present or scorer.background == scorer.ignore_label
    if classes is not None:
        _warn_of_undeclared_labels(present, classes, reference)
        present &= set(classes)
    elif scorer.labels is None and not has_background:
        _warn_of_no_background(scorer.background)
    else:
        _warn_of_other_numbering(cases.values(), scorer.background, predicted, reference)

    labels = _labels_to_report(present, scorer.background, scorer.labels, reference)
    rows = []
    for name, case in cases.items():
        for label in labels:
            rows.append({"case": name, "label": as_label(label), **asdict(case.of(label))})

    ignore_label = None
    if scorer.ignore_label is not None:
        ignore_label = as_label(scorer.ignore_label)
    summary = {
        "protocol": scorer.protocol,
        "ignore_label": ignore_label,
        "distance_unit": distance_unit,
        "scored_in_chunks": [name for name, case in cases.items() if case.has_only_counts],
        **summarize(list(cases.values()), labels, classes=present),
    }
    # Colours and fractions are scored under integer codes, and reported as the user knows them.
    for key in ("labels", "pooled_iou"):
        summary[key] = {str(as_label(int(code))): scores for code, scores in summary[key].items()}
    return Evaluation(rows, summary)


def _checked_labels(labels: Iterable[Label] | None) -> list[int] | None:
    """Return the labels' codes in ascending order, or None if every label is to be scored."""
    if labels is None:
        return None
    codes = set()
    if isinstance(labels, Iterable) and not isinstance(labels, str):
        codes = {as_code(label) for label in labels}
    if not codes:
        raise ValueError(
            f"The labels are {labels!r}; expected one or more in a list, such as [1, 2]. "
            "Leave them out to score every label."
        )
    return sorted(codes)


def _check_folder(folder: Path, reference: Path, pairs: Iterable[tuple[str, Path, Path]], *, overwrite: bool) -> None:
    inputs = [reference]
    for _, predicted_file, reference_file in pairs:
        inputs += [predicted_file, reference_file]
    outputs = [folder / name for name in (_TABLE_FILE, _SUMMARY_FILE, PAGE_FILE)]
    check_outputs(outputs, inputs=inputs, overwrite=overwrite)


def _write_results(
    folder: Path, evaluation: Evaluation, pairs: Iterable[tuple[str, Path, Path]], dataset: Dataset, scorer: Scorer
) -> None:
    rows = evaluation.rows
    summary = evaluation.summary
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PAGE_FILE).unlink(missing_ok=True)  # an earlier page would pass for that of the new tables
    write_csv(folder / _TABLE_FILE, rows, columns=COLUMNS)
    write_json(folder / _SUMMARY_FILE, summary)

    drawable_rows = [row for row in rows if row["case"] not in summary["scored_in_chunks"]]
    labels = list(dict.fromkeys(as_code(row["label"]) for row in rows))
    views = read_views(caption_example_cases(drawable_rows), pairs, dataset, scorer, labels)
    write_evaluation_page(folder / PAGE_FILE, rows, summary, dataset.label_names, views)


class _ScoredCases(NamedTuple):
    cases: dict[str, CaseScores]
    distance_unit: str
    solid_values: set[int]  # those that fill a region of some reference


def _score_cases(scorer: Scorer, pairs: Iterable[tuple[str, Path, Path]]) -> _ScoredCases:
    cases = {}
    first_file_by_unit: dict[str, Path] = {}
    solid_values: set[int] = set()
    for name, predicted, reference in pairs:
        scored = scorer(name, predicted, reference)
        cases[name] = scored.scores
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
    return _ScoredCases(cases, distance_unit, solid_values)


def _labels_to_report(
    present: set[int], background: int, requested: Collection[int] | None, reference: str | Path
) -> list[int]:
    foreground = sorted(present - {background})
    if requested is None:
        return foreground
    # Masks that are all background are a fair result; masks with only other labels suggest a slip.
    if foreground and present.isdisjoint(requested):
        raise ValueError(
            f"Neither {reference} nor its predictions hold any of the labels {listed(sorted(requested))}; "
            f"they hold {listed(foreground)}. Choose --labels from those, or leave it out."
        )
    return sorted(requested)


def _warn_of_mixed_splits(names: Collection[str], dataset: Dataset, reference: str | Path) -> None:
    test_cases = [case for case in dataset.test_cases if case.name in names]
    if 0 < len(test_cases) < len(names):
        warnings.warn(
            f"Only {len(test_cases)} of these {len(names)} cases are test cases of {reference}. If the model trained "
            "on the others, the means flatter it: add --split test.",
            stacklevel=3,
        )


def _warn_of_undeclared_labels(present: set[int], classes: Sequence[int], reference: str | Path) -> None:
    undeclared = sorted(present - set(classes))
    if undeclared:
        warnings.warn(
            f"The label maps hold {listed(undeclared)}, but the classes of {reference} are {list(classes)}, so those "
            "voxels count as errors. If the predictions number the classes differently, renumber them.",
            stacklevel=3,
        )


def _warn_of_no_background(background: int) -> None:
    warnings.warn(
        f"No mask holds {as_label(background)}, so every value is scored. If one is the background, it inflates the "
        "means: name the others with --labels.",
        stacklevel=3,
    )


def _warn_of_other_numbering(
    cases: Iterable[CaseScores], background: int, predicted: str | Path, reference: str | Path
) -> None:
    """Warn if the two sides share no foreground label.

    Masks of 0 and 1 against masks of 0 and 255 would otherwise pass for a model that finds nothing.
    """
    in_predictions: set[int] = set()
    in_references: set[int] = set()
    for case in cases:
        in_predictions.update(label for label, overlap in case.overlaps.items() if overlap.predicted)
        in_references.update(label for label, overlap in case.overlaps.items() if overlap.reference)

    # Whatever the data set calls its background, a model's own may be 0.
    for assumed_background in (background, BACKGROUND):
        predicted_labels = set(in_predictions)
        reference_labels = set(in_references)
        if assumed_background in in_references:
            predicted_labels.discard(assumed_background)
            reference_labels.discard(assumed_background)
        if predicted_labels and reference_labels and predicted_labels.isdisjoint(reference_labels):
            warnings.warn(
                f"{predicted} has the labels {listed(sorted(predicted_labels))} but {reference} has "
                f"{listed(sorted(reference_labels))}, so none can match. If they mean the same structures, give them "
                "the same values.",
                stacklevel=3,
            )
            return
