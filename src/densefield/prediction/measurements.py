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


def case_measurements(name: str, grid: Image, sums: np.ndarray, confidence: Sequence[float]) -> CaseMeasurements:
    """`sums` are those of `sum_labels` for the foreground, and `confidence` starts with the background's."""
    labels = []
    for (components, voxels, *totals), label_confidence in zip(sums.tolist(), confidence[1:], strict=True):
        means = [total / voxels for total in totals if voxels]
        labels.append(
            LabelMeasurements(
                voxels=int(voxels), components=int(components), intensities=means, confidence=label_confidence
            )
        )
    return CaseMeasurements(case=name, axes=grid.data.ndim - 1, voxel=voxel_measure(grid), labels=labels)


def trust_of(cases: Sequence[CaseMeasurements]) -> list[float]:
    """Each case's mean confidence in the labels that it has, and in those that most of the others have.

    A label counts for less where it is smaller than its median, since a model is often sure of what it has missed.
    So a missing organ counts against a case, but a rare kind of lesion does not.
    """
    sizes = np.array([[label["voxels"] * (case["voxel"] or 1) for label in case["labels"]] for case in cases], float)
    confidence = np.array([[label["confidence"] for label in case["labels"]] for case in cases])
    usual = np.empty_like(sizes)
    units = np.array([0 if case["voxel"] is None else case["axes"] for case in cases])  # counts, areas or volumes
    for unit in np.unique(units):
        usual[units == unit] = np.median(sizes[units == unit], axis=0)
    # This is the best Dice that a label of this size could have against one of the usual size.
    fullness = np.divide(2 * sizes, sizes + usual, out=np.ones_like(sizes), where=sizes < usual)
    counts = (sizes > 0) | (usual > 0)
    counts[~counts.any(1)] = True
    return np.mean(confidence * np.sqrt(fullness), axis=1, where=counts).tolist()
