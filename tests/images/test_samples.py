"""Files written by other programs."""

import csv

import numpy as np
import pytest

from densefield.images import RGB, align, read_image, read_labels


def test_scientific_tiffs_match_their_record(real_data):
    with (real_data / "formats/EXPECTED.tsv").open(encoding="utf-8") as table:
        rows = [row for row in csv.DictReader(table, delimiter="\t") if row["read_with"] == "tifffile"]
    assert rows
    for row in rows:
        path = real_data / "formats" / row["file"]
        if "multi_size" in path.name:
            with pytest.raises(ValueError, match="different sizes"):
                read_image(path)
            continue
        image = (read_labels if "palette" in path.name else read_image)(path)
        sizes = dict(zip(row["axes"], map(int, row["shape"].split("x")), strict=True))
        assert image.data.shape == (int(row["channels"]), *(sizes[axis] for axis in "QZYX" if axis in sizes)), path
        assert image.data.dtype == row["dtype"], path
        assert image.data.max() == pytest.approx(float(row["max"])), path
        assert (image.spacing is None) == (not row["spacing"]), path


def test_imagej_calibration(real_data):
    image = read_image(real_data / "formats/tiff/Bead_Image1_crop.tif")
    assert image.spacing == pytest.approx((0.125e-3, 0.0224919e-3, 0.0224919e-3), rel=1e-5)


def test_a_turned_photo_matches_its_upright_twin(real_data):
    upright, turned = (read_image(real_data / f"formats/jpeg/Landscape_{tag}.jpg").data for tag in (1, 6))
    assert np.abs(upright.astype(np.int16) - turned).mean() < 5


@pytest.mark.parametrize("number", [5, 17, 34, 106])
def test_misnamed_photos_are_colour_and_match_their_masks(real_data, number):
    photo = read_image(real_data / f"photos/Abyssinian_{number}.jpg")
    mask = align(read_labels(real_data / f"photos/Abyssinian_{number}_trimap.png"), photo)
    assert photo.channel_names == RGB
    assert set(np.unique(mask.data)) <= {1, 2, 3}
