"""Which cases a search runs on, and which it holds out. Subjects stay whole, and each side holds every label."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np

from densefield.datasets.grouping import IF_MISREAD
from densefield.datasets.splits import group_linked_cases, parted_group
from densefield.images.guards import first_few
from densefield.images.label_codes import listed
from densefield.images.names import natural_order
from densefield.tuning.cases import LabelledCase
from densefield.tuning.options import SearchOptions

_Subjects = Sequence[Sequence[str]]  # the names of each subject's cases
_Labels = Mapping[str, set[int]]  # the scored labels that each case holds

_MOST_DRAWS = 100


def split_cases(
    cases: Sequence[LabelledCase], foreground: Sequence[int], options: SearchOptions, stored: Sequence[str] = ()
) -> tuple[list[LabelledCase], list[LabelledCase]]:
    """Return the cases to search on, and those that are held out to measure the gain on.

    `stored` names the cases of a search that is being resumed, the searched ones first. It keeps its split.
    """
    if not options.test_cases and not options.held_out:
        return list(cases), []
    if not options.test_cases and len(cases) == 1:
        first, second = _halves(cases[0], foreground)
        return [first], [second]

    labels = {case.name: _labels_in([case], foreground) for case in cases}
    subjects = _subjects_of(cases)
    held_out = None
    if stored:
        held_out = _held_out_before(stored, subjects, labels, options)
    if held_out is None:
        held_out = _choose_held_out(subjects, labels, options)
    searched = [case for case in cases if case.name not in held_out]
    return searched, [case for case in cases if case.name in held_out]


def split_caveats(
    searched: Sequence[LabelledCase], unseen: Sequence[LabelledCase], foreground: Sequence[int]
) -> list[str]:
    """Say what the gain on the held-out cases does not show."""
    if not unseen:
        return []
    caveats = []
    if parted_group(_subjects_of([*searched, *unseen]), [case.name for case in unseen]):
        caveats.append("The searched and the held-out cases share a subject, so the gain may not hold on another.")
    in_searched = _labels_in(searched, foreground)
    in_unseen = _labels_in(unseen, foreground)
    for side, absent in {"held-out": in_searched - in_unseen, "searched": in_unseen - in_searched}.items():
        if absent:
            caveats.append(f"No {side} case holds the label(s) {listed(sorted(absent))}.")
    return caveats


def _subjects_of(cases: Sequence[LabelledCase]) -> _Subjects:
    return group_linked_cases({case.name: [case.subject] for case in cases})


def _labels_in(cases: Sequence[LabelledCase], foreground: Sequence[int]) -> set[int]:
    return {label for label in foreground if any((case.truth == label).any() for case in cases)}


def _held_out_before(
    stored: Sequence[str], subjects: _Subjects, labels: _Labels, options: SearchOptions
) -> set[str] | None:
    """Return the cases that a stored search held out. Its record has them last, but does not say how many they are."""
    if options.test_cases:
        return set(options.test_cases)
    # This comes first, as one of the draws below can match the end of the record by chance.
    with suppress(ValueError):
        held_out = _choose_held_out(subjects, labels, options)
        searched_first = sorted(labels, key=lambda name: name in held_out)
        if searched_first == list(stored):
            return held_out
    # A search of an earlier release took its first draw, with these subjects or with none.
    for groups in (subjects, [[name] for name in labels]):
        held_out = _draw(groups, labels, options.held_out, np.random.default_rng(options.seed))
        if len(held_out) < len(stored) and held_out == set(stored[-len(held_out) :]):
            return held_out
    return None


def _choose_held_out(subjects: _Subjects, labels: _Labels, options: SearchOptions) -> set[str]:
    is_one_subject = len(subjects) == 1
    if is_one_subject:
        subjects = [[name] for name in sorted(labels, key=natural_order)]
    with_foreground = [name for name in labels if labels[name]]
    if options.test_cases:
        held_out = set(options.test_cases)
        _check_test_cases(held_out, subjects, labels)
    elif is_one_subject:
        held_out = _last_cases([name for (name,) in subjects], labels, options.held_out)
    else:
        held_out = _best_draw(subjects, labels, options)

    if held_out.isdisjoint(with_foreground) or held_out.issuperset(with_foreground):
        raise ValueError(
            "For a validation that can rank settings, the searched and the held-out cases each need a subject with "
            f"foreground, and only these have any: {first_few(with_foreground)}. Add cases, choose other test_cases, "
            "or set held_out to 0."
        )
    if options.test_cases:
        _check_labels(held_out, subjects, labels)
    return held_out


def _check_test_cases(test_cases: set[str], subjects: _Subjects, labels: _Labels) -> None:
    unknown = sorted(test_cases - labels.keys())
    if unknown:
        raise ValueError(f"test_cases names {first_few(unknown)}, but the cases are {first_few(list(labels))}.")
    parted = parted_group(subjects, test_cases)
    if parted:
        raise ValueError(
            f"The test cases part the cases of one subject, which flatters the gain: {first_few(parted)}. "
            f"Name all or none of them as test_cases. {IF_MISREAD}"
        )


def _check_labels(test_cases: set[str], subjects: _Subjects, labels: _Labels) -> None:
    not_searched, not_held_out = _missing_labels(test_cases, subjects, labels)
    for side, missing in {"searched": not_searched, "held-out": not_held_out}.items():
        if missing:
            holders = [name for name in labels if labels[name] & missing]
            raise ValueError(
                f"No {side} case holds the label(s) {listed(sorted(missing))}, so this validation cannot tell a CRF "
                f"that keeps them from one that erases them. They are in {first_few(holders)}. Choose other "
                "test_cases, or leave those labels out of score_labels."
            )


def _missing_labels(held_out: Collection[str], subjects: _Subjects, labels: _Labels) -> tuple[set[int], set[int]]:
    """Return the labels that the searched cases lack, and those that the held-out ones lack but could be given."""
    searched: Counter[int] = Counter()  # the subjects with each label
    unseen: set[int] = set()
    for subject in subjects:
        subject_labels = set(chain.from_iterable(labels[name] for name in subject))
        if subject[0] in held_out:
            unseen.update(subject_labels)
        else:
            searched.update(subject_labels)
    spare = {label for label, count in searched.items() if count > 1}
    return unseen - searched.keys(), spare - unseen


def _best_draw(subjects: _Subjects, labels: _Labels, options: SearchOptions) -> set[str]:
    """Draw until each side has every label that it can. Failing that, the searched cases' labels matter most."""
    generator = np.random.default_rng(options.seed)
    draws = []
    faults = []
    for _ in range(_MOST_DRAWS):
        held_out = _draw(subjects, labels, options.held_out, generator)
        not_searched, not_held_out = _missing_labels(held_out, subjects, labels)
        if not not_searched and not not_held_out:
            return held_out
        draws.append(held_out)
        faults.append((len(not_searched), len(not_held_out)))
    return draws[faults.index(min(faults))]


