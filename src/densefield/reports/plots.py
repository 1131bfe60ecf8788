"""A point for each case, laid out for an SVG panel. Fifty of these cost less than one figure of matplotlib's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
from matplotlib.ticker import MaxNLocator

from densefield.reports.figures import BLUE, GREY, VERMILION

_MARGIN = 0.06
_MOST_LARGE_DOTS = 150


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    is_whole: bool = False

    @classmethod
    def covering(cls, values: Iterable[float], *, is_whole: bool = False) -> "Scale":
        every = list(values)
        low, high = min(every), max(every)
        # Values that differ only by rounding would get ticks that cannot be told apart.
        span = high - low if high - low > 1e-9 * abs(high) else abs(high) or 0.1
        return cls(low - _MARGIN * span, high + _MARGIN * span, is_whole)

    @property
    def ticks(self) -> list[float]:
        locator = MaxNLocator(nbins=5, steps=[1, 2, 5, 10], integer=self.is_whole, min_n_ticks=1)
        return [float(tick) for tick in locator.tick_values(self.low, self.high) if self.low <= tick <= self.high]

    def place(self, value: float, start: int, end: int) -> float:
        return round(start + (end - start) * (value - self.low) / (self.high - self.low), 1)


@dataclass(frozen=True, kw_only=True)
class Scatter:
    """`points` are (x, y) by their colour. `interval` is drawn as a band around the `mean` of y."""

    title: str
    caption: str
    x_title: str
    y_title: str
    x_scale: Scale
    y_scale: Scale
    points: Mapping[str, Sequence[tuple[float, float]]]
    mean: float
    interval: tuple[float, float] | None = None
    marks_zero: bool = False

    # The frame, in a panel of 320 by 230.
    left, right, top, bottom = 66, 310, 6, 190

    def x(self, value: float) -> float:
        return self.x_scale.place(value, self.left, self.right)

    def y(self, value: float) -> float:
        return self.y_scale.place(value, self.bottom, self.top)

    @property
    def dot_size(self) -> int:
        return 6 if sum(map(len, self.points.values())) <= _MOST_LARGE_DOTS else 3

    def dots(self, colour: str) -> str:
        """A path of strokes with no length. Those on one pixel are merged, which bounds its size."""
        places = np.unique(np.rint([(self.x(x), self.y(y)) for x, y in self.points[colour]]).astype(int), axis=0)
        return "".join(f"M{x} {y}h0" for x, y in places.tolist())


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


def draw_ranked(
    metric: str, scores: Mapping[str, Sequence[float | None]], *, lower_is_better: bool = False
) -> list[Scatter]:
    """A panel under each title, all on one scale, with the cases from worst to best. Undefined ones are left out."""
    ranked = {
        title: sorted(defined, reverse=lower_is_better)
        for title, values in scores.items()
        if (defined := [value for value in values if value is not None])
    }
    if not ranked:
        return []
    scale = Scale.covering(value for values in ranked.values() for value in values)
    return [
        Scatter(
            title=title,
            caption=f"Mean {fmean(values):.3g}, median {median(values):.3g}, in {len(values):,} case(s).",
            x_title="cases, from worst to best",
            y_title=metric,
            x_scale=Scale.covering((0.6, len(values) + 0.4), is_whole=True),
            y_scale=scale,
            points={BLUE: list(enumerate(values, 1))},
            mean=fmean(values),
        )
        for title, values in ranked.items()
    ]


def best_median_worst(scores: Mapping[str, float | None], *, lower_is_better: bool = False) -> dict[str, str]:
    """The cases' names under "Best", "Median" and "Worst". None is named twice, nor one whose score is undefined."""
    defined = {name: score for name, score in scores.items() if score is not None and not math.isnan(score)}
    ranked = sorted(defined, key=defined.__getitem__, reverse=not lower_is_better)
    places = {"Best": (0, 1), "Median": (len(ranked) // 2, 3), "Worst": (-1, 2)}
    return {title: ranked[place] for title, (place, needed) in places.items() if len(ranked) >= needed}
