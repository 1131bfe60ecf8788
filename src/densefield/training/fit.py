"""Fit a network and its CRF to labelled cases: check them, split them, plan, prepare them and run the loop.

`fit` does so for arrays. `train` calls the same `fit_cases`, with a loader that reads files and a storage that
writes them.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch

from densefield.checking.coverage import Coverage
from densefield.checking.findings import CaseLoader, Findings
from densefield.datasets.cases import Dataset
from densefield.devices import choose_device
from densefield.images.guards import first_few
from densefield.images.sparse_labels import NOT_MEASURED
from densefield.model.model import Model
from densefield.options.base import Precision, check_choice
from densefield.outputs.progress import TrainingDisplay
from densefield.prediction.training_scans import TrainingScan, TrainingScans, short_digest
from densefield.training.cases import check_encoder, checked_cases
from densefield.training.checkpoint import TrainingState
from densefield.training.distributed.group import Ranks
from densefield.training.loop import Recorder, StepCallback, Trainer
from densefield.training.pairs import Pair, PairLoader, VoxelSize
from densefield.training.plan_text import aligned, run_lines
from densefield.training.planning import plan
from densefield.training.schedule import Progress
from densefield.training.settings import TrainingSettings, parse_settings, read_config
from densefield.training.sizing import batch_size
from densefield.training.splits import choose_split, validated_on, validation_caveats, without_cases
from densefield.training.volumes import Preparation, Volumes
from densefield.training.whole_validation import closing_remarks, steps_to_validate, validate_whole

# The options of `train` that need files, and what to do instead.
_FILE_OPTIONS = {
    "out": "Call model.save(folder) on the result.",
    "overwrite": "Call model.save(folder) on the result.",
    "resume": "For a run that can be resumed, use densefield.train.",
    "cache": "fit holds the cases in memory. For a cache on disk, use densefield.train.",
    "devices": "fit uses one device, which `device` chooses. For several, use densefield.train.",
    "label_file": "Give each case's labels as the second item of its pair.",
    "channels": "Pick channels by indexing each image, as in image[[0, 2]], and name them with channel_names.",
    "axes": "Transpose each image to (channels, z, y, x) or (channels, y, x).",
    "subject": "Each pair is a subject of its own. To keep several together, use densefield.train.",
    "folds": "For cross-validation and an ensemble, use densefield.train.",
    "test_share": "Leave the test cases out of the pairs, and score model.predict on them.",
}


def fit(
    pairs: Iterable[Pair],
    *,
    voxel_size: VoxelSize | Sequence[VoxelSize | None] | None = None,
    on_step: StepCallback | None = None,
    channel_names: Sequence[str] | None = None,
    label_names: Mapping[int, str] | None = None,
    config: str | Path | None = None,
    device: str | torch.device | None = None,
    precision: Precision | None = None,
    progress: bool = False,
    **settings: Any,
) -> Model:
    """Train a network and its CRF on images in memory, and return the best validated model, in eval mode.

    It checks, plans and validates as `train` does, and with the same cases, seed and `steps` it gives the same
    weights. It writes no files, changes none of the arrays, and can run in any thread. `Model.save` keeps the result.

    Args:
        pairs: An (image, labels) pair for each case, as NumPy arrays, tensors or `Image`s. An image is (C, z, y, x)
            or (C, y, x), and cases may differ in size. Its labels are whole numbers of any type, with the image's
            shape less the channel axis, or with one channel. A uint8 array of (3, y, x) is taken for an RGB photo.
            Labels of None make an unlabelled scan, and `ignore_label` names the value of unlabelled voxels.
            An `Image` counts as its file would: it is turned by its orientation, and labels are aligned to it.
        voxel_size: The size of a voxel in millimetres, slowest axis first: one for all the pairs, or a list with
            one for each. An `Image` that states its own must agree with it. Without any, distances are in voxels.
            The option `spacing` is something else: the size that the cases are resampled to.
        on_step: Called after every step with a `StepProgress`, which has `step`, `loss`, `done` (the share of the
            budget), `seconds`, `seconds_left`, `validation_dice` and `best_dice`. If it returns False, the steps so
            far are validated and the best model is returned. One from the warm-up keeps its CRF's starting values,
            with which it was validated.
        channel_names: A name for each channel, as in a dataset.json. A channel named "CT" is scaled as CT, and one
            named "noNorm" not at all.
        label_names: The names of label values, likewise. The one named "background" is the background, and
            otherwise 0 is.
        config: A TOML file of settings. Keywords override it, and it overrides a preset.
        device: By default a CUDA GPU if there is one, and else the CPU.
        precision: "float32", "bf16" or "fp16" for the network. By default it is the fastest on the device.
        progress: Show the plan and the scores on standard error.
        settings: The options of `train`, such as `steps=200`, `minutes=5` or `crf="intensity"`. The budget is
            30 minutes by default. Options that need files, such as `resume` and `test_share`, are refused.

    Raises:
        ValueError: If a pair or an option cannot be used. Pairs are named by their index, from 0.

    Example:
        labels = np.zeros((32, 32), np.uint8)  # (y, x)
        labels[8:24, 8:24] = 1
        image = labels[None] + np.random.default_rng(0).normal(0, 0.1, (1, 32, 32))  # (C, y, x)
        model = densefield.fit([(image, labels)], voxel_size=(0.5, 0.5), steps=20)
        mask = model.predict(image, spacing=(0.5, 0.5)).labels.data  # (1, y, x)
    """
    started = time.monotonic()
    if on_step is not None and not callable(on_step):
        raise ValueError(f"on_step is {on_step!r}; expected a function that takes the progress.")
    if precision is not None:
        check_choice("precision", precision, get_args(Precision))
    target = choose_device(device)
    options = combine_options(config, settings)
    _refuse_file_options(options)
    parsed = parse_settings(options)
    check_encoder(parsed)

    loader = PairLoader(pairs, voxel_size, channel_names, label_names)
    if parsed.spacing and not loader.knows_voxel_size:
        raise ValueError(
            "spacing is the voxel size to resample to, but the images' own is not known. Give that as voxel_size."
        )
    display = TrainingDisplay(show=progress)
    result = fit_cases(
        loader.dataset,
        loader,
        parsed,
        device=target,
        precision=precision,
        started=started,
        display=display,
        storage=Storage(),
        ranks=Ranks(),
        on_step=on_step,
    )
    display.note(f"{result.summary}.")
    return result.model


def combine_options(config: str | Path | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The options in any TOML file, overridden by the keywords."""
    if not config:
        return dict(keywords)
    return read_config(Path(config)) | dict(keywords)


