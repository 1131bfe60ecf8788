import nibabel
import numpy as np
import PIL.Image
import pytest

from densefield.images.files import write_image
from densefield.images.label_codes import as_code, as_drawn, as_label
from densefield.images.labels import read_labels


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


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (1e30, "too large")])
def test_values_that_cannot_be_labels_are_refused(tmp_path, value, message):
    with pytest.raises(ValueError, match=f"labels.nii .*{message}"):
        read_labels(saved(tmp_path, [0, value], np.float32))


def test_channels_that_overlap_are_refused(tmp_path):
    with pytest.raises(ValueError, match="has 2 channels"):
        read_labels(saved(tmp_path, [0] + [1] * 15, np.uint8, shape=(2, 2, 2, 2)))


@pytest.mark.parametrize("values", [[0, 0.5, 1], [0, 1 / 255, 2 / 255], [-0.25, 1 / 3, 7]])
def test_scaled_labels_stay_apart_and_come_back_exactly(tmp_path, values):
    labels = read_labels(saved(tmp_path, values, np.float32))
    codes = labels.data.ravel().tolist()
    assert len(set(codes)) == 3
    assert [as_code(as_label(code)) for code in codes] == codes
    np.testing.assert_array_equal(as_drawn(labels, codes).data.ravel(), np.float32(values))


def test_rounding_does_not_merge_two_regions(tmp_path):
    blocks = np.repeat([0, 254 / 255, 1], 9)
    assert len(np.unique(read_labels(saved(tmp_path, blocks, np.float32, (9, 3, 1))).data)) == 3
    assert np.unique(read_labels(saved(tmp_path, blocks[:18], np.float32, (6, 3, 1))).data).tolist() == [0, 1]


def test_probabilities_are_not_taken_for_scaled_labels(tmp_path):
    with pytest.raises(ValueError, match=r"fractions such as .* Threshold"):
        read_labels(saved(tmp_path, np.linspace(0, 1, 50), np.float32))


def test_a_colour_has_one_label_whichever_others_are_in_the_mask(tmp_path):
    colours = np.array([[(0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 0, 1)]], np.uint8)
    PIL.Image.fromarray(colours).save(tmp_path / "all.png")
    PIL.Image.fromarray(colours[:, :2]).save(tmp_path / "greys.png")
    labels = read_labels(tmp_path / "all.png")
    codes = labels.data.ravel().tolist()
    assert list(map(as_label, codes)) == [0, 255, "#ff0000", "#000001"]
    assert read_labels(tmp_path / "greys.png").data.ravel().tolist() == codes[:2] == [0, as_code("#FFFFFF")]
    write_image(tmp_path / "back.png", as_drawn(labels, codes))
    np.testing.assert_array_equal(PIL.Image.open(tmp_path / "back.png"), colours)
