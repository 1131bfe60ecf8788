"""Pick and order a data set's channels by their names, so that a model never gets T1 in place of FLAIR."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.images.guards import first_few
from densefield.images.names import split_name

_GENERIC_NAME = re.compile(r"channel \d+|images?|red|green|blue")
_CT_NAME = re.compile(r"(?<![a-z])(ct|cta|ncct|cect|hu)(?![a-z])", re.IGNORECASE)
_MRI_NAME = re.compile(r"(?<![a-z])(mr|t1|t2|flair|dwi|adc)", re.IGNORECASE)


def choose_channels(dataset: Dataset, wanted: Sequence[str] | None, source: Path) -> Dataset:
    """Keep the `wanted` channels, in that order. By default, keep all but the spare ones."""
    names = dataset.channel_names
    if not wanted:
        default_indices = [index for index, name in enumerate(names) if name not in dataset.spare_channels]
        return replace(_with_channels(dataset, default_indices), left_out=dataset.spare_channels)
    if dataset.channel_files == "one" or not names:
        raise ValueError(
            f"--channels chooses among files that have a channel's name, but {source} has none. Leave it out."
        )
    indices = channel_indices(wanted, names)
    if indices is None:
        raise ValueError(f"--channels names {', '.join(wanted)}, but the channels of {source} are {first_few(names)}.")
    return replace(_with_channels(dataset, indices), left_out=None)


def channels_for_model(dataset: Dataset, trained: Sequence[str], source: Path, *, are_named: bool) -> Dataset:
    """Give a data set the channels that a model was `trained` on.

    They are picked by name if the data set has the model's names, and by position only where that cannot swap two.
    `are_named` says that the model's channels came from files or columns with those names.
    """
    has_channel_files = dataset.channel_files != "one"
    if has_channel_files and channel_indices(trained, dataset.channel_names) is not None:
        return choose_channels(dataset, trained, source)

    dataset = choose_channels(dataset, None, source)
    names = [name.casefold() for name in dataset.channel_names]
    expected_names = [name.casefold() for name in trained]
    if names == expected_names:
        return dataset
    has_fixed_order = len(names) < 2 or dataset.channel_files != "named"
    if has_fixed_order and (_are_generic(expected_names) or _are_generic(names)):
        return dataset

    mismatch = (
        f"The model takes the channels {', '.join(trained)}, but {source} has {first_few(dataset.channel_names)}."
    )
    if has_channel_files and (len(names) > 1 or are_named):
        raise ValueError(f"{mismatch} Name its own with --channels, in the model's order.")
    for name, expected_name in zip(names, expected_names, strict=False):
        if name != expected_name and name in expected_names:
            raise ValueError(f"{mismatch} Store them in the model's order.")
        if {named_modality(name), named_modality(expected_name)} == {"CT", "MR"}:
            raise ValueError(
                f"{mismatch} The intensities of CT and MRI mean different things. Use a model of this kind of scan "
                "or, if the name is wrong, correct it in dataset.json."
            )
    warnings.warn(f"{mismatch} They are taken in the order in which they are stored.", stacklevel=4)
    return dataset


def channel_indices(wanted: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Return the index in `names` of each wanted name, or None if one is absent or ambiguous.

    A wanted name may be in any letter case, and may have a file's suffix.
    """
    known_names = [name.casefold() for name in names]
    wanted_names = [name.removesuffix(split_name(name)[1]).strip().casefold() for name in wanted]
    # Names may repeat, as nnU-Net's do when they choose a normalisation.
    if wanted_names == known_names:
        return list(range(len(known_names)))
    if any(known_names.count(name) != 1 for name in wanted_names):
        return None
    return [known_names.index(name) for name in wanted_names]


def named_modality(name: str) -> str | None:
    """Return "CT" or "MR" if a channel's name says so."""
    if _CT_NAME.search(name):
        return "CT"
    if _MRI_NAME.search(name):
        return "MR"
    return None


def _are_generic(names: Sequence[str]) -> bool:
    """Whether the names say nothing of what the channels show."""
    return all(_GENERIC_NAME.fullmatch(name) for name in names)


def _with_channels(dataset: Dataset, indices: list[int]) -> Dataset:
    channel_count = len(dataset.channel_names)
    is_unchanged = indices == list(range(channel_count))

    def pick_images(case: Case) -> Case:
        if is_unchanged or not case.images:
            return case
        if len(case.images) < channel_count:
            raise ValueError(
                f"case {case.name} has {len(case.images)} file(s) for the channels {', '.join(dataset.channel_names)}, "
                "so they cannot be picked or reordered. Save each channel as a file of its own."
            )
        return replace(case, images=tuple(case.images[index] for index in indices))

    return replace(
        dataset.with_each(pick_images),
        channel_names=tuple(dataset.channel_names[index] for index in indices),
        spare_channels=(),
        set_aside=(*dataset.set_aside, *dataset.files),
    )
