"""Prepares every case, and holds them in memory or in the run's cache."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from densefield.datasets.cases import Case
from densefield.datasets.fingerprint import Fingerprint
from densefield.datasets.patches import Volume
from densefield.datasets.volume_files import StoredVolumes
from densefield.images.guards import require_memory
from densefield.images.label_codes import as_label
from densefield.images.memory import memory_limit
from densefield.reports.progress import TrainingDisplay, counted
from densefield.workflows.training.cache import Cache, cached_name
from densefield.workflows.training.checkpoint import TrainingState
from densefield.workflows.training.options import CacheMode
from densefield.workflows.training.planning import resampled_shapes
from densefield.workflows.training.preparation import Tally, prepare, prepare_on_disk
from densefield.workflows.training.ranks.group import Ranks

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
