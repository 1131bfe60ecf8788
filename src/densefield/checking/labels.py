"""Whether the values in the label maps are classes, and mean the same in every case."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from densefield.checking.fingerprint import Fingerprint
from densefield.checking.problem import Problem
from densefield.datasets.cases import Dataset, background_of
from densefield.datasets.splits import kept_together
from densefield.images.guards import first_few
from densefield.images.image import Colour
from densefield.images.label_codes import COLOURS, FRACTIONS, listed
from densefield.images.labels import MOST_LABELS, renumbered_colour

_NAME_THEM = 'If they are classes, name them under "labels" in a dataset.json.'
_MANY_CLASSES = 30
# Grey levels this far apart were picked to be seen, as 0 and 255 are, and are not a numbering.
_VISIBLE_CONTRAST = 16
_MOST_THIN_COLOURS = 7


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
    names = named_labels(cases, dataset)
    unnamed = [value for value in values if value not in names]
    if not_classes := _blends(labelled, unnamed) or _instances(labelled, unnamed):
        yield not_classes
    else:
        yield from _too_few_or_many(labelled, dataset, values, unnamed) if is_whole else ()
        yield from _two_numberings(labelled, [value for value in unnamed if value != values[0]])
    yield from _two_palettes(labelled)
    yield from _two_segment_orders(labelled, dataset)
    if len(values) > 1:
        yield from _wasted_labels(labelled, background=values[0])


def _holders(cases: Sequence[Fingerprint], values: Collection[int]) -> tuple[str, ...]:
    return tuple(case.name for case in cases if not case.structures.keys().isdisjoint(values))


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


def _blends(cases: Sequence[Fingerprint], unnamed: Sequence[int]) -> Problem | None:
    """Values that never fill a region, where a thin class is the less likely reason."""
    solid = {value for case in cases for value, structure in case.structures.items() if structure.is_solid}
    rims = [value for value in unnamed if value not in solid]
    greys = [value for value in solid if value >= 0]
    between = [value for value in rims if greys and min(greys) < value < max(greys)]
    is_painted = bool(greys) and max(greys) - min(greys) >= _VISIBLE_CONTRAST
    if not (
        any(value in FRACTIONS for value in rims)
        or sum(value in COLOURS for value in rims) > max(_MOST_THIN_COLOURS, len(solid))
        or (is_painted and len(between) > max(2, len(solid)))
        or (255 in solid and 254 in rims)  # all that is left of JPEG at its best quality
    ):
        return None
    names = _holders(cases, rims)
    text = (
        f"{len(rims):,} value(s) in the label maps, such as {listed(rims[:3])}, only ever form rims or specks (in "
        f"{first_few(names)}). That comes from anti-aliasing, smooth resizing or JPEG. Export the masks again without "
        f"those, threshold them, or resample them with nearest-neighbour interpolation. {_NAME_THEM}"
    )
    return Problem("not classes", text, names)


def _instances(cases: Sequence[Fingerprint], unnamed: Sequence[int]) -> Problem | None:
    """So many values are classes only if most cases hold just the same ones, as an atlas's regions are."""
    if len(unnamed) <= _MANY_CLASSES:
        return None
    alike = max(Counter(frozenset(case.structures) for case in cases).values())
    if len(unnamed) <= MOST_LABELS and alike > max(1, len(cases) / 2):
        return None
    text = (
        f"The label maps hold {len(unnamed):,} different values, so they seem to number objects (instances) and not "
        f"classes. Give all objects of a class one value. {_NAME_THEM * (len(unnamed) <= MOST_LABELS)}"
    )
    return Problem("not classes", text.strip())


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
    if dataset.label_names and 0 < len(strays := sorted(set(unnamed) - {0})) <= _MANY_CLASSES:
        names = _holders(cases, strays)
        text = f"The data set names its labels, but not {listed(strays)} (in {first_few(names)}). Each is a class."
        yield Problem("unnamed label", text, names, is_error=False)
    training = {case.name for case in dataset.cases if not case.is_validation}
    learned = voxels_by_label([case for case in cases if case.name in training])
    if unseen := [value for value in values if value not in learned]:
        validation = {case.name for case in dataset.cases if case.is_validation}
        names = _holders(cases, unseen)
        text = f"No training case holds the labels {listed(unseen)}, which {first_few(names)} do. Move one to training."
        yield Problem("label not in training", text, names, is_error=not validation.isdisjoint(names))


def _two_numberings(cases: Sequence[Fingerprint], foreground: Sequence[int]) -> Iterator[Problem]:
    """Masks from two programs would otherwise train one structure as two. They share no value, and differ in kind."""
    values = {case.name: own for case in cases if (own := case.structures.keys() & foreground)}
    by_kind: dict[str, list[str]] = defaultdict(list)
    for names in kept_together(values):
        by_kind[_kind_of(set().union(*(values[name] for name in names)))] += names
    if len(by_kind) > 1:
        groups = sorted(by_kind.values(), key=len)
        found = [f"{listed(sorted(set().union(*map(values.__getitem__, own))))} ({first_few(own)})" for own in groups]
        text = f"Some label maps hold {' and others '.join(found)}. If those mean the same, save all masks in one way."
        yield Problem("two numberings", f"{text} {_NAME_THEM}", tuple(name for own in groups[:-1] for name in own))


def _kind_of(values: Collection[int]) -> str:
    if any(value in COLOURS for value in values):
        return "colours"
    if any(value in FRACTIONS for value in values):
        return "fractions"
    return "numbers" if max(values) <= _MANY_CLASSES else "8-bit greys" if max(values) <= 255 else "16-bit greys"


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
