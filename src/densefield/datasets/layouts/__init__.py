"""Tell from names alone how a data set is laid out, and list its cases."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from densefield.datasets.cases import Dataset
from densefield.datasets.channels import choose_channels
from densefield.datasets.layouts.decathlon import is_decathlon, open_decathlon
from densefield.datasets.layouts.description import read_description
from densefield.datasets.layouts.lists import is_list
from densefield.datasets.layouts.pets import enclosing_pets, open_list, open_pets
from densefield.datasets.layouts.side_by_side import is_side_by_side, open_side_by_side
from densefield.datasets.layouts.subjects import holds_subjects, open_subjects
from densefield.datasets.layouts.table import is_table, open_table, tables_in
from densefield.images.axes import checked_axes

_LAYOUTS = (
    "A data set is a folder with imagesTr/ and labelsTr/; or with images/ and labels/ or masks/; or with a folder "
    "for each subject; or in the Oxford-IIIT Pet layout; or it is a CSV file."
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
    source = Path(source)
    dataset = find_dataset(source, label_file=label_file, axes=axes, must_be_one=True)
    if dataset is None:
        if not source.exists():
            raise FileNotFoundError(f"{source} does not exist. Check the path.")
        tables = f" Is it {tables_in(source)[0]}?" if tables_in(source) else ""
        raise FileNotFoundError(f"{source} is not laid out as a data set. {_LAYOUTS}{tables}")
    return choose_channels(dataset, channels, source)


def find_dataset(
    source: Path, *, label_file: str | None = None, axes: str | None = None, must_be_one: bool = False
) -> Dataset | None:
    """With every channel that it has. None for an image, or a plain folder of them."""
    dataset = _open(source, label_file, must_be_one)
    if label_file and (dataset is None or dataset.channel_files != "named") and source.exists():
        raise ValueError(f"--label-file is for a CSV or a folder for each subject, but {source} is neither.")
    if dataset is None:
        return None
    cases, test_cases = (
        tuple(replace(case, axes=checked_axes(axes)) for case in sorted(part, key=lambda case: case.name))
        for part in (dataset.cases, dataset.test_cases)
    )
    return replace(dataset, cases=cases, test_cases=test_cases)


def _open(source: Path, label_file: str | None, must_be_one: bool) -> Dataset | None:
    if is_table(source):
        return open_table(source, label_file)
    if is_list(source):
        return open_list(source)
    if not source.is_dir():
        return None
    if top := enclosing_pets(source):
        return open_pets(top)
    # nnU-Net leaves a copy of dataset.json beside its predictions, which does not make them a data set.
    if is_decathlon(source, by_list=must_be_one):
        return open_decathlon(source, read_description(source))
    if is_side_by_side(source, by_either=must_be_one):
        return open_side_by_side(source, read_description(source))
    if holds_subjects(source, beside_images=must_be_one or bool(label_file)):
        return open_subjects(source, read_description(source), label_file)
    return None
