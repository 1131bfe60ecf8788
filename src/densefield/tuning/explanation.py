"""Which settings mattered, as Posterior-CRF's appendix asks: SHAP values of an XGBoost model of the trials.

Their picture has the summary plot above, and the best and the worst trial broken down below. Optuna's trials crowd
round the best, so the paper's search gives the evener picture.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from scipy.stats import rankdata

from densefield.extras import MissingExtraError, import_extra
from densefield.reports.figures import BLUE, GREEN, PURPLE, VERMILION, save_figure
from densefield.tuning.space import Trial

# The paper's rounds. Its rate is 0.5 or 0.01 by data set; at 0.01, 100 rounds leave a third of each effect out.
_ROUNDS = 100
_MODEL = {"learning_rate": 0.1, "max_depth": 4, "nthread": 1, "seed": 0}
_FOLDS = 5
_FEWEST_TRIALS = 10
_FAR_OUT = 3  # interquartile ranges, by Tukey's rule

_SYMBOLS = {
    "appearance_weight": "ω1",
    "position_sigma": "θα",
    "smoothness_weight": "ω2",
    "smoothness_sigma": "θγ",
}
_LOW_TO_HIGH = LinearSegmentedColormap.from_list("low to high", [BLUE, "#BBBBBB", VERMILION])
_MOST_ROWS = 12
_SWARM_BINS = 80


@dataclass(frozen=True)
class Explanation:
    """SHAP values for N trials and P parameters. `base` plus a trial's `contributions` is the model's score for it."""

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


def why_unexplained(trials: Sequence[Trial]) -> str | None:
    """The reason why `explain` cannot be called, if there is one."""
    if len(trials) < _FEWEST_TRIALS:
        return f"it takes at least {_FEWEST_TRIALS} trials"
    if len({trial.score for trial in trials}) == 1:
        return "every trial scored the same"
    try:
        import_extra("xgboost", "it")
    except MissingExtraError as error:
        return f"{error}, then repeat the command with --resume"
    return None


def explain(trials: Sequence[Trial], channel_names: Sequence[str], sign: int) -> Explanation:
    """Model the trials' scores by their parameters. Times `sign`, a higher score is better."""
    import xgboost

    values = np.array([list(trial.parameters.values()) for trial in trials], float)
    scores = np.array([trial.score for trial in trials])
    merits = _without_collapses(sign * scores)
    modelled_scores = sign * merits
    limit = None
    if (modelled_scores != scores).any():
        limit = float(sign * merits.min())
    # Standardised, as XGBoost makes no split that gains less than 1e-6, and scores can differ by less.
    mean = modelled_scores.mean()
    deviation = modelled_scores.std()
    target = (modelled_scores - mean) / deviation

    def fit_model(rows: np.ndarray | slice) -> "xgboost.Booster":
        return xgboost.train(_MODEL, xgboost.DMatrix(values[rows], target[rows], nthread=1), _ROUNDS)

    all_trials = xgboost.DMatrix(values, nthread=1)
    folds = np.random.default_rng(0).permutation(len(trials)) % _FOLDS
    predictions_by_fold = [fit_model(folds != fold).predict(all_trials) for fold in range(_FOLDS)]
    cross_validated = np.choose(folds, predictions_by_fold)
    # XGBoost computes exact SHAP values itself. The last column is the model's mean.
    contributions = fit_model(slice(None)).predict(all_trials, pred_contribs=True).astype(float) * deviation
    return Explanation(
        names=tuple(_title(name, channel_names) for name in trials[0].parameters),
        values=values,
        scores=scores,
        contributions=contributions[:, :-1],
        base=float(mean + contributions[0, -1]),
        limit=limit,
        fit=float(1 - np.mean((cross_validated - target) ** 2)),
    )


def _without_collapses(merits: np.ndarray) -> np.ndarray:
    """Raise the far outliers among scores of which a higher one is better.

    A few trials that erase a structure would take all the model's attention, and leave it worse than a constant.
    """
    first_decile, lower_quartile, upper_quartile = np.quantile(merits, (0.1, 0.25, 0.75))
    fence = lower_quartile - _FAR_OUT * (upper_quartile - lower_quartile)
    raised = np.maximum(merits, min(first_decile, fence))
    if np.ptp(raised) == 0:  # the outliers are all that there is to explain
        return merits
    return raised


