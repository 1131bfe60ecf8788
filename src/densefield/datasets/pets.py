"""The Oxford-IIIT Pet layout: images/, annotations/trimaps/ and lists of cases in annotations/."""

import os
from pathlib import Path

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.lists import listed_files, read_names

IMAGES, TRIMAPS = Path("images"), Path("annotations/trimaps")
TRAINING_LIST, TEST_LIST = Path("annotations/trainval.txt"), Path("annotations/test.txt")
LABEL_NAMES = {1: "pet", 2: "background", 3: "border"}
BACKGROUND = 2


def is_pets(folder: Path) -> bool:
    # Either part will do: the photos and the annotations are separate downloads, and scoring needs only the second.
    return (folder / TRIMAPS).is_dir() or (folder / TRAINING_LIST).is_file() or (folder / TEST_LIST).is_file()


def open_pets(folder: Path) -> Dataset:
    """The cases of trainval.txt. Nothing else may stand in for it, since the folders hold the test cases too."""
    source = folder / TRAINING_LIST
    if not source.is_file():
        raise FileNotFoundError(
            f"{folder} has the Oxford-IIIT Pet layout but no {TRAINING_LIST}. "
            "Restore that file, or write it with the name of one training image on each line."
        )
    names = sorted(read_names(source))
    images, trimaps = (listed_files(names, folder / part, source=source) for part in (IMAGES, TRIMAPS))
    cases = (Case(name, (image,), trimap) for name, image, trimap in zip(names, images, trimaps, strict=True))
    return Dataset(tuple(cases), (), dict(LABEL_NAMES))


def folder_of_list(source: Path) -> Path:
    """The data set that a list belongs to."""
    if folder := enclosing_pets(source.parent):
        return folder
    raise ValueError(
        f"{source} is taken for a list of cases, but lies in no data set with {IMAGES}/ and {TRIMAPS}/. "
        f"Put it in that data set's {TRIMAPS.parent}/, or give image files or their folder instead."
    )


def enclosing_pets(folder: Path) -> Path | None:
    """The data set of which `folder` is the top or the annotations."""
    above = Path(os.path.normpath(folder / os.pardir))  # `parent` cannot leave "."
    if is_pets(folder):
        return folder
    return above if folder.resolve().name == TRIMAPS.parent.name and is_pets(above) else None
