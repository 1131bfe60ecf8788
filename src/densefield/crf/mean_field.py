"""Mean-field inference and its backward pass in plain torch, for any device and dtype.

Fields are (B, C, N), and `mixing` is (K, C, C). `cpu.py` is the faster twin for float32 on the CPU.
"""

from collections.abc import Sequence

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
    for iteration in range(iterations):
        posterior = posteriors[-1]
        if not keep:
            posteriors.clear()
        logits = unary
        for matrix, blur in zip(mixing, filters, strict=True):
            logits = torch.baddbmm(logits, matrix.expand(len(unary), -1, -1), blur(posterior))
        if iteration < iterations - 1:
            posteriors.append(logits.softmax(1))
    return logits


def pull_back(
    cotangent: Tensor,
    posteriors: Sequence[Tensor],
    filters: Sequence[GaussianFilter],
    mixing: Tensor,
    cotangents: list[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients in the unary and in the mixing, from the `cotangent` of `iterate`'s result.

    A list given as `cotangents` is filled with the gradient in each iteration's z, in the order of `posteriors`.
    """
    unary_gradient = cotangent
    mixing_gradient = torch.zeros_like(mixing)
    for posterior in reversed(posteriors):
        if cotangents is not None:
            cotangents.insert(0, cotangent)
        # Mixing classes and filtering commute, so the forward messages need not be kept.
        filtered = [blur(cotangent, adjoint=True) for blur in filters]
        products = [torch.einsum("bin,bjn->ij", field, posterior) for field in filtered]
        mixing_gradient = mixing_gradient + torch.stack(products)
        cotangent = through_softmax(_mix_and_sum(mixing.mT, filtered), posterior)
        unary_gradient = unary_gradient + cotangent
    return unary_gradient, mixing_gradient


def mix(matrix: Tensor, field: Tensor) -> Tensor:
    """Multiply each point's classes by a (C, C) matrix."""
    return torch.bmm(matrix.expand(len(field), -1, -1), field)


def through_softmax(gradient: Tensor, posterior: Tensor) -> Tensor:
    """Turn a gradient in the posterior into one in its logits."""
    weighted = gradient * posterior
    return torch.addcmul(weighted, posterior, weighted.sum(1, keepdim=True), value=-1)


def _mix_and_sum(matrices: Tensor, fields: Sequence[Tensor]) -> Tensor:
    return torch.stack([mix(matrix, field) for matrix, field in zip(matrices, fields, strict=True)]).sum(0)
