"""What all pictures share: their colours, and how they reach the disk."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from densefield.images import atomic_write
from densefield.images.label_codes import COLOURS, as_label, colour_of

LEGEND_COLUMNS = 4

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
ORANGE, SKY, GREEN, YELLOW, BLUE, VERMILION, PURPLE = PALETTE = (
    "#E69F00",
    "#56B4E9",
    "#009E73",
    "#F0E442",
    "#0072B2",
    "#D55E00",
    "#CC79A7",
)


def label_colours(labels: Sequence[int]) -> dict[int, np.ndarray]:
    """RGBA from 0 to 1. A label that is a colour keeps it."""
    if len(labels) <= len(PALETTE):
        colours = to_rgba_array(PALETTE[: len(labels)])
    else:
        # No palette of distinct hues is safe at this size, but this one also varies in lightness.
        colours = colormaps["viridis"](np.linspace(0.1, 1, len(labels)))
    own = {label: np.array([*colour_of(label), 255]) / 255 for label in labels if label in COLOURS}
    return dict(zip(labels, colours, strict=True)) | own


def grey_window(planes: Sequence[np.ndarray]) -> tuple[float, float]:
    """Grey levels that a few extreme voxels cannot flatten."""
    values = np.concatenate([plane[np.isfinite(plane)] for plane in planes]).astype(float)
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(values, (0.5, 99.5))
    return (low, high) if low < high else (values.min(), values.max())


def add_legend(figure: Figure, colours: Mapping[int, np.ndarray], label_names: Mapping[int, str]) -> None:
    if not colours:
        return
    legend = figure.legend(
        [Patch(color=tuple(colour)) for colour in colours.values()],
        [label_names.get(label, f"label {as_label(label)}") for label in colours],
        loc="outside lower center",
        ncols=LEGEND_COLUMNS,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)


def save_figure(path: Path, figure: Figure) -> None:
    """Write a figure whole or not at all, in the format that the suffix of `path` names."""
    with atomic_write(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a name in another script, shown as boxes
        figure.savefig(temporary, format=path.suffix.removeprefix(".") or "png", dpi=130)
