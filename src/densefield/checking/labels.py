"""Check that the values in the label maps are classes, and mean the same in every case.

These checks look only at fingerprints and names, so that they also serve cases that have no files.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from densefield.checking.fingerprint import Fingerprint
from densefield.checking.problem import Problem
from densefield.datasets.cases import Dataset, background_of
from densefield.datasets.splits import group_linked_cases
from densefield.images.guards import first_few
from densefield.images.image import Colour
from densefield.images.label_codes import COLOURS, FRACTIONS, listed
from densefield.images.labels import MOST_LABELS, renumbered_colour

_NAME_THEM = 'If they are classes, name them under "labels" in a dataset.json.'
_MANY_CLASSES = 30
# Grey levels this far apart were picked to be seen, as 0 and 255 are, and are not a numbering.
_VISIBLE_CONTRAST = 16
_MOST_THIN_COLOURS = 7


def label_problems(
    cases: Sequence[Fingerprint], dataset: Dataset, values: Sequence[int], *, is_whole: bool
) -> Iterator[Problem]:
    """Yield the problems of the label maps, whose `values` are in `label_order`.

    `is_whole` is false if some label maps could not be read. Nothing then follows from a value's absence.
    """
    labelled = [case for case in cases if case.structures]
    names = named_labels(cases, dataset)
    unnamed = [value for value in values if value not in names]

    not_classes = _blended_values(labelled, unnamed) or _instance_numbers(labelled, unnamed)
    if not_classes:
        yield not_classes
    else:
        if is_whole:
            yield from _too_few_or_many_classes(values, unnamed)
            yield from _unnamed_labels(labelled, dataset, unnamed)
            yield from _labels_not_in_training(labelled, dataset, values)
        yield from _two_numberings(labelled, foreground=[value for value in unnamed if value != values[0]])
    yield from _two_palettes(labelled)
    yield from _two_segment_orders(labelled, dataset)
    if len(values) > 1:
        yield from _empty_label_maps(labelled, background=values[0])
        yield from _foreground_outside_masks(labelled, background=values[0])


def voxels_by_label(cases: Sequence[Fingerprint]) -> Counter[int]:
    voxels: Counter[int] = Counter()
    for case in cases:
        for value, structure in case.structures.items():
            voxels[value] += structure.voxels
    return voxels


def named_labels(cases: Sequence[Fingerprint], dataset: Dataset) -> dict[int, str]:
    """Return the names that the label maps give their values, and the data set's own, which take precedence."""
    names: dict[int, str] = {}
    for case in cases:
        names.update(case.label_names)
    return names | dataset.label_names


def label_order(cases: Sequence[Fingerprint], names: Mapping[int, str]) -> tuple[int, ...]:
    """Return the label values in ascending order, but with the background first.

    The background is the label that is named so, or else 0, or else the commonest.
    """
    voxels = voxels_by_label(cases)
    if not voxels:
        return ()
    named_background = background_of(names)
    if named_background is not None and named_background in voxels:
        background = named_background
    elif 0 in voxels:
        background = 0
    else:
        background = max(voxels, key=lambda value: voxels[value])
    return (background, *sorted(voxels.keys() - {background}))


def _cases_with(cases: Sequence[Fingerprint], values: Collection[int]) -> tuple[str, ...]:
    """Return the names of the cases that hold any of these label values."""
    return tuple(case.name for case in cases if not case.structures.keys().isdisjoint(values))


# Are the values classes?


def _blended_values(cases: Sequence[Fingerprint], unnamed: Sequence[int]) -> Problem | None:
    """Report values that never fill a region, if interpolation explains them better than thin classes do."""
    solid_values: set[int] = set()
    for case in cases:
        solid_values.update(value for value, structure in case.structures.items() if structure.is_solid)
    rim_values = [value for value in unnamed if value not in solid_values]
    if not _are_blends(rim_values, solid_values):
        return None
    names = _cases_with(cases, rim_values)
    text = (
        f"{len(rim_values):,} value(s) in the label maps, such as {listed(rim_values[:3])}, only ever form rims or "
        f"specks (in {first_few(names)}). That comes from anti-aliasing, smooth resizing or JPEG. Export the masks "
        f"again without those, threshold them, or resample them with nearest-neighbour interpolation. {_NAME_THEM}"
    )
    return Problem("not classes", text, names)


