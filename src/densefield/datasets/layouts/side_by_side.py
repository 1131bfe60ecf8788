"""A folder of images beside a folder of label maps, perhaps once for each split."""

from dataclasses import replace
from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import by_case_name, image_files, list_images, name_clashes, subfolder, subfolders
from densefield.datasets.layouts.description import Description
from densefield.datasets.pairing import are_numbered, as_channels, match
from densefield.datasets.splits import SPELLINGS, Split, split_named

_IMAGES, _LABELS = ("images",), ("labels", "masks")

Folders = tuple[Split, Path | None, Path | None]


def is_side_by_side(folder: Path, *, by_either: bool) -> bool:
    """Unless `by_either`, a folder with images of its own is a plain one, whatever lies below."""
    tops = [folder, *(path for path in subfolders(folder) if split_named(path.name))]
    found = any(path.name.lower() in _IMAGES + _LABELS for top in tops for path in subfolders(top))
    return found and (by_either or not image_files(folder))


def open_side_by_side(folder: Path, description: Description) -> Dataset:
    images, labels = subfolder(folder, *_IMAGES), subfolder(folder, *_LABELS)
    parts: list[Folders] = [("train", images, labels)]
    if not (images or labels):  # train/images
        tops = _by_split(folder).items()
        parts = [(split, subfolder(top, *_IMAGES), subfolder(top, *_LABELS)) for split, top in tops]
    elif splits := _by_split(images) | _by_split(labels):  # images/train
        inner = [(split, _by_split(images).get(split), _by_split(labels).get(split)) for split in splits]
        parts = parts if image_files(images or folder) and images else inner
    return paired_dataset(parts, description, label_home=f"{labels or 'labels/ or masks/'}, under the images' names")


def paired_dataset(parts: list[Folders], description: Description, *, label_home: str) -> Dataset:
    """A file with no partner is a case too, so that whoever needs the partner can name it."""
    faults: list[str] = []
    listed = [[by_case_name(list_images(one), faults) if one else {} for one in folders] for _, *folders in parts]
    numbered = any(are_numbered(*files) or (description.is_nnunet and not files[1]) for files in listed)
    cases: dict[Split, list[Case]] = {"train": [], "validation": [], "test": []}
    for (split, *_), (files, labels) in zip(parts, listed, strict=True):
        images = as_channels(files, numbered=numbered, count=len(description.channel_names))
        partners = match(images, labels)
        cases[split] += [Case(name, paths, labels.get(partners.get(name, ""))) for name, paths in images.items()]
        cases[split] += [Case(name, (), labels[name]) for name in labels.keys() - partners.values()]
    training = [*cases["train"], *(replace(case, is_validation=True) for case in cases["validation"])]
    faults += name_clashes((case.name, case.files[0]) for case in training)
    return description.dataset(training, cases["test"], "numbered" if numbered else "one", faults, label_home)


def _by_split(folder: Path | None) -> dict[Split, Path]:
    found = {split: subfolder(folder, *names) for split, names in SPELLINGS.items()} if folder else {}
    return {split: path for split, path in found.items() if path}
