"""The optimisation loop. It hands whatever is shown to a display, and whatever is saved to a recorder."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn

from densefield.devices import is_out_of_memory
from densefield.model.model import Model, build_model, load
from densefield.networks.precision import without_tf32
from densefield.outputs.progress import TrainingDisplay
from densefield.training.checkpoint import Tensors, TrainingState
from densefield.training.deep_supervision import DeepSupervision
from densefield.training.distributed.group import Ranks
from densefield.training.fine_tuning import start_from
from densefield.training.objective import SEEDING_LOCK, Objective, choose_precision, divergence_error
from densefield.training.optimizer import Optimizer
from densefield.training.patches import Batch, PatchSampler
from densefield.training.prefetch import Prefetcher, spare_threads
from densefield.training.schedule import Schedule
from densefield.training.sizing import batch_size
from densefield.training.sparse import SparseRecipe
from densefield.training.teacher import Teacher
from densefield.training.validation import validate
from densefield.training.volumes import Volumes

_MOST_BACKGROUND_LOG_ODDS = 3.0
_CASES_TO_MATCH = 8  # on which fine-tuning pairs the new labels with the old


@dataclass(frozen=True, kw_only=True)
class StepProgress:
    """What `fit` tells its `on_step` callback after a step, and after the validation if one was due.

    Attributes:
        step: The number of steps taken, from 1.
        loss: The training loss of this step's batch.
        done: The share of the budget that is spent, from 0 to 1. A run that stops improving ends below 1.
        seconds: The time that has counted against the budget, including the checking of the cases.
        seconds_left: An estimate of the time until the budget is spent.
        validation_dice: The mean foreground Dice of the latest validation, or None before the first. It counts
            labelled voxels alone, so on strokes it is not the Dice of a structure.
        best_dice: That of the best model so far, or None if there is none yet. The choice starts again when the
            CRF is attached at the end of the warm-up, so it is then None until the next validation.
    """

    step: int
    loss: float
    done: float
    seconds: float
    seconds_left: float
    validation_dice: float | None
    best_dice: float | None


StepCallback = Callable[[StepProgress], object]
_ComputeLoss = Callable[[Batch], tuple[Tensor, float]]


class Recorder:
    """The moments at which a run can be saved. This base class saves nothing, and `RunRecorder` writes files."""

    def on_start(self) -> None:
        """Called before the first step, or before the next one of a resumed run."""

    def on_step(self) -> None:
        """Called after each step that no validation follows."""

    def on_first_batch(self, classes: Tensor, logits: Tensor, refined: Tensor) -> None:
        """Called in each validation with the first batch's classes, and its logits before and after the CRF."""

    def on_validation(self) -> None:
        """Called after each validation, once the best model has been chosen."""

    def on_finish(self) -> None:
        """Called once the post-processing has been chosen."""


