"""What an arm changes in each case, against its baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from densefield.reports.figures import BLUE, GREY, VERMILION
from densefield.reports.scatter import Scale, Scatter


@dataclass(frozen=True, kw_only=True)
class Paired:
    """One panel. `before` and `after` are finite, a score for each case. `interval` is the mean change's, at 95%."""

    arm: str
    baseline: str
    metric: str
    before: Sequence[float]
    after: Sequence[float]
    lower_is_better: bool = False
    interval: tuple[float, float] | None = None

    @property
    def changes(self) -> np.ndarray:
        return np.subtract(self.after, self.before, dtype=float)


def draw_pairs(pairs: Sequence[Paired]) -> dict[str, list[Scatter]]:
    """The panels of each metric, on one scale.

    They show the change, as it is often a hundredth of the scores' spread and would not leave a diagonal.
    """
    by_metric: dict[str, list[Paired]] = {}
    for pair in pairs:
        if len(pair.before):
            by_metric.setdefault(pair.metric, []).append(pair)
    panels = {}
    for metric, group in by_metric.items():
        scores = Scale.covering(score for pair in group for score in pair.before)
        changes = Scale.covering(value for pair in group for value in (0, *pair.changes, *(pair.interval or ())))
        panels[metric] = [_panel(pair, scores, changes) for pair in group]
    return panels


def _panel(pair: Paired, scores: Scale, changes: Scale) -> Scatter:
    gains, mean = pair.changes * (-1 if pair.lower_is_better else 1), float(pair.changes.mean())
    points = np.column_stack([pair.before, pair.changes])
    same, worse, better = (points[chosen].tolist() for chosen in (gains == 0, gains < 0, gains > 0))
    # One number of decimals for all three, and no exponent on an end that is nearly zero.
    largest = max(map(abs, (mean, *(pair.interval or ())))) or 1.0
    form = f"+.{max(1 - math.floor(math.log10(largest)), 0)}f"
    interval = f" (95%: {pair.interval[0]:{form}} to {pair.interval[1]:{form}})" if pair.interval else ""
    return Scatter(
        title=f"{pair.arm} against {pair.baseline}",
        caption=f"Mean {mean:{form}}{interval}. {len(better):,} better, {len(worse):,} worse, {len(same):,} the same.",
        x_title=f"{pair.metric} of {pair.baseline}",
        y_title=f"change ({'down' if pair.lower_is_better else 'up'} is better)",
        x_scale=scores,
        y_scale=changes,
        points={GREY: same, VERMILION: worse, BLUE: better},
        mean=mean,
        interval=pair.interval,
        marks_zero=True,
    )
