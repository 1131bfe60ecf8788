"""Loss and Dice over the course of training."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from densefield.reports.figures import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    SKY,
    VERMILION,
    add_names,
    mark_steps,
    save_figure,
)

History = Sequence[Mapping[str, float | None]]

CURVES_HEADING = "Training curves"
WARM_UP_NOTE = (
    "Until the CRF is attached, the network trains alone, and the whole model is validated with an untrained CRF. "
    "The model that is kept comes from the time after that."
)
# The mean loss of fewer steps than this is mostly that of which patches were drawn.
_FEWEST_STEPS = 10

_ARM_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY, VERMILION)
_ARM_PANELS = {
    "training_loss": "Training loss",
    "validation_loss": "Validation loss",
    "validation_dice": "Validation {score}",
}


def plot_curves(path: Path, history: History, attached: int | None, score: str = "Dice") -> None:
    """Draw the losses and the validation Dice against the step. The CRF was `attached` after that step, if at all."""
    save_figure(path, draw_curves(history, attached, score))


def draw_curves(history: History, attached: int | None, score: str = "Dice") -> Figure:
    """The figure that `plot_curves` saves."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss, dice = figure.subplots(1, 2, sharex=True)
    loss.set_title("Loss")
    _draw_series(loss, history, "training_loss", BLUE, name="training")
    _draw_series(loss, history, "validation_loss", ORANGE, name="validation")
    dice.set_title(f"Validation {score}")
    _draw_series(dice, history, "validation_dice", ORANGE, name="whole model")
    _draw_series(dice, history, "validation_dice_cnn", GREEN, name="CNN, before the CRF", style="--")

    for panel in (loss, dice):
        mark_steps(panel, 6)
        if not panel.lines:
            panel.text(0.5, 0.5, "not measured", ha="center", color="0.4", transform=panel.transAxes)
            continue
        if attached is not None:
            panel.axvline(attached, color="0.35", linestyle=":", label="CRF attached")
        panel.legend(frameon=False)
    return figure


def draw_arm_curves(histories: Mapping[str, Sequence[History]], score: str = "Dice") -> Iterator[Figure]:
    """A curve for each arm and split, with no more arms in a figure than can be told apart."""
    arms = [arm for arm, splits in histories.items() if any(splits)]
    figures = math.ceil(len(arms) / len(_ARM_COLOURS))
    for number in range(figures):
        start = number * len(arms) // figures
        stop = (number + 1) * len(arms) // figures
        yield _draw_arms({arm: histories[arm] for arm in arms[start:stop]}, score)


def _draw_arms(histories: Mapping[str, Sequence[History]], score: str) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = dict(zip(_ARM_PANELS, figure.subplots(1, len(_ARM_PANELS), sharex=True), strict=True))
    legend = list(zip(histories, _ARM_COLOURS, strict=False))
    warm_ups: list[History] = []
    for arm, colour in legend:
        for split, history in enumerate(histories[arm]):
            shared = _shared_epochs(histories, arm, split)
            if shared and history[:shared] not in warm_ups:
                warm_ups.append(history[:shared])
            branch = history[max(shared - 1, 0) :]  # it starts where the warm-up ends
            for key, panel in panels.items():
                _draw_series(panel, branch, key, colour, width=1)
    for key, panel in panels.items():
        for warm_up in warm_ups:
            _draw_series(panel, warm_up, key, GREY, width=1)
        panel.set_title(_ARM_PANELS[key].format(score=score))
        mark_steps(panel, 4)
    if warm_ups:
        legend.append(("shared warm-up", GREY))
    lines = [Line2D([], [], color=colour, linewidth=2) for _, colour in legend]
    add_names(figure, lines, [name for name, _ in legend], loc="outside lower center", ncols=3)
    return figure


def _shared_epochs(histories: Mapping[str, Sequence[History]], arm: str, split: int) -> int:
    """How many of its first epochs an arm has in common with another arm of the same split."""
    most = 0
    for other_arm, splits in histories.items():
        if other_arm == arm or split >= len(splits):
            continue
        shared = 0
        for row, other_row in zip(histories[arm][split], splits[split], strict=False):
            if row != other_row:
                break
            shared += 1
        most = max(most, shared)
    return most


def _draw_series(
    panel: Axes, history: History, key: str, colour: str, *, name: str = "", style: str = "-", width: float = 1.5
) -> None:
    if key == "training_loss" and len(history) > 1 and _steps_in_last_epoch(history) < _FEWEST_STEPS:
        history = history[:-1]
    steps = []
    values = []
    for row in history:
        value = row.get(key)
        if value is not None and math.isfinite(value):
            steps.append(row["step"] or 0)
            values.append(value)
    if values:
        # Without markers a single row would draw nothing.
        panel.plot(steps, values, ls=style, lw=width, marker=".", ms=4 * width, color=colour, label=name)


def _steps_in_last_epoch(history: History) -> float:
    return (history[-1]["step"] or 0) - (history[-2]["step"] or 0)
