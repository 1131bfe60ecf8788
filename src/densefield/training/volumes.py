"""One case, as the model will see it."""

import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densefield.checking.fingerprint import Fingerprint
from densefield.datasets.cases import Case
from densefield.datasets.loading import load_case, naming_case
from densefield.images.guards import require_memory
from densefield.images.label_codes import as_label
from densefield.images.memory import memory_limit
from densefield.outputs.progress import TrainingDisplay, counted
from densefield.preprocessing.resampling import resample_classes, resample_sparse_classes
from densefield.training.cache import Cache, StoredVolumes, cached_name, read_volume, write_volume
from densefield.training.checkpoint import TrainingState
from densefield.training.distributed.group import Ranks
from densefield.training.options import CacheMode
from densefield.training.patches import IGNORED, Volume
from densefield.training.planning import resampled_shapes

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


# Up to both of these, a data set stays in memory.
_MOST_BYTES_HELD, _MOST_SHARE_HELD = 2 * 10**9, 0.25
_SMALLER = "Check the spacings in the headers, or pass a coarser --spacing or a smaller --resize."


@dataclass(frozen=True)
class Volumes:
    """With no validation cases, the training ones serve as both."""

    training: Sequence[Volume]
    validation: Sequence[Volume]
    voxels: list[int]  # of each class, in the training cases


def prepare_volumes(
    files: Sequence[Case],
    cases: Sequence[Fingerprint],
    run: TrainingState,
    cache: Cache,
    mode: CacheMode,
    ranks: Ranks,
    display: TrainingDisplay,
) -> Volumes:
    """`cases` are the fingerprints of `files`, in the same order."""
    sizes, held_out = _sizes(cases, run), set(run.validation_cases)
    parts = [[case for case in cases if (case.name in held_out) == wanted] for wanted in (False, True)]
    training: Sequence[Volume]
    validation: Sequence[Volume]
    if ranks.from_first(lambda: _wants_disk(mode, sum(sizes), ranks)):
        # The first rank's names, so that ranks cannot differ by a version of a library.
        names = ranks.from_first(lambda: {case.name: cached_name(case, run) for case in cases})
        ranks.from_first(lambda: cache.reserve(dict(zip(names.values(), sizes, strict=True))))
        until = "" if mode == "keep" else " until the run finishes"
        display.note(f"Keeping {_amount(sum(sizes))} of preprocessed cases in {cache.folder}{until}.")
        if not cache.folder.is_dir():
            raise FileNotFoundError(
                f"Rank {ranks.rank} cannot see {cache.folder}. Choose an --out that all the machines share."
            )
        listed = counted(files, "Preparing cases", show=display.show)
        tallies = ranks.map(lambda case: prepare_on_disk(case, run, cache.folder / names[case.name]), listed)
        voxels = _checked_total(tallies, cases, run)
        training, validation = (StoredVolumes(cache.folder, [names[case.name] for case in part]) for part in parts)
    else:
        require_memory([[sum(sizes)]], 1, "The data set", f"Pass --cache disk. {_SMALLER}")
        held: dict[str, Volume] = {}

        def hold(case: Case) -> Tally:
            held[case.name], tally = prepare(case, run)
            return tally

        voxels = _checked_total(map(hold, counted(files, "Preparing cases", show=display.show)), cases, run)
        training, validation = ([held[case.name] for case in part] for part in parts)
    if not validation:
        display.note("No case is kept for validation, so the scores below are on training cases and flatter.")
    else:
        display.note(f"Training on {len(training)} cases and validating on {len(validation)}.")
    return Volumes(training, validation or training, voxels)


def _sizes(cases: Sequence[Fingerprint], run: TrainingState) -> list[int]:
    """Each prepared case's bytes. One that would not fit in memory is refused."""
    preprocessing, sizes = run.description.preprocessing, []
    at = f"At a spacing of {preprocessing.spacing}, case" if preprocessing.spacing else "Case"
    for case, shape in zip(cases, resampled_shapes(cases, preprocessing), strict=True):
        sizes.append(Volume.bytes_for(shape, len(preprocessing.normalization), len(case.structures)))
        require_memory([sizes[-1:]], 1, f"{at} {case.name}", _SMALLER)
    return sizes


def _wants_disk(mode: CacheMode, size: int, ranks: Ranks) -> bool:
    if mode == "auto":
        return ranks.count > 1 or size > min(_MOST_BYTES_HELD, _MOST_SHARE_HELD * memory_limit())
    return mode != "memory"


def _amount(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


def _checked_total(tallies: Iterable[Tally], cases: Sequence[Fingerprint], run: TrainingState) -> list[int]:
    """The training cases' voxels of each class."""
    preprocessing, values = run.description.preprocessing, run.description.label_values
    voxels, cut, held_out = np.zeros(len(values), np.int64), [], set(run.validation_cases)
    for case, tally in zip(cases, tallies, strict=True):
        cut += [case.name] * tally.loses_foreground
        voxels += tally.voxels * (case.name not in held_out)
    if lost := [value for value, count in zip(values, voxels, strict=True) if count == 0]:
        raise ValueError(
            f"After cropping and resampling, no training voxel is left of label {as_label(lost[0])}. "
            "Pass a finer --spacing, or a larger --resize or --crop."
        )
    labelled = (sum(structure.voxels for structure in case.structures.values()) for case in cases)
    if run.settings.ignore_label is not None and sum(labelled) == sum(math.prod(case.shape) for case in cases):
        warnings.warn(f"no label map holds the ignore label {run.settings.ignore_label}.", stacklevel=5)
    if cut:
        warnings.warn(
            f"the central crop of {preprocessing.crop} cuts off foreground in {len(cut)} case(s), among them "
            f"{', '.join(cut[:5])}. The model will call everything beyond it background: pass a larger --crop.",
            stacklevel=5,
        )
    return voxels.tolist()
