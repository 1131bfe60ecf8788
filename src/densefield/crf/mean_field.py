"""Mean-field inference and its backward pass in plain torch, for any device and dtype.

Fields are (B, C, N), and `mixing` is (K, C, C). `fused.py` is the twin for float32 on the CPU.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from densefield.filtering.gaussian import GaussianFilter


def first_posterior(unary: Tensor) -> Tensor:
    return unary.softmax(1)


def iterate(
    unary: Tensor,
    posteriors: list[Tensor],
    filters: Sequence[GaussianFilter],
    mixing: Tensor,
    iterations: int,
    keep: bool,
) -> Tensor:
    """Repeat z = unary + Σₖ mixing[k] · filters[k](softmax(z)), and return z.

    `posteriors` starts with the first softmax(z). If `keep`, it ends with each one, for `pull_back`.
    """
    for remaining in reversed(range(iterations)):
        posterior, logits = posteriors[-1] if keep else posteriors.pop(), unary
        for matrix, blur in zip(mixing, filters, strict=True):
            logits = torch.baddbmm(logits, matrix.expand(len(unary), -1, -1), blur(posterior))
        if remaining:
            posteriors.append(logits.softmax(1))
    return logits


def pull_back(
    cotangent: Tensor,
    posteriors: Sequence[Tensor],
    filters: Sequence[GaussianFilter],
    mixing: Tensor,
    observe: Callable[[Tensor], None] = lambda cotangent: None,
) -> tuple[Tensor, Tensor]:
    """The gradients in the unary and the mixing. `observe` sees that in each iteration's z, the last first."""
    in_unary, in_mixing = cotangent, torch.zeros_like(mixing)
    for posterior in reversed(posteriors):
        observe(cotangent)
        # Mixing classes and filtering commute, so the forward messages need not be kept.
        returned = [blur(cotangent, adjoint=True) for blur in filters]
        in_mixing = in_mixing + torch.stack([torch.einsum("bin,bjn->ij", field, posterior) for field in returned])
        cotangent = through_softmax(torch.stack(list(map(mix, mixing.mT, returned))).sum(0), posterior)
        in_unary = in_unary + cotangent
    return in_unary, in_mixing


def mix(matrix: Tensor, field: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(field), -1, -1), field)


def through_softmax(gradient: Tensor, posterior: Tensor) -> Tensor:
    """A gradient in the posterior, as one in its logits."""
    weighted = gradient * posterior
    return torch.addcmul(weighted, posterior, weighted.sum(1, keepdim=True), value=-1)
