"""The optimisation loop."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from densefield.datasets.patches import OUTSIDE, Batch, PatchSampler, Volume
from densefield.reports.curves import plot_curves
from densefield.reports.progress import TrainingDisplay
from densefield.reports.tables import write_csv, write_json
from densefield.saved.folder import build_model, save_model
from densefield.workflows.training.checkpoint import Run, Tensors, write_checkpoint
from densefield.workflows.training.loss import dice_and_cross_entropy
from densefield.workflows.training.schedule import Schedule
from densefield.workflows.training.validation import validate

HISTORY_FILE = "history.csv"
CURVES_FILE = "curves.png"
RECORD_FILE = "training.json"

_WEIGHT_DECAY = 0.05
_CRF_LEARNING_RATE = 1e-2
_LARGEST_GRADIENT = 5.0
_SECONDS_BETWEEN_CHECKPOINTS = 60


class Trainer:
    """Takes a run from wherever its checkpoint left it to its end. `started` is on the monotonic clock."""

    def __init__(self, run: Run, folder: Path, device: torch.device, display: TrainingDisplay, started: float) -> None:
        self._run, self._folder, self._display = run, folder, display
        self._progress, self._schedule = run.progress, Schedule(run.settings, run.progress)
        self._time_zero = started - run.progress.seconds
        self._model = build_model(run.description, run.settings.seed).to(device)
        self._best_weights: dict[str, Tensor] = {}
        self._saved_at = run.progress.seconds

        filters = [parameter for parameter in self._model.network.parameters() if parameter.ndim > 1]
        scales = [parameter for parameter in self._model.network.parameters() if parameter.ndim == 1]
        crf = list(self._model.crf.parameters()) if self._model.crf else []
        self._peak_rates = (run.settings.learning_rate, run.settings.learning_rate, _CRF_LEARNING_RATE)
        groups: list[dict[str, Any]] = [
            {"params": filters, "weight_decay": _WEIGHT_DECAY},
            {"params": scales},
            {"params": crf},
        ]
        self._optimizer = torch.optim.AdamW(groups, weight_decay=0, betas=(0.9, 0.99), fused=True)

    def restore(self, tensors: Tensors) -> None:
        self._model.load_state_dict(tensors["model"])
        self._best_weights = tensors.get("best", {})
        for name, parameter in self._model.named_parameters():
            if moments := tensors.get(f"optimizer.{name}"):
                self._optimizer.state[parameter] = {key: value.to(parameter.device) for key, value in moments.items()}

    def fit(self, training: Sequence[Volume], validation: Sequence[Volume]) -> None:
        run, progress, schedule = self._run, self._progress, self._schedule
        sampler = PatchSampler(
            patch_size=run.description.patch_size,
            spacing=run.description.preprocessing.spacing,
            batch_size=run.settings.batch_size,
            seed=run.settings.seed,
            mirror=run.settings.mirror,
        )
        batches = sampler.validation_batches(validation)
        if progress.step == 0:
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
            self._display.note(f"Stopped early: {run.settings.patience} validations brought no improvement.")
        elif progress.step < (run.settings.steps or 0):
            self._display.note(f"Time ran out at step {progress.step} of {run.settings.steps}.")
        self._display.note(
            f"Kept the model of step {progress.best_step}, validation Dice {progress.best_dice:.4f}, in {self._folder}"
        )

    def _step(self, batch: Batch) -> None:
        model, progress = self._model.train(), self._progress
        with_crf = self._schedule.wants_crf
        if with_crf and progress.crf_steps == 0:
            self._display.note(f"The CRF is attached at step {progress.step}.")
            # The model that is kept must be one whose CRF was trained with its network.
            progress.forget_best()
        for group, peak in zip(self._optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * self._schedule.rate_factor

        images, classes = (tensor.to(model.device) for tensor in batch)
        logits = model.network(images)
        if not math.isfinite(logits.detach().sum()):
            raise ValueError(f"Training diverged at step {progress.step}. Start again with a lower learning rate.")
        if with_crf:
            logits = model.refine(logits, images, classes != OUTSIDE)
        loss = dice_and_cross_entropy(logits, classes)
        self._optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), _LARGEST_GRADIENT)
        self._optimizer.step()
        progress.losses.append(loss.item())
        progress.step += 1
        progress.crf_steps += with_crf

    def _validate(self, batches: Sequence[Batch]) -> None:
        progress, begun = self._progress, self._progress.seconds
        row = {
            "step": progress.step,
            "seconds": round(begun, 1),
            "learning_rate": self._optimizer.param_groups[0]["lr"],
            "crf_attached": int(progress.crf_steps > 0),
            "training_loss": fmean(progress.losses),
            **validate(self._model, batches),
        }
        is_best = progress.record(row, self._schedule.done)
        if is_best:
            self._best_weights = {name: value.to("cpu", copy=True) for name, value in self._model.state_dict().items()}
        # It only ever grows, or a run that was over could find time left.
        progress.seconds_to_validate = max(progress.seconds_to_validate, self._tick() - begun)
        self._save()
        self._display.validation(row, self._schedule.seconds_left, is_best=is_best)

    def _save(self) -> None:
        """The checkpoint goes first: the other files are made from it, and made again on resuming."""
        self._checkpoint()
        if self._best_weights:
            save_model(self._folder, self._run.description, self._best_weights)
            write_csv(self._folder / HISTORY_FILE, self._progress.history)
            plot_curves(self._folder / CURVES_FILE, self._progress.history)
            record = {"settings": asdict(self._run.settings), "validation_cases": self._run.validation_cases}
            for name in ("step", "crf_steps", "seconds", "best_step", "best_dice"):
                record[name] = getattr(self._progress, name)
            write_json(self._folder / RECORD_FILE, record)

    def _checkpoint(self) -> None:
        self._saved_at = self._tick()
        tensors = {"model": self._model.state_dict(), "best": self._best_weights}
        for name, parameter in self._model.named_parameters():
            tensors[f"optimizer.{name}"] = self._optimizer.state.get(parameter, {})
        write_checkpoint(self._folder, self._run, tensors)

    def _tick(self) -> float:
        self._progress.seconds = time.monotonic() - self._time_zero
        return self._progress.seconds
