"""Train a network and its CRF on a data set."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from densefield.devices import choose_device
from densefield.model.model import Model, load
from densefield.training.distributed.group import Ranks
from densefield.training.distributed.hardware import check_device_count, take_device
from densefield.training.distributed.launcher import launch
from densefield.training.distributed.placement import Placement, outside_placement
from densefield.training.distributed.rendezvous import meet
from densefield.training.fit import run_job
from densefield.training.held_out import score_held_out
from densefield.training.options import CacheMode, Precision
from densefield.training.run_config import RunConfig, open_job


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

    Under torchrun or srun, every process makes the same call and gets the same model.

    Args:
        config: A TOML file of settings. Keywords override it, and it overrides a preset.
        resume: Go on from the checkpoint in `out`, with its settings. Only the budget may change.
        overwrite: Replace an earlier run in `out`.
        devices: How many GPUs, or processes on the CPU, train together. Each takes a batch of its own.
        precision: "float32", "bf16" or "fp16" for the network. By default it is mixed on a CUDA GPU.
        cache: Where the preprocessed cases are held: in "memory", or on "disk" in `out` until the run finishes.
            "keep" leaves them there.
        settings: The command's options, such as `crf="intensity"` or `minutes=20`, and `kernels`.
    """
    run, folder = partial(run_job, started=time.monotonic(), progress=progress), Path(out)
    opened = partial(
        open_job,
        Path(dataset),
        folder,
        settings,
        config=config,
        resume=resume,
        overwrite=overwrite,
        cache=cache,
        precision=precision,
    )
    if placement := outside_placement():
        ranks = meet(placement)
        with ranks.failing_together():
            _check_one_run(placement, ranks, folder, devices)
            target, job = take_device(device, placement, ranks), ranks.from_first(opened)
        run(job, ranks, target)
        # The first rank's caller may go on to move the folder.
        with ranks.failing_together():
            model = load(folder, device=target)
        if ranks.is_first:  # alone, as the others would give up waiting for a long test
            score_held_out(job, model, progress=progress)
        return model

    target, count = choose_device(device), 1 if devices is None else devices
    check_device_count(count, device)
    job = opened()
    if count == 1:
        run(job, Ranks(), target)
    else:
        launch(partial(_as_rank, run, job, device), count, torch.get_num_threads())
    model = load(folder, device=target)
    score_held_out(job, model, progress=progress)
    return model


def _as_rank(run: Callable[..., None], job: RunConfig, device: str | None, placement: Placement) -> None:
    ranks = meet(placement)
    with ranks.failing_together():
        target = take_device(device, placement, ranks)
    run(job, ranks, target)


def _check_one_run(placement: Placement, ranks: Ranks, folder: Path, devices: int | None) -> None:
    started = f"{placement.launcher} started {ranks.count} processes"
    if devices not in (None, ranks.count):
        raise ValueError(f"--devices is {devices}, but {started}, each with one device. Leave --devices out.")
    first, *others = dict.fromkeys(ranks.gather(folder))
    if others:
        raise ValueError(
            f"{started}, which train one model, but one has --out {first} and another {others[0]}. Give all the "
            f"same command, or start each run with its own {placement.launcher}."
        )
