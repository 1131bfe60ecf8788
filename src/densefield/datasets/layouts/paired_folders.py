"""A folder of images beside a folder of label maps, perhaps once for each split.

The splits may lie inside the two folders, as in images/train/, or around them, as in train/images/.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from densefield.datasets.cases import Case, ChannelFiles, Dataset, Split
from densefield.datasets.dataset_json import DatasetJson, read_description
from densefield.datasets.folders import by_case_name, list_images, name_clashes, subfolder, subfolders
from densefield.datasets.layouts.base import DatasetSource, Layout
from densefield.datasets.pairing import are_numbered, as_channels, channel_numbers, match
from densefield.datasets.roles import is_label_like
from densefield.datasets.splits import SPELLINGS, split_named

IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_LABEL_FOLDERS = ("labels", "masks")


class FolderPair(NamedTuple):
    """The images and the label maps of one split. Either folder may be absent."""

    split: Split
    images: Path | None
    labels: Path | None


class _FolderContents(NamedTuple):
    """The files of a `FolderPair`, by name."""

    split: Split
    images: dict[str, Path]
    labels: dict[str, Path]


def _matches(source: DatasetSource) -> bool:
    return not source.loose_images and has_paired_folders(source.path)


def _open(source: DatasetSource) -> Dataset:
    folder = source.path
    description = read_description(folder)
    images = subfolder(folder, *IMAGE_FOLDERS)
    labels = _label_folder(folder)
    pairs = [FolderPair("train", images, labels)]
    for split, spellings in SPELLINGS.items():
        pairs.append(FolderPair(split, _split_inside(images, spellings), _split_inside(labels, spellings)))
        split_folder = subfolder(folder, *spellings)
        if split_folder:
            pairs.append(FolderPair(split, subfolder(split_folder, *IMAGE_FOLDERS), _label_folder(split_folder)))
    label_home = f"{labels or 'labels/ or masks/'}, under the images' names"
    return with_unique_names(pair_folders(folder, pairs, description, label_home))


PAIRED_FOLDERS = Layout("a folder with images/ and labels/ or masks/", _matches, _open)


def has_paired_folders(folder: Path) -> bool:
    split_folders = [path for path in subfolders(folder) if split_named(path.name)]
    for parent in (folder, *split_folders):
        if any(path.name.lower() in IMAGE_FOLDERS + _LABEL_FOLDERS for path in subfolders(parent)):
            return True
    return False


def pair_folders(root: Path, pairs: Sequence[FolderPair], description: DatasetJson, label_home: str) -> Dataset:
    """Pair the images of each folder with their label maps by name.

    A file with no partner is a case too, so that whoever needs the partner can name it.
    """
    faults: list[str] = []
    contents = []
    for pair in pairs:
        images = _files_by_name(pair.images, faults)
        labels = _files_by_name(pair.labels, faults)
        contents.append(_FolderContents(pair.split, images, labels))

    numbered = _has_numbered_channels(contents, description)
    cases_by_split: dict[Split, list[Case]] = {"train": [], "validation": [], "test": []}
    for files in contents:
        cases_by_split[files.split] += _pair_files(files, numbered)
    for cases in cases_by_split.values():
        faults += name_clashes((case.name, case.files[0]) for case in cases)

    channel_files: ChannelFiles = "numbered" if numbered else "one"
    return Dataset(
        cases=(*cases_by_split["train"], *cases_by_split["validation"]),
        test_cases=tuple(cases_by_split["test"]),
        channel_names=description.channel_names,
        channel_files=channel_files,
        label_names=description.label_names,
        ignore_label=description.ignore_label,
        regions=description.regions,
        faults=tuple(faults),
        folder=root,
        label_home=label_home,
    )


def with_unique_names(dataset: Dataset) -> Dataset:
    """Start every case's name with its split, if any name occurs in two splits.

    Splits that each count from 1 would otherwise have a prediction scored against another split's label map.
    """
    splits_by_name = defaultdict(set)
    for split, case in dataset.by_split:
        splits_by_name[case.name].add(split)
    if all(len(splits) == 1 for splits in splits_by_name.values()):
        return dataset
    renamed = [replace(case, name=f"{split}_{case.name}") for split, case in dataset.by_split]
    first_test = len(dataset.cases)
    return replace(dataset, cases=tuple(renamed[:first_test]), test_cases=tuple(renamed[first_test:]))


def _split_inside(folder: Path | None, spellings: Sequence[str]) -> Path | None:
    if folder is None:
        return None
    return subfolder(folder, *spellings)


def _label_folder(folder: Path) -> Path | None:
    """Return labels/ or masks/, or else the only subfolder with a name of that kind.

    It must be the only one because, beside manual/, mask/ is a field of view.
    """
    label_like_names = [path.name for path in subfolders(folder) if is_label_like(path.name)]
    return subfolder(folder, *_LABEL_FOLDERS) or subfolder(folder, *label_like_names)


def _files_by_name(folder: Path | None, faults: list[str]) -> dict[str, Path]:
    if folder is None:
        return {}
    # images/train/ holds a split's pictures, and is no stack of slices.
    images = [path for path in list_images(folder) if not split_named(path.name)]
    return by_case_name(images, faults)


def _has_numbered_channels(contents: Sequence[_FolderContents], description: DatasetJson) -> bool:
    """Whether NAME_0000, NAME_0001 and so on are the channels of one case. The label maps' names tell."""
    labelled = [files for files in contents if files.images and files.labels]
    if labelled:
        return any(are_numbered(files.images, files.labels) for files in labelled)

    image_names = [name for files in contents for name in files.images]
    numbers_by_case = list(channel_numbers(image_names).values())
    if not numbers_by_case:
        return False
    if description.is_nnunet:
        return True
    # With nothing else to go by, several cases must have the same several numbers.
    channels = set(range(len(numbers_by_case[0])))
    return len(numbers_by_case) > 1 and len(channels) > 1 and all(numbers == channels for numbers in numbers_by_case)


def _pair_files(files: _FolderContents, numbered: bool) -> list[Case]:
    is_validation = files.split == "validation"
    images = as_channels(files.images, numbered=numbered)
    label_names = match(images, files.labels)
    cases = []
    for name, paths in images.items():
        label = None
        if name in label_names:
            label = files.labels[label_names[name]]
        cases.append(Case(name, paths, label, is_validation=is_validation))
    for name in files.labels.keys() - label_names.values():
        cases.append(Case(name, (), files.labels[name], is_validation=is_validation))
    return cases
