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
    """Define an operation. `run` gets a tensor as its first argument, and computes without autograd or autocast."""

    def run_without_autograd(first: Tensor, *others: Any) -> Any:
        with torch.no_grad(), torch.autocast(first.device.type, enabled=False):
            return run(first, *others)

    torch.library.define(f"densefield::{name}", schema, tags=_TAGS)
    torch.library.impl(f"densefield::{name}", "default", _untraced(run_without_autograd))
    torch.library.register_fake(f"densefield::{name}", fake)


def register_gradients(name: str, gradients: Callable[..., Any], reads: Callable[..., Sequence[bool]]) -> None:
    """Register the `gradients` of an operation whose inputs start with its tensors, and whose second output is saved.

    `reads(*inputs)` says of each of those tensors whether the backward pass reads its values. Of the others it
    gets only the shape, so they are not kept alive, and the caller may go on to change them.
    """

    def save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, list[Tensor]]) -> None:
        _, saved = output
        tensors = []
        for is_read, tensor in zip(reads(*inputs), inputs, strict=False):
            if is_read or tensor is None:
                tensors.append(tensor)
            else:
                tensors.append(stand_in(tensor))
        ctx.tensor_count = len(tensors)
        ctx.settings = inputs[len(tensors) :]
        ctx.save_for_backward(*tensors, *saved)
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)

    torch.library.register_autograd(f"densefield::{name}", _untraced(gradients), setup_context=_untraced(save))


def stand_in(tensor: Tensor) -> Tensor:
    """Zeros with the tensor's shape, dtype and device, which take no memory."""
    return tensor.new_zeros(()).expand(tensor.shape)


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a function from the compiler, which after a graph break would trace whatever Python an operation runs.

    `torch.library.custom_op` does that too, but always imports the compiler to do so, which takes two seconds.
    """
    hidden: Callable[..., Any] | None = None

    def call(*arguments: Any, **keywords: Any) -> Any:
        nonlocal hidden
        if hidden is None:
            if "torch._dynamo" not in sys.modules:
                return function(*arguments, **keywords)
            hidden = torch.compiler.disable(function)
        return hidden(*arguments, **keywords)

    return call


def tensors_of_unknown_length(like: Tensor, dtypes: Iterable[torch.dtype]) -> list[Tensor]:
    """What a fake implementation returns for the tensors that its operation saves."""
    return [like.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=dtype) for dtype in dtypes]


def saved_and_inputs(ctx: Any) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The operation's second output and its inputs, for the backward pass."""
    tensors = ctx.saved_tensors
    saved = list(tensors[ctx.tensor_count :])
    inputs = (*tensors[: ctx.tensor_count], *ctx.settings)
    return saved, inputs


def refuse_forward_mode(*tensors: Tensor | None) -> None:
    """Refuse dual tensors, for which torch would take the operation's derivative to be zero."""
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("The Gaussian filter and the CRF have no forward-mode derivative: use backward.")


def refuse_second_derivative() -> NoReturn:
    raise RuntimeError("The Gaussian filter has no second derivative in its features or sigmas.")
