from dataclasses import replace

import h5py
import mrcfile
import nibabel
import nrrd
import numpy as np
import PIL.Image
import pytest
import SimpleITK
import tifffile
from dicom_files import VOLUME, write_series

from densefield.images.files import open_image, read_image, remove_image, write_image
from densefield.images.image import Image
from densefield.images.label_codes import as_code, as_drawn
from densefield.images.labels import open_labels, read_labels
from densefield.images.lazy import lazy_of
from densefield.images.orientation import align, canonical
from densefield.images.piecewise import write_lazy

PLACED = [".nii", ".nii.gz", ".hdr", ".nrrd", ".nhdr", ".mha", ".mhd"]
IN_PARTS = [".tif", ".ome.tif", ".h5", ".zarr", ".npy"]
VALUES = (0, 4, as_code("#ff0000"), as_code(0.1), -7)
LABELS = np.random.default_rng(0).integers(0, 5, (1, 6, 6, 6), np.uint8)
TURNS = {
    "RAS": np.eye(3),
    "LPS": np.diag([-1.0, -1, 1]),
    "sagittal": np.array([[0, 0, -1.0], [1, 0, 0], [0, -1, 0]]),
}


def probabilities(shape=(4, 6, 7), values=VALUES, dtype="f4"):
    data = np.random.default_rng(0).random((len(values), *shape)).astype(dtype)
    return replace(Image.from_array(data, (2.0,) * len(shape)), label_values=values)


def scan(path, turn, data=LABELS):
    affine = np.eye(4)
    affine[:3] = np.column_stack([TURNS[turn] * [0.5, 0.75, 2], [10, -20, 30]])
    nibabel.save(nibabel.Nifti1Image(data[0].T, affine), path)
    return read_image(path)


@pytest.mark.parametrize("suffix", PLACED + IN_PARTS)
@pytest.mark.parametrize(("shape", "dtype"), [((4, 6, 7), "f4"), ((6, 7), "f8")])
def test_label_values_are_read_back_from_a_moved_file(tmp_path, suffix, shape, dtype):
    image = probabilities(shape, dtype=dtype)
    (tmp_path / "here").mkdir()
    write_image(tmp_path / f"here/whole{suffix}", image)
    write_lazy(tmp_path / f"here/pieces{suffix}", lazy_of(image), scratch=tmp_path)
    moved = (tmp_path / "here").rename(tmp_path / "there")
    for path in (moved / f"whole{suffix}", moved / f"pieces{suffix}"):
        result = read_image(path)
        assert result.label_values == VALUES
        np.testing.assert_array_equal(result.data, image.data)
        if suffix in IN_PARTS:
            assert open_image(path).grid.label_values == VALUES
        remove_image(path)
    assert not list(moved.iterdir())


@pytest.mark.parametrize("suffix", [*PLACED, ".tif", ".ome.tif", ".npy"])
def test_other_programs_read_probabilities_of_many_classes(tmp_path, suffix):
    image = probabilities(values=tuple(range(-1000, 1000, 10)))
    write_image(path := tmp_path / f"a{suffix}", image)
    assert read_image(path).label_values == image.label_values
    arrays = []
    if suffix in PLACED:
        arrays.append(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)))
    if suffix in (".nii", ".nii.gz", ".hdr"):
        arrays.append(nibabel.load(path).get_fdata())
    if suffix == ".nrrd":
        arrays.append(nrrd.read(str(path))[0])
    if suffix.endswith(".tif"):
        arrays.append(tifffile.imread(path))
    if suffix == ".npy":
        arrays += [np.load(path), np.load(path, mmap_mode="r")]
    for array in arrays:
        np.testing.assert_array_equal(np.sort(array, axis=None), np.sort(image.data, axis=None))


@pytest.mark.parametrize("name", ["a.hdr", "a.h5"])
def test_label_values_are_kept_in_analyzes_and_itks_layouts(tmp_path, name):
    if name == "a.hdr":
        nibabel.save(nibabel.AnalyzeImage(np.zeros((7, 6, 4), "u1"), np.eye(4)), tmp_path / name)
    else:
        SimpleITK.WriteImage(SimpleITK.Image(7, 6, 4, SimpleITK.sitkUInt8), tmp_path / name)
    source = read_image(tmp_path / name)
    write_image(path := tmp_path / f"out_{name}", probabilities().on_grid_of(source))
    result = read_image(path)
    assert (result.label_values, type(result.header)) == (VALUES, type(source.header))
    assert SimpleITK.ReadImage(path).GetSize()[:3] == (7, 6, 4)
    if name == "a.hdr":
        np.testing.assert_array_equal(nibabel.load(path).get_fdata().T, result.data)


