"""The `train` command, whose options are the fields of the settings."""

import sys
from pathlib import Path
from typing import Annotated

from densefield.cli.app import Device, Overwrite, Typed, app, heading, only_typed
from densefield.workflows.training.options import CRFOptions, DataOptions, NetworkOptions, RunOptions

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
    """
    from densefield.workflows.train import train

    given = only_typed(typed, run, network, crf, data)
    try:
        train(dataset, out, config=config, resume=resume, overwrite=overwrite, device=device, **given)
    except KeyboardInterrupt:
        print("Interrupted. Add --resume to go on from the last checkpoint.", file=sys.stderr)
        raise
