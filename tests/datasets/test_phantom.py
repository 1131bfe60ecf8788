import numpy as np
import pytest
from scipy import ndimage

from densefield.datasets import write_phantom_dataset
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case


def phantoms(folder, **options):
    write_phantom_dataset(folder, test=0, **options)
    return [(case.image.data[0], case.labels.data[0]) for case in map(load_case, open_dataset(folder).cases)]


def test_phantom_is_a_decathlon_data_set_with_labelled_test_cases(tmp_path):
    write_phantom_dataset(tmp_path, training=3, test=2, shape=(16, 24, 28))
    dataset = open_dataset(tmp_path)
    assert dataset.channel_names == ("MRI",)
    assert dataset.label_names == {0: "background", 1: "artery", 2: "vein", 3: "lesion"}
    assert (len(dataset.cases), len(dataset.test_cases)) == (3, 2)
    assert len({path.read_bytes() for path in tmp_path.glob("images*/*")}) == 5
    image = load_case(dataset.cases[0]).image
    assert (image.data.shape, image.spacing, image.unit) == ((1, 16, 24, 28), (1, 1, 1), "mm")


@pytest.mark.parametrize("shape", [(32, 48, 48), (16, 24, 24), (8, 16, 16), (48, 64), (16, 16)])
def test_middle_slice_shows_a_lesion_and_vessels_that_touch_in_part(tmp_path, shape):
    for _, labels in phantoms(tmp_path, training=4, shape=shape):
        middle = labels[shape[0] // 2] if len(shape) == 3 else labels
        touching = (ndimage.binary_dilation(middle == 1) & (middle == 2)).any(axis=0)
        assert 0.2 < touching.mean() < 1
        assert (middle == 3).any()


def test_vessels_differ_in_calibre_but_not_in_intensity(tmp_path):
    images, labels = map(np.array, zip(*phantoms(tmp_path, training=12, shape=(64, 64)), strict=True))
    background, artery, vein, lesion = (
        images[ndimage.binary_erosion(labels == value, np.ones((1, 3, 3)))].mean() for value in range(4)
    )
    assert artery == pytest.approx(vein, rel=0.03)
    assert 1.5 * background < artery < lesion / 1.3
    assert (labels == 1).sum() > 1.7 * (labels == 2).sum()


def test_the_seed_decides_the_data(tmp_path):
    first, again, other = (
        phantoms(tmp_path / name, training=1, shape=(24, 24), seed=seed)[0][0]
        for name, seed in [("first", 1), ("again", 1), ("other", 2)]
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_an_existing_data_set_is_not_overwritten(tmp_path):
    (tmp_path / "dataset.json").write_text("mine")
    with pytest.raises(FileExistsError, match=r"dataset\.json"):
        write_phantom_dataset(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("shape", [(4, 24, 24), (24, 8), (24,)])
def test_too_small_a_shape_is_refused(tmp_path, shape):
    with pytest.raises(ValueError, match="at least"):
        write_phantom_dataset(tmp_path, shape=shape)
