"""Registers an operation and its backward pass with `torch.library`.

An operation is opaque to `torch.compile`, so whatever depends on the data, such as a lattice's size or a check
for NaN, happens inside it. What its backward pass needs comes out as tensors of one axis and unknown length.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

# Building a lattice waits for sizes from the device, which a CUDA graph cannot record.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)


def register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """`run` gets a tensor as its first argument, and computes without autograd or autocast."""

    def plainly(first: Tensor, *others: Any) -> Any:
        with torch.no_grad(), torch.autocast(first.device.type, enabled=False):
            return run(first, *others)

    torch.library.define(f"densefield::{name}", schema, tags=_TAGS)
    torch.library.impl(f"densefield::{name}", "default", _untraced(plainly))
    torch.library.register_fake(f"densefield::{name}", fake)


def register_gradients(name: str, gradients: Callable[..., Any], reads: Callable[..., Sequence[bool]]) -> None:
    """For an operation whose inputs start with its tensors, and whose second output is for its backward pass.

    `reads(*inputs)` says of each of those tensors whether the backward pass reads its values. Of the others it
    gets only the shape, so they are not kept alive, and the caller may go on to change them.
    """

    def keep(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, list[Tensor]]) -> None:
        tensors = [
            tensor if read or tensor is None else stand_in(tensor)
            for read, tensor in zip(reads(*inputs), inputs, strict=False)
        ]
        ctx.settings, ctx.tensor_count = inputs[len(tensors) :], len(tensors)
        ctx.save_for_backward(*tensors, *output[1])
        ctx.mark_non_differentiable(*output[1])
        ctx.set_materialize_grads(False)

    torch.library.register_autograd(f"densefield::{name}", _untraced(gradients), setup_context=_untraced(keep))


def stand_in(tensor: Tensor) -> Tensor:
    """Zeros like it, which take no memory."""
    return tensor.new_zeros(()).expand(tensor.shape)


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, the compiler would trace whatever Python the operation runs.

    `torch.library.custom_op` prevents that too, but always imports the compiler to do so, which takes two seconds.
    """

    disabled: list[Callable[..., Any]] = []

    def call(*arguments: Any, **keywords: Any) -> Any:
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*arguments, **keywords)

    return call


def of_unknown_length(like: Tensor, dtypes: Iterable[torch.dtype]) -> list[Tensor]:
    return [like.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=dtype) for dtype in dtypes]


def kept_for_backward(ctx: Any) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The second output, and the inputs."""
    tensors = ctx.saved_tensors
    return list(tensors[ctx.tensor_count :]), (*tensors[: ctx.tensor_count], *ctx.settings)


def refuse_forward_mode(*tensors: Tensor | None) -> None:
    """Torch would take the operation's forward derivative to be zero."""
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("The Gaussian filter and the CRF have no forward-mode derivative: use backward.")


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError("The Gaussian filter has no second derivative in its features or sigmas.")
