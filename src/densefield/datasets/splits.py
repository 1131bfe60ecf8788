"""Which cases train, validate and test. The cases of one subject always stay together."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from scipy.cluster.hierarchy import DisjointSet

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.pairing import match_predictions

Part = Literal["train", "validation", "test", "all"]
RunSplit = Split | Literal["unseen"]
"""What a scan was to a model: a case of one of its run's splits, or no part of that run."""

SPELLINGS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training", "tr", "trainval"),
    "validation": ("validation", "validate", "valid", "val", "dev"),
    "test": ("test", "testing", "ts"),
}


def split_named(name: str) -> Split | None:
    """Return the split that a folder's name or a table's cell spells, if any."""
    for split, spellings in SPELLINGS.items():
        if name.strip().lower() in spellings:
            return split
    return None


def cases_of(dataset: Dataset, part: Part | None, source: Path, *, predicted: Collection[str] = ()) -> list[Case]:
    """Return the cases of one split, or of all.

    With no `part`, these are the test cases if there are any, and otherwise all. If some `predicted` names are not
    among those, they are instead the cases of every split that has a prediction.
    """
    cases_by_split: dict[str, list[Case]] = {split: [] for split in SPELLINGS}
    for split, case in dataset.by_split:
        cases_by_split[split].append(case)

    if part is None:
        default_cases = cases_by_split["test"] or list(dataset.cases)
        if set(predicted) <= {case.name for case in default_cases}:
            return default_cases
        predicted_splits: list[Case] = []
        for cases in cases_by_split.values():
            if match_predictions(predicted, [case.name for case in cases]):
                predicted_splits += cases
        return predicted_splits or default_cases

    if part == "all" and dataset.every_case:
        return list(dataset.every_case)
    if not cases_by_split.get(part):
        splits = [split for split, cases in cases_by_split.items() if cases]
        raise ValueError(f"{source} has no {part} cases. For --split, choose from {', '.join(splits)} and all.")
    return cases_by_split[part]


def parted_group(groups: Iterable[Sequence[str]], side: Iterable[str]) -> Sequence[str]:
    """Return the first group with cases both on `side` and off it, or an empty one."""
    names = set(side)
    for group in groups:
        if not names.isdisjoint(group) and not names.issuperset(group):
            return group
    return ()


def with_splits(dataset: Dataset, splits: Mapping[str, RunSplit]) -> Dataset:
    """Move the named cases to those splits. The data set's own test cases stay what they are."""
    cases = []
    test_cases = list(dataset.test_cases)
    for case in dataset.cases:
        split = splits.get(case.name, "unseen")
        if split != "unseen":
            case = replace(case, is_validation=split == "validation")
        if split == "test":
            test_cases.append(case)
        else:
            cases.append(case)
    return replace(dataset, cases=tuple(cases), test_cases=tuple(test_cases))


def group_linked_cases(ties: Mapping[str, Iterable[Hashable]]) -> list[list[str]]:
    """Group the cases that are linked, directly or through others, keeping their order.

    `ties` maps each case's name to what may link it to another, such as its subject or its image. None links nothing.
    """
    linked = DisjointSet(ties)
    first_with_tie: dict[Hashable, str] = {}
    for name, case_ties in ties.items():
        for tie in set(case_ties) - {None}:
            first_name = first_with_tie.setdefault(tie, name)
            linked.merge(name, first_name)
    groups = defaultdict(list)
    for name in ties:
        groups[linked[name]].append(name)
    return list(groups.values())
