"""The `train` command, whose options are the fields of the settings."""

import sys
from pathlib import Path
from typing import Annotated

from densefield.cli.app import Device, Overwrite, Typed, app, heading, only_typed
from densefield.workflows.training.options import (
    CacheMode,
    CRFOptions,
    DataOptions,
    NetworkOptions,
    Precision,
    RunOptions,
)
from densefield.workflows.training.ranks.errors import ReportedElsewhereError
from densefield.workflows.training.ranks.placement import outside_placement

_RUN, _NETWORK, _CRF, _DATA = RunOptions(), NetworkOptions(), CRFOptions(), DataOptions()


@app.command(sort_key=1)
def train(
    dataset: Path,
    /,
    *,
    out: Path,
    run: Annotated[RunOptions, heading("Training")] = _RUN,
    network: Annotated[NetworkOptions, heading("Network")] = _NETWORK,
    crf: Annotated[CRFOptions, heading("CRF")] = _CRF,
    data: Annotated[DataOptions, heading("Data")] = _DATA,
    config: Path | None = None,
    resume: bool = False,
    device: Device = None,
    devices: int | None = None,
    precision: Precision | None = None,
    cache: CacheMode = "auto",
    overwrite: Overwrite = False,
    typed: Typed = (),
) -> None:
    """Train a network and its CRF. Whatever you do not set is chosen from the data.

    Example: `densefield train hippocampus --out run --minutes 20`

    Parameters
    ----------
    dataset
        A folder in a layout that check accepts, or a CSV of cases.
    out
        The folder for the model, its curves and its checkpoint.
    config
        A TOML file of these options, which may also list kernels. From tune's settings.toml, the CRF's starting values.
    resume
        Go on with the run in --out, from its last checkpoint.
    devices
        How many GPUs, or processes on the CPU, train together on this machine. Leave it out under torchrun or srun.
    precision
        Of the network. By default bf16 on a GPU that has it, fp16 on another, and float32 on a CPU.
    cache
        Where the preprocessed cases are held: in memory, or on disk in --out until the run finishes. 'keep' leaves
        them there. 'auto' takes the disk for a large data set or several devices.
    """
    given = only_typed(typed, run, network, crf, data)
    try:
        from densefield.workflows.train import train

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
            **given,
        )
    except ReportedElsewhereError:
        sys.exit(1)
    except KeyboardInterrupt:
        if (placement := outside_placement()) is None or placement.rank == 0:
            print("Interrupted. Add --resume to go on from the last checkpoint.", file=sys.stderr)
        raise
