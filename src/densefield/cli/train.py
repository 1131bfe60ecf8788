"""The `train` command, whose options are the fields of the settings."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from densefield.cli.allocator import importing_libraries
from densefield.cli.app import (
    COMMON,
    HARDWARE,
    Device,
    Overwrite,
    Switch,
    Typed,
    app,
    heading,
    only_typed,
    resumable,
)
from densefield.options.base import Precision
from densefield.training.distributed.errors import ReportedElsewhereError
from densefield.training.distributed.placement import outside_placement
from densefield.training.options import (
    CacheMode,
    CRFKind,
    DataOptions,
    NetworkOptions,
    RunOptions,
    SparseOptions,
    TrainingCRFOptions,
)


@dataclass(frozen=True, kw_only=True)
class BudgetFirst(RunOptions):
    # These subclasses only lift some options into the help's common ones.
    minutes: Annotated[float | None, COMMON] = None
    steps: Annotated[int | None, COMMON] = None
    test_share: Annotated[float, COMMON] = RunOptions.test_share
    folds: Annotated[int | None, COMMON] = None


@dataclass(frozen=True, kw_only=True)
class _NetworkOptions(NetworkOptions):
    encoder: Annotated[str, COMMON] = NetworkOptions.encoder
    init: Annotated[str | None, COMMON] = None


@dataclass(frozen=True, kw_only=True)
class _TrainCRFOptions(TrainingCRFOptions):
    crf: Annotated[CRFKind, COMMON] = TrainingCRFOptions.crf


_RUN = BudgetFirst()
_NETWORK = _NetworkOptions()
_CRF = _TrainCRFOptions()
_SPARSE = SparseOptions()
_DATA = DataOptions()


@app.command(sort_key=1)
def train(
    dataset: Path,
    /,
    *,
    out: Path,
    run: Annotated[BudgetFirst, heading("Training")] = _RUN,
    network: Annotated[_NetworkOptions, heading("Network")] = _NETWORK,
    crf: Annotated[_TrainCRFOptions, heading("CRF")] = _CRF,
    sparse: Annotated[SparseOptions, heading("Sparse labels")] = _SPARSE,
    data: Annotated[DataOptions, heading("Data")] = _DATA,
    config: Path | None = None,
    resume: Switch = False,
    device: Device = None,
    devices: Annotated[int | None, HARDWARE] = None,
    precision: Annotated[Precision | None, HARDWARE] = None,
    cache: Annotated[CacheMode, HARDWARE] = "auto",
    overwrite: Overwrite = False,
    typed: Typed = (),
) -> None:
    """Train a network and its CRF. Whatever you do not set is chosen from the data.

    Example: densefield train hippocampus --out run --minutes 20

    Parameters
    ----------
    dataset
        A folder of scans and label maps, laid out as `densefield check --help` lists, or a CSV of cases.
    out
        The folder for the model, its report and its checkpoint.
    config
        A TOML file of these options, which may also list the CRF's kernels. What you type overrides it.
        The settings.toml that tune wrote gives the CRF its starting values.
    resume
        Go on with the run in --out from its last checkpoint, or start it if there is none.
    devices
        How many GPUs, or processes on the CPU, train together on this machine. By default 1.
        Leave it out under torchrun or srun.
    precision
        The network's number format. By default bf16 where the device has it, else fp16 on a GPU and float32 on a CPU.
    cache
        Where the preprocessed cases are held: in memory, or on disk in --out until the run finishes.
        'keep' leaves them there. 'auto' takes the disk for a large data set or several devices.
    """
    options = only_typed(typed, run, network, crf, sparse, data)
    placement = outside_placement()
    try:
        with resumable(tell=placement is None or placement.rank == 0):
            with importing_libraries():
                from densefield.training.train import train

            train(
                dataset,
                out,
                config=config,
                resume=resume,
                overwrite=overwrite,
                device=device,
                devices=devices,
                precision=precision,
                cache=cache,
                **options,
            )
    except ReportedElsewhereError:
        sys.exit(1)
