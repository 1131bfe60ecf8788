from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

from densefield.images.files import read_image, write_image
from densefield.images.image import Image
from densefield.images.orientation import align_both
from densefield.images.turned_masks import check_not_turned

MASK = np.zeros((1, 24, 24, 24), np.uint8)
MASK[:, 3:10, 5:14, 12:22] = 1
NOISE = np.random.default_rng(0).normal(size=MASK.shape)
TURNED = [MASK[..., ::-1, ::-1], MASK[:, ::-1], MASK.transpose(0, 3, 2, 1)]


def placed(tmp_path, data):
    write_image(tmp_path / "a.nii", Image.from_array(data, (1, 1, 1)), overwrite=True)
    return read_image(tmp_path / "a.nii")


@pytest.mark.parametrize("turned", TURNED)
def test_an_unplaced_mask_that_fits_only_when_turned_is_refused(tmp_path, turned):
    with pytest.raises(ValueError, match="differ in orientation"):
        check_not_turned(Image.from_array(turned), placed(tmp_path, 3 * MASK + NOISE))
    truth = placed(tmp_path, MASK)
    for pair in ((Image.from_array(turned), truth), (truth, Image.from_array(turned))):
        with pytest.raises(ValueError, match="by 100% with"):
            align_both(*pair)


def test_a_right_a_faint_and_a_poor_mask_pass(tmp_path):
    for contrast in (3.0, -3.0, 0.0):
        check_not_turned(Image.from_array(MASK), placed(tmp_path, contrast * MASK + NOISE))
    truth = placed(tmp_path, MASK)
    for poor in (np.roll(MASK, (1, 1, 1), (1, 2, 3)), np.roll(MASK, 9, 1), (NOISE > 1).astype(np.uint8), 0 * MASK):
        align_both(Image.from_array(poor), truth)


def test_files_whose_headers_agree_are_not_doubted(tmp_path):
    truth = placed(tmp_path, MASK)
    align_both(replace(truth, data=TURNED[0]), truth)
    align_both(Image.from_array(TURNED[0]), Image.from_array(MASK))


def test_a_mask_drawn_on_the_stored_pixels_of_an_upside_down_photo_is_refused(tmp_path):
    stored = np.kron(MASK[0, 5], np.ones((4, 4), np.uint8))
    exif = PIL.Image.Exif()
    exif[274] = 3
    PIL.Image.fromarray(stored * 200).save(tmp_path / "a.jpg", exif=exif)
    photo = read_image(tmp_path / "a.jpg")
    check_not_turned(Image.from_array(stored[None, ::-1, ::-1]), photo)
    with pytest.raises(ValueError, match="y flipped and x flipped"):
        check_not_turned(Image.from_array(stored[None]), photo)
