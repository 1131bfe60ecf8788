"""What every back end provides: a matrix K of Gaussian weights between points, and its derivatives."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

# In sigmas. Beyond it, the two terms of the feature gradient cancel in too many of their digits.
_WIDEST_IN_FLOAT32 = 100


class Operator(ABC):
    """Multiplies (B, C, N) values by K. Nothing here is tracked by autograd: see `apply_operator`."""

    @abstractmethod
    def multiply(
        self, values: Tensor, before: Tensor | None = None, after: Tensor | None = None, adjoint: bool = False
    ) -> Tensor:
        """`after · K(before · values)`, with Kᵀ if `adjoint`. The scales are (B, 1, N)."""

    @abstractmethod
    def source_gradient(self, source: Tensor, values: Tensor, cotangent: Tensor) -> Tensor:
        """The gradient of ⟨cotangent, K(values)⟩ in the tensor that K was built from."""


class FeatureOperator(Operator):
    """K(i, j) = exp(−|fᵢ − fⱼ|² / 2) for (B, D, N) features, or an approximation of it."""

    def source_gradient(self, source: Tensor, values: Tensor, cotangent: Tensor) -> Tensor:
        # A lattice's output jumps as features move, so its own derivative is useless. The Gaussian's,
        # ∂K(i, j)/∂fᵢ = K(i, j)·(fⱼ − fᵢ), is more passes of the same filter. Each feature's stands alone,
        # so `source` may hold only some of them.
        centred = source - source.mean(2, keepdim=True)  # limits cancellation
        if centred.abs().max() > _WIDEST_IN_FLOAT32 and source.device.type != "mps":
            values, cotangent = values.double(), cotangent.double()
        centred = centred.to(values.dtype)
        gradient = torch.zeros_like(centred)
        for sent, received, adjoint in ((values, cotangent, False), (cotangent, values, True)):
            plain = self.multiply(sent, adjoint=adjoint)
            for axis, feature in enumerate(centred.split(1, dim=1)):
                weighted = self.multiply(sent, before=feature, adjoint=adjoint)
                gradient[:, axis] += (received * (weighted - feature * plain)).sum(1)
        return gradient.to(source.dtype)


def scaled(values: Tensor, scale: Tensor | None) -> Tensor:
    return values if scale is None else values * scale


def apply_operator(
    operator: Operator, source: Tensor, values: Tensor, before: Tensor | None, after: Tensor | None
) -> Tensor:
    """`operator.multiply`, differentiable in the values, the scales and the operator's source."""
    if source.requires_grad:
        # The scales then depend on the source too, so they cannot hide inside the kernels.
        return scaled(_Multiply.apply(scaled(values, before), source, operator, None, None, False), after)
    return _Multiply.apply(values, None, operator, before, after, False)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        source: Tensor | None,
        operator: Operator,
        before: Tensor | None,
        after: Tensor | None,
        adjoint: bool,
    ) -> Tensor:
        ctx.transposed = (operator, after, before, not adjoint)
        ctx.save_for_backward(None if source is None else values, source)
        return operator.multiply(values.detach(), before, after, adjoint)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        values, source = ctx.saved_tensors
        in_values = in_source = None
        if source is not None:
            if torch.is_grad_enabled():
                raise RuntimeError("The Gaussian filter has no second derivative in its features or sigmas.")
            in_source = ctx.transposed[0].source_gradient(source, values, cotangent)
        if ctx.needs_input_grad[0]:
            in_values = _Multiply.apply(cotangent, None, *ctx.transposed)
        return in_values, in_source, None, None, None, None
