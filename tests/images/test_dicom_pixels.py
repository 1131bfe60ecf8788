import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_files import (
    COLOURS,
    ENCODINGS,
    LARGE_SLICE,
    SPACING,
    VOLUME,
    compressed,
    picture,
    save,
    write_as,
    write_series,
)
from pydicom import uid

from densefield.images.files import read_image
from densefield.images.image import RGB
from densefield.images.labels import read_labels


def test_each_slice_has_its_own_rescale(tmp_path):
    write_series(tmp_path, VOLUME, SPACING, RescaleSlope=lambda z: 1 + z / 4, RescaleIntercept=lambda z: -100 * z)
    z = np.arange(5)[:, None, None]
    np.testing.assert_array_equal(read_image(tmp_path).data[0], VOLUME * (1 + z / 4) - 100 * z)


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