def _are_blends(rim_values: Sequence[int], solid_values: Collection[int]) -> bool:
    if any(value in FRACTIONS for value in rim_values):
        return True
    rim_colours = [value for value in rim_values if value in COLOURS]
    if len(rim_colours) > max(_MOST_THIN_COLOURS, len(solid_values)):
        return True
    # This is all that is left of JPEG at its best quality.
    if 255 in solid_values and 254 in rim_values:
        return True

    solid_greys = [value for value in solid_values if value >= 0]
    darkest = min(solid_greys, default=0)
    brightest = max(solid_greys, default=0)
    greys_between = [value for value in rim_values if darkest < value < brightest]
    return brightest - darkest >= _VISIBLE_CONTRAST and len(greys_between) > max(2, len(solid_values))


def _instance_numbers(cases: Sequence[Fingerprint], unnamed: Sequence[int]) -> Problem | None:
    """Report values that seem to number objects."""
    if len(unnamed) <= _MANY_CLASSES:
        return None
    # So many values are classes only if most cases hold just the same ones, as they do an atlas's regions.
    could_be_classes = len(unnamed) <= MOST_LABELS
    cases_by_values = Counter(frozenset(case.structures) for case in cases)
    if could_be_classes and max(cases_by_values.values()) > max(1, len(cases) / 2):
        return None
    text = (
        f"The label maps hold {len(unnamed):,} different values, so they seem to number objects (instances) and not "
        "classes. Give all objects of a class one value."
    )
    if could_be_classes:
        text += f" {_NAME_THEM}"
    return Problem("not classes", text)


def _too_few_or_many_classes(values: Sequence[int], unnamed: Sequence[int]) -> Iterator[Problem]:
    if not 2 <= len(values) <= MOST_LABELS:
        text = (
            f"The label maps hold {len(values)} different value(s) to learn, starting with {listed(values[:3])}; "
            f"training needs from 2 to {MOST_LABELS}. Check that they are the right files."
        )
        yield Problem("number of classes", text)
    elif len(unnamed) > _MANY_CLASSES:
        text = (
            f"Each of {len(values)} values is learned as a class, which is wrong if they number objects. {_NAME_THEM}"
        )
        yield Problem("number of classes", text, is_error=False)


def _unnamed_labels(cases: Sequence[Fingerprint], dataset: Dataset, unnamed: Sequence[int]) -> Iterator[Problem]:
    values = sorted(set(unnamed) - {0})
    if dataset.label_names and 0 < len(values) <= _MANY_CLASSES:
        names = _cases_with(cases, values)
        text = f"The data set names its labels, but not {listed(values)} (in {first_few(names)}). Each is a class."
        yield Problem("unnamed label", text, names, is_error=False)


def _labels_not_in_training(cases: Sequence[Fingerprint], dataset: Dataset, values: Sequence[int]) -> Iterator[Problem]:
    training_names = {case.name for case in dataset.cases if not case.is_validation}
    validation_names = {case.name for case in dataset.cases if case.is_validation}
    training_voxels = voxels_by_label([case for case in cases if case.name in training_names])
    unseen = [value for value in values if value not in training_voxels]
    if unseen:
        names = _cases_with(cases, unseen)
        text = f"No training case holds the labels {listed(unseen)}, which {first_few(names)} do. Move one to training."
        yield Problem("label not in training", text, names, is_error=not validation_names.isdisjoint(names))


# Do they mean the same in every case?


