"""Every command that reads scans takes --voxel-size, for files that state none."""

import json

import numpy as np
import pytest
import tifffile

import densefield

SIZE = ("--voxel-size", 4, 0.5, 0.5)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in ("data/images", "data/labels", "shifted"):
        (tmp_path / part).mkdir(parents=True)
    for seed in range(4):
        labels = np.zeros((8, 16, 16), np.uint8)
        labels[2:5, 3 + seed : 11, 4:12] = 1
        tifffile.imwrite(f"data/images/{seed}.tif", labels + np.random.default_rng(seed).random(labels.shape, "f"))
        tifffile.imwrite(f"data/labels/{seed}.tif", labels)
        tifffile.imwrite(f"shifted/{seed}.tif", np.roll(labels, 1, 0))
    return tmp_path / "data"


def test_a_model_that_was_given_a_size_needs_one_and_writes_it(data, command, capsys):
    command("check", *SIZE, data)
    assert "4×0.5×0.5" in capsys.readouterr().out
    command("train", data, "--out", "run", "--steps", 1, "--filters", 4, "--crf", "none", "--test-share", 0.25, *SIZE)
    assert densefield.load("run").description.preprocessing.spacing == (4, 0.5, 0.5)
    with pytest.raises(SystemExit, match="--voxel-size"):
        command("predict", "run", "data/images/0.tif", "--out", "refused")
    for name, options in {"whole.tif": (), "tiled.tif": ("--tile", 8)}.items():
        command("predict", "run", "data/images/0.tif", "--out", name, *SIZE, *options)
        assert densefield.read_image(name).spacing == (4, 0.5, 0.5)


@pytest.mark.parametrize(("size", "h95", "unit"), [((), 1, "voxel"), (SIZE, 4, "mm"), (("--voxel-size", 2), 2, "mm")])
def test_it_gives_distances_their_unit(data, command, size, h95, unit):
    command("evaluate", "shifted", data, "--out", "scores", *size)
    summary = json.loads((data.parent / "scores" / "summary.json").read_text())
    assert (summary["mean"]["h95"], summary["distance_unit"]) == (h95, unit)


@pytest.mark.parametrize("name", ["--voxel-size", "--spacing"])
def test_refine_takes_it_under_either_name(data, command, name):
    command("refine", "shifted/0.tif", "--kind", "labels", "--out", "refined.tif", name, 4, 0.5, 0.5)
    assert densefield.read_image("refined.tif").spacing == (4, 0.5, 0.5)


@pytest.mark.parametrize(
    ("size", "message"), [((1, 1), "has 2 sizes, but the image is 3D"), ((0, 1, 1), "above zero"), (7, "image states")]
)
def test_a_size_that_cannot_be_the_scans_is_refused(trained_run, phantom, tmp_path, size, message):
    with pytest.raises(ValueError, match=message):
        densefield.predict(trained_run, phantom, out=tmp_path, voxel_size=size, progress=False)


def test_simulated_scans_get_it(data, command):
    command("simulate", "shifted/0.tif", "--out", "simulated", *SIZE)
    assert densefield.read_image(min(data.parent.glob("simulated/imagesTr/*"))).spacing == (4, 0.5, 0.5)
