"""Mean-field inference on masks that may overlap, each a sigmoid's channel, with filters that they all share.

With two classes, the log-odds z of the second are all that matters, and one iteration is

    z = unary + Σₖ gains[k, 0] · filters[k](sigmoid(z)) + gains[k, 1] · filters[k](1)

Fields are (B, M, N), and `gains` is (K, M, 2), or (K, 1, 2) if the masks share them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from densefield.filtering.gaussian import GaussianFilter


def gains_of(mixing: Tensor) -> Tensor:
    """Return the (K, 1, 2) gains of two classes' (K, 2, 2) mixing."""
    of_background, of_mask = (mixing[:, 1] - mixing[:, 0]).unbind(1)
    return torch.stack([of_mask - of_background, of_background], dim=1).unsqueeze(1)


def iterate(
    unary: Tensor,
    posteriors: list[Tensor],
    filters: Sequence[GaussianFilter],
    gains: Tensor,
    iterations: int,
    keep: bool,
) -> Tensor:
    """Return the last z. If `keep`, the empty `posteriors` is filled with each sigmoid(z), for `pull_back`."""
    ones = torch.ones_like(unary[:, :1])
    shifted = unary
    for gain, blur in zip(gains, filters, strict=True):
        shifted = torch.addcmul(shifted, gain[:, 1:], blur(ones))
    logits = unary
    for _ in range(iterations):
        posterior = logits.sigmoid()
        if keep:
            posteriors.append(posterior)
        logits = shifted
        for gain, blur in zip(gains, filters, strict=True):
            logits = torch.addcmul(logits, gain[:, :1], blur(posterior))
    return logits


def pull_back(
    cotangent: Tensor, posteriors: Sequence[Tensor], filters: Sequence[GaussianFilter], gains: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients in the unary and in the gains, from the `cotangent` of `iterate`'s result."""
    unary_gradient = cotangent
    gain_gradient = gains.new_zeros(len(gains), cotangent.shape[1], 2)
    for posterior in reversed(posteriors):
        in_posterior = torch.zeros_like(cotangent)
        for gain, gradient, blur in zip(gains, gain_gradient, filters, strict=True):
            filtered = blur(cotangent, adjoint=True)
            gradient[:, 0] += torch.linalg.vecdot(filtered, posterior).sum(0)
            gradient[:, 1] += filtered.sum((0, 2))
            in_posterior.addcmul_(gain[:, :1], filtered)
        cotangent = torch.ops.aten.sigmoid_backward(in_posterior, posterior)
        unary_gradient = unary_gradient + cotangent
    return unary_gradient, gain_gradient.sum_to_size(gains.shape)
