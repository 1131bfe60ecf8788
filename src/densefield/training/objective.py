"""The loss of a training batch, and the precision in which the network computes it."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from densefield.model.model import Model
from densefield.networks.loss import segmentation_loss
from densefield.networks.precision import autocast, fastest_precision
from densefield.options.base import Loss, Precision
from densefield.training.deep_supervision import DeepSupervision
from densefield.training.distributed.group import Ranks
from densefield.training.labelled_loss import LabelledLoss
from densefield.training.patches import IGNORED, OUTSIDE, PASTED, Batch
from densefield.training.sparse import SparseRecipe, ramp
from densefield.training.teacher import Teacher

SEEDING_LOCK = threading.Lock()
"""Held while torch's generator is reseeded. It belongs to the process, so runs in two threads must take turns."""


class Objective(nn.Module):
    """Computes the loss of a batch. It is a module because DDP follows only what happens inside one `forward`."""

    def __init__(
        self,
        model: Model,
        supervision: DeepSupervision,
        loss: Loss,
        precision: Precision,
        recipe: SparseRecipe,
        teacher: Teacher | None,
    ) -> None:
        super().__init__()
        self.model = model
        self.supervision = supervision
        self._loss = loss
        self._precision = precision
        self._recipe = recipe
        self._teacher = teacher

    def forward(
        self, batch: Batch, *, with_crf: bool, dropout_seed: int, step: int, done: float
    ) -> tuple[Tensor, float]:
        """Return the loss to minimise, and the loss to report, which is that of the model's output on the labels."""
        batch = batch._replace(classes=batch.classes.to(self.model.device))
        images, classes, inside = batch.on(self.model.device)
        own_labels = self._own_labels(batch)
        with _seeded(dropout_seed, images.device), autocast(self._precision, images.device):
            logits, auxiliary, decoded = self.model.network.outputs(images)
        logits = self._checked(logits, step)
        labelled_loss = LabelledLoss(self._loss, self.model.description, batch.undrawn)
        other_losses = self.supervision(decoded, classes, labelled_loss)
        if auxiliary is not None:
            auxiliary = self._checked(auxiliary, step)
            other_losses = other_losses + labelled_loss(auxiliary, classes)
        if with_crf:
            logits = self.model.refine(logits, images, auxiliary, mask=batch.classes != OUTSIDE)
        loss = labelled_loss(logits, classes)
        # These follow the CRF, which would otherwise learn to undo them.
        unlabelled_losses = self._recipe.losses(logits, images, classes, inside, step)
        if own_labels is not None:
            # Dice would give a few falsely found voxels the weight of a whole structure, and so keep them.
            own_loss = segmentation_loss(logits, own_labels, "ce", ignore_label=IGNORED)
            unlabelled_losses = unlabelled_losses + self._recipe.self_training * own_loss
        reported = loss.item()
        if not math.isfinite(reported):
            raise divergence_error(step, self._precision)
        return loss + other_losses + ramp(done) * unlabelled_losses, reported

    def _own_labels(self, batch: Batch) -> Tensor | None:
        """The classes that the teacher gives the pasted voxels when it sees them in their own surroundings."""
        if batch.unlabelled is None or self._teacher is None:
            return None
        device = self.model.device
        with autocast(self._precision, device):
            classes = self._teacher.classes_of(batch.unlabelled.to(device))
        return classes.where(batch.classes == PASTED, IGNORED)

    def _checked(self, logits: Tensor, step: int) -> Tensor:
        """The logits in float32, whatever the network computes in."""
        logits = logits.float()
        if not math.isfinite(logits.detach().sum()):
            raise divergence_error(step, self._precision)
        return logits


def choose_precision(asked: Precision | None, device: torch.device, ranks: Ranks) -> Precision:
    """The precision that was asked for, or else the fastest that every rank's device has."""
    slower = set(ranks.gather(fastest_precision(device))) - {"bf16"}
    if not slower:
        return asked or "bf16"
    if asked == "bf16" and device.type == "cuda":
        raise ValueError("The precision is bf16, which needs a GPU of compute capability 8.0. Pass --precision fp16.")
    return asked or slower.pop()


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
