"""Muon (Jordan et al., 2024): momentum whose singular values are evened out, so that every direction learns.

torch's own takes only matrices, and works in bfloat16, which is slow on a CPU that lacks it.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_ITERATIONS = 3
# Of the odd polynomial that each Newton-Schulz iteration applies to the singular values.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
# The root mean square of an update, in learning rates. With it, Muon and Adam can share one rate.
_UPDATE_SIZE = 0.67


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                self._update(weights, group["lr"], group["weight_decay"])

    def _update(self, weights: list[Any], rate: float, decay: float) -> None:
        """Each operation takes all the weights at once, as on a GPU a launch costs more than its arithmetic."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        looking_ahead = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
        directions = orthogonalized([gradient.flatten(1) for gradient in looking_ahead])
        sizes = [rate * _UPDATE_SIZE * max(direction.shape) ** 0.5 for direction in directions]
        updates = [direction.reshape_as(weight) for direction, weight in zip(directions, weights, strict=True)]
        torch._foreach_mul_(updates, sizes)
        torch._foreach_mul_(weights, 1 - rate * decay)
        torch._foreach_sub_(weights, updates)


def orthogonalized(matrices: list[Tensor]) -> list[Tensor]:
    """Each matrix with its singular vectors kept, and all but its tiny singular values brought near 1.

    A convolution's matrix is many times wider than tall, so the iterations work on its small Gram matrix alone.
    """
    norms = torch._foreach_clamp_min(torch._foreach_norm(matrices), 1e-20)
    # Or the squares of a small gradient's squares would vanish.
    results = list(torch._foreach_div(matrices, norms))
    by_side = defaultdict(list)
    for index, matrix in enumerate(results):
        by_side[min(matrix.shape)].append(index)
    for side, indices in by_side.items():
        grams = []
        for index in indices:
            matrix = results[index]
            if len(matrix) == side:
                grams.append(matrix @ matrix.T)
            else:
                grams.append(matrix.T @ matrix)
        for index, transform in zip(indices, _inverse_roots(torch.stack(grams)), strict=True):
            matrix = results[index]
            if len(matrix) == side:
                results[index] = transform @ matrix
            else:
                results[index] = matrix @ transform.T
    return results


def _inverse_roots(grams: Tensor) -> Tensor:
    """Roughly the inverse square root of each Gram matrix of a stack, by Newton-Schulz iterations."""
    # On the largest squared singular value.
    bounds = torch.linalg.matrix_norm(grams, keepdim=True).clamp(min=1e-20)
    grams = grams / bounds
    transforms = torch.eye(grams.shape[1], dtype=grams.dtype, device=grams.device) * bounds.rsqrt()
    for iteration in range(_ITERATIONS):
        factors = torch.baddbmm(grams, grams, grams, beta=_CUBIC, alpha=_QUINTIC)
        factors.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        transforms = factors @ transforms
        if iteration + 1 < _ITERATIONS:
            grams = factors @ grams @ factors
    return transforms
