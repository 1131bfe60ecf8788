"""Repeated random splits into training, validation and test cases. A subject's cases stay together."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from densefield.checking.fingerprint import Fingerprint
from densefield.comparison.options import ComparisonOptions
from densefield.training.settings import TrainingSettings
from densefield.training.splits import hold_out, subjects_of, validation_count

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
    most = left_out if options.train_cases else len(pool) - 2
    splits = []
    for index, unseen in enumerate(islice(_turns(pool, groups, left_out, most, settings.seed), options.splits)):
        seen = free.difference(unseen)
        shuffled = np.random.default_rng([settings.seed, 5, index]).permutation(len(groups))
        others = [groups[number] for number in shuffled if groups[number][0] in seen]
        rest = [case for case in pool if case.name in seen]
        validation = hold_out(rest, others, validating, max(validating, len(rest) // 2))
        test = list(test_set) or unseen[: options.test_cases]
        if not (validation and test):
            raise ValueError(
                f"Split {index + 1} has no subject to {'validate' if test else 'test'} on. Subjects stay whole, "
                "training keeps a case of every label, and validation needs foreground. Add cases, or change a count."
            )
        splits.append(Split(index + 1, *(tuple(sorted(part)) for part in (seen - set(validation), validation, test))))
    return splits


def _turns(
    pool: Sequence[Fingerprint], groups: Sequence[list[str]], wanted: int, most: int, seed: int
) -> Iterator[list[str]]:
    """The cases that each split leaves out. It starts where the last one stopped, and each round is shuffled anew."""
    for round_ in count():
        order = [groups[index] for index in np.random.default_rng([seed, 4, round_]).permutation(len(groups))]
        start = 0
        while start < len(order):
            queue = order[start:] + order[:start]
            yield (taken := hold_out(pool, queue, wanted, most, to_validate=False))
            start += next((place for place, group in enumerate(queue, 1) if group[-1:] == taken[-1:]), len(order))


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
