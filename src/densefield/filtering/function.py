"""`gaussian_filter`, and the registered operations behind it."""

from typing import Any

import torch
from torch import Tensor

from densefield.filtering.backends import choose_backend, feature_operator, restore_feature_operator
from densefield.filtering.checks import check_field, check_finite, restore_dtype, working_dtype
from densefield.filtering.gaussian import GaussianFilter, check_normalization, saved_dtypes
from densefield.filtering.operator import Tables
from densefield.filtering.points import Points
from densefield.filtering.registration import (
    refuse_forward_mode,
    refuse_second_derivative,
    register,
    register_gradients,
    saved_and_inputs,
    tensors_of_unknown_length,
)
from densefield.options.crf import Backend, Normalization, check_backend

_INPUTS = "Tensor values, Tensor features, str normalize, str? backend"


def gaussian_filter(
    values: Tensor, features: Tensor, *, normalize: Normalization = "mean", backend: Backend | None = None
) -> Tensor:
    """Filter `values` (B, C, *S) with K(i, j) = exp(−|fᵢ − fⱼ|² / 2) over `features` (B, D, *S).

    The result has the shape and dtype of `values`. Its gradient in `values` is the exact adjoint, and can be
    differentiated again. Its gradient in `features` is the true Gaussian's, evaluated on the lattice: that is
    approximate, so finite differences will not match it, and it has no second derivative.

    Args:
        features: In sigmas, so divide by those first. They include position only if you put it there. Many or widely
            spread features cost time and memory, as each voxel can then have D + 1 vertices to itself.
        normalize: With n = K·1, "mean" gives K(v)/n, "symmetric" K(v/√n)/√n, and "none" K(v). On a lattice "none" is
            only roughly to scale, lower the sparser the points lie, and so are its gradients.
        backend: "numba" (CPU), "triton" (CUDA) and "torch" (any device) are one permutohedral lattice, which
            approximates K. "exact" sums every pair, of at most 262,144 voxels. None picks the fastest for the device.

    >>> values, features = torch.tensor([[[0.0, 2.0, 7.0]]]), torch.tensor([[[0.0, 0.0, 99.0]]])
    >>> gaussian_filter(values, features).round(decimals=3)
    tensor([[[1., 1., 7.]]])
    """
    check_field("values", values)
    check_field("features", features, like=values)
    check_normalization(normalize)
    check_backend(backend)
    refuse_forward_mode(values, features)
    if values.shape[0] == 0:
        return values.clone()
    flat_values = values.flatten(2).to(working_dtype(values))
    flat_features = features.flatten(2).to(working_dtype(values, features))
    filtered, _ = torch.ops.densefield.gaussian_filter(flat_values, flat_features, normalize, backend)
    return restore_dtype(filtered, values.dtype).reshape(values.shape)


def _forward(
    values: Tensor, features: Tensor, normalize: Normalization, backend: Backend | None
) -> tuple[Tensor, list[Tensor]]:
    check_finite("values", values)
    check_finite("features", features)
    backend = choose_backend(backend, values.device)
    operator = feature_operator(Points(features), None, values.dtype, backend)
    blur = GaussianFilter.build(operator, normalize, None, values)
    # Detached, as autograd forbids changing in place an output that is a view.
    return blur(values).detach(), blur.saved(values, backend)


def _fake_forward(values: Tensor, features: Tensor, normalize: str, backend: str | None) -> tuple[Tensor, list[Tensor]]:
    return values.new_empty(values.shape), tensors_of_unknown_length(values, saved_dtypes(values.dtype, backend))


def _backward(
    cotangent: Tensor,
    saved: list[Tensor],
    in_features: bool,
    values: Tensor,
    features: Tensor,
    normalize: Normalization,
    backend: Backend | None,
) -> list[Tensor]:
    """The gradient in the values and, if `in_features`, the one in the features."""
    after, *tables = saved
    backend = choose_backend(backend, values.device)
    operator = restore_feature_operator(Tables(*tables), features.shape[1], backend)
    blur = GaussianFilter.restore(operator, normalize, masked=False, after=after, batch=len(values))
    gradients = [blur(cotangent, adjoint=True)]
    if in_features:
        gradients.append(blur.source_gradient(features, values, cotangent).contiguous())
    return gradients


def _fake_backward(
    cotangent: Tensor, saved: list[Tensor], in_features: bool, values: Tensor, features: Tensor, *settings: Any
) -> list[Tensor]:
    gradients = [values.new_empty(values.shape)]
    if in_features:
        gradients.append(features.new_empty(features.shape))
    return gradients


def _gradients(ctx: Any, cotangent: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if cotangent is None:
        return None, None, None, None
    saved, inputs = saved_and_inputs(ctx)
    in_features = ctx.needs_input_grad[1]
    if not torch.is_grad_enabled():
        gradients = torch.ops.densefield.gaussian_filter_backward(cotangent, saved, in_features, *inputs)
    elif in_features:
        refuse_second_derivative()
    else:  # outside the operation, so that autograd can follow
        gradients = _backward(cotangent, saved, in_features, *inputs)
    feature_gradient = gradients[1] if in_features else None
    return gradients[0], feature_gradient, None, None


def _read_by_backward(values: Tensor, features: Tensor, *settings: Any) -> list[bool]:
    """Only the gradient in the features reads the two tensors."""
    return [features.requires_grad, features.requires_grad]


register("gaussian_filter", f"({_INPUTS}) -> (Tensor, Tensor[])", _forward, _fake_forward)
register(
    "gaussian_filter_backward",
    f"(Tensor cotangent, Tensor[] saved, bool in_features, {_INPUTS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
register_gradients("gaussian_filter", _gradients, _read_by_backward)
