"""Muon (Jordan et al., 2024): momentum whose singular values are evened out, so that every direction learns.

torch's own takes only matrices, and works in bfloat16, which is slow on a CPU that lacks it.
"""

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
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])

    def _update(self, weight: Tensor, gradient: Tensor, rate: float, decay: float) -> None:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        direction = orthogonalized(gradient.lerp(momentum, _MOMENTUM).flatten(1))
        size = _UPDATE_SIZE * max(direction.shape) ** 0.5
        weight.mul_(1 - rate * decay).sub_(direction.view_as(weight), alpha=rate * size)


def orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with its singular vectors kept, and all but its tiny singular values brought near 1.

    A convolution's matrix is many times wider than tall, so the iterations work on its small Gram matrix alone.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T.contiguous()
    matrix = matrix / matrix.norm().clamp(min=1e-20)  # or the squares of a small gradient's squares would vanish
    gram = matrix @ matrix.T
    bound = gram.norm().clamp(min=1e-20)  # on the largest squared singular value
    gram /= bound
    transform = torch.eye(len(gram), dtype=gram.dtype, device=gram.device) * bound.rsqrt()
    for iteration in range(_ITERATIONS):
        factor = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        factor.diagonal().add_(_LINEAR)
        transform = factor @ transform
        if iteration + 1 < _ITERATIONS:
            gram = factor @ gram @ factor
    return transform @ matrix