def _two_numberings(cases: Sequence[Fingerprint], foreground: Sequence[int]) -> Iterator[Problem]:
    """Find masks that two programs saved differently, which would train one structure as two classes.

    The sign is groups of cases that share no value, and whose values differ in kind.
    """
    values_by_case = {}
    for case in cases:
        values = case.structures.keys() & foreground
        if values:
            values_by_case[case.name] = values

    def values_of(names: Sequence[str]) -> set[int]:
        return {value for name in names for value in values_by_case[name]}

    names_by_kind: dict[str, list[str]] = defaultdict(list)
    for names in group_linked_cases(values_by_case):
        names_by_kind[_kind_of(values_of(names))] += names
    if len(names_by_kind) < 2:
        return
    groups = sorted(names_by_kind.values(), key=len)
    descriptions = [f"{listed(sorted(values_of(names)))} ({first_few(names)})" for names in groups]
    text = (
        f"Some label maps hold {' and others '.join(descriptions)}. "
        f"If those mean the same, save all masks in one way. {_NAME_THEM}"
    )
    outside_largest_group = tuple(name for names in groups[:-1] for name in names)
    yield Problem("two numberings", text, outside_largest_group)


def _kind_of(values: Collection[int]) -> str:
    if any(value in COLOURS for value in values):
        return "colours"
    if any(value in FRACTIONS for value in values):
        return "fractions"
    if max(values) <= _MANY_CLASSES:
        return "numbers"
    if max(values) <= 255:
        return "8-bit greys"
    return "16-bit greys"


def _two_palettes(cases: Sequence[Fingerprint]) -> Iterator[Problem]:
    """Find a colour with two indices. Image editors give each file its own palette, whose indices mean nothing."""
    earlier_palette: dict[int, Colour] = {}
    for case in cases:
        indices = None
        if not case.label_names:
            indices = renumbered_colour(case.palette, earlier_palette)
        if indices:
            index, earlier_index = indices
            text = (
                f"case {case.name}: the colour {case.palette[index]} is index {index} of its palette, but "
                f"index {earlier_index} of an earlier case's. Save the masks as RGB, or all with one palette."
            )
            yield Problem("two palettes", text, (case.name,))
        earlier_palette = {**case.palette, **earlier_palette}


def _two_segment_orders(cases: Sequence[Fingerprint], dataset: Dataset) -> Iterator[Problem]:
    """Find a segment with two values, or a value with two names. Slicer numbers segments as they are made."""
    # Each inner dictionary gives the first case in which that value and that segment go together.
    values_by_segment: dict[str, dict[int, str]] = defaultdict(dict)
    segments_by_value: dict[int, dict[str, str]] = defaultdict(dict)
    for case in cases:
        for value, segment in case.label_names.items():
            values_by_segment[segment.casefold()].setdefault(value, case.name)
            segments_by_value[value].setdefault(segment.casefold(), case.name)

    renumbered = {segment: values for segment, values in values_by_segment.items() if len(values) > 1}
    for segment, values in renumbered.items():
        uses = " and ".join(f"{value} in {name}" for value, name in values.items())
        text = f"The segment {segment!r} has the label value {uses}. Export the segments in one order in every case."
        yield Problem("two numberings", text, tuple(values.values()))
    for value, segments in segments_by_value.items():
        is_reported = any(segment in renumbered for segment in segments)
        if len(segments) > 1 and value not in dataset.label_names and not is_reported:
            uses = " and ".join(f"{segment!r} in {name}" for segment, name in segments.items())
            text = f"The label value {value} is the segment {uses}. If they are one class, name it in a dataset.json."
            yield Problem("two numberings", text, tuple(segments.values()))


# Is there foreground to learn from?


def _empty_label_maps(cases: Sequence[Fingerprint], background: int) -> Iterator[Problem]:
    names = [case.name for case in cases if set(case.structures) == {background}]
    if names:
        text = f"These label maps are empty, all background: {first_few(names)}. Check that they are finished."
        yield Problem("empty label map", text, tuple(names), is_error=False)


def _foreground_outside_masks(cases: Sequence[Fingerprint], background: int) -> Iterator[Problem]:
    names = []
    for case in cases:
        if any(structure.beyond_mask for value, structure in case.structures.items() if value != background):
            names.append(case.name)
    if names:
        text = (
            f"Foreground outside the brain mask is neither learned nor predicted. These have some: {first_few(names)}."
        )
        yield Problem("foreground outside the brain mask", text, tuple(names), is_error=False)
