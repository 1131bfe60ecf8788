"""Find a model's outputs, and pair each with its images and its reference labels by name."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.channels import choose_channels, places_of
from densefield.datasets.folders import (
    by_case_name,
    checked_image,
    entries,
    image_files,
    images_in,
    is_volume,
    name_clashes,
    predictions_in,
    raise_faults,
)
from densefield.datasets.layouts import sound_dataset
from densefield.datasets.layouts.decathlon import description_above
from densefield.datasets.pairing import ADVICE, are_numbered, as_channels, match_predictions
from densefield.datasets.references import is_one_image, open_references, without_partner
from densefield.images.formats.arrays import is_array
from densefield.images.names import split_name
from densefield.refinement.inputs import PredictedCase

_Partner = TypeVar("_Partner")


@dataclass(frozen=True)
class Predictions:
    """`protected` are the files that no result may replace. `channel_names` are the data set's, or each source's."""

    cases: list[PredictedCase]
    channel_names: list[str]
    protected: list[Path]


def find_predictions(
    predictions: Path,
    images: Sequence[Path] = (),
    *,
    is_labels: bool,
    channels: Sequence[str] | None = None,
    tuned_channels: Sequence[str] | None = None,
    label_file: str | None = None,
    axes: str | None = None,
) -> Predictions:
    """For one file or a folder. Each of `images` adds channels, and may hold more cases than were predicted.

    Without `channels`, a data set that has the `tuned_channels` gives those.
    """
    chosen = _in_file(predictions) if is_one_image(predictions) else _in_folder(predictions, is_labels)
    files: dict[str, tuple[Path, ...]] = dict.fromkeys(chosen, ())
    names: list[str] = []
    protected: list[Path] = []
    for source in images:
        dataset = sound_dataset(source, label_file=label_file) or _of_files(chosen, source, predictions)
        has_tuned = dataset.channel_files != "one" and places_of(tuned_channels or (), dataset.channel_names)
        dataset = choose_channels(dataset, channels or (tuned_channels if has_tuned else None), source)
        scans = {case.name: case.images for case in dataset.every_case if case.images}
        for name, paths in _partners(chosen, scans, source, predictions).items():
            files[name] += paths
        # One channel needs its name only where it was picked by it.
        if len(images) > 1 or len(dataset.channel_names) > 1 or dataset.channel_files != "one":
            names += dataset.channel_names or [split_name(source)[0]] * (len(images) > 1)
        protected += dataset.set_aside
    cases = [
        PredictedCase(name, prediction, files[name], sibling=sibling, axes=axes)
        for name, (prediction, sibling) in sorted(chosen.items())
    ]
    protected += [path for case in cases for path in case.files]
    return Predictions(cases, [name.strip().lower() for name in names], protected)


def find_references(
    names: Collection[str], source: Path, predictions: Path, *, label_file: str | None = None
) -> tuple[dict[str, Case], Dataset]:
    """Each name's labelled case, and the data set that they are from."""
    dataset = None if _is_archive(source) else open_references(source, label_file=label_file)
    if dataset is None or _is_one_volume(source, names, predictions):
        dataset = Dataset(tuple(Case(name, (), _only_file(source, predictions)) for name in names))
    labelled = {case.name: case for case in dataset.every_case if case.label}
    return _partners(names, labelled, source, predictions), dataset


def _in_file(prediction: Path) -> dict[str, tuple[Path, Path | None]]:
    """As `_in_folder`, for one case."""
    name = split_name(_checked(prediction))[0]
    beside = image_files(prediction.parent) if _is_archive(prediction) else []
    sibling = next((path for path in beside if split_name(path)[0] == name and not is_array(path)), None)
    return {name: (prediction, sibling)}


def _in_folder(folder: Path, is_labels: bool) -> dict[str, tuple[Path, Path | None]]:
    """Each case's prediction and its sibling. nnU-Net writes a label map and a .npz for each, and `kind` picks one."""
    archives = by_case_name(filter(_is_archive, entries(folder)))
    others = by_case_name(image_files(folder)) if archives else predictions_in(folder)
    if is_labels or not archives:
        return {name: (path, None) for name, path in (archives | others).items()}
    arrays = [(name, path) for name, path in others.items() if is_array(path)]  # which are rivals, and no siblings
    raise_faults(name_clashes([*archives.items(), *arrays]))
    alone: dict[str, tuple[Path, Path | None]] = {name: (path, None) for name, path in others.items()}
    return alone | {name: (path, others.get(name)) for name, path in archives.items()}


def _of_files(names: Collection[str], source: Path, predictions: Path) -> Dataset:
    if is_one_image(source) or _is_one_volume(source, names, predictions):
        return Dataset(tuple(Case(name, (_only_file(source, predictions),)) for name in names))
    files = by_case_name(_files_in(source))
    numbered, described = are_numbered(files, names), description_above(source)
    cases = tuple(Case(name, paths) for name, paths in as_channels(files, numbered=numbered).items())
    return Dataset(cases, described.channel_names if described else (), channel_files="numbered" if numbered else "one")


def _partners(
    names: Collection[str], found: Mapping[str, _Partner], source: Path, predictions: Path
) -> dict[str, _Partner]:
    partners = match_predictions(names, found)
    if faults := without_partner(set(names) - partners.keys(), predictions, source):
        one_case = ["For the files of one scan, repeat --image, or give the data set that holds it."] * (
            len(names) == 1
        )
        raise ValueError("\n".join([*faults, ADVICE, *one_case]))
    return {name: found[partner] for name, partner in partners.items()}


def _is_one_volume(source: Path, names: Collection[str], predictions: Path) -> bool:
    """Whether a folder holds the slices of the one predicted scan, and not that scan among others."""
    if not (is_one_image(predictions) and source.is_dir() and is_volume(source)):
        return False
    files = by_case_name(image_files(source))
    return not (match_predictions(names, files) or are_numbered(files, names))


def _only_file(source: Path, predictions: Path) -> Path:
    if source.is_dir() and is_one_image(predictions):
        return source
    if not is_one_image(predictions):
        raise ValueError(f"{predictions} is a folder but {_checked(source)} is a file. Give a folder for each.")
    return _checked(source)


def _files_in(folder: Path) -> list[Path]:
    archives = [path for path in entries(folder) if _is_archive(path)]
    return [*image_files(folder), *archives] if archives else images_in(folder)


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and not path.is_dir()


def _checked(path: Path) -> Path:
    return path if is_array(path) and path.exists() else checked_image(path)
