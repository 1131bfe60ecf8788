"""One function a command. Each imports its workflow when it runs, so that `--help` loads no torch."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from rich.console import Console

from densefield.cli.app import Device, Overwrite, app


@app.command(sort_key=0)
def demo(*, out: Path | None = None, minutes: float = 1.0, device: Device = None, overwrite: Overwrite = False) -> None:
    """Train, predict and score on a generated phantom, and draw the result.

    Example: `densefield demo --out demo`

    Parameters
    ----------
    out
        The folder to write. By default a new one, named densefield-demo.
    minutes
        How long to train.
    """
    from densefield.reports.tables import summary_table
    from densefield.workflows import demo as workflow

    folder = out or workflow.unused_folder()
    for title, scores in workflow.demo(folder, minutes=minutes, device=device, overwrite=overwrite).items():
        print(f"\n{title}")
        Console().print(summary_table(scores.summary))
    print("'CNN' is the same model stopped before its CRF, not a network trained without one.")
    print(f"The picture is {folder / workflow.PICTURE_FILE}")


@app.command(sort_key=2)
def predict(
    run: Path,
    /,
    *inputs: Annotated[Path, Parameter(required=True)],
    out: Path,
    probabilities: bool = False,
    no_crf: bool = False,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Segment scans with a trained model.

    Example: `densefield predict run hippocampus/imagesTs --out predicted`

    Parameters
    ----------
    run
        The folder that train wrote.
    inputs
        Image files, or folders of them.
    out
        The folder for the label maps.
    probabilities
        Also write each label's probability, to a subfolder.
    no_crf
        Stop after the network.
    """
    from densefield.workflows.predict import predict

    written = predict(
        run, inputs, out=out, probabilities=probabilities, crf=not no_crf, device=device, overwrite=overwrite
    )
    print(f"Wrote {len(written)} label map(s) to {out}")


@app.command(sort_key=3)
def evaluate(
    predicted: Path,
    reference: Path,
    /,
    *,
    out: Path,
    labels: list[int] | None = None,
    protocol: Literal["standard", "wmh"] = "standard",
    overwrite: Overwrite = False,
) -> None:
    """Score label maps against their references.

    Example: `densefield evaluate predicted hippocampus/labelsTs --out scores`

    Parameters
    ----------
    predicted
        A folder of label maps, or one file.
    reference
        The true label maps, under the same case names.
    out
        The folder for metrics.csv and summary.json.
    labels
        The label values to score. By default all but the background.
    protocol
        'wmh' follows the WMH challenge.
    """
    from densefield.reports.tables import summary_table
    from densefield.workflows.evaluate import evaluate

    scores = evaluate(predicted, reference, out=out, labels=labels, protocol=protocol, overwrite=overwrite)
    Console().print(summary_table(scores.summary))
    print(f"Wrote metrics.csv and summary.json to {out}")
