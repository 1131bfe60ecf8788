"""Tell from names alone how a data set is laid out, and list its cases."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from densefield.datasets.cases import Dataset
from densefield.datasets.channels import choose_channels
from densefield.datasets.folders import entries, image_files, raise_faults
from densefield.datasets.layouts.dataset_json import read_description
from densefield.datasets.layouts.decathlon import is_decathlon, open_decathlon
from densefield.datasets.layouts.lists import is_list
from densefield.datasets.layouts.pets import enclosing_pets, open_list, open_pets
from densefield.datasets.layouts.side_by_side import is_side_by_side, open_side_by_side
from densefield.datasets.layouts.subjects import holds_subjects, open_subjects
from densefield.datasets.layouts.table import is_table, open_table
from densefield.images.axes import checked_axes
from densefield.images.guards import check_exists

_LAYOUTS = (
    "A data set is a folder with imagesTr/ and labelsTr/; or with images/ and labels/ or masks/; or with a folder "
    "for each subject; or in the Oxford-IIIT Pet layout; or it is a table saved as CSV."
)


def open_dataset(
    source: str | Path, *, label_file: str | None = None, channels: Sequence[str] | None = None, axes: str | None = None
) -> Dataset:
    """List the cases, sorted by name, without reading any image.

    Args:
        label_file: The name of the label map in each subject's folder, or its column in a CSV.
        channels: The names of the channels to use, in order.
        axes: For arrays that do not name theirs.
    """
    source, axes = Path(source), checked_axes(axes)
    check_exists(source)
    if (dataset := _find(source, label_file, must_be_one=True)) is None:
        tables = [f" Is it {path}?" for path in entries(source) if is_table(path)]
        raise FileNotFoundError(f"{source} is not laid out as a data set. {_LAYOUTS}{''.join(tables[:1])}")
    check_label_file(label_file, dataset, source)
    return choose_channels(dataset.with_each(lambda case: replace(case, axes=axes)), channels, source)


def sound_dataset(source: Path, *, label_file: str | None = None) -> Dataset | None:
    """With every channel that it has, and its faults raised. None for an image, or a plain folder of them."""
    if dataset := _find(source, label_file, must_be_one=False):
        raise_faults(dataset.faults)
        for doubt in dataset.doubts:
            warnings.warn(doubt, stacklevel=2)
    return dataset


def check_label_file(label_file: str | None, dataset: Dataset | None, source: Path) -> None:
    if label_file and source.exists() and not (dataset and dataset.channel_files == "named"):
        raise ValueError(f"--label-file is for a CSV or a folder for each subject, but {source} is neither.")


def has_fixed_layout(folder: Path) -> bool:
    """Whether this is a data set by the names of its subfolders."""
    return bool(enclosing_pets(folder)) or is_decathlon(folder) or is_side_by_side(folder)


def _find(source: Path, label_file: str | None, *, must_be_one: bool) -> Dataset | None:
    """Unless it `must_be_one`, a folder with images of its own is a plain one, whatever lies beside them."""
    if is_table(source):
        return _sorted(open_table(source, label_file))
    if is_list(source):
        return _sorted(open_list(source))
    if not source.is_dir():
        return None
    if top := enclosing_pets(source):
        return _sorted(open_pets(top))
    may_be_fixed = must_be_one or not image_files(source)
    if may_be_fixed and is_decathlon(source):
        dataset = _with_names_apart(open_decathlon(source, read_description(source)))
    elif may_be_fixed and is_side_by_side(source):
        dataset = _with_names_apart(open_side_by_side(source, read_description(source)))
    elif holds_subjects(source, beside_images=must_be_one or bool(label_file)):
        dataset = open_subjects(source, read_description(source), label_file)
    else:
        return None
    return _sorted(replace(dataset, folder=source))


def _with_names_apart(dataset: Dataset) -> Dataset:
    """Splits that each count from 1 would have a prediction scored against another split's label map."""
    names = Counter(name for _, name in {(split, case.name) for split, case in dataset.by_split})
    if max(names.values(), default=0) < 2:
        return dataset
    splits = {id(case): split for split, case in dataset.by_split}
    return dataset.with_each(lambda case: replace(case, name=f"{splits[id(case)]}_{case.name}"))


def _sorted(dataset: Dataset) -> Dataset:
    cases, tests = (tuple(sorted(part, key=lambda case: case.name)) for part in (dataset.cases, dataset.test_cases))
    return replace(dataset, cases=cases, test_cases=tests)
