import json
import shutil
import subprocess
import sys
import time

import pytest
import torch
from run_folders import csv_rows
from safetensors.torch import load_file
from spies import spying

import densefield
from densefield.datasets import write_phantom_dataset
from densefield.training import loop, objective
from densefield.training.cache import Cache
from densefield.training.checkpoint import read_checkpoint

TINY = {"filters": 4, "levels": 2, "patch_size": (8, 16, 16), "device": "cpu", "progress": False}


def weights(run):
    return (run / "weights.safetensors").read_bytes()


def history(run):
    return csv_rows(run / "history.csv")


def test_a_trained_model_segments_unseen_cases(trained_run, phantom, tmp_path):
    densefield.predict(trained_run, phantom / "imagesTs", out=tmp_path, progress=False)
    assert densefield.evaluate(tmp_path, phantom / "labelsTs").summary["mean"]["dice"] > 0.75


def test_a_run_records_its_curves_and_its_split(trained_run):
    assert (trained_run / "curves.png").read_bytes().startswith(b"\x89PNG")
    first, *_, last = history(trained_run)
    assert (first["crf_attached"], last["crf_attached"]) == ("0", "1")
    record = json.loads((trained_run / "training.json").read_text())
    assert (record["step"], len(record["validation_cases"])) == (160, 1)


@pytest.mark.parametrize(
    ("crf", "references"),
    [("posterior", ["posterior", None]), ("intensity", ["image", None]), ("spatial", [None])],
)
@pytest.mark.parametrize("budget", [{"steps": 1}, {"minutes": 1e-6}])
def test_the_shortest_budget_still_trains_the_crf_that_was_asked_for(phantom, tmp_path, crf, references, budget):
    model = densefield.train(phantom, tmp_path, crf=crf, **budget, **TINY)
    assert [kernel.reference for kernel in model.crf.kernels] == references
    assert not torch.equal(model.crf.compatibility, torch.eye(4))


def test_no_crf_can_be_asked_for(phantom, tmp_path):
    assert densefield.train(phantom, tmp_path, crf="none", steps=1, **TINY).crf is None


def test_the_same_seed_and_steps_give_the_same_model(phantom, tmp_path):
    for index, (name, seed) in enumerate((("a", 1), ("b", 1), ("c", 2))):
        torch.manual_seed(index)
        densefield.train(phantom, tmp_path / name, steps=6, seed=seed, **TINY)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")


def test_a_killed_run_resumes_to_the_model_of_an_unbroken_one(phantom, tmp_path):
    options = {"steps": 100, "warm_up": 0.1, **TINY}
    densefield.train(phantom, tmp_path / "whole", **options)
    killed = tmp_path / "killed"
    code = f"import densefield; densefield.train({str(phantom)!r}, {str(killed)!r}, **{options!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while not (killed / "weights.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert 0 < read_checkpoint(killed)[0].progress.step < 100
    assert densefield.load(killed).crf is not None

    densefield.train(phantom, killed, resume=True, device="cpu", progress=False)
    assert weights(killed) == weights(tmp_path / "whole")
    assert not list(killed.glob(".*lock"))
    assert [row["training_loss"] for row in history(killed)] == [
        row["training_loss"] for row in history(tmp_path / "whole")
    ]


def test_a_stalled_run_stops_early_and_keeps_its_best_model(phantom, tmp_path, monkeypatch):
    scores, seen = iter([0.5, 0.9, 0.6, 0.7]), []

    def scripted(model, *_):
        seen.append(model.network.head[0].weight.detach().clone())
        dice = next(scores)
        return {"validation_loss": 1 - dice, "validation_dice": dice, "validation_dice_cnn": None}

    monkeypatch.setattr(loop, "validate", scripted)
    model = densefield.train(phantom, tmp_path, crf="none", steps=200, patience=2, **TINY)
    assert [row["step"] for row in history(tmp_path)] == ["20", "40", "60", "80"]
    assert torch.equal(model.network.head[0].weight, seen[1])


def test_resuming_a_finished_run_changes_nothing_until_the_budget_grows(phantom, tmp_path):
    densefield.train(phantom, tmp_path, steps=3, **TINY)
    before = weights(tmp_path)
    densefield.train(phantom, tmp_path, resume=True, steps=3, **TINY)
    assert weights(tmp_path) == before
    densefield.train(phantom, tmp_path, resume=True, steps=45, **TINY)
    assert [row["step"] for row in history(tmp_path)] == ["3", "23", "43", "45"]


