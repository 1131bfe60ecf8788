"""A sample of pairs of voxels, from which the gradient in a kernel's sigmas is estimated.

Receivers are drawn in runs of neighbouring voxels, so that a run's senders at one offset are a single vector in memory.
Every back end takes the same sample, so this module imports neither Numba nor torch.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from densefield.engine.features import gaussian_taps

RUN = 16
# A pair this far apart weighs nothing. Further, its weight would be denormal, which is slow, or Δ² infinite.
LARGEST_SQUARE = 100.0
_FEWEST_RUNS = 512
_ONE_RUN_IN = 32
_SENDERS = 1024
# Run r takes the draw of offsets r mod this, as neighbours that shared a draw would also share its error.
_DRAWS = 16


class PairSample(NamedTuple):
    receivers: np.ndarray  # (runs, RUN): indices into the batch's voxels, which the last run may go beyond
    run_weights: np.ndarray  # (runs,): how many runs each stands for
    shifts: np.ndarray  # (draws, senders, axes): from a receiver to each of its senders, in voxels
    shift_weights: np.ndarray  # (draws, senders): the Gaussian over position, times how many shifts each stands for


def sample_pairs(run_importance: np.ndarray, shape: Sequence[int], steps: Sequence[float]) -> PairSample:
    """Draw runs by how much each may add to the gradient, and shifts within the Gaussian of these `steps`."""
    # A fixed seed keeps runs repeatable, and leaves the caller's random numbers alone.
    generator = np.random.default_rng(0)
    run_count = max(_FEWEST_RUNS, len(run_importance) // _ONE_RUN_IN)
    [runs], [run_weights] = _draw(run_importance, run_count, generator.random(1))

    window = reduce(np.multiply.outer, gaussian_taps(shape, steps, truncate=True))
    # The tails count for more in a second moment than in the Gaussian itself.
    importance = (window * (1 - np.log(window))).ravel()
    # With a narrow feature sigma a voxel's own term is most of its sum, so it is never left to chance.
    importance[window.size // 2] = importance.sum()
    offsets, offset_weights = _draw(importance, _SENDERS, (np.arange(_DRAWS) + generator.random()) / _DRAWS)
    shifts = np.stack(np.unravel_index(offsets, window.shape), axis=-1) - np.array(window.shape) // 2
    receivers = RUN * runs[:, None] + np.arange(RUN)
    return PairSample(receivers, run_weights, shifts, window.ravel()[offsets] * offset_weights)


def _draw(importance: np.ndarray, count: int, phases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each phase from 0 to 1, about `count` distinct items, and how many items each stands for.

    They are evenly spread, with chances in proportion to their importance.
    """
    chances = (importance > 0).astype(float)
    if chances.sum() > count:
        chances = importance * (count / importance.sum())
        # Chances stop at one, and what that frees goes to the rest. A few rounds place nearly all of it.
        for _ in range(4):
            is_certain = chances >= 1
            uncertain_total = chances[~is_certain].sum()
            if uncertain_total > 0:
                chances *= max(count - np.count_nonzero(is_certain), 1) / uncertain_total
            chances[is_certain] = 1
    chances = chances.clip(max=1)
    cumulative = chances.cumsum()
    marks = phases[:, None] + np.arange(np.ceil(cumulative[-1]))
    is_drawn = marks < cumulative[-1]
    items = cumulative.searchsorted(marks * is_drawn, side="right")
    return items, is_drawn / chances[items]
