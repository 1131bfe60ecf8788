"""Whether a change that was measured on the same subjects could be chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

CONFIDENCE, ROUNDING = 0.95, 1e-12


@dataclass(frozen=True)
class PairedTest:
    """With fewer than two changes, or equal ones that are not zero, nothing says how much they vary."""

    count: int
    change: float | None = None
    interval: tuple[float, float] | None = None
    p: float | None = None


def paired_test(changes: Sequence[float] | np.ndarray) -> PairedTest:
    """The two-sided t-test of the mean change, and its 95% interval."""
    count = len(changes)
    if count == 0:
        return PairedTest(0)
    change = float(np.mean(changes))
    if not np.ptp(changes) > ROUNDING:
        is_none = count > 1 and abs(change) <= ROUNDING
        return PairedTest(count, 0.0, (0.0, 0.0), 1.0) if is_none else PairedTest(count, change)
    error = float(np.std(changes, ddof=1)) / math.sqrt(count)
    p = float(2 * stdtr(count - 1, -abs(change) / error))
    return PairedTest(count, change, t_interval(change, error, count - 1), p)


def t_interval(estimate: float, error: float, freedom: int) -> tuple[float, float]:
    margin = float(stdtrit(freedom, (1 + CONFIDENCE) / 2) * error)
    return estimate - margin, estimate + margin


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Corrected so that the chance of any false finding among them stays below the level. None is no test."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(ranked):
        corrected[index] = highest = min(max(highest, (len(ranked) - rank) * p), 1.0)
    return corrected
