import bz2
import gzip
from dataclasses import replace

import nrrd
import numpy as np
import pytest
import SimpleITK

from densefield.images.files import read_image, write_image
from densefield.images.image import RGB, UnorientedHeader
from densefield.images.labels import read_labels
from densefield.images.orientation import for_model

VOXELS = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
DIRECTIONS = "(0.9,0,0) (0,2,0) (0,0,3)"
FIELDS = {"type": "short", "dimension": 3, "sizes": "5 4 3", "endian": "little", "encoding": "raw"}
FIELDS["kinds"] = "domain domain domain"
PLACED = {"space": "LPS", "space_directions": DIRECTIONS, "space_origin": "(10,20,30)"}


def save(path, content=None, **fields):
    """Write the header as given, where no library can correct it."""
    lines = [f"{name.replace('_', ' ')}: {value}\n" for name, value in (FIELDS | fields).items() if value is not None]
    path.write_bytes(
        "".join(["NRRD0004\n", *lines, "\n"]).encode() + (VOXELS.tobytes() if content is None else content)
    )
    return path


def test_axes_come_slowest_first_and_keep_their_place(tmp_path):
    header = {"space": "left-posterior-superior", "space origin": [10, 20, 30]}
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS.T, header | {"space directions": np.diag([0.9, 2, 3])})
    image = read_image(tmp_path / "a.nrrd")
    np.testing.assert_array_equal(image.data[0], VOXELS)
    np.testing.assert_allclose(image.affine @ [2, 3, 4, 1], [-13.6, -26, 36, 1])
    assert (image.spacing, image.unit) == ((3, 2, 0.9), None)
    assert for_model(image).spacing == (3, 2, 0.9)


@pytest.mark.parametrize(
    "fields",
    [
        *(PLACED | {"space": space} for space in ("RAS", "left-anterior-superior", "LPS", "scanner-xyz")),
        PLACED | {"space_directions": "(0.9,0,0) (0,2,0) (0.4,1,3)"},
        {"space_dimension": 3} | PLACED | {"space": None},
        {"spacings": "1 -2 3", "axis_mins": "5 6 7"},
        {"spacings": "1 2 3", "axis_mins": "5 6 7", "centers": "node node node"},
    ],
)
def test_source_and_output_lie_where_itk_puts_the_source(tmp_path, fields):
    image = read_image(save(tmp_path / "in.nrrd", **fields))
    write_image(tmp_path / "out.nrrd", image)
    for name in ("in.nrrd", "out.nrrd"):
        other = SimpleITK.ReadImage(tmp_path / name)
        for x, y, z in [(0, 0, 0), (4, 0, 0), (0, 3, 0), (0, 0, 2)]:
            place = np.multiply(other.TransformIndexToPhysicalPoint((x, y, z)), [-1, -1, 1])
            np.testing.assert_allclose((image.affine @ [z, y, x, 1])[:3], place)


@pytest.mark.parametrize(("unit", "factor"), [("um", 1e-3), ("microns", 1e-3), ("µm", 1e-3), ("m", 1e3), ("mm", 1)])
def test_units_are_millimetres_in_memory_and_the_sources_on_disk(tmp_path, unit, factor):
    units = f'"{unit}" ' * 3
    for fields in (PLACED | {"space": "RAS", "space_units": units}, {"spacings": "0.9 2 3", "units": units}):
        image = read_image(save(tmp_path / "in.nrrd", **fields))
        assert image.unit == "mm"
        assert image.spacing == pytest.approx(np.array([3, 2, 0.9]) * factor)
        write_image(tmp_path / "out.nrrd", image, overwrite=True)
        np.testing.assert_allclose(
            nrrd.read_header(str(tmp_path / "out.nrrd"))["space directions"], np.diag([0.9, 2, 3])
        )
        np.testing.assert_allclose(read_image(tmp_path / "out.nrrd").affine, image.affine)


def test_text_that_is_not_utf8_stops_a_file_only_where_it_matters(tmp_path):
    path = save(tmp_path / "a.nrrd", content=b"", data_file="a.raw", spacings="1 2 3", units='"um" "um" "um"')
    (tmp_path / "a.raw").write_bytes(VOXELS.tobytes())
    header = path.read_text()
    path.write_text(header.replace("type:", "# Müller\ntype:"), encoding="latin-1")
    np.testing.assert_array_equal(read_image(path).data[0], VOXELS)
    path.write_text(header.replace('"um"', '"µm"'), encoding="latin-1")
    with pytest.raises(ValueError, match=r"a\.nrrd measures its voxels in .*Correct the unit"):
        read_image(path)


