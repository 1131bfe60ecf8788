"""Chooses the validation and test cases. The cases of one subject stay together, and validation holds every label."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

import numpy as np

from densefield.checking.coverage import Coverage, best_labelled
from densefield.checking.findings import Findings
from densefield.checking.fingerprint import Fingerprint
from densefield.checking.problem import abridged
from densefield.checking.splits import split_problems, subjects_of
from densefield.datasets.cases import Case, Dataset
from densefield.datasets.splits import group_linked_cases, parted_group
from densefield.images.guards import first_few
from densefield.images.label_codes import listed
from densefield.images.names import natural_order
from densefield.images.sparse_labels import Labelling, poorest
from densefield.training.settings import TrainingSettings

_MOST_VALIDATION_CASES = {2: 64, 3: 32}

_Names = tuple[str, ...]
_Named = TypeVar("_Named", Case, Fingerprint)
_Take = Callable[[Sequence[Fingerprint], Sequence[Sequence[str]], int, int], list[str]]


def choose_split(data: Dataset, findings: Findings, settings: TrainingSettings) -> tuple[_Names, _Names]:
    """Return the names of the validation cases, which are the data set's own if it has any, and of the test cases."""
    check_listed_splits(data, findings)
    listed_validation = tuple(case.name for case in data.cases if case.is_validation)
    test = choose_test(without_cases(findings.cases, listed_validation), settings)
    validation = listed_validation or choose_validation(without_cases(findings.cases, test), settings)
    return validation, test


def check_listed_splits(data: Dataset, findings: Findings) -> None:
    problems = split_problems(data, findings)
    if problems:
        raise ValueError("\n".join(abridged(problems)))


def choose_validation(cases: Sequence[Fingerprint], settings: TrainingSettings) -> _Names:
    if settings.validation_share == 0:
        return ()
    labelled = _labelled(cases)
    wanted = validation_count(labelled, settings)
    generator = np.random.default_rng(settings.seed)
    if _are_one_subject(labelled):
        cases = labelled
        groups = _from_the_end(labelled)
    else:
        groups = _shuffled_subjects(cases, generator)
    return tuple(sorted(_take_labelled(cases, groups, wanted, take_validation)))


def choose_test(cases: Sequence[Fingerprint], settings: TrainingSettings) -> _Names:
    if settings.test_share == 0:
        return ()
    labelled = _labelled(cases)
    wanted = max(1, round(settings.test_share * len(labelled)))
    subjects = _shuffled_subjects(cases, np.random.default_rng([settings.seed, 4]))
    names = _take_labelled(cases, subjects, wanted, partial(take_test, needs_foreground=True))
    if not names:
        raise ValueError(
            f"None of the {len(cases)} case(s) of {len(subjects)} subject(s) can be kept for testing, as subjects stay "
            "whole and training needs every label. Leave --test-share out, add cases or, if they are grouped wrongly, "
            "give --subject."
        )
    return tuple(sorted(names))


