"""The CRF's parameters at every epoch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densefield.crf import DenseCRF
from densefield.saved.description import Description

COLUMNS = ("epoch", "step", "parameter", "kernel", "of", "from", "value")


class CRFHistory:
    """Kept as tensors whose first axis is the epoch, since a compatibility can have 40,000 entries."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def record(self, crf: DenseCRF, epoch: int, step: int) -> None:
        now = {"epoch": torch.tensor(epoch), "step": torch.tensor(step), "compatibility": crf.compatibility}
        for index, (weights, sigmas) in enumerate(zip(crf.weights, crf.sigmas(), strict=True)):
            now |= {f"{name}.{index}": value for name, value in {"weight": weights, **sigmas}.items()}
        for name, value in now.items():
            latest = value.detach().cpu()[None]
            self.tensors[name] = torch.cat([self.tensors.get(name, latest[:0]), latest])

    def rows(self, description: Description) -> Iterator[dict[str, Any]]:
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
                yield dict(zip(COLUMNS, row, strict=True))


def _entry_names(parameter: str, reference: str | None, count: int, description: Description) -> tuple[str, ...]:
    if count == 1:
        return ("all",)
    if parameter == "position_sigma":
        return ("z", "y", "x")[-count:]
    on_image = parameter == "feature_sigma" and reference == "image"
    return description.channel_names if on_image else description.label_names
