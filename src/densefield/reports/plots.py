"""Plots with a point for each case: ranked scores, and paired changes.

They are laid out for SVG panels, fifty of which cost less than one figure of matplotlib's.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean, median, stdev

import numpy as np
from matplotlib.ticker import MaxNLocator

from densefield.reports.figures import BLUE, GREY, VERMILION

_MARGIN = 0.06
_MOST_LARGE_DOTS = 150
_NORMAL_95 = 1.96


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    is_whole: bool = False

    @classmethod
    def covering(cls, values: Iterable[float], *, is_whole: bool = False) -> "Scale":
        values = list(values)
        low = min(values)
        high = max(values)
        span = high - low
        # Values that differ only by rounding would get ticks that cannot be told apart.
        if span <= 1e-9 * abs(high):
            span = abs(high) or 0.1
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
    left = 66
    right = 310
    top = 6
    bottom = 190

    def x(self, value: float) -> float:
        return self.x_scale.place(value, self.left, self.right)

    def y(self, value: float) -> float:
        return self.y_scale.place(value, self.bottom, self.top)

    @property
    def dot_size(self) -> int:
        count = sum(len(points) for points in self.points.values())
        if count <= _MOST_LARGE_DOTS:
            return 6
        return 3

    def dots(self, colour: str) -> str:
        """A path of strokes with no length. Those on one pixel are merged, which bounds its size."""
        places = [(self.x(x), self.y(y)) for x, y in self.points[colour]]
        pixels = np.unique(np.rint(places).astype(int), axis=0)
        return "".join(f"M{x} {y}h0" for x, y in pixels.tolist())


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
        scores: list[float] = []
        changes = [0.0]
        for pair in group:
            scores.extend(pair.before)
            changes.extend(pair.changes)
            changes.extend(pair.interval or ())
        score_scale = Scale.covering(scores)
        change_scale = Scale.covering(changes)
        panels[metric] = [_paired_panel(pair, score_scale, change_scale) for pair in group]
    return panels


def _paired_panel(pair: Paired, score_scale: Scale, change_scale: Scale) -> Scatter:
    gains = pair.changes
    better_direction = "up"
    if pair.lower_is_better:
        gains = -gains
        better_direction = "down"
    points = np.column_stack([pair.before, pair.changes])
    same = points[gains == 0].tolist()
    worse = points[gains < 0].tolist()
    better = points[gains > 0].tolist()
    mean = float(pair.changes.mean())
    counts = f"{len(better):,} better, {len(worse):,} worse, {len(same):,} the same"
    return Scatter(
        title=f"{pair.arm} against {pair.baseline}",
        caption=f"Mean {_mean_with_interval(mean, pair.interval)}. {counts}.",
        x_title=f"{pair.metric} of {pair.baseline}",
        y_title=f"change ({better_direction} is better)",
        x_scale=score_scale,
        y_scale=change_scale,
        points={GREY: same, VERMILION: worse, BLUE: better},
        mean=mean,
        interval=pair.interval,
        marks_zero=True,
    )


def _mean_with_interval(mean: float, interval: tuple[float, float] | None) -> str:
    """All three numbers get the same decimals, so that an end that is nearly zero gets no exponent."""
    numbers = (mean, *(interval or ()))
    largest = max(abs(number) for number in numbers) or 1.0
    decimals = max(1 - math.floor(math.log10(largest)), 0)
    text = f"{mean:+.{decimals}f}"
    if interval:
        low, high = interval
        text += f" (95%: {low:+.{decimals}f} to {high:+.{decimals}f})"
    return text


def draw_ranked(
    metric: str, scores: Mapping[str, Sequence[float | None]], *, lower_is_better: bool = False
) -> list[Scatter]:
    """A panel under each title, all on one scale, with the cases from worst to best. Undefined ones are left out."""
    ranked = {}
    for title, values in scores.items():
        defined = [value for value in values if value is not None]
        if defined:
            ranked[title] = sorted(defined, reverse=lower_is_better)
    if not ranked:
        return []
    scale = Scale.covering(chain.from_iterable(ranked.values()))
    return [_ranked_panel(title, metric, values, scale) for title, values in ranked.items()]


def _ranked_panel(title: str, metric: str, values: Sequence[float], scale: Scale) -> Scatter:
    return Scatter(
        title=title,
        caption=f"Mean {fmean(values):.3g}, median {median(values):.3g}, in {len(values):,} case(s).",
        x_title="cases, from worst to best",
        y_title=metric,
        x_scale=Scale.covering((0.6, len(values) + 0.4), is_whole=True),
        y_scale=scale,
        points={BLUE: list(enumerate(values, 1))},
        mean=fmean(values),
    )


def draw_bland_altman(title: str, unit: str, sizes: Sequence[tuple[float, float]]) -> Scatter:
    """The difference of each predicted and true size against their mean, with the 95% limits of agreement."""
    means = np.mean(sizes, axis=1).tolist()
    differences = [predicted - true for predicted, true in sizes]
    bias = fmean(differences)
    caption = f"Bias {bias:+.3g} {unit}"
    limits = None
    if len(sizes) > 1:
        margin = _NORMAL_95 * stdev(differences)
        limits = (bias - margin, bias + margin)
        caption += f", limits of agreement {limits[0]:+.3g} to {limits[1]:+.3g}"
    return Scatter(
        title=title,
        caption=f"{caption}, in {len(sizes):,} case(s).",
        x_title=f"mean of the two ({unit})",
        y_title=f"predicted − true ({unit})",
        x_scale=Scale.covering(means),
        y_scale=Scale.covering([0.0, *differences, *(limits or ())]),
        points={BLUE: list(zip(means, differences, strict=True))},
        mean=bias,
        interval=limits,
        marks_zero=True,
    )


def best_median_worst(scores: Mapping[str, float | None], *, lower_is_better: bool = False) -> dict[str, str]:
    """The cases' names under "Best", "Median" and "Worst". None is named twice, nor one whose score is undefined."""
    defined = {name: score for name, score in scores.items() if score is not None and not math.isnan(score)}
    ranked = sorted(defined, key=lambda name: defined[name], reverse=not lower_is_better)
    cases = {}
    if len(ranked) >= 1:
        cases["Best"] = ranked[0]
    if len(ranked) >= 3:
        cases["Median"] = ranked[len(ranked) // 2]
    if len(ranked) >= 2:
        cases["Worst"] = ranked[-1]
    return cases
