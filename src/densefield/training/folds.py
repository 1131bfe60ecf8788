"""Cross-validation: a run for each fold, all with one plan, and the ensemble of their models.

The folder's own checkpoint holds that plan and the folds. Each fold's folder is an ordinary run.

A fold draws its validation cases from its own training cases, so a test case chooses neither its weights nor its
post-processing.
"""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, replace

import torch

from densefield.checking.coverage import Coverage
from densefield.checking.findings import FROM_FILES, Findings
from densefield.model.model import Model, build_model, load
from densefield.model.storage import CHECKPOINT_FILE, save_model
from densefield.outputs.checks import check_outputs
from densefield.outputs.locks import locked
from densefield.outputs.progress import TrainingDisplay
from densefield.outputs.tables import write_json
from densefield.prediction.training_scans import RECORD_FILE
from densefield.reports.pages import PAGE_FILE
from densefield.training.cases import check_same_cases, checked_cases
from densefield.training.checkpoint import TrainingState, read_checkpoint, write_checkpoint
from densefield.training.distributed.group import Ranks
from densefield.training.fit import plan_run
from densefield.training.records import TEST_FILE, describe_scans
from densefield.training.run_folder import (
    RUN_OUTPUTS,
    RunConfig,
    check_run_folder,
    fit_in_folder,
    fold_folder,
    remove_folds,
    remove_run,
    stored_folds,
    with_new_budget,
)
from densefield.training.schedule import Progress
from densefield.training.settings import TrainingSettings
from densefield.training.splits import check_listed_splits, choose_folds, choose_validation, validated_on, without_cases
from densefield.training.volumes import Preparation


def fit_folds(job: RunConfig, ranks: Ranks, device: torch.device, *, started: float, progress: bool) -> Model:
    """Do one rank's part of each fold that is not finished, and return the ensemble."""
    display = TrainingDisplay(show=progress and ranks.is_first)
    # Every case is tested once, so the data set's own validation cases are like any others.
    job = replace(job, data=job.data.with_each(lambda case: replace(case, is_validation=False)))
    with ExitStack() as lock:
        with ranks.failing_together(lock.close):
            ranks.from_first(lambda: lock.enter_context(locked(job.folder)))
            is_resumed = job.resumed is not None
            findings = checked_cases(job.data, job.data.cases, job.settings, ranks, display.show, is_resumed=is_resumed)
            run, fold_jobs = ranks.from_first(lambda: _begin(job, findings, device))

        for fold_job in fold_jobs:
            display.note(f"Training {fold_job.folder.name} of {len(run.folds)}.")
            fit_in_folder(replace(fold_job, findings=findings), ranks, device, started=started, progress=progress)
            started = time.monotonic()

        with ranks.failing_together(lock.close):
            ranks.from_first(lambda: _save_ensemble(job, run, findings))
            display.note(f"The ensemble of the {len(run.folds)} models is in {job.folder}")
            return load(job.folder, device=device)


def _begin(job: RunConfig, findings: Findings, device: torch.device) -> tuple[TrainingState, list[RunConfig]]:
    """Plan the run or take it up, make the folder its own, and list the folds that are not finished.

    Nothing is removed until every check has passed.
    """
    folder = job.folder
    if job.resumed:
        check_same_cases(job.resumed.checksums, findings.cases, "run")
        run = job.resumed
    else:
        run = _plan(job, findings, device)
        _check_folders(job, len(run.folds))
        remove_folds(folder)
        remove_run(folder)
    run = replace(run, precision=job.precision)
    for stale in (PAGE_FILE, TEST_FILE):
        (folder / stale).unlink(missing_ok=True)
    write_checkpoint(folder, run, {})
    fold_jobs = [_fold_job(job, run, findings, number) for number in range(1, len(run.folds) + 1)]
    return run, [fold_job for fold_job in fold_jobs if not _is_finished(fold_job)]


