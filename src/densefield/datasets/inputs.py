"""Turn the files, folders and data sets that a user names into cases to predict."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from densefield.datasets.cases import Case, ChannelFiles, Dataset
from densefield.datasets.channels import channel_indices, channels_for_model, choose_channels
from densefield.datasets.folders import (
    by_case_name,
    checked_image,
    image_files,
    images_in,
    is_volume,
    name_clashes,
    raise_faults,
    unreadable_folders,
)
from densefield.datasets.layouts import find_dataset, has_fixed_layout
from densefield.datasets.layouts.decathlon import description_above
from densefield.datasets.layouts.paired_folders import IMAGE_FOLDERS
from densefield.datasets.layouts.subjects import images_by_role, images_under
from densefield.datasets.pairing import as_channels, channel_numbers
from densefield.datasets.roles import is_brain_mask, is_label_like
from densefield.datasets.splits import Part, cases_of
from densefield.images.formats.dicom import holds_series, is_segmentation
from densefield.images.guards import first_few
from densefield.images.names import is_image, split_name


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """What a model was trained on, which decides how the files of a folder are grouped into its cases.

    Attributes:
        channel_names: The names of a case's files if it had several, or else of the channels in its one file.
        channel_files: How a case's channels were stored.
        colour: Whether the images were colour pictures.
        volumes: Whether they were 3D, so that a folder of slices is one scan.
    """

    channel_names: tuple[str, ...] = ()
    channel_files: ChannelFiles = "one"
    colour: bool = False
    volumes: bool = False


def find_cases(
    paths: Sequence[Path],
    needs: InputSpec,
    *,
    channels: Sequence[str] | None = None,
    split: Part | None = None,
    resplit: Callable[[Dataset], Dataset] | None = None,
) -> tuple[list[Case], list[Path]]:
    """Return an unlabelled case for each scan, and the files that no result may replace, such as label maps.

    Args:
        channels: The names that the channels have in the inputs, in the model's order.
        resplit: May divide the cases of a data set anew, before `split` chooses among them.
    """
    if not paths:
        raise ValueError("no input was given. Name at least one image file or folder.")
    datasets: list[tuple[Path, Dataset]] = []
    files_by_folder: dict[Path, list[Path]] = defaultdict(list)
    for path in map(Path, paths):
        if is_image(path):
            dataset = None
        elif path.is_dir():
            dataset = _open_folder(path, needs, channels)
        else:
            dataset = find_dataset(path)  # a table or a list of cases
        if dataset:
            datasets.append((path, dataset))
        else:
            files_by_folder[path.parent].append(checked_image(path))
    for folder, files in files_by_folder.items():
        datasets.append((folder, _open_files(folder, files, needs, channels)))

    cases: list[Case] = []
    protected_files: list[Path] = []
    for source, dataset in datasets:
        protected_files += [*dataset.files, *dataset.set_aside]
        if channels:
            dataset = choose_channels(dataset, channels, source)
        else:
            dataset = channels_for_model(dataset, needs.channel_names, source, are_named=needs.channel_files == "named")
        if resplit is not None:
            dataset = resplit(dataset)
        cases += _scans_among(cases_of(dataset, split, source), source)
    raise_faults(name_clashes((case.name, case.images[0]) for case in cases))
    return cases, protected_files


def _scans_among(cases: Sequence[Case], source: Path) -> list[Case]:
    """Return the cases that have images, without their label maps."""
    scans = [replace(case, label=None) for case in cases if case.images]
    if not scans:
        raise FileNotFoundError(f"{source} holds no images to segment. Give the scans.")
    imageless = [case.name for case in cases if not case.images]
    if imageless:
        warnings.warn(f"These cases of {source} have a label map but no image: {first_few(imageless)}.", stacklevel=4)
    return scans


def _open_folder(folder: Path, needs: InputSpec, channels: Sequence[str] | None) -> Dataset:
    """Take a folder for one subject, a data set, one volume or a folder of scans: the first of these that fits."""
    if _finds_channels_by_name(needs, channels) and not has_fixed_layout(folder):
        subject = _as_subject(folder, images_under(folder), channels or needs.channel_names)
        if subject:
            for doubt in subject.doubts:
                warnings.warn(doubt, stacklevel=4)
            return subject

    dataset = find_dataset(folder, pairs_by_name=not channels and needs.channel_files != "named")
    if dataset:
        return dataset

    unreadable = [str(path) for path in unreadable_folders(folder)]
    if unreadable:
        warnings.warn(f"These cannot be opened, and are left out: {first_few(unreadable)}.", stacklevel=4)
    # To a model of pictures, each picture is a case. So is each DICOM slice of a data set, which has a mask of its own.
    is_series = holds_series(folder) and folder.resolve().name.lower() not in IMAGE_FOLDERS
    if is_volume(folder) and (needs.volumes or is_series or not image_files(folder)):
        volume = Case(split_name(folder.resolve())[0], images=(folder,))
        return Dataset((volume,))
    return _as_scans(folder, [path for path in images_in(folder) if not is_segmentation(path)], needs)


def _open_files(folder: Path, files: Sequence[Path], needs: InputSpec, channels: Sequence[str] | None) -> Dataset:
    """Take some files of one folder for one subject if that uses them all, and otherwise for separate scans."""
    if _finds_channels_by_name(needs, channels):
        subject = _as_subject(folder, files, channels or needs.channel_names)
        if subject and len(subject.files) == len(files):
            return subject
    return _as_scans(folder, files, needs)


def _finds_channels_by_name(needs: InputSpec, channels: Sequence[str] | None) -> bool:
    return bool(channels) or needs.channel_files == "named" or len(needs.channel_names) > 1


def _as_subject(folder: Path, files: Sequence[Path], channel_names: Sequence[str]) -> Dataset | None:
    """Return a data set of one case if the files bear the names of the channels, and otherwise None."""
    faults: list[str] = []
    images = images_by_role(folder, files, [name.casefold() for name in channel_names], faults)
    roles = list(images)
    indices = channel_indices(channel_names, roles)
    # A series or a stack is a case under its own name, and is found as one.
    if indices is None or folder in images.values():
        return None
    channel_roles = tuple(roles[index] for index in indices)
    unused_roles = [role for role in roles if role not in channel_roles and not is_label_like(role)]
    # ct, ct_2 and ct_3 are three scans.
    if len(channel_names) == 1 and any(channel_names[0].casefold() in role.casefold() for role in unused_roles):
        return None
    raise_faults(faults)

    masks = [path for role, path in images.items() if is_brain_mask(role)]
    mask = masks[0] if masks else None
    case = Case(split_name(folder.resolve())[0], tuple(images[role] for role in channel_roles), mask=mask)
    doubts = []
    if unused_roles:
        doubts.append(f"{folder} is taken for one subject, so these are not used: {first_few(unused_roles)}.")
    return Dataset(
        (case,), channel_roles, channel_files="named", set_aside=tuple(images.values()), doubts=tuple(doubts)
    )


def _as_scans(folder: Path, files: Sequence[Path], needs: InputSpec) -> Dataset:
    """Return a data set with a case for each file, or for each group of numbered channels."""
    files_by_name = by_case_name(files)
    description = description_above(folder)
    numbers_by_case = list(channel_numbers(files_by_name).values())
    channel_count = len(needs.channel_names)
    if not numbers_by_case:
        numbered = False
    elif description and description.is_nnunet:
        numbered = any(0 in numbers for numbers in numbers_by_case)
    elif needs.channel_files == "numbered":
        numbered = all(max(numbers) < channel_count for numbers in numbers_by_case)
    else:
        complete_cases = numbers_by_case.count(set(range(channel_count)))
        numbered = channel_count > 1 and not needs.colour and 2 * complete_cases > len(numbers_by_case)

    cases = tuple(Case(name, paths) for name, paths in as_channels(files_by_name, numbered=numbered).items())
    channel_names = description.channel_names if description else ()
    channel_files: ChannelFiles = "numbered" if numbered else "one"
    return Dataset(cases, channel_names, channel_files=channel_files)
