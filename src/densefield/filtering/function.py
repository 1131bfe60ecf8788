"""`gaussian_filter`, and the registered operations behind it."""

from typing import Any

import torch
from torch import Tensor

from densefield.filtering.backends import Backend, choose_backend, feature_operator, restore_lattice
from densefield.filtering.checks import check_field, check_finite, restore_dtype, working_dtype
from densefield.filtering.gaussian import SAVED_DTYPES, GaussianFilter, Normalization, check_normalization
from densefield.filtering.operator import Tables
from densefield.filtering.points import Points
from densefield.filtering.registration import (
    kept_for_backward,
    of_unknown_length,
    refuse_second_derivative,
    register,
)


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
    filtered, _ = torch.ops.densefield.gaussian_filter(
        values.flatten(2).to(working_dtype(values)),
        features.flatten(2).to(working_dtype(values, features)),
        normalize,
        choose_backend(backend, values.device),
    )
    return restore_dtype(filtered, values.dtype).reshape(values.shape)


def _forward(
    values: Tensor, features: Tensor, normalize: Normalization, backend: Backend
) -> tuple[Tensor, list[Tensor]]:
    check_finite({"values": values, "features": features})
    operator = feature_operator(Points(features), None, values.dtype, backend)
    blur = GaussianFilter.build(operator, normalize, None, values)
    return blur(values), blur.saved(values)


def _fake_forward(values: Tensor, *_: Any) -> tuple[Tensor, list[Tensor]]:
    return values.new_empty(values.shape), of_unknown_length(values, SAVED_DTYPES)


def _backward(
    cotangent: Tensor,
    saved: list[Tensor],
    values: Tensor,
    features: Tensor,
    normalize: Normalization,
    backend: Backend,
    in_features: bool,
) -> list[Tensor]:
    if backend == "exact":  # which has no lattice to save
        operator = feature_operator(Points(features.detach()), None, values.dtype, backend)
    else:
        operator = restore_lattice(Tables(*saved[1:]), features.shape[1], backend)
    blur = GaussianFilter.restore(operator, normalize, None, saved, len(values))
    gradients = [blur(cotangent, adjoint=True)]
    if in_features:
        gradients.append(blur.source_gradient(features, values, cotangent).contiguous())
    return gradients


def _fake_backward(cotangent: Tensor, saved: list[Tensor], values: Tensor, features: Tensor, *rest: Any) -> Any:
    return [field.new_empty(field.shape) for field in (values, features)[: 2 if rest[-1] else 1]]


def _gradients(ctx: Any, cotangent: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if cotangent is None:
        return (None,) * 4
    saved, inputs = kept_for_backward(ctx)
    in_features = ctx.needs_input_grad[1]
    if torch.is_grad_enabled() and in_features:
        refuse_second_derivative()
    backward: Any = _backward if torch.is_grad_enabled() else torch.ops.densefield.gaussian_filter_backward
    return (*backward(cotangent, saved, *inputs, in_features), None, None, None)[:4]


_INPUTS = "Tensor values, Tensor features, str normalize, str backend"
register("gaussian_filter", f"({_INPUTS}) -> (Tensor, Tensor[])", _forward, _fake_forward, _gradients)
register(
    "gaussian_filter_backward",
    f"(Tensor cotangent, Tensor[] saved, {_INPUTS}, bool in_features) -> Tensor[]",
    _backward,
    _fake_backward,
)
