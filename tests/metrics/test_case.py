import math

import numpy as np
import pytest

from densefield.metrics import score_case
from densefield.metrics.case import Scores


def line(text):
    return np.array([[int(character) for character in text]])


def test_overlap_metrics_match_hand_worked_values():
    scores = score_case(line("0111110"), line("1110000")).of(1)
    assert (scores.dice, scores.iou, scores.recall, scores.avd) == pytest.approx((4 / 8, 2 / 6, 2 / 3, 200 / 3))


def test_h95_interpolates_the_worse_direction_in_physical_units():
    # The longer mask's distances are 0, 1, 2, 3 and 4 steps; the 95th percentile lies at 3.8.
    long, short = line("11111"), line("10000")
    assert score_case(long, short, spacing=(9, 0.5)).of(1).h95 == pytest.approx(1.9)
    assert score_case(short, long, spacing=(9, 0.5)).of(1).h95 == pytest.approx(1.9)


def test_one_prediction_can_hit_several_lesions():
    scores = score_case(line("1110000010"), line("1010101000")).of(1)
    assert (scores.lesion_recall, scores.lesion_precision, scores.lesion_f1) == (2 / 4, 1 / 2, 1 / 2)


def test_lesion_f1_is_the_harmonic_mean():
    assert score_case(line("1010101"), line("1000000")).of(1).lesion_f1 == pytest.approx(0.4)


@pytest.mark.parametrize("axes", [2, 3])
def test_voxels_that_touch_at_a_corner_are_one_lesion(axes):
    predicted = np.zeros((4,) * axes, np.uint8)
    predicted[(1,) * axes] = 1
    reference = predicted.copy()
    reference[(2,) * axes] = 1
    assert score_case(predicted, reference).of(1).lesion_recall == 1


def test_empty_masks_follow_the_documented_table():
    empty, full = np.zeros((3, 2), int), np.ones((3, 2), int)

    def scores(predicted, reference):
        return score_case(predicted, reference, spacing=(1, 2)).of(1)

    apart = {"surface_dice": 0, "mean_surface_distance": 5}
    assert scores(empty, full) == Scores(0, 0, 5, 100, 0, lesion_recall=0, lesion_precision=1, lesion_f1=0, **apart)
    assert scores(full, empty) == Scores(0, 0, 5, None, None, lesion_recall=1, lesion_precision=0, lesion_f1=0, **apart)
    assert scores(empty, empty) == Scores(None, None, None, None, None, 1, 1, 1)


@pytest.mark.parametrize("label", [-7, 255, 2**40])
def test_scores_do_not_depend_on_the_label_value(label):
    predicted, reference = line("0111010"), line("1110000")
    assert score_case(predicted * label, reference * label).scores == {label: score_case(predicted, reference).of(1)}


def test_only_chosen_labels_are_scored_and_zero_may_be_one():
    case = score_case(line("0012"), line("0112"), labels=[0, 2])
    assert {label: scores.dice for label, scores in case.scores.items()} == {0: 2 / 3, 2: 1}


def test_wmh_ignores_other_pathology_in_both_masks_and_leaves_them_unchanged():
    predicted, reference = line("0101102"), line("0102200")
    case = score_case(predicted, reference, protocol="wmh")
    assert case.scores == {1: Scores(dice=1, iou=1, h95=0, avd=0, recall=1, surface_dice=1, mean_surface_distance=0)}
    assert (predicted == line("0101102")).all()
    assert (reference == line("0102200")).all()


def test_wmh_does_not_take_the_image_edge_for_a_boundary():
    assert score_case(line("111110"), line("100000"), protocol="wmh").of(1).h95 == 4


def test_wmh_scores_a_mask_that_has_no_boundary():
    full = line("111")
    assert score_case(full, full, protocol="wmh").of(1).h95 == 0
    assert score_case(full, line("100"), protocol="wmh").of(1).h95 == pytest.approx(math.sqrt(10))


@pytest.mark.parametrize(
    ("predicted", "options", "message"),
    [
        (line("011"), {}, "share a grid"),
        (line("01") * 0.5, {}, "integer labels"),
        (line("01"), {"spacing": (1,)}, "2 positive numbers"),
        (line("01"), {"spacing": (1, 0)}, "2 positive numbers"),
        (line("01"), {"protocol": "isles"}, "'standard' or 'wmh'"),
        (line("01"), {"protocol": "wmh", "labels": [2]}, "label 2 as background"),
    ],
)
def test_bad_input_is_explained(predicted, options, message):
    with pytest.raises(ValueError, match=message):
        score_case(predicted, line("01"), **options)
