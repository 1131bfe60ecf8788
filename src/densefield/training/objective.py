"""From a batch to its loss."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from densefield.model.model import Model
from densefield.networks.loss import segmentation_loss
from densefield.options.base import Loss
from densefield.training.distributed.group import Ranks
from densefield.training.options import Precision
from densefield.training.patches import IGNORED


class Objective(nn.Module):
    """It is a module because DDP follows only what happens inside one `forward`."""

    def __init__(self, model: Model, loss: Loss, precision: Precision) -> None:
        super().__init__()
        self.model, self._loss, self._precision = model, loss, precision

    def forward(
        self, images: Tensor, classes: Tensor, inside: Tensor, *, with_crf: bool, dropout_seed: int, step: int
    ) -> tuple[Tensor, float]:
        """What to minimise, and the loss without an FL-CRF's auxiliary term."""
        logits, auxiliary = self._unaries(images, dropout_seed)
        outputs = [logits] if auxiliary is None else [logits, auxiliary]
        if not all(math.isfinite(output.detach().sum()) for output in outputs):
            wider = ", or with --precision float32" * (self._precision == "fp16")
            raise ValueError(f"Training diverged at step {step}. Start again with a lower learning rate{wider}.")
        if with_crf:
            outputs[0] = self.model.refine(logits, images, auxiliary, mask=inside)
        loss, *others = (segmentation_loss(output, classes, self._loss, ignore_label=IGNORED) for output in outputs)
        return sum(others, loss), loss.item()

    def _unaries(self, images: Tensor, dropout_seed: int) -> tuple[Tensor, Tensor | None]:
        device = images.device
        # Fabric's precision plugin would round the image that the CRF compares, and cannot clip under a fused Adam.
        mixed = nullcontext() if self._precision == "float32" else torch.autocast(device.type, DTYPES[self._precision])
        with torch.random.fork_rng([device] if device.type == "cuda" else []), mixed:
            # On a CPU, torch.manual_seed would also reseed the caller's GPUs.
            (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(dropout_seed)
            logits, auxiliary = self.model.unaries(images)
        return logits.float(), None if auxiliary is None else auxiliary.float()


DTYPES: dict[Precision, torch.dtype] = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(asked: Precision | None, device: torch.device, ranks: Ranks) -> Precision:
    if device.type != "cuda":
        return asked or "float32"
    with torch.cuda.device(device):
        has_bf16 = all(ranks.gather(torch.cuda.is_bf16_supported(including_emulation=False)))
    if asked == "bf16" and not has_bf16:
        raise ValueError("The precision is bf16, which needs a GPU of compute capability 8.0. Pass --precision fp16.")
    return asked or ("bf16" if has_bf16 else "fp16")
