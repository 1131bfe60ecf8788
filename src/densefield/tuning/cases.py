"""The labelled cases of a search: read them, and number their labels alike."""

import warnings
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from densefield.datasets.loading import naming_case
from densefield.images.guards import require_memory
from densefield.images.image import RGB
from densefield.images.label_codes import as_code, listed, members_of
from densefield.images.prediction import as_label_values
from densefield.metrics.case import BACKGROUND, WMH_OTHER_PATHOLOGY
from densefield.metrics.runs import holds_more_values_than
from densefield.preprocessing.resampling import most_likely
from densefield.refinement.axes import MOST_CLASSES
from densefield.refinement.cases import open_upright
from densefield.refinement.inputs import PredictedCase, is_oriented
from densefield.refinement.options import Kind, RefineSettings
from densefield.refinement.refiner import Refiner
from densefield.refinement.unary import logit
from densefield.tuning.options import SearchOptions

# Anatomy is roughly symmetric, so a poor model's mirror image can be a little ahead by chance.
_LEAST_MIRRORED_FACTOR = 1.5
_LEAST_MIRRORED_GAIN = 0.1
_SURELY_MIRRORED_DICE = 0.5  # below this, the mirror image is a poor prediction too


@dataclass(frozen=True)
class LabelledCase:
    name: str
    refiner: Refiner
    truth: np.ndarray
    label_values: tuple[int, ...]  # the label that each of the prediction's classes stands for
    subject: str | None = None
    is_placed: bool = False  # whether its file states directions
    knows_labels: bool = False  # whether the user or its file gave `label_values`, which otherwise just count

    def labels(self, logits: np.ndarray) -> np.ndarray:
        return as_label_values(most_likely(logits), self.label_values)

    def thresholded(self, threshold: float, current: float) -> np.ndarray:
        """The logits with no CRF, moved from being undecided at the probability `current` to `threshold`."""
        logits = self.refiner.unary.logits.copy()
        logits[0] += logit(threshold) - logit(current)
        return logits

    def checksum(self) -> int:
        return zlib.crc32(self.truth.data, self.refiner.checksum())


def load_cases(
    files: Iterable[PredictedCase],
    kind: Kind,
    settings: RefineSettings,
    spacing: Sequence[float] | None,
    device: str,
) -> list[LabelledCase]:
    """Read all the cases into memory, and check that one set of settings can serve them."""
    cases: list[LabelledCase] = []
    grey_photos = []
    for file in files:
        with naming_case(file.name):
            upright = open_upright(file, kind, spacing)
            if upright.strides and not file.images:
                raise ValueError(
                    f"{file.prediction} is coarser than its labels. Give the images, to whose edges the CRF draws it."
                )
            refiner = upright.refiner(kind, settings, device)
        truth = upright.labels
        assert truth is not None
        if holds_more_values_than(truth, MOST_CLASSES):
            raise ValueError(f"{file.label} holds over {MOST_CLASSES} different values, so it is not a label map.")
        label_values = refiner.unary.label_values
        case = LabelledCase(
            file.name,
            refiner,
            truth,
            label_values,
            subject=file.subject,
            is_placed=is_oriented(upright.stored),
            knows_labels=bool(settings.label_values or upright.stored.label_values),
        )
        cases.append(case)
        if upright.is_grey_photo:
            grey_photos.append(refiner)
        shapes = [case.truth.shape for case in cases]
        bytes_a_voxel = bytes_held(len(label_values), len(refiner.scales))
        require_memory(shapes, bytes_a_voxel, f"Holding {len(cases)} cases", "Tune on fewer.")

    if any(len(case.refiner.scales) == len(RGB) for case in cases):
        for refiner in grey_photos:
            refiner.turn_to_colour()
    _check_alike(cases, kind)
    return cases


def bytes_held(classes: int, channels: int) -> int:
    """The memory that each voxel of a case takes throughout a search."""
    return 8 * classes + 4 * channels + 1


def _check_alike(cases: Sequence[LabelledCase], kind: Kind) -> None:
    for case in cases:
        description = _describe(case, kind)
        expected = _describe(cases[0], kind)
        if description != expected:
            raise ValueError(f"case {case.name} is {description}, but {cases[0].name} is {expected}. Tune them apart.")


