import numpy as np
import pytest
from scipy import stats

from densefield.metrics.statistics import PairedTest, holm, paired_test


@pytest.mark.parametrize("count", [2, 3, 40])
def test_the_test_and_its_interval_are_scipys(count):
    before, after = np.random.default_rng(count).normal(size=(2, count))
    ours, theirs = paired_test(after - before), stats.ttest_rel(after, before)
    assert ours.p == pytest.approx(theirs.pvalue)
    assert ours.interval == pytest.approx(tuple(theirs.confidence_interval()))
    assert (ours.count, ours.change) == (count, pytest.approx(np.mean(after - before)))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([], PairedTest(0)),
        ([0.5], PairedTest(1, 0.5)),
        ([0.0], PairedTest(1, 0.0)),
        ([0.5, 0.5], PairedTest(2, 0.5)),
        ([0.0, 0.0, 0.0], PairedTest(3, 0.0, (0.0, 0.0), 1.0)),
    ],
)
def test_changes_with_no_spread_are_never_significant(changes, expected):
    assert paired_test(changes) == expected


def test_holms_correction_steps_down_and_keeps_the_order():
    # 4 × 0.005, 3 × 0.01, 2 × 0.03, and 1 × 0.04 raised to the one before it.
    assert holm([0.01, 0.04, None, 0.03, 0.005]) == pytest.approx([0.03, 0.06, None, 0.06, 0.02])
    assert holm([0.7, 0.9]) == [1.0, 1.0]
