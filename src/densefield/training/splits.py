"""Chooses the validation and test cases. The cases of one subject stay together."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from densefield.checking.fingerprint import Fingerprint
from densefield.datasets.splits import group_linked_cases
from densefield.training.settings import TrainingSettings

_MOST_VALIDATION_CASES = {2: 64, 3: 32}


def choose_validation(cases: Sequence[Fingerprint], settings: TrainingSettings) -> tuple[str, ...]:
    if settings.validation_share == 0:
        return ()
    return _draw(cases, validation_count(cases, settings), np.random.default_rng(settings.seed))


def choose_test(cases: Sequence[Fingerprint], settings: TrainingSettings) -> tuple[str, ...]:
    if settings.test_share == 0:
        return ()
    wanted = max(1, round(settings.test_share * len(cases)))
    names = _draw(cases, wanted, np.random.default_rng([settings.seed, 4]))
    if not names:
        raise ValueError(
            f"None of the {len(cases)} case(s) can be kept for testing, as subjects stay whole and training needs "
            "every label. Leave --test-share out, or add cases."
        )
    return names


def validation_count(cases: Sequence[Fingerprint], settings: TrainingSettings) -> int:
    wanted = max(1, round(settings.validation_share * len(cases)))
    axes = len(cases[0].shape)
    return min(wanted, _MOST_VALIDATION_CASES[axes])


def subjects_of(cases: Sequence[Fingerprint]) -> list[list[str]]:
    """The names of each subject's cases, with any copies of their images."""
    return group_linked_cases({case.name: (case.subject, case.digest) for case in cases})


def hold_out(
    cases: Sequence[Fingerprint], groups: Iterable[Sequence[str]], wanted: int, most: int, *, to_validate: bool = True
) -> list[str]:
    """Take whole groups, in their order, but never a label's last case."""
    labels = {case.name: case.structures.keys() for case in cases}
    training_cases_with = Counter(chain.from_iterable(labels.values()))
    held_out: list[str] = []
    for group in groups:
        if len(held_out) >= wanted:
            break
        if len(held_out) + len(group) > most:
            continue
        group_cases_with = Counter(chain.from_iterable(labels[name] for name in group))
        # The first must hold foreground, since Dice on empty cases alone cannot rank models.
        has_foreground = len(group_cases_with) > 1
        if to_validate and not held_out and not has_foreground:
            continue
        if all(training_cases_with[label] > count for label, count in group_cases_with.items()):
            held_out += group
            training_cases_with -= group_cases_with
    return held_out


def _draw(cases: Sequence[Fingerprint], wanted: int, generator: np.random.Generator) -> tuple[str, ...]:
    """The names of about `wanted` cases, from subjects in a random order."""
    subjects = subjects_of(cases)
    shuffled = [subjects[index] for index in generator.permutation(len(subjects))]
    most = max(wanted, len(cases) // 2)
    return tuple(sorted(hold_out(cases, shuffled, wanted, most)))
