"""Pick and order a data set's channels by their names, so that a model never gets T1 in place of FLAIR."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import first_few
from densefield.images import split_name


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
    return _with_channels(dataset, places_found)


def channels_for_model(dataset: Dataset, trained: Sequence[str], source: Path, *, are_named: bool) -> Dataset:
    """By name if the data set has the model's names. By position only where that cannot swap two channels."""
    if dataset.channel_files != "one" and places_of(trained, dataset.channel_names) is not None:
        return choose_channels(dataset, trained, source)
    usual = choose_channels(dataset, None, source)
    names, expected = ([name.casefold() for name in side] for side in (usual.channel_names, trained))
    is_moved = any(name in expected and expected.index(name) != place for place, name in enumerate(names))
    is_other = len(names) == len(expected) == 1 and are_named and dataset.channel_files == "named"
    if (
        is_moved
        or (dataset.channel_files == "named" and len(names) > 1)
        or (is_other and "image" not in names + expected)
    ):
        way_out = (
            "Store them in the model's order" if dataset.channel_files == "one" else "Name its own with --channels"
        )
        raise ValueError(
            f"The model takes the channels {', '.join(trained)}, but {source} has {first_few(usual.channel_names)}. "
            f"{way_out}{', in the same order' * (dataset.channel_files != 'one')}."
        )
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
        is_whole = len(case.images) == len(dataset.channel_names)
        return replace(case, images=tuple(case.images[place] for place in places)) if is_whole else case

    return replace(
        dataset,
        cases=tuple(map(chosen, dataset.cases)),
        test_cases=tuple(map(chosen, dataset.test_cases)),
        channel_names=tuple(dataset.channel_names[place] for place in places),
        spare_channels=(),
    )
