import shutil

import numpy as np
import pydicom
import pytest
from dicom_files import PATIENT, SPACING, VOLUME, compressed, new_dataset, picture, save, write_series
from pydicom import uid

from densefield.images.files import read_image
from densefield.images.formats.dicom import holds_dicom, holds_series, is_dicom
from densefield.images.labels import read_labels


@pytest.mark.parametrize(
    ("keyword", "value", "message"),
    [
        ("ImageOrientationPatient", [0, 1, 0, 0, 0, -1], r"mixes orientations.* 0003\.dcm"),
        ("PixelSpacing", [1, 1], r"mixes pixel sizes.* 0003\.dcm"),
        ("ImagePositionPatient", None, r"0003\.dcm has no ImagePositionPatient"),
        ("ImagePositionPatient", [1, 2], r"0003\.dcm .*ImagePositionPatient is not 3"),
        ("Rows", 3, r"0001\.dcm is 8×6 MONOCHROME2, but 0003\.dcm is 8×3"),
        ("RescaleSlope", 0, r"0003\.dcm .*RescaleSlope is 0"),
        ("ImageType", ["ORIGINAL", "PRIMARY", "MOSAIC"], r"0003\.dcm is a Siemens mosaic"),
    ],
)
def test_slice_unlike_the_others_is_named(tmp_path, keyword, value, message):
    path = write_series(tmp_path, VOLUME, SPACING)[2]
    dataset = pydicom.dcmread(path)
    setattr(dataset, keyword, value)
    save(dataset, path)
    with pytest.raises(ValueError, match=message):
        read_image(tmp_path)


def test_several_series_are_named_without_the_patient(tmp_path):
    write_series(tmp_path, VOLUME, SPACING, SeriesNumber=3, SeriesDescription="venous")
    write_series(tmp_path, VOLUME[:1], SPACING, names=["scout"], SeriesNumber=7)
    with pytest.raises(ValueError, match=r"2 DICOM series.* series 3 'venous' \(5 files.* series 7 \(1 file") as error:
        read_image(tmp_path)
    assert not any(text in str(error.value) for text in PATIENT.values())


def test_other_things_in_a_series_folder_are_passed_over(tmp_path):
    first, *_ = write_series(tmp_path, VOLUME, SPACING)
    for name in ("._0001.dcm", ".DS_Store", "README", "mask.nii.gz", "preview.JPG", "0001.json", "DICOMDIR"):
        (tmp_path / name).write_bytes(b"not a slice")
    (tmp_path / "older").mkdir()
    shutil.copy(first, tmp_path / "older")
    save(new_dataset(uid.BasicTextSRStorage), tmp_path / "report.dcm")
    save(new_dataset(uid.RTStructureSetStorage), tmp_path / "contours")
    save(new_dataset("1.3.12.2.1107.5.9.1"), tmp_path / "private.dcm")
    save(picture(VOLUME[0], sop_class=uid.SegmentationStorage), tmp_path / "segments.dcm")
    np.testing.assert_array_equal(read_image(tmp_path).data[0], VOLUME)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (new_dataset(uid.RTStructureSetStorage), "is a DICOM RT Structure Set object"),
        (picture(VOLUME, sop_class=uid.SegmentationStorage), "truncated or damaged"),
        (picture(VOLUME, ImagePositionPatient=[0, 0, 0]), "5 frames with no position each"),
        (compressed(picture(VOLUME[0]), uid.MPEG2MPML, b"film"), "MPEG2 .* cannot be decoded"),
    ],
)
def test_unsupported_objects_say_what_they_are(tmp_path, dataset, message):
    with pytest.raises(ValueError, match=message):
        read_labels(save(dataset, tmp_path / "a.dcm"))


def test_dicom_is_told_by_content(tmp_path):
    dataset = picture(VOLUME[0])
    for name in ("DICOMDIR", ".hidden", "a.tif"):
        save(dataset, tmp_path / name)
    (tmp_path / "notes").write_text("DICM")
    assert not holds_dicom(tmp_path)
    assert not is_dicom(tmp_path / "notes")
    assert is_dicom(save(dataset, tmp_path / "IM1"))
    assert holds_dicom(tmp_path)


def test_a_folder_holds_a_series_only_if_positioned_slices_share_one(tmp_path):
    for index in range(3):
        save(picture(VOLUME[0], SeriesInstanceUID="1.2.3"), tmp_path / f"radiograph{index}.dcm")
        write_series(tmp_path, VOLUME[:1], SPACING, names=[f"single{index}.dcm"])
    (tmp_path / "empty.dcm").touch()
    (tmp_path / "cut.dcm").write_bytes((tmp_path / "single0.dcm").read_bytes()[:400])
    assert not any(map(holds_series, (tmp_path, tmp_path / "absent", tmp_path / "single0.dcm")))
    for series in "ab":
        write_series(tmp_path, VOLUME[:2], SPACING, names=[f"{series}1", f"{series}2"])
        assert holds_series(tmp_path)


@pytest.mark.parametrize("name", ["ct_head_uneven_tilt", "mr_three_series_one_folder", "ct_small_series"])
def test_real_folders_hold_a_series_even_if_it_cannot_be_read(real_data, name):
    assert holds_series(real_data / "formats/dicom" / name)


def test_file_without_a_preamble_is_read(tmp_path):
    dataset = picture(VOLUME[0])
    del dataset.file_meta
    dataset.save_as(tmp_path / "I.001", implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(read_image(tmp_path / "I.001").data, VOLUME[:1])
