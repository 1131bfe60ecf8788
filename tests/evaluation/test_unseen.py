"""No default score counts a scan that the model was trained on."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import densefield
from densefield.datasets import write_phantom_dataset
from densefield.images.orientation import canonical

QUIET = {"progress": False}


def scored(predicted, reference, **options):
    return {row["case"] for row in densefield.evaluate(predicted, reference, **QUIET, **options).rows}


def names(paths):
    return {path.name.partition(".")[0] for path in paths}


@pytest.fixture(scope="module")
def held_out(phantom, tmp_path_factory):
    """A data set with no test cases, a run that held out two, and its record."""
    folder = tmp_path_factory.mktemp("held_out")
    shutil.copytree(phantom / "imagesTr", folder / "data" / "images")
    shutil.copytree(phantom / "labelsTr", folder / "data" / "labels")
    densefield.train(folder / "data", folder / "run", steps=1, filters=4, crf="none", test_share=0.34, **QUIET)
    return folder / "data", folder / "run", json.loads((folder / "run" / "training.json").read_text())


def test_the_training_data_set_gives_its_held_out_cases(held_out, tmp_path):
    data, run, record = held_out
    written = densefield.predict(run, data, out=tmp_path / "out", **QUIET)
    assert names(written) == scored(tmp_path / "out", data) == set(record["test_cases"])
    assert len(written) == 2
    written = densefield.predict(run, data, out=tmp_path / "validation", split="validation", **QUIET)
    assert names(written) == scored(tmp_path / "validation", data, split="validation")
    assert names(written) == set(record["validation_cases"])
    written = densefield.predict(run, data, out=tmp_path / "train", split="train", **QUIET)
    assert names(written) == scored(tmp_path / "train", data, split="train")
    assert len(written) == 3


def test_a_run_without_the_record_takes_no_data_set_for_its_own(held_out, tmp_path):
    data, run, record = held_out
    run = shutil.copytree(run, tmp_path / "run")
    (run / "training.json").write_text(json.dumps({key: record[key] for key in record.keys() - {"scans"}}))
    assert len(densefield.predict(run, data, out=tmp_path / "out", **QUIET)) == len(scored(tmp_path / "out", data)) == 6


def test_a_note_outlasts_an_edit_of_its_file_but_not_the_file(held_out, tmp_path):
    data, run, record = held_out
    written = densefield.predict(run, data, out=tmp_path, split="all", **QUIET)
    for path in written:
        densefield.write_image(path, densefield.read_image(data / "labels" / path.name), overwrite=True)
    assert scored(tmp_path, data) == set(record["test_cases"])
    for path in written:
        densefield.write_image(path.with_suffix(""), densefield.read_image(path))
        path.unlink()
    assert len(scored(tmp_path, data)) == 6


def test_a_held_out_case_that_failed_is_missed(held_out, tmp_path):
    data, run, record = held_out
    data = shutil.copytree(data, tmp_path / "data")
    broken = record["test_cases"][0]
    (data / "images" / f"{broken}.nii.gz").write_text("broken")
    with pytest.raises(ValueError, match="1 of 2 scans failed"):
        densefield.predict(run, data, out=tmp_path / "out", **QUIET)
    with pytest.raises(ValueError, match=f"no partner.*{broken}"):
        scored(tmp_path / "out", data)


@pytest.mark.parametrize("tile", [None, 16])
def test_training_cases_are_left_out_unless_asked_for(held_out, tmp_path, capsys, tile):
    data, run, record = held_out
    densefield.predict(run, data / "images", out=tmp_path / "out", tile=tile, **QUIET)
    summary = densefield.evaluate(tmp_path / "out", data / "labels").summary
    assert (summary["cases"], len(summary["left_out_as_seen"]), summary["seen_by_model"]) == (2, 4, [])
    assert "4 training or validation case(s) are left out" in capsys.readouterr().err
    assert scored(tmp_path / "out", data) == set(record["test_cases"])
    summary = densefield.evaluate(tmp_path / "out", data, split="all", out=tmp_path / "scores", **QUIET).summary
    assert (summary["cases"], len(summary["seen_by_model"])) == (6, 4)
    assert "these scores flatter it" in (tmp_path / "scores" / "report.html").read_text()


def test_with_no_test_cases_the_validation_cases_are_scored(held_out, trained_run, tmp_path):
    data, _, _ = held_out
    validation = json.loads((trained_run / "training.json").read_text())["validation_cases"]
    assert len(densefield.predict(trained_run, data, out=tmp_path, **QUIET)) == 6
    assert densefield.evaluate(tmp_path, data, **QUIET).summary["seen_by_model"] == validation
    assert scored(tmp_path, data) == set(validation)


def test_a_renamed_and_converted_copy_among_the_test_scans_is_not_scored(phantom, trained_run, tmp_path):
    data = shutil.copytree(phantom, tmp_path / "data")
    (data / "dataset.json").unlink()
    for part in ("images", "labels"):
        image = canonical(densefield.read_image(max((data / f"{part}Tr").iterdir())))
        flip = np.diag([1.0, 1, -1, 1])
        flip[2, 3] = image.data.shape[-1] - 1
        turned = replace(image, data=image.data[..., ::-1].astype("f8"), affine=image.affine @ flip, header=None)
        densefield.write_image(data / f"{part}Ts" / "copy.nrrd", turned)
    densefield.predict(trained_run, data / "imagesTs", out=tmp_path / "out", **QUIET)
    for reference in (data, data / "labelsTs"):
        summary = densefield.evaluate(tmp_path / "out", reference, **QUIET).summary
        assert (summary["cases"], summary["left_out_as_seen"]) == (2, ["copy"])


def test_another_data_set_with_the_same_names_is_all_new(held_out, tmp_path):
    _, run, _ = held_out
    write_phantom_dataset(tmp_path / "made", training=6, test=1, shape=(16, 24, 24), seed=5)
    shutil.copytree(tmp_path / "made" / "imagesTr", tmp_path / "data" / "images")
    shutil.copytree(tmp_path / "made" / "labelsTr", tmp_path / "data" / "labels")
    assert len(densefield.predict(run, tmp_path / "data", out=tmp_path / "out", **QUIET)) == 6
    assert len(scored(tmp_path / "out", tmp_path / "data", split="train")) == 6
    assert densefield.evaluate(tmp_path / "out", tmp_path / "data", **QUIET).summary["seen_by_model"] == []


def test_another_tools_predictions_of_every_split_are_scored_on_the_test_cases(phantom, tmp_path):
    for part in ("labelsTr", "labelsTs"):
        shutil.copytree(phantom / part, tmp_path, dirs_exist_ok=True)
    assert scored(tmp_path, phantom) == names((phantom / "labelsTs").iterdir())
    assert len(scored(tmp_path, phantom, split="all")) == 8


def test_refining_does_not_hide_what_the_model_has_seen(held_out, tmp_path):
    data, run, record = held_out
    densefield.predict(run, data / "images", out=tmp_path / "out", probabilities=True, **QUIET)
    densefield.refine_files(tmp_path / "out" / "probabilities", out=tmp_path / "refined", use_crf=False, **QUIET)
    assert scored(tmp_path / "refined", data) == set(record["test_cases"])


def test_training_refuses_a_test_scan_that_is_a_copy(phantom, tmp_path):
    data = shutil.copytree(phantom, tmp_path / "data")
    shutil.copy(min((data / "imagesTr").iterdir()), max((data / "imagesTs").iterdir()))
    with pytest.raises(ValueError, match="phantom_007 is a duplicate of phantom_000"):
        densefield.train(data, tmp_path / "run", steps=1, **QUIET)


def test_tune_leaves_out_training_cases_or_says_that_it_has_no_others(phantom, trained_run, tmp_path):
    def tuned(split):
        out = tmp_path / split
        densefield.predict(trained_run, phantom, out=out, split=split, probabilities=True, **QUIET)
        return densefield.tune(out / "probabilities", phantom, out=tmp_path / f"{split}-tuned", trials=2, **QUIET)

    assert "trained on 5 of these scans" in tuned("train").verdict
    tuning = tuned("all")
    assert len(tuning.summary["searched"]["cases"] + tuning.summary["held_out"]["cases"]) == 3
    assert "trained on" not in tuning.verdict
