"""Checks that cases can train one model together, and holds some out."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from densefield.datasets import Dataset
from densefield.datasets.fingerprint import MAX_LABELS, Fingerprint
from densefield.images import GREY, RGB
from densefield.workflows.training.settings import TrainingSettings

_MOST_VALIDATION_CASES = {2: 64, 3: 32}


def is_colour(cases: Sequence[Fingerprint]) -> bool:
    """Whether these are colour pictures, among which a grey one is a colour picture too."""
    return {case.channel_names for case in cases} - {GREY} == {RGB}


def check_cases(cases: Sequence[Fingerprint], dataset: Dataset) -> tuple[int, ...]:
    """Refuse cases that one model cannot be trained on. Returns the label values, the background first."""
    colour = is_colour(cases)
    first = max(cases, key=lambda case: len(case.minima)) if colour else cases[0]
    for case in cases:
        if len(case.shape) != len(first.shape) or (len(case.minima) != len(first.minima) and not colour):
            raise ValueError(
                f"case {case.name} is {len(case.shape)}D with {len(case.minima)} channel(s), but {first.name} is "
                f"{len(first.shape)}D with {len(first.minima)}. All cases must agree: leave out or convert one."
            )
    if len(dataset.channel_names) not in (0, len(first.minima)):
        raise ValueError(
            f"The data set names {len(dataset.channel_names)} channel(s), {', '.join(dataset.channel_names)}, "
            f"but its images have {len(first.minima)}. Correct dataset.json."
        )
    voxels: Counter[int] = Counter()
    for case in cases:
        voxels.update({value: structure.voxels for value, structure in case.structures.items()})
    values = sorted(voxels)
    if not 2 <= len(values) <= MAX_LABELS:
        raise ValueError(
            f"The label maps hold {len(values)} different value(s) to learn, starting with {values[:3]}; "
            f"training needs from 2 to {MAX_LABELS}. Check that they are the right files."
        )
    named = [value for value in values if dataset.label_names.get(value, "").strip().lower() == "background"]
    background = named[0] if named else 0 if 0 in voxels else voxels.most_common(1)[0][0]
    return (background, *(value for value in values if value != background))


def choose_validation(cases: Sequence[Fingerprint], settings: TrainingSettings) -> tuple[str, ...]:
    """Draw the validation cases, never taking a label's last case from training."""
    if settings.validation_share == 0:
        return ()
    wanted = min(max(1, round(settings.validation_share * len(cases))), _MOST_VALIDATION_CASES[len(cases[0].shape)])
    shuffled = [cases[index] for index in np.random.default_rng(settings.seed).permutation(len(cases))]
    cases_left = Counter(value for case in cases for value in case.structures)
    chosen: list[str] = []
    for case in shuffled:
        # The first must hold foreground, since Dice on empty cases alone cannot rank models.
        informative = bool(chosen) or len(case.structures) > 1
        if len(chosen) < wanted and informative and all(cases_left[value] > 1 for value in case.structures):
            chosen.append(case.name)
            cases_left.subtract(case.structures.keys())
    return tuple(sorted(chosen))
