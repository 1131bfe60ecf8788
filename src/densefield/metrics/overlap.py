"""The metrics that need only voxel counts."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from densefield.images.label_codes import is_region, mask_of
from densefield.metrics.runs import find_runs


@dataclass(frozen=True)
class Overlap:
    """How many voxels carry a label in the prediction, in the reference and in both. Adding two pools them.

    A metric whose denominator is zero is None.
    """

    predicted: int = 0
    reference: int = 0
    shared: int = 0

    def __add__(self, other: "Overlap") -> "Overlap":
        return Overlap(self.predicted + other.predicted, self.reference + other.reference, self.shared + other.shared)

    @property
    def union(self) -> int:
        return self.predicted + self.reference - self.shared

    @property
    def is_missed(self) -> bool:
        """Whether the label is in the reference, and was not predicted anywhere."""
        return self.reference > 0 and self.predicted == 0

    @property
    def is_spurious(self) -> bool:
        """Whether the label was predicted, and is nowhere in the reference."""
        return self.predicted > 0 and self.reference == 0

    @property
    def dice(self) -> float | None:
        return _ratio(2 * self.shared, self.predicted + self.reference)

    @property
    def iou(self) -> float | None:
        return _ratio(self.shared, self.union)

    @property
    def recall(self) -> float | None:
        return _ratio(self.shared, self.reference)

    @property
    def avd(self) -> float | None:
        """The absolute volume difference, as a percentage of the reference's volume."""
        return _ratio(100 * abs(self.reference - self.predicted), self.reference)


def count_overlap(predicted: np.ndarray, reference: np.ndarray) -> dict[int, Overlap]:
    """Count the voxels of every label in either map, background included, in ascending order of label."""
    check_label_maps(predicted, reference)
    in_predicted: Counter[int] = Counter()
    in_reference: Counter[int] = Counter()
    in_both: Counter[int] = Counter()
    for runs in find_runs(predicted, reference):
        predicted_values, reference_values = runs.values
        agree = predicted_values == reference_values
        in_predicted.update(_voxels_by_label(predicted_values, runs.lengths))
        in_reference.update(_voxels_by_label(reference_values, runs.lengths))
        in_both.update(_voxels_by_label(reference_values[agree], runs.lengths[agree]))
    return {
        label: Overlap(in_predicted[label], in_reference[label], in_both[label])
        for label in sorted(in_predicted | in_reference)
    }


def count_with_regions(predicted: np.ndarray, reference: np.ndarray, labels: Iterable[int]) -> dict[int, Overlap]:
    """Return what `count_overlap` does, and also the overlap of each region among `labels`."""
    overlaps = count_overlap(predicted, reference)
    for region, masks in region_masks(predicted, reference, labels):
        overlaps[region] = count_overlap(*masks).get(1, Overlap())
    return overlaps


def region_masks(
    predicted: np.ndarray, reference: np.ndarray, labels: Iterable[int]
) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Yield each region among `labels`, with its two masks of 0 and 1."""
    for region in filter(is_region, labels):
        yield region, [mask_of(label_map, region).view(np.uint8) for label_map in (predicted, reference)]


def check_label_maps(predicted: np.ndarray, reference: np.ndarray) -> None:
    """Refuse arrays that are not two integer maps on one 2D or 3D grid."""
    if predicted.shape != reference.shape:
        raise ValueError(
            f"The prediction has shape {predicted.shape} but the reference has shape {reference.shape}. "
            "They must share a grid: resample the prediction first."
        )
    if reference.ndim not in (2, 3) or reference.size == 0:
        raise ValueError(
            f"The label maps have shape {reference.shape}; expected (y, x) or (z, y, x) with at least one "
            "voxel. Drop any batch or channel axis."
        )
    for role, labels in (("prediction", predicted), ("reference", reference)):
        if labels.dtype.kind not in "biu":
            raise ValueError(
                f"The {role} holds {labels.dtype} values; expected integer labels. "
                "Threshold probabilities or take their argmax first."
            )


def _voxels_by_label(values: np.ndarray, lengths: np.ndarray) -> dict[int, int]:
    labels, label_indices = np.unique(values, return_inverse=True)
    voxels = np.bincount(label_indices, weights=lengths).astype(np.int64)
    return dict(zip(labels.tolist(), voxels.tolist(), strict=True))


def _ratio(numerator: int, denominator: int) -> float | None:
    if denominator == 0:
        return None
    return numerator / denominator
