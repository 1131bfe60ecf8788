"""The optimisation loop."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from densefield.datasets.patches import IGNORED, Batch, PatchSampler, Volume
from densefield.networks import segmentation_loss
from densefield.reports.curves import plot_curves
from densefield.reports.progress import TrainingDisplay
from densefield.reports.tables import write_csv, write_json
from densefield.saved.folder import build_model, save_model
from densefield.workflows.training.checkpoint import Run, Tensors, write_checkpoint
from densefield.workflows.training.crf_history import CRF_CURVES_FILE, CRF_HISTORY_FILE, CRFHistory
from densefield.workflows.training.optimizer import Optimizer
from densefield.workflows.training.schedule import Schedule
from densefield.workflows.training.sizing import batch_size
from densefield.workflows.training.validation import validate

HISTORY_FILE = "history.csv"
CURVES_FILE = "curves.png"
RECORD_FILE = "training.json"
RECORD_FILES = (HISTORY_FILE, CURVES_FILE, RECORD_FILE, CRF_HISTORY_FILE, CRF_CURVES_FILE)

_MOST_BACKGROUND_LOG_ODDS = 3.0
_SECONDS_BETWEEN_CHECKPOINTS = 60


class Trainer:
    """Takes a run from wherever its checkpoint left it to its end. `started` is on the monotonic clock."""

    def __init__(self, run: Run, folder: Path, device: torch.device, display: TrainingDisplay, started: float) -> None:
        self._run, self._folder, self._display = run, folder, display
        self._progress, self._schedule = run.progress, Schedule(run.settings, run.progress)
        self._time_zero = started - run.progress.seconds
        pretrained = run.progress.step == 0 and run.settings.starting_weights
        self._model = build_model(run.description, run.settings.seed, pretrained=pretrained).to(device)
        self._optimizer = Optimizer(self._model, run.settings)
        self._best_weights: dict[str, Tensor] = {}
        self._crf_history = CRFHistory()
        self._saved_at = run.progress.seconds
        self._rate_factor = self._schedule.rate_factor

    def restore(self, tensors: Tensors) -> None:
        self._model.load_state_dict(tensors["model"])
        self._best_weights = tensors.get("best", {})
        self._crf_history.tensors = tensors.get("crf history", {})
        self._optimizer.restore(tensors)

    def fit(self, training: Sequence[Volume], validation: Sequence[Volume]) -> None:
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
        batches = sampler.validation_batches(validation)
        if not self._crf_history.tensors:
            self._record_crf()
        if progress.step == 0:
            if run.settings.initialization != "he":
                self._model.network.favour_first_class(
                    _background_log_odds(training, len(run.description.label_values))
                )
            progress.seconds_before_training = self._tick()
        else:
            self._save()
        with self._display:
            # A step that has not been validated may be the best, so the run cannot end on one.
            while progress.losses or not schedule.is_over:
                if not schedule.is_over:
                    self._step(sampler.training_batch(training, progress.step))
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

    def _step(self, batch: Batch) -> None:
        model, progress, settings = self._model.train(), self._progress, self._run.settings
        with_crf = self._schedule.wants_crf
        if with_crf and progress.crf_steps == 0:
            self._display.note(f"The CRF is attached at step {progress.step}.")
            # The model that is kept must be one whose CRF was trained with its network.
            progress.forget_best()

        images, classes, inside = batch.on(model.device)
        # Dropout must depend on the seed and the step alone, as the batch does.
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            # On a CPU, torch.manual_seed would also reseed the caller's GPUs.
            reseed = torch.default_generator.manual_seed if model.device.type == "cpu" else torch.manual_seed
            reseed(int(np.random.default_rng([settings.seed, 3, progress.step]).integers(2**63)))
            logits, auxiliary = model.unaries(images)
        outputs = [logits] if auxiliary is None else [logits, auxiliary]
        if not all(math.isfinite(output.detach().sum()) for output in outputs):
            raise ValueError(f"Training diverged at step {progress.step}. Start again with a lower learning rate.")
        if with_crf:
            outputs[0] = model.refine(logits, images, auxiliary, mask=inside)
        loss, *others = (segmentation_loss(output, classes, settings.loss, ignore_label=IGNORED) for output in outputs)
        self._rate_factor = self._schedule.rate_factor
        self._optimizer.step(sum(others, loss), self._rate_factor)
        progress.losses.append(loss.item())
        progress.step += 1
        progress.crf_steps += with_crf

    def _validate(self, batches: Sequence[Batch]) -> None:
        progress, begun = self._progress, self._progress.seconds
        row = {
            "epoch": len(progress.history) + 1,
            "step": progress.step,
            "seconds": round(begun, 1),
            "learning_rate": self._run.settings.learning_rate * self._rate_factor,
            "crf_attached": int(progress.crf_steps > 0),
            "training_loss": fmean(progress.losses),
            **validate(self._model, batches, self._run.settings.loss),
        }
        is_best = progress.record(row, self._schedule.done)
        self._record_crf()
        if is_best:
            self._best_weights = {name: value.to("cpu", copy=True) for name, value in self._model.state_dict().items()}
        # It only ever grows, or a run that was over could find time left.
        progress.seconds_to_validate = max(progress.seconds_to_validate, self._tick() - begun)
        self._save()
        self._display.validation(row, self._schedule.seconds_left, is_best=is_best)

    def _record_crf(self) -> None:
        if self._model.crf is not None:
            self._crf_history.record(self._model.crf, len(self._progress.history), self._progress.step)

    def _save(self) -> None:
        """The checkpoint goes first: the other files are made from it, and made again on resuming."""
        self._checkpoint()
        if self._best_weights:
            save_model(self._folder, self._run.description, self._best_weights)
            write_csv(self._folder / HISTORY_FILE, self._progress.history)
            plot_curves(self._folder / CURVES_FILE, self._progress.history)
            self._crf_history.write(self._folder, self._run.description, is_last=self._schedule.is_over)
            record = {"settings": asdict(self._run.settings), "validation_cases": self._run.validation_cases}
            for name in ("step", "crf_steps", "seconds", "best_step", "best_dice"):
                record[name] = getattr(self._progress, name)
            write_json(self._folder / RECORD_FILE, record)

    def _checkpoint(self) -> None:
        self._saved_at = self._tick()
        tensors = {
            "model": self._model.state_dict(),
            "best": self._best_weights,
            "crf history": self._crf_history.tensors,
        }
        write_checkpoint(self._folder, self._run, tensors | self._optimizer.moments())

    def _tick(self) -> float:
        self._progress.seconds = time.monotonic() - self._time_zero
        return self._progress.seconds


def _background_log_odds(volumes: Sequence[Volume], classes: int) -> float:
    """How much commoner the background is than the average other class.

    From even odds, the first steps all go to finding the background, and a rare class can be pushed so low
    that it never recovers.
    """
    background = sum(np.count_nonzero(volume.classes == 0) for volume in volumes)
    others = sum(np.count_nonzero(volume.classes != IGNORED) for volume in volumes) - background
    return min(max(math.log(background * (classes - 1) / others), 0.0), _MOST_BACKGROUND_LOG_ODDS)
