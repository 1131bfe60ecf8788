"""Score predicted label maps against their references."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from densefield.datasets.cases import Dataset, background_of
from densefield.datasets.references import pair_files
from densefield.datasets.splits import Part
from densefield.evaluation.report import read_views, telling_cases, write_evaluation_page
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


class MixedUnitsError(ValueError):
    """The references' distances cannot be averaged."""


@dataclass(frozen=True)
class Evaluation:
    """`rows` are those of metrics.csv, with `lesion_precision` added; `summary` is summary.json."""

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
    chosen = None if labels is None else _checked_labels(labels)
    check_protocol(protocol, chosen)
    pairs, dataset = pair_files(
        Path(predicted), Path(reference), label_file=label_file, split=split, only_predicted=only_predicted
    )
    ignored = dataset.ignored(ignore_label)
    check_ignore_label(ignored, chosen)
    background = background_of(dataset.label_names) or BACKGROUND
    if protocol == "wmh" and background != BACKGROUND:
        raise ValueError(
            f"The background of {reference} is {as_label(background)}, but the wmh protocol needs it to be "
            f"{BACKGROUND}. Use the standard protocol."
        )
    outputs = [] if out is None else [Path(out) / name for name in ("metrics.csv", "summary.json", PAGE_FILE)]
    check_outputs(
        outputs, inputs=[Path(reference)] + [path for _, *paths in pairs for path in paths], overwrite=overwrite
    )

    score = Scorer(
        labels=chosen,
        background=background,
        ignore_label=ignored,
        protocol=protocol,
        axes=axes,
        tile=checked_tile(tile),
        progress=progress,
    )
    evaluation = score_pairs(score, pairs, dataset.classes, predicted, reference)
    rows, summary = evaluation.rows, evaluation.summary
    if split is None:
        _warn_of_mixed_splits({name for name, *_ in pairs}, dataset, reference)
    if outputs:
        table_path, summary_path, page_path = outputs
        table_path.parent.mkdir(parents=True, exist_ok=True)
        page_path.unlink(missing_ok=True)  # an earlier one would pass for that of the new tables
        write_csv(table_path, rows, columns=COLUMNS)
        write_json(summary_path, summary)
        captions = telling_cases([row for row in rows if row["case"] not in summary["scored_in_chunks"]])
        views = read_views(captions, pairs, dataset, score, list(dict.fromkeys(as_code(row["label"]) for row in rows)))
        write_evaluation_page(page_path, rows, summary, dataset.label_names, views)
    return evaluation


def score_pairs(
    score: Scorer,
    pairs: Iterable[tuple[str, Path, Path]],
    classes: Sequence[int] | None,
    predicted: str | Path,
    reference: str | Path,
) -> Evaluation:
    """Each pair is a name, a prediction and its reference. The last two arguments name those sides in messages."""
    chosen, background, ignored = score.labels, score.background, score.ignore_label
    cases, unit, solid = _score_all(score, pairs)
    found = {label for case in cases.values() for label in case.overlaps}
    if blends := [label for label in found - solid if label in FRACTIONS]:
        raise fractions_error(f"{predicted} or {reference}", as_label(min(blends)))
    if classes is not None:
        _warn_of_strays(found, classes, reference)
        found &= set(classes)
    elif chosen is None and background not in {*found, ignored}:
        _warn_of_no_background(background)
    else:
        _warn_of_other_numbering(cases.values(), background, predicted, reference)
    scored = _labels_to_report(found, background, chosen, reference)
    rows = [
        {"case": name, "label": as_label(label), **asdict(case.of(label))}
        for name, case in cases.items()
        for label in scored
    ]
    summary = {
        "protocol": score.protocol,
        "ignore_label": None if ignored is None else as_label(ignored),
        "distance_unit": unit,
        "scored_in_chunks": [name for name, case in cases.items() if case.has_only_counts],
        **summarize(list(cases.values()), scored, classes=found),
    }
    for key in ("labels", "pooled_iou"):
        summary[key] = {str(as_label(int(code))): scores for code, scores in summary[key].items()}
    return Evaluation(rows, summary)


def _checked_labels(labels: Iterable[Label]) -> list[int]:
    values = sorted(set(map(as_code, labels))) if isinstance(labels, Iterable) and not isinstance(labels, str) else []
    if not values:
        raise ValueError(
            f"The labels are {labels!r}; expected one or more in a list, such as [1, 2]. "
            "Leave them out to score every label."
        )
    return values


def _score_all(score: Scorer, pairs: Iterable[tuple[str, Path, Path]]) -> tuple[dict[str, CaseScores], str, set[int]]:
    """Each case's scores, the unit of their distances, and the references' values that fill a region."""
    cases = {}
    units: dict[str, Path] = {}
    solid: set[int] = set()
    for name, predicted, reference in pairs:
        case = score(name, predicted, reference)
        cases[name] = case.scores
        solid |= case.solid
        if case.distance_unit is not None:
            units.setdefault(case.distance_unit, reference)
        if len(units) > 1 and not score.tile:  # chunks give no distances
            (unit, path), (other_unit, other_path) = units.items()
            raise MixedUnitsError(
                f"The distance unit of {path} is {unit!r} but that of {other_path} is {other_unit!r}. "
                "A mean H95 needs one unit: correct the headers, or evaluate the two groups separately."
            )
    return cases, next(iter(units)) if len(units) == 1 else "unknown", solid


def _warn_of_mixed_splits(scored: Collection[str], dataset: Dataset, reference: str | Path) -> None:
    tests = sum(case.name in scored for case in dataset.test_cases)
    if 0 < tests < len(scored):
        warnings.warn(
            f"Only {tests} of these {len(scored)} cases are test cases of {reference}. If the model trained on the "
            "others, the means flatter it: add --split test.",
            stacklevel=3,
        )


def _warn_of_strays(found: set[int], classes: Sequence[int], reference: str | Path) -> None:
    if strays := sorted(found - set(classes)):
        warnings.warn(
            f"The label maps hold {listed(strays)}, but the classes of {reference} are {list(classes)}, so those "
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
    """Masks of 0 and 1 against masks of 0 and 255 would otherwise pass for a model that finds nothing."""
    overlaps = [(label, counts) for case in cases for label, counts in case.overlaps.items()]
    in_predictions = {label for label, counts in overlaps if counts.predicted}
    in_references = {label for label, counts in overlaps if counts.reference}
    # Whatever the data set calls its background, a model's own may be 0.
    for assumed in (background, BACKGROUND):
        guessed, true = in_predictions - (in_references & {assumed}), in_references - {assumed}
        if guessed and true and guessed.isdisjoint(true):
            warnings.warn(
                f"{predicted} has the labels {listed(sorted(guessed))} but {reference} has {listed(sorted(true))}, "
                "so none can match. If they mean the same structures, give them the same values.",
                stacklevel=3,
            )
            return


def _labels_to_report(
    found: set[int], background: int, chosen: Collection[int] | None, reference: str | Path
) -> list[int]:
    foreground = sorted(found - {background})
    if chosen is None:
        return foreground
    # Masks that are all background are a fair result; masks with only other labels suggest a slip.
    if foreground and found.isdisjoint(chosen):
        raise ValueError(
            f"Neither {reference} nor its predictions hold any of the labels {listed(sorted(chosen))}; "
            f"they hold {listed(foreground)}. Choose --labels from those, or leave it out."
        )
    return sorted(chosen)
