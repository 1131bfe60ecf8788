"""Whole-number labels that a writer spread over the levels of a byte, so that 3 comes back as 2.996 or 3.012.

nibabel and SPM do so when they save floats under a header of bytes. Each label is then within half a step of its
whole number, which a true fraction, such as 254/255 in steps of 1/255, is not.
"""

from pathlib import Path

import numpy as np

BYTE_LEVELS = 256
# The steps between the ends of an unsigned byte, of a signed one about zero, and of a signed one's upper half.
_STEPS_IN_A_BYTE = (255, 254, 127)
# With a step this coarse, any fraction could be near a whole number by chance.
_COARSE_STEP = 0.1
_SLACK = 1e-3  # in steps, for a scale factor in single precision


def without_scaling_error(values: np.ndarray, step: float, path: str | Path) -> np.ndarray:
    """Round labels that were stored as integers times `step`, if that gives back the numbers that were saved."""
    distinct = np.unique(values)
    if np.allclose(distinct, np.rint(distinct), rtol=1e-6, atol=0):
        return np.rint(values)
    fills_a_byte = np.ptp(distinct) >= step * (min(_STEPS_IN_A_BYTE) - 1)
    if fills_a_byte and step > 1:
        raise ValueError(
            f"{path} stores its labels, which reach {distinct[-1]:.6g}, in steps of {step:.4g}, so the numbers that "
            "were saved are lost. Export it again from its source as 16-bit integers, with no scale factor."
        )
    if (fills_a_byte or step < _COARSE_STEP) and _are_rounded(distinct, step):
        return np.rint(values)
    return values


def were_scaled_bytes(distinct: np.ndarray) -> bool:
    """Tell this from the sorted values alone, for labels that have since been converted to floats."""
    distinct = distinct.astype(np.float64)
    for lowest in (distinct[0], 0):
        for count in _STEPS_IN_A_BYTE:
            step = (distinct[-1] - lowest) / count
            if not 0 < step < 1:
                continue
            levels = (distinct - lowest) / step
            if np.abs(levels - np.rint(levels)).max() < _SLACK and _are_rounded(distinct, step):
                return True
    return False


def _are_rounded(distinct: np.ndarray, step: float) -> bool:
    """Tell whether each value is the level that is nearest to a whole number of its own."""
    nearest = np.rint(distinct)
    is_nearest = np.abs(distinct - nearest) <= step * (0.5 + _SLACK)
    return bool(is_nearest.all()) and len(np.unique(nearest)) == len(distinct)
