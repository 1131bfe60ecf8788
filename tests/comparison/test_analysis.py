import numpy as np
import pytest
from scipy import stats

from densefield.comparison.analysis import Analysis
from densefield.comparison.verdict import judge
from densefield.metrics import score_case
from densefield.metrics.case import CaseScores, Scores
from densefield.metrics.overlap import Overlap


def analysis_of(arms, metric="dice", subjects=None):
    """Each arm is {(split, case): value}."""
    scores = {
        arm: {
            key: CaseScores({1: Scores(**{"dice": 0.5, metric: value})}, {1: Overlap(1, 1, 1)})
            for key, value in own.items()
        }
        for arm, own in arms.items()
    }
    return Analysis(scores, (1,), subjects or {case: case for own in arms.values() for _, case in own})


def test_a_case_that_recurs_counts_once():
    before = {(1, "a"): 0.1, (2, "a"): 0.3, (3, "a"): 0.2, (1, "b"): 0.5, (2, "c"): 0.8}
    after = {(1, "a"): 0.3, (2, "a"): 0.3, (3, "a"): 0.6, (1, "b"): 0.6, (2, "c"): 0.7}
    analysis = analysis_of({"cnn": before, "crf": after})
    assert analysis.mean_and_sd("cnn", "dice", None) == pytest.approx((0.5, 0.3))
    contrast = analysis.contrasts({"crf": "cnn"}, "dice", None)["crf"]
    assert contrast.test.count == 3
    assert contrast.test.p == pytest.approx(stats.ttest_rel([0.4, 0.6, 0.7], [0.2, 0.5, 0.8]).pvalue)
    assert contrast.by_split == pytest.approx([0.15, -0.05, 0.4])
    assert contrast.splits_ahead == 2


def test_a_subjects_cases_are_one_observation():
    arms = {
        arm: {(1, case): value * index for index, case in enumerate("abcd")}
        for arm, value in (("cnn", 0), ("crf", 0.1))
    }
    contrast = analysis_of(arms, subjects={"a": 1, "b": 1, "c": 1, "d": 2}).contrasts({"crf": "cnn"}, "dice", 1)["crf"]
    assert contrast.after == pytest.approx([0.1, 0.3])


def test_a_false_structure_counts_against_an_arm_that_rightly_found_none():
    empty, dot = np.zeros((3, 4), int), np.eye(3, 4, dtype=int)
    right = {
        (1, "empty"): score_case(empty, empty),
        (1, "full"): score_case(dot, dot),
        (1, "bare"): score_case(empty, empty),
    }
    wrong = right | {(1, "empty"): score_case(dot, empty), (1, "full"): score_case(empty, dot)}
    analysis = Analysis({"cnn": right, "crf": wrong}, (1,), {name: name for _, name in right})
    dice, h95, recall = (
        analysis.contrasts({"crf": "cnn"}, metric, None)["crf"] for metric in ("dice", "h95", "recall")
    )
    assert (dice.before.tolist(), dice.after.tolist()) == ([1, 1], [0, 0])
    assert (h95.before.tolist(), h95.after.tolist()) == ([0, 0], [5, 5])
    assert recall.test.count == 1
    assert (analysis.missed("cnn", None), analysis.missed("crf", None)) == (0, 1)


def verdict(effects, *, metric="dice", seed=0, cases=30, training_noise=0.0, reseeded=0.0, largest=0.0):
    """Three splits, in which each arm adds its effect, noise of each case, and noise of its own training."""
    generator = np.random.default_rng(seed)
    keys = [(split, f"{split} {number}") for split in range(3) for number in range(cases)][: 1 if cases == 1 else None]
    base, arms = generator.uniform(0.5, 0.8, len(keys)), {}
    for arm, effect in {"cnn": 0, "reseeded": reseeded, "largest": largest, **effects}.items():
        shifts = generator.normal(0, training_noise, 3)[[split for split, _ in keys]]
        arms[arm] = dict(zip(keys, base + effect + shifts + generator.normal(0, 0.003, len(keys)), strict=True))
    analysis, pairs = analysis_of(arms, metric), dict.fromkeys(list(arms)[1:], "cnn")
    own, dice = (analysis.contrasts(pairs, name, None) for name in (metric, "dice"))
    return judge(
        [own[arm] for arm in effects], own["reseeded"], own["largest"], dice, are_crfs=True, postprocessed=["P"]
    )


