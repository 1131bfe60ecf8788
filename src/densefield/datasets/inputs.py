"""Turn the files, folders and lists that a user names into cases to predict or pairs to score."""

from collections.abc import Sequence
from pathlib import Path

from densefield.datasets import pets
from densefield.datasets.cases import Case
from densefield.datasets.folders import by_case_name, checked_image, images_in, list_images, pair_folders
from densefield.datasets.lists import is_list, listed_files, read_names
from densefield.images import split_name


def find_cases(paths: Sequence[Path]) -> list[Case]:
    """Return an unlabelled case for each file, each image directly inside a folder and each line of a list."""
    if not paths:
        raise ValueError("no input was given. Name at least one image file or folder.")
    files: list[Path] = []
    for path in map(Path, paths):
        if is_list(path):
            files += listed_files(read_names(path), pets.folder_of_list(path) / pets.IMAGES, source=path)
        elif path.is_dir():
            _refuse_whole_dataset(path)
            files += images_in(path)
        else:
            files.append(checked_image(path))
    return [Case(name, (path,)) for name, path in by_case_name(files).items()]


def pair_files(predicted: Path, reference: Path) -> list[tuple[str, Path, Path]]:
    """Return `(case name, predicted file, reference file)` for two folders, two files, or a folder and a list."""
    predicted, reference = Path(predicted), Path(reference)
    if is_list(predicted):
        raise ValueError(f"{predicted} is a list, but predictions were expected. Give their folder, then the list.")
    if is_list(reference):
        return _listed_pairs(predicted, reference)
    for path in (predicted, reference):
        if path.is_dir():
            _refuse_whole_dataset(path)
        else:
            checked_image(path)
    if predicted.is_dir() != reference.is_dir():
        folder, file = (predicted, reference) if predicted.is_dir() else (reference, predicted)
        raise ValueError(f"{folder} is a folder but {file} is a file. Give two folders or two files.")
    if predicted.is_dir():
        return _folder_pairs(predicted, reference)
    return [(split_name(reference)[0], predicted, reference)]


def known_classes(reference: Path) -> tuple[tuple[int, ...], int] | None:
    """The label values of a reference and the background among them, where its layout fixes both."""
    return (tuple(pets.LABEL_NAMES), pets.BACKGROUND) if is_list(reference) else None


def _folder_pairs(predicted: Path, reference: Path) -> list[tuple[str, Path, Path]]:
    try:
        return pair_folders(predicted, reference)
    except ValueError as error:
        if reference.name == pets.TRIMAPS.name and (top := pets.enclosing_pets(reference.parent)):
            advice = f"To score only some cases, give a list in place of the folder, such as {top / pets.TEST_LIST}."
            raise ValueError(f"{error}\n{advice}") from error
        raise


def _listed_pairs(predicted: Path, source: Path) -> list[tuple[str, Path, Path]]:
    names = sorted(read_names(source))
    references = listed_files(names, pets.folder_of_list(source) / pets.TRIMAPS, source=source)
    if not predicted.is_dir():
        checked_image(predicted)
        raise ValueError(f"{predicted} is a file but {source} is a list. Give the folder of predictions.")
    return list(zip(names, listed_files(names, predicted, source=source), references, strict=True))


def _refuse_whole_dataset(folder: Path) -> None:
    if (top := pets.enclosing_pets(folder)) and not list_images(folder):
        raise ValueError(
            f"{folder} belongs to a data set whose training and test cases share their folders. "
            f"Name a list of cases instead, such as {top / pets.TEST_LIST}."
        )
