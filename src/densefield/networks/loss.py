"""The training losses."""

from typing import get_args

import torch
from torch import Tensor

from densefield.options.base import Loss, check_choice

# Keeps a class that is in neither the labels nor the prediction from dividing by zero.
_EPSILON = 1e-8


def segmentation_loss(
    logits: Tensor, classes: Tensor, kind: Loss = "foreground-dice+ce", *, ignore_label: int | None = None
) -> Tensor:
    """The loss of `logits` (B, C, *S) against class numbers (B, *S), over the voxels that are not `ignore_label`.

    With probabilities v, one-hot truth u, and sums over the whole batch, since one patch often lacks a class:

    - "ce" is the mean cross-entropy.
    - "dice" is Posterior-CRF's, plus one: 1 − mean over all classes of 2·Σuv / (Σu + Σv).
    - "dice+ce" is their sum.
    - "foreground-dice+ce" is that sum with a Dice that leaves out class 0, and adds one voxel to both sides of
      the fraction, so that a class that is correctly absent scores perfectly.

    >>> segmentation_loss(torch.zeros(1, 2, 3), torch.tensor([[0, 1, 9]]), "dice", ignore_label=9)
    tensor(0.5000)
    """
    check_choice("kind", kind, get_args(Loss))
    if classes.shape not in ((len(logits), *logits.shape[2:]), (len(logits), 1, *logits.shape[2:])):
        raise ValueError(
            f"logits has shape {tuple(logits.shape)} and classes {tuple(classes.shape)}; "
            "expected (B, C, *S) and class numbers (B, *S)."
        )
    scores = logits.flatten(2).to(torch.promote_types(logits.dtype, torch.float32))  # (B, C, N)
    if scores.shape[1] == 1:
        scores = torch.cat([torch.zeros_like(scores), scores], dim=1)
    flat = classes.reshape(len(classes), 1, -1)
    flat = flat if flat.is_floating_point() else flat.long()
    counted = torch.ones_like(flat, dtype=torch.bool) if ignore_label is None else flat != ignore_label
    members = (flat == torch.arange(scores.shape[1], device=scores.device).unsqueeze(1)) & counted
    if members.count_nonzero() != counted.count_nonzero():
        stray = flat[counted & ~members.any(1, keepdim=True)][0].item()
        raise ValueError(
            f"classes holds {stray}, but the logits have classes 0 to {scores.shape[1] - 1}. "
            "Renumber the labels, or pass that value as ignore_label."
        )
    log_probabilities, truth = scores.log_softmax(1), members.to(scores.dtype)

    loss = scores.new_zeros(())
    if kind != "dice":
        loss = -(log_probabilities * truth).sum() / counted.sum().clamp(min=1)
    if kind == "ce":
        return loss
    first, above, below = (1, 1.0, 1.0) if kind == "foreground-dice+ce" else (0, 0.0, _EPSILON)
    predicted, truth = log_probabilities[:, first:].exp() * counted, truth[:, first:]
    dice = (2 * (predicted * truth).sum((0, 2)) + above) / (predicted.sum((0, 2)) + truth.sum((0, 2)) + below)
    return loss + 1 - dice.mean()
