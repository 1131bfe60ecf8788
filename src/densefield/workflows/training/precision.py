"""The number type that the network computes in. Its weights, the CRF and the loss are always float32."""

import torch

from densefield.workflows.training.options import Precision
from densefield.workflows.training.ranks.group import Ranks

DTYPES: dict[Precision, torch.dtype] = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(asked: Precision | None, device: torch.device, ranks: Ranks) -> Precision:
    if device.type != "cuda":
        return asked or "float32"
    with torch.cuda.device(device):
        has_bf16 = all(ranks.gather(torch.cuda.is_bf16_supported(including_emulation=False)))
    if asked == "bf16" and not has_bf16:
        raise ValueError("The precision is bf16, which needs a GPU of compute capability 8.0. Pass --precision fp16.")
    return asked or ("bf16" if has_bf16 else "fp16")
