import nibabel
import numpy as np
import pytest

from densefield.images import read_labels


def saved(tmp_path, values, dtype, shape=(-1, 1, 1)):
    path = tmp_path / "labels.nii"
    nibabel.Nifti1Image(np.array(values, dtype).reshape(shape), np.eye(4), dtype=dtype).to_filename(path)
    return path


@pytest.mark.parametrize(
    ("values", "stored", "expected", "dtype"),
    [
        ([0, 0.9999, 2.0001, 255], np.float32, [0, 1, 2, 255], np.uint8),
        ([0, 256], np.uint16, [0, 256], np.int16),
        ([-1, 1], np.float64, [-1, 1], np.int16),
        ([0, 70_000], np.int64, [0, 70_000], np.int32),
    ],
)
def test_labels_keep_their_values_in_a_compact_type(tmp_path, values, stored, expected, dtype):
    labels = read_labels(saved(tmp_path, values, stored)).data
    assert labels.ravel().tolist() == expected
    assert labels.dtype == dtype


@pytest.mark.parametrize(("value", "message"), [(0.25, "fractions such as 0.25"), (np.nan, "NaN"), (1e30, "too large")])
def test_values_that_cannot_be_labels_are_refused(tmp_path, value, message):
    with pytest.raises(ValueError, match=f"labels.nii .*{message}"):
        read_labels(saved(tmp_path, [0, value], np.float32))


def test_one_hot_labels_are_refused(tmp_path):
    with pytest.raises(ValueError, match="has 2 channels"):
        read_labels(saved(tmp_path, [0, 1] * 8, np.uint8, shape=(2, 2, 2, 2)))
