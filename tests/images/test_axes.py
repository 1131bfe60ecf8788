from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from densefield.images.axes import checked_axes, find_layout, result_layout, to_image_order, to_stored_order


def layout(shape, axes=None, as_labels=False, names=()):
    return find_layout(shape, Path("a.npy"), as_labels=as_labels, axes=axes, names=names)


@pytest.mark.parametrize("typed", ["zyx", "Z,Y,X", " z y x"])
def test_typed_axes_are_normalised(typed):
    assert checked_axes(typed) == "ZYX"


@pytest.mark.parametrize("typed", ["", "ZY", "ZZYX", "TYX", "3"])
def test_invalid_axes_are_explained(typed):
    with pytest.raises(ValueError, match=r"--axes is .*Y and X were expected"):
        checked_axes(typed)


@pytest.mark.parametrize(
    ("shape", "axes", "as_labels", "expected"),
    [
        ((6, 7), None, False, "YX"),
        ((1, 7), None, False, "YX"),
        ((5, 6, 7), None, False, "ZYX"),
        ((3, 6, 7), None, True, "ZYX"),
        ((1, 5, 6, 7, 1), None, False, "qZYXq"),
        ((5, 1, 6, 7), None, True, "ZqYX"),
        ((5, 6, 7), "ZCYX", True, "ZYX"),
        ((2, 5, 6, 7), "XYZ", False, "CXYZ"),
        ((2, 1, 6, 7), "ZYX", False, "CzYX"),
        ((5, 6, 7, 1), "ZYX", False, "ZYXq"),
        ((5, 6, 7, 1), "XYZ", False, "XYZq"),
        ((1, 6, 7, 1), "ZYX", False, "zYXq"),
        ((1, 5, 6, 7), "ZYXC", True, "qZYX"),
        ((1, 6, 7, 3), "ZYXC", True, "zYXC"),
        ((1, 2, 5, 6, 7), "CZYX", False, "qCZYX"),
    ],
)
def test_axes_are_fitted_to_the_shape(shape, axes, as_labels, expected):
    assert layout(shape, axes, as_labels) == expected


@pytest.mark.parametrize(
    ("shape", "axes", "message"),
    [
        ((3, 6, 7), None, "--axes CYX or --axes ZYX"),
        ((6, 7, 4), None, "--axes YXC or --axes ZYX"),
        ((5, 2, 6, 7), None, "such as --axes ZCYX"),
        ((2, 2, 5, 6, 7), None, "at most four axes"),
        ((6, 7), "CZYX", "--axes CZYX does not fit"),
        ((2, 5, 6, 7), "CYX", "--axes CYX does not fit"),
        ((7,), None, "2D or 3D"),
    ],
)
def test_unclear_shapes_are_refused(shape, axes, message):
    with pytest.raises(ValueError, match=rf"a\.npy .*shape \({shape[0]},.*{message}"):
        layout(shape, axes)


def test_a_files_own_names_come_first_if_they_are_complete():
    assert layout((1, 2, 6, 7), "ZYX", names=["time", "channel", "y", "x"]) == "tCYX"
    assert layout((5, 6, 7), "CYX", names=["energy", "y", "x"]) == "CYX"
    with pytest.raises(ValueError, match=r"'energy'.*--axes"):
        layout((5, 6, 7), names=["energy", "y", "x"])
    with pytest.raises(ValueError, match="time axis of 5 frames"):
        layout((5, 6, 7), "ZYX", names="tyx")


@pytest.mark.parametrize("axes", ["".join(order) for all_ in ("CZYX", "ZYX", "CYX") for order in permutations(all_)])
def test_one_value_reads_back_the_labels_and_probabilities_of_its_images(axes):
    sizes = {"C": 2, "Z": 5, "Y": 6, "X": 7}
    source = layout(tuple(sizes[letter] for letter in axes), axes)
    for channels in (1, 3):
        data = np.random.default_rng(0).random([channels, *(sizes[letter] for letter in "ZYX" if letter in axes)])
        stored = to_stored_order(data, result_layout(source, data.shape))
        assert [size for size in stored.shape if size > 3] == [sizes[letter] for letter in axes if letter != "C"]
        np.testing.assert_array_equal(to_image_order(stored, layout(stored.shape, axes, channels == 1)), data)