def _title(name: str, channel_names: Sequence[str]) -> str:
    if name.startswith("feature_sigma_"):
        channel = int(name.removeprefix("feature_sigma_"))
        return f"θβ {channel_names[channel]}"
    if name in _SYMBOLS:
        return f"{_SYMBOLS[name]} {name.replace('_', ' ')}"
    return name


def draw_explanation(path: Path, explanation: Explanation, metric: str, *, sign: int, no_crf: float) -> None:
    """Save the picture. Times `sign`, a higher score is better."""
    rows = min(len(explanation.names), _MOST_ROWS)
    figure = Figure(figsize=(11, 3 + 0.75 * rows), layout="constrained")
    above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=(1.1, 1)).flat
    _draw_summary(above.subplots(), explanation, metric)

    merits = sign * explanation.scores
    left, right = below.subplots(1, 2)
    for axes, title, trial in ((left, "Best", merits.argmax()), (right, "Worst", merits.argmin())):
        _draw_breakdown(axes, explanation, int(trial), sign)
        axes.set_title(f"{title} trial: {explanation.scores[trial]:.4f} (no CRF: {no_crf:.4f})", fontsize="medium")
        axes.set_xlabel(f"{metric}, from the mean trial's {explanation.base:.4f}", parse_math=False)
    save_figure(path, figure)


def _draw_summary(axes: Axes, explanation: Explanation, metric: str) -> None:
    """Draw a row of dots for each parameter, one dot a trial, coloured by the parameter's value."""
    order = np.argsort(-np.abs(explanation.contributions).mean(0))[:_MOST_ROWS]
    edges = np.histogram_bin_edges(explanation.contributions, _SWARM_BINS)
    for row, parameter in enumerate(order):
        contributions = explanation.contributions[:, parameter]
        heights = row + _swarm_offsets(np.digitize(contributions, edges))
        ranks = rankdata(explanation.values[:, parameter]) / len(contributions)
        dots = axes.scatter(contributions, heights, s=12, c=ranks, cmap=_LOW_TO_HIGH, vmin=0, vmax=1, lw=0)
    axes.axvline(0, color="grey", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(order)), [explanation.names[parameter] for parameter in order], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(f"SHAP value: what the setting adds to {metric}", parse_math=False)
    title = f"{len(explanation.scores)} trials, by an XGBoost model with a cross-validated R² of {explanation.fit:.2f}"
    if explanation.limit is not None:
        title += f". Scores worse than {explanation.limit:.4f} count as that."
    axes.set_title(title, fontsize="medium")
    colour_bar = axes.figure.colorbar(dots, ax=axes, aspect=25, pad=0.01)
    colour_bar.set_ticks([0, 1], labels=["low value", "high value"])


def _swarm_offsets(bins: np.ndarray) -> np.ndarray:
    """Spread the dots that share a bin to both sides of their row."""
    place_in_bin = rankdata(bins, "ordinal") - rankdata(bins, "min")
    sides = np.where(place_in_bin % 2, 1, -1)
    offsets = (place_in_bin + 1) // 2 * sides
    return 0.4 * offsets / max(np.abs(offsets).max(), 4)


def _draw_breakdown(axes: Axes, explanation: Explanation, trial: int, sign: int) -> None:
    """Draw the steps from the mean score to one trial's, the largest first."""
    order = np.argsort(-np.abs(explanation.contributions[trial]))
    steps = explanation.contributions[trial, order].tolist()
    names = [f"{explanation.names[parameter]} = {explanation.values[trial, parameter]:.3g}" for parameter in order]
    if len(steps) > _MOST_ROWS:
        shown = _MOST_ROWS - 1
        names = [*names[:shown], f"{len(steps) - shown} others"]
        steps = [*steps[:shown], sum(steps[shown:])]
    starts = explanation.base + np.cumsum([0, *steps[:-1]])
    colours = np.where(sign * np.array(steps) > 0, GREEN, PURPLE).tolist()

    axes.use_sticky_edges = False
    bars = axes.barh(range(len(steps)), steps, height=0.6, left=starts, color=colours)
    axes.bar_label(bars, [f"{step:+.2g}" for step in steps], padding=2)
    axes.axvline(explanation.base, color="grey", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(steps)), names, parse_math=False)
    axes.margins(x=0.45)
    axes.locator_params(axis="x", nbins=4)
    axes.invert_yaxis()
