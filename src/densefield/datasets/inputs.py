"""Turn the files, folders and data sets that a user names into cases to predict."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from densefield.datasets.cases import Case, ChannelFiles, Dataset
from densefield.datasets.channels import channels_for_model, choose_channels, places_of
from densefield.datasets.folders import (
    by_case_name,
    checked_image,
    image_files,
    images_in,
    is_volume,
    name_clashes,
    raise_faults,
)
from densefield.datasets.layouts import find_dataset
from densefield.datasets.layouts.description import read_description
from densefield.datasets.layouts.subjects import images_under, is_brain_mask, roles_of
from densefield.datasets.pairing import as_channels, channel_numbers
from densefield.datasets.splits import Part, cases_of
from densefield.images import is_image, split_name


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a model was trained on, which settles what a folder's files are to it."""

    channel_names: tuple[str, ...] = ()
    channel_files: ChannelFiles = "one"
    colour: bool = False
    volumes: bool = False


def find_cases(
    paths: Sequence[Path], needs: Needs, *, channels: Sequence[str] | None = None, split: Part | None = None
) -> list[Case]:
    """Return an unlabelled case for each scan. `channels` names the inputs' own, in the model's order."""
    if not paths:
        raise ValueError("no input was given. Name at least one image file or folder.")
    cases: list[Case] = []
    loose: dict[Path, list[Path]] = defaultdict(list)
    for path in map(Path, paths):
        if is_image(path) or not (path.is_dir() or find_dataset(path)):
            loose[path.parent].append(checked_image(path))
        elif subject := path.is_dir() and _as_subject(path, images_under(path), needs, channels):
            cases.append(subject)
        elif dataset := find_dataset(path):
            cases += _of_dataset(dataset, path, needs, channels, split)
        elif is_volume(path) and (needs.volumes or not image_files(path)):
            cases.append(Case(split_name(path.resolve())[0], (path,)))
        else:
            cases += _of_folder(path, images_in(path), needs, channels)
    for folder, files in loose.items():
        subject = _as_subject(folder, files, needs, channels)
        cases += (
            [subject] if subject and len(subject.files) == len(files) else _of_folder(folder, files, needs, channels)
        )
    raise_faults(name_clashes((case.name, case.images[0]) for case in cases))
    return cases


def _of_dataset(
    dataset: Dataset, source: Path, needs: Needs, channels: Sequence[str] | None, split: Part | None
) -> list[Case]:
    raise_faults(dataset.faults)
    if channels:
        dataset = choose_channels(dataset, channels, source)
    else:
        dataset = channels_for_model(dataset, needs.channel_names, source, are_named=needs.channel_files == "named")
    cases = [replace(case, label=None) for case in cases_of(dataset, split, source) if case.images]
    if not cases:
        raise FileNotFoundError(f"{source} holds label maps but no images. Give the scans.")
    return cases


def _of_folder(folder: Path, files: Sequence[Path], needs: Needs, channels: Sequence[str] | None) -> list[Case]:
    named = by_case_name(files)
    numbers, count = channel_numbers(named), len(needs.channel_names)
    described = (
        read_description(folder.resolve().parent) if folder.resolve().name.lower().startswith("imagest") else None
    )
    if described and described.is_nnunet and numbers:
        numbered, count = True, len(described.channel_names)
    elif needs.channel_files == "numbered":
        numbered = all(max(found) < count for found in numbers.values())
        count = 1 if needs.colour else count
    else:
        numbered = count > 1 and not needs.colour and all(found == set(range(count)) for found in numbers.values())
    cases = [Case(name, paths) for name, paths in as_channels(named, numbered=numbered, count=count).items()]
    names = described.channel_names if described else ()
    dataset = Dataset(tuple(cases), names, channel_files="numbered" if numbered and numbers else "one")
    return _of_dataset(dataset, folder, needs, channels, None)


def _as_subject(folder: Path, files: Sequence[Path], needs: Needs, channels: Sequence[str] | None) -> Case | None:
    """One case, if the files bear the names of the channels."""
    wanted = channels or needs.channel_names
    if not (channels or needs.channel_files == "named" or len(wanted) > 1):
        return None
    faults: list[str] = []
    roles = roles_of(folder, files, faults)
    places = places_of(wanted, list(roles))
    # A series or a stack is a case under its own name, and is found as one.
    if places is None or folder in roles.values():
        return None
    raise_faults(faults)
    mask = next((path for role, path in roles.items() if is_brain_mask(role)), None)
    return Case(split_name(folder.resolve())[0], tuple(list(roles.values())[place] for place in places), mask=mask)
