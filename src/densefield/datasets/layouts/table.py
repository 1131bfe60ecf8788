"""A CSV with a row for each case, and a column for each channel, the label map and so on."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.folders import name_clashes
from densefield.datasets.layouts.cells import file_in, files_in, names_image
from densefield.datasets.layouts.columns import Columns, find_columns, is_known_heading
from densefield.datasets.layouts.dataset_json import read_description
from densefield.datasets.layouts.sheets import Row, read_sheet
from densefield.datasets.roles import is_label_like
from densefield.datasets.splits import split_named
from densefield.images.guards import first_few
from densefield.images.names import is_hidden, split_name

_EMPTY = ("", "na", "n/a", "nan", "none", "-")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and not path.is_dir()


def open_table(path: Path, label_file: str | None) -> Dataset:
    rows = read_sheet(path, names_file=lambda cell: names_image(cell, path.parent), is_heading=is_known_heading)
    headings = next(iter(rows.values()))
    cells = {name: [cell for row in rows.values() if (cell := _filled(row, name))] for name in headings}
    columns = find_columns(cells, label_file, path)
    names = _case_names(rows, columns)
    splits = {number: split_named(row.get(columns.split or "", "")) or "train" for number, row in rows.items()}
    cases = {number: _case(names[number], row, splits[number], columns, path, number) for number, row in rows.items()}
    clashes = name_clashes((name, f"row {number}") for number, name in names.items() if name)
    faults = [
        *(f"{path}: {clash}" for clash in clashes),
        *(f"{path}, row {n}: {fault}" for n, row in rows.items() for fault in _row_faults(row, names[n], columns)),
        *(f"{path}: {fault}" for fault in _parted_subjects(cases, splits)),
    ]
    channels = columns.channels if all(len(case.images) == len(columns.channels) for case in cases.values()) else ()
    spare = tuple(filter(is_label_like, channels))
    described = read_description(path.parent)
    others = f" ({first_few(spare)})" * bool(spare)
    return Dataset(
        cases=tuple(case for number, case in cases.items() if splits[number] != "test"),
        test_cases=tuple(case for number, case in cases.items() if splits[number] == "test"),
        channel_names=channels,
        channel_files="named",
        label_names=described.label_names,
        spare_channels=spare,
        ignore_label=described.ignore_label,
        faults=tuple(faults),
        doubts=tuple(f"{path}: {doubt}" for doubt in _doubts(rows, columns)),
        label_home=f"the column {columns.label}" if columns.label else f"a column that --label-file names{others}",
        reading=str(columns),
    )


def _filled(row: Row, heading: str | None) -> str:
    cell = row[heading] if heading else ""
    return "" if cell.lower() in _EMPTY else cell


def _case(name: str, row: Row, split: Split, columns: Columns, table: Path, number: int) -> Case:
    images: list[Path] = []
    for heading in columns.channels:
        # An empty cell keeps its place, or the next channel would take it. Reading it fails this case alone.
        absent = table.parent / f"{table.name}, row {number}: the file under {heading}"
        images += files_in(_filled(row, heading), table.parent) or [absent]
    cells = (_filled(row, heading) for heading in (columns.label, columns.mask))
    label, mask = (file_in(cell, table.parent) if cell else None for cell in cells)
    subject = _filled(row, columns.subject).casefold() or None
    return Case(name, tuple(images), label, mask, subject, split == "validation")


def _case_names(rows: Mapping[int, Row], columns: Columns) -> dict[int, str]:
    """With no column for them, they are the images' names, or as much of their paths as tells them apart."""
    if heading := columns.case:
        return {
            n: row[heading] if re.search(r"[/\\]|^\.", row[heading]) else split_name(row[heading])[0]
            for n, row in rows.items()
        }
    first = next(iter(columns.channels), columns.label or columns.mask)
    paths = {number: PureWindowsPath(re.split("[;|]", _filled(row, first))[0]).parts for number, row in rows.items()}
    choices = [
        {number: "_".join(split_name(part)[0] for part in parts[kept]) for number, parts in paths.items()}
        for kept in (slice(-1, None), slice(-2, -1), slice(-3, -2), slice(-2, None), slice(-3, None))
    ]
    return next((names for names in choices if len(set(names.values()) - {""}) == len(rows)), choices[0])


def _row_faults(row: Row, name: str, columns: Columns) -> Iterator[str]:
    if not name:
        yield f"nothing stands under {columns.case or 'the first column of files'}. Fill it in, or delete the row."
    if columns.subject and not _filled(row, columns.subject):
        yield f"nothing stands under {columns.subject}. Fill it in, so that the subject's cases stay together."
    if is_hidden(name) or re.search(r"[/\\\x00-\x1f]|^\.|\.$", name):
        yield f"the case {name!r} cannot name an output file. Leave out slashes, and dots at either end."
    if columns.split and (split := row[columns.split]) and not split_named(split):
        yield f"the split is {split!r}; expected train, validation or test."


def _parted_subjects(cases: Mapping[int, Case], splits: Mapping[int, Split]) -> Iterator[str]:
    found: dict[str | None, dict[Split, int]] = defaultdict(dict)
    for number, case in cases.items():
        found[case.subject].setdefault(splits[number], number)
    for subject, rows in found.items():
        if subject and len(rows) > 1:
            places = " and ".join(f"{split} (row {number})" for split, number in rows.items())
            yield f"subject {subject} is in {places}, which flatters the scores. Give it one split."


def _doubts(rows: Mapping[int, Row], columns: Columns) -> Iterator[str]:
    for heading in columns.doubtful:
        yield f"the column {heading} seems to hold paths, but none leads to an image, so it is not used."
    splits = {str(number): row[columns.split] for number, row in rows.items()} if columns.split else {}
    # Merged cells are saved so: only the first of them keeps its text.
    blank = [number for number, split in splits.items() if not split]
    if blank and "train" in map(split_named, splits.values()):
        yield f"these rows have no split, and so are trained on: {first_few(blank)}."
