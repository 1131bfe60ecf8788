"""Photos, lists and simulated volumes, from the files to the scores."""

import inspect
import json

import numpy as np
import pytest
import tifffile
from result_folders import results_in
from small_scans import pictures, save

from densefield import cli, evaluate
from densefield.simulation.simulate import simulate

TRIMAP = np.repeat(np.array([[1, 1, 3, 2]], np.uint8), 4, axis=1).repeat(16, axis=0)
BRIEFLY = ("--steps", 1, "--filters", 4, "--crf", "none")


@pytest.fixture
def command(command, monkeypatch, tmp_path):
    """Runs in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return command


def photo(seed):
    return np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)


def summary(folder):
    return json.loads((folder / "scores/summary.json").read_text())


@pytest.fixture
def test_list(tmp_path):
    for seed, name in enumerate("abcd"):
        save(tmp_path / f"pets/images/{name}.jpg", photo(seed))
        save(tmp_path / f"pets/annotations/trimaps/{name}.png", TRIMAP)
    (tmp_path / "pets/annotations/trainval.txt").write_text("a 1 1 1\nb 1 1 1\nc 1 1 1\n")
    (tmp_path / "pets/annotations/test.txt").write_text("d 1 1 1\n")
    return "pets/annotations/test.txt"


def test_pets_are_trained_on_predicted_and_scored_by_their_lists(command, test_list, tmp_path):
    command("train", "pets", "--out", "run", *BRIEFLY)
    command("predict", "run", test_list, "--out", "predicted", "--probabilities")
    assert {path.name for path in results_in(tmp_path / "predicted")} == {"d.png", "probabilities"}
    assert tifffile.imread("predicted/probabilities/d.tif").shape == (3, 16, 16)
    command("evaluate", "predicted", test_list, "--out", "scores")
    assert summary(tmp_path)["pooled_iou"].keys() == {"1", "2", "3"}


def test_a_list_scores_its_own_cases_and_knows_the_background(command, test_list, tmp_path, capsys):
    save(tmp_path / "predicted/d.png", np.where(TRIMAP == 3, 2, TRIMAP))
    save(tmp_path / "predicted/a.png", 0 * TRIMAP)
    command("evaluate", "predicted", test_list, "--out", "scores")
    assert (summary(tmp_path)["cases"], list(summary(tmp_path)["labels"])) == (1, ["1", "3"])
    assert "Accuracy 0.7500, pooled mIoU 0.500" in capsys.readouterr().out
    command("evaluate", "predicted", test_list, "--out", "scores", "--ignore-label", 3, "--overwrite")
    assert [summary(tmp_path)[key] for key in ("ignore_label", "accuracy", "pooled_iou")] == [3, 1, {"1": 1, "2": 1}]


def test_a_value_outside_a_lists_classes_is_refused(command, test_list, tmp_path):
    save(tmp_path / "predicted/d.png", np.where(TRIMAP == 3, 0, TRIMAP))
    with pytest.raises(ValueError, match=r"classes are \[1, 2, 3\], but predicted holds \[0\]"):
        evaluate("predicted", test_list)


def test_masks_of_0_and_255_are_scored_and_other_numbering_is_refused(command, tmp_path):
    save(tmp_path / "true.png", np.uint8(255) * (TRIMAP != 2))
    save(tmp_path / "guess.png", np.uint8(255) * (TRIMAP == 1))
    command("evaluate", "guess.png", "true.png", "--out", "scores")
    assert (summary(tmp_path)["labels"]["255"]["mean"]["dice"], summary(tmp_path)["distance_unit"]) == (0.8, "voxel")
    save(tmp_path / "guess.png", np.uint8(1) * (TRIMAP == 1))
    with pytest.raises(ValueError, match=r"label 1 .* but true\.png has only \[0, 255\]"):
        evaluate("guess.png", "true.png")


@pytest.mark.parametrize(("value", "suffix"), [(1000, ".png"), (-1, ".tif"), (70000, ".tif")])
def test_labels_that_png_cannot_hold_are_written_as_tiff(command, tmp_path, value, suffix):
    for seed, name in enumerate("abc"):
        save(tmp_path / f"data/images/{name}.png", photo(seed))
        save(tmp_path / f"data/masks/{name}.tif", np.int32(value) * (TRIMAP == 1))
    command("train", "data", "--out", "run", *BRIEFLY)
    command("predict", "run", "data/images/a.png", "--out", "predicted")
    assert [path.name for path in results_in(tmp_path / "predicted")] == [f"a{suffix}"]


def test_a_simulated_data_set_is_trained_on_as_it_is(command, tmp_path):
    tifffile.imwrite("rock.tif", np.stack([TRIMAP == 1] * 16))
    command("simulate", "rock.tif", "--out", "rocks")
    command("train", "rocks", "--out", "run", *BRIEFLY)
    command("predict", "run", "rocks/imagesTr", "--out", "predicted")
    command("evaluate", "predicted", "rocks/labelsTr", "--out", "scores")
    assert (summary(tmp_path)["cases"], list(summary(tmp_path)["labels"])) == (2, ["255"])


def test_the_simulate_command_has_the_functions_defaults():
    flags, options = (inspect.signature(function).parameters for function in (cli.commands.simulate, simulate))
    for name in ("noise", "salt_and_pepper", "rings", "seed"):
        assert flags[name].default == options[name].default


@pytest.mark.parametrize(
    ("values", "ignored", "kept"),
    [
        (np.float32([0, 0.25, 0.5]), "0.25", [0, 0.5]),
        (np.int16([0, -1, 3]), "-1", [0, 3]),
        (np.uint8(255 * np.eye(3)), "#00FF00", ["#ff0000", "#0000ff"]),
    ],
)
def test_a_label_is_typed_as_it_is_drawn(command, tmp_path, values, ignored, kept):
    pictures(tmp_path / "data", lambda classes: values[classes], suffix=".png" if values.ndim == 2 else ".nii")
    command("train", "data", "--out", "run", "--ignore-label", ignored, *BRIEFLY)
    assert json.loads((tmp_path / "run/model.json").read_text())["label_values"] == kept
    command("train", "data", "--out", "run", "--ignore-label", ignored, "--resume")


def test_check_prints_its_findings_and_fails_only_on_errors(command, tmp_path, capsys):
    save(pictures(tmp_path / "data") / "masks/1.png", np.zeros((24, 32), np.uint8))
    command("check", "data")
    assert "all background: 1" in capsys.readouterr().out
    (tmp_path / "data/images/2.png").unlink()
    with pytest.raises(SystemExit, match="errors above"):
        command("check", "data")
    assert "case 2: " in capsys.readouterr().out
    assert (tmp_path / "densefield-check-2/contact-sheet.png").exists()


def test_the_names_that_a_data_set_declares_say_which_labels_are_classes(tmp_path):
    labels = np.uint8([0, 255, 0, 1])[TRIMAP]
    save(tmp_path / "data/images/a.png", photo(0))
    save(tmp_path / "data/masks/a.png", labels)
    save(tmp_path / "predicted/a.png", labels)
    (tmp_path / "data/dataset.json").write_text('{"labels": {"0": "background", "1": "coat", "255": "pet"}}')
    assert list(evaluate(tmp_path / "predicted", tmp_path / "data").summary["labels"]) == ["1", "255"]
    labels[0, 0] = 7
    save(tmp_path / "predicted/a.png", labels)
    with pytest.raises(ValueError, match="holds the label 7"):
        evaluate(tmp_path / "predicted", tmp_path / "data")
