"""Which label is the background, for training and scoring alike: by its name, its value, or where it lies.

A structure drawn as 0 is noticed because it keeps off the map's edges, or is small. A large one that reaches them
cannot be told from a rock's pores, and passes for the background unless that is named.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from densefield.datasets.cases import background_of
from densefield.images.guards import first_few
from densefield.images.label_codes import as_label
from densefield.images.lazy import Window, whole

# A label surrounds the others if it holds this share of the edge.
_MOST_OF_THE_EDGE = 0.75
_MOST_CASES = 0.85
# Pores are as common at the edge as anywhere. An object is at least this many times rarer there.
_RARER_AT_THE_EDGE = 3
# Above the solid share of porous rocks, and below the background's around vessels.
_NEARLY_EVERYTHING = 0.9


@dataclass(frozen=True)
class LabelCounts:
    """The voxels of each label in one map, or in several together.

    Attributes:
        voxels: Without the ignore label.
        edge: What `count_edge` gives. The ignore label stays in, so that a stroke is not taken for the whole edge.
    """

    voxels: Counter[int] = field(default_factory=Counter)
    edge: Counter[int] = field(default_factory=Counter)

    def share(self, value: int) -> float:
        return self.voxels[value] / max(self.voxels.total(), 1)

    def edge_share(self, value: int) -> float:
        return self.edge[value] / max(self.edge.total(), 1)

    def commonest(self) -> int:
        return max(self.voxels, key=self.share)

    def surrounding(self, value: int) -> int | None:
        """Return the label that lies around `value`, as a background does around an object, if there is one."""
        outermost = max(self.voxels, key=self.edge_share)
        keeps_off_the_edge = _RARER_AT_THE_EDGE * self.edge_share(value) < self.share(value)
        if keeps_off_the_edge and self.edge_share(outermost) >= _MOST_OF_THE_EDGE:
            return outermost
        return None


def pooled(maps: Iterable[LabelCounts]) -> LabelCounts:
    total = LabelCounts()
    for counts in maps:
        total.voxels.update(counts.voxels)
        total.edge.update(counts.edge)
    return total


def count_edge(labels: np.ndarray, window: Window | None = None, shape: Sequence[int] | None = None) -> Counter[int]:
    """Count the labels along the four edges of a picture, or the twelve of a volume.

    A volume's faces would not do: a structure that runs through all slices lies in two of them.

    Args:
        window: Where `labels` lie in a larger map of `shape`. The counts of its windows add up to its own.
    """
    window = window or whole(labels.shape)
    shape = shape or labels.shape
    ends_by_axis = []
    for side, size in zip(window, shape, strict=True):
        ends_by_axis.append([end - side.start for end in {0, size - 1} if side.start <= end < side.stop])

    counts: Counter[int] = Counter()
    for axis in range(labels.ndim):
        for ends in product(*ends_by_axis[:axis], *ends_by_axis[axis + 1 :]):
            line = labels[*ends[:axis], :, *ends[axis:]]
            values, voxels = np.unique(line, return_counts=True)
            counts.update(dict(zip(values.tolist(), voxels.tolist(), strict=True)))
    return counts


def choose_background(counts: LabelCounts, names: Mapping[int, str]) -> int:
    """Return the label that is named background, or else 0, or else the commonest unless another surrounds that."""
    for value in (background_of(names), 0):
        if value is not None and value in counts.voxels:
            return value
    commonest = counts.commonest()
    surrounding = counts.surrounding(commonest)
    if surrounding is None:
        return commonest
    return surrounding


def rival_of_zero(counts: LabelCounts, named: Collection[int]) -> int | None:
    """Return the label that looks more like the background than 0 does, as the white around a dark structure does."""
    if not counts.voxels:
        return None
    surrounding = counts.surrounding(0)
    # To name that label and not 0 is to call it the structure. To name both leaves the question open.
    if surrounding is not None and (surrounding not in named or 0 in named):
        return surrounding
    commonest = counts.commonest()
    is_everywhere = counts.share(commonest) >= _NEARLY_EVERYTHING and counts.edge_share(commonest) >= _MOST_OF_THE_EDGE
    if is_everywhere and commonest != 0 and commonest not in named:
        return commonest
    return None


def describe_rival(counts: LabelCounts, rival: int) -> str:
    return (
        f"{as_label(rival)} fills {counts.share(rival):.0%} of the label maps and {counts.edge_share(rival):.0%} of "
        f"their edges, and 0 only {counts.share(0):.0%} and {counts.edge_share(0):.0%}. So {as_label(rival)} looks "
        "like the background, and 0 like a structure."
    )


def inverted_cases(cases: Mapping[str, LabelCounts], background: int) -> list[str]:
    """Return the few cases in which the background lies inside another label, where the rest have it around them."""
    inverted = []
    upright = 0
    for name, counts in cases.items():
        if counts.edge_share(background) >= _MOST_OF_THE_EDGE:
            upright += 1
        # Only two labels can change places unnoticed, and in a close-up some background reaches the edge.
        elif len(counts.voxels) == 2 and not counts.edge[background] and counts.surrounding(background) is not None:
            inverted.append(name)
    if upright < max(len(inverted), _MOST_CASES * (len(cases) - len(inverted))):
        return []
    return inverted


def describe_inverted(names: Sequence[str], background: int) -> str:
    return (
        f"The background, {as_label(background)}, lies around the structure in most label maps, but inside it in "
        f"{first_few(names)}. So those seem to be inverted."
    )