def test_resuming_refuses_other_settings_and_other_data(phantom, tmp_path):
    data = shutil.copytree(phantom, tmp_path / "data")
    densefield.train(data, tmp_path / "run", steps=1, **TINY)
    with pytest.raises(ValueError, match="began with crf='posterior'"):
        densefield.train(data, tmp_path / "run", resume=True, crf="none")
    second = sorted((data / "imagesTr").iterdir())[1]
    shutil.copy(min((data / "imagesTs").iterdir()), second)
    with pytest.raises(ValueError, match=second.name.removesuffix(".nii.gz")):
        densefield.train(data, tmp_path / "run", resume=True, progress=False)


def test_an_earlier_run_is_replaced_only_when_asked_and_only_by_usable_data(phantom, tmp_path):
    densefield.train(phantom, tmp_path, steps=1, **TINY)
    before = weights(tmp_path)
    with pytest.raises(FileExistsError, match="--resume"):
        densefield.train(phantom, tmp_path, steps=1, **TINY)
    with pytest.raises(ValueError, match="GB of memory"):
        densefield.train(phantom, tmp_path, steps=1, overwrite=True, spacing=(1e-3,) * 3, **TINY)
    assert weights(tmp_path) == before
    densefield.train(phantom, tmp_path, steps=1, crf="none", overwrite=True, **TINY)
    assert "crf.weights" not in load_file(tmp_path / "weights.safetensors")


@pytest.mark.parametrize("second", [{}, {"resume": True}, {"overwrite": True}])
def test_a_folder_takes_one_command_at_a_time_and_keeps_no_lock(phantom, tmp_path, second):
    def intrude(*_, **__):
        with pytest.raises(FileExistsError, match="Another command is writing"):
            densefield.train(phantom, tmp_path, steps=1, seed=1, **second, **TINY)

    # No checkpoint shows yet that the folder is in use.
    with spying(Cache, "prepare", intrude):
        densefield.train(phantom, tmp_path, steps=1, **TINY)
    assert read_checkpoint(tmp_path)[0].settings.seed == 0
    assert not list(tmp_path.glob(".*"))


def test_a_run_that_fails_at_its_first_step_leaves_the_earlier_one_whole(phantom, trained_run, tmp_path, monkeypatch):
    def out_of_memory(*_, **__):
        raise MemoryError

    run = shutil.copytree(trained_run, tmp_path / "run")
    monkeypatch.setattr(objective, "LabelledLoss", out_of_memory)
    with pytest.raises(ValueError, match="Out of memory"):
        densefield.train(phantom, run, overwrite=True, steps=5, **TINY)
    assert all((run / path.name).read_bytes() == path.read_bytes() for path in trained_run.iterdir())


def test_a_spacing_that_erases_a_label_is_refused(phantom, tmp_path):
    with pytest.raises(ValueError, match="no training voxel is left of label"):
        densefield.train(phantom, tmp_path, steps=1, spacing=(12, 12, 12), **TINY)


def test_resuming_does_not_replace_a_model_that_has_no_checkpoint(phantom, trained_run, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "checkpoint.safetensors").unlink()
    with pytest.raises(FileExistsError):
        densefield.train(phantom, run, resume=True, steps=1, **TINY)
    assert weights(run) == weights(trained_run)


def test_a_single_2d_case_trains_and_predicts(tmp_path):
    write_phantom_dataset(tmp_path / "data", training=1, test=1, shape=(33, 41))
    model = densefield.train(tmp_path / "data", tmp_path / "run", steps=2, filters=4, progress=False)
    assert model.predict(next((tmp_path / "data" / "imagesTs").iterdir())).labels.data.shape == (1, 33, 41)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"minutes": 0}, "minutes is 0"),
        ({"steps": 2.5}, "steps is 2.5"),
        ({"crf": "dense"}, "crf is 'dense'"),
        ({"warm_up": 1}, "warm_up is 1"),
        ({"epochs": 3}, "no setting 'epochs'"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(phantom, tmp_path, setting, message):
    with pytest.raises(ValueError, match=message):
        densefield.train(phantom, tmp_path / "run", **setting)
    assert not (tmp_path / "run").exists()
