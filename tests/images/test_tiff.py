import warnings
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import SimpleITK
import tifffile

from densefield.images import guards
from densefield.images.files import read_file, read_image, write_image
from densefield.images.image import RGB, Image
from densefield.images.labels import read_labels
from densefield.images.orientation import canonical


def noise(*shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, 120, shape).astype(dtype)


def in_memory(data, spacing=None, unit=None, names=()):
    return Image(data, spacing, unit, np.eye(4)[:, 4 - data.ndim :], channel_names=names)


@pytest.fixture
def save(tmp_path):
    def write(data, name="a.tif", **options):
        tifffile.imwrite(tmp_path / name, data, **options)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "options",
    [{}, {"metadata": None}, {"bigtiff": True}, {"byteorder": ">"}, {"compression": "lzw", "tile": (16, 16)}],
)
def test_pages_are_slices_in_their_stored_order(save, options):
    stack = noise(5, 6, 7, dtype="uint16")
    image = read_image(save(stack, "a.TIFF", **options))
    np.testing.assert_array_equal(image.data, stack[None], strict=True)
    np.testing.assert_array_equal(canonical(image).data, image.data)
    assert (image.spacing, image.unit, image.channel_names) == (None, None, ())


def test_pages_appended_one_by_one_are_a_stack(save):
    stack = noise(3, 6, 7)
    for page in stack:
        path = save(page, append=True)
    np.testing.assert_array_equal(read_image(path).data, stack[None])


def test_thumbnails_are_skipped(save):
    save(noise(6, 8), metadata=None)
    path = save(noise(2, 3), append=True, subfiletype=1, metadata=None)
    np.testing.assert_array_equal(read_image(path).data, noise(1, 6, 8))


@pytest.mark.parametrize("axes", ["ZCYX", "CZYX"])
def test_ome_axes_and_mixed_units_are_followed(save, axes):
    data = noise(2, 5, 6, 7)
    sizes = {"PhysicalSizeZ": 2, "PhysicalSizeY": 500, "PhysicalSizeYUnit": "nm", "PhysicalSizeX": 0.25}
    stored = data if axes == "CZYX" else data.swapaxes(0, 1)
    image = read_image(save(stored, "a.ome.tif", metadata={"axes": axes, **sizes}))
    np.testing.assert_array_equal(image.data, data)
    assert (image.spacing, image.unit) == ((0.002, 0.0005, 0.00025), "mm")


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"unit": "\\u00B5m", "spacing": 3}, ((0.003, 0.0005, 0.00025), "mm")),
        ({"unit": "microns"}, ((0.001, 0.0005, 0.00025), "mm")),
        ({"unit": "um", "zunit": "nm", "spacing": 50}, ((0.00005, 0.0005, 0.00025), "mm")),
        ({"unit": "pixel", "spacing": 3}, ((3, 0.5, 0.25), None)),
    ],
)
def test_imagej_calibration_is_converted(save, stated, expected):
    image = read_image(save(noise(5, 6, 7), imagej=True, resolution=(4, 2), metadata={"axes": "ZYX", **stated}))
    assert (image.spacing, image.unit) == expected


@pytest.mark.parametrize(
    ("resolution", "unit", "spacing"),
    [
        (72, "INCH", None),
        (300, "INCH", None),
        (96, "NONE", None),
        (118.11, "CENTIMETER", None),
        (1, "CENTIMETER", None),
        (5000, "CENTIMETER", (0.002, 0.002)),
        (25400, "INCH", (0.001, 0.001)),
        (1, "INCH", None),
        (287.34, "INCH", None),
        ((204, 98), "INCH", None),
        (50.8, "INCH", (0.5, 0.5)),
        ((317.5, 127), "INCH", (0.2, 0.08)),
    ],
)
def test_print_resolution_is_not_a_spacing(save, resolution, unit, spacing):
    both = resolution if isinstance(resolution, tuple) else (resolution,) * 2
    assert read_image(save(noise(6, 7), resolution=both, resolutionunit=unit)).spacing == spacing


@pytest.mark.parametrize(
    ("stated", "spacing"),
    [((0.7, 0.9), (0.9, 0.7)), ((0.1, 0.1), (0.1, 0.1)), ((1, 1), None), ((25.4 / 72,) * 2, None)],
)
def test_itks_spacing_is_used_unless_it_is_its_default_or_a_photos(tmp_path, stated, spacing):
    source = SimpleITK.GetImageFromArray(noise(6, 7))
    source.SetSpacing(stated)
    SimpleITK.WriteImage(source, tmp_path / "a.tif")
    assert read_image(tmp_path / "a.tif").spacing == (spacing and pytest.approx(spacing))


