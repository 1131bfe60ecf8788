"""The Medical Segmentation Decathlon's layout: imagesTr/, labelsTr/ and, optionally, dataset.json."""

import json
import warnings
from pathlib import Path
from typing import Any

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import by_case_name, list_images, pair_folders
from densefield.images import split_name

_ENTRY_EXAMPLE = '{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}'


def open_dataset(folder: str | Path) -> Dataset:
    """List the labelled training cases, sorted by name, without reading any image.

    The `training` list of dataset.json decides; without one, imagesTr/ and labelsTr/ are paired by name.
    """
    folder = Path(folder)
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist. Check the path.")
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file. Give the folder that holds imagesTr/ and labelsTr/.")
    path = folder / "dataset.json"
    description = _read_description(path) if path.exists() else {}

    channel_names = _numbered_names(description, "modality", path, example='{"0": "CT"}')
    if list(channel_names) != list(range(len(channel_names))):
        raise ValueError(
            f'{path}: "modality" numbers its channels {list(channel_names)}. Number them from 0 without gaps.'
        )
    label_names = _numbered_names(description, "labels", path, example='{"0": "background", "1": "liver"}')
    if description.get("training") in (None, []):
        cases = _paired_cases(folder)
    else:
        cases = _listed_cases(description["training"], path)
        _warn_of_unlisted(cases, path)
    cases.sort(key=lambda case: case.name)
    return Dataset(tuple(cases), tuple(channel_names.values()), label_names)


def _read_description(path: Path) -> dict[str, Any]:
    try:
        description = json.loads(path.read_bytes(), object_pairs_hook=_with_plain_keys)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Correct it there.") from error
    if not isinstance(description, dict):
        raise ValueError(f'{path} must hold one JSON object with "modality", "labels" and "training".')
    return description


def _with_plain_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if name in plain and plain[name] != value:
            raise ValueError(f'the key "{key}" occurs twice in one object, with different values')
        plain[name] = value
    return plain


def _numbered_names(description: dict[str, Any], key: str, path: Path, *, example: str) -> dict[int, str]:
    entries = description.get(key)
    if entries is None:
        return {}
    if isinstance(entries, dict) and all(
        number.removeprefix("-").isdecimal() and isinstance(name, str) for number, name in entries.items()
    ):
        names = {int(number): name.strip() for number, name in entries.items()}
        if len(names) == len(entries):
            return dict(sorted(names.items()))
    raise ValueError(
        f'{path}: "{key}" is {_excerpt(entries)}, but it must give each number one name. Write it like {example}.'
    )


def _paired_cases(folder: Path) -> list[Case]:
    images, labels = folder / "imagesTr", folder / "labelsTr"
    if missing := [f"{path.name}/" for path in (images, labels) if not path.is_dir()]:
        raise FileNotFoundError(
            f'{folder} has no {" and no ".join(missing)}, nor a dataset.json with a "training" list. '
            "Put the images in imagesTr/ and their label maps, under the same names, in labelsTr/."
        )
    return [Case(name, (image,), label) for name, image, label in pair_folders(images, labels)]


def _listed_cases(training: Any, path: Path) -> list[Case]:
    if not isinstance(training, list):
        raise ValueError(f'{path}: "training" is {_excerpt(training)}, not a list. Write it like [{_ENTRY_EXAMPLE}].')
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
        raise ValueError(f'{path}: entry {number} of "training" is {_excerpt(entry)}. Write it like {_ENTRY_EXAMPLE}.')
    # Lists made on Windows have backslashes.
    image, label = (path.parent / entry[key].strip().replace("\\", "/") for key in ("image", "label"))
    return image, label


def _warn_of_unlisted(cases: list[Case], path: Path) -> None:
    """Warn and go on: the list may hold cases out on purpose, or may predate them."""
    images, labels = (
        {split_name(file)[0] for file in list_images(path.parent / name)} for name in ("imagesTr", "labelsTr")
    )
    if unlisted := sorted((images & labels) - {case.name for case in cases}):
        warnings.warn(
            f'the "training" list of {path} omits these labelled cases, which will not be used: '
            f"{', '.join(unlisted)}. To use them, add them to the list or delete the list.",
            stacklevel=3,
        )


def _excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else text[:120] + "..."
