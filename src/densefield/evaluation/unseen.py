"""Choose the cases whose scores say how a model does on new scans.

`predict` notes in its folder's ledger which scans its model was trained or validated on. For other predictions, the
data set's own splits are all that is known.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from densefield.datasets.cases import Dataset
from densefield.datasets.splits import Part, RunSplit
from densefield.images.guards import first_few
from densefield.images.names import split_name

Pair = tuple[str, Path, Path]
_UNSEEN: set[RunSplit] = {"test", "unseen"}


@dataclass(frozen=True)
class Selection:
    """The pairs to score, the names of those that the model has seen, and of the seen ones that were left out."""

    pairs: list[Pair]
    seen: list[str]
    left_out: list[str]


def select_unseen(
    pairs: Sequence[Pair], dataset: Dataset, noted: Mapping[str, RunSplit], part: Part | None
) -> Selection:
    """Leave out the cases that the model has seen, unless the user has asked for them or there are no others.

    Of a data set whose predicted cases have all been seen, the validation cases flatter least.
    """
    splits = _splits_of(pairs, dataset, noted)
    kept_splits = set(splits.values())
    is_labels_alone = not any(case.images for case in dataset.every_case)
    if part in (None, "test") and kept_splits & _UNSEEN:
        kept_splits = _UNSEEN
    elif part is None and "validation" in kept_splits and not is_labels_alone:
        kept_splits = {"validation"}
    kept = [pair for pair in pairs if splits[pair[0]] in kept_splits]
    seen = [name for name, _, _ in kept if splits[name] not in _UNSEEN]
    left_out = [name for name, split in splits.items() if split not in kept_splits]
    return Selection(kept, seen, left_out)


def remarks_on_seen(seen: Sequence[str], left_out: Sequence[str]) -> list[str]:
    """What a reader of the scores must know about the cases that the model has seen."""
    remarks = []
    if left_out:
        remarks.append(
            f"{len(left_out)} training or validation case(s) are left out, as they would flatter the model: "
            f"{first_few(left_out)}. --split all scores them too."
        )
    if seen:
        remarks.append(
            f"{len(seen)} of the scored case(s) trained the model or chose it, so these scores flatter it: "
            f"{first_few(seen)}. To keep test cases from a model, train with --test-share."
        )
    return remarks


def _splits_of(pairs: Sequence[Pair], dataset: Dataset, noted: Mapping[str, RunSplit]) -> dict[str, RunSplit]:
    listed: dict[str, RunSplit] = {case.name: split for split, case in dataset.by_split}
    # With no test case among them, the cases may well be new to the model: those of a cross-validation are.
    has_test_case = any(listed.get(name) == "test" for name, _, _ in pairs)
    splits: dict[str, RunSplit] = {}
    for name, prediction, _ in pairs:
        prediction_name, _ = split_name(prediction)
        if prediction_name in noted:
            splits[name] = noted[prediction_name]
        elif has_test_case:
            splits[name] = listed[name]
        else:
            splits[name] = "unseen"
    return splits
