"""One function a command. Each imports its workflow when it runs, so that `--help` loads no torch."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter
from rich.console import Console

from densefield.workflows.training.settings import TrainingSettings

app = App(
    name="densefield",
    help="Segment 2D and 3D images with a CNN and a fully connected CRF, trained together.",
    default_parameter=Parameter(negative=(), consume_multiple=True),
)

Device = Annotated[str | None, Parameter(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Overwrite = Annotated[bool, Parameter(help="Replace earlier results in --out.")]

_DEFAULTS = TrainingSettings()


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
