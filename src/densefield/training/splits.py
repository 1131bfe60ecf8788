"""Holds some cases out of training."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from densefield.checking.fingerprint import Fingerprint
from densefield.datasets.splits import kept_together
from densefield.training.settings import TrainingSettings

_MOST_VALIDATION_CASES = {2: 64, 3: 32}


def choose_validation(cases: Sequence[Fingerprint], settings: TrainingSettings) -> tuple[str, ...]:
    if settings.validation_share == 0:
        return ()
    wanted, groups = validation_count(cases, settings), subjects_of(cases)
    order = np.random.default_rng(settings.seed).permutation(len(groups))
    return tuple(sorted(hold_out(cases, [groups[index] for index in order], wanted, max(wanted, len(cases) // 2))))


def choose_test(cases: Sequence[Fingerprint], settings: TrainingSettings) -> tuple[str, ...]:
    if settings.test_share == 0:
        return ()
    wanted, groups = max(1, round(settings.test_share * len(cases))), subjects_of(cases)
    order = np.random.default_rng([settings.seed, 4]).permutation(len(groups))
    chosen = hold_out(cases, [groups[index] for index in order], wanted, max(wanted, len(cases) // 2))
    if not chosen:
        raise ValueError(
            f"None of the {len(cases)} case(s) can be kept for testing, as subjects stay whole and training needs "
            "every label. Leave --test-share out, or add cases."
        )
    return tuple(sorted(chosen))


def validation_count(cases: Sequence[Fingerprint], settings: TrainingSettings) -> int:
    return min(max(1, round(settings.validation_share * len(cases))), _MOST_VALIDATION_CASES[len(cases[0].shape)])


def subjects_of(cases: Sequence[Fingerprint]) -> list[list[str]]:
    """The names of each subject's cases, with any copies of their images."""
    return kept_together({case.name: (case.subject, case.digest) for case in cases})


def hold_out(
    cases: Sequence[Fingerprint], groups: Iterable[Sequence[str]], wanted: int, most: int, *, to_validate: bool = True
) -> list[str]:
    """Take whole groups, in their order, but never a label's last case."""
    labels = {case.name: case.structures.keys() for case in cases}
    cases_left = Counter(value for values in labels.values() for value in values)
    chosen: list[str] = []
    for group in groups:
        held = Counter(value for name in group for value in labels[name])
        # The first must hold foreground, since Dice on empty cases alone cannot rank models.
        informative = bool(chosen) or len(held) > 1 or not to_validate
        fits = len(chosen) < wanted and len(chosen) + len(group) <= most
        if fits and informative and all(cases_left[value] > count for value, count in held.items()):
            chosen += group
            cases_left -= held
    return chosen
