"""Every metric of every label of one case."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal, get_args

import numpy as np

from densefield.metrics.components import lesion_scores
from densefield.metrics.hausdorff import hausdorff95
from densefield.metrics.overlap import Overlap, check_label_maps, count_overlap
from densefield.metrics.runs import crop_label, find_boxes

Protocol = Literal["standard", "wmh"]

BACKGROUND = 0
WMH_OTHER_PATHOLOGY = 2


@dataclass(frozen=True)
class Scores:
    """One label in one case; None is undefined. The defaults are those of a label in neither mask."""

    dice: float | None = None
    iou: float | None = None
    h95: float | None = None
    avd: float | None = None
    recall: float | None = None
    lesion_recall: float | None = 1.0
    lesion_precision: float | None = 1.0
    lesion_f1: float | None = 1.0


_UNSEEN = Scores(lesion_recall=None, lesion_precision=None, lesion_f1=None)
METRICS = tuple(field.name for field in fields(Scores))


@dataclass(frozen=True)
class CaseScores:
    """The `scores` of the labels asked for, and the `overlaps` of all that occur, for pooling.

    A case that was scored in chunks `has_only_counts`: its H95 and lesion metrics are None.
    """

    scores: dict[int, Scores]
    overlaps: dict[int, Overlap]
    has_only_counts: bool = False

    def of(self, label: int) -> Scores:
        """A label's scores, also where it is in neither mask."""
        return self.scores[label] if label in self.overlaps else _UNSEEN if self.has_only_counts else Scores()


def score_case(
    predicted: np.ndarray,
    reference: np.ndarray,
    *,
    spacing: Sequence[float] | None = None,
    labels: Collection[int] | None = None,
    background: int = BACKGROUND,
    ignore_label: int | None = None,
    protocol: Protocol = "standard",
) -> CaseScores:
    """Score two integer label maps of shape (y, x) or (z, y, x).

    `labels` defaults to every value but `background`. H95 is in the units of `spacing`, and in voxels without one.
    Voxels where the reference is `ignore_label` are in no label's mask, like those outside the image.

    >>> score_case(np.array([[1, 1, 1, 0]]), np.array([[1, 0, 0, 0]])).of(1).dice
    0.5
    """
    check_label_maps(predicted, reference)
    check_protocol(protocol, labels)
    check_ignore_label(ignore_label, labels)
    steps = _checked_spacing(spacing, reference.ndim)
    predicted, reference = as_scored(predicted, reference, protocol, ignore_label)

    # The ignored label is no class. Predicted where the reference has another, it is a miss of that one.
    overlaps = {label: counts for label, counts in count_overlap(predicted, reference).items() if label != ignore_label}
    boxes = find_boxes(predicted, reference)
    diagonal = math.hypot(*(steps * reference.shape))
    scores = {}
    for label, overlap in overlaps.items():
        if (label == background) if labels is None else (label not in labels):
            continue
        crop = crop_label(predicted, reference, label, boxes[label])
        lesion_recall, lesion_precision, lesion_f1 = lesion_scores(crop.predicted, crop.reference)
        scores[label] = replace(
            _from_counts(overlap),
            h95=hausdorff95(crop, steps, in_plane=protocol == "wmh", worst=diagonal),
            lesion_recall=lesion_recall,
            lesion_precision=lesion_precision,
            lesion_f1=lesion_f1,
        )
    return CaseScores(scores, overlaps)


def score_overlaps(overlaps: Mapping[int, Overlap], ignore_label: int | None) -> CaseScores:
    """From the counts alone, of maps that have been through `as_scored`."""
    counted = {label: overlaps[label] for label in sorted(overlaps) if label != ignore_label}
    return CaseScores({label: _from_counts(one) for label, one in counted.items()}, counted, has_only_counts=True)


def _from_counts(overlap: Overlap) -> Scores:
    return replace(_UNSEEN, dice=overlap.dice, iou=overlap.iou, avd=overlap.avd, recall=overlap.recall)


def check_protocol(protocol: str, labels: Collection[int] | None) -> None:
    """Refuse an unknown protocol, or labels that it cannot score."""
    if protocol not in (known := get_args(Protocol)):
        raise ValueError(f"There is no protocol {protocol!r}. Choose {' or '.join(map(repr, known))}.")
    if protocol == "wmh" and labels is not None and WMH_OTHER_PATHOLOGY in labels:
        raise ValueError(
            f"The wmh protocol counts label {WMH_OTHER_PATHOLOGY} as background, so it cannot score it. "
            "Leave it out of --labels, or use the standard protocol."
        )


def check_ignore_label(ignore_label: int | None, labels: Collection[int] | None) -> None:
    """Refuse to ignore what is no label, or one that is to be scored."""
    if ignore_label is None:
        return
    if not isinstance(ignore_label, int | np.integer):
        raise ValueError(f"The label to ignore is {ignore_label!r}; expected one integer, such as 255.")
    if labels is not None and ignore_label in labels:
        raise ValueError("A label is both to be scored and to be ignored. Drop it from --labels or --ignore-label.")


def _checked_spacing(spacing: Sequence[float] | None, axes: int) -> np.ndarray:
    steps = np.ones(axes) if spacing is None else np.asarray(spacing, float)
    if steps.shape != (axes,) or not (np.isfinite(steps) & (steps > 0)).all():
        raise ValueError(
            f"The spacing is {spacing}; expected {axes} positive numbers, slowest axis first. "
            "Leave it out to measure in voxels."
        )
    return steps


def as_scored(
    predicted: np.ndarray, reference: np.ndarray, protocol: Protocol, ignore_label: int | None
) -> tuple[np.ndarray, np.ndarray]:
    guess, truth = _without_other_pathology(predicted, reference) if protocol == "wmh" else (predicted, reference)
    if ignore_label is None:
        return guess, truth
    ignored = reference == ignore_label
    # Copied from the reference: the prediction's own type may be too small for the value.
    return np.where(ignored, reference, guess), np.where(ignored, reference, truth)


def _without_other_pathology(predicted: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scored = reference != WMH_OTHER_PATHOLOGY
    return predicted * (scored & (predicted != WMH_OTHER_PATHOLOGY)), reference * scored
