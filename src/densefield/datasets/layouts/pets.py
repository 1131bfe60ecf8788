"""The Oxford-IIIT Pet layout: images/, annotations/trimaps/ and lists of cases in annotations/."""

import os
from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import by_case_name, image_files
from densefield.datasets.layouts.lists import read_names
from densefield.images.guards import first_few
from densefield.images.names import split_name

IMAGES, TRIMAPS = Path("images"), Path("annotations/trimaps")
TRAINING_LIST, TEST_LIST = Path("annotations/trainval.txt"), Path("annotations/test.txt")
LABEL_NAMES = {1: "pet", 2: "background", 3: "border"}


def enclosing_pets(folder: Path) -> Path | None:
    """The data set of which `folder` is the top or the annotations."""
    above = Path(os.path.normpath(folder / os.pardir))  # `parent` cannot leave "."
    if _is_pets(folder):
        return folder
    return above if folder.resolve().name == TRIMAPS.parent.name and _is_pets(above) else None


def open_pets(folder: Path) -> Dataset:
    """Nothing may stand in for the lists, since the training and the test cases share their folders."""
    training, test = (
        read_names(path) if path.is_file() else [] for path in (folder / TRAINING_LIST, folder / TEST_LIST)
    )
    dataset = _dataset(folder, training, test, home=f"{folder / TRIMAPS}, for the names in {TRAINING_LIST}")
    if both := sorted(set(training) & set(test)):
        raise ValueError(f"{folder} lists these cases in both {TRAINING_LIST} and {TEST_LIST}: {first_few(both)}.")
    return dataset


def open_list(source: Path) -> Dataset:
    """The cases of one list, in the data set that it lies in."""
    names, folder = read_names(source), enclosing_pets(source.parent)
    if folder is None:
        raise ValueError(
            f"{source} is taken for a list of cases, but lies in no data set with {IMAGES}/ and {TRIMAPS}/. "
            f"Put it in that data set's {TRIMAPS.parent}/, or give image files or their folder instead."
        )
    return _dataset(folder, names, [], home=str(folder / TRIMAPS))


def _is_pets(folder: Path) -> bool:
    # Either part will do: the photos and the annotations are separate downloads, and scoring needs only the second.
    return (folder / TRIMAPS).is_dir() or (folder / TRAINING_LIST).is_file() or (folder / TEST_LIST).is_file()


def _dataset(folder: Path, training: list[str], test: list[str], *, home: str) -> Dataset:
    faults: list[str] = []
    wanted = {*training, *test}
    images, trimaps = (
        by_case_name((path for path in image_files(folder / part) if split_name(path)[0] in wanted), faults)
        for part in (IMAGES, TRIMAPS)
    )

    def case(name: str) -> Case:
        image = images.get(name, folder / IMAGES / f"{name}.jpg")
        return Case(name, (image,), trimaps.get(name, folder / TRIMAPS / f"{name}.png"))

    cases, test_cases = (tuple(map(case, names)) for names in (training, test))
    return Dataset(
        cases, (), dict(LABEL_NAMES), test_cases, classes=tuple(LABEL_NAMES), faults=tuple(faults), label_home=home
    )
