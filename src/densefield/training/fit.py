"""What each rank does with a job: check the cases, plan, prepare them and fit."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypeVar

import torch

from densefield.checking.findings import Findings
from densefield.checking.fingerprint import Fingerprint
from densefield.datasets.cases import Case, Dataset
from densefield.outputs.checks import locked
from densefield.outputs.progress import TrainingDisplay
from densefield.reports.pages import PAGE_FILE
from densefield.training.cache import Cache
from densefield.training.cases import check_same_cases, checked_cases
from densefield.training.checkpoint import Tensors, TrainingState, read_checkpoint
from densefield.training.distributed.group import Ranks
from densefield.training.loop import Trainer
from densefield.training.planning import aligned, plan, plan_lines
from densefield.training.run_config import RunConfig
from densefield.training.schedule import Progress
from densefield.training.settings import TrainingSettings
from densefield.training.sizing import batch_size
from densefield.training.splits import choose_test, choose_validation
from densefield.training.volumes import prepare_volumes

_Named = TypeVar("_Named", Case, Fingerprint)


def run_job(job: RunConfig, ranks: Ranks, device: torch.device, *, started: float, progress: bool) -> None:
    """`started` is on the monotonic clock."""
    display, cache, lock = TrainingDisplay(show=progress and ranks.is_first), Cache(job.folder), ExitStack()

    def undo() -> None:
        if not job.is_forestalled:  # a run that came first may be reading the same files of the cache
            cache.withdraw()
        lock.close()  # now, as a launcher may kill this rank once another has ended

    with lock, ranks.failing_together(undo):
        ranks.from_first(lambda: lock.enter_context(locked(job.folder)))
        if job.data.reading:
            display.note(f"Taking {job.data.reading}.")
        findings = checked_cases(job.data, job.data.cases, job.settings, ranks, display.show)
        if job.resumed:
            check_same_cases(job.resumed.checksums, findings.cases, "run")
        # The plan depends on the device, so only one rank may make it.
        run = job.resumed or ranks.from_first(lambda: _new_run(findings, job.data, job.settings, device))
        run = replace(run, precision=job.precision)
        display.note(aligned(plan_lines(run.description)))
        trainer = Trainer(run, job.folder, ranks, device, display, started)
        ranks.from_first(lambda: _check_not_forestalled(job))
        files, cases = _without(job.data.cases, run.test_cases), _without(findings.cases, run.test_cases)
        volumes = prepare_volumes(files, cases, run, cache, job.cache, ranks, display)
        if job.resumed:
            trainer.restore(_tensors_of(run, job))
            display.note(f"Resuming at step {run.progress.step}.")
        trainer.fit(volumes, around_first_checkpoint=_taking_folder(job, cache))
        display.note(f"The report is {job.folder / PAGE_FILE}")
        if job.cache == "keep":
            display.note(f"{cache.folder} holds copies of the scans. Delete it before you share the run.")
        else:
            ranks.from_first(cache.remove)


@contextmanager
def _taking_folder(job: RunConfig, cache: Cache) -> Iterator[None]:
    _check_not_forestalled(job)
    yield
    cache.commit()


def _check_not_forestalled(job: RunConfig) -> None:
    """The job was opened before the lock was taken, and on some shared disks a lock holds within one machine."""
    if job.is_forestalled:
        raise FileExistsError(f"Another run has begun in {job.folder} since this one started. Choose another --out.")


def _tensors_of(run: TrainingState, job: RunConfig) -> Tensors:
    """They are read long after the run's progress was, and must be of the same step."""
    stored, tensors = read_checkpoint(job.folder)
    if (stored.progress.step, stored.progress.seconds) != (run.progress.step, run.progress.seconds):
        raise FileExistsError(f"Another process is training in {job.folder}. Resume when it has ended.")
    return tensors


def _without(cases: Iterable[_Named], names: Iterable[str]) -> list[_Named]:
    left_out = set(names)
    return [case for case in cases if case.name not in left_out]


def _new_run(findings: Findings, data: Dataset, settings: TrainingSettings, device: torch.device) -> TrainingState:
    own = tuple(case.name for case in data.cases if case.is_validation)
    test = choose_test(_without(findings.cases, own), settings)
    cases = _without(findings.cases, test)
    validation = own or choose_validation(cases, settings)
    training = _without(cases, validation)
    description = plan(
        training, findings.label_values, replace(data, label_names=findings.label_names), settings, device
    )
    return TrainingState(
        settings=replace(settings, batch_size=batch_size(settings, description.network.axes)),
        description=description,
        checksums={case.name: case.checksum for case in findings.cases},
        validation_cases=validation,
        test_cases=test,
        progress=Progress(),
    )
