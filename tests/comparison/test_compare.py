import json
import shutil
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import PIL.Image
import pytest
import torch
from run_folders import contents, csv_rows
from small_scans import pictures, save, scan
from spies import spying

import densefield
from densefield.comparison import budget, tuned_arm
from densefield.comparison.training import ArmTrainer
from densefield.images.labels import read_labels
from densefield.outputs.locks import locked
from densefield.training import loop, sizing
from densefield.training.checkpoint import read_checkpoint
from densefield.training.patches import PatchSampler

SMALL = {"filters": 4, "levels": 2, "batch_size": 2, "device": "cpu", "progress": False}
QUICK = SMALL | {"steps": 4, "splits": 1, "methods": ["posterior"]}
METHODS = [
    "postproc",
    "spatial",
    "intensity",
    "posterior",
    "e2",
    {"name": "<b>=Wide|", "crf": "posterior", "filters": 6},
]
MAIN = SMALL | {"steps": 30, "splits": 2, "test_cases": 3, "trials": 4, "methods": METHODS, "learning_rate": 0.02}


def weights(folder):
    return read_checkpoint(folder)[1]["model"]


def are_same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return pictures(tmp_path_factory.mktemp("compared") / "data", count=8)


@pytest.fixture(scope="module")
def compared(data):
    """With each arm's batches, its network at the first step, and the cases that were tuned on."""
    batches, starts, tuned, current = defaultdict(list), {}, [], []
    real_fit = loop.Trainer.fit

    def fit(trainer, volumes, recorder):
        current[:] = [recorder._folder.relative_to(data.parent / "out").as_posix()]
        starts[current[0]] = {name: value.clone() for name, value in trainer.model.network.state_dict().items()}
        real_fit(trainer, volumes, recorder)

    with (
        patch.object(loop.Trainer, "fit", fit),
        spying(
            PatchSampler,
            "training_batch",
            lambda batch, *_, **__: batches[current[0]].append(batch.images.sum().item()),
        ),
        spying(tuned_arm, "Search", lambda search, *_: tuned.append([case.name for case in search.cases])),
    ):
        result = densefield.compare(data, data.parent / "out", initialization="he", **MAIN)
    return {"result": result, "out": data.parent / "out", "batches": batches, "starts": starts, "tuned": tuned}


@pytest.fixture
def copy(compared, tmp_path):
    return Path(shutil.copytree(compared["out"], tmp_path / "copy"))


def test_every_arm_sees_the_same_batches_and_the_warm_up_is_trained_once(compared):
    batches = {name.removeprefix("split-1/"): own for name, own in compared["batches"].items() if "split-1" in name}
    whole = batches["cnn/warm-up"] + batches["cnn"]
    assert (len(batches["cnn/warm-up"]), len(whole)) == (21, 30)
    assert batches["spatial-crf"] == batches["intensity-crf"] == batches["posterior-crf"] == batches["cnn"]
    assert batches["fl-crf-e2"] == batches["cnn-filters-6/warm-up"] + batches["b-wide"] == whole
    assert len(batches["reseeded-cnn"]) == 30
    assert batches["reseeded-cnn"] != whole


def test_only_the_reseeded_cnn_starts_from_other_weights(compared):
    first, own, reseeded = (
        compared["starts"][f"split-1/{name}"] for name in ("cnn/warm-up", "fl-crf-e2", "reseeded-cnn")
    )
    assert are_same(first, {name: value for name, value in own.items() if "feature_head" not in name})
    assert not are_same(first, reseeded)
    assert not are_same(first, compared["starts"]["split-2/cnn/warm-up"])


@pytest.mark.parametrize(("crf", "arm"), [("none", "cnn"), ("posterior", "posterior-crf"), ("e2", "fl-crf-e2")])
def test_an_arm_is_the_model_that_train_gives_on_its_split(compared, data, tmp_path, crf, arm):
    split = compared["result"].summary["splits"][0]
    lines = [
        f"{name},{data}/images/{name}.png,{data}/masks/{name}.png,{part}"
        for part in ("training", "validation")
        for name in split[part]
    ]
    (tmp_path / "cases.csv").write_text("\n".join(["case,image,label,split", *lines]))
    densefield.train(
        tmp_path / "cases.csv", tmp_path / "run", crf=crf, steps=30, learning_rate=0.02, initialization="he", **SMALL
    )
    assert are_same(weights(tmp_path / "run"), weights(compared["out"] / "split-1" / arm))


def test_every_arm_is_validated_at_the_same_steps(compared):
    for history in (compared["out"] / "split-1").glob("*/history.csv"):
        assert [row["step"] for row in csv_rows(history)] == ["20", "21", "30"]


