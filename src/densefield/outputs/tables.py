"""Results as CSV and as JSON."""

import csv
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from densefield.images.atomic import atomic_write

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_csv(path: Path, rows: Iterable[Mapping[str, object]], *, columns: Sequence[str] | None = None) -> None:
    """Write rows under `columns`, which default to every key in order of appearance.

    None, NaN and absent keys become empty cells. Text that looks like a formula gets a leading apostrophe.
    """
    if columns is None:
        rows = list(rows)
        columns = list(dict.fromkeys(chain.from_iterable(rows)))
    with (
        atomic_write(path) as temporary,
        # File names, and so case names, need not be valid UTF-8.
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        if columns:
            writer.writerow(map(_cell, columns))
        for row in rows:
            writer.writerow([_cell(row.get(column)) for column in columns])


def write_json(path: Path, content: Mapping[str, object]) -> None:
    """Write JSON that any parser accepts: NaN and infinity are errors."""
    text = json.dumps(content, indent=2, allow_nan=False)
    with atomic_write(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def _cell(value: object) -> object:
    if isinstance(value, str) and (value.startswith(_FORMULA_STARTS) or value.lstrip().startswith("=")):
        return f"'{value}"
    if isinstance(value, float | np.floating) and math.isnan(value):
        return None
    return value
