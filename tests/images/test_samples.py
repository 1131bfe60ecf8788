"""Files written by other programs, against what each format's reference library reads in them."""

import csv
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from densefield.images.files import output_suffix, read_file, read_image, write_image
from densefield.images.image import RGB
from densefield.images.labels import read_labels
from densefield.images.orientation import align

TABLE = Path(os.environ.get("DENSEFIELD_DATA", ""), "formats/EXPECTED.tsv")
LINES = TABLE.read_text(encoding="utf-8").splitlines() if TABLE.exists() else []
ROWS = {row["file"]: row for row in csv.DictReader(LINES, delimiter="\t")}
MESSAGES = {
    "dicom/ct_head_uneven_tilt": r"1\.08.* 4 .* 7 ",
    "dicom/mr_three_series_one_folder": "3 .*series",
    "tiff/shapes_multi_size.tif": "different sizes",
}
# The table has them as stored: with alpha or inks, or lying on their side.
SHAPES = {
    "jpeg/Landscape_6.jpg": (3, 1200, 1800),
    "jpeg/pil_sample_cmyk.jpg": (3, 100, 100),
    "png/basn4a08.png": (1, 32, 32),
    "png/basn6a08.png": (3, 32, 32),
}
# These state no calibration. The table has the 1 that libraries or the format put in its place.
UNCALIBRATED = ("metaimage/fixed.mhd", "metaimage/mask_fixed.mhd", "zarr/blobs_image_v04.ome.zarr")
MILLIMETRES = {"µm": 1e-3, "micrometer": 1e-3, "nm": 1e-6, "angstrom": 1e-7}


def expected_grid(row):
    """(C, *S) and the spacing in millimetres, from the table's order of axes."""
    sizes = list(map(int, row["shape"].split("x")))
    letters = {"QQQ": "ZYX", "QYX": "ZYX", "section,row,column": "ZYX"}.get(row["axes"], row["axes"])
    spatial = [letter for letter in "ZYX" if letter in letters and (letter != "Z" or sizes[letters.index("Z")] > 1)]
    shape = [sizes[letters.index(letter)] for letter in spatial]
    shape.insert(0, int(np.prod(sizes) // np.prod(shape)))
    if not row["spacing"] or row["file"] in UNCALIBRATED:
        return tuple(shape), None
    steps = row["spacing"].split(",")
    order = letters if len(steps) == len(letters) else [letter for letter in letters if letter in "ZYX"]
    units = row["spacing_order_unit"].split()[-1].split(",")
    scales = [MILLIMETRES.get(unit, 1) for unit in units * (len(steps) // len(units))]
    return tuple(shape), [float(steps[order.index(letter)]) * scales[order.index(letter)] for letter in spatial]


@pytest.mark.parametrize("name", ROWS)
def test_a_sample_reads_as_recorded_and_its_result_overlays_it(real_data, tmp_path, name):
    row, path = ROWS[name], real_data / "formats" / name
    if name in MESSAGES:
        with pytest.raises(ValueError, match=f"(?s){MESSAGES[name]}"):
            read_image(path)
        return
    image = read_file(path, as_labels="indices" in row["trap"] or "mode P" in row["as_read"])
    shape, spacing = expected_grid(row)
    assert image.data.shape == SHAPES.get(name, shape)
    assert image.spacing == (spacing and pytest.approx(spacing, rel=1e-5))
    assert np.isnan(image.data).sum() == int(row["nan_count"])
    if "cmyk" not in name:
        found = np.nanmin(image.data), np.nanmax(image.data)
        assert found == pytest.approx((float(row["min"]), float(row["max"])), rel=1e-6)

    mask = (image.data[:1] > np.nanmean(image.data)).astype(np.uint8)
    result = tmp_path / f"result{output_suffix(path)}"
    write_image(result, replace(image, data=mask, channel_names=(), palette={}))
    back = read_labels(result)
    np.testing.assert_array_equal(align(back, image).data, mask)
    np.testing.assert_allclose(back.affine, image.affine, rtol=1e-5, atol=1e-12 if "mrc" in name else 1e-5)


def test_colours_of_inks_match_their_rgb_twin(real_data):
    inks, rgb = (read_image(real_data / f"formats/jpeg/pil_sample_{kind}.jpg").data for kind in ("cmyk", "rgb"))
    assert np.corrcoef(inks.ravel(), rgb.ravel())[0, 1] > 0.95


def test_a_slicer_segmentation_lies_on_its_scan_unless_its_segments_overlap(real_data):
    scan, labels = (
        read_image(real_data / "formats/nrrd/CTChest4.nrrd"),
        real_data / "formats/nrrd/Segmentation.seg.nrrd",
    )
    aligned = align(read_labels(labels), scan)
    lung = next(value for value, name in aligned.label_names.items() if "lung" in name)
    assert np.median(scan.data[aligned.data == lung]) < -500
    with pytest.raises(ValueError, match="overlap"):
        read_labels(labels.with_name("SegmentationOverlapping.seg.nrrd"))


def test_a_turned_photo_matches_its_upright_twin(real_data):
    upright, turned = (read_image(real_data / f"formats/jpeg/Landscape_{tag}.jpg").data for tag in (1, 6))
    assert np.abs(upright.astype(np.int16) - turned).mean() < 5


@pytest.mark.parametrize("number", [5, 17, 34, 106])
def test_misnamed_photos_are_colour_and_match_their_masks(real_data, number):
    photo = read_image(real_data / f"photos/Abyssinian_{number}.jpg")
    mask = align(read_labels(real_data / f"photos/Abyssinian_{number}_trimap.png"), photo)
    assert photo.channel_names == RGB
    assert set(np.unique(mask.data)) <= {1, 2, 3}
