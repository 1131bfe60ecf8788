"""Repeated random splits into training, validation and test cases. A subject's cases stay together."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from densefield.datasets.fingerprint import Fingerprint
from densefield.workflows.comparing.options import ComparisonOptions
from densefield.workflows.training.settings import TrainingSettings
from densefield.workflows.training.validation_cases import hold_out, subjects_of, validation_count

_USUAL_FOLDS = 5


@dataclass(frozen=True)
class Split:
    number: int  # from 1
    training: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]

    @property
    def folder_name(self) -> str:
        return f"split-{self.number}"


def draw_splits(
    cases: Sequence[Fingerprint], test_set: Collection[str], options: ComparisonOptions, settings: TrainingSettings
) -> list[Split]:
    """`test_set` names those of `cases` that every split tests on, if the user asked for that.

    A split does not depend on how many there are. Successive ones leave out different cases until all have had a turn.
    """
    # A subject who is tested must not also be learned.
    groups = [group for group in subjects_of(cases) if set(group).isdisjoint(test_set)]
    free = {name for group in groups for name in group}
    pool = [case for case in cases if case.name in free]
    if len(groups) < 3 - bool(test_set):
        raise ValueError(
            f"A comparison needs a subject each to train, validate and test on, but there are {len(groups)} to split. "
            "Add cases or, if a volume is large and uniform, cut it into parts and give each as a case."
        )
    validating, left_out = _counts(pool, bool(test_set), options, settings)
    splits = []
    for index in range(options.splits):
        round_, turn = divmod(index, math.ceil(len(pool) / left_out) if left_out else 1)
        order = np.random.default_rng([settings.seed, 4, round_]).permutation(len(groups))
        order = np.roll(order, -math.ceil(turn * left_out * len(groups) / len(pool)))
        unseen = hold_out(pool, [groups[number] for number in order], left_out, len(pool) - 2)
        seen = free.difference(unseen)
        shuffled = np.random.default_rng([settings.seed, 5, index]).permutation(len(groups))
        others = [groups[number] for number in shuffled if groups[number][0] in seen]
        rest = [case for case in pool if case.name in seen]
        validation = hold_out(rest, others, validating, max(validating, len(rest) // 2))
        test = (sorted(test_set) if test_set else unseen)[: options.test_cases]
        if not (validation and test):
            raise ValueError(
                f"In split {index + 1}, no subject with foreground is left to {'validate' if test else 'test'} on "
                "once training has a case of every label. Add cases, or hold out fewer."
            )
        splits.append(Split(index + 1, *(tuple(sorted(part)) for part in (seen - set(validation), validation, test))))
    return splits


def _counts(
    pool: Sequence[Fingerprint], has_test_set: bool, options: ComparisonOptions, settings: TrainingSettings
) -> tuple[int, int]:
    """How many cases validate, and how many neither validate nor train."""
    if settings.validation_share == 0 and not options.validation_cases:
        raise ValueError("A comparison needs validation cases, to choose and tune on. Raise validation_share.")
    validating = options.validation_cases or validation_count(pool, settings)
    fewest_tested = 0 if has_test_set else options.test_cases or 1
    if (options.train_cases or 1) + validating + fewest_tested > len(pool):
        raise ValueError(
            f"There are {len(pool)} cases to split, too few for {options.train_cases or 1} to train on, {validating} "
            f"to validate on and {fewest_tested} to test on. Lower train_cases, validation_cases or test_cases."
        )
    if options.train_cases:
        return validating, len(pool) - options.train_cases - validating
    usual = min(math.ceil(len(pool) / _USUAL_FOLDS), len(pool) - validating - 1)
    return validating, 0 if has_test_set else options.test_cases or usual
