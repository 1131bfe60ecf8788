"""Every metric of every label of one case."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Literal, get_args

import numpy as np

from densefield.images.label_codes import is_region
from densefield.images.sparse_labels import Labelling
from densefield.metrics.components import lesion_scores
from densefield.metrics.overlap import Overlap, check_label_maps, count_overlap, region_masks
from densefield.metrics.runs import crop_label, find_boxes
from densefield.metrics.surfaces import surface_scores

Protocol = Literal["standard", "wmh"]

BACKGROUND = 0
WMH_OTHER_PATHOLOGY = 2
TOLERANCE_IN_VOXELS = 2


@dataclass(frozen=True)
class Scores:
    """The metrics of one label in one case. A metric is None where it is undefined.

    The defaults are the scores of a label that is in neither mask.
    """

    dice: float | None = None
    iou: float | None = None
    h95: float | None = None
    avd: float | None = None
    recall: float | None = None
    lesion_recall: float | None = 1.0
    lesion_precision: float | None = 1.0
    lesion_f1: float | None = 1.0
    surface_dice: float | None = None
    mean_surface_distance: float | None = None


METRICS = tuple(metric.name for metric in fields(Scores))
# A stored comparison may lack the others.
COMPARED_METRICS = ("dice", "iou", "h95", "avd", "recall", "lesion_recall", "lesion_precision", "lesion_f1")
_ALL_UNDEFINED = Scores(lesion_recall=None, lesion_precision=None, lesion_f1=None)


@dataclass(frozen=True)
class CaseScores:
    """The `scores` of the labels that were asked for, and the `overlaps` of all that occur, for pooling.

    A case that was scored in chunks `has_only_counts`: its H95 and lesion metrics are None. So has one whose
    `reference` is only strokes, and its overlaps are not those of whole structures. Regions share their voxels with
    labels, so their overlaps are kept apart. The reference does not say where the `undrawn` labels are.
    """

    scores: dict[int, Scores]
    overlaps: dict[int, Overlap]
    has_only_counts: bool = False
    reference: Labelling = "dense"
    region_overlaps: dict[int, Overlap] = field(default_factory=dict)
    undrawn: tuple[int, ...] = ()

    def overlap_of(self, label: int) -> Overlap:
        return self.overlaps.get(label) or self.region_overlaps.get(label, Overlap())

    def of(self, label: int) -> Scores:
        """Return a label's scores, even if it is in neither mask."""
        if label in self.overlaps or label in self.region_overlaps:
            return self.scores[label]
        if self.has_only_counts or label in self.undrawn:
            return _ALL_UNDEFINED
        return Scores()


def score_case(
    predicted: np.ndarray,
    reference: np.ndarray,
    *,
    spacing: Sequence[float] | None = None,
    labels: Collection[int] | None = None,
    background: int = BACKGROUND,
    ignore_label: int | None = None,
    protocol: Protocol = "standard",
    tolerance: float | None = None,
) -> CaseScores:
    """Score a predicted label map against its reference.

    Args:
        predicted: Integer labels, of shape `(y, x)` or `(z, y, x)`.
        reference: The true labels, of the same shape.
        spacing: The size of a voxel along each axis. Distances are in its unit, and in voxels without it.
        labels: The values to score. By default, all that occur but `background`.
        background: The value that is not scored by default.
        ignore_label: Voxels where the reference has this value are in no label's mask, like those outside the image.
        protocol: "wmh" follows the WMH challenge: label 2 is background, and boundaries are found within slices.
        tolerance: The surface Dice's, in the unit of `spacing`. By default, two voxels of the finest axis.

    Returns:
        The case's scores, whose `of(label)` has `dice`, `iou`, `recall`, `surface_dice`, `lesion_recall`,
        `lesion_precision` and `lesion_f1` from 0 to 1, the distances `h95` and `mean_surface_distance`, and the volume
        difference `avd` in percent. Each is None where it is undefined.

    >>> scores = score_case(np.array([[1, 1, 1, 0]]), np.array([[1, 0, 0, 0]]), spacing=(1, 0.5)).of(1)
    >>> scores.dice, scores.avd, scores.mean_surface_distance
    (0.5, 200.0, 0.375)
    """
    check_label_maps(predicted, reference)
    check_protocol(protocol, labels)
    check_ignore_label(ignore_label, labels)
    voxel_size = _checked_spacing(spacing, reference.ndim)
    check_tolerance(tolerance)
    if tolerance is None:
        tolerance = TOLERANCE_IN_VOXELS * voxel_size.min()
    predicted, reference = as_scored(predicted, reference, protocol, ignore_label)

    overlaps = count_overlap(predicted, reference)
    if ignore_label is not None:
        # The ignored label is no class. Predicting it where the reference has another label is a miss of that label.
        overlaps.pop(ignore_label, None)
    if labels is None:
        labels = {label for label in overlaps if label != background}

    boxes = find_boxes(predicted, reference)
    diagonal = math.hypot(*(voxel_size * reference.shape))
    scores = {}
    for label, overlap in overlaps.items():
        if label not in labels:
            continue
        crop = crop_label(predicted, reference, label, boxes[label])
        lesions = lesion_scores(crop.predicted, crop.reference)
        surfaces = surface_scores(crop, voxel_size, in_plane=protocol == "wmh", worst=diagonal, tolerance=tolerance)
        scores[label] = replace(
            _scores_from_counts(overlap),
            h95=surfaces.h95,
            surface_dice=surfaces.dice,
            mean_surface_distance=surfaces.mean_distance,
            lesion_recall=lesions.recall,
            lesion_precision=lesions.precision,
            lesion_f1=lesions.f1,
        )
    region_overlaps = {}
    for region, masks in region_masks(predicted, reference, labels):
        alone = score_case(*masks, spacing=spacing, labels=[1], protocol=protocol, tolerance=tolerance)
        scores[region] = alone.of(1)
        region_overlaps[region] = alone.overlap_of(1)
    return CaseScores(scores, overlaps, region_overlaps=region_overlaps)


