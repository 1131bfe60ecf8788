"""The CRF's parameters at every epoch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from densefield.crf.layer import DenseCRF
from densefield.model.config import ModelConfig
from densefield.outputs.tables import write_csv
from densefield.reports.figures import add_names, mark_steps, save_figure

CRF_HISTORY_FILE = "crf.csv"
CRF_CURVES_FILE = "crf.png"

_ROWS_WRITTEN_IN_A_MOMENT = 50_000
_COLUMNS = ("epoch", "step", "parameter", "kernel", "of", "from", "value")


@dataclass
class CRFHistory:
    """Kept as tensors whose first axis is the epoch, since a compatibility can have 40,000 entries."""

    tensors: dict[str, Tensor] = field(default_factory=dict)

    def record(self, crf: DenseCRF, epoch: int, step: int) -> None:
        now = {"epoch": torch.tensor(epoch), "step": torch.tensor(step), "compatibility": crf.compatibility}
        for index, (weights, sigmas) in enumerate(zip(crf.weights, crf.sigmas(), strict=True)):
            now |= {f"{name}.{index}": value for name, value in {"weight": weights, **sigmas}.items()}
        for name, value in now.items():
            latest = value.detach().cpu()[None]
            self.tensors[name] = torch.cat([self.tensors.get(name, latest[:0]), latest])

    def write(self, folder: Path, description: ModelConfig, *, is_last: bool, draws: bool) -> None:
        """The picture, and a table too long to rewrite every epoch, wait until the epochs have doubled or ended."""
        table, picture = folder / CRF_HISTORY_FILE, folder / CRF_CURVES_FILE
        if description.crf is None:
            # Those of a run that this one replaces would pass for its own.
            table.unlink(missing_ok=True)
            picture.unlink(missing_ok=True)
            return
        is_due = is_last or int(self.tensors["epoch"][-1]).bit_count() == 1
        if is_due or sum(map(torch.numel, self.tensors.values())) <= _ROWS_WRITTEN_IN_A_MOMENT:
            write_csv(table, self.rows(description), columns=_COLUMNS)
        if is_due and draws:
            plot_crf_curves(picture, self.rows(description))

    def rows(self, description: ModelConfig) -> Iterator[dict[str, Any]]:
        """One for each number at each epoch. In a matrix, it is the pull on the label `of` `from` another."""
        assert description.crf is not None
        moments = list(zip(self.tensors["epoch"].tolist(), self.tensors["step"].tolist(), strict=True))
        for name in sorted(self.tensors.keys() - {"epoch", "step"}):
            parameter, _, number = name.partition(".")
            values = self.tensors[name].numpy()
            reference = description.crf.kernels[int(number)].reference if number else None
            kernel = f"{int(number) + 1} {reference or 'smoothness'}" if number else None
            entries = _entry_names(parameter, reference, values.shape[1], description)
            for at, *index in np.ndindex(values.shape):
                of, source = (*(entries[position] for position in index), None)[:2]
                row = (*moments[at], parameter, kernel, of, source, float(f"{values[at, *index]:.7g}"))
                yield dict(zip(_COLUMNS, row, strict=True))


def _entry_names(parameter: str, reference: str | None, count: int, description: ModelConfig) -> tuple[str, ...]:
    if count == 1:
        return ("all",)
    if parameter == "position_sigma":
        return ("z", "y", "x")[-count:]
    on_image = parameter == "feature_sigma" and reference == "image"
    return description.channel_names if on_image else description.label_names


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