@pytest.mark.parametrize("suffix", PLACED + IN_PARTS)
def test_label_values_do_not_pass_to_other_results(tmp_path, suffix):
    write_image(tmp_path / f"a{suffix}", probabilities())
    source = read_image(tmp_path / f"a{suffix}")
    for result in (replace(source, data=source.data.argmax(0)[None]), Image.from_array(source.data).on_grid_of(source)):
        write_image(path := tmp_path / f"b{suffix}", result, overwrite=True)
        assert read_image(path, axes="CZYX").label_values == ()
    assert as_drawn(replace(source, data=np.zeros((1, 4, 6, 7), int)), [0]).label_values == ()


def test_a_foreground_channel_keeps_both_labels(tmp_path):
    write_image(tmp_path / "a.tif", replace(probabilities(values=(4,)), label_values=(0, 4)))
    assert read_image(tmp_path / "a.tif").label_values == (0, 4)


def test_a_header_that_another_program_reused_gives_no_label_values(tmp_path):
    write_image(tmp_path / "a.nii", probabilities())
    source = nibabel.load(tmp_path / "a.nii")
    for channels, expected in ((5, VALUES), (2, ())):
        nibabel.save(nibabel.Nifti1Image(source.get_fdata()[..., :channels], None, source.header), tmp_path / "b.nii")
        assert read_image(tmp_path / "b.nii").label_values == expected


@pytest.mark.parametrize("suffix", [*IN_PARTS, ".mrc"])
@pytest.mark.parametrize("turn", TURNS)
def test_a_result_in_an_unplaced_format_keeps_its_place(tmp_path, suffix, turn):
    source = scan(tmp_path / "scan.nii", turn)
    write_image(path := tmp_path / f"result{suffix}", source)
    result = read_labels(path)
    np.testing.assert_array_equal(result.data, source.data)
    assert result.spacing == source.spacing
    upright = canonical(source)
    np.testing.assert_array_equal(align(result, like=upright).data, upright.data)
    assert open_labels(path) is None  # its windows would be paired by index

    # A mask that another program drew on the result sees only its indices.
    np.testing.assert_array_equal(align(Image.from_array(LABELS), like=result).data, LABELS)
    if suffix == ".mrc":
        assert mrcfile.validate(path)


@pytest.mark.parametrize("palette", [{}, {1: (255, 0, 0)}])
def test_a_png_of_a_slice_keeps_its_place(tmp_path, palette):
    source = scan(tmp_path / "scan.nii", "LPS", LABELS[:, :1])
    write_image(tmp_path / "a.png", replace(source, palette=palette))
    upright = canonical(source)
    np.testing.assert_array_equal(align(read_labels(tmp_path / "a.png"), like=upright).data, upright.data)
    with PIL.Image.open(tmp_path / "a.png") as picture:
        np.testing.assert_array_equal(picture, source.data[0])


def test_a_series_that_lies_along_the_worlds_axes_is_placed_too(tmp_path):
    write_series(tmp_path / "series", VOLUME, (1, 1, 1), orientation=(-1, 0, 0, 0, -1, 0))
    write_image(tmp_path / "a.tif", read_image(tmp_path / "series"))
    assert open_image(tmp_path / "a.tif") is None


def test_a_place_that_no_longer_fits_is_dropped_and_a_damaged_one_is_named(tmp_path):
    write_image(tmp_path / "a.h5", scan(tmp_path / "scan.nii", "LPS"))
    with h5py.File(tmp_path / "a.h5") as source, h5py.File(tmp_path / "b.h5", "w") as cropped:
        cropped["data"] = source["data"][1:]
        cropped["data"].attrs.update(source["data"].attrs)
    assert open_image(tmp_path / "b.h5") is not None
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["data"].attrs["densefield"] = file["data"].attrs["densefield"][:-5]
    with pytest.raises(ValueError, match=r"a\.h5 is truncated or damaged"):
        read_image(tmp_path / "a.h5")
