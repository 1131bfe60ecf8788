"""The loss on a batch's labelled voxels, for training and validation alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from densefield.model.config import ModelConfig
from densefield.networks.loss import segmentation_loss
from densefield.options.base import Loss
from densefield.training.patches import IGNORED

_IMPOSSIBLE = -1e4  # not minus infinity, which gives NaN where it is multiplied by zero


@dataclass(frozen=True)
class LabelledLoss:
    """`undrawn` has, for each patch, the classes that its case has no mask of."""

    kind: Loss
    config: ModelConfig
    undrawn: Sequence[Sequence[int]]

    def __call__(self, logits: Tensor, classes: Tensor) -> Tensor:
        regions = None
        if self.config.regions:
            regions = torch.from_numpy(self.config.membership)
        return segmentation_loss(self.as_drawn(logits), classes, self.kind, ignore_label=IGNORED, regions=regions)

    def as_drawn(self, logits: Tensor) -> Tensor:
        """Add the probability of each undrawn class to the background's, since it may lie anywhere in that."""
        if not any(self.undrawn):
            return logits
        patches = []
        for patch, undrawn in zip(logits, self.undrawn, strict=True):
            merged = patch.clone()
            merged[0] = patch[[0, *undrawn]].logsumexp(0)
            merged[list(undrawn)] = _IMPOSSIBLE
            patches.append(merged)
        return torch.stack(patches)
