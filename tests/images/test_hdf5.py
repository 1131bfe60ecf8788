import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
import SimpleITK

from densefield.images.files import read_image, write_image
from densefield.images.labels import read_labels

VOLUME = np.arange(210, dtype=np.uint16).reshape(5, 6, 7)


@pytest.fixture
def save(tmp_path):
    def write(members, name="a.h5", **attributes):
        with h5py.File(tmp_path / name, "w") as file:
            for key, value in members.items():
                file[key] = value
                for attribute in attributes.items():
                    file[key].attrs.create(*attribute)
        return tmp_path / name

    return write


def test_the_only_image_is_found_among_other_things(save):
    others = {"note": "text", "times": np.arange(5), "scale": np.ones((1, 1)), "alias": h5py.SoftLink("/t0/x")}
    path = save({"t0/x": VOLUME.astype(">u2"), "loop": h5py.SoftLink("/"), **others})
    np.testing.assert_array_equal(read_image(path).data, VOLUME[None], strict=True)


def test_one_file_holds_an_image_and_its_labels(save):
    path = save({"volumes/raw": VOLUME, "volumes/labels/neuron_ids": VOLUME % 3, "weights": VOLUME * 2})
    np.testing.assert_array_equal(read_image(path).data[0], VOLUME)
    np.testing.assert_array_equal(read_labels(path).data[0], VOLUME % 3)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a": VOLUME, "b": VOLUME}, r"2 arrays \(a, b\)"),
        ({"t0/raw": VOLUME, "t1/raw": VOLUME}, "t0/raw, t1/raw"),
        ({"a": VOLUME * 1j}, "no array of real numbers"),
        ({"raw": h5py.ExternalLink("gone.h5", "/x"), "label": VOLUME}, r"/x in gone\.h5, which is missing"),
        ({"raw": VOLUME[:3]}, "--axes CYX"),
    ],
)
def test_an_unclear_or_absent_image_is_explained(save, members, message):
    with pytest.raises(ValueError, match=rf"a\.h5 .*{message}"):
        read_image(save(members))


@pytest.mark.parametrize(
    "names",
    [
        {"axistags": json.dumps({"axes": [{"key": key} for key in "txyzc"]})},
        {"DIMENSION_LABELS": ["time", "x", "y", "z", "channel"]},
        {"axes": "TXYZC"},
        {"axes": np.bytes_("t:x:y:z:c")},
    ],
)
def test_named_axes_are_followed_and_kept_in_the_output(save, tmp_path, names):
    stored = np.stack([VOLUME.T, VOLUME.T + 1], -1)[None]
    path = save({"scans/one": stored}, element_size_um=[2, 0.5, 0.25], patient="Jane Doe", **names)
    image = read_image(path, axes="CZYX")
    np.testing.assert_array_equal(image.data, [VOLUME, VOLUME + 1])
    assert (image.spacing, image.unit) == ((0.002, 0.0005, 0.00025), "mm")
    write_image(tmp_path / "b.h5", replace(image, data=image.data[:1]))
    with h5py.File(tmp_path / "b.h5") as file:
        result = file["scans/one"]
        np.testing.assert_array_equal(result, stored[..., 0])
        assert [dimension.label for dimension in result.dims] == list("txyz")
        assert (list(result.attrs["element_size_um"]), result.compression) == ([2, 0.5, 0.25], "gzip")
        assert "patient" not in result.attrs


@pytest.mark.parametrize("sizes", [[0.5, 0.25], [9, 0.5, 0.25]])
def test_a_picture_takes_the_last_two_sizes(save, sizes):
    assert read_image(save({"a": VOLUME[0]}, element_size_um=sizes)).spacing == (0.0005, 0.00025)


@pytest.mark.parametrize("stated", [{"resolution": [40, 4, 4]}, {"element_size_um": [1, 2, 3, 4]}])
def test_an_uncertain_spacing_is_not_dropped_silently(save, stated):
    with pytest.warns(UserWarning, match="no voxel size"):
        assert read_image(save({"a": VOLUME}, **stated)).spacing is None


