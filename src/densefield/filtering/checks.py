"""Checks on the tensors and options that users hand to the filter and the layer."""

from collections.abc import Mapping

import torch
from torch import Tensor


def check_field(name: str, field: Tensor, *, like: Tensor | None = None) -> None:
    """Require a (B, C, *S) tensor that shares its batch size, grid and device with `like`."""
    if not isinstance(field, Tensor):
        raise TypeError(f"{name} is a {type(field).__name__}, not a tensor: convert it with torch.as_tensor.")
    if field.ndim < 3 or 0 in field.shape:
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


def check_finite(fields: Mapping[str, Tensor | None], parameters: Mapping[str, Tensor | None] | None = None) -> None:
    """Refuse NaN and infinity in floating-point tensors on one device, waiting for it only once."""
    tensors = dict(fields)
    if parameters is not None:
        tensors.update(parameters)
    present = {name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}
    # A sum is one pass with no temporary. It can overflow on finite input, hence the second look.
    sums = torch.stack([field.sum(dtype=working_dtype(field)) for field in present.values()])
    for (name, field), finite in zip(present.items(), sums.isfinite().tolist(), strict=True):
        if finite or field.isfinite().all():
            continue
        if name in fields:
            raise ValueError(f"{name} holds NaN or infinite values; replace them, for example with nan_to_num.")
        raise ValueError(f"{name} hold NaN or infinite values: training has diverged.")


def working_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype to compute in. It is never below float32, as half precision cannot hold sums over many voxels."""
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        return torch.float64
    return torch.float32


def restore_dtype(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast back to the caller's precision, saturating where it would overflow."""
    if result.dtype == dtype:
        return result
    return result.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
