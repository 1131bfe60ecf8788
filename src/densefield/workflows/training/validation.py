"""Scores a model on the validation patches."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from densefield.datasets.patches import OUTSIDE, Batch
from densefield.metrics import count_overlap
from densefield.saved.model import Model
from densefield.workflows.training.loss import dice_and_cross_entropy


@torch.no_grad()
def validate(model: Model, batches: Sequence[Batch]) -> dict[str, float | None]:
    """The CRF is on even during the warm-up, so that any model that is saved was scored as it will run."""
    model.eval()
    losses, truth, before_crf, after_crf = [], [], [], []
    for batch in batches:
        images, classes = (tensor.to(model.device) for tensor in batch)
        inside = classes != OUTSIDE
        logits = model.network(images)
        refined = model.refine(logits, images, inside)
        losses.append(dice_and_cross_entropy(refined, classes).item())
        truth.append(classes[inside].byte())
        before_crf.append(logits.max(1).indices[inside].byte())
        after_crf.append(refined.max(1).indices[inside].byte())
    return {
        "validation_loss": fmean(losses),
        "validation_dice": _pooled_dice(after_crf, truth),
        "validation_dice_cnn": None if model.crf is None else _pooled_dice(before_crf, truth),
    }


def _pooled_dice(predicted: list[Tensor], truth: list[Tensor]) -> float:
    overlaps = count_overlap(*(torch.cat(classes)[None].cpu().numpy() for classes in (predicted, truth)))
    return fmean([overlap.dice or 0.0 for index, overlap in overlaps.items() if index != 0] or [1.0])
