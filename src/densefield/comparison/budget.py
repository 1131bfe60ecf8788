"""From the minutes for a whole comparison to one network size and one number of steps for its arms."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from densefield.comparison.arms import Arm
from densefield.comparison.options import DEFAULT_MINUTES
from densefield.comparison.plan import WORK_FOLDER, Plan
from densefield.comparison.splits import Split
from densefield.comparison.training import ArmTrainer
from densefield.model.config import ModelConfig
from densefield.model.model import build_model
from densefield.outputs.progress import TrainingDisplay, counted
from densefield.training.schedule import STEPS_BETWEEN_VALIDATIONS, VALIDATIONS, Schedule
from densefield.training.settings import TrainingSettings
from densefield.training.sizing import scales_for

_TIMED_STEPS = 5
_MIN_STEPS = 2


class _Timing(NamedTuple):
    """The seconds that one step and one validation take, and the fewest and most steps between validations."""

    step: float
    validation: float
    gaps: tuple[int, int] = STEPS_BETWEEN_VALIDATIONS


def with_networks(plan: Plan) -> Plan:
    """Plan each CNN that the plan does not have yet, and make sure that every arm's model can be built."""
    networks = dict(plan.networks)
    cnns = [arm for arm in plan.arms if arm.is_cnn]
    for split in plan.splits:
        for cnn in cnns:
            key = plan.network_key(split, cnn)
            if key not in networks:
                networks[key] = _plan_cnn(plan, split, cnn, networks)
    plan = replace(plan, networks=networks)

    for arm in plan.trained_arms:
        try:
            run = plan.new_run(plan.splits[0], arm, _MIN_STEPS)
            build_model(run.description, seed=0)
        except ValueError as error:
            raise ValueError(f"In the method {arm.title!r}: {error}") from error
    return plan


def affordable_steps(plan: Plan, *, progress: bool) -> int:
    """Return the steps that were asked for or, if fewer, those that fit the time, by timing a few of each arm."""
    requested = plan.settings.steps
    if requested and requested < _MIN_STEPS:
        raise ValueError(f"steps is {requested}; a comparison needs {_MIN_STEPS} or more, for a warm-up and a CRF.")
    minutes = _total_minutes(plan)
    if minutes is None:
        assert requested is not None
        return requested

    folder = plan.folder / WORK_FOLDER / "timing"
    timings = {}
    with ArmTrainer(plan, folder) as trainer:
        for arm in counted(plan.trained_arms, "Timing arms", show=progress):
            timings[arm.title] = _time_arm(plan, arm, trainer, folder)

    seconds_per_split = 60 * minutes / len(plan.splits)
    steps = _steps_within(seconds_per_split, _timing_of_all_arms(plan, timings))
    if requested:
        return min(steps, requested)
    return steps


def _total_minutes(plan: Plan) -> float | None:
    """Return the time for all the training together, or None if only the steps limit it."""
    if plan.settings.minutes:
        return plan.settings.minutes
    if plan.settings.steps:
        return None
    return DEFAULT_MINUTES


def _plan_cnn(plan: Plan, split: Split, cnn: Arm, planned: Mapping[str, ModelConfig]) -> ModelConfig:
    """Plan one CNN for one split.

    The first is as `train` would make it for its share of the time, and deep enough for any FL-CRF.
    The others take its patch and size, so that they differ from it only as the user said.
    """
    settings = cnn.settings
    same_cnn = planned.get(plan.network_key(plan.splits[0], cnn))
    first_cnn = planned.get(plan.network_key(plan.splits[0], plan.arms[0]))
    template = same_cnn or first_cnn
    if template is not None:
        settings = _sized_like(settings, template, has_same_spacing=settings.spacing == plan.settings.spacing)

    # Planning for the deepest FL-CRF gives the network enough levels. The CRF itself is then taken off again.
    settings = replace(settings, crf=_deepest_feature_level(plan, settings.encoder), minutes=_minutes_per_run(plan))
    config = plan.configure_model(split, settings)
    return replace(config, network=replace(config.network, feature_level=None), crf=None)


