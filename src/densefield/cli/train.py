"""The `train` command, whose options are the fields of the settings."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from densefield.cli.app import Device, Overwrite, app
from densefield.workflows.training.settings import TrainingSettings

_DEFAULTS = TrainingSettings()


@app.command(sort_key=1)
def train(
    dataset: Path,
    /,
    *,
    out: Path,
    settings: Annotated[TrainingSettings, Parameter(name="*")] = _DEFAULTS,
    resume: bool = False,
    device: Device = None,
    overwrite: Overwrite = False,
    typed: Annotated[Collection[str], Parameter(parse=False)] = (),
) -> None:
    """Train a U-Net and its CRF. Whatever you do not set is chosen from the data.

    Example: `densefield train hippocampus --out run --minutes 20`

    Parameters
    ----------
    dataset
        A folder in the Decathlon layout: imagesTr, labelsTr and, if you have one, dataset.json.
    out
        The folder for the model, its curves and its checkpoint.
    resume
        Go on with the run in --out, from its last checkpoint.
    """
    from densefield.workflows.train import train

    # What was typed, and not what differs from its default, since a resumed run has defaults of its own.
    given = {name: value for name, value in vars(settings).items() if name in typed}
    try:
        train(dataset, out, resume=resume, overwrite=overwrite, device=device, **given)
    except KeyboardInterrupt:
        print("Interrupted. Add --resume to go on from the last checkpoint.", file=sys.stderr)
        raise
