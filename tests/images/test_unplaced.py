import numpy as np
import PIL.Image
import pytest

from densefield.images import Image, align, read_image, write_image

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
