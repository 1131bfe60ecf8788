"""The training losses.

To add one, write a function of a `_LossInputs`, enter it in `_LOSSES` at the end of this file, and add its name to
`Loss` in options/base.py. Training, validation and the command line need no change.
"""

from collections.abc import Callable
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from densefield.options.base import Loss, check_choice

# Keeps a class that is in neither the labels nor the prediction from dividing by zero.
_EPSILON = 1e-8


def segmentation_loss(
    logits: Tensor,
    classes: Tensor,
    kind: Loss = "foreground-dice+ce",
    *,
    ignore_label: int | None = None,
    regions: Tensor | None = None,
) -> Tensor:
    """The loss of `logits` (B, C, *S) against class numbers (B, *S), over the voxels that are not `ignore_label`.

    With probabilities v, one-hot truth u, and sums over the whole batch, since one patch often lacks a class:

    - "ce" is the mean cross-entropy.
    - "dice" is Posterior-CRF's, plus one: 1 − mean over all classes of 2·Σuv / (Σu + Σv).
    - "dice+ce" is their sum.
    - "foreground-dice+ce" is that sum with a Dice that leaves out class 0, and adds one voxel to both sides of
      the fraction, so that a class that is correctly absent scores perfectly.

    The loss is a scalar in float32 or wider. One channel of logits is the log-odds of class 1.
    `regions` is a (R, C) matrix of 0 and 1. The Dice is then that of these sets of classes, and of class 0.

    >>> segmentation_loss(torch.zeros(1, 2, 3), torch.tensor([[0, 1, 9]]), "dice", ignore_label=9)
    tensor(0.5000)
    """
    check_choice("kind", kind, get_args(Loss))
    inputs = _prepare_inputs(logits, classes, ignore_label, regions)
    return _LOSSES[kind](inputs)


class _LossInputs(NamedTuple):
    """What every loss is computed from. Space is flattened to N voxels, and C is at least 2."""

    log_probabilities: Tensor  # (B, C, N), in float32 or wider
    one_hot: Tensor  # (B, C, N), and zero for every class at an ignored voxel
    is_counted: Tensor  # (B, 1, N), and False at an ignored voxel
    regions: Tensor | None  # (R, C)


def _prepare_inputs(logits: Tensor, classes: Tensor, ignore_label: int | None, regions: Tensor | None) -> _LossInputs:
    batch = len(logits)
    spatial_shape = logits.shape[2:]
    if classes.shape not in ((batch, *spatial_shape), (batch, 1, *spatial_shape)):
        raise ValueError(
            f"logits has shape {tuple(logits.shape)} and classes {tuple(classes.shape)}; "
            "expected (B, C, *S) and class numbers (B, *S)."
        )
    logits = logits.flatten(2).to(torch.promote_types(logits.dtype, torch.float32))
    if logits.shape[1] == 1:  # the log-odds of class 1 against class 0
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    num_classes = logits.shape[1]

    classes = classes.reshape(batch, 1, -1)
    if not classes.is_floating_point():
        classes = classes.long()
    if ignore_label is None:
        is_counted = torch.ones_like(classes, dtype=torch.bool)
    else:
        is_counted = classes != ignore_label
    class_numbers = torch.arange(num_classes, device=logits.device).unsqueeze(1)
    one_hot = (classes == class_numbers) & is_counted
    if one_hot.count_nonzero() != is_counted.count_nonzero():
        unknown_classes = classes[is_counted & ~one_hot.any(1, keepdim=True)]
        raise ValueError(
            f"classes holds {unknown_classes[0].item()}, but the logits have classes 0 to {num_classes - 1}. "
            "Renumber the labels, or pass that value as ignore_label."
        )
    return _LossInputs(logits.log_softmax(1), one_hot.to(logits.dtype), is_counted, regions)


def _mean_dice(inputs: _LossInputs, *, first_class: int = 0, smoothing: float = 0.0) -> Tensor:
    """Return the mean soft Dice score of the classes from `first_class` on.

    `smoothing` is added to both sides of the fraction.
    """
    if inputs.regions is None:
        probabilities = inputs.log_probabilities[:, first_class:].exp() * inputs.is_counted
        one_hot = inputs.one_hot[:, first_class:]
    else:
        background = torch.eye(1, inputs.one_hot.shape[1])
        sets = torch.cat([background, inputs.regions.cpu()])[first_class:].to(inputs.one_hot)
        probabilities = sets @ inputs.log_probabilities.exp() * inputs.is_counted
        one_hot = sets @ inputs.one_hot
    numerator = 2 * (probabilities * one_hot).sum((0, 2)) + smoothing
    denominator = probabilities.sum((0, 2)) + one_hot.sum((0, 2)) + max(smoothing, _EPSILON)
    return (numerator / denominator).mean()


def _cross_entropy(inputs: _LossInputs) -> Tensor:
    return -(inputs.log_probabilities * inputs.one_hot).sum() / inputs.is_counted.sum().clamp(min=1)


def _dice(inputs: _LossInputs) -> Tensor:
    return 1 - _mean_dice(inputs)


def _dice_and_cross_entropy(inputs: _LossInputs) -> Tensor:
    return _cross_entropy(inputs) + 1 - _mean_dice(inputs)


def _foreground_dice_and_cross_entropy(inputs: _LossInputs) -> Tensor:
    return _cross_entropy(inputs) + 1 - _mean_dice(inputs, first_class=1, smoothing=1.0)


_LOSSES: dict[Loss, Callable[[_LossInputs], Tensor]] = {
    "ce": _cross_entropy,
    "dice": _dice,
    "dice+ce": _dice_and_cross_entropy,
    "foreground-dice+ce": _foreground_dice_and_cross_entropy,
}
