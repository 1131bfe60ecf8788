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
    """They hold no intensities, so that a run's folder can be shared without a part of a scan in it.

    `tensors` has the "truth" (y, x) as class indices, and for each epoch its "step" and the "cnn"'s and "crf"'s
    (2, y, x): the likeliest foreground class, and the probability of any foreground, from 0 to 255.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)

    def record(self, step: int, classes: Tensor, logits: Tensor, refined: Tensor) -> None:
        """From a batch that is the same each time. Its slice with the most foreground is kept."""
        planes = classes.flatten(0, -3)
        index = int(((planes != 0) & (planes != IGNORED)).sum((1, 2)).argmax())
        patch, depth = divmod(index, len(planes) // len(classes))
        kept = slice(None, None, math.ceil(max(planes.shape[1:]) / _LONGEST_SIDE))
        now = {"step": torch.tensor(step)}
        for name, scores in (("cnn", logits), ("crf", refined)):
            plane = scores[patch].reshape(scores.shape[1], -1, *planes.shape[1:])[:, depth, kept, kept].softmax(0)
            now[name] = torch.stack([plane[1:].argmax(0) + 1, (255 * (1 - plane[0])).round()]).byte().cpu()
        for name, value in now.items():
            self.tensors[name] = torch.cat([self.tensors.get(name, value[None][:0]), value[None]])
        self.tensors["truth"] = planes[index, kept, kept].byte().cpu()


def as_evolution(tensors: Mapping[str, Tensor], run: TrainingState) -> Evolution | None:
    """Of `Snapshots.tensors`. A run that began under an older version has none for its first epochs."""
    if not tensors:
        return None
    description, steps = run.description, tensors["step"].tolist()
    with_crf = {row["step"] for row in run.progress.history if row["crf_attached"]}
    *_, down, across = description.preprocessing.spacing or (1.0, 1.0)
    # As in the overlays, anterior or superior goes to the top of a volume's slice.
    rows = slice(None, None, -1 if description.network.axes == 3 or description.preprocessing.slices else 1)
    truth, cnn, crf = (tensors[name].numpy()[..., rows, :] for name in ("truth", "cnn", "crf"))
    return Evolution(
        truth=truth,
        steps=steps,
        cnn=cnn,
        crf=crf,
        crf_attached=[step in with_crf for step in steps],
        label_values=description.label_values,
        label_names=description.label_names,
        aspect=down / across,
    )
