"""Telling strokes, painted slices and thin structures apart."""

import numpy as np
import pytest
from scipy import ndimage
from small_scans import save
from sparse_scans import UNLABELLED, disc, strokes_of, write_cases

import densefield
from densefield.images.sparse_labels import labelling_of, without_empty_slices


def errors_of(folder, pairs, suffix=".png", **options):
    for number, (image, labels) in enumerate(pairs):
        save(folder / f"images/{number}{suffix}", image)
        save(folder / f"masks/{number}{suffix}", labels)
    return " ".join(problem.text for problem in densefield.check(folder, progress=False, **options).errors)


def only(mask, kept, rest=0):
    labels = np.full_like(mask, rest)
    labels[kept] = mask[kept]
    return labels


def test_each_way_of_labelling_is_recognised():
    _, mask = disc(0, (20, 48, 48))
    crossed = only(mask, np.s_[10], UNLABELLED)
    crossed[:, 24] = mask[:, 24]
    kinds = {
        "dense": [mask, only(mask, np.s_[:15], UNLABELLED)],
        "slices": [only(mask, np.s_[::5], UNLABELLED), only(mask, np.s_[:, 24], UNLABELLED), crossed],
        "strokes": [strokes_of(mask), strokes_of(mask[0]), strokes_of(mask[:1]), strokes_of(0 * mask)],
        "none": [0 * mask + UNLABELLED],
    }
    for kind, maps in kinds.items():
        assert [labelling_of(labels, UNLABELLED) for labels in maps] == [kind] * len(maps)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_empty_slices_are_found_along_any_axis(axis):
    _, mask = disc(0, (20, 48, 48))
    marked = without_empty_slices(np.moveaxis(only(mask, np.s_[3::8]), 0, axis), -1)
    np.testing.assert_array_equal(np.moveaxis(marked, axis, 0), only(mask.astype(int), np.s_[3::8], -1))


@pytest.mark.parametrize("brush", [1, 7])
@pytest.mark.parametrize("has_background_strokes", [False, True])
def test_strokes_on_zero_are_refused_with_the_flag(tmp_path, brush, has_background_strokes):
    pairs = []
    for seed in range(3):
        image, _ = disc(seed, (200, 200))
        labels = np.zeros_like(image)
        labels[100 : 100 + brush, 70:130] = 2
        if has_background_strokes:
            labels[10 : 10 + brush, 20:180] = labels[180 : 180 + brush, 20:180] = 1
        pairs.append((image, labels))
    assert "--ignore-label 0" in errors_of(tmp_path, pairs)
    assert errors_of(tmp_path, pairs, labelled="all") == ""
    assert ("background too" in errors_of(tmp_path, pairs, ignore_label=0)) != has_background_strokes


@pytest.mark.parametrize("contrast", [-25, 25])
@pytest.mark.parametrize("shape", [(96, 96), (16, 48, 48)])
def test_faint_thin_structures_are_accepted(tmp_path, contrast, shape):
    pairs = []
    for seed in range(3):
        generator = np.random.default_rng(seed)
        cells = ndimage.gaussian_filter(generator.standard_normal(shape), 6) > 0
        walls = (cells & ~ndimage.binary_erosion(cells, border_value=1)).astype(np.uint8)
        pairs.append(((120 + contrast * walls.astype(int) + generator.normal(0, 20, shape)).astype(np.float32), walls))
    assert errors_of(tmp_path, pairs, ".nii.gz") == ""


def test_the_middles_of_thick_membranes_are_accepted(tmp_path):
    walls = np.zeros((120, 120), np.uint8)
    walls[10::20] = walls[:, 10::20] = 1
    image = 150 - 60 * ndimage.maximum_filter(walls, 7) + np.random.default_rng(0).integers(0, 40, walls.shape)
    assert errors_of(tmp_path, [(image.astype(np.uint8), walls)]) == ""


@pytest.mark.parametrize("kept", [np.s_[10], np.s_[8:11], np.s_[2::5]], ids=["one", "three together", "every fifth"])
def test_a_few_painted_slices_are_refused_with_the_flag(tmp_path, kept):
    pairs = [(image, only(mask, kept)) for image, mask in (disc(seed, (20, 48, 48)) for seed in range(3))]
    assert "--labelled slices" in errors_of(tmp_path, pairs, ".nii.gz")
    assert errors_of(tmp_path, pairs, ".nii.gz", labelled="slices") == ""


def test_a_structure_that_really_is_flat_is_accepted(tmp_path):
    pairs = []
    for seed in range(3):
        mask = only(disc(seed, (20, 48, 48))[1], np.s_[9:11])
        pairs.append(((50 * mask + np.random.default_rng(seed).integers(0, 40, mask.shape)).astype(np.uint8), mask))
    assert errors_of(tmp_path, pairs, ".nii.gz") == ""


def test_a_scan_without_labels_is_a_warning_unless_a_label_map_is_left_over(tmp_path):
    write_cases(tmp_path, ["dense", "strokes", "strokes", "none"])
    result = densefield.check(tmp_path, progress=False)
    assert not result.errors
    assert "join the training unlabelled: 03" in result.problems[0].text
    assert result.summary["labelled"].startswith("1 with full masks, 2 with strokes, 1 with no labels")
    save(tmp_path / "masks/three.png", disc(3)[1])
    assert len(densefield.check(tmp_path, progress=False).errors) == 2
