"""Mean-field inference: the one loop behind every CRF in densefield."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from densefield.filtering import Backend


def mean_field(
    unary: Tensor,
    posterior: Tensor,
    filters: Sequence[Callable[[Tensor], Tensor]],
    mixing: Tensor,
    iterations: int,
    backend: Backend,
) -> Tensor:
    """Repeat z = unary + Σₖ mixing[k] · filters[k](softmax(z)), from softmax(z) = `posterior`.

    `unary`, `posterior` and the result z are (B, C, N); `mixing` is (K, C, C).
    """
    state = posterior
    for remaining in reversed(range(iterations)):
        messages = [blur(state) for blur in filters]
        # Each is dropped as soon as it is spent, so that the next result reuses memory that is already mapped.
        del state
        state = update(unary, mixing, messages, backend, softmax=remaining > 0)
        del messages
    return state


def update(unary: Tensor, mixing: Tensor, messages: Sequence[Tensor], backend: Backend, *, softmax: bool) -> Tensor:
    """unary + Σₖ mixing[k] · messages[k], or its softmax."""
    if backend == "numba" and unary.dtype == torch.float32:
        from densefield.crf.fused_update import FusedUpdate

        return FusedUpdate.apply(softmax, unary, mixing, *messages)
    logits = unary
    for matrix, message in zip(mixing, messages, strict=True):
        logits = torch.baddbmm(logits, matrix.expand(len(unary), -1, -1), message)
    return logits.softmax(1) if softmax else logits
