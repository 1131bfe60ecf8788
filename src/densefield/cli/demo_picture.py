"""An image beside several segmentations of it."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from matplotlib.figure import Figure

from densefield.reports.figures import LEGEND_COLUMNS, add_legend, best_cuts, grey_window, label_colours

_PANEL_INCHES = 3.0
_OPACITY = 0.6


Cut = tuple[int, int] | None
"""An axis and a slice's index along it, or None for a 2D image."""


def draw_comparison(
    image: np.ndarray,
    masks: Mapping[str, np.ndarray],
    label_names: Mapping[int, str],
    spacing: Sequence[float] | None = None,
) -> Figure:
    """Draw an image of shape (y, x) or (z, y, x), then each of `masks` over it under its key as a title.

    The first mask is the truth. A volume is cut where that shows its labels best, across two different axes.
    Label 0 stays clear.
    """
    voxel_size = np.array(spacing or (1.0,) * image.ndim, float)
    cuts: Sequence[Cut] = [None]
    if image.ndim == 3:
        truth, *_ = masks.values()
        cuts = best_cuts(truth, voxel_size)
    labels = set(label_names)
    for mask, cut in product(masks.values(), cuts):
        labels.update(np.unique(_take(mask, cut)).tolist())
    colours = label_colours(sorted(labels - {0}))

    sizes = [_in_plane(voxel_size * image.shape, cut) for cut in cuts]
    heights = [_PANEL_INCHES * float(np.clip(height / width, 0.35, 1.6)) for height, width in sizes]
    legend_inches = 0.25 * math.ceil(len(colours) / LEGEND_COLUMNS)
    figure = Figure(
        figsize=(_PANEL_INCHES * (len(masks) + 1) + 0.3, sum(heights) + legend_inches + 0.5),
        layout="constrained",
    )
    grid = figure.subplots(len(cuts), len(masks) + 1, squeeze=False, height_ratios=heights)
    darkest, brightest = grey_window([_take(image, cut) for cut in cuts])
    for panels, cut in zip(grid, cuts, strict=True):
        voxel_height, voxel_width = _in_plane(voxel_size, cut)
        style = {"aspect": voxel_height / voxel_width, "interpolation": "nearest"}
        for panel in panels:
            panel.imshow(_take(image, cut), cmap="gray", vmin=darkest, vmax=brightest, **style)
            panel.set(xticks=[], yticks=[])
        for panel, mask in zip(panels[1:], masks.values(), strict=True):
            panel.imshow(_overlay(_take(mask, cut), colours), **style)
        if cut is not None:
            axis, index = cut
            panels[0].set_ylabel(f"{'zyx'[axis]} = {index}")
    for panel, title in zip(grid[0], ("Image", *masks), strict=True):
        panel.set_title(title, parse_math=False)
    add_legend(figure, colours, label_names)
    return figure


def _take(array: np.ndarray, cut: Cut) -> np.ndarray:
    if cut is None:
        return array
    axis, index = cut
    plane = array.take(index, axis)
    if axis == 0:
        return plane
    # Stacks are built from the bottom up, so a side view has the first slice lowest.
    return plane[::-1]


def _in_plane(per_axis: np.ndarray, cut: Cut) -> np.ndarray:
    if cut is None:
        return per_axis
    axis, _ = cut
    return np.delete(per_axis, axis)


def _overlay(plane: np.ndarray, colours: Mapping[int, np.ndarray]) -> np.ndarray:
    overlay = np.zeros((*plane.shape, 4), np.float32)
    for label, colour in colours.items():
        overlay[plane == label] = (*colour[:3], _OPACITY)
    return overlay
