"""What all pictures share: their colours and legends, which slices they show, and how they reach the disk."""

import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from densefield.images.atomic import atomic_write
from densefield.images.label_codes import COLOURS, as_label, colour_of

_Item = TypeVar("_Item")

LEGEND_COLUMNS = 4
_LONGEST_LEGEND = 24
_LONGEST_NAME = 48

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
ORANGE = "#E69F00"
SKY = "#56B4E9"
GREEN = "#009E73"
YELLOW = "#F0E442"
BLUE = "#0072B2"
VERMILION = "#D55E00"
PURPLE = "#CC79A7"
PALETTE = (ORANGE, SKY, GREEN, YELLOW, BLUE, VERMILION, PURPLE)
GREY = "#808080"
# For the labels on a page, where the other three colours mark errors.
PAGE_PALETTE = (PURPLE, BLUE, ORANGE, GREEN)


def label_colours(labels: Sequence[int], palette: Sequence[str] = PALETTE) -> dict[int, np.ndarray]:
    """Each label's colour, as RGBA from 0 to 1. A label that is a colour keeps it."""
    if len(labels) <= len(palette):
        colours = to_rgba_array(list(palette[: len(labels)]))
    else:
        # No palette of distinct hues is safe at this size, but this one also varies in lightness.
        colours = colormaps["viridis"](np.linspace(0.1, 1, len(labels)))
    by_label = dict(zip(labels, colours, strict=True))
    for label in labels:
        if label in COLOURS:
            by_label[label] = np.array([*colour_of(label), 255]) / 255
    return by_label


def grey_window(planes: Sequence[np.ndarray]) -> tuple[float, float]:
    """The intensities to show as black and white, which a few extreme voxels cannot push apart."""
    values = np.concatenate([plane[np.isfinite(plane)] for plane in planes]).astype(float)
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(values, (0.5, 99.5))
    if low < high:
        return low, high
    return values.min(), values.max()


def evenly(items: Sequence[_Item], most: int) -> list[_Item]:
    """Up to `most` of the items, spread from the first to the last."""
    indices = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[index] for index in indices]


def printable(name: str, longest: int) -> str:
    """The end of a name, which as a file's need not be valid UTF-8."""
    name = name.encode(errors="backslashreplace").decode()
    if len(name) > longest:
        return f"…{name[-longest:]}"
    return name


def add_legend(figure: Figure, colours: Mapping[int, np.ndarray], label_names: Mapping[int, str]) -> None:
    if colours:
        patches = [Patch(color=tuple(colour)) for colour in colours.values()]
        add_names(figure, patches, _named(colours, label_names), loc="outside lower center", ncols=LEGEND_COLUMNS)


def page_legend(colours: Mapping[int, np.ndarray], label_names: Mapping[int, str]) -> list[tuple[str, str]]:
    """Each label's name and its colour for CSS, unless there are too many to tell apart."""
    if len(colours) > _LONGEST_LEGEND:
        return []
    css_colours = [to_hex(tuple(colour)) for colour in colours.values()]
    return list(zip(_named(colours, label_names), css_colours, strict=True))


def _named(labels: Iterable[int], label_names: Mapping[int, str]) -> list[str]:
    return [label_names.get(label, f"label {as_label(label)}") for label in labels]


def add_names(owner: Figure | Axes, artists: Sequence[Artist], names: Sequence[str], **layout: Any) -> None:
    """A legend of the user's names, in which a dollar sign starts no formula."""
    legend = owner.legend(artists, [printable(name, _LONGEST_NAME) for name in names], frameon=False, **layout)
    for text in legend.get_texts():
        text.set_parse_math(False)


def mark_steps(panel: Axes, ticks: int) -> None:
    """Style a panel of curves over the training steps."""
    panel.set_xlabel("step")
    panel.xaxis.set_major_locator(MaxNLocator(nbins=ticks, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)


def as_png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a name in another script, shown as boxes
        figure.savefig(stream, format="png", dpi=130)
    return stream.getvalue()


def save_figure(path: Path, figure: Figure) -> None:
    with atomic_write(path) as temporary:
        temporary.write_bytes(as_png(figure))


def best_cuts(truth: np.ndarray, spacing: np.ndarray) -> list[tuple[int, int]]:
    """Two (axis, index) cuts: across the most coarsely sampled axis, then across the better of the others."""
    merits = _slice_merits(truth)
    first = coarsest_axis(spacing)
    others = [axis for axis in range(3) if axis != first]
    second = max(others, key=lambda axis: merits[axis].max())
    cuts = []
    for axis in (first, second):
        tied = np.flatnonzero(merits[axis] == merits[axis].max())
        cuts.append((axis, int(tied[len(tied) // 2])))
    return cuts


def coarsest_axis(spacing: np.ndarray) -> int:
    # Rounding keeps nearly isotropic volumes on their stored slices.
    return int(np.argmax(np.round(spacing / spacing.min())))


def _slice_merits(truth: np.ndarray) -> list[np.ndarray]:
    """For each axis, a score for every slice: most labels first, then the fairest share of each."""
    merits = [np.zeros(size) for size in truth.shape]
    labels = np.unique(truth[truth != 0])
    for label in labels:
        mask = truth == label
        by_row = mask.sum(2)
        areas_by_axis = (by_row.sum(1), by_row.sum(0), mask.sum((0, 1)))
        for merit, areas in zip(merits, areas_by_axis, strict=True):
            is_present = areas > 0
            # Each area counts against that label's largest, so a big organ cannot outvote a small lesion.
            share = np.sqrt(areas / areas.max()) / len(labels)
            merit += np.where(is_present, 1 + share, 0)
    return merits
