"""Segment scans with a trained model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from densefield.datasets import Case, find_cases, load_case
from densefield.datasets.splits import Part
from densefield.images.axes import checked_axes
from densefield.reports.progress import counted
from densefield.saved.folder import load
from densefield.saved.model import Model
from densefield.workflows.outputs import check_not_among_inputs, check_outputs, for_each_case
from densefield.workflows.results import ResultFiles, as_paths


def predict(
    run: str | Path,
    inputs: str | Path | Sequence[str | Path],
    *,
    out: str | Path,
    probabilities: bool = False,
    crf: bool = True,
    split: Part | None = None,
    channels: Sequence[str] | None = None,
    axes: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> list[Path]:
    """Write a label map for each scan in `inputs` to the folder `out`, and return their paths.

    A scan that fails does not stop the others: all failures are raised together at the end.

    Args:
        run: The folder that `train` wrote.
        inputs: Images, folders of them, or data sets.
        probabilities: Also write each label's probability, to the subfolder `probabilities`.
        crf: False stops after the network.
        split: Which cases of a data set. By default its test cases, or all if it has none.
        channels: The names of the inputs' files or columns, in the order of the model's channels.
        axes: For arrays that do not name theirs. By default those given in training.
    """
    model, folder = load(run, device=device), Path(out)
    description, sources = model.description, as_paths(inputs)
    axes = checked_axes(axes) or description.axes
    found, protected = find_cases(sources, description.needs, channels=channels, split=split)
    cases = [replace(case, axes=axes) for case in found]
    results = [
        ResultFiles.in_folder(folder, case.name, case.images[0], probabilities, description.label_values)
        for case in cases
    ]
    check_outputs(
        (path for files in results for path in files.paths),
        inputs=[*sources, *protected],
        overwrite=overwrite,
    )
    check_not_among_inputs(folder, protected)
    jobs = counted(list(zip(cases, results, strict=True)), "Predicting", show=progress)
    for_each_case(lambda case, files: _predict_case(model, case, files, probabilities, crf), jobs, folder)
    return [files.labels for files in results]


def _predict_case(model: Model, case: Case, files: ResultFiles, probabilities: bool, crf: bool) -> None:
    loaded = load_case(case)
    try:
        prediction = model.predict(loaded.image, mask=loaded.mask, probabilities=probabilities, crf=crf)
    except ValueError as error:
        raise ValueError(f"case {case.name}: {error}") from error
    files.write(prediction.labels, prediction.probabilities)
