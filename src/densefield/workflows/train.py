"""Train a U-Net and its CRF on a data set."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError

from densefield.datasets import Case, Dataset, open_dataset
from densefield.datasets.fingerprint import Fingerprint, fingerprint, load_canonical
from densefield.datasets.patches import Volume
from densefield.datasets.preprocessing import require_memory, resample_classes
from densefield.reports.progress import TrainingDisplay, counted
from densefield.saved.description import Description
from densefield.saved.devices import choose_device
from densefield.saved.folder import DESCRIPTION_FILE, WEIGHTS_FILE, load
from densefield.saved.model import Model
from densefield.workflows.outputs import check_outputs
from densefield.workflows.training.checkpoint import CHECKPOINT_FILE, Run, read_checkpoint
from densefield.workflows.training.loop import CURVES_FILE, HISTORY_FILE, RECORD_FILE, Trainer
from densefield.workflows.training.planning import (
    check_cases,
    choose_validation,
    plan,
    resampled_shapes,
    summarize_plan,
)
from densefield.workflows.training.schedule import Progress
from densefield.workflows.training.settings import TrainingSettings

_FILES = (WEIGHTS_FILE, DESCRIPTION_FILE, CHECKPOINT_FILE, HISTORY_FILE, CURVES_FILE, RECORD_FILE)


def train(
    dataset: str | Path,
    out: str | Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Train on the labelled cases of `dataset`, keep the best model in the folder `out`, and return it.

    Args:
        resume: Go on from the checkpoint in `out`, with its settings. Only the budget may change.
        overwrite: Replace an earlier run in `out`.
        settings: The command's options, such as `crf="intensity"` or `minutes=20`: see `TrainingSettings`.
    """
    started, folder, target = time.monotonic(), Path(out), choose_device(device)
    chosen, display = _settings(settings), TrainingDisplay(show=progress)
    data = open_dataset(Path(dataset))
    resuming = resume and (folder / CHECKPOINT_FILE).exists()
    _check_folder(folder, data, resume=resume, overwrite=overwrite)
    if resuming:
        run, tensors = read_checkpoint(folder)
        run = _with_budget(run, {name: getattr(chosen, name) for name in settings})

    cases = [fingerprint(case) for case in counted(data.cases, "Checking cases", show=progress)]
    if resuming:
        _check_same_cases(run, cases)
    else:
        run = _new_run(cases, data, chosen, target)
    display.note(summarize_plan(run.description))
    training, validation = _load_volumes(data, cases, run, display)

    trainer = Trainer(run, folder, target, display, started)
    if resuming:
        trainer.restore(tensors)
        display.note(f"Resuming at step {run.progress.step}.")
    folder.mkdir(parents=True, exist_ok=True)
    trainer.fit(training, validation)
    return load(folder, device=target)


def _settings(given: Mapping[str, Any]) -> TrainingSettings:
    known = [field.name for field in fields(TrainingSettings)]
    if unknown := sorted(given.keys() - known):
        raise ValueError(f"There is no setting {unknown[0]!r}. The settings are {', '.join(known)}.")
    try:
        return TypeAdapter(TrainingSettings).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise first["ctx"]["error"] from None
        raise ValueError(f"{first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None


def _check_folder(folder: Path, data: Dataset, *, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise ValueError("--resume goes on with a run and --overwrite replaces it: choose one.")
    has_checkpoint = (folder / CHECKPOINT_FILE).exists()
    if has_checkpoint and not (resume or overwrite):
        raise FileExistsError(
            f"{folder} already holds a run. Pass --resume to go on with it or --overwrite to replace it, "
            "or choose another --out."
        )
    inputs = (path for case in data.cases for path in (*case.images, case.label) if path)
    check_outputs((folder / name for name in _FILES), inputs=inputs, overwrite=overwrite or has_checkpoint)


def _new_run(cases: Sequence[Fingerprint], data: Dataset, settings: TrainingSettings, device: torch.device) -> Run:
    label_values = check_cases(cases, data)
    validation = choose_validation(cases, settings)
    training = [case for case in cases if case.name not in validation]
    return Run(
        settings=settings,
        description=plan(training, label_values, data, settings, device),
        checksums={case.name: case.checksum for case in cases},
        validation_cases=validation,
        progress=Progress(),
    )


def _with_budget(run: Run, given: Mapping[str, Any]) -> Run:
    """A budget given on resuming replaces the old one. Any other change would make it another run."""
    budget: dict[str, Any] = {name: given.get(name) for name in ("minutes", "steps")}
    for name, value in given.items():
        if name not in budget and value != getattr(run.settings, name):
            raise ValueError(
                f"This run began with {name}={getattr(run.settings, name)!r} and cannot resume with {value!r}. "
                "Leave the option out, or start a new run."
            )
    settings = replace(run.settings, **budget)
    if settings == run.settings or not any(budget.values()):
        return run
    return replace(run, settings=settings, progress=replace(run.progress, validated_at=0, stale_validations=0))


def _check_same_cases(run: Run, cases: Sequence[Fingerprint]) -> None:
    differences = run.checksums.items() ^ {(case.name, case.checksum) for case in cases}
    if changed := sorted({name for name, _ in differences}):
        raise ValueError(
            f"{len(changed)} case(s) were added, removed or changed since this run began, among them "
            f"{', '.join(changed[:5])}. Resume with the same data set, or start a new run."
        )


def _load_volumes(
    data: Dataset, cases: Sequence[Fingerprint], run: Run, display: TrainingDisplay
) -> tuple[list[Volume], list[Volume]]:
    preprocessing = run.description.preprocessing
    require_memory(
        resampled_shapes(cases, preprocessing),
        4 * len(preprocessing.normalization) + 1,
        f"At a spacing of {preprocessing.spacing}, the data set",
        "Check the spacings in the headers, or pass a coarser --spacing.",
    )
    training: list[Volume] = []
    validation: list[Volume] = []
    for case in counted(data.cases, "Preparing cases", show=display.show):
        (validation if case.name in run.validation_cases else training).append(_volume(case, run.description))
    found = {index for volume in training for index in np.unique(volume.classes).tolist()}
    if lost := [value for index, value in enumerate(run.description.label_values) if index not in found]:
        raise ValueError(
            f"At a spacing of {preprocessing.spacing}, no training voxel is left of label {lost[0]}. "
            "Pass a finer --spacing."
        )
    if not validation:
        display.note("No case is kept for validation, so the scores below are on training cases and flatter.")
    else:
        display.note(f"Training on {len(training)} cases and validating on {len(validation)}.")
    return training, validation or training


def _volume(case: Case, description: Description) -> Volume:
    image, labels = load_canonical(case)
    prepared = description.preprocessing(image.data, image.spacing)
    order = np.argsort(description.label_values).astype(np.uint8)
    classes = order[np.searchsorted(np.sort(description.label_values), labels)]
    return Volume.of(prepared, resample_classes(classes, len(description.label_values), prepared.shape[1:]))
