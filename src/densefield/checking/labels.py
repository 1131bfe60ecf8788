"""Check that the values in the label maps are classes, and mean the same in every case.

These checks look only at fingerprints and names, so that they also serve cases that have no files. A value that has
a name is taken on trust, which is the user's way out of a wrong guess.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from densefield.checking.fingerprint import Fingerprint
from densefield.checking.identity import numbers_instances, renumberings, stands_in_for
from densefield.checking.problem import Problem
from densefield.datasets.background import (
    choose_background,
    describe_inverted,
    describe_rival,
    inverted_cases,
    pooled,
    rival_of_zero,
)
from densefield.datasets.cases import Dataset, background_of
from densefield.datasets.label_values import (
    MANY_CLASSES,
    VISIBLE_CONTRAST,
    ValuesByCase,
    as_argument,
    cases_with,
    describe_groups,
    describe_void,
    disagreements,
    far_values,
    is_default_name,
    is_usual_void,
    named_voids,
)
from densefield.images.guards import first_few
from densefield.images.image import Colour
from densefield.images.label_codes import COLOURS, FRACTIONS, as_label, listed
from densefield.images.labels import MOST_LABELS, renumbered_colour

_NAME_THEM = 'If they are classes, name them under "labels" in a dataset.json.'
_SAVE_ALIKE = f"If those mean the same, save all masks in one way. {_NAME_THEM}"
_MOST_THIN_COLOURS = 7


def label_problems(
    cases: Sequence[Fingerprint], dataset: Dataset, values: Sequence[int], *, is_whole: bool
) -> Iterator[Problem]:
    """Yield the problems of the label maps, whose `values` are in `label_order`.

    `is_whole` is false if some label maps could not be read. Nothing then follows from a value's absence.
    """
    labelled = [case for case in cases if case.structures]
    names = named_labels(cases, dataset)
    named = {value for value in names if value in dataset.label_names or not is_default_name(names[value])}
    unnamed = [value for value in values if value not in named]

    not_classes = _blended_values(labelled, unnamed) or _many_instances(labelled, unnamed)
    if not_classes:
        yield not_classes
    else:
        if len(values) > 1:
            yield from _misread_values(labelled, dataset, values[0], names, named)
        if is_whole:
            yield from _too_few_or_many_classes(labelled, values)
            yield from _unnamed_labels(labelled, dataset, unnamed)
            yield from _labels_not_in_training(labelled, dataset, values)
    yield from _two_palettes(labelled)
    yield from _two_segment_orders(labelled, dataset)
    if len(values) > 1:
        yield from _empty_label_maps(labelled, background=values[0])
        yield from _foreground_outside_masks(labelled, background=values[0])


def voxels_by_label(cases: Sequence[Fingerprint]) -> Counter[int]:
    return pooled(case.label_counts for case in cases).voxels


def named_labels(cases: Sequence[Fingerprint], dataset: Dataset) -> dict[int, str]:
    """Return the names that the label maps give their values, and the data set's own, which take precedence."""
    names: dict[int, str] = {}
    for case in cases:
        names.update(case.label_names)
    return names | dataset.label_names


def label_order(cases: Sequence[Fingerprint], names: Mapping[int, str]) -> tuple[int, ...]:
    """Return the label values in ascending order, but with the background first."""
    counts = pooled(case.label_counts for case in cases)
    if not counts.voxels:
        return ()
    background = choose_background(counts, names)
    is_stated = background in (0, background_of(names))
    if not is_stated and not any(case.labelling in ("dense", "slices") for case in cases):
        background = _widest_strokes(cases)
    return (background, *sorted(counts.voxels.keys() - {background}))


def _widest_strokes(cases: Sequence[Fingerprint]) -> int:
    """The label whose strokes lie around the others. Their lengths say nothing of the structures' sizes."""
    spreads: dict[int, float] = defaultdict(float)
    for case in cases:
        for value, structure in case.structures.items():
            spreads[value] += structure.spread
    return max(spreads, key=lambda value: spreads[value])


def _values_by_case(cases: Sequence[Fingerprint]) -> ValuesByCase:
    return {case.name: case.structures.keys() for case in cases}


def _cases_with(cases: Sequence[Fingerprint], values: Collection[int]) -> tuple[str, ...]:
    return cases_with(_values_by_case(cases), values)


