"""The files around `fit_cases`: opening a run's folder, locking it, resuming from it, and saving in it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import torch

from densefield.checking.findings import FROM_FILES, Findings
from densefield.checking.fingerprint import Fingerprint
from densefield.datasets.cases import Dataset
from densefield.model.model import Model
from densefield.model.storage import (
    CHECKPOINT_FILE,
    DESCRIPTION_FILE,
    RUN_FILES,
    WEIGHTS_FILE,
    holds_model,
    read_config,
)
from densefield.options.base import Precision, check_choice
from densefield.outputs.checks import check_resumable
from densefield.outputs.locks import locked
from densefield.outputs.progress import TrainingDisplay
from densefield.reports.pages import PAGE_FILE
from densefield.training.cache import Cache
from densefield.training.cases import check_same_cases, open_for, with_ignore_label
from densefield.training.checkpoint import TrainingState, read_checkpoint
from densefield.training.distributed.group import Ranks
from densefield.training.fine_tuning import check_apart
from densefield.training.fit import Storage, combine_options, fit_cases
from densefield.training.loop import Recorder, Trainer
from densefield.training.options import CacheMode
from densefield.training.records import RunRecorder
from densefield.training.settings import TrainingSettings, parse_settings
from densefield.training.volumes import Preparation, Volumes

RUN_OUTPUTS = (WEIGHTS_FILE, DESCRIPTION_FILE, *RUN_FILES)
_BUDGET_OPTIONS = ("minutes", "steps")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """What to train and where. It is settled once, before any scan is read, so that every rank has the same."""

    data: Dataset
    folder: Path
    settings: TrainingSettings
    resumed: TrainingState | None  # the run to go on with
    overwrite: bool
    cache: CacheMode
    precision: Precision | None
    # A fold gets these from the run that it is part of.
    planned: TrainingState | None = None
    findings: Findings | None = None


def open_run(
    dataset: Path,
    folder: Path,
    options: Mapping[str, Any],
    *,
    config: str | Path | None,
    resume: bool,
    overwrite: bool,
    cache: CacheMode,
    precision: Precision | None,
) -> RunConfig:
    """Check the arguments of `train`, list the data set, and find any run to resume. Nothing is written."""
    check_choice("cache", cache, get_args(CacheMode))
    if precision is not None:
        check_choice("precision", precision, get_args(Precision))
    options = combine_options(config, options)
    resumed = None
    if resume and (folder / CHECKPOINT_FILE).exists():
        stored, _ = read_checkpoint(folder)
        resumed = with_new_budget(stored, options)
        settings = resumed.settings
        precision = precision or resumed.precision
    else:
        settings = parse_settings(options)
        if settings.init:
            check_apart(Path(settings.init), folder)
            read_config(Path(settings.init))  # so that a wrong folder is reported before the cases are read
    data = open_for(dataset, [settings])
    settings = with_ignore_label(settings, data)
    check_run_folder(folder, [dataset, *data.files], resume=resume, overwrite=overwrite)
    return RunConfig(
        data=data,
        folder=folder,
        settings=settings,
        resumed=resumed,
        overwrite=overwrite,
        cache=cache,
        precision=precision,
    )


def check_run_folder(folder: Path, inputs: Iterable[Path], *, resume: bool, overwrite: bool) -> None:
    outputs = [folder / name for name in RUN_OUTPUTS]
    is_own = holds_model(folder)
    check_resumable(
        folder / CHECKPOINT_FILE, outputs, "run", inputs=inputs, resume=resume, overwrite=overwrite, is_own=is_own
    )


def with_new_budget(run: TrainingState, options: Mapping[str, Any]) -> TrainingState:
    """The run with any budget that `options` give. Any other change would make it another run, and is refused."""
    requested = parse_settings(options, base=run.settings)
    for name in options:
        old_value = getattr(run.settings, name)
        new_value = getattr(requested, name)
        if name not in _BUDGET_OPTIONS and new_value != old_value:
            raise ValueError(
                f"This run began with {name}={old_value!r} and cannot resume with {new_value!r}. "
                "Leave the option out, or start a new run."
            )
    # A new budget replaces both of the old limits.
    settings = replace(run.settings, minutes=None, steps=None)
    if "minutes" in options:
        settings = replace(settings, minutes=requested.minutes)
    if "steps" in options:
        settings = replace(settings, steps=requested.steps)
    if settings == run.settings or not (settings.minutes or settings.steps):
        return run
    return replace(
        run,
        settings=settings,
        description=replace(run.description, largest_component=()),
        progress=replace(run.progress, validated_at=0, stale_validations=0),
        is_finished=False,
        whole_scores=None,
    )


def fold_folder(folder: Path, number: int) -> Path:
    return folder / f"fold-{number}"


def remove_run(folder: Path) -> None:
    """Delete a run's own files. The checkpoint, which marks it, goes last."""
    for name in RUN_OUTPUTS:
        if name != CHECKPOINT_FILE:
            (folder / name).unlink(missing_ok=True)
    Cache(folder).remove()
    (folder / CHECKPOINT_FILE).unlink(missing_ok=True)


