import numpy as np
import pytest
from matplotlib.colors import to_hex
from pages import decoded

from densefield.reports.overlays import CaseView, draw_overlays
from densefield.reports.plots import best_median_worst


def drawn(truth, *guesses, **changes):
    predictions = {f"arm {number}": np.asarray(guess) for number, guess in enumerate(guesses)}
    given = {"caption": "", "image": None, "truth": np.asarray(truth), "predictions": predictions, "label_names": {}}
    return draw_overlays(CaseView(**given | changes))


def marks(overlays):
    """The legend's name for each pixel of the first prediction, as (slices, y, x)."""
    colours, places = np.unique(decoded(overlays.panels[1][1]).view(np.uint32), return_inverse=True)
    legend = {colour.lower(): name for name, colour in overlays.marks}
    names = [legend[to_hex(rgba[:3] / 255)] if rgba[3] else "" for rgba in colours.view(np.uint8).reshape(-1, 4)]
    return np.array(names)[places].reshape(-1, overlays.height, overlays.width)


def test_each_kind_of_voxel_has_the_colour_that_the_legend_gives_it():
    overlays = drawn([[5, 1, 1, 5, 1, 9]], [[5, 1, 5, 1, 2, 1]], background=5, ignore_label=9)
    assert marks(overlays).tolist() == [[["", "correct", "missed", "false", "wrong label", "ignored"]]]
    assert [name for name, _ in overlays.labels] == ["label 1"]
    assert (decoded(overlays.panels[0][1])[0, :, 3] > 0).tolist() == [False, True, True, False, True, True]


def test_a_volume_is_cut_across_its_thick_axis_and_opens_on_its_errors():
    truth = np.zeros((6, 8, 4), np.uint8)
    truth[1:5, 1:5, 1] = truth[5, 0, 3] = 1
    overlays = drawn(truth, truth * (np.arange(4) < 3), spacing=(1.5, 1, 5))
    assert overlays.slices[overlays.start] == "x = 3"
    assert overlays.shape == pytest.approx(8 / 9)
    assert np.argwhere(marks(overlays) == "missed").tolist() == [[3, 0, 0]]  # superior is at the top
    assert not overlays.note


def test_no_lone_error_is_lost_when_a_volume_is_thinned_and_shrunk():
    truth = np.zeros((120, 700, 40), np.uint8)
    truth[:, :5] = 1
    guess, slices = truth.copy(), np.arange(120)
    guess[slices, 20 + 5 * slices, 7] = 1
    overlays = drawn(truth, guess)
    found = marks(overlays)
    assert found.shape == (48, 320, 40)
    assert ((found == "false").sum(), (found == "error in a skipped slice").sum()) == (48, 72)
    assert "48 of 120 slices" in overlays.note
    assert "shrunk from 40×700" in overlays.note


def test_many_arms_get_fewer_slices():
    truth = np.ones((50, 320, 320), np.uint8)
    overlays = drawn(truth, *[truth] * 25)
    assert (len(overlays.panels), len(overlays.slices)) == (26, 8)


def test_a_photo_keeps_its_colours_and_its_way_up():
    image = np.zeros((3, 2, 2), np.uint8)
    image[0, 0], image[2, 1] = 255, 255
    blank = np.zeros((2, 2), np.uint8)
    scan = decoded(drawn(blank, blank, image=image, is_colour=True).scan, "RGB")
    assert scan[:, 0].tolist() == [[255, 0, 0], [0, 0, 255]]


def test_a_voxel_that_is_not_a_number_is_black():
    scan = drawn([[0, 0, 0]], [[0, 0, 0]], image=np.array([[[np.nan, 1, 2]]])).scan
    assert decoded(scan, "L").tolist() == [[0, 0, 255]]


def test_cases_are_ranked_once_each_and_without_the_undefined():
    scores = {"a": 0.5, "b": None, "c": 0.9, "d": 0.1, "e": float("nan")}
    assert list(best_median_worst(scores).items()) == [("Best", "c"), ("Median", "a"), ("Worst", "d")]
    assert best_median_worst({"a": 2, "b": 1}, lower_is_better=True) == {"Best": "b", "Worst": "a"}
    assert best_median_worst({"a": 2}) == {"Best": "a"}
    assert best_median_worst({"a": None}) == {}
