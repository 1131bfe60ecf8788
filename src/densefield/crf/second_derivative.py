"""A backward pass that autograd can follow, for second derivatives in the logits and the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from densefield.crf.mean_field import mix, pull_back
from densefield.filtering.gaussian import GaussianFilter
from densefield.filtering.registration import stand_in


class Link(torch.autograd.Function):
    """`unary − unary.detach()` in no memory. It lets a gradient reach logits that were not kept."""

    @staticmethod
    def forward(ctx: Any, unary: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return stand_in(unary)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Tensor | None:
        return cotangent


def tracked_pull_back(
    cotangent: Tensor, posteriors: Sequence[Tensor], filters: Sequence[GaussianFilter], mixing: Tensor, link: Tensor
) -> tuple[Tensor, Tensor]:
    """Each kept posterior is first made a function of its logits again: softmax(z + δ) ∝ softmax(z) · exp(δ)."""
    tracked, change = [], link
    for posterior in posteriors:
        if posterior.shape != cotangent.shape:  # the fused iterations leave out the first class
            posterior = torch.cat([1 - posterior.sum(1, keepdim=True), posterior], dim=1)
        odds = posterior * change.exp()
        tracked.append(odds / odds.sum(1, keepdim=True))
        messages = torch.stack([mix(matrix, blur(tracked[-1])) for matrix, blur in zip(mixing, filters, strict=True)])
        change = link + (messages - messages.detach()).sum(0)
    return pull_back(cotangent, tracked, filters, mixing)