def test_links_and_virtual_data_sets_need_their_sources(save, tmp_path):
    source = save({"x": VOLUME}, "source.h5")
    linked = save({"raw": h5py.ExternalLink(source.name, "/x")})
    layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
    layout[:] = h5py.VirtualSource(source.name, "x", VOLUME.shape)
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("raw", layout)
    for path in (linked, tmp_path / "virtual.h5"):
        np.testing.assert_array_equal(read_image(path).data[0], VOLUME)
    for lose in (lambda: save({"y": VOLUME}, source.name), source.unlink):
        lose()
        with pytest.raises(ValueError, match=r"x in source\.h5, which is missing"):
            read_image(tmp_path / "virtual.h5")


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((6, 7), {"compression": 300, "allow_unknown_filter": True}, "filter 300.*hdf5plugin"),
        ((6, 7), {"external": "voxels.raw"}, r"raw file voxels\.raw"),
        ((10**5, 10**5), {"chunks": True}, "over the limit"),
    ],
)
def test_voxels_that_cannot_be_had_are_explained(tmp_path, shape, options, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", shape, "u1", **options)
    with pytest.raises(ValueError, match=message):
        read_image(tmp_path / "a.h5")


def test_an_image_too_large_to_read_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("raw", (10**4,) * 3, "u1", chunks=True)
    with pytest.raises(ValueError, match="1,000,000,000,000 voxels"):
        read_image(tmp_path / "a.h5")


def test_lzf_is_read_but_never_short(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("raw", data=VOLUME // 50, compression="lzf")
    np.testing.assert_array_equal(read_image(path).data[0], VOLUME // 50)
    whole = path.read_bytes()
    for length in range(0, len(whole), 301):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"a\.h5 is truncated"):
            read_image(path)


def test_a_groups_voxel_size_is_used_unless_its_arrays_differ_in_size(save):
    with h5py.File(path := save({"t0/raw": VOLUME, "t0/label": VOLUME % 2}), "a") as file:
        file.attrs["element_size_um"] = [3, 0.5, 0.25]
    assert read_image(path).spacing == read_labels(path).spacing == (0.003, 0.0005, 0.00025)
    with h5py.File(path, "a") as file:
        file["t0/small"] = VOLUME[:, ::2, ::2]
    with pytest.warns(UserWarning, match="element_size_um"):
        assert read_image(path).spacing is None


@pytest.mark.parametrize(
    ("shape", "is_vector"), [((3, 6, 7), False), ((1, 6, 7), False), ((6, 7), False), ((6, 7, 3), True)]
)
def test_itks_file_reads_as_its_metaimage_twin_and_itk_overlays_the_output(tmp_path, shape, is_vector):
    source = SimpleITK.GetImageFromArray(np.arange(np.prod(shape), dtype=np.uint8).reshape(shape), isVector=is_vector)
    axes = source.GetDimension()
    source.SetSpacing((0.9, 2, 3)[:axes])
    source.SetOrigin((10, 20, 30)[:axes])
    source.SetDirection(np.array([[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, -1]])[:axes, :axes].ravel())
    for name in ("a.h5", "a.mha"):
        SimpleITK.WriteImage(source, tmp_path / name)
    image, twin = read_image(tmp_path / "a.h5"), read_image(tmp_path / "a.mha")
    np.testing.assert_array_equal(image.data, twin.data)
    np.testing.assert_allclose(image.affine, twin.affine)
    assert (image.spacing, image.channel_names) == (twin.spacing, twin.channel_names)
    for data in (image.data[:1], image.data[:1].astype(np.int16), image.data[[0, 0]] / np.float32(7)):
        write_image(tmp_path / "b.h5", replace(image, data=data), overwrite=True)
        output = SimpleITK.ReadImage(tmp_path / "b.h5")
        assert output.IsSameImageGeometryAs(source)
        np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(output).squeeze(), np.moveaxis(data, 0, -1).squeeze())
        np.testing.assert_array_equal(read_image(tmp_path / "b.h5").data, data)
