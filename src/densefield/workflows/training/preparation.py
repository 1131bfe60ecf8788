"""One case, as the model will see it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densefield.datasets.cases import Case
from densefield.datasets.loading import load_case, naming_case
from densefield.datasets.patches import IGNORED, Volume
from densefield.datasets.resampling import resample_classes, resample_sparse_classes
from densefield.datasets.volume_files import read_volume, write_volume
from densefield.workflows.training.checkpoint import TrainingState

_COUNTED_AT_ONCE = 2**20  # bincount widens what it counts to eight bytes


class Tally(NamedTuple):
    voxels: np.ndarray  # of each class
    loses_foreground: bool  # to the crop


def prepare_on_disk(case: Case, run: TrainingState, path: Path) -> Tally:
    """A sound file is used again."""
    with suppress(FileNotFoundError, ValueError):
        notes = read_volume(path, verify=True)[1]
        return Tally(notes[:-1], bool(notes[-1]))
    volume, tally = prepare(case, run)
    write_volume(path, volume, np.append(tally.voxels, tally.loses_foreground))
    return tally


def prepare(case: Case, run: TrainingState) -> tuple[Volume, Tally]:
    preprocessing, values = run.description.preprocessing, run.description.label_values
    loaded = load_case(case).for_model(slices=preprocessing.slices)
    assert loaded.labels is not None
    image, labels = loaded.image, loaded.labels.data[0]
    if loaded.mask is not None:
        image = replace(image, data=image.data * loaded.mask)
        labels = np.where(loaded.mask, labels, np.int64(values[0]))
    with naming_case(case.name):
        prepared = preprocessing(preprocessing.channels_of(image), image.spacing)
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
    parts = np.array_split(classes.ravel(), classes.size // _COUNTED_AT_ONCE + 1)
    voxels = np.sum([np.bincount(part, minlength=IGNORED + 1)[: len(values)] for part in parts], axis=0)
    return Volume.of(prepared, classes), Tally(voxels, bool(after < before))
