import nibabel
import numpy as np
import pytest
from dicom_files import SPACING, write_series

from densefield.images.files import read_image
from densefield.images.label_codes import as_label
from densefield.images.labels import as_labels, open_labels, read_labels


def slabs(values):
    return np.repeat(np.array(values, float), 3)[:, None, None] * np.ones((1, 5, 6))


def scaled(path, values, dtype):
    kind = nibabel.Spm2AnalyzeImage if path.suffix == ".hdr" else nibabel.Nifti1Image
    nibabel.save(kind(slabs(values).T, np.eye(4), dtype=dtype), path)
    return path


def with_slope(path, stored, slope):
    image = nibabel.Nifti1Image(slabs(stored).T.astype(np.uint8), np.eye(4))
    image.header.set_slope_inter(slope, 0)
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize(("name", "dtype"), [("a.nii", "u1"), ("a.nii", "i1"), ("a.nii", "i2"), ("a.hdr", "u1")])
@pytest.mark.parametrize("values", [range(13), range(118), [1, 2, 41, 77], [0, 10, 11, 199]])
def test_labels_that_were_spread_over_a_type_come_back(tmp_path, name, dtype, values):
    path = scaled(tmp_path / name, values, dtype)
    np.testing.assert_array_equal(read_labels(path).data[0], slabs(values))

    # They do even once the scale factor is gone, in memory and in windows.
    floats = read_image(path).data.astype(np.float32)
    np.testing.assert_array_equal(as_labels(floats, "labels")[0], slabs(values))
    np.save(tmp_path / "b.npy", floats[0])
    window = (slice(3, 9), slice(0, 5), slice(0, 6))
    np.testing.assert_array_equal(open_labels(tmp_path / "b.npy").voxels.read(window)[0], slabs(values)[window])


def test_a_scale_factor_from_a_map_with_more_labels_is_undone(tmp_path):
    np.testing.assert_array_equal(
        read_labels(with_slope(tmp_path / "a.nii", [0, 21, 43], 12 / 255)).data[0], slabs([0, 1, 2])
    )
    stored = slabs([0, 21, 43]).astype(np.uint8)
    write_series(tmp_path / "series", stored, SPACING, RescaleSlope="0.0470588235", RescaleIntercept=0)
    np.testing.assert_array_equal(read_labels(tmp_path / "series").data[0], slabs([0, 1, 2]))


@pytest.mark.parametrize(
    ("stored", "slope"),
    [([0, 1, 2], 0.5), ([0, 1], 0.75), ([0, 254, 255], 1 / 255), ([0, 1, 2], 1 / 255), ([0, 53, 255], 12 / 255)],
)
def test_true_fractions_stay(tmp_path, stored, slope):
    codes = read_labels(with_slope(tmp_path / "a.nii", stored, slope)).data[0, ::3, 0, 0]
    assert [as_label(code) for code in codes] == pytest.approx(np.multiply(stored, slope), rel=1e-6)


def test_labels_that_a_byte_could_not_tell_apart_are_refused(tmp_path):
    assert read_labels(scaled(tmp_path / "a.nii", [0, 1000], "u1")).data.max() == 1000
    with pytest.raises(ValueError, match=r"a\.nii stores its labels.* steps of 3\.922"):
        read_labels(scaled(tmp_path / "a.nii", [0, 500, 1000], "u1"))
