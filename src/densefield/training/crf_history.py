"""The CRF's parameters at every epoch, as a table and a picture."""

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
_ROWS_WRITTEN_IN_A_MOMENT = 50_000
_COLUMNS = ("epoch", "step", "parameter", "kernel", "of", "from", "value")


@dataclass
class CRFHistory:
    """Kept as tensors whose first axis is the epoch, since a compatibility can have 40,000 entries."""

    tensors: dict[str, Tensor] = field(default_factory=dict)

    def record(self, crf: DenseCRF, epoch: int, step: int) -> None:
        now = {"epoch": torch.tensor(epoch), "step": torch.tensor(step), "compatibility": crf.compatibility}
        for index, (weights, sigmas) in enumerate(zip(crf.weights, crf.sigmas(), strict=True)):
            now[f"weight.{index}"] = weights
            for name, value in sigmas.items():
                now[f"{name}.{index}"] = value
        for name, value in now.items():
            latest = value.detach().cpu()[None]
            earlier = self.tensors.get(name, latest[:0])
            self.tensors[name] = torch.cat([earlier, latest])

    def write(self, folder: Path, description: ModelConfig, *, is_last: bool, draws: bool) -> None:
        """The picture, and a table too long to rewrite every epoch, wait until the epochs have doubled or ended."""
        table = folder / CRF_HISTORY_FILE
        picture = folder / CRF_CURVES_FILE
        if description.crf is None:
            # Those of a run that this one replaces would pass for its own.
            table.unlink(missing_ok=True)
            picture.unlink(missing_ok=True)
            return
        is_power_of_two = int(self.tensors["epoch"][-1]).bit_count() == 1
        is_due = is_last or is_power_of_two
        row_count = sum(tensor.numel() for tensor in self.tensors.values())
        if is_due or row_count <= _ROWS_WRITTEN_IN_A_MOMENT:
            write_csv(table, self.rows(description), columns=_COLUMNS)
        if is_due and draws:
            plot_crf_curves(picture, self.rows(description))

    def rows(self, description: ModelConfig) -> Iterator[dict[str, Any]]:
        """A row for each number at each epoch. In a matrix, it is the pull on the label `of` `from` another."""
        assert description.crf is not None
        epochs = self.tensors["epoch"].tolist()
        steps = self.tensors["step"].tolist()
        for name in sorted(self.tensors.keys() - {"epoch", "step"}):
            parameter, _, kernel_index = name.partition(".")
            reference = None
            kernel = None
            if kernel_index:
                reference = description.crf.kernels[int(kernel_index)].reference
                kernel = f"{int(kernel_index) + 1} {reference or 'smoothness'}"
            values = self.tensors[name].numpy()
            entries = _entry_names(parameter, reference, values.shape[1], description)
            for index in np.ndindex(values.shape):
                source = None
                if values.ndim == 3:
                    source = entries[index[2]]
                yield {
                    "epoch": epochs[index[0]],
                    "step": steps[index[0]],
                    "parameter": parameter,
                    "kernel": kernel,
                    "of": entries[index[1]],
                    "from": source,
                    "value": float(f"{values[index]:.7g}"),
                }


def _entry_names(parameter: str, reference: str | None, count: int, description: ModelConfig) -> tuple[str, ...]:
    if count == 1:
        return ("all",)
    if parameter == "position_sigma":
        return ("z", "y", "x")[-count:]
    if parameter == "feature_sigma" and reference == "image":
        return description.channel_names
    return description.label_names


def plot_crf_curves(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    save_figure(path, draw_crf_curves(rows))


def draw_crf_curves(rows: Iterable[Mapping[str, Any]]) -> Figure:
    """A panel for each kind of parameter, and in it a curve for each number, from the rows of crf.csv."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        name = _curve_name(row)
        panel_curves = curves[row["parameter"]]
        # One more than is drawn, to know that some are left out.
        if name in panel_curves or len(panel_curves) <= _MOST_CURVES:
            panel_curves[name].append((row["step"], row["value"]))

    shown = [parameter for parameter in _TITLES if parameter in curves]
    if not shown:
        return Figure()
    figure = Figure(figsize=(3.6 * len(shown), 5), layout="constrained")
    panels = figure.subplots(1, len(shown), squeeze=False)[0]
    for panel, parameter in zip(panels, shown, strict=True):
        names = list(curves[parameter])
        lines = []
        for name in names[:_MOST_CURVES]:
            steps, values = zip(*curves[parameter][name], strict=True)
            lines += panel.plot(steps, values, marker=".")
        title = _TITLES[parameter]
        if len(names) > _MOST_CURVES:
            title += f", the first {_MOST_CURVES}"
        panel.set_title(title)
        mark_steps(panel, 4)
        if len(names) <= _MOST_IN_A_LEGEND:
            add_names(panel, lines, names, fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.18))
    return figure


def _curve_name(row: Mapping[str, Any]) -> str:
    """Such as "1 posterior: lesion" for a weight, or "lesion from background" in the compatibility."""
    entry = row["of"]
    if row["from"]:
        entry += f" from {row['from']}"
    parts = [part for part in (row["kernel"], entry) if part not in (None, "all")]
    return ": ".join(parts)
