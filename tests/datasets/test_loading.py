import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile

from densefield.datasets.cases import Case
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case

VOXELS = np.arange(60, dtype=np.int16).reshape(5, 4, 3)
LEFTWARDS = np.array([[-1, 0, 0, 4], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])


def save(path, voxels, affine=None):
    nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine).to_filename(path)
    return path


def test_channels_and_labels_follow_the_first_files_orientation(tmp_path):
    first = save(tmp_path / "flair.nii", VOXELS[::-1], LEFTWARDS)
    second = save(tmp_path / "t1.nii", np.stack([2 * VOXELS, 3 * VOXELS], axis=-1))
    loaded = load_case(Case("a", (first, second), save(tmp_path / "labels.nii", VOXELS)))
    image, labels = loaded.image, loaded.labels.data[0]
    expected = VOXELS[::-1].T
    assert image.data.dtype == np.float32
    np.testing.assert_array_equal(image.data, [expected, 2 * expected, 3 * expected])
    np.testing.assert_array_equal(image.affine, LEFTWARDS[:, [2, 1, 0, 3]])
    np.testing.assert_array_equal(labels, expected)


def test_colour_names_survive_only_where_one_file_holds_every_channel(tmp_path):
    photo, mask = tmp_path / "a.jpg", tmp_path / "a.png"
    PIL.Image.new("RGB", (5, 4), "red").save(photo)
    PIL.Image.new("L", (5, 4)).save(mask)
    assert load_case(Case("a", (photo,), mask)).image.channel_names == ("red", "green", "blue")
    assert load_case(Case("a", (photo, mask))).image.channel_names == ()


def test_the_spacing_is_the_images_whichever_file_is_calibrated(tmp_path):
    plain, calibrated = tmp_path / "plain.tif", tmp_path / "calibrated.tif"
    tifffile.imwrite(plain, VOXELS[0])
    tifffile.imwrite(calibrated, VOXELS[0], imagej=True, resolution=(2, 4), metadata={"unit": "mm"})
    assert load_case(Case("a", (calibrated,), plain)).image.spacing == (0.25, 0.5)
    assert load_case(Case("a", (plain,), calibrated)).image.spacing is None


def test_unlabelled_case_has_no_labels(tmp_path):
    assert load_case(Case("a", (save(tmp_path / "a.nii", VOXELS),))).labels is None


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_intensities_that_are_not_finite_in_single_precision_are_counted(tmp_path, value):
    path = save(tmp_path / "t1.nii", np.where(VOXELS < 2, value, 1.0))
    with pytest.raises(ValueError, match=r"case a: .*t1\.nii .* 2 of 60 voxels"):
        load_case(Case("a", (path,)))


def test_mismatch_names_the_case_both_files_and_both_grids(tmp_path):
    first, other = save(tmp_path / "flair.nii", VOXELS), save(tmp_path / "other.nii", VOXELS[1:])
    for case in (Case("a", (first, other)), Case("a", (first,), other)):
        with pytest.raises(ValueError, match=r"case a: .*other\.nii.*flair\.nii.*4×4×3.*5×4×3"):
            load_case(case)


def test_real_channels_stored_in_other_directions_come_out_aligned(real_data):
    turned = 0
    for case in open_dataset(real_data / "lesions").cases:
        image = load_case(case).image
        stored = nibabel.load(case.images[1]).get_fdata().T
        if not np.array_equal(image.data[1], stored):
            turned += 1
            aligned, raw = np.corrcoef([*image.data.reshape(2, -1), stored.ravel()])[0, 1:]
            assert aligned > raw
    assert turned == 5


def test_every_real_decathlon_case_loads(real_data):
    dataset = open_dataset(real_data / "hippocampus")
    assert len(dataset.cases) == 175
    for case in dataset.cases:
        assert np.unique(load_case(case).labels.data).tolist() == list(dataset.label_names)
