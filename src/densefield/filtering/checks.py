"""Checks on the tensors and options that users hand to the filter and the layer."""

import math
from typing import TypeVar

import torch
from torch import Tensor

_Optional = TypeVar("_Optional", Tensor, Tensor | None)


def check_field(name: str, field: Tensor, *, like: Tensor | None = None) -> None:
    """Require a (B, C, *S) tensor that shares its batch size, grid and device with `like`."""
    if not isinstance(field, Tensor):
        raise TypeError(f"{name} is a {type(field).__name__}, not a tensor: convert it with torch.as_tensor.")
    if field.ndim < 3 or 0 in field.shape[1:]:
        raise ValueError(
            f"{name} has shape {tuple(field.shape)}; expected (batch, channels, *space) with no empty axis."
        )
    if like is None:
        if not field.is_floating_point():
            raise ValueError(f"{name} has dtype {field.dtype}; expected a floating-point tensor.")
        return
    if (field.shape[0], field.shape[2:]) != (like.shape[0], like.shape[2:]):
        expected = ", ".join(map(str, (like.shape[0], "channels", *like.shape[2:])))
        raise ValueError(f"{name} has shape {tuple(field.shape)}; expected ({expected}), channels first.")
    if field.device != like.device:
        raise ValueError(f"{name} is on {field.device}; move it to {like.device}, beside the other input.")


def check_finite(name: str, field: Tensor) -> None:
    if not _has_finite_sum(field) and not field.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values; replace them, for example with nan_to_num.")


def as_finite(field: _Optional, infinity: float = 0.0) -> _Optional:
    """Replace NaN by zero, and ±inf by ±`infinity`. On a CPU, a field that has neither is returned itself.

    To find that out on another device would be to wait for it.
    """
    if field is None or (field.is_cpu and _has_finite_sum(field)):
        return field
    return field.nan_to_num(0.0, infinity, -infinity)


def _has_finite_sum(field: Tensor) -> bool:
    """A sum is one pass with no temporary. It can overflow on finite input, so only True is certain."""
    return math.isfinite(field.sum())


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype to compute in. It is never below float32, as half precision cannot hold sums over many voxels."""
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        return torch.float64
    return torch.float32


def restore_dtype(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast back to the caller's precision, saturating where a finite value would overflow."""
    if result.dtype == dtype:
        return result
    saturated = result.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return saturated.where(result.isfinite(), result).to(dtype)
