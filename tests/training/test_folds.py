"""Cross-validation, and the ensemble that it leaves."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from planned_cases import case
from run_folders import contents, csv_rows
from spies import spying

import densefield
from densefield.training import crf_history, loop, records
from densefield.training.checkpoint import read_checkpoint
from densefield.training.settings import TrainingSettings
from densefield.training.splits import choose_folds

OPTIONS = {"folds": 3, "steps": 24, "filters": 4, "levels": 2, "device": "cpu", "progress": False}


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    monkeypatch.setattr(records, "plot_curves", lambda *_: None)
    monkeypatch.setattr(crf_history, "plot_crf_curves", lambda *_: None)


@pytest.fixture(scope="module")
def run(phantom, tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds") / "run"
    densefield.train(phantom, folder, **OPTIONS)
    return folder


@pytest.fixture
def scan(phantom):
    return min((phantom / "imagesTs").iterdir())


def folds_of(cases, count, seed=0):
    labels = tuple(sorted({label for one in cases for label in one.structures}))
    return choose_folds(SimpleNamespace(cases=cases, label_values=labels), TrainingSettings(folds=count, seed=seed))


def test_folds_keep_subjects_whole_spread_a_rare_label_and_are_alike_in_size():
    cases = []
    for number in range(12):
        labels = (0, 1, 2) if number < 2 else (0, 1)
        cases += [replace(case(f"{number:02}-{visit}", labels=labels), subject=str(number)) for visit in "ab"]
    draws = {folds_of(cases, 4, seed) for seed in range(10)}
    assert len(draws) > 1
    for folds in draws:
        assert sorted(name for fold in folds for name in fold) == [one.name for one in cases]
        assert [len(fold) for fold in folds] == [6] * 4
        assert all(set(Counter(name[:2] for name in fold).values()) == {2} for fold in folds)
        assert not any({"00-a", "01-a"} <= set(fold) for fold in folds)


def test_folds_that_could_not_train_are_refused():
    with pytest.raises(ValueError, match="4 folds need as many subjects, but there are 3"):
        folds_of([case(name) for name in "abc"], 4)
    with pytest.raises(ValueError, match=r"label\(s\) \[2\] are in too few subjects"):
        folds_of([case("a", labels=(0, 1, 2)), case("b"), case("c")], 2)


@pytest.mark.parametrize(
    ("options", "message"), [({"folds": 1}, "expected 2 to"), ({"test_share": 0.2}, "cannot go with test_share")]
)
def test_options_that_contradict_folds_are_refused(phantom, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        densefield.train(phantom, tmp_path / "run", **OPTIONS | options)
    assert not (tmp_path / "run").exists()


def test_each_case_is_scored_once_by_the_fold_that_never_saw_it(run, phantom, tmp_path):
    rows = csv_rows(run / "test_metrics.csv")
    assert Counter(row["case"] for row in rows) == {f"phantom_00{number}": 3 for number in range(6)}

    record = json.loads((run / "fold-2/training.json").read_text())
    assert len(record["test_cases"]) == 2
    assert not set(record["test_cases"]) & set(record["validation_cases"])
    scans = [phantom / "imagesTr" / f"{name}.nii.gz" for name in record["test_cases"]]
    densefield.predict(run / "fold-2", scans, out=tmp_path, progress=False)
    own = densefield.evaluate(tmp_path, phantom / "labelsTr", only_predicted=True, progress=False).rows
    listed = [float(row["dice"]) for row in rows if row["case"] in record["test_cases"]]
    assert listed == pytest.approx([row["dice"] for row in own], abs=1e-5)
    assert "each scored by the one of 3 models" in (run / "report.html").read_text()


def test_the_folder_predicts_the_mean_of_its_folds(run, scan):
    options = {"probabilities": True, "postprocess": False}
    each = [densefield.load(run / f"fold-{n}").predict(scan, **options).probabilities.data for n in (1, 2, 3)]
    assert np.abs(each[0] - each[1]).max() > 0.05
    together = densefield.load(run).predict(scan, **options).probabilities.data
    np.testing.assert_allclose(together, np.mean(each, axis=0), atol=1e-5)


def test_as_a_module_the_ensemble_gives_the_logarithm_of_that_mean(run):
    ensemble, images = densefield.load(run), torch.randn(1, 1, 8, 12, 12)
    mean = torch.stack([member(images).softmax(1) for member in ensemble.members]).mean(0)
    torch.testing.assert_close(ensemble(images).exp(), mean)


def test_the_ensemble_predicts_alike_in_tiles_and_once_saved_alone(run, scan, tmp_path):
    ensemble = densefield.load(run)
    ensemble.save(tmp_path / "saved")
    densefield.predict(tmp_path / "saved", scan, out=tmp_path / "out", tile=12, probabilities=True, progress=False)
    tiled = densefield.read_image(tmp_path / "out/probabilities" / scan.name).data
    np.testing.assert_allclose(tiled, ensemble.predict(scan, probabilities=True).probabilities.data, atol=2e-3)


def test_the_ensemble_is_known_to_have_seen_every_case(run, phantom, tmp_path):
    densefield.predict(run, phantom / "imagesTr", out=tmp_path, progress=False)
    assert len(densefield.evaluate(tmp_path, phantom / "labelsTr", progress=False).summary["seen_by_model"]) == 6


def test_a_stopped_run_resumes_to_the_same_ensemble_and_repeats_no_fold(run, phantom, tmp_path):
    steps = []

    def stop_in_the_second_fold(*_):
        steps.append(1)
        if len(steps) == 24 + 22:
            raise KeyboardInterrupt

    with spying(loop.Trainer, "_step", stop_in_the_second_fold):
        with pytest.raises(KeyboardInterrupt):
            densefield.train(phantom, tmp_path, **OPTIONS)
        with pytest.raises(FileNotFoundError, match="--resume"):
            densefield.load(tmp_path)
        with pytest.raises(ValueError, match="began with folds=3"):
            densefield.train(phantom, tmp_path, resume=True, **OPTIONS | {"folds": 2})
        first = contents(tmp_path / "fold-1")
        resumed = densefield.train(phantom, tmp_path, resume=True, device="cpu", progress=False)
    assert len(steps) == 3 * 24 + 2  # the last checkpoint was of step 20
    assert contents(tmp_path / "fold-1") == first
    torch.testing.assert_close(resumed.state_dict(), densefield.load(run, device="cpu").state_dict(), rtol=0, atol=0)


def test_a_larger_budget_reaches_every_fold(run, phantom, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    densefield.train(phantom, copy, resume=True, steps=26, progress=False)
    assert [read_checkpoint(copy / f"fold-{n}")[0].progress.step for n in (1, 2, 3)] == [26] * 3


def test_the_minutes_are_shared(phantom, tmp_path):
    densefield.train(phantom, tmp_path, **OPTIONS | {"folds": 2, "steps": 2, "minutes": 10})
    assert read_checkpoint(tmp_path / "fold-2")[0].settings.minutes == 5


@pytest.mark.parametrize(("folds", "left"), [(2, ["fold-1", "fold-2", "fold-3"]), (None, ["fold-3"])])
def test_only_overwrite_replaces_the_folds_and_it_spares_the_users_files(run, phantom, tmp_path, folds, left):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "fold-3/notes.txt").write_text("mine")
    before = contents(copy)
    options = OPTIONS | {"folds": folds, "steps": 2}
    with pytest.raises(FileExistsError, match="already holds a run"):
        densefield.train(phantom, copy, **options)
    assert contents(copy) == before
    model = densefield.train(phantom, copy, overwrite=True, **options)
    assert len(model.members) == len(densefield.load(copy).members) == (folds or 1)
    assert sorted(path.name for path in copy.glob("fold-*")) == left
    assert [path.name for path in (copy / "fold-3").iterdir()] == ["notes.txt"]


def test_a_run_that_lies_where_a_fold_would_is_never_replaced(run, phantom, tmp_path):
    shutil.copytree(run / "fold-1", tmp_path / "fold-2")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="fold-2 is in the way"):
        densefield.train(phantom, tmp_path, overwrite=True, **OPTIONS)
    assert contents(tmp_path) == before


def test_two_ranks_train_the_folds(phantom, tmp_path):
    ensemble = densefield.train(phantom, tmp_path, devices=2, **OPTIONS | {"folds": 2, "steps": 2})
    assert len(ensemble.members) == 2
    assert json.loads((tmp_path / "fold-2/training.json").read_text())["devices"] == 2
    assert len({row["case"] for row in csv_rows(tmp_path / "test_metrics.csv")}) == 6