def score_overlaps(overlaps: Mapping[int, Overlap], ignore_label: int | None) -> CaseScores:
    """Score a case from its voxel counts alone. They must be counted on the maps that `as_scored` returns."""
    labels = [label for label in sorted(overlaps) if label != ignore_label]
    scores = {label: _scores_from_counts(overlaps[label]) for label in labels}
    class_overlaps = {label: overlaps[label] for label in labels if not is_region(label)}
    region_overlaps = {label: overlaps[label] for label in labels if is_region(label)}
    return CaseScores(scores, class_overlaps, has_only_counts=True, region_overlaps=region_overlaps)


def against(case: CaseScores, reference: Labelling) -> CaseScores:
    """Note how the reference is labelled. Strokes show no boundary or volume, so those scores are dropped."""
    if reference != "strokes":
        return replace(case, reference=reference)
    scores = {label: replace(_scores_from_counts(case.overlap_of(label)), avd=None) for label in case.scores}
    return replace(case, scores=scores, has_only_counts=True, reference=reference)


def as_scored(
    predicted: np.ndarray, reference: np.ndarray, protocol: Protocol, ignore_label: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return both maps as the metrics see them, once the protocol and the ignored label have been applied."""
    original_reference = reference
    if protocol == "wmh":
        predicted, reference = _without_other_pathology(predicted, reference)
    if ignore_label is not None:
        is_ignored = original_reference == ignore_label
        # The value is copied from the reference, since the prediction's own type may be too small for it.
        predicted = np.where(is_ignored, original_reference, predicted)
        reference = np.where(is_ignored, original_reference, reference)
    return predicted, reference


def check_protocol(protocol: str, labels: Collection[int] | None) -> None:
    """Refuse an unknown protocol, or labels that it cannot score."""
    protocols = get_args(Protocol)
    if protocol not in protocols:
        choices = " or ".join(repr(name) for name in protocols)
        raise ValueError(f"There is no protocol {protocol!r}. Choose {choices}.")
    if protocol == "wmh" and labels is not None and WMH_OTHER_PATHOLOGY in labels:
        raise ValueError(
            f"The wmh protocol counts label {WMH_OTHER_PATHOLOGY} as background, so it cannot score it. "
            "Leave it out of --labels, or use the standard protocol."
        )


def check_ignore_label(ignore_label: int | None, labels: Collection[int] | None) -> None:
    """Refuse an ignore label that is not an integer, or that is also to be scored."""
    if ignore_label is None:
        return
    if not isinstance(ignore_label, int | np.integer):
        raise ValueError(f"The label to ignore is {ignore_label!r}; expected one integer, such as 255.")
    if labels is not None and ignore_label in labels:
        raise ValueError("A label is both to be scored and to be ignored. Drop it from --labels or --ignore-label.")


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise ValueError(f"The tolerance is {tolerance!r}; expected a distance of zero or more.")


def _checked_spacing(spacing: Sequence[float] | None, axes: int) -> np.ndarray:
    if spacing is None:
        return np.ones(axes)
    voxel_size = np.asarray(spacing, float)
    is_positive = np.isfinite(voxel_size) & (voxel_size > 0)
    if voxel_size.shape != (axes,) or not is_positive.all():
        raise ValueError(
            f"The spacing is {spacing}; expected {axes} positive numbers, slowest axis first. "
            "Leave it out to measure in voxels."
        )
    return voxel_size


def _without_other_pathology(predicted: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Set the "other pathology" to background, and with it whatever was predicted where the reference has it."""
    is_scored = reference != WMH_OTHER_PATHOLOGY
    predicted = predicted * (is_scored & (predicted != WMH_OTHER_PATHOLOGY))
    return predicted, reference * is_scored


def _scores_from_counts(overlap: Overlap) -> Scores:
    return replace(_ALL_UNDEFINED, dice=overlap.dice, iou=overlap.iou, avd=overlap.avd, recall=overlap.recall)
