"""Pick and order a data set's channels by their names, so that a model never gets T1 in place of FLAIR."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.images.guards import first_few
from densefield.images.names import split_name

_NO_NAME = re.compile(r"channel \d+|images?|red|green|blue")


def choose_channels(dataset: Dataset, wanted: Sequence[str] | None, source: Path) -> Dataset:
    """Without `wanted`, all but the spare ones."""
    names = dataset.channel_names
    if not wanted:
        places = [place for place, name in enumerate(names) if name not in dataset.spare_channels]
        return replace(_with_channels(dataset, places), left_out=dataset.spare_channels)
    if dataset.channel_files == "one" or not names:
        raise ValueError(
            f"--channels chooses among files that have a channel's name, but {source} has none. Leave it out."
        )
    if (places_found := places_of(wanted, names)) is None:
        raise ValueError(f"--channels names {', '.join(wanted)}, but the channels of {source} are {first_few(names)}.")
    return replace(_with_channels(dataset, places_found), left_out=None)


def channels_for_model(dataset: Dataset, trained: Sequence[str], source: Path, *, are_named: bool) -> Dataset:
    """By name if the data set has the model's names. By position only where that cannot swap two channels."""
    if dataset.channel_files != "one" and places_of(trained, dataset.channel_names) is not None:
        return choose_channels(dataset, trained, source)
    usual = choose_channels(dataset, None, source)
    names, expected = ([name.casefold() for name in side] for side in (usual.channel_names, trained))
    is_unnamed = all(_NO_NAME.fullmatch(name) for name in expected) or all(map(_NO_NAME.fullmatch, names))
    if names == expected or (is_unnamed and (len(names) < 2 or dataset.channel_files != "named")):
        return usual
    found = f"The model takes the channels {', '.join(trained)}, but {source} has {first_few(usual.channel_names)}."
    if dataset.channel_files != "one" and (len(names) > 1 or are_named):
        raise ValueError(f"{found} Name its own with --channels, in the model's order.")
    if sorted(names) == sorted(expected):
        raise ValueError(f"{found} Store them in the model's order.")
    warnings.warn(f"{found} They are taken in the order in which they are stored.", stacklevel=4)
    return usual


def places_of(wanted: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Where each wanted name stands, in any letter case and with or without a suffix. None if one is absent."""
    known = [name.casefold() for name in names]
    asked = [name.removesuffix(split_name(name)[1]).strip().casefold() for name in wanted]
    if asked == known:  # names may repeat, as nnU-Net's do when they choose a normalisation
        return list(range(len(known)))
    return [known.index(name) for name in asked] if all(known.count(name) == 1 for name in asked) else None


def _with_channels(dataset: Dataset, places: Sequence[int]) -> Dataset:
    def chosen(case: Case) -> Case:
        if not case.images or list(places) == list(range(len(dataset.channel_names))):
            return case
        if len(case.images) < len(dataset.channel_names):
            raise ValueError(
                f"case {case.name} has {len(case.images)} file(s) for the channels {', '.join(dataset.channel_names)}, "
                "so they cannot be picked or reordered. Save each channel as a file of its own."
            )
        return replace(case, images=tuple(case.images[place] for place in places))

    names = tuple(dataset.channel_names[place] for place in places)
    set_aside = (*dataset.set_aside, *dataset.files)
    return replace(dataset.with_each(chosen), channel_names=names, spare_channels=(), set_aside=set_aside)
