"""A CSV with a row for each case, and a column for each channel, the label map and so on.

It is opened in three steps: read the rows however a spreadsheet saved them, find what each column means, and make a
case of each row.
"""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path, PureWindowsPath

from densefield.datasets.cases import Case, Dataset, Split
from densefield.datasets.dataset_json import read_description
from densefield.datasets.folders import is_other_format, is_volume, name_clashes, read_text
from densefield.datasets.layouts.base import DatasetSource, Layout
from densefield.datasets.roles import choose_label, is_brain_mask, is_label_like, is_label_map
from densefield.datasets.splits import split_named
from densefield.images.formats.dicom import is_dicom
from densefield.images.guards import first_few
from densefield.images.names import is_hidden, is_image, split_name

_SEPARATORS = ",;\t"
_EMPTY_CELLS = ("", "na", "n/a", "nan", "none", "-")
_LOOKS_LIKE_PATH = re.compile(r"[^\W\d]\S*[/\\]\w|^[/\\~]\w")

# These patterns are matched against a heading's letters and digits alone. In each tuple the strongest comes first.
_ID = "((anon|anonymous|pseudo)?(u?id|name|no|nr|num|number|code|key)|anon|hash|pseudonym)"
_CASE_HEADINGS = (f"cases?{_ID}?", "name|id", f"(scan|image|sample){_ID}|filename")
_SUBJECT_HEADINGS = (f"(subject|patient|participant)s?{_ID}?", f"(subj?|pat|pt|p|specimen|animal|mouse|donor){_ID}?")
_SPLIT_HEADINGS = (".*splits?|splitname", "set|subset|partition")
_LABEL_HEADING = "labels?(map)?(path|file|name)*"
_MASK_HEADING = "masks?(path|file|name)*"
_FILE_HEADING = "(image|seg|gt|channel)s?(path|file)*"
_KNOWN_HEADINGS = (*_CASE_HEADINGS, *_SUBJECT_HEADINGS, *_SPLIT_HEADINGS, _LABEL_HEADING, _MASK_HEADING, _FILE_HEADING)

# The parts of an image's path that may name its case, in the order in which they are tried.
_NAME_PARTS = (
    slice(-1, None),  # the file
    slice(-2, -1),  # its folder
    slice(-3, -2),  # the folder above that
    slice(-2, None),  # the folder and the file
    slice(-3, None),  # all three
)

# The cells of a row, by their heading in lower case. Rows are keyed by their number in a spreadsheet.
_Row = dict[str, str]


@dataclass(frozen=True)
class _Columns:
    """The heading of the column that has each meaning."""

    channels: tuple[str, ...]
    label: str | None
    mask: str | None
    case: str | None
    subject: str | None
    split: str | None
    unused: tuple[str, ...]

    def describe(self) -> str:
        meanings = {"label maps": self.label, "brain masks": self.mask, "subjects": self.subject, "splits": self.split}
        parts = [f"{meaning} from {heading}" for meaning, heading in meanings.items() if heading]
        if self.unused:
            parts.append(f"not used: {', '.join(self.unused)}")
        return "; ".join(parts)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and not path.is_dir()


def _matches(source: DatasetSource) -> bool:
    return is_table(source.path)


def _open(source: DatasetSource) -> Dataset:
    table = source.path
    rows = _read_rows(table)
    columns = _find_columns(rows, source.label_file, table)
    names = _case_names(rows, columns)
    cases = []
    test_cases = []
    for number, row in rows.items():
        case = _build_case(names[number], row, number, columns, table)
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
        faults=tuple(_faults(rows, names, columns, table)),
        doubts=tuple(_doubts(rows, columns, table)),
        label_home=label_home,
        reading=columns.describe(),
    )


TABLE = Layout("a table saved as CSV", _matches, _open)


# Reading the rows


