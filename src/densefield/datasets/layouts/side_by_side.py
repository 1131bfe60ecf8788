"""A folder of images beside a folder of label maps, perhaps once for each split."""

from collections.abc import Collection, Sequence
from pathlib import Path

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.folders import by_case_name, list_images, name_clashes, subfolder, subfolders
from densefield.datasets.layouts.dataset_json import DatasetJson
from densefield.datasets.pairing import are_numbered, as_channels, channel_numbers, match
from densefield.datasets.roles import is_label_like
from densefield.datasets.splits import SPELLINGS, split_named

IMAGE_FOLDERS, _LABEL_FOLDERS = ("images", "image", "imgs", "img"), ("labels", "masks")

Folders = tuple[Split, Path | None, Path | None]


def is_side_by_side(folder: Path) -> bool:
    tops = [folder, *(path for path in subfolders(folder) if split_named(path.name))]
    return any(path.name.lower() in IMAGE_FOLDERS + _LABEL_FOLDERS for top in tops for path in subfolders(top))


def open_side_by_side(folder: Path, description: DatasetJson) -> Dataset:
    images, labels = subfolder(folder, *IMAGE_FOLDERS), _label_folder(folder)
    parts: list[Folders] = [("train", images, labels)]
    for split, names in SPELLINGS.items():
        parts.append((split, images and subfolder(images, *names), labels and subfolder(labels, *names)))
        if top := subfolder(folder, *names):
            parts.append((split, subfolder(top, *IMAGE_FOLDERS), _label_folder(top)))
    return paired_dataset(parts, description, label_home=f"{labels or 'labels/ or masks/'}, under the images' names")


def paired_dataset(parts: Sequence[Folders], description: DatasetJson, *, label_home: str) -> Dataset:
    """A file with no partner is a case too, so that whoever needs the partner can name it."""
    faults: list[str] = []
    listed = [[_files(one, faults) for one in folders] for _, *folders in parts]
    numbered = _has_numbered_channels(listed, description)
    cases: dict[Split, list[Case]] = {"train": [], "validation": [], "test": []}
    for (split, *_), (files, labels) in zip(parts, listed, strict=True):
        images = as_channels(files, numbered=numbered)
        partners = match(images, labels)
        pairs = [(name, paths, labels.get(partners.get(name, ""))) for name, paths in images.items()]
        pairs += [(name, (), labels[name]) for name in labels.keys() - partners.values()]
        cases[split] += [Case(*pair, is_validation=split == "validation") for pair in pairs]
    faults += [clash for own in cases.values() for clash in name_clashes((case.name, case.files[0]) for case in own)]
    training = [*cases["train"], *cases["validation"]]
    return description.dataset(training, cases["test"], "numbered" if numbered else "one", faults, label_home)


def _has_numbered_channels(listed: Sequence[Sequence[Collection[str]]], description: DatasetJson) -> bool:
    """The label maps' names tell. Without any, several cases must have the same several numbers."""
    if labelled := [(files, labels) for files, labels in listed if files and labels]:
        return any(are_numbered(files, labels) for files, labels in labelled)
    numbers = list(channel_numbers([name for files, _ in listed for name in files]).values())
    is_regular = len(numbers) > 1 and len(numbers[0]) > 1 and all(own == set(range(len(numbers[0]))) for own in numbers)
    return is_regular or (description.is_nnunet and bool(numbers))


def _label_folder(folder: Path) -> Path | None:
    """Another name must be the only one of its kind: beside manual/, mask/ is a field of view."""
    others = [path.name for path in subfolders(folder) if is_label_like(path.name)]
    return subfolder(folder, *_LABEL_FOLDERS) or subfolder(folder, *others)


def _files(folder: Path | None, faults: list[str]) -> dict[str, Path]:
    """images/train/ holds a split's pictures, and is no stack of slices."""
    found = list_images(folder) if folder else []
    return by_case_name((path for path in found if not split_named(path.name)), faults)
