"""A CSV with a row for each case, and a column for each channel, the label map and so on."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from densefield.datasets.cases import Case, Dataset
from densefield.datasets.folders import entries, first_few, is_volume, name_clashes
from densefield.datasets.layouts.description import read_description
from densefield.datasets.layouts.sheets import Row, read_sheet
from densefield.datasets.pairing import LABEL_WORDS, words_of
from densefield.datasets.splits import Split, split_named
from densefield.images import is_image, split_name
from densefield.images.formats.dicom import is_dicom
from densefield.images.names import is_hidden

# For each role, the headings that mean it, the strongest first.
_HEADINGS = {
    "case": ("case", "cases", "name", "id"),
    "subject": ("subject", "subjects", "patient", "participant", "specimen", "animal", "donor"),
    "split": ("split", "set", "subset", "partition"),
    "label": (*(word for word in LABEL_WORDS if not word.startswith("mask")), "labelmap", "lesion", "mask", "masks"),
    "mask": ("brainmask", "mask"),
}
_FILLERS = ("id", "name", "path", "file", "filename", "filepath", "no", "number")
_EMPTY = ("", "na", "n/a", "nan", "none", "-")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") and not path.is_dir()


def tables_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if is_table(path)]


def open_table(path: Path, label_file: str | None) -> Dataset:
    rows = read_sheet(path, names_file=lambda cell: _names_image(cell, path.parent))
    rows = {
        number: {key: "" if cell.lower() in _EMPTY else cell for key, cell in row.items()}
        for number, row in rows.items()
    }
    headings = list(next(iter(rows.values())))
    of_files = [name for name in headings if any(_names_image(row[name], path.parent) for row in rows.values())]
    columns = _roles(headings, of_files, label_file, path)
    channels = [name for name in of_files if name not in columns.values()]
    names = _case_names(rows, columns, [*channels, *of_files][0])

    faults = [f"{path}: {clash}" for clash in name_clashes((name, f"row {number}") for number, name in names.items())]
    cases: dict[bool, list[Case]] = {False: [], True: []}
    splits: dict[str, dict[Split, int]] = defaultdict(dict)
    for number, row in rows.items():
        given = {role: row[heading] for role, heading in columns.items()}
        faults += [f"{path}, row {number}: {fault}" for fault in _row_faults(row, names[number], columns, channels)]
        split = split_named(given.get("split") or "train") or "train"
        subject = given.get("subject", "").casefold() or None
        if subject:
            splits[subject].setdefault(split, number)
        images = tuple(file for name in channels for file in _files(row[name], path.parent))
        label, mask = (_file(given[role], path.parent) if given.get(role) else None for role in ("label", "mask"))
        cases[split == "test"].append(Case(names[number], images, label, mask, subject, split == "validation"))
    for subject, found in splits.items():
        if len(found) > 1:
            places = " and ".join(f"{split} (row {number})" for split, number in found.items())
            faults.append(f"{path}: subject {subject} is in {places}, which flatters the scores. Give it one split.")

    home = f"the column {columns['label']}" if "label" in columns else "a column headed label, or named by --label-file"
    described = read_description(path.parent)
    is_one_each = all(len(case.images) <= len(channels) for part in cases.values() for case in part)
    return Dataset(
        tuple(cases[False]),
        tuple(channels) if is_one_each else (),
        described.label_names,
        tuple(cases[True]),
        "named",
        tuple(name for name in channels if is_one_each and _meaning(name) in _HEADINGS["label"]),
        described.ignore_label,
        tuple(faults),
        label_home=home,
    )


def _meaning(heading: str) -> str:
    """`Subject ID` and `label_path` mean subject and label."""
    words = words_of(heading)
    return "".join(word for word in words if word not in _FILLERS) or "".join(words).replace("casename", "name")


def _roles(headings: list[str], of_files: list[str], label_file: str | None, path: Path) -> dict[str, str]:
    """The heading for each role that the table fills."""
    columns = {}
    if label_file:
        columns["label"] = label_file.strip().casefold()
        if columns["label"] not in of_files:
            raise ValueError(
                f"--label-file is {label_file}, but the columns of files in {path} are {first_few(of_files)}."
            )
    for role, meanings in _HEADINGS.items():
        # A column named label may hold a diagnosis, and one named name may hold files.
        free = [
            name
            for name in headings
            if name not in columns.values() and (name in of_files) == (role in ("label", "mask"))
        ]
        found = [name for meaning in meanings for name in free if _meaning(name) == meaning]
        rivals = [name for name in found if _meaning(name) not in ("mask", "masks")] if role == "label" else []
        if len(rivals) > 1 and role not in columns:
            raise ValueError(f"{path} has the columns {' and '.join(rivals)}. Say which to learn with --label-file.")
        if found:
            columns.setdefault(role, found[0])
    return columns


def _case_names(rows: dict[int, Row], columns: dict[str, str], first_files: str) -> dict[int, str]:
    """With no column for them, they are the images' names or, if those repeat, their folders'."""
    if "case" in columns:
        return {number: unicodedata.normalize("NFC", row[columns["case"]]) for number, row in rows.items()}
    paths = {number: PureWindowsPath(re.split("[;|]", row[first_files])[0]) for number, row in rows.items()}
    by_file = {number: split_name(path.name)[0] for number, path in paths.items()}
    by_folder = {number: split_name(path.parent.name)[0] for number, path in paths.items()}
    by_both = {number: f"{by_folder[number]}_{by_file[number]}" for number in rows}
    return next((names for names in (by_file, by_folder, by_both) if len(set(names.values())) == len(rows)), by_file)


def _row_faults(row: Row, name: str, columns: dict[str, str], channels: list[str]) -> list[str]:
    faults = []
    needed = [*channels, *(columns[role] for role in ("case", "subject") if role in columns)]
    if empty := [heading for heading in needed if not row[heading]]:
        faults.append(f"nothing stands under {' and '.join(empty)}. Fill it in, or delete the row.")
    if is_hidden(name) or re.search(r"[/\\\x00-\x1f]", name) or "." in (name[-1:], name[:1]):
        faults.append(f"the case {name!r} cannot name an output file. Leave out slashes, and dots at either end.")
    if (split := row.get(columns.get("split", ""))) and not split_named(split):
        faults.append(f"the split is {split!r}; expected train, validation or test.")
    return faults


def _files(cell: str, folder: Path) -> list[Path]:
    """One cell may list several channels."""
    parts = [cell] if os.path.lexists(_file(cell, folder)) else re.split(r"\s*[;|]\s*", cell)
    return [_file(part, folder) for part in parts if part]


def _file(cell: str, folder: Path) -> Path:
    """Tables made on Windows have backslashes, and files copied from macOS have their accents apart."""
    spellings = [
        cell.replace("\\", "/"),
        *(unicodedata.normalize(form, cell.replace("\\", "/")) for form in ("NFC", "NFD")),
    ]
    paths = [folder / os.path.expanduser(spelling) for spelling in spellings]  # noqa: PTH111 (Path's raises on ~name)
    return next((path for path in paths if os.path.lexists(path)), paths[0])


def _names_image(cell: str, folder: Path) -> bool:
    if is_image(PureWindowsPath(cell).name):
        return True
    # Without a slash, a case's or a subject's name would pass for the folder that is named after it.
    path = _file(cell, folder) if re.search(r"[/\\]", cell) else None
    return bool(path and os.path.lexists(path) and (is_volume(path) if path.is_dir() else is_dicom(path)))
