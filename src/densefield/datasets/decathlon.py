"""The Medical Segmentation Decathlon's layout: imagesTr/, labelsTr/ and, optionally, dataset.json."""

import warnings
from pathlib import Path
from typing import Any

from densefield.datasets.cases import Case
from densefield.datasets.description import Description, excerpt
from densefield.datasets.folders import by_case_name, list_images, pair_folders
from densefield.images import split_name

IMAGES, LABELS = "imagesTr", "labelsTr"

_ENTRY_EXAMPLE = '{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}'


def is_decathlon(folder: Path, description: Description) -> bool:
    return _lists_cases(description) or (folder / IMAGES).is_dir() or (folder / LABELS).is_dir()


def decathlon_cases(folder: Path, description: Description) -> list[Case]:
    """The `training` list of dataset.json decides; without one, imagesTr/ and labelsTr/ are paired by name."""
    if not _lists_cases(description):
        return _paired_cases(folder)
    cases = _listed_cases(description.entries["training"], description.path)
    _warn_of_unlisted(cases, description.path)
    return cases


def _lists_cases(description: Description) -> bool:
    return description.entries.get("training") not in (None, [])


def _paired_cases(folder: Path) -> list[Case]:
    images, labels = folder / IMAGES, folder / LABELS
    if missing := [f"{path.name}/" for path in (images, labels) if not path.is_dir()]:
        raise FileNotFoundError(
            f'{folder} has no {" and no ".join(missing)}, nor a dataset.json with a "training" list. '
            "Put the images in imagesTr/ and their label maps, under the same names, in labelsTr/."
        )
    return [Case(name, (image,), label) for name, image, label in pair_folders(images, labels)]


def _listed_cases(training: Any, path: Path) -> list[Case]:
    if not isinstance(training, list):
        raise ValueError(f'{path}: "training" is {excerpt(training)}, not a list. Write it like [{_ENTRY_EXAMPLE}].')
    pairs = [_listed_files(entry, number, path) for number, entry in enumerate(training, start=1)]
    if missing := [str(file) for pair in pairs for file in pair if not file.is_file()]:
        raise FileNotFoundError(
            f"{path} lists files that do not exist:\n  "
            + "\n  ".join(missing)
            + '\nRestore them, correct the "training" list, or delete it to pair the files by name.'
        )
    try:
        by_case_name(image for image, _ in pairs)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return [Case(split_name(image)[0], (image,), label) for image, label in pairs]


def _listed_files(entry: Any, number: int, path: Path) -> tuple[Path, Path]:
    if not (isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("image", "label"))):
        raise ValueError(f'{path}: entry {number} of "training" is {excerpt(entry)}. Write it like {_ENTRY_EXAMPLE}.')
    # Lists made on Windows have backslashes.
    image, label = (path.parent / entry[key].strip().replace("\\", "/") for key in ("image", "label"))
    return image, label


def _warn_of_unlisted(cases: list[Case], path: Path) -> None:
    """Warn and go on: the list may hold cases out on purpose, or may predate them."""
    images, labels = ({split_name(file)[0] for file in list_images(path.parent / name)} for name in (IMAGES, LABELS))
    if unlisted := sorted((images & labels) - {case.name for case in cases}):
        warnings.warn(
            f'the "training" list of {path} omits these labelled cases, which will not be used: '
            f"{', '.join(unlisted)}. To use them, add them to the list or delete the list.",
            stacklevel=4,
        )
