"""What each release stored, by store.py, must keep opening and giving the same results."""

import csv
import json
from pathlib import Path
from shutil import copytree

import numpy as np
import pytest

import densefield
from densefield.model.config import FORMAT_VERSION

RELEASES = sorted(Path(__file__).parent.glob("release-*"))
CASE = "phantom_000.nii.gz"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return copytree(request.param, tmp_path / "stored")


def test_the_newest_release_has_todays_format():
    assert json.loads((RELEASES[-1] / "run" / "model.json").read_bytes())["format_version"] == FORMAT_VERSION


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
    options = {"trials": 42, "appearance_weight": 2, "progress": False}
    densefield.tune(stored / "predictions", cases, cases, out=record.parent, resume=True, **options)
    after = json.loads(record.read_bytes())["trials"]
    assert (len(after), after[:40]) == (42, before)


def test_the_comparison_resumes_with_its_own_arms_and_steps(stored):
    result = densefield.compare(stored / "cases", stored / "comparison", resume=True, progress=False)
    assert {row["method"]: row.get("steps") for row in result.results if row["label"] == "all"}["Spatial-CRF"] == 2
