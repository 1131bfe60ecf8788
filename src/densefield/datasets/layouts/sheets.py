"""A table of files, however a spreadsheet has saved it."""

import csv
import io
from collections.abc import Callable
from pathlib import Path

from densefield.datasets.layouts.lists import read_text

Row = dict[str, str]


def read_sheet(path: Path, *, names_file: Callable[[str], bool]) -> dict[int, Row]:
    """The rows by their number in a spreadsheet, each keyed by the headings in lower case.

    The header is the last filled row above the first that names a file under a heading, so titles are passed over.
    """
    text = read_text(path)
    readings = [
        reading for separator in ",;\t" if (reading := _below_header(_cells(text, separator, path), names_file))
    ]
    if not readings:
        raise ValueError(
            f"{path} has no header with image files below it. Start it like this, with paths relative to its folder:\n"
            "  case,image,label\n  a,scans/a.nii.gz,labels/a.nii.gz"
        )
    # With the wrong separator, a header is one cell or few.
    header, rows = max(readings, key=lambda reading: sum(map(bool, reading[0])))
    headings = [" ".join(heading.casefold().split()) for heading in header]
    if repeated := [heading for heading in headings if heading and headings.count(heading) > 1]:
        raise ValueError(f"{path} has two columns headed {repeated[0]}. Rename or delete one.")
    sheet = {}
    for number, cells in rows.items():
        padded = [*headings, *[""] * len(cells)]
        if strays := [cell for heading, cell in zip(padded, cells, strict=False) if not heading and names_file(cell)]:
            raise ValueError(
                f"{path}, row {number}: {strays[0]} has no heading above it. Give its column one, "
                "or put double quotes around a name that holds the separator."
            )
        filled = dict(zip(headings, [*cells, *[""] * len(headings)], strict=False))
        # A comment, or the header again where two tables were joined.
        if cells != header and not (cells[0].startswith("#") and not any(map(names_file, cells[1:]))):
            sheet[number] = {heading: cell for heading, cell in filled.items() if heading}
    return sheet


def _cells(text: str, separator: str, path: Path) -> dict[int, list[str]]:
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"{path} is not a valid CSV file ({error}). Save it again as CSV.") from error
    return {number: cells for number, row in enumerate(rows, start=1) if any(cells := [cell.strip() for cell in row])}


def _below_header(
    rows: dict[int, list[str]], names_file: Callable[[str], bool]
) -> tuple[list[str], dict[int, list[str]]] | None:
    above: list[list[str]] = []
    for number, cells in rows.items():
        if not any(map(names_file, cells)):
            above.append(cells)
        elif above:
            # The widest, because a note or a row with no files yet may stand between the header and this one.
            header = max(above, key=lambda row: sum(map(bool, row)) + (row is above[-1]) / 2)
            start = next(place for place, row in rows.items() if row is header)
            return header, {
                place: row for place, row in rows.items() if place >= (start + 1 if header is not above[-1] else number)
            }
    return None
