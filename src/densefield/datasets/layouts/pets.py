"""The Oxford-IIIT Pet layout: images/, annotations/trimaps/ and lists of cases in annotations/.

The source is the data set's folder, its annotations/, or a text file in either that names one case a line.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import by_case_name, image_files, read_text
from densefield.datasets.layouts.base import DatasetSource, Layout
from densefield.images.guards import first_few
from densefield.images.names import split_name

_IMAGES = Path("images")
_ANNOTATIONS = Path("annotations")
_TRIMAPS = _ANNOTATIONS / "trimaps"
_TRAINING_LIST = _ANNOTATIONS / "trainval.txt"
_TEST_LIST = _ANNOTATIONS / "test.txt"
_LABEL_NAMES = {1: "pet", 2: "background", 3: "border"}

# A quoted first column, or one that ends at a space, tab, comma or semicolon.
_FIRST_COLUMN = re.compile(r'"([^"]+)"|([^\s,;"]+)')


def _matches(source: DatasetSource) -> bool:
    if source.path.is_dir():
        return _find_root(source.path) is not None
    return source.path.suffix.lower() == ".txt"


def _open(source: DatasetSource) -> Dataset:
    if not source.path.is_dir():
        return _open_list(source.path)
    root = _find_root(source.path)
    assert root is not None  # or the layout would not have matched
    return _open_folder(root)


PETS = Layout("a folder in the Oxford-IIIT Pet layout", _matches, _open)


def list_of_test_cases(folder: Path) -> Path | None:
    """Return where the list of test cases belongs, if `folder` is the trimaps/ of such a data set."""
    if folder.name != _TRIMAPS.name:
        return None
    root = _find_root(folder.parent)
    if root is None:
        return None
    return root / _TEST_LIST


def _find_root(folder: Path) -> Path | None:
    """Return the data set's top folder, if `folder` is that or its annotations/."""
    if _is_root(folder):
        return folder
    parent = Path(os.path.normpath(folder / os.pardir))  # `folder.parent` cannot leave "."
    if folder.resolve().name == _ANNOTATIONS.name and _is_root(parent):
        return parent
    return None


def _is_root(folder: Path) -> bool:
    # The photos and the annotations are separate downloads, and scoring needs only the second.
    return (folder / _TRIMAPS).is_dir() or (folder / _TRAINING_LIST).is_file() or (folder / _TEST_LIST).is_file()


def _open_folder(root: Path) -> Dataset:
    # A missing list gives no cases. Nothing can stand in for it, since training and test cases share their folders.
    training_names: list[str] = []
    test_names: list[str] = []
    if (root / _TRAINING_LIST).is_file():
        training_names = _read_names(root / _TRAINING_LIST)
    if (root / _TEST_LIST).is_file():
        test_names = _read_names(root / _TEST_LIST)
    in_both = sorted(set(training_names) & set(test_names))
    if in_both:
        raise ValueError(f"{root} lists these cases in both {_TRAINING_LIST} and {_TEST_LIST}: {first_few(in_both)}.")
    label_home = f"{root / _TRIMAPS}, for the names in {_TRAINING_LIST}"
    return _build_dataset(root, training_names, test_names, label_home)


def _open_list(path: Path) -> Dataset:
    """Return the cases that one list names, from the data set that it lies in."""
    names = _read_names(path)
    root = _find_root(path.parent)
    if root is None:
        raise ValueError(
            f"{path} is taken for a list of cases, but lies in no data set with {_IMAGES}/ and {_TRIMAPS}/. "
            f"Put it in that data set's {_ANNOTATIONS}/, or give image files or their folder instead."
        )
    return _build_dataset(root, names, [], label_home=str(root / _TRIMAPS))


def _read_names(path: Path) -> list[str]:
    """Return the case names in the first column, in order and each once. Blank lines and `#` comments are skipped."""
    names = []
    for line in read_text(path).splitlines():
        match = _FIRST_COLUMN.search(line)
        if not match:
            continue
        column = match[1] or match[2]
        if not column.startswith("#"):
            file_name = PureWindowsPath(column).name  # which splits at either kind of slash
            names.append(split_name(file_name)[0])
    if not names:
        raise ValueError(f"{path} names no case. Start each line with the name of one image.")
    return list(dict.fromkeys(names))


def _build_dataset(root: Path, training_names: list[str], test_names: list[str], label_home: str) -> Dataset:
    faults: list[str] = []
    names = {*training_names, *test_names}
    images = _files_named(root / _IMAGES, names, faults)
    trimaps = _files_named(root / _TRIMAPS, names, faults)

    def build_case(name: str) -> Case:
        image = images.get(name, root / _IMAGES / f"{name}.jpg")
        trimap = trimaps.get(name, root / _TRIMAPS / f"{name}.png")
        return Case(name, (image,), trimap)

    return Dataset(
        cases=tuple(build_case(name) for name in training_names),
        test_cases=tuple(build_case(name) for name in test_names),
        label_names=dict(_LABEL_NAMES),
        classes=tuple(_LABEL_NAMES),
        faults=tuple(faults),
        label_home=label_home,
    )


def _files_named(folder: Path, names: Collection[str], faults: list[str]) -> dict[str, Path]:
    files = [path for path in image_files(folder) if split_name(path)[0] in names]
    return by_case_name(files, faults)
