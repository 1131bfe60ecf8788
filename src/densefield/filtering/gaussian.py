"""The normalised Gaussian filter, built once and applied many times."""

from dataclasses import dataclass
from typing import Any, Self, get_args

import torch
from torch import Tensor

from densefield.filtering.operator import FeatureOperator, Operator, Tables, scaled
from densefield.options.base import check_choice
from densefield.options.crf import Normalization

SAVED_COUNT = 1 + len(Tables._fields)


def saved_dtypes(values: torch.dtype, backend: str | None) -> list[torch.dtype]:
    """Those of `GaussianFilter.saved`."""
    return [values, torch.float64 if backend == "exact" else values, *[torch.int32] * (SAVED_COUNT - 2)]


def check_normalization(normalize: Normalization) -> None:
    check_choice("normalize", normalize, get_args(Normalization))


@dataclass(frozen=True)
class GaussianFilter:
    """Takes (B, C, N) values to `after · K(before · values)`.

    Points where `valid`, (B, 1, N), is 0 and not 1 send nothing and receive zero.
    """

    operator: Operator
    normalize: Normalization
    valid: Tensor | None
    after: Tensor | None

    @classmethod
    def build(cls, operator: Operator, normalize: Normalization, valid: Tensor | None, like: Tensor) -> Self:
        """A filter for values with the batch size, points, dtype and device of `like`."""
        if normalize == "none":
            return cls(operator, normalize, valid, valid)
        total = operator.row_sums(valid, like)
        if valid is not None:
            total = torch.where(valid > 0, total, torch.inf)
        return cls(operator, normalize, valid, total.reciprocal_() if normalize == "mean" else total.rsqrt_())

    def saved(self, like: Tensor, backend: str) -> list[Tensor]:
        """What a backward pass needs, as tensors of one axis: `after`, and then the operator's tables."""
        saved = [like.new_empty(0, dtype=dtype) for dtype in saved_dtypes(like.dtype, backend)]
        if self.after is not None:
            saved[0] = self.after.flatten().clone() if self.after is self.valid else self.after.flatten()
        if isinstance(self.operator, FeatureOperator):
            saved[1:] = self.operator.tables
        return saved

    @classmethod
    def restore(cls, operator: Operator, normalize: Normalization, masked: bool, after: Tensor, batch: int) -> Self:
        if after.numel() == 0:
            return cls(operator, normalize, None, None)
        after = after.view(batch, 1, -1)
        return cls(operator, normalize, (after > 0).to(after.dtype) if masked else None, after)

    @property
    def before(self) -> Tensor | None:
        return self.after if self.normalize == "symmetric" else self.valid

    def scales(self, adjoint: bool) -> tuple[Tensor | None, Tensor | None]:
        """What a point's value is multiplied by as it is sent, and its sum as it is received."""
        return (self.after, self.before) if adjoint else (self.before, self.after)

    def __call__(self, values: Tensor, adjoint: bool = False) -> Tensor:
        if values.requires_grad and torch.is_grad_enabled():
            return _Tracked.apply(values, self, adjoint)
        return self.operator.multiply(values, *self.scales(adjoint), adjoint)

    def source_gradient(self, source: Tensor, values: Tensor, cotangent: Tensor) -> Tensor:
        """The gradient of ⟨cotangent, self(values)⟩ in what the operator was built from, through the normaliser too."""
        sent, received = scaled(values, self.before), scaled(cotangent, self.after)
        if self.normalize != "none":
            assert self.after is not None
            # The normaliser is K applied to one more channel, of ones, and this is that channel's cotangent.
            pull = (cotangent * self(values)).sum(1, keepdim=True)
            if self.normalize == "symmetric":
                pull = (pull + (values * self(cotangent, adjoint=True)).sum(1, keepdim=True)) * self.after / 2
            sent = torch.cat([sent, scaled(torch.ones_like(pull), self.valid)], dim=1)
            received = torch.cat([received, -pull * self.after], dim=1)
        return self.operator.source_gradient(source, sent, received)


class _Tracked(torch.autograd.Function):
    """Lets autograd follow a backward pass, for second derivatives."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, blur: GaussianFilter, adjoint: bool) -> Tensor:
        ctx.blur, ctx.adjoint = blur, adjoint
        return blur(values, adjoint)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return ctx.blur(cotangent, not ctx.adjoint), None, None
