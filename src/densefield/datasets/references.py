"""Pair predictions with the true label maps, which may lie in a file, a folder or any data set."""

from collections.abc import Collection
from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import by_case_name, checked_image, images_in, is_volume, predictions_in, raise_faults
from densefield.datasets.layouts import check_label_file, pets, sound_dataset
from densefield.datasets.pairing import ADVICE, match_predictions
from densefield.datasets.splits import Part, cases_of
from densefield.images.guards import first_few
from densefield.images.names import is_image, split_name


def is_one_image(path: Path) -> bool:
    return is_image(path) or not path.is_dir()


def open_references(source: Path, *, label_file: str | None = None) -> Dataset | None:
    """The labelled cases of a data set, or the label maps of a folder as cases. None for one label map."""
    dataset = None if is_image(source) else sound_dataset(source, label_file=label_file)
    check_label_file(label_file, dataset, source)
    if dataset is None:
        if is_one_image(source):
            return None
        return Dataset(tuple(Case(name, (), path) for name, path in by_case_name(images_in(source)).items()))
    if not any(case.label for case in dataset.every_case):
        raise FileNotFoundError(f"{source} holds no label maps. They are expected in {dataset.label_home}.")
    return dataset


def pair_files(
    predicted: Path,
    reference: Path,
    *,
    label_file: str | None = None,
    split: Part | None = None,
    only_predicted: bool = False,
) -> tuple[list[tuple[str, Path, Path]], Dataset]:
    """Return `(case name, predicted file, reference file)` for each case, and the data set of the references."""
    dataset = open_references(reference, label_file=label_file)
    if is_one_image(predicted):
        checked_image(predicted)
        if dataset is None or (not any(case.images for case in dataset.cases) and is_volume(reference)):
            truth = reference if dataset else checked_image(reference)
            return [(split_name(reference)[0], predicted, truth)], Dataset(())
    if dataset is None or is_one_image(predicted):
        many, one = (predicted, checked_image(reference)) if dataset is None else (reference, predicted)
        raise ValueError(f"{many} holds cases but {one} is a file. Give two folders or two files.")

    guesses = predictions_in(predicted)
    truths = {case.name: case.label for case in cases_of(dataset, split, reference, predicted=guesses) if case.label}
    partners = {truth: guess for guess, truth in match_predictions(guesses, truths).items()}
    if only_predicted:
        truths = {name: truths[name] for name in partners} or truths
    # Predictions for the data set's other cases have a partner, and are just not asked for.
    known = match_predictions(guesses, [case.name for case in dataset.every_case if case.label])
    strays = () if reference.suffix.lower() == ".txt" else guesses.keys() - {*known, *partners.values()}
    faults = [
        *without_partner(strays, predicted, reference),
        *without_partner(truths.keys() - partners.keys(), reference, predicted),
    ]
    if faults:
        top = reference.name == pets.TRIMAPS.name and pets.enclosing_pets(reference.parent)
        some = [f"To score only some cases, give a list, such as {top / pets.TEST_LIST}."] if top else []
        some += ["To score only the cases that have a prediction, add --only-predicted."] * (not strays)
        raise ValueError("\n".join([*faults, ADVICE, *some]))
    missing = {name: path for name, path in truths.items() if not path.exists()}
    raise_faults([f"case {name}: {path} does not exist. Check the path." for name, path in missing.items()])
    return [(name, guesses[partners[name]], truths[name]) for name in sorted(truths)], dataset


def without_partner(names: Collection[str], source: Path, other: Path) -> list[str]:
    return [f"these cases of {source} have no partner in {other}: {first_few(sorted(names))}"] if names else []
