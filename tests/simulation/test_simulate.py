import json

import numpy as np
import PIL.Image
import pytest
import tifffile

from densefield.datasets.loading import load_case
from densefield.simulation import simulate as workflow


def simulate(*arguments, **options):
    return workflow.simulate(*arguments, progress=False, **options)


def volume(path, depth=70, values=(0, 255), spacing=None):
    path.parent.mkdir(exist_ok=True)
    voxels = np.random.default_rng(depth).choice(np.array(values, np.uint8), (depth, 24, 20))
    calibration = {"unit": "mm", "spacing": spacing} if spacing else {}
    tifffile.imwrite(path, voxels, imagej=True, resolution=(1, 1), metadata={"axes": "ZYX", **calibration})
    return path


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stacked(dataset):
    images = np.concatenate([tifffile.imread(case.images[0]) for case in dataset.cases])
    return images, np.concatenate([tifffile.imread(case.label) for case in dataset.cases])


@pytest.fixture
def rock(tmp_path):
    return volume(tmp_path / "rock.tif")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("values", [(0, 255), (0, 1), (1, 2)])
def test_the_labels_are_the_whole_volume_as_0_and_255(tmp_path, out, values):
    path = volume(tmp_path / "rock.tif", values=values)
    images, labels = stacked(simulate(path, out, noise=0, salt_and_pepper=0, rings=0))
    np.testing.assert_array_equal(labels, 255 * (tifffile.imread(path) == values[1]))
    np.testing.assert_array_equal(images, labels, strict=True)


def test_the_default_recipe_is_applied_and_recorded(rock, out):
    dataset = simulate(rock, out, seed=3)
    images, labels = stacked(dataset)
    assert images.dtype == np.uint8
    assert np.mean((images > 127) != (labels > 127)) == pytest.approx(0.95 * 0.106 + 0.025, abs=0.007)
    record = json.loads((out / "dataset.json").read_text())["simulation"]
    assert [record[key] for key in ("noise", "salt_and_pepper", "rings", "seed")] == [100, 0.05, 30, 3]
    assert record["volumes"] == [{"file": "rock.tif", "cases": {"rock_z0000": [0, 35], "rock_z0035": [35, 70]}}]
    assert (dataset.channel_names, list(dataset.label_names)) == (("grey level",), [0, 255])


def test_the_seed_decides_every_byte(rock, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        simulate(rock, tmp_path / name, seed=seed)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert contents(tmp_path / "a")["imagesTr/rock_z0000.tif"] != contents(tmp_path / "c")["imagesTr/rock_z0000.tif"]


def test_identical_slabs_of_identical_volumes_get_independent_noise(tmp_path, out):
    stripes = np.zeros((64, 24, 20), bool)
    stripes[..., 0] = True
    tifffile.imwrite(tmp_path / "a.tif", stripes)
    images, _ = stacked(simulate([tmp_path / "a.tif"] * 2, out, rings=0))
    assert abs(np.corrcoef(images[..., 1:].reshape(4, -1)) - np.eye(4)).max() < 0.04


def test_namesakes_of_different_depths_are_mixed_equally(tmp_path, out):
    dataset = simulate([volume(tmp_path / "a/rock.tif", 64), volume(tmp_path / "b/Rock.tif", 150)], out)
    assert [case.name for case in dataset.cases] == ["1-rock_z0000", "1-rock_z0032", "2-Rock_z0000", "2-Rock_z0118"]
    np.testing.assert_array_equal(stacked(dataset)[1][96:], tifffile.imread(tmp_path / "b/Rock.tif")[118:])


@pytest.mark.parametrize(("second", "kept"), [(2, (2, 1, 1)), (3, None), (None, None)])
def test_a_spacing_is_kept_only_if_every_volume_has_it(tmp_path, out, second, kept):
    dataset = simulate([volume(tmp_path / "a.tif", spacing=2), volume(tmp_path / "b.tif", spacing=second)], out)
    assert {load_case(case).image.spacing for case in dataset.cases} == {kept}


def test_2d_images_are_a_case_each_and_do_not_mix_with_volumes(rock, tmp_path, out):
    PIL.Image.fromarray(np.eye(6, 9, dtype=bool)).save(tmp_path / "slice.png")
    with pytest.raises(ValueError, match=r"slice\.png is 2D but .*rock\.tif is 3D"):
        simulate([tmp_path / "slice.png", rock], out)
    (case,) = simulate(tmp_path / "slice.png", out).cases
    np.testing.assert_array_equal(load_case(case).labels.data[0], 255 * np.eye(6, 9))


@pytest.mark.parametrize(("values", "message"), [((0, 7, 255), "0, 7 and 255"), ((255,), "only the value 255")])
def test_a_volume_that_is_not_binary_is_refused_before_anything_is_written(rock, tmp_path, out, values, message):
    with pytest.raises(ValueError, match=rf"bad\.tif holds .*{message}"):
        simulate([rock, volume(tmp_path / "bad.tif", values=values)], out)
    assert not out.exists()


def test_overwriting_removes_the_earlier_cases_and_nothing_else(rock, tmp_path, out):
    simulate(rock, out)
    (out / "notes.txt").write_text("mine")
    volume(out / "imagesTr/mine.tif")
    other = volume(tmp_path / "other.tif", 3)
    with pytest.raises(FileExistsError, match="--overwrite"):
        simulate(other, out)
    simulate(other, out, overwrite=True)
    ours = {"dataset.json", "imagesTr/other_z0000.tif", "labelsTr/other_z0000.tif"}
    assert contents(out).keys() == {*ours, "notes.txt", "imagesTr/mine.tif"}


@pytest.mark.parametrize("name", ["dataset.json", "labelsTr/liver.nii"])
def test_someone_elses_data_set_is_never_replaced(rock, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    with pytest.raises(FileExistsError, match="not written by simulate"):
        simulate(rock, out, overwrite=True)
    assert contents(out) == {name: b"{}"}


def test_an_earlier_label_map_is_not_deleted_when_it_is_the_input(rock, out):
    with pytest.raises(ValueError, match="destroy the input"):
        simulate(simulate(rock, out).cases[0].label, out, overwrite=True)


def test_a_failure_leaves_the_earlier_data_set_as_it_was(rock, out, monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    simulate(rock, out)
    before = contents(out)
    monkeypatch.setattr(workflow, "write_json", full_disk)
    with pytest.raises(OSError, match="no space"):
        simulate(rock, out, seed=1, overwrite=True)
    assert contents(out) == before


@pytest.mark.parametrize(("ground", "expected"), [((0, 0, 0), [0, 255]), ((255, 255, 255), [255, 0])])
def test_the_darker_of_two_colours_becomes_0(tmp_path, out, ground, expected):
    PIL.Image.fromarray(np.array([[ground, (255, 0, 0)]] * 2, np.uint8)).save(tmp_path / "mask.png")
    _, labels = stacked(simulate(tmp_path / "mask.png", out))
    assert labels.tolist() == [expected] * 2


def test_a_mask_of_three_colours_is_refused_by_their_names(tmp_path, out):
    pixels = np.array([[(0, 0, 0), (255, 0, 0), (0, 255, 0)]] * 2, np.uint8)
    PIL.Image.fromarray(pixels).save(tmp_path / "mask.png")
    with pytest.raises(ValueError, match="among them #00ff00, #ff0000 and 0,"):
        simulate(tmp_path / "mask.png", out)
