"""Find what each column of a table means."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from densefield.datasets.layouts.base import DatasetSource
from densefield.datasets.layouts.table_headings import (
    CASE_HEADINGS,
    ID_HEADING,
    LABEL_HEADING,
    MASK_HEADING,
    NOT_SUBJECT_HEADINGS,
    PLAIN_SUBJECT_HEADINGS,
    SPLIT_HEADINGS,
    SUBJECT_HEADINGS,
    first_match,
    letters_and_digits,
)
from densefield.datasets.layouts.table_rows import Row, column_cells, file_in, is_scan, names_image
from densefield.datasets.roles import choose_label, is_brain_mask, is_label_like, is_label_map
from densefield.datasets.splits import split_named
from densefield.datasets.subject_names import subjects_in_names
from densefield.images.names import split_name

# Doe^John, as DICOM has it, or "Doe, John" or "John Doe".
_PERSON = re.compile(r"(?=.*\w[,.]?[ ^]+\w)[^\d_]+")
_MEASUREMENT = re.compile(r"[-+\d.,:/ ]+(e[-+]\d+)?\s*(mm|kg|y|%)?", re.IGNORECASE)  # or a date
_DIGIT = re.compile(r"\d")
_FEWEST_SUBJECTS = 4
_LEAST_FILLED = 0.8  # of the rows. The others are then reported.
_PLACEHOLDER = re.compile("anon.*|unknown|removed|redacted|0*")


@dataclass(frozen=True)
class Columns:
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


def find_columns(rows: Mapping[int, Row], source: DatasetSource) -> Columns:
    table = source.path
    headings = list(rows[min(rows)])
    cells = {heading: column_cells(rows, heading) for heading in headings}
    file_headings = _find_file_columns(cells, table)
    other_headings = [heading for heading in headings if cells[heading] and heading not in file_headings]
    label, mask = _find_label_and_mask(file_headings, source.label_file, table)
    split = _find_split_column(other_headings, cells, table)

    people = None
    if "name" in other_headings and _names_people(cells["name"], cells[file_headings[0]]):
        people = "name"
    if source.subject is None:
        subject = _find_subject_column(other_headings, cells) or people
        if subject is None and not _names_show_subjects(cells[file_headings[0]]):
            subject = _find_repeating_ids(other_headings, cells)
    else:
        subject = _stated_column(source.subject, other_headings)
    # A case's name reaches every output, so it must not be a person's. Nor can it be one that cases share.
    case_headings = [heading for heading in other_headings if heading != people]
    if subject in case_headings and len(set(cells[subject])) < len(cells[subject]):
        case_headings.remove(subject)
    case = first_match(case_headings, CASE_HEADINGS)
    return Columns(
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
    case_heading = first_match(headings, CASE_HEADINGS)
    image_headings = [heading for heading in headings if not is_label_like(heading)]
    if case_heading and len(image_headings) > 1 and not file_in(cells[case_heading][0], table.parent).exists():
        headings.remove(case_heading)
    return headings


def _holds_files(heading: str, column: Sequence[str], folder: Path) -> bool:
    if any(names_image(cell, folder) for cell in column):
        return True
    # A case's or a subject's name is often that of its folder too.
    if not column or first_match([heading], (*CASE_HEADINGS, *SUBJECT_HEADINGS)):
        return False
    return all(is_scan(file_in(cell, folder)) for cell in column)


def _find_label_and_mask(headings: Sequence[str], label_file: str | None, table: Path) -> tuple[str | None, str | None]:
    """Return the columns of the label maps and of the brain masks.

    A column headed just "mask" is the brain mask beside another label map, and otherwise the label map.
    """
    plain_mask = first_match(headings, [MASK_HEADING])
    label_headings = [heading for heading in headings if is_label_map(heading) and heading != plain_mask]
    label: str | None
    if label_file:
        label = choose_label(headings, label_file, table)
    elif not label_headings:
        label = plain_mask
    elif len(label_headings) == 1:
        label = label_headings[0]
    else:
        label = first_match(label_headings, [LABEL_HEADING])

    brain_masks = [heading for heading in headings if is_brain_mask(heading)]
    for mask in (*brain_masks, plain_mask):
        if mask != label:
            return label, mask
    return label, None


def _names_people(column: Sequence[str], files: Sequence[str]) -> bool:
    """Whether most cells look like people's names, which the paths of the `files` do not give away already."""
    paths = letters_and_digits("".join(files))
    return holds_for_most(_PERSON.fullmatch, column) and letters_and_digits(column[0]) not in paths


def _find_subject_column(headings: Sequence[str], cells: Mapping[str, Sequence[str]]) -> str | None:
    """Prefer a column that tells rows apart, since an anonymiser may give every patient one name."""
    varying = [heading for heading in headings if len(set(cells[heading])) > 1]
    filled = [heading for heading in headings if not _PLACEHOLDER.fullmatch(cells[heading][0].casefold())]
    return first_match(varying, SUBJECT_HEADINGS) or first_match(filled, PLAIN_SUBJECT_HEADINGS)


def _names_show_subjects(files: Sequence[str]) -> bool:
    """Whether the files' names group them into several subjects, which is surer than a guess at a column."""
    names = {split_name(PureWindowsPath(file).name)[0] for file in files}
    subjects = set(subjects_in_names(names).values())
    return 1 < len(subjects) < len(names)


def _find_repeating_ids(headings: Sequence[str], cells: Mapping[str, Sequence[str]]) -> str | None:
    """Return the column that groups the rows as subjects would, whatever its heading: the finest, if several do.

    To keep together cases that need not be costs little, and to part a subject's flatters every score.
    """
    group_counts = {}
    for heading in headings:
        column = cells[heading]
        count = len(set(column))
        is_filled = len(column) >= _LEAST_FILLED * max(map(len, cells.values()))
        if not is_filled or not _FEWEST_SUBJECTS <= count < len(column) or first_match([heading], NOT_SUBJECT_HEADINGS):
            continue
        if holds_for_most(_MEASUREMENT.fullmatch, column):
            holds_ids = first_match([heading], [ID_HEADING]) is not None
        else:
            # A few words that many rows share are categories, such as diagnoses.
            holds_ids = count**2 >= len(column) or holds_for_most(_DIGIT.search, column)
        if holds_ids:
            group_counts[heading] = count
    return max(group_counts, key=lambda heading: group_counts[heading], default=None)


def _stated_column(subject: str, headings: Sequence[str]) -> str | None:
    """Return the column that the user means, unless `subject` is a pattern or none."""
    wanted = " ".join(subject.casefold().split())
    if wanted in headings:
        return wanted
    if not re.fullmatch(r"[\w -]+", subject):
        return None
    return first_match(headings, [letters_and_digits(subject)])


def _find_split_column(headings: Sequence[str], cells: Mapping[str, Sequence[str]], table: Path) -> str | None:
    # Whatever its heading, a column that says train and test must not be passed over.
    with_splits = [heading for heading in headings if holds_for_most(split_named, cells[heading])]
    if not with_splits:
        return first_match(headings, SPLIT_HEADINGS)
    if len(with_splits) == 1:
        return with_splits[0]
    heading = first_match(with_splits, ["split"])
    if heading is None:
        raise ValueError(
            f"{table} has splits in the columns {' and '.join(with_splits)}. Head the one to use with split."
        )
    return heading


def holds_for_most(test: Callable[[str], object], column: Sequence[str]) -> bool:
    passing = [cell for cell in column if test(cell)]
    return 2 * len(passing) > len(column)
