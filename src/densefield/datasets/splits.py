"""Which cases train, validate and test. The cases of one subject always stay together."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Literal

from scipy.cluster.hierarchy import DisjointSet

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.pairing import match_predictions

Part = Literal["train", "validation", "test", "all"]

SPELLINGS: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training", "tr", "trainval"),
    "validation": ("validation", "validate", "valid", "val", "dev"),
    "test": ("test", "testing", "ts"),
}


def split_named(name: str) -> Split | None:
    return next((split for split, spellings in SPELLINGS.items() if name.strip().lower() in spellings), None)


def cases_of(dataset: Dataset, part: Part | None, source: Path, *, predicted: Collection[str] = ()) -> list[Case]:
    """By default the test cases, if there are any. With `predicted`, every split that holds one of those."""
    parts: dict[str, list[Case]] = {
        name: [case for split, case in dataset.by_split if split == name] for name in SPELLINGS
    }
    if part is None:
        default = parts["test"] or list(dataset.cases)
        if set(predicted) <= {case.name for case in default}:
            return default
        touched = [cases for cases in parts.values() if match_predictions(predicted, [case.name for case in cases])]
        return [case for cases in touched for case in cases] or default
    if not (cases := list(dataset.every_case) if part == "all" else parts.get(part)):
        found = [name for name, cases in parts.items() if cases]
        raise ValueError(f"{source} has no {part} cases. For --split, choose from {', '.join(found)} and all.")
    return cases


def kept_together(ties: Mapping[str, Iterable[Hashable]]) -> list[list[str]]:
    """Group the cases that share a tie, such as a subject or an image, in their order. None is no tie."""
    linked = DisjointSet(ties)
    firsts: dict[Hashable, str] = {}
    for name, own in ties.items():
        for tie in set(own) - {None}:
            linked.merge(name, firsts.setdefault(tie, name))
    groups = defaultdict(list)
    for name in ties:
        groups[linked[name]].append(name)
    return list(groups.values())
