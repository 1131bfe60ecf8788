"""Loss and Dice over the course of training."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from densefield.reports.figures import BLUE, GREEN, ORANGE, save_figure

History = Sequence[Mapping[str, float | None]]


def plot_curves(path: Path, history: History) -> None:
    """Draw the losses and the validation Dice against the step. Values that are None are left out."""
    save_figure(path, draw_curves(history))


def draw_curves(history: History) -> Figure:
    """The figure that `plot_curves` saves."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss, dice = figure.subplots(1, 2, sharex=True)
    loss.set_title("Loss")
    _draw_series(loss, history, "training_loss", "training", BLUE)
    _draw_series(loss, history, "validation_loss", "validation", ORANGE)
    dice.set_title("Validation Dice")
    _draw_series(dice, history, "validation_dice", "whole model", ORANGE)
    _draw_series(dice, history, "validation_dice_cnn", "CNN, before the CRF", GREEN, style="--")

    attached = _attachment_step(history)
    for panel in (loss, dice):
        panel.set_xlabel("step")
        panel.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
        if not panel.lines:
            panel.text(0.5, 0.5, "not measured", ha="center", color="0.4", transform=panel.transAxes)
            continue
        if attached is not None:
            panel.axvline(attached, color="0.35", linestyle=":", label="CRF attached")
        panel.legend(frameon=False)
    return figure


def _draw_series(panel: Axes, history: History, key: str, name: str, colour: str, style: str = "-") -> None:
    points = [(row["step"], value) for row in history if (value := row.get(key)) is not None and math.isfinite(value)]
    if points:
        # Without markers a single row would draw nothing.
        panel.plot(*zip(*points, strict=True), linestyle=style, marker=".", color=colour, label=name)


def _attachment_step(history: History) -> float | None:
    """The step of the first row that was recorded with the CRF in place."""
    return next((row["step"] for row in history if row.get("crf_attached")), None)
