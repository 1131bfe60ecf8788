"""Refine predictions that lie in files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from densefield.datasets.predicted_cases import find_predictions
from densefield.datasets.predictions import PredictedCase
from densefield.datasets.preprocessing import as_label_values, most_likely
from densefield.datasets.references import is_one_image
from densefield.images import RGB
from densefield.images.files import WRITABLE
from densefield.images.formats.arrays import is_array
from densefield.images.label_codes import as_drawn
from densefield.images.names import suffix_of
from densefield.reports.progress import counted
from densefield.saved.devices import choose_device
from densefield.workflows.outputs import check_not_among_inputs, check_outputs, for_each_case
from densefield.workflows.refining.cases import OpenCase, open_case
from densefield.workflows.refining.options import Kind, RefineSettings
from densefield.workflows.refining.settings import SettingsSource, choose_settings
from densefield.workflows.results import Paths, ResultFiles, as_paths


@dataclass(frozen=True)
class Refined:
    """One case's label map, the settings that it got, and how many of its voxels changed their label."""

    path: Path
    settings: RefineSettings
    changed: int
    voxels: int


def refine_files(
    prediction: str | Path,
    images: Paths = None,
    *,
    out: str | Path,
    kind: Kind = "probabilities",
    spacing: Sequence[float] | None = None,
    settings: SettingsSource = None,
    probabilities: bool = False,
    channels: Sequence[str] | None = None,
    axes: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> list[Refined]:
    """Write a refined label map for a file, or for each file in a folder. The other arguments are `refine`'s.

    A case that fails does not stop the others: all failures are raised together at the end.

    Args:
        images: A file, folder or data set, or several, each of which adds its channels.
        out: A file for a file, and a folder for a folder.
        spacing: In millimetres, for files that state none.
        probabilities: Also write the probabilities, to the subfolder `probabilities` beside the label maps.
        channels: The files or columns of a data set to use as the image.
        axes: For arrays that do not name theirs.
    """
    chosen, target = choose_settings(settings, options, kind), choose_device(device)
    source, out = Path(prediction), Path(out)
    found = find_predictions(
        source,
        as_paths(images),
        is_labels=kind == "labels",
        channels=channels,
        tuned_channels=chosen.channel_names,
        axes=axes,
    )
    chosen.check_channel_order(found.channel_names)
    cases, inputs = found.cases, found.protected
    outputs = [_result_files(case, out, not is_one_image(source), probabilities) for case in cases]
    check_outputs((path for files in outputs for path in files.paths), inputs=inputs, overwrite=overwrite)
    if not is_one_image(out):
        check_not_among_inputs(out, inputs)

    def refine_case(case: PredictedCase, files: ResultFiles) -> Refined:
        try:
            return _refine_case(open_case(case, kind, chosen, spacing, target), chosen, files, probabilities)
        except ValueError as error:
            raise ValueError(f"case {case.name}: {error}") from error

    task = f"Refining on {', '.join(found.channel_names)}" if found.channel_names else "Refining"
    jobs = counted(list(zip(cases, outputs, strict=True)), task, show=progress and len(cases) > 1)
    return for_each_case(refine_case, jobs, out)


def _result_files(case: PredictedCase, out: Path, in_folder: bool, probabilities: bool) -> ResultFiles:
    is_file = suffix_of(out) in WRITABLE
    if in_folder and is_file and not out.is_dir():
        raise ValueError(f"The predictions are a folder, but {out} is named like a file. Give a folder for --out.")
    if in_folder or not out.suffix or (out.is_dir() and not is_file):
        grid = case.grid_file
        return ResultFiles.in_folder(
            out, case.name, grid.with_suffix(".npy") if is_array(grid) else grid, probabilities
        )
    if not is_file:
        raise ValueError(f"{out} is not a file that can hold a label map. End it in one of: {', '.join(WRITABLE)}.")
    return ResultFiles.at(out, probabilities)


def _refine_case(case: OpenCase, settings: RefineSettings, files: ResultFiles, probabilities: bool) -> Refined:
    refiner, values = case.refiner, case.refiner.unary.label_values
    if case.is_grey_photo and len(settings.feature_sigma or ()) == len(RGB):
        refiner.turn_to_colour()
    settings = refiner.complete(settings)
    logits = refiner.logits(settings)
    classes = most_likely(logits)
    scores = torch.from_numpy(logits).softmax(0).numpy()[int(case.is_foreground) :] if probabilities else None
    labels = as_drawn(case.as_stored(as_label_values(classes, values)[None]), values)
    files.write(labels, None if scores is None else replace(case.as_stored(scores), palette={}, label_names={}))
    changed = np.count_nonzero(classes != most_likely(refiner.unary.logits))
    return Refined(files.labels, settings, int(changed), classes.size)
