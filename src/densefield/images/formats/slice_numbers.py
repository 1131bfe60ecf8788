"""Order slices by the one number that changes in their names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice, pairwise
from pathlib import Path

from densefield.images.guards import MOST_NAMED, first_few
from densefield.images.names import split_name

# A hyphen may be a sign (z-1, z0, z1) or not (slice-1, slice-2), and a dot a decimal point (0.5, 0.75) or not
# (v1.9, v1.10). The first of these readings that leaves the fewest slices missing is taken.
_READINGS = [
    re.compile(f"({sign}[0-9]+{fraction})")
    for sign in ("(?:(?<=[_=])[-+])?", "[-+]?")
    for fraction in (r"(?:\.[0-9]+)?", "")
]
_SPELLINGS = {".tiff": ".tif", ".ome.tiff": ".ome.tif", ".jpeg": ".jpg"}
# Positions in names are rounded, as in 0.33, 0.67, 1.00.
_EVEN_RATIO = Decimal("1.05")


@dataclass(frozen=True)
class Numbering:
    """Files in the order of their numbers."""

    numbers: list[Decimal]
    paths: list[Path]

    @property
    def steps(self) -> list[Decimal]:
        return [after - before for before, after in pairwise(self.numbers)]

    @property
    def unevenness(self) -> Decimal:
        """How many slices would fill the gaps: 0 for even steps, and infinite if a number repeats."""
        steps = self.steps
        if not (shortest := min(steps)):
            return Decimal("inf")
        return Decimal(0) if max(steps) <= shortest * _EVEN_RATIO else sum(steps) / shortest - len(steps)


def are_alike(paths: list[Path]) -> bool:
    return any(len(_by_pattern(paths, reading)) == 1 for reading in _READINGS)


def number_slices(paths: list[Path], folder: Path) -> Numbering:
    """Order two or more files, or say why their names do not make one evenly numbered run."""
    readings = [reading for reading in _READINGS if len(_by_pattern(paths, reading)) == 1]
    if not readings:
        patterns = min((_by_pattern(paths, reading) for reading in _READINGS), key=len)
        groups = sorted(patterns.values(), key=len, reverse=True)
        named = [first.name + (f" and {len(rest)} like it" if rest else "") for first, *rest in groups]
        raise ValueError(
            f"{folder} holds images with {len(groups)} patterns of name ({first_few(named)}), but "
            "the slices of a volume "
            "differ only in a number. Give one file, or move each volume's slices to a folder of their own."
        )
    numberings = []
    for reading in readings:
        columns = list(zip(*(map(Decimal, _parts(path, reading)[1::2]) for path in paths), strict=True))
        changing = [column for column in columns if len(set(column)) > 1]
        if len(changing) <= 1:
            numbers = _without_false_signs(changing[0]) if changing else [Decimal(0)] * len(paths)
            ordered = sorted(zip(numbers, paths, strict=True))
            numberings.append(Numbering([number for number, _ in ordered], [path for _, path in ordered]))
    if not numberings:
        ranges = " and ".join(f"{min(column)} to {max(column)}" for column in changing)
        raise ValueError(
            f"{folder} holds images whose names change in {len(changing)} numbers ({ranges}), as in "
            f"{first_few([path.name for path in paths])}, but only the slice's number may change. "
            "Give each channel, time point or volume a folder of its own."
        )
    best = min(numberings, key=lambda numbering: numbering.unevenness)
    if best.unevenness:
        raise _uneven(best, folder)
    return best


def _without_false_signs(numbers: Sequence[Decimal]) -> list[Decimal]:
    """Nobody counts from -9 up to -0, so a hyphen before 0 and every other number is no sign."""
    are_false = 0 in numbers and all(number.is_signed() for number in numbers)
    return [abs(number) if are_false else number for number in numbers]


def _parts(path: Path, reading: re.Pattern[str]) -> list[str]:
    """Text and numbers in turn, and the suffix as part of the last text."""
    stem, suffix = (part.casefold() for part in split_name(path))
    *parts, last = reading.split(stem)
    return [*parts, last + _SPELLINGS.get(suffix, suffix)]


def _by_pattern(paths: list[Path], reading: re.Pattern[str]) -> dict[tuple[str, ...], list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[tuple(_parts(path, reading)[::2])].append(path)
    return groups


def _uneven(numbering: Numbering, folder: Path) -> ValueError:
    steps, shortest = numbering.steps, min(numbering.steps)
    at = (
        steps.index(shortest)
        if not shortest
        else next(i for i, step in enumerate(steps) if step > shortest * _EVEN_RATIO)
    )
    pair = f"{numbering.paths[at].name} and {numbering.paths[at + 1].name}"
    if not shortest:
        return ValueError(f"{folder} holds {pair}, which have the same number. Keep one file for each slice.")
    multiples = [step / shortest for step in steps]
    if any(multiple != int(multiple) for multiple in multiples):
        return ValueError(
            f"{folder} numbers its slices in uneven steps: {shortest} at the least, but {steps[at]} between {pair}. "
            "Restore any missing slices or, if the slices are evenly spaced, number them 1, 2, 3 and so on."
        )
    missing = (
        str(number + shortest * count)
        for number, multiple in zip(numbering.numbers, multiples, strict=False)
        for count in range(1, int(multiple))
    )
    named = first_few(list(islice(missing, MOST_NAMED)), int(numbering.unevenness))
    return ValueError(
        f"{folder} is missing the slice(s) numbered {named}; the first gap is between {pair}. "
        "Restore them or, if the slices are evenly spaced as they are, number them 1, 2, 3 and so on."
    )
