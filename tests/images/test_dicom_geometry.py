import gzip
import shutil
from itertools import product

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from dicom_files import (
    PATIENT,
    SPACING,
    VOLUME,
    along_z,
    picture,
    save,
    write_enhanced,
    write_series,
)
from pydicom import uid
from scipy.spatial.transform import Rotation

from densefield.images.files import output_suffix, read_image, write_image
from densefield.images.image import UnorientedHeader, unoriented_image
from densefield.images.orientation import align, canonical
from densefield.images.stated_grid import DicomSeries

OBLIQUE = tuple(Rotation.from_euler("xyz", (20, -35, 50), degrees=True).as_matrix()[:2].ravel().round(6))


TO_RAS = np.array([-1, -1, 1])


def itk_grid(source):
    image = sitk.ReadImage(source)
    return [*image.GetSize(), *image.GetSpacing(), *image.GetOrigin(), *image.GetDirection()]


@pytest.mark.parametrize("orientation", [(1, 0, 0, 0, 1, 0), (0, 1, 0, 0, 0, -1), (-1, 0, 0, 0, 0, -1), OBLIQUE])
def test_series_and_its_nifti_lie_where_simpleitk_puts_the_series(tmp_path, orientation):
    folder = tmp_path / "series"
    write_series(folder, VOLUME, SPACING, origin=(-30, 12.5, 100), orientation=orientation)
    image = read_image(folder)
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    np.testing.assert_array_equal(image.data[0], sitk.GetArrayFromImage(expected))
    np.testing.assert_array_equal(image.data[0], VOLUME)
    assert (image.spacing, image.unit) == (pytest.approx(SPACING, rel=1e-5), "mm")

    output = tmp_path / f"out{output_suffix(folder)}"
    write_image(output, image)
    by_nibabel, by_itk = nibabel.load(output), sitk.ReadImage(output)
    np.testing.assert_array_equal(by_nibabel.get_fdata().T, VOLUME)
    for index in product((0, 7), (0, 5), (0, 4)):
        place = np.array(expected.TransformIndexToPhysicalPoint(index))
        np.testing.assert_allclose((image.affine @ (*index[::-1], 1))[:3], place * TO_RAS, atol=1e-3)
        np.testing.assert_allclose((by_nibabel.affine @ (*index, 1))[:3], place * TO_RAS, atol=1e-3)
        np.testing.assert_allclose(by_itk.TransformIndexToPhysicalPoint(index), place, atol=1e-3)
    np.testing.assert_array_equal(align(read_image(output), image).data, image.data)


def test_no_tag_reaches_the_image_or_its_nifti(tmp_path):
    write_series(tmp_path / "series", VOLUME, SPACING, SeriesDescription="liver of Zenobia")
    image = read_image(tmp_path / "series")
    write_image(tmp_path / "out.nii.gz", image)
    written = gzip.decompress((tmp_path / "out.nii.gz").read_bytes())
    assert image.header == DicomSeries("mm")
    assert [text for text in (*PATIENT.values(), "Zenobia", "1.2.") if text.encode() in written] == []


def test_positions_order_the_slices_whatever_their_names_and_numbers(tmp_path):
    folder = tmp_path / "скан 頭部 1.2"
    names = ["é 3", "IM1", "1.2.840.5", "b.DCM", "a.Ima"]
    write_series(folder, VOLUME, SPACING, names=names, InstanceNumber=lambda index: 3 * index % 5)
    np.testing.assert_array_equal(read_image(folder).data[0], VOLUME)


def test_tilted_gantry_gives_a_sheared_affine_that_nifti_keeps(tmp_path):
    tilt = np.radians(18.5)
    along_y = np.array([0, np.cos(tilt), -np.sin(tilt)])
    write_series(tmp_path, VOLUME, SPACING, orientation=(1, 0, 0, *along_y), positions=along_z(0, 3, 6, 9, 12))
    image = read_image(tmp_path)
    place = np.array([7 * 0.5, 0, 12]) + 5 * 0.75 * along_y
    np.testing.assert_allclose((image.affine @ (4, 5, 7, 1))[:3], place * TO_RAS, atol=1e-6)
    write_image(tmp_path / "out.nii.gz", image)
    again = read_image(tmp_path / "out.nii.gz")
    np.testing.assert_allclose(again.affine, image.affine, atol=1e-5)
    assert again.spacing == image.spacing == (3, 0.75, 0.5)


