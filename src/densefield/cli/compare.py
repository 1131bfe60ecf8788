"""The `compare` command, which takes the options of `train` too."""

from pathlib import Path
from typing import Annotated

from densefield.cli.app import Device, Overwrite, Typed, app, heading, only_typed
from densefield.workflows.comparing.options import ComparisonOptions
from densefield.workflows.training.options import CRFOptions, DataOptions, NetworkOptions, RunOptions

_COMPARISON = ComparisonOptions()
_RUN, _NETWORK, _CRF, _DATA = RunOptions(), NetworkOptions(), CRFOptions(), DataOptions()


@app.command(sort_key=5.5)
def compare(
    dataset: Path,
    /,
    *,
    out: Path,
    methods: list[str] | None = None,
    predictions: list[str] | None = None,
    comparison: Annotated[ComparisonOptions, heading("Comparison")] = _COMPARISON,
    run: Annotated[RunOptions, heading("Training, for every arm")] = _RUN,
    network: Annotated[NetworkOptions, heading("Network, for every arm")] = _NETWORK,
    crf: Annotated[CRFOptions, heading("CRF, for every arm that trains one")] = _CRF,
    data: Annotated[DataOptions, heading("Data, for every arm")] = _DATA,
    config: Path | None = None,
    resume: bool = False,
    jobs: int = 1,
    device: Device = None,
    overwrite: Overwrite = False,
    typed: Typed = (),
) -> None:
    """Find out whether a CRF helps on your data.

    Example: `densefield compare hippocampus --out comparison --splits 3 --minutes 60`
    """
    given = only_typed(typed, comparison, run, network, crf, data)
    from densefield.workflows.compare import compare

    compare(
        dataset,
        out,
        methods=methods,
        predictions=predictions,
        config=config,
        resume=resume,
        overwrite=overwrite,
        device=device,
        jobs=jobs,
        **given,
    )
