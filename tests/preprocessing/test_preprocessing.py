import numpy as np
import pytest

from densefield.preprocessing.intensities import Clipped, PerImage
from densefield.preprocessing.pipeline import Preprocessing
from densefield.preprocessing.resampling import resample_classes

SCAN = np.random.default_rng(0).uniform(20, 100, (6, 7, 8)).astype(np.float32)


def test_per_image_normalisation_ignores_gain_offset_and_padding():
    padded = PerImage()(np.pad(SCAN, 1))
    np.testing.assert_allclose(PerImage()(np.pad(SCAN, 1) * 1e4 - 500), padded, atol=1e-4)
    np.testing.assert_allclose(PerImage()(np.pad(SCAN, 5))[4:-4, 4:-4, 4:-4], padded, atol=1e-5)
    assert padded[1:-1, 1:-1, 1:-1].std() == pytest.approx(1, abs=1e-5)


def test_undershoot_in_the_padding_does_not_change_the_scale():
    clean = np.pad(SCAN, 4)
    ringing = clean.copy()
    ringing[0], ringing[-1, -1, -1] = -2, -60
    np.testing.assert_allclose(PerImage()(ringing)[4:-4], PerImage()(clean)[4:-4], atol=1e-3)


def test_constant_and_two_level_images_normalise_to_finite_values():
    assert not PerImage()(np.full((3, 3), 7, np.float32)).any()
    assert PerImage()(np.array([[0, 0, 255, 255]], np.float32)).tolist() == [[-10, -10, 0, 0]]
    assert PerImage()(np.eye(200, dtype=np.float32)).std() == pytest.approx(1, abs=1e-4)


def test_ct_is_clipped_to_one_window():
    assert Clipped(-100, 300, 100, 50)(np.array([-1000.0, 150, 3000])).tolist() == [-4, 1, 4]


def test_resampling_keeps_the_physical_extent_and_skips_near_matches():
    preprocessing = Preprocessing(spacing=(1, 1, 1), unit="mm", normalization=(PerImage(),))
    assert preprocessing.shape_for((10, 100, 100), (2.5, 1.01, 0.5)) == (25, 100, 50)
    assert preprocessing(SCAN[None], (2, 1, 0.5)).shape == (1, 12, 7, 4)


def test_resampled_classes_invent_no_class_in_between():
    assert resample_classes(np.array([[0, 0, 2, 2]], np.uint8), 3, (1, 8)).tolist() == [[0] * 4 + [2] * 4]
