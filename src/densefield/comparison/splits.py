"""Repeated random splits into training, validation and test cases. A subject's cases stay together."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from densefield.checking.coverage import best_labelled
from densefield.checking.fingerprint import Fingerprint
from densefield.checking.splits import subjects_of
from densefield.comparison.options import ComparisonOptions
from densefield.training.settings import TrainingSettings
from densefield.training.splits import take_test, take_validation, validation_count

_Subject = list[str]  # the names of one subject's cases

_DEFAULT_FOLDS = 5
# These give the two shuffles random streams of their own under one seed.
_LEFT_OUT_STREAM = 4
_VALIDATION_STREAM = 5


@dataclass(frozen=True)
class Split:
    """The names of the cases in each part of one split."""

    number: int  # from 1
    training: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]

    @property
    def folder_name(self) -> str:
        return f"split-{self.number}"


class _SplitSizes(NamedTuple):
    validation: int
    left_out: int  # the cases that neither train nor validate, from which the test cases come
    max_left_out: int  # subjects stay whole, so a split may have to leave out more than `left_out`


def draw_splits(
    cases: Sequence[Fingerprint], test_set: Collection[str], options: ComparisonOptions, settings: TrainingSettings
) -> list[Split]:
    """Draw the splits. `test_set` names those of `cases` that every split tests on, if the user asked for that.

    A split does not depend on how many there are. Successive ones leave out different cases until all have had a turn.
    """
    labelled = [case for case in cases if case.labelling != "none" and case.name not in test_set]
    scored = best_labelled(labelled)
    if 2 * len(scored) < len(labelled):  # a few full masks are best spent on the test
        if not test_set and not options.dense:
            test_set = [case.name for case in scored][: options.test_cases]
        scored = labelled
    names = {*test_set, *(case.name for case in scored)}
    splits = _draw([case for case in cases if case.name in names], test_set, options, settings)
    return [_with_other_cases(split, cases, names) for split in splits]


def _with_other_cases(split: Split, cases: Sequence[Fingerprint], drawn: Collection[str]) -> Split:
    """Let the cases that are not worth scoring train, unless their subject validates or is tested."""
    held_out = {*split.validation, *split.test}
    training = list(split.training)
    for subject in subjects_of(cases):
        if held_out.isdisjoint(subject):
            training += [name for name in subject if name not in drawn]
    return replace(split, training=tuple(sorted(training)))


def _draw(
    cases: Sequence[Fingerprint], test_set: Collection[str], options: ComparisonOptions, settings: TrainingSettings
) -> list[Split]:
    # A subject in the test set must not also be trained on.
    subjects = [subject for subject in subjects_of(cases) if set(subject).isdisjoint(test_set)]
    min_subjects = 2 if test_set else 3
    if len(subjects) < min_subjects:
        raise ValueError(
            f"A comparison needs a subject each to train, validate and test on, but there are {len(subjects)} to "
            "split. Add cases or, if a volume is large and uniform, cut it into parts and give each as a case. To make "
            "each case a subject of its own, pass --subject none."
        )
    pool_names: set[str] = set()
    for subject in subjects:
        pool_names.update(subject)
    pool = [case for case in cases if case.name in pool_names]
    sizes = _split_sizes(pool, options, settings, has_test_set=bool(test_set))
    folds = _left_out_folds(pool, subjects, sizes, settings.seed)

    splits = []
    for index in range(options.splits):
        left_out = next(folds)
        remaining_names = pool_names.difference(left_out)
        remaining_cases = [case for case in pool if case.name in remaining_names]
        shuffled = _shuffle(subjects, [settings.seed, _VALIDATION_STREAM, index])
        remaining_subjects = [subject for subject in shuffled if subject[0] in remaining_names]
        max_validation = max(sizes.validation, len(remaining_cases) // 2)
        validation = take_validation(remaining_cases, remaining_subjects, sizes.validation, max_validation)
        test = test_set or left_out[: options.test_cases]
        if not (validation and test):
            purpose = "validate" if test else "test"
            raise ValueError(
                f"Split {index + 1} has no subject to {purpose} on. Subjects stay whole, "
                "training keeps a case of every label, and validation needs foreground. Add cases, or change a count."
            )
        split = Split(
            number=index + 1,
            training=tuple(sorted(remaining_names.difference(validation))),
            validation=tuple(sorted(validation)),
            test=tuple(sorted(test)),
        )
        splits.append(split)
    return splits


def _split_sizes(
    pool: Sequence[Fingerprint], options: ComparisonOptions, settings: TrainingSettings, *, has_test_set: bool
) -> _SplitSizes:
    if settings.validation_share == 0 and not options.validation_cases:
        raise ValueError("A comparison needs validation cases, to choose and tune on. Raise validation_share.")
    validation = options.validation_cases or validation_count(pool, settings)
    min_training = options.train_cases or 1
    min_test = options.test_cases or 1
    if has_test_set:
        min_test = 0
    if min_training + validation + min_test > len(pool):
        raise ValueError(
            f"There are {len(pool)} cases to split, too few for {min_training} to train on, {validation} "
            f"to validate on and {min_test} to test on. Lower train_cases, validation_cases or test_cases."
        )

    if options.train_cases:
        left_out = len(pool) - options.train_cases - validation
        return _SplitSizes(validation, left_out, max_left_out=left_out)
    if has_test_set:
        left_out = 0
    elif options.test_cases:
        left_out = options.test_cases
    else:
        left_out = min(math.ceil(len(pool) / _DEFAULT_FOLDS), len(pool) - validation - 1)
    # One case must remain to train on, and one to validate on.
    return _SplitSizes(validation, left_out, max_left_out=len(pool) - 2)


def _left_out_folds(
    pool: Sequence[Fingerprint], subjects: Sequence[_Subject], sizes: _SplitSizes, seed: int
) -> Iterator[list[str]]:
    """Yield without end the cases that each split leaves out.

    Each fold starts at the subject after the previous fold's last. When all have had a turn, they are shuffled anew.
    """
    for round_number in count():
        shuffled = _shuffle(subjects, [seed, _LEFT_OUT_STREAM, round_number])
        start = 0
        while start < len(shuffled):
            queue = shuffled[start:] + shuffled[:start]
            fold = take_test(pool, queue, sizes.left_out, sizes.max_left_out, needs_foreground=False)
            yield fold
            if not fold:
                break
            last_cases = [subject[-1] for subject in queue]
            start += last_cases.index(fold[-1]) + 1


def _shuffle(subjects: Sequence[_Subject], seed: Sequence[int]) -> list[_Subject]:
    order = np.random.default_rng(seed).permutation(len(subjects))
    return [subjects[index] for index in order]
