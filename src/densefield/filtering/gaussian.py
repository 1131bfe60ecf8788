"""The normalised Gaussian filter on tensors, built once and applied many times, and its gradients."""

from dataclasses import dataclass
from typing import Any, Self, get_args

import torch
from torch import Tensor

from densefield.engine.normalization import NormalizedFilter
from densefield.filtering.operator import FeatureOperator, Operator, Tables, scaled
from densefield.options.base import check_choice
from densefield.options.crf import Normalization

# The number of tensors that `GaussianFilter.saved` returns.
SAVED_COUNT = 1 + len(Tables._fields)


@dataclass(frozen=True)
class GaussianFilter(NormalizedFilter[Tensor]):
    """A `NormalizedFilter` that autograd can follow, and that can pass from a forward operation to its backward one."""

    operator: Operator

    def __call__(self, values: Tensor, adjoint: bool = False) -> Tensor:
        if values.requires_grad and torch.is_grad_enabled():
            return _TrackedFilter.apply(values, self, adjoint)
        return super().__call__(values, adjoint)

    def saved(self, like: Tensor, backend: str) -> list[Tensor]:
        """What a backward pass needs, as tensors of one axis: `after`, and then the operator's tables."""
        saved = [like.new_empty(0, dtype=dtype) for dtype in saved_dtypes(like.dtype, backend)]
        if self.after is not None:
            saved[0] = self.after.flatten()
            if self.after is self.valid:  # which other filters share, and an operation's outputs may not
                saved[0] = saved[0].clone()
        if isinstance(self.operator, FeatureOperator):
            saved[1:] = self.operator.tables
        return saved

    @classmethod
    def restore(cls, operator: Operator, normalize: Normalization, masked: bool, after: Tensor, batch: int) -> Self:
        """The filter again, from its operator and the first of its saved tensors."""
        if after.numel() == 0:
            return cls.from_scale(operator, normalize, valid=None, after=None)
        after = after.view(batch, 1, -1)
        valid = None
        if masked:
            valid = (after > 0).to(after.dtype)
        return cls.from_scale(operator, normalize, valid, after)

    def source_gradient(self, source: Tensor, values: Tensor, cotangent: Tensor) -> Tensor:
        """The gradient of ⟨cotangent, self(values)⟩ in what the operator was built from, through the normaliser too."""
        sent = scaled(values, self.before)
        received = scaled(cotangent, self.after)
        if self.normalize != "none":
            assert self.after is not None
            # The normaliser is K applied to one more channel, of ones, and this leads to that channel's cotangent.
            product = self(values).mul_(cotangent).sum(1, keepdim=True)
            if self.normalize == "symmetric":
                product = product + (values * self(cotangent, adjoint=True)).sum(1, keepdim=True)
                product = product * self.after / 2
            sent = torch.cat([sent, scaled(torch.ones_like(product), self.valid)], dim=1)
            received = torch.cat([received, -product * self.after], dim=1)
        return self.operator.source_gradient(source, sent, received)


def saved_dtypes(value_dtype: torch.dtype, backend: str | None) -> list[torch.dtype]:
    """The dtypes of the tensors that `GaussianFilter.saved` returns."""
    weight_dtype = torch.float64 if backend == "exact" else value_dtype
    return [value_dtype, weight_dtype] + [torch.int32] * (SAVED_COUNT - 2)


def check_normalization(normalize: Normalization) -> None:
    check_choice("normalize", normalize, get_args(Normalization))


class _TrackedFilter(torch.autograd.Function):
    """Lets autograd follow a backward pass, for second derivatives."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, blur: GaussianFilter, adjoint: bool) -> Tensor:
        ctx.blur = blur
        ctx.adjoint = adjoint
        return blur(values, adjoint)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return ctx.blur(cotangent, not ctx.adjoint), None, None
