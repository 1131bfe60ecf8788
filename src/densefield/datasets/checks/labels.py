"""Whether the values in the label maps are classes, and mean the same in every case."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from densefield.datasets.cases import Dataset, background_of
from densefield.datasets.checks.problem import Problem
from densefield.datasets.fingerprint import Fingerprint
from densefield.datasets.folders import first_few
from densefield.images.image import Colour
from densefield.images.label_codes import COLOURS, listed
from densefield.images.labels import MOST_LABELS, check_fractions, renumbered_colour

_NAME_THEM = 'If they are classes, name them under "labels" in a dataset.json.'
_MANY_CLASSES = 30
# Grey levels this far apart were picked to be seen, as 0 and 255 are, and are not a numbering.
_VISIBLE_CONTRAST = 32


def voxels_by_label(cases: Sequence[Fingerprint]) -> Counter[int]:
    voxels: Counter[int] = Counter()
    for case in cases:
        voxels.update({value: structure.voxels for value, structure in case.structures.items()})
    return voxels


def named_labels(cases: Sequence[Fingerprint], dataset: Dataset) -> dict[int, str]:
    return {value: name for case in cases for value, name in case.label_names.items()} | dataset.label_names


def label_order(cases: Sequence[Fingerprint], names: Mapping[int, str]) -> tuple[int, ...]:
    """The background first: the label that is named so, or else 0, or else the commonest."""
    voxels = voxels_by_label(cases)
    candidates = (background_of(names), 0, *(value for value, _ in voxels.most_common(1)))
    background = next((value for value in candidates if value in voxels), None)
    return tuple(sorted(voxels, key=lambda value: (value != background, value)))


def label_problems(
    cases: Sequence[Fingerprint], dataset: Dataset, values: Sequence[int], *, is_whole: bool
) -> Iterator[Problem]:
    """Unless `is_whole`, some label maps could not be read, and nothing follows from a value's absence."""
    labelled = [case for case in cases if case.structures]
    unnamed = [value for value in values if value not in named_labels(cases, dataset)]
    if not_classes := _why_not_classes(labelled, values, unnamed):
        yield Problem("not classes", not_classes)
        return
    if is_whole:
        yield from _too_few_or_many(labelled, dataset, values, unnamed)
    yield from _two_numberings(labelled, unnamed)
    yield from _two_palettes(labelled)
    yield from _two_segment_orders(labelled, dataset)
    if len(values) > 1:
        yield from _wasted_labels(labelled, background=values[0])


def _wasted_labels(cases: Sequence[Fingerprint], background: int) -> Iterator[Problem]:
    if empty := [case.name for case in cases if set(case.structures) == {background}]:
        text = f"These label maps are empty, all background: {first_few(empty)}. Check that they are finished."
        yield Problem("empty label map", text, tuple(empty), is_error=False)
    if cut := [
        case.name
        for case in cases
        if any(structure.beyond_mask for value, structure in case.structures.items() if value != background)
    ]:
        text = f"Foreground outside the brain mask is neither learned nor predicted. These have some: {first_few(cut)}."
        yield Problem("foreground outside the brain mask", text, tuple(cut), is_error=False)


def _why_not_classes(cases: Sequence[Fingerprint], values: Sequence[int], unnamed: Sequence[int]) -> str | None:
    solid = {value for case in cases for value, structure in case.structures.items() if structure.is_solid}
    try:
        check_fractions(set(unnamed), solid, "The data set")
    except ValueError as error:
        return str(error)
    rims = [value for value in unnamed if value not in solid]
    is_painted = len(solid) > 1 and max(solid) - min(solid) >= _VISIBLE_CONTRAST
    if is_painted and len(rims) > max(2, len(solid)):
        return (
            f"The label maps hold {len(values):,} different values, but {len(rims):,} of them, such as "
            f"{listed(rims[:3])}, only ever form rims or specks. That comes from anti-aliasing, smooth resizing or "
            f"JPEG. Export the masks again without those, or threshold them. {_NAME_THEM}"
        )
    counts = [len(case.structures) for case in cases if len(case.structures) > 1]
    # Objects are numbered from 1 in each image, and images differ in how many they hold.
    is_counted = all(max(case.structures) < 1.1 * len(case.structures) for case in cases)
    if len(unnamed) > MOST_LABELS or (len(unnamed) > _MANY_CLASSES and is_counted and max(counts) > 1.2 * min(counts)):
        return (
            f"The label maps hold {len(values):,} different values, from {min(counts, default=1)} to "
            f"{max(counts, default=1)} in one case, so they seem to number objects (instances) and not classes. "
            f"Give all objects of a class one value. {_NAME_THEM * (len(values) <= MOST_LABELS)}"
        ).strip()
    return None


