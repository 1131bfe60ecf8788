"""A table of files, however a spreadsheet has saved it."""

import csv
import io
from collections.abc import Callable
from itertools import dropwhile, takewhile
from pathlib import Path

from densefield.datasets.layouts.lists import read_text

Row = dict[str, str]


def read_sheet(path: Path, *, names_file: Callable[[str], bool], is_heading: Callable[[str], bool]) -> dict[int, Row]:
    """The rows by their number in a spreadsheet, each keyed by the headings in lower case.

    Of the rows above the first file, under any separator, the header has the most known headings, then the most cells.
    """

    def is_title(row: tuple[int, list[str]]) -> bool:
        return sum(map(bool, row[1])) == 1 and any(map(names_file, row[1]))  # though it ends in a file's name

    text = read_text(path)
    readings = {separator: _cells(text, separator, path) for separator in ",;\t"}
    candidates = [
        (sum(map(is_heading, cells)), sum(map(bool, cells)), number, separator)
        for separator, rows in readings.items()
        for number, cells in takewhile(lambda row: not any(map(names_file, row[1])), dropwhile(is_title, rows.items()))
    ]
    *_, start, separator = max(candidates, default=(0, ","))
    header = readings[separator].get(start, [])
    # Less comments, and the header again where two tables were joined.
    rows = {
        number: cells
        for number, cells in readings[separator].items()
        if number > start and cells != header and not (cells[0].startswith("#") and not any(map(names_file, cells)))
    }
    if not (header and rows):
        raise ValueError(
            f"{path} has no header with image files below it. Start it like this, with paths relative to its folder:\n"
            "  case,image,label\n  a,scans/a.nii.gz,labels/a.nii.gz"
        )
    headings = [" ".join(heading.casefold().split()) for heading in header]
    if repeated := [heading for heading in headings if heading and headings.count(heading) > 1]:
        raise ValueError(f"{path} has two columns headed {repeated[0]}. Rename or delete one.")
    sheet = {}
    for number, cells in rows.items():
        padded = list(zip([*headings, *[""] * len(cells)], [*cells, *[""] * len(headings)], strict=True))
        if strays := [cell for heading, cell in padded if not heading and names_file(cell)]:
            raise ValueError(
                f"{path}, row {number}: {strays[0]} has no heading above it. Give its column one, "
                "or put double quotes around a name that holds the separator."
            )
        sheet[number] = {heading: cell for heading, cell in padded if heading}
    return sheet


def _cells(text: str, separator: str, path: Path) -> dict[int, list[str]]:
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"{path} is not a valid CSV file ({error}). Save it again as CSV.") from error
    return {number: cells for number, row in enumerate(rows, start=1) if any(cells := [cell.strip() for cell in row])}
