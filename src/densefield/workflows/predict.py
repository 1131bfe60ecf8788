"""Segment scans with a trained model."""

from collections.abc import Sequence
from pathlib import Path

from densefield.datasets import Case, find_cases, load_case
from densefield.images import output_suffix, write_image
from densefield.reports.progress import counted
from densefield.saved.folder import load
from densefield.saved.model import Model
from densefield.workflows.outputs import PROBABILITIES_FOLDER, check_not_among_inputs, check_outputs, for_each_case

_PNG_VALUES = range(2**16)


def predict(
    run: str | Path,
    inputs: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    probabilities: bool = False,
    crf: bool = True,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> list[Path]:
    """Write a label map for each scan in `inputs` to the folder `out`, and return their paths.

    A scan that fails does not stop the others: all failures are raised together at the end.

    Args:
        run: The folder that `train` wrote.
        inputs: Image files, folders of them, or a data set's lists of cases.
        probabilities: Also write each label's probability, to the subfolder `probabilities`.
        crf: False stops after the network.
    """
    model = load(run, device=device)
    cases = find_cases([Path(path) for path in ([inputs] if isinstance(inputs, str | Path) else inputs)])
    outputs = [_outputs(case, Path(out), model.description.label_values, probabilities) for case in cases]
    check_outputs(
        (path for paths in outputs for path in paths),
        inputs=(path for case in cases for path in case.images),
        overwrite=overwrite,
    )
    check_not_among_inputs(Path(out), (case.images[0] for case in cases))
    jobs = counted(list(zip(cases, outputs, strict=True)), "Predicting", show=progress)
    for_each_case(lambda case, paths: _predict_case(model, case, paths, probabilities, crf), jobs, Path(out))
    return [paths[0] for paths in outputs]


def _outputs(case: Case, out: Path, label_values: Sequence[int], probabilities: bool) -> list[Path]:
    """The label map, then the probabilities if they are wanted or an earlier run left some."""
    suffix = output_suffix(case.images[0])
    # By the model's values and not by those predicted, so that all its outputs have one format.
    if suffix == ".png" and any(value not in _PNG_VALUES for value in label_values):
        suffix = ".tif"
    labels = out / (case.name + suffix)
    beside = out / PROBABILITIES_FOLDER / (case.name + output_suffix(case.images[0], probabilities=True))
    return [labels, beside] if probabilities or beside.exists() else [labels]


def _predict_case(model: Model, case: Case, paths: Sequence[Path], probabilities: bool, crf: bool) -> None:
    image, _ = load_case(case)
    try:
        prediction = model.predict(image, probabilities=probabilities, crf=crf)
    except ValueError as error:
        raise ValueError(f"case {case.name}: {error}") from error
    paths[-1].parent.mkdir(parents=True, exist_ok=True)
    for earlier in paths[1:]:
        earlier.unlink(missing_ok=True)  # they would pass for the new label map's
    write_image(paths[0], prediction.labels)
    if prediction.probabilities is not None:
        write_image(paths[1], prediction.probabilities)
