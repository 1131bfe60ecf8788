"""Which cases a search sees, and which are held out to measure its gain on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from densefield.datasets.splits import kept_together
from densefield.images.guards import first_few
from densefield.tuning.cases import LabelledCase
from densefield.tuning.options import SearchOptions


def split_cases(
    cases: Sequence[LabelledCase], foreground: Sequence[int], options: SearchOptions
) -> tuple[list[LabelledCase], list[LabelledCase]]:
    """The cases to search on, and those held out."""
    filled = [case.name for case in cases if np.isin(case.truth, foreground).any()]
    groups = kept_together({case.name: [case.subject] for case in cases})
    if options.test_cases:
        held_out, names = set(options.test_cases), [case.name for case in cases]
        if unknown := sorted(held_out - set(names)):
            raise ValueError(f"test_cases names {first_few(unknown)}, but the cases are {first_few(names)}.")
        if parted := [group for group in groups if 0 < len(held_out.intersection(group)) < len(group)]:
            raise ValueError(f"test_cases parts the cases of one subject: {first_few(parted[0])}. Name all or none.")
    elif not options.held_out:
        return list(cases), []
    elif len(cases) == 1:
        return _halves(cases[0], foreground)
    else:
        # Apart, so that each side gets its share of the cases that have anything to find.
        generator, held_out = np.random.default_rng(options.seed), set()
        with_foreground = [group for group in groups if not set(group).isdisjoint(filled)]
        empty = [group for group in groups if set(group).isdisjoint(filled)]
        count = max(1, min(round(options.held_out * len(with_foreground)), len(with_foreground) - 1))
        for side, drawn in ((with_foreground, count), (empty, round(options.held_out * len(empty)))):
            held_out |= {name for index in generator.permutation(len(side))[:drawn] for name in side[index]}
    if not (set(filled) & held_out and set(filled) - held_out):
        raise ValueError(
            f"The searched and the held-out cases each need a subject with foreground, and only these have any: "
            f"{first_few(filled)}. Add cases, choose other test_cases, or set held_out to 0."
        )
    return [case for case in cases if case.name not in held_out], [case for case in cases if case.name in held_out]


def _halves(case: LabelledCase, foreground: Sequence[int]) -> tuple[list[LabelledCase], list[LabelledCase]]:
    """Cut across the foreground's longest side, where the halves have least in common."""
    inside, axes = np.isin(case.truth, foreground), range(case.truth.ndim)
    ends = [np.flatnonzero(inside.any(tuple(set(axes) - {axis})))[[0, -1]].tolist() for axis in axes]
    axis = int(np.argmax(np.ptp(ends, axis=1) * case.refiner.spacing))
    if ends[axis][0] == ends[axis][1]:
        raise ValueError(f"{case.name} has one voxel of foreground, so it cannot be cut in two. Set held_out to 0.")
    middle, halves = (sum(ends[axis]) + 1) // 2, []
    for name, part in (("first", slice(middle)), ("second", slice(middle, None))):
        window = (*[slice(None)] * axis, part)
        name = f"{case.name}, {name} half along {'zyx'[axis - case.truth.ndim]}"
        halves.append(replace(case, name=name, refiner=case.refiner.part(window), truth=case.truth[window].copy()))
    return halves[:1], halves[1:]
