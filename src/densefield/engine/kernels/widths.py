"""The widths of the vectors that hold a vertex's channels.

Code on such vectors is compiled for every width at once, so a new number of channels needs no compilation.
"""

from collections.abc import Callable
from typing import Any

from densefield.engine.kernels.compiling import inlined
from densefield.engine.kernels.vectors import lanes

# More channels than this go in several groups.
WIDEST = 16

_LANES_1 = lanes(1)
_LANES_2 = lanes(2)
_LANES_4 = lanes(4)
_LANES_8 = lanes(8)
_LANES_16 = lanes(16)


def width_for(channels: int) -> int:
    """The narrowest vector that holds these channels, or one group of them."""
    power_of_two = 1 << (channels - 1).bit_length()
    return min(power_of_two, WIDEST)


def for_any_width(function: Callable[..., None]) -> Callable[..., None]:
    """Turn `function(lanes, *arguments)` into a part of a kernel that takes the width as a number."""
    specialised = inlined(function)

    def choose(width: int, *arguments: Any) -> None:
        if width == 1:
            specialised(_LANES_1, *arguments)
        elif width == 2:
            specialised(_LANES_2, *arguments)
        elif width == 4:
            specialised(_LANES_4, *arguments)
        elif width == 8:
            specialised(_LANES_8, *arguments)
        else:
            specialised(_LANES_16, *arguments)

    choose.__qualname__ = f"{function.__qualname__}_by_width"  # which names the machine code
    return inlined(choose)
