"""The CRF's parameters at every epoch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densefield.crf.layer import DenseCRF
from densefield.reports.crf_curves import plot_crf_curves
from densefield.reports.data_files import write_csv
from densefield.saved.description import ModelConfig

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
