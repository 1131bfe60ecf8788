"""Scores a model on the validation patches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from densefield.metrics.overlap import Overlap, count_overlap
from densefield.model.model import Model
from densefield.networks.loss import segmentation_loss
from densefield.options.base import Loss
from densefield.training.distributed.group import Ranks
from densefield.training.patches import IGNORED, Batch

_Overlaps = Mapping[int, Overlap]


@torch.no_grad()
def validate(
    model: Model, batches: Sequence[Batch], loss: Loss, ranks: Ranks, on_first: Callable[[Tensor, Tensor, Tensor], None]
) -> dict[str, float | None]:
    """The CRF is on even during the warm-up, and all is float32, so that a saved model was scored as it will run.

    Each whole batch goes to one rank, so the scores do not depend on how many there are. `on_first` sees the
    first batch's classes, and its logits before and after the CRF.
    """
    model.eval()
    losses: list[float] = []
    before_crf: _Overlaps = {}
    after_crf: _Overlaps = {}
    for index in range(ranks.rank, len(batches), ranks.count):
        images, classes, inside = batches[index].on(model.device)
        logits, auxiliary = model.unaries(images)
        refined = model.refine(logits, images, auxiliary, mask=inside)
        if index == 0:
            on_first(classes, logits, refined)
        losses.append(segmentation_loss(refined, classes, loss, ignore_label=IGNORED).item())
        before_crf = _pooled([before_crf, _overlaps(logits, classes)])
        after_crf = _pooled([after_crf, _overlaps(refined, classes)])
    all_losses, all_before, all_after = zip(*ranks.gather((losses, before_crf, after_crf)), strict=True)
    return {
        "validation_loss": fmean(value for own in all_losses for value in own),
        "validation_dice": _dice(_pooled(all_after)),
        "validation_dice_cnn": None if model.crf is None else _dice(_pooled(all_before)),
    }


def _overlaps(logits: Tensor, classes: Tensor) -> _Overlaps:
    counted = classes != IGNORED
    if not counted.any():
        return {}
    return count_overlap(*(labels[counted].byte()[None].cpu().numpy() for labels in (logits.max(1).indices, classes)))


def _pooled(parts: Iterable[_Overlaps]) -> _Overlaps:
    total: dict[int, Overlap] = defaultdict(Overlap)
    for part in parts:
        for index, overlap in part.items():
            total[index] += overlap
    return total


def _dice(overlaps: _Overlaps) -> float:
    if not overlaps:
        raise ValueError("The validation cases hold nothing but the ignore label. Validate on cases with labels.")
    return fmean([overlap.dice or 0.0 for index, overlap in overlaps.items() if index != 0] or [1.0])
