"""A CSV with a row for each case, and a column for each channel, the label map and so on.

It is opened in three steps: `table_rows` reads the rows, `table_columns` finds what each column means, and this module
makes a case of each row. Only the cases' names and the paths go any further, as other cells may identify people.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.dataset_json import read_description
from densefield.datasets.folders import name_clashes
from densefield.datasets.grouping import numbered
from densefield.datasets.layouts.base import DatasetSource, Layout
from densefield.datasets.layouts.table_columns import Columns, find_columns, holds_for_most
from densefield.datasets.layouts.table_rows import Row, cell_text, column_cells, file_in, files_in, read_rows
from densefield.datasets.roles import is_label_like
from densefield.datasets.splits import split_named
from densefield.images.guards import first_few
from densefield.images.names import is_hidden, split_name

_LOOKS_LIKE_PATH = re.compile(r"[^\W\d]\S*[/\\]\w|^[/\\~]\w")

# The parts of an image's path that may name its case, in the order in which they are tried.
_NAME_PARTS = (
    slice(-1, None),  # the file
    slice(-2, -1),  # its folder
    slice(-3, -2),  # the folder above that
    slice(-2, None),  # the folder and the file
    slice(-3, None),  # all three
)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and not path.is_dir()


def _matches(source: DatasetSource) -> bool:
    return is_table(source.path)


def _open(source: DatasetSource) -> Dataset:
    table = source.path
    rows = read_rows(table)
    columns = find_columns(rows, source)
    names = _case_names(rows, columns)
    subjects = _subjects(rows, names, columns)
    cases = []
    test_cases = []
    for number, row in rows.items():
        case = _build_case(names[number], subjects.get(names[number]), row, number, columns, table)
        if _split_of(row, columns) == "test":
            test_cases.append(case)
        else:
            cases.append(case)

    # If a cell lists several files, the headings no longer name the channels.
    channel_names = columns.channels
    if any(len(case.images) != len(columns.channels) for case in cases + test_cases):
        channel_names = ()
    spare_channels = tuple(name for name in channel_names if is_label_like(name))
    if columns.label:
        label_home = f"the column {columns.label}"
    elif spare_channels:
        label_home = f"a column that --label-file names ({first_few(spare_channels)})"
    else:
        label_home = "a column that --label-file names"

    description = read_description(table.parent)
    return Dataset(
        cases=tuple(cases),
        test_cases=tuple(test_cases),
        channel_names=channel_names,
        channel_files="named",
        spare_channels=spare_channels,
        label_names=description.label_names,
        ignore_label=description.ignore_label,
        regions=description.regions,
        faults=tuple(_faults(rows, names, columns, table)),
        split_faults=tuple(_split_faults(rows, columns, table)),
        doubts=tuple(_doubts(rows, columns, table)),
        label_home=label_home,
        reading=columns.describe(),
    )


TABLE = Layout("a table saved as CSV", _matches, _open)


def _case_names(rows: Mapping[int, Row], columns: Columns) -> dict[int, str]:
    if columns.case is None:
        return _names_from_paths(rows, columns)
    names = {}
    for number, row in rows.items():
        name = row[columns.case]
        # A name that is a path is left whole, for `_row_faults` to refuse.
        if not re.search(r"[/\\]|^\.", name):
            name = split_name(name)[0]
        names[number] = name
    return names


def _names_from_paths(rows: Mapping[int, Row], columns: Columns) -> dict[int, str]:
    """Name the cases after their first files, or after as much of those paths as tells them apart."""
    heading = columns.label or columns.mask
    if columns.channels:
        heading = columns.channels[0]
    stems = {}
    for number, row in rows.items():
        first_file = re.split("[;|]", cell_text(row, heading))[0]
        stems[number] = [split_name(part)[0] for part in PureWindowsPath(first_file).parts]

    def names_from(parts: slice) -> dict[int, str]:
        return {number: "_".join(path[parts]) for number, path in stems.items()}

    for parts in _NAME_PARTS:
        names = names_from(parts)
        if len(set(names.values()) - {""}) == len(rows):
            return names
    return names_from(_NAME_PARTS[0])


def _split_of(row: Row, columns: Columns) -> Split:
    return split_named(cell_text(row, columns.split)) or "train"


def _subjects(rows: Mapping[int, Row], names: Mapping[int, str], columns: Columns) -> dict[str, str]:
    """Number the subject of each case that has one. Neither letter case nor spaces and punctuation count."""
    keys = {}
    for number, row in rows.items():
        text = unicodedata.normalize("NFKC", cell_text(row, columns.subject)).casefold()
        if text:
            keys[names[number]] = tuple(re.findall(r"\d+|[^\W\d_]+", text)) or text
    return numbered(keys)


def _build_case(name: str, subject: str | None, row: Row, number: int, columns: Columns, table: Path) -> Case:
    images: list[Path] = []
    for heading in columns.channels:
        files = files_in(cell_text(row, heading), table.parent)
        if not files:
            # An empty cell keeps its place, or the next channel would take it. Reading it fails this case alone.
            files = [table.parent / f"{table.name}, row {number}: the file under {heading}"]
        images += files
    return Case(
        name=name,
        images=tuple(images),
        label=_optional_file(cell_text(row, columns.label), table.parent),
        mask=_optional_file(cell_text(row, columns.mask), table.parent),
        subject=subject,
        is_validation=_split_of(row, columns) == "validation",
    )


def _optional_file(cell: str, folder: Path) -> Path | None:
    if not cell:
        return None
    return file_in(cell, folder)


def _faults(rows: Mapping[int, Row], names: Mapping[int, str], columns: Columns, table: Path) -> Iterator[str]:
    for clash in name_clashes((name, f"row {number}") for number, name in names.items() if name):
        yield f"{table}: {clash}"
    for number, row in rows.items():
        for fault in _row_faults(row, names[number], columns):
            yield f"{table}, row {number}: {fault}"


def _row_faults(row: Row, name: str, columns: Columns) -> Iterator[str]:
    if not name:
        yield f"nothing stands under {columns.case or 'the first column of files'}. Fill it in, or delete the row."
    if is_hidden(name) or re.search(r"[/\\\x00-\x1f]|^\.|\.$", name):
        yield f"the case {name!r} cannot name an output file. Leave out slashes, and dots at either end."
    if columns.split:
        split = row[columns.split]
        if split and not split_named(split):
            yield f"the cell under {columns.split} is no split; expected train, validation or test."


def _doubts(rows: Mapping[int, Row], columns: Columns, table: Path) -> Iterator[str]:
    for heading in columns.unused:
        if holds_for_most(_LOOKS_LIKE_PATH.search, column_cells(rows, heading)):
            yield f"{table}: the column {heading} seems to hold paths, but none leads to an image, so it is not used."


def _split_faults(rows: Mapping[int, Row], columns: Columns, table: Path) -> Iterator[str]:
    """Find empty cells that may not mean train. Of merged cells, only the first keeps its text in a CSV."""
    if not columns.split or not any(split_named(row[columns.split]) == "train" for row in rows.values()):
        return
    unclear_rows = []
    split_above: Split | None = "train"
    for number, row in rows.items():
        if row[columns.split]:
            split_above = split_named(row[columns.split])
        elif split_above != "train":
            unclear_rows.append(str(number))
    if unclear_rows:
        yield (
            f"{table}: these rows have no split, and follow a validation or test case: {first_few(unclear_rows)}. "
            "They may be for training, or the rest of merged cells. Fill in each."
        )
