"""The layouts of the Medical Segmentation Decathlon and of nnU-Net: imagesTr/, labelsTr/ and a dataset.json."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.folders import name_clashes, subfolder
from densefield.datasets.layouts.dataset_json import DESCRIPTION_FILE, DatasetJson, excerpt, read_description
from densefield.datasets.layouts.side_by_side import is_side_by_side, paired_dataset
from densefield.images.guards import first_few
from densefield.images.names import split_name

IMAGES, LABELS = "imagesTr", "labelsTr"
_ENDINGS: dict[Split, str] = {"train": "Tr", "validation": "Va", "test": "Ts"}

_ENTRY_EXAMPLE = '{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}'


def is_decathlon(folder: Path) -> bool:
    if subfolder(folder, IMAGES) or subfolder(folder, LABELS):
        return True
    if subfolder(folder, "imagesTs") and not is_side_by_side(folder):
        return True
    return (folder / DESCRIPTION_FILE).exists() and bool(read_description(folder).entries.get("training"))


def description_above(folder: Path) -> DatasetJson | None:
    """That of the data set whose imagesTr/ or imagesTs/ this is."""
    is_part = folder.resolve().name.lower() in [f"images{ending.lower()}" for ending in _ENDINGS.values()]
    return read_description(folder.resolve().parent) if is_part else None


def open_decathlon(folder: Path, description: DatasetJson) -> Dataset:
    """The lists of dataset.json decide; without them, the folders are paired by name."""
    parts = [
        (split, subfolder(folder, f"images{end}"), subfolder(folder, f"labels{end}")) for split, end in _ENDINGS.items()
    ]
    paired = paired_dataset(parts, description, label_home=f"{folder / LABELS}, under the images' names")
    if description.entries.get("training") in (None, []):
        return paired
    cases = _listed("training", description, paired)
    validation = _listed("validation", description, paired) or [case for case in paired.cases if case.is_validation]
    tests = _listed("test", description, paired) or list(paired.test_cases)
    used = {path for case in (*cases, *validation, *tests) for path in case.images}
    # The list may hold cases out on purpose, or may predate them.
    unlisted = [case.name for case in paired.cases if case.images and case.label and case.images[0] not in used]
    doubt = (
        f'the "training" list of {description.path} omits these labelled cases, which will not be used: '
        f"{first_few(sorted(unlisted))}. To use them, add them to the list or delete the list."
    )
    clashes = [clash for own in (cases, validation, tests) for clash in name_clashes((c.name, c.files[0]) for c in own)]
    return replace(
        paired,
        cases=(*cases, *(replace(case, is_validation=True) for case in validation)),
        test_cases=tuple(tests),
        faults=tuple(f"{description.path}: {clash}" for clash in clashes),
        doubts=(doubt,) * bool(unlisted),
        set_aside=tuple(paired.files),
    )


def _listed(key: str, description: DatasetJson, paired: Dataset) -> list[Case]:
    entries, path = description.entries.get(key) or [], description.path
    if key != "training" and not (isinstance(entries, list) and all(map(_is_pair, entries))):
        return []  # the Decathlon's own test list names only images, which imagesTs/ gives as well
    if not isinstance(entries, list):
        raise ValueError(f'{path}: "{key}" is {excerpt(entries)}, not a list. Write it like [{_ENTRY_EXAMPLE}].')
    # nnU-Net 1 lists each image without its channel's number.
    numbered = {case.label: case.images for case in paired.every_case if paired.channel_files == "numbered"}
    cases = []
    for number, entry in enumerate(entries, start=1):
        if not _is_pair(entry):
            raise ValueError(f'{path}: entry {number} of "{key}" is {excerpt(entry)}. Write it like {_ENTRY_EXAMPLE}.')
        # Lists made on Windows have backslashes.
        image, label = (path.parent / entry[part].strip().replace("\\", "/") for part in ("image", "label"))
        channels = numbered.get(label)
        cases.append(Case(split_name(label if channels else image)[0], channels or (image,), label))
    return cases


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("image", "label"))
