import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from pages import decoded, texts
from result_folders import results_in

import densefield
from densefield.images.files import write_image
from densefield.images.labels import read_labels
from densefield.outputs.progress import TrainingDisplay
from densefield.training.checkpoint import read_checkpoint
from densefield.training.distributed.group import Ranks
from densefield.training.loop import Trainer
from densefield.training.records import RunRecorder
from densefield.training.snapshots import as_evolution

TINY = {"filters": 2, "device": "cpu", "progress": False}


def page_of(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def verdict(page):
    return texts(page, 'p class="verdict"')[0]


@pytest.fixture(scope="module")
def run(phantom, tmp_path_factory):
    folder = tmp_path_factory.mktemp("brief") / "run"
    densefield.train(phantom, folder, steps=21, **TINY)
    return folder


@pytest.fixture
def predicted(phantom, tmp_path):
    """Of the two test cases, the first is perfect and the second lacks label 1."""
    (tmp_path / "predicted").mkdir()
    for lacks, path in enumerate(sorted((phantom / "labelsTs").iterdir())):
        labels = read_labels(path)
        write_image(tmp_path / "predicted" / path.name, replace(labels, data=labels.data * (labels.data != lacks)))
    return tmp_path / "predicted"


def test_a_runs_page_names_the_kept_model_and_shows_no_scan(run):
    page, progress = page_of(run), read_checkpoint(run)[0].progress
    assert f"step {progress.best_step} of 21 was kept, with a validation Dice of {progress.best_dice:.4f}" in page
    assert len(texts(page, "h2")) == 4
    assert "densefield compare" in page
    assert "<image" not in page


def test_a_replaced_runs_page_is_gone_before_its_model_is(phantom, run, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    folder = shutil.copytree(run, tmp_path / "run")
    monkeypatch.setattr("densefield.training.records.save_model", interrupt)
    with pytest.raises(KeyboardInterrupt):
        densefield.train(phantom, folder, steps=1, overwrite=True, **TINY)
    assert not (folder / "report.html").exists()


def test_a_trainer_that_keeps_no_records_draws_nothing(run, tmp_path):
    stored, tensors = read_checkpoint(run)
    display = TrainingDisplay(show=False)
    trainer = Trainer(stored, Ranks(), torch.device("cpu"), display, 0)
    recorder = RunRecorder(tmp_path, trainer, checkpoints_only=True)
    trainer.restore(tensors)
    recorder.restore(tensors)
    recorder.write_records()
    written = {path.name for path in results_in(tmp_path)}
    assert written == {"model.json", "weights.safetensors", "history.csv", "crf.csv", "training.json"}


def test_snapshots_that_began_late_are_matched_by_step(run):
    stored, tensors = read_checkpoint(run)
    stored.progress.history.insert(0, {"step": 1, "crf_attached": 0})
    evolution = as_evolution(tensors["snapshots"], stored)
    assert (evolution.steps, evolution.crf_attached) == ([20, 21], [True, True])
    assert as_evolution({}, stored) is None


def test_an_evaluation_shows_its_best_and_worst_case_over_their_scans(phantom, predicted, tmp_path):
    densefield.evaluate(predicted, phantom, out=tmp_path / "out")
    page = page_of(tmp_path / "out")
    assert verdict(page) == "The mean Dice over 2 cases is 0.833, from 0.667 in the worst to 1.000 in the best."
    assert re.findall(r"<h3>(\w+): .*Dice (.*)</h3>", page) == [("Best", "1.000"), ("Worst", "0.667")]
    assert page.count('id="scan-') == 2


def test_labels_that_are_not_scored_are_not_marked(phantom, predicted, tmp_path):
    def opaque_pixels(label):
        densefield.evaluate(predicted, phantom / "labelsTs", out=tmp_path / "out", labels=[label], overwrite=True)
        urls = re.findall(r'href="(data:[^"]*)', page_of(tmp_path / "out"))
        return sum((decoded(url)[..., 3] == 255).sum() for url in urls)

    assert opaque_pixels(1) == (read_labels(max((phantom / "labelsTs").iterdir())).data == 1).sum()
    assert opaque_pixels(2) == 0


def test_a_broken_or_missing_scan_leaves_a_plain_ground(phantom, predicted, tmp_path):
    data = shutil.copytree(phantom, tmp_path / "data")
    broken, missing = (data / "imagesTs").iterdir()
    broken.write_bytes(broken.read_bytes()[:200])
    missing.unlink()
    densefield.evaluate(predicted, data, out=tmp_path / "out")
    page = page_of(tmp_path / "out")
    assert (page.count('class="case"'), page.count('id="scan-')) == (2, 0)


def test_cases_scored_in_chunks_get_no_overlay(phantom, predicted, tmp_path):
    densefield.evaluate(predicted, phantom, out=tmp_path / "out", tile=16, progress=False)
    assert texts(page_of(tmp_path / "out"), "h2") == [
        "Means over 2 cases",
        "The score of each case",
        "How well the sizes agree",
    ]


def test_blank_maps_get_a_page_that_says_so(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((4, 5), np.uint8))
    densefield.evaluate(tmp_path / "a.npy", tmp_path / "a.npy", out=tmp_path / "out")
    assert verdict(page_of(tmp_path / "out")).startswith("Dice is undefined in 1 case")


def test_another_commands_page_is_not_replaced_unasked(phantom, speckled_phantom, predicted, tmp_path):
    (tmp_path / "report.html").write_text("of check")
    for command in (
        lambda: densefield.evaluate(predicted, phantom, out=tmp_path),
        lambda: densefield.train(phantom, tmp_path, steps=1, **TINY),
        lambda: densefield.tune(speckled_phantom, phantom / "labelsTr", out=tmp_path),
    ):
        with pytest.raises(FileExistsError, match=r"report\.html already exists"):
            command()
    assert page_of(tmp_path) == "of check"


def test_a_searchs_page_opens_with_its_verdict_and_plots_the_held_out_cases(phantom, speckled_phantom, tmp_path):
    labels, images = phantom / "labelsTr", phantom / "imagesTr"
    tuning = densefield.tune(speckled_phantom, labels, images, out=tmp_path, trials=3, progress=False)
    page, held_out = page_of(tmp_path), tuning.summary["held_out"]
    assert tuning.verdict.startswith(f"{verdict(page)} On ")
    shown = re.search(r"Mean (\S+) \(95%: (\S+) to (\S+)\)", page).groups()
    assert list(map(float, shown)) == pytest.approx([held_out["change"], *held_out["interval"]], abs=0.005)
    assert set(re.findall(r"change: (\w+), dice", page)) == set(held_out["cases"])
    assert "There is no SHAP plot" in page