def test_each_axis_may_have_its_own_unit(tmp_path):
    image = read_image(save(tmp_path / "a.nrrd", spacings="500 500 2", units='"nm" "nm" "um"'))
    assert image.spacing == pytest.approx((2e-3, 5e-4, 5e-4))


@pytest.mark.parametrize("fields", [{}, {"spacings": "nan nan nan"}, PLACED | {"space_units": '"pixel" ' * 3}])
def test_no_spacing_is_invented(tmp_path, fields):
    image = read_image(save(tmp_path / "in.nrrd", **fields))
    write_image(tmp_path / "out.nrrd", image)
    for result in (image, read_image(tmp_path / "out.nrrd")):
        assert (result.spacing, result.unit) == (None, None)
        assert isinstance(result.header, UnorientedHeader) == ("space" not in fields)


def test_a_spacing_for_only_some_axes_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="only some axes"):
        assert read_image(save(tmp_path / "a.nrrd", spacings="1 1 nan")).spacing is None


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize(
    ("field", "spatial", "other"),
    [("space_directions", DIRECTIONS, "none"), ("kinds", "domain space domain", "list"), ("spacings", "1 2 3", "nan")],
)
def test_any_axis_may_hold_the_channels(tmp_path, position, field, spatial, other):
    channels = np.stack([VOXELS, -VOXELS])
    stored = np.moveaxis(channels, 0, 3 - position)
    items = spatial.split()
    items.insert(position, other)
    fields = {"dimension": 4, "kinds": None, "sizes": " ".join(map(str, stored.shape[::-1])), field: " ".join(items)}
    np.testing.assert_array_equal(read_image(save(tmp_path / "a.nrrd", stored.tobytes(), **fields)).data, channels)


def test_three_bytes_are_colour_only_in_a_vector_that_is_no_segmentation(tmp_path):
    for name, kind, expected in (("a.nrrd", "vector", RGB), ("a.nrrd", "list", ()), ("a.seg.nrrd", "vector", ())):
        path = save(tmp_path / name, bytes(24), type="uchar", sizes="3 4 2", kinds=f"{kind} domain domain")
        assert read_image(path).channel_names == expected


@pytest.mark.parametrize(("order", "axes", "names"), [("C", "YXC", RGB), ("F", "CYX", ())])
def test_an_unnamed_array_needs_axes_as_it_does_in_npy(tmp_path, order, axes, names):
    path, colours = tmp_path / "a.nrrd", np.arange(126, dtype=np.uint8).reshape(6, 7, 3)
    nrrd.write(str(path), colours, index_order=order)
    stored = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))
    with pytest.raises(ValueError, match=rf"a\.nrrd .*--axes {axes} or --axes ZYX"):
        read_image(path)
    image = read_image(path, axes=axes)
    np.testing.assert_array_equal(image.data, np.moveaxis(stored, axes.index("C"), 0))
    assert image.channel_names == names
    with pytest.raises(ValueError, match="reverse"):
        read_image(path, axes="CYX" if axes == "YXC" else "YXC")
    for volume in (read_image(path, axes="ZYX"), read_image(path, axes="XYZ"), read_labels(path)):
        np.testing.assert_array_equal(volume.data, stored[None])


@pytest.mark.parametrize("fields", [{}, {"kinds": None, "spacings": "1 2 3"}, PLACED | {"kinds": None}])
def test_axes_that_the_header_puts_in_space_stay_there(tmp_path, fields):
    np.testing.assert_array_equal(read_image(save(tmp_path / "a.nrrd", **fields), axes="CYX").data, VOXELS[None])


def test_a_time_axis_becomes_channels(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), np.stack([VOXELS] * 5).T, {"kinds": ["domain"] * 3 + ["time"]})
    np.testing.assert_array_equal(read_image(tmp_path / "a.nrrd").data, [VOXELS] * 5)


def test_alpha_is_dropped(tmp_path):
    path = save(tmp_path / "a.nrrd", bytes(range(24)), type="uchar", sizes="4 3 2", kinds="RGBA-color space space")
    image = read_image(path)
    assert image.channel_names == RGB
    assert image.data[:, 1, 2].tolist() == [20, 21, 22]