def _too_few_or_many(
    cases: Sequence[Fingerprint], dataset: Dataset, values: Sequence[int], unnamed: Sequence[int]
) -> Iterator[Problem]:
    if not 2 <= len(values) <= MOST_LABELS:
        yield Problem(
            "number of classes",
            f"The label maps hold {len(values)} different value(s) to learn, starting with {listed(values[:3])}; "
            f"training needs from 2 to {MOST_LABELS}. Check that they are the right files.",
        )
    elif len(unnamed) > _MANY_CLASSES:
        text = (
            f"Each of {len(values)} values is learned as a class, which is wrong if they number objects. {_NAME_THEM}"
        )
        yield Problem("number of classes", text, is_error=False)
    training = {case.name for case in dataset.cases if not case.is_validation}
    learned = voxels_by_label([case for case in cases if case.name in training])
    if unseen := [value for value in values if value not in learned]:
        validation = {case.name for case in dataset.cases if case.is_validation}
        names = [case.name for case in cases if not set(case.structures).isdisjoint(unseen)]
        text = f"No training case holds the labels {listed(unseen)}, which {first_few(names)} do. Move one to training."
        yield Problem("label not in training", text, tuple(names), is_error=not validation.isdisjoint(names))


def _two_numberings(cases: Sequence[Fingerprint], unnamed: Sequence[int]) -> Iterator[Problem]:
    """Masks from two programs would otherwise train one structure as two."""
    colours = {value for value in unnamed if value in COLOURS}
    # Nobody paints in a grey this dark.
    numbers = {
        value for value in unnamed if value and value not in colours and not _VISIBLE_CONTRAST // 2 <= value <= 255
    }
    if not (colours and numbers):
        colours, numbers = ({255}, {1}) if set(unnamed) - {0} == {1, 255} else (set(), set())
    ones, others = ([case.name for case in cases if values & case.structures.keys()] for values in (numbers, colours))
    if ones and others and set(ones).isdisjoint(others):
        yield Problem(
            "two numberings",
            f"Some label maps hold {listed(sorted(numbers))} ({first_few(ones)}) and the others "
            f"{listed(sorted(colours))} ({first_few(others)}). If those mean the same, save all masks in one way. "
            + _NAME_THEM,
            tuple(ones if len(ones) < len(others) else others),
        )


def _two_palettes(cases: Sequence[Fingerprint]) -> Iterator[Problem]:
    """Image editors give each file a palette of its own, and its indices then mean nothing."""
    palette: dict[int, Colour] = {}
    for case in cases:
        if not case.label_names and (indices := renumbered_colour(case.palette, palette)):
            text = (
                f"case {case.name}: the colour {case.palette[indices[0]]} is index {indices[0]} of its palette, but "
                f"index {indices[1]} of an earlier case's. Save the masks as RGB, or all with one palette."
            )
            yield Problem("two palettes", text, (case.name,))
        palette = {**case.palette, **palette}


def _two_segment_orders(cases: Sequence[Fingerprint], dataset: Dataset) -> Iterator[Problem]:
    """Slicer numbers segments in the order of their making."""
    values_of: dict[str, dict[int, str]] = defaultdict(dict)
    names_of: dict[int, dict[str, str]] = defaultdict(dict)
    for case in cases:
        for value, name in case.label_names.items():
            values_of[name.casefold()].setdefault(value, case.name)
            names_of[value].setdefault(name.casefold(), case.name)
    swapped = {name: values for name, values in values_of.items() if len(values) > 1}
    for name, values in swapped.items():
        found = " and ".join(f"{value} in {case}" for value, case in values.items())
        text = f"The segment {name!r} has the label value {found}. Export the segments in one order in every case."
        yield Problem("two numberings", text, tuple(values.values()))
    for value, names in names_of.items():
        if len(names) > 1 and value not in dataset.label_names and swapped.keys().isdisjoint(names):
            found = " and ".join(f"{name!r} in {case}" for name, case in names.items())
            text = f"The label value {value} is the segment {found}. If they are one class, name it in a dataset.json."
            yield Problem("two numberings", text, tuple(names.values()))