def _misread_values(
    cases: Sequence[Fingerprint], dataset: Dataset, background: int, names: Mapping[int, str], named: Collection[int]
) -> list[Problem]:
    """Return the problems of the first kind that there is, since each misleads the search for those after it."""
    if dataset.classes is not None:
        return list(_labels_outside_the_layout(cases, dataset.classes))
    unnamed_foreground = voxels_by_label(cases).keys() - {background, *named}
    return (
        list(_two_numberings(cases, background, named))
        or list(_wrong_background(cases, background, names, named))
        or list(_voids(cases, background, names, unnamed_foreground))
        or list(_stand_ins(cases, background, unnamed_foreground))
        or list(_values_of_no_fixed_meaning(cases, background, unnamed_foreground))
    )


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
    return brightest - darkest >= VISIBLE_CONTRAST and len(greys_between) > max(2, len(solid_values))


def _many_instances(cases: Sequence[Fingerprint], unnamed: Sequence[int]) -> Problem | None:
    """Report values that are too many to be classes."""
    if len(unnamed) <= MANY_CLASSES:
        return None
    # Objects are numbered anew in each case, or on from case to case. A scene has any of the classes, an atlas all.
    could_be_classes = len(unnamed) <= MOST_LABELS
    cases_by_values = Counter(frozenset(case.structures) for case in cases)
    is_atlas = max(cases_by_values.values()) > max(1, len(cases) / 2)
    value_sets = sorted(cases_by_values, key=len)
    case_counts = Counter(value for values in value_sets for value in values)
    nested = sum(fewer < more for fewer, more in pairwise(value_sets))
    recurring = sum(count > 1 for count in case_counts.values())
    are_scenes = 2 * nested < len(value_sets) - 1 and 3 * recurring > len(unnamed)
    if could_be_classes and (is_atlas or are_scenes):
        return None
    text = (
        f"The label maps hold {len(unnamed):,} different values, so they seem to number objects (instances) and not "
        "classes. Give all objects of a class one value."
    )
    if could_be_classes:
        text += f" {_NAME_THEM}"
    return Problem("not classes", text)


def _values_of_no_fixed_meaning(
    cases: Sequence[Fingerprint], background: int, values: Collection[int]
) -> Iterator[Problem]:
    """Report values that number objects, or classes anew in each image."""
    signs = renumberings(cases, values, background)
    if numbers_instances(cases, values, background):
        fullest = max(cases, key=lambda case: len(case.structures))
        text = (
            f"Each of up to {len(fullest.structures.keys() & values)} values in a label map, as in {fullest.name}, "
            "marks one object, and none keeps its brightness, shape or place from case to case. So they seem to "
            "number objects (instances), or classes anew in each image. Give all objects of a class one value, the "
            f"same in every case. {_NAME_THEM}"
        )
        yield Problem("not classes", text)
    elif signs:
        first = signs[0]
        names = tuple(sign.name for sign in signs)
        text = (
            f"The label {as_label(first.value)} of {first.name} has the brightness, size and place of the label "
            f"{as_label(first.other_value)} of {first.other_name}, and not of its {as_label(first.value)}. So the "
            f"values seem to number classes or instances anew in each image ({first_few(names)}). Give each class "
            f"one value, the same in every case. {_NAME_THEM}"
        )
        yield Problem("two numberings", text, names)


def _voids(
    cases: Sequence[Fingerprint], background: int, names: Mapping[int, str], unnamed: Collection[int]
) -> Iterator[Problem]:
    """Report a value that marks unlabelled voxels, and would be learned as a class."""
    values_by_case = _values_by_case(cases)
    voids = named_voids(voxels_by_label(cases), background, names)
    for value in far_values(values_by_case, background):
        if value in unnamed and (is_usual_void(value) or _is_rim(cases, value, background)):
            voids.append(value)
    for value in voids:
        way_out = 'If it is a class, name it as one under "labels" in a dataset.json.'
        text = f"{describe_void(values_by_case, value)} {way_out}"
        yield Problem("not classes", text, cases_with(values_by_case, [value]))


def _is_rim(cases: Sequence[Fingerprint], rim: int, background: int) -> bool:
    """Whether a value lies between the other labels and the background, along most of their outline."""
    outlines: Counter[int] = Counter()
    beside_background = 0
    for case in cases:
        if rim in case.structures:
            beside_background += case.structures[rim].contacts.get(background, 0)
            for value in case.structures.keys() - {rim, background}:
                outlines.update(case.structures[value].contacts)
    return min(outlines[rim], beside_background) > outlines[background]