def _refuse_file_options(options: Mapping[str, Any]) -> None:
    for name, advice in _FILE_OPTIONS.items():
        # A setting at its default asks for nothing.
        if name in options and options[name] != getattr(TrainingSettings, name, None):
            raise ValueError(f"fit works without files, so it cannot take {name}={options[name]!r}. {advice}")


class Storage:
    """Where a run is kept. This base class keeps it in memory alone, and `RunFolder` keeps it on disk."""

    is_resumed = False
    findings: Findings | None = None  # if the cases have been checked already

    def planned_run(self, findings: Findings) -> TrainingState | None:
        """The run on these cases, if it is planned already: an earlier one to go on with, or a fold."""
        return None

    def prepare(self, preparation: Preparation) -> Volumes:
        """Preprocess the cases, and keep them while the run lasts."""
        return preparation.in_memory()

    def attach(self, trainer: Trainer) -> Recorder:
        """Give the trainer the tensors of any run that it resumes, and return what will save its progress."""
        return Recorder()


class FitResult(NamedTuple):
    model: Model
    summary: str  # a few words on which model that is


def fit_cases(
    data: Dataset,
    loader: CaseLoader,
    settings: TrainingSettings,
    *,
    device: torch.device,
    precision: Precision | None,
    started: float,
    display: TrainingDisplay,
    storage: Storage,
    ranks: Ranks,
    on_step: StepCallback | None = None,
) -> FitResult:
    """Train on the cases that `data` lists and `loader` loads. `started` is on the monotonic clock."""
    findings = storage.findings
    if findings is None:
        findings = checked_cases(data, data.cases, settings, ranks, display.show, loader, is_resumed=storage.is_resumed)

    def split_and_plan() -> TrainingState:
        validation, test = choose_split(data, findings, settings)
        return plan_run(findings, data, settings, device, precision, validation, test)

    run = storage.planned_run(findings)
    if run is None:
        run = ranks.from_first(split_and_plan)  # the plan depends on the device, so only one rank may make it
    run = replace(run, precision=precision, caveats=_caveats(run, findings))
    display.note(aligned(run_lines(run)))
    for caveat in run.caveats:
        display.note(caveat)

    # The caller may have turned gradients off, in either way.
    with torch.inference_mode(False), torch.enable_grad():
        # The model is built first, so that one that cannot be is refused before the cases are prepared.
        trainer = Trainer(run, ranks, device, display, started)
        cases = without_cases(data.cases, run.test_cases)
        fingerprints = without_cases(findings.cases, run.test_cases)
        volumes = storage.prepare(Preparation(run, cases, fingerprints, loader, display))
        recorder = storage.attach(trainer)
        run.progress.whole_validation_steps = steps_to_validate(run, volumes)
        trainer.fit(volumes, recorder, on_step)
        if not run.is_finished:
            trainer.run = replace(validate_whole(run, trainer.best_model(), volumes, ranks), is_finished=True)
            recorder.on_finish()
        model = trainer.best_model()
    for remark in closing_remarks(trainer.run):
        display.note(remark)
    progress = run.progress
    score = f"validation {run.score_name} {progress.best_dice:.4f}"
    return FitResult(model, f"Kept the model of step {progress.best_step}, {score}")