def _sized_like(settings: TrainingSettings, template: ModelConfig, *, has_same_spacing: bool) -> TrainingSettings:
    """Fill in the patch size and the size of the network from `template`, where the user has left them open."""
    network = template.network
    if has_same_spacing and not settings.patch_size:
        settings = replace(settings, patch_size=template.patch_size)
    if settings.encoder != "unet" or network.encoder != "unet" or not network.filters:
        return settings

    levels = settings.levels
    if not levels and settings.decoder == network.decoder and settings.patch_size == template.patch_size:
        levels = network.levels
    filters = network.filters
    if levels != network.levels:
        filters = network.filters[:1]  # the deeper levels' widths follow from the first
    cell_size = settings.cell_size or network.cell_size
    return replace(settings, levels=levels, filters=settings.filters or filters, cell_size=cell_size)


def _deepest_feature_level(plan: Plan, encoder: str) -> Any:
    """Return the `crf` of the FL-CRF that needs the most levels of this encoder, or "none"."""
    feature_levels = []
    for arm in plan.arms:
        if arm.settings.encoder == encoder and arm.settings.feature_level:
            feature_levels.append(arm.settings.feature_level)
    return max(feature_levels, key=scales_for, default="none")


def _minutes_per_run(plan: Plan) -> float | None:
    """Return the time for training one arm from start to end in one split."""
    minutes = _total_minutes(plan)
    if minutes is None:
        return None
    shares = []
    for arm in plan.trained_arms:
        if arm.has_crf_layer and plan.shares_warm_up(arm):
            shares.append(1 - arm.settings.warm_up)
        else:
            shares.append(1.0)
    return minutes / (sum(shares) * len(plan.splits))


def _time_arm(plan: Plan, arm: Arm, trainer: ArmTrainer, folder: Path) -> _Timing:
    """Train for a few steps, with any CRF attached from the first."""
    run = plan.new_run(plan.splits[0], arm, _TIMED_STEPS)
    run = replace(run, settings=replace(run.settings, warm_up=0.0))
    stopwatch = _Stopwatch()
    trainer.fit(arm, run, Schedule(run.settings, run.progress), folder, stopwatch)
    durations = [end - start for start, end in pairwise(stopwatch.step_times)]
    # The median passes over the first duration, which holds a checkpoint too.
    return _Timing(statistics.median_low(durations), run.progress.seconds_to_validate, run.progress.validation_gaps)


def _timing_of_all_arms(plan: Plan, timings: Mapping[str, _Timing]) -> _Timing:
    """Return what one more step, and one more validation, in the budget of every arm costs a split."""
    step = 0.0
    validation = 0.0
    for arm in plan.trained_arms:
        timing = timings[arm.title]
        warm_up = arm.settings.warm_up if arm.has_crf_layer else 0.0
        if not plan.shares_warm_up(arm):
            # It pays for a warm-up of its own, whose steps have no CRF and so cost what its CNN's do.
            cnn_timing = timings[plan.cnn_of(arm).title]
            step += warm_up * cnn_timing.step
            validation += warm_up * timing.validation
        step += (1 - warm_up) * timing.step
        validation += (1 - warm_up) * timing.validation
    return _Timing(step, validation, timings[plan.arms[0].title].gaps)


def _steps_within(seconds: float, timing: _Timing) -> int:
    """Return how many steps fit into `seconds`, with their validations."""
    steps = (seconds - VALIDATIONS * timing.validation) / timing.step
    # Short runs validate fewer times than that, and long ones more, since the gap between validations is bounded.
    shortest_gap, longest_gap = timing.gaps
    steps = max(steps, seconds / (timing.step + timing.validation / shortest_gap))
    steps = min(steps, seconds / (timing.step + timing.validation / longest_gap))
    return max(int(steps), _MIN_STEPS)


class _Stopwatch(TrainingDisplay):
    """A display that shows nothing, and notes when each step ends."""

    def __init__(self) -> None:
        super().__init__(show=False)
        self.step_times: list[float] = []

    def step(self, step: int, done: float, seconds_left: float) -> None:
        self.step_times.append(time.monotonic())