def _describe(case: LabelledCase, kind: Kind) -> str:
    channels = f"{len(case.refiner.scales)} image channel(s)"
    if kind == "labels":  # a label map need not hold every label
        return f"{case.truth.ndim}D with {channels}"
    return f"{case.truth.ndim}D with {len(case.label_values)} classes, for {listed(case.label_values)}, and {channels}"


def ignored_code(options: SearchOptions) -> int | None:
    if options.ignore_label is None:
        return None
    return as_code(options.ignore_label)


def numbered_alike(
    cases: Sequence[LabelledCase], kind: Kind, options: SearchOptions
) -> tuple[list[LabelledCase], tuple[int, ...]]:
    """Give the predictions' classes the references' label values. Returns the cases, and every such value."""
    unscored = {ignored_code(options)}
    if options.protocol == "wmh":
        unscored.add(WMH_OTHER_PATHOLOGY)
    true_values: set[int] = set()
    predicted_values: set[int] = set()
    for case in cases:
        true_values.update(np.unique(case.truth).tolist())
        predicted_values.update(case.label_values)
    true_values -= unscored
    if true_values <= {BACKGROUND}:
        raise ValueError("The reference labels hold nothing but background, so no setting can be scored against them.")

    knows_labels = all(case.knows_labels for case in cases)
    if kind == "labels":
        shared_foreground = (true_values & predicted_values) - {BACKGROUND}
        matches = bool(shared_foreground) or predicted_values == {BACKGROUND}
    else:
        matches = true_values <= predicted_values
        has_label_for_each_class = len(true_values) == len(predicted_values) and min(true_values) == BACKGROUND
        if not matches and not knows_labels and has_label_for_each_class:  # such as 0 and 255
            cases = [replace(case, label_values=tuple(sorted(true_values))) for case in cases]
            predicted_values = true_values
            matches = True
    # References that count from 1 would otherwise pass, each matched with the class after its own.
    is_shifted = BACKGROUND in predicted_values - true_values - unscored and not knows_labels
    if is_shifted or not matches:
        advice = "Renumber them" if kind == "labels" else "List the label of each channel as label_values"
        raise ValueError(
            f"The reference labels hold {listed(sorted(true_values))}, but the predictions stand for "
            f"{listed(sorted(predicted_values))}. {advice}. A value that marks unlabelled voxels is the ignore_label."
        )
    return list(cases), tuple(sorted((true_values | predicted_values) - unscored))


def scored_labels(classes: Sequence[int], options: SearchOptions) -> tuple[int, ...]:
    """The labels that the user named or else all but the background."""
    if not options.score_labels:
        return tuple(sorted(set(classes) - {BACKGROUND}))
    named = {as_code(label) for label in options.score_labels}
    missing = sorted(label for label in named if set(classes).isdisjoint(members_of(label)))
    if missing:
        raise ValueError(
            f"score_labels names {listed(missing)}, but the labels that can be scored are {listed(classes)}."
        )
    return tuple(sorted(named))


def check_not_mirrored(cases: Sequence[LabelledCase]) -> None:
    """Refuse predictions that were saved the other way round than their labels, which would spoil every score."""
    overlaps: Counter[tuple[int, ...]] = Counter()  # for each set of flipped axes
    foreground_voxels = 1
    for case in cases:
        predicted = most_likely(case.refiner.unary.logits) > 0
        true = np.isin(case.truth, case.label_values[1:])
        foreground_voxels += int(np.count_nonzero(predicted) + np.count_nonzero(true))
        for count in range(true.ndim + 1):
            for axes in combinations(range(true.ndim), count):
                overlaps[axes] += int(np.count_nonzero(np.flip(predicted, axes) & true))
    dice = 2 * overlaps[()] / foreground_voxels
    best_dice = 2 * max(overlaps.values()) / foreground_voxels
    if best_dice <= max(_LEAST_MIRRORED_FACTOR * dice, dice + _LEAST_MIRRORED_GAIN):
        return
    message = (
        f"The predictions' foreground has Dice {dice:.2f}, but {best_dice:.2f} when mirrored. If they were "
        "reoriented, undo that or save them with their geometry, as NIfTI: otherwise this search means nothing."
    )
    if best_dice > _SURELY_MIRRORED_DICE:
        raise ValueError(message)
    warnings.warn(message, stacklevel=3)
