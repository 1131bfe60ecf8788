"""The layouts of the Medical Segmentation Decathlon and of nnU-Net: imagesTr/, labelsTr/ and a dataset.json."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.dataset_json import DatasetJson, excerpt, nnunet_cases, read_description
from densefield.datasets.folders import name_clashes, subfolder
from densefield.datasets.layouts.base import DatasetSource, Layout
from densefield.datasets.layouts.paired_folders import FolderPair, has_paired_folders, pair_folders, with_unique_names
from densefield.images.guards import first_few
from densefield.images.names import split_name

IMAGES = "imagesTr"
LABELS = "labelsTr"
_FOLDER_ENDINGS: dict[Split, str] = {"train": "Tr", "validation": "Va", "test": "Ts"}

_ENTRY_EXAMPLE = '{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}'
_NNUNET_EXAMPLE = '{"images": ["a_0000.nii.gz"], "label": "a.nii.gz"}'


def _matches(source: DatasetSource) -> bool:
    folder = source.path
    if source.loose_images:
        return False
    if subfolder(folder, IMAGES) or subfolder(folder, LABELS):
        return True
    if subfolder(folder, "imagesTs") and not has_paired_folders(folder):
        return True
    description = read_description(folder)
    return bool(description.entries.get("training") or (description.is_nnunet and nnunet_cases(description)))


def _open(source: DatasetSource) -> Dataset:
    """List the cases that dataset.json lists or, if it lists none, pair the folders by name."""
    folder = source.path
    description = read_description(folder)
    pairs = []
    for split, ending in _FOLDER_ENDINGS.items():
        pairs.append(FolderPair(split, subfolder(folder, f"images{ending}"), subfolder(folder, f"labels{ending}")))
    dataset = pair_folders(folder, pairs, description, label_home=f"{folder / LABELS}, under the images' names")
    if description.is_nnunet and nnunet_cases(description):
        dataset = _with_nnunet_cases(dataset, description)
    elif description.entries.get("training") not in (None, []):
        dataset = _with_listed_cases(dataset, description)
    return with_unique_names(dataset)


DECATHLON = Layout("a folder with imagesTr/ and labelsTr/", _matches, _open)


def description_above(folder: Path) -> DatasetJson | None:
    """Read the data set's dataset.json, if `folder` is its imagesTr/, imagesVa/ or imagesTs/."""
    folder = folder.resolve()
    image_folders = [f"images{ending.lower()}" for ending in _FOLDER_ENDINGS.values()]
    if folder.name.lower() not in image_folders:
        return None
    return read_description(folder.parent)


def _with_nnunet_cases(paired: Dataset, description: DatasetJson) -> Dataset:
    """Replace the training cases with those under "dataset", whose paths may hold environment variables."""
    path = description.path
    cases = []
    for name, entry in nnunet_cases(description).items():
        if not _is_nnunet_case(entry):
            raise ValueError(f'{path}: "{name}" under "dataset" is {excerpt(entry)}. Write it like {_NNUNET_EXAMPLE}.')
        if Path(name).name != name or name in ("", "..") or "\\" in name:
            raise ValueError(f'{path}: "{name}" under "dataset" cannot name a file of results. Rename the case.')
        channels = [_listed_path(os.path.expandvars(text), path.parent) for text in entry["images"]]
        label = _listed_path(os.path.expandvars(entry["label"]), path.parent)
        cases.append(Case(name, tuple(channels), label))
    cases += [case for case in paired.cases if case.is_validation]
    return replace(paired, cases=tuple(cases), channel_files="numbered", set_aside=tuple(paired.files))


def _with_listed_cases(paired: Dataset, description: DatasetJson) -> Dataset:
    """Replace the cases that were paired by name with those of dataset.json, in each split that it lists."""
    training = _listed_cases("training", description, paired)
    validation = _listed_cases("validation", description, paired)
    if not validation:
        validation = [case for case in paired.cases if case.is_validation]
    tests = _listed_cases("test", description, paired) or list(paired.test_cases)

    faults = []
    for cases in (training, validation, tests):
        for clash in name_clashes((case.name, case.files[0]) for case in cases):
            faults.append(f"{description.path}: {clash}")

    # This is only a doubt, since the list may hold cases out on purpose or may predate them.
    doubts = []
    used_images = {path for case in (*training, *validation, *tests) for path in case.images}
    unlisted = [case.name for case in paired.cases if case.images and case.label and case.images[0] not in used_images]
    if unlisted:
        doubts.append(
            f'the "training" list of {description.path} omits these labelled cases, which will not be used: '
            f"{first_few(sorted(unlisted))}. To use them, add them to the list or delete the list."
        )

    validation = [replace(case, is_validation=True) for case in validation]
    return replace(
        paired,
        cases=(*training, *validation),
        test_cases=tuple(tests),
        faults=tuple(faults),
        doubts=tuple(doubts),
        set_aside=tuple(paired.files),
    )


def _listed_cases(key: str, description: DatasetJson, paired: Dataset) -> list[Case]:
    """Return the cases of one list of dataset.json. Only a malformed "training" list is an error."""
    path = description.path
    entries = description.entries.get(key) or []
    is_well_formed = isinstance(entries, list) and all(_is_pair(entry) for entry in entries)
    if key != "training" and not is_well_formed:
        return []  # the Decathlon's own test list names only images, which imagesTs/ gives as well
    if not isinstance(entries, list):
        raise ValueError(f'{path}: "{key}" is {excerpt(entries)}, not a list. Write it like [{_ENTRY_EXAMPLE}].')

    # nnU-Net 1 lists each image without its channel's number, so the files are found through the label map.
    channels_by_label = {}
    if paired.channel_files == "numbered":
        channels_by_label = {case.label: case.images for case in paired.every_case}
    cases = []
    for number, entry in enumerate(entries, start=1):
        if not _is_pair(entry):
            raise ValueError(f'{path}: entry {number} of "{key}" is {excerpt(entry)}. Write it like {_ENTRY_EXAMPLE}.')
        image = _listed_path(entry["image"], path.parent)
        label = _listed_path(entry["label"], path.parent)
        channels = channels_by_label.get(label)
        if channels:
            cases.append(Case(split_name(label)[0], channels, label))
        else:
            cases.append(Case(split_name(image)[0], (image,), label))
    return cases


def _is_nnunet_case(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("label"), str):
        return False
    images = entry.get("images")
    return isinstance(images, list) and len(images) > 0 and all(isinstance(text, str) for text in images)


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("image"), str) and isinstance(entry.get("label"), str)


def _listed_path(text: str, folder: Path) -> Path:
    # Lists made on Windows have backslashes.
    return folder / text.strip().replace("\\", "/")