@pytest.mark.parametrize("name", ["b.tif", "b.ome.tif"])
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
@pytest.mark.parametrize("shape", [(6, 7), (5, 6, 7)])
@pytest.mark.parametrize(
    ("resolution", "unit", "options"),
    [
        ((20000, 10000), "CENTIMETER", {}),
        ((300, 300), "INCH", {}),
        ((25.4 / 0.7, 25.4 / 0.9), "INCH", {}),
        ((254, 254), "INCH", {"software": "InsightToolkit"}),
        ((4, 2), "NONE", {"imagej": True, "metadata": {"unit": "um", "spacing": 3}}),
        ((4, 2), "INCH", {"metadata": {"unit": "um", "spacing": 3}}),
        ((40, 20), "CENTIMETER", {"imagej": True, "metadata": {"unit": "cm", "spacing": 0.3}}),
        ((1, 1), "NONE", {"ome": True, "metadata": {f"PhysicalSize{axis}": 0.5 for axis in "XYZ"}}),
    ],
)
def test_an_output_has_its_sources_spacing_here_and_in_itk(
    save, tmp_path, name, dtype, shape, resolution, unit, options
):
    source = save(noise(*shape), resolution=resolution, resolutionunit=unit, **options)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of stacks with no slice distance
        image = read_image(source, axes="ZYX")
    write_image(tmp_path / name, replace(image, data=image.data.astype(dtype)))
    assert read_image(tmp_path / name).spacing == image.spacing
    assert SimpleITK.ReadImage(tmp_path / name).GetSpacing() == SimpleITK.ReadImage(source).GetSpacing()


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_a_scans_pixel_size_reaches_itk(tmp_path, name):
    write_image(tmp_path / name, in_memory(noise(1, 6, 7), (0.9, 0.7), "mm"))
    assert SimpleITK.ReadImage(tmp_path / name).GetSpacing() == pytest.approx((0.7, 0.9))


def test_imagej_is_told_the_unit_of_the_tags_that_are_kept(save, tmp_path):
    write_image(tmp_path / "b.tif", read_image(save(noise(6, 7), resolution=(2e4, 1e4), resolutionunit="CENTIMETER")))
    with tifffile.TiffFile(tmp_path / "b.tif") as tiff:
        assert (tiff.imagej_metadata["unit"], tiff.pages.first.resolution) == ("cm", (2e4, 1e4))


def test_a_stack_without_a_slice_distance_is_not_given_one(save):
    path = save(noise(5, 6, 7), resolution=(5000, 5000), resolutionunit="CENTIMETER")
    with pytest.warns(UserWarning, match=r"a\.tif states a voxel size along only some"):
        assert read_image(path).spacing is None


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("samples", [3, 4])
@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_colour_keeps_its_order_and_loses_alpha(save, planar, samples, dtype):
    data = noise(samples, 6, 7, dtype=dtype)
    stored = data if planar == "separate" else np.moveaxis(data, 0, -1)
    image = read_image(save(stored, photometric="rgb", planarconfig=planar, metadata=None))
    np.testing.assert_array_equal(image.data, data[:3], strict=True)
    assert image.channel_names == RGB


def test_a_fourth_channel_that_tifffile_called_alpha_is_not_lost_silently(save):
    assert len(read_image(save(noise(6, 7, 4, dtype="float32"), photometric="rgb")).data) == 4
    with pytest.raises(ValueError, match=r"transparency.*--axes YXC"):
        read_image(path := save(noise(6, 7, 4, dtype="uint16"), photometric="rgb"))
    assert len(read_image(path, axes="YXC").data) == 4