def test_post_processing_is_tuned_on_the_validation_cases_alone(compared):
    assert compared["tuned"] == [list(split["validation"]) for split in compared["result"].summary["splits"]]


def test_the_stored_models_and_settings_give_the_scored_predictions(compared, data, tmp_path):
    split, name = compared["out"] / "split-1", compared["result"].summary["splits"][0]["test"][0]
    image = data / "images" / f"{name}.png"
    (plain,) = densefield.predict(split / "cnn", image, out=tmp_path / "cnn", probabilities=True, progress=False)
    (refined,) = densefield.predict(split / "intensity-crf", image, out=tmp_path / "crf", progress=False)
    (probabilities,) = (tmp_path / "cnn" / "probabilities").iterdir()
    settings = split / "postproc-crf" / "settings.toml"
    densefield.refine_files(probabilities, image, out=tmp_path / "post.png", settings=settings, progress=False)
    for arm, file in (("cnn", plain), ("intensity-crf", refined), ("postproc-crf", tmp_path / "post.png")):
        assert np.array_equal(read_labels(file).data, read_labels(split / arm / "predicted" / f"{name}.png").data)


def test_the_tables_agree_with_evaluate_and_with_each_other(compared, data, tmp_path):
    out, by_case = compared["out"], defaultdict(list)
    cases = [row for row in csv_rows(out / "cases.csv") if row["method"] == "Posterior-CRF"]
    for row in cases:
        by_case[row["case"]].append(float(row["dice"]))
    name = cases[0]["case"]
    own = densefield.evaluate(out / f"split-1/posterior-crf/predicted/{name}.png", data / f"masks/{name}.png").rows
    assert [(row["dice"], row["h95"]) for row in own] == [(float(row["dice"]), float(row["h95"])) for row in cases[:2]]
    results = {(row["method"], row["label"]): row for row in csv_rows(out / "results.csv")}
    means = [np.mean(values) for values in by_case.values()]
    whole = results["Posterior-CRF", "all"]
    assert (float(whole["dice"]), float(whole["dice_sd"])) == pytest.approx((np.mean(means), np.std(means, ddof=1)))
    assert float(whole["steps"]) == 30
    tests = {
        (row["method"], row["against"]): row
        for row in csv_rows(out / "tests.csv")
        if (row["label"], row["metric"]) == ("all", "dice")
    }
    assert float(tests["Posterior-CRF", "CNN"]["change"]) == pytest.approx(
        float(whole["dice"]) - float(results["CNN", "all"]["dice"])
    )
    assert {("Spatial-CRF", "Posterior-CRF"), ("<b>=Wide|", "CNN, filters 6")} <= tests.keys()
    assert list(csv_rows(out / "pooled.csv")[0]) == ["method", "split", "accuracy", "miou", "iou_0", "iou_1", "iou_2"]


def test_the_page_and_the_markdown_open_with_the_verdict_and_keep_names_as_text(compared):
    page, markdown = ((compared["out"] / name).read_text(encoding="utf-8") for name in ("report.html", "results.md"))
    assert markdown.startswith(compared["result"].verdict[:15])
    assert page.index(compared["result"].verdict[:15]) < page.index("<table")
    assert "&lt;b&gt;=Wide|" in page
    assert r"| \<b\>=Wide\| |" in markdown
    assert page.count('<section class="case"') == 3


def test_resuming_a_finished_comparison_trains_nothing_and_says_the_same(compared, data, copy):
    with patch.object(ArmTrainer, "fit", side_effect=AssertionError):
        result = densefield.compare(data, copy, resume=True, progress=False)
    assert (result.results, result.tests) == (compared["result"].results, compared["result"].tests)


def test_an_interrupted_comparison_resumes_to_the_same_models(data, tmp_path):
    options, steps = QUICK | {"steps": 10}, []

    def interrupt(*_):
        steps.append(None)
        if len(steps) in (4, 18):  # in the warm-up, and then in the reseeded CNN
            raise KeyboardInterrupt

    with spying(loop.Trainer, "_step", interrupt):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                densefield.compare(data, tmp_path / "broken", resume=True, **options)
        densefield.compare(data, tmp_path / "broken", resume=True, progress=False)
    assert len(steps) == 23 + 3 + 4  # each interruption loses the steps since a checkpoint, at step 1
    densefield.compare(data, tmp_path / "whole", jobs=2, **options)
    for arm in ("cnn", "reseeded-cnn", "posterior-crf"):
        assert are_same(*(weights(tmp_path / name / "split-1" / arm) for name in ("broken", "whole")))
    assert (tmp_path / "broken/cases.csv").read_bytes() == (tmp_path / "whole/cases.csv").read_bytes()


