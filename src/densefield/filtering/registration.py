"""Registers an operation and its backward pass with `torch.library`.

An operation is opaque to `torch.compile`, so whatever depends on the data, such as a lattice's size or a check
for NaN, happens inside it. What its backward pass needs comes out as tensors of one axis and unknown length.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

# Building a lattice waits for sizes from the device, which a CUDA graph cannot record.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)


def register(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    gradients: Callable[..., Any] | None = None,
) -> None:
    """`run` gets a tensor as its first argument, and computes without autocast.

    With `gradients`, the inputs start with the tensors, and the second output is for the backward pass.
    """

    def without_autocast(first: Tensor, *others: Any) -> Any:
        with torch.autocast(first.device.type, enabled=False):
            return run(first, *others)

    name = f"densefield::{name}"
    torch.library.define(name, schema, tags=_TAGS)
    torch.library.impl(name, "default", _untraced(without_autocast))
    torch.library.register_fake(name, fake)
    if gradients is not None:
        torch.library.register_autograd(name, _untraced(gradients), setup_context=_untraced(_keep_for_backward))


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


def of_unknown_length(like: Tensor, dtypes: Iterable[torch.dtype | None]) -> list[Tensor]:
    return [like.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=dtype) for dtype in dtypes]


def _keep_for_backward(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, list[Tensor]]) -> None:
    tensors = [value for value in inputs if value is None or isinstance(value, Tensor)]
    ctx.settings, ctx.tensor_count = inputs[len(tensors) :], len(tensors)
    ctx.save_for_backward(*tensors, *output[1])
    ctx.mark_non_differentiable(*output[1])
    ctx.set_materialize_grads(False)


def kept_for_backward(ctx: Any) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The second output, and the inputs."""
    tensors = ctx.saved_tensors
    return list(tensors[ctx.tensor_count :]), (*tensors[: ctx.tensor_count], *ctx.settings)


def refuse_second_derivative() -> None:
    raise RuntimeError("The Gaussian filter has no second derivative in its features or sigmas.")