@pytest.mark.parametrize(("planes", "dtype"), [(3, "uint8"), (4, "uint8"), (3, "uint16")])
def test_planes_that_may_be_slices_or_colours_need_axes(save, planes, dtype):
    data = noise(planes, 6, 7, dtype=dtype)
    planar = {"photometric": "rgb", "planarconfig": "separate"}  # what imwrite assumes for this shape
    with pytest.raises(ValueError, match="--axes CYX or --axes ZYX"):
        read_image(path := save(data, **planar))
    np.testing.assert_array_equal(read_image(path, axes="ZYX").data, data[None])
    np.testing.assert_array_equal(read_image(path, axes="CYX").data, data)
    assert read_image(path, axes="CYX").channel_names == (RGB if planes == 3 else ())
    np.testing.assert_array_equal(read_labels(save(data, **planar)).data, data[None])
    np.testing.assert_array_equal(read_image(save(data, metadata={"axes": "SYX"}, **planar)).data, data[:3])


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "axes"),
    [
        ((2, 6, 7), "uint16", {}, "CYX"),
        ((3, 6, 7), "float32", {"photometric": "rgb", "planarconfig": "separate"}, "CYX"),
        ((4, 6, 7), "int16", {"photometric": "minisblack"}, "CYX"),
        ((6, 7, 2), "uint8", {}, "YXC"),
    ],
)
def test_an_unnamed_array_needs_axes_as_it_does_in_npy(save, shape, dtype, options, axes):
    stored = noise(*shape, dtype=dtype)
    path = save(stored, **options)
    with pytest.raises(ValueError, match=rf"a\.tif .*--axes {axes} or --axes ZYX"):
        read_image(path)
    np.testing.assert_array_equal(read_image(path, axes=axes).data, np.moveaxis(stored, axes.index("C"), 0))
    np.testing.assert_array_equal(read_image(path, axes="ZYX").data, stored[None])
    np.testing.assert_array_equal(read_labels(path).data, stored[None])


@pytest.mark.parametrize(
    "options", [{"ome": True}, {"imagej": True, "resolution": (2, 2), "metadata": {"spacing": 3, "unit": "mm"}}]
)
def test_a_stack_that_tifffile_called_channels_needs_axes(save, options):
    stack = noise(10, 6, 7)
    with pytest.raises(ValueError, match=r"a\.tif has 10 channels and no z.*--axes ZYX"):
        read_image(path := save(stack, **options))
    np.testing.assert_array_equal(read_image(path, axes="ZYX").data, stack[None])
    np.testing.assert_array_equal(read_image(path, axes="CYX").data, stack)


def test_many_channels_are_believed_if_they_are_named_or_ours(save, tmp_path):
    data = noise(10, 6, 7, dtype="float32")
    paths = [save(data, ome=True, metadata={"Channel": {"Name": list("abcdefghij")}})]
    for name in ("b.tif", "b.ome.tif"):
        write_image(tmp_path / name, in_memory(data, (2, 3), "mm"))
        paths.append(tmp_path / name)
    for path in paths:
        np.testing.assert_array_equal(read_image(path).data, data)


def test_palette_is_colour_in_a_plain_file_and_only_display_in_imagej(save):
    indices, palette = noise(6, 7), noise(3, 256)
    colormap = palette.astype(np.uint16) * 257
    np.testing.assert_array_equal(read_image(save(indices, colormap=colormap)).data, palette[:, indices])
    np.testing.assert_array_equal(read_labels(save(indices, colormap=colormap)).data[0], indices)
    np.testing.assert_array_equal(read_image(save(indices, colormap=colormap, imagej=True)).data, indices[None])


def test_cmyk_becomes_rgb(tmp_path):
    inks = PIL.Image.frombytes("CMYK", (7, 6), noise(6, 7, 4).tobytes())
    inks.save(tmp_path / "a.tif")
    np.testing.assert_allclose(read_image(tmp_path / "a.tif").data.transpose(1, 2, 0), inks.convert("RGB"), atol=1)


def test_cmyk_needs_no_more_memory_than_is_checked(allocating_under, save):
    inks = noise(2000, 500, 4)
    path = save(inks, photometric="separated")
    with allocating_under(2 * inks.nbytes):
        assert read_image(path).data.shape == (3, 2000, 500)


def test_jpeg_compression_is_read_as_an_image_but_not_as_labels(save):
    path = save(np.full((16, 16, 3), (200, 90, 10), np.uint8), compression="jpeg")
    np.testing.assert_allclose(read_image(path).data[:, 0, 0], (200, 90, 10), atol=3)
    with pytest.raises(ValueError, match="JPEG changes label values"):
        read_labels(path)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 5, 6, 7), {"imagej": True, "metadata": {"axes": "TZYX"}}, r"time axis \(2 frames\) and a z axis"),
        ((2, 5, 6, 7), {}, "unclear which holds channels.*--axes CZYX"),
        ((6, 7, 3), {"photometric": "cielab"}, "CIELAB"),
    ],
)
def test_unclear_files_are_refused_with_the_cause(save, shape, options, message):
    with pytest.raises(ValueError, match=rf"a\.tif .*{message}"):
        read_image(save(noise(*shape), **options))


def test_one_odd_page_among_many_is_noticed(save):
    for index in range(12):
        path = save(noise(5 if index == 4 else 6, 7), append=True, metadata=None)
    with pytest.raises(ValueError, match=r"different sizes .*6×7 uint8 and 5×7"):
        read_image(path)


