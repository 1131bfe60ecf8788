from dataclasses import replace

import numpy as np
import pytest

from densefield.images.files import read_file, read_image, write_image
from densefield.images.image import RGB, Image

VOLUME = np.arange(210).reshape(5, 6, 7)


@pytest.fixture
def save(tmp_path):
    def write(array):
        np.save(tmp_path / "a.npy", array)
        return tmp_path / "a.npy"

    return write


@pytest.mark.parametrize("array", [np.asfortranarray(VOLUME), VOLUME.astype(">f4"), VOLUME > 9])
def test_any_storage_gives_plain_numbers(save, array):
    image = read_image(save(array))
    np.testing.assert_array_equal(image.data, array[None])
    assert (image.data.flags.c_contiguous, image.data.dtype.isnative, image.spacing) == (True, True, None)
    assert image.data.dtype != bool


@pytest.mark.parametrize("array", [np.array([[{}]]), np.ones((2, 2), complex), np.ones((0, 2))])
def test_objects_and_other_non_images_are_refused(save, array):
    with pytest.raises(ValueError, match="expected an array of real numbers"):
        read_image(save(array))


def test_truncated_and_oversized_files_are_refused(save):
    path = save(VOLUME)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        read_image(path)
    with path.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<u1", "fortran_order": False, "shape": (10**6,) * 2})
    with pytest.raises(ValueError, match="over the limit"):
        read_image(path)


@pytest.mark.parametrize(("shape", "axes"), [((5, 6, 7), "XYZ"), ((1, 5, 6, 7), None), ((5, 6, 7, 1), "ZYXC")])
def test_a_result_overlays_its_source(save, tmp_path, shape, axes):
    image = read_image(save(VOLUME.reshape(shape)), axes=axes)
    write_image(tmp_path / "b.NPY", replace(image, data=image.data % 3))
    np.testing.assert_array_equal(np.load(tmp_path / "b.NPY"), VOLUME.reshape(shape) % 3, strict=True)


def test_colour_is_written_only_where_the_same_axes_read_it_back(save, tmp_path):
    photo = read_image(save(VOLUME[..., :3].astype(np.uint8)), axes="YXC")
    write_image(tmp_path / "b.npy", photo)
    assert read_file(tmp_path / "b.npy", as_labels=True, axes="YXC").channel_names == RGB
    with pytest.raises(ValueError, match="in colour"):
        write_image(tmp_path / "b.npy", Image(photo.data, None, None, photo.affine, channel_names=RGB), overwrite=True)
