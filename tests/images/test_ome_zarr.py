import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zarr

from densefield.images.files import read_image, remove_image, write_image
from densefield.images.image import Image
from densefield.images.labels import read_labels

VOLUME = np.arange(210, dtype=np.uint16).reshape(5, 6, 7)


def add_image(path, data=VOLUME, axes="zyx", *, inside="", version="0.4", transformations=(), **more):
    group = zarr.open_group(path, path=inside, mode="a", zarr_format=2 if version == "0.4" else 3)
    group.create_array("full", data=data)
    described = [{"name": name} | ({"type": "space", "unit": "nanometer"} if name in "zyx" else {}) for name in axes]
    level = {"path": "full", "coordinateTransformations": list(transformations)}
    multiscales = {"multiscales": [{"axes": described, "datasets": [level, {"path": "half"}], **more}]}
    group.attrs.update(multiscales if version == "0.4" else {"ome": {"version": version, **multiscales}})
    return path


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_geometry_is_read_and_kept_in_the_sources_version(tmp_path, version):
    moves = [{"type": "scale", "scale": [1, 1, 20, 5, 4]}, {"type": "translation", "translation": [0, 0, 1, 2, 3]}]
    more = {"coordinateTransformations": [{"type": "scale", "scale": [1, 1, 2, 2, 2]}], "name": "Jane Doe"}
    source = add_image(tmp_path / "a.zarr", VOLUME[None, None], "tczyx", version=version, transformations=moves, **more)
    image = read_image(source, axes="XYZ")
    np.testing.assert_array_equal(image.data, VOLUME[None], strict=True)
    assert (image.spacing, image.unit) == ((40e-6, 10e-6, 8e-6), "mm")

    write_image(tmp_path / "b.zarr", replace(image, data=image.data.repeat(2, 0)))
    result = zarr.open_group(tmp_path / "b.zarr", mode="r")
    np.testing.assert_array_equal(result["0"], [[VOLUME, VOLUME]])
    (multiscale,) = (result.attrs if version == "0.4" else result.attrs["ome"])["multiscales"]
    assert result.metadata.zarr_format == (2 if version == "0.4" else 3)
    assert multiscale["axes"][2] == {"name": "z", "type": "space", "unit": "nanometer"}
    scale, translation = multiscale["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], translation["translation"]) == ([1, 1, 40, 10, 8], [0, 0, 2, 4, 6])
    assert "Jane" not in json.dumps(dict(result.attrs))


def test_a_time_series_and_a_later_version_are_refused(tmp_path):
    with pytest.raises(ValueError, match="time axis of 5 frames"):
        read_image(add_image(tmp_path / "a.zarr", axes="tyx"))
    with pytest.raises(ValueError, match=r"OME-Zarr 0\.9"):
        read_image(add_image(tmp_path / "b.zarr", version="0.9"))


def test_a_container_is_read_if_it_holds_one_image(tmp_path):
    path = add_image(tmp_path / "a.zarr", inside="A/1/0")
    (path / "METADATA.ome.xml").write_text("<OME/>")
    np.testing.assert_array_equal(read_image(path).data[0], VOLUME)
    with pytest.raises(ValueError, match=r"2 images \(A/1/0, B/1/0\)"):
        read_image(add_image(path, inside="B/1/0"))


def test_an_images_own_labels_are_its_label_map(tmp_path):
    path = add_image(add_image(tmp_path / "a.zarr"), VOLUME % 3, inside="labels/cells")
    np.testing.assert_array_equal(read_image(path).data[0], VOLUME)
    np.testing.assert_array_equal(read_labels(path).data[0], VOLUME % 3)
    with pytest.raises(ValueError, match="labels/cells, labels/nuclei"):
        read_labels(add_image(path, inside="labels/nuclei"))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("name", ["", "volumes/raw"])
def test_a_plain_array_follows_axes_and_stays_plain(tmp_path, zarr_format, name):
    zarr.create_array(tmp_path / "a.zarr", name=name, data=VOLUME[:3], zarr_format=zarr_format)
    with pytest.raises(ValueError, match="--axes"):
        read_image(tmp_path / "a.zarr")
    image = read_image(tmp_path / "a.zarr", axes="XYZ")
    for output in ("b.zarr", "b.ome.zarr"):
        write_image(tmp_path / output, image)
        np.testing.assert_array_equal(read_image(tmp_path / output).data[0], VOLUME[:3].T)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "b.zarr", path=name), VOLUME[:3])


def test_damage_is_reported(tmp_path):
    path = add_image(tmp_path / "a.zarr")
    for name in ("full/0.0.0", "full/.zarray", ".zattrs"):
        (path / name).write_bytes((path / name).read_bytes()[:-9])
        with pytest.raises(ValueError, match=r"a\.zarr is truncated"):
            read_image(path)


def test_a_blosc_chunk_that_is_cut_short_is_never_decoded(tmp_path):
    write_image(tmp_path / "b.zarr", read_image(add_image(tmp_path / "a.zarr")))
    chunk = next(path for path in (tmp_path / "b.zarr/0").rglob("0") if path.is_file())
    chunk.write_bytes(chunk.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        read_image(tmp_path / "b.zarr")


def test_only_a_zarr_store_is_replaced(tmp_path):
    path = add_image(tmp_path / "a.zarr")
    image = read_image(path)
    write_image(path, replace(image, data=image.data + 1), overwrite=True)
    np.testing.assert_array_equal(read_image(path).data[0], VOLUME + 1)
    assert not (path / "full").exists()
    (other := tmp_path / "b.zarr").mkdir()
    (other / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="not a Zarr store"):
        write_image(other, image, overwrite=True)
    with pytest.raises(ValueError, match="not a Zarr store"):
        read_image(other)
    assert (other / "notes.txt").read_text() == "mine"


def test_an_interrupted_replacement_puts_the_old_store_back(tmp_path, monkeypatch):
    path, rename = add_image(tmp_path / "a.zarr"), Path.rename

    def interrupted(source, target):
        if source.name == "new":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_image(path, read_image(path), overwrite=True)
    assert (path / "full").is_dir()
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_package_is_named_with_its_install_command(tmp_path, monkeypatch):
    path = add_image(tmp_path / "a.zarr")
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ValueError, match=r'pip install "densefield\[zarr\]"'):
        read_image(path)


def test_only_a_store_is_removed_whatever_an_earlier_removal_left(tmp_path):
    store, leftover, other = (tmp_path / name for name in ("a.zarr", ".a.zarr", "b.zarr"))
    write_image(store, Image(np.zeros((1, 2, 3, 4)), None, None, np.eye(4)))
    for folder in (leftover, other):
        folder.mkdir()
        (folder / "notes.txt").touch()
    remove_image(store)
    with pytest.raises(FileExistsError, match=r"b\.zarr: it exists and is not a Zarr store"):
        remove_image(other)
    assert sorted(tmp_path.rglob("*")) == [leftover, leftover / "notes.txt", other, other / "notes.txt"]