def _take_labelled(
    cases: Sequence[Fingerprint], groups: Sequence[Sequence[str]], wanted: int, take: _Take
) -> list[str]:
    """Hold out `wanted` labelled cases, with their subjects' unlabelled scans.

    Beside strokes, only subjects with fuller labels are taken if there are any, as only those give a true score.
    """
    labelled = _labelled(cases)
    names = {case.name for case in labelled}
    labelled_groups = []
    for group in groups:
        if names.intersection(group):
            labelled_groups.append([name for name in group if name in names])
    if Coverage.of(cases).has_strokes:
        best = {case.name for case in best_labelled(cases)}
        labelled_groups.sort(key=best.isdisjoint)  # those with one of the best come first
        wanted = min(wanted, len(best))
    most = max(wanted, len(labelled) // 2)
    taken = set(take(labelled, labelled_groups, wanted, most))
    return [name for group in groups if taken.intersection(group) for name in group]


def validated_on(cases: Sequence[Fingerprint], validation: Collection[str], test: Collection[str]) -> Labelling:
    """The kind of labels that validation scores, which are the training cases' if it has none of its own."""
    scored = best_labelled([case for case in cases if case.name in validation])
    return poorest(case.labelling for case in scored or without_cases(cases, test))


def choose_folds(findings: Findings, settings: TrainingSettings) -> tuple[_Names, ...]:
    """Deal whole subjects to the folds, so that each label is spread over them and their sizes are alike."""
    count = settings.folds or 0
    subjects = _shuffled_subjects(findings.cases, np.random.default_rng([settings.seed, 6]))
    # A subject with no labels is tested by no fold, and helps to train them all.
    labelled = {case.name for case in _labelled(findings.cases)}
    subjects = [subject for subject in subjects if labelled.intersection(subject)]
    advice = "If the cases are grouped wrongly, give --subject."
    if len(subjects) < count:
        raise ValueError(f"{count} folds need as many subjects, but there are {len(subjects)}. Lower --folds. {advice}")
    structures = {case.name: case.structures for case in findings.cases}
    labels_of = {}
    for subject in subjects:
        labels_of[tuple(subject)] = {label for name in subject for label in structures[name]}
    holders = Counter(chain.from_iterable(labels_of.values()))

    def rarest_label(subject: _Names) -> tuple[int, int]:
        return min(((holders[label], label) for label in labels_of[subject]), default=(len(subjects), 0))

    folds: list[list[str]] = [[] for _ in range(count)]
    held: list[Counter[int]] = [Counter() for _ in range(count)]
    for names in sorted(labels_of, key=lambda names: (rarest_label(names), -len(names))):
        _, label = rarest_label(names)
        # A fold without the label comes first, and otherwise the smallest.
        preferences = [(labels[label] > 0, len(fold)) for labels, fold in zip(held, folds, strict=True)]
        index = preferences.index(min(preferences))
        folds[index] += names
        held[index].update(labels_of[names])

    confined = [label for label in findings.label_values if sum(label in labels for labels in held) < 2]
    if confined:
        raise ValueError(
            f"The label(s) {listed(confined)} are in too few subjects: the fold that tests them would have none to "
            f"train on. Add cases, or leave --folds out. {advice}"
        )
    return tuple(tuple(sorted(fold)) for fold in folds)


def validation_count(cases: Sequence[Fingerprint], settings: TrainingSettings) -> int:
    wanted = max(1, round(settings.validation_share * len(cases)))
    axes = len(cases[0].shape)
    return min(wanted, _MOST_VALIDATION_CASES[axes])


def take_validation(cases: Sequence[Fingerprint], groups: Sequence[Sequence[str]], wanted: int, most: int) -> list[str]:
    """Take whole groups in their order, but never a label's last. If those lack a label, one that has it goes first."""
    draw = _Draw(cases, groups, most)
    draw.fill(wanted, needs_foreground=True)
    if not draw.lacks_a_label:
        return draw.names
    draw = _Draw(cases, groups, most)
    draw.cover_labels()
    draw.fill(wanted, needs_foreground=True)
    return draw.names


def take_test(
    cases: Sequence[Fingerprint], groups: Sequence[Sequence[str]], wanted: int, most: int, *, needs_foreground: bool
) -> list[str]:
    """Take whole groups in their order. Of a label's groups, one is left to train and, of three, one to validate."""
    draw = _Draw(cases, groups, most, spares_validation=True)
    draw.fill(wanted, needs_foreground=needs_foreground)
    return draw.names


def validation_caveats(findings: Findings, validation: Collection[str], test: Collection[str]) -> tuple[str, ...]:
    """Say in what ways the scores on this split flatter the model."""
    caveats = []
    cases = without_cases(findings.cases, test)
    validation_cases = [case for case in cases if case.name in validation]
    parted = parted_subject(findings.cases, validation) or parted_subject(findings.cases, test)
    if parted and _are_one_subject(_labelled(cases)):
        caveats.append(
            "Training and validation share their only subject, so the validation score does not tell how the model "
            "does on another. If each case is a subject of its own, pass --subject none."
        )
    elif parted:
        caveats.append(
            f"The split that this run began with parts the cases of one subject ({first_few(parted)}), which flatters "
            "its scores. A new run keeps them together."
        )
    absent = absent_labels(validation_cases, findings.label_values)
    if validation and absent:
        caveats.append(
            f"No validation case holds the label(s) {listed(absent)}, so validation scores those on training cases, "
            "which flatters."
        )
    return tuple(caveats)


def parted_subject(cases: Sequence[Fingerprint], side: Collection[str]) -> Sequence[str]:
    """The cases of the first subject that lies both on `side` and off it, if there is one."""
    return parted_group(group_linked_cases({case.name: [case.subject] for case in cases}), side)


def absent_labels(cases: Sequence[Fingerprint], label_values: Sequence[int]) -> list[int]:
    """The foreground labels that none of the cases holds."""
    return [label for label in label_values[1:] if not any(label in case.structures for case in cases)]


class _Draw:
    """Takes up to `most` cases away from training, in whole groups."""

    def __init__(
        self,
        cases: Sequence[Fingerprint],
        groups: Sequence[Sequence[str]],
        most: int,
        *,
        spares_validation: bool = False,
    ) -> None:
        self.names: list[str] = []
        self._most = most
        labels = {case.name: case.structures.keys() for case in cases}
        # The labels of each group that has not been taken.
        self._waiting = {tuple(group): set(chain.from_iterable(labels[name] for name in group)) for group in groups}
        self._spare = Counter(chain.from_iterable(self._waiting.values()))  # how many groups each label can lose
        for label, count in self._spare.items():
            self._spare[label] -= 1  # for training
            if spares_validation and count > 2:
                self._spare[label] -= 1
        self._missing = {label for label, count in self._spare.items() if count > 0}

    @property
    def lacks_a_label(self) -> bool:
        """Whether no case that was taken has some label that training could spare."""
        return bool(self._missing)

    def fill(self, wanted: int, *, needs_foreground: bool) -> None:
        """With `needs_foreground` the first group must hold some, since Dice on empty cases cannot rank models."""
        for group, labels in list(self._waiting.items()):
            if len(self.names) >= wanted:
                break
            has_foreground = len(labels) > 1
            if self.names or has_foreground or not needs_foreground:
                self._take(group)

    def cover_labels(self) -> None:
        """Take a group for each label. The rarest go first, as their groups tend to bring the others."""
        for label in sorted(self._missing, key=lambda label: (self._spare[label], label)):
            for group, labels in list(self._waiting.items()):
                if label not in self._missing:
                    break
                if label in labels and len(labels) > 1:
                    self._take(group)

    def _take(self, group: _Names) -> None:
        """Take a group, unless it is too large or training cannot spare it."""
        labels = self._waiting[group]
        if len(self.names) + len(group) > self._most or not all(self._spare[label] > 0 for label in labels):
            return
        self.names += group
        self._spare.subtract(labels)
        self._missing -= labels
        del self._waiting[group]


def _are_one_subject(cases: Sequence[Fingerprint]) -> bool:
    return bool(cases[0].subject) and all(case.subject == cases[0].subject for case in cases)


def _shuffled_subjects(cases: Sequence[Fingerprint], generator: np.random.Generator) -> list[list[str]]:
    subjects = subjects_of(cases)
    return [subjects[index] for index in generator.permutation(len(subjects))]


def _from_the_end(cases: Sequence[Fingerprint]) -> list[list[str]]:
    """The cases of one subject, last first. Neighbouring slices are nearly copies, so a run of them flatters least."""
    ordered = sorted(cases, key=lambda case: natural_order(case.name), reverse=True)
    return group_linked_cases({case.name: [case.digest] for case in ordered})


def _labelled(cases: Iterable[Fingerprint]) -> list[Fingerprint]:
    return [case for case in cases if case.labelling != "none"]


def without_cases(cases: Iterable[_Named], names: Iterable[str]) -> list[_Named]:
    excluded = set(names)
    return [case for case in cases if case.name not in excluded]