def test_a_plane_in_space_keeps_its_place(tmp_path):
    fields = PLACED | {"dimension": 2, "sizes": "5 12", "kinds": None, "space_directions": "(1,0,0) (0,0,2)"}
    image = read_image(save(tmp_path / "in.nrrd", **fields))
    write_image(tmp_path / "out.nrrd", image)
    assert (read_image(tmp_path / "out.nrrd").affine @ [1, 1, 1]).tolist() == [-11, -20, 32, 1]


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        (VOXELS.astype(">i2").tobytes(), {"endian": "big"}),
        (gzip.compress(VOXELS.tobytes()) + b"\n", {"encoding": "gzip"}),
        (bz2.compress(VOXELS.tobytes()), {"encoding": "bz2"}),
        (" ".join(map(str, range(60))).encode() + b"\r\n", {"encoding": "ASCII", "endian": None}),
        (b"one\ntwo\nabc" + VOXELS.tobytes(), {"line_skip": 2, "byte_skip": 3}),
        (b"abc" + VOXELS.tobytes(), {"byteskip": -1}),
        (gzip.compress(b"abc" + VOXELS.tobytes()), {"encoding": "gz", "byte_skip": 3}),
        (gzip.compress(b"abc" + VOXELS.tobytes()), {"encoding": "gz", "byte_skip": -1}),
    ],
    ids=range(8),
)
def test_every_way_of_storing_voxels_gives_the_same_array(tmp_path, content, fields):
    data = read_image(save(tmp_path / "a.nrrd", content, **fields)).data
    np.testing.assert_array_equal(data[0], VOXELS)
    assert data.dtype == np.dtype("=i2")
    assert data.flags.writeable
    assert data.flags.aligned


def test_a_long_bzip2_stream_is_read_to_its_end(tmp_path):
    voxels = np.random.default_rng(0).integers(0, 999, (5, 300, 400), np.int16)
    path = save(tmp_path / "a.nrrd", bz2.compress(voxels.tobytes(), 1), sizes="400 300 5", encoding="bzip2")
    np.testing.assert_array_equal(read_image(path).data[0], voxels)


def test_output_has_the_sources_space_and_no_free_text(tmp_path):
    source = save(tmp_path / "in.nrrd", **PLACED | {"space": "RAS"})
    source.write_bytes(
        source.read_bytes().replace(b"type:", b"# Jane\ncontent: Jane\n0010:0010:=Jane: Doe\ntype:=Jane\ntype:", 1)
    )
    image = read_image(source)
    write_image(tmp_path / "out.nhdr", replace(image, data=np.concatenate([image.data / 7] * 2)))
    voxels, header = nrrd.read(str(tmp_path / "out.nhdr"))
    np.testing.assert_array_equal(voxels[1], VOXELS.T / 7)
    assert (header["space"], header["space origin"].tolist()) == ("right-anterior-superior", [10, 20, 30])
    assert b"Jane" not in (tmp_path / "out.nhdr").read_bytes()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": "block"}, "type 'block'"),
        ({"encoding": "hex"}, "encoding 'hex'"),
        ({"endian": None}, "endian ''"),
        ({"sizes": "5 4"}, "should have 3"),
        ({"sizes": "5 four 3"}, "damaged"),
        ({"sizes": "5 0 3"}, r"shape \(5, 0, 3\)"),
        ({"sizes": "30000 30000 30000"}, "over the limit"),
        ({"dimension": 4, "sizes": "5 2 2 3", "kinds": None}, "which holds channels.*--axes"),
        ({"sizes": "2 10 3", "kinds": "complex domain domain"}, "complex"),
        (PLACED | {"space_directions": "(1,0,0) (1,0,0) (0,0,1)"}, "singular"),
        ({"spacings": "1 1 1e-20"}, "singular"),
        ({"data_file": "x" * 300}, "missing"),
        (PLACED | {"space_origin": "(inf,0,0)"}, "non-finite"),
        (PLACED | {"space_units": '"ms" "ms" "ms"'}, "voxels in 'ms'"),
        ({"data_file": "slice%03d.raw 1 3 1"}, "several files"),
        ({"data_file": "LIST\n1.raw\n2.raw"}, "several files"),
    ],
)
def test_unusable_headers_are_named(tmp_path, fields, message):
    with pytest.raises(ValueError, match=f"a.nrrd .*{message}"):
        read_image(save(tmp_path / "a.nrrd", **fields))


def test_real_files_match_pynrrd(real_data):
    paths = sorted((real_data / "formats/nrrd").glob("*.n*"))
    assert paths
    for path in paths:
        voxels, header = nrrd.read(str(path))
        expected = voxels.T if "list" not in header.get("kinds", ()) else np.moveaxis(voxels.T, -1, 0)
        np.testing.assert_array_equal(read_image(path).data.squeeze(), expected.squeeze())
