"""Label maps as public data sets store them: JPEG, GIF, one-hot, OME-Zarr 0.6 and DICOM."""

from dataclasses import replace

import highdicom
import numpy as np
import PIL.Image
import pydicom
import pytest
import zarr
from dicom_files import write_series
from empty_files import cases_to_predict
from small_scans import save

import densefield
from densefield.datasets.inputs import InputSpec
from densefield.datasets.layouts import open_dataset
from densefield.datasets.loading import load_case
from densefield.images.formats.dicom.segmentation import write_segmentation
from densefield.images.label_codes import as_label
from densefield.images.labels import read_labels
from densefield.images.orientation import align


def discs(radius=17):
    y, x = np.indices((96, 120))
    return (np.hypot(y - 30, x - 37) < radius) + 2 * (np.hypot(y - 61, x - 80) < 24)


@pytest.mark.parametrize("quality", [60, 75, 95])
@pytest.mark.parametrize(
    ("levels", "labels"),
    [
        ([0, 255, 255], [0, 255, 255]),
        ([0, 128, 255], [0, 128, 255]),
        ([[0, 0, 0], [255, 255, 255], [255, 255, 255]], [0, 255, 255]),
        ([[0, 0, 0], [255, 0, 0], [0, 255, 0]], [0, "#ff0000", "#00ff00"]),
    ],
)
def test_a_jpeg_mask_gets_its_levels_back(tmp_path, quality, levels, labels):
    PIL.Image.fromarray(np.uint8(levels)[discs()]).save(tmp_path / "a.jpg", quality=quality)
    codes = read_labels(tmp_path / "a.jpg").data[0]
    assert {as_label(code) for code in np.unique(codes)} == set(labels)
    assert np.mean(np.vectorize(lambda code: str(as_label(code)))(codes) == np.array(labels, str)[discs()]) > 0.995


def test_a_thin_line_in_a_jpeg_keeps_its_level(tmp_path):
    mask = np.uint8(255) * np.eye(64, dtype=np.uint8)
    assert np.array_equal(read_labels(save(tmp_path / "a.jpg", mask)).data[0], mask)


@pytest.mark.parametrize("levels", [[0, 1, 2], [0, 235, 255]])
def test_levels_that_jpeg_has_merged_are_refused(tmp_path, levels):
    with pytest.raises(ValueError, match="changes label values"):
        read_labels(save(tmp_path / "a.jpg", np.uint8(levels)[discs()]))


def test_gif_masks_agree_whatever_the_order_of_their_palettes(tmp_path):
    for name, mask in (("both", np.uint8([0, 90, 200])[discs()]), ("one", np.uint8([0, 0, 200])[discs()])):
        assert np.array_equal(read_labels(save(tmp_path / f"{name}.gif", mask)).data[0], mask)


@pytest.mark.parametrize("first_channel", [0, 1])
@pytest.mark.parametrize("suffix", [".nii.gz", ".npy"])
def test_one_hot_labels_are_read_with_or_without_a_background_channel(tmp_path, first_channel, suffix):
    labels = np.stack([discs()] * 6)
    one_hot = np.stack([labels == label for label in range(first_channel, 3)]).astype(np.float32)
    if suffix == ".npy":
        np.save(tmp_path / "a.npy", one_hot)
    else:
        save(tmp_path / f"a{suffix}", one_hot)
    assert np.array_equal(read_labels(tmp_path / f"a{suffix}").data[0], labels)


@pytest.mark.parametrize("output", [{"name": "own"}, "own"])
def test_ome_zarr_06_has_the_axes_of_the_system_that_its_level_leads_to(tmp_path, output):
    def system(name, unit):
        return {"name": name, "axes": [{"name": axis, "type": "space", "unit": unit} for axis in "yx"]}

    steps = [{"type": "scale", "scale": [500, 250]}, {"type": "translation", "translation": [1, 2]}]
    level = {
        "path": "0",
        "coordinateTransformations": [{"type": "sequence", "output": output, "transformations": steps}],
    }
    multiscale = {
        "coordinateSystems": [system("atlas", "meter"), system("own", "micrometer")],
        "datasets": [level],
        "coordinateTransformations": [{"type": "rotation", "input": {"name": "own"}, "output": {"name": "atlas"}}],
    }
    group = zarr.create_group(
        tmp_path / "a.ome.zarr", attributes={"ome": {"version": "0.6", "multiscales": [multiscale]}}
    )
    group.create_array("0", data=discs())
    image = densefield.read_image(tmp_path / "a.ome.zarr")
    assert image.spacing == (0.5, 0.25)
    assert np.array_equal(image.data[0], discs())


