import gzip
import re
import shutil
import tracemalloc
from itertools import product

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_files import PATIENT, new_dataset, picture, save, write_enhanced, write_series
from pydicom import uid
from pydicom.encaps import encapsulate
from scipy.spatial.transform import Rotation

from densefield.images import RGB, align, canonical, guards, output_suffix, read_image, read_labels, write_image
from densefield.images.formats.dicom import holds_dicom, holds_series, is_dicom
from densefield.images.unplaced import Unplaced, unplaced_image

VOLUME = np.random.default_rng(0).integers(-1000, 2000, (5, 6, 8), dtype=np.int16)
COLOURS = np.random.default_rng(1).integers(0, 256, (6, 8, 3), dtype=np.uint8)
SPACING = (2.5, 0.75, 0.5)
OBLIQUE = tuple(Rotation.from_euler("xyz", (20, -35, 50), degrees=True).as_matrix()[:2].ravel().round(6))
TO_RAS = np.array([-1, -1, 1])


def along_z(*depths):
    return [(0, 0, depth) for depth in depths]


def itk_grid(source):
    image = sitk.ReadImage(source)
    return [*image.GetSize(), *image.GetSpacing(), *image.GetOrigin(), *image.GetDirection()]


def compressed(dataset, syntax, stream):
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encapsulate([bytes(stream)])
    dataset["PixelData"].VR = "OB"
    return dataset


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
    assert image.header is None
    assert [text for text in (*PATIENT.values(), "Zenobia", "1.2.") if text.encode() in written] == []


def test_positions_order_the_slices_whatever_their_names_and_numbers(tmp_path):
    folder = tmp_path / "скан 頭部 1.2"
    names = ["é 3", "IM1", "1.2.840.5", "b.DCM", "a.Ima"]
    write_series(folder, VOLUME, SPACING, names=names, InstanceNumber=lambda index: 3 * index % 5)
    np.testing.assert_array_equal(read_image(folder).data[0], VOLUME)


def test_each_slice_has_its_own_rescale(tmp_path):
    write_series(tmp_path, VOLUME, SPACING, RescaleSlope=lambda z: 1 + z / 4, RescaleIntercept=lambda z: -100 * z)
    z = np.arange(5)[:, None, None]
    np.testing.assert_array_equal(read_image(tmp_path).data[0], VOLUME * (1 + z / 4) - 100 * z)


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


@pytest.mark.parametrize(
    ("keyword", "value", "message"),
    [
        ("ImageOrientationPatient", [0, 1, 0, 0, 0, -1], r"mixes orientations.* 0003\.dcm"),
        ("PixelSpacing", [1, 1], r"mixes pixel sizes.* 0003\.dcm"),
        ("ImagePositionPatient", None, r"0003\.dcm has no ImagePositionPatient"),
        ("ImagePositionPatient", [1, 2], r"0003\.dcm .*ImagePositionPatient is not 3"),
        ("Rows", 3, r"0001\.dcm is 8×6 MONOCHROME2, but 0003\.dcm is 8×3"),
        ("RescaleSlope", 0, r"0003\.dcm .*RescaleSlope is 0"),
        ("ImageType", ["ORIGINAL", "PRIMARY", "MOSAIC"], r"0003\.dcm is a Siemens mosaic"),
    ],
)
def test_slice_unlike_the_others_is_named(tmp_path, keyword, value, message):
    path = write_series(tmp_path, VOLUME, SPACING)[2]
    dataset = pydicom.dcmread(path)
    setattr(dataset, keyword, value)
    save(dataset, path)
    with pytest.raises(ValueError, match=message):
        read_image(tmp_path)


def test_several_series_are_named_without_the_patient(tmp_path):
    write_series(tmp_path, VOLUME, SPACING, SeriesNumber=3, SeriesDescription="venous")
    write_series(tmp_path, VOLUME[:1], SPACING, names=["scout"], SeriesNumber=7)
    with pytest.raises(ValueError, match=r"2 DICOM series.* series 3 'venous' \(5 files.* series 7 \(1 file") as error:
        read_image(tmp_path)
    assert not any(text in str(error.value) for text in PATIENT.values())


