import numpy as np
import pytest

from densefield.images.lazy import InMemory, whole
from densefield.images.windows import split
from densefield.preprocessing.intensities import EightBit, NonZero, PerImage, Raw, is_eight_bit
from densefield.preprocessing.outliers import limits_of
from densefield.preprocessing.statistics import Survey, scan_whole

SCATTERED = tuple(np.random.default_rng(1).integers(0, 16, (3, 20)))
FAULTS = {
    "one": np.s_[0, 0, 0],
    "scattered": SCATTERED,
    "touching": np.s_[4:6, 4:6, 4:6],
    "a hot pixel in every slice": np.s_[:, 3, 3],
}


def noise(shape=(16, 16, 16)):
    return np.random.default_rng(0).normal(100, 10, shape).astype(np.float32)


@pytest.mark.parametrize("kind", [PerImage(), NonZero(), Raw()], ids=lambda kind: kind.kind)
@pytest.mark.parametrize("value", [1000, 65535, -32768, 3e38, -3e38])
@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_voxels_leave_the_rest_alone(kind, value, fault):
    image = noise()
    clean = kind(image)
    image[FAULTS[fault]] = value
    result = kind(image)
    is_sound = image != np.float32(value)
    np.testing.assert_allclose(result[is_sound], clean[is_sound], atol=0.03)
    assert np.ptp(result) < 3 * np.ptp(clean)


def test_faults_of_all_sizes_are_found_together_in_a_tiny_picture():
    image = noise((10, 10))
    image[0, 0], image[5, 5], image[9, 2] = 1e30, 2000, -5000
    low, high = limits_of(image)
    assert 0 < low < high < 200


@pytest.mark.parametrize("structure", [np.s_[3, 3:6, 3:6], np.s_[3, 3, 2:14], (3, range(12), range(12))])
def test_a_sparse_bright_structure_is_signal(structure):
    image = noise()
    image[structure] = 5000
    assert limits_of(image) == (image.min(), 5000)
    np.testing.assert_array_equal(Raw()(image), image)
    image[15, 15, 15] = 65535
    assert 5000 < limits_of(image).high < 11000


def test_a_long_tail_and_dots_on_a_blank_ground_are_signal():
    dots = np.zeros((32, 32), np.float32)
    dots[::9, ::9] = 200
    for image in (noise() ** 3, dots):
        assert limits_of(image) == (image.min(), image.max())


def test_a_mask_neither_hides_a_fault_nor_is_one():
    image = np.pad(noise() + 20000, 2)
    clean = NonZero()(image)
    image[9, 9, 9] = 30000
    result = NonZero()(image)
    assert not result[0].any()
    np.testing.assert_allclose(result[10:], clean[10:], atol=0.01)


def test_one_saturated_pixel_does_not_keep_a_picture_from_being_8_bit():
    picture = noise((32, 32)).round()
    picture[0, 0] = 65535
    assert is_eight_bit(picture[None])
    np.testing.assert_array_equal(EightBit(0, 1)(picture), picture.clip(0, 255))
    assert not is_eight_bit(picture[None] * 3)
    with pytest.raises(ValueError, match="0 to 255"):
        EightBit(0, 1)(picture * 3)


@pytest.mark.parametrize("tile", [(5, 5, 5), (1, 16, 16), (16, 3, 1)])
@pytest.mark.parametrize("kind", [PerImage(), NonZero(), Raw()], ids=lambda kind: kind.kind)
def test_parts_give_the_statistics_of_the_whole(kind, tile):
    image = noise().round()  # with many ties
    image[3, 3:6, 3:6] = 500  # which the tiles cut
    image[SCATTERED] = 65535
    image[:2] = 0
    image[9, 9, 9] = -9000
    arguments = (InMemory(image[None]), [kind])
    at_once = Survey(*arguments, scan_whole, whole(image.shape))
    in_parts = Survey(*arguments, lambda work, _, window: list(map(work, split(window, tile))), whole(image.shape))
    assert in_parts.summaries() == at_once.summaries()
    (scale,) = in_parts.scales()
    assert scale == pytest.approx(at_once.scales()[0])
    np.testing.assert_allclose(kind.scaled(image, scale), kind(image), atol=1e-5)
    assert 500 < scale.high < 1100
