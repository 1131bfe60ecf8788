"""What the kernels share: where they run, how they are compiled, and how their inputs are divided among programs.

Sizes and indices are int32. An offset that multiplies two of them is int64, as a field may exceed 2³¹ elements.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

# Short of 2³¹, so that the padding of a last tile does not overflow either.
MAX_INDEX = 2**31 - 2**16
# Channels that share one read of a lattice's tables.
CHANNELS = tl.constexpr(4)

# Triton chooses between compiling and interpreting as each kernel is defined.
_INTERPRETED = triton.knobs.runtime.interpret


def check_device(device: torch.device) -> None:
    if device.type != "cuda" and not _INTERPRETED:
        raise ValueError(
            f"The triton back end runs on CUDA devices, but the input is on {device}: leave backend as None. "
            "To test its kernels on a CPU, set TRITON_INTERPRET=1 before starting Python."
        )


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but compiled once for all sizes, and not again for those that are 1 or a multiple of 16."""
    sizes = [name for name, kind in inspect.get_annotations(function).items() if kind is tl.int32]
    return triton.jit(function, do_not_specialize=sizes)


def upload(table: np.ndarray, device: torch.device) -> Tensor:
    # CUDA has read pageable memory by the time the call returns, so there is no need to wait for the stream.
    return torch.from_numpy(table).to(device, non_blocking=True)


def promote(values: Tensor, before: Tensor | None, after: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Make values and their scales contiguous, in the dtype of their product."""
    dtype = values.dtype
    for scale in (before, after):
        if scale is not None:
            dtype = torch.promote_types(dtype, scale.dtype)
    if before is not None:
        before = before.to(dtype).contiguous()
    if after is not None:
        after = after.to(dtype).contiguous()
    return values.to(dtype).contiguous(), before, after


def count_tiles(groups: int, channels: int, length: int, width: int) -> tuple[int]:
    """The launch grid for a (groups, channels, length) field. It has one axis, as only the first has no small limit."""
    # Not `triton.cdiv`, which takes microseconds on the host.
    channel_tiles = (channels + CHANNELS.value - 1) // CHANNELS.value
    length_tiles = (length + width - 1) // width
    return (groups * channel_tiles * length_tiles,)


@triton.jit
def program_tile(channels: tl.int32, length: tl.int32, WIDTH: tl.constexpr) -> tuple:
    """This program's group and CHANNELS channels, as int64, and its WIDTH indices. The last two may overrun."""
    channel_tiles = (channels + CHANNELS - 1) // CHANNELS
    length_tiles = (length + WIDTH - 1) // WIDTH
    # Channels vary fastest, so programs that read the same tables run together and find them in the cache.
    program = tl.program_id(0)
    channel = program % channel_tiles * CHANNELS + tl.arange(0, CHANNELS)
    index = program // channel_tiles % length_tiles * WIDTH + tl.arange(0, WIDTH)
    group = program // channel_tiles // length_tiles
    return group.to(tl.int64), channel.to(tl.int64), index
