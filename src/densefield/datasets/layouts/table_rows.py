"""Read the rows of a table however a spreadsheet saved them, and find the files that its cells name."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path, PureWindowsPath

from densefield.datasets.folders import is_other_format, is_volume, read_text
from densefield.datasets.layouts.table_headings import KNOWN_HEADINGS, first_match
from densefield.images.formats.dicom import is_dicom
from densefield.images.names import is_image

_SEPARATORS = ",;\t"
_EMPTY_CELLS = ("", "na", "n/a", "nan", "none", "-")

Row = dict[str, str]
"""The cells of a row, by their heading in lower case. Rows are keyed by their number in a spreadsheet."""


def read_rows(table: Path) -> dict[int, Row]:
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
        is_comment = cells[0].startswith("#") and not any(names_image(cell, folder) for cell in cells)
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
            if any(names_image(cell, folder) for cell in filled_cells):
                # A title at the very top may end in a file's name.
                if may_be_title and len(filled_cells) == 1:
                    continue
                break
            may_be_title = False
            known_headings = [cell for cell in filled_cells if first_match([cell.casefold()], KNOWN_HEADINGS)]
            candidates.append((len(known_headings), len(filled_cells), number, separator))
    if not candidates:
        return 0, ","
    _, _, number, separator = max(candidates)
    return number, separator


def _cells_by_heading(cells: Sequence[str], headings: Sequence[str], number: int, table: Path) -> Row:
    row = {}
    for heading, cell in zip_longest(headings, cells, fillvalue=""):
        if heading:
            row[heading] = cell
        elif names_image(cell, table.parent):
            raise ValueError(
                f"{table}, row {number}: {cell} has no heading above it. Give its column one, "
                "or put double quotes around a name that holds the separator."
            )
    return row


def cell_text(row: Row, heading: str | None) -> str:
    """Return a cell's text, or "" if there is no such column or the cell only says that it is empty."""
    if heading is None or row[heading].lower() in _EMPTY_CELLS:
        return ""
    return row[heading]


def column_cells(rows: Mapping[int, Row], heading: str) -> list[str]:
    cells = [cell_text(row, heading) for row in rows.values()]
    return [cell for cell in cells if cell]


# The files that cells name


def file_in(cell: str, folder: Path) -> Path:
    # Tables made on Windows have backslashes.
    text = os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111 (Path's raises on an unknown ~name)
    # Files copied from macOS have their accents apart from their letters.
    for spelling in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)):
        if os.path.lexists(folder / spelling):
            return folder / spelling
    return folder / text


def files_in(cell: str, folder: Path) -> list[Path]:
    """Return the files of a cell, which may list several channels between semicolons or bars."""
    parts = [cell]
    if not os.path.lexists(file_in(cell, folder)):
        parts = re.split(r"\s*[;|]\s*", cell)
    return [file_in(part, folder) for part in parts if part]


def names_image(cell: str, folder: Path) -> bool:
    name = Path(PureWindowsPath(cell).name)
    if is_image(name) or is_other_format(name):
        return True
    has_slash = "/" in cell or "\\" in cell
    return has_slash and is_scan(file_in(cell, folder))


def is_scan(path: Path) -> bool:
    """Whether a path with no image suffix is a DICOM file or a folder of slices."""
    if not os.path.lexists(path):
        return False
    if path.is_dir():
        return is_volume(path)
    return is_dicom(path)