def _is_finished(job: RunConfig) -> bool:
    """The page is the last file that a run writes."""
    return job.resumed is not None and job.resumed.is_finished and (job.folder / PAGE_FILE).exists()


def _plan(job: RunConfig, findings: Findings, device: torch.device) -> TrainingState:
    """Plan from all the cases, since the models of an ensemble must see a scan alike."""
    check_listed_splits(job.data, findings)
    folds = choose_folds(findings, job.settings)
    run = plan_run(findings, job.data, _fold_settings(job.settings, 1), device, job.precision, (), ())
    # Each of these may refuse, and should do so before an earlier run is replaced.
    build_model(run.description, seed=0, pretrained=run.settings.starting_weights)
    Preparation(run, job.data.cases, findings.cases, FROM_FILES, TrainingDisplay(show=False))
    return replace(run, settings=replace(job.settings, batch_size=run.settings.batch_size), folds=folds)


def _check_folders(job: RunConfig, count: int) -> None:
    """Refuse to replace anything unasked. The run's own folder is checked again, now that it is locked."""
    check_run_folder(job.folder, job.data.files, resume=False, overwrite=job.overwrite)
    own_folds = stored_folds(job.folder)
    for number in range(1, count + 1):
        folder = fold_folder(job.folder, number)
        outputs = [folder / name for name in RUN_OUTPUTS]
        if folder not in own_folds and any(path.exists() for path in outputs):
            raise FileExistsError(
                f"{folder} is in the way, and is no fold of this run. Move it, or choose another --out."
            )
        check_outputs(outputs, inputs=job.data.files, overwrite=True)


def _fold_settings(settings: TrainingSettings, number: int) -> TrainingSettings:
    assert settings.folds is not None
    minutes = None
    if settings.minutes or not settings.steps:
        minutes = settings.seconds / 60 / settings.folds
    return replace(settings, folds=None, minutes=minutes, seed=settings.seed + number - 1)


def _fold_job(job: RunConfig, run: TrainingState, findings: Findings, number: int) -> RunConfig:
    folder = fold_folder(job.folder, number)
    settings = _fold_settings(run.settings, number)
    job = replace(job, folder=folder, settings=settings, resumed=None, overwrite=False)
    if (folder / CHECKPOINT_FILE).exists():
        stored, _ = read_checkpoint(folder)
        if stored.test_cases != run.folds[number - 1]:
            raise FileExistsError(f"{folder} holds another run than this fold's. Move it, and resume again.")
        return replace(job, resumed=with_new_budget(stored, {"minutes": settings.minutes, "steps": settings.steps}))
    test = run.folds[number - 1]
    validation = choose_validation(without_cases(findings.cases, test), settings)
    training = without_cases(findings.cases, (*validation, *test))
    planned = replace(
        run,
        settings=settings,
        validation_cases=validation,
        test_cases=test,
        coverage=Coverage.of(training),
        validated_on=validated_on(findings.cases, validation, test),
        progress=Progress(),
        folds=(),
    )
    return replace(job, planned=planned)


def _save_ensemble(job: RunConfig, run: TrainingState, findings: Findings) -> None:
    """Store the folds' models as one, with the post-processing that most of them chose."""
    count = len(run.folds)
    weights: dict[str, torch.Tensor] = {}
    votes: Counter[int] = Counter()
    voters = 0
    for index in range(count):
        folder = fold_folder(job.folder, index + 1)
        member = load(folder)
        fold, _ = read_checkpoint(folder)
        if fold.whole_scores is not None or fold.is_judged_by_strokes:
            voters += 1
        weights |= member.state_dict(prefix=f"folds.{index}.")
        votes.update(member.description.largest_component)
    cleaned = tuple(label for label in run.description.label_values if votes[label] > voters / 2)
    record = {"settings": asdict(run.settings), "folds": run.folds, "scans": describe_scans(findings.cases, run)}
    write_json(job.folder / RECORD_FILE, record)
    save_model(job.folder, replace(run.description, members=count, largest_component=cleaned), weights)
