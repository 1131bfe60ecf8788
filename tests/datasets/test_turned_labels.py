import nibabel
import numpy as np
import pytest

from densefield.datasets.cases import Case
from densefield.datasets.loading import load_case


def test_an_array_in_nibabels_order_is_not_taken_for_the_labels_of_a_cube(tmp_path):
    labels = np.zeros((16, 16, 16), np.uint8)
    labels[1:7, 4:12, 9:15] = 1
    nibabel.save(nibabel.Nifti1Image(100 * labels, np.eye(4)), tmp_path / "a.nii")
    case = Case("a", (tmp_path / "a.nii",), tmp_path / "a.npy")
    np.save(case.label, labels)
    with pytest.raises(ValueError, match=r"a\.npy does not match .*a\.nii: .*differ in orientation"):
        load_case(case)
    np.save(case.label, labels.T)
    np.testing.assert_array_equal(load_case(case).labels.data[0], labels.T)
