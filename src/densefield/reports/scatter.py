"""A point for each case, laid out for an SVG panel. Fifty of these cost less than one figure of matplotlib's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

_MARGIN = 0.06
_MOST_LARGE_DOTS = 150


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    is_whole: bool = False

    @classmethod
    def covering(cls, values: Iterable[float], *, is_whole: bool = False) -> "Scale":
        every = list(values)
        low, high = min(every), max(every)
        # Values that differ only by rounding would get ticks that cannot be told apart.
        span = high - low if high - low > 1e-9 * abs(high) else abs(high) or 0.1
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
    left, right, top, bottom = 66, 310, 6, 190

    def x(self, value: float) -> float:
        return self.x_scale.place(value, self.left, self.right)

    def y(self, value: float) -> float:
        return self.y_scale.place(value, self.bottom, self.top)

    @property
    def dot_size(self) -> int:
        return 6 if sum(map(len, self.points.values())) <= _MOST_LARGE_DOTS else 3

    def dots(self, colour: str) -> str:
        """A path of strokes with no length. Those on one pixel are merged, which bounds its size."""
        places = np.unique(np.rint([(self.x(x), self.y(y)) for x, y in self.points[colour]]).astype(int), axis=0)
        return "".join(f"M{x} {y}h0" for x, y in places.tolist())
