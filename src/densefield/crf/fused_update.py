"""The mean-field update in one pass over memory, for float32 on the CPU.

It also keeps torch's own threads out of the loop: after each torch operation they spin for a while,
and take a core from the kernel that follows.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from densefield.filtering.numba.runtime import aligned_empty, as_array, in_parallel, inlined, kernel, split
from densefield.filtering.numba.vectors import (
    floor,
    lanes,
    load,
    load_clipped,
    power_of_two,
    store,
    store_first,
    where_less,
    zeros,
)

_WIDTH = 64
_LANES = lanes(_WIDTH)
# Each class is a stream of its own in memory. Reading long strips of each keeps the prefetcher ahead.
_STRIP = 16 * _WIDTH
_LN_2 = math.log(2)
# Smaller probabilities become zero: times a weight they would be denormal, which is many times slower.
_LOWEST_EXPONENT = -50.0


class FusedUpdate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, softmax: bool, unary: Tensor, mixing: Tensor, *messages: Tensor) -> Tensor:
        base, matrices = as_array(unary), as_array(mixing)
        # Numba cannot type an empty tuple. With no matrices, the stand-in is never read.
        arrays = tuple(map(as_array, messages)) or (base, base)
        batch, classes, points = base.shape
        result = aligned_empty(base.shape, base.dtype)
        diagonal = not (matrices * (1 - np.eye(classes))).any()

        def run(strips: range) -> None:
            scratch = aligned_empty((classes, _STRIP), base.dtype)
            _update(base, matrices, diagonal, arrays, softmax, strips.start, strips.stop, scratch, result)

        in_parallel(run, split(batch * -(-points // _STRIP), classes * _STRIP))
        output = torch.from_numpy(result)
        ctx.save_for_backward(output if softmax else None, mixing, *messages)
        return output

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        posterior, mixing, *messages = ctx.saved_tensors
        with torch.autocast("cpu", enabled=False):
            if posterior is not None:
                weighted = cotangent * posterior
                cotangent = torch.addcmul(weighted, posterior, weighted.sum(1, keepdim=True), value=-1)
            in_messages = [torch.bmm(matrix.T.expand(len(cotangent), -1, -1), cotangent) for matrix in mixing]
            in_mixing = None
            if ctx.needs_input_grad[2] and messages:
                in_mixing = torch.stack([torch.bmm(cotangent, message.mT).sum(0) for message in messages])
        return None, cotangent, in_mixing, *in_messages


@inlined
def _exp(exponent: Any) -> Any:
    """eˣ for x ≤ 0, to float32 rounding: a power of two times a short series for what is left."""
    clipped = where_less(exponent, _LOWEST_EXPONENT, _LOWEST_EXPONENT, exponent)
    power = floor(clipped * (1 / _LN_2) + 0.5)
    rest = clipped - power * _LN_2
    tail = 1 / 24 + rest * (1 / 120 + rest * (1 / 720))
    series = 1 + rest * (1 + rest * (1 / 2 + rest * (1 / 6 + rest * tail)))
    return where_less(exponent, _LOWEST_EXPONENT, 0, series * power_of_two(power))


@inlined
def _softmax(scratch: np.ndarray, column: int) -> None:
    """Turn one vector of points' logits into probabilities, in place."""
    largest, total = load(scratch, column, _LANES), zeros(scratch, _LANES)
    for place in range(column, scratch.size, _STRIP):
        logit = load(scratch, place, _LANES)
        largest = where_less(largest, logit, logit, largest)
    for place in range(column, scratch.size, _STRIP):
        odds = _exp(load(scratch, place, _LANES) - largest)
        store(scratch, place, odds)
        total = total + odds
    share = 1 / total
    for place in range(column, scratch.size, _STRIP):
        store(scratch, place, load(scratch, place, _LANES) * share)


@kernel
def _update(
    unary: np.ndarray,
    mixing: np.ndarray,
    diagonal: bool,
    messages: tuple[np.ndarray, ...],
    softmax: bool,
    start: int,
    stop: int,
    scratch: np.ndarray,
    result: np.ndarray,
) -> None:
    _, classes, points = unary.shape
    strips_per_item = (points + _STRIP - 1) // _STRIP
    for strip in range(start, stop):
        item, first = strip // strips_per_item, strip % strips_per_item * _STRIP
        offset, length = item * classes * points + first, min(_STRIP, points - first)
        for label in range(classes):
            lowest, highest = (label, label + 1) if diagonal else (0, classes)
            for column in range(0, length, _WIDTH):
                logit = load_clipped(unary, offset + label * points + column, _LANES)
                for index in range(len(mixing)):
                    message = messages[index]
                    for sender in range(lowest, highest):
                        received = load_clipped(message, offset + sender * points + column, _LANES)
                        logit = logit + received * mixing[index, label, sender]
                store(scratch, label * _STRIP + column, logit)
        if softmax:
            for column in range(0, length, _WIDTH):
                _softmax(scratch, column)
        for label in range(classes):
            for column in range(0, length, _WIDTH):
                value = load(scratch, label * _STRIP + column, _LANES)
                store_first(result, offset + label * points + column, value, length - column)
