import subprocess
import sys

import numpy as np
import PIL.Image
import pytest

from densefield.images import guards
from densefield.images.files import read_file, read_image, write_image
from densefield.images.image import RGB, Image
from densefield.images.orientation import align

PIXELS = np.arange(42, dtype=np.uint8).reshape(1, 6, 7)


@pytest.fixture
def saved(tmp_path):
    def round_trip(name, spacing=None, affine=None, data=PIXELS):
        affine = np.eye(4)[:, [1, 0, 3]] if affine is None else np.array(affine, float)
        write_image(tmp_path / name, Image(data, spacing, "mm" if spacing else None, affine))
        return read_image(tmp_path / name)

    return round_trip


@pytest.mark.parametrize("name", ["b.png", "b.tif"])
def test_a_file_without_calibration_matches_one_with(saved, name):
    calibrated, bare = saved("a.tif", (0.5, 0.25)), saved(name)
    for image, like in ((bare, calibrated), (calibrated, bare)):
        result = align(image, like)
        np.testing.assert_array_equal(result.data, PIXELS)
        assert (result.spacing, result.channel_names) == (like.spacing, image.channel_names)


def test_different_calibrations_or_shapes_do_not_match(saved):
    image = saved("a.tif", (0.5, 0.25))
    with pytest.raises(ValueError, match=r"0\.5×0\.25 mm; expected 7×6 voxels of 0\.25×0\.5 mm"):
        align(saved("b.tif", (0.25, 0.5)), image)
    with pytest.raises(ValueError, match="6×7 voxels of no stated size"):
        align(saved("b.png", data=PIXELS.swapaxes(1, 2)), image)


def test_nifti_matches_a_tiff_only_where_no_flip_is_in_question(saved):
    tiff = saved("a.tif")
    shifted = saved("b.nii", (1, 1), [[0, 1, 40], [1, 0, 9], [0, 0, 3], [0, 0, 1]])
    np.testing.assert_array_equal(align(tiff, shifted).data, PIXELS)
    mirrored = saved("c.nii", (1, 1), [[0, -1, 6], [1, 0, 0], [0, 0, 0], [0, 0, 1]])
    for pair in ((tiff, mirrored), (mirrored, tiff)):
        with pytest.raises(ValueError, match="might need a flip"):
            align(*pair)


def test_a_mask_drawn_on_an_unturned_photo_is_explained(saved, tmp_path):
    exif = PIL.Image.Exif()
    exif[274] = 6
    PIL.Image.fromarray(PIXELS[0]).save(tmp_path / "a.jpg", exif=exif)
    with pytest.raises(ValueError, match="EXIF orientation"):
        align(saved("a.png"), read_image(tmp_path / "a.jpg"))


@pytest.mark.parametrize("suffix", [".H5", ".ome.zarr", ".npy", ".mrc", ".map.gz"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", ">u2", "int64", "float16", "float64", "longdouble"])
@pytest.mark.parametrize("shape", [(1, 6, 7), (1, 3, 6, 7), (3, 6, 7), (2, 3, 6, 7)])
def test_array_formats_keep_voxels_and_spacing(tmp_path, suffix, dtype, shape):
    data = np.random.default_rng(0).integers(0, 120, shape).astype(dtype)
    spacing = (0.9, 0.0022314, 0.00025)[4 - len(shape) :]
    path, written = tmp_path / f"细胞 é{suffix}", Image(data, spacing, "mm", np.eye(4)[:, 4 - len(shape) :])
    if shape[0] > 1 and suffix in (".mrc", ".map.gz"):
        with pytest.raises(ValueError, match="MRC holds one"):
            write_image(path, written)
        return
    write_image(path, written)
    image = read_image(path, axes="ZYX"[4 - len(shape) :])
    np.testing.assert_array_equal(image.data, data)
    assert image.spacing == (None if suffix == ".npy" else pytest.approx(spacing, rel=1e-6))
    assert image.channel_names == ()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["a.h5", "a.zarr", "a.mrc"])
@pytest.mark.parametrize("shape", [(3, 6, 7), (3, 2, 6, 7)])
def test_a_colour_mask_stays_one(tmp_path, name, shape):
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    write_image(tmp_path / name, Image(data, None, None, np.eye(4)[:, 4 - len(shape) :], channel_names=RGB))
    mask = read_file(tmp_path / name, as_labels=True)
    np.testing.assert_array_equal(mask.data, data, strict=True)
    assert (mask.channel_names, mask.spacing) == (RGB, None)


@pytest.mark.parametrize("name", ["a.h5", "a.zarr", "a.mrc"])
def test_only_a_scans_spacing_without_a_unit_is_written_as_millimetres(saved, tmp_path, name):
    scan = saved("a.nii", (2, 3), [[0, 3, 0], [2, 0, 0], [0, 0, 0], [0, 0, 1]])
    for header, unit in ((scan.header, "mm"), (None, None)):
        write_image(tmp_path / name, Image(scan.data, (2, 3), None, scan.affine, header), overwrite=True)
        assert read_image(tmp_path / name).unit == unit


@pytest.mark.parametrize("name", ["a.h5", "a.zarr", "a.mrc", "a.npy"])
def test_what_memory_cannot_hold_is_refused(saved, monkeypatch, name):
    monkeypatch.setattr(guards, "memory_limit", lambda: 100)
    with pytest.raises(ValueError, match="memory"):
        saved(name, data=PIXELS.astype(np.float32))


FILL_THE_DISK = """
import resource, sys
from pathlib import Path
import numpy as np
from densefield.images.files import write_image
from densefield.images.image import Image

resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))
for path in Path(sys.argv[1]).iterdir():
    for side in (8, 40):
        noise = np.random.default_rng(0).random((1, side, side, side), "f")
        try:
            write_image(path, Image(noise, None, None, np.eye(4)), overwrite=True)
        except OSError as error:
            if str(error).startswith(f"cannot write {path}: "):
                continue
        sys.exit(f"{path} was written, or not named")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_is_an_error_that_leaves_the_old_file(saved, tmp_path):
    names = {"a.h5", "a.zarr", "a.mrc", "a.mrc.gz", "a.npy", "a.tif"}
    for name in names:
        saved(name)
    child = subprocess.run([sys.executable, "-B", "-c", FILL_THE_DISK, tmp_path], capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
    assert {path.name for path in tmp_path.iterdir()} == names
    for name in names:
        np.testing.assert_array_equal(read_image(tmp_path / name).data, PIXELS)
