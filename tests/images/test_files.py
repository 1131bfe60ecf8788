from pathlib import Path

import numpy as np
import pytest

from densefield.images.files import FILE_FORMATS, WRITABLE, output_suffix, read_image, write_image
from densefield.images.image import Image
from densefield.images.names import SUFFIXES, is_image, split_name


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


def test_every_suffix_has_one_row_in_the_table_of_formats():
    assert sorted(suffix for row in FILE_FORMATS for suffix in row.suffixes) == sorted(SUFFIXES)
    assert all(row.read or row.open for row in FILE_FORMATS)


def picture_of(value):
    return Image.from_array(np.full((1, 5, 6), value, np.uint8))


@pytest.mark.parametrize("suffix", WRITABLE)
def test_writing_to_a_str_replaces_an_existing_image(tmp_path, suffix):
    path = str(tmp_path / f"a{suffix}")
    write_image(path, picture_of(1))
    files = sorted(tmp_path.iterdir())
    write_image(path, picture_of(2), overwrite=True)
    np.testing.assert_array_equal(read_image(path).data, picture_of(2).data)
    assert sorted(tmp_path.iterdir()) == files


@pytest.mark.parametrize("suffix", WRITABLE)
def test_a_file_is_replaced_only_when_asked(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_image(path, picture_of(1))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_image(path, picture_of(2))
    np.testing.assert_array_equal(read_image(path).data, picture_of(1).data)


@pytest.mark.parametrize("suffix", WRITABLE)
def test_writing_into_a_missing_folder_or_onto_a_folder_is_refused(tmp_path, suffix):
    with pytest.raises(FileNotFoundError, match=r"no folder .*missing\. Create it"):
        write_image(tmp_path / "missing" / f"a{suffix}", picture_of(1))
    notes = tmp_path / f"a{suffix}" / "notes.txt"
    notes.parent.mkdir()
    notes.touch()
    with pytest.raises(FileExistsError, match="Choose another name"):
        write_image(notes.parent, picture_of(1), overwrite=True)
    assert sorted(tmp_path.rglob("*")) == [notes.parent, notes]


def test_writing_a_bare_array_says_how_to_make_an_image(tmp_path):
    with pytest.raises(TypeError, match=r"got str and ndarray.*Image\.from_array"):
        write_image(str(tmp_path / "a.nii"), np.zeros((4, 5, 6)))


def test_writing_with_swapped_arguments_gives_their_order():
    with pytest.raises(TypeError, match="a path and then an Image, but got Image and str"):
        write_image(picture_of(1), "a.nii")