def _read_rows(table: Path) -> dict[int, _Row]:
    """Return the rows below the header, under whichever separator gives the best header."""
    folder = table.parent
    text = read_text(table)
    lines_by_separator = {separator: _split_lines(text, separator, table) for separator in _SEPARATORS}
    header_number, separator = _find_header(lines_by_separator, folder)
    lines = lines_by_separator[separator]
    header = lines.get(header_number, [])

    body = {}
    for number, cells in lines.items():
        # The header occurs again where two tables were joined.
        if number <= header_number or cells == header:
            continue
        is_comment = cells[0].startswith("#") and not any(_names_image(cell, folder) for cell in cells)
        if not is_comment:
            body[number] = cells
    if not header or not body:
        raise ValueError(
            f"{table} has no header with image files below it. Start it like this, with paths relative to its folder:\n"
            "  case,image,label\n  a,scans/a.nii.gz,labels/a.nii.gz"
        )

    headings = [" ".join(heading.casefold().split()) for heading in header]
    for heading in headings:
        if heading and headings.count(heading) > 1:
            raise ValueError(f"{table} has two columns headed {heading}. Rename or delete one.")
    return {number: _cells_by_heading(cells, headings, number, table) for number, cells in body.items()}


def _split_lines(text: str, separator: str, table: Path) -> dict[int, list[str]]:
    """Return the cells of each line that is not blank, by the line's number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    lines = {}
    try:
        for number, line in enumerate(reader, start=1):
            cells = [cell.strip() for cell in line]
            if any(cells):
                lines[number] = cells
    except csv.Error as error:
        raise ValueError(f"{table} is not a valid CSV file ({error}). Save it again as CSV.") from error
    return lines


def _find_header(lines_by_separator: Mapping[str, Mapping[int, list[str]]], folder: Path) -> tuple[int, str]:
    """Return the header's line number, or 0 if there is none, and the separator.

    Of the lines above the first file, under any separator, the header has the most known headings, then the most cells.
    """
    candidates = []
    for separator, lines in lines_by_separator.items():
        may_be_title = True
        for number, cells in lines.items():
            filled_cells = [cell for cell in cells if cell]
            if any(_names_image(cell, folder) for cell in filled_cells):
                # A title at the very top may end in a file's name.
                if may_be_title and len(filled_cells) == 1:
                    continue
                break
            may_be_title = False
            known_headings = [cell for cell in filled_cells if _first_match([cell.casefold()], _KNOWN_HEADINGS)]
            candidates.append((len(known_headings), len(filled_cells), number, separator))
    if not candidates:
        return 0, ","
    _, _, number, separator = max(candidates)
    return number, separator


def _cells_by_heading(cells: Sequence[str], headings: Sequence[str], number: int, table: Path) -> _Row:
    row = {}
    for heading, cell in zip_longest(headings, cells, fillvalue=""):
        if heading:
            row[heading] = cell
        elif _names_image(cell, table.parent):
            raise ValueError(
                f"{table}, row {number}: {cell} has no heading above it. Give its column one, "
                "or put double quotes around a name that holds the separator."
            )
    return row


def _cell(row: _Row, heading: str | None) -> str:
    """Return a cell's text, or "" if there is no such column or the cell only says that it is empty."""
    if heading is None or row[heading].lower() in _EMPTY_CELLS:
        return ""
    return row[heading]


def _filled_cells(rows: Mapping[int, _Row], heading: str) -> list[str]:
    cells = [_cell(row, heading) for row in rows.values()]
    return [cell for cell in cells if cell]


# The files that cells name


def _file_in(cell: str, folder: Path) -> Path:
    # Tables made on Windows have backslashes.
    text = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111 (Path's raises on an unknown ~name)
    # Files copied from macOS have their accents apart from their letters.
    for spelling in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)):
        if os.path.lexists(folder / spelling):
            return folder / spelling
    return folder / text


def _files_in(cell: str, folder: Path) -> list[Path]:
    """Return the files of a cell, which may list several channels between semicolons or bars."""
    parts = [cell]
    if not os.path.lexists(_file_in(cell, folder)):
        parts = re.split(r"\s*[;|]\s*", cell)
    return [_file_in(part, folder) for part in parts if part]


def _names_image(cell: str, folder: Path) -> bool:
    name = Path(PureWindowsPath(cell).name)
    if is_image(name) or is_other_format(name):
        return True
    has_slash = "/" in cell or "\\" in cell
    return has_slash and _is_scan(_file_in(cell, folder))


