"""The `train` command, whose options are the fields of the settings."""

import re
import sys
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from densefield.cli.app import Device, Overwrite, app
from densefield.workflows.training.options import CRFOptions, DataOptions, NetworkOptions, RunOptions

_NUMBER = re.compile(r"(--[\w-]+=)?[\d.]*\d\.?(e[-+]?\d+)?", re.IGNORECASE)
_RUN, _NETWORK, _CRF, _DATA = RunOptions(), NetworkOptions(), CRFOptions(), DataOptions()


def _heading(title: str) -> Parameter:
    # A preset may switch an option on, so each switch needs its --no- form.
    return Parameter(name="*", group=Group.create_ordered(title), negative=None, negative_iterable=())


@app.command(sort_key=1)
def train(
    dataset: Path,
    /,
    *,
    out: Path,
    run: Annotated[RunOptions, _heading("Training")] = _RUN,
    network: Annotated[NetworkOptions, _heading("Network")] = _NETWORK,
    crf: Annotated[CRFOptions, _heading("CRF")] = _CRF,
    data: Annotated[DataOptions, _heading("Data")] = _DATA,
    config: Path | None = None,
    resume: bool = False,
    device: Device = None,
    overwrite: Overwrite = False,
    typed: Annotated[Collection[str], Parameter(parse=False)] = (),
) -> None:
    """Train a network and its CRF. Whatever you do not set is chosen from the data.

    Example: `densefield train hippocampus --out run --minutes 20`

    Parameters
    ----------
    dataset
        A folder with imagesTr and labelsTr, or images and labels or masks, or in the Oxford Pet layout.
    out
        The folder for the model, its curves and its checkpoint.
    config
        A TOML file of these options, which may also list kernels.
    resume
        Go on with the run in --out, from its last checkpoint.
    """
    from densefield.workflows.train import train

    # What was typed, and not what differs from its default, since a resumed run has defaults of its own.
    options = vars(run) | vars(network) | vars(crf) | vars(data)
    given = {name: value for name, value in options.items() if name in typed or f"no_{name}" in typed}
    try:
        train(dataset, out, config=config, resume=resume, overwrite=overwrite, device=device, **given)
    except KeyboardInterrupt:
        print("Interrupted. Add --resume to go on from the last checkpoint.", file=sys.stderr)
        raise


def with_dataset_first(words: list[str]) -> list[str]:
    """An option that takes several numbers would swallow a DATASET that follows them."""
    for index, (previous, word) in enumerate(pairwise(words), start=1):
        if _NUMBER.fullmatch(previous) and not (word.startswith("-") or _NUMBER.fullmatch(word)):
            dataset_came_first = not words[1].startswith("-")
            return words if dataset_came_first else [words[0], word, *words[1:index], *words[index + 1 :]]
    return words
