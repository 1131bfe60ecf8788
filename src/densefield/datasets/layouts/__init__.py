"""Tell how a data set is laid out, and list its cases.

To add a layout, write a module in this package that defines a `Layout`, and add that to `LAYOUTS`.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from densefield.datasets.cases import Dataset
from densefield.datasets.channels import choose_channels
from densefield.datasets.folders import entries, raise_faults
from densefield.datasets.grouping import checked_subject, with_subjects
from densefield.datasets.layouts.base import DatasetSource, Layout
from densefield.datasets.layouts.decathlon import DECATHLON
from densefield.datasets.layouts.paired_folders import PAIRED_FOLDERS
from densefield.datasets.layouts.paired_names import DESCRIPTION, pair_by_name
from densefield.datasets.layouts.pets import PETS
from densefield.datasets.layouts.subjects import SUBJECTS
from densefield.datasets.layouts.table import TABLE, is_table
from densefield.images.axes import checked_axes
from densefield.images.guards import check_exists
from densefield.images.voxel_size import checked_voxel_size

# The first that matches is used. SUBJECTS stays last, since it matches almost any folder that has subfolders.
LAYOUTS = [TABLE, PETS, DECATHLON, PAIRED_FOLDERS, SUBJECTS]
# These two go by usual names alone, so the general rule is tried where they find no label map for any scan.
_GUESSED = (PAIRED_FOLDERS, SUBJECTS)


def open_dataset(
    source: str | Path,
    *,
    label_file: str | None = None,
    channels: Sequence[str] | None = None,
    axes: str | None = None,
    voxel_size: Sequence[float] | None = None,
    subject: str | None = None,
) -> Dataset:
    """List the cases, sorted by name.

    Args:
        label_file: The name of the label map in each subject's folder, or its column in a CSV.
        channels: The names of the channels to use, in order.
        axes: The order of the axes, for arrays that do not name theirs.
        voxel_size: In millimetres, for files that state none.
        subject: A CSV's column of subjects, a regular expression that finds them in the names, or "none".
    """
    source = Path(source)
    axes = checked_axes(axes)
    voxel_size = checked_voxel_size(voxel_size)
    check_exists(source)
    dataset = _open_first_match(DatasetSource(source, label_file, checked_subject(subject)))
    if dataset is None:
        raise _unknown_layout_error(source)
    check_label_file(label_file, dataset, source)
    dataset = dataset.with_each(lambda case: replace(case, axes=axes, voxel_size=voxel_size))
    return with_subjects(choose_channels(dataset, channels, source), subject)


def find_dataset(
    source: Path, *, label_file: str | None = None, wants_labels: bool = False, pairs_by_name: bool = True
) -> Dataset | None:
    """Open a data set with all its channels, raise its faults and warn of its doubts.

    Returns None for an image, or for a plain folder of images. Only a table's column gives its cases subjects.
    """
    dataset = _open_first_match(
        DatasetSource(source, label_file, must_be_dataset=False, wants_labels=wants_labels, pairs_by_name=pairs_by_name)
    )
    if dataset:
        raise_faults(dataset.faults)
        for doubt in dataset.doubts:
            warnings.warn(doubt, stacklevel=2)
    return dataset


def check_label_file(label_file: str | None, dataset: Dataset | None, source: Path) -> None:
    """Refuse `label_file` for a source that has no named files or columns to choose from."""
    has_a_choice = dataset is not None and (dataset.channel_files == "named" or dataset.takes_label_file)
    if label_file and source.exists() and not has_a_choice:
        raise ValueError(f"--label-file chooses among kinds of label map or a CSV's columns, but {source} has none.")


def has_fixed_layout(folder: Path) -> bool:
    """Whether this is a data set by the names of its subfolders, and so cannot be one subject's folder."""
    source = DatasetSource(folder)
    return any(layout.matches(source) for layout in LAYOUTS if layout is not SUBJECTS)


def _open_first_match(source: DatasetSource) -> Dataset | None:
    layout = next((layout for layout in LAYOUTS if layout.matches(source)), None)
    if layout is None or layout in _GUESSED:
        dataset = _open_guess(source, layout)
    else:
        dataset = layout.open(source)
    if dataset is None:
        return None
    cases = sorted(dataset.cases, key=lambda case: case.name)
    test_cases = sorted(dataset.test_cases, key=lambda case: case.name)
    return replace(dataset, cases=tuple(cases), test_cases=tuple(test_cases))


def _open_guess(source: DatasetSource, layout: Layout | None) -> Dataset | None:
    """Open a layout that goes by usual names or, if that finds no label maps, pair the files by the general rule."""
    if layout is None:
        return pair_by_name(source)
    try:
        guess = layout.open(source)
    except ValueError as error:
        return _pair_after_error(source, error)
    can_choose_labels = layout is SUBJECTS or not source.label_file
    if guess.has_pairs and can_choose_labels:
        return guess

    # What is unclear about a subject's several files, their own layout asks about.
    has_channels = any(len(case.images) > 1 for case in guess.every_case)
    try:
        dataset = pair_by_name(source)
    except ValueError:
        if has_channels or not source.wants_labels:
            return guess
        raise
    if dataset is None:
        return guess
    if layout is SUBJECTS:
        is_better = dataset.has_pairs or not has_channels or len(dataset.every_case) > len(guess.every_case)
    else:  # whose images/ must not give way to some other folder
        scans = {path for case in guess.every_case for path in case.images}
        is_better = not scans or any({path, path.parent} & scans for path in dataset.files)
    if is_better:
        return dataset
    return guess


def _pair_after_error(source: DatasetSource, error: ValueError) -> Dataset:
    try:
        dataset = pair_by_name(source)
    except ValueError:
        if not source.label_file:  # for which the first error lists every file
            raise
        dataset = None
    if dataset is None:
        raise error
    return dataset


def _unknown_layout_error(source: Path) -> FileNotFoundError:
    descriptions = "; or ".join(layout.description for layout in LAYOUTS)
    message = f"{source} is not laid out as a data set. A data set is {descriptions}; or {DESCRIPTION}."
    tables = [path for path in entries(source) if is_table(path)]
    if tables:
        message += f" Is it {tables[0]}?"
    return FileNotFoundError(message)
