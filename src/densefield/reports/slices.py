"""An image beside several segmentations of it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from densefield.reports.figures import LEGEND_COLUMNS, add_legend, grey_window, label_colours, save_figure

PANEL_INCHES = 3.0
OPACITY = 0.6


def plot_comparison(
    path: Path,
    image: np.ndarray,
    masks: Mapping[str, np.ndarray],
    label_names: Mapping[int, str],
    spacing: Sequence[float] | None = None,
) -> None:
    """Draw an image of shape (y, x) or (z, y, x), then each of `masks` over it under its key as a title.

    The first mask is the truth. A volume is cut where that shows its labels best, across two different axes.
    Label 0 stays clear.
    """
    save_figure(path, draw_comparison(image, masks, label_names, spacing))


def draw_comparison(
    image: np.ndarray,
    masks: Mapping[str, np.ndarray],
    label_names: Mapping[int, str],
    spacing: Sequence[float] | None = None,
) -> Figure:
    """The figure that `plot_comparison` saves."""
    steps = np.ones(image.ndim) if spacing is None else np.asarray(spacing, float)
    _check_shapes(image, masks, steps)
    cuts: Sequence[tuple[int, int] | None] = [None] if image.ndim == 2 else best_cuts(next(iter(masks.values())), steps)
    shown = {int(label) for mask in masks.values() for cut in cuts for label in np.unique(_take(mask, cut))}
    colours = label_colours(sorted((shown | set(label_names)) - {0}))

    sizes = [_in_plane(steps * image.shape, cut) for cut in cuts]
    heights = [PANEL_INCHES * float(np.clip(height / width, 0.35, 1.6)) for height, width in sizes]
    legend_inches = 0.25 * math.ceil(len(colours) / LEGEND_COLUMNS)
    figure = Figure(
        figsize=(PANEL_INCHES * (len(masks) + 1) + 0.3, sum(heights) + legend_inches + 0.5),
        layout="constrained",
    )
    grid = figure.subplots(len(cuts), len(masks) + 1, squeeze=False, height_ratios=heights)
    darkest, brightest = grey_window([_take(image, cut) for cut in cuts])
    for panels, cut in zip(grid, cuts, strict=True):
        step_down, step_across = _in_plane(steps, cut)
        style = {"aspect": step_down / step_across, "interpolation": "nearest"}
        for panel in panels:
            panel.imshow(_take(image, cut), cmap="gray", vmin=darkest, vmax=brightest, **style)
            panel.set(xticks=[], yticks=[])
        for panel, mask in zip(panels[1:], masks.values(), strict=True):
            panel.imshow(_overlay(_take(mask, cut), colours), **style)
        if cut is not None:
            panels[0].set_ylabel(f"{'zyx'[cut[0]]} = {cut[1]}")
    for panel, title in zip(grid[0], ("Image", *masks), strict=True):
        panel.set_title(title, parse_math=False)
    add_legend(figure, colours, label_names)
    return figure


def best_cuts(truth: np.ndarray, spacing: np.ndarray) -> list[tuple[int, int]]:
    """Two (axis, index) cuts: across the most coarsely sampled axis, then across the better of the others."""
    merits = _slice_merits(truth)
    first = coarsest_axis(spacing)
    second = max((axis for axis in range(3) if axis != first), key=lambda axis: merits[axis].max())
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
        for merit, areas in zip(merits, (by_row.sum(1), by_row.sum(0), mask.sum((0, 1))), strict=True):
            # Each area counts against that label's largest, so a big organ cannot outvote a small lesion.
            merit += (areas > 0) + np.sqrt(areas / areas.max()) / len(labels)
    return merits


def _check_shapes(image: np.ndarray, masks: Mapping[str, np.ndarray], steps: np.ndarray) -> None:
    if image.ndim not in (2, 3):
        raise ValueError(f"The image has shape {image.shape}; expected (y, x) or (z, y, x). Pass one channel.")
    if steps.shape != (image.ndim,) or not (steps > 0).all():
        raise ValueError(f"The spacing is {steps.tolist()}; expected {image.ndim} positive numbers, or None.")
    if not masks:
        raise ValueError("There are no masks to draw. Pass at least the truth.")
    for title, mask in masks.items():
        if mask.shape != image.shape:
            raise ValueError(
                f"The mask {title!r} has shape {mask.shape} but the image has shape {image.shape}. "
                "Pass masks on the image's grid, without a channel axis."
            )


def _take(array: np.ndarray, cut: tuple[int, int] | None) -> np.ndarray:
    if cut is None:
        return array
    axis, index = cut
    plane = array.take(index, axis)
    # Stacks are built from the bottom up, so a side view has the first slice lowest.
    return plane[::-1] if axis else plane


def _in_plane(per_axis: np.ndarray, cut: tuple[int, int] | None) -> np.ndarray:
    return per_axis if cut is None else np.delete(per_axis, cut[0])


def _overlay(plane: np.ndarray, colours: Mapping[int, np.ndarray]) -> np.ndarray:
    overlay = np.zeros((*plane.shape, 4), np.float32)
    for label, colour in colours.items():
        overlay[plane == label] = (*colour[:3], OPACITY)
    return overlay