def _draw(subjects: _Subjects, labels: _Labels, share: float, generator: np.random.Generator) -> set[str]:
    """Draw the subjects with and without foreground apart, so that each side gets its share of both."""
    filled = [subject for subject in subjects if any(labels[name] for name in subject)]
    empty = [subject for subject in subjects if not any(labels[name] for name in subject)]
    names: set[str] = set()
    filled_count = _held_out_count(len(filled), share)
    empty_count = round(share * len(empty))
    for pool, count in ((filled, filled_count), (empty, empty_count)):
        for index in generator.permutation(len(pool))[:count]:
            names.update(pool[index])
    return names


def _last_cases(names: Sequence[str], labels: _Labels, share: float) -> set[str]:
    """Take the end of one subject's cases. Neighbouring slices are nearly copies, so a run of them flatters least."""
    filled = [index for index, name in enumerate(names) if labels[name]]
    if not filled:
        return set()
    first = filled[-_held_out_count(len(filled), share)]
    return set(names[first:])


def _held_out_count(count: int, share: float) -> int:
    return max(1, min(round(share * count), count - 1))


def _halves(case: LabelledCase, foreground: Sequence[int]) -> list[LabelledCase]:
    """Cut a case across its foreground's longest side, where the halves have least in common."""
    is_foreground = np.isin(case.truth, foreground)
    axes = range(case.truth.ndim)
    occupied = []  # along each axis, the indices that have any foreground
    for axis in axes:
        other_axes = tuple(other for other in axes if other != axis)
        occupied.append(np.flatnonzero(is_foreground.any(other_axes)))
    lengths = np.array([np.ptp(indices) for indices in occupied])
    axis = int(np.argmax(lengths * case.refiner.spacing))
    if lengths[axis] == 0:
        raise ValueError(f"{case.name} has one voxel of foreground, so it cannot be cut in two. Set held_out to 0.")
    middle = int(occupied[axis][0] + occupied[axis][-1] + 1) // 2

    axis_name = "zyx"[axis - case.truth.ndim]
    halves = []
    for ordinal, side in (("first", slice(middle)), ("second", slice(middle, None))):
        window = (slice(None),) * axis + (side,)
        name = f"{case.name}, {ordinal} half along {axis_name}"
        halves.append(replace(case, name=name, refiner=case.refiner.part(window), truth=case.truth[window].copy()))
    return halves
