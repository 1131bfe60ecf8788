"""Whether the images of a data set can train one model, and give honest scores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import mode

import numpy as np

from densefield.checking.fingerprint import Fingerprint
from densefield.checking.problem import Problem
from densefield.datasets.cases import Dataset
from densefield.images.guards import first_few
from densefield.images.image import GREY, RGB

# Scanners differ by less than this along every axis at once. Units differ by more.
_ODD_SPACING = 8.0
_MOST_MASK_LEVELS, _MASK_VALUES = 8, {*range(16), 255}


def is_colour(cases: Sequence[Fingerprint]) -> bool:
    """Whether these are colour pictures, among which a grey one is a colour picture too."""
    return {case.channel_names for case in cases} - {GREY} == {RGB}


def usual_cases(cases: Sequence[Fingerprint]) -> tuple[list[Fingerprint], int]:
    """Those with the commonest numbers of axes and channels, and that number of channels."""
    colour = is_colour(cases)
    forms = [(len(case.shape), len(RGB) if colour else len(case.minima)) for case in cases]
    usual = mode(forms)
    return [case for case, form in zip(cases, forms, strict=True) if form == usual], usual[1]


def image_problems(cases: Sequence[Fingerprint], dataset: Dataset) -> Iterator[Problem]:
    alike, channels = usual_cases(cases)
    axes, usual = len(alike[0].shape), set(map(id, alike))
    for case in cases:
        if id(case) not in usual:
            text = (
                f"case {case.name} is {len(case.shape)}D with {len(case.minima)} channel(s), but {alike[0].name} is "
                f"{axes}D with {channels}. All cases must agree: leave out or convert one."
            )
            yield Problem("unlike the other cases", text, (case.name,))
    if dataset.channel_files != "named" and len(dataset.channel_names) not in (0, channels):
        yield Problem(
            "channel names",
            f"The data set names {len(dataset.channel_names)} channel(s), {', '.join(dataset.channel_names)}, "
            f"but its images have {channels}. Correct dataset.json.",
        )
    if any(case.has_mask for case in cases) and (bare := [case.name for case in cases if not case.has_mask]):
        text = f"These cases have no brain mask, though others do: {first_few(bare)}. Give one to all or to none."
        yield Problem("missing brain mask", text, tuple(bare))
    yield from _duplicates(cases, dataset)
    yield from _odd_spacings(alike)
    yield from _odd_channels(alike, dataset)


def _duplicates(cases: Sequence[Fingerprint], dataset: Dataset) -> Iterator[Problem]:
    splits = {case.name: split for split, case in dataset.by_split}
    copies = defaultdict(list)
    for case in cases:
        if len(case.blank_channels) < len(case.minima):
            copies[case.digest].append(case.name)
    for names in (names for names in copies.values() if len(names) > 1):
        found = sorted({splits[name] for name in names})
        harm = f"They lie in the splits {' and '.join(found)}, which flatters the scores. " * (len(found) > 1)
        text = f"The cases {first_few(names)} are duplicates: their images are the same. {harm}Keep one of them."
        yield Problem("duplicate images", text, tuple(names), is_error={"train", "validation"} <= set(found))


def _odd_spacings(cases: Sequence[Fingerprint]) -> Iterator[Problem]:
    stated = {case.name: case.spacing for case in cases if case.spacing}
    if not stated:
        return
    if unstated := [case.name for case in cases if not case.spacing]:
        text = f"These cases state no spacing, so they are taken to have the usual one: {first_few(unstated)}."
        yield Problem("no spacing", text, tuple(unstated), is_error=False)
    usual = np.median(list(stated.values()), axis=0)
    for name, spacing in stated.items():
        ratios = np.divide(spacing, usual)
        if ratios.min() > _ODD_SPACING or ratios.max() < 1 / _ODD_SPACING:
            text = (
                f"case {name} has a spacing of {spacing}, but the usual one is {tuple(usual.tolist())}. "
                "Check the unit in its header."
            )
            yield Problem("odd spacing", text, (name,), is_error=False)


def _odd_channels(cases: Sequence[Fingerprint], dataset: Dataset) -> Iterator[Problem]:
    # A picture may well have no blue in it.
    blank = [case.name for case in cases if len(case.blank_channels) > 2 * (case.channel_names == RGB)]
    if blank:
        text = f"In these cases an image or a channel has one value throughout: {first_few(blank)}. Check the export."
        yield Problem("blank image", text, tuple(blank), is_error=False)
    samples = [structure.intensities for case in cases for structure in case.structures.values()]
    is_guessed = dataset.channel_files == "named" and dataset.left_out is not None
    # A column of photos is one name for one channel in a grey case, and for three in the others.
    if is_guessed and {len(sample) for sample in samples} == {len(dataset.channel_names)}:
        levels = [np.unique(channel) for channel in np.concatenate(samples, axis=1)]
        for name, own in zip(dataset.channel_names, levels, strict=True):
            if 1 < len(own) <= _MOST_MASK_LEVELS < max(map(len, levels)):
                text = (
                    f"The channel {name} holds only {len(own)} values, so it looks like a label map, from which the "
                    "model could copy its answers. Name the channels with --channels, and the labels with --label-file."
                )
                yield Problem("label map as a channel", text, is_error=set(own.tolist()) <= _MASK_VALUES)
