"""`train --test-share`."""

import csv
import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
from small_scans import BRIEFLY, pictures, scan

import densefield

COLOURS = np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)


def trained(data, run, **options):
    densefield.train(data, run, **BRIEFLY | {"steps": 30} | options)
    return json.loads((run / "training.json").read_text())


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("paint", [lambda classes: 7 * classes, COLOURS.__getitem__])
def test_the_test_cases_change_nothing_and_score_as_in_evaluate(tmp_path, paint):
    data = pictures(tmp_path / "data", paint, count=8)
    tested = trained(data, tmp_path / "run", test_share=0.25)["test_cases"]
    assert len(tested) == 2

    for name in tested:
        for kind in ("images", "masks"):
            (tmp_path / kind).mkdir(exist_ok=True)
            shutil.move(data / kind / f"{name}.png", tmp_path / kind)
    trained(data, tmp_path / "without")
    weights, others = (densefield.load(tmp_path / run).state_dict() for run in ("run", "without"))
    torch.testing.assert_close(weights, others, rtol=0, atol=0)

    densefield.predict(tmp_path / "run", tmp_path / "images", out=tmp_path / "predicted", progress=False)
    scores = densefield.evaluate(tmp_path / "predicted", tmp_path / "masks", out=tmp_path / "scores")
    assert table(tmp_path / "run" / "test_metrics.csv") == table(tmp_path / "scores" / "metrics.csv")
    verdict = f"On 2 unseen case(s), the model has a mean Dice of {scores.summary['mean']['dice']:.3f}"
    assert verdict in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")


def test_a_subject_stays_on_one_side_and_the_given_validation_cases_stay(tmp_path):
    data = pictures(tmp_path, count=8)
    rows = [f"{n},images/{n}.png,masks/{n}.png,s{n // 2},{'val' * (n < 2)}" for n in range(8)]
    (data / "cases.csv").write_text("\n".join(["case,image,label,subject,split", *rows]))
    record = trained(data / "cases.csv", tmp_path / "run", test_share=0.3, steps=1)
    assert record["validation_cases"] == ["0", "1"]
    assert record["test_cases"] in (["2", "3"], ["4", "5"], ["6", "7"])


def test_resuming_keeps_the_cases_and_another_run_drops_their_scores(tmp_path):
    data, run = pictures(tmp_path / "data"), tmp_path / "run"
    tested = trained(data, run, test_share=0.25, steps=1)["test_cases"]
    assert trained(data, run, resume=True, steps=2)["test_cases"] == tested
    assert {row["case"] for row in table(run / "test_metrics.csv")} == set(tested)
    trained(data, run, overwrite=True, steps=1)
    assert not (run / "test_metrics.csv").exists()


def test_it_is_refused_where_it_cannot_work(tmp_path):
    data = pictures(tmp_path / "data", count=1)
    with pytest.raises(ValueError, match="can be kept for testing"):
        trained(data, tmp_path / "run", test_share=0.5)
    with pytest.raises(ValueError, match="give test_cases"):
        densefield.compare(data, tmp_path / "run", test_share=0.5)
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore:Foreground outside the brain mask")
def test_masks_ignored_voxels_and_axes_count_as_in_the_commands(tmp_path):
    rows = ["case,image,label,brain_mask"]
    for seed in range(4):
        image, classes = scan(seed, (6, 24, 32))
        inside = np.indices(classes.shape)[1] < 18
        for kind, array in {"image": image, "label": np.where(image % 5, classes, 9), "brain": inside}.items():
            np.save(tmp_path / f"{kind}{seed}.npy", array.astype(np.uint8).T)
        rows.append(f"{seed},image{seed}.npy,label{seed}.npy,brain{seed}.npy")
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    reading = {"ignore_label": 9, "axes": "XYZ"}
    (tested,) = trained(tmp_path / "cases.csv", tmp_path / "run", test_share=0.25, **reading)["test_cases"]

    densefield.predict(tmp_path / "run", tmp_path / "cases.csv", out=tmp_path / "predicted", progress=False)
    densefield.evaluate(tmp_path / "predicted", tmp_path / "cases.csv", out=tmp_path / "scores", **reading)
    expected = [row for row in table(tmp_path / "scores" / "metrics.csv") if row["case"] == tested]
    assert table(tmp_path / "run" / "test_metrics.csv") == expected


def test_cases_in_different_units_still_get_their_dice(tmp_path):
    for seed in range(6):
        calibration = {"resolution": (1, 1), "metadata": {"unit": "mm"}} if seed % 2 else {}
        for kind, array in zip(("images", "masks"), scan(seed), strict=True):
            (tmp_path / kind).mkdir(exist_ok=True)
            tifffile.imwrite(tmp_path / kind / f"{seed}.tif", array, imagej=True, **calibration)
    with pytest.warns(UserWarning, match="unit of length") as caught:
        trained(tmp_path, tmp_path / "run", test_share=0.67, steps=1, in_voxels=True)
    assert "unit of length" in str(caught[-1].message)
    assert all(row["dice"] and not row["h95"] for row in table(tmp_path / "run" / "test_metrics.csv"))
