"""What the network and the CRF made of one validation slice, at every epoch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from densefield.reports.evolution import Evolution
from densefield.training.checkpoint import TrainingState
from densefield.training.patches import IGNORED

_LONGEST_SIDE = 128


@dataclass
class Snapshots:
    """The predictions for one slice. They hold no intensities, so that a run's folder shows no part of a scan.

    `tensors` has the "truth" (y, x) as class indices, and for each epoch its "step" and the "cnn"'s and "crf"'s
    (2, y, x): the likeliest foreground class, and the probability of any foreground, from 0 to 255.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)

    def record(self, step: int, classes: Tensor, logits: Tensor, refined: Tensor) -> None:
        """Add an epoch, from the slice with the most foreground in a batch that is the same each time."""
        slices = classes.flatten(0, -3)  # (patches * depth, y, x)
        slice_shape = slices.shape[1:]
        is_foreground = (slices != 0) & (slices != IGNORED)
        index = int(is_foreground.sum((1, 2)).argmax())
        patch, depth = divmod(index, len(slices) // len(classes))
        stride = math.ceil(max(slice_shape) / _LONGEST_SIDE)

        self._append("step", torch.tensor(step))
        for name, scores in (("cnn", logits), ("crf", refined)):
            volume = scores[patch].reshape(scores.shape[1], -1, *slice_shape)  # (classes, depth, y, x)
            probabilities = volume[:, depth, ::stride, ::stride].softmax(0)
            likeliest_foreground = probabilities[1:].argmax(0) + 1
            any_foreground = (255 * (1 - probabilities[0])).round()
            self._append(name, torch.stack([likeliest_foreground, any_foreground]).byte().cpu())
        self.tensors["truth"] = slices[index, ::stride, ::stride].byte().cpu()

    def _append(self, name: str, value: Tensor) -> None:
        if name in self.tensors:
            self.tensors[name] = torch.cat([self.tensors[name], value[None]])
        else:
            self.tensors[name] = value[None]


def as_evolution(tensors: Mapping[str, Tensor], run: TrainingState) -> Evolution | None:
    """Arrange `Snapshots.tensors` for a page. A run that began under an older version lacks its first epochs."""
    if not tensors:
        return None
    description = run.description
    steps = tensors["step"].tolist()
    steps_with_crf = {row["step"] for row in run.progress.history if row["crf_attached"]}
    *_, row_spacing, column_spacing = description.preprocessing.spacing or (1.0, 1.0)
    pictures = {name: tensors[name].numpy() for name in ("truth", "cnn", "crf")}
    if description.network.axes == 3 or description.preprocessing.slices:
        # As in the overlays, anterior or superior goes to the top of a volume's slice.
        pictures = {name: picture[..., ::-1, :] for name, picture in pictures.items()}
    return Evolution(
        truth=pictures["truth"],
        steps=steps,
        cnn=pictures["cnn"],
        crf=pictures["crf"],
        crf_attached=[step in steps_with_crf for step in steps],
        label_values=description.label_values,
        label_names=description.label_names,
        aspect=row_spacing / column_spacing,
    )
