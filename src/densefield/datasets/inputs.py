"""Turn the files, folders and data sets that a user names into cases to predict."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from densefield.datasets.cases import Case, ChannelFiles, Dataset
from densefield.datasets.channels import channels_for_model, choose_channels, places_of
from densefield.datasets.folders import (
    by_case_name,
    checked_image,
    closed_folders,
    image_files,
    images_in,
    is_volume,
    name_clashes,
    raise_faults,
)
from densefield.datasets.layouts import has_fixed_layout, sound_dataset
from densefield.datasets.layouts.decathlon import description_above
from densefield.datasets.layouts.side_by_side import IMAGE_FOLDERS
from densefield.datasets.layouts.subject_files import images_under, roles_of
from densefield.datasets.pairing import as_channels, channel_numbers
from densefield.datasets.roles import is_brain_mask, is_label_like
from densefield.datasets.splits import Part, cases_of
from densefield.images.formats.dicom import holds_series
from densefield.images.guards import first_few
from densefield.images.names import is_image, split_name


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """What a model was trained on, which settles what a folder's files are to it.

    Attributes:
        channel_names: of the files of a case where it had several, or else of the channels in its one file.
    """

    channel_names: tuple[str, ...] = ()
    channel_files: ChannelFiles = "one"
    colour: bool = False
    volumes: bool = False


def find_cases(
    paths: Sequence[Path], needs: InputSpec, *, channels: Sequence[str] | None = None, split: Part | None = None
) -> tuple[list[Case], list[Path]]:
    """An unlabelled case for each scan, and every file that no result may replace, such as a data set's label maps.

    `channels` names the inputs' own, in the model's order.
    """
    if not paths:
        raise ValueError("no input was given. Name at least one image file or folder.")
    found: list[tuple[Path, Dataset]] = []
    loose: dict[Path, list[Path]] = defaultdict(list)
    for path in map(Path, paths):
        if path.is_dir() and not is_image(path):
            found.append((path, _of_folder(path, needs, channels)))
        elif dataset := not is_image(path) and sound_dataset(path):
            found.append((path, dataset))
        else:
            loose[path.parent].append(checked_image(path))
    for folder, files in loose.items():
        subject = _as_subject(folder, files, needs, channels) if _finds_by_name(needs, channels) else None
        found.append(
            (folder, subject if subject and len(subject.files) == len(files) else _of_files(folder, files, needs))
        )

    cases = []
    for source, dataset in found:
        if channels:
            dataset = choose_channels(dataset, channels, source)
        else:
            dataset = channels_for_model(dataset, needs.channel_names, source, are_named=needs.channel_files == "named")
        chosen = cases_of(dataset, split, source)
        if not any(case.images for case in chosen):
            raise FileNotFoundError(f"{source} holds no images to segment. Give the scans.")
        if alone := [case.name for case in chosen if not case.images]:
            warnings.warn(f"These cases of {source} have a label map but no image: {first_few(alone)}.", stacklevel=3)
        cases += [replace(case, label=None) for case in chosen if case.images]
    raise_faults(name_clashes((case.name, case.images[0]) for case in cases))
    return cases, [path for _, dataset in found for path in (*dataset.files, *dataset.set_aside)]


def _of_folder(folder: Path, needs: InputSpec, channels: Sequence[str] | None) -> Dataset:
    may_be_subject = _finds_by_name(needs, channels) and not has_fixed_layout(folder)
    if may_be_subject and (subject := _as_subject(folder, images_under(folder), needs, channels)):
        for doubt in subject.doubts:
            warnings.warn(doubt, stacklevel=4)
        return subject
    if dataset := sound_dataset(folder):
        return dataset
    if closed := closed_folders(folder):
        warnings.warn(f"These cannot be opened, and are left out: {first_few(list(map(str, closed)))}.", stacklevel=4)
    # To a model of pictures, each picture is a case. So is each DICOM slice of a data set, which has a mask of its own.
    is_series = holds_series(folder) and folder.resolve().name.lower() not in IMAGE_FOLDERS
    if is_volume(folder) and (needs.volumes or is_series or not image_files(folder)):
        return Dataset((Case(split_name(folder.resolve())[0], (folder,)),))
    return _of_files(folder, images_in(folder), needs)


def _of_files(folder: Path, files: Sequence[Path], needs: InputSpec) -> Dataset:
    named, described = by_case_name(files), description_above(folder)
    numbers, count = channel_numbers(named).values(), len(needs.channel_names)
    if described and described.is_nnunet:
        numbered = any(0 in found for found in numbers)
    elif needs.channel_files == "numbered":
        numbered = all(max(found) < count for found in numbers)
    else:
        numbered = (
            count > 1 and not needs.colour and 2 * sum(found == set(range(count)) for found in numbers) > len(numbers)
        )
    cases = tuple(Case(name, paths) for name, paths in as_channels(named, numbered=numbered).items())
    names = described.channel_names if described else ()
    return Dataset(cases, names, channel_files="numbered" if numbered and numbers else "one")


def _finds_by_name(needs: InputSpec, channels: Sequence[str] | None) -> bool:
    return bool(channels) or needs.channel_files == "named" or len(needs.channel_names) > 1


def _as_subject(
    folder: Path, files: Sequence[Path], needs: InputSpec, channels: Sequence[str] | None
) -> Dataset | None:
    """One case, if the files bear the names of the channels."""
    wanted = tuple(channels or needs.channel_names)
    faults: list[str] = []
    roles = roles_of(folder, files, [name.casefold() for name in wanted], faults)
    places = places_of(wanted, list(roles))
    # A series or a stack is a case under its own name, and is found as one.
    if places is None or folder in roles.values():
        return None
    paths = list(roles.values())
    others = [role for place, role in enumerate(roles) if place not in places and not is_label_like(role)]
    if len(wanted) == 1 and any(wanted[0].casefold() in role.casefold() for role in others):
        return None  # ct, ct_2 and ct_3 are three scans
    raise_faults(faults)
    mask = next((path for role, path in roles.items() if is_brain_mask(role)), None)
    case = Case(split_name(folder.resolve())[0], tuple(paths[place] for place in places), mask=mask)
    names = tuple(list(roles)[place] for place in places)
    doubts = (f"{folder} is taken for one subject, so these are not used: {first_few(others)}.",) * bool(others)
    return Dataset((case,), names, channel_files="named", set_aside=tuple(paths), doubts=doubts)
