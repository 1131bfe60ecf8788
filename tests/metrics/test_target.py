import numpy as np
import pytest
from scipy.stats import ttest_rel

from densefield.metrics import score_case
from densefield.metrics.case import METRICS
from densefield.metrics.statistics import summarize
from densefield.metrics.target import TargetMetric, gain_interval, pooled_score


@pytest.mark.parametrize("metric", [*METRICS, "accuracy", "miou"])
def test_a_goal_is_the_summarys_value(metric):
    generator = np.random.default_rng(0)
    # Label 2 is absent from both maps of one case, and 9 is ignored.
    pairs = [
        (generator.integers(count, size=(9, 8)), generator.choice([*range(count), 9], (9, 8))) for count in (2, 3, 3)
    ]
    summary = summarize([score_case(*pair, spacing=(2, 1), ignore_label=9) for pair in pairs], [1, 2])
    goal = TargetMetric(metric, (0, 1, 2), (1, 2), ignore_label=9)
    assert pooled_score([goal.tally(*pair, (2, 1)) for pair in pairs]) == pytest.approx(
        (summary | summary["mean"])[metric]
    )


def test_the_interval_of_a_mean_is_the_paired_t_tests():
    before, after = np.random.default_rng(0).random((2, 6))
    tallies = [[np.array([[score], [1]]) for score in scores] + [np.zeros((2, 1))] for scores in (before, after)]
    assert gain_interval(*tallies) == pytest.approx(tuple(ttest_rel(after, before).confidence_interval()))
    assert gain_interval(*(one[-2:] for one in tallies)) is None
    assert gain_interval(tallies[0][:6], [tally + np.array([[0.25], [0]]) for tally in tallies[0][:6]]) is None
