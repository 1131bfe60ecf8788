"""Read every case of a data set once, and gather all that is wrong with it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from densefield.checking.fingerprint import Fingerprint, Fingerprints, fingerprint
from densefield.checking.images import image_problems, missing_voxel_sizes, unusual_scans
from densefield.checking.labels import label_order, label_problems, named_labels
from densefield.checking.listing import copied_test_scans, listing_problems
from densefield.checking.problem import Problem
from densefield.checking.unpainted import unpainted_problems
from densefield.datasets.cases import Case, Dataset
from densefield.datasets.loading import CaseError, LoadedCase, load_case
from densefield.options.base import Labelled


class CaseLoader:
    """Gives the voxels of a data set's cases. This class reads their files, and `fit` has one for arrays."""

    def listing_problems(self, dataset: Dataset) -> list[Problem]:
        """What is wrong with the data set before any case is loaded."""
        return list(listing_problems(dataset))

    def can_load(self, case: Case) -> bool:
        """Whether the case has an image. One that has none is among the listing's problems."""
        return bool(case.images)

    def load(self, case: Case) -> LoadedCase:
        return load_case(case)

    def reword(self, message: str) -> str:
        """A message about the cases, which is written for files, as this loader's user should read it."""
        return message


FROM_FILES = CaseLoader()


@dataclass(frozen=True)
class Findings:
    """What the checks found in a data set."""

    cases: list[Fingerprint]  # those that could be read
    label_values: tuple[int, ...]  # the background first
    label_names: dict[int, str]
    problems: list[Problem]  # the errors first


class _CaseFindings(NamedTuple):
    fingerprint: Fingerprint | None  # None if the image could not be read
    problems: list[Problem]


def examine(
    dataset: Dataset,
    cases: Iterable[Case],
    *,
    loader: CaseLoader = FROM_FILES,
    ignore_label: int | None = None,
    labelled: Labelled = "auto",
    in_voxels: bool = False,
    slices: bool = False,
    intensities: str | None = None,
    allow_unusual: bool = False,
    is_resumed: bool = False,
    on_loaded: Callable[[Case, LoadedCase], None] | None = None,
    map_cases: Callable[[Callable[[Case], _CaseFindings], Iterable[Case]], Iterable[_CaseFindings]] = map,
) -> Findings:
    """Check `dataset` and those of its cases that are given, with one of them in memory at a time.

    Args:
        is_resumed: A run has already begun on these cases, and goes on with them as they are.
        on_loaded: Sees each case while it is in memory.
        map_cases: Works as `map` does, and may share out the cases between processes.
    """

    def take_fingerprint(case: Case, parts_to_load: Case) -> Fingerprint:
        loaded = loader.load(parts_to_load).for_model(slices=slices).as_labelled(labelled, ignore_label)
        result = fingerprint(case, loaded, ignore_label=ignore_label, in_voxels=in_voxels)
        if on_loaded:
            on_loaded(case, loaded)
        return result

    def examine_case(case: Case) -> _CaseFindings:
        try:
            return _CaseFindings(take_fingerprint(case, case), [])
        except CaseError as error:
            faults = [Problem("unusable file", text, (case.name,)) for text in error.faults]
        # If only its label map is at fault, its image may have problems of its own.
        image_alone = replace(case, label=None, mask=None)
        with suppress(CaseError):
            return _CaseFindings(take_fingerprint(case, image_alone), faults)
        return _CaseFindings(None, faults)

    problems = loader.listing_problems(dataset)
    collected = Fingerprints()
    for case_findings in map_cases(examine_case, filter(loader.can_load, cases)):
        problems += case_findings.problems
        if case_findings.fingerprint is not None:
            collected.add(case_findings.fingerprint)

    is_whole = not any(problem.is_error for problem in problems)
    fingerprints = collected.cases
    label_names = named_labels(fingerprints, dataset)
    label_values = label_order(fingerprints, label_names)
    if fingerprints:
        problems += image_problems(fingerprints, dataset)
    if fingerprints and not is_resumed:
        problems += missing_voxel_sizes(fingerprints)
        problems += copied_test_scans(dataset, fingerprints)
        if not allow_unusual:
            problems += unusual_scans(fingerprints, dataset, label_values[1:], slices=slices, intensities=intensities)
        unpainted = []
        if labelled == "auto":
            unpainted = list(unpainted_problems({case.name: case.paint for case in fingerprints if case.paint}))
        # A 0 that is no label would mislead every other check of the values.
        problems += unpainted or label_problems(fingerprints, dataset, label_values, is_whole=is_whole)
    errors = [problem for problem in problems if problem.is_error]
    doubts = [problem for problem in problems if not problem.is_error]
    return Findings(fingerprints, label_values, label_names, errors + doubts)
