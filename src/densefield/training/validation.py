"""Scores a model on the validation patches."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from densefield.metrics.overlap import Overlap
from densefield.model.config import ModelConfig
from densefield.model.model import Model
from densefield.model.regions import class_scores, reported_overlaps
from densefield.networks.precision import autocast
from densefield.options.base import Loss, Precision
from densefield.preprocessing.resampling import most_likely
from densefield.training.distributed.group import Ranks
from densefield.training.labelled_loss import LabelledLoss
from densefield.training.patches import IGNORED, Batch


class _BatchScores(NamedTuple):
    """The loss of one batch, and the overlap of each class before and after the CRF."""

    loss: float
    before_crf: Sequence[Overlap]
    after_crf: Sequence[Overlap]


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
        batch = batches[index]
        images, classes, inside = batch.on(model.device)
        with autocast(precision, model.device):
            logits, auxiliary = model.unaries(images)
        logits = logits.float()
        if auxiliary is not None:
            auxiliary = auxiliary.float()
        refined = model.refine(logits, images, auxiliary, mask=inside)
        if index == 0:
            on_first(classes, logits, refined)
        labelled_loss = LabelledLoss(loss, model.description, batch.undrawn)
        overlaps = [_overlaps(labelled_loss.as_drawn(stage), classes, model.description) for stage in (logits, refined)]
        rank_scores.append(_BatchScores(labelled_loss(refined, classes).item(), *overlaps))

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


def _overlaps(logits: Tensor, classes: Tensor, config: ModelConfig) -> Sequence[Overlap]:
    """The overlap of each label or region with the true one, over the voxels that are not ignored."""
    is_counted = classes != IGNORED
    if not is_counted.any():
        return [Overlap()] * len(config.reported)
    if config.regions:
        probabilities = logits.softmax(1).transpose(0, 1)[:, is_counted].cpu().numpy()
        predicted = most_likely(class_scores(probabilities, config))
    else:
        predicted = logits.max(1).indices[is_counted].byte().cpu().numpy()
    return reported_overlaps(predicted, classes[is_counted].byte().cpu().numpy(), config)


def _pooled_dice(batches: Iterable[Sequence[Overlap]]) -> float:
    """The mean Dice of the labels or regions that occur, over all the batches together."""
    totals = [sum(overlaps, Overlap()) for overlaps in zip(*batches, strict=True)]
    return fmean(total.dice for total in totals if total.dice is not None)
