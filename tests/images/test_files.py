from pathlib import Path

import numpy as np
import pytest

from densefield.images.files import output_suffix, read_image, write_image
from densefield.images.image import Image
from densefield.images.names import is_image, split_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a.nii", ("a", ".nii")), ("in/1.2.840.NII.gz", ("1.2.840", ".NII.gz")), ("1.2.840", ("1.2.840", ""))],
)
def test_case_name_keeps_its_dots(name, expected):
    assert split_name(name) == expected


def test_hidden_and_foreign_files_are_not_images():
    names = ["a.nii", "b.NII.GZ", "._a.nii", ".a.nii.gz", "a.gz", "a.nii.bak", "dataset.json"]
    assert [name for name in names if is_image(name)] == ["a.nii", "b.NII.GZ"]


def test_missing_file_and_folder_are_told_apart(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\.nii does not exist"):
        read_image(tmp_path / "a.nii")
    with pytest.raises(ValueError, match=tmp_path.name):
        read_image(tmp_path)


def test_unknown_suffix_lists_the_supported_ones(tmp_path):
    with pytest.raises(ValueError, match=r"a\.xyz.* \.nii\.gz"):
        write_image(tmp_path / "a.xyz", Image(np.zeros((1, 2, 3, 4)), None, None, np.eye(4)))


def test_image_without_a_channel_axis_is_refused():
    with pytest.raises(ValueError, match="channel axis"):
        Image(np.zeros((2, 3, 4)), None, None, np.eye(4))


@pytest.mark.parametrize(
    ("name", "labels", "probabilities"),
    [
        ("a.NII.gz", ".NII.gz", ".NII.gz"),
        ("a.1.OME.tif", ".OME.tif", ".OME.tif"),
        ("a.TIFF", ".TIFF", ".TIFF"),
        ("a.JPEG", ".png", ".tif"),
        ("a.png", ".png", ".tif"),
    ],
)
def test_outputs_keep_a_suffix_that_can_hold_them(name, labels, probabilities):
    assert (output_suffix(Path(name)), output_suffix(Path(name), probabilities=True)) == (labels, probabilities)
