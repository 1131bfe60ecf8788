from itertools import permutations

import numpy as np

from densefield.datasets.digest import scan_digest

VOLUME = np.random.default_rng(0).integers(-3, 200, (1, 5, 6, 6))


def test_a_copy_has_the_digest_in_any_type_and_orientation():
    copies = [VOLUME.astype(np.int16), np.where(VOLUME == 0, -0.0, VOLUME)]
    copies += [np.flip(VOLUME.transpose(0, *order), order[:2]) for order in permutations((1, 2, 3))]
    assert {scan_digest(copy) for copy in copies} == {scan_digest(VOLUME)}
    assert scan_digest(VOLUME[:, :1]) == scan_digest(VOLUME[:, 0])


def test_other_voxels_and_other_places_give_other_digests():
    changed = VOLUME.copy()
    changed[0, 2, 3, 4] += 1
    others = [VOLUME, changed, np.roll(VOLUME, 1, -1), VOLUME.reshape(1, 6, 5, 6), np.concatenate([VOLUME, VOLUME])]
    assert len({scan_digest(other) for other in others}) == len(others)
