import json

import numpy as np
import pydicom
import pytest
from dicom_files import SPACING, picture, save, write_series

from densefield.images.files import read_file, read_image, source_files, write_image
from densefield.images.image import Image

MEASURED = np.random.default_rng(0).integers(24, 2000, (3, 6, 8)).astype(np.int16)
BLANK = Image.from_array(np.zeros((1, 3, 6, 8), np.uint8))


def padded_series(folder, volume, value, limit=None, vr="SS", **tags):
    for path in write_series(folder, volume, SPACING, **tags):
        dataset = pydicom.dcmread(path)
        dataset.add_new("PixelPaddingValue", vr, value)
        if limit is not None:
            dataset.add_new("PixelPaddingRangeLimit", vr, limit)
        dataset.save_as(path)
    return folder


@pytest.mark.parametrize(("stated", "expected"), [("CT", "CT"), ("MR", "MR"), ("OT", None), ("", None)])
def test_dicom_states_the_modality(tmp_path, stated, expected):
    paths = write_series(tmp_path / "a", MEASURED, SPACING, Modality=stated)
    radiograph = save(picture(MEASURED[0], Modality=stated), tmp_path / "b.dcm")
    assert {read_image(path).modality for path in (tmp_path / "a", paths[0], radiograph)} == {expected}


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("a.mha", b"Modality = MET_MOD_CT", "CT"),
        ("a.mha", b"Modality = MET_MOD_UNKNOWN", None),
        ("a.nrrd", b"modality:=DWMRI", "MR"),
        ("a.nrrd", b"0008|0060:=PT", "PT"),
    ],
)
def test_a_text_header_states_the_modality(tmp_path, name, line, expected):
    write_image(path := tmp_path / name, BLANK)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\n" + line + b"\n", 1))
    assert read_image(path).modality == expected


def test_a_bids_side_file_states_the_modality(tmp_path):
    write_image(path := tmp_path / "sub-1.5_T1w.nii.gz", BLANK)
    side_file = tmp_path / "sub-1.5_T1w.json"
    for content, expected in ((json.dumps({"Modality": "MR"}), "MR"), ("notes", None), ('{"Modality": 3}', None)):
        side_file.write_text(content)
        assert read_image(path).modality == expected
    assert source_files(path) == [path, side_file]


@pytest.mark.parametrize(
    ("dtype", "value", "vr"), [("i2", -2000, "SS"), ("i2", 63536, "US"), ("u2", 63536, "US"), ("u2", -2000, "SS")]
)
def test_padding_becomes_the_background(tmp_path, dtype, value, vr):
    volume = MEASURED.copy()
    volume[:2, :2] = -2000
    folder = padded_series(tmp_path, volume.astype(dtype), value, vr=vr, RescaleSlope=1, RescaleIntercept=-1024)
    expected = np.where(volume < 0, volume[volume > 0].min(), volume) - 1024
    np.testing.assert_array_equal(read_image(folder).data[0], expected)


def test_a_range_of_padding_becomes_air_beside_an_artefact(tmp_path):
    volume = MEASURED.copy()
    volume[0, 0, :4] = -3000, -2500, -2000, -1999
    folder = padded_series(tmp_path, volume, -2000, limit=-3000)
    assert read_image(folder).data[0, 0, 0, :4].tolist() == [-1024, -1024, -1024, -1999]
    np.testing.assert_array_equal(read_file(folder, as_labels=True).data[0], volume)


@pytest.mark.parametrize(("value", "rows"), [(0, 2), (-2000, 0), (-2000, 6)], ids=["zeros", "unused", "everything"])
def test_padding_that_misleads_nobody_stays(tmp_path, value, rows):
    volume = MEASURED.copy()
    volume[:, :rows] = value
    np.testing.assert_array_equal(read_image(padded_series(tmp_path, volume, value, Modality="MR")).data[0], volume)
