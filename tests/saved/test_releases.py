"""What each release stored, by store.py, must keep opening and giving the same results."""

import csv
import json
from pathlib import Path
from shutil import copytree

import numpy as np
import pytest

import densefield
from densefield.model.config import FORMAT_VERSION
from densefield.model.storage import read_tensors, write_tensors
from densefield.refinement.settings import read_settings
from densefield.training.checkpoint import read_checkpoint

RELEASES = sorted(Path(__file__).parent.glob("release-*"))
CASE = "phantom_000.nii.gz"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return copytree(request.param, tmp_path / "stored")


def only(releases):
    return pytest.mark.parametrize("stored", releases, indirect=True, ids=lambda folder: folder.name)


def test_the_newest_release_has_todays_format_unless_that_is_unreleased():
    newest = json.loads((RELEASES[-1] / "run" / "model.json").read_bytes())["format_version"]
    is_unreleased = "## Unreleased" in (Path(__file__).parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
    assert newest <= FORMAT_VERSION <= newest + is_unreleased


def test_the_model_predicts_what_it_did(stored):
    prediction = densefield.load(stored / "run").predict(stored / "cases" / "images" / CASE, probabilities=True)
    expected = np.load(stored / "run" / "expected.npy")
    np.testing.assert_allclose(prediction.probabilities.data, expected, atol=1e-3)
    assert set(np.unique(prediction.labels.data)) == {0, 5, 10}


def test_the_run_resumes(stored):
    densefield.train(stored / "cases", stored / "run", resume=True, steps=65, progress=False)
    with (stored / "run" / "history.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["20", "40", "60", "65"]


def test_the_settings_refine_as_they_did(stored, tmp_path):
    prediction, expected = stored / "predictions" / CASE, np.load(stored / "tuned" / "expected.npy")
    settings = stored / "tuned" / "settings.toml"
    densefield.refine_files(
        prediction, stored / "cases" / "images" / CASE, out=tmp_path / CASE, settings=settings, probabilities=True
    )
    np.testing.assert_allclose(densefield.read_image(tmp_path / "probabilities" / CASE).data, expected, atol=1e-3)
    assert (expected.argmax(0) != densefield.read_image(prediction).data.argmax(0)).mean() > 0.02
    assert set(np.unique(densefield.read_image(tmp_path / CASE).data)) == {0, 5, 10}


def test_the_search_resumes(stored):
    record, cases = stored / "tuned" / "search.json", stored / "cases"
    before = json.loads(record.read_bytes())["trials"]
    balance = read_settings(stored / "tuned").balance
    options = {"trials": 42, "appearance_weight": 2, "balance": balance, "progress": False}
    densefield.tune(stored / "predictions", cases, cases, out=record.parent, resume=True, **options)
    after = json.loads(record.read_bytes())["trials"]
    assert (len(after), after[:40]) == (42, before)


def test_the_comparison_resumes_with_its_own_arms_and_steps(stored):
    result = densefield.compare(stored / "cases", stored / "comparison", resume=True, progress=False)
    assert {row["method"]: row.get("steps") for row in result.results if row["label"] == "all"}["Spatial-CRF"] == 2


@only(RELEASES[:1])
def test_an_arm_that_joins_the_comparison_trains_as_its_first_arms_did(stored):
    densefield.compare(stored / "cases", stored / "comparison", methods=["posterior"], resume=True, progress=False)
    record = json.loads((stored / "comparison/split-1/posterior-crf/training.json").read_bytes())
    settings = record["settings"]
    assert record["precision"] == "float32"
    assert (settings["optimizer"], settings["deep_supervision"], settings["foreground_share"]) == (
        "adamw",
        False,
        1 / 3,
    )


@only(RELEASES[:1])
def test_a_run_that_began_with_mirror_still_flips_every_axis(stored):
    path = stored / "run" / "checkpoint.safetensors"
    tensors, metadata = read_tensors(path)
    write_tensors(path, tensors, {"run": metadata["run"].replace('"mirror": false', '"mirror": true')})
    assert read_checkpoint(stored / "run")[0].description.mirror_axes == (0, 1, 2)


@only(RELEASES[1:])
def test_an_ensemble_and_a_model_of_regions_predict_what_they_did(stored):
    models = {name: densefield.load(stored / name) for name in ("ensemble", "regions")}
    for name, model in models.items():
        prediction = model.predict(stored / "cases" / "images" / CASE, probabilities=True)
        np.testing.assert_allclose(prediction.probabilities.data, np.load(stored / name / "expected.npy"), atol=1e-3)
    assert len(models["ensemble"].members) == 2
    assert models["regions"].description.regions


@only(RELEASES[1:])
def test_the_ensemble_resumes(stored):
    densefield.train(stored / "cases", stored / "ensemble", resume=True, steps=62, progress=False)
    for fold in ("fold-1", "fold-2"):
        assert json.loads((stored / "ensemble" / fold / "training.json").read_bytes())["settings"]["steps"] == 62


@only(RELEASES[1:])
def test_a_folder_of_results_takes_more_and_keeps_its_measurements(stored):
    scans = sorted((stored / "cases" / "images").iterdir())
    densefield.predict(stored / "ensemble", scans[1], out=stored / "results", progress=False)
    with (stored / "results" / "measurements.csv").open(encoding="utf-8-sig") as file:
        assert {row["case"] for row in csv.DictReader(file)} == {"phantom_000", "phantom_001"}
    densefield.predict(stored / "ensemble", scans[0], out=stored / "results", overwrite=True, progress=False)
