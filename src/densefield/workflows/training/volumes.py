"""Reads the cases into memory, as the model will see them."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from densefield.datasets import Case, Dataset, load_case
from densefield.datasets.fingerprint import Fingerprint
from densefield.datasets.patches import IGNORED, Volume
from densefield.datasets.preprocessing import require_memory, resample_classes, resample_sparse_classes
from densefield.images.label_codes import as_label
from densefield.reports.progress import TrainingDisplay, counted
from densefield.workflows.training.checkpoint import Run
from densefield.workflows.training.planning import resampled_shapes


def load_volumes(
    data: Dataset, cases: Sequence[Fingerprint], run: Run, display: TrainingDisplay
) -> tuple[list[Volume], list[Volume]]:
    """The training and the validation volumes. With no validation cases, the training ones serve as both."""
    preprocessing = run.description.preprocessing
    require_memory(
        resampled_shapes(cases, preprocessing),
        4 * len(preprocessing.normalization) + 1,
        f"At a spacing of {preprocessing.spacing}, the data set" if preprocessing.spacing else "The data set",
        "Check the spacings in the headers, or pass a coarser --spacing or a smaller --resize.",
    )
    training: list[Volume] = []
    validation: list[Volume] = []
    cut = []
    for case in counted(data.cases, "Preparing cases", show=display.show):
        volume, loses_foreground = _volume(case, run)
        cut += [case.name] * loses_foreground
        (validation if case.name in run.validation_cases else training).append(volume)
    found = {index for volume in training for index in np.unique(volume.classes).tolist()}
    if lost := [value for index, value in enumerate(run.description.label_values) if index not in found]:
        raise ValueError(
            f"After cropping and resampling, no training voxel is left of label {as_label(lost[0])}. "
            "Pass a finer --spacing, or a larger --resize or --crop."
        )
    labelled = (sum(structure.voxels for structure in case.structures.values()) for case in cases)
    if run.settings.ignore_label is not None and sum(labelled) == sum(math.prod(case.shape) for case in cases):
        warnings.warn(f"no label map holds the ignore label {run.settings.ignore_label}.", stacklevel=3)
    if cut:
        warnings.warn(
            f"the central crop of {preprocessing.crop} cuts off foreground in {len(cut)} case(s), among them "
            f"{', '.join(cut[:5])}. The model will call everything beyond it background: pass a larger --crop.",
            stacklevel=3,
        )
    if not validation:
        display.note("No case is kept for validation, so the scores below are on training cases and flatter.")
    else:
        display.note(f"Training on {len(training)} cases and validating on {len(validation)}.")
    return training, validation or training


def _volume(case: Case, run: Run) -> tuple[Volume, bool]:
    """Also says whether the crop has cut off any foreground."""
    preprocessing, values = run.description.preprocessing, run.description.label_values
    loaded = load_case(case).for_model(slices=preprocessing.slices)
    assert loaded.labels is not None
    image, labels = loaded.image, loaded.labels.data[0]
    if loaded.mask is not None:
        image, labels = (
            replace(image, data=image.data * loaded.mask),
            np.where(loaded.mask, labels, np.int64(values[0])),
        )
    try:
        prepared = preprocessing(preprocessing.channels_of(image), image.spacing)
    except ValueError as error:
        raise ValueError(f"case {case.name}: {error}") from error
    known, indices = list(values), list(range(len(values)))
    if run.settings.ignored_code is not None:
        known, indices = [*known, run.settings.ignored_code], [*indices, IGNORED]
    whole = np.array(indices, np.uint8)[np.argsort(known)][np.searchsorted(np.sort(known), labels)]
    kept = np.ascontiguousarray(whole[preprocessing.window(whole.shape)])
    before, after = (np.count_nonzero((part != 0) & (part != IGNORED)) for part in (whole, kept))
    if (kept == IGNORED).any():
        classes = resample_sparse_classes(kept, len(values), prepared.shape[1:], IGNORED)
    else:
        classes = resample_classes(kept, len(values), prepared.shape[1:])
    return Volume.of(prepared, classes), bool(after < before)
