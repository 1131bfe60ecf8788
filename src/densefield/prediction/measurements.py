"""What is measured on each predicted label, and how far a case can be trusted."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from densefield.images.image import Image
from densefield.images.label_codes import is_region, mask_of
from densefield.images.sizes import voxel_measure
from densefield.metrics.components import count_components
from densefield.metrics.runs import find_boxes

NOTE = "measurements"  # their key in the ledger


class LabelMeasurements(TypedDict):
    voxels: int
    components: int
    intensities: list[float]  # the mean of each channel, unless there are no voxels
    confidence: float


class CaseMeasurements(TypedDict):
    """It is kept as JSON in the folder's ledger, so that the table also covers the cases of earlier commands."""

    case: str
    axes: int
    voxel: float | None  # in mm³ or mm²
    labels: list[LabelMeasurements]  # in the model's order, without the background


def sum_labels(labels: np.ndarray, image: np.ndarray, values: Sequence[int]) -> np.ndarray:
    """For each value in (*S) `labels`: its components, its voxels, and each channel's sum. The image is (C, *S)."""
    boxes = find_boxes(labels)
    sums = np.zeros((len(values), 2 + len(image)))
    for row, value in zip(sums, values, strict=True):
        if value in boxes or is_region(value):
            box = boxes.get(value, ...)
            mask = mask_of(labels[box], value)
            row[:2] = count_components(mask), np.count_nonzero(mask)
            row[2:] = [channel[box][mask].sum(dtype=float) for channel in image]
    return sums


def case_measurements(name: str, grid: Image, sums: np.ndarray, possible_voxels: Sequence[int]) -> CaseMeasurements:
    """`sums` are those of `sum_labels` for the foreground, and `possible_voxels` starts with the background's."""
    labels = []
    for (components, voxels, *totals), possible in zip(sums.tolist(), possible_voxels[1:], strict=True):
        label = LabelMeasurements(
            voxels=int(voxels),
            components=int(components),
            intensities=[total / voxels for total in totals if voxels],
            confidence=confidence(int(voxels), possible),
        )
        labels.append(label)
    return CaseMeasurements(case=name, axes=grid.data.ndim - 1, voxel=voxel_measure(grid), labels=labels)


def confidence(voxels: int, possible_voxels: int) -> float:
    """The Dice of a label against the voxels at which the model finds it possible, which include the label's own.

    Networks are too sure of themselves for the soft Dice of their probabilities, which hardly moves as a scan is
    degraded. What post-processing has removed counts as possible, as it shows that the model was misled.
    """
    if voxels >= possible_voxels:
        return 1.0
    return 2 * voxels / (voxels + possible_voxels)


def trust_of(cases: Sequence[CaseMeasurements]) -> list[float]:
    """Each case's mean confidence in the labels that it has, and 0 for a missing one that most of the others have.

    So a missing organ counts against a case however sure the model is, but a rare kind of lesion does not.
    """
    is_found = np.array([[label["voxels"] > 0 for label in case["labels"]] for case in cases])
    scores = np.array([[label["confidence"] for label in case["labels"]] for case in cases], float)
    is_usual = is_found.mean(axis=0) >= 0.5
    scores[is_usual & ~is_found] = 0
    is_counted = is_found | is_usual
    is_counted[~is_counted.any(axis=1)] = True  # an empty case is trusted as far as its labels were ruled out
    return np.mean(scores, axis=1, where=is_counted).tolist()