class Trainer:
    """Takes a run from its current step to its end.

    Each rank has one. All read the first rank's clock and pool their scores, so they decide alike.

    Args:
        started: When the command began, on the monotonic clock.
        schedule: One to follow instead of that of the run's settings.
    """

    def __init__(
        self,
        run: TrainingState,
        ranks: Ranks,
        device: torch.device,
        display: TrainingDisplay,
        started: float,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        self.run = run
        self.ranks = ranks
        self._display = display
        self._progress = run.progress
        self._schedule = replace(schedule or Schedule(run.settings, run.progress), on_strokes=run.is_judged_by_strokes)
        self._recipe = SparseRecipe.of(run)
        # A rank cannot repeat a step alone, and runs that follow one schedule must have the same batches.
        self._may_halve_batch = ranks.count == 1 and schedule is None
        self._batch_halvings = 0
        self._time_zero = started - run.progress.seconds
        self._rate_factor = self._schedule.rate_factor  # that the latest step used

        pretrained = run.settings.starting_weights
        if run.progress.step > 0:
            pretrained = False  # the checkpoint has the weights
        with SEEDING_LOCK:
            self.model = build_model(run.description, run.settings.seed, pretrained=pretrained).to(device)
            with torch.random.fork_rng(devices=[]):
                self._supervision = DeepSupervision(self.model.network, enabled=run.settings.deep_supervision)
        self._supervision.to(device)
        self._teacher = None
        if self._recipe.pasting_share:
            self._teacher = Teacher(self.model.network)
        self.best_weights: dict[str, Tensor] = {}
        self.precision = choose_precision(run.precision, device, ranks)
        parameters = dict(self.model.named_parameters()) | dict(self._supervision.named_parameters("supervision"))
        self._optimizer = Optimizer(parameters, run.settings, run.description.network, self.precision, device)

    def fit(self, volumes: Volumes, recorder: Recorder, on_step: StepCallback | None = None) -> None:
        """Train until the schedule is over or `on_step` returns False."""
        progress = self._progress
        schedule = self._schedule
        sampler = self._patch_sampler()
        validation_batches = sampler.validation_batches(volumes.validation, volumes.training)
        progress.validation_batches = len(validation_batches)
        if progress.step == 0:
            self._prepare_network(sampler, volumes)
        objective = self._objective(sampler.batch_size)
        self._start_clock()
        recorder.on_start()

        make_batch = partial(sampler.training_batch, volumes.training, unlabelled=volumes.unlabelled)
        batches = Prefetcher(make_batch, stride=self.ranks.count, workers=spare_threads(self.model.device))
        with self._display, batches, without_tf32():
            while not schedule.is_over:
                loss = self._step(objective, batches)
                self._read_clock()
                self._display.step(progress.step, schedule.done, schedule.seconds_left)
                if schedule.wants_validation:
                    self._validate(validation_batches, recorder)
                else:
                    recorder.on_step()
                if on_step is not None and _is_false(on_step(self._step_progress(loss))):
                    break
            # A step that has not been validated may be the best, so the run cannot end on one.
            if progress.losses:
                self._validate(validation_batches, recorder)
        self._explain_early_end()

    def best_model(self) -> Model:
        """A new model in eval mode, with the weights that validated best."""
        if not all(weights.isfinite().all() for weights in self.best_weights.values()):
            raise divergence_error(self._progress.step, self.precision)
        with SEEDING_LOCK:
            model = build_model(self.run.description, seed=0)
        model.load_state_dict(self.best_weights)
        return model.to(self.model.device).eval()

    def state(self) -> Tensors:
        """The tensors from which `restore` can go on."""
        tensors = {"model": self.model.state_dict(), "best": self.best_weights}
        if self._teacher is not None:
            tensors["teacher"] = self._teacher.network.state_dict()
        return tensors | {"supervision": self._supervision.state_dict()} | self._optimizer.state()

    def restore(self, tensors: Tensors) -> None:
        self.model.load_state_dict(tensors["model"])
        self._supervision.load_state_dict(tensors.get("supervision", {}))
        if self._teacher is not None:
            self._teacher.network.load_state_dict(tensors["teacher"])
        self.best_weights = tensors.get("best", {})
        self._optimizer.restore(tensors)

    def branch_from(self, tensors: Tensors) -> None:
        """Go on from a run of the same network, which may have had no CRF."""
        weights = self.model.state_dict() | tensors["model"]
        self.restore(tensors | {"model": weights})

    def _patch_sampler(self) -> PatchSampler:
        settings = self.run.settings
        description = self.run.description
        axes = description.network.axes
        return PatchSampler(
            patch_size=description.patch_size,
            spacing=description.preprocessing.spacing or (1.0,) * axes,
            batch_size=batch_size(settings, axes),
            seed=settings.seed,
            foreground_share=settings.foreground_share,
            mirror_axes=description.mirror_axes,
            augmentation=settings.augmentation,
            covers_scan=self._recipe.covers_scan,
            pasting_share=self._recipe.pasting_share,
        )

    def _prepare_network(self, sampler: PatchSampler, volumes: Volumes) -> None:
        """Set the starting weights that depend on the cases."""
        settings = self.run.settings
        if settings.init:
            with SEEDING_LOCK:
                source = load(settings.init, device=self.model.device)
            some_cases = [volumes.training[index] for index in range(min(len(volumes.training), _CASES_TO_MATCH))]
            start_from(source, self.model, sampler.validation_batches(some_cases, volumes.training))
        elif settings.initialization != "he":
            self.model.network.favour_first_class(_background_log_odds(volumes.class_voxels))

    def _objective(self, patches: int) -> nn.Module:
        """The module that computes the loss of a batch of this many patches."""
        objective = Objective(
            self.model, self._supervision, self.run.settings.loss, self.precision, self._recipe, self._teacher
        )
        if self.precision != "float32":
            self._display.note(f"The network computes in {self.precision}, and the CRF and the loss in float32.")
        count = self.ranks.count
        if count == 1:
            return objective
        from densefield.training.distributed.gradients import with_averaged_gradients

        self._display.note(f"{count} ranks take {patches} patches each, so a step has {count * patches}.")
        return with_averaged_gradients(objective, self.model.device, self.ranks)

    def _step(self, objective: nn.Module, batches: Prefetcher) -> float:
        """Take one optimisation step, and return its mean loss over the ranks."""
        progress = self._progress
        with_crf = self._schedule.wants_crf
        if with_crf and progress.crf_steps == 0:
            self._display.note(f"The CRF is attached at step {progress.step}. The best model is chosen from here on.")
        if self._schedule.chooses_anew:
            progress.forget_best()

        batch_number = progress.step + progress.extra_batches + self.ranks.rank
        batch = batches(batch_number)
        # Dropout must depend on the seed and the batch's number alone, as the batch does.
        generator = np.random.default_rng([self.run.settings.seed, 3, batch_number])
        dropout_seed = int(generator.integers(2**63))
        self.model.train()
        compute_loss = partial(
            objective, with_crf=with_crf, dropout_seed=dropout_seed, step=progress.step, done=self._schedule.done
        )
        loss = self._backward_within_memory(compute_loss, batch, generator)
        self._rate_factor = self._schedule.rate_factor
        self._optimizer.step(self._rate_factor)
        if self._teacher is not None:
            self._teacher.follow(progress.step)

        progress.losses.append(loss)
        progress.step += 1
        progress.extra_batches += self.ranks.count - 1
        if with_crf:
            progress.crf_steps += 1
        return loss

    def _backward_within_memory(
        self, compute_loss: _ComputeLoss, batch: Batch, generator: np.random.Generator
    ) -> float:
        """Compute the gradients. Whenever memory runs out, this batch and all later ones are halved."""
        while True:
            patches = math.ceil(len(batch.images) / 2**self._batch_halvings)
            part = batch
            # A needless copy would wake torch's threads, which then spin beside the one that feeds a GPU.
            if patches < len(batch.images):
                # Not the first ones, which are always those that lie on the foreground.
                part = batch.take(sorted(generator.choice(len(batch.images), patches, replace=False).tolist()))
            try:
                return self._backward(compute_loss, part)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or not self._may_halve_batch:
                    raise
                if patches == 1:
                    raise ValueError(
                        f"Out of memory at step {self._progress.step}, with a batch of one patch of "
                        f"{self.run.description.patch_size} voxels. Start again with a smaller --patch-size."
                    ) from error
            self._batch_halvings += 1
            self._display.note(f"Out of memory. Going on with {math.ceil(patches / 2)} patch(es) in a batch.")

    def _backward(self, compute_loss: _ComputeLoss, batch: Batch) -> float:
        total_loss, rank_loss = compute_loss(batch)
        # This is also the last moment at which a rank can say that it has failed.
        loss = fmean(self.ranks.gather(rank_loss))
        with self.ranks.in_step():
            self._optimizer.backward(total_loss)
        return loss

    def _validate(self, batches: Sequence[Batch], recorder: Recorder) -> None:
        progress = self._progress
        settings = self.run.settings
        began = progress.seconds
        self._share_buffers()
        scores = validate(self.model, batches, settings.loss, self.precision, self.ranks, recorder.on_first_batch)
        row = {
            "epoch": len(progress.history) + 1,
            "step": progress.step,
            "seconds": round(began, 1),
            "learning_rate": settings.learning_rate * self._rate_factor,
            "crf_attached": int(progress.crf_steps > 0),
            "training_loss": fmean(progress.losses),
            **scores,
        }
        is_best = progress.record(row, self._schedule.done, self._schedule.tolerance)
        if is_best:
            self.best_weights = {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}
        self._read_clock()
        # It only ever grows, or a run that was over could find time left.
        progress.seconds_to_validate = max(progress.seconds_to_validate, progress.seconds - began)
        recorder.on_validation()
        self._display.validation(row, self._schedule.seconds_left, is_best=is_best, score=self.run.score_name)

    def _share_buffers(self) -> None:
        """Give every rank the first one's batch statistics, since those are the ones that are saved."""
        if self.ranks.count == 1:
            return
        values = self.ranks.from_first(lambda: [buffer.cpu().numpy() for buffer in self.model.buffers()])
        for buffer, value in zip(self.model.buffers(), values, strict=True):
            buffer.copy_(torch.from_numpy(value))

    def _start_clock(self) -> None:
        """Charge the budget for checking and preparing the cases, as far as the schedule wants that."""
        progress = self._progress
        seconds_reading = time.monotonic() - self._time_zero - progress.seconds
        self._time_zero += self._schedule.uncharged(seconds_reading)
        self._read_clock()
        if progress.step == 0:
            progress.seconds_before_training = progress.seconds

    def _read_clock(self) -> None:
        self._progress.seconds = self.ranks.from_first(lambda: time.monotonic() - self._time_zero)

    def _step_progress(self, loss: float) -> StepProgress:
        progress = self._progress
        validation_dice = None
        if progress.history:
            validation_dice = progress.history[-1]["validation_dice"]
        best_dice = None if progress.best_loss is None else progress.best_dice
        return StepProgress(
            step=progress.step,
            loss=loss,
            done=self._schedule.done,
            seconds=progress.seconds,
            seconds_left=max(self._schedule.seconds_left, 0.0),
            validation_dice=validation_dice,
            best_dice=best_dice,
        )

    def _explain_early_end(self) -> None:
        settings = self.run.settings
        step = self._progress.step
        if not self._schedule.is_over:
            self._display.note(f"Stopped at step {step}, as on_step asked.")
        elif self._schedule.has_stalled:
            self._display.note(f"Stopped early: {settings.patience} epochs brought no improvement.")
        elif settings.steps and step < settings.steps:
            self._display.note(f"Time ran out at step {step} of {settings.steps}.")


def _is_false(answer: object) -> bool:
    """Whether it is Python's or NumPy's False. A callback that returns nothing must not stop the run."""
    return isinstance(answer, bool | np.bool_) and not answer


def _background_log_odds(class_voxels: Sequence[int]) -> float:
    """The log of how much commoner the background is than the average other class, within limits.

    From even odds, the first steps all go to finding the background, and a rare class can be pushed so low
    that it never recovers.
    """
    background, *foreground = class_voxels
    log_odds = math.log(background * len(foreground) / sum(foreground))
    return min(max(log_odds, 0.0), _MOST_BACKGROUND_LOG_ODDS)