def _labels_outside_the_layout(cases: Sequence[Fingerprint], classes: Sequence[int]) -> Iterator[Problem]:
    others = sorted(voxels_by_label(cases).keys() - set(classes))
    if others:
        names = _cases_with(cases, others)
        text = (
            f"The classes of this layout are {listed(classes)}, but the label maps hold {listed(others)} (in "
            f"{first_few(names)}). Correct those, or ignore one with --ignore-label {as_argument(others[-1])}. "
            "For classes of your own, put the files in images/ and masks/ alone."
        )
        yield Problem("unnamed label", text, names)


def _too_few_or_many_classes(cases: Sequence[Fingerprint], values: Sequence[int]) -> Iterator[Problem]:
    if len(values) == 1 and all(case.labelling == "strokes" for case in cases):
        text = (
            f"All the strokes have the label {listed(values)}, so nothing shows what is not that. Draw strokes on the "
            "background too, with a value of their own."
        )
        yield Problem("number of classes", text)
    elif not 2 <= len(values) <= MOST_LABELS:
        text = (
            f"The label maps hold {len(values)} different value(s) to learn, starting with {listed(values[:3])}; "
            f"training needs from 2 to {MOST_LABELS}. Check that they are the right files."
        )
        yield Problem("number of classes", text)


def _unnamed_labels(cases: Sequence[Fingerprint], dataset: Dataset, unnamed: Sequence[int]) -> Iterator[Problem]:
    values = sorted(set(unnamed) - {0})
    if dataset.label_names and dataset.classes is None and 0 < len(values) <= MANY_CLASSES:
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


def _two_numberings(cases: Sequence[Fingerprint], background: int, named: Collection[int]) -> Iterator[Problem]:
    """Find masks that two programs saved differently, which would train one structure as two classes."""
    for found in disagreements(_values_by_case(cases), background, named):
        yield Problem("two numberings", f"{found.text} {_SAVE_ALIKE}", found.cases)


def _stand_ins(cases: Sequence[Fingerprint], background: int, unnamed: Collection[int]) -> Iterator[Problem]:
    """Find a value that a few cases have in place of one that all the others have, and that looks the same."""
    foregrounds = Counter(frozenset(case.structures.keys() - {background}) for case in cases)
    del foregrounds[frozenset()]
    if len(foregrounds) < 2:
        return
    (usual_values, usual_count), *others = foregrounds.most_common()
    if usual_count < 3 * (foregrounds.total() - usual_count):
        return
    case_counts = Counter(value for values in foregrounds.elements() for value in values)
    for values, count in others:
        if len(values) != len(usual_values) or len(values - usual_values) != 1:
            continue
        (odd,) = values - usual_values
        (usual,) = usual_values - values
        if odd in unnamed and case_counts[odd] == count and stands_in_for(cases, odd, usual, background):
            found = describe_groups(_values_by_case(cases), [[odd], [usual]])
            text = f"{found.text} The two look alike, and never occur together. {_SAVE_ALIKE}"
            yield Problem("two numberings", text, found.cases)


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


def _wrong_background(
    cases: Sequence[Fingerprint], background: int, names: Mapping[int, str], named: Collection[int]
) -> Iterator[Problem]:
    """Report a background that looks like a structure, which would have the true one trained and scored."""
    if background_of(names) == background:
        return
    counts = {case.name: case.label_counts for case in cases}
    total = pooled(counts.values())
    inverted = inverted_cases(counts, background)
    rival = rival_of_zero(total, named)
    if inverted:
        text = (
            f"{describe_inverted(inverted, background)} Invert them. If they are right, name {as_label(background)} "
            '"background" under "labels" in a dataset.json.'
        )
        yield Problem("two numberings", text, tuple(inverted))
    elif background == 0 and rival is not None:
        text = (
            f'{describe_rival(total, rival)} Say which is the background under "labels" in a dataset.json: '
            f'{{"{as_label(rival)}": "background", "0": "structure"}}, or the other way round. If it marks unlabelled '
            f"voxels, ignore it with --ignore-label {as_argument(rival)}."
        )
        yield Problem("background", text)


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
