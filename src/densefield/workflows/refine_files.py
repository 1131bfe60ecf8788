"""Refine predictions that lie in files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from densefield.datasets.predicted_cases import find_predictions
from densefield.datasets.predictions import PredictedCase
from densefield.datasets.preprocessing import as_label_values, most_likely
from densefield.images import RGB, SUFFIXES, Image, output_suffix, split_name, write_image
from densefield.images.arrays import is_array, write_array
from densefield.reports.progress import counted
from densefield.saved.devices import choose_device
from densefield.workflows.outputs import PROBABILITIES_FOLDER, check_not_among_inputs, check_outputs, for_each_case
from densefield.workflows.refining.cases import OpenCase, open_case
from densefield.workflows.refining.options import Kind, RefineSettings
from densefield.workflows.refining.settings import SettingsSource, choose_settings

Paths = str | Path | Sequence[str | Path] | None
_WRITABLE = (*(suffix for suffix in SUFFIXES if suffix not in (".jpg", ".jpeg")), ".npy")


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
    device: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> list[Refined]:
    """Write a refined label map for a file, or for each file in a folder. The other arguments are `refine`'s.

    A case that fails does not stop the others: all failures are raised together at the end.

    Args:
        images: A file or folder, or several, each of which adds its channels.
        out: A file for a file, and a folder for a folder.
        spacing: In millimetres, for files that state none.
        probabilities: Also write the probabilities, to the subfolder `probabilities` beside the label maps.
    """
    chosen, target = choose_settings(settings, options, kind), choose_device(device)
    source, out, sources = Path(prediction), Path(out), as_paths(images)
    chosen.check_channel_order(source_names(sources))
    cases = find_predictions(source, sources, is_labels=kind == "labels")
    outputs = [_outputs(_label_map(case, out, source.is_dir()), probabilities) for case in cases]
    inputs = [path for case in cases for path in case.files]
    check_outputs((path for paths in outputs for path in paths), inputs=inputs, overwrite=overwrite)
    if out.is_dir():
        check_not_among_inputs(out, inputs)

    def refine_case(case: PredictedCase, paths: list[Path]) -> Refined:
        try:
            return _refine_case(open_case(case, kind, chosen, spacing, target), chosen, paths, probabilities)
        except ValueError as error:
            raise ValueError(f"case {case.name}: {error}") from error

    jobs = counted(list(zip(cases, outputs, strict=True)), "Refining", show=progress and len(cases) > 1)
    return for_each_case(refine_case, jobs, out)


def as_paths(paths: Paths) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths or ())]


def source_names(sources: Sequence[Path]) -> list[str]:
    return [split_name(source)[0].strip().lower() for source in sources]


def _label_map(case: PredictedCase, out: Path, in_folder: bool) -> Path:
    suffix = split_name(out)[1].lower()
    if in_folder and suffix in _WRITABLE and not out.is_dir():
        raise ValueError(f"The predictions are a folder, but {out} is named like a file. Give a folder for --out.")
    if in_folder or not suffix or (out.is_dir() and suffix not in _WRITABLE):
        return out / (case.name + (".npy" if is_array(case.grid_file) else output_suffix(case.grid_file)))
    if suffix not in _WRITABLE:
        raise ValueError(f"{out} is not a file that can hold a label map. End it in one of: {', '.join(_WRITABLE)}.")
    return out


def _outputs(labels: Path, probabilities: bool) -> list[Path]:
    """The label map, then the probabilities if they are wanted or an earlier run left some."""
    name = split_name(labels)[0] + output_suffix(labels, probabilities=True)
    beside = labels.parent / PROBABILITIES_FOLDER / name
    return [labels, beside] if probabilities or beside.exists() else [labels]


def _refine_case(case: OpenCase, settings: RefineSettings, paths: list[Path], probabilities: bool) -> Refined:
    refiner, values = case.refiner, case.refiner.unary.label_values
    if case.is_grey_photo and len(settings.feature_sigma or ()) == len(RGB):
        refiner.turn_to_colour()
    settings = refiner.complete(settings)
    logits = refiner.logits(settings)
    classes = most_likely(logits)
    labels = as_label_values(classes, values)
    paths[-1].parent.mkdir(parents=True, exist_ok=True)
    for earlier in paths[1:]:
        earlier.unlink(missing_ok=True)  # they would pass for the new label map's
    _write(paths[0], case.as_stored(labels[None]), has_channels=False)
    if probabilities:
        scores = torch.from_numpy(logits).softmax(0).numpy()
        _write(paths[1], case.as_stored(scores[1:] if case.is_foreground else scores), has_channels=True)
    changed = np.count_nonzero(classes != most_likely(refiner.unary.logits))
    return Refined(paths[0], settings, int(changed), classes.size)


def _write(path: Path, image: Image, *, has_channels: bool) -> None:
    if is_array(path):
        write_array(path, image.data if has_channels else image.data[0])
    else:
        write_image(path, image)
