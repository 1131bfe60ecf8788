import numpy as np
import pytest

from densefield.metrics import score_case
from densefield.metrics.statistics import summarize


def row(*values, dtype=np.int16):
    return np.array([values], dtype)


@pytest.mark.parametrize("protocol", ["standard", "wmh"])
@pytest.mark.parametrize("ignored", [255, -1, 1000, 2, 0])
def test_no_score_depends_on_what_is_predicted_at_ignored_voxels(ignored, protocol):
    random = np.random.default_rng(0)
    reference, first, second = random.choice([0, 1, 3], (3, 4, 12, 12), p=[0.8, 0.1, 0.1])
    reference[:, 4:8] = ignored
    second = np.where(reference == ignored, 7 * second, first)
    one, other = (
        score_case(guess.astype(np.uint8), reference, ignore_label=ignored, protocol=protocol)
        for guess in (first, second)
    )
    assert one == other
    assert one.overlaps.keys() == {0, 1, 3} - {ignored}


def test_an_ignored_margin_scores_as_if_it_were_cropped_away():
    predicted, reference = np.random.default_rng(0).integers(3, size=(2, 20, 30))
    reference[:, 17:] = 9
    assert score_case(predicted, reference, ignore_label=9) == score_case(predicted[:, :17], reference[:, :17])


def test_an_ignored_stretch_splits_a_lesion_and_hides_one_inside_it():
    scores = score_case(row(1, 1, 1, 0, 0, 1), row(1, 9, 0, 0, 9, 9), ignore_label=9).of(1)
    assert (scores.lesion_recall, scores.lesion_precision) == (1, 0.5)


def test_predicting_the_ignored_label_elsewhere_is_a_miss_and_no_class():
    summary = summarize([score_case(row(0, 1, 9, 0), row(0, 1, 1, 9), ignore_label=9)], [1])
    assert (summary["accuracy"], summary["pooled_iou"]) == (2 / 3, {"0": 1, "1": 0.5})


def test_a_case_that_is_all_ignored_has_no_scores():
    summary = summarize([score_case(row(0, 1), row(9, 9), ignore_label=9)], [1])
    assert (summary["accuracy"], summary["miou"], summary["mean"]["dice"]) == (None, None, None)


@pytest.mark.parametrize(("ignored", "message"), [(1, "both to be scored and"), ([9], "one integer")])
def test_a_label_that_cannot_be_ignored_is_refused(ignored, message):
    with pytest.raises(ValueError, match=message):
        score_case(row(1), row(1), labels=[1], ignore_label=ignored)
