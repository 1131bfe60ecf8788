"""Train a network and its CRF on a data set."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from densefield.datasets import Dataset, open_dataset
from densefield.datasets.checks import Findings, examine
from densefield.datasets.checks.problem import abridged
from densefield.datasets.fingerprint import Fingerprint
from densefield.images.label_codes import as_label
from densefield.networks.timm_encoder import published_config
from densefield.reports.progress import TrainingDisplay, counted
from densefield.saved.devices import choose_device
from densefield.saved.folder import DESCRIPTION_FILE, WEIGHTS_FILE, load
from densefield.saved.model import Model
from densefield.workflows.outputs import check_resumable
from densefield.workflows.training.checkpoint import CHECKPOINT_FILE, Run, read_checkpoint
from densefield.workflows.training.loop import RECORD_FILES, Trainer
from densefield.workflows.training.planning import plan, summarize_plan
from densefield.workflows.training.schedule import Progress
from densefield.workflows.training.settings import TrainingSettings, parse_settings, read_config
from densefield.workflows.training.sizing import batch_size
from densefield.workflows.training.validation_cases import choose_validation
from densefield.workflows.training.volumes import load_volumes

_FILES = (WEIGHTS_FILE, DESCRIPTION_FILE, CHECKPOINT_FILE, *RECORD_FILES)


def train(
    dataset: str | Path,
    out: str | Path,
    *,
    config: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Train on the labelled cases of `dataset`, keep the best model in the folder `out`, and return it.

    Args:
        config: A TOML file of settings. Keywords override it, and it overrides a preset.
        resume: Go on from the checkpoint in `out`, with its settings. Only the budget may change.
        overwrite: Replace an earlier run in `out`.
        settings: The command's options, such as `crf="intensity"` or `minutes=20`, and `kernels`.
    """
    started, folder, target = time.monotonic(), Path(out), choose_device(device)
    given = (read_config(Path(config)) if config else {}) | settings
    display = TrainingDisplay(show=progress)
    resuming = resume and (folder / CHECKPOINT_FILE).exists()
    if resuming:
        run, tensors = read_checkpoint(folder)
        run = _with_budget(run, given)
    chosen = run.settings if resuming else parse_settings(given)
    if chosen.timm_name:
        published_config(chosen.timm_name)  # a wrong name is reported before the data are read
    data = open_dataset(dataset, label_file=chosen.label_file, channels=chosen.channels, axes=chosen.axes)
    if chosen.ignore_label is None and data.ignore_label is not None:
        chosen = replace(chosen, ignore_label=as_label(data.ignore_label))
    inputs = [Path(dataset), *data.files]
    outputs = (folder / name for name in _FILES)
    check_resumable(folder / CHECKPOINT_FILE, outputs, "run", inputs=inputs, resume=resume, overwrite=overwrite)

    if data.reading:
        display.note(f"Taking {data.reading}.")
    findings = _checked(data, chosen, progress)
    cases = findings.cases
    if resuming:
        _check_same_cases(run, cases)
    else:
        run = _new_run(findings, data, chosen, target)
    display.note(summarize_plan(run.description))
    trainer = Trainer(run, folder, target, display, started)
    training, validation = load_volumes(data, cases, run, display)
    if resuming:
        trainer.restore(tensors)
        del tensors
        display.note(f"Resuming at step {run.progress.step}.")
    folder.mkdir(parents=True, exist_ok=True)
    trainer.fit(training, validation)
    return load(folder, device=target)


def _checked(data: Dataset, settings: TrainingSettings, progress: bool) -> Findings:
    """As `check` does, but the test cases stay unread."""
    findings = examine(
        data,
        counted(data.cases, "Checking cases", show=progress),
        ignore_label=settings.ignored_code,
        in_voxels=settings.in_voxels or bool(settings.resize),
        slices=settings.slices,
    )
    if errors := [problem for problem in findings.problems if problem.is_error]:
        heading = [f"the data set has {len(errors):,} errors. `densefield check` lists them with pictures."]
        raise ValueError("\n".join(heading * (len(errors) > 1) + abridged(errors)))
    for line in abridged(findings.problems):
        warnings.warn(line, stacklevel=3)
    return findings


def _new_run(findings: Findings, data: Dataset, settings: TrainingSettings, device: torch.device) -> Run:
    cases = findings.cases
    validation = tuple(case.name for case in data.cases if case.is_validation) or choose_validation(cases, settings)
    training = [case for case in cases if case.name not in validation]
    description = plan(
        training, findings.label_values, replace(data, label_names=findings.label_names), settings, device
    )
    return Run(
        settings=replace(settings, batch_size=batch_size(settings, description.network.axes)),
        description=description,
        checksums={case.name: case.checksum for case in cases},
        validation_cases=validation,
        progress=Progress(),
    )


def _with_budget(run: Run, given: Mapping[str, Any]) -> Run:
    """A budget given on resuming replaces the old one. Any other change would make it another run."""
    asked = parse_settings(given, base=run.settings)
    budget: dict[str, Any] = {name: getattr(asked, name) if name in given else None for name in ("minutes", "steps")}
    for name in given.keys() - budget.keys():
        if (value := getattr(asked, name)) != getattr(run.settings, name):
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