@pytest.mark.parametrize("degrees", [-30, 2, 18.5])
def test_a_tilted_series_output_lies_where_simpleitk_puts_the_series(tmp_path, degrees):
    tilt = np.radians(degrees)
    orientation = (1, 0, 0, 0, np.cos(tilt), np.sin(tilt))
    paths = write_series(tmp_path, VOLUME, SPACING, orientation=orientation, positions=along_z(7, 10, 13, 16, 19))
    write_image(tmp_path / "out.nii.gz", read_image(tmp_path))
    assert itk_grid(tmp_path / "out.nii.gz") == pytest.approx(itk_grid(list(map(str, paths))), abs=1e-5)


@pytest.mark.parametrize("places", [1, 2, 4])
@pytest.mark.parametrize("orientation", [(1, 0, 0, 0, 1, 0), OBLIQUE])
def test_rounded_positions_are_neither_uneven_nor_sheared(tmp_path, places, orientation):
    normal = np.cross(orientation[:3], orientation[3:])
    positions = (np.arange(40)[:, None] * 0.625 * normal - 123.456).round(places)
    write_series(tmp_path, np.zeros((40, 2, 2), np.int16), SPACING, orientation=orientation, positions=positions)
    image = read_image(tmp_path)
    steps = image.affine[:3, :3]
    assert image.spacing[0] == pytest.approx(0.625, abs=0.005)
    np.testing.assert_allclose(steps.T @ steps, np.diag(np.square(image.spacing)), atol=1e-6)


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        (along_z(0, 4, 8, 9.08, 16.08), r"gaps of 1\.08, 4, 7 mm.* 4 mm from 0001\.dcm to 0003\.dcm; 1\.08 mm from"),
        (along_z(0, 2, 6, 8, 10), r"4 mm from 0002\.dcm to 0003\.dcm.* 1 slice\(s\) are missing"),
        (along_z(0, 0.1, 0.2, 0.4, 0.5), r"gaps of 0\.1, 0\.2 mm"),
        (along_z(0, 2, 4, 6, 8.2), r"gaps of 2, 2\.2 mm"),
        (along_z(0, 2, 4, 0, 2), r"5 slices at only 3 position\(s\): 0001\.dcm and 0004\.dcm"),
        ([(0, 0, 0), (0, 0, 1), (3, 0, 2), (0, 0, 3), (0, 0, 4)], r"shifted .* 0003\.dcm lies 3 mm"),
    ],
)
def test_irregular_positions_are_named(tmp_path, positions, message):
    write_series(tmp_path, VOLUME, SPACING, positions=positions)
    with pytest.raises(ValueError, match=message):
        read_image(tmp_path)


def test_single_slice_is_2d_and_keeps_its_place(tmp_path):
    (path,) = write_series(tmp_path, VOLUME[:1], SPACING, origin=(1, 2, 3), orientation=(0, 1, 0, 0, 0, -1))
    for image in (read_image(path), read_image(tmp_path)):
        assert (image.data.shape, image.spacing) == ((1, 6, 8), (0.75, 0.5))
        np.testing.assert_allclose(image.affine @ (4, 2, 1), (-1, -3, 0, 1))
        np.testing.assert_array_equal(align(unoriented_image(VOLUME[:1], UnorientedHeader()), image).data, VOLUME[:1])


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
@pytest.mark.parametrize("origin", [(0, 0, 0), (10, 20, -75.7)])
@pytest.mark.parametrize("orientation", [(1, 0, 0, 0, 1, 0), (0, 1, 0, 0, 0, -1), (1, 0, 0, 0, 0, -1), OBLIQUE])
def test_a_single_slices_output_lies_where_simpleitk_puts_the_slice(tmp_path, orientation, origin, suffix):
    tags = {"origin": origin, "orientation": orientation, "SliceThickness": 5, "SpacingBetweenSlices": 6}
    (path,) = write_series(tmp_path, VOLUME[:1], SPACING, **tags)
    image = read_image(path)
    write_image(tmp_path / f"out{suffix}", align(canonical(image), like=image))
    assert itk_grid(tmp_path / f"out{suffix}") == pytest.approx(itk_grid(path), abs=1e-4)
    np.testing.assert_array_equal(align(read_image(tmp_path / f"out{suffix}"), image).data, VOLUME[:1])


