import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile

from densefield.images.files import open_image, read_image, source_files, write_image
from densefield.images.labels import open_labels, read_labels
from densefield.images.orientation import align

STORED = np.random.default_rng(0).integers(0, 200, (5, 6, 7)).astype(np.uint16)
SIGNED = {"cf": 0, "c0": -32768.0, "c1": 1.0}


def save(path, data, **fields):
    axes = "ZYX"[-data.ndim :]
    tifffile.imwrite(path, data, imagej=True, metadata={"axes": axes, "vunit": "Gray Value", **fields})
    return path


@pytest.mark.parametrize(
    ("data", "fields", "expected"),
    [
        (STORED + 32668, SIGNED, STORED.astype("i2") - 100),
        (STORED.astype("i2") - 100, SIGNED, STORED.astype("i2") - 100),
        (STORED + 32768, SIGNED | {"c0": -33792.0}, STORED.astype("f4") - 1024),
        (STORED.astype("u1"), {"cf": 0, "c0": -5, "c1": 0.5, "zeroclip": True}, (STORED.astype("f4") / 2 - 5).clip(0)),
        (STORED, {"cf": 1, "c0": 1, "c1": 0, "c2": 2}, 1 + 2 * STORED.astype("f4") ** 2),
        (STORED, {"cf": 20}, STORED),
        (STORED.astype("f4"), SIGNED, STORED.astype("f4")),
    ],
)
def test_intensities_are_those_that_imagej_shows(tmp_path, data, fields, expected):
    path = save(tmp_path / "a.tif", data, **fields)
    (tmp_path / "slices").mkdir()
    for z, plane in enumerate(data):
        save(tmp_path / f"slices/{z}.tif", plane, **fields)
    write_image(tmp_path / "copy.tif", read_image(path))
    window = (slice(1, 3), slice(2, 6), slice(0, 4))
    for source in (path, tmp_path / "slices", tmp_path / "copy.tif"):
        np.testing.assert_array_equal(read_image(source).data[0], expected, strict=True)
        opened = open_image(source)
        assert opened.grid.data.dtype == expected.dtype
        np.testing.assert_array_equal(opened.voxels.read(window)[0], expected[window], strict=True)


def test_a_function_that_is_not_applied_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a\.tif calibrates its intensities with ImageJ's function 21"):
        read_image(save(tmp_path / "a.tif", STORED.astype("u1"), cf=21))


@pytest.mark.parametrize(
    ("offset", "fields"), [(0, SIGNED), (32768, SIGNED), (0, {"cf": 0, "c0": -1000, "c1": 7.8}), (0, {"cf": 21})]
)
def test_a_mask_is_not_spoiled_by_the_calibration_of_its_scan(tmp_path, offset, fields):
    path = save(tmp_path / "a.tif", STORED % 3 + offset, **fields)
    for labels in (read_labels(path), open_labels(path).read()):
        np.testing.assert_array_equal(labels.data[0], STORED % 3)


def nnunet_case(folder, spacing, **options):
    tifffile.imwrite(folder / "c.1_0000.tif", STORED, **options)
    tifffile.imwrite(folder / "c.1.tif", STORED % 2)
    (folder / "c.1.json").write_text(json.dumps({"spacing": spacing}))
    return folder / "c.1_0000.tif", folder / "c.1.tif"


@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif", "out.h5", "out.nii"])
def test_nnunets_spacing_is_read_and_results_keep_it(tmp_path, name):
    image_path, label_path = nnunet_case(tmp_path, [7.5, 0.5, 1])
    image, labels = read_image(image_path), read_labels(label_path)
    for grid in (image, labels, open_image(image_path).grid):
        assert (grid.spacing, grid.unit) == ((7.5, 0.5, 1), "mm")
    assert source_files(image_path) == [image_path, tmp_path / "c.1.json"]
    write_image(tmp_path / name, replace(image, data=labels.data))
    result = read_labels(tmp_path / name)
    assert result.spacing == pytest.approx(image.spacing)
    np.testing.assert_array_equal(align(result, like=labels).data, labels.data)


def test_nnunets_spacing_follows_the_stored_axes(tmp_path):
    path, _ = nnunet_case(tmp_path, [1, 2, 3], metadata={"axes": "XYZ"})
    assert read_image(path).spacing == (3, 2, 1)


def test_a_tiffs_own_unit_counts_if_the_side_file_agrees(tmp_path):
    microns = {"imagej": True, "resolution": (2, 2), "metadata": {"axes": "ZYX", "unit": "um", "spacing": 3}}
    for spacing in ([3, 0.5, 0.5], [1, 1, 1]):
        image_path, label_path = nnunet_case(tmp_path, spacing, **microns)
        assert align(read_labels(label_path), like=read_image(image_path)).spacing == (0.003, 0.0005, 0.0005)
    with pytest.raises(ValueError, match=r"c\.1\.json gives it \(1\.0, 1\.0, 3\.0\)"):
        read_image(nnunet_case(tmp_path, [1, 1, 3], **microns)[0])


@pytest.mark.parametrize("spacing", [[1, 2], [1, 0, 1], [1, "2", 3]])
def test_a_wrong_side_file_is_named(tmp_path, spacing):
    with pytest.raises(ValueError, match=r"c\.1\.json gives c\.1_0000\.tif the spacing"):
        read_image(nnunet_case(tmp_path, spacing)[0])


@pytest.mark.parametrize("content", ['{"shapes": []}', '["spacing"]', '{"spacing": "wide"}', ""])
def test_another_programs_json_is_passed_over(tmp_path, content):
    path, _ = nnunet_case(tmp_path, None)
    (tmp_path / "c.1.json").write_text(content)
    assert read_image(path).spacing is None