def test_other_things_in_a_series_folder_are_passed_over(tmp_path):
    first, *_ = write_series(tmp_path, VOLUME, SPACING)
    for name in ("._0001.dcm", ".DS_Store", "README", "mask.nii.gz", "preview.JPG", "0001.json", "DICOMDIR"):
        (tmp_path / name).write_bytes(b"not a slice")
    (tmp_path / "older").mkdir()
    shutil.copy(first, tmp_path / "older")
    save(new_dataset(uid.BasicTextSRStorage), tmp_path / "report.dcm")
    save(new_dataset(uid.RTStructureSetStorage), tmp_path / "contours")
    save(new_dataset("1.3.12.2.1107.5.9.1"), tmp_path / "private.dcm")
    save(picture(VOLUME[0], sop_class=uid.SegmentationStorage), tmp_path / "segments.dcm")
    np.testing.assert_array_equal(read_image(tmp_path).data[0], VOLUME)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (new_dataset(uid.RTStructureSetStorage), "is a DICOM RT Structure Set object"),
        (picture(VOLUME, sop_class=uid.SegmentationStorage), "is a DICOM Segmentation object"),
        (picture(VOLUME, ImagePositionPatient=[0, 0, 0]), "5 frames with no position each"),
        (compressed(picture(VOLUME[0]), uid.MPEG2MPML, b"film"), "MPEG2 .* cannot be decoded"),
    ],
)
def test_unsupported_objects_say_what_they_are(tmp_path, dataset, message):
    with pytest.raises(ValueError, match=message):
        read_labels(save(dataset, tmp_path / "a.dcm"))


def test_dicom_is_told_by_content(tmp_path):
    dataset = picture(VOLUME[0])
    for name in ("DICOMDIR", ".hidden", "a.tif"):
        save(dataset, tmp_path / name)
    (tmp_path / "notes").write_text("DICM")
    assert not holds_dicom(tmp_path)
    assert not is_dicom(tmp_path / "notes")
    assert is_dicom(save(dataset, tmp_path / "IM1"))
    assert holds_dicom(tmp_path)


def test_a_folder_holds_a_series_only_if_positioned_slices_share_one(tmp_path):
    for index in range(3):
        save(picture(VOLUME[0], SeriesInstanceUID="1.2.3"), tmp_path / f"radiograph{index}.dcm")
        write_series(tmp_path, VOLUME[:1], SPACING, names=[f"single{index}.dcm"])
    (tmp_path / "empty.dcm").touch()
    (tmp_path / "cut.dcm").write_bytes((tmp_path / "single0.dcm").read_bytes()[:400])
    assert not any(map(holds_series, (tmp_path, tmp_path / "absent", tmp_path / "single0.dcm")))
    for series in "ab":
        write_series(tmp_path, VOLUME[:2], SPACING, names=[f"{series}1", f"{series}2"])
        assert holds_series(tmp_path)


@pytest.mark.parametrize("name", ["ct_head_uneven_tilt", "mr_three_series_one_folder", "ct_small_series"])
def test_real_folders_hold_a_series_even_if_it_cannot_be_read(real_data, name):
    assert holds_series(real_data / "formats/dicom" / name)


