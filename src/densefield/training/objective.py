"""The loss of a training batch, and the precision in which the network computes it."""

import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from densefield.model.model import Model
from densefield.networks.loss import segmentation_loss
from densefield.options.base import Loss
from densefield.training.distributed.group import Ranks
from densefield.training.options import Precision
from densefield.training.patches import IGNORED

SEEDING_LOCK = threading.Lock()
"""Held while torch's generator is reseeded. It belongs to the process, so runs in two threads must take turns."""

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Objective(nn.Module):
    """Computes the loss of a batch. It is a module because DDP follows only what happens inside one `forward`."""

    def __init__(self, model: Model, loss: Loss, precision: Precision) -> None:
        super().__init__()
        self.model = model
        self._loss = loss
        self._precision = precision

    def forward(
        self, images: Tensor, classes: Tensor, inside: Tensor, *, with_crf: bool, dropout_seed: int, step: int
    ) -> tuple[Tensor, float]:
        """Return the loss to minimise, and the loss to report, which lacks an FL-CRF's auxiliary term."""
        logits, auxiliary = self._unaries(images, dropout_seed)
        for output in (logits, auxiliary):
            if output is not None and not math.isfinite(output.detach().sum()):
                raise divergence_error(step, self._precision)
        if with_crf:
            logits = self.model.refine(logits, images, auxiliary, mask=inside)
        loss = segmentation_loss(logits, classes, self._loss, ignore_label=IGNORED)
        if auxiliary is None:
            return loss, loss.item()
        auxiliary_loss = segmentation_loss(auxiliary, classes, self._loss, ignore_label=IGNORED)
        return loss + auxiliary_loss, loss.item()

    def _unaries(self, images: Tensor, dropout_seed: int) -> tuple[Tensor, Tensor | None]:
        """The network's logits and any auxiliary ones, in float32 whatever it computes in."""
        with _seeded(dropout_seed, images.device), self._autocast(images.device):
            logits, auxiliary = self.model.unaries(images)
        if auxiliary is None:
            return logits.float(), None
        return logits.float(), auxiliary.float()

    def _autocast(self, device: torch.device) -> AbstractContextManager[object]:
        """Only the network runs under it, or the image that the CRF compares would be rounded."""
        if self._precision == "float32":
            return nullcontext()
        return torch.autocast(device.type, _HALF_DTYPES[self._precision])


def choose_precision(asked: Precision | None, device: torch.device, ranks: Ranks) -> Precision:
    """The precision that was asked for, or else mixed precision on a CUDA GPU and float32 elsewhere."""
    if device.type != "cuda":
        return asked or "float32"
    with torch.cuda.device(device):
        has_bf16 = all(ranks.gather(torch.cuda.is_bf16_supported(including_emulation=False)))
    if has_bf16:
        return asked or "bf16"
    if asked == "bf16":
        raise ValueError("The precision is bf16, which needs a GPU of compute capability 8.0. Pass --precision fp16.")
    return asked or "fp16"


def divergence_error(step: int, precision: Precision) -> ValueError:
    advice = "Start again with a lower learning rate"
    if precision == "fp16":
        advice += ", or with --precision float32"
    return ValueError(f"Training diverged at step {step}. {advice}.")


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the device's generator for the block, and leave the caller's as it was."""
    gpus = [device] if device.type == "cuda" else []
    with SEEDING_LOCK, torch.random.fork_rng(gpus):
        # torch.manual_seed would also reseed the caller's other GPUs.
        if device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        elif device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        yield
