"""Trains the warm-ups and the arms, each from wherever it was left."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from densefield.comparison.arms import Arm
from densefield.comparison.plan import Plan
from densefield.comparison.schedule import ArmSchedule, WarmUpSchedule, end_of_warm_up
from densefield.comparison.splits import Split
from densefield.outputs.progress import TrainingDisplay
from densefield.training.cache import Cache
from densefield.training.checkpoint import CHECKPOINT_FILE, Tensors, TrainingState, read_checkpoint
from densefield.training.distributed.group import Ranks
from densefield.training.loop import Trainer
from densefield.training.records import RECORD_FILE
from densefield.training.schedule import Progress, Schedule
from densefield.training.settings import TrainingSettings
from densefield.training.volumes import Volumes, prepare_volumes


def is_trained(folder: Path) -> bool:
    """That file is the last one written."""
    return (folder / RECORD_FILE).exists()


class ArmTrainer:
    """It holds the prepared cases of the latest run, which the next one usually needs too. Large ones go in `work`."""

    def __init__(self, plan: Plan, work: Path) -> None:
        self._plan, self._cache = plan, Cache(work)
        self._held: tuple[object, Volumes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cache.remove()

    def warm_up(self, split: Split, cnn: Arm, display: TrainingDisplay) -> None:
        plan, folder = self._plan, self._plan.warm_up_folder(split, cnn)
        if cnn == plan.arms[0]:
            self._train(plan.new_run(split, cnn, plan.steps), WarmUpSchedule, folder, None, display)
        else:
            self._follow(split, cnn, plan.timetable(split).turn, folder, None, display)

    def arm(self, split: Split, arm: Arm, display: TrainingDisplay) -> None:
        plan = self._plan
        warm_up = plan.warm_up_folder(split, arm) if plan.shares_warm_up(arm) else None
        self._follow(split, arm, plan.timetable(split).steps, plan.folder_of(split, arm), warm_up, display)

    def fit(
        self,
        run: TrainingState,
        schedule: Schedule,
        folder: Path,
        display: TrainingDisplay,
        tensors: Tensors | None = None,
    ) -> Trainer:
        volumes = self._volumes(run)
        trainer = Trainer(
            run, folder, Ranks(), self._plan.device, display, time.monotonic(), schedule=schedule, keeps_records=False
        )
        if tensors:
            trainer.branch_from(tensors)
        folder.mkdir(parents=True, exist_ok=True)
        trainer.fit(volumes, nullcontext())
        return trainer

    def _follow(
        self, split: Split, arm: Arm, until: int, folder: Path, warm_up: Path | None, display: TrainingDisplay
    ) -> None:
        timetable, share = self._plan.timetable(split), arm.settings.warm_up
        is_usual = 0 < share == self._plan.settings.warm_up
        attach = timetable.turn if is_usual else end_of_warm_up(share, timetable.steps)
        run = self._plan.new_run(split, arm, timetable.steps)
        self._train(
            run, partial(ArmSchedule, timetable=timetable, attach=attach, until=until), folder, warm_up, display
        )

    def _train(
        self,
        run: TrainingState,
        schedule: Callable[[TrainingSettings, Progress], Schedule],
        folder: Path,
        warm_up: Path | None,
        display: TrainingDisplay,
    ) -> None:
        if is_trained(folder):
            return
        tensors = None
        if source := folder if (folder / CHECKPOINT_FILE).exists() else warm_up:
            stored, tensors = read_checkpoint(source)
            run = replace(run, progress=stored.progress)
        self.fit(run, schedule(run.settings, run.progress), folder, display, tensors).write_records()

    def _volumes(self, run: TrainingState) -> Volumes:
        key = (tuple(run.checksums), run.validation_cases, run.description.preprocessing)
        if self._held is None or self._held[0] != key:
            self._held, plan = None, self._plan
            self._cache.remove()
            names = sorted(run.checksums)
            cases, found = [plan.cases[name] for name in names], [plan.fingerprints[name] for name in names]
            quiet = TrainingDisplay(show=False)
            self._held = key, prepare_volumes(cases, found, run, self._cache, "auto", Ranks(), quiet)
        return self._held[1]
