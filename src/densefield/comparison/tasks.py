"""Run the warm-ups and arms that are still to do, in one process or shared out between several.

The processes agree through files in the work folder: one that creates `N.taken` does task N, and then creates `N.done`.
A finished task is known by its own files, so resuming needs no list of them.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from densefield.comparison.arms import Arm
from densefield.comparison.plan import WORK_FOLDER, Plan
from densefield.comparison.scores import ArmScores, predict_and_score, read_scores, score_name, write_scores
from densefield.comparison.splits import Split
from densefield.comparison.training import ArmTrainer, is_trained
from densefield.comparison.tuned_arm import tune_and_score
from densefield.datasets.cases import Case
from densefield.datasets.loading import load_case
from densefield.devices import device_of_job
from densefield.images.image import Image
from densefield.images.labels import read_labels
from densefield.metrics.components import keep_largest_components
from densefield.metrics.statistics import summarize
from densefield.model.model import load
from densefield.outputs.progress import ArmDisplay
from densefield.training.distributed.launcher import launch
from densefield.training.distributed.placement import Placement

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class _Task:
    """In one split, either a CNN's warm-up, or the rest of an arm's training together with its test."""

    split: Split
    arm: Arm
    is_warm_up: bool = False


def run_tasks(plan: Plan, jobs: int, *, progress: bool) -> None:
    """Train and score every arm in every split, apart from what an earlier call has finished."""
    tasks = _unfinished_tasks(plan)
    processes = min(jobs, len(tasks))
    if processes > 1:
        worker = partial(_run_worker, plan, tasks, progress)
        launch(worker, processes, torch.get_num_threads(), option="--jobs")
    else:
        _run_worker(plan, tasks, progress, placement=None)


def _unfinished_tasks(plan: Plan) -> list[_Task]:
    tasks = []
    for split in plan.splits:
        for arm in plan.arms:
            if arm.is_cnn and not is_trained(plan.warm_up_folder(split, arm)):
                tasks.append(_Task(split, arm, is_warm_up=True))
        for arm in plan.arms:
            if arm.kind != "outside" and read_scores(plan, split, arm) is None:
                tasks.append(_Task(split, arm))
    return tasks


def _prerequisites(plan: Plan, task: _Task) -> set[_Task]:
    """Return the tasks that must be done before this one can start."""
    cnn = plan.cnn_of(task.arm)
    if not task.arm.is_trained:
        return {_Task(task.split, cnn)}
    # The first CNN's warm-up fixes the timetable that all other training follows.
    prerequisites = {_Task(task.split, plan.arms[0], is_warm_up=True)}
    if plan.shares_warm_up(task.arm):
        prerequisites.add(_Task(task.split, cnn, is_warm_up=True))
    if plan.postprocesses and not task.is_warm_up:
        prerequisites.add(_Task(task.split, plan.arms[0]))
    prerequisites.discard(task)
    return prerequisites


def _run_worker(plan: Plan, tasks: Sequence[_Task], progress: bool, placement: Placement | None) -> None:
    """Do tasks until none is left. `placement` is None if this is the only process."""
    work_folder = plan.folder / WORK_FOLDER
    rank = 0
    if placement is not None:
        rank = placement.rank
        plan = replace(plan, device=device_of_job(plan.device, rank))
    with ArmTrainer(plan, work_folder / str(rank)) as trainer:
        for index in _ready_tasks(plan, tasks, work_folder):
            if not _claim(work_folder / f"{index}.taken"):
                continue
            task = tasks[index]
            title = f"[{index + 1}/{len(tasks)}] split {task.split.number}, {task.arm.title}"
            display = ArmDisplay(title, show=progress, has_bar=placement is None)
            outcome = _run_task(plan, task, trainer, display)
            display.finish(outcome)
            _done_file(work_folder, index).touch()


def _ready_tasks(plan: Plan, tasks: Sequence[_Task], work_folder: Path) -> Iterator[int]:
    """Yield the index of every task once, always the first whose prerequisites are done, and wait if there is none."""
    done_files = {task: _done_file(work_folder, index) for index, task in enumerate(tasks)}
    awaited_files = {}
    for index, task in enumerate(tasks):
        # A prerequisite that is not among the tasks was finished by an earlier call.
        awaited_files[index] = [done_files[other] for other in _prerequisites(plan, task) if other in done_files]

    while awaited_files:
        ready = _first_ready(awaited_files)
        if ready is None:
            time.sleep(_POLL_SECONDS)
        else:
            del awaited_files[ready]
            yield ready


def _first_ready(awaited_files: Mapping[int, Sequence[Path]]) -> int | None:
    for index, files in awaited_files.items():
        if all(file.exists() for file in files):
            return index
    return None


def _done_file(work_folder: Path, index: int) -> Path:
    return work_folder / f"{index}.done"


def _claim(path: Path) -> bool:
    """Create the file, and return whether this process was the first to."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _run_task(plan: Plan, task: _Task, trainer: ArmTrainer, display: ArmDisplay) -> str:
    """Do one task, and return a few words on its outcome."""
    split = task.split
    arm = task.arm
    try:
        if task.is_warm_up:
            trainer.warm_up(split, arm, display)
            return _describe_warm_up(plan, split)
        if arm.is_trained:
            trainer.arm(split, arm, display)
        scores = _test_arm(plan, split, arm)
    except ValueError as error:
        raise ValueError(f"In split {split.number}, {arm.title}: {error}") from error
    write_scores(plan.folder_of(split, arm), scores)
    dice = summarize(list(scores.cases.values()), plan.scored_labels)["mean"]["dice"]
    if dice is None:
        return "scored"
    return f"test {score_name(scores.cases.values())} {dice:.4f}"


def _describe_warm_up(plan: Plan, split: Split) -> str:
    timetable = plan.timetable(split)
    text = f"the first {timetable.turn:,} of {timetable.steps:,} steps"
    if timetable.has_stalled:
        text += ", as validation had stopped improving"
    return text


def _test_arm(plan: Plan, split: Split, arm: Arm) -> ArmScores:
    """Predict and score the split's test cases."""
    model_arm = plan.model_arm_of(arm)
    model = load(plan.folder_of(split, model_arm), device=plan.device)

    def predict(case: Case) -> Image:
        loaded = load_case(replace(case, label=None))
        # The case was checked beside all the others, of which one split's model has seen only some.
        return model.predict(loaded.image, mask=loaded.mask, precision=plan.precision, allow_unusual=True).labels

    def keep_largest(case: Case) -> Image:
        labels = read_labels(plan.prediction_file(split, model_arm, case), axes=case.axes)
        background, *foreground = plan.label_values
        largest = keep_largest_components(labels.data[0], foreground, background)
        return model.description.as_drawn(replace(labels, data=largest[None]))

    if arm.kind == "postproc":
        return tune_and_score(plan, split, arm, model)
    if arm.kind == "largest-component":
        return predict_and_score(plan, split, arm, keep_largest)
    return predict_and_score(plan, split, arm, predict)