def test_methods_and_predictions_can_join_later(data, copy):
    fitted = []
    with spying(
        ArmTrainer, "fit", lambda _, trainer, arm, run, schedule, folder, *rest, **__: fitted.append(folder.name)
    ):
        result = densefield.compare(
            data,
            copy,
            resume=True,
            methods="posterior+iterations=1",
            predictions={"Truth": data / "masks"},
            splits=1,
            progress=False,
        )
    assert fitted == ["posterior-crf-iterations-1"]
    truth = next(row for row in result.results if row["method"] == "Truth")
    assert (truth["dice"], truth["h95"], truth["miou"], truth["steps"]) == (1, 0, 1, None)
    assert result.summary["winner"] != "Truth"
    assert any("that this folder holds: Postproc-CRF; " in remark for remark in result.summary["remarks"])
    assert any("Truth was made elsewhere" in remark for remark in result.summary["remarks"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "already holds a comparison"),
        ({"resume": True, "overwrite": True}, "choose one"),
        ({"resume": True, "steps": 31}, "began with steps=30"),
        ({"resume": True, "trials": 5}, "began with trials=4"),
        ({"resume": True, "test_cases": 2}, "no longer train and validate on the same cases"),
        ({"resume": True, "methods": [{"name": "FL-CRF-e2", "crf": "e1"}]}, "began with other settings"),
        ({"resume": True, "methods": "e3"}, "needs a deeper network"),
        ({"overwrite": True, "predictions": "split-1/cnn/predicted"}, "lies in a folder that the comparison rewrites"),
        ({"overwrite": True, "predictions": "split-1/cnn/../../../nowhere"}, "is not a folder"),
        ({"overwrite": True, "use_test_set": True}, "no test cases with label maps"),
        ({"overwrite": True, "steps": 1}, "needs 2 or more"),
        ({"overwrite": True, "jobs": 0}, "jobs is 0"),
    ],
)
def test_a_refused_call_leaves_the_earlier_comparison_as_it_was(data, copy, monkeypatch, options, message):
    monkeypatch.chdir(copy)
    before = contents(copy)
    with pytest.raises((ValueError, OSError), match=message):
        densefield.compare(data, copy, progress=False, **options)
    assert contents(copy) == before


def test_changed_data_cannot_be_resumed_on(data, copy, tmp_path):
    changed = Path(shutil.copytree(data, tmp_path / "changed"))
    save(changed / "images/3.png", scan(99)[0])
    with pytest.raises(ValueError, match="changed since this comparison began, among them 3"):
        densefield.compare(changed, copy, resume=True, progress=False)


def test_overwriting_removes_the_earlier_arms_and_nothing_else(data, copy):
    (copy / "notes.txt").write_text("mine")
    densefield.compare(data, copy, overwrite=True, **QUICK)
    assert [path.name for path in copy.glob("split-*")] == ["split-1"]
    assert not (copy / "split-1/spatial-crf").exists()
    assert (copy / "notes.txt").read_text() == "mine"
    assert not list(copy.glob(".*"))


def test_a_folder_that_is_in_use_or_is_not_a_comparisons_is_refused(data, copy, tmp_path):
    with locked(copy), pytest.raises(FileExistsError, match="Another command"):
        densefield.compare(data, copy, resume=True, progress=False)
    (tmp_path / "mine/split-1").mkdir(parents=True)
    with pytest.raises(FileExistsError, match="is no comparison's"):
        densefield.compare(data, tmp_path / "mine", overwrite=True, **QUICK)


@pytest.mark.parametrize(
    ("paint", "count", "message"),
    [(lambda mask: mask, 1, "has no label map for"), (lambda mask: 100 * mask, 8, "holds the labels")],
)
def test_unusable_outside_predictions_stop_it_before_anything_is_written(data, tmp_path, paint, count, message):
    outside = pictures(tmp_path / "outside", paint, count=count) / "masks"
    with pytest.raises(ValueError, match=message):
        densefield.compare(data, tmp_path / "new" / "out", predictions=outside, **QUICK)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("warm_up", "steps"), [(0.8, 50), (0.0, 40)])
