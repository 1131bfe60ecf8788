"""Scores a model on the validation patches."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from densefield.datasets.patches import IGNORED, Batch
from densefield.metrics import count_overlap
from densefield.networks import segmentation_loss
from densefield.options import Loss
from densefield.saved.model import Model


@torch.no_grad()
def validate(model: Model, batches: Sequence[Batch], loss: Loss) -> dict[str, float | None]:
    """The CRF is on even during the warm-up, so that any model that is saved was scored as it will run."""
    model.eval()
    losses, truth, before_crf, after_crf = [], [], [], []
    for batch in batches:
        images, classes, inside = batch.on(model.device)
        logits, auxiliary = model.unaries(images)
        refined = model.refine(logits, images, auxiliary, mask=inside)
        losses.append(segmentation_loss(refined, classes, loss, ignore_label=IGNORED).item())
        counted = classes != IGNORED
        truth.append(classes[counted].byte())
        before_crf.append(logits.max(1).indices[counted].byte())
        after_crf.append(refined.max(1).indices[counted].byte())
    return {
        "validation_loss": fmean(losses),
        "validation_dice": _pooled_dice(after_crf, truth),
        "validation_dice_cnn": None if model.crf is None else _pooled_dice(before_crf, truth),
    }


def _pooled_dice(predicted: list[Tensor], truth: list[Tensor]) -> float:
    overlaps = count_overlap(*(torch.cat(classes)[None].cpu().numpy() for classes in (predicted, truth)))
    return fmean([overlap.dice or 0.0 for index, overlap in overlaps.items() if index != 0] or [1.0])
