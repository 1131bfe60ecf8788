"""Find a model's outputs, and pair each with its images and its reference labels by name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from densefield.datasets.folders import by_case_name, checked_image, first_few, images_in, list_images
from densefield.datasets.predictions import PredictedCase
from densefield.images import split_name
from densefield.images.arrays import is_array

_CHANNEL = re.compile(r"(.+)_\d{4}")


def find_predictions(
    predictions: Path, images: Sequence[Path] = (), labels: Path | None = None, *, is_labels: bool
) -> list[PredictedCase]:
    """For one file or a folder. Each of `images` adds channels. Folders may hold more cases than were predicted."""
    if predictions.is_dir():
        chosen = _in_folder(predictions, is_labels)
        if files := [path for path in (*images, labels) if path and not path.is_dir()]:
            _checked(files[0])
            raise ValueError(f"{predictions} is a folder but {files[0]} is a file. Give a folder for each.")
    else:
        name = split_name(_checked(predictions))[0]
        beside = list_images(predictions.parent) if predictions.suffix.lower() == ".npz" else []
        chosen = {name: (predictions, next((path for path in beside if split_name(path)[0] == name), None))}
    names = list(chosen)
    channels = [_partners(names, source, predictions, numbered=True) for source in images]
    truths = _partners(names, labels, predictions, numbered=False) if labels else {}
    return [
        PredictedCase(
            name,
            prediction,
            tuple(path for partners in channels for path in partners[name]),
            truths[name][0] if labels else None,
            sibling,
        )
        for name, (prediction, sibling) in sorted(chosen.items())
    ]


def _in_folder(folder: Path, is_labels: bool) -> dict[str, tuple[Path, Path | None]]:
    """Each case's prediction and its sibling. nnU-Net writes a label map and a .npz for each, and `kind` picks one."""
    files = _files_in(folder)
    archives = by_case_name(path for path in files if path.suffix.lower() == ".npz")
    others = by_case_name(path for path in files if path.suffix.lower() != ".npz")
    if is_labels or not archives:
        return {name: (path, None) for name, path in (archives | others).items()}
    if clashes := [name for name in archives if name in others and is_array(others[name])]:
        by_case_name([archives[clashes[0]], others[clashes[0]]])
    return {name: (archives[name], others.get(name)) if name in archives else (path, None)
            for name, path in (others | archives).items()}  # fmt: skip


def _partners(names: Sequence[str], source: Path, predictions: Path, *, numbered: bool) -> dict[str, list[Path]]:
    """With `numbered`, NAME_0000, NAME_0001 and so on are the channels of NAME, as nnU-Net has them."""
    if not source.is_dir():
        return {name: [_checked(source)] for name in names}
    files = by_case_name(_files_in(source))
    channels = defaultdict(list)
    for name, path in sorted(files.items()):
        if numbered and (match := _CHANNEL.fullmatch(name)):
            channels[match[1]].append(path)
    partners = {name: [files[name]] if name in files else channels[name] for name in names}
    if alone := [name for name, paths in partners.items() if not paths]:
        raise ValueError(
            f"these cases of {predictions} have no partner in {source}: {first_few(alone)}\n"
            "Files are paired by name, less the suffix: add or rename the partners, or move these away."
        )
    return partners


def _files_in(folder: Path) -> list[Path]:
    arrays = sorted(path for path in folder.iterdir() if is_array(path) and not path.is_dir())
    return [*list_images(folder), *arrays] if arrays else images_in(folder)


def _checked(path: Path) -> Path:
    return path if is_array(path) and path.exists() else checked_image(path)
