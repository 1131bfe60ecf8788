"""Pair predictions with the true label maps, which may lie in a file, a folder or any data set."""

from collections.abc import Collection, Mapping
from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import by_case_name, checked_image, images_in, is_volume, predictions_in, raise_faults
from densefield.datasets.grouping import subject_faults
from densefield.datasets.layouts import check_label_file, find_dataset
from densefield.datasets.layouts.pets import list_of_test_cases
from densefield.datasets.pairing import ADVICE, match_predictions
from densefield.datasets.splits import Part, RunSplit, cases_of, with_splits
from densefield.images.guards import first_few
from densefield.images.names import is_image, split_name


def pair_files(
    predicted: Path,
    reference: Path,
    *,
    label_file: str | None = None,
    split: Part | None = None,
    only_predicted: bool = False,
    known_splits: Mapping[str, RunSplit] | None = None,
) -> tuple[list[tuple[str, Path, Path]], Dataset]:
    """Return `(case name, predicted file, reference file)` for each case, and the data set of the references.

    `known_splits` are those of the model's own run, by the name of each prediction.
    """
    dataset = open_references(reference, label_file=label_file)
    if not is_one_image(predicted):
        if dataset is None:
            raise _folder_and_file_error(predicted, checked_image(reference))
        faults = subject_faults(dataset)
        if faults and split != "all":
            raise ValueError(f"{reference}: {faults[0]} To score the cases anyway, pass --split all --only-predicted.")
        if known_splits and any(case.images for case in dataset.cases):
            dataset = with_splits(dataset, known_splits)
            if split == "train" and "train" in known_splits.values():
                only_predicted = True  # the others that the data set calls so are those that the run held out
        return _pair_folder(predicted, reference, dataset, split, only_predicted), dataset

    checked_image(predicted)
    if dataset is None:
        checked_image(reference)
    elif any(case.images for case in dataset.cases) or not is_volume(reference):
        # A folder can be the reference of one file only if it holds the slices of one label map.
        raise _folder_and_file_error(reference, predicted)
    return [(split_name(reference)[0], predicted, reference)], Dataset(())


def open_references(source: Path, *, label_file: str | None = None) -> Dataset | None:
    """Open a labelled data set, or a folder of label maps as one with no images. Return None for one label map."""
    dataset = None
    if not is_image(source):
        dataset = find_dataset(source, label_file=label_file, wants_labels=True)
    check_label_file(label_file, dataset, source)
    if dataset is None:
        if is_one_image(source):
            return None
        label_maps = by_case_name(images_in(source))
        return Dataset(tuple(Case(name, images=(), label=path) for name, path in label_maps.items()))
    if not any(case.label for case in dataset.every_case):
        raise FileNotFoundError(f"{source} holds no label maps. They are expected in {dataset.label_home}.")
    return dataset


def is_one_image(path: Path) -> bool:
    """Whether this is a file or a Zarr store, and not a folder of images."""
    return is_image(path) or not path.is_dir()


def unpaired_messages(names: Collection[str], source: Path, other: Path) -> list[str]:
    """Return a list with one message that names the unpaired cases, or an empty list if there are none."""
    if not names:
        return []
    return [f"these cases of {source} have no partner in {other}: {first_few(sorted(names))}"]


def _pair_folder(
    folder: Path, reference: Path, dataset: Dataset, split: Part | None, only_predicted: bool
) -> list[tuple[str, Path, Path]]:
    predictions = predictions_in(folder)
    cases = cases_of(dataset, split, reference, predicted=predictions)
    label_maps = {case.name: case.label for case in cases if case.label}
    case_of_prediction = match_predictions(predictions, label_maps)
    prediction_of_case = {case_name: name for name, case_name in case_of_prediction.items()}
    if only_predicted and prediction_of_case:
        label_maps = {name: label_maps[name] for name in prediction_of_case}

    # A prediction for another case of the data set is just not asked for. Beside a list of cases, any may be such.
    stray_predictions: set[str] = set()
    if reference.suffix.lower() != ".txt":
        labelled_names = [case.name for case in dataset.every_case if case.label]
        in_dataset = match_predictions(predictions, labelled_names)
        stray_predictions = predictions.keys() - {*in_dataset, *prediction_of_case.values()}
    unpredicted_cases = label_maps.keys() - prediction_of_case.keys()
    if stray_predictions or unpredicted_cases:
        raise _unpaired_error(stray_predictions, unpredicted_cases, folder, reference)

    missing = {name: path for name, path in label_maps.items() if not path.exists()}
    raise_faults([f"case {name}: {path} does not exist. Check the path." for name, path in missing.items()])
    return [(name, predictions[prediction_of_case[name]], label_maps[name]) for name in sorted(label_maps)]


def _unpaired_error(
    stray_predictions: Collection[str], unpredicted_cases: Collection[str], folder: Path, reference: Path
) -> ValueError:
    lines = unpaired_messages(stray_predictions, folder, reference)
    lines += unpaired_messages(unpredicted_cases, reference, folder)
    lines.append(ADVICE)
    case_list = list_of_test_cases(reference)
    if case_list:
        lines.append(f"To score only some cases, give a list, such as {case_list}.")
    if not stray_predictions:
        lines.append("To score only the cases that have a prediction, add --only-predicted.")
    return ValueError("\n".join(lines))


def _folder_and_file_error(folder: Path, file: Path) -> ValueError:
    return ValueError(f"{folder} holds cases but {file} is a file. Give two folders or two files.")
