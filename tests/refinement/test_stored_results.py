from dataclasses import replace

import nibabel
import numpy as np
import pytest
import tifffile

import densefield
from densefield.images.files import read_image, write_image

MASK = np.zeros((12, 12, 12), np.uint8)
MASK[2:8, 1:6, 6:11] = 1
PROBABILITIES = np.stack([0.9 - 0.8 * MASK, 0.1 + 0.8 * MASK]).astype(np.float32)


@pytest.fixture
def scan(tmp_path, monkeypatch):
    """A scan with axes LPS, beside its truth with axes RAS."""
    monkeypatch.chdir(tmp_path)
    turned = nibabel.affines.from_matvec(np.diag([-1.0, -1, 1]), [11, 11, 0])
    nibabel.save(nibabel.Nifti1Image(100 * MASK.T, turned), "scan.nii")
    nibabel.save(nibabel.Nifti1Image(4 * MASK.T[::-1, ::-1], np.eye(4)), "truth.nii")
    return read_image("scan.nii")


def dice_after_refining(prediction, **options):
    densefield.refine_files(prediction, "scan.nii", out="refined.tif", progress=False, **options)
    return densefield.evaluate("refined.tif", "truth.nii", progress=False).summary["mean"]["dice"]


@pytest.mark.parametrize("name", ["p.tif", "p.h5", "p.npy"])
@pytest.mark.parametrize("options", [{}, {"axes": "ZYX"}, {"tile": 8}], ids=str)
def test_stored_probabilities_keep_their_labels_and_their_place(scan, name, options):
    write_image(name, replace(scan, data=PROBABILITIES, label_values=(0, 4)))
    assert dice_after_refining(name, **options) == 1


def test_another_programs_tiff_takes_the_place_of_its_scan(scan):
    tifffile.imwrite(
        "p.tif", PROBABILITIES.swapaxes(0, 1), imagej=True, resolution=(1, 1), metadata={"axes": "ZCYX", "unit": "mm"}
    )
    assert dice_after_refining("p.tif", label_values=(0, 4)) == 1


@pytest.mark.parametrize("tile", [None, 8])
def test_another_programs_mirrored_tiff_is_not_scored(scan, tile):
    tifffile.imwrite("labels.tif", 4 * MASK)
    with pytest.raises(ValueError, match="differ in orientation"):
        densefield.evaluate("labels.tif", "truth.nii", tile=tile, progress=False)
