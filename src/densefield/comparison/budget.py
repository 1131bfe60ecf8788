"""From the minutes for a whole comparison to one network size and one number of steps for its arms."""

import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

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
_FEWEST_STEPS = 2


def with_networks(plan: Plan) -> Plan:
    """Describe each CNN that has no description yet, and make sure that every arm can be built on its own."""
    networks = dict(plan.networks)
    for split in plan.splits:
        for arm in plan.arms:
            if arm.is_cnn and (key := plan.network_key(split, arm)) not in networks:
                networks[key] = _describe(plan, split, arm, networks)
    plan = replace(plan, networks=networks)
    for arm in plan.trained_arms:
        try:
            build_model(plan.new_run(plan.splits[0], arm, _FEWEST_STEPS).description, seed=0)
        except ValueError as error:
            raise ValueError(f"In the method {arm.title!r}: {error}") from error
    return plan


def affordable_steps(plan: Plan, *, progress: bool) -> int:
    """The steps that were asked for or, if fewer, those that fit the time, by timing a few of each arm."""
    asked, minutes = plan.settings.steps, _minutes(plan)
    if asked and asked < _FEWEST_STEPS:
        raise ValueError(f"steps is {asked}; a comparison needs {_FEWEST_STEPS} or more, for a warm-up and a CRF.")
    if minutes is None:
        assert asked is not None
        return asked
    work, trained = plan.folder / WORK_FOLDER / "timing", plan.trained_arms
    with ArmTrainer(plan, work) as trainer:
        costs = {arm.title: _time(plan, arm, trainer, work) for arm in counted(trained, "Timing arms", show=progress)}
    a_step = a_validation = 0.0
    for arm in trained:
        warm_up = arm.settings.warm_up * arm.has_crf
        for share, paid_as in ((warm_up * (not plan.shares_warm_up(arm)), plan.cnn_of(arm)), (1 - warm_up, arm)):
            a_step += share * costs[paid_as.title][0]
            a_validation += share * costs[arm.title][1]
    seconds = 60 * minutes / len(plan.splits)
    often, seldom = (seconds / (a_step + a_validation / between) for between in STEPS_BETWEEN_VALIDATIONS)
    steps = max(int(min(max((seconds - VALIDATIONS * a_validation) / a_step, often), seldom)), _FEWEST_STEPS)
    return min(steps, asked or steps)


def _minutes(plan: Plan) -> float | None:
    return plan.settings.minutes or (None if plan.settings.steps else DEFAULT_MINUTES)


def _describe(plan: Plan, split: Split, cnn: Arm, described: Mapping[str, ModelConfig]) -> ModelConfig:
    """The first is as `train` would make it for its share of the time, and deep enough for any FL-CRF.

    The others take its patch and size, so that they differ from it only as the user said.
    """
    settings = cnn.settings
    keys = (plan.network_key(plan.splits[0], arm) for arm in (cnn, plan.arms[0]))
    if like := next((described[key] for key in keys if key in described), None):
        settings = _sized_like(settings, like, has_its_spacing=settings.spacing == plan.settings.spacing)
    levels = [
        level for arm in plan.arms if arm.settings.encoder == settings.encoder and (level := arm.settings.feature_level)
    ]
    deepest: Any = max(levels, key=scales_for, default="none")
    shares = (1 - arm.settings.warm_up * (arm.has_crf and plan.shares_warm_up(arm)) for arm in plan.trained_arms)
    minutes = _minutes(plan)
    own = minutes and minutes / (sum(shares) * len(plan.splits))
    planned = plan.describe(split, replace(settings, crf=deepest, minutes=own))
    return replace(planned, network=replace(planned.network, feature_level=None), crf=None)


def _sized_like(settings: TrainingSettings, like: ModelConfig, *, has_its_spacing: bool) -> TrainingSettings:
    network = like.network
    if has_its_spacing:
        settings = replace(settings, patch_size=settings.patch_size or like.patch_size)
    if not settings.encoder == network.encoder == "unet" or not network.filters:
        return settings
    has_own_depth = settings.levels or settings.decoder != network.decoder or settings.patch_size != like.patch_size
    levels = settings.levels if has_own_depth else network.levels
    filters = network.filters if levels == network.levels else network.filters[:1]
    return replace(settings, levels=levels, filters=settings.filters or filters)


def _time(plan: Plan, arm: Arm, trainer: ArmTrainer, folder: Path) -> tuple[float, float]:
    """The seconds for a step, with any CRF, and for a validation."""
    run = plan.new_run(plan.splits[0], arm, _TIMED_STEPS)
    run, stopwatch = replace(run, settings=replace(run.settings, warm_up=0.0)), _Stopwatch()
    trainer.fit(run, Schedule(run.settings, run.progress), folder, stopwatch)
    gaps = sorted(after - before for before, after in pairwise(stopwatch.moments))
    # The first gap holds a checkpoint too.
    return gaps[(len(gaps) - 1) // 2], run.progress.seconds_to_validate


class _Stopwatch(TrainingDisplay):
    def __init__(self) -> None:
        super().__init__(show=False)
        self.moments: list[float] = []

    def step(self, step: int, done: float, seconds_left: float) -> None:
        self.moments.append(time.monotonic())