@pytest.mark.parametrize(("thickness", "depth"), [(5, 5), (0, 1), (None, 1), ([1, 2], 1)])
def test_a_single_slices_output_is_as_deep_as_the_slice_is_thick(tmp_path, thickness, depth):
    (path,) = write_series(tmp_path, VOLUME[:1], SPACING, SliceThickness=thickness)
    write_image(tmp_path / "out.nii", read_image(path))
    assert sitk.ReadImage(tmp_path / "out.nii").GetSpacing() == (0.5, 0.75, depth)


def test_a_radiographs_output_lies_where_simpleitk_puts_the_radiograph(tmp_path):
    tags = {"sop_class": uid.DigitalXRayImageStorageForPresentation, "ImagerPixelSpacing": [0.25, 0.5]}
    path = save(picture(VOLUME[0], **tags), tmp_path / "a.dcm")
    write_image(tmp_path / "out.nii.gz", read_image(path))
    source, output = sitk.ReadImage(path), sitk.ReadImage(tmp_path / "out.nii.gz")
    assert output.TransformIndexToPhysicalPoint((7, 5)) == source.TransformIndexToPhysicalPoint((7, 5, 0))[:2]


@pytest.mark.parametrize(
    ("tags", "spacing"),
    [
        ({"PixelSpacing": [0.1, 0.2], "ImagerPixelSpacing": [0.3, 0.4]}, (0.1, 0.2)),
        ({"PixelSpacing": [0, 0], "ImagerPixelSpacing": [0.3, 0.4]}, (0.3, 0.4)),
        ({}, None),
    ],
)
def test_radiograph_is_unplaced_and_has_only_a_stated_spacing(tmp_path, tags, spacing):
    image = read_image(save(picture(VOLUME[0], **tags), tmp_path / "chest.dcm"))
    assert (image.spacing, image.unit, image.header) == (spacing, spacing and "mm", UnorientedHeader())


def test_enhanced_file_is_placed_and_scaled_frame_by_frame(tmp_path):
    depths, slopes = [4, 0, 8, 2, 6], [1, 2, 3, 4, 5]
    image = read_image(write_enhanced(tmp_path / "a.dcm", VOLUME, SPACING[1:], along_z(*depths), slopes=slopes))
    np.testing.assert_array_equal(image.data[0], (VOLUME * np.reshape(slopes, (5, 1, 1)))[np.argsort(depths)])
    np.testing.assert_allclose(image.affine @ (4, 1, 1, 1), (-0.5, -0.75, 8, 1))
    with pytest.raises(ValueError, match=r"3 mm from b\.dcm frame 4 to b\.dcm frame 5"):
        read_image(write_enhanced(tmp_path / "b.dcm", VOLUME, SPACING[1:], along_z(0, 1, 2, 3, 6)))


def test_real_series_lies_where_simpleitk_puts_it(real_data):
    folder = real_data / "formats/dicom/ct_small_series"
    image = read_image(folder)
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    np.testing.assert_array_equal(image.data[0], sitk.GetArrayFromImage(expected))
    place = expected.TransformIndexToPhysicalPoint((87, 127, 16)) * TO_RAS
    np.testing.assert_allclose((image.affine @ (16, 127, 87, 1))[:3], place, atol=1e-3)


def test_real_tilted_slices_are_refused_whole_but_read_where_even(real_data, tmp_path):
    folder = real_data / "formats/dicom/ct_head_uneven_tilt"
    with pytest.raises(ValueError, match=r"1\.08, 4, 7 mm"):
        read_image(folder)
    for number in (15, 16, 17):
        shutil.copy(folder / f"{number}.dcm", tmp_path)
    place = sitk.ReadImage(tmp_path / "17.dcm").TransformIndexToPhysicalPoint((511, 300, 0)) * TO_RAS
    np.testing.assert_allclose((read_image(tmp_path).affine @ (2, 300, 511, 1))[:3], place, atol=1e-3)