def test_file_without_a_preamble_is_read(tmp_path):
    dataset = picture(VOLUME[0])
    del dataset.file_meta
    dataset.save_as(tmp_path / "I.001", implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(read_image(tmp_path / "I.001").data, VOLUME[:1])


def test_single_slice_is_2d_and_keeps_its_place(tmp_path):
    (path,) = write_series(tmp_path, VOLUME[:1], SPACING, origin=(1, 2, 3), orientation=(0, 1, 0, 0, 0, -1))
    for image in (read_image(path), read_image(tmp_path)):
        assert (image.data.shape, image.spacing) == ((1, 6, 8), (0.75, 0.5))
        np.testing.assert_allclose(image.affine @ (4, 2, 1), (-1, -3, 0, 1))
        np.testing.assert_array_equal(align(unplaced_image(VOLUME[:1], Unplaced()), image).data, VOLUME[:1])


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
    assert (image.spacing, image.unit, image.header) == (spacing, spacing and "mm", Unplaced())


def test_enhanced_file_is_placed_and_scaled_frame_by_frame(tmp_path):
    depths, slopes = [4, 0, 8, 2, 6], [1, 2, 3, 4, 5]
    image = read_image(write_enhanced(tmp_path / "a.dcm", VOLUME, SPACING[1:], along_z(*depths), slopes=slopes))
    np.testing.assert_array_equal(image.data[0], (VOLUME * np.reshape(slopes, (5, 1, 1)))[np.argsort(depths)])
    np.testing.assert_allclose(image.affine @ (4, 1, 1, 1), (-0.5, -0.75, 8, 1))
    with pytest.raises(ValueError, match=r"3 mm from b\.dcm frame 4 to b\.dcm frame 5"):
        read_image(write_enhanced(tmp_path / "b.dcm", VOLUME, SPACING[1:], along_z(0, 1, 2, 3, 6)))


@pytest.mark.parametrize("dtype", [np.int16, np.uint16])
def test_bits_above_those_stored_are_ignored(tmp_path, dtype):
    values = VOLUME[0] if dtype is np.int16 else np.abs(VOLUME[0]).astype(dtype)
    dataset = picture(values, bits=12)
    dataset.PixelData = (values.view(np.uint16) & 0x0FFF | 0x5000).tobytes()
    np.testing.assert_array_equal(read_image(save(dataset, tmp_path / "a.dcm")).data[0], values, strict=True)


def test_monochrome1_is_inverted_as_in_simpleitk_but_not_as_labels(tmp_path):
    values = np.abs(VOLUME[0]).astype(np.uint16)
    path = save(picture(values, photometric="MONOCHROME1", bits=12), tmp_path / "a.dcm")
    np.testing.assert_array_equal(read_image(path).data[0], 4095 - values)
    np.testing.assert_array_equal(read_image(path).data, sitk.GetArrayFromImage(sitk.ReadImage(path)))
    np.testing.assert_array_equal(read_labels(path).data[0], values)


def test_modality_table_is_applied(tmp_path):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [256, 0, 16])
    table.add_new("LUTData", "US", [index**2 for index in range(256)])
    path = save(picture(COLOURS[..., 0], ModalityLUTSequence=[table]), tmp_path / "a.dcm")
    np.testing.assert_array_equal(read_image(path).data[0], COLOURS[..., 0].astype(int) ** 2)


@pytest.mark.parametrize("stored_as", ["rgb", "planes", "ybr", "jpeg", "lossless jpeg", "jpeg-ls", "jpeg 2000"])
def test_colour_comes_out_as_rgb(tmp_path, stored_as):
    colours = np.broadcast_to(np.uint8([200, 90, 30]), (8, 8, 3)).copy() if stored_as == "jpeg" else COLOURS
    dataset = picture(colours, photometric="RGB")
    if stored_as == "planes":
        dataset.PlanarConfiguration, dataset.PixelData = 1, colours.transpose(2, 0, 1).tobytes()
    elif stored_as == "ybr":
        dataset = picture(pydicom.pixels.convert_color_space(colours, "RGB", "YBR_FULL"), photometric="YBR_FULL")
    elif stored_as == "jpeg":
        dataset.PhotometricInterpretation = "YBR_FULL_422"
        compressed(dataset, uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode(colours, level=100))
    elif stored_as == "lossless jpeg":
        compressed(dataset, uid.JPEGLosslessSV1, imagecodecs.jpeg8_encode(colours, lossless=True))
    elif stored_as == "jpeg-ls":
        compressed(dataset, uid.JPEGLSLossless, imagecodecs.jpegls_encode(colours))
    elif stored_as == "jpeg 2000":
        dataset.PhotometricInterpretation = "YBR_RCT"
        compressed(dataset, uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode(colours, codecformat="j2k"))
    image = read_image(save(dataset, tmp_path / "a.dcm"))
    assert image.channel_names == RGB
    np.testing.assert_allclose(image.data, colours.transpose(2, 0, 1), atol=1 if stored_as in ("ybr", "jpeg") else 0)


def test_palette_gives_colours_or_labels(tmp_path):
    indices, table = COLOURS[..., 0] % 4, COLOURS[0, :4]
    dataset = picture(indices, photometric="PALETTE COLOR")
    for name, entries in zip(("Red", "Green", "Blue"), table.T, strict=True):
        dataset.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [4, 0, 16])
        dataset.add_new(f"{name}PaletteColorLookupTableData", "OW", (entries.astype("<u2") * 257).tobytes())
    path = save(dataset, tmp_path / "a.dcm")
    np.testing.assert_array_equal(read_image(path).data, table[indices].transpose(2, 0, 1))
    np.testing.assert_array_equal(read_labels(path).data[0], indices)


def write_as(path, values, encoding):
    """SimpleITK writes the encodings that it can, so that another library is the witness."""
    if encoding in ("JPEG", "JPEG2000"):
        sitk.WriteImage(sitk.GetImageFromArray(values), path, useCompression=True, compressor=encoding)
        return path
    dataset = picture(values, bits=12)
    if encoding == "JPEG-LS":
        compressed(dataset, uid.JPEGLSLossless, imagecodecs.jpegls_encode(values.view(np.uint16) & 0x0FFF))
    elif encoding == "RLE":
        dataset.compress(uid.RLELossless)
    else:
        dataset.file_meta.TransferSyntaxUID = getattr(uid, encoding)
    return save(dataset, path)


