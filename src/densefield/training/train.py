"""Train a network and its CRF on a data set of files, in one process or several."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from densefield.devices import choose_device
from densefield.model.model import Model, load
from densefield.options.base import Precision
from densefield.training.distributed.group import Ranks
from densefield.training.distributed.hardware import check_device_count, take_device
from densefield.training.distributed.launcher import launch
from densefield.training.distributed.placement import Placement, outside_placement
from densefield.training.distributed.rendezvous import meet
from densefield.training.folds import fit_folds
from densefield.training.held_out import score_held_out
from densefield.training.options import CacheMode
from densefield.training.run_folder import RunConfig, fit_in_folder, open_run


def train(
    dataset: str | Path,
    out: str | Path,
    *,
    config: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    devices: int | None = None,
    precision: Precision | None = None,
    cache: CacheMode = "auto",
    progress: bool = True,
    **settings: Any,
) -> Model:
    """Train on the labelled cases of `dataset`, keep the best model in the folder `out`, and return it.

    This is `fit` with files around it. With `folds`, the result is the ensemble of the folds' models. Under torchrun
    or srun, every process makes the same call and gets the same model.

    Args:
        dataset: A folder of scans and label maps, or a CSV of cases.
        out: The folder for the model, its checkpoint and its report.
        config: A TOML file of settings. Keywords override it, and it overrides a preset.
        resume: Go on from the checkpoint in `out`, with its settings, of which only the budget may change. With no
            checkpoint there, the run starts.
        overwrite: Replace an earlier run in `out`.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        devices: How many GPUs, or processes on the CPU, train together. Each takes a batch of its own.
        precision: "float32", "bf16" or "fp16" for the network. By default it is the fastest on the device.
        cache: Where the preprocessed cases are held: in "memory", or on "disk" in `out` until the run finishes.
            "keep" leaves them there, and "auto" takes the disk for a large data set or several devices.
        progress: Show the plan and the scores.
        settings: The options of `densefield train --help`, such as `crf="intensity"` or `minutes=20`, and `kernels`.
            Sizes are slowest axis first: `patch_size` in voxels, and `spacing` and `voxel_size` in millimetres.

    Example:
        model = densefield.train("hippocampus", "run", minutes=20, test_share=0.2)
    """
    started = time.monotonic()
    folder = Path(out)

    def open_job() -> RunConfig:
        return open_run(
            Path(dataset),
            folder,
            settings,
            config=config,
            resume=resume,
            overwrite=overwrite,
            cache=cache,
            precision=precision,
        )

    placement = outside_placement()
    if placement is not None:
        ranks = meet(placement)
        with ranks.failing_together():
            _check_same_command(placement, ranks, folder, devices)
            target = take_device(device, placement, ranks)
            job = ranks.from_first(open_job)
        model = _fit(job, ranks, target, started=started, progress=progress)
        if ranks.is_first:  # alone, as the others would give up waiting for a long test
            score_held_out(job, model, progress=progress)
        return model

    target = choose_device(device)
    count = 1 if devices is None else devices
    check_device_count(count, device)
    job = open_job()
    if count == 1:
        model = _fit(job, Ranks(), target, started=started, progress=progress)
    else:
        work = partial(_train_as_rank, job, device, started, progress)
        launch(work, count, torch.get_num_threads())
        model = load(folder, device=target)
    score_held_out(job, model, progress=progress)
    return model


def _train_as_rank(job: RunConfig, device: str | None, started: float, progress: bool, placement: Placement) -> None:
    """The work of each process that `train` launches."""
    ranks = meet(placement)
    with ranks.failing_together():
        target = take_device(device, placement, ranks)
    _fit(job, ranks, target, started=started, progress=progress)


def _fit(job: RunConfig, ranks: Ranks, device: torch.device, *, started: float, progress: bool) -> Model:
    if job.settings.folds:
        return fit_folds(job, ranks, device, started=started, progress=progress)
    return fit_in_folder(job, ranks, device, started=started, progress=progress)


def _check_same_command(placement: Placement, ranks: Ranks, folder: Path, devices: int | None) -> None:
    """Check that the processes of torchrun or srun were all asked for one run, with a device each."""
    situation = f"{placement.launcher} started {ranks.count} processes"
    if devices not in (None, ranks.count):
        raise ValueError(f"--devices is {devices}, but {situation}, each with one device. Leave --devices out.")
    first_folder, *other_folders = ranks.gather(folder)
    for other in other_folders:
        if other != first_folder:
            raise ValueError(
                f"{situation}, which train one model, but one has --out {first_folder} and another {other}. Give "
                f"all the same command, or start each run with its own {placement.launcher}."
            )
