"""The training loss."""

import torch
from torch import Tensor

from densefield.datasets.patches import OUTSIDE


def dice_and_cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """Cross-entropy plus one minus the foreground's soft Dice, over the voxels inside the image.

    Dice is pooled over the batch, because a single patch often lacks a class.
    """
    inside = (classes != OUTSIDE).flatten(1).unsqueeze(1)  # (B, 1, N)
    log_probabilities = logits.float().flatten(2).log_softmax(1)  # (B, C, N)
    indices = torch.arange(logits.shape[1], device=logits.device).unsqueeze(1)
    truth = (classes.flatten(1).unsqueeze(1) == indices).float()
    cross_entropy = -(log_probabilities * truth).sum() / inside.sum().clamp(min=1)
    predicted, truth = log_probabilities[:, 1:].exp() * inside, truth[:, 1:]
    # One voxel added to both sides makes a correctly absent class a perfect score.
    dice = (2 * (predicted * truth).sum((0, 2)) + 1) / (predicted.sum((0, 2)) + truth.sum((0, 2)) + 1)
    return cross_entropy + 1 - dice.mean()
