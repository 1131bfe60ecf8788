"""Functions of vectors that several kernels share."""

import math
from typing import Any

from densefield.engine.kernels.compiling import inlined
from densefield.engine.kernels.embedding import BLOCK_LANES, STRIP_LANES
from densefield.engine.kernels.vectors import floor, has_wide_registers, power_of_two, where_less

# A whole strip's exponentials would not fit in narrower registers.
EXP_LANES = STRIP_LANES if has_wide_registers() else BLOCK_LANES

_LN_2 = math.log(2)
# Smaller probabilities become zero: times a weight they would be denormal, which is many times slower.
_LOWEST_EXPONENT = -50.0


@inlined
def exp(exponent: Any) -> Any:
    """eˣ for x ≤ 0, to float32 rounding: a power of two times a short series for what is left."""
    clipped = where_less(exponent, _LOWEST_EXPONENT, _LOWEST_EXPONENT, exponent)
    power = floor(clipped * (1 / _LN_2) + 0.5)
    rest = clipped - power * _LN_2
    tail = 1 / 24 + rest * (1 / 120 + rest * (1 / 720))
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * tail)))
    return where_less(exponent, _LOWEST_EXPONENT, 0, series * power_of_two(power))


@inlined
def magnitude(value: Any) -> Any:
    return where_less(value, 0, 0 - value, value)


@inlined
def larger(left: Any, right: Any) -> Any:
    return where_less(left, right, right, left)
