"""Scores a model on the validation patches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from densefield.metrics.overlap import Overlap, count_overlap
from densefield.model.model import Model
from densefield.networks.loss import segmentation_loss
from densefield.networks.precision import autocast
from densefield.options.base import Loss, Precision
from densefield.training.distributed.group import Ranks
from densefield.training.patches import IGNORED, Batch


class _BatchScores(NamedTuple):
    """The loss of one batch, and the overlap of each class before and after the CRF."""

    loss: float
    before_crf: Mapping[int, Overlap]
    after_crf: Mapping[int, Overlap]


@torch.no_grad()
def validate(
    model: Model,
    batches: Sequence[Batch],
    loss: Loss,
    precision: Precision,
    ranks: Ranks,
    on_first: Callable[[Tensor, Tensor, Tensor], None],
) -> dict[str, float | None]:
    """Return the loss, and the Dice after and before the CRF, named as in a run's history.

    The CRF is on even during the warm-up, so that a saved model was scored as it will run.
    Each whole batch goes to one rank, so the scores do not depend on how many there are. `on_first` sees the
    first batch's classes, and its logits before and after the CRF.
    """
    model.eval()
    rank_scores = []
    for index in range(ranks.rank, len(batches), ranks.count):
        images, classes, inside = batches[index].on(model.device)
        with autocast(precision, model.device):
            logits, auxiliary = model.unaries(images)
        logits = logits.float()
        if auxiliary is not None:
            auxiliary = auxiliary.float()
        refined = model.refine(logits, images, auxiliary, mask=inside)
        if index == 0:
            on_first(classes, logits, refined)
        batch_loss = segmentation_loss(refined, classes, loss, ignore_label=IGNORED).item()
        rank_scores.append(_BatchScores(batch_loss, _overlaps(logits, classes), _overlaps(refined, classes)))

    scores: list[_BatchScores] = []
    for part in ranks.gather(rank_scores):
        scores += part
    dice_before_crf = None
    if model.crf is not None:
        dice_before_crf = _pooled_dice(batch.before_crf for batch in scores)
    return {
        "validation_loss": fmean(batch.loss for batch in scores),
        "validation_dice": _pooled_dice(batch.after_crf for batch in scores),
        "validation_dice_cnn": dice_before_crf,
    }


def _overlaps(logits: Tensor, classes: Tensor) -> Mapping[int, Overlap]:
    """The overlap of the likeliest class with the true one, over the voxels that are not ignored."""
    is_counted = classes != IGNORED
    if not is_counted.any():
        return {}
    predicted = logits.max(1).indices[is_counted].byte().cpu().numpy()
    truth = classes[is_counted].byte().cpu().numpy()
    return count_overlap(predicted[None], truth[None])


def _pooled_dice(batches: Iterable[Mapping[int, Overlap]]) -> float:
    """The mean Dice of the foreground classes, over all the batches together."""
    totals: dict[int, Overlap] = defaultdict(Overlap)
    for overlaps in batches:
        for index, overlap in overlaps.items():
            totals[index] += overlap
    foreground_dice = [overlap.dice or 0.0 for index, overlap in totals.items() if index != 0]
    return fmean(foreground_dice)
