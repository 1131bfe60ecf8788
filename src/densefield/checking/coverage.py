"""How the cases of a data set are labelled, taken together."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from densefield.checking.fingerprint import Fingerprint


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """The number of cases with each kind of labels, and the share of voxels labelled in those that have few."""

    dense: int = 0
    slices: int = 0
    strokes: int = 0
    unlabelled: int = 0
    labelled_share: float = 1.0

    @classmethod
    def of(cls, cases: Sequence[Fingerprint]) -> Self:
        counts = Counter(case.labelling for case in cases)
        sparse = [case for case in cases if case.labelling in ("slices", "strokes")]
        share = 1.0
        if sparse:
            labelled_voxels = sum(case.label_counts.voxels.total() for case in sparse)
            share = labelled_voxels / sum(math.prod(case.shape) for case in sparse)
        return cls(
            dense=counts["dense"],
            slices=counts["slices"],
            strokes=counts["strokes"],
            unlabelled=counts["none"],
            labelled_share=share,
        )

    @property
    def is_sparse(self) -> bool:
        return self.slices + self.strokes + self.unlabelled > 0

    @property
    def has_strokes(self) -> bool:
        """Whether strokes are the usual kind of sparse label. A slice with only background can pass for one."""
        return self.strokes > self.slices

    def describe(self) -> str:
        """Such as "2 with full masks, 40 with no labels"."""
        kinds = {
            "full masks": self.dense,
            "some slices or regions": self.slices,
            "strokes": self.strokes,
            "no labels": self.unlabelled,
        }
        text = ", ".join(f"{count:,} with {kind}" for kind, count in kinds.items() if count)
        if self.labelled_share < 1:
            text += f"; {1 - self.labelled_share:.1%} of the partly labelled scans' voxels are unlabelled"
        return text


def best_labelled(cases: Sequence[Fingerprint]) -> list[Fingerprint]:
    """The cases on which a score means most: those with full masks, or else with outlines, or else with strokes.

    Fuller labels count only if they hold every label that the others do.
    """
    labelled = [case for case in cases if case.labelling != "none"]
    values = {value for case in labelled for value in case.structures}
    for kinds in (("dense",), ("dense", "slices")):
        chosen = [case for case in labelled if case.labelling in kinds]
        if values == {value for case in chosen for value in case.structures}:
            return chosen
    return labelled
