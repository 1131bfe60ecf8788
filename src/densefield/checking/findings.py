"""Read every case of a data set once, and gather all that is wrong with it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from densefield.checking.fingerprint import Fingerprint, Fingerprints, fingerprint
from densefield.checking.images import image_problems
from densefield.checking.labels import label_order, label_problems, named_labels
from densefield.checking.listing import listing_problems
from densefield.checking.problem import Problem
from densefield.datasets.cases import Case, Dataset
from densefield.datasets.loading import CaseError, LoadedCase, load_case

_Reading = tuple[Fingerprint | None, list[Problem]]


@dataclass(frozen=True)
class Findings:
    """`cases` are those that could be read. `label_values` start with the background."""

    cases: list[Fingerprint]
    label_values: tuple[int, ...]
    label_names: dict[int, str]
    problems: list[Problem]


def examine(
    dataset: Dataset,
    cases: Iterable[Case],
    *,
    ignore_label: int | None = None,
    in_voxels: bool = False,
    slices: bool = False,
    on_loaded: Callable[[Case, LoadedCase], None] | None = None,
    map_cases: Callable[[Callable[[Case], _Reading], Iterable[Case]], Iterable[_Reading]] = map,
) -> Findings:
    """`cases` are the ones of `dataset` to read, one in memory at a time. `map_cases` may share out the reading."""

    def read_files(case: Case, files: Case) -> Fingerprint:
        loaded = load_case(files).for_model(slices=slices)
        found = fingerprint(case, loaded, ignore_label=ignore_label, in_voxels=in_voxels)
        if on_loaded:
            on_loaded(case, loaded)
        return found

    def read_case(case: Case) -> _Reading:
        try:
            return read_files(case, case), []
        except CaseError as error:
            faults = [Problem("unusable file", text, (case.name,)) for text in error.faults]
        with suppress(CaseError):  # if only its label map is at fault, its image may have problems of its own
            return read_files(case, replace(case, label=None, mask=None)), faults
        return None, faults

    problems, collected = list(listing_problems(dataset)), Fingerprints()
    for found, faults in map_cases(read_case, filter(lambda case: case.images, cases)):
        problems += faults
        if found:
            collected.add(found)
    read = collected.cases
    names = named_labels(read, dataset)
    values = label_order(read, names)
    if read:
        is_whole = not any(problem.is_error for problem in problems)
        problems += [*image_problems(read, dataset), *label_problems(read, dataset, values, is_whole=is_whole)]
    return Findings(read, values, names, sorted(problems, key=lambda problem: not problem.is_error))
