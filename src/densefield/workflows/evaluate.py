"""Score predicted label maps against their references."""

import operator
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from densefield.datasets import known_classes, pair_files
from densefield.images import Image, align, read_labels
from densefield.metrics import (
    BACKGROUND,
    CaseScores,
    Protocol,
    check_ignore_label,
    check_protocol,
    holds_more_values_than,
    score_case,
    summarize,
)
from densefield.reports.tables import write_csv, write_json
from densefield.workflows.outputs import check_outputs

COLUMNS = ("case", "label", "dice", "iou", "h95", "avd", "recall", "lesion_recall", "lesion_f1")
# Above the class counts of whole-body CT and scene data sets, below the grey levels of an 8-bit image.
MOST_LABELS = 200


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
    labels: Iterable[int] | None = None,
    ignore_label: int | None = None,
    protocol: Protocol = "standard",
    overwrite: bool = False,
) -> Evaluation:
    """Score a folder of predictions against a folder or a list of references, or one file against another.

    Args:
        predicted: The predicted label maps. Every reference needs one.
        reference: The true label maps, whose spacing gives H95 its unit, or a data set's list of cases.
        out: A folder for metrics.csv and summary.json. Without one nothing is written.
        labels: The labels to score. By default, every value but the background in any of the maps.
        ignore_label: Voxels with this value in the reference count in no metric.
        protocol: "wmh" follows the WMH Segmentation Challenge.
        overwrite: Whether to replace earlier results in `out`.
    """
    chosen = None if labels is None else _checked_labels(labels)
    check_protocol(protocol, chosen)
    check_ignore_label(ignore_label, chosen)
    pairs = pair_files(Path(predicted), Path(reference))
    classes, background = known_classes(Path(reference)) or (None, BACKGROUND)
    if protocol == "wmh" and background != BACKGROUND:
        raise ValueError(
            f"The background of {reference} is {background}, but the wmh protocol needs it to be {BACKGROUND}. "
            "Use the standard protocol."
        )
    outputs = [] if out is None else [Path(out) / "metrics.csv", Path(out) / "summary.json"]
    check_outputs(outputs, inputs=[path for _, *paths in pairs for path in paths], overwrite=overwrite)

    cases = []
    units: dict[str, Path] = {}
    for _, predicted_path, reference_path in pairs:
        case, unit = _score_files(
            predicted_path,
            reference_path,
            labels=chosen,
            background=background,
            ignore_label=ignore_label,
            protocol=protocol,
        )
        cases.append(case)
        # Many headers give a spacing but no unit, also in data sets whose other files state one.
        if unit is not None:
            units.setdefault(unit, reference_path)
            _check_one_unit(units)

    found = {label for case in cases for label in case.overlaps}
    if classes is not None:
        _warn_of_strays(found, classes, reference)
        found &= set(classes)
    elif chosen is None and background not in {*found, ignore_label}:
        _warn_of_no_background()
    else:
        _warn_of_other_numbering(cases, predicted, reference)
    scored = _labels_to_report(found, background, chosen, reference)
    rows = [
        {"case": name, "label": label, **asdict(case.of(label))}
        for (name, _, _), case in zip(pairs, cases, strict=True)
        for label in scored
    ]
    summary = {
        "protocol": protocol,
        "ignore_label": None if ignore_label is None else int(ignore_label),
        "distance_unit": next(iter(units), "unknown"),
        **summarize(cases, scored, classes=found),
    }
    if outputs:
        table_path, summary_path = outputs
        table_path.parent.mkdir(parents=True, exist_ok=True)
        write_csv(table_path, rows, columns=COLUMNS)
        write_json(summary_path, summary)
    return Evaluation(rows, summary)


def _checked_labels(labels: Iterable[int]) -> list[int]:
    try:
        values = sorted({operator.index(label) for label in labels})
    except TypeError:
        values = []
    if not values:
        raise ValueError(
            f"The labels are {labels!r}; expected one or more integers, such as [1, 2]. "
            "Leave them out to score every label."
        )
    return values


def _score_files(
    predicted: Path,
    reference: Path,
    *,
    labels: Sequence[int] | None,
    background: int,
    ignore_label: int | None,
    protocol: Protocol,
) -> tuple[CaseScores, str | None]:
    """One case's scores and the unit of its distances. Its voxels are freed on return."""
    truth, guess = _read_label_map(reference, labels), _read_label_map(predicted, labels)
    try:
        guess = align(guess, truth)
    except ValueError as error:
        raise ValueError(
            f"Cannot score {predicted} against {reference}: {error}\n"
            "Resample the prediction onto the reference's grid, or correct its header."
        ) from error
    scores = score_case(
        guess.data[0],
        truth.data[0],
        spacing=truth.spacing,
        labels=labels,
        background=background,
        ignore_label=ignore_label,
        protocol=protocol,
    )
    return scores, "voxel" if truth.spacing is None else truth.unit


def _read_label_map(path: Path, labels: Sequence[int] | None) -> Image:
    image = read_labels(path)
    if labels is None and holds_more_values_than(image.data[0], MOST_LABELS):
        raise ValueError(
            f"{path} holds more than {MOST_LABELS} different values, so it looks like an image and not a "
            "label map. Pass the segmentation instead. If these are labels, choose some with --labels."
        )
    return image


def _check_one_unit(units: dict[str, Path]) -> None:
    if len(units) > 1:
        (unit, path), (other_unit, other_path) = units.items()
        raise ValueError(
            f"The distance unit of {path} is {unit!r} but that of {other_path} is {other_unit!r}. "
            "A mean H95 needs one unit: correct the headers, or evaluate the two groups separately."
        )


def _warn_of_strays(found: set[int], classes: Sequence[int], reference: str | Path) -> None:
    if strays := sorted(found - set(classes)):
        warnings.warn(
            f"The label maps hold {strays}, but the classes of {reference} are {list(classes)}, so those voxels "
            "count as errors. If the predictions number the classes differently, renumber them.",
            stacklevel=3,
        )


def _warn_of_no_background() -> None:
    warnings.warn(
        f"No mask holds {BACKGROUND}, so every value is scored. If one is the background, it inflates the "
        "means: name the others with --labels.",
        stacklevel=3,
    )


def _warn_of_other_numbering(cases: Sequence[CaseScores], predicted: str | Path, reference: str | Path) -> None:
    """Masks of 0 and 1 against masks of 0 and 255 would otherwise pass for a model that finds nothing."""
    overlaps = [(label, counts) for case in cases for label, counts in case.overlaps.items() if label != BACKGROUND]
    guessed = {label for label, counts in overlaps if counts.predicted}
    true = {label for label, counts in overlaps if counts.reference}
    if guessed and true and guessed.isdisjoint(true):
        warnings.warn(
            f"{predicted} has the labels {sorted(guessed)} but {reference} has {sorted(true)}, so none can match. "
            "If they mean the same structures, give them the same values.",
            stacklevel=3,
        )


def _labels_to_report(found: set[int], background: int, chosen: list[int] | None, reference: str | Path) -> list[int]:
    foreground = sorted(found - {background})
    if chosen is None:
        return foreground
    # Masks that are all background are a fair result; masks with only other labels suggest a slip.
    if foreground and found.isdisjoint(chosen):
        raise ValueError(
            f"Neither {reference} nor its predictions hold any of the labels {chosen}; "
            f"they hold {foreground}. Choose --labels from those, or leave it out."
        )
    return chosen