ENCODINGS = ["JPEG", "JPEG2000", "JPEG-LS", "RLE", "ImplicitVRLittleEndian", "DeflatedExplicitVRLittleEndian"]
LARGE_SLICE = np.kron(VOLUME[0], np.ones((6, 6), np.int16))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lossless_encodings_keep_signed_values(tmp_path, encoding):
    path = write_as(tmp_path / "a.dcm", LARGE_SLICE, encoding)
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed == ("Endian" not in encoding)
    np.testing.assert_array_equal(read_labels(path).data[0], LARGE_SLICE)


def test_lossy_files_are_no_labels(tmp_path):
    grey = COLOURS[..., 0].copy()
    save(compressed(picture(grey), uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode(grey)), tmp_path / "now.dcm")
    save(picture(grey, LossyImageCompression="01"), tmp_path / "once.dcm")
    for path in tmp_path.iterdir():
        assert read_image(path).data.shape == (1, 6, 8)
        with pytest.raises(ValueError, match="must be stored exactly"):
            read_labels(path)


@pytest.mark.parametrize("names", [None, ["IM1", "IM2", "IM3"]])
def test_last_slice_cut_anywhere_is_named(tmp_path, names):
    last = write_series(tmp_path, VOLUME[:3], SPACING, names=names)[-1]
    whole = last.read_bytes()
    for length in range(0, len(whole), 3):
        last.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=re.escape(f"{last} is truncated or damaged")):
            read_image(tmp_path)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_damage_gives_a_message_or_an_image_and_never_noise(tmp_path, capfd, encoding):
    path = write_as(tmp_path / "a.dcm", LARGE_SLICE, encoding)
    whole, random = path.read_bytes(), np.random.default_rng(0)
    messages = []
    for _ in range(40):
        path.write_bytes(whole[: random.integers(len(whole) - 10)])
        with pytest.raises(ValueError, match=r"a\.dcm is truncated or damaged"):
            read_image(path)
        spoiled = np.frombuffer(whole, np.uint8).copy()
        spoiled[random.integers(128, len(whole), 3)] = random.integers(0, 256, 3)
        path.write_bytes(spoiled.tobytes())
        try:
            read_image(path)
        except ValueError as error:
            messages.append(str(error))
    assert all("a.dcm" in message and "Quillfeather" not in message for message in messages)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("rows", "length", "message"), [(6, -20, "break off"), (4, None, r"compressed ones have \(6, 8, 1\)")]
)
def test_compressed_pixels_must_be_whole_and_of_the_stated_size(tmp_path, rows, length, message):
    stream = imagecodecs.jpeg8_encode(COLOURS[..., 0].copy())[:length]
    path = save(compressed(picture(COLOURS[:rows, :, 0]), uid.JPEGBaseline8Bit, stream), tmp_path / "a.dcm")
    with pytest.raises(ValueError, match=message):
        read_image(path)


def test_more_pixels_than_stated_are_refused(tmp_path):
    dataset = picture(VOLUME[0])
    dataset.Columns = 4
    with pytest.raises(ValueError, match="96 bytes of pixels, but its tags call for 48"):
        read_image(save(dataset, tmp_path / "a.dcm"))


def test_length_beyond_the_end_of_the_file_is_not_allocated(tmp_path):
    path = save(picture(VOLUME[0]), tmp_path / "a.dcm")
    whole, pixels = path.read_bytes(), VOLUME[0].tobytes()
    path.write_bytes(whole[: -len(pixels) - 4] + (2**30).to_bytes(4, "little") + pixels[:-2])
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="truncated or damaged"):
            read_image(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_size_is_checked_before_decoding(tmp_path, monkeypatch):
    dataset = picture(VOLUME[0])
    dataset.Rows = dataset.Columns = 65535
    with pytest.raises(ValueError, match="over the limit"):
        read_image(save(dataset, tmp_path / "a.dcm"))
    write_series(tmp_path / "series", VOLUME, SPACING)
    monkeypatch.setattr(guards, "memory_limit", lambda: VOLUME.nbytes)
    with pytest.raises(ValueError, match=r"series claims 240 voxels.* memory"):
        read_image(tmp_path / "series")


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
