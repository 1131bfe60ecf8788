"""What the values alone tell about a set of label maps, for training and scoring alike.

The rules find values that are no classes of their own: two spellings of one class, and the mark of unlabelled voxels.
They take the values in each case by its name, and leave the way out to their callers.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from densefield.datasets.splits import group_linked_cases
from densefield.images.guards import first_few
from densefield.images.label_codes import COLOURS, FRACTIONS, as_code, as_label, colour_of, listed
from densefield.images.labels import MOST_LABELS

ValuesByCase = Mapping[str, Set[int]]

MANY_CLASSES = 30
# Two values in a case are too few to tell whether they number objects.
FEWEST_INSTANCES = 3
# Grey levels this far apart were picked to be seen, as 0 and 255 are, and are not a numbering.
VISIBLE_CONTRAST = 16
# Values are near each other if every other value is this many times as far away.
_NEARER = 4
_MOST_SPELLINGS = 4
_MOST_GREYS = 16

# The highest byte and word, what signed types and torch's losses use, and the colour of PASCAL VOC's rims.
_USUAL_VOIDS = (255, 65535, -1, -100, as_code("#e0e0c0"))
_VOID_NAMES = ("ignore", "ignored", "void", "unlabelled", "unlabeled")


class Disagreement(NamedTuple):
    """Values that seem to mean the same, with a sentence that says where they are, and the cases of the rarer ones."""

    text: str
    cases: tuple[str, ...]


def cases_with(cases: ValuesByCase, values: Collection[int]) -> tuple[str, ...]:
    """Return the names of the cases that hold any of these values."""
    return tuple(name for name, held in cases.items() if not held.isdisjoint(values))


def is_default_name(name: str) -> bool:
    """Whether this is what Slicer calls a segment that nobody has named."""
    return re.fullmatch(r"Segment_\d+", name) is not None


def highest_number(values: Collection[int]) -> int:
    """Return the highest value that could still be a class's number among these, which may be a few of many classes."""
    # Greys that were picked to be seen reach from the middle of their range to its top, in a few wide steps.
    if len(values) <= _MOST_GREYS and max(values, default=0) > MOST_LABELS:
        return MANY_CLASSES
    return MOST_LABELS


def kind_of(values: Collection[int], highest_number: int = MANY_CLASSES) -> str:
    if any(value in COLOURS for value in values):
        return "colours"
    if any(value in FRACTIONS for value in values):
        return "fractions"
    if max(values) <= highest_number:
        return "numbers"
    if max(values) <= 255:
        return "8-bit greys"
    return "16-bit greys"


# Two spellings of one class


def disagreements(cases: ValuesByCase, background: int, stated: Collection[int]) -> list[Disagreement]:
    """Find masks that were saved in different ways. The `stated` values are known to be classes."""
    return list(_near_values(cases, stated)) or list(_two_kinds(cases, background, stated))


def describe_groups(cases: ValuesByCase, groups: Sequence[Collection[int]]) -> Disagreement:
    """Say which cases hold each group of values, the rarest first."""
    holders = [(cases_with(cases, group), sorted(group)) for group in groups]
    holders.sort(key=lambda holder: len(holder[0]))
    descriptions = [f"{listed(values)} ({first_few(names)})" for names, values in holders]
    odd_cases = dict.fromkeys(name for names, _ in holders[:-1] for name in names)
    return Disagreement(f"Some label maps hold {' and others '.join(descriptions)}.", tuple(odd_cases))


def near_groups(values: Collection[int]) -> list[frozenset[int]]:
    """Return the groups of values that the eye could not tell apart among the others, as 127 and 128 in 0 to 255."""
    points = {value: _as_point(value) for value in values}
    groups = set()
    for value, point in points.items():
        by_distance = sorted((_difference(point, other_point), other) for other, other_point in points.items())
        for size in range(2, min(_MOST_SPELLINGS + 1, len(points))):
            farthest_inside = by_distance[size - 1][0]
            nearest_outside = by_distance[size][0]
            is_visible = nearest_outside >= VISIBLE_CONTRAST
            if is_visible and _NEARER * farthest_inside < nearest_outside:
                groups.add(frozenset(other for _, other in by_distance[:size]) | {value})
                break
    return sorted(groups, key=sorted)


