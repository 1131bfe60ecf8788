"""Recognise CT by its histogram, which has a peak at air and one at soft tissue. All values here are sorted.

A crop with no air, such as one inside the heart, is not recognised.
"""

import numpy as np

AIR_AND_LUNG = (-1100, -750)
LOWEST_TISSUE = -500

_AIR = -1000
_USUAL_GAINS = (2 / 3, 4)  # padding lies up to four times as low as air
_BETWEEN_PEAKS = (-650, -300)
_SOFT_TISSUE = (-200, 300)
_FEW = 8
# Scanners store CT this much higher, to keep it above zero. A converter may take it off twice, or not at all.
_INTERCEPT = 1024
_STORED_AIR = (-100, 32)
_STORED_SOFT_TISSUE = (900, 1130)


def looks_like_ct(values: np.ndarray) -> bool:
    """Tell whether both peaks are in their places. Signed MRI only thins out towards its minimum."""
    air = _count(values, *AIR_AND_LUNG)
    if values[0] < AIR_AND_LUNG[0]:
        air += _count(values, values[0], values[0])  # padding
    between = _count(values, *_BETWEEN_PEAKS)
    has_air = values[0] <= 0.9 * _AIR and air > 1.5 * between + _FEW
    return bool(has_air and _count(values, *_SOFT_TISSUE) > between)


def thin_share(values: np.ndarray) -> float:
    """Return the share of the values between the two peaks, where CT has little but the edges of its air."""
    return _count(values, *_BETWEEN_PEAKS) / len(values)


def gain_of(values: np.ndarray, darkest: float) -> float:
    """Return the factor by which CT is off if its `darkest` values are air that is out of place, or else 1."""
    gain = darkest / _AIR
    is_usual = _USUAL_GAINS[0] < gain < _USUAL_GAINS[1]
    if gain > 0 and not is_usual and looks_like_ct(values / gain):
        return gain
    return 1.0


def has_raised_air(values: np.ndarray) -> bool:
    """Tell whether many voxels share a least value that no scanner pads with, as air does in a soft-tissue window."""
    return bool(LOWEST_TISSUE < values[0] < 0 and _count(values, values[0], values[0]) > len(values) / 100 + _FEW)


def shift_of(values: np.ndarray, unpadded: np.ndarray) -> int:
    """Return the intercept by which CT is off, or else 0. Its air or its bone would otherwise pass for soft tissue."""
    air, tissue = np.split(unpadded, [np.searchsorted(unpadded, LOWEST_TISSUE + _INTERCEPT)])
    if len(air) > 0 and len(tissue) > len(unpadded) / 20:
        has_air = _STORED_AIR[0] < air[len(air) // 200] and np.median(air) < _STORED_AIR[1]
        if has_air and _STORED_SOFT_TISSUE[0] < np.median(tissue) < _STORED_SOFT_TISSUE[1]:
            return _INTERCEPT
    has_lowered_air = _count(values, -np.inf, LOWEST_TISSUE - _INTERCEPT) > len(values) / 100
    # Above soft tissue the histogram only falls.
    has_no_peak = _count(values, LOWEST_TISSUE, LOWEST_TISSUE + 300) > _count(values, -150, 150)
    if has_lowered_air and has_no_peak:
        return -_INTERCEPT
    return 0


def _count(values: np.ndarray, low: float, high: float) -> int:
    return int(np.searchsorted(values, high, "right") - np.searchsorted(values, low, "left"))
