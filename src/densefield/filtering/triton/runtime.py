"""What the kernels share: where they can run, how they are compiled, and how their inputs reach them.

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


def promoted(values: Tensor, before: Tensor | None, after: Tensor | None) -> tuple[Tensor, Any, Any]:
    """Values and their scales, contiguous and in the dtype of their product."""
    dtype = values.dtype
    for scale in (before, after):
        dtype = dtype if scale is None else torch.promote_types(dtype, scale.dtype)
    before, after = (None if scale is None else scale.to(dtype).contiguous() for scale in (before, after))
    return values.to(dtype).contiguous(), before, after
