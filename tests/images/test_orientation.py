from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from densefield.images.image import Image, UnorientedHeader, unoriented_image
from densefield.images.orientation import align, canonical
from densefield.images.stated_grid import DicomSlice, StatedGrid

UPRIGHT = np.array([[0, 0, 1, 10], [0, 2, 0, 20], [3, 0, 0, 30], [0, 0, 0, 1.0]])


def image_on(affine, shape=(3, 4, 5)):
    data = np.arange(2 * np.prod(shape)).reshape(2, *shape)
    return Image(data, tuple(np.linalg.norm(affine[:3, :-1], axis=0)), "mm", affine)


def tilted(affine, degrees):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    return turn @ affine


def every_storage_order(image):
    axes = range(image.data.ndim - 1)
    for order, flips in product(permutations(axes), product([False, True], repeat=len(axes))):
        data = image.data.transpose(0, *(axis + 1 for axis in order))
        affine = image.affine[:, [*order, -1]]
        for axis in np.flatnonzero(flips):
            data = np.flip(data, axis + 1)
            affine[:, -1] += affine[:, axis] * (data.shape[axis + 1] - 1)
            affine[:, axis] *= -1
        yield Image(data, tuple(image.spacing[axis] for axis in order), "mm", affine)


UPRIGHT_IMAGES = {
    "volume": image_on(UPRIGHT),
    "oblique": image_on(tilted(UPRIGHT, 20)),
    "one row": image_on(UPRIGHT, (3, 1, 5)),
    "axial": image_on(UPRIGHT[:, [1, 2, 3]], (4, 5)),
    "coronal": image_on(UPRIGHT[:, [0, 2, 3]], (4, 5)),
    "sagittal": image_on(UPRIGHT[:, [0, 1, 3]], (4, 5)),
}


@pytest.mark.parametrize("name", UPRIGHT_IMAGES)
def test_canonical_undoes_any_storage_order(name):
    upright = UPRIGHT_IMAGES[name]
    for stored in every_storage_order(upright):
        result = canonical(stored)
        np.testing.assert_array_equal(result.data, upright.data)
        np.testing.assert_allclose(result.affine, upright.affine, atol=1e-12)
        assert result.spacing == upright.spacing
        assert min(result.data.strides) > 0


@pytest.mark.parametrize("image", [*UPRIGHT_IMAGES.values(), image_on(tilted(UPRIGHT, 45))])
def test_a_result_on_the_canonical_grid_returns_to_the_stored_one(image):
    for stored in every_storage_order(image):
        stored = replace(stored, header=object())
        upright = canonical(stored)
        result = align(replace(upright, data=upright.data[:1] % 3 == 0, header=None), like=stored)
        np.testing.assert_array_equal(result.data, stored.data[:1] % 3 == 0)
        np.testing.assert_array_equal(result.affine, stored.affine)
        assert result.header is stored.header


def test_rounding_in_a_header_is_not_a_mismatch():
    like = image_on(tilted(UPRIGHT, 20))
    np.testing.assert_array_equal(align(image_on(like.affine.round(3)), like).data, like.data)


@pytest.mark.parametrize(
    ("other", "found"),
    [
        (image_on(UPRIGHT, (3, 4, 6)), "6×4×3 voxels"),
        (image_on(UPRIGHT @ np.diag([1, 1, 1.1, 1])), "1.1×2×3 mm"),
        (image_on(UPRIGHT + np.outer([0.5, 0, 0, 0], [0, 0, 0, 1])), r"\(10.5, 20, 30\)"),
        (image_on(UPRIGHT @ np.diag([1, 1, -1, 1])), "axes LAS"),
        (image_on(tilted(UPRIGHT, 5)), "tilted by 5.00°"),
        (UPRIGHT_IMAGES["axial"], "5×4 voxels"),
    ],
)
def test_mismatch_states_both_grids(other, found):
    with pytest.raises(ValueError, match=f"{found}.*expected 5×4×3 voxels of 1×2×3 mm, axes RAS"):
        align(other, like=image_on(UPRIGHT))


def test_slices_in_different_planes_do_not_align():
    axial = UPRIGHT_IMAGES["axial"]
    higher = replace(axial, affine=axial.affine + np.outer([0, 0, 3, 0], [0, 0, 1]))
    for other in (higher, UPRIGHT_IMAGES["coronal"]):
        with pytest.raises(ValueError, match="grids differ"):
            align(other, like=axial)


def test_labels_keep_their_names_and_colours():
    like = image_on(UPRIGHT)
    for stored in every_storage_order(like):
        result = align(replace(stored, label_names={1: "liver"}, palette={1: (9, 8, 7)}), like)
        assert (result.label_names, result.palette) == ({1: "liver"}, {1: (9, 8, 7)})


@pytest.mark.parametrize(
    ("image", "doubt"),
    [
        (replace(image_on(tilted(UPRIGHT, 180)), header=StatedGrid()), None),
        (replace(image_on(tilted(UPRIGHT, 180)[:, 1:], (4, 5)), header=StatedGrid()), None),
        (replace(image_on(tilted(UPRIGHT, 90)), header=StatedGrid()), "only with axes RAS or LPS"),
        (replace(image_on(tilted(UPRIGHT, 180)), header=object()), None),
        (replace(image_on(tilted(UPRIGHT, 90)), header=object()), "only with axes RAS or LPS"),
        (replace(image_on(tilted(UPRIGHT, 90)[:, 1:], (4, 5)), header=DicomSlice()), None),
        (image_on(tilted(UPRIGHT, 180)[:, [0, 1, 3]], (4, 5)), None),
        (image_on(tilted(UPRIGHT, 180)), "slices may run either way"),
        (image_on(UPRIGHT), "slices may run either way"),
    ],
)
def test_a_file_without_directions_is_matched_only_where_there_is_no_doubt(image, doubt):
    bare = unoriented_image(image.data, UnorientedHeader())
    for pair in ((bare, image), (image, bare)):
        if doubt:
            with pytest.raises(ValueError, match=doubt):
                align(*pair)
        else:
            np.testing.assert_array_equal(align(*pair).data, image.data)
