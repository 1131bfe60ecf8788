"""The layouts of the Medical Segmentation Decathlon and of nnU-Net: imagesTr/, labelsTr/ and a dataset.json."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import first_few, image_files, name_clashes, subfolder
from densefield.datasets.layouts.description import DESCRIPTION_FILE, Description, excerpt, read_description
from densefield.datasets.layouts.side_by_side import Folders, paired_dataset
from densefield.images import split_name

IMAGES, LABELS = "imagesTr", "labelsTr"
_TEST_IMAGES, _TEST_LABELS = "imagesTs", "labelsTs"

_ENTRY_EXAMPLE = '{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}'


def is_decathlon(folder: Path, *, by_list: bool) -> bool:
    """Unless `by_list`, a folder with images of its own is a plain one, whatever lies beside them."""
    if not by_list and image_files(folder):
        return False
    if any(subfolder(folder, name) for name in (IMAGES, LABELS, _TEST_IMAGES)):
        return True
    return (folder / DESCRIPTION_FILE).exists() and _lists_cases(read_description(folder))


def open_decathlon(folder: Path, description: Description) -> Dataset:
    """The `training` list of dataset.json decides; without one, the folders are paired by name."""
    parts: list[Folders] = [
        ("train", subfolder(folder, IMAGES), subfolder(folder, LABELS)),
        ("test", subfolder(folder, _TEST_IMAGES), subfolder(folder, _TEST_LABELS)),
    ]
    paired = paired_dataset(parts, description, label_home=f"{folder / LABELS}, under the images' names")
    if not _lists_cases(description):
        return paired
    found = {case.name: case for case in paired.cases}
    cases = _listed_cases(description.entries["training"], description.path)
    if paired.channel_files == "numbered":  # nnU-Net 1 lists each case without its channel's number
        cases = [replace(case, images=found.get(case.name, case).images or case.images) for case in cases]
    labelled = {name for name, case in found.items() if case.images and case.label}
    if unlisted := sorted(labelled - {case.name for case in cases}):
        # The list may hold cases out on purpose, or may predate them.
        warnings.warn(
            f'the "training" list of {description.path} omits these labelled cases, which will not be used: '
            f"{first_few(unlisted)}. To use them, add them to the list or delete the list.",
            stacklevel=4,
        )
    clashes = [f"{description.path}: {clash}" for clash in name_clashes((case.name, case.images[0]) for case in cases)]
    # The list says which of two files of one name is meant.
    of_tests = paired_dataset(parts[1:], description, label_home="").faults
    return replace(paired, cases=tuple(cases), faults=(*clashes, *of_tests))


def _lists_cases(description: Description) -> bool:
    return description.entries.get("training") not in (None, [])


def _listed_cases(training: Any, path: Path) -> list[Case]:
    if not isinstance(training, list):
        raise ValueError(f'{path}: "training" is {excerpt(training)}, not a list. Write it like [{_ENTRY_EXAMPLE}].')
    return [_listed_case(entry, number, path) for number, entry in enumerate(training, start=1)]


def _listed_case(entry: Any, number: int, path: Path) -> Case:
    if not (isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("image", "label"))):
        raise ValueError(f'{path}: entry {number} of "training" is {excerpt(entry)}. Write it like {_ENTRY_EXAMPLE}.')
    # Lists made on Windows have backslashes.
    image, label = (path.parent / entry[key].strip().replace("\\", "/") for key in ("image", "label"))
    return Case(split_name(image)[0], (image,), label)
