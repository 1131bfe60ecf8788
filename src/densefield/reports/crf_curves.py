"""The CRF's parameters over the course of training."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from densefield.reports.figures import add_names, mark_steps, save_figure

CRF_HEADING = "The CRF's parameters over training"
CRF_NOTE = (
    "A weight is how hard one of the numbered kernels pulls towards the label after the colon. In the compatibility, "
    '"1 from 0" is the pull on label 1 from neighbours of label 0. Sigmas change only if they are learned.'
)

_TITLES = {
    "weight": "Kernel weights",
    "compatibility": "Compatibility",
    "position_sigma": "Position sigmas",
    "feature_sigma": "Feature sigmas",
}
# As many as there are colours to tell them apart.
_MOST_IN_A_LEGEND = 10
_MOST_CURVES = 100


def plot_crf_curves(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    save_figure(path, draw_crf_curves(rows))


def draw_crf_curves(rows: Iterable[Mapping[str, Any]]) -> Figure:
    """A panel for each kind of parameter, and in it a curve for each number, from the rows of crf.csv."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        entry = " from ".join(filter(None, (row["of"], row["from"])))
        name = ": ".join(part for part in (row["kernel"], entry) if part not in (None, "all"))
        # One more than is drawn, to know that some are left out.
        if name in (kind := curves[row["parameter"]]) or len(kind) <= _MOST_CURVES:
            kind[name].append((row["step"], row["value"]))

    shown = [parameter for parameter in _TITLES if parameter in curves]
    if not shown:
        return Figure()
    figure = Figure(figsize=(3.6 * len(shown), 5), layout="constrained")
    for panel, parameter in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        named = list(curves[parameter].items())
        lines = [panel.plot(*zip(*points, strict=True), marker=".")[0] for _, points in named[:_MOST_CURVES]]
        panel.set_title(_TITLES[parameter] + f", the first {_MOST_CURVES}" * (len(named) > _MOST_CURVES))
        mark_steps(panel, 4)
        if len(named) <= _MOST_IN_A_LEGEND:
            names = [name for name, _ in named]
            add_names(panel, lines, names, fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.18))
    return figure
