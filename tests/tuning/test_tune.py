import csv
import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image as Picture
from speckle import ball, noisy_image, speckled

import densefield
from densefield.crf.fixed_logits import FixedLogitsCRF
from densefield.images.files import write_image
from densefield.images.labels import read_labels
from densefield.metrics.target import TargetMetric
from densefield.outputs.locks import locked
from densefield.refinement.settings import read_settings
from densefield.tuning import explanation
from densefield.tuning import tune as workflow
from densefield.tuning.space import Trial
from densefield.tuning.verdict import CandidateScores, judge

TRUTH = ball((28, 32))


def write_cases(folder, predictions, truths, channels=2):
    for name, prediction, truth in zip("abcdefghi", predictions, truths, strict=False):
        for part, array in (
            ("predictions", prediction),
            ("labels", truth),
            ("images", noisy_image(truth > 0, channels)),
        ):
            (folder / part).mkdir(exist_ok=True)
            np.save(folder / part / f"{name}.npy", array)
    return folder


@pytest.fixture
def cases(tmp_path):
    return write_cases(tmp_path, [speckled(TRUTH, seed=seed) for seed in range(9)], [TRUTH] * 9)


def tune(folder, out="out", **options):
    return densefield.tune(
        folder / "predictions",
        folder / "labels",
        folder / "images",
        out=folder / out,
        progress=False,
        **{"trials": 8} | options,
    )


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("metric", ["dice", "h95", "lesion_f1", "miou"])
def test_the_reported_score_is_what_refine_and_evaluate_give(phantom, speckled_phantom, tmp_path, metric):
    images, labels = phantom / "imagesTr", phantom / "labelsTr"
    tuning = densefield.tune(speckled_phantom, labels, images, out=tmp_path, trials=4, metric=metric, progress=False)
    held_out, searched = tuning.summary["held_out"], tuning.summary["searched"]
    assert (len(searched["cases"]), len(held_out["cases"])) == (4, 2)
    assert not set(searched["cases"]) & set(held_out["cases"])
    assert read_settings(tmp_path / "settings.toml") == tuning.settings
    assert searched["crf"] == (min if metric == "h95" else max)(
        float(row[metric]) for row in table(tmp_path / "trials.csv")[1:]
    )

    (tmp_path / "truth").mkdir()
    for name in (f"{name}.nii.gz" for name in held_out["cases"]):
        write_image(tmp_path / "truth" / name, read_labels(labels / name))
        densefield.refine_files(
            speckled_phantom / name, images / name, out=tmp_path / "refined" / name, settings=tmp_path / "settings.toml"
        )
    summary = densefield.evaluate(tmp_path / "refined", tmp_path / "truth").summary
    assert held_out["crf"] == pytest.approx((summary | summary["mean"])[metric])


def test_the_search_never_sees_the_held_out_cases(cases):
    first = tune(cases, test_cases=["h", "i"])
    assert first.verdict.startswith("The CRF helps")
    # Where the noise is the truth, no CRF can help.
    for name, seed in (("h", 7), ("i", 8)):
        np.save(cases / "labels" / f"{name}.npy", speckled(TRUTH, seed=seed).argmax(0))
    second = tune(cases, "second", test_cases=["h", "i"])
    assert (cases / "out" / "trials.csv").read_text() == (cases / "second" / "trials.csv").read_text()
    assert second.verdict.startswith("The CRF does not help: its gain on the searched cases did not carry over")
    assert second.settings == replace(first.settings, use_crf=False)


def test_no_crf_wins_when_the_prediction_is_right_already(tmp_path):
    prediction = speckled(TRUTH)
    tuning = tune(write_cases(tmp_path, [prediction] * 3, [prediction.argmax(0)] * 3))
    assert tuning.verdict.startswith("The CRF does not help: no setting beat")
    assert table(tmp_path / "out" / "trials.csv")[0]["dice"] == "1.0"
    refined = densefield.refine(prediction, noisy_image(TRUTH, 2), settings=tmp_path / "out" / "settings.toml")
    np.testing.assert_allclose(refined, prediction, atol=1e-6)


