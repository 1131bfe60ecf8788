"""The normalised Gaussian filter, built once and applied many times."""

from typing import Literal, Self, get_args

import torch
from torch import Tensor

from densefield.filtering.backends import Backend, choose_backend, feature_operator, grid_operator
from densefield.filtering.checks import check_choice, check_field, restore_dtype, working_dtype
from densefield.filtering.operator import Operator, apply_operator, scaled

Normalization = Literal["mean", "symmetric", "none"]


def check_normalization(normalize: Normalization) -> None:
    check_choice("normalize", normalize, get_args(Normalization))


class GaussianFilter:
    """Filters (B, C, N) values of the size, dtype and device of `like`.

    Points outside `mask`, (B, 1, N), send nothing and receive zero.
    """

    def __init__(
        self, operator: Operator, source: Tensor, like: Tensor, mask: Tensor | None, normalize: Normalization
    ) -> None:
        self._operator, self._source = operator, source
        self.mask, self.normalize = mask, normalize
        valid = None if mask is None else mask.to(like.dtype)
        self._before = self._after = valid
        if normalize == "none":
            return
        total = self(like.new_ones(like.shape[0], 1, like.shape[2]))
        if valid is not None:
            total = total + (1 - valid)
        if normalize == "mean":
            self._after = scaled(total.reciprocal(), valid)
        else:
            self._before = self._after = scaled(total.rsqrt(), valid)

    @classmethod
    def over_features(
        cls,
        features: Tensor,
        like: Tensor,
        mask: Tensor | None,
        normalize: Normalization,
        backend: Backend,
        *,
        fixed: int = 0,
    ) -> Self:
        """The Gaussian over (B, D, N) features that are already divided by their sigmas.

        The first `fixed` features get no gradient, which spares two filter passes each.
        """
        operator = feature_operator(features.detach(), mask, like.dtype, backend)
        return cls(operator, features[:, fixed:], like, mask, normalize)

    @classmethod
    def over_grid(
        cls,
        shape: tuple[int, ...],
        steps: Tensor,
        like: Tensor,
        mask: Tensor | None,
        normalize: Normalization,
        backend: Backend,
    ) -> Self:
        """The Gaussian over position alone. `steps` is a voxel's size in sigmas along each axis."""
        return cls(grid_operator(shape, steps, backend), steps, like, mask, normalize)

    @property
    def sender_scale(self) -> Tensor | None:
        """(B, 1, N): what the values are multiplied by before they are summed, if anything."""
        return self._before

    def __call__(self, values: Tensor) -> Tensor:
        return apply_operator(self._operator, self._source, values, self._before, self._after)


def gaussian_filter(
    values: Tensor, features: Tensor, *, normalize: Normalization = "mean", backend: Backend | None = None
) -> Tensor:
    """Filter `values` (B, C, *S) with K(i, j) = exp(−|fᵢ − fⱼ|² / 2) over `features` (B, D, *S).

    The features are already divided by their sigmas, and include position only if you put it there.
    With n = K·1, `normalize` gives K(v)/n ("mean"), K(v/√n)/√n ("symmetric") or K(v) ("none").
    The result has the shape and dtype of `values` and is differentiable in both inputs.

    >>> values, features = torch.tensor([[[0.0, 2.0, 7.0]]]), torch.tensor([[[0.0, 0.0, 99.0]]])
    >>> gaussian_filter(values, features).round(decimals=3)
    tensor([[[1., 1., 7.]]])
    """
    check_field("values", values)
    check_field("features", features, like=values)
    check_normalization(normalize)
    backend = choose_backend(backend, values.device)
    with torch.autocast(values.device.type, enabled=False):
        flat_values = values.flatten(2).to(working_dtype(values))
        flat_features = features.flatten(2).to(working_dtype(values, features))
        blur = GaussianFilter.over_features(flat_features, flat_values, None, normalize, backend)
        return restore_dtype(blur(flat_values), values.dtype).reshape(values.shape)