def stored_folds(folder: Path) -> list[Path]:
    """The folders of the folds that the run in `folder` lists. Nothing else shows such a folder to be that run's."""
    try:
        run, _ = read_checkpoint(folder)
    except (ValueError, OSError):
        return []
    return [fold_folder(folder, number) for number in range(1, len(run.folds) + 1)]


def remove_folds(folder: Path) -> None:
    """Delete any folds of the run in `folder`, as another run is about to replace it."""
    for fold in stored_folds(folder):
        remove_run(fold)
        with suppress(OSError):  # it holds files of the user's
            fold.rmdir()


def fit_in_folder(job: RunConfig, ranks: Ranks, device: torch.device, *, started: float, progress: bool) -> Model:
    """Do one rank's part of a run, with its folder locked. `started` is on the monotonic clock."""
    display = TrainingDisplay(show=progress and ranks.is_first)
    storage = RunFolder(job, ranks, display)
    lock = ExitStack()

    def undo() -> None:
        storage.withdraw()
        lock.close()  # now, as a launcher may kill this rank once another has ended

    with lock, ranks.failing_together(undo):
        ranks.from_first(lambda: lock.enter_context(locked(job.folder)))
        if job.data.reading:
            display.note(f"Taking {job.data.reading}.")
        result = fit_cases(
            job.data,
            FROM_FILES,
            job.settings,
            device=device,
            precision=job.precision,
            started=started,
            display=display,
            storage=storage,
            ranks=ranks,
        )
        display.note(f"{result.summary}, in {job.folder}")
        display.note(f"The report is {job.folder / PAGE_FILE}")
        storage.finish()
    return result.model


class RunFolder(Storage):
    """Keeps a run's cache, checkpoints and records in its folder."""

    def __init__(self, job: RunConfig, ranks: Ranks, display: TrainingDisplay) -> None:
        self.is_resumed = job.resumed is not None
        self.findings = job.findings
        self._job = job
        self._ranks = ranks
        self._display = display
        self._cache = Cache(job.folder)
        self._cases: Sequence[Fingerprint] = ()

    def planned_run(self, findings: Findings) -> TrainingState | None:
        self._cases = findings.cases
        if self._job.resumed:
            check_same_cases(self._job.resumed.checksums, findings.cases, "run")
        return self._job.resumed or self._job.planned

    def prepare(self, preparation: Preparation) -> Volumes:
        self._ranks.from_first(self._check_no_other_run)
        return self._cache.prepare(preparation, self._job.cache, self._ranks)

    def attach(self, trainer: Trainer) -> Recorder:
        folder = self._job.folder
        recorder = RunRecorder(folder, trainer, cases=self._cases, around_first_checkpoint=self._taking_folder())
        if self._job.resumed:
            # The tensors are read long after the run's progress was, and must be of the same step.
            stored, tensors = read_checkpoint(folder)
            progress = trainer.run.progress
            if stored.progress.step != progress.step or stored.progress.seconds != progress.seconds:
                raise FileExistsError(f"Another process is training in {folder}. Resume when it has ended.")
            trainer.restore(tensors)
            recorder.restore(tensors)
            self._display.note(f"Resuming at step {progress.step}.")
        return recorder

    def finish(self) -> None:
        """Delete the cache of a run that is over, unless the user wants it kept."""
        if self._job.cache == "keep":
            self._display.note(f"{self._cache.folder} holds copies of the scans. Delete it before you share the run.")
        else:
            self._ranks.from_first(self._cache.remove)

    def withdraw(self) -> None:
        """Take back what a run that could not start has put in the cache."""
        if not self._holds_other_run():  # which may be reading the same files
            self._cache.withdraw()

    @contextmanager
    def _taking_folder(self) -> Iterator[None]:
        """The context of the first checkpoint, with which the folder becomes this run's."""
        self._check_no_other_run()
        if self._job.overwrite:
            remove_folds(self._job.folder)
        yield
        self._cache.commit()

    def _check_no_other_run(self) -> None:
        # The run was opened before the lock was taken, and on some shared disks a lock holds within one machine.
        if self._holds_other_run():
            raise FileExistsError(
                f"Another run has begun in {self._job.folder} since this one started. Choose another --out."
            )

    def _holds_other_run(self) -> bool:
        """Whether a run that this one may not replace has appeared, if this one has no checkpoint yet."""
        if self._job.resumed or self._job.overwrite:
            return False
        return (self._job.folder / CHECKPOINT_FILE).exists()
