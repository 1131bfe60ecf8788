"""The precision in which a network computes."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from densefield.options.base import Precision

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_lock = threading.Lock()
_earlier_settings: list[str] = []  # one for each block that is running without TF32


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bfloat16. Without them it is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.backends.mkldnn.enabled) and torch.cpu._is_avx512_bf16_supported()


def fastest_precision(device: torch.device) -> Precision:
    if has_bf16(device):
        return "bf16"
    if device.type == "cuda":
        return "fp16"
    return "float32"


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    """The context for a network's forward pass. A CRF must run outside it, or its image would be rounded."""
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, _HALF_DTYPES[precision])


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keep cuDNN from rounding float32 convolutions to 10 bits, as it does by default.

    The setting is the process's, so it is put back when the last of any overlapping blocks ends.
    """
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with _lock:
        _earlier_settings.append(convolutions.fp32_precision)
        convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _lock:
            convolutions.fp32_precision = _earlier_settings.pop()
