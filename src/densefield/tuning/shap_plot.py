"""A search's SHAP values as a picture: the summary plot above, and the best and worst trials broken down below."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from scipy.stats import rankdata

from densefield.reports.figures import BLUE, GREEN, PURPLE, VERMILION, save_figure

_LOW_TO_HIGH = LinearSegmentedColormap.from_list("low to high", [BLUE, "#BBBBBB", VERMILION])
_MOST_ROWS, _SWARM_BINS = 12, 80


@dataclass(frozen=True)
class Explanation:
    """For N trials and P parameters. `base` plus a trial's `contributions` is the model's estimate of its score."""

    names: tuple[str, ...]
    values: np.ndarray  # (N, P)
    scores: np.ndarray  # (N,)
    contributions: np.ndarray  # (N, P)
    base: float
    limit: float | None  # the model took any worse score for this one
    fit: float  # the share of the scores' variance that the model predicts, in cross-validation

    @property
    def importance(self) -> dict[str, float]:
        """The mean size of each parameter's contribution, the largest first."""
        sizes = np.abs(self.contributions).mean(0).tolist()
        return dict(sorted(zip(self.names, sizes, strict=True), key=lambda item: -item[1]))


def draw_explanation(path: Path, explanation: Explanation, metric: str, *, sign: int, no_crf: float) -> None:
    """Times `sign`, a higher score is better."""
    rows = min(len(explanation.names), _MOST_ROWS)
    figure = Figure(figsize=(11, 3 + 0.75 * rows), layout="constrained")
    above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=(1.1, 1)).flat
    _summary(above.subplots(), explanation, metric)
    merit = sign * explanation.scores
    for axes, title, trial in zip(
        below.subplots(1, 2), ("Best", "Worst"), (merit.argmax(), merit.argmin()), strict=True
    ):
        _breakdown(axes, explanation, int(trial), sign)
        axes.set_title(f"{title} trial: {explanation.scores[trial]:.4f} (no CRF: {no_crf:.4f})", fontsize="medium")
        axes.set_xlabel(f"{metric}, from the mean trial's {explanation.base:.4f}", parse_math=False)
    save_figure(path, figure)


def _summary(axes: Axes, explanation: Explanation, metric: str) -> None:
    order = np.argsort(-np.abs(explanation.contributions).mean(0))[:_MOST_ROWS]
    edges = np.histogram_bin_edges(explanation.contributions, _SWARM_BINS)
    for row, column in enumerate(order):
        contributions, ranks = explanation.contributions[:, column], rankdata(explanation.values[:, column])
        heights = row + _swarm(np.digitize(contributions, edges))
        dots = axes.scatter(contributions, heights, 12, ranks / len(ranks), cmap=_LOW_TO_HIGH, vmin=0, vmax=1, lw=0)
    axes.axvline(0, color="grey", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(order)), [explanation.names[column] for column in order], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(f"SHAP value: what the setting adds to {metric}", parse_math=False)
    title = f"{len(explanation.scores)} trials, by an XGBoost model with a cross-validated R² of {explanation.fit:.2f}"
    if explanation.limit is not None:
        title += f". Scores worse than {explanation.limit:.4f} count as that."
    axes.set_title(title, fontsize="medium")
    axes.figure.colorbar(dots, ax=axes, aspect=25, pad=0.01).set_ticks([0, 1], labels=["low value", "high value"])


def _swarm(bins: np.ndarray) -> np.ndarray:
    """Dots that would overlap spread to both sides of their row."""
    place = rankdata(bins, "ordinal") - rankdata(bins, "min")
    offsets = (place + 1) // 2 * np.where(place % 2, 1, -1)
    return 0.4 * offsets / max(np.abs(offsets).max(), 4)


def _breakdown(axes: Axes, explanation: Explanation, trial: int, sign: int) -> None:
    order = np.argsort(-np.abs(explanation.contributions[trial]))
    steps = explanation.contributions[trial, order].tolist()
    names = [f"{explanation.names[column]} = {explanation.values[trial, column]:.3g}" for column in order]
    if len(steps) > _MOST_ROWS:
        shown = _MOST_ROWS - 1
        steps, names = [*steps[:shown], sum(steps[shown:])], [*names[:shown], f"{len(steps) - shown} others"]
    starts = explanation.base + np.cumsum([0, *steps[:-1]])
    colours = [GREEN if sign * step > 0 else PURPLE for step in steps]
    axes.use_sticky_edges = False
    axes.bar_label(
        axes.barh(range(len(steps)), steps, 0.6, starts, color=colours), [f"{s:+.2g}" for s in steps], padding=2
    )
    axes.axvline(explanation.base, color="grey", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(steps)), names, parse_math=False)
    axes.margins(x=0.45)
    axes.locator_params(axis="x", nbins=4)
    axes.invert_yaxis()