def _is_scan(path: Path) -> bool:
    """Whether a path with no image suffix is a DICOM file or a folder of slices."""
    if not os.path.lexists(path):
        return False
    if path.is_dir():
        return is_volume(path)
    return is_dicom(path)


# What the columns mean


def _find_columns(rows: Mapping[int, _Row], label_file: str | None, table: Path) -> _Columns:
    headings = list(rows[min(rows)])
    cells = {heading: _filled_cells(rows, heading) for heading in headings}
    file_headings = _find_file_columns(cells, table)
    other_headings = [heading for heading in headings if cells[heading] and heading not in file_headings]
    label, mask = _find_label_and_mask(file_headings, label_file, table)
    case = _first_match(other_headings, _CASE_HEADINGS)
    subject = _first_match(other_headings, _SUBJECT_HEADINGS)
    split = _find_split_column(other_headings, cells, table)
    return _Columns(
        channels=tuple(heading for heading in file_headings if heading not in (label, mask)),
        label=label,
        mask=mask,
        case=case,
        subject=subject,
        split=split,
        unused=tuple(heading for heading in other_headings if heading not in (case, subject, split)),
    )


def _find_file_columns(cells: Mapping[str, Sequence[str]], table: Path) -> list[str]:
    headings = [heading for heading, column in cells.items() if _holds_files(heading, column, table.parent)]
    if not headings:
        raise ValueError(
            f"{table} has no column of image files. Give each case's path, relative to the table's folder."
        )
    # Beside a column of paths, one of bare file names only names the cases.
    case_heading = _first_match(headings, _CASE_HEADINGS)
    image_headings = [heading for heading in headings if not is_label_like(heading)]
    if case_heading and len(image_headings) > 1 and not _file_in(cells[case_heading][0], table.parent).exists():
        headings.remove(case_heading)
    return headings


def _holds_files(heading: str, column: Sequence[str], folder: Path) -> bool:
    if any(_names_image(cell, folder) for cell in column):
        return True
    # A case's or a subject's name is often that of its folder too.
    if not column or _first_match([heading], (*_CASE_HEADINGS, *_SUBJECT_HEADINGS)):
        return False
    return all(_is_scan(_file_in(cell, folder)) for cell in column)


def _find_label_and_mask(headings: Sequence[str], label_file: str | None, table: Path) -> tuple[str | None, str | None]:
    """Return the columns of the label maps and of the brain masks.

    A column headed just "mask" is the brain mask beside another label map, and otherwise the label map.
    """
    plain_mask = _first_match(headings, [_MASK_HEADING])
    label_headings = [heading for heading in headings if is_label_map(heading) and heading != plain_mask]
    if label_file:
        label = choose_label(headings, label_file, table)
    elif not label_headings:
        label = plain_mask
    elif len(label_headings) == 1:
        label = label_headings[0]
    else:
        label = _first_match(label_headings, [_LABEL_HEADING])

    brain_masks = [heading for heading in headings if is_brain_mask(heading)]
    for mask in (*brain_masks, plain_mask):
        if mask != label:
            return label, mask
    return label, None


def _find_split_column(headings: Sequence[str], cells: Mapping[str, Sequence[str]], table: Path) -> str | None:
    # Whatever its heading, a column that says train and test must not be passed over.
    with_splits = [heading for heading in headings if _holds_for_most(split_named, cells[heading])]
    if not with_splits:
        return _first_match(headings, _SPLIT_HEADINGS)
    if len(with_splits) == 1:
        return with_splits[0]
    heading = _first_match(with_splits, ["split"])
    if heading is None:
        raise ValueError(
            f"{table} has splits in the columns {' and '.join(with_splits)}. Head the one to use with split."
        )
    return heading


def _first_match(headings: Sequence[str], patterns: Sequence[str]) -> str | None:
    """Return the heading that matches the earliest pattern, ignoring spaces and punctuation."""
    for pattern in patterns:
        for heading in headings:
            if re.fullmatch(pattern, re.sub(r"[\W_]", "", heading)):
                return heading
    return None


def _holds_for_most(test: Callable[[str], object], column: Sequence[str]) -> bool:
    passing = [cell for cell in column if test(cell)]
    return 2 * len(passing) > len(column)


# From rows to cases


def _case_names(rows: Mapping[int, _Row], columns: _Columns) -> dict[int, str]:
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


