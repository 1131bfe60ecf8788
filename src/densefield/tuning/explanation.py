"""Which settings mattered, as Posterior-CRF's appendix asks: SHAP values of an XGBoost model of the trials."""

from collections.abc import Sequence

import numpy as np

from densefield.extras import MissingExtraError, import_extra
from densefield.tuning.samplers import Trial
from densefield.tuning.shap_plot import Explanation

# The paper's rounds. Its rate is 0.5 or 0.01 by data set; at 0.01, 100 rounds leave a third of each effect out.
_ROUNDS = 100
_MODEL = {"learning_rate": 0.1, "max_depth": 4, "nthread": 1, "seed": 0}
_FOLDS, _FEWEST_TRIALS = 5, 10
_FAR_OUT = 3  # interquartile ranges, by Tukey's rule
_SYMBOLS = {
    "appearance_weight": "ω1",
    "position_sigma": "θα",
    "feature_sigma": "θβ",
    "smoothness_weight": "ω2",
    "smoothness_sigma": "θγ",
}


def why_unexplained(trials: Sequence[Trial]) -> str | None:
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
    """Times `sign`, a higher score is better."""
    import xgboost

    values = np.array([list(trial.parameters.values()) for trial in trials], float)
    scores = np.array([trial.score for trial in trials])
    modelled = sign * _without_collapses(sign * scores)
    # Standardised, as XGBoost makes no split that gains less than 1e-6, and scores can differ by less.
    mean, deviation = modelled.mean(), modelled.std()
    target = (modelled - mean) / deviation

    def fitted(rows: np.ndarray) -> "xgboost.Booster":
        return xgboost.train(_MODEL, xgboost.DMatrix(values[rows], target[rows], nthread=1), _ROUNDS)

    every, folds = xgboost.DMatrix(values, nthread=1), np.random.default_rng(0).permutation(len(trials)) % _FOLDS
    unseen = np.choose(folds, [fitted(folds != fold).predict(every) for fold in range(_FOLDS)])
    # XGBoost computes exact SHAP values itself. The last column is the model's mean.
    contributions = fitted(folds >= 0).predict(every, pred_contribs=True).astype(float) * deviation
    return Explanation(
        names=tuple(_title(name, channel_names) for name in trials[0].parameters),
        values=values,
        scores=scores,
        contributions=contributions[:, :-1],
        base=float(mean + contributions[0, -1]),
        limit=float(sign * np.min(sign * modelled)) if (modelled != scores).any() else None,
        fit=float(1 - np.mean((unseen - target) ** 2)),
    )


def _without_collapses(merits: np.ndarray) -> np.ndarray:
    """A few trials that erase a structure would take all the model's attention, and leave it worse than a constant."""
    tenth, lower, upper = np.quantile(merits, (0.1, 0.25, 0.75))
    raised = np.maximum(merits, min(tenth, lower - _FAR_OUT * (upper - lower)))
    return raised if np.ptp(raised) else merits


def _title(name: str, channel_names: Sequence[str]) -> str:
    if name.startswith("feature_sigma"):
        return f"θβ {channel_names[int(name.rpartition('_')[2])]}"
    return f"{_SYMBOLS[name]} {name.replace('_', ' ')}" if name in _SYMBOLS else name