def test_all_arms_stop_together_when_validation_stops_improving(data, tmp_path, warm_up, steps):
    flat = {"validation_loss": 1.0, "validation_dice": 0.5, "validation_dice_cnn": None}
    with patch.object(loop, "validate", return_value=flat):
        result = densefield.compare(data, tmp_path, **QUICK | {"steps": 300, "patience": 1, "warm_up": warm_up})
    assert {row["steps"] for row in result.results if row["label"] == "all"} == {steps}
    histories = [csv_rows(path) for path in tmp_path.glob("split-1/*/history.csv")]
    assert len({tuple((row["step"], row["learning_rate"]) for row in history) for history in histories}) == 1
    assert read_checkpoint(tmp_path / "split-1/posterior-crf")[0].progress.crf_steps == round(steps * (1 - warm_up))
    # Every score is the same, so each arm keeps its last model.
    kept = {json.loads(path.read_text())["best_step"] for path in tmp_path.glob("split-1/*/training.json")}
    assert kept == {steps}
    assert not any("budget" in remark for remark in result.summary["remarks"])


def test_arms_and_splits_that_join_later_get_the_network_that_the_first_began_with(data, tmp_path, monkeypatch):
    options = {"resume": True, "steps": 2, "batch_size": 1, "device": "cpu", "progress": False}
    monkeypatch.setattr(sizing, "assumed_speed", lambda _: 1)
    densefield.compare(data, tmp_path, methods=[{"name": "U-Net"}, "e5"], splits=1, **options)
    monkeypatch.setattr(sizing, "assumed_speed", lambda _: 1e20)
    result = densefield.compare(data, tmp_path, methods=["posterior", "cnn+loss=ce"], splits=2, **options)
    assert result.results[0]["method"] == "U-Net"
    described = [json.loads(path.read_text()) for path in tmp_path.glob("split-*/*/model.json")]
    assert len(described) == 9
    assert len({(*one["patch_size"], *one["network"]["filters"]) for one in described}) == 1
    assert described[0]["network"]["filters"] == [8, 16, 32, 64, 64]


def test_a_protocol_that_scores_no_label_is_refused(tmp_path):
    data = pictures(tmp_path / "data", lambda classes: classes & 2)
    with pytest.raises(ValueError, match="scores no label"):
        densefield.compare(data, tmp_path / "out", protocol="wmh", **QUICK)


def test_minutes_are_shared_out_as_equal_steps(data, tmp_path):
    def timed(plan, arm, *_):
        real(plan, arm, *_)
        return budget._Timing(step=2.0 if arm.has_crf else 1.0, validation=0.0)

    real = budget._time_arm
    with patch.object(budget, "_time_arm", timed):
        result = densefield.compare(data, tmp_path, **QUICK | {"steps": None, "minutes": 1, "splits": 2})
    # A split has 30 s, and a step of all its arms takes 1 + 1 + 0.3 × 2.
    assert {row["steps"] for row in result.results if row["label"] == "all"} == {11}


def test_the_test_set_is_read_only_when_asked_for(command, phantom, tmp_path, capsys):
    broken = Path(shutil.copytree(phantom, tmp_path / "data"))
    for path in (broken / "imagesTs").iterdir():
        path.write_bytes(b"unreadable")
    options = ["--out", str(tmp_path / "out"), "--resume", "--methods", "e3", "--train-cases", "2", "--splits", "1"]
    command("compare", broken, *options, "--test-cases", 1, "--steps", 2, "--filters", 2, "--patch-size", 8, 8, 8)
    assert "report.html" in capsys.readouterr().out
    assert (
        len({densefield.load(tmp_path / "out/split-1" / arm).network.settings.levels for arm in ("cnn", "fl-crf-e3")})
        == 1
    )
    with patch.object(ArmTrainer, "fit", side_effect=AssertionError):
        command("compare", phantom, *options, "--use-test-set")
    assert {row["case"] for row in csv_rows(tmp_path / "out/cases.csv")} == {"phantom_006", "phantom_007"}


def test_colour_masks_with_an_ignored_colour_are_compared_as_they_are_drawn(tmp_path):
    colours = np.array([[0, 0, 255], [255, 0, 0], [0, 255, 0], [255, 255, 255]], np.uint8)
    data = pictures(tmp_path / "data", lambda classes: colours[np.where(np.arange(32) < 30, classes, 3)], count=5)
    result = densefield.compare(
        data, tmp_path / "out", ignore_label="#ffffff", trials=2, **QUICK | {"methods": "postproc"}
    )
    assert {row["label"] for row in result.results} == {"all", "#ff0000", "#00ff00"}
    files = list((tmp_path / "out").glob("split-1/*/predicted/*.png"))
    drawn = {tuple(colour) for file in files for colour in np.array(PIL.Image.open(file).convert("RGB")).reshape(-1, 3)}
    assert len(files) == 4
    assert drawn <= set(map(tuple, colours[:3]))
