"""Check that the images of a data set can train one model, and will give honest scores.

These checks look only at fingerprints and names, so that they also serve cases that have no files.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import mode

import numpy as np

from densefield.checking.fingerprint import Fingerprint
from densefield.checking.problem import Problem
from densefield.checking.unusual import unusual_grids, unusual_intensities
from densefield.datasets.cases import Dataset
from densefield.images.guards import first_few
from densefield.images.image import GREY, RGB

# A channel with so few values may be a label map, and surely is one if they are all of those that label maps use.
_MOST_LABEL_MAP_VALUES = 8
_TYPICAL_LABEL_VALUES = {*range(16), 255}


def image_problems(cases: Sequence[Fingerprint], dataset: Dataset) -> Iterator[Problem]:
    usual, channel_count = usual_cases(cases)
    yield from _unusual_cases(cases, usual, channel_count)
    yield from _miscounted_channel_names(dataset, channel_count)
    yield from _missing_masks(cases)
    yield from _duplicates(cases, dataset)
    yield from _blank_images(usual)
    yield from _label_maps_as_channels(usual, dataset)


def unusual_scans(
    cases: Sequence[Fingerprint], dataset: Dataset, foreground: Sequence[int], *, slices: bool, intensities: str | None
) -> Iterator[Problem]:
    """Find the cases whose voxel size or intensities are far from those of the others."""
    usual, _ = usual_cases(cases)
    axes = len(usual[0].shape)
    if slices:
        axes = 2
    yield from unusual_grids(usual, axes)
    if has_colour(usual):
        return
    scans = [case for case in usual if not case.blank_channels]
    if scans:
        for channel, name in enumerate(names_of_channels(scans, dataset)):
            yield from unusual_intensities(scans, channel, name, foreground, intensities)


def missing_voxel_sizes(cases: Sequence[Fingerprint]) -> Iterator[Problem]:
    unstated = [case.name for case in cases if not case.spacing]
    if 0 < len(unstated) < len(cases):
        example = next(case for case in cases if case.spacing)
        text = (
            f"These cases state no voxel size, though {example.name} has {example.spacing} mm: {first_few(unstated)}. "
            "Save them with theirs. If all the cases have one size, give it with --voxel-size. To resample none of "
            "them, train with --in-voxels."
        )
        yield Problem("no spacing", text, tuple(unstated))


def names_of_channels(cases: Sequence[Fingerprint], dataset: Dataset) -> tuple[str, ...]:
    if is_colour(cases):
        default_names: tuple[str, ...] = RGB
    else:
        default_names = tuple(f"channel {index}" for index in range(len(cases[0].minima)))
    # A file that is named for one channel may hold several, as a photo does.
    if len(dataset.channel_names) == len(default_names):
        return dataset.channel_names
    return default_names


def has_colour(cases: Sequence[Fingerprint]) -> bool:
    return any(case.channel_names == RGB for case in cases)


def is_colour(cases: Sequence[Fingerprint]) -> bool:
    """Whether these are colour pictures. Among those, a grey picture counts as one too."""
    return {case.channel_names for case in cases} - {GREY} == {RGB}


def usual_cases(cases: Sequence[Fingerprint]) -> tuple[list[Fingerprint], int]:
    """Return the cases with the commonest numbers of axes and channels, and that number of channels."""
    if is_colour(cases):
        forms = [(len(case.shape), len(RGB)) for case in cases]
    else:
        forms = [(len(case.shape), len(case.minima)) for case in cases]
    usual_form = mode(forms)
    usual = [case for case, form in zip(cases, forms, strict=True) if form == usual_form]
    _, channel_count = usual_form
    return usual, channel_count


def _unusual_cases(cases: Sequence[Fingerprint], usual: Sequence[Fingerprint], channel_count: int) -> Iterator[Problem]:
    # By identity, since two cases of a faulty listing can share a name.
    usual_ids = {id(case) for case in usual}
    example = usual[0]
    for case in cases:
        if id(case) not in usual_ids:
            text = (
                f"case {case.name} is {len(case.shape)}D with {len(case.minima)} channel(s), but {example.name} is "
                f"{len(example.shape)}D with {channel_count}. All cases must agree: leave out or convert one."
            )
            yield Problem("unlike the other cases", text, (case.name,))


def _miscounted_channel_names(dataset: Dataset, channel_count: int) -> Iterator[Problem]:
    names = dataset.channel_names
    # A named file may hold several channels, as a colour picture does.
    if names and dataset.channel_files != "named" and len(names) != channel_count:
        text = (
            f"The data set names {len(names)} channel(s), {', '.join(names)}, "
            f"but its images have {channel_count}. Correct dataset.json."
        )
        yield Problem("channel names", text)


def _missing_masks(cases: Sequence[Fingerprint]) -> Iterator[Problem]:
    unmasked = [case.name for case in cases if not case.has_mask]
    if 0 < len(unmasked) < len(cases):
        text = f"These cases have no brain mask, though others do: {first_few(unmasked)}. Give one to all or to none."
        yield Problem("missing brain mask", text, tuple(unmasked))


def _duplicates(cases: Sequence[Fingerprint], dataset: Dataset) -> Iterator[Problem]:
    split_by_name = {case.name: split for split, case in dataset.by_split}
    names_by_digest = defaultdict(list)
    for case in cases:
        if not case.is_blank:
            names_by_digest[case.digest].append(case.name)
    for names in names_by_digest.values():
        if len(names) == 1:
            continue
        splits = sorted({split_by_name[name] for name in names})
        text = f"The cases {first_few(names)} are duplicates: their images are the same."
        if len(splits) > 1:
            text += f" They lie in the splits {' and '.join(splits)}, which flatters the scores."
        text += " Keep one of them."
        yield Problem("duplicate images", text, tuple(names), is_error=len(splits) > 1)


def _blank_images(cases: Sequence[Fingerprint]) -> Iterator[Problem]:
    names = [case.name for case in cases if _has_blank_image(case)]
    if names:
        text = f"In these cases an image or a channel has one value throughout: {first_few(names)}. Check the export."
        yield Problem("blank image", text, tuple(names), is_error=False)


def _has_blank_image(case: Fingerprint) -> bool:
    # A colour picture may well have no blue in it.
    if case.channel_names == RGB:
        return len(case.blank_channels) == len(RGB)
    return bool(case.blank_channels)


def _label_maps_as_channels(cases: Sequence[Fingerprint], dataset: Dataset) -> Iterator[Problem]:
    """Find a label map that was taken for a channel, where the channels were guessed from the files' names."""
    are_channels_guessed = dataset.channel_files == "named" and dataset.left_out is not None
    samples = [structure.intensities for case in cases for structure in case.structures.values()]
    # A column of photos is one name for one channel in a grey case, and for three in the others.
    has_name_for_each = {len(sample) for sample in samples} == {len(dataset.channel_names)}
    if not (are_channels_guessed and has_name_for_each):
        return
    values_by_channel = [np.unique(channel) for channel in np.concatenate(samples, axis=1)]
    if all(len(values) <= _MOST_LABEL_MAP_VALUES for values in values_by_channel):
        return
    for name, values in zip(dataset.channel_names, values_by_channel, strict=True):
        if 1 < len(values) <= _MOST_LABEL_MAP_VALUES:
            text = (
                f"The channel {name} holds only {len(values)} values, so it looks like a label map, from which the "
                "model could copy its answers. Name the channels with --channels, and the labels with --label-file."
            )
            yield Problem("label map as a channel", text, is_error=set(values.tolist()) <= _TYPICAL_LABEL_VALUES)
