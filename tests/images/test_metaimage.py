import zlib

import numpy as np
import pytest
import SimpleITK

from densefield.images.files import read_image, write_image
from densefield.images.image import UnorientedHeader
from densefield.images.orientation import for_model

VOXELS = np.arange(60, dtype=np.int16).reshape(3, 4, 5)


def save(path, content=None, **fields):
    """Write the header as given, where no library can correct it."""
    fields = {"NDims": 3, "DimSize": "5 4 3", "ElementType": "MET_SHORT"} | fields
    fields["ElementDataFile"] = fields.pop("ElementDataFile", "LOCAL")
    header = "".join(f"{name} = {value}\r\n" for name, value in fields.items())
    path.write_bytes(header.encode() + (VOXELS.tobytes() if content is None else content))
    return path


@pytest.mark.parametrize(
    "fields",
    [
        {"ElementSpacing": "0.9 2 3", "Offset": "10 20 30", "TransformMatrix": "0 1 0 0 0 -1 1 0 0"},
        {"ElementSize": "0.9 2 3", "Position": "10 20 30", "Orientation": "1 0 0 0 1 0 0 0.6 0.8"},
        {"ElementSpacing": "1 -2 3", "ElementSize": "7 7 7", "Origin": "1 2 3", "Offset": "4 5 6"},
        {"ElementSpacing": "1 2 3", "AnatomicalOrientation": "LPI"},
        {"TransformMatrix": "-1 0 0 0 1 0 0 0 1"},
    ],
)
def test_source_and_output_lie_where_itk_puts_the_source(tmp_path, fields):
    image = read_image(save(tmp_path / "in.mha", **fields))
    write_image(tmp_path / "out.mha", image)
    for name in ("in.mha", "out.mha"):
        other = SimpleITK.ReadImage(tmp_path / name)
        for x, y, z in [(0, 0, 0), (4, 0, 0), (0, 3, 0), (0, 0, 2)]:
            place = np.multiply(other.TransformIndexToPhysicalPoint((x, y, z)), [-1, -1, 1])
            np.testing.assert_allclose((image.affine @ [z, y, x, 1])[:3], place)


@pytest.mark.parametrize("fields", [{}, {"Offset": "1 2 3"}])
def test_no_spacing_is_invented(tmp_path, fields):
    image = read_image(save(tmp_path / "in.mha", **fields))
    write_image(tmp_path / "out.mha", image)
    for result in (image, read_image(tmp_path / "out.mha")):
        assert (result.spacing, result.unit) == (None, None)
        assert isinstance(result.header, UnorientedHeader) == (not fields)


@pytest.mark.parametrize(("stated", "factor", "unit"), [("um", 0.001, "mm"), ("cm", 10, "mm"), ("?", 1, None)])
def test_units_are_millimetres_in_memory_and_the_sources_on_disk(tmp_path, stated, factor, unit):
    image = read_image(save(tmp_path / "in.mha", ElementSpacing="0.9 2 3", DistanceUnits=stated))
    write_image(tmp_path / "out.mha", image)
    assert SimpleITK.ReadImage(tmp_path / "out.mha").GetSpacing() == pytest.approx((0.9, 2, 3))
    for result in (image, read_image(tmp_path / "out.mha")):
        assert result.unit == unit
        assert for_model(result).spacing == pytest.approx(np.array([3, 2, 0.9]) * factor)


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        (VOXELS.astype(">i2").tobytes(), {"ElementByteOrderMSB": "True"}),
        (VOXELS.astype(">i4").tobytes(), {"BinaryDataByteOrderMSB": "true", "ElementType": "MET_LONG"}),
        (zlib.compress(VOXELS.tobytes()), {"CompressedData": "True"}),
        (" ".join(map(str, range(60))).encode(), {"BinaryData": "False"}),
        (b"abc" + VOXELS.tobytes(), {"HeaderSize": 3}),
        (b"abc" + VOXELS.tobytes(), {"HeaderSize": -1}),
        (VOXELS.tobytes() + bytes(12), {}),
    ],
    ids=range(7),
)
def test_every_way_of_storing_voxels_gives_the_same_array(tmp_path, content, fields):
    (tmp_path / "a.raw").write_bytes(content)
    image = read_image(save(tmp_path / "a.mhd", b"", ElementDataFile="a.raw", **fields))
    np.testing.assert_array_equal(image.data[0], VOXELS)


@pytest.mark.parametrize(
    ("named", "found"),
    [("Case.RAW", "case.raw"), ("data\\a.raw", "data/a.raw"), ("e\u0301.raw", "é.raw"), ("50% d.raw", "50% d.raw")],
)
def test_voxels_are_found_after_a_copy_from_another_system(tmp_path, named, found):
    (tmp_path / "data").mkdir()
    (tmp_path / found).write_bytes(VOXELS.tobytes())
    np.testing.assert_array_equal(read_image(save(tmp_path / "a.mhd", b"", ElementDataFile=named)).data[0], VOXELS)


def test_no_free_text_reaches_an_output(tmp_path):
    image = read_image(save(tmp_path / "in.mha", Comment="Jane Doe", Name="Jane Doe", ElementSpacing="1 1 1"))
    write_image(tmp_path / "out.mha", image)
    assert b"Jane" not in (tmp_path / "out.mha").read_bytes()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ElementType": "MET_STRING"}, "ElementType is 'MET_STRING'"),
        ({"DimSize": "5 4"}, "DimSize is '5 4', but should be 3"),
        ({"ElementSpacing": "0,9 2 3"}, "ElementSpacing is '0,9 2 3'"),
        ({"ElementSpacing": "1 0 1"}, "singular"),
        ({"DimSize": "5 -4 3"}, "shape"),
        ({"DimSize": "30000 30000 30000"}, "over the limit"),
        ({"NDims": 4, "DimSize": "5 1 3 2", "ElementNumberOfChannels": 2}, "one axis of channels"),
        ({"ElementDataFile": "LIST 2D"}, "several files"),
    ],
)
def test_unusable_headers_are_named(tmp_path, fields, message):
    with pytest.raises(ValueError, match=f"a.mha .*{message}"):
        read_image(save(tmp_path / "a.mha", **fields))


def test_voxels_of_a_wider_type_than_the_header_says_are_refused(tmp_path):
    with pytest.raises(ValueError, match="describes 16,000 bytes of voxels, but there are more"):
        read_image(save(tmp_path / "a.mha", bytes(32000), DimSize="20 20 20"))


def test_real_files_match_simpleitk(real_data):
    paths = sorted((real_data / "formats/metaimage").glob("*.mh?"))
    assert paths
    for path in paths:
        image, other = read_image(path), SimpleITK.ReadImage(path)
        np.testing.assert_array_equal(image.data[0], SimpleITK.GetArrayFromImage(other))
        assert image.spacing == (None if path.suffix == ".mhd" else pytest.approx(other.GetSpacing()[::-1]))
