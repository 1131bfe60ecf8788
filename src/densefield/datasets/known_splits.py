"""Divide a data set's cases as a run did, which need not be as its folders do."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from densefield.datasets.cases import Dataset, Split

RunSplit = Split | Literal["unseen"]
"""What a scan was to a model: a case of one of its run's splits, or no part of that run."""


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
