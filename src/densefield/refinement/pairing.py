"""Find a model's outputs, and pair each with its images and its reference labels by name."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.channels import channel_indices, choose_channels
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
from densefield.datasets.layouts import find_dataset
from densefield.datasets.layouts.decathlon import description_above
from densefield.datasets.pairing import ADVICE, are_numbered, as_channels, match_predictions
from densefield.datasets.references import is_one_image, open_references, unpaired_messages
from densefield.images.formats.arrays import is_array
from densefield.images.names import split_name
from densefield.outputs.ledger import noted_label_names
from densefield.refinement.inputs import PredictedCase

_Partner = TypeVar("_Partner")


@dataclass(frozen=True)
class Predictions:
    """The cases to refine, the names of their image channels, and the files that no result may replace."""

    cases: list[PredictedCase]
    channel_names: list[str]
    protected: list[Path]


class _PredictionFiles(NamedTuple):
    prediction: Path
    sibling: Path | None = None  # see `PredictedCase`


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
    """Find the cases of one file or a folder.

    Each of `images` adds channels, and may hold more cases than were predicted.
    Without `channels`, a data set that has the `tuned_channels` gives those.
    """
    if is_one_image(predictions):
        predicted = _in_file(predictions)
    else:
        predicted = _in_folder(predictions, is_labels)

    image_paths: dict[str, tuple[Path, ...]] = dict.fromkeys(predicted, ())
    channel_names: list[str] = []
    protected: list[Path] = []
    for source in images:
        dataset = find_dataset(source, label_file=label_file)
        if dataset and not match_predictions(predicted, [case.name for case in dataset.every_case]):
            dataset = find_dataset(source, label_file=label_file, pairs_by_name=False)
        dataset = dataset or _as_dataset(source, predicted, predictions)
        dataset = choose_channels(dataset, channels or _tuned_channels_in(dataset, tuned_channels), source)
        scans = {case.name: case.images for case in dataset.every_case if case.images}
        for name, paths in _partners(predicted, scans, source, predictions).items():
            image_paths[name] += paths
        channel_names += _channel_names(dataset, source, is_only_source=len(images) == 1)
        protected += dataset.set_aside

    cases = []
    for name, files in sorted(predicted.items()):
        case = PredictedCase(name, files.prediction, image_paths[name], sibling=files.sibling, axes=axes)
        cases.append(case)
        protected += case.files
    return Predictions(cases, [name.strip().lower() for name in channel_names], protected)


def find_references(
    names: Collection[str], source: Path, predictions: Path, *, label_file: str | None = None
) -> tuple[dict[str, Case], Dataset]:
    """Find the labelled case for each of the predicted `names`, and the data set that they are from."""
    dataset = None
    if not _is_archive(source):
        dataset = open_references(source, label_file=label_file)
    if dataset is None or _is_one_volume(source, names, predictions):
        label = _only_file(source, predictions)
        dataset = Dataset(tuple(Case(name, (), label) for name in names))
    dataset = dataset.numbered_as(noted_label_names(predictions))
    labelled = {case.name: case for case in dataset.every_case if case.label}
    return _partners(names, labelled, source, predictions), dataset


def _in_file(prediction: Path) -> dict[str, _PredictionFiles]:
    name, _ = split_name(_checked(prediction))
    if _is_archive(prediction):
        for path in image_files(prediction.parent):
            if split_name(path)[0] == name and not is_array(path):
                return {name: _PredictionFiles(prediction, sibling=path)}
    return {name: _PredictionFiles(prediction)}


def _in_folder(folder: Path, is_labels: bool) -> dict[str, _PredictionFiles]:
    """nnU-Net writes both a label map and a .npz for each case, and the kind of prediction picks one."""
    archives = by_case_name(_archives_in(folder))
    if archives:
        others = by_case_name(image_files(folder))
    else:
        others = predictions_in(folder)
    if is_labels or not archives:
        return {name: _PredictionFiles(path) for name, path in (archives | others).items()}

    # A .npy beside a .npz of its name is a rival prediction, and no sibling.
    arrays = [(name, path) for name, path in others.items() if is_array(path)]
    raise_faults(name_clashes([*archives.items(), *arrays]))
    predicted = {name: _PredictionFiles(path) for name, path in others.items()}
    for name, path in archives.items():
        predicted[name] = _PredictionFiles(path, sibling=others.get(name))
    return predicted


def _as_dataset(source: Path, names: Collection[str], predictions: Path) -> Dataset:
    """A plain file or folder of images, as a data set for the predicted `names`."""
    if is_one_image(source) or _is_one_volume(source, names, predictions):
        image = _only_file(source, predictions)
        return Dataset(tuple(Case(name, (image,)) for name in names))
    files = by_case_name(_files_in(source))
    numbered = are_numbered(files, names)
    description = description_above(source)
    cases = tuple(Case(name, paths) for name, paths in as_channels(files, numbered=numbered).items())
    channel_names = description.channel_names if description else ()
    if numbered:
        return Dataset(cases, channel_names, channel_files="numbered")
    return Dataset(cases, channel_names, channel_files="one")


def _tuned_channels_in(dataset: Dataset, tuned_channels: Sequence[str] | None) -> Sequence[str] | None:
    """The tuned channels, if the data set has a file for each of them."""
    if dataset.channel_files != "one" and channel_indices(tuned_channels or (), dataset.channel_names):
        return tuned_channels
    return None


def _channel_names(dataset: Dataset, source: Path, *, is_only_source: bool) -> Sequence[str]:
    """The data set's names for its channels or, where several sources must be told apart, that of its file."""
    if not is_only_source:
        return dataset.channel_names or [split_name(source)[0]]
    # One channel needs its name only where it was picked by it.
    if len(dataset.channel_names) > 1 or dataset.channel_files != "one":
        return dataset.channel_names
    return []


def _partners(
    names: Collection[str], candidates: Mapping[str, _Partner], source: Path, predictions: Path
) -> dict[str, _Partner]:
    """The candidate that goes with each of the predicted `names`. It is an error if one has none."""
    partner_names = match_predictions(names, candidates)
    faults = unpaired_messages(set(names) - partner_names.keys(), predictions, source)
    if faults:
        lines = [*faults, ADVICE]
        if len(names) == 1:
            lines.append("For the files of one scan, repeat --image, or give the data set that holds it.")
        raise ValueError("\n".join(lines))
    return {name: candidates[partner] for name, partner in partner_names.items()}


def _is_one_volume(source: Path, names: Collection[str], predictions: Path) -> bool:
    """Whether a folder holds the slices of the one predicted scan, and not that scan among others."""
    if not (is_one_image(predictions) and source.is_dir() and is_volume(source)):
        return False
    files = by_case_name(image_files(source))
    return not (match_predictions(names, files) or are_numbered(files, names))


def _only_file(source: Path, predictions: Path) -> Path:
    """`source`, as the one image that goes with one prediction. It may be a folder of slices."""
    if not is_one_image(predictions):
        raise ValueError(f"{predictions} is a folder but {_checked(source)} is a file. Give a folder for each.")
    if source.is_dir():
        return source
    return _checked(source)


def _files_in(folder: Path) -> list[Path]:
    archives = _archives_in(folder)
    if archives:
        return [*image_files(folder), *archives]
    return images_in(folder)


def _archives_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if _is_archive(path)]


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and not path.is_dir()


def _checked(path: Path) -> Path:
    if is_array(path) and path.exists():
        return path
    return checked_image(path)
