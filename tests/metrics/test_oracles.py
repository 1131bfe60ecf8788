"""The cropped, run-length metrics against MONAI and against whole-image SciPy."""

import warnings

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist

from densefield.metrics import runs, score_case
from densefield.metrics.overlap import count_overlap
from densefield.metrics.runs import crop_label, find_boxes

GRIDS = [((37, 45), (0.7, 1.3)), ((11, 24, 29), (3.0, 0.9, 0.6))]


@pytest.fixture(autouse=True)
def several_slabs(monkeypatch):
    monkeypatch.setattr(runs, "SLAB_VOXELS", 200)


def blobs(shape, seed):
    """Two similar maps: label 1 is large and meets the edges, 2 is in islands, 3 is a few stray voxels."""
    random = np.random.default_rng(seed)
    common = random.normal(size=shape)
    maps = []
    for _ in range(2):
        field = ndimage.gaussian_filter(common + 0.5 * random.normal(size=shape), 2)
        labels = np.digitize(field, np.quantile(field, (0.6, 0.97))).astype(np.uint8)
        labels.flat[random.integers(labels.size, size=3)] = 3
        maps.append(labels)
    return maps


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("shape", "spacing"), GRIDS)
def test_dice_iou_and_h95_match_monai(shape, spacing, seed):
    predicted, reference = blobs(shape, seed)
    with warnings.catch_warnings(action="ignore"):  # MONAI calls its own deprecated options
        import torch
        from monai import metrics

        pair = [
            torch.tensor(np.stack([labels == label for label in (1, 2, 3)]))[None] for labels in (predicted, reference)
        ]
        expected = {
            "dice": metrics.compute_dice(*pair),
            "iou": metrics.compute_iou(*pair),
            "h95": metrics.compute_hausdorff_distance(
                *pair, include_background=True, percentile=95, spacing=list(spacing)
            ),
        }
    case = score_case(predicted, reference, spacing=spacing)
    for metric, values in expected.items():
        ours = [getattr(case.of(label), metric) for label in (1, 2, 3)]
        assert ours == pytest.approx(values[0].tolist(), rel=1e-5), metric


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("shape", "spacing"), GRIDS)
def test_wmh_h95_matches_an_in_plane_erosion_of_the_whole_image(shape, spacing, seed):
    predicted, reference = blobs(shape, seed)
    square = np.ones((1, 3, 3)[-len(shape) :], bool)
    case = score_case(predicted, reference, spacing=spacing, protocol="wmh")
    for label in (1, 3):
        masks = [(labels == label) & (reference != 2) for labels in (predicted, reference)]
        edges = [mask & ~ndimage.binary_erosion(mask, square, border_value=1) for mask in masks]
        distances = cdist(*(np.argwhere(edge) * spacing for edge in edges))
        expected = max(np.percentile(distances.min(axis), 95) for axis in (0, 1))
        assert case.of(label).h95 == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", [shape for shape, _ in GRIDS])
def test_cropping_neither_joins_nor_splits_lesions(shape, seed):
    def fraction_hit(mask, other):
        lesions, count = ndimage.label(mask, np.ones((3,) * mask.ndim))
        return np.mean([other[lesions == lesion].any() for lesion in range(1, count + 1)])

    predicted, reference = blobs(shape, seed)
    for label, scores in score_case(predicted, reference).scores.items():
        assert scores.lesion_recall == pytest.approx(fraction_hit(reference == label, predicted == label))
        assert scores.lesion_precision == pytest.approx(fraction_hit(predicted == label, reference == label))


def test_counts_are_right_for_flipped_and_transposed_views():
    predicted, reference = (labels[::-1].T for labels in blobs((9, 14, 17), 0))
    counts = {
        label: (overlap.predicted, overlap.reference, overlap.shared)
        for label, overlap in count_overlap(predicted, reference).items()
    }
    masks = {label: (predicted == label, reference == label) for label in range(4)}
    assert counts == {label: (a.sum(), b.sum(), (a & b).sum()) for label, (a, b) in masks.items()}


def test_a_stray_voxel_does_not_make_the_crop_fill_the_image():
    reference = np.zeros((40, 40, 40), np.uint8)
    reference[2:5, 2:5, 2:5] = 1
    predicted = reference.copy()
    predicted[-1, -1, -1] = 1
    crop = crop_label(predicted, reference, 1, find_boxes(predicted, reference)[1])
    assert crop.predicted.shape == (7, 7, 7)
    assert crop.planes[0].tolist() == [1, 2, 3, 4, 5, 38, 39]
