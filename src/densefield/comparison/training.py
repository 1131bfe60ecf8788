"""Trains the warm-ups and the arms, each from wherever it was left."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from densefield.checking.findings import FROM_FILES
from densefield.comparison.arms import Arm
from densefield.comparison.plan import Plan
from densefield.comparison.schedule import ArmSchedule, WarmUpSchedule, end_of_warm_up
from densefield.comparison.splits import Split
from densefield.model.storage import CHECKPOINT_FILE, read_config
from densefield.outputs.progress import TrainingDisplay
from densefield.training.cache import Cache
from densefield.training.checkpoint import Tensors, TrainingState, read_checkpoint
from densefield.training.distributed.group import Ranks
from densefield.training.loop import Trainer
from densefield.training.records import RECORD_FILE, RunRecorder
from densefield.training.schedule import Progress, Schedule
from densefield.training.settings import TrainingSettings
from densefield.training.volumes import Preparation, Volumes
from densefield.training.whole_validation import validate_whole


def is_trained(folder: Path) -> bool:
    """Whether the run in `folder` has written its last file."""
    return (folder / RECORD_FILE).exists()


class ArmTrainer:
    """Trains the runs of a comparison, one after another.

    It holds the prepared cases of the latest run, which the next one usually needs too. Large ones go in `work`.
    """

    def __init__(self, plan: Plan, work: Path) -> None:
        self._plan = plan
        self._cache = Cache(work)
        self._volumes: Volumes | None = None
        self._volumes_key: object = None  # all that decided them

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cache.remove()

    def warm_up(self, split: Split, cnn: Arm, display: TrainingDisplay) -> None:
        """Train a CNN's warm-up. That of the first arm decides the timetable, which all the other runs follow."""
        plan = self._plan
        folder = plan.warm_up_folder(split, cnn)
        if cnn == plan.arms[0]:
            run = plan.new_run(split, cnn, plan.steps)
            self._finish_run(cnn, run, WarmUpSchedule, folder, display, warm_up=None)
        else:
            self._follow_timetable(split, cnn, folder, display, until=plan.timetable(split).turn, warm_up=None)

    def arm(self, split: Split, arm: Arm, display: TrainingDisplay) -> None:
        """Train an arm to the end, from its CNN's warm-up if it shares that."""
        plan = self._plan
        warm_up = None
        if plan.shares_warm_up(arm):
            warm_up = plan.warm_up_folder(split, arm)
        folder = plan.folder_of(split, arm)
        self._follow_timetable(split, arm, folder, display, until=plan.timetable(split).steps, warm_up=warm_up)

    def fit(
        self,
        arm: Arm,
        run: TrainingState,
        schedule: Schedule,
        folder: Path,
        display: TrainingDisplay,
        tensors: Tensors | None = None,
        *,
        chooses_postprocessing: bool = False,
    ) -> RunRecorder:
        """Train `run`, from any `tensors`, with only checkpoints in `folder`. The result can write the other files."""
        volumes = self._prepare(self._plan.source_of(arm), run)
        trainer = Trainer(run, Ranks(), self._plan.device, display, time.monotonic(), schedule=schedule)
        recorder = RunRecorder(folder, trainer, checkpoints_only=True)
        if tensors:
            trainer.branch_from(tensors)
            recorder.restore(tensors)
        folder.mkdir(parents=True, exist_ok=True)
        trainer.fit(volumes, recorder)
        if chooses_postprocessing:
            trainer.run = validate_whole(run, trainer.best_model(), volumes, Ranks())
        return recorder

    def _follow_timetable(
        self, split: Split, arm: Arm, folder: Path, display: TrainingDisplay, *, until: int, warm_up: Path | None
    ) -> None:
        timetable = self._plan.timetable(split)
        share = arm.settings.warm_up
        if share > 0 and share == self._plan.settings.warm_up:
            attach = timetable.turn
        else:
            attach = end_of_warm_up(share, timetable.steps)
        run = self._plan.new_run(split, arm, timetable.steps)
        make_schedule = partial(ArmSchedule, timetable=timetable, attach=attach, until=until)
        first_folder = self._plan.folder_of(split, self._plan.arms[0])
        postprocesses = self._plan.postprocesses and folder == self._plan.folder_of(split, arm)
        if postprocesses and folder != first_folder:
            first_model, _ = read_config(first_folder)
            chosen = first_model.largest_component
            run = replace(run, description=replace(run.description, largest_component=chosen))
        chooses = postprocesses and folder == first_folder
        self._finish_run(arm, run, make_schedule, folder, display, warm_up=warm_up, chooses_postprocessing=chooses)

    def _finish_run(
        self,
        arm: Arm,
        run: TrainingState,
        make_schedule: Callable[[TrainingSettings, Progress], Schedule],
        folder: Path,
        display: TrainingDisplay,
        *,
        warm_up: Path | None,
        chooses_postprocessing: bool = False,
    ) -> None:
        """Train what is left of a run: from its own checkpoint, or else from `warm_up`, or else from the start."""
        if is_trained(folder):
            return
        source = warm_up
        if (folder / CHECKPOINT_FILE).exists():
            source = folder
        tensors = None
        if source is not None:
            stored, tensors = read_checkpoint(source)
            run = replace(run, progress=stored.progress)
        schedule = make_schedule(run.settings, run.progress)
        recorder = self.fit(arm, run, schedule, folder, display, tensors, chooses_postprocessing=chooses_postprocessing)
        recorder.write_records()

    def _prepare(self, source: Plan, run: TrainingState) -> Volumes:
        key = (tuple(run.checksums.items()), run.validation_cases, run.description.preprocessing)
        if self._volumes is not None and self._volumes_key == key:
            return self._volumes
        self._volumes = None  # to free their memory first
        self._cache.remove()
        names = sorted(run.checksums)
        cases = [source.cases[name] for name in names]
        fingerprints = [source.fingerprints[name] for name in names]
        preparation = Preparation(run, cases, fingerprints, FROM_FILES, TrainingDisplay(show=False))
        self._volumes = self._cache.prepare(preparation, "auto", Ranks())
        self._volumes_key = key
        return self._volumes
