import json
import tomllib

import pytest

import densefield


def test_train_predict_and_evaluate_chain_together(command, phantom, tmp_path, capsys):
    run, predicted, scores = tmp_path / "run", tmp_path / "predicted", tmp_path / "scores"
    command(
        "train",
        "--out",
        run,
        "--patch-size",
        8,
        16,
        16,
        "--steps",
        2,
        "--filters",
        4,
        phantom,
        "--crf",
        "intensity",
    )
    assert "left" in capsys.readouterr().err
    description = densefield.load(run).description
    assert (description.patch_size, description.crf.kernels[0].reference) == ((8, 16, 16), "image")
    with pytest.raises(SystemExit, match="began with crf='intensity'"):
        command("train", phantom, "--out", run, "--resume", "--crf=posterior")
    with pytest.raises(SystemExit, match="out of memory"):
        command("train", phantom, "--out", run, "--overwrite", "--patch-size", 10**5, 10**5, 10**5)
    command("predict", run, *(phantom / "imagesTs").iterdir(), "--out", predicted, "--probabilities")
    command("evaluate", predicted, phantom / "labelsTs", "--out", scores, "--labels", 1, 2)
    assert json.loads((scores / "summary.json").read_text())["labels"].keys() == {"1", "2"}


def test_tune_refine_and_train_chain_together(command, phantom, speckled_phantom, tmp_path, capsys):
    images, labels, settings = phantom / "imagesTr", phantom / "labelsTr", tmp_path / "tuned" / "settings.toml"
    command("tune", "--trials", 8, speckled_phantom, "--labels", labels, "--images", images, "--out", settings.parent)
    said = capsys.readouterr().out
    assert "The CRF helps" in said or "could be chance" in said
    assert "best threshold" in said
    assert "no SHAP plot: it takes at least 10 trials" in said

    command("refine", "--image", images, speckled_phantom, "--settings", settings, "--out", tmp_path / "refined")
    assert "image kernel" in capsys.readouterr().out
    assert densefield.evaluate(tmp_path / "refined", labels).summary["accuracy"] > 0.95
    command("refine", speckled_phantom, "--out", tmp_path / "plain", "--no-use-crf")
    assert "changed 0 of" in capsys.readouterr().out

    command("train", phantom, "--out", tmp_path / "run", "--config", settings, "--steps", 1, "--filters", 4)
    tuned, appearance = tomllib.loads(settings.read_text()), densefield.load(tmp_path / "run").crf.kernels[0]
    assert (appearance.weight, [appearance.position_sigma]) == (tuned["appearance_weight"], tuned["position_sigma"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "nowhere", "--out", "run"), "nowhere"),
        (("train", "nowhere", "--out", "run", "--minutes", "0"), "minutes is 0"),
        (("predict", "nowhere", "scan.nii", "--out", "out"), "holds no trained model"),
        (("simulate", "nowhere.tif", "--out", "out"), "nowhere.tif does not exist"),
        (("simulate", "a.tif", "--out", "out", "--salt-and-pepper", "5"), "5% as 0.05"),
        (("refine", "nowhere.npz", "--out", "a.nii"), "nowhere.npz does not exist"),
        (("refine", "a.npy", "--out", "a.nii", "--confidence", "0.9"), "confidence is for labels"),
        (("tune", "nowhere", "--labels", "else", "--out", "out"), "nowhere does not exist"),
        (("evaluate", "nowhere", "else", "--out", "out"), "nowhere"),
    ],
)
def test_a_mistake_exits_with_a_message(command, arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    assert stop.value.code not in (0, None)
    assert message in f"{stop.value.code} {capsys.readouterr().err}"
    assert not any(tmp_path.iterdir())


def test_the_demo_draws_its_picture_in_a_new_folder(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "densefield-demo").mkdir()
    (tmp_path / "densefield-demo" / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="not empty"):
        command("demo", "--out", "densefield-demo")
    command("demo", "--minutes", 0.01)
    assert (tmp_path / "densefield-demo-2" / "strokes" / "cases.csv").exists()
    assert (tmp_path / "densefield-demo-2" / "comparison.png").read_bytes().startswith(b"\x89PNG")
    assert "<h3>Worst: " in (tmp_path / "densefield-demo-2" / "report.html").read_text(encoding="utf-8")
    assert (tmp_path / "densefield-demo-2" / "scores-crf" / "metrics.csv").exists()