def plan_run(
    findings: Findings,
    data: Dataset,
    settings: TrainingSettings,
    device: torch.device,
    precision: Precision | None,
    validation: tuple[str, ...],
    test: tuple[str, ...],
) -> TrainingState:
    """Plan the model from the cases that are in neither `validation` nor `test`."""
    training = without_cases(findings.cases, (*validation, *test))
    named_data = replace(data, label_names=findings.label_names)
    description = plan(training, findings.label_values, named_data, settings, device, precision)
    inherited_scans: tuple[TrainingScan, ...] = ()
    if settings.init:
        inherited_scans = TrainingScans(Path(settings.init), axes=None).seen
    return TrainingState(
        coverage=Coverage.of(training),
        validated_on=validated_on(findings.cases, validation, test),
        settings=replace(settings, batch_size=batch_size(settings, description.network.axes)),
        description=description,
        checksums={case.name: case.checksum for case in findings.cases},
        validation_cases=validation,
        test_cases=test,
        progress=Progress(),
        inherited_scans=inherited_scans,
    )


def _caveats(run: TrainingState, findings: Findings) -> tuple[str, ...]:
    """What the user should know before trusting the run's scores, or its options."""
    caveats = list(validation_caveats(findings, run.validation_cases, run.test_cases))
    if run.is_judged_by_strokes:
        caveats.append(NOT_MEASURED)
    inherited = {scan.digest for scan in run.inherited_scans}
    held_out = {*run.validation_cases, *run.test_cases}
    known = []
    for case in findings.cases:
        if case.name in held_out and case.digest is not None and short_digest(case.digest) in inherited:
            known.append(case.name)
    if known:
        caveats.append(
            f"The model that this run started from has already seen {first_few(known)}, which flatters the scores."
        )
    if run.settings.mirror and not run.description.mirror_axes:
        caveats.append("Some label keeps to one side along every axis, so no patch is mirrored.")
    return tuple(caveats)