def segmented_series(series, segmentation, slices=(2, 3, 6), tilt=0.0, seed=0):
    """Write a series in reverse order and its segmentation, and return the labels on the scan's grid."""
    volume = np.random.default_rng(seed).integers(0, 900, (9, 12, 16), dtype=np.int16)
    positions = [(0, tilt * z, 2.5 * z) for z in range(9)][::-1]
    write_series(series, volume, (2.5, 0.75, 0.5), positions=positions, FrameOfReferenceUID=pydicom.uid.generate_uid())
    labels = np.zeros((1, 9, 12, 16), np.uint8)
    labels[0, list(slices), 2:6, 3:9] = 1
    labels[0, slices[0], 7:11, 1:5] = 2
    image = replace(densefield.read_image(series), data=labels, label_names={0: "background", 1: "liver", 2: "spleen"})
    segmentation.parent.mkdir(parents=True, exist_ok=True)
    write_segmentation(segmentation, image, series)
    return image


@pytest.mark.parametrize("tilt", [0.0, 0.8])
@pytest.mark.parametrize("slices", [(2, 3, 6), (4,), (0, 1, 8)])
def test_a_dicom_segmentation_lies_on_its_series(tmp_path, slices, tilt):
    truth = segmented_series(tmp_path / "ct", tmp_path / "a.dcm", slices, tilt)
    labels = read_labels(tmp_path / "a.dcm")
    assert labels.label_names == {1: "liver", 2: "spleen"}
    assert np.array_equal(align(labels, like=truth).data, truth.data)


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_each_kind_of_dicom_segmentation_is_read(tmp_path, kind):
    truth = segmented_series(tmp_path / "ct", tmp_path / "ours.dcm", slices=(1, 3, 5))
    ours = pydicom.dcmread(tmp_path / "ours.dcm")
    sources = [pydicom.dcmread(path) for path in sorted((tmp_path / "ct").iterdir())]
    for source in sources:
        source.update(dict.fromkeys(["PatientSex", "StudyDate", "StudyTime", "StudyID"]) | {"SliceThickness": 1})
    segments = [highdicom.seg.SegmentDescription.from_dataset(segment) for segment in ours.SegmentSequence]
    identity = (highdicom.UID(), 2, highdicom.UID(), 1, "a", "b", "c", "d")
    highdicom.seg.Segmentation(sources, truth.data[0, ::-1], kind, segments, *identity).save_as(tmp_path / "a.dcm")
    assert np.array_equal(align(read_labels(tmp_path / "a.dcm"), like=truth).data, truth.data)


@pytest.mark.parametrize(
    ("series", "segmentation"),
    [
        ("p{n}/CT", "p{n}/1-1.dcm"),
        ("p{n}", "p{n}/contours.dcm"),
        ("images/p{n}", "labels/p{n}.seg.dcm"),
        ("LUNG-{n}/09-1{n}-2008-6{n}/3.0-NA-8{n}2", "LUNG-{n}/09-1{n}-2008-6{n}/300.0-Segmentation-9.5{n}/1-1.dcm"),
    ],
)
def test_dicom_segmentations_are_the_label_maps_of_a_data_set(tmp_path, series, segmentation):
    truths = []
    for n in range(3):
        paths = [tmp_path / pattern.format(n=n) for pattern in (series, segmentation)]
        truths.append(segmented_series(*paths, slices=(n, n + 1), seed=n).data)
    cases = open_dataset(tmp_path).cases
    assert np.array_equal([load_case(case).labels.data for case in cases], truths)


def test_a_segmentation_beside_its_series_is_no_scan(tmp_path):
    segmented_series(tmp_path / "ct", tmp_path / "ct.seg.dcm")
    assert [case.images for case in cases_to_predict([tmp_path], InputSpec(volumes=True))] == [(tmp_path / "ct",)]