def test_one_case_is_cut_in_two_and_a_better_threshold_is_named(tmp_path):
    truth = speckled(TRUTH, wrong=0.3).argmax(0)
    tuning = tune(write_cases(tmp_path, [np.where(truth, 0.99, 0.9)], [truth]))
    assert tuning.summary["held_out"]["cases"] == ("a, second half along x",)
    assert 0.9 <= tuning.summary["threshold"] < 0.99
    assert "does better, with 1.0000" in tuning.verdict


def test_a_goal_won_by_filling_the_image_is_shown_up(cases):
    assert "does better, with 1.0000, but Dice falls from" in tune(cases, metric="recall", trials=1).verdict


def test_the_papers_search_keeps_to_its_ranges_and_shares_lattices(cases, monkeypatch):
    built, build = [], FixedLogitsCRF._build_lattice
    monkeypatch.setattr(FixedLogitsCRF, "_build_lattice", lambda *arguments: built.append(1) or build(*arguments))
    tuning = densefield.tune(
        *(cases / part / "a.npy" for part in ("predictions", "labels", "images")),
        out=cases / "out",
        search="paper",
        held_out=0,
        progress=False,
    )
    rows = table(cases / "out" / "trials.csv")[1:]
    assert (len(rows), len(built)) == (500, 100 + 3)  # the best is run again: twice for the verdict, once for the page
    assert {row["iterations"] for row in rows} == set("12345")
    for name in (
        "appearance_weight",
        "position_sigma",
        "feature_sigma_0",
        "feature_sigma_1",
        "smoothness_weight",
        "smoothness_sigma",
    ):
        values = [float(row[name]) for row in rows]
        assert 0.1 <= min(values) < 1 < 9 < max(values) <= 10
    assert tuning.verdict.startswith("Whether the CRF helps is unknown")

    shares = table(cases / "out" / "shap.csv")
    estimates = [sum(map(float, list(row.values())[1:])) for row in shares]
    assert np.corrcoef(estimates, [float(row["dice"]) for row in rows])[0, 1] > 0.95
    assert (cases / "out" / "shap.png").stat().st_size > 10_000
    assert "Which settings mattered" in (cases / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("search", ["optuna", "paper"])
def test_a_killed_search_resumes_to_the_same_trials_on_any_number_of_workers(cases, monkeypatch, search):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    options = {"search": search, "trials": 44, "held_out": 0.8}
    whole = tune(cases, "whole", jobs=1, **options)
    assert "densefield[explain]" in whole.summary["unexplained"]
    write = workflow.write_record

    def die_after_writing(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(workflow, "write_record", die_after_writing)
        with pytest.raises(KeyboardInterrupt):
            tune(cases, **options)
    assert 0 < len(json.loads((cases / "out" / "search.json").read_text())["trials"]) < 44
    assert not (cases / "out" / "settings.toml").exists()
    threads = torch.get_num_threads()
    assert tune(cases, resume=True, jobs=3, **options) == whole
    assert (cases / "out" / "trials.csv").read_text() == (cases / "whole" / "trials.csv").read_text()
    assert torch.get_num_threads() == threads


def test_a_search_resumes_only_with_the_same_cases_and_options(cases):
    tune(cases, trials=2)
    with pytest.raises(FileExistsError, match="--resume"):
        tune(cases)
    with pytest.raises(ValueError, match="began with metric='dice', not 'iou'"):
        tune(cases, resume=True, metric="iou")
    assert tune(cases, resume=True, trials=3).summary["trials"] == 3
    np.save(cases / "labels" / "a.npy", TRUTH[::-1])
    with pytest.raises(ValueError, match="began with other cases"):
        tune(cases, resume=True)
    (cases / "out" / "search.json").write_text("{")
    with pytest.raises(ValueError, match="cannot be resumed"):
        tune(cases, resume=True)


def test_what_is_given_is_not_searched_and_any_function_can_be_the_goal(cases):
    def agreement(predicted, truth):
        return np.mean(predicted == truth)

    tuning = tune(cases, iterations=2, reference="none", metric=agreement)
    assert list(table(cases / "out" / "trials.csv")[0]) == [
        "trial",
        "smoothness_weight",
        "smoothness_sigma",
        "agreement",
    ]
    assert (tuning.settings.iterations, tuning.settings.position_sigma) == (2, None)
    assert tuning.summary["searched"]["no_crf"] == pytest.approx(0.9, abs=0.02)


def test_masks_of_0_and_255_are_matched_and_come_back(tmp_path):
    tuning = tune(write_cases(tmp_path, [speckled(TRUTH)] * 2, [255 * TRUTH] * 2))
    assert tuning.settings.label_values == (0, 255)
    assert tuning.summary["held_out"]["crf"] > 0.9


def test_without_a_zero_every_label_is_scored_unless_some_are_named(tmp_path):
    write_cases(tmp_path, [speckled(TRUTH)] * 2, [2 - TRUTH] * 2)
    assert tune(tmp_path, label_values=[2, 1], seed=np.int64(1)).summary["labels"] == (1, 2)
    assert tune(tmp_path, "one", label_values=[2, 1], score_labels=1).summary["labels"] == (1,)


def test_more_trials_only_add_to_fewer_and_another_metric_of_one_name_cannot_resume(cases):
    tune(cases, trials=3, metric=lambda predicted, truth: np.mean(predicted == truth))
    with pytest.raises(ValueError, match="score with no CRF"):
        tune(cases, resume=True, metric=lambda predicted, truth: -np.mean(predicted != truth))
    for out in ("out", "whole"):
        tune(cases, out, resume=True, metric=lambda predicted, truth: np.mean(predicted == truth))
    assert table(cases / "out" / "trials.csv") == table(cases / "whole" / "trials.csv")


def test_a_grey_photo_counts_as_colour_among_colour_ones(tmp_path):
    write_cases(tmp_path, [speckled(TRUTH)] * 2, [TRUTH] * 2)
    (tmp_path / "photos").mkdir()
    Picture.fromarray(noisy_image(TRUTH)[0]).save(tmp_path / "photos" / "a.jpg")
    Picture.fromarray(np.moveaxis(noisy_image(TRUTH, 3), 0, -1)).save(tmp_path / "photos" / "b.jpg")
    folders = [tmp_path / name for name in ("predictions", "labels", "photos")]
    settings = densefield.tune(*folders, out=tmp_path / "out", trials=8, progress=False).settings
    assert len(settings.feature_sigma) == 3
    assert all(
        result.changed for result in densefield.refine_files(*folders[::2], out=tmp_path / "refined", settings=settings)
    )


def test_channels_in_another_order_are_refused(cases):
    for name in ("T1", "FLAIR"):
        np.save(cases / f"{name}.npy", noisy_image(TRUTH))
    prediction, images = cases / "predictions" / "a.npy", [cases / "T1.npy", cases / "FLAIR.npy"]
    densefield.tune(prediction, cases / "labels", images, out=cases / "out", trials=1, progress=False)
    with pytest.raises(ValueError, match="t1, flair, in that order"):
        densefield.refine_files(prediction, images[::-1], out=cases / "r.npy", settings=cases / "out" / "settings.toml")


def test_label_maps_can_be_tuned_too(tmp_path):
    tuning = tune(write_cases(tmp_path, [7 * speckled(TRUTH).argmax(0)] * 2, [7 * TRUTH] * 2), kind="labels")
    assert tuning.summary["threshold"] is None
    assert tuning.summary["held_out"]["change"] > 0.05


@pytest.mark.parametrize(
    ("truths", "options", "message"),
    [
        ([TRUTH, 2 * TRUTH], {}, r"hold \[0, 1, 2\], but the predictions stand for \[0, 1\]"),
        ([TRUTH + 1] * 2, {"ignore_label": 2}, r"hold \[1\], but the predictions stand for \[0, 1\]"),
        ([TRUTH] * 2, {"score_labels": [2]}, "score_labels names"),
        ([TRUTH] * 2, {"use_crf": False}, "what tune finds out"),
        ([0 * TRUTH] * 2, {}, "nothing but background"),
        ([TRUTH, 0 * TRUTH], {}, "each need a subject with foreground"),
        ([TRUTH] * 2, {"test_cases": "z"}, "test_cases names z"),
        ([TRUTH, TRUTH[1:]], {}, "case b: .*grid"),
        ([TRUTH] * 2, {"metric": "f2"}, "expected one of dice"),
        ([TRUTH] * 2, {"trails": 3}, "Did you mean trials"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, truths, options, message):
    with pytest.raises(ValueError, match=message):
        tune(write_cases(tmp_path, [speckled(TRUTH)] * 2, truths), **options)
    assert not (tmp_path / "out").exists()


def test_shap_finds_the_one_setting_that_matters():
    values = np.random.default_rng(0).random((80, 3)).tolist()
    names = ("smoothness_weight", "feature_sigma_0", "feature_sigma_1")
    found = explanation.explain(
        [Trial(dict(zip(names, row, strict=True)), 0.9 + 1e-4 * row[2]) for row in values], ["T1", "FLAIR"], 1
    )
    (first, largest), (_, second), _ = found.importance.items()
    assert (first, largest > 20 * second, found.fit > 0.95) == ("θβ FLAIR", True, True)


@pytest.mark.parametrize(
    ("metric", "after", "interval", "start", "use_crf"),
    [
        ("dice", 0.6, (0.01, 0.19), "The CRF helps", True),
        ("dice", 0.6, (-0.01, 0.21), "The CRF's gain could be chance", True),
        ("dice", 0.6, None, "The CRF may help", True),
        ("dice", 0.5, (0, 0), "The CRF does not help", False),
        ("h95", 0.4, (-0.19, -0.01), "The CRF helps", True),
        ("h95", 0.6, (0.01, 0.19), "The CRF does not help", False),
    ],
)
def test_the_verdict_follows_the_unseen_cases(metric, after, interval, start, use_crf):
    goal = TargetMetric(metric, (0, 1), (1,))
    verdict = judge(
        goal,
        CandidateScores(("a",), 0.5, None, 0.5 + 0.2 * goal.sign),
        CandidateScores(("b",), 0.5, None, after),
        interval,
        dice={"no_crf": 0.5, "crf": 0.5},
    )
    assert (verdict.text.startswith(start), verdict.use_crf) == (True, use_crf)


def test_tuning_on_half_of_the_membranes_improves_the_other_half(real_data, tmp_path):
    files = [real_data / "membranes" / f"{name}.tif" for name in ("probability", "labels", "image")]
    held_out = densefield.tune(*files, out=tmp_path, trials=40, progress=False).summary["held_out"]
    assert held_out["crf"] > held_out["no_crf"] + 0.05


def test_a_second_search_in_the_folder_is_refused(cases):
    with locked(cases / "out"), pytest.raises(FileExistsError, match="Another command"):
        tune(cases, "out", trials=2)
    assert not (cases / "out").exists()


def test_where_a_threshold_wins_the_verdict_leads_with_it_and_its_advice_works(tmp_path, command, capsys):
    write_cases(tmp_path, [(0.6 + 0.35 * TRUTH[None]).astype(np.float32)] * 3, [TRUTH] * 3)
    verdict = tune(tmp_path, trials=2, appearance_weight=0.1, smoothness_weight=0.1).verdict
    assert verdict.partition(". ")[0].endswith("a plain threshold does better")
    advice = re.search("--threshold .* --no-use-crf", verdict)[0].split()
    sources = (tmp_path / "predictions", "--image", tmp_path / "images", "--settings", tmp_path / "out")
    command("refine", *sources, *advice, "--out", tmp_path / "refined")
    assert f"Threshold {advice[1]}." in capsys.readouterr().out
    assert densefield.evaluate(tmp_path / "refined", tmp_path / "labels").summary["mean"]["dice"] == 1


def test_mirrored_predictions_are_refused(tmp_path):
    truth = np.pad(TRUTH, ((0, 0), (0, 20)))
    write_cases(tmp_path, [speckled(truth[:, ::-1])] * 3, [truth] * 3)
    with pytest.raises(ValueError, match="when mirrored"):
        tune(tmp_path, trials=2)


def test_a_thresholds_slight_lead_stays_out_of_the_headline():
    arms, dice = CandidateScores(("a",), 0.9794, 0.9801, 0.9796), dict.fromkeys(("no_crf", "threshold", "crf"))
    text = judge(TargetMetric("dice", (0, 1), (1,), None, "standard"), arms, arms, None, dice=dice, threshold=0.44).text
    assert "threshold" not in text.partition(". ")[0]
    assert "does better, with 0.9801" in text