@pytest.mark.parametrize(
    ("effects", "options", "answer", "opening"),
    [
        (
            {"A": 0.0, "B": 0.02},
            {},
            "helps",
            "The CRF helps: on 90 test subjects, the CRF that fares best against its CNN, B, takes",
        ),
        ({"A": -0.02, "B": 0.02}, {}, "helps", "One CRF helps and another does harm"),
        ({"A": 0.0, "B": 0.0}, {}, "no detectable difference", "No detectable difference"),
        ({"A": -0.02, "B": 0.0}, {}, "no detectable difference", "No detectable gain"),
        ({"A": -0.02}, {}, "harms", "The CRF does harm: on 90 test subjects, A takes Dice"),
        ({"A": 0.02}, {"metric": "h95"}, "harms", "The CRF does harm"),
        ({"A": -0.02}, {"metric": "h95"}, "helps", "The CRF helps"),
        ({"A": 0.2}, {"cases": 1}, "unknown", "Whether anything helps is unknown"),
        ({}, {}, "unknown", "No CRF was compared"),
    ],
)
def test_the_verdict_follows_the_evidence(effects, options, answer, opening):
    found = verdict(effects, **options)
    assert (found.answer, found.text[: len(opening)]) == (answer, opening)
    assert (found.winner is not None) == (answer == "helps")


def test_a_significant_gain_that_another_seed_matches_does_not_count():
    found = verdict({"A": 0.01}, reseeded=-0.02)
    assert found.answer == "no detectable difference"
    assert "but another seed alone could move it by 0.03" in found.text
    assert any("The t-test does find a smaller one for A" in remark for remark in found.remarks)


def test_only_post_processing_is_cleared_of_a_seeds_luck():
    remarks = verdict({"A": 0.01, "P": 0.01}, reseeded=-0.02).remarks
    assert [remark[0] for remark in remarks if "not a seed's luck" in remark] == ["P"]


def test_arms_that_learned_nothing_give_no_verdict():
    nothing = dict.fromkeys([(1, "a"), (1, "b")], 0.0)
    own = analysis_of(dict.fromkeys("cras", nothing)).contrasts(dict.fromkeys("ras", "c"), "dice", None)
    assert "no arm has learned" in judge([own["a"]], own["r"], own["s"], own, are_crfs=True).text


def test_a_crf_that_helps_a_weaker_network_does_not_win():
    levels = {"cnn": 0.8, "reseeded": 0.8, "largest": 0.8, "resnet": 0.6, "crf": 0.65}
    arms = {
        arm: {(1, name): level + 0.01 * level * index for index, name in enumerate("abc")}
        for arm, level in levels.items()
    }
    own = analysis_of(arms).contrasts({"reseeded": "cnn", "largest": "cnn", "crf": "resnet"}, "dice", None)
    found = judge([own["crf"]], own["reseeded"], own["largest"], own, are_crfs=True)
    assert (found.answer, found.winner) == ("mixed", None)
    assert "still trails cnn, which has 0.8080" in found.text


def test_a_cheap_rival_that_does_as_well_is_named():
    assert any("largest component" in remark for remark in verdict({"A": 0.01}, largest=0.02).remarks)
    assert not any("largest component" in remark for remark in verdict({"A": 0.02}, largest=0.01).remarks)


def test_the_luck_of_training_is_seldom_taken_for_a_gain():
    """The t-test alone would call about a third of these a gain."""
    answers = [verdict({"A": 0.0}, seed=seed, cases=15, training_noise=0.01).answer for seed in range(100)]
    assert answers.count("helps") <= 5