def _as_point(value: int) -> tuple[float, float, float]:
    if value in FRACTIONS:
        level = 255 * float(as_label(value))
        return level, level, level
    return colour_of(value)


def _difference(point: Sequence[float], other: Sequence[float]) -> float:
    """The distance between two colours, scaled so that for greys it is the difference of their levels."""
    return math.dist(point, other) / math.sqrt(3)


def _near_values(cases: ValuesByCase, stated: Collection[int]) -> Iterator[Disagreement]:
    case_counts = Counter(value for values in cases.values() for value in values)
    is_numbering = any(0 < value <= MANY_CLASSES for value in case_counts)
    for group in near_groups(case_counts):
        if group.issubset(stated) or (is_numbering and 0 < min(group) <= highest_number(case_counts)):
            continue
        are_together = any(len(values & group) > 1 for values in cases.values())
        counts = [case_counts[value] for value in group]
        # A mask that was touched up holds both. But so do those that number neighbours, as 41 and 42 in an atlas.
        is_touched_up = not is_numbering and 3 * min(counts) <= max(counts)
        if is_touched_up or not are_together:
            yield describe_groups(cases, [[value] for value in group])


def _two_kinds(cases: ValuesByCase, background: int, stated: Collection[int]) -> Iterator[Disagreement]:
    """Find groups of cases that share no value but those that all have, and whose own values differ in kind."""
    foregrounds = {name: values - {background} for name, values in cases.items() if values - {background}}
    case_counts = Counter(value for values in foregrounds.values() for value in values)
    in_all = {value for value, count in case_counts.items() if count == len(foregrounds)}
    own_values = {name: values - in_all for name, values in foregrounds.items() if values - in_all}
    if in_all and len({len(values) for values in foregrounds.values()}) > 1:
        return  # some cases just have more classes than others

    values_by_kind: dict[str, set[int]] = defaultdict(set)
    for names in group_linked_cases(own_values):
        values = {value for name in names for value in own_values[name]}
        values_by_kind[kind_of(values, highest_number(case_counts))] |= values
    groups = list(values_by_kind.values())
    if len(groups) > 1 and not all(group.issubset(stated) for group in groups):
        yield describe_groups(cases, groups)


# The mark of unlabelled voxels


def far_values(cases: ValuesByCase, background: int) -> list[int]:
    """Return the values that stand apart from a numbering of classes, as 255 does from 0 to 20, and lie among them."""
    values = sorted({value for held in cases.values() for value in held} - {background})
    numbers = [value for value in values if value > 0]
    far = [value for value in values if value in _USUAL_VOIDS and value in COLOURS]
    if len(numbers) > 1:
        *lower, highest = numbers
        usual_step = lower[-1] / len(lower)
        if highest - lower[-1] > VISIBLE_CONTRAST * usual_step:
            far.append(highest)
    negatives = [value for value in values if value < 0 and kind_of([value]) == "numbers"]
    if numbers and len(negatives) == 1:
        far += negatives
    # One that is always alone with the background is rather another spelling of a class.
    return [value for value in far if any(value in held and held - {value, background} for held in cases.values())]


def is_usual_void(value: int) -> bool:
    """Whether data sets commonly mark unlabelled voxels with this value."""
    return value in _USUAL_VOIDS


def named_voids(values: Collection[int], background: int, names: Mapping[int, str]) -> list[int]:
    """Return the values whose own names say that they are no class."""
    return [value for value in values if value != background and names.get(value, "").lower() in _VOID_NAMES]


def describe_void(cases: ValuesByCase, void: int) -> str:
    others = sorted({value for held in cases.values() for value in held} - {void})
    return (
        f"Beside labels such as {listed(others[:5])}, the label maps hold {as_label(void)} (in "
        f"{first_few(cases_with(cases, [void]))}), which seems to mark unlabelled voxels. To ignore those, pass "
        f"--ignore-label {as_argument(void)}."
    )


def as_argument(value: int) -> str:
    """Spell a label for a command line, where a colour's # would start a comment."""
    return repr(as_label(value))
