"""The optimisation loop."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from densefield.model.model import build_model
from densefield.outputs.progress import TrainingDisplay
from densefield.training.checkpoint import Tensors, TrainingState, write_checkpoint
from densefield.training.crf_history import CRFHistory
from densefield.training.distributed.group import Ranks
from densefield.training.objective import Objective, choose_precision
from densefield.training.optimizer import Optimizer
from densefield.training.patches import Batch, PatchSampler, Volume
from densefield.training.records import write_records
from densefield.training.schedule import Schedule
from densefield.training.sizing import batch_size
from densefield.training.snapshots import Snapshots
from densefield.training.validation import validate
from densefield.training.volumes import Volumes

_MOST_BACKGROUND_LOG_ODDS = 3.0
_SECONDS_BETWEEN_CHECKPOINTS = 60


class Trainer:
    """Takes a run from wherever its checkpoint left it to its end. `started` is on the monotonic clock.

    Each rank has one. All read the first rank's clock and pool their scores, so they decide alike.
    Without `keeps_records` it writes only checkpoints, until `write_records` is called.
    """

    def __init__(
        self,
        run: TrainingState,
        folder: Path,
        ranks: Ranks,
        device: torch.device,
        display: TrainingDisplay,
        started: float,
        *,
        schedule: Schedule | None = None,
        keeps_records: bool = True,
    ) -> None:
        self._run, self._folder, self._ranks, self._display = run, folder, ranks, display
        self._progress, self._schedule = run.progress, schedule or Schedule(run.settings, run.progress)
        self._keeps_records = keeps_records
        self._time_zero = started - run.progress.seconds
        pretrained = run.progress.step == 0 and run.settings.starting_weights
        self._model = build_model(run.description, run.settings.seed, pretrained=pretrained).to(device)
        self._precision = choose_precision(run.precision, device, ranks)
        self._optimizer = Optimizer(self._model, run.settings, self._precision)
        self._best_weights: dict[str, Tensor] = {}
        self._crf_history, self._snapshots = CRFHistory(), Snapshots()
        self._saved_at = run.progress.seconds
        self._rate_factor = self._schedule.rate_factor
        self._around_checkpoint: AbstractContextManager[None] = nullcontext()

    def restore(self, tensors: Tensors) -> None:
        self._model.load_state_dict(tensors["model"])
        self._best_weights = tensors.get("best", {})
        self._crf_history = CRFHistory(tensors.get("crf history", {}))
        self._snapshots = Snapshots(tensors.get("snapshots", {}))
        self._optimizer.restore(tensors)

    def branch_from(self, tensors: Tensors) -> None:
        """Go on from a run of the same network with no CRF."""
        self.restore(tensors | {"model": self._model.state_dict() | tensors["model"]})

    def fit(self, volumes: Volumes, around_first_checkpoint: AbstractContextManager[None]) -> None:
        run, progress, schedule = self._run, self._progress, self._schedule
        axes = run.description.network.axes
        sampler = PatchSampler(
            patch_size=run.description.patch_size,
            spacing=run.description.preprocessing.spacing or (1.0,) * axes,
            batch_size=batch_size(run.settings, axes),
            seed=run.settings.seed,
            mirror=run.settings.mirror,
            augmentation=run.settings.augmentation,
        )
        batches = sampler.validation_batches(volumes.validation)
        self._around_checkpoint = around_first_checkpoint
        if not self._crf_history.tensors:
            self._record_crf()
        if progress.step == 0 and run.settings.initialization != "he":
            self._model.network.favour_first_class(_background_log_odds(volumes.voxels))
        objective = self._objective(sampler.batch_size)
        self._time_zero += schedule.uncharged(time.monotonic() - self._time_zero - progress.seconds)
        if progress.step == 0:
            progress.seconds_before_training = self._tick()
        else:
            self._save()
        with self._display:
            # A step that has not been validated may be the best, so the run cannot end on one.
            while progress.losses or not schedule.is_over:
                if not schedule.is_over:
                    self._step(objective, sampler, volumes.training)
                    self._tick()
                    self._display.step(progress.step, schedule.done, schedule.seconds_left)
                if schedule.wants_validation:
                    self._validate(batches)
                # Nothing is written before one step has worked, so a run that cannot start replaces nothing.
                elif progress.step == 1 or progress.seconds - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
                    self._checkpoint()
        if schedule.has_stalled:
            self._display.note(f"Stopped early: {run.settings.patience} epochs brought no improvement.")
        elif progress.step < (run.settings.steps or 0):
            self._display.note(f"Time ran out at step {progress.step} of {run.settings.steps}.")
        self._display.note(
            f"Kept the model of step {progress.best_step}, validation Dice {progress.best_dice:.4f}, in {self._folder}"
        )

    def write_records(self) -> None:
        hardware = {"devices": self._ranks.count, "precision": self._precision}
        recorded = self._best_weights, self._crf_history, self._snapshots.tensors
        write_records(self._folder, self._run, *recorded, hardware, draws=self._keeps_records)

    def _objective(self, batch: int) -> nn.Module:
        objective, ranks = Objective(self._model, self._run.settings.loss, self._precision), self._ranks
        if self._precision != "float32":
            self._display.note(f"The network computes in {self._precision}, and the CRF and the loss in float32.")
        if ranks.count == 1:
            return objective
        from densefield.training.distributed.gradients import with_averaged_gradients

        self._display.note(f"{ranks.count} ranks take {batch} patches each, so a step has {ranks.count * batch}.")
        return with_averaged_gradients(objective, self._model.device, ranks)

    def _step(self, objective: nn.Module, sampler: PatchSampler, volumes: Sequence[Volume]) -> None:
        progress, ranks = self._progress, self._ranks
        with_crf = self._schedule.wants_crf
        if with_crf and progress.crf_steps == 0:
            self._display.note(f"The CRF is attached at step {progress.step}. The best model is chosen from here on.")
        if self._schedule.chooses_anew:
            progress.forget_best()

        number = progress.step + progress.extra_batches + ranks.rank
        batch = sampler.training_batch(volumes, number).on(self._model.device)
        # Dropout must depend on the seed and the batch's number alone, as the batch does.
        seed = int(np.random.default_rng([self._run.settings.seed, 3, number]).integers(2**63))
        self._model.train()
        total, loss = objective(*batch, with_crf=with_crf, dropout_seed=seed, step=progress.step)
        # This is also the last moment at which a rank can say that it has failed.
        losses = ranks.gather(loss)
        with ranks.in_step():
            self._optimizer.backward(total)
        self._rate_factor = self._schedule.rate_factor
        self._optimizer.step(self._rate_factor)
        progress.losses.append(fmean(losses))
        progress.step += 1
        progress.extra_batches += ranks.count - 1
        progress.crf_steps += with_crf

    def _validate(self, batches: Sequence[Batch]) -> None:
        progress, begun = self._progress, self._progress.seconds
        self._share_buffers()
        snapshot = partial(self._snapshots.record, progress.step)
        row = {
            "epoch": len(progress.history) + 1,
            "step": progress.step,
            "seconds": round(begun, 1),
            "learning_rate": self._run.settings.learning_rate * self._rate_factor,
            "crf_attached": int(progress.crf_steps > 0),
            "training_loss": fmean(progress.losses),
            **validate(self._model, batches, self._run.settings.loss, self._ranks, snapshot),
        }
        is_best = progress.record(row, self._schedule.done)
        self._record_crf()
        if is_best:
            self._best_weights = {name: value.to("cpu", copy=True) for name, value in self._model.state_dict().items()}
        # It only ever grows, or a run that was over could find time left.
        progress.seconds_to_validate = max(progress.seconds_to_validate, self._tick() - begun)
        self._save()
        self._display.validation(row, self._schedule.seconds_left, is_best=is_best)

    def _share_buffers(self) -> None:
        """Each rank has batch statistics of its own, and it is the first's that are saved."""
        if self._ranks.count > 1:
            first = self._ranks.from_first(lambda: [buffer.cpu().numpy() for buffer in self._model.buffers()])
            for buffer, value in zip(self._model.buffers(), first, strict=True):
                buffer.copy_(torch.from_numpy(value))

    def _record_crf(self) -> None:
        if self._model.crf is not None:
            self._crf_history.record(self._model.crf, len(self._progress.history), self._progress.step)

    def _save(self) -> None:
        """The checkpoint goes first: the other files are made from it, and made again on resuming."""
        self._checkpoint()
        if self._keeps_records and self._best_weights and self._ranks.is_first:
            self.write_records()

    def _checkpoint(self) -> None:
        self._saved_at = self._tick()
        if not self._ranks.is_first:
            return
        tensors = {
            "model": self._model.state_dict(),
            "best": self._best_weights,
            "crf history": self._crf_history.tensors,
            "snapshots": self._snapshots.tensors,
        }
        with self._around_checkpoint:
            write_checkpoint(self._folder, self._run, tensors | self._optimizer.state())
        self._around_checkpoint = nullcontext()

    def _tick(self) -> float:
        self._progress.seconds = self._ranks.from_first(lambda: time.monotonic() - self._time_zero)
        return self._progress.seconds


def _background_log_odds(voxels: Sequence[int]) -> float:
    """How much commoner the background is than the average other class.

    From even odds, the first steps all go to finding the background, and a rare class can be pushed so low
    that it never recovers.
    """
    return min(max(math.log(voxels[0] * (len(voxels) - 1) / sum(voxels[1:])), 0.0), _MOST_BACKGROUND_LOG_ODDS)