def _names_from_paths(rows: Mapping[int, _Row], columns: _Columns) -> dict[int, str]:
    """Name the cases after their first files, or after as much of those paths as tells them apart."""
    heading = columns.label or columns.mask
    if columns.channels:
        heading = columns.channels[0]
    stems = {}
    for number, row in rows.items():
        first_file = re.split("[;|]", _cell(row, heading))[0]
        stems[number] = [split_name(part)[0] for part in PureWindowsPath(first_file).parts]

    def names_from(parts: slice) -> dict[int, str]:
        return {number: "_".join(path[parts]) for number, path in stems.items()}

    for parts in _NAME_PARTS:
        names = names_from(parts)
        if len(set(names.values()) - {""}) == len(rows):
            return names
    return names_from(_NAME_PARTS[0])


def _split_of(row: _Row, columns: _Columns) -> Split:
    return split_named(_cell(row, columns.split)) or "train"


def _subject_of(row: _Row, columns: _Columns) -> str | None:
    return _cell(row, columns.subject).casefold() or None


def _build_case(name: str, row: _Row, number: int, columns: _Columns, table: Path) -> Case:
    images: list[Path] = []
    for heading in columns.channels:
        files = _files_in(_cell(row, heading), table.parent)
        if not files:
            # An empty cell keeps its place, or the next channel would take it. Reading it fails this case alone.
            files = [table.parent / f"{table.name}, row {number}: the file under {heading}"]
        images += files
    return Case(
        name=name,
        images=tuple(images),
        label=_optional_file(_cell(row, columns.label), table.parent),
        mask=_optional_file(_cell(row, columns.mask), table.parent),
        subject=_subject_of(row, columns),
        is_validation=_split_of(row, columns) == "validation",
    )


def _optional_file(cell: str, folder: Path) -> Path | None:
    if not cell:
        return None
    return _file_in(cell, folder)


def _faults(rows: Mapping[int, _Row], names: Mapping[int, str], columns: _Columns, table: Path) -> Iterator[str]:
    for clash in name_clashes((name, f"row {number}") for number, name in names.items() if name):
        yield f"{table}: {clash}"
    for number, row in rows.items():
        for fault in _row_faults(row, names[number], columns):
            yield f"{table}, row {number}: {fault}"

    first_rows: dict[str, dict[Split, int]] = defaultdict(dict)  # of each subject in each split
    for number, row in rows.items():
        subject = _subject_of(row, columns)
        if subject:
            first_rows[subject].setdefault(_split_of(row, columns), number)
    for subject, numbers in first_rows.items():
        if len(numbers) > 1:
            places = " and ".join(f"{split} (row {number})" for split, number in numbers.items())
            yield f"{table}: subject {subject} is in {places}, which flatters the scores. Give it one split."


def _row_faults(row: _Row, name: str, columns: _Columns) -> Iterator[str]:
    if not name:
        yield f"nothing stands under {columns.case or 'the first column of files'}. Fill it in, or delete the row."
    if columns.subject and not _cell(row, columns.subject):
        yield f"nothing stands under {columns.subject}. Fill it in, so that the subject's cases stay together."
    if is_hidden(name) or re.search(r"[/\\\x00-\x1f]|^\.|\.$", name):
        yield f"the case {name!r} cannot name an output file. Leave out slashes, and dots at either end."
    if columns.split:
        split = row[columns.split]
        if split and not split_named(split):
            yield f"the split is {split!r}; expected train, validation or test."


def _doubts(rows: Mapping[int, _Row], columns: _Columns, table: Path) -> Iterator[str]:
    for heading in columns.unused:
        if _holds_for_most(_LOOKS_LIKE_PATH.search, _filled_cells(rows, heading)):
            yield f"{table}: the column {heading} seems to hold paths, but none leads to an image, so it is not used."
    if columns.split:
        # Of merged cells, only the first keeps its text when the table is saved.
        blank_rows = [str(number) for number, row in rows.items() if not row[columns.split]]
        names_training = any(split_named(row[columns.split]) == "train" for row in rows.values())
        if blank_rows and names_training:
            yield f"{table}: these rows have no split, and so are trained on: {first_few(blank_rows)}."
