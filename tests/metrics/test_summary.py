import numpy as np
import pytest

from densefield.metrics import score_case
from densefield.metrics.statistics import summarize


def summary_of(*pairs, labels):
    return summarize([score_case(np.array([guess]), np.array([truth])) for guess, truth in pairs], labels)


def test_a_missed_structure_counts_but_an_absent_one_does_not():
    found, missed, absent = ([1, 0], [1, 0]), ([0, 0], [1, 0]), ([0, 0], [0, 0])
    summary = summary_of(found, found, missed, absent, labels=[1])
    assert summary["mean"]["dice"] == pytest.approx(2 / 3)
    assert summary["sd"]["dice"] == pytest.approx(3**-0.5)
    assert summary["median"]["dice"] == 1
    assert summary["mean"]["h95"] == pytest.approx(5**0.5 / 3)
    assert (summary["missed"], summary["spurious"], summary["undefined"]["dice"]) == (1, 0, 1)


def test_each_label_has_its_own_statistics():
    summary = summary_of(([1, 2], [1, 0]), labels=[1, 2])
    assert [summary["labels"][label]["mean"]["dice"] for label in "12"] == [1, 0]
    assert [summary["labels"][label]["spurious"] for label in "12"] == [0, 1]
    assert summary["labels"]["2"]["mean"]["avd"] is None
    assert summary["labels"]["1"]["sd"]["dice"] is None
    assert summary["mean"]["dice"] == 0.5


def test_miou_pools_counts_over_cases_and_includes_the_background():
    summary = summary_of(([1, 1, 1, 0], [1, 1, 1, 0]), ([0, 0, 0, 0], [1, 0, 0, 0]), labels=[1])
    assert summary["pooled_iou"] == {"0": 4 / 5, "1": 3 / 4}
    assert summary["miou"] == pytest.approx(0.775)
    assert summary["accuracy"] == 7 / 8
    assert summary["mean"]["iou"] == 0.5
