"""Order the files of a stack by the one number that changes in their names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice, pairwise
from pathlib import Path

from densefield.images.guards import MOST_NAMED, first_few
from densefield.images.names import split_name

# A hyphen may be a sign (z-1, z0, z1) or not (slice-1, slice-2), and a dot a decimal point (0.5, 0.75) or not
# (v1.9, v1.10). The first of these formats that leaves the fewest slices missing is taken.
_NUMBER_FORMATS = [
    re.compile(r"((?:(?<=[_=])[-+])?[0-9]+(?:\.[0-9]+)?)"),  # decimal, with a sign only after _ or =
    re.compile(r"((?:(?<=[_=])[-+])?[0-9]+)"),  # whole, with a sign only after _ or =
    re.compile(r"([-+]?[0-9]+(?:\.[0-9]+)?)"),  # decimal, with a sign anywhere
    re.compile(r"([-+]?[0-9]+)"),  # whole, with a sign anywhere
]
_USUAL_SUFFIXES = {".tiff": ".tif", ".ome.tiff": ".ome.tif", ".jpeg": ".jpg"}
# Steps up to this multiple of the shortest count as even, because positions in names are rounded: 0.33, 0.67, 1.00.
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
    def missing_count(self) -> Decimal:
        """How many slices would fill the gaps: 0 for even steps, and infinite if a number repeats."""
        steps = self.steps
        shortest = min(steps)
        if shortest == 0:
            return Decimal("inf")
        if max(steps) <= shortest * _EVEN_RATIO:
            return Decimal(0)
        return sum(steps) / shortest - len(steps)


def number_slices(paths: list[Path], folder: Path) -> Numbering:
    """Order two or more files, or say why their names do not make one evenly numbered run."""
    formats = [number_format for number_format in _NUMBER_FORMATS if len(_group_by_pattern(paths, number_format)) == 1]
    if not formats:
        raise _several_patterns_error(paths, folder)

    numberings = []
    for number_format in formats:
        changing = _changing_numbers(paths, number_format)
        if not changing:
            numberings.append(_sort_by_number(paths, [Decimal(0)] * len(paths)))
        elif len(changing) == 1:
            numberings.append(_sort_by_number(paths, changing[0]))
    if not numberings:
        ranges = " and ".join(f"{min(numbers)} to {max(numbers)}" for numbers in changing)
        raise ValueError(
            f"{folder} holds images whose names change in {len(changing)} numbers ({ranges}), as in "
            f"{first_few([path.name for path in paths])}, but only the slice's number may change. "
            "Give each channel, time point or volume a folder of its own."
        )

    best = min(numberings, key=lambda numbering: numbering.missing_count)
    if best.missing_count:
        raise _uneven_numbers_error(best, folder)
    return best


def differ_only_in_numbers(paths: list[Path]) -> bool:
    return any(len(_group_by_pattern(paths, number_format)) == 1 for number_format in _NUMBER_FORMATS)


def _split_at_numbers(path: Path, number_format: re.Pattern[str]) -> tuple[list[str], list[str]]:
    """Return the texts around the numbers in a name, followed by its suffix, and the numbers."""
    stem, suffix = split_name(path)
    parts = number_format.split(stem.casefold())
    suffix = suffix.casefold()
    texts = parts[::2]
    texts[-1] += _USUAL_SUFFIXES.get(suffix, suffix)
    return texts, parts[1::2]


def _group_by_pattern(paths: list[Path], number_format: re.Pattern[str]) -> list[list[Path]]:
    """Group the files whose names differ only in their numbers."""
    groups = defaultdict(list)
    for path in paths:
        texts, _ = _split_at_numbers(path, number_format)
        groups[tuple(texts)].append(path)
    return list(groups.values())


def _changing_numbers(paths: list[Path], number_format: re.Pattern[str]) -> list[tuple[Decimal, ...]]:
    """For each number that is not the same in all the names, return its value in each."""
    rows = []
    for path in paths:
        _, numbers = _split_at_numbers(path, number_format)
        rows.append([Decimal(number) for number in numbers])
    return [column for column in zip(*rows, strict=True) if len(set(column)) > 1]


def _sort_by_number(paths: list[Path], numbers: Sequence[Decimal]) -> Numbering:
    # Nobody counts from -9 up to -0, so a hyphen that comes before 0 and before every other number is no sign.
    if 0 in numbers and all(number.is_signed() for number in numbers):
        numbers = [abs(number) for number in numbers]
    pairs = sorted(zip(numbers, paths, strict=True))
    return Numbering([number for number, _ in pairs], [path for _, path in pairs])


def _several_patterns_error(paths: list[Path], folder: Path) -> ValueError:
    groupings = [_group_by_pattern(paths, number_format) for number_format in _NUMBER_FORMATS]
    groups = min(groupings, key=len)
    examples = []
    for group in sorted(groups, key=len, reverse=True):
        example = group[0].name
        if len(group) > 1:
            example += f" and {len(group) - 1} like it"
        examples.append(example)
    return ValueError(
        f"{folder} holds images with {len(groups)} patterns of name ({first_few(examples)}), but the slices of a "
        "volume differ only in a number. Give one file, or move each volume's slices to a folder of their own."
    )


def _uneven_numbers_error(numbering: Numbering, folder: Path) -> ValueError:
    steps = numbering.steps
    shortest = min(steps)
    if shortest == 0:
        pair = _name_pair(numbering, steps.index(shortest))
        return ValueError(f"{folder} holds {pair}, which have the same number. Keep one file for each slice.")

    gaps = [index for index, step in enumerate(steps) if step > shortest * _EVEN_RATIO]
    pair = _name_pair(numbering, gaps[0])
    multiples = [step / shortest for step in steps]
    if any(multiple != int(multiple) for multiple in multiples):
        return ValueError(
            f"{folder} numbers its slices in uneven steps: {shortest} at the least, but {steps[gaps[0]]} between "
            f"{pair}. Restore any missing slices or, if the slices are evenly spaced, number them 1, 2, 3 and so on."
        )
    missing = [str(number) for number in islice(_missing_numbers(numbering, shortest), MOST_NAMED)]
    return ValueError(
        f"{folder} is missing the slice(s) numbered {first_few(missing, int(numbering.missing_count))}; "
        f"the first gap is between {pair}. "
        "Restore them or, if the slices are evenly spaced as they are, number them 1, 2, 3 and so on."
    )


def _name_pair(numbering: Numbering, index: int) -> str:
    return f"{numbering.paths[index].name} and {numbering.paths[index + 1].name}"


def _missing_numbers(numbering: Numbering, step: Decimal) -> Iterator[Decimal]:
    """Yield the numbers one at a time, since a time stamp in the names can leave billions of them."""
    for before, after in pairwise(numbering.numbers):
        for count in range(1, int((after - before) / step)):
            yield before + step * count
