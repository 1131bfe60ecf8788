"""The warm-ups and arms that are still to do, shared out between processes if there are several."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from densefield.comparison.arms import Arm
from densefield.comparison.plan import WORK_FOLDER, Plan
from densefield.comparison.postprocessing import postprocess
from densefield.comparison.scores import ArmScores, predict_and_score, read_scores, write_scores
from densefield.comparison.splits import Split
from densefield.comparison.training import ArmTrainer, is_trained
from densefield.datasets.cases import Case
from densefield.datasets.loading import load_case
from densefield.images.image import Image
from densefield.images.labels import read_labels
from densefield.metrics.components import keep_largest_components
from densefield.metrics.statistics import summarize
from densefield.model.model import load
from densefield.outputs.progress import ArmDisplay
from densefield.training.distributed.launcher import launch
from densefield.training.distributed.placement import Placement

_SECONDS_BETWEEN_LOOKS = 0.2


@dataclass(frozen=True)
class _Task:
    split: Split
    arm: Arm
    is_warm_up: bool = False


def run_tasks(plan: Plan, jobs: int, *, progress: bool) -> None:
    tasks = [_Task(split, arm, True) for split in plan.splits for arm in plan.arms if arm.is_cnn]
    tasks = [task for task in tasks if not is_trained(plan.warm_up_folder(task.split, task.arm))]
    own = [(split, arm) for split in plan.splits for arm in plan.arms if arm.kind != "outside"]
    tasks += [_Task(split, arm) for split, arm in own if read_scores(plan, split, arm) is None]
    tasks.sort(key=lambda task: task.split.number)
    if min(jobs, len(tasks)) > 1:
        launch(partial(_work, plan, tasks, progress), min(jobs, len(tasks)), torch.get_num_threads(), option="--jobs")
    else:
        _work(plan, tasks, progress, None)


def _work(plan: Plan, tasks: Sequence[_Task], progress: bool, placement: Placement | None) -> None:
    """Take the first task that is ready and that no other process has taken, until none is left."""
    work, numbers = plan.folder / WORK_FOLDER, {task: number for number, task in enumerate(tasks)}
    needs = [[numbers[first] for first in _before(plan, task) if first in numbers] for task in tasks]
    waiting = list(range(len(tasks)))
    with ArmTrainer(plan, work / str(placement.rank if placement else 0)) as trainer:
        while waiting:
            ready = (number for number in waiting if all((work / f"{first}.done").exists() for first in needs[number]))
            if (number := next(ready, None)) is None:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
                continue
            waiting.remove(number)
            if _claim(work / f"{number}.taken"):
                task = tasks[number]
                title = f"[{number + 1}/{len(tasks)}] split {task.split.number}, {task.arm.title}"
                display = ArmDisplay(title, show=progress, has_bar=placement is None)
                display.finish(_do(plan, task, trainer, display))
                (work / f"{number}.done").touch()


def _before(plan: Plan, task: _Task) -> set[_Task]:
    split, arm = task.split, task.arm
    if not arm.is_trained:
        return {_Task(split, plan.cnn_of(arm))}
    warm_ups = {_Task(split, plan.arms[0], True)}
    return (warm_ups | {_Task(split, plan.cnn_of(arm), True)} if plan.shares_warm_up(arm) else warm_ups) - {task}


def _claim(path: Path) -> bool:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _do(plan: Plan, task: _Task, trainer: ArmTrainer, display: ArmDisplay) -> str:
    """Returns a few words on the outcome."""
    split, arm = task.split, task.arm
    try:
        if task.is_warm_up:
            trainer.warm_up(split, arm, display)
            timetable = plan.timetable(split)
            why = ", as validation had stopped improving" * timetable.has_stalled
            return f"the first {timetable.turn:,} of {timetable.steps:,} steps{why}"
        if arm.is_trained:
            trainer.arm(split, arm, display)
        scores = _test(plan, split, arm)
    except ValueError as error:
        raise ValueError(f"In split {split.number}, {arm.title}: {error}") from error
    write_scores(plan.folder_of(split, arm), scores)
    dice = summarize(list(scores.cases.values()), plan.scored_labels)["mean"]["dice"]
    return "scored" if dice is None else f"test Dice {dice:.4f}"


def _test(plan: Plan, split: Split, arm: Arm) -> ArmScores:
    source = plan.source_of(arm)
    model = load(plan.folder_of(split, source), device=plan.device)

    def predicted(case: Case) -> Image:
        loaded = load_case(replace(case, label=None))
        return model.predict(loaded.image, mask=loaded.mask).labels

    def pruned(case: Case) -> Image:
        labels = read_labels(plan.prediction_file(split, source, case), axes=case.axes)
        background, *foreground = plan.label_values
        kept = keep_largest_components(labels.data[0], foreground, background)
        return model.description.as_drawn(replace(labels, data=kept[None]))

    if arm.kind == "postproc":
        return postprocess(plan, split, arm, model)
    return predict_and_score(plan, split, arm, predicted if arm.is_trained else pruned)