def test_several_ome_images_are_not_taken_for_slices(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(noise(6, 7))
        writer.write(noise(6, 7))
    with pytest.raises(ValueError, match="2 separate images"):
        read_image(tmp_path / "a.ome.tif")


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"imagej": True}, {"ome": True}])
def test_a_truncated_stack_is_never_read_short(save, options, compression):
    path = save(noise(5, 16, 17), compression=compression, **options)
    whole = path.read_bytes()
    for length in range(0, len(whole) - 40, 37):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"a\.tif .*truncated"):
            read_image(path)


def test_a_header_past_the_limit_is_refused(save):
    path = save(noise(6, 7), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[tag].overwrite(60_000)
    with pytest.raises(ValueError, match="3,600,000,000 voxels"):
        read_image(path)


@pytest.mark.parametrize("name", ["a.tif", "a.OME.tiff"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", ">u2", "uint32", "int64", "float32"])
@pytest.mark.parametrize(
    "shape", [(1, 6, 7), (3, 6, 7), (4, 6, 3), (1, 3, 6, 7), (1, 4, 5, 4), (3, 4, 6, 7), (2, 2, 1, 5), (1, 5, 6, 1)]
)
def test_round_trip_keeps_voxels_and_spacing(tmp_path, name, dtype, shape):
    data, spacing = noise(*shape, dtype=dtype), (0.9, 0.0022314505, 0.00025)[4 - len(shape) :]
    write_image(tmp_path / name, in_memory(data, spacing, "mm"))
    image = read_image(tmp_path / name)
    np.testing.assert_array_equal(image.data, data)
    assert (image.spacing, image.unit, image.channel_names) == (spacing, "mm", ())


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
@pytest.mark.parametrize(("spacing", "unit"), [(None, None), ((3, 0.5, 0.5), None), ((1, 1, 1), "mm")])
def test_round_trip_invents_no_calibration(tmp_path, name, dtype, spacing, unit):
    write_image(tmp_path / name, in_memory(noise(1, 5, 6, 7, dtype=dtype), spacing, unit))
    image = read_image(tmp_path / name)
    assert (image.spacing, image.unit) == (spacing, unit)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize("shape", [(3, 6, 7), (3, 4, 6, 7)])
@pytest.mark.parametrize(("dtype", "names"), [("uint8", RGB), ("uint16", RGB), ("float32", ())])
def test_colour_is_written_as_colour_and_probabilities_are_not(tmp_path, name, shape, dtype, names):
    write_image(tmp_path / name, in_memory(noise(*shape, dtype=dtype), names=RGB))
    image = read_image(tmp_path / name)
    np.testing.assert_array_equal(image.data, noise(*shape))
    assert image.channel_names == names


def test_ome_refuses_integers_that_it_would_wrap(tmp_path):
    with pytest.raises(ValueError, match="at most 32 bits"):
        write_image(tmp_path / "a.ome.tif", in_memory(np.full((1, 2, 2), 2**40)))


def test_output_opens_in_imagej_and_keeps_the_grid_but_no_text(save, tmp_path):
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 3, "Info": "Jane Doe"}
    source = save(noise(5, 6, 7), imagej=True, resolution=(4, 2), metadata=metadata, extratags=[(274, "H", 1, 4)])
    write_image(tmp_path / "b.tif", read_image(source))
    with tifffile.TiffFile(tmp_path / "b.tif") as tiff:
        stated, page = tiff.imagej_metadata, tiff.pages.first
        assert (stated["slices"], stated["spacing"], stated["unit"], page.resolution) == (5, 3, "micron", (4, 2))
        assert page.tags.valueof("Orientation") == 4
        assert "Info" not in stated
        np.testing.assert_array_equal(tiff.asarray(), noise(5, 6, 7))


def named(axes, **options):
    return {"metadata": {"axes": axes}, **options}


@pytest.mark.parametrize(
    ("shape", "options", "axes", "read_as"),
    [
        ((5, 6, 7), {"imagej": True}, "ZYX", "ZYX"),
        ((5, 6, 7), {"ome": True}, "ZYX", "ZYX"),
        ((5, 6, 7), named("ZYX", imagej=True), "CYX", "CYX"),
        ((5, 6, 7), {}, "CYX", "CYX"),
        ((5, 6, 7), {}, "YXC", "YXC"),
        ((5, 6, 7), {}, "XYZ", "XYZ"),
        ((5, 6, 7), {"metadata": None}, "CYX", "CYX"),
        ((2, 5, 6, 7), {}, "ZCYX", "ZCYX"),
        ((2, 5, 6, 7), {}, "ZYX", "CZYX"),
        ((2, 3, 6, 7), {"photometric": "rgb", "planarconfig": "separate"}, "CZYX", "CZYX"),
        ((2, 5, 6, 7), named("TZYX", imagej=True), "CZYX", "CZYX"),
        # The file knows better.
        ((5, 2, 6, 7), named("ZCYX", imagej=True), "CZYX", "ZCYX"),
        ((2, 5, 6, 7), named("CZYX", ome=True), "ZYXC", "CZYX"),
        ((5, 6, 7), named("ZYX", imagej=True), "XYZ", "ZYX"),
        ((5, 6, 7), named("ZYX", imagej=True), "YXC", "ZYX"),
        ((5, 6, 7), named("ZYX", imagej=True), "YX", "ZYX"),
        ((5, 6, 7), named("CYX", imagej=True), "CZYX", "CYX"),
        ((5, 6, 7), named("CYX"), "ZYX", "CYX"),
        ((6, 7, 3), {"photometric": "rgb"}, "ZYX", "YXC"),
        ((6, 7, 3), {"photometric": "rgb"}, "CYX", "YXC"),
        ((3, 6, 7), {"photometric": "rgb", "planarconfig": "separate", "metadata": None}, "YXC", "CYX"),
        ((6, 7), {}, "CZYX", "YX"),
    ],
)
def test_axes_overrule_only_names_that_may_be_a_default(save, shape, options, axes, read_as):
    stored = noise(*shape)
    expected = stored.transpose([read_as.index(letter) for letter in "CZYX" if letter in read_as])
    image = read_image(save(stored, **options), axes=axes)
    np.testing.assert_array_equal(image.data, expected if "C" in read_as else expected[None])


def test_a_label_stack_that_tifffile_called_channels_follows_its_images_axes(save):
    path = save(noise(5, 6, 7), imagej=True)
    np.testing.assert_array_equal(read_file(path, as_labels=True, axes="CZYX").data, noise(1, 5, 6, 7))


def test_renamed_slices_take_a_stated_distance_and_invent_none(save):
    options = {"imagej": True, "resolution": (4, 2)}
    path = save(noise(5, 6, 7), metadata={"axes": "TYX", "unit": "mm", "spacing": 3}, **options)
    assert read_image(path, axes="ZYX").spacing == (3, 0.5, 0.25)
    with pytest.warns(UserWarning, match="only some"):
        assert read_image(save(noise(5, 6, 7), metadata={"unit": "mm"}, **options), axes="ZYX").spacing is None


def test_unlikely_shapes_are_pointed_out(save):
    with pytest.raises(ValueError, match="9 channels and 2 slices"):
        read_image(save(noise(2, 9, 6, 7), imagej=True), axes="CZYX")


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize("axes", ["ZYX", "CYX", "XYZ", "YXC", "CZYX"])
@pytest.mark.parametrize("shape", [(5, 6, 7), (1, 5, 6, 7), (2, 5, 6, 7)])
def test_our_own_outputs_ignore_axes(tmp_path, name, axes, shape):
    write_image(tmp_path / name, in_memory(noise(*shape)))
    np.testing.assert_array_equal(read_image(tmp_path / name, axes=axes).data, noise(*shape))


@pytest.mark.parametrize("depth", [3, 7])
def test_output_has_the_pages_of_a_source_in_another_order(save, tmp_path, depth):
    stored = noise(5, 6, depth)
    image = read_image(save(stored, photometric="minisblack"), axes="XYZ")
    for data in (image.data.repeat(2, 0), image.data):
        write_image(tmp_path / "b.tif", replace(image, data=data), overwrite=True)
        np.testing.assert_array_equal(read_image(tmp_path / "b.tif").data, data)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "b.tif", key=range(5)), stored)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize("shape", [(1, 6, 7), (1, 3, 6, 7)])
def test_a_label_maps_palette_is_written_and_read(tmp_path, name, shape):
    palette = {1: (255, 0, 10), 2: (0, 1, 0)}
    write_image(tmp_path / name, replace(in_memory(noise(*shape) % 3), palette=palette))
    labels = read_labels(tmp_path / name)
    np.testing.assert_array_equal(labels.data, noise(*shape) % 3)
    assert palette.items() <= labels.palette.items()
    with PIL.Image.open(tmp_path / name) as picture:
        assert picture.getpalette()[3:9] == [255, 0, 10, 0, 1, 0]


def test_memory_is_counted_in_bytes(save, monkeypatch):
    monkeypatch.setattr(guards, "memory_limit", lambda: 100)
    assert read_image(save(noise(6, 7))).data.shape == (1, 6, 7)
    with pytest.raises(ValueError, match="memory"):
        read_image(save(noise(6, 7, dtype="float64")))
