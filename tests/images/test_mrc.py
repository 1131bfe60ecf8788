import gzip
import io
from dataclasses import replace
from itertools import permutations

import mrcfile
import numpy as np
import pytest
import SimpleITK as sitk

from densefield.images.files import read_image, write_image
from densefield.images.image import Image

VOLUME = np.arange(210, dtype=np.int16).reshape(5, 6, 7)
BYTES = VOLUME.astype(np.uint8).view(np.int8)


def imod(flags):
    return np.void(bytes(40) + np.array([1146047817, flags], "<i4").tobytes() + bytes(36))


@pytest.fixture
def save(tmp_path):
    def write(data=VOLUME, **fields):
        with mrcfile.new(tmp_path / "a.mrc", data, overwrite=True) as file:
            for name, value in fields.items():
                file.header[name] = value
        return tmp_path / "a.mrc"

    return write


@pytest.mark.parametrize("mapping", list(permutations((1, 2, 3))))
def test_any_mapping_is_read_as_zyx_and_kept(save, tmp_path, mapping):
    stored = VOLUME.transpose([3 - axis for axis in mapping])
    placement = {"mx": 14, "my": 6, "mz": 5, "cella": (28, 18, 20), "origin": (1, 2, 3), "nxstart": -2}
    placement |= dict(zip(("maps", "mapr", "mapc"), mapping, strict=True))
    image = read_image(save(stored, label=b"Jane Doe", **placement))
    np.testing.assert_array_equal(image.data[0], VOLUME)
    assert (image.spacing, image.unit) == ((4e-7, 3e-7, 2e-7), "mm")
    write_image(tmp_path / "b.mrc", image)
    with mrcfile.open(tmp_path / "b.mrc") as result:
        np.testing.assert_array_equal(result.data, stored)
        assert {name: result.header[name].item() for name in placement} == placement
    assert b"Jane" not in (tmp_path / "b.mrc").read_bytes()


@pytest.mark.parametrize("cell", [(0, 0, 0), (7, 6, 5)])
def test_placeholders_are_no_spacing(save, cell):
    assert read_image(save(cella=cell)).spacing is None


def test_a_stack_of_images_is_read_as_slices_and_one_image_as_2d(save):
    assert read_image(save(ispg=0, mz=1, cella=(14, 12, 2))).spacing == (2e-7,) * 3
    assert read_image(save(VOLUME[0], cella=(14, 18, 0))).spacing == (3e-7, 2e-7)


@pytest.mark.parametrize(
    ("fields", "dtype"),
    [({}, "int8"), ({"extra2": imod(1)}, "int8"), ({"extra2": imod(0)}, "uint8"), ({"dmin": 0, "dmax": 209}, "uint8")],
)
def test_bytes_have_the_sign_that_the_header_implies(save, tmp_path, fields, dtype):
    image = read_image(save(BYTES, **fields))
    np.testing.assert_array_equal(image.data[0], BYTES.view(dtype), strict=True)
    write_image(tmp_path / "b.mrc", image)
    np.testing.assert_array_equal(read_image(tmp_path / "b.mrc").data, image.data)


def test_bytes_of_unknown_sign_are_refused(save):
    with pytest.raises(ValueError, match="-128 to 127 or from 0 to 255"):
        read_image(save(BYTES, nversion=0, dmin=0, dmax=0))


@pytest.mark.parametrize("dtype", ["<i2", ">i2", ">f4", "<f2"])
def test_careless_headers_are_read(save, dtype):
    path = save(VOLUME.astype(dtype), map=b"", machst=0, mapc=0, mapr=0, maps=0, mx=0, my=0, mz=0, nsymbt=3)
    whole = path.read_bytes()
    path.write_bytes(whole[:1024] + b"ext" + whole[1024:] + b"padding")
    np.testing.assert_array_equal(read_image(path).data[0], VOLUME)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mode": 4}, "complex"),
        ({"mode": 0, "extra2": imod(16)}, "4-bit"),
        ({"mode": 77}, "MRC header"),
        ({"mapc": 2}, "mapc"),
        ({"ispg": 401, "mz": 1}, "stack of 5 volumes"),
        ({"nx": 10**5, "ny": 10**5}, "over the limit"),
        ({"nsymbt": 2**30}, "truncated"),
    ],
)
def test_unreadable_headers_are_explained(save, fields, message):
    with pytest.raises(ValueError, match=rf"a\.mrc .*{message}"):
        read_image(save(**fields))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_truncated_file_is_never_read_short(save, pack):
    path = save()
    whole = pack(path.read_bytes())
    for length in (*range(0, len(whole), 53), len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            read_image(path)


@pytest.mark.parametrize(("dtype", "highest"), [("u1", 127), ("u1", 255), ("i4", 65535), ("i8", 2**24), ("f8", 0.5)])
def test_other_programs_read_the_values_and_spacing(tmp_path, dtype, highest):
    data = (VOLUME % 2 * np.float64(highest)).astype(dtype)
    image = Image(data[None], (4e-7, 3e-7, 2e-7), "mm", np.eye(4))
    for name in ("a.mrc", "a.mrc.gz"):
        write_image(tmp_path / name, image)
        assert mrcfile.validate(tmp_path / name, print_file=io.StringIO())
    other = sitk.ReadImage(tmp_path / "a.mrc")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(other), data)
    assert other.GetSpacing() == pytest.approx((2, 3, 4))


@pytest.mark.parametrize("dtype", ["int32", "uint64", "float64"])
def test_labels_that_would_merge_are_refused(save, tmp_path, dtype):
    with pytest.raises(ValueError, match="exactly"):
        write_image(tmp_path / "b.mrc", replace(read_image(save()), data=VOLUME[None].astype(dtype) + 2**24))
