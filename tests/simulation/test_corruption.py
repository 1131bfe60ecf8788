import numpy as np
import pytest
from scipy.stats import norm

from densefield.simulation.corruption import Corruption, corrupt
from densefield.simulation.simulate import equal_slabs

GREY = np.full((8, 161, 201), 128, np.uint8)


def corrupted(clean, **only):
    settings = Corruption(**{"noise": 0, "salt_and_pepper": 0, "rings": 0} | only)
    return corrupt(clean, settings, np.random.default_rng(0)).astype(float)


def test_gaussian_noise_has_its_sigma_and_is_new_in_every_slice():
    noise = corrupted(GREY, noise=20) - 128
    assert (noise.mean(), noise.std()) == pytest.approx((0, 20), abs=0.15)
    assert np.mean(abs(noise) > 40) == pytest.approx(2 * norm.sf(40.5 / 20), abs=0.002)
    assert abs(np.corrcoef(noise[:-1].ravel(), noise[1:].ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("level", [0, 255])
def test_noise_is_clipped_and_does_not_wrap(level):
    distance = abs(corrupted(np.full_like(GREY, level), noise=100) - level)
    assert np.mean(distance == 0) == pytest.approx(0.5, abs=0.01)
    assert np.mean(distance > 127) == pytest.approx(norm.sf(1.275), abs=0.003)


def test_salt_and_pepper_take_half_each_and_are_not_blurred_by_the_noise():
    values = corrupted(GREY, salt_and_pepper=0.05, noise=5)
    assert (np.mean(values == 0), np.mean(values == 255)) == pytest.approx((0.025, 0.025), abs=0.001)


def test_rings_depend_only_on_the_distance_from_the_centre_and_reach_their_amplitude():
    rings = corrupted(GREY, rings=30) - 128
    assert (rings.min(), rings.max()) == (-30, 30)
    assert abs(rings.mean()) < 1
    squared_radii = np.add.outer(np.arange(-80, 81) ** 2, np.arange(-100, 101) ** 2).ravel()
    _, first, which = np.unique(squared_radii, return_index=True, return_inverse=True)
    for plane in rings.reshape(len(rings), -1):
        np.testing.assert_array_equal(plane, plane[first][which])


@pytest.mark.parametrize("mistake", [{"noise": -1}, {"noise": np.nan}, {"rings": np.inf}, {"salt_and_pepper": 5}])
def test_impossible_amounts_are_refused(mistake):
    with pytest.raises(ValueError, match=f"{next(iter(mistake))} is"):
        Corruption(**mistake)


@pytest.mark.parametrize(("depth", "count"), [(2, 1), (3, 1), (4, 2), (33, 2), (97, 3), (256, 8), (400, 12)])
def test_slabs_cover_the_thinnest_volume_and_match_it_in_the_others(depth, count):
    thin, thick = equal_slabs([depth, depth + 37])
    assert len(thin) == count
    assert [index for slab in thin for index in slab] == list(range(depth))
    assert list(map(len, thick)) == list(map(len, thin))
    assert len({index for slab in thick for index in slab} & set(range(depth + 37))) == depth
